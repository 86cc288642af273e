#include "compile/units/activity.h"

#include "compile/emit.h"

/* `how` gives the window, the output's size and the fan of one step. */
static void count(sfit_emitter *e, const sfit_layer *layer, int32_t x, sfit_activity_args how) {
    if (e->status != SFIT_OK) {
        return;
    }
    sfit_activity_args *args = &sfit_emit_tiled(e, SFIT_OP_ACTIVITY)->activity;
    *args = how;
    /* What is the same at every step is computed once, but the network meets it at each. */
    if (e->out->schedule.buffers.at[x].span == SFIT_SPAN_TIMELESS) {
        args->fan *= e->target->timesteps;
    }
    e->call.neuron_layer = (int32_t)(layer - e->target->model->layers);
    sfit_emit_use(e, &args->x, x, SFIT_READ);
    sfit_emit_use(e, &args->lengths, e->out->lengths, SFIT_READ);
    sfit_emit_use_observation(e, &args->traffic, e->call.neuron_layer,
                              offsetof(sfit_observation, traffic));
    sfit_emit_end(e);
}

void sfit_emit_weighted_activity(sfit_emitter *e, const sfit_layer *layer, int32_t x) {
    if (!e->target->activity) {
        return;
    }
    const sfit_model *model = e->target->model;
    sfit_activity_args how = {.window = {.size = {1, 1}, .stride = {1, 1}},
                              .output = {layer->output.height, layer->output.width},
                              .transposed = layer->kind == SFIT_LAYER_TRANSPOSED};
    if (layer->kind != SFIT_LAYER_LINEAR) {
        how.window = layer->conv.window;
        how.gaps[0] = layer->conv.gaps[0];
        how.gaps[1] = layer->conv.gaps[1];
    }
    /* Whatever the groups, each channel of the input has an equal share of each tap's weights. */
    how.fan = model->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].elements / how.window.size[0] /
              how.window.size[1] / sfit_frame_of(model, layer->inputs[0]).channels;
    count(e, layer, x, how);
}

void sfit_emit_recurrent_activity(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_unit_at(e, unit)->neuron;
    for (int32_t map = 0; e->target->activity && layer && map < layer->feedbacks; map++) {
        const sfit_layer_feedback *feedback = &layer->feedback[map];
        const sfit_feedback_form *form = &feedback->form;
        const int32_t channels = layer->output.channels * (form->with_input ? 2 : 1);
        const sfit_activity_args how = {.window = form->window,
                                        .gaps = {form->gaps[0], form->gaps[1]},
                                        .output = {layer->output.height, layer->output.width},
                                        .steps_first = true,
                                        .fan = (int64_t)layer->output.channels *
                                               feedback->group_channels / channels};
        count(e, layer, e->units[unit].sources[map], how);
    }
}

void sfit_emit_penalty(sfit_emitter *e) {
    if (!e->training || !sfit_penalizes(e->target)) {
        return;
    }
    const int32_t rates = sfit_needs_rates(e->target, true) ? e->out->rates : SFIT_NONE;
    e->label = "loss";
    if (rates != SFIT_NONE) { /* each rank has divided its spikes by all the ranks' steps */
        sfit_emit_sum_floats_over_ranks(e, rates);
    }
    sfit_penalty_args *args = &sfit_emit_whole(e, SFIT_OP_PENALTY)->penalty;
    args->penalty = e->target->model->penalty;
    sfit_emit_use(e, &args->rates, rates, SFIT_READ);
    sfit_emit_use(e, &args->control, e->out->control, SFIT_READ);
    sfit_emit_use(e, &args->gradients, e->out->rate_gradients, SFIT_WRITE);
    sfit_emit_end(e);
}
