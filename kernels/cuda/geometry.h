/* How the kernels share work among threads, and the scratch that follows from it. Plain C, so
 * that a build without CUDA plans the same bytes. Nothing here depends on the card, so neither
 * does the order of any sum. */
#ifndef SFIT_KERNELS_CUDA_GEOMETRY_H
#define SFIT_KERNELS_CUDA_GEOMETRY_H

#include "kernels/cuda/formula_geometry.h"
#include "kernels/cuda/frame_geometry.h"
#include "kernels/equations/loss_terms.h"
#include "kernels/op.h"

enum {
    SFIT_CUDA_WARP = 32,
    SFIT_CUDA_THREADS = 128,
    SFIT_CUDA_VECTOR_BYTES = 16,
    SFIT_CUDA_LINE_LANES = 8,    /* threads whose vectors fill a cache line */
    SFIT_CUDA_SEGMENT_STEPS = 8, /* a cell's backward pass holds so many states at once */
    SFIT_CUDA_QUAD_PLACES = 4,
    SFIT_CUDA_RUN_ROWS = 16,        /* rows that a thread sums in fp32 before it goes to double */
    SFIT_CUDA_SUMMING_BLOCKS = 1024 /* each leaves partial results in scratch */
};

SFIT_INLINE int64_t sfit_cuda_align(int64_t bytes) {
    return sfit_ceil_div(bytes, 256) * 256;
}

SFIT_INLINE int32_t sfit_cuda_vector_channels(sfit_storage real) {
    return SFIT_CUDA_VECTOR_BYTES / (real == SFIT_F32 ? 4 : 2);
}

/* Neighbouring channels that one thread takes: a vector, or four one by one in an odd row. */
SFIT_INLINE int32_t sfit_cuda_thread_channels(const sfit_tensor *real) {
    const int32_t vector = sfit_cuda_vector_channels(real->storage);
    return real->channels % vector == 0 ? vector : 4;
}

/* The padding at the end of a row of bits must be written too. */
SFIT_INLINE int64_t sfit_cuda_stored_channels(const sfit_tensor *t) {
    return t->storage == SFIT_BITS ? sfit_row_bytes(t) * 8 : (int64_t)t->channels;
}

SFIT_INLINE int32_t sfit_cuda_power_of_two(int64_t at_least) {
    int32_t power = 1;
    while (power < at_least) {
        power *= 2;
    }
    return power;
}

/* A block takes one tile of channels, `lanes` threads wide, and one stripe of the rows. */
typedef struct sfit_cuda_tiling {
    int32_t lanes;
    int64_t tiles, stripes;
} sfit_cuda_tiling;

SFIT_INLINE sfit_cuda_tiling sfit_cuda_tile(int64_t row_threads, int64_t most_lanes) {
    sfit_cuda_tiling tiling;
    tiling.lanes = sfit_cuda_power_of_two(sfit_min(row_threads, most_lanes));
    tiling.tiles = sfit_ceil_div(row_threads, tiling.lanes);
    tiling.stripes = 1;
    return tiling;
}

SFIT_INLINE int64_t sfit_cuda_sums_bytes(int64_t groups, int64_t channels) {
    return groups * 2 * channels * (int64_t)sizeof(double);
}

/* For the sums over x's rows, in `groups` groups of steps. */
SFIT_INLINE sfit_cuda_tiling sfit_cuda_column_tiling(const sfit_tensor *x, int64_t groups) {
    const int64_t row_threads = sfit_ceil_div(x->channels, sfit_cuda_thread_channels(x));
    sfit_cuda_tiling tiling = sfit_cuda_tile(row_threads, SFIT_CUDA_LINE_LANES);
    const int64_t block_rows = (int64_t)SFIT_CUDA_THREADS / tiling.lanes * SFIT_CUDA_RUN_ROWS;
    tiling.stripes = sfit_min(sfit_ceil_div(sfit_rows(x) / groups, block_rows),
                              sfit_ceil_div(SFIT_CUDA_SUMMING_BLOCKS, tiling.tiles * groups));
    return tiling;
}

/* Fewer groups may have more stripes each, so this bounds their product. */
SFIT_INLINE int64_t sfit_cuda_column_scratch(const sfit_tensor *x, int64_t groups) {
    const int64_t stripes = sfit_cuda_column_tiling(x, 1).stripes;
    return sfit_cuda_align(sfit_cuda_sums_bytes(stripes + groups - 1, x->channels));
}

