/* What passes between a step and its caller: inputs, outputs and firing rates on the way forward,
 * and their gradients on the way back. */
#include "compile/units/activity.h"
#include "compile/units/unit.h"

/* A narrow frame comes in PyTorch's order, which is ours for a frame that has been flattened. */
static void unflatten_input(sfit_emitter *e, int32_t unit) {
    int32_t flat = e->out->inputs;
    if (e->chunked) {
        sfit_value_type chunk = sfit_unit_at(e, unit)->value;
        chunk.frame = sfit_flattened(chunk.frame);
        sfit_map_args *copy = &sfit_emit_tiled(e, SFIT_OP_COPY)->map;
        sfit_emit_use(e, &copy->x, flat, SFIT_READ);
        flat = sfit_emit_output_buffer(e, chunk);
        sfit_emit_use(e, &copy->y, flat, SFIT_WRITE);
        copy->x_is_whole = true;
        sfit_emit_end(e);
    }
    sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_RESHAPE)->map;
    sfit_emit_use(e, &map->x, flat, SFIT_READ);
    sfit_emit_use(e, &map->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

static void input_forward(sfit_emitter *e, int32_t unit) {
    if (sfit_input_storage(e->target) != SFIT_F32) {
        unflatten_input(e, unit);
        return;
    }
    const bool spikes = e->target->model->input.encoding == SFIT_ENCODING_RATE;
    sfit_port_args *port = &sfit_emit_tiled(e, spikes ? SFIT_OP_ENCODE : SFIT_OP_IMPORT)->port;
    sfit_emit_use(e, &port->map.x, e->out->inputs, SFIT_READ);
    sfit_emit_use(e, &port->lengths, e->out->lengths, SFIT_READ);
    sfit_emit_use(e, &port->map.y, sfit_emit_value(e, unit), SFIT_WRITE);
    port->map.x_is_whole = !spikes;
    sfit_emit_end(e);
}

static void input_backward(sfit_emitter *e, int32_t unit) {
    sfit_port_args *port = &sfit_emit_tiled(e, SFIT_OP_EXPORT)->port;
    sfit_emit_use(e, &port->map.x, e->units[unit].gradient, SFIT_READ);
    sfit_emit_use(e, &port->map.y, e->out->input_gradient, SFIT_MODIFY);
    port->map.y_is_whole = true;
    port->gain = 1;
    e->call.loss_scale_power = -1;
    sfit_emit_end(e);
}

static sfit_port_args *begin_export(sfit_emitter *e, sfit_op_kind kind, int32_t entry) {
    const sfit_over_time over_time = sfit_export_at(e->target, entry).over_time;
    sfit_port_args *port = &sfit_emit_tiled(e, kind)->port;
    if (over_time != SFIT_OVER_EACH) {
        port->fold = over_time == SFIT_OVER_LAST ? SFIT_FOLD_LAST : SFIT_FOLD_SUM;
    }
    port->gain = over_time == SFIT_OVER_MEAN ? 1 / (float)e->target->timesteps : 1;
    return port;
}

static void output_forward(sfit_emitter *e, int32_t unit) {
    const int32_t entry = sfit_unit_at(e, unit)->entry;
    sfit_port_args *port = begin_export(e, SFIT_OP_EXPORT, entry);
    sfit_emit_use(e, &port->map.x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &port->map.y, e->out->outputs + entry, SFIT_MODIFY);
    port->map.y_is_whole = port->fold == SFIT_FOLD_NONE;
    e->scheduled.once = true;
    sfit_emit_end(e);
}

static void output_backward(sfit_emitter *e, int32_t unit) {
    const int32_t entry = sfit_unit_at(e, unit)->entry;
    sfit_port_args *port = begin_export(e, SFIT_OP_IMPORT, entry);
    port->map.x_is_whole = port->fold == SFIT_FOLD_NONE;
    sfit_emit_use(e, &port->map.x, e->out->output_gradients + entry, SFIT_READ);
    sfit_emit_use(e, &port->lengths, port->map.x_is_whole ? e->out->lengths : SFIT_NONE, SFIT_READ);
    sfit_emit_gradient_term(e, &port->map.y, sfit_input_of(e, unit));
    e->call.loss_scale_power = 1;
    sfit_emit_end(e);
}

const sfit_unit_type sfit_input_unit = {.forward = input_forward, .backward = input_backward};
const sfit_unit_type sfit_output_unit = {.forward = output_forward, .backward = output_backward};

bool sfit_counts_spikes(const sfit_emitter *e, const sfit_unit *unit) {
    const bool wanted = e->target->firing_rates || (e->training && !sfit_step_is_split(e->target));
    return wanted && unit->neuron && unit->neuron->spikes && !unit->twin;
}

static int32_t layer_of_neuron(const sfit_emitter *e, const sfit_unit *unit) {
    return (int32_t)(unit->neuron - e->target->model->layers);
}

/* Begins an op between a layer's float in `rates` and one that is about each of its spikes. */
static sfit_port_args *begin_rate(sfit_emitter *e, sfit_op_kind kind, const sfit_unit *unit) {
    e->label = unit->neuron->name;
    sfit_port_args *port = &sfit_emit_whole(e, kind)->port;
    port->gain = 1 / (float)sfit_frame_elements(unit->neuron->output);
    e->call.per_sample_step = true;
    return port;
}

static void use_rate(sfit_emitter *e, sfit_tensor *operand, const sfit_unit *unit, int32_t rates,
                     sfit_access access) {
    const sfit_binding binding = {.buffer = rates,
                                  .access = access,
                                  .offset = layer_of_neuron(e, unit) * (int64_t)sizeof(float)};
    sfit_emit_use_part(e, operand, sfit_raw_shape(1, 1, 1, 1), binding);
}

static void find_rates(sfit_emitter *e) {
    e->label = "output";
    sfit_emit_zero(e, e->out->rates);
    for (int32_t at = 0; at < e->program->units.count; at++) {
        const sfit_unit *unit = sfit_unit_at(e, at);
        if (sfit_counts_spikes(e, unit)) {
            sfit_port_args *port = begin_rate(e, SFIT_OP_RATE, unit);
            sfit_emit_use_observation(e, &port->map.x, layer_of_neuron(e, unit),
                                      offsetof(sfit_observation, fired));
            use_rate(e, &port->map.y, unit, e->out->rates, SFIT_MODIFY);
            sfit_emit_end(e);
        }
    }
}

void sfit_emit_firing_rates(sfit_emitter *e) {
    if (sfit_needs_rates(e->target, e->training)) {
        find_rates(e);
    }
    sfit_emit_penalty(e);
}

int32_t sfit_emit_rate_gradient(sfit_emitter *e, int32_t unit) {
    const bool split = sfit_step_is_split(e->target);
    if (!e->target->firing_rates || !sfit_counts_spikes(e, sfit_unit_at(e, unit)) ||
        (!split && !e->target->model->penalized[layer_of_neuron(e, sfit_unit_at(e, unit))])) {
        return SFIT_NONE;
    }
    sfit_port_args *port = begin_rate(e, SFIT_OP_IMPORT, sfit_unit_at(e, unit));
    sfit_buffer_note note = sfit_note(sfit_raw_shape(1, 1, 1, 1), SFIT_MEMORY_GRADIENTS, e->label,
                                      "firing rate's gradient");
    note.port = split ? SFIT_PORT_RATE_GRADIENTS : SFIT_PORT_NONE;
    const int32_t buffer = sfit_emit_buffer(e, note, (sfit_buffer){0});
    use_rate(e, &port->map.x, sfit_unit_at(e, unit), e->out->rate_gradients, SFIT_READ);
    sfit_emit_use(e, &port->map.y, buffer, SFIT_WRITE);
    e->call.loss_scale_power = 1;
    sfit_emit_end(e);
    return buffer;
}

void sfit_emit_callers_loss(sfit_emitter *e) {
    e->label = "loss";
    sfit_loss_call *loss = &sfit_emit_off_device(e, SFIT_CALL_CALLERS_LOSS)->loss;
    if (e->target->own_loss) {
        sfit_emit_use(e, &loss->outputs, e->out->outputs, SFIT_READ);
        sfit_emit_use(e, &loss->gradients, e->out->output_gradients, SFIT_MODIFY);
    }
    e->scheduled.reduces = SFIT_AXIS_BIT(SFIT_AXIS_SAMPLES) | SFIT_AXIS_BIT(SFIT_AXIS_TIME);
    sfit_emit_end_off_device(e);
}
