/* ReLU, its leaky form, and the sigmoid. */
#include "compile/units/unit.h"

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = sfit_as_real(l->target, unit.value);
    return sfit_push_unit(l, unit);
}

static void end_activation(sfit_emitter *e, sfit_op *op, int32_t unit) {
    op->activation.function = sfit_layer_of(e, unit)->activation.type;
    op->activation.negative_slope = sfit_layer_of(e, unit)->activation.negative_slope;
    sfit_emit_end(e);
}

static void forward(sfit_emitter *e, int32_t unit) {
    end_activation(e, sfit_map_forward(e, SFIT_OP_ACTIVATE, unit), unit);
}

/* The slope is read from the output, which the next layer keeps anyway. */
static void backward(sfit_emitter *e, int32_t unit) {
    sfit_op *op = sfit_map_backward(e, SFIT_OP_ACTIVATE_BACKWARD, unit, sfit_input_of(e, unit));
    sfit_emit_use(e, &op->map.x2, e->units[unit].value, SFIT_READ);
    end_activation(e, op, unit);
}

const sfit_unit_type sfit_activation_unit = {
    .lower = lower, .forward = forward, .backward = backward};
