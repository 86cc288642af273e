/* Where an op's operands lie for one call: in the arena, or in the caller's arrays. */
#include "train/net.h"

typedef struct binder {
    const sfit_net *net;
    const sfit_run *run;
    const sfit_cursor *cursor;
} binder;

/* Some of these are only ever read, which the ops' operands cannot say. */
char *sfit_callers_array(const sfit_net *net, const sfit_run *run, const sfit_buffer_note *note,
                         int32_t tensor) {
    const sfit_arrays *arrays = &run->arrays;
    switch (note->port) {
    case SFIT_PORT_INPUTS:
        return (char *)run->batch.inputs;
    case SFIT_PORT_TARGETS:
        return (char *)run->batch.targets;
    case SFIT_PORT_OUTPUT:
        return arrays->outputs ? (char *)arrays->outputs[note->entry] : NULL;
    case SFIT_PORT_RATES:
        return (char *)arrays->rates;
    case SFIT_PORT_TENSORS:
        return (char *)net->tensors[tensor];
    case SFIT_PORT_OUTPUT_GRADIENT:
        return arrays->output_gradients ? (char *)arrays->output_gradients[note->entry] : NULL;
    case SFIT_PORT_RATE_GRADIENTS:
        return (char *)arrays->rate_gradients;
    case SFIT_PORT_INPUT_GRADIENT:
        return (char *)arrays->input_gradient;
    case SFIT_PORT_TENSOR_GRADIENTS:
        return arrays->gradients ? (char *)arrays->gradients[tensor] : NULL;
    default:
        return NULL;
    }
}

static int32_t copy_in_use(const binder *b, const sfit_buffer *buffer, sfit_access access) {
    if (buffer->tenure == SFIT_CHECKPOINT) {
        return access == SFIT_STATE_IN ? b->cursor->checkpoint_in : b->cursor->checkpoint_out;
    }
    return b->run->slot % buffer->copies;
}

/* Whether the buffer is one that a batch may go without, and this one does. */
static bool is_absent(const sfit_run *run, int32_t buffer) {
    const sfit_executable *executable = run->executable;
    return (buffer == executable->labels && !run->batch.labels) ||
           ((buffer == executable->lengths || buffer == executable->alive) &&
            !run->batch.lengths) ||
           (buffer == executable->observations && !run->counts);
}

/* NULL for an operand that this call goes without. */
static char *buffer_start(const binder *b, const sfit_binding *binding) {
    const sfit_buffer *buffer = &b->run->executable->schedule.buffers.at[binding->buffer];
    const sfit_buffer_note *note = &b->run->executable->notes.at[binding->buffer];
    const int32_t copy = copy_in_use(b, buffer, binding->access);
    if (binding->shape_only || copy == SFIT_NONE || is_absent(b->run, binding->buffer)) {
        return NULL;
    }
    char *callers = sfit_callers_array(b->net, b->run, note, binding->tensor);
    if (note->port != SFIT_PORT_NONE && (note->in_place || !callers)) {
        return callers;
    }
    if (buffer->tenure == SFIT_PERSISTENT) {
        return sfit_net_address(b->net, binding->buffer, copy);
    }
    return b->net->arena + buffer->offset +
           buffer->bytes / (uint64_t)buffer->copies * (uint64_t)copy;
}

/* Narrows `bytes` from `*offset` to what the buffer has of them. Returns false if that is none. */
static bool clip(sfit_tensor *operand, int64_t *offset, int64_t bytes, const sfit_buffer *buffer) {
    const int64_t end = sfit_min(*offset + bytes, (int64_t)buffer->unit_bytes);
    *offset = sfit_max(*offset, 0);
    operand->width = (int32_t)((end - *offset) / sfit_row_bytes(operand));
    return end > *offset;
}

/* Every rank walks the tiles of the fullest, so that all start the same exchanges. Returns false
 * if the operand is a tile in which this rank has no sample, or a result that nobody wants. */
