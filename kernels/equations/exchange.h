/* What IMPORT and EXPORT do with time and with the gain, and RATE, for every back end. */
#ifndef SFIT_EQUATIONS_EXCHANGE_H
#define SFIT_EQUATIONS_EXCHANGE_H

#include "kernels/op.h"

SFIT_INLINE float sfit_port_gain(const sfit_op *op) {
    return op->port.gain == 0.0F ? 1.0F : op->port.gain;
}

/* The first of y's steps that IMPORT gives x's values to. Those before it get zeros. */
SFIT_INLINE int64_t sfit_import_first_step(const sfit_op *op) {
    if (!op->map.x.data) {
        return op->map.y.steps;
    }
    return op->port.fold == SFIT_FOLD_LAST ? op->at.timesteps - 1 - op->at.first_step : 0;
}

/* EXPORT sums `terms` steps of x, from `x_first` on, into each of `steps` steps of y. */
typedef struct sfit_export_steps {
    int64_t steps, terms, x_first, y_first;
    bool adds; /* to what y holds */
} sfit_export_steps;

SFIT_INLINE sfit_export_steps sfit_export_steps_of(const sfit_op *op) {
    const sfit_map_args *a = &op->map;
    const sfit_fold fold = op->port.fold;
    const bool folds = fold != SFIT_FOLD_NONE;
    sfit_export_steps result;
    result.steps = folds ? 1 : a->x.steps;
    result.terms = fold == SFIT_FOLD_SUM ? a->x.steps : 1;
    result.x_first = fold == SFIT_FOLD_LAST ? a->x.steps - 1 : 0;
    result.y_first = folds ? 0 : sfit_y_step(op);
    result.adds = op->accumulate || (fold == SFIT_FOLD_SUM && op->at.first_step > 0);
    return result;
}

/* All of RATE. */
SFIT_INLINE void sfit_rate(const sfit_op *op) {
    const uint64_t fired = *(const uint64_t *)op->map.x.data;
    *(float *)op->map.y.data = (float)((double)sfit_port_gain(op) * (double)fired);
}

#endif
