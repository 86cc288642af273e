#include "compile/lowering.h"

#include "compile/units/unit.h"

#define LARGEST_COUNT UINT8_MAX

static sfit_value_type value_of(const sfit_lowering *l, int32_t unit) {
    return l->program->units.at[unit].value;
}

sfit_value_type sfit_as_real(const sfit_target *target, sfit_value_type value) {
    value.storage = target->real;
    value.scale = 1;
    value.largest_count = 0;
    return value;
}

sfit_value_type sfit_as_counts(const sfit_target *target, sfit_value_type value, int64_t largest,
                               float scale) {
    if (largest > LARGEST_COUNT) {
        return sfit_as_real(target, value);
    }
    value.storage = largest == 1 ? SFIT_BITS : SFIT_COUNTS;
    value.scale = scale;
    value.largest_count = (int32_t)largest;
    return value;
}

sfit_unit sfit_unit_after(const sfit_lowering *l, const sfit_unit_type *type, int32_t input) {
    return (sfit_unit){.type = type,
                       .name = l->program->units.at[input].name,
                       .input_count = 1,
                       .inputs = {input},
                       .first_layer = l->next_layer,
                       .end_layer = l->next_layer,
                       .value = value_of(l, input)};
}

static int32_t operand(sfit_lowering *l, const sfit_layer *layer, int32_t index) {
    const int32_t input = l->facts[layer->inputs[index]].unit;
    return l->facts[layer - l->layers].hoisted ? input : sfit_with_time_axis(l, input);
}

sfit_unit sfit_unit_for(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_after(l, l->next_type, operand(l, layer, 0));
    for (; unit.input_count < layer->input_count; unit.input_count++) {
        const int32_t input = unit.inputs[unit.input_count] = operand(l, layer, unit.input_count);
        unit.value.needs_gradient |= value_of(l, input).needs_gradient;
    }
    unit.name = layer->name;
    unit.value.frame = layer->output;
    return unit;
}

int32_t sfit_push_unit(sfit_lowering *l, sfit_unit unit) {
    l->out_of_memory |= !SFIT_PUSH(l->program->hooks, l->program->units, unit);
    return l->program->units.count - 1;
}

int32_t sfit_with_time_axis(sfit_lowering *l, int32_t input) {
    if (!value_of(l, input).hoisted) {
        return input;
    }
    sfit_unit repeat = sfit_unit_after(l, &sfit_repeat_unit, input);
    repeat.value.hoisted = false;
    return sfit_push_unit(l, repeat);
}
