/* Slices, pads, permutations and reductions. */
#include "compile/units/unit.h"

static int32_t lower_keeping_storage(sfit_lowering *l, const sfit_layer *layer) {
    return sfit_push_unit(l, sfit_unit_for(l, layer));
}

/* From the input to the value or, going backward, between their gradients. */
static void use_both_ends(sfit_emitter *e, int32_t unit, bool backward, sfit_tensor *from,
                          sfit_tensor *to) {
    const int32_t input = sfit_input_of(e, unit);
    sfit_emit_use(e, from, backward ? e->units[unit].gradient : e->units[input].value, SFIT_READ);
    if (backward) {
        sfit_emit_gradient_term(e, to, input);
    } else {
        sfit_emit_use(e, to, sfit_emit_value(e, unit), SFIT_WRITE);
    }
}

static void place(sfit_emitter *e, int32_t unit, bool backward) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    sfit_place_args *args = &sfit_emit_tiled(e, SFIT_OP_PLACE)->place;
    for (int axis = 0; axis < 3; axis++) {
        args->origin[0][axis] = backward ? -layer->origin[axis] : layer->origin[axis];
    }
    use_both_ends(e, unit, backward, &args->x, &args->y);
    sfit_emit_end(e);
}

static void place_forward(sfit_emitter *e, int32_t unit) {
    place(e, unit, false);
}

static void place_backward(sfit_emitter *e, int32_t unit) {
    place(e, unit, true);
}

static void permute(sfit_emitter *e, int32_t unit, bool backward) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    sfit_permute_args *args = &sfit_emit_tiled(e, SFIT_OP_PERMUTE)->permute;
    args->walk = backward ? layer->permute.backward : layer->permute.forward;
    use_both_ends(e, unit, backward, &args->x, &args->y);
    sfit_emit_end(e);
}

static void permute_forward(sfit_emitter *e, int32_t unit) {
    permute(e, unit, false);
}

static void permute_backward(sfit_emitter *e, int32_t unit) {
    permute(e, unit, true);
}

/* A sum or a mean of spikes is a count, and their maximum a spike. */
static int32_t lower_reduce(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    const sfit_value_type input = l->program->units.at[unit.inputs[0]].value;
    const int64_t terms = sfit_frame_elements(input.frame) / sfit_frame_elements(layer->output);
    const float divisor = layer->reduce.how == SFIT_REDUCE_MEAN ? (float)terms : 1;
    if (sfit_is_packed(input.storage) && !sfit_is_maximum(layer->reduce.how)) {
        unit.value = sfit_as_counts(l->target, unit.value, input.largest_count * terms,
                                    input.scale / divisor);
    }
    unit.value.frame = layer->reduce.kept;
    const int32_t reduced = sfit_push_unit(l, unit);
    return l->out_of_memory ? reduced : sfit_reshaped(l, reduced, layer->output);
}

static sfit_reduce_args *begin_reduce(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    sfit_reduce_args *args = &sfit_emit_tiled(e, kind)->reduce;
    args->how = sfit_layer_of(e, unit)->reduce.how;
    return args;
}

static void reduce_forward(sfit_emitter *e, int32_t unit) {
    sfit_reduce_args *args = begin_reduce(e, SFIT_OP_REDUCE, unit);
    use_both_ends(e, unit, false, &args->x, &args->y);
    sfit_emit_end(e);
}

/* A maximum is found again, so that only its input is kept. */
static void reduce_backward(sfit_emitter *e, int32_t unit) {
    int32_t input = SFIT_NONE;
    int32_t maxima = SFIT_NONE;
    int32_t marks = SFIT_NONE;
    if (sfit_is_maximum(sfit_layer_of(e, unit)->reduce.how)) {
        sfit_value_type words = sfit_unit_at(e, unit)->value;
        input = e->units[sfit_input_of(e, unit)].value;
        maxima = sfit_emit_output_buffer(e, words);
        words.storage = SFIT_F32;
        marks = sfit_emit_activation(e, words, SFIT_MEMORY_ACTIVATIONS, "places of the maxima");
        sfit_reduce_args *again = begin_reduce(e, SFIT_OP_REDUCE, unit);
        sfit_emit_use(e, &again->x, input, SFIT_READ);
        sfit_emit_use(e, &again->y, maxima, SFIT_WRITE);
        sfit_emit_use(e, &again->marks, marks, SFIT_WRITE);
        sfit_emit_end(e);
    }
    sfit_reduce_args *args = begin_reduce(e, SFIT_OP_REDUCE_BACKWARD, unit);
    sfit_emit_use(e, &args->x, input, SFIT_READ);
    sfit_emit_use(e, &args->y, maxima, SFIT_READ);
    sfit_emit_use(e, &args->marks, marks, SFIT_READ);
    use_both_ends(e, unit, true, &args->dy, &args->dx);
    sfit_emit_end(e);
}

const sfit_unit_type sfit_place_unit = {
    .lower = lower_keeping_storage, .forward = place_forward, .backward = place_backward};
const sfit_unit_type sfit_permute_unit = {
    .lower = lower_keeping_storage, .forward = permute_forward, .backward = permute_backward};
const sfit_unit_type sfit_reduce_unit = {
    .lower = lower_reduce, .forward = reduce_forward, .backward = reduce_backward};
