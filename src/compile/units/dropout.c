/* Dropout. Its mask is drawn again wherever it is needed, and a spike that it keeps stays a bit. */
#include "compile/units/unit.h"

static bool drops(const sfit_layer *layer, bool training) {
    return training && layer->dropout.p > 0;
}

static float keep_scale(const sfit_layer *layer) {
    return layer->dropout.p < 1 ? (float)(1.0 / (1.0 - (double)layer->dropout.p)) : 1.0F;
}

static unsigned time_needs(const sfit_layer *layer, bool training) {
    return drops(layer, training) && layer->dropout.per_step ? SFIT_NEEDS_STEP_NUMBER
                                                             : SFIT_NEEDS_NOTHING;
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    if (sfit_is_packed(unit.value.storage)) {
        unit.value.scale *= keep_scale(layer);
    }
    return drops(layer, l->training) ? sfit_push_unit(l, unit) : unit.inputs[0];
}

static void end_dropout(sfit_emitter *e, sfit_op *op, int32_t unit) {
    const sfit_layer *layer = sfit_layer_of(e, unit);
    op->dropout.mask_per_step = layer->dropout.per_step;
    op->dropout.over = layer->dropout.over;
    op->dropout.layer = (uint32_t)sfit_unit_at(e, unit)->first_layer;
    op->dropout.p = layer->dropout.p;
    op->dropout.keep_scale = keep_scale(layer);
    sfit_emit_end(e);
}

static void forward(sfit_emitter *e, int32_t unit) {
    end_dropout(e, sfit_map_forward(e, SFIT_OP_DROPOUT, unit), unit);
}

static void backward(sfit_emitter *e, int32_t unit) {
    end_dropout(e, sfit_map_backward(e, SFIT_OP_DROPOUT, unit, sfit_input_of(e, unit)), unit);
}

const sfit_unit_type sfit_dropout_unit = {
    .lower = lower, .time = time_needs, .forward = forward, .backward = backward};
