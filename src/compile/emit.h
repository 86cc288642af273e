/* The ops that each part of a step is made of. */
#ifndef SFIT_COMPILE_EMIT_H
#define SFIT_COMPILE_EMIT_H

#include "compile/emitter.h"

/* ---- emit_step.c: the whole, given `out->blocks` ------------------------------------------- */

void sfit_emit_training(sfit_emitter *e);
void sfit_emit_inference(sfit_emitter *e);

/* ---- emit_block.c: one block's units, and their parameters --------------------------------- */

/* Starts gathering the weights that the block will need first. */
void sfit_emit_block_prefetch(sfit_emitter *e, int32_t block);
/* What comes before the block's loop over samples, that loop, and what comes after it, in the
 * emitter's direction. */
void sfit_emit_block_prologue(sfit_emitter *e, int32_t block);
void sfit_emit_block(sfit_emitter *e, int32_t block);
void sfit_emit_block_epilogue(sfit_emitter *e, int32_t block);
/* Clears what the block sums over the chunks of a time loop. */
void sfit_emit_block_accumulators(sfit_emitter *e, int32_t block);
/* Before any of these: notes which block is the last of the backward pass to use each parcel. */
void sfit_emit_find_last_uses(sfit_emitter *e);

/* ---- units/loss.c and units/ports.c: where the forward pass ends --------------------------- */

/* Declares the persistent buffers that only some losses have. */
void sfit_emit_loss_buffers(sfit_emitter *e);
/* Finishes the loss that the unit has gathered. */
void sfit_emit_loss(sfit_emitter *e, int32_t unit);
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
void sfit_emit_sum_floats_over_ranks(sfit_emitter *e, int32_t buffer);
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
void sfit_emit_use_weights(sfit_emitter *e, sfit_tensor *operand, int32_t tensor);
/* Hands a parcel's gradient to a caller whose tensors they are. */
void sfit_emit_deliver(sfit_emitter *e, int32_t parcel, int32_t gradient);

/* ---- emit_update.c ------------------------------------------------------------------------- */

/* Clears what a parcel's gradient is summed in over the chunks of a time loop. */
void sfit_emit_gradient_accumulator(sfit_emitter *e, int32_t parcel);
/* A gradient is computed between open and close. Closing sends it on towards the update, unless a
 * block that comes later in the backward pass adds to it. */
void sfit_emit_open_gradient(sfit_emitter *e, int32_t parcel);
void sfit_emit_use_gradient(sfit_emitter *e, sfit_tensor *operand, int32_t tensor);
/* For an op that always adds. */
void sfit_emit_add_to_gradient(sfit_emitter *e, sfit_tensor *operand, int32_t tensor);
void sfit_emit_close_gradient(sfit_emitter *e, int32_t parcel);
/* Finishes every exchange of gradients and weights: none may cross the edge of a time loop. */
void sfit_emit_drain(sfit_emitter *e);
/* Sends on the gradients that a time loop has summed. */
void sfit_emit_after_time_loop(sfit_emitter *e);
void sfit_emit_before_step(sfit_emitter *e);
void sfit_emit_before_backward(sfit_emitter *e);
void sfit_emit_after_step(sfit_emitter *e);

#endif
