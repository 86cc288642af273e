/* How a formula's kernels share out their work, and the scratch that follows from it.
 *
 * A thread has four channels of one stripe of the samples and one of y's pixels, and takes those
 * sites through time one after another. It alone adds to its partial sums, so they need no atomics
 * and have one order. */
#ifndef SFIT_KERNELS_CUDA_FORMULA_GEOMETRY_H
#define SFIT_KERNELS_CUDA_FORMULA_GEOMETRY_H

#include "kernels/equations/formula_ops.h"

enum {
    SFIT_FORMULA_CHANNELS = 4,
    SFIT_FORMULA_WARP = 32,
    SFIT_FORMULA_WINNER_VALUES = 2,
    SFIT_FORMULA_SHARED_REGISTERS = 96, /* fill the 48 KiB that any card gives a block */
    SFIT_FORMULA_MOST_STRIPES = 8192,
    SFIT_FORMULA_MOST_THREADS = 1 << 17,
    SFIT_FORMULA_LEAST_THREADS = 2048,     /* however much scratch they need; */
    SFIT_FORMULA_THREADS_BYTES = 64 << 20, /* more must fit in this */
    SFIT_FORMULA_PIECE_BYTES = 3840        /* of a formula, in one kernel's arguments */
};

/* The formula's own, and then each parameter's gradient summed over time. */
SFIT_INLINE int32_t sfit_cuda_register_rows(const sfit_op *op) {
    const sfit_formula *f = op->cell.formula.code;
    return f->registers + (sfit_formula_learns(op) ? f->parameters : 0);
}

/* What a thread keeps in scratch for each of its channels. Going forward that is each step's pool
 * so far, and going back each step's winner of a maximum and the replay's states. */
SFIT_INLINE int64_t sfit_cuda_held_values(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const sfit_formula *f = cell->formula.code;
    const int64_t steps = sfit_formula_steps(cell);
    if (op->kind == SFIT_OP_FORMULA) {
        return sfit_cell_window(cell) > 1 ? steps : 0;
    }
    return steps * ((cell->pooling == SFIT_POOL_MAX ? SFIT_FORMULA_WINNER_VALUES : 0) +
                    (f->back_replays ? f->states : 0));
}

/* Those, and the registers if there are too many for shared memory. */
SFIT_INLINE int64_t sfit_cuda_scratch_values(const sfit_op *op) {
    const int32_t rows = sfit_cuda_register_rows(op);
    return sfit_cuda_held_values(op) + (rows > SFIT_FORMULA_SHARED_REGISTERS ? rows : 0);
}

SFIT_INLINE bool sfit_varies_by_place(const sfit_table_part *part) {
    return part->extent[SFIT_BY_ROW] > 1 || part->extent[SFIT_BY_COLUMN] > 1;
}

/* A parameter's partial sums are double [sample stripes][these steps][rows][channels], with a row
 * for each pixel of the neurons if it varies by place, and otherwise for each stripe of pixels. */
SFIT_INLINE int64_t sfit_cuda_partial_steps(const sfit_op *op, int32_t index) {
    const sfit_formula_parameter *parameter = &op->cell.formula.code->parameter[index];
    if (!sfit_formula_learns(op) || !parameter->learns) {
        return 0;
    }
    return parameter->part.extent[SFIT_BY_STEP] > 1 ? sfit_formula_steps(&op->cell) : 1;
}

/* FORMULA_SUMS's partial sums for each channel of a stripe. */
SFIT_INLINE int64_t sfit_cuda_formula_norm_sums(const sfit_op *op) {
    return op->kind == SFIT_OP_FORMULA_SUMS ? 2 * (op->cell.per_step ? op->cell.y.steps : 1) : 0;
}

typedef struct sfit_cuda_formula_grid {
    int64_t row_threads, sample_stripes, pixel_stripes;
    int64_t threads; /* in whole warps */
    int32_t register_rows;
    bool registers_are_shared;
    int64_t scratch_bytes; /* enough for all smaller extents too */
} sfit_cuda_formula_grid;

