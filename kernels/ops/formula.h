/* The ops of layers that are written as equations. See kernels/equations/formula.h.
 *
 * FORMULA, FORMULA_SUMS and FORMULA_BACKWARD are CELL, CELL_SUMS and CELL_BACKWARD with a formula
 * in the neuron's place. They take sfit_cell_args, and differ from those in this:
 *
 * - z is the first input. Without a norm, each input may have any storage and one step for all. Its
 *   height and width are the neurons' or 1, and its channels divide theirs, each then serving a run
 *   of them. An input that the pass does not read needs no data.
 * - An input's gradient is real, has the neurons' frame, and may be absent. If it has one step, it
 *   gets the sum over time.
 * - The states are [samples][the formula's states][a frame of neurons], and start at its `start`.
 * - y may have any storage that its values fit. A pool's windows cover every neuron.
 * - There is no `bias`, `learned` or `emit_membrane`. */
#ifndef SFIT_KERNELS_OPS_FORMULA_H
#define SFIT_KERNELS_OPS_FORMULA_H

#include "kernels/equations/formula.h"

typedef struct sfit_formula_args {
    const sfit_formula *code; /* in host memory, and lasting as long as the op */
    /* The inputs after z, their gradients, and whether each of those is added to. */
    sfit_tensor x[SFIT_FORMULA_INPUTS - 1], dx[SFIT_FORMULA_INPUTS - 1];
    bool adds[SFIT_FORMULA_INPUTS - 1];
    /* Raw: what FORMULA_TABLE wrote. The CPU needs none for a formula without coefficients. */
    sfit_tensor table;
    /* Raw, optional: double [the formula's gradient_sums], which FORMULA_BACKWARD adds to. */
    sfit_tensor gradients;
    /* If `steps` is not 0, the op runs only so many of its tensors' steps, from `first_step` on. */
    int32_t first_step, steps;
} sfit_formula_args;

/* FORMULA_TABLE:     `table`, of sfit_formula_table_bytes, from the parameters.
 * FORMULA_GRADIENTS: `table` is FORMULA_BACKWARD's `gradients`. Each parameter that learns is given
 *                    its gradient's tensor, which is added to.
 *
 * FORMULA_GATHER takes sfit_map_args. It undoes an input's broadcast: y (real) = or += the sum of
 * the elements of x (real) that each of its own served. An absent x counts as zeros. */
typedef struct sfit_table_args {
    const sfit_formula *code;
    sfit_tensor table, parameters[SFIT_FORMULA_PARAMETERS]; /* raw; the parameters are floats */
} sfit_table_args;

#endif
