/* The ops that count a layer's operations, and those of the penalty on firing rates. */
#ifndef SFIT_COMPILE_UNITS_ACTIVITY_H
#define SFIT_COMPILE_UNITS_ACTIVITY_H

#include "compile/emitter.h"

/* In a plan with `activity`, counts the weights of a convolution or a linear layer that the buffer
 * `x` meets. */
void sfit_emit_weighted_activity(sfit_emitter *e, const sfit_layer *layer, int32_t x);
/* The same for the maps of the unit's neuron, if it has any, after their scan. */
void sfit_emit_recurrent_activity(sfit_emitter *e, int32_t unit);

/* Whether the step works out its firing rates, in `out->rates`, before it goes backward. */
static inline bool sfit_needs_rates(const sfit_target *target, bool training) {
    return sfit_step_is_split(target)
               ? target->firing_rates
               : training && sfit_penalizes(target) && target->model->penalty.has_target;
}

/* Fills `out->rate_gradients`, in a step that has a penalty. */
void sfit_emit_penalty(sfit_emitter *e);

#endif
