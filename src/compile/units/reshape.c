/* The same elements under another shape. It also serves to turn spikes into reals.
 *
 * Channels lie last in memory, so a shape that keeps them, as from a map to tokens, is only a view.
 */
#include "compile/units/unit.h"

static void view_forward(sfit_emitter *e, int32_t unit) {
    e->units[unit].value = sfit_emit_view(e, e->units[sfit_input_of(e, unit)].value,
                                          sfit_unit_at(e, unit)->value.frame);
}

/* An input that has no gradient yet inherits the view's. */
static void view_backward(sfit_emitter *e, int32_t unit) {
    const int32_t input = sfit_input_of(e, unit);
    const int32_t term =
        sfit_emit_view(e, e->units[unit].gradient, sfit_unit_at(e, input)->value.frame);
    if (e->units[input].gradient == SFIT_NONE) {
        e->units[input].gradient = term;
        return;
    }
    sfit_map_args *map = &sfit_emit_tiled(e, SFIT_OP_COPY)->map;
    sfit_emit_use(e, &map->x, term, SFIT_READ);
    sfit_emit_gradient_term(e, &map->y, input);
    sfit_emit_end(e);
}

static const sfit_unit_type view_unit = {.forward = view_forward, .backward = view_backward};

int32_t sfit_reshaped(sfit_lowering *l, int32_t input, sfit_frame frame) {
    const sfit_frame from = l->program->units.at[input].value.frame;
    if (from.height == frame.height && from.width == frame.width) {
        return input;
    }
    const bool moves = from.channels != frame.channels;
    sfit_unit unit = sfit_unit_after(l, moves ? &sfit_reshape_unit : &view_unit, input);
    unit.name = l->layers[l->next_layer].name;
    unit.value.frame = frame;
    return sfit_push_unit(l, unit);
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    return sfit_reshaped(l, sfit_unit_for(l, layer).inputs[0], layer->output);
}

static void forward(sfit_emitter *e, int32_t unit) {
    sfit_map_forward(e, SFIT_OP_RESHAPE, unit);
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    sfit_map_backward(e, SFIT_OP_RESHAPE, unit, sfit_input_of(e, unit));
    sfit_emit_end(e);
}

const sfit_unit_type sfit_reshape_unit = {.lower = lower, .forward = forward, .backward = backward};

int32_t sfit_unpacked(sfit_lowering *l, int32_t input) {
    if (!sfit_is_packed(l->program->units.at[input].value.storage)) {
        return input;
    }
    sfit_unit unpack = sfit_unit_after(l, &sfit_reshape_unit, input);
    unpack.value = sfit_as_real(l->target, unpack.value);
    return sfit_push_unit(l, unpack);
}
