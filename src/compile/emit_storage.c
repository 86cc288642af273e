/* The buffers that last from step to step: parcels, their moments, and the batch. */
#include "compile/emit.h"

int32_t sfit_emit_flat_buffer(sfit_emitter *e, int32_t parcel, bool shard, sfit_memory_kind kind,
                              const char *role, sfit_tenure tenure) {
    const sfit_buffer_note note = {.shape = sfit_flat_shape(e->target, parcel, shard),
                                   .kind = kind,
                                   .owner = sfit_parcel_at(e->target, parcel)->name,
                                   .role = role};
    return sfit_emit_buffer(e, note, (sfit_buffer){.tenure = tenure});
}

static int32_t moment_buffer(sfit_emitter *e, int32_t parcel, int moment) {
    static const char *const ROLES[SFIT_MOST_MOMENTS] = {"first moment", "second moment",
                                                         "largest second moment"};
    const int32_t buffer =
        sfit_emit_flat_buffer(e, parcel, e->target->zero_stage >= 1, SFIT_MEMORY_OPTIMIZER,
                              ROLES[moment], SFIT_PERSISTENT);
    if (buffer != SFIT_NONE && e->target->offload) {
        sfit_buffer *in_arena = &e->out->schedule.buffers.at[buffer];
        e->out->notes.at[buffer].pinned = true;
        e->out->notes.at[buffer].pinned_offset = e->out->pinned_bytes;
        e->out->pinned_bytes = sfit_add(e->out->pinned_bytes, in_arena->unit_bytes);
        in_arena->unit_bytes = 0;
    }
    return buffer;
}

static void declare_parcel(sfit_emitter *e, int32_t parcel) {
    const sfit_target *target = e->target;
    const bool trained = sfit_parcel_at(target, parcel)->trained;
    const int moments =
        trained && sfit_optimizes(target) ? sfit_optimizer_moments(&target->model->optimizer) : 0;
    sfit_parcel_buffers buffers = {.values = SFIT_NONE, .accumulated = SFIT_NONE};
    if (!sfit_tensors_are_callers(target)) {
        buffers.values = sfit_emit_flat_buffer(
            e, parcel, sfit_values_are_sharded(target, parcel), SFIT_MEMORY_WEIGHTS,
            sfit_parcel_at(target, parcel)->running ? "running statistics" : "weights",
            SFIT_PERSISTENT);
    }
    if (trained && sfit_accumulates(target)) {
        buffers.accumulated =
            sfit_emit_flat_buffer(e, parcel, target->zero_stage >= 1, SFIT_MEMORY_WEIGHT_GRADIENTS,
                                  "accumulated gradient", SFIT_PERSISTENT);
    }
    for (int at = 0; at < SFIT_MOST_MOMENTS; at++) {
        buffers.moments[at] = at < moments ? moment_buffer(e, parcel, at) : SFIT_NONE;
    }
    if (!SFIT_PUSH(e->out->schedule.hooks, e->out->parcels, buffers)) {
        sfit_emit_fail_memory(e);
    }
}

static int32_t batch_buffer(sfit_emitter *e, sfit_tensor shape, int32_t copies, const char *role) {
    const sfit_buffer layout = {
        .axis = SFIT_AXIS_SAMPLES, .tenure = SFIT_PERSISTENT, .copies = copies};
    return sfit_emit_buffer(e, sfit_note(shape, SFIT_MEMORY_BATCH, "batch", role), layout);
}

/* Makes a buffer the caller's array itself or, on a device that cannot reach that, its copy. */
static int32_t as_port(sfit_emitter *e, int32_t buffer, sfit_port port, int32_t entry) {
    if (buffer != SFIT_NONE) {
        sfit_buffer_note *note = &e->out->notes.at[buffer];
        note->port = port;
        note->entry = entry;
        note->in_place = e->target->arrays_in_place;
        if (note->in_place) {
            e->out->schedule.buffers.at[buffer].unit_bytes = 0;
        }
    }
    return buffer;
}

static int32_t frames_buffer(sfit_emitter *e, int64_t steps, sfit_frame frame, int32_t copies,
                             const char *role) {
    return batch_buffer(e, sfit_fp32_shape(e->target->batch, steps, frame), copies, role);
}

static int32_t whole_buffer(sfit_emitter *e, sfit_tensor shape, int32_t copies, const char *role) {
    return sfit_emit_buffer(e, sfit_note(shape, SFIT_MEMORY_BATCH, "batch", role),
                            (sfit_buffer){.tenure = SFIT_PERSISTENT, .copies = copies});
}

/* What only some models and batches have. */
static void declare_extras(sfit_emitter *e, int32_t depth) {
    const sfit_target *target = e->target;
    const sfit_model *model = target->model;
    sfit_executable *out = e->out;
    out->targets = out->lengths = out->alive = out->observations = SFIT_NONE;
    if (!model->loss.targets_input && !sfit_step_is_split(target) && !target->masks) {
        const int32_t targets =
            frames_buffer(e, sfit_takes_step_targets(model) ? target->timesteps : 1,
                          model->layers[model->layer_count - 1].output, depth, "targets");
        out->targets = as_port(e, targets, SFIT_PORT_TARGETS, 0);
    }
    if (sfit_takes_lengths(target)) {
        out->lengths = batch_buffer(e, sfit_raw_shape(target->batch, 1, 1, 1), depth, "lengths");
    }
    if (sfit_takes_lengths(target) && target->trains) {
        const int32_t words = sizeof(double) / sizeof(float);
        out->alive = whole_buffer(e, sfit_raw_shape(1, 1, words, target->timesteps + 1), depth,
                                  "samples at each step");
    }
    if (target->firing_rates || (target->trains && !sfit_step_is_split(target))) {
        const int32_t words = sizeof(sfit_observation) / sizeof(float);
        out->observations = whole_buffer(
            e, sfit_raw_shape(1, 1, words, (int64_t)model->layer_count), 1, "rates and norms");
    }
}

