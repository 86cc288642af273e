/* The ops that each part of a step is made of. */
#ifndef SFIT_COMPILE_EMIT_H
#define SFIT_COMPILE_EMIT_H

#include "compile/emitter.h"

/* ---- emit_step.c: the whole, given `out->blocks` ------------------------------------------- */

void sfit_emit_training(sfit_emitter *e);
void sfit_emit_inference(sfit_emitter *e);

/* ---- emit_units.c: any unit ---------------------------------------------------------------- */

void sfit_emit_forward(sfit_emitter *e, int32_t unit);
void sfit_emit_backward(sfit_emitter *e, int32_t unit);
/* Makes the buffer for the unit's value, and returns it. */
int32_t sfit_emit_value(sfit_emitter *e, int32_t unit);

/* ---- emit_fused.c -------------------------------------------------------------------------- */

/* A prologue has the ops that must come before a block's loop over samples, and an epilogue those
 * that come after. */
void sfit_emit_fused_prologue(sfit_emitter *e, int32_t unit);
void sfit_emit_fused_forward(sfit_emitter *e, int32_t unit);
void sfit_emit_fused_backward(sfit_emitter *e, int32_t unit);
void sfit_emit_fused_epilogue(sfit_emitter *e, int32_t unit);
/* Starts gathering the weights that the unit will need first. */
void sfit_emit_fused_prefetch(sfit_emitter *e, int32_t unit);
/* Clears what the unit sums over the chunks of a time loop. */
void sfit_emit_fused_accumulators(sfit_emitter *e, int32_t unit);

/* ---- emit_weighted.c: a fused unit's first layer ------------------------------------------- */

/* Tiles of rows are gathered, and their gradients sent on, here; other parcels by the caller. */
void sfit_emit_weighted_forward(sfit_emitter *e, int32_t unit, int32_t z);
void sfit_emit_weighted_backward(sfit_emitter *e, int32_t unit, int32_t dz);

/* ---- emit_loss.c --------------------------------------------------------------------------- */

void sfit_emit_loss_gather(sfit_emitter *e, int32_t unit);
void sfit_emit_loss(sfit_emitter *e, int32_t unit);
void sfit_emit_loss_backward(sfit_emitter *e, int32_t unit);

/* ---- emit_ports.c: what passes between the step and its caller ----------------------------- */

void sfit_emit_input(sfit_emitter *e, int32_t unit);
void sfit_emit_input_gradient(sfit_emitter *e, int32_t unit);
void sfit_emit_output(sfit_emitter *e, int32_t unit);
void sfit_emit_output_gradient(sfit_emitter *e, int32_t unit);
/* Whether a unit's cell counts its spikes. */
bool sfit_counts_spikes(const sfit_emitter *e, const sfit_unit *unit);
void sfit_emit_firing_rates(sfit_emitter *e);
/* Returns the buffer for the cell's operand of that name, or SFIT_NONE. */
int32_t sfit_emit_rate_gradient(sfit_emitter *e, int32_t unit);
void sfit_emit_callers_loss(sfit_emitter *e);

/* ---- emit_storage.c ------------------------------------------------------------------------ */

void sfit_emit_persistent_buffers(sfit_emitter *e);
int32_t sfit_emit_flat_buffer(sfit_emitter *e, int32_t parcel, bool shard, sfit_memory_kind kind,
                              const char *role, sfit_tenure tenure);

/* ---- emit_exchange.c: nothing is emitted on one rank --------------------------------------- */

/* `shard` may be `whole` itself, meaning this rank's part of it. */
sfit_flight sfit_emit_start(sfit_emitter *e, sfit_exchange_kind kind, int32_t parcel, int32_t whole,
                            int32_t shard);
/* Waits for the flight, if there is one, and leaves none. */
void sfit_emit_wait(sfit_emitter *e, sfit_flight *flight);
/* Sums a buffer over the ranks as doubles: all of it, or with `first_only` its first. */
void sfit_emit_sum_over_ranks(sfit_emitter *e, int32_t buffer, bool first_only);
/* Binds this rank's part of a buffer that holds a whole parcel. */
void sfit_emit_use_own_shard(sfit_emitter *e, sfit_tensor *operand, int32_t parcel, int32_t whole);

/* ---- emit_weights.c: wherever they lie ----------------------------------------------------- */

/* Prepares all the weights at once, in a plan that has the room. */
void sfit_emit_prepare_for_step(sfit_emitter *e);
/* Weights may be used between acquire and release; a prefetch before that hides the wait. */
void sfit_emit_prefetch(sfit_emitter *e, int32_t parcel);
void sfit_emit_acquire(sfit_emitter *e, int32_t parcel);
void sfit_emit_release(sfit_emitter *e, int32_t parcel);
/* SFIT_NO_TENSOR leaves the operand absent, here and below. */
void sfit_emit_use_weights(sfit_emitter *e, sfit_tensor *operand, int32_t parcel, int32_t tensor);
/* Hands a parcel's gradient to a caller whose tensors they are. */
void sfit_emit_deliver(sfit_emitter *e, int32_t parcel, int32_t gradient);

/* ---- emit_update.c ------------------------------------------------------------------------- */

/* Clears what a parcel's gradient is summed in over the chunks of a time loop. */
void sfit_emit_gradient_accumulator(sfit_emitter *e, int32_t parcel);
/* A gradient is computed between open and close. Closing sends it on towards the update. */
void sfit_emit_open_gradient(sfit_emitter *e, int32_t parcel);
void sfit_emit_use_gradient(sfit_emitter *e, sfit_tensor *operand, int32_t parcel, int32_t tensor);
/* For an op that always adds. */
void sfit_emit_add_to_gradient(sfit_emitter *e, sfit_tensor *operand, int32_t parcel,
                               int32_t tensor);
void sfit_emit_close_gradient(sfit_emitter *e, int32_t parcel);
/* Finishes every exchange of gradients and weights: none may cross the edge of a time loop. */
void sfit_emit_drain(sfit_emitter *e);
/* Sends on the gradients that a time loop has summed. */
void sfit_emit_after_time_loop(sfit_emitter *e);
void sfit_emit_before_step(sfit_emitter *e);
void sfit_emit_before_backward(sfit_emitter *e);
void sfit_emit_after_step(sfit_emitter *e);

#endif
