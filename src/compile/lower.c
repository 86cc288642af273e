/* From layers to units: hoisting, fusion, and the narrowest storage that is exact. */
#include "base/error.h"
#include "base/hooks.h"
#include "compile/program.h"

#define LARGEST_COUNT UINT8_MAX

typedef struct layer_facts {
    int32_t readers, weighted_readers;
    bool hoisted;
    bool value_is_read, membrane_is_read;
    int32_t unit;  /* whose value is this layer's output */
    int32_t other; /* its membrane's or, if it is hoisted, its output's with a time axis */
} layer_facts;

typedef struct lowering {
    const sfit_target *target;
    const sfit_layer *layers;
    int32_t layer_count;
    bool training;
    sfit_program *program;
    layer_facts *facts; /* indexed by layer, from SFIT_NETWORK_INPUT */
    int32_t next_layer;
    bool out_of_memory;
} lowering;

static sfit_value_type value_of(const lowering *l, int32_t unit) {
    return l->program->units.at[unit].value;
}

static int32_t input_of(const lowering *l, const sfit_layer *layer, int32_t index) {
    return l->facts[layer->inputs[index]].unit;
}

static sfit_value_type as_real(const lowering *l, sfit_value_type value) {
    value.storage = l->target->real;
    value.scale = 1;
    value.largest_count = 0;
    return value;
}

/* For a value that is `scale` times a whole number up to `largest`. */
static sfit_value_type as_counts(const lowering *l, sfit_value_type value, int64_t largest,
                                 float scale) {
    if (largest > LARGEST_COUNT) {
        return as_real(l, value);
    }
    value.storage = largest == 1 ? SFIT_BITS : SFIT_COUNTS;
    value.scale = scale;
    value.largest_count = (int32_t)largest;
    return value;
}

/* A unit that passes its input on, for the caller to alter. It covers no layer yet. */
static sfit_unit unit_after(const lowering *l, sfit_unit_kind kind, int32_t input) {
    return (sfit_unit){.kind = kind,
                       .name = l->program->units.at[input].name,
                       .inputs = {input, SFIT_NONE},
                       .first_layer = l->next_layer,
                       .end_layer = l->next_layer,
                       .value = value_of(l, input)};
}

static int32_t add_unit(lowering *l, sfit_unit unit) {
    l->out_of_memory |= !SFIT_PUSH(l->program->hooks, l->program->units, unit);
    return l->program->units.count - 1;
}

static int32_t add_layer_unit(lowering *l, sfit_unit unit, const sfit_layer *layer) {
    unit.name = layer->name;
    unit.value.frame = layer->output;
    return add_unit(l, unit);
}

static int32_t with_time_axis(lowering *l, int32_t input) {
    if (!value_of(l, input).hoisted) {
        return input;
    }
    sfit_unit repeat = unit_after(l, SFIT_UNIT_REPEAT, input);
    repeat.value.hoisted = false;
    return add_unit(l, repeat);
}

static int32_t unpacked(lowering *l, int32_t input) {
    if (!sfit_is_packed(value_of(l, input).storage)) {
        return input;
    }
    sfit_unit unpack = unit_after(l, SFIT_UNIT_RESHAPE, input);
    unpack.value = as_real(l, unpack.value);
    return add_unit(l, unpack);
}

/* One of a layer's inputs, with a time axis if the layer has one. */
static int32_t operand(lowering *l, const sfit_layer *layer, int32_t index) {
    const int32_t input = input_of(l, layer, index);
    return l->facts[layer - l->layers].hoisted ? input : with_time_axis(l, input);
}

static sfit_value_type pooled(const lowering *l, sfit_value_type value, const sfit_layer *pool) {
    if (pool->pool.pooling != SFIT_POOL_AVERAGE || !sfit_is_packed(value.storage)) {
        return value;
    }
    const int64_t area = (int64_t)pool->pool.window.size[0] * pool->pool.window.size[1];
    return as_counts(l, value, value.largest_count * sfit_min(area, LARGEST_COUNT + 1),
                     value.scale / (float)area);
}

static int32_t lower_pool(lowering *l, const sfit_layer *layer) {
    sfit_unit unit = unit_after(l, SFIT_UNIT_POOL, operand(l, layer, 0));
    unit.value = pooled(l, unit.value, layer);
    return add_layer_unit(l, unit, layer);
}

static int32_t lower_reshape(lowering *l, const sfit_layer *layer) {
    const int32_t input = operand(l, layer, 0);
    const sfit_frame from = value_of(l, input).frame;
    if (from.height == layer->output.height && from.width == layer->output.width) {
        return input;
    }
    return add_layer_unit(l, unit_after(l, SFIT_UNIT_RESHAPE, input), layer);
}

