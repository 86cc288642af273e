/* Padding with zeros, and cropping: each is the other's backward pass. */
#include "compile/units/unit.h"

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    return sfit_push_unit(l, sfit_unit_for(l, layer));
}

static void end_shift(sfit_emitter *e, sfit_op *op, int32_t unit, int32_t direction) {
    op->offset.shift[0] = direction * sfit_layer_of(e, unit)->pad_before[0];
    op->offset.shift[1] = direction * sfit_layer_of(e, unit)->pad_before[1];
    sfit_emit_end(e);
}

static void forward(sfit_emitter *e, int32_t unit) {
    end_shift(e, sfit_map_forward(e, SFIT_OP_SHIFT, unit), unit, 1);
}

static void backward(sfit_emitter *e, int32_t unit) {
    end_shift(e, sfit_map_backward(e, SFIT_OP_SHIFT, unit, sfit_input_of(e, unit)), unit, -1);
}

const sfit_unit_type sfit_pad_unit = {.lower = lower, .forward = forward, .backward = backward};