/* A pool window's pixels lie in one warp, on `window_places` sets of lanes. Windows that the edge
 * cuts short are counted in the backward passes, since the norm gives their pixels a gradient. */
typedef struct sfit_cuda_cell_grid {
    sfit_cuda_tiling tiling;
    int32_t window_places, windows_high, windows_wide;
    int64_t windows; /* in all samples */
} sfit_cuda_cell_grid;

SFIT_INLINE sfit_cuda_cell_grid sfit_cuda_cell_grid_for(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const bool forward = op->kind == SFIT_OP_CELL;
    const int64_t channels = sfit_cuda_stored_channels(&cell->y);
    sfit_cuda_cell_grid grid;
    grid.window_places = sfit_cuda_power_of_two((int64_t)cell->pool_size[0] * cell->pool_size[1]);
    grid.windows_high =
        forward ? cell->y.height : (int32_t)sfit_ceil_div(cell->z.height, cell->pool_size[0]);
    grid.windows_wide =
        forward ? cell->y.width : (int32_t)sfit_ceil_div(cell->z.width, cell->pool_size[1]);
    grid.windows = (int64_t)cell->z.samples * grid.windows_high * grid.windows_wide;
    grid.tiling =
        sfit_cuda_tile(sfit_ceil_div(channels, sfit_cuda_thread_channels(&cell->z)),
                       sfit_min(SFIT_CUDA_LINE_LANES, SFIT_CUDA_WARP / grid.window_places));
    grid.tiling.stripes =
        sfit_ceil_div(grid.windows, SFIT_CUDA_THREADS / (grid.tiling.lanes * grid.window_places));
    if (!forward) {
        const int64_t blocks = (op->kind == SFIT_OP_CELL_SUMS ? 1 : 4) * SFIT_CUDA_SUMMING_BLOCKS;
        grid.tiling.stripes =
            sfit_min(grid.tiling.stripes, sfit_ceil_div(blocks, grid.tiling.tiles));
    }
    return grid;
}

SFIT_INLINE int64_t sfit_cuda_cell_groups(const sfit_cell_args *cell) {
    return cell->per_step ? cell->y.steps : 1;
}

/* A neuron with two states has half as many steps in a segment. */
SFIT_INLINE int32_t sfit_cuda_segment_steps(const sfit_cell_args *cell) {
    return cell->neuron.has_synapse ? SFIT_CUDA_SEGMENT_STEPS / 2 : SFIT_CUDA_SEGMENT_STEPS;
}

/* The backward passes' scratch begins with CELL_SUMS's partial sums, or with CELL_BACKWARD's means
 * or its partial sums for the bias. From `learned` on are the sums of sfit_neuron_retreat: the
 * totals, then each block's. From `checkpoints` on is each thread's state at the start of every
 * segment but the first and the last. */
typedef struct sfit_cuda_cell_scratch {
    int64_t learned, checkpoints, bytes;
} sfit_cuda_cell_scratch;

SFIT_INLINE sfit_cuda_cell_scratch sfit_cuda_tiled_scratch(const sfit_op *op,
                                                           sfit_cuda_tiling tiling,
                                                           int64_t thread_neurons) {
    const sfit_cell_args *cell = &op->cell;
    const int64_t blocks = tiling.tiles * tiling.stripes;
    const int64_t sums = sfit_cuda_sums_bytes(sfit_cuda_cell_groups(cell), cell->z.channels);
    const int64_t copies = op->kind == SFIT_OP_CELL_SUMS ? tiling.stripes : 1;
    const bool learns = op->kind == SFIT_OP_CELL_BACKWARD && cell->neuron.unfolded;
    const int64_t learned = learns ? (1 + blocks) * SFIT_LEARNED_KINDS : 0;
    const int64_t segments = sfit_ceil_div(cell->y.steps, sfit_cuda_segment_steps(cell));
    const int64_t saved = cell->has_neuron ? sfit_max(segments - 2, 0) : 0;
    const int64_t states =
        blocks * SFIT_CUDA_THREADS * thread_neurons * sfit_neuron_states(&cell->neuron);
    sfit_cuda_cell_scratch scratch;
    const int64_t of_bias = cell->bias_gradient.channels ? tiling.stripes * cell->z.channels : 0;
    scratch.learned =
        sfit_cuda_align(cell->has_norm ? copies * sums : of_bias * (int64_t)sizeof(double));
    scratch.checkpoints = scratch.learned + sfit_cuda_align(learned * (int64_t)sizeof(double));
    scratch.bytes = scratch.checkpoints + saved * states * (int64_t)sizeof(float);
    return scratch;
}

