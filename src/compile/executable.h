/* A schedule together with what its ops compute and its buffers hold: all that the executor and
 * the reports need. */
#ifndef SFIT_COMPILE_EXECUTABLE_H
#define SFIT_COMPILE_EXECUTABLE_H

#include "device/exchange.h"
#include "kernels/op.h"
#include "memplan/remake.h"

/* Ties one operand of a call to a buffer. */
typedef struct sfit_binding {
    uint32_t field; /* the offset of an sfit_tensor in the sfit_call */
    int32_t buffer;
    sfit_access access;
    int64_t offset;      /* in bytes, into the buffer, */
    int64_t rank_stride; /* and this much more for each rank before this one */
    /* If not 0, the operand is what the buffer holds of this many bytes from there, in whole
     * rows of one frame; the call is left out if that is nothing. */
    int64_t clipped_bytes;
    int32_t tensor; /* of the model, in a buffer that stands for all of the caller's */
    bool shape_only;
    bool sums_tiles; /* written by the first tile of samples, and added to by the others */
} sfit_binding;

/* When a call runs. One that does not always run leaves nothing behind that another needs. */
typedef enum sfit_occasion {
    SFIT_ALWAYS,
    SFIT_ON_UPDATE,  /* in a step's last batch */
    SFIT_ON_LENGTHS, /* if the samples differ in length */
    /* These are left out of a plan's estimates. */
    SFIT_ON_EMPTY_RANK, /* on a rank that has no sample in this batch */
    SFIT_ON_OBSERVING,
    SFIT_ON_OBSERVED_UPDATE,
} sfit_occasion;

/* What is observed of each layer. */
typedef struct sfit_observation {
    double squares; /* of this rank's part of its gradient */
    uint64_t fired;
    sfit_traffic traffic; /* of its weights */
} sfit_observation;

typedef enum sfit_call_kind {
    SFIT_CALL_OP,
    SFIT_CALL_EXCHANGE,
    SFIT_CALL_CALLERS_LOSS /* the point at which the caller computes the loss */
} sfit_call_kind;

typedef struct sfit_exchange_call {
    sfit_exchange what; /* without its addresses and count, which come from these: */
    sfit_tensor whole, shard;
} sfit_exchange_call;

/* Only a loss callback has operands. */
typedef struct sfit_loss_call {
    sfit_tensor outputs, gradients;
} sfit_loss_call;

typedef struct sfit_call {
    sfit_call_kind kind;
    union { /* with the largest extents, and no data */
        sfit_op op;
        sfit_exchange_call exchange;
        sfit_loss_call loss;
    };
    int32_t first_binding, binding_count;
    int32_t block;
    const char *label;
    sfit_occasion occasion;

    /* The rest is for ops. */
    int32_t neuron_layer; /* whose spikes a cell counts, or whose operations are counted */
    int32_t parcel;       /* that an update changes, in this range of its elements: */
    int64_t update_begin, update_end;
    bool sums_batches; /* writes in a step's first batch, and adds in the others */
    bool delivers;     /* adds to the caller's gradient, unless it is the first to write it */
    /* What `op.port.gain` is also multiplied by: a power of the loss scale, and one over the steps
     * of all this rank's samples or, in a whole step, of every rank's. */
    int8_t loss_scale_power;
    bool per_sample_step;
    double launches, moved_bytes, extra_bytes; /* of one call: see sfit_plan_info */
} sfit_call;

static inline bool sfit_call_is_op(const sfit_call *call, sfit_op_kind kind) {
    return call->kind == SFIT_CALL_OP && call->op.kind == kind;
}

/* The caller's arrays. An operand that belongs to one is absent if the caller gave none, and a call
 * that would write it is left out. */
typedef enum sfit_port {
    SFIT_PORT_NONE,
    SFIT_PORT_INPUTS,
    SFIT_PORT_TARGETS,
    SFIT_PORT_OUTPUT,
    SFIT_PORT_RATES,
    SFIT_PORT_TENSORS,
    SFIT_PORT_OUTPUT_GRADIENT,
    SFIT_PORT_RATE_GRADIENTS,
    SFIT_PORT_INPUT_GRADIENT,
    SFIT_PORT_TENSOR_GRADIENTS
} sfit_port;

typedef struct sfit_buffer_note {
    sfit_tensor shape; /* whole */
    sfit_memory_kind kind;
    const char *owner, *role;
    bool pinned; /* it takes no room in the arena, and lies in pinned host memory at: */
    uint64_t pinned_offset;
    sfit_port port;
    int32_t entry; /* which of the outputs */
    bool in_place; /* it takes no room in the arena, and stands for the caller's array */
    bool is_view;  /* it is only another shape of the buffer `viewed`, which ops use in its place */
    int32_t viewed;
} sfit_buffer_note;

typedef struct sfit_block_plan {
    const char *name;
    int32_t first_layer, end_layer;
    bool hoisted;
    /* What becomes of z, the output of its convolution, which its backward pass needs. The units
     * see to this. In a run it is SFIT_KEEP, and `run_mode` applies to z as to all else. */
    sfit_mode mode;
    int64_t tile_samples, chunk_steps, update_rows;
    int32_t run_first, run_blocks; /* the run that it lies in; no blocks if there is none */
    sfit_mode run_mode;
} sfit_block_plan;

#define SFIT_MOST_MOMENTS 3

typedef struct sfit_parcel_buffers {
    int32_t values, moments[SFIT_MOST_MOMENTS];
    int32_t accumulated; /* the gradient of a step's batches so far */
} sfit_parcel_buffers;

typedef struct sfit_executable {
    sfit_schedule schedule;
    SFIT_LIST(sfit_call) calls;        /* one for each of the schedule's ops */
    SFIT_LIST(sfit_buffer_note) notes; /* one for each of its buffers */
    SFIT_LIST(sfit_binding) bindings;
    SFIT_LIST(sfit_block_plan) blocks;
    /* Persistent buffers: the same in a net's training and inference executables, and SFIT_NONE if
     * the plan has no use for them. */
    SFIT_LIST(sfit_parcel_buffers) parcels;
    int32_t control, inputs, labels, targets, lengths, alive, results, observations;
    int32_t predictions, class_weights;
    int32_t outputs, output_gradients; /* the first of one for each export */
    int32_t input_gradient, rates, rate_gradients, tensors, tensor_gradients;
    uint64_t pinned_bytes;
} sfit_executable;

void sfit_executable_free(sfit_executable *executable);

/* What one call moves, counted as sfit_plan_info.exchanged_bytes is. */
static inline uint64_t sfit_exchanged_bytes(const sfit_call *call) {
    if (call->kind != SFIT_CALL_EXCHANGE || call->exchange.what.kind == SFIT_EXCHANGE_WAIT) {
        return 0;
    }
    const uint64_t bytes = (uint64_t)sfit_tensor_bytes(&call->exchange.whole);
    return call->exchange.what.kind == SFIT_ALL_REDUCE ? 2 * bytes : bytes;
}

#endif