static bool drops(const lowering *l, const sfit_layer *layer) {
    return layer->kind == SFIT_LAYER_DROPOUT && l->training && layer->dropout.p > 0;
}

static int32_t lower_dropout(lowering *l, const sfit_layer *layer) {
    const int32_t input = operand(l, layer, 0);
    if (!drops(l, layer)) {
        return input;
    }
    sfit_unit unit = unit_after(l, SFIT_UNIT_DROPOUT, input);
    if (sfit_is_packed(unit.value.storage)) {
        unit.value.scale *= sfit_keep_scale(layer);
    }
    return add_layer_unit(l, unit, layer);
}

/* Joins a layer's inputs two at a time. */
static int32_t lower_join(lowering *l, const sfit_layer *layer) {
    const bool adds = layer->kind == SFIT_LAYER_ADD;
    int32_t joined = operand(l, layer, 0);
    for (int32_t index = 1; index < layer->input_count; index++) {
        const int32_t next = operand(l, layer, index);
        const sfit_value_type a = value_of(l, joined);
        const sfit_value_type b = value_of(l, next);
        const bool counts =
            sfit_is_packed(a.storage) && sfit_is_packed(b.storage) && a.scale == b.scale;
        const int64_t largest =
            adds ? a.largest_count + b.largest_count : sfit_max(a.largest_count, b.largest_count);
        sfit_unit unit = unit_after(l, adds ? SFIT_UNIT_ADD : SFIT_UNIT_CONCAT, joined);
        unit.name = layer->name;
        unit.inputs[1] = next;
        unit.value = counts ? as_counts(l, a, largest, a.scale) : as_real(l, a);
        unit.value.frame.channels += adds ? 0 : b.frame.channels;
        unit.value.needs_gradient = a.needs_gradient || b.needs_gradient;
        joined = add_unit(l, unit);
    }
    return joined;
}

static int32_t lower_upsample(lowering *l, const sfit_layer *layer) {
    sfit_unit unit = unit_after(l, SFIT_UNIT_UPSAMPLE, operand(l, layer, 0));
    unit.value = layer->upsample.bilinear ? as_real(l, unit.value) : unit.value;
    return add_layer_unit(l, unit, layer);
}

static int32_t lower_pad(lowering *l, const sfit_layer *layer) {
    return add_layer_unit(l, unit_after(l, SFIT_UNIT_PAD, operand(l, layer, 0)), layer);
}

static int32_t lower_activation(lowering *l, const sfit_layer *layer) {
    sfit_unit unit = unit_after(l, SFIT_UNIT_ACTIVATION, operand(l, layer, 0));
    unit.value = as_real(l, unit.value);
    return add_layer_unit(l, unit, layer);
}

/* The layer at `*at`, if it is of this kind and may join the run that began at `next_layer`. */
static const sfit_layer *take(const lowering *l, int32_t *at, sfit_layer_kind kind) {
    if (*at == l->layer_count || l->layers[*at].kind != kind) {
        return NULL;
    }
    const layer_facts *before = &l->facts[*at - 1];
    const bool joins = l->layers[*at].inputs[0] == *at - 1 && before->readers == 1 &&
                       before->hoisted == l->facts[*at].hoisted;
    return *at == l->next_layer || joins ? &l->layers[(*at)++] : NULL;
}

/* A cell leaves out the neurons past its last window, which a firing rate must count. */
static bool cell_can_pool(const lowering *l, const sfit_window *window, sfit_frame neurons) {
    const bool leaves_none =
        neurons.height % window->size[0] == 0 && neurons.width % window->size[1] == 0;
    return window->size[0] == window->stride[0] && window->size[1] == window->stride[1] &&
           window->padding[0] == 0 && window->padding[1] == 0 &&
           (int64_t)window->size[0] * window->size[1] <= SFIT_CELL_MAX_WINDOW &&
           (leaves_none || !l->target->firing_rates);
}

/* Returns the index after the last layer taken. */
static int32_t take_run(const lowering *l, sfit_unit *unit) {
    int32_t at = l->next_layer;
    unit->weighted = sfit_layer_is_weighted(&l->layers[at]) ? &l->layers[at++] : NULL;
    unit->norm = take(l, &at, SFIT_LAYER_NORM);
    unit->neuron = take(l, &at, SFIT_LAYER_NEURON);
    unit->emit_membrane =
        unit->neuron && (!unit->neuron->spikes || !l->facts[at - 1].value_is_read);
    unit->pool = unit->neuron && !unit->emit_membrane ? take(l, &at, SFIT_LAYER_POOL) : NULL;
    if (unit->pool && !cell_can_pool(l, &unit->pool->pool.window, unit->neuron->output)) {
        unit->pool = NULL;
        at--;
    }
    return at;
}

