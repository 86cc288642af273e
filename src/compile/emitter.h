/* Writes an executable op by op. The first failure sticks in `status` and makes every later call
 * harmless, so code that emits reads as the schedule it makes. */
#ifndef SFIT_COMPILE_EMITTER_H
#define SFIT_COMPILE_EMITTER_H

#include "compile/executable.h"
#include "compile/program.h"

/* The buffers that belong to a unit; SFIT_NONE until they exist. */
typedef struct sfit_unit_buffers {
    int32_t value, gradient;
    int32_t z, sums, statistics;
    int32_t peaks, winners;         /* what a max pool takes from z, and from where */
    int32_t spikes, spike_gradient; /* between a cell and its late pool */
    int32_t state, carry;           /* a neuron's membranes between chunks, and their gradient */
    int32_t rate_gradient;          /* what the firing rate adds to each spike's gradient */
    int32_t table, table_gradients; /* a formula's */
    /* A scan's: see kernels/ops/scan.h. */
    int32_t history, sources[SFIT_MOST_FEEDBACKS], currents[SFIT_MOST_FEEDBACKS];
    int32_t current_gradients[SFIT_MOST_FEEDBACKS];
} sfit_unit_buffers;

/* An exchange that has been started and not yet waited for, with its operands. */
typedef struct sfit_flight {
    int32_t ticket, parcel;
    int32_t whole, shard; /* buffers; `shard` may be SFIT_NONE */
} sfit_flight;

/* Where a parcel stands in the step; SFIT_NONE for what does not exist at the moment. */
typedef struct sfit_parcel_state {
    int32_t gathered; /* its weights, whole, when the rank holds only a shard */
    sfit_flight gathering;
    int32_t prepared;   /* its first tensor in the layout that the products take */
    int32_t gradient;   /* this rank's own, whole */
    int32_t open_since; /* the block that opened it */
    int32_t last_block; /* of the backward pass to use the parcel */
    int32_t total;      /* the gradient summed over the ranks: a shard from stage 1 on */
} sfit_parcel_state;

typedef struct sfit_emitter {
    const sfit_target *target;
    const sfit_program *program;
    sfit_executable *out;
    sfit_status status;
    sfit_error *error;
    bool training;
    bool sketch;  /* only the schedule and the notes are wanted, so no call is kept */
    bool windows; /* each chunk of time goes backward right after it has gone forward */
    int32_t checkpoints;

    sfit_unit_buffers *units;
    sfit_parcel_state *parcels;
    sfit_flight reducing, spreading; /* a gradient on its way to be summed; new weights on theirs */
    int32_t tickets;
    int32_t reduced, when; /* the loss's */

    /* Where the next op goes. */
    int32_t block_index, loop;
    int32_t row_tile; /* which of its parcels is meant by a tensor that has several */
    sfit_block_plan *block;
    const char *label;
    bool backward;
    bool chunked; /* inside a body of a time loop */
    sfit_occasion occasion;

    sfit_call call; /* the op being written */
    sfit_scheduled_op scheduled;
} sfit_emitter;

void sfit_emit_fail_memory(sfit_emitter *e);

static inline const sfit_unit *sfit_unit_at(const sfit_emitter *e, int32_t unit) {
    return &e->program->units.at[unit];
}

/* The first of them. */
static inline int32_t sfit_input_of(const sfit_emitter *e, int32_t unit) {
    return sfit_unit_at(e, unit)->inputs[0];
}

static inline const sfit_layer *sfit_layer_of(const sfit_emitter *e, int32_t unit) {
    return &e->target->model->layers[sfit_unit_at(e, unit)->first_layer];
}

static inline int32_t sfit_parcel_in_use(const sfit_emitter *e, int32_t tensor) {
    return sfit_parcels_of(e->target, tensor).first + e->row_tile;
}

/* ---- Buffers ------------------------------------------------------------------------------- */

