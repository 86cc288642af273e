/* The work and the scratch of PLACE, PERMUTE, the reductions and MATMUL: see kernels.h. */
#ifndef SFIT_KERNELS_CPU_AXES_SIZES_H
#define SFIT_KERNELS_CPU_AXES_SIZES_H

#include "kernels/cpu/split.h"

/* PERMUTE has two images of a frame for each part that has a frame. */
static inline int64_t sfit_permute_image_floats(const sfit_op *op) {
    return sfit_ceil_to(sfit_pixels(&op->permute.x) * op->permute.x.channels, SFIT_LINE_FLOATS);
}

/* A part of MATMUL makes a tile of one head of y at a time, from blocks of floats that stay in the
 * caches. These are the most lines of each factor and the most depth, all in whole cache lines. */
typedef struct sfit_matmul_tile {
    int64_t lines[2], depth;
} sfit_matmul_tile;

static inline sfit_matmul_tile sfit_matmul_tile_of(const sfit_matmul_args *a) {
    const sfit_factor first = sfit_factor_of(a, 0);
    const int64_t columns = sfit_pixels(&a->y);
    return (sfit_matmul_tile){{sfit_min(sfit_ceil_to(first.lines, SFIT_LINE_FLOATS), 64),
                               sfit_min(sfit_ceil_to(columns, SFIT_LINE_FLOATS), 96)},
                              sfit_min(sfit_ceil_to(first.depth, SFIT_LINE_FLOATS), 128)};
}

/* The two blocks, the first once more before it is transposed, and the sums with and without the
 * padding of their rows. */
static inline int64_t sfit_matmul_part_floats(sfit_matmul_tile tile) {
    return (2 * tile.lines[0] + tile.lines[1]) * tile.depth + 2 * tile.lines[0] * tile.lines[1];
}

static inline int64_t sfit_axes_scratch_bytes(const sfit_op *op, int32_t parts) {
    const int64_t floats =
        op->kind == SFIT_OP_MATMUL
            ? parts * sfit_matmul_part_floats(sfit_matmul_tile_of(&op->matmul))
            : sfit_min(parts, sfit_frames(&op->permute.y)) * 2 * sfit_permute_image_floats(op);
    return floats * (int64_t)sizeof(float);
}

static inline int64_t sfit_axes_work(const sfit_op *op) {
    enum {
        MULTIPLY_ADDS_FOR_AN_ELEMENT = 12, /* that take as long as to move one */
        PERMUTE_PASSES = 4
    };
    const sfit_matmul_args *product = &op->matmul;
    switch (op->kind) {
    case SFIT_OP_PLACE:
        return sfit_elements(&op->place.y);
    case SFIT_OP_PERMUTE:
        return PERMUTE_PASSES * sfit_elements(&op->permute.y);
    case SFIT_OP_REDUCE:
        return sfit_elements(&op->reduce.x);
    case SFIT_OP_REDUCE_BACKWARD:
        return sfit_elements(&op->reduce.dx);
    default:
        return sfit_elements(&product->x[0]) + sfit_elements(&product->x[1]) +
               sfit_elements(&product->y) +
               (int64_t)fmin(sfit_matmul_work(product) / MULTIPLY_ADDS_FOR_AN_ELEMENT, 0x1p60);
    }
}

#endif
