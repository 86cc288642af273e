/* How the frame norm's and MIX's parts lay out their scratch. */
#ifndef SFIT_KERNELS_CPU_FRAME_SIZES_H
#define SFIT_KERNELS_CPU_FRAME_SIZES_H

#include "kernels/equations/frame_norm.h"
#include "kernels/equations/mix.h"

/* A part has its sums for gamma and for beta, a channel's sums, and a channel's moments. */
static inline int64_t sfit_frame_norm_room_bytes(const sfit_frame_norm_args *a) {
    const int64_t affine = sfit_frame_norm_learns(a) ? 2 * sfit_frame_norm_parameters(a) : 0;
    const int64_t doubles = affine + (int64_t)SFIT_SET_SUMS * a->x.channels;
    return sfit_ceil_to(
        doubles * (int64_t)sizeof(double) + a->x.channels * (int64_t)sizeof(sfit_set_moments), 64);
}

#define SFIT_MIX_TILE 128 /* elements that are taken through time together */

/* After all the parts' sums, each has a tile for every step of the state, of x and of y. */
static inline int64_t sfit_mix_tiles(const sfit_op *op) {
    return sfit_mix_past(&op->mix) + (op->kind == SFIT_OP_MIX ? 1 : 2) * (int64_t)op->mix.x.steps;
}

static inline int64_t sfit_mix_sums_bytes(const sfit_op *op, int32_t parts) {
    return sfit_ceil_to(parts * sfit_mix_sums(&op->mix) * (int64_t)sizeof(double), 64);
}

static inline int64_t sfit_mix_scratch_bytes(const sfit_op *op, int32_t parts) {
    return sfit_mix_sums_bytes(op, parts) +
           parts * sfit_mix_tiles(op) * SFIT_MIX_TILE * (int64_t)sizeof(float);
}

#endif
