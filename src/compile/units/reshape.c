/* The same elements under another shape. It also serves to turn spikes into reals. */
#include "compile/units/unit.h"

int32_t sfit_reshaped(sfit_lowering *l, int32_t input, sfit_frame frame) {
    const sfit_frame from = l->program->units.at[input].value.frame;
    if (from.height == frame.height && from.width == frame.width) {
        return input;
    }
    sfit_unit unit = sfit_unit_after(l, &sfit_reshape_unit, input);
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
