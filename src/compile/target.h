/* What is being compiled, and for what. */
#ifndef SFIT_COMPILE_TARGET_H
#define SFIT_COMPILE_TARGET_H

#include "compile/parcels.h"
#include "device/backend.h"

/* How much memory a GPU's plan spends to save passes and launches. Each is planned by itself. */
typedef enum sfit_room {
    SFIT_ROOM_NONE, /* a product converts its own operands, in its scratch */
    SFIT_ROOM_SOME, /* 16-bit weights are made once for all of a block's launches in a pass */
    /* They are made once a step, spikes that only products read are written as reals, and linear
     * layers are not cut into rows. */
    SFIT_ROOM_AMPLE,
    SFIT_ROOMS
} sfit_room;

/* Whether the plans with this room differ from those with less. */
static inline bool sfit_room_matters(const sfit_cost_model *costs, sfit_precision precision,
                                     sfit_room room) {
    return room == SFIT_ROOM_NONE ||
           (costs->dense_products && (room == SFIT_ROOM_AMPLE || precision != SFIT_PRECISION_FP32));
}

typedef struct sfit_target {
    const sfit_model *model;
    sfit_parcels parcels;
    const sfit_cost_model *costs;
    void *cost_state;
    int64_t batch; /* one rank's share */
    int64_t timesteps;
    sfit_storage real; /* of activations that are not spikes, and of their gradients */
    bool trains;       /* the net can train, whichever schedule runs */
    bool outputs;      /* a whole step exports one value: */
    sfit_output_spec output;
    int32_t ranks;
    int32_t zero_stage; /* 0 on one rank */
    bool offload;
    sfit_room room;
    sfit_step step;
    bool own_loss, streaming, input_gradient, firing_rates; /* as in sfit_plan_options */
    /* These too. A whole step has `firing_rates` for its activity, or for the loss's penalty. */
    bool masks, activity;
    bool arrays_in_place; /* ops use the caller's float arrays where they lie */
} sfit_target;

static inline bool sfit_step_is_split(const sfit_target *target) {
    return target->step != SFIT_STEP_WHOLE;
}

static inline bool sfit_tensors_are_callers(const sfit_target *target) {
    return target->step == SFIT_STEP_GRADIENTS;
}

/* Whether the backward pass starts from gradients that the caller gives. */
static inline bool sfit_loss_is_callers(const sfit_target *target) {
    return target->own_loss || sfit_step_is_split(target);
}

static inline int32_t sfit_export_count(const sfit_target *target) {
    return sfit_step_is_split(target) ? (int32_t)target->model->output_count : target->outputs;
}

/* Entry 0 is defined even if nothing is exported. */
static inline sfit_output_spec sfit_export_at(const sfit_target *target, int32_t entry) {
    return sfit_step_is_split(target) ? target->model->outputs[entry] : target->output;
}

static inline sfit_frame sfit_export_frame(const sfit_target *target, int32_t entry) {
    return target->model->layers[sfit_export_at(target, entry).layer].output;
}

static inline const sfit_parcel *sfit_parcel_at(const sfit_target *target, int32_t parcel) {
    return &target->parcels.all.at[parcel];
}

/* None for SFIT_NO_TENSOR. */
static inline sfit_tensor_parcels sfit_parcels_of(const sfit_target *target, int32_t tensor) {
    const sfit_tensor_parcels none = {0, 0};
    return tensor == SFIT_NO_TENSOR ? none : target->parcels.of_tensor[tensor];
}

static inline bool sfit_values_are_sharded(const sfit_target *target, int32_t parcel) {
    return target->zero_stage == 3 && !sfit_parcel_at(target, parcel)->running;
}

static inline bool sfit_optimizes(const sfit_target *target) {
    return target->trains && !sfit_tensors_are_callers(target);
}

static inline bool sfit_accumulates(const sfit_target *target) {
    return sfit_optimizes(target) && target->model->accumulate > 1;
}

/* Whether no weight may change until all gradients are known. */
static inline bool sfit_updates_wait(const sfit_target *target) {
    return sfit_optimizes(target) && (target->model->optimizer.clip_norm > 0 ||
                                      target->real == SFIT_F16 || sfit_accumulates(target));
}

/* Whether a training step adds the model's penalty on firing rates to its loss. */
static inline bool sfit_penalizes(const sfit_target *target) {
    return target->model->penalized && target->trains && !sfit_loss_is_callers(target);
}

/* In one sample's labels: one, or a mask's pixels. */
static inline int64_t sfit_label_count(const sfit_target *target) {
    const sfit_frame output = target->model->layers[target->model->layer_count - 1].output;
    return target->masks ? (int64_t)output.height * output.width : 1;
}

/* A step in two calls takes floats, which may need a gradient. */
static inline sfit_storage sfit_input_storage(const sfit_target *target) {
    return sfit_step_is_split(target) ? SFIT_F32 : target->model->input.storage;
}

static inline bool sfit_takes_lengths(const sfit_target *target) {
    return target->model->input.encoding == SFIT_ENCODING_SEQUENCE && !target->streaming;
}

#endif
