#include "compile/emitter.h"

#include "base/error.h"
#include "base/hooks.h"
#include "device/op_traits.h"

void sfit_executable_free(sfit_executable *executable) {
    sfit_schedule_free(&executable->schedule);
    sfit_release(executable->calls.at);
    sfit_release(executable->notes.at);
    sfit_release(executable->bindings.at);
    sfit_release(executable->blocks.at);
    sfit_release(executable->parcels.at);
    *executable = (sfit_executable){0};
}

void sfit_emit_fail_memory(sfit_emitter *e) {
    if (e->status == SFIT_OK) {
        e->status = SFIT_FAIL_MEMORY(e->error);
    }
}

sfit_tensor sfit_fp32_shape(int64_t samples, int64_t steps, sfit_frame frame) {
    return (sfit_tensor){.storage = SFIT_F32,
                         .scale = 1,
                         .samples = (int32_t)samples,
                         .steps = (int32_t)steps,
                         .height = frame.height,
                         .width = frame.width,
                         .channels = frame.channels};
}

sfit_tensor sfit_raw_shape(int64_t samples, int64_t steps, int32_t words, int64_t channels) {
    const sfit_frame frame = {.channels = (int32_t)channels, .height = 1, .width = words};
    return sfit_fp32_shape(samples, steps, frame);
}

sfit_tensor sfit_flat_shape(const sfit_target *target, int32_t parcel, bool shard) {
    const int64_t elements = sfit_parcel_at(target, parcel)->elements / (shard ? target->ranks : 1);
    return sfit_raw_shape(1, 1, (int32_t)(elements / SFIT_PARCEL_GRAIN), SFIT_PARCEL_GRAIN);
}

int32_t sfit_emit_buffer(sfit_emitter *e, sfit_buffer_note note, sfit_buffer layout) {
    layout.extent = note.shape.samples;
    layout.unit_bytes =
        sfit_mul((uint64_t)sfit_frame_bytes(&note.shape), (uint64_t)note.shape.steps);
    layout.copies = layout.copies ? layout.copies : 1;
    if (e->status != SFIT_OK || !SFIT_PUSH(e->out->schedule.hooks, e->out->notes, note) ||
        !SFIT_PUSH(e->out->schedule.hooks, e->out->schedule.buffers, layout)) {
        sfit_emit_fail_memory(e);
        return SFIT_NONE;
    }
    return e->out->notes.count - 1;
}

int32_t sfit_emit_activation(sfit_emitter *e, sfit_value_type value, sfit_memory_kind kind,
                             const char *role) {
    sfit_buffer layout = {.axis = SFIT_AXIS_SAMPLES, .span = SFIT_SPAN_WHOLE};
    int64_t steps = e->target->timesteps;
    if (value.hoisted) {
        layout.span = SFIT_SPAN_TIMELESS;
        steps = 1;
    } else if (e->chunked) {
        layout.span = SFIT_SPAN_CHUNK;
        steps = e->block->chunk_steps;
    }
    sfit_tensor shape = sfit_fp32_shape(e->target->batch, steps, value.frame);
    shape.storage = value.storage;
    shape.scale = value.scale;
    return sfit_emit_buffer(e, sfit_note(shape, kind, e->label, role), layout);
}

int32_t sfit_emit_output_buffer(sfit_emitter *e, sfit_value_type value) {
    const sfit_memory_kind kind =
        sfit_is_packed(value.storage) ? SFIT_MEMORY_SPIKES : SFIT_MEMORY_ACTIVATIONS;
    return sfit_emit_activation(e, value, kind, "output");
}

int32_t sfit_emit_value(sfit_emitter *e, int32_t unit) {
    e->units[unit].value = sfit_emit_output_buffer(e, sfit_unit_at(e, unit)->value);
    return e->units[unit].value;
}

int32_t sfit_emit_gradient_like(sfit_emitter *e, int32_t buffer) {
    if (e->status != SFIT_OK) {
        return SFIT_NONE;
    }
    sfit_buffer_note note = e->out->notes.at[buffer];
    note.shape.storage = e->target->real;
    note.shape.scale = 1;
    note.kind = SFIT_MEMORY_GRADIENTS;
    note.role = "gradient";
    note.is_view = false;
    return sfit_emit_buffer(e, note, e->out->schedule.buffers.at[buffer]);
}

int32_t sfit_emit_view(sfit_emitter *e, int32_t buffer, sfit_frame frame) {
    if (e->status != SFIT_OK) {
        return SFIT_NONE;
    }
    sfit_buffer_note note = e->out->notes.at[buffer];
    note.shape.height = frame.height;
    note.shape.width = frame.width;
    note.viewed = note.is_view ? note.viewed : buffer;
    note.is_view = true;
    return sfit_emit_buffer(e, note, e->out->schedule.buffers.at[buffer]);
}

