#include "device/scan.h"

#include "base/error.h"

typedef struct scanner {
    const sfit_op *op;
    const sfit_scan_args *a;
    sfit_op_visitor *visit;
    void *context;
    sfit_error *error;
    bool omits_nothing;
} scanner;

static sfit_op op_like(const sfit_op *scan, sfit_op_kind kind) {
    return (sfit_op){.kind = kind,
                     .at = scan->at,
                     .scratch = scan->scratch,
                     .scratch_bytes = scan->scratch_bytes,
                     .scan = {.maps = 0}}; /* the largest arguments, so that all are zeros */
}

static sfit_status send(const scanner *s, const sfit_op *op) {
    return s->visit(s->context, op, s->error);
}

/* Of a tensor that is [steps][samples]. */
static sfit_tensor step_of(sfit_tensor tensor, int32_t t) {
    if (tensor.data && tensor.steps > 1) {
        tensor.data = (char *)tensor.data + (int64_t)t * tensor.samples * sfit_frame_bytes(&tensor);
    }
    tensor.steps = 1;
    return tensor;
}

/* A frame of the history is all the states, one under another. */
static sfit_tensor states_after(const sfit_scan_args *a, int32_t t) {
    sfit_tensor states = step_of(a->history, t);
    states.steps = a->cell.formula.code->states;
    states.height /= states.steps;
    return states;
}

static sfit_tensor states_before(const sfit_scan_args *a, int32_t t) {
    sfit_tensor states = states_after(a, t > 0 ? t - 1 : 0);
    states.data = t > 0 ? states.data : a->cell.state_in.data;
    return states;
}

sfit_op sfit_scan_formula(const sfit_op *scan, int32_t t) {
    const sfit_scan_args *a = &scan->scan;
    const bool forward = scan->kind == SFIT_OP_SCAN;
    sfit_op op = op_like(scan, forward ? SFIT_OP_FORMULA : SFIT_OP_FORMULA_BACKWARD);
    sfit_formula_args *formula = &op.cell.formula;
    op.cell = a->cell;
    /* An input that is the same at every step gets the sum of their gradients. */
    const bool has_begun = !forward && t + 1 < op.cell.y.steps;
    op.accumulate = scan->accumulate || (has_begun && op.cell.dz.steps == 1);
    for (int32_t at = 0; at < SFIT_FORMULA_INPUTS - 1; at++) {
        formula->adds[at] |= has_begun && formula->dx[at].steps == 1;
    }
    op.cell.state_in = states_before(a, t);
    if (forward && (t + 1 < op.cell.y.steps || !op.cell.state_out.data)) {
        op.cell.state_out = states_after(a, t);
    }
    formula->first_step = t;
    formula->steps = 1;
    for (int32_t map = 0; map < a->maps; map++) {
        const int32_t further = formula->code->inputs - 1 - a->maps + map;
        formula->x[further] = step_of(a->feedback[map].currents, t);
        formula->dx[further] = step_of(a->feedback[map].gradients, t);
        formula->adds[further] = false;
    }
    return op;
}

sfit_op sfit_scan_product(const sfit_op *scan, int32_t map, int32_t t) {
    static const sfit_op_kind KINDS[2][2] = {{SFIT_OP_LINEAR_INPUT_GRADIENT, SFIT_OP_LINEAR},
                                             {SFIT_OP_CONV_INPUT_GRADIENT, SFIT_OP_CONV}};
    const sfit_feedback *f = &scan->scan.feedback[map];
    const bool forward = scan->kind == SFIT_OP_SCAN;
    sfit_op op = op_like(scan, KINDS[f->form.convolves][forward]);
    op.conv = (sfit_conv_args){.x = forward ? step_of(f->sources, t) : f->returned,
                               .y = step_of(forward ? f->currents : f->gradients, t),
                               .weight = f->weight,
                               .bias = f->bias,
                               .window = f->form.window,
                               .gaps = {f->form.gaps[0], f->form.gaps[1]}};
    return op;
}

static sfit_status feed_back(const scanner *s, int32_t map, int32_t t) {
    const sfit_feedback *f = &s->a->feedback[map];
    sfit_op op = op_like(s->op, SFIT_OP_RECALL);
    op.recall =
        (sfit_recall_args){.map = {.x = states_before(s->a, t),
                                   .x2 = f->form.with_input ? s->a->cell.z : (sfit_tensor){0},
                                   .y = step_of(f->sources, t)},
                           .step = f->form.state,
                           .x2_step = t,
                           .start = s->a->cell.formula.code->start[f->form.state]};
    SFIT_TRY(send(s, &op));
    op = sfit_scan_product(s->op, map, t);
    return send(s, &op);
}

static sfit_status step_forward(const scanner *s, int32_t t) {
    for (int32_t map = 0; map < s->a->maps; map++) {
        SFIT_TRY(feed_back(s, map, t));
    }
    const sfit_op op = sfit_scan_formula(s->op, t);
    return send(s, &op);
}

