/* Sums, and concatenations. Both take their inputs in one at a time. */
#include "compile/units/unit.h"

static sfit_value_type value_of(const sfit_program *program, const sfit_unit *unit, int32_t index) {
    return program->units.at[unit->inputs[index]].value;
}

static int32_t *extent_along(sfit_frame *frame, int32_t axis) {
    int32_t *const extents[3] = {&frame->channels, &frame->height, &frame->width};
    return extents[axis];
}

/* The unit's value as it is once it has taken in its first `count` inputs. */
static sfit_value_type joined(const sfit_target *target, const sfit_program *program,
                              const sfit_unit *unit, int32_t count) {
    const bool adds = unit->type == &sfit_add_unit;
    const int32_t axis = target->model->layers[unit->first_layer].concat_axis;
    sfit_value_type a = value_of(program, unit, 0);
    for (int32_t index = 1; index < count; index++) {
        sfit_value_type b = value_of(program, unit, index);
        const bool counts =
            sfit_is_packed(a.storage) && sfit_is_packed(b.storage) && a.scale == b.scale;
        const int64_t largest =
            adds ? a.largest_count + b.largest_count : sfit_max(a.largest_count, b.largest_count);
        a = counts ? sfit_as_counts(target, a, largest, a.scale) : sfit_as_real(target, a);
        *extent_along(&a.frame, axis) += adds ? 0 : *extent_along(&b.frame, axis);
        a.needs_gradient |= b.needs_gradient;
    }
    return a;
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = joined(l->target, l->program, &unit, unit.input_count);
    unit.value.frame = layer->output;
    return sfit_push_unit(l, unit);
}

typedef void pair_joiner(sfit_emitter *e, int32_t unit, int32_t count, const int32_t buffers[3]);

/* `join` is given what has been joined so far, the next input, and the buffer for both. */
static void join_inputs(sfit_emitter *e, int32_t index, pair_joiner *join) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    int32_t so_far = e->units[unit->inputs[0]].value;
    for (int32_t count = 1; count < unit->input_count; count++) {
        const int32_t buffers[3] = {
            so_far, e->units[unit->inputs[count]].value,
            sfit_emit_output_buffer(e, joined(e->target, e->program, unit, count + 1))};
        join(e, index, count, buffers);
        so_far = buffers[2];
    }
    e->units[index].value = so_far;
}

static void add_pair(sfit_emitter *e, int32_t unit, int32_t count, const int32_t buffers[3]) {
    (void)unit;
    (void)count;
    sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_ADD)->map;
    sfit_emit_use(e, &map->x, buffers[0], SFIT_READ);
    sfit_emit_use(e, &map->y, buffers[2], SFIT_WRITE);
    sfit_emit_use(e, &map->x2, buffers[1], SFIT_READ);
    sfit_emit_end(e);
}

static void add_forward(sfit_emitter *e, int32_t unit) {
    join_inputs(e, unit, add_pair);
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

/* Begins the op that puts input `count` in its place or, going backward, cuts its gradient out. */
static sfit_place_args *begin_place(sfit_emitter *e, int32_t index, int32_t count, bool backward) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    const int32_t axis = sfit_layer_of(e, index)->concat_axis;
    sfit_place_args *place = &sfit_emit_tiled(e, SFIT_OP_PLACE)->place;
    int32_t start = 0;
    for (int32_t at = 0; at < count; at++) {
        sfit_frame frame = value_of(e->program, unit, at).frame;
        start += *extent_along(&frame, axis);
    }
    place->origin[backward ? 0 : 1][axis] = backward ? -start : start;
    return place;
}

static void concat_pair(sfit_emitter *e, int32_t unit, int32_t count, const int32_t buffers[3]) {
    sfit_place_args *place = begin_place(e, unit, count, false);
    sfit_emit_use(e, &place->x, buffers[0], SFIT_READ);
    sfit_emit_use(e, &place->y, buffers[2], SFIT_WRITE);
    sfit_emit_use(e, &place->x2, buffers[1], SFIT_READ);
    sfit_emit_end(e);
}

static void concat_forward(sfit_emitter *e, int32_t unit) {
    join_inputs(e, unit, concat_pair);
}

static void concat_backward(sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    for (int32_t at = 0; at < unit->input_count; at++) {
        if (value_of(e->program, unit, at).needs_gradient) {
            sfit_place_args *place = begin_place(e, index, at, true);
            sfit_emit_use(e, &place->x, e->units[index].gradient, SFIT_READ);
            sfit_emit_gradient_term(e, &place->y, unit->inputs[at]);
            sfit_emit_end(e);
        }
    }
}

const sfit_unit_type sfit_add_unit = {
    .lower = lower, .forward = add_forward, .backward = add_backward};
const sfit_unit_type sfit_concat_unit = {
    .lower = lower, .forward = concat_forward, .backward = concat_backward};
