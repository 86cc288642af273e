/* Which steps MIX joins, and by which weights, for every back end. Steps count from the call's
 * first, so those of the state are negative. */
#ifndef SFIT_EQUATIONS_MIX_H
#define SFIT_EQUATIONS_MIX_H

#include "kernels/equations/lengths.h"
#include "kernels/op.h"

typedef struct sfit_steps {
    int64_t begin, end;
} sfit_steps;

/* The steps in the state. */
SFIT_INLINE int64_t sfit_mix_past(const sfit_mix_args *a) {
    return a->how.band ? a->how.band - 1 : 0;
}

/* The most steps that one output reads. */
SFIT_INLINE int64_t sfit_mix_reach(const sfit_mix_args *a) {
    return a->how.band ? a->how.band : a->x.steps;
}

SFIT_INLINE int64_t sfit_mix_earliest(const sfit_op *op) {
    return op->mix.how.sliding ? -sfit_mix_past(&op->mix) : -op->at.first_step;
}

/* The inputs of output t. */
SFIT_INLINE sfit_steps sfit_mix_sources(const sfit_op *op, int64_t t) {
    const int64_t end = op->mix.how.band ? t + 1 : op->mix.x.steps;
    const sfit_steps steps = {sfit_max(end - sfit_mix_reach(&op->mix), sfit_mix_earliest(op)), end};
    return steps;
}

/* The outputs whose gradients reach input u. */
SFIT_INLINE sfit_steps sfit_mix_readers(const sfit_op *op, int64_t u) {
    const sfit_mix_args *a = &op->mix;
    const int64_t step = op->at.first_step + u;
    sfit_steps steps = {0, step < 0 ? 0 : a->x.steps};
    if (a->how.band) {
        steps.begin = sfit_max(u, 0);
        steps.end = sfit_min(steps.end, u + a->how.band);
    }
    if (a->truncate && step >= 0) {
        const int64_t window = u - step % a->truncate;
        steps.begin = sfit_max(steps.begin, window);
        steps.end = sfit_min(steps.end, window + a->truncate);
    }
    return steps;
}

SFIT_INLINE int64_t sfit_mix_weight_index(const sfit_op *op, int64_t t, int64_t u) {
    const int64_t first = op->at.first_step;
    return op->mix.how.sliding ? sfit_mix_past(&op->mix) + u - t
                               : (first + t) * op->at.timesteps + first + u;
}

SFIT_INLINE float sfit_mix_weight(const sfit_op *op, int64_t t, int64_t u) {
    return ((const float *)op->mix.weight.data)[sfit_mix_weight_index(op, t, u)];
}

SFIT_INLINE int64_t sfit_mix_bias_index(const sfit_op *op, int64_t t) {
    return op->mix.how.sliding ? 0 : op->at.first_step + t;
}

SFIT_INLINE float sfit_mix_bias(const sfit_op *op, int64_t t) {
    const float *bias = (const float *)op->mix.bias.data;
    return bias ? bias[sfit_mix_bias_index(op, t)] : 0.0F;
}

/* ---- The parameters' gradients ---------------------------------------------------------------
 * They are first summed in doubles, a row for each output step: a column for each step within its
 * reach, oldest first, and a last one for the bias. */

SFIT_INLINE int64_t sfit_mix_columns(const sfit_mix_args *a) {
    return sfit_mix_reach(a) + 1;
}

/* 0 if no parameter is trained. */
SFIT_INLINE int64_t sfit_mix_sums(const sfit_mix_args *a) {
    return a->weight_gradient.channels ? a->x.steps * sfit_mix_columns(a) : 0;
}

/* The input step of a column in row t. */
SFIT_INLINE int64_t sfit_mix_column_step(const sfit_op *op, int64_t t, int64_t column) {
    return sfit_mix_sources(op, t).end - sfit_mix_reach(&op->mix) + column;
}

/* The parameters that a call adds to. */
SFIT_INLINE int64_t sfit_mix_totals(const sfit_mix_args *a) {
    return a->how.sliding ? sfit_min(sfit_mix_sums(a), sfit_mix_columns(a)) : sfit_mix_sums(a);
}

/* Adds up several copies of the sums for one of those. */
SFIT_INLINE void sfit_mix_add_total(const sfit_op *op, const double *sums, int64_t copies,
                                    int64_t index) {
    const sfit_mix_args *a = &op->mix;
    const int64_t t = index / sfit_mix_columns(a);
    const int64_t column = index % sfit_mix_columns(a);
    const int64_t u = sfit_mix_column_step(op, t, column);
    const bool is_bias = column == sfit_mix_reach(a);
    float *gradient = (float *)(is_bias ? a->bias_gradient.data : a->weight_gradient.data);
    if (!gradient || u < sfit_mix_earliest(op)) {
        return;
    }
    gradient += is_bias ? sfit_mix_bias_index(op, t) : sfit_mix_weight_index(op, t, u);
    double total = (double)*gradient;
    for (int64_t at = index; at < copies * sfit_mix_sums(a); at += sfit_mix_totals(a)) {
        total += sums[at];
    }
    *gradient = (float)total;
}

#endif
