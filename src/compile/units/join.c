/* Sums, and concatenations of channels. Both take their inputs in one at a time. */
#include "compile/units/unit.h"

static sfit_value_type value_of(const sfit_program *program, const sfit_unit *unit, int32_t index) {
    return program->units.at[unit->inputs[index]].value;
}

/* The unit's value as it is once it has taken in its first `count` inputs. */
static sfit_value_type joined(const sfit_target *target, const sfit_program *program,
                              const sfit_unit *unit, int32_t count) {
    const bool adds = unit->type == &sfit_add_unit;
    sfit_value_type a = value_of(program, unit, 0);
    for (int32_t index = 1; index < count; index++) {
        const sfit_value_type b = value_of(program, unit, index);
        const bool counts =
            sfit_is_packed(a.storage) && sfit_is_packed(b.storage) && a.scale == b.scale;
        const int64_t largest =
            adds ? a.largest_count + b.largest_count : sfit_max(a.largest_count, b.largest_count);
        a = counts ? sfit_as_counts(target, a, largest, a.scale) : sfit_as_real(target, a);
        a.frame.channels += adds ? 0 : b.frame.channels;
        a.needs_gradient |= b.needs_gradient;
    }
    return a;
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = joined(l->target, l->program, &unit, unit.input_count);
    return sfit_push_unit(l, unit);
}

static void forward(sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    const sfit_op_kind kind = unit->type == &sfit_add_unit ? SFIT_OP_ADD : SFIT_OP_CONCAT;
    int32_t so_far = e->units[unit->inputs[0]].value;
    for (int32_t count = 2; count <= unit->input_count; count++) {
        sfit_map_args *map = &sfit_emit_tiled(e, kind)->map;
        sfit_emit_use(e, &map->x, so_far, SFIT_READ);
        so_far = sfit_emit_output_buffer(e, joined(e->target, e->program, unit, count));
        sfit_emit_use(e, &map->y, so_far, SFIT_WRITE);
        sfit_emit_use(e, &map->x2, e->units[unit->inputs[count - 1]].value, SFIT_READ);
        sfit_emit_end(e);
    }
    e->units[index].value = so_far;
}

static bool is_read_once(const sfit_unit *unit, int32_t input) {
    int32_t reads = 0;
    for (int32_t at = 0; at < unit->input_count; at++) {
        reads += unit->inputs[at] == input;
    }
    return reads == 1;
}

/* Every input gets the sum's gradient. One that has no gradient yet inherits the buffer. */
static void add_backward(sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    int32_t heir = SFIT_NONE;
    for (int32_t at = 0; at < unit->input_count; at++) {
        const int32_t input = unit->inputs[at];
        if (!value_of(e->program, unit, at).needs_gradient) {
            continue;
        }
        if (heir == SFIT_NONE && e->units[input].gradient == SFIT_NONE &&
            is_read_once(unit, input)) {
            heir = input;
            continue;
        }
        sfit_map_backward(e, SFIT_OP_COPY, index, input);
        sfit_emit_end(e);
    }
    if (heir != SFIT_NONE) {
        e->units[heir].gradient = e->units[index].gradient;
    }
}

static void concat_backward(sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    int32_t first_channel = 0;
    for (int32_t at = 0; at < unit->input_count; at++) {
        const sfit_value_type input = value_of(e->program, unit, at);
        if (input.needs_gradient) {
            sfit_map_backward(e, SFIT_OP_SLICE, index, unit->inputs[at])->offset.first_channel =
                first_channel;
            sfit_emit_end(e);
        }
        first_channel += input.frame.channels;
    }
}

const sfit_unit_type sfit_add_unit = {.lower = lower, .forward = forward, .backward = add_backward};
const sfit_unit_type sfit_concat_unit = {
    .lower = lower, .forward = forward, .backward = concat_backward};
