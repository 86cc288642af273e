/* Group norm and layer norm, for every back end. With g the output's gradient times gamma, one pass
 * over a set gives all that either direction needs. */
#ifndef SFIT_EQUATIONS_FRAME_NORM_H
#define SFIT_EQUATIONS_FRAME_NORM_H

#include "kernels/ops/frame_norm.h"

#include <math.h>

enum {
    SFIT_SUM_X,
    SFIT_SUM_XX,
    SFIT_SUM_G,
    SFIT_SUM_GX,
    SFIT_SET_SUMS
};

typedef struct sfit_set_moments {
    float mean, inverse_deviation;
    float mean_g, mean_g_xhat;
} sfit_set_moments;

SFIT_INLINE int64_t sfit_set_elements(const sfit_frame_norm_args *a) {
    return sfit_pixels(&a->x) * a->x.channels / sfit_sets_in_frame(a);
}

SFIT_INLINE sfit_set_moments sfit_set_moments_of(const sfit_frame_norm_args *a,
                                                 const double *sums) {
    const double count = (double)sfit_set_elements(a);
    const double mean = sums[SFIT_SUM_X] / count;
    const double variance = sums[SFIT_SUM_XX] / count - mean * mean;
    const double inverse = 1 / sqrt((variance < 0 ? 0 : variance) + a->sets.eps);
    const double g_xhat = inverse * (sums[SFIT_SUM_GX] - mean * sums[SFIT_SUM_G]);
    const sfit_set_moments moments = {(float)mean, (float)inverse,
                                      (float)(sums[SFIT_SUM_G] / count), (float)(g_xhat / count)};
    return moments;
}

SFIT_INLINE float sfit_set_xhat(sfit_set_moments m, float x) {
    return (x - m.mean) * m.inverse_deviation;
}

SFIT_INLINE float sfit_set_dx(sfit_set_moments m, float xhat, float g) {
    return m.inverse_deviation * (g - m.mean_g - xhat * m.mean_g_xhat);
}

SFIT_INLINE int64_t sfit_affine_index(const sfit_norm_sets *sets, int64_t pixel, int64_t channel) {
    return channel * sets->channel_stride + pixel * sets->pixel_stride;
}

#endif
