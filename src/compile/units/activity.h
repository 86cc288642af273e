/* The ops that count a layer's operations, and those of the penalty on firing rates. */
#ifndef SFIT_COMPILE_UNITS_ACTIVITY_H
#define SFIT_COMPILE_UNITS_ACTIVITY_H

#include "compile/emitter.h"

/* In a plan with `activity`, counts the weights that the buffer `x` meets, as those of `layer`.
 * `how` gives the window, the output's size and the fan of one step. */
void sfit_emit_activity(sfit_emitter *e, const sfit_layer *layer, int32_t x,
                        sfit_activity_args how);
/* The same for a convolution or a linear layer. */
void sfit_emit_weighted_activity(sfit_emitter *e, const sfit_layer *layer, int32_t x);

/* Whether the step works out its firing rates, in `out->rates`, before it goes backward. */
static inline bool sfit_needs_rates(const sfit_target *target, bool training) {
    return sfit_step_is_split(target)
               ? target->firing_rates
               : training && sfit_penalizes(target) && target->model->penalty.has_target;
}

/* Fills `out->rate_gradients`, in a step that has a penalty. */
void sfit_emit_penalty(sfit_emitter *e);

#endif
