/* Weighted sums over timesteps. With a band, the latest inputs are a state like a neuron's, so the
 * layer runs in chunks of time and in a stream. Without one it needs all steps at once. */
#include "base/error.h"
#include "compile/units/unit.h"

static unsigned time_needs(const sfit_layer *layer, bool training) {
    (void)training;
    return SFIT_NEEDS_PAST | (layer->mix.sliding ? 0U : SFIT_NEEDS_STEP_NUMBER) |
           (layer->mix.band ? 0U : SFIT_NEEDS_ALL_STEPS);
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = sfit_as_real(l->target, unit.value);
    return sfit_push_unit(l, unit);
}

/* A weight for each pair of steps fixes their number. */
static void check_timesteps(sfit_emitter *e, int32_t unit) {
    const sfit_target *target = e->target;
    const sfit_layer *layer = sfit_layer_of(e, unit);
    if (e->status == SFIT_OK && !layer->mix.sliding &&
        target->timesteps != target->model->timesteps) {
        e->status =
            SFIT_FAIL(e->error, SFIT_INVALID,
                      "layer \"%s\" has weights for exactly %lld timesteps, so it cannot %s; "
                      "only a \"sliding\" mix_steps can",
                      layer->name, (long long)target->model->timesteps,
                      target->streaming ? "stream" : "run for another number of them");
    }
}

static bool input_needs_gradient(const sfit_emitter *e, int32_t unit) {
    return sfit_unit_at(e, sfit_input_of(e, unit))->value.needs_gradient;
}

static int32_t past_buffer(sfit_emitter *e, int32_t unit, sfit_memory_kind kind, const char *role,
                           sfit_buffer layout) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    const sfit_tensor shape = sfit_fp32_shape(e->target->batch, layer->mix.band - 1, layer->output);
    layout.axis = SFIT_AXIS_SAMPLES;
    return sfit_emit_buffer(e, sfit_note(shape, kind, layer->name, role), layout);
}

static sfit_access state_access(const sfit_emitter *e, sfit_access of_checkpoint) {
    return e->target->streaming ? SFIT_MODIFY : of_checkpoint;
}

static sfit_mix_args *begin_mix(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    sfit_mix_args *mix = &sfit_emit_tiled(e, kind)->mix;
    mix->how = layer->mix;
    mix->truncate = e->target->model->truncate;
    sfit_emit_use(e, &mix->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &mix->lengths, e->out->lengths, SFIT_READ);
    sfit_emit_use(e, &mix->state_in, e->units[unit].state, state_access(e, SFIT_STATE_IN));
    sfit_emit_use_weights(e, &mix->weight, layer->tensors[SFIT_ROLE_WEIGHT]);
    return mix;
}

static void forward(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    if (layer->mix.band > 1 && (e->chunked || e->target->streaming)) {
        const sfit_buffer layout = {.tenure = e->chunked ? SFIT_CHECKPOINT : SFIT_PERSISTENT,
                                    .copies = e->checkpoints};
        e->units[unit].state = past_buffer(e, unit, SFIT_MEMORY_MEMBRANES, "latest inputs", layout);
    }
    sfit_mix_args *mix = begin_mix(e, SFIT_OP_MIX, unit);
    sfit_emit_use_weights(e, &mix->bias, layer->tensors[SFIT_ROLE_BIAS]);
    sfit_emit_use(e, &mix->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_use(e, &mix->state_out, e->units[unit].state, state_access(e, SFIT_STATE_OUT));
    e->scheduled.forward_work = (double)sfit_elements(&mix->y);
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    sfit_mix_args *mix = begin_mix(e, SFIT_OP_MIX_BACKWARD, unit);
    sfit_emit_use(e, &mix->y, e->units[unit].gradient, SFIT_READ);
    sfit_emit_use(e, &mix->carry, e->units[unit].carry, SFIT_MODIFY);
    if (input_needs_gradient(e, unit)) {
        sfit_emit_gradient_term(e, &mix->dx, sfit_input_of(e, unit));
    }
    if (sfit_layer_is_trained(layer)) {
        sfit_emit_add_to_gradient(e, &mix->weight_gradient, layer->tensors[SFIT_ROLE_WEIGHT]);
        sfit_emit_add_to_gradient(e, &mix->bias_gradient, layer->tensors[SFIT_ROLE_BIAS]);
    }
    sfit_emit_end(e);
}

static void clear_carry(sfit_emitter *e, int32_t unit) {
    if (sfit_layer_of(e, unit)->mix.band > 1 && input_needs_gradient(e, unit) && !e->windows) {
        e->units[unit].carry = past_buffer(e, unit, SFIT_MEMORY_GRADIENTS,
                                           "latest inputs' gradient", (sfit_buffer){0});
        sfit_emit_zero(e, e->units[unit].carry);
    }
}

const sfit_unit_type sfit_mix_unit = {.lower = lower,
                                      .time = time_needs,
                                      .forward = forward,
                                      .backward = backward,
                                      .prologue = check_timesteps,
                                      .clear_carry = clear_carry};