SFIT_INLINE sfit_cuda_cell_scratch sfit_cuda_cell_scratch_for(const sfit_op *op) {
    return sfit_cuda_tiled_scratch(op, sfit_cuda_cell_grid_for(op).tiling,
                                   sfit_cuda_thread_channels(&op->cell.z));
}

/* The four places that a thread of the fast cell kernels holds: see quad.cuh. */
typedef enum sfit_cuda_quads {
    SFIT_CUDA_NO_QUADS, /* the op takes the general kernels */
    SFIT_CUDA_WINDOWS,
    SFIT_CUDA_FOUR_PIXELS,
    SFIT_CUDA_FOUR_SAMPLES
} sfit_cuda_quads;

/* What the fast kernels ask of a layer, whatever its samples and steps. */
SFIT_INLINE bool sfit_cuda_cell_is_common(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const sfit_neuron *n = &cell->neuron;
    const bool halves = cell->pooling == SFIT_POOL_MAX && cell->pool_size[0] == 2 &&
                        cell->pool_size[1] == 2 && cell->z.height % 2 == 0 &&
                        cell->z.width % 2 == 0;
    const bool smooth = n->surrogate <= SFIT_SURROGATE_SIGMOID && n->alpha > 0.0F;
    return cell->has_neuron && !n->unfolded && !cell->emit_membrane && !cell->lengths.channels &&
           sfit_cuda_thread_channels(&cell->z) == 8 &&
           (cell->pooling == SFIT_POOL_NONE || halves) && (op->kind == SFIT_OP_CELL || smooth);
}

SFIT_INLINE sfit_cuda_quads sfit_cuda_quads_for(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const sfit_tensor *z = &cell->z;
    /* Quads, and the bytes within four samples, are counted in 31 bits. */
    const bool fits = z->samples * sfit_pixels(z) <= INT32_MAX &&
                      sfit_frame_bytes(z) * sfit_max(cell->y.steps, 2) <= INT32_MAX / 4;
    const bool adds_each_step =
        op->accumulate && op->kind == SFIT_OP_CELL_BACKWARD && (z->steps > 1 || cell->has_norm);
    if (!sfit_cuda_cell_is_common(op) || !fits || adds_each_step) {
        return SFIT_CUDA_NO_QUADS;
    }
    if (cell->pooling == SFIT_POOL_MAX) {
        return SFIT_CUDA_WINDOWS;
    }
    if (sfit_pixels(z) % SFIT_CUDA_QUAD_PLACES == 0) {
        return SFIT_CUDA_FOUR_PIXELS;
    }
    return z->samples % SFIT_CUDA_QUAD_PLACES == 0 ? SFIT_CUDA_FOUR_SAMPLES : SFIT_CUDA_NO_QUADS;
}

SFIT_INLINE sfit_cuda_tiling sfit_cuda_quad_tiling(const sfit_op *op) {
    const sfit_tensor *z = &op->cell.z;
    const int64_t quads = sfit_ceil_div(z->samples * sfit_pixels(z), SFIT_CUDA_QUAD_PLACES);
    const int64_t blocks = (op->kind == SFIT_OP_CELL_SUMS ? 1 : 2) * SFIT_CUDA_SUMMING_BLOCKS;
    sfit_cuda_tiling tiling =
        sfit_cuda_tile(sfit_cuda_stored_channels(&op->cell.y) / 2, SFIT_CUDA_WARP);
    tiling.stripes = sfit_min(sfit_ceil_div(quads, SFIT_CUDA_THREADS / tiling.lanes),
                              sfit_ceil_div(blocks, tiling.tiles));
    return tiling;
}

SFIT_INLINE sfit_cuda_cell_scratch sfit_cuda_quad_scratch_for(const sfit_op *op) {
    return sfit_cuda_tiled_scratch(op, sfit_cuda_quad_tiling(op), 2 * SFIT_CUDA_QUAD_PLACES);
}