void sfit_emit_open_loop(sfit_emitter *e, sfit_axis axis, int64_t extent, int64_t tile) {
    const sfit_loop loop = {.axis = axis,
                            .extent = extent,
                            .tile = tile,
                            .parent = e->loop,
                            .begin = e->out->schedule.ops.count,
                            .checkpoints = e->checkpoints};
    if (e->status != SFIT_OK || !SFIT_PUSH(e->out->schedule.hooks, e->out->schedule.loops, loop)) {
        sfit_emit_fail_memory(e);
        return;
    }
    e->loop = e->out->schedule.loops.count - 1;
}

void sfit_emit_close_loop(sfit_emitter *e) {
    if (e->status == SFIT_OK) {
        sfit_loop *loop = &e->out->schedule.loops.at[e->loop];
        loop->end = e->out->schedule.ops.count;
        e->loop = loop->parent;
    }
}

/* The tile that the open loops give along an axis; 0 if they do not tile it. */
static int64_t open_tile(const sfit_emitter *e, sfit_axis axis) {
    const sfit_loop *loops = e->out->schedule.loops.at;
    for (int32_t at = e->loop; at != SFIT_NONE; at = loops[at].parent) {
        if (loops[at].axis == axis) {
            return loops[at].tile;
        }
    }
    return 0;
}

/* Inference has no barriers: one loop over samples encloses it all. */
void sfit_emit_end_sweep(sfit_emitter *e) {
    if (e->training && open_tile(e, SFIT_AXIS_SAMPLES)) {
        sfit_emit_close_loop(e);
    }
}

static void begin_call(sfit_emitter *e, sfit_call_kind kind) {
    e->call = (sfit_call){.kind = kind,
                          .first_binding = e->out->bindings.count,
                          .block = e->block_index,
                          .label = e->label,
                          .occasion = e->occasion};
    e->scheduled = (sfit_scheduled_op){.first_use = e->out->schedule.uses.count,
                                       .loop = e->loop,
                                       .block = e->training ? e->block_index : 0,
                                       .backward = e->backward};
}

static sfit_op *begin_op(sfit_emitter *e, sfit_op_kind kind) {
    begin_call(e, SFIT_CALL_OP);
    e->call.op.kind = kind;
    return &e->call.op;
}

sfit_call *sfit_emit_off_device(sfit_emitter *e, sfit_call_kind kind) {
    sfit_emit_end_sweep(e);
    begin_call(e, kind);
    return &e->call;
}

sfit_op *sfit_emit_tiled(sfit_emitter *e, sfit_op_kind kind) {
    /* In a run, the loop also marks the ops that may be repeated. */
    const bool loops = e->block->tile_samples < e->target->batch || e->block->run_blocks > 0;
    if (loops && !open_tile(e, SFIT_AXIS_SAMPLES)) {
        sfit_emit_open_loop(e, SFIT_AXIS_SAMPLES, e->target->batch, e->block->tile_samples);
    }
    return begin_op(e, kind);
}

sfit_op *sfit_emit_whole(sfit_emitter *e, sfit_op_kind kind) {
    sfit_emit_end_sweep(e);
    return begin_op(e, kind);
}

/* A sketch is never run, so it keeps neither bindings nor calls. */
static inline void push_use(sfit_emitter *e, const sfit_tensor *operand, sfit_binding binding) {
    binding.field = (uint32_t)((const char *)operand - (const char *)&e->call);
    const sfit_use use = {binding.buffer, binding.access};
    if ((!e->sketch && !SFIT_PUSH(e->out->schedule.hooks, e->out->bindings, binding)) ||
        (!binding.shape_only && !SFIT_PUSH(e->out->schedule.hooks, e->out->schedule.uses, use))) {
        sfit_emit_fail_memory(e);
    }
}

void sfit_emit_use_part(sfit_emitter *e, sfit_tensor *operand, sfit_tensor shape,
                        sfit_binding binding) {
    *operand = shape;
    push_use(e, operand, binding);
}

static inline void bind(sfit_emitter *e, sfit_tensor *operand, sfit_binding binding) {
    if (e->status != SFIT_OK || binding.buffer == SFIT_NONE) {
        return;
    }
    const int64_t tile = open_tile(e, e->out->schedule.buffers.at[binding.buffer].axis);
    const sfit_buffer_note *note = &e->out->notes.at[binding.buffer];
    *operand = note->shape;
    operand->samples = tile ? (int32_t)tile : note->shape.samples;
    binding.buffer = note->is_view ? note->viewed : binding.buffer;
    push_use(e, operand, binding);
}

