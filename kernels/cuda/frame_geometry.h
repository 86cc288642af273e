/* The part of geometry.h that is about the frame norm and MIX. */
#ifndef SFIT_KERNELS_CUDA_FRAME_GEOMETRY_H
#define SFIT_KERNELS_CUDA_FRAME_GEOMETRY_H

#include "kernels/equations/frame_norm.h"
#include "kernels/equations/mix.h"

enum {
    SFIT_CUDA_AFFINE_THREADS = 65536, /* that sum gamma's and beta's gradients, at least */
    SFIT_CUDA_MIX_BLOCKS = 1024       /* that sum a mix's, likewise */
};

/* The scratch holds every set's moments, and then the parameters' partial sums. */
SFIT_INLINE int64_t sfit_cuda_moments_bytes(const sfit_frame_norm_args *a) {
    return sfit_frames(&a->x) * sfit_sets_in_frame(a) * (int64_t)sizeof(sfit_set_moments);
}

SFIT_INLINE int64_t sfit_cuda_affine_stripes(const sfit_frame_norm_args *a) {
    const int64_t parameters = sfit_frame_norm_parameters(a);
    return sfit_min(sfit_ceil_div(SFIT_CUDA_AFFINE_THREADS, parameters),
                    sfit_ceil_div(sfit_elements(&a->x) / parameters, 16));
}

SFIT_INLINE int64_t sfit_cuda_frame_norm_scratch(const sfit_frame_norm_args *a) {
    const int64_t sums = sfit_frame_norm_learns(a)
                             ? 2 * sfit_cuda_affine_stripes(a) * sfit_frame_norm_parameters(a)
                             : 0;
    return sfit_cuda_moments_bytes(a) + sums * (int64_t)sizeof(double);
}

SFIT_INLINE int32_t sfit_cuda_frame_norm_launches(const sfit_op *op) {
    const sfit_frame_norm_args *a = &op->frame_norm;
    return 1 + (op->kind == SFIT_OP_FRAME_NORM || a->dx.channels ? 1 : 0) +
           (a->gamma_gradient.channels ? 2 : 0) + (a->beta_gradient.channels ? 1 : 0);
}

SFIT_INLINE int64_t sfit_cuda_mix_scratch(const sfit_mix_args *a) {
    const int64_t sums = sfit_mix_sums(a);
    return sums ? sfit_max(sums, SFIT_CUDA_MIX_BLOCKS) * (int64_t)sizeof(double) : 0;
}

SFIT_INLINE int32_t sfit_cuda_mix_launches(const sfit_op *op) {
    const sfit_mix_args *a = &op->mix;
    return (op->kind == SFIT_OP_MIX || a->dx.channels ? 1 : 0) +
           (a->state_out.channels || a->carry.channels ? 1 : 0) + (sfit_mix_sums(a) ? 2 : 0);
}

#endif
