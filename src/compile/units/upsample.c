/* Nearest and bilinear upsampling. Only the first keeps spikes as they are stored. */
#include "compile/units/unit.h"

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = layer->upsample.bilinear ? sfit_as_real(l->target, unit.value) : unit.value;
    return sfit_push_unit(l, unit);
}

static void forward(sfit_emitter *e, int32_t unit) {
    sfit_upsample_args *args = &sfit_emit_tiled(e, SFIT_OP_UPSAMPLE)->upsample;
    args->how = sfit_layer_of(e, unit)->upsample;
    sfit_emit_use(e, &args->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &args->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    sfit_upsample_args *args = &sfit_emit_tiled(e, SFIT_OP_UPSAMPLE_BACKWARD)->upsample;
    args->how = sfit_layer_of(e, unit)->upsample;
    sfit_emit_use(e, &args->y, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &args->x, sfit_input_of(e, unit));
    sfit_emit_end(e);
}

const sfit_unit_type sfit_upsample_unit = {
    .lower = lower, .forward = forward, .backward = backward};
