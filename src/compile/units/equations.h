/* What a unit does about its `neuron` when that is written as equations. */
#ifndef SFIT_COMPILE_UNITS_EQUATIONS_H
#define SFIT_COMPILE_UNITS_EQUATIONS_H

#include "compile/units/unit.h"

static inline bool sfit_has_equations(const sfit_unit *unit) {
    return unit->neuron && unit->neuron->equations;
}

/* Any of sfit_time_need together. */
unsigned sfit_equations_time(const sfit_layer *layer);

/* Whether the layer joins the unit that has taken the layer before it. */
bool sfit_equations_fuse(const sfit_layer *layer, const sfit_unit *unit);
/* For a unit that begins with its equations: gives it their further inputs, as they are. */
void sfit_equations_take_inputs(const sfit_lowering *l, sfit_unit *unit);
/* The unit's value, in the narrowest storage that holds the equations' output exactly. */
sfit_value_type sfit_equations_value(sfit_lowering *l, const sfit_unit *unit);

/* The first makes the table of coefficients for a pass. The second, after a backward pass, adds
 * what it has summed to the parameters' gradients. They do nothing for other units. */
sfit_unit_emitter sfit_equations_prologue, sfit_equations_epilogue;

/* The op that stands in for CELL, CELL_SUMS or CELL_BACKWARD. */
static inline sfit_op_kind sfit_formula_op(sfit_op_kind of_cell) {
    return (sfit_op_kind)(SFIT_OP_FORMULA + (of_cell - SFIT_OP_CELL));
}

/* Gives the op that is being written its formula, its tables, and the unit's inputs but the first.
 * Its norm and pool must have been described. */
void sfit_equations_describe(sfit_emitter *e, int32_t unit, sfit_cell_args *cell);
/* After that: binds an input, or only its shape if the op does not read it, so that it need not be
 * kept. */
void sfit_equations_use_input(sfit_emitter *e, int32_t index, int32_t buffer);
/* For a unit that begins with its equations: ends FORMULA_BACKWARD, with the inputs' gradients. */
void sfit_equations_end_backward(sfit_emitter *e, int32_t unit);

#endif
