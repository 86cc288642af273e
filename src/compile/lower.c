/* From layers to units: what is hoisted, who reads what, and where the step's results leave it. */
#include "base/error.h"
#include "base/hooks.h"
#include "compile/units/unit.h"

static unsigned time_needs(const sfit_lowering *l, const sfit_layer *layer) {
    const sfit_unit_type *type = sfit_unit_type_of(layer);
    return type->time ? type->time(layer, l->training) : SFIT_NEEDS_NOTHING;
}

static void note_reader(sfit_lowering *l, int32_t layer, bool of_membrane) {
    l->facts[layer].readers++;
    l->facts[layer].value_is_read |= !of_membrane;
    l->facts[layer].membrane_is_read |= of_membrane;
}

static void gather_facts(sfit_lowering *l) {
    const sfit_target *target = l->target;
    l->facts[SFIT_NETWORK_INPUT].hoisted =
        target->model->input.encoding == SFIT_ENCODING_DIRECT && target->timesteps > 1;
    for (int32_t at = 0; at < l->layer_count; at++) {
        const sfit_layer *layer = &l->layers[at];
        l->facts[at].hoisted = (time_needs(l, layer) & ~(unsigned)SFIT_NEEDS_ALL_STEPS) == 0;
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
        l->facts[l->layers[at].inputs[0]].readers += sfit_needs_twin(l, at);
    }
}

static void add_sink(sfit_lowering *l, const sfit_unit_type *type, sfit_output_spec what,
                     int32_t entry) {
    const bool is_loss = type == &sfit_loss_unit;
    sfit_layer_facts *facts = &l->facts[what.layer];
    facts->timed = sfit_with_time_axis(l, facts->timed);
    sfit_unit sink = sfit_unit_after(l, type, what.membrane ? facts->membrane : facts->timed);
    sink.name = is_loss ? "loss" : "output";
    sink.entry = entry;
    sink.value.needs_gradient &= is_loss != sfit_loss_is_callers(l->target);
    sfit_push_unit(l, sink);
}

/* A value is exported as soon as it is made, so that it need not be held for that. */
static void export_layer(sfit_lowering *l, int32_t layer) {
    for (int32_t entry = 0; entry < sfit_export_count(l->target); entry++) {
        const sfit_output_spec what = sfit_export_at(l->target, entry);
        if (what.layer == layer) {
            add_sink(l, &sfit_output_unit, what, entry);
        }
    }
}

/* Gives the newest unit the layers from `first` through the last that was taken. So a layer that
 * needed no unit of its own is counted with the one before. */
static void cover_layers(sfit_lowering *l, int32_t first) {
    sfit_unit *newest = &l->program->units.at[l->program->units.count - 1];
    for (int32_t at = first; at <= l->next_layer && newest->end_layer == at; at++) {
        newest->end_layer++;
        newest->value.needs_gradient |= sfit_layer_is_trained(&l->layers[at]);
        newest->needs_all_steps |= (time_needs(l, &l->layers[at]) & SFIT_NEEDS_ALL_STEPS) != 0;
    }
}

static int32_t add_twin(sfit_lowering *l, int32_t unit) {
    sfit_unit twin = l->program->units.at[unit];
    twin.first_layer = twin.end_layer;
    twin.twin = twin.emit_membrane = true;
    twin.value = sfit_as_real(l->target, twin.value);
    return sfit_push_unit(l, twin);
}

/* Lowers the layer at `next_layer` and those that fuse with it. */
static void lower_next(sfit_lowering *l) {
    const int32_t first = l->next_layer;
    l->next_type = sfit_unit_type_of(&l->layers[first]);
    const int32_t unit = l->next_type->lower(l, &l->layers[first]);
    cover_layers(l, first);
    sfit_layer_facts *last = &l->facts[l->next_layer];
    last->unit = last->timed = unit;
    last->membrane = sfit_needs_twin(l, l->next_layer) ? add_twin(l, unit) : unit;
}

static void lower_layers(sfit_lowering *l, bool hoisted) {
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

static sfit_value_type input_of(const sfit_lowering *l) {
    const sfit_target *target = l->target;
    const sfit_input_spec *spec = &target->model->input;
    const sfit_value_type input = {.frame = spec->frame,
                                   .hoisted = l->facts[SFIT_NETWORK_INPUT].hoisted,
                                   .needs_gradient = target->input_gradient};
    if (sfit_input_storage(target) != SFIT_F32) {
        return sfit_as_counts(target, input, spec->storage == SFIT_BITS ? 1 : UINT8_MAX,
                              spec->scale);
    }
    return spec->encoding == SFIT_ENCODING_RATE ? sfit_as_counts(target, input, 1, 1)
                                                : sfit_as_real(target, input);
}

static void lower_model(sfit_lowering *l) {
    const sfit_target *target = l->target;
    gather_facts(l);
    sfit_push_unit(l, (sfit_unit){.type = &sfit_input_unit, .name = "input", .value = input_of(l)});
    if (l->out_of_memory) {
        return;
    }
    lower_layers(l, true);
    lower_layers(l, false);
    if (!sfit_step_is_split(target)) {
        add_sink(l, &sfit_loss_unit, sfit_loss_output(target->model), 0);
    }
}

sfit_status sfit_program_lower(const sfit_target *target, bool training, sfit_program *program,
                               sfit_error *error) {
    program->hooks = &target->model->hooks;
    sfit_layer_facts *facts =
        sfit_allocate(program->hooks, target->model->layer_count + 1, sizeof *facts);
    if (!facts) {
        return SFIT_FAIL_MEMORY(error);
    }
    sfit_lowering l = {.target = target,
                       .layers = target->model->layers,
                       .layer_count = (int32_t)target->model->layer_count,
                       .training = training,
                       .program = program,
                       .facts = facts - SFIT_NETWORK_INPUT};
    lower_model(&l);
    sfit_release(facts);
    return l.out_of_memory ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}