/* The scratch of an op that needs neither cuDNN nor cuBLAS. */
SFIT_INLINE int64_t sfit_cuda_kernel_scratch(const sfit_op *op) {
    switch (op->kind) {
    case SFIT_OP_NORM_SUMS:
        return sfit_cuda_column_scratch(&op->norm.x, op->norm.per_step ? op->norm.x.steps : 1);
    case SFIT_OP_POOL_BACKWARD: /* the means of the norm's sums */
        return op->pool.sums.channels
                   ? sfit_cuda_sums_bytes(op->pool.per_step ? op->pool.x.steps : 1,
                                          op->pool.x.channels)
                   : 0;
    case SFIT_OP_CELL_SUMS:
    case SFIT_OP_CELL_BACKWARD:
        /* Which kernel runs can change with a tile's size, or be switched after planning. */
        return sfit_max(sfit_cuda_cell_scratch_for(op).bytes,
                        sfit_cuda_cell_is_common(op) ? sfit_cuda_quad_scratch_for(op).bytes : 0);
    case SFIT_OP_FORMULA:
    case SFIT_OP_FORMULA_SUMS:
    case SFIT_OP_FORMULA_BACKWARD:
        return sfit_cuda_formula_scratch(op);
    case SFIT_OP_BIAS_GRADIENT:
        return sfit_cuda_column_scratch(&op->map.x, 1);
    case SFIT_OP_FRAME_NORM:
    case SFIT_OP_FRAME_NORM_BACKWARD:
        return sfit_cuda_frame_norm_scratch(&op->frame_norm);
    case SFIT_OP_MIX_BACKWARD:
        return sfit_cuda_mix_scratch(&op->mix);
    case SFIT_OP_LOSS_GATHER:
    case SFIT_OP_LOSS:
        return sfit_loss_scratch_bytes(op);
    case SFIT_OP_SQUARES:
        return SFIT_CUDA_SUMMING_BLOCKS * (int64_t)sizeof(double);
    default:
        return 0;
    }
}

SFIT_INLINE bool sfit_cuda_cell_learns(const sfit_cell_args *cell) {
    bool learns = false;
    for (int kind = 0; kind < SFIT_LEARNED_KINDS; kind++) {
        learns = learns || cell->learned_gradient[kind].channels != 0;
    }
    return learns;
}

/* The general kernel needs the norm's means worked out beforehand. */
SFIT_INLINE int32_t sfit_cuda_cell_backward_launches(const sfit_op *op) {
    const sfit_cell_args *cell = &op->cell;
    const bool means = cell->sums.channels && sfit_cuda_quads_for(op) == SFIT_CUDA_NO_QUADS;
    return 1 + (means ? 1 : 0) + (cell->bias_gradient.channels ? 1 : 0) +
           (sfit_cuda_cell_learns(cell) ? 2 : 0);
}

/* The kernels that such an op launches. Most sums take two: one for parts, one for their total. */
SFIT_INLINE int32_t sfit_cuda_kernel_launches(const sfit_op *op) {
    switch (op->kind) {
    case SFIT_OP_CELL_BACKWARD:
        return sfit_cuda_cell_backward_launches(op);
    case SFIT_OP_FORMULA:
    case SFIT_OP_FORMULA_SUMS:
    case SFIT_OP_FORMULA_BACKWARD:
    case SFIT_OP_FORMULA_TABLE:
    case SFIT_OP_FORMULA_GRADIENTS:
        return sfit_cuda_formula_launches(op);
    case SFIT_OP_FRAME_NORM:
    case SFIT_OP_FRAME_NORM_BACKWARD:
        return sfit_cuda_frame_norm_launches(op);
    case SFIT_OP_MIX:
    case SFIT_OP_MIX_BACKWARD:
        return sfit_cuda_mix_launches(op);
    case SFIT_OP_POOL_BACKWARD:
        return op->pool.sums.channels ? 2 : 1;
    case SFIT_OP_LOSS_GATHER:
        return (op->loss.reduced.channels ? 1 : 0) + (op->loss.over_time == SFIT_OVER_EACH ? 2 : 0);
    case SFIT_OP_NORM_SUMS:
    case SFIT_OP_CELL_SUMS:
    case SFIT_OP_BIAS_GRADIENT:
    case SFIT_OP_SQUARES:
        return 2;
    case SFIT_OP_LOSS:
        return op->loss.predictions.channels ? 3 : 2;
    default:
        return 1;
    }
}

#endif
