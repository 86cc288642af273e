/* The same elements under another shape. It also serves to turn spikes into reals. */
#include "compile/units/unit.h"

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    const sfit_unit unit = sfit_unit_for(l, layer);
    const sfit_frame from = l->program->units.at[unit.inputs[0]].value.frame;
    const bool moves = from.height != layer->output.height || from.width != layer->output.width;
    return moves ? sfit_push_unit(l, unit) : unit.inputs[0];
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