/* A GPU's libraries add no bias, so it would cost a pass over z. A layer that is cut into rows
 * has its bias in pieces, and a z that is small beside its weights. */
static bool can_fold_bias(const lowering *l, const sfit_unit *unit) {
    return l->target->costs->dense_products && unit->weighted && (unit->norm || unit->neuron) &&
           unit->weighted->tensors[SFIT_ROLE_BIAS] != SFIT_NO_TENSOR &&
           sfit_parcels_of(l->target, unit->weighted).count == 1;
}

static int32_t lower_fused(lowering *l, const sfit_layer *layer) {
    const bool reads_spikes = sfit_layer_is_weighted(layer);
    const int32_t input = input_of(l, layer, 0);
    sfit_unit unit = unit_after(l, SFIT_UNIT_FUSED, reads_spikes ? input : unpacked(l, input));
    const int32_t last = take_run(l, &unit) - 1;
    unit.name = layer->name;
    unit.value = unit.neuron && !unit.emit_membrane ? as_counts(l, unit.value, 1, 1)
                                                    : as_real(l, unit.value);
    unit.value = unit.pool ? pooled(l, unit.value, unit.pool) : unit.value;
    unit.folds_bias = can_fold_bias(l, &unit);
    unit.wide = l->target->room == SFIT_ROOM_AMPLE && sfit_is_packed(unit.value.storage) &&
                l->facts[last].weighted_readers == l->facts[last].readers;
    unit.value = unit.wide ? as_real(l, unit.value) : unit.value;
    unit.value.frame = l->layers[last].output;
    unit.value.hoisted = l->facts[last].hoisted;
    unit.value.needs_gradient |= sfit_layer_is_trained(unit.weighted) ||
                                 sfit_layer_is_trained(unit.norm) ||
                                 sfit_layer_is_trained(unit.neuron);
    l->next_layer = last;
    return add_unit(l, unit);
}

/* Each returns the unit that holds the output, and leaves `next_layer` at the last one it took. */
static int32_t (*const LOWER[SFIT_LAYER_KINDS])(lowering *l, const sfit_layer *layer) = {
    [SFIT_LAYER_CONV] = lower_fused,
    [SFIT_LAYER_LINEAR] = lower_fused,
    [SFIT_LAYER_NORM] = lower_fused,
    [SFIT_LAYER_NEURON] = lower_fused,
    [SFIT_LAYER_POOL] = lower_pool,
    [SFIT_LAYER_RESHAPE] = lower_reshape,
    [SFIT_LAYER_DROPOUT] = lower_dropout,
    [SFIT_LAYER_ADD] = lower_join,
    [SFIT_LAYER_TRANSPOSED] = lower_fused,
    [SFIT_LAYER_CONCAT] = lower_join,
    [SFIT_LAYER_UPSAMPLE] = lower_upsample,
    [SFIT_LAYER_PAD] = lower_pad,
    [SFIT_LAYER_ACTIVATION] = lower_activation,
};

/* A cell gives spikes or the membrane. For both it runs twice, and the two gradients add up. */
static bool needs_twin(const lowering *l, int32_t layer) {
    return l->layers[layer].spikes && l->facts[layer].value_is_read &&
           l->facts[layer].membrane_is_read;
}

static void note_reader(lowering *l, int32_t layer, bool of_membrane) {
    l->facts[layer].readers++;
    l->facts[layer].value_is_read |= !of_membrane;
    l->facts[layer].membrane_is_read |= of_membrane;
}

static void gather_facts(lowering *l) {
    const sfit_target *target = l->target;
    l->facts[SFIT_NETWORK_INPUT].hoisted =
        target->model->input.encoding == SFIT_ENCODING_DIRECT && target->timesteps > 1;
    for (int32_t at = 0; at < l->layer_count; at++) {
        const sfit_layer *layer = &l->layers[at];
        l->facts[at].hoisted =
            layer->kind != SFIT_LAYER_NEURON && !(drops(l, layer) && layer->dropout.per_step);
        for (int32_t index = 0; index < layer->input_count; index++) {
            note_reader(l, layer->inputs[index], false);
            l->facts[layer->inputs[index]].weighted_readers += sfit_layer_is_weighted(layer);
            l->facts[at].hoisted &= l->facts[layer->inputs[index]].hoisted;
        }
    }
    for (int32_t entry = 0; entry < sfit_export_count(target); entry++) {
        note_reader(l, sfit_export_at(target, entry).layer, sfit_export_at(target, entry).membrane);
    }
    if (!sfit_step_is_split(target)) {
        note_reader(l, l->layer_count - 1, target->model->loss.on_membrane);
    }
    for (int32_t at = 0; at < l->layer_count; at++) {
        l->facts[l->layers[at].inputs[0]].readers += needs_twin(l, at);
    }
}

