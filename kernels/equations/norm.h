/* PyTorch's batch norm, from sums, for every back end. */
#ifndef SFIT_EQUATIONS_NORM_H
#define SFIT_EQUATIONS_NORM_H

#include "kernels/op.h"

#include <math.h>

SFIT_INLINE int64_t sfit_norm_groups(const sfit_tensor *x, bool per_step) {
    return per_step ? x->steps : 1;
}

/* The values in one group of one channel. */
SFIT_INLINE double sfit_norm_count(const sfit_tensor *x, bool per_step, const sfit_tensor *alive,
                                   const sfit_position *at, int64_t group) {
    const double *counts = (const double *)alive->data;
    const double frames = counts ? counts[per_step ? at->first_step + group : at->timesteps]
                                 : (double)at->batch * (per_step ? 1.0 : (double)x->steps);
    return frames * (double)sfit_pixels(x);
}

/* What turns one group of CELL_SUMS's sums into means. */
SFIT_INLINE double sfit_norm_share(const sfit_cell_args *cell, const sfit_position *at,
                                   int64_t group) {
    const double count = sfit_norm_count(&cell->z, cell->per_step, &cell->alive, at, group);
    return count > 0.0 ? 1.0 / count : 0.0;
}

SFIT_INLINE float sfit_norm_inverse_deviation(double variance, double eps) {
    return (float)(1.0 / sqrt(variance + eps));
}

SFIT_INLINE void sfit_norm_move(float *running, double value, double momentum, int64_t times) {
    for (int64_t i = 0; i < times; i++) {
        *running = (float)((1.0 - momentum) * (double)*running + momentum * value);
    }
}

/* All of NORM_STATISTICS for one channel. */
SFIT_INLINE void sfit_norm_statistics(const sfit_op *op, int64_t channel) {
    const sfit_norm_args *a = &op->norm;
    const int64_t channels = a->x.channels;
    const double *sums = (const double *)a->sums.data;
    float *statistics = (float *)a->statistics.data;
    float *running_mean = (float *)a->running_mean.data;
    float *running_var = (float *)a->running_var.data;
    const float bias = a->bias.data ? ((const float *)a->bias.data)[channel] : 0.0F;
    if (!sums) {
        statistics[channel] = running_mean[channel] - bias;
        statistics[channels + channel] =
            sfit_norm_inverse_deviation((double)running_var[channel], a->eps);
        return;
    }
    const int64_t repeats = sfit_max(a->repeats, 1);
    const int64_t moves = a->per_step ? repeats : 1;
    for (int64_t group = 0; group < sfit_norm_groups(&a->x, a->per_step); group++) {
        const double count = sfit_norm_count(&a->x, a->per_step, &a->alive, &op->at, group);
        const double values = a->per_step ? count : count * (double)repeats;
        const int64_t first = group * 2 * channels + channel;
        const double mean = count > 0.0 ? sums[first] / count : 0.0;
        const double spread = count > 0.0 ? sums[first + channels] / count - mean * mean : 1.0;
        const double variance = spread < 0.0 ? 0.0 : spread;
        statistics[first] = (float)mean;
        statistics[first + channels] = sfit_norm_inverse_deviation(variance, a->eps);
        if (!op->at.replay && values > 1.0) {
            const double unbias = values / (values - 1.0);
            sfit_norm_move(running_mean + channel, mean + (double)bias, a->momentum, moves);
            sfit_norm_move(running_var + channel, variance * unbias, a->momentum, moves);
        }
    }
}

SFIT_INLINE void sfit_norm_bias_gradient(const sfit_op *op, int64_t channel) {
    const sfit_norm_args *a = &op->norm;
    const float *statistics = (const float *)a->statistics.data;
    float *bias = (float *)a->bias_gradient.data + channel;
    double gradient = op->accumulate ? (double)*bias : 0.0;
    if (statistics) { /* constants have one group */
        const float *gamma = (const float *)a->gamma_value.data;
        gradient += (double)gamma[channel] * (double)statistics[a->x.channels + channel] *
                    ((const double *)a->sums.data)[channel];
    }
    *bias = (float)gradient;
}

/* All of NORM_GRADIENTS for one channel. Of x only the shape is needed. */
SFIT_INLINE void sfit_norm_gradients(const sfit_op *op, int64_t channel) {
    const sfit_norm_args *a = &op->norm;
    const int64_t channels = a->x.channels;
    if (a->bias_gradient.data) {
        sfit_norm_bias_gradient(op, channel);
    }
    if (!a->gamma.data) {
        return;
    }
    const double *sums = (const double *)a->sums.data + channel;
    float *gamma = (float *)a->gamma.data + channel;
    float *beta = (float *)a->beta.data + channel;
    double beta_gradient = op->accumulate ? (double)*beta : 0.0;
    double gamma_gradient = op->accumulate ? (double)*gamma : 0.0;
    for (int64_t group = 0; group < sfit_norm_groups(&a->x, a->per_step); group++) {
        beta_gradient += sums[group * 2 * channels];
        gamma_gradient += sums[(group * 2 + 1) * channels];
    }
    *beta = (float)beta_gradient;
    *gamma = (float)gamma_gradient;
}

/* xhat. The mean is taken off first, which stays accurate when it dwarfs the deviation. */
SFIT_EQUATION sfit_value sfit_norm_standardize(sfit_value z, sfit_value mean,
                                               sfit_value inverse_deviation) {
    return (z - mean) * inverse_deviation;
}

SFIT_EQUATION sfit_value sfit_norm_apply(sfit_value xhat, sfit_value gamma, sfit_value beta) {
    return xhat * gamma + beta;
}

/* dL/dz from d, the gradient at the norm's output. The means are CELL_SUMS's two sums times
 * sfit_norm_share, and `slope` is gamma times the inverse deviation. */
SFIT_EQUATION sfit_value sfit_norm_backward(sfit_value d, sfit_value xhat, sfit_value mean_d,
                                            sfit_value mean_d_xhat, sfit_value slope) {
    return slope * (d - mean_d - xhat * mean_d_xhat);
}

#endif
