#include "device/op_traits.h"

static double bytes(const sfit_tensor *tensor) {
    return (double)sfit_tensor_bytes(tensor);
}

/* An output that is added to is read as well. */
static double output_bytes(const sfit_op *op, const sfit_tensor *tensor) {
    return op->accumulate ? 2 * bytes(tensor) : bytes(tensor);
}

static double zero_traffic(const sfit_op *op) {
    return (double)op->zero.bytes;
}

static double map_traffic(const sfit_op *op) {
    sfit_tensor x = op->map.x;
    sfit_tensor y = op->map.y;
    x.steps = op->map.x_is_whole ? y.steps : x.steps;
    y.steps = op->map.y_is_whole ? x.steps : y.steps;
    return bytes(&x) + bytes(&op->map.x2) + output_bytes(op, &y);
}

static double whole_map_traffic(const sfit_op *op) {
    return bytes(&op->map.x) + bytes(&op->map.y);
}

static double bias_traffic(const sfit_op *op) {
    return 2 * bytes(&op->map.y);
}

static double upsample_traffic(const sfit_op *op) {
    return output_bytes(op, &op->upsample.x) + bytes(&op->upsample.y);
}

static double pool_traffic(const sfit_op *op) {
    return bytes(&op->pool.x) + bytes(&op->pool.y) + bytes(&op->pool.winners) +
           output_bytes(op, &op->pool.dx);
}

static double frame_norm_traffic(const sfit_op *op) {
    const sfit_frame_norm_args *norm = &op->frame_norm;
    return bytes(&norm->x) + bytes(&norm->y) + output_bytes(op, &norm->dx);
}

static double mix_traffic(const sfit_op *op) {
    const sfit_mix_args *mix = &op->mix;
    return bytes(&mix->x) + bytes(&mix->y) + output_bytes(op, &mix->dx) + bytes(&mix->state_in) +
           bytes(&mix->state_out) + 2 * bytes(&mix->carry);
}

static double place_traffic(const sfit_op *op) {
    return bytes(&op->place.x) + bytes(&op->place.x2) + output_bytes(op, &op->place.y);
}

static double permute_traffic(const sfit_op *op) {
    return bytes(&op->permute.x) + output_bytes(op, &op->permute.y);
}

static double reduce_traffic(const sfit_op *op) {
    const sfit_reduce_args *a = &op->reduce;
    return bytes(&a->x) + bytes(&a->y) + bytes(&a->dy) + output_bytes(op, &a->dx);
}

static double matmul_traffic(const sfit_op *op) {
    return bytes(&op->matmul.x[0]) + bytes(&op->matmul.x[1]) + output_bytes(op, &op->matmul.y);
}

static double conv_traffic(const sfit_op *op) {
    return bytes(&op->conv.x) + bytes(&op->conv.y) + bytes(&op->conv.weight);
}

static double norm_sums_traffic(const sfit_op *op) {
    return bytes(&op->norm.x);
}

static double cell_traffic(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const double carry_passes = op->kind == SFIT_OP_CELL_BACKWARD ? 2 : 1;
    return bytes(&cell->z) + bytes(&cell->y) + output_bytes(op, &cell->dz) +
           bytes(&cell->state_in) + bytes(&cell->state_out) + carry_passes * bytes(&cell->carry);
}

/* An input that is not read is counted all the same. */
static double formula_traffic(const sfit_op *op) {
    const sfit_formula_args *formula = &op->cell.formula;
    double sum = cell_traffic(op);
    for (int at = 0; at < SFIT_FORMULA_INPUTS - 1; at++) {
        sum += bytes(&formula->x[at]) + (formula->adds[at] ? 2 : 1) * bytes(&formula->dx[at]);
    }
    return sum;
}

static double table_traffic(const sfit_op *op) {
    return 2 * bytes(&op->table.table);
}

static double scan_traffic(const sfit_op *op) {
    double total = cell_traffic(op) + bytes(&op->scan.history);
    for (const sfit_feedback *f = op->scan.feedback; f < op->scan.feedback + op->scan.maps; f++) {
        total += bytes(&f->sources) + bytes(&f->currents) + bytes(&f->gradients);
    }
    return total;
}

static double recall_traffic(const sfit_op *op) {
    return 2 * bytes(op->kind == SFIT_OP_RECALL ? &op->map.y : &op->map.x);
}

static double loss_traffic(const sfit_op *op) {
    return bytes(&op->loss.x) + bytes(&op->loss.dx);
}

static double activity_traffic(const sfit_op *op) {
    return bytes(&op->activity.x);
}

static double update_traffic(const sfit_op *op) {
    const sfit_update_args *update = &op->update;
    const int rewritten = 1 + sfit_optimizer_moments(&update->optimizer);
    return bytes(&update->gradient) + 2 * rewritten * bytes(&update->weight);
}

static double negligible_traffic(const sfit_op *op) {
    (void)op;
    return 0;
}