static int32_t add_twin(lowering *l, int32_t unit) {
    sfit_unit twin = l->program->units.at[unit];
    twin.first_layer = twin.end_layer;
    twin.twin = twin.emit_membrane = true;
    twin.value = as_real(l, twin.value);
    return add_unit(l, twin);
}

/* Returns the sink. All the sinks of a hoisted layer share one value with a time axis. */
static sfit_unit *add_sink(lowering *l, sfit_unit_kind kind, sfit_output_spec what) {
    layer_facts *facts = &l->facts[what.layer];
    if (facts->hoisted) {
        facts->other = with_time_axis(l, facts->other);
    }
    sfit_unit sink =
        unit_after(l, kind, what.membrane || facts->hoisted ? facts->other : facts->unit);
    sink.name = kind == SFIT_UNIT_LOSS ? "loss" : "output";
    sink.value.needs_gradient &= (kind == SFIT_UNIT_OUTPUT) == sfit_loss_is_callers(l->target);
    const int32_t added = add_unit(l, sink);
    return &l->program->units.at[added];
}

/* A value is exported as soon as it is made, so that it need not be held for that. */
static void export_layer(lowering *l, int32_t layer) {
    for (int32_t entry = 0; entry < sfit_export_count(l->target); entry++) {
        const sfit_output_spec what = sfit_export_at(l->target, entry);
        if (what.layer == layer) {
            add_sink(l, SFIT_UNIT_OUTPUT, what)->entry = entry;
        }
    }
}

/* Lowers the layer at `next_layer` and those that fuse with it. */
static void lower_next(lowering *l) {
    const int32_t first = l->next_layer;
    const int32_t unit = LOWER[l->layers[first].kind](l, &l->layers[first]);
    /* A layer that needed no unit of its own is counted with the one before. */
    sfit_unit *newest = &l->program->units.at[l->program->units.count - 1];
    newest->end_layer = newest->end_layer == first ? l->next_layer + 1 : newest->end_layer;
    l->facts[l->next_layer].unit = unit;
    l->facts[l->next_layer].other = needs_twin(l, l->next_layer) ? add_twin(l, unit) : unit;
}

static void lower_layers(lowering *l, bool hoisted) {
    for (l->next_layer = 0; l->next_layer < l->layer_count;) {
        if (l->facts[l->next_layer].hoisted == hoisted) {
            lower_next(l);
        }
        const int32_t last = l->next_layer++;
        if (!hoisted) {
            export_layer(l, last);
        }
    }
}

static void lower_model(lowering *l) {
    gather_facts(l);
    const sfit_value_type input = {.frame = l->target->model->input.frame,
                                   .hoisted = l->facts[SFIT_NETWORK_INPUT].hoisted,
                                   .needs_gradient = l->target->input_gradient};
    const bool spikes = l->target->model->input.encoding == SFIT_ENCODING_RATE;
    add_unit(l, (sfit_unit){.kind = SFIT_UNIT_INPUT,
                            .name = "input",
                            .inputs = {SFIT_NONE, SFIT_NONE},
                            .value = spikes ? as_counts(l, input, 1, 1) : as_real(l, input)});
    if (l->out_of_memory) {
        return;
    }
    lower_layers(l, true);
    lower_layers(l, false);
    if (!sfit_step_is_split(l->target)) {
        add_sink(l, SFIT_UNIT_LOSS, sfit_loss_output(l->target->model));
    }
}

sfit_status sfit_program_lower(const sfit_target *target, bool training, sfit_program *program,
                               sfit_error *error) {
    program->hooks = &target->model->hooks;
    layer_facts *facts =
        sfit_allocate(program->hooks, target->model->layer_count + 1, sizeof *facts);
    if (!facts) {
        return SFIT_FAIL_MEMORY(error);
    }
    lowering l = {.target = target,
                  .layers = target->model->layers,
                  .layer_count = (int32_t)target->model->layer_count,
                  .training = training,
                  .program = program,
                  .facts = facts - SFIT_NETWORK_INPUT};
    lower_model(&l);
    sfit_release(facts);
    return l.out_of_memory ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}
