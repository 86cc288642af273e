#include "compile/units/recurrence.h"

static const sfit_layer *neuron_of(const sfit_emitter *e, int32_t unit) {
    return sfit_unit_at(e, unit)->neuron;
}

static bool forward_keeps(const sfit_emitter *e, int32_t unit) {
    return e->training && sfit_unit_at(e, unit)->value.needs_gradient &&
           e->block->mode == SFIT_KEEP;
}

/* For every step of the block, or for one. */
static int32_t steps_buffer(sfit_emitter *e, sfit_value_type value, bool every_step,
                            sfit_memory_kind kind, const char *role) {
    if (every_step) {
        return sfit_emit_activation(e, value, kind, role);
    }
    sfit_tensor shape = sfit_fp32_shape(e->target->batch, 1, value.frame);
    shape.storage = value.storage;
    shape.scale = value.scale;
    const sfit_buffer layout = {.axis = SFIT_AXIS_SAMPLES,
                                .span = e->chunked ? SFIT_SPAN_CHUNK : SFIT_SPAN_TIMELESS};
    return sfit_emit_buffer(e, sfit_note(shape, kind, e->label, role), layout);
}

static sfit_value_type real_frame(const sfit_emitter *e, const sfit_layer *layer) {
    return sfit_as_real(e->target, (sfit_value_type){.frame = layer->output});
}

/* A GPU's products would only unpack spikes again at every step. */
static sfit_value_type source_type(const sfit_emitter *e, const sfit_layer *layer, int32_t map) {
    const sfit_layer_feedback *feedback = &layer->feedback[map];
    sfit_value_type value = real_frame(e, layer);
    value.frame.channels *= feedback->form.with_input ? 2 : 1;
    return feedback->largest_count > 0 && !e->target->costs->dense_products
               ? sfit_as_counts(e->target, value, feedback->largest_count, feedback->unit)
               : value;
}

/* The weights file may store the same rows under another shape. */
static void shape_as_filters(sfit_tensor *weight, const sfit_layer_feedback *feedback) {
    weight->height = feedback->form.window.size[0];
    weight->width = feedback->form.window.size[1];
    weight->channels = feedback->group_channels;
}

static sfit_scan_args *begin_scan(sfit_emitter *e, int32_t unit, sfit_op_kind kind) {
    const sfit_layer *layer = neuron_of(e, unit);
    sfit_scan_args *scan = &e->call.op.scan;
    e->call.op.kind = kind;
    scan->maps = layer->feedbacks;
    for (int32_t map = 0; map < scan->maps; map++) {
        sfit_feedback *f = &scan->feedback[map];
        const int32_t *tensors = &layer->tensors[sfit_feedback_role(map)];
        f->form = layer->feedback[map].form;
        sfit_emit_use_weights(e, &f->weight, tensors[0]);
        shape_as_filters(&f->weight, &layer->feedback[map]);
        sfit_emit_use_weights(e, &f->bias, kind == SFIT_OP_SCAN ? tensors[1] : SFIT_NO_TENSOR);
    }
    return scan;
}

static void scan_forward(sfit_emitter *e, int32_t unit, bool keeps) {
    const sfit_layer *layer = neuron_of(e, unit);
    sfit_unit_buffers *buffers = &e->units[unit];
    sfit_scan_args *scan = begin_scan(e, unit, SFIT_OP_SCAN);
    sfit_value_type states = {.frame = layer->output, .storage = SFIT_F32, .scale = 1};
    states.frame.height *= sfit_layer_states(layer);
    buffers->history = steps_buffer(e, states, keeps, SFIT_MEMORY_MEMBRANES, "each step's states");
    sfit_emit_use(e, &scan->history, buffers->history, SFIT_WRITE);
    for (int32_t map = 0; map < scan->maps; map++) {
        const sfit_value_type source = source_type(e, layer, map);
        if (layer->feedback[map]
                .form.with_input) { /* which the equations themselves may not read */
            sfit_emit_use(e, &scan->cell.z, buffers->z, SFIT_READ);
        }
        buffers->sources[map] = steps_buffer(
            e, source, (keeps && !layer->frozen) || e->target->activity,
            sfit_is_packed(source.storage) ? SFIT_MEMORY_SPIKES : SFIT_MEMORY_ACTIVATIONS,
            "recurrent input");
        buffers->currents[map] = steps_buffer(e, real_frame(e, layer), keeps,
                                              SFIT_MEMORY_ACTIVATIONS, "recurrent current");
        sfit_emit_use(e, &scan->feedback[map].sources, buffers->sources[map], SFIT_WRITE);
        sfit_emit_use(e, &scan->feedback[map].currents, buffers->currents[map], SFIT_WRITE);
    }
}

