#include "kernels/cpu/formula_sizes.h"

#include "kernels/equations/formula_ops.h"

#include <string.h>

enum {
    CACHED_FLOATS = 6144, /* a step's planes should fit the first-level cache */
    LEAST_FLOATS = 256,   /* fewer do not pay for choosing an instruction */
    WORD_CHANNELS = 32,   /* a tile has at least a word of bits in each place of a window */
    SAMPLE_FLOATS = 128,  /* the fewest in a sample that is run alone */
    INSTRUCTIONS_IN_A_PASS = 6,
    WORK_OF_A_COEFFICIENT = 32
};

bool sfit_formula_runs_by_samples(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    return cell->formula.steps == 1 && cell->pooling == SFIT_POOL_NONE && !cell->has_norm &&
           sfit_pixels(&cell->y) == 1 && cell->y.channels >= SAMPLE_FLOATS;
}

static int32_t plane_floats(const sfit_op *op) {
    const sfit_formula *f = op->cell.formula.code;
    const bool are_few = (f->registers - f->constants) * SFIT_FORMULA_MOST_FLOATS <= CACHED_FLOATS;
    const bool is_large = sfit_cell_window(&op->cell) * WORD_CHANNELS > LEAST_FLOATS;
    return are_few || is_large || sfit_formula_runs_by_samples(op) ? SFIT_FORMULA_MOST_FLOATS
                                                                   : LEAST_FLOATS;
}

/* The extra line keeps the planes from all falling into the same sets of the cache. */
static int32_t plane_pitch(const sfit_op *op) {
    return plane_floats(op) + SFIT_LINE_FLOATS;
}

static int64_t working_planes(const sfit_formula *f) {
    return f->registers + SFIT_PLANE_TOTALS + f->inputs + f->parameters;
}

static int64_t part_floats(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const int64_t steps = sfit_formula_replays(op) ? sfit_formula_steps(cell) + 1 : 0;
    return plane_pitch(op) *
           (working_planes(cell->formula.code) + steps * sfit_formula_remembered(cell));
}

/* The norm's sums are shared out and joined as NORM_SUMS's are. */
static sfit_op as_norm_sums(const sfit_op *op) {
    return (sfit_op){
        .kind = SFIT_OP_NORM_SUMS,
        .scratch = op->scratch,
        .norm = {.x = op->cell.y, .sums = op->cell.sums, .per_step = op->cell.per_step}};
}

double *sfit_formula_sums_begin(const sfit_op *op, const sfit_territory *territory) {
    const sfit_op sums = as_norm_sums(op);
    return sfit_channel_sums_begin(&sums, territory);
}

static bool is_for_each_neuron(const sfit_op *op, const sfit_formula_parameter *parameter) {
    const sfit_tensor neurons = sfit_formula_neurons(&op->cell);
    const int32_t *extent = parameter->part.extent;
    return sfit_pixels(&neurons) > 1 && extent[SFIT_BY_ROW] == neurons.height &&
           extent[SFIT_BY_COLUMN] == neurons.width && extent[SFIT_BY_CHANNEL] == neurons.channels;
}

bool sfit_formula_divides_frames(const sfit_op *op) {
    const sfit_formula *f = op->cell.formula.code;
    bool divides = false;
    for (int32_t at = 0; sfit_formula_learns(op) && at < f->parameters; at++) {
        divides |= f->parameter[at].learns && is_for_each_neuron(op, &f->parameter[at]);
    }
    return divides;
}

/* The doubles that each part but the first keeps for a parameter. */
static int64_t copied_sums(const sfit_op *op, int32_t index) {
    const sfit_formula_parameter *parameter = &op->cell.formula.code->parameter[index];
    return sfit_formula_learns(op) && parameter->learns && !is_for_each_neuron(op, parameter)
               ? sfit_part_elements(&parameter->part)
               : 0;
}

static int64_t copy_pitch(const sfit_op *op) {
    int64_t count = 0;
    for (int32_t at = 0; at < op->cell.formula.code->parameters; at++) {
        count += copied_sums(op, at);
    }
    return sfit_ceil_to(count, SFIT_LINE_FLOATS);
}

static double *sums_in_table(const sfit_op *op, int32_t index) {
    return (double *)op->cell.formula.gradients.data +
           op->cell.formula.code->parameter[index].part.offset;
}

void sfit_formula_gradients_begin(const sfit_op *op, sfit_cpu_part part,
                                  double *sums[SFIT_FORMULA_PARAMETERS]) {
    double *copy = (double *)op->scratch.data + sfit_max(part.index - 1, 0) * copy_pitch(op);
    for (int32_t at = 0; at < op->cell.formula.code->parameters; at++) {
        const int64_t count = part.index > 0 ? copied_sums(op, at) : 0;
        memset(copy, 0, (size_t)count * sizeof *copy);
        sums[at] = count > 0 ? copy : sums_in_table(op, at);
        copy += count;
    }
}

void sfit_formula_join(const sfit_op *op, int32_t parts) {
    if (op->kind == SFIT_OP_FORMULA_SUMS) {
        const sfit_op sums = as_norm_sums(op);
        sfit_channel_sums_join(&sums, parts);
    }
    for (int32_t part = 1; sfit_formula_learns(op) && part < parts; part++) {
        const double *copy = (const double *)op->scratch.data + (part - 1) * copy_pitch(op);
        for (int32_t at = 0; at < op->cell.formula.code->parameters; at++) {
            double *sums = sums_in_table(op, at);
            const int64_t count = copied_sums(op, at);
            for (int64_t i = 0; i < count; i++) {
                sums[i] += *copy++;
            }
        }
    }
}

/* The parts' own sums, at the start of the scratch. */
static int64_t copies_bytes(const sfit_op *op, int32_t parts) {
    if (op->kind == SFIT_OP_FORMULA_SUMS) {
        const sfit_op sums = as_norm_sums(op);
        return sfit_cpu_scratch_bytes(&sums, parts);
    }
    return (parts - 1) * copy_pitch(op) * (int64_t)sizeof(double);
}

sfit_formula_layout sfit_formula_layout_of(const sfit_op *op, sfit_cpu_part part) {
    float *planes = (float *)((char *)op->scratch.data + copies_bytes(op, part.count)) +
                    part.index * part_floats(op);
    return (sfit_formula_layout){plane_floats(op), plane_pitch(op), planes,
                                 planes + working_planes(op->cell.formula.code) * plane_pitch(op)};
}

int64_t sfit_formula_scratch_bytes(const sfit_op *op, int32_t parts) {
    return copies_bytes(op, parts) + parts * part_floats(op) * (int64_t)sizeof(float);
}

int64_t sfit_formula_work(const sfit_op *op) {
    switch (op->kind) {
    case SFIT_OP_FORMULA_TABLE:
        return op->table.code->table_floats * WORK_OF_A_COEFFICIENT;
    case SFIT_OP_FORMULA_GRADIENTS:
        return op->table.code->gradient_sums * WORK_OF_A_COEFFICIENT;
    case SFIT_OP_FORMULA_GATHER:
        return sfit_max(sfit_elements(&op->map.x), sfit_elements(&op->map.y));
    default: {
        const sfit_tensor neurons = sfit_formula_neurons(&op->cell);
        return sfit_elements(&neurons) *
               (1 + sfit_formula_instructions_run(op) / INSTRUCTIONS_IN_A_PASS);
    }
    }
}