SFIT_INLINE sfit_cuda_formula_grid sfit_cuda_formula_grid_for(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const sfit_formula *f = cell->formula.code;
    const int64_t window = sfit_cell_window(cell);
    const int64_t pixels = sfit_pixels(&cell->y);
    int64_t doubles = sfit_cuda_formula_norm_sums(op);
    int64_t for_all_pixels = 0; /* needed even if one stripe takes them all */
    for (int32_t at = 0; at < f->parameters; at++) {
        const bool by_place = sfit_varies_by_place(&f->parameter[at].part);
        doubles += sfit_cuda_partial_steps(op, at) * (by_place ? window : 1);
        for_all_pixels += by_place ? sfit_cuda_partial_steps(op, at) * pixels * window : 0;
    }
    const int64_t values_bytes = SFIT_FORMULA_CHANNELS * (4 * sfit_cuda_scratch_values(op));
    const int64_t each = values_bytes + SFIT_FORMULA_CHANNELS * (8 * doubles);
    /* The padding at the end of a row of bits must be written too. */
    const int64_t channels =
        cell->y.storage == SFIT_BITS ? sfit_row_bytes(&cell->y) * 8 : cell->y.channels;
    sfit_cuda_formula_grid grid;
    grid.row_threads = sfit_ceil_div(channels, SFIT_FORMULA_CHANNELS);
    const int64_t sites = sfit_min(pixels * cell->y.samples, SFIT_FORMULA_MOST_STRIPES);
    const int64_t least = sfit_max(SFIT_FORMULA_LEAST_THREADS, grid.row_threads);
    const int64_t most =
        sfit_max(sfit_min(SFIT_FORMULA_MOST_THREADS, grid.row_threads * sites), grid.row_threads);
    const int64_t room = sfit_min(most * each, sfit_max(least * each, SFIT_FORMULA_THREADS_BYTES));
    const int64_t stripes = (each > 0 ? room / each : most) / grid.row_threads;
    grid.pixel_stripes = sfit_min(pixels, stripes);
    grid.sample_stripes = sfit_min(cell->y.samples, stripes / grid.pixel_stripes);
    grid.threads = sfit_ceil_to(grid.row_threads * grid.sample_stripes * grid.pixel_stripes,
                                SFIT_FORMULA_WARP);
    grid.register_rows = sfit_cuda_register_rows(op);
    grid.registers_are_shared = grid.register_rows <= SFIT_FORMULA_SHARED_REGISTERS;
    grid.scratch_bytes =
        room + SFIT_FORMULA_WARP * values_bytes + 8 * for_all_pixels * cell->y.channels;
    return grid;
}

SFIT_INLINE int64_t sfit_cuda_formula_scratch(const sfit_op *op) {
    return sfit_cuda_formula_grid_for(op).scratch_bytes;
}

SFIT_INLINE int32_t sfit_learning_parameters(const sfit_formula *f) {
    int32_t count = 0;
    for (int32_t at = 0; at < f->parameters; at++) {
        count += f->parameter[at].learns ? 1 : 0;
    }
    return count;
}

/* For the five ops that have a formula. Partial sums are cleared first, and totalled after. */
SFIT_INLINE int32_t sfit_cuda_formula_launches(const sfit_op *op) {
    if (op->kind == SFIT_OP_FORMULA_TABLE) {
        const sfit_formula *f = op->table.code;
        return (int32_t)sfit_ceil_div(sfit_formula_bytes(f), SFIT_FORMULA_PIECE_BYTES) +
               (f->coefficients > 0 ? 1 : 0);
    }
    if (op->kind == SFIT_OP_FORMULA_GRADIENTS) {
        return sfit_learning_parameters(op->table.code);
    }
    if (op->kind == SFIT_OP_FORMULA_SUMS) {
        return 3;
    }
    return sfit_formula_learns(op) ? 2 + sfit_learning_parameters(op->cell.formula.code) : 1;
}

#endif
