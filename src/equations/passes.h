/* The steps from terms to a formula. */
#ifndef SFIT_EQUATIONS_PASSES_H
#define SFIT_EQUATIONS_PASSES_H

#include "equations/equations.h"

/* A term that goes into a register of a bank. */
typedef struct sfit_result_term {
    sfit_bank bank;
    int32_t index, term;
} sfit_result_term;

typedef struct sfit_results {
    int32_t count;
    sfit_result_term at[SFIT_FORMULA_INPUTS + SFIT_FORMULA_STATES + SFIT_FORMULA_PARAMETERS];
} sfit_results;

static inline void sfit_add_result(sfit_results *results, sfit_bank bank, int32_t index,
                                   int32_t term) {
    results->at[results->count++] = (sfit_result_term){bank, index, term};
}

/* ---- derivative.c -------------------------------------------------------------------------- */

/* Reverse mode, from the results of a step to the gradients of all its inputs and states, and of
 * the parameters that learn and that a gradient reaches. `work` has SFIT_MOST_TERMS elements. */
void sfit_differentiate(sfit_draft *draft, const sfit_results *step, sfit_results *back,
                        int32_t *work);

/* Bit i: a gradient of `term` reaches parameter i, in this step or an earlier one. */
uint32_t sfit_parameters_reached(const sfit_draft *draft, int32_t term, int32_t *work);

/* ---- assembler.c --------------------------------------------------------------------------- */

sfit_status sfit_assemble(const sfit_draft *draft, const sfit_results *step,
                          const sfit_results *back, const sfit_hooks *hooks, sfit_formula **formula,
                          sfit_error *error);

#endif