/* Returns the first. A loss callback works on the arena's own buffers, which are then no ports. */
static int32_t export_buffers(sfit_emitter *e, sfit_port port, const char *role) {
    const sfit_target *target = e->target;
    const int32_t first = sfit_export_count(target) ? e->out->notes.count : SFIT_NONE;
    for (int32_t entry = 0; entry < sfit_export_count(target); entry++) {
        const bool each_step = sfit_export_at(target, entry).over_time == SFIT_OVER_EACH;
        const int32_t buffer = frames_buffer(e, each_step ? target->timesteps : 1,
                                             sfit_export_frame(target, entry), 1, role);
        as_port(e, target->own_loss ? SFIT_NONE : buffer, port, entry);
    }
    return e->status == SFIT_OK ? first : SFIT_NONE;
}

/* A buffer of `floats` that has no axis of samples, if it is `wanted`. */
static int32_t plain_port(sfit_emitter *e, bool wanted, int64_t floats, sfit_port port,
                          const char *role) {
    return wanted ? as_port(e, whole_buffer(e, sfit_raw_shape(1, 1, 1, floats), 1, role), port, 0)
                  : SFIT_NONE;
}

static void declare_results(sfit_emitter *e, int64_t input_steps) {
    const sfit_target *target = e->target;
    const int64_t layers = (int64_t)target->model->layer_count;
    const bool callers = sfit_tensors_are_callers(target);
    sfit_executable *out = e->out;
    out->outputs = export_buffers(e, SFIT_PORT_OUTPUT, "outputs");
    out->output_gradients = out->input_gradient = SFIT_NONE;
    if (target->trains && sfit_loss_is_callers(target)) {
        out->output_gradients = export_buffers(e, SFIT_PORT_OUTPUT_GRADIENT, "outputs' gradient");
    }
    if (target->input_gradient) {
        const int32_t gradient =
            frames_buffer(e, input_steps, target->model->input.frame, 1, "inputs' gradient");
        out->input_gradient = as_port(e, gradient, SFIT_PORT_INPUT_GRADIENT, 0);
    }
    const bool rates = target->firing_rates && sfit_step_is_split(target);
    out->rates = plain_port(e, rates, layers, SFIT_PORT_RATES, "firing rates");
    out->rate_gradients = plain_port(e, rates && target->trains, layers, SFIT_PORT_RATE_GRADIENTS,
                                     "firing rates' gradients");
    out->tensors = plain_port(e, callers, 1, SFIT_PORT_TENSORS, "tensors");
    out->tensor_gradients =
        plain_port(e, callers, 1, SFIT_PORT_TENSOR_GRADIENTS, "tensors' gradients");
}

static int32_t inputs_buffer(sfit_emitter *e, int64_t steps, int32_t depth) {
    const sfit_input_spec *input = &e->target->model->input;
    if (sfit_input_storage(e->target) == SFIT_F32) {
        return frames_buffer(e, steps, input->frame, depth, "inputs");
    }
    sfit_tensor shape = sfit_fp32_shape(e->target->batch, steps, sfit_flattened(input->frame));
    shape.storage = input->storage;
    shape.scale = input->scale;
    return batch_buffer(e, shape, depth, "inputs");
}

static void declare_batch(sfit_emitter *e) {
    const sfit_target *target = e->target;
    const sfit_model *model = target->model;
    const int32_t depth = target->costs->queue_depth;
    const int64_t input_steps =
        model->input.encoding == SFIT_ENCODING_SEQUENCE ? target->timesteps : 1;
    const int32_t result_words = sizeof(sfit_sample_result) / sizeof(float);
    e->out->inputs = as_port(e, inputs_buffer(e, input_steps, depth), SFIT_PORT_INPUTS, 0);
    e->out->labels = batch_buffer(e, sfit_raw_shape(target->batch, 1, 1, sfit_label_count(target)),
                                  depth, "labels");
    e->out->results =
        batch_buffer(e, sfit_raw_shape(target->batch, 1, result_words, 1), 1, "results");
    declare_results(e, input_steps);
    declare_extras(e, depth);
    sfit_emit_loss_buffers(e);
}

void sfit_emit_persistent_buffers(sfit_emitter *e) {
    for (int32_t parcel = 0; parcel < e->target->parcels.all.count; parcel++) {
        declare_parcel(e, parcel);
    }
    const sfit_buffer_note control =
        sfit_note(sfit_raw_shape(1, 1, sizeof(sfit_control) / sizeof(float), 1),
                  SFIT_MEMORY_OPTIMIZER, "optimizer", "control");
    e->out->control = sfit_emit_buffer(e, control, (sfit_buffer){.tenure = SFIT_PERSISTENT});
    declare_batch(e);
}
