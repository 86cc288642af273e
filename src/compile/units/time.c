/* The units that move a value between spans of time. A repeat gives a hoisted value a time axis.
 * Entering takes a chunk out of a value that was made before a time loop, and leaving collects a
 * value's chunks for use after its loop. */
#include "compile/units/unit.h"

static void repeat_forward(sfit_emitter *e, int32_t unit) {
    sfit_map_forward(e, SFIT_OP_REPEAT, unit);
    sfit_emit_end(e);
}

static void repeat_backward(sfit_emitter *e, int32_t unit) {
    sfit_map_backward(e, SFIT_OP_SUM_TIME, unit, sfit_input_of(e, unit));
    sfit_emit_end(e);
}

static void enter_forward(sfit_emitter *e, int32_t unit) {
    sfit_map_forward(e, SFIT_OP_COPY, unit)->map.x_is_whole = true;
    sfit_emit_end(e);
}

static void enter_backward(sfit_emitter *e, int32_t unit) {
    sfit_map_backward(e, SFIT_OP_COPY, unit, sfit_input_of(e, unit))->map.y_is_whole = true;
    sfit_emit_end(e);
}

static void leave_forward(sfit_emitter *e, int32_t unit) {
    e->chunked = false; /* so that the value's buffer spans all of time */
    sfit_map_forward(e, SFIT_OP_COPY, unit)->map.y_is_whole = true;
    e->chunked = true;
    e->scheduled.once = true;
    sfit_emit_end(e);
}

static void leave_backward(sfit_emitter *e, int32_t unit) {
    sfit_map_backward(e, SFIT_OP_COPY, unit, sfit_input_of(e, unit))->map.x_is_whole = true;
    sfit_emit_end(e);
}

const sfit_unit_type sfit_repeat_unit = {.forward = repeat_forward, .backward = repeat_backward};
const sfit_unit_type sfit_enter_unit = {.forward = enter_forward, .backward = enter_backward};
const sfit_unit_type sfit_leave_unit = {.forward = leave_forward, .backward = leave_backward};
