/* Which layers fuse. This is the one place that decides it. */
#include "compile/units/fused.h"

static unsigned time_needs(const sfit_layer *layer, bool training) {
    if (layer->equations) {
        return sfit_equations_time(layer);
    }
    if (layer->kind == SFIT_LAYER_NEURON) {
        return SFIT_NEEDS_PAST;
    }
    return training && sfit_takes_batch_statistics(layer) && !layer->norm.per_step
               ? SFIT_NEEDS_ALL_STEPS
               : SFIT_NEEDS_NOTHING;
}

/* The layer at `*at`, if it is of this kind and may join the run that began at `next_layer`. */
static const sfit_layer *take(const sfit_lowering *l, int32_t *at, sfit_layer_kind kind) {
    if (*at == l->layer_count || l->layers[*at].kind != kind) {
        return NULL;
    }
    const sfit_layer_facts *before = &l->facts[*at - 1];
    const bool joins = l->layers[*at].inputs[0] == *at - 1 && before->readers == 1 &&
                       before->hoisted == l->facts[*at].hoisted;
    return *at == l->next_layer || joins ? &l->layers[(*at)++] : NULL;
}

/* A cell leaves out the neurons past its last window, which a firing rate must count. */
static bool cell_can_pool(const sfit_lowering *l, const sfit_window *window,
                          const sfit_layer *neuron) {
    const sfit_frame neurons = neuron->output;
    const bool leaves_none =
        neurons.height % window->size[0] == 0 && neurons.width % window->size[1] == 0;
    return window->size[0] == window->stride[0] && window->size[1] == window->stride[1] &&
           window->padding[0] == 0 && window->padding[1] == 0 &&
           (int64_t)window->size[0] * window->size[1] <= SFIT_CELL_MAX_WINDOW &&
           (leaves_none || !(l->target->firing_rates || neuron->equations));
}

/* An early pool must follow a norm, and a late one spikes in a unit that ends its block. */
static const sfit_layer *take_max_pool(const sfit_lowering *l, int32_t *at, bool wanted) {
    const bool is_next = wanted && *at < l->layer_count && sfit_can_mark_winners(&l->layers[*at]);
    return is_next ? take(l, at, SFIT_LAYER_POOL) : NULL;
}

static const sfit_layer *take_neuron(const sfit_lowering *l, int32_t *at, const sfit_unit *unit) {
    const bool is_written = *at < l->layer_count && l->layers[*at].equations &&
                            (*at == l->next_layer || sfit_equations_fuse(&l->layers[*at], unit) ||
                             sfit_recurrence_fuses(&l->layers[*at], unit));
    return take(l, at, is_written ? SFIT_LAYER_EQUATIONS : SFIT_LAYER_NEURON);
}

/* A reshape between a map and tokens moves nothing, and a norm does not mind it. So the run goes on
 * past one, if what follows it joins too. */
static void take_view(const sfit_lowering *l, int32_t *at, sfit_unit *unit) {
    int32_t after = *at;
    const bool may = unit->weighted && !unit->weighted->output.flat && !unit->view;
    const sfit_layer *view = may ? take(l, &after, SFIT_LAYER_RESHAPE) : NULL;
    if (view && !view->output.flat && view->output.channels == unit->weighted->output.channels &&
        ((!unit->norm && take(l, &after, SFIT_LAYER_NORM)) || take_neuron(l, &after, unit))) {
        unit->view = view;
        ++*at;
    }
}

/* A cell whose output is floats can apply a ReLU, which saves a pass in each direction. */
static bool take_relu(const sfit_lowering *l, int32_t *at, const sfit_unit *unit) {
    const sfit_layer *neuron = unit->neuron;
    const bool gives_floats =
        neuron ? !neuron->spikes && !neuron->equations && !neuron->neuron.unfolded
               : unit->norm != NULL;
    const sfit_layer *next = *at < l->layer_count ? &l->layers[*at] : NULL;
    const bool is_relu = next && next->kind == SFIT_LAYER_ACTIVATION &&
                         next->activation.type == SFIT_LEAKY_RELU &&
                         next->activation.negative_slope == 0;
    return l->target->costs->cells_rectify && gives_floats && is_relu &&
           take(l, at, SFIT_LAYER_ACTIVATION);
}

/* Returns the index after the last layer taken. */
static int32_t take_run(const sfit_lowering *l, sfit_unit *unit) {
    int32_t at = l->next_layer;
    unit->weighted = sfit_layer_is_weighted(&l->layers[at]) ? &l->layers[at++] : NULL;
    take_view(l, &at, unit);
    unit->norm = take(l, &at, SFIT_LAYER_NORM);
    take_view(l, &at, unit);
    unit->early_pool = take_max_pool(l, &at, unit->norm);
    unit->neuron = take_neuron(l, &at, unit);
    unit->emit_membrane = unit->neuron && (!l->facts[at - 1].value_is_read ||
                                           (!unit->neuron->spikes && !unit->neuron->equations));
    unit->rectifies = take_relu(l, &at, unit);
    const bool fires = unit->neuron && unit->neuron->spikes && !unit->emit_membrane;
    unit->pool = fires && !sfit_is_recurrent(unit) ? take(l, &at, SFIT_LAYER_POOL) : NULL;
    if (unit->pool && !cell_can_pool(l, &unit->pool->pool.window, unit->neuron)) {
        unit->pool = NULL;
        at--;
        unit->late_pool = take_max_pool(l, &at, unit->weighted || unit->norm);
    }
    return at;
}

/* A neuron takes a hoisted input as it is, with no time axis. */
static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    const sfit_target *target = l->target;
    const int32_t input = l->facts[layer->inputs[0]].unit;
    const bool takes_spikes = sfit_layer_is_weighted(layer) || layer->equations;
    sfit_unit unit =
        sfit_unit_after(l, &sfit_fused_unit, takes_spikes ? input : sfit_unpacked(l, input));
    const int32_t last = take_run(l, &unit) - 1;
    unit.name = layer->name;
    unit.ends_block = unit.weighted || unit.norm;
    unit.value = unit.neuron && !unit.emit_membrane ? sfit_as_counts(target, unit.value, 1, 1)
                                                    : sfit_as_real(target, unit.value);
    if (sfit_has_equations(&unit)) {
        sfit_equations_take_inputs(l, &unit);
        sfit_rescale_if_possible(&unit);
        unit.value = sfit_equations_value(l, &unit);
    }
    unit.value = unit.pool ? sfit_pooled(target, unit.value, unit.pool) : unit.value;
    unit.wide = target->room == SFIT_ROOM_AMPLE && sfit_is_packed(unit.value.storage) &&
                !unit.late_pool && l->facts[last].weighted_readers == l->facts[last].readers;
    unit.value = unit.wide ? sfit_as_real(target, unit.value) : unit.value;
    unit.value.frame = l->layers[last].output;
    unit.value.hoisted = l->facts[last].hoisted;
    l->next_layer = last;
    return sfit_push_unit(l, unit);
}

const sfit_unit_type sfit_fused_unit = {.lower = lower,
                                        .time = time_needs,
                                        .forward = sfit_fused_forward,
                                        .backward = sfit_fused_backward,
                                        .prologue = sfit_fused_prologue,
                                        .epilogue = sfit_equations_epilogue,
                                        .clear_carry = sfit_fused_clear_carry};
