/* The arguments of the ops that work along a frame's axes: 0 is the channels, 1 the height and 2
 * the width. With `accumulate` each adds to its result, which is then real. */
#ifndef SFIT_KERNELS_OPS_AXES_H
#define SFIT_KERNELS_OPS_AXES_H

#include "kernels/tensor.h"

/* PLACE: y is x and, if it is given, x2, each with its first element at its origin, and zeros
 * elsewhere. The two do not overlap, and what falls outside y is dropped. So it joins, cuts and
 * pads, and is its own backward pass. A packed y has a scale that all the values are multiples of.
 */
typedef struct sfit_place_args {
    sfit_tensor x, x2, y; /* any */
    int32_t origin[2][3];
} sfit_place_args;

#define SFIT_PERMUTE_AXES 6

/* Walks a frame's elements, which are counted in C, H, W order. Unused axes have extent 1. */
typedef struct sfit_permutation {
    int32_t extents[SFIT_PERMUTE_AXES], strides[SFIT_PERMUTE_AXES];
} sfit_permutation;

/* PERMUTE: y's elements are x's in the order of the walk. y has x's storage, or is real. */
typedef struct sfit_permute_args {
    sfit_tensor x, y;
    sfit_permutation walk;
} sfit_permute_args;

/* Where the walk is at its element `index`. */
SFIT_INLINE int32_t sfit_permuted_index(const sfit_permutation *walk, int32_t index) {
    int32_t source = 0;
    for (int axis = SFIT_PERMUTE_AXES - 1; axis >= 0; axis--) {
        source += index % walk->extents[axis] * walk->strides[axis];
        index /= walk->extents[axis];
    }
    return source;
}

typedef enum sfit_reduction {
    SFIT_REDUCE_SUM,
    SFIT_REDUCE_MEAN,
    SFIT_REDUCE_MAX,      /* equal maxima share the gradient */
    SFIT_REDUCE_FIRST_MAX /* the first of them in C, H, W order gets it */
} sfit_reduction;

/* Each element of y comes from a block of x. y's channels divide x's, and its height and width are
 * x's or 1.
 *
 * REDUCE:          x (any) to y (any; a maximum has x's storage). A maximum also writes `marks`, if
 *                  they are given.
 * REDUCE_BACKWARD: dx (real) from dy. A maximum is also given x, and the y and marks that REDUCE
 *                  made of it. */
typedef struct sfit_reduce_args {
    sfit_tensor x, y, dx, dy;
    sfit_tensor marks; /* raw: int32, shaped as y; see sfit_maximum */
    sfit_reduction how;
} sfit_reduce_args;

SFIT_INLINE bool sfit_is_maximum(sfit_reduction how) {
    return how >= SFIT_REDUCE_MAX;
}

#endif
