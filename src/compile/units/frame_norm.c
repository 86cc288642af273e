/* Group norm and layer norm. The backward pass needs only the input, which may stay packed. */
#include "compile/units/unit.h"

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = sfit_as_real(l->target, unit.value);
    return sfit_push_unit(l, unit);
}

static sfit_frame_norm_args *begin_norm(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    sfit_frame_norm_args *norm = &sfit_emit_tiled(e, kind)->frame_norm;
    norm->sets = layer->frame_norm;
    sfit_emit_use(e, &norm->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use_weights(e, &norm->gamma, layer->tensors[SFIT_ROLE_WEIGHT]);
    return norm;
}

static void forward(sfit_emitter *e, int32_t unit) {
    sfit_frame_norm_args *norm = begin_norm(e, SFIT_OP_FRAME_NORM, unit);
    sfit_emit_use_weights(e, &norm->beta, sfit_layer_of(e, unit)->tensors[SFIT_ROLE_BIAS]);
    sfit_emit_use(e, &norm->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    const int32_t input = sfit_input_of(e, unit);
    sfit_frame_norm_args *norm = begin_norm(e, SFIT_OP_FRAME_NORM_BACKWARD, unit);
    sfit_emit_use(e, &norm->y, e->units[unit].gradient, SFIT_READ);
    if (sfit_unit_at(e, input)->value.needs_gradient) {
        sfit_emit_gradient_term(e, &norm->dx, input);
    }
    if (sfit_layer_is_trained(layer)) {
        sfit_emit_add_to_gradient(e, &norm->gamma_gradient, layer->tensors[SFIT_ROLE_WEIGHT]);
        sfit_emit_add_to_gradient(e, &norm->beta_gradient, layer->tensors[SFIT_ROLE_BIAS]);
    }
    sfit_emit_end(e);
}

const sfit_unit_type sfit_frame_norm_unit = {
    .lower = lower, .forward = forward, .backward = backward};
