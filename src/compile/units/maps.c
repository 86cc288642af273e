/* What the units have in common whose ops map one value to another. */
#include "compile/units/unit.h"

sfit_op *sfit_map_forward(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    sfit_op *op = sfit_emit_tiled(e, kind);
    sfit_emit_use(e, &op->map.x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &op->map.y, sfit_emit_value(e, unit), SFIT_WRITE);
    return op;
}

sfit_op *sfit_map_backward(sfit_emitter *e, sfit_op_kind kind, int32_t unit, int32_t input) {
    sfit_op *op = sfit_emit_tiled(e, kind);
    sfit_emit_use(e, &op->map.x, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &op->map.y, input);
    return op;
}
