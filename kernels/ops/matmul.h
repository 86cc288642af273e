/* The product of two activations, for each frame and head. */
#ifndef SFIT_KERNELS_OPS_MATMUL_H
#define SFIT_KERNELS_OPS_MATMUL_H

#include "kernels/tensor.h"

typedef struct sfit_multiplication {
    int32_t heads;
    bool transposed[2];
    float scale;
} sfit_multiplication;

/* MATMUL: y = or += scale * op(x[0]) op(x[1]), op transposing the factors that are marked so. A
 * head of a frame is a matrix with a row for each of its consecutive channels, and a column for
 * each pixel. Both gradients are products of this kind too.
 *
 * Operands may be fp32 whatever the plan's precision, and y is never bits. Sums are taken in fp32
 * and all scales are applied last, so a product of spikes is exact up to 2^24. */
typedef struct sfit_matmul_args {
    sfit_tensor x[2], y; /* any */
    sfit_multiplication how;
} sfit_matmul_args;

/* A factor as kernels see it. Each of its lines is multiplied with each of the other's, and the
 * first factor's lines are y's channels and the second's its pixels. */
typedef struct sfit_factor {
    sfit_tensor tensor;    /* with a scale of 1 */
    bool lines_are_pixels; /* so the depth runs along the channels; otherwise the reverse */
    int32_t head_channels, lines, depth;
} sfit_factor;

SFIT_INLINE sfit_factor sfit_factor_of(const sfit_matmul_args *a, int which) {
    sfit_factor f;
    f.tensor = a->x[which];
    f.tensor.scale = 1;
    f.lines_are_pixels = a->how.transposed[which] == (which == 0);
    f.head_channels = f.tensor.channels / a->how.heads;
    f.lines = f.lines_are_pixels ? (int32_t)sfit_pixels(&f.tensor) : f.head_channels;
    f.depth = f.lines_are_pixels ? f.head_channels : (int32_t)sfit_pixels(&f.tensor);
    return f;
}

SFIT_INLINE float sfit_matmul_gain(const sfit_matmul_args *a) {
    return a->how.scale * a->x[0].scale * a->x[1].scale;
}

/* Whether each sum is a count of the bits that two lines share. */
SFIT_INLINE bool sfit_matmul_counts_bits(const sfit_matmul_args *a) {
    return a->x[0].storage == SFIT_BITS && a->x[1].storage == SFIT_BITS;
}

/* Its arithmetic in multiply-adds. Counting does a word of them at once, but has to line the bits
 * up first, and cannot use a CPU's vectors. */
SFIT_INLINE double sfit_matmul_work(const sfit_matmul_args *a) {
    const double all = (double)sfit_elements(&a->y) * sfit_factor_of(a, 0).depth;
    return sfit_matmul_counts_bits(a) ? all / 2 : all;
}

#endif