static void scan_backward(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = neuron_of(e, unit);
    sfit_unit_buffers *buffers = &e->units[unit];
    sfit_scan_args *scan = begin_scan(e, unit, SFIT_OP_SCAN_BACKWARD);
    sfit_emit_use(e, &scan->history, buffers->history, SFIT_READ);
    scan->carries = buffers->carry != SFIT_NONE;
    if (!scan->carries) {
        const sfit_tensor shape =
            sfit_fp32_shape(e->target->batch, sfit_layer_states(layer), layer->output);
        const sfit_buffer_note note =
            sfit_note(shape, SFIT_MEMORY_GRADIENTS, e->label, "membrane gradient");
        sfit_emit_use(e, &scan->cell.carry,
                      sfit_emit_buffer(e, note, (sfit_buffer){.axis = SFIT_AXIS_SAMPLES}),
                      SFIT_WRITE);
    }
    for (int32_t map = 0; map < scan->maps; map++) {
        sfit_feedback *f = &scan->feedback[map];
        const sfit_value_type source = sfit_as_real(e->target, source_type(e, layer, map));
        buffers->current_gradients[map] = steps_buffer(e, real_frame(e, layer), !layer->frozen,
                                                       SFIT_MEMORY_GRADIENTS, "recurrent gradient");
        sfit_emit_use(e, &f->currents, buffers->currents[map], SFIT_READ);
        sfit_emit_use(e, &f->gradients, buffers->current_gradients[map], SFIT_WRITE);
        sfit_emit_use(e, &f->returned,
                      steps_buffer(e, source, false, SFIT_MEMORY_GRADIENTS, "one step's gradient"),
                      SFIT_WRITE);
    }
}

static double products_of(const sfit_emitter *e) {
    const sfit_scan_args *scan = &e->call.op.scan;
    double weights = 0;
    for (int32_t map = 0; map < scan->maps; map++) {
        weights += (double)sfit_elements(&scan->feedback[map].weight);
    }
    return weights * (double)sfit_rows(&scan->cell.z);
}

void sfit_recurrence_describe(sfit_emitter *e, int32_t unit) {
    if (!sfit_is_recurrent(sfit_unit_at(e, unit))) {
        return;
    }
    if (e->call.op.kind == SFIT_OP_FORMULA) {
        scan_forward(e, unit, forward_keeps(e, unit));
        e->scheduled.forward_work += products_of(e);
    } else {
        scan_backward(e, unit);
    }
}

void sfit_recurrence_remake(sfit_emitter *e, int32_t unit) {
    const sfit_unit *u = sfit_unit_at(e, unit);
    if (!sfit_is_recurrent(u) || forward_keeps(e, unit)) {
        return;
    }
    sfit_op *op = sfit_emit_tiled(e, SFIT_OP_FORMULA);
    op->cell.has_neuron = true;
    op->cell.pool_size[0] = op->cell.pool_size[1] = 1;
    sfit_equations_describe(e, unit, &op->cell);
    sfit_emit_use(e, &op->cell.z, e->units[unit].z, SFIT_READ);
    sfit_emit_use(e, &op->cell.state_in, e->units[unit].state, SFIT_STATE_IN);
    sfit_emit_use(e, &op->cell.y, sfit_emit_output_buffer(e, u->value), SFIT_WRITE);
    scan_forward(e, unit, true);
    e->scheduled.forward_work = products_of(e) + (double)sfit_elements(&op->cell.y);
    sfit_emit_end(e);
}

/* The order of the frames does not matter to a sum over them. */
static void add_weight_gradient(sfit_emitter *e, int32_t unit, int32_t map) {
    const sfit_layer *layer = neuron_of(e, unit);
    const sfit_layer_feedback *feedback = &layer->feedback[map];
    const int32_t *tensors = &layer->tensors[sfit_feedback_role(map)];
    sfit_op *op = sfit_emit_tiled(e, feedback->form.convolves ? SFIT_OP_CONV_WEIGHT_GRADIENT
                                                              : SFIT_OP_LINEAR_WEIGHT_GRADIENT);
    op->accumulate = true;
    op->conv.window = feedback->form.window;
    op->conv.gaps[0] = feedback->form.gaps[0];
    op->conv.gaps[1] = feedback->form.gaps[1];
    sfit_emit_use(e, &op->conv.x, e->units[unit].sources[map], SFIT_READ);
    sfit_emit_use(e, &op->conv.y, e->units[unit].current_gradients[map], SFIT_READ);
    sfit_emit_add_to_gradient(e, &op->conv.weight, tensors[0]);
    sfit_emit_add_to_gradient(e, &op->conv.bias, tensors[1]);
    shape_as_filters(&op->conv.weight, feedback);
    sfit_emit_end(e);
    if (feedback->holds_diagonal) {
        op = sfit_emit_tiled(e, SFIT_OP_CLEAR_DIAGONAL);
        sfit_emit_add_to_gradient(e, &op->map.y, tensors[0]);
        shape_as_filters(&op->map.y, feedback);
        sfit_emit_end(e);
    }
}

void sfit_recurrence_weight_gradients(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = neuron_of(e, unit);
    for (int32_t map = 0; layer && !layer->frozen && map < layer->feedbacks; map++) {
        add_weight_gradient(e, unit, map);
    }
}