void sfit_emit_use(sfit_emitter *e, sfit_tensor *operand, int32_t buffer, sfit_access access) {
    bind(e, operand, (sfit_binding){.buffer = buffer, .access = access});
}

void sfit_emit_shape(sfit_emitter *e, sfit_tensor *operand, int32_t buffer) {
    bind(e, operand, (sfit_binding){.buffer = buffer, .shape_only = true});
}

void sfit_emit_gradient_term(sfit_emitter *e, sfit_tensor *operand, int32_t unit) {
    sfit_unit_buffers *buffers = &e->units[unit];
    e->call.op.accumulate = buffers->gradient != SFIT_NONE;
    if (!e->call.op.accumulate) {
        buffers->gradient = sfit_emit_gradient_like(e, buffers->value);
    }
    sfit_emit_use(e, operand, buffers->gradient, e->call.op.accumulate ? SFIT_MODIFY : SFIT_WRITE);
}

void sfit_emit_use_observation(sfit_emitter *e, sfit_tensor *operand, int32_t layer, size_t field) {
    const sfit_binding binding = {.buffer = e->out->observations,
                                  .access = SFIT_MODIFY,
                                  .offset =
                                      (int64_t)((size_t)layer * sizeof(sfit_observation) + field)};
    sfit_emit_use_part(e, operand, sfit_raw_shape(1, 1, sizeof(double) / sizeof(float), 1),
                       binding);
}

static void add_scratch(sfit_emitter *e, int64_t bytes) {
    /* Only the product of these extents matters. */
    const int64_t lines = sfit_ceil_div(bytes, SFIT_ALIGNMENT);
    const int64_t folds = sfit_ceil_div(lines, INT32_MAX);
    const sfit_tensor shape =
        sfit_raw_shape(1, folds, SFIT_ALIGNMENT / sizeof(float), sfit_ceil_div(lines, folds));
    const sfit_buffer_note note = sfit_note(shape, SFIT_MEMORY_SCRATCH, e->label, "scratch");
    e->call.op.scratch_bytes = bytes;
    sfit_emit_use(e, &e->call.op.scratch, sfit_emit_buffer(e, note, (sfit_buffer){0}), SFIT_WRITE);
}

static void push_call(sfit_emitter *e) {
    e->call.binding_count = e->out->bindings.count - e->call.first_binding;
    e->scheduled.use_count = e->out->schedule.uses.count - e->scheduled.first_use;
    if ((!e->sketch && !SFIT_PUSH(e->out->schedule.hooks, e->out->calls, e->call)) ||
        !SFIT_PUSH(e->out->schedule.hooks, e->out->schedule.ops, e->scheduled)) {
        sfit_emit_fail_memory(e);
    }
}

void sfit_emit_end(sfit_emitter *e) {
    sfit_op_cost cost = {0};
    if (e->status != SFIT_OK) {
        return;
    }
    e->status = e->target->costs->cost(e->target->cost_state, &e->call.op, &cost, e->error);
    if (e->status != SFIT_OK) {
        sfit_error_prefix(e->error, "layer \"%s\"", e->label);
        return;
    }
    if (cost.scratch_bytes > 0) {
        add_scratch(e, cost.scratch_bytes);
    }
    e->scheduled.seconds += e->call.occasion >= SFIT_ON_EMPTY_RANK ? 0 : cost.seconds;
    e->call.launches = cost.launches;
    e->call.moved_bytes = cost.moved_bytes;
    e->call.extra_bytes += cost.extra_bytes;
    push_call(e);
}

void sfit_emit_end_extra(sfit_emitter *e) {
    sfit_emit_end(e);
    if (e->status == SFIT_OK && !e->sketch) {
        sfit_call *call = &e->out->calls.at[e->out->calls.count - 1];
        call->extra_bytes = call->moved_bytes;
    }
}

/* The estimate takes no credit for overlap with other ops. */
void sfit_emit_end_off_device(sfit_emitter *e) {
    const sfit_cost_model *costs = e->target->costs;
    const uint64_t bytes = sfit_exchanged_bytes(&e->call);
    if (bytes) {
        e->scheduled.seconds =
            costs->link_latency_seconds + (double)bytes / costs->link_bytes_per_second;
    }
    push_call(e);
}

void sfit_emit_zero(sfit_emitter *e, int32_t buffer) {
    sfit_op *op = sfit_emit_whole(e, SFIT_OP_ZERO);
    sfit_emit_use(e, &op->map.y, buffer, SFIT_WRITE);
    op->zero.bytes = sfit_tensor_bytes(&op->map.y);
    sfit_emit_end(e);
}
