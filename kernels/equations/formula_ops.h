/* What every back end works out from a formula's op. */
#ifndef SFIT_EQUATIONS_FORMULA_OPS_H
#define SFIT_EQUATIONS_FORMULA_OPS_H

#include "kernels/equations/operations.h"
#include "kernels/op.h"

SFIT_INLINE bool sfit_runs_formula(sfit_op_kind kind) {
    return kind == SFIT_OP_FORMULA || kind == SFIT_OP_FORMULA_SUMS ||
           kind == SFIT_OP_FORMULA_BACKWARD;
}

SFIT_INLINE int32_t sfit_cell_window(const sfit_cell_args *cell) {
    return cell->pool_size[0] * cell->pool_size[1];
}

SFIT_INLINE int32_t sfit_formula_steps(const sfit_cell_args *cell) {
    return cell->formula.steps ? cell->formula.steps : cell->y.steps;
}

/* The extents of the neurons that the op runs. */
SFIT_INLINE sfit_tensor sfit_formula_neurons(const sfit_cell_args *cell) {
    sfit_tensor neurons = cell->y;
    neurons.steps = sfit_formula_steps(cell);
    neurons.height *= cell->pool_size[0];
    neurons.width *= cell->pool_size[1];
    return neurons;
}

SFIT_INLINE const sfit_tensor *sfit_formula_input(const sfit_cell_args *cell, int32_t index) {
    return index == 0 ? &cell->z : &cell->formula.x[index - 1];
}

SFIT_INLINE const sfit_tensor *sfit_formula_input_gradient(const sfit_cell_args *cell,
                                                           int32_t index) {
    return index == 0 ? &cell->dz : &cell->formula.dx[index - 1];
}

SFIT_INLINE bool sfit_formula_adds(const sfit_op *op, int32_t index) {
    return index == 0 ? op->accumulate : op->cell.formula.adds[index - 1];
}

/* Whether the op goes forward through its steps before it goes back: for the states, or to find
 * each window's maximum. */
SFIT_INLINE bool sfit_formula_replays(const sfit_op *op) {
    return op->kind != SFIT_OP_FORMULA &&
           (op->cell.formula.code->back_replays || op->cell.pooling == SFIT_POOL_MAX);
}

/* The floats that a replay keeps of each neuron and step. */
SFIT_INLINE int32_t sfit_formula_remembered(const sfit_cell_args *cell) {
    return cell->formula.code->states + (cell->pooling == SFIT_POOL_MAX ? 1 : 0);
}

/* Bit i: the op needs input i's data. */
SFIT_INLINE uint32_t sfit_formula_reads(const sfit_op *op) {
    const sfit_formula *f = op->cell.formula.code;
    const bool steps = op->kind == SFIT_OP_FORMULA || sfit_formula_replays(op);
    return (steps ? f->step_reads : 0U) | (op->kind == SFIT_OP_FORMULA ? 0U : f->back_reads) |
           (op->cell.has_norm ? 1U : 0U);
}

SFIT_INLINE bool sfit_formula_learns(const sfit_op *op) {
    return op->kind == SFIT_OP_FORMULA_BACKWARD && op->cell.formula.gradients.channels != 0;
}

/* For each neuron and step. */
SFIT_INLINE int64_t sfit_formula_instructions_run(const sfit_op *op) {
    const sfit_formula *f = op->cell.formula.code;
    const int32_t step = f->step.end - f->step.begin;
    if (op->kind == SFIT_OP_FORMULA) {
        return step;
    }
    return f->back.end - f->back.begin + (sfit_formula_replays(op) ? step : 0);
}

/* Whether FORMULA makes each bit of y from the bits at the same place in its inputs, so that a
 * table of truth gives it 32 at a time. */
SFIT_INLINE bool sfit_formula_is_logic(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const sfit_formula *f = cell->formula.code;
    const sfit_tensor *y = &cell->y;
    bool is = op->kind == SFIT_OP_FORMULA && y->storage == SFIT_BITS && f->states == 0 &&
              f->coefficients == 0 && !f->reads_time && !cell->fired.data && !cell->formula.steps &&
              cell->pooling == SFIT_POOL_NONE;
    for (int32_t at = 0; at < f->inputs; at++) {
        const sfit_tensor *x = sfit_formula_input(cell, at);
        is = is && x->data && x->storage == SFIT_BITS && x->steps == y->steps &&
             x->height == y->height && x->width == y->width && x->channels == y->channels;
    }
    return is;
}

/* Bit k of the result is y's bit where input i's is bit i of k. */
static inline uint32_t sfit_formula_truth(const sfit_cell_args *cell) {
    const sfit_formula *f = cell->formula.code;
    float registers[SFIT_FORMULA_REGISTERS] = {0};
    uint32_t truth = 0;
    sfit_load_constants(f, registers);
    for (uint32_t bits = 0; bits < 1U << f->inputs; bits++) {
        for (int32_t at = 0; at < f->inputs; at++) {
            registers[f->bank[SFIT_BANK_INPUT] + at] =
                (bits >> at & 1U) != 0 ? sfit_formula_input(cell, at)->scale : 0.0F;
        }
        sfit_run_code(f, f->step, registers);
        truth |= (registers[f->bank[SFIT_BANK_OUTPUT]] != 0.0F ? 1U : 0U) << bits;
    }
    return truth;
}

/* The bits of a row's last word that are channels and not padding. */
SFIT_INLINE uint32_t sfit_last_word_mask(const sfit_tensor *t) {
    return t->channels % 32 == 0 ? ~0U : (1U << t->channels % 32) - 1U;
}

#endif