static bool bind(const binder *b, sfit_call *call, const sfit_binding *binding) {
    const sfit_cursor *cursor = b->cursor;
    const sfit_buffer *buffer = &b->run->executable->schedule.buffers.at[binding->buffer];
    const sfit_port port = b->run->executable->notes.at[binding->buffer].port;
    const int64_t first_sample = cursor->first[SFIT_AXIS_SAMPLES];
    const int64_t samples =
        sfit_min(cursor->count[SFIT_AXIS_SAMPLES], b->run->batch.samples - first_sample);
    sfit_tensor *operand = (sfit_tensor *)((char *)call + binding->field);
    int64_t offset = binding->offset + binding->rank_stride * sfit_world_rank(b->net->world);
    if (binding->clipped_bytes && !clip(operand, &offset, binding->clipped_bytes, buffer)) {
        return false;
    }
    if (port == SFIT_PORT_TARGETS && !b->run->batch.targets_per_step) {
        operand->steps = 1;
    }
    if (buffer->span == SFIT_SPAN_CHUNK) {
        operand->steps = (int32_t)sfit_min(operand->steps, cursor->count[SFIT_AXIS_TIME]);
    }
    if (buffer->axis == SFIT_AXIS_SAMPLES) {
        if (samples <= 0 && !binding->shape_only) {
            return false;
        }
        operand->samples = (int32_t)sfit_max(samples, 1);
        offset += buffer->tile_loop == SFIT_NONE
                      ? first_sample * operand->steps * sfit_frame_bytes(operand)
                      : 0;
    }
    char *start = buffer_start(b, binding);
    operand->data = start ? start + offset : NULL;
    if (binding->sums_tiles && first_sample > 0) {
        call->op.accumulate = true;
    }
    return start || port == SFIT_PORT_NONE || binding->access == SFIT_READ;
}

/* A filter that the caller stores in our own layout is copied as it is. */
static void follow_layout(const binder *b, sfit_call *call, const sfit_binding *binding) {
    const sfit_port port = b->run->executable->notes.at[binding->buffer].port;
    if ((port == SFIT_PORT_TENSORS || port == SFIT_PORT_TENSOR_GRADIENTS) &&
        (sfit_call_is_op(call, SFIT_OP_IMPORT) || sfit_call_is_op(call, SFIT_OP_EXPORT)) &&
        b->net->channels_last[binding->tensor]) {
        call->op.kind = SFIT_OP_COPY;
    }
}

static void narrow(sfit_tensor *operand, int64_t first, int64_t count) {
    if (operand->data) {
        operand->data = (float *)operand->data + first;
        operand->width = (int32_t)(count / SFIT_PARCEL_GRAIN);
    }
}

/* Narrows an update to what this rank holds of its range. PyTorch does not decay a tensor that the
 * loss does not depend on. Those are the last pieces of their parcels, so the update stops short of
 * them too. Returns false if that leaves it nothing. */
static bool narrow_update(const sfit_net *net, sfit_call *call) {
    const sfit_target *target = &net->plan->target;
    const sfit_parcel *parcel = sfit_parcel_at(target, call->parcel);
    int64_t end = call->update_end;
    for (int32_t at = parcel->piece_count;
         at > 0 && !net->reached.tensors[parcel->pieces[at - 1].tensor]; at--) {
        end = sfit_min(end, parcel->pieces[at - 1].offset);
    }
    const int64_t held = parcel->elements / (target->zero_stage >= 1 ? target->ranks : 1);
    const int64_t start = held < parcel->elements ? held * sfit_world_rank(net->world) : 0;
    const int64_t first = sfit_max(call->update_begin - start, 0);
    const int64_t count = sfit_min(end - start, held) - first;
    if (count <= 0) {
        return false;
    }
    sfit_update_args *update = &call->op.update;
    narrow(&update->weight, first, count);
    narrow(&update->gradient, first, count);
    for (int at = 0; at < SFIT_MOST_MOMENTS; at++) {
        narrow(&update->moment[at], first, count);
    }
    return true;
}

bool sfit_bind_operands(const sfit_net *net, const sfit_run *run, const sfit_cursor *cursor,
                        sfit_call *call) {
    const binder b = {net, run, cursor};
    for (int32_t at = 0; at < call->binding_count; at++) {
        const sfit_binding *binding = &run->executable->bindings.at[call->first_binding + at];
        if (!bind(&b, call, binding)) {
            return false;
        }
        follow_layout(&b, call, binding);
    }
    return !sfit_call_is_op(call, SFIT_OP_UPDATE) || narrow_update(net, call);
}