/* The buffer holds `note.shape`; the other sizes in `layout` are worked out from that. */
int32_t sfit_emit_buffer(sfit_emitter *e, sfit_buffer_note note, sfit_buffer layout);

/* For a value as the current block sees it: hoisted, one chunk, or the whole of time. */
int32_t sfit_emit_activation(sfit_emitter *e, sfit_value_type value, sfit_memory_kind kind,
                             const char *role);

/* The same for what a unit hands on. The second makes it the unit's value. */
int32_t sfit_emit_output_buffer(sfit_emitter *e, sfit_value_type value);
int32_t sfit_emit_value(sfit_emitter *e, int32_t unit);

/* A real buffer with the extents of another. */
int32_t sfit_emit_gradient_like(sfit_emitter *e, int32_t buffer);

/* Stands for a buffer wherever one is named, with another height and width of as many pixels. */
int32_t sfit_emit_view(sfit_emitter *e, int32_t buffer, sfit_frame frame);

static inline sfit_buffer_note sfit_note(sfit_tensor shape, sfit_memory_kind kind,
                                         const char *owner, const char *role) {
    const sfit_buffer_note note = {shape,          kind, owner, role,  false, 0,
                                   SFIT_PORT_NONE, 0,    false, false, 0};
    return note;
}

/* A whole parcel or one rank's shard of it. */
sfit_tensor sfit_flat_shape(const sfit_target *target, int32_t parcel, bool shard);
sfit_tensor sfit_fp32_shape(int64_t samples, int64_t steps, sfit_frame frame);
/* For operands that kernels take raw: `words` 32-bit words for each channel. */
sfit_tensor sfit_raw_shape(int64_t samples, int64_t steps, int32_t words, int64_t channels);

/* ---- Ops: begin, give operands and constants, end ------------------------------------------ */

/* An op that runs on each of the block's tiles of samples. Neighbouring ones share a loop. */
sfit_op *sfit_emit_tiled(sfit_emitter *e, sfit_op_kind kind);
/* An op that runs once for the batch, which ends that loop. */
sfit_op *sfit_emit_whole(sfit_emitter *e, sfit_op_kind kind);

/* A buffer of SFIT_NONE leaves the operand absent. */
void sfit_emit_use(sfit_emitter *e, sfit_tensor *operand, int32_t buffer, sfit_access access);
/* For a part of a buffer, which `binding` locates. */
void sfit_emit_use_part(sfit_emitter *e, sfit_tensor *operand, sfit_tensor shape,
                        sfit_binding binding);
void sfit_emit_shape(sfit_emitter *e, sfit_tensor *operand, int32_t buffer);
/* Makes `operand` the gradient of `unit`'s value: written if this is its first term, else added. */
void sfit_emit_gradient_term(sfit_emitter *e, sfit_tensor *operand, int32_t unit);
/* One word of what is observed of a layer: `field` is its offset in sfit_observation. */
void sfit_emit_use_observation(sfit_emitter *e, sfit_tensor *operand, int32_t layer, size_t field);
void sfit_emit_end(sfit_emitter *e);
/* For an op that only converts an operand or adds a bias. */
void sfit_emit_end_extra(sfit_emitter *e);

void sfit_emit_zero(sfit_emitter *e, int32_t buffer);
/* These begin and end a call that is no op: an exchange, or the caller's loss. */
sfit_call *sfit_emit_off_device(sfit_emitter *e, sfit_call_kind kind);
void sfit_emit_end_off_device(sfit_emitter *e);

/* ---- Loops --------------------------------------------------------------------------------- */

void sfit_emit_open_loop(sfit_emitter *e, sfit_axis axis, int64_t extent, int64_t tile);
void sfit_emit_close_loop(sfit_emitter *e);
/* Ends the loop over samples that sfit_emit_tiled opened, if there is one. */
void sfit_emit_end_sweep(sfit_emitter *e);

#endif
