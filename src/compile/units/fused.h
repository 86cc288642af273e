/* A fused unit is any run of: a convolution or linear layer, a norm, a neuron, and a pool or a
 * ReLU. */
#ifndef SFIT_COMPILE_UNITS_FUSED_H
#define SFIT_COMPILE_UNITS_FUSED_H

#include "compile/units/recurrence.h"

/* Whether the norm or the neuron sees to the first layer's bias. A GPU's libraries add none, so it
 * would cost a pass over z. A layer that is cut into rows has its bias in pieces, and a z that is
 * small beside its weights. */
static inline bool sfit_folds_bias(const sfit_target *target, const sfit_unit *unit) {
    return target->costs->dense_products && unit->weighted &&
           (unit->norm || (unit->neuron && !sfit_has_equations(unit))) &&
           sfit_parcels_of(target, unit->weighted->tensors[SFIT_ROLE_BIAS]).count == 1;
}

/* ---- fused_ops.c --------------------------------------------------------------------------- */

sfit_unit_emitter sfit_fused_prologue, sfit_fused_forward, sfit_fused_backward;
sfit_unit_emitter sfit_fused_clear_carry;

/* ---- fused_pool.c: these do nothing for a unit that has no such pool ------------------------ */

/* The early pool. The first makes `peaks`, which the cell reads in place of z. The second takes
 * their gradient, which the cell has left in them, and returns the buffer of z's. */
void sfit_fused_find_peaks(sfit_emitter *e, int32_t unit, bool with_winners);
int32_t sfit_fused_spread_peaks(sfit_emitter *e, int32_t unit);
/* The late pool: from `spikes` to the value, and from its gradient to `spike_gradient`. */
sfit_unit_emitter sfit_fused_pool_spikes, sfit_fused_spread_to_spikes;

/* ---- rescale.c ----------------------------------------------------------------------------- */

/* Gives a unit with equations a cheaper type, if all that it does is to scale its input. */
void sfit_rescale_if_possible(sfit_unit *unit);

/* ---- weighted.c: the first layer, whose output is z ---------------------------------------- */

/* Tiles of rows are gathered, and their gradients sent on, here. */
void sfit_weighted_forward(sfit_emitter *e, int32_t unit, int32_t z);
void sfit_weighted_backward(sfit_emitter *e, int32_t unit, int32_t dz);

#endif