static const struct {
    const char *name;
    double (*traffic)(const sfit_op *op);
    bool is_product; /* of its input and its weights */
} TRAITS[SFIT_OP_KINDS] = {
    [SFIT_OP_ZERO] = {"zero", zero_traffic, false},
    [SFIT_OP_IMPORT] = {"import", map_traffic, false},
    [SFIT_OP_EXPORT] = {"export", map_traffic, false},
    [SFIT_OP_COPY] = {"copy", map_traffic, false},
    [SFIT_OP_REPEAT] = {"repeat", map_traffic, false},
    [SFIT_OP_SUM_TIME] = {"sum over time", map_traffic, false},
    [SFIT_OP_ADD] = {"add", map_traffic, false},
    [SFIT_OP_RESHAPE] = {"reshape", map_traffic, false},
    [SFIT_OP_DROPOUT] = {"dropout", map_traffic, false},
    [SFIT_OP_ENCODE] = {"rate encoding", whole_map_traffic, false},
    [SFIT_OP_MASK] = {"mask", negligible_traffic, false},
    [SFIT_OP_ACTIVATE] = {"activation", map_traffic, false},
    [SFIT_OP_ACTIVATE_BACKWARD] = {"activation backward", map_traffic, false},
    [SFIT_OP_BIAS] = {"bias", bias_traffic, false},
    [SFIT_OP_BIAS_GRADIENT] = {"bias gradient", whole_map_traffic, false},
    [SFIT_OP_RATE] = {"firing rate", negligible_traffic, false},
    [SFIT_OP_FRAME_NORM] = {"frame norm", frame_norm_traffic, false},
    [SFIT_OP_FRAME_NORM_BACKWARD] = {"frame norm backward", frame_norm_traffic, false},
    [SFIT_OP_MIX] = {"mix steps", mix_traffic, false},
    [SFIT_OP_MIX_BACKWARD] = {"mix steps backward", mix_traffic, false},
    [SFIT_OP_UPSAMPLE] = {"upsample", upsample_traffic, false},
    [SFIT_OP_UPSAMPLE_BACKWARD] = {"upsample backward", upsample_traffic, false},
    [SFIT_OP_POOL] = {"pool", pool_traffic, false},
    [SFIT_OP_POOL_BACKWARD] = {"pool backward", pool_traffic, false},
    [SFIT_OP_PLACE] = {"place", place_traffic, false},
    [SFIT_OP_PERMUTE] = {"permute", permute_traffic, false},
    [SFIT_OP_REDUCE] = {"reduce", reduce_traffic, false},
    [SFIT_OP_REDUCE_BACKWARD] = {"reduce backward", reduce_traffic, false},
    [SFIT_OP_MATMUL] = {"matmul", matmul_traffic, false},
    [SFIT_OP_CONV] = {"conv", conv_traffic, true},
    [SFIT_OP_CONV_INPUT_GRADIENT] = {"conv input gradient", conv_traffic, true},
    [SFIT_OP_CONV_WEIGHT_GRADIENT] = {"conv weight gradient", conv_traffic, true},
    [SFIT_OP_LINEAR] = {"linear", conv_traffic, true},
    [SFIT_OP_LINEAR_INPUT_GRADIENT] = {"linear input gradient", conv_traffic, true},
    [SFIT_OP_LINEAR_WEIGHT_GRADIENT] = {"linear weight gradient", conv_traffic, true},
    [SFIT_OP_NORM_SUMS] = {"norm sums", norm_sums_traffic, false},
    [SFIT_OP_NORM_STATISTICS] = {"norm statistics", negligible_traffic, false},
    [SFIT_OP_NORM_GRADIENTS] = {"norm gradients", negligible_traffic, false},
    [SFIT_OP_CELL] = {"cell", cell_traffic, false},
    [SFIT_OP_CELL_SUMS] = {"cell sums", cell_traffic, false},
    [SFIT_OP_CELL_BACKWARD] = {"cell backward", cell_traffic, false},
    [SFIT_OP_FORMULA] = {"equations", formula_traffic, false},
    [SFIT_OP_FORMULA_SUMS] = {"equations sums", formula_traffic, false},
    [SFIT_OP_FORMULA_BACKWARD] = {"equations backward", formula_traffic, false},
    [SFIT_OP_FORMULA_TABLE] = {"coefficients", table_traffic, false},
    [SFIT_OP_FORMULA_GRADIENTS] = {"parameter gradients", table_traffic, false},
    [SFIT_OP_FORMULA_GATHER] = {"broadcast backward", map_traffic, false},
    [SFIT_OP_SCAN] = {"scan", scan_traffic, false},
    [SFIT_OP_SCAN_BACKWARD] = {"scan backward", scan_traffic, false},
    [SFIT_OP_RECALL] = {"recall", recall_traffic, false},
    [SFIT_OP_RESTORE] = {"restore", recall_traffic, false},
    [SFIT_OP_CLEAR_DIAGONAL] = {"clear diagonal", negligible_traffic, false},
    [SFIT_OP_LOSS_GATHER] = {"loss gather", loss_traffic, false},
    [SFIT_OP_LOSS] = {"loss", negligible_traffic, false},
    [SFIT_OP_LOSS_BACKWARD] = {"loss backward", loss_traffic, false},
    [SFIT_OP_PENALTY] = {"rate penalty", negligible_traffic, false},
    [SFIT_OP_ACTIVITY] = {"count operations", activity_traffic, false},
    [SFIT_OP_SQUARES] = {"gradient norm", update_traffic, false},
    [SFIT_OP_CONTROL] = {"control", negligible_traffic, false},
    [SFIT_OP_UPDATE] = {"update", update_traffic, false},
};

const char *sfit_op_name(sfit_op_kind kind) {
    return TRAITS[kind].name;
}

double sfit_op_multiply_adds(const sfit_op *op) {
    if (!TRAITS[op->kind].is_product) {
        return 0;
    }
    return (double)sfit_rows(&op->conv.y) * (double)sfit_elements(&op->conv.weight);
}

double sfit_op_bytes_moved(const sfit_op *op) {
    return TRAITS[op->kind].traffic(op);
}