static sfit_status restore(const scanner *s, const sfit_feedback *f, int32_t first_channel,
                           const sfit_tensor *to, int32_t step) {
    sfit_op op = op_like(s->op, SFIT_OP_RESTORE);
    op.accumulate = true;
    op.recall = (sfit_recall_args){
        .map = {.x = f->returned, .y = *to}, .step = step, .first_channel = first_channel};
    return send(s, &op);
}

/* Whether anything will read the gradient of the states before step t. */
static bool reaches_earlier(const scanner *s, int32_t t) {
    const int64_t step = s->op->at.first_step + t;
    const int64_t window = s->a->cell.truncate;
    return s->omits_nothing ||
           (step > 0 && (t > 0 || s->a->carries) && (window == 0 || step % window != 0));
}

static sfit_status send_back(const scanner *s, int32_t map, int32_t t) {
    const sfit_cell_args *cell = &s->a->cell;
    const sfit_feedback *f = &s->a->feedback[map];
    const bool to_input = f->form.with_input && cell->dz.channels;
    if (to_input || reaches_earlier(s, t)) {
        const sfit_op op = sfit_scan_product(s->op, map, t);
        SFIT_TRY(send(s, &op));
    }
    if (to_input) {
        SFIT_TRY(restore(s, f, 0, &cell->dz, t));
    }
    return reaches_earlier(s, t) ? restore(s, f, f->returned.channels - cell->carry.channels,
                                           &cell->carry, f->form.state)
                                 : SFIT_OK;
}

static sfit_status step_backward(const scanner *s, int32_t t) {
    const sfit_op op = sfit_scan_formula(s->op, t);
    SFIT_TRY(send(s, &op));
    for (int32_t map = 0; map < s->a->maps; map++) {
        SFIT_TRY(send_back(s, map, t));
    }
    return SFIT_OK;
}

sfit_status sfit_scan_run_some(const sfit_op *scan, int32_t done, int32_t count,
                               sfit_op_visitor *visit, void *context, sfit_error *error) {
    const scanner s = {scan, &scan->scan, visit, context, error, false};
    const int32_t steps = s.a->cell.y.steps;
    if (done == 0 && scan->kind == SFIT_OP_SCAN_BACKWARD && !s.a->carries) {
        sfit_op op = op_like(scan, SFIT_OP_ZERO);
        op.zero = (sfit_zero_args){{.y = s.a->cell.carry}, sfit_tensor_bytes(&s.a->cell.carry)};
        SFIT_TRY(send(&s, &op));
    }
    for (int32_t at = done; at < done + count; at++) {
        SFIT_TRY(scan->kind == SFIT_OP_SCAN ? step_forward(&s, at)
                                            : step_backward(&s, steps - 1 - at));
    }
    return SFIT_OK;
}

sfit_status sfit_scan_run(const sfit_op *scan, sfit_op_visitor *visit, void *context,
                          sfit_error *error) {
    return sfit_scan_run_some(scan, 0, scan->scan.cell.y.steps, visit, context, error);
}

sfit_status sfit_scan_prepare(const sfit_op *scan, sfit_op_visitor *visit, void *context,
                              sfit_error *error) {
    const scanner s = {scan, &scan->scan, visit, context, error, true};
    return scan->kind == SFIT_OP_SCAN ? step_forward(&s, 0) : step_backward(&s, 0);
}

typedef struct tally {
    sfit_op_coster *cost_of;
    void *context;
    double steps;
    sfit_op_cost total;
} tally;

static sfit_status add_cost(void *context, const sfit_op *op, sfit_error *error) {
    tally *t = context;
    sfit_op_cost one = {0};
    SFIT_TRY(t->cost_of(t->context, op, &one, error));
    t->total.scratch_bytes = sfit_max(t->total.scratch_bytes, one.scratch_bytes);
    t->total.seconds += t->steps * one.seconds;
    t->total.launches += t->steps * one.launches;
    t->total.moved_bytes += t->steps * one.moved_bytes;
    t->total.extra_bytes += t->steps * one.extra_bytes;
    return SFIT_OK;
}

sfit_status sfit_scan_cost(const sfit_op *scan, sfit_op_coster *cost_of, void *context,
                           sfit_op_cost *cost, sfit_error *error) {
    tally t = {cost_of, context, scan->scan.cell.y.steps, {0}};
    sfit_op one_step = *scan; /* so that a formula is charged for no more than it touches */
    sfit_cell_args *cell = &one_step.scan.cell;
    cell->z.steps = cell->y.steps = cell->dz.steps = 1;
    for (int32_t at = 0; at < SFIT_FORMULA_INPUTS - 1; at++) {
        cell->formula.x[at].steps = cell->formula.dx[at].steps = 1;
    }
    SFIT_TRY(sfit_scan_prepare(&one_step, add_cost, &t, error));
    *cost = t.total;
    return SFIT_OK;
}
