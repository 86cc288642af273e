/* Group norm and layer norm. Their statistics come from one frame, so neither tiles, chunks of time
 * nor ranks have anything to share, and the backward pass works them out again. */
#ifndef SFIT_KERNELS_OPS_FRAME_NORM_H
#define SFIT_KERNELS_OPS_FRAME_NORM_H

#include "kernels/tensor.h"

/* A set is the elements that share a mean and a variance: a group of consecutive channels, at one
 * position or at all. */
typedef struct sfit_norm_sets {
    int32_t groups;
    bool each_position;
    /* Channel c at pixel p has element c * channel_stride + p * pixel_stride of gamma and beta. */
    int32_t channel_stride, pixel_stride;
    double eps;
} sfit_norm_sets;

/* FRAME_NORM:          y (real) = (x - mean) / sqrt(variance + eps) * gamma + beta.
 * FRAME_NORM_BACKWARD: y is the output's gradient. dx (real, optional) is written or, with
 *                      `accumulate`, added to. The two parameters' gradients are always added to.
 */
typedef struct sfit_frame_norm_args {
    sfit_tensor x, y, dx;
    sfit_tensor gamma, beta, gamma_gradient, beta_gradient; /* raw, optional: floats */
    sfit_norm_sets sets;
} sfit_frame_norm_args;

SFIT_INLINE int64_t sfit_frame_norm_parameters(const sfit_frame_norm_args *a) {
    return (a->sets.channel_stride ? a->x.channels : 1) *
           (a->sets.pixel_stride ? sfit_pixels(&a->x) : 1);
}

SFIT_INLINE int64_t sfit_sets_in_frame(const sfit_frame_norm_args *a) {
    return a->sets.groups * (a->sets.each_position ? sfit_pixels(&a->x) : 1);
}

SFIT_INLINE bool sfit_frame_norm_learns(const sfit_frame_norm_args *a) {
    return a->gamma_gradient.channels || a->beta_gradient.channels;
}

#endif
