/* The norm and a folded neuron's gain, multiplied out for a tile's channels at one step. That
 * leaves the innermost loops the least arithmetic, and no branch on which of them a cell has. */
#ifndef SFIT_KERNELS_CPU_CELL_TERMS_H
#define SFIT_KERNELS_CPU_CELL_TERMS_H

#include "kernels/cpu/cell_tiles.h"

#include "kernels/equations/norm.h"

/* The index of the tile's first channel in a step's statistics and sums. */
static inline int64_t group_first(const cell_job *job, int64_t step) {
    const sfit_cell_args *a = &job->op->cell;
    return (a->per_step ? step * 2 * a->z.channels : 0) + job->tile->channel;
}

/* An unfolded neuron applies its own. */
static inline float folded_gain(const cell_job *job) {
    return job->op->cell.has_neuron && !job->neuron.unfolded ? job->neuron.gain : 1.0F;
}

static inline const float *inverse_deviations(const cell_job *job, int64_t step) {
    const sfit_cell_args *a = &job->op->cell;
    return (const float *)a->statistics.data + group_first(job, step) + a->z.channels;
}

static inline const float *of_tile(const cell_job *job, const sfit_tensor *channels) {
    return (const float *)channels->data + job->tile->channel;
}

/* Leaves `first` and `second` 0. */
static void find_terms(cell_job *job, int64_t step) {
    const sfit_cell_args *a = &job->op->cell;
    const int64_t width = job->tile->width;
    const float gain = folded_gain(job);
    terms *t = job->terms;
    if (!a->has_norm) {
        for (int64_t c = 0; c < width; c += LANES, t++) {
            const int count = (int)sfit_min(LANES, width - c);
            *t = (terms){.scale = sfit_all(gain)};
            if (a->bias.data) {
                t->shift = load_lanes(of_tile(job, &a->bias) + c, count) * gain;
            }
        }
        return;
    }
    const float *inverses = inverse_deviations(job, step);
    const float *means = inverses - a->z.channels;
    const float *gammas = of_tile(job, &a->gamma);
    const float *betas = of_tile(job, &a->beta);
    for (int64_t c = 0; c < width; c += LANES, t++) {
        const int count = (int)sfit_min(LANES, width - c);
        t->mean = load_lanes(means + c, count);
        t->scale = load_lanes(inverses + c, count) * load_lanes(gammas + c, count) * gain;
        t->shift = load_lanes(betas + c, count) * gain;
        t->first = t->second = sfit_all(0.0F);
    }
}

/* CELL_BACKWARD's `first` and `second`: sfit_norm_backward, multiplied out. */
static void find_gradient_terms(cell_job *job, int64_t step) {
    const sfit_cell_args *a = &job->op->cell;
    const double *sum_d = (const double *)a->sums.data + group_first(job, step);
    const double *sum_d_xhat = sum_d + a->z.channels;
    const double share = sfit_norm_share(a, &job->op->at, step);
    const float *inverses = inverse_deviations(job, step);
    const float *gammas = of_tile(job, &a->gamma);
    const int64_t width = job->tile->width;
    terms *t = job->terms;
    for (int64_t c = 0; c < width; c += LANES, t++) {
        const int count = (int)sfit_min(LANES, width - c);
        const sfit_value inverse = load_lanes(inverses + c, count);
        const sfit_value slope = load_lanes(gammas + c, count) * inverse;
        t->first = slope * load_double_lanes(sum_d + c, count, share);
        t->second = slope * inverse * load_double_lanes(sum_d_xhat + c, count, share);
    }
}

/* A tile's few rows are summed in float, and the tiles in double. */
static void collect_sums(cell_job *job, int64_t step) {
    double *sum_d = job->sums + group_first(job, step);
    double *sum_d_xhat = sum_d + job->op->cell.z.channels;
    const float *inverses = inverse_deviations(job, step);
    const int64_t width = job->tile->width;
    const float gain = folded_gain(job);
    terms *t = job->terms;
    for (int64_t c = 0; c < width; c += LANES, t++) {
        const int count = (int)sfit_min(LANES, width - c);
        add_lanes_to(sum_d + c, count, t->first * gain);
        add_lanes_to(sum_d_xhat + c, count, t->second * load_lanes(inverses + c, count) * gain);
        t->first = t->second = sfit_all(0.0F);
    }
}

#endif
