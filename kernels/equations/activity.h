/* Which weights an input meets, and the penalty on firing rates, for every back end. */
#ifndef SFIT_EQUATIONS_ACTIVITY_H
#define SFIT_EQUATIONS_ACTIVITY_H

#include "kernels/op.h"

/* Along one axis: the window's taps that join the input at `place` to an output. */
SFIT_INLINE int64_t sfit_taps_along(const sfit_activity_args *a, int axis, int64_t place) {
    const int64_t stride = a->window.stride[axis];
    int64_t taps = 0;
    for (int64_t tap = 0; tap < a->window.size[axis]; tap++) {
        const int64_t shift = tap * (a->gaps[axis] + 1) - a->window.padding[axis];
        if (a->transposed) {
            taps += place * stride + shift >= 0 && place * stride + shift < a->output[axis];
        } else {
            const int64_t start = place - shift;
            taps += start >= 0 && start % stride == 0 && start / stride < a->output[axis];
        }
    }
    return taps;
}

/* The weights that each input in a row of x meets. */
SFIT_INLINE uint64_t sfit_weights_met(const sfit_activity_args *a, int64_t row) {
    const int64_t pixel = row % sfit_pixels(&a->x);
    return (uint64_t)(a->fan * sfit_taps_along(a, 0, pixel / a->x.width) *
                      sfit_taps_along(a, 1, pixel % a->x.width));
}

/* Whether a row of x lies before its sample's end. */
SFIT_INLINE bool sfit_row_counts(const sfit_op *op, int64_t row) {
    const sfit_tensor *x = &op->activity.x;
    const int32_t *lengths = (const int32_t *)op->activity.lengths.data;
    const int64_t frame = row / sfit_pixels(x);
    const int64_t step = op->activity.steps_first ? frame / x->samples : frame % x->steps;
    const int64_t sample = op->activity.steps_first ? frame % x->samples : frame / x->steps;
    return !lengths || op->at.first_step + step < lengths[sample];
}

SFIT_INLINE bool sfit_is_graded(float value) {
    return value != 0.0F && fabsf(value) != 1.0F;
}

SFIT_INLINE double sfit_penalty_at(const sfit_penalty *p, double rate) {
    return p->weight * (p->has_target ? (rate - p->target) * (rate - p->target) : rate);
}

SFIT_INLINE void sfit_penalize(const sfit_penalty_args *a, int64_t layer) {
    const sfit_penalty *p = &a->penalty;
    const double slope =
        p->has_target ? 2.0 * ((double)((const float *)a->rates.data)[layer] - p->target) : 1.0;
    const double scale = (double)((const sfit_control *)a->control.data)->loss_scale;
    ((float *)a->gradients.data)[layer] = (float)(p->weight * slope * a->share * scale);
}

#endif
