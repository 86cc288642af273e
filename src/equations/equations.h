/* A layer's equations: from what the parser has read to the formulas that kernels run. */
#ifndef SFIT_EQUATIONS_EQUATIONS_H
#define SFIT_EQUATIONS_EQUATIONS_H

#include "equations/parser.h"

/* The equations while they are read. Start from zeros and sfit_scope_begin. */
typedef struct sfit_draft {
    sfit_scope scope;
    int32_t inputs, states, parameters;
    float start[SFIT_FORMULA_STATES];
    int32_t next[SFIT_FORMULA_STATES]; /* each state's term at the end of a step */
    int32_t output, membrane;          /* terms; the second may be SFIT_NO_TERM */
    /* With no offsets yet. `learns` says only whether it is trained. */
    sfit_formula_parameter parameter[SFIT_FORMULA_PARAMETERS];
    bool is_neuron; /* an output that is a small whole number of something is then spikes */
} sfit_draft;

typedef struct sfit_equations {
    /* The first gives the output, and the second, which may be NULL, the membrane. */
    const sfit_formula *value, *membrane;
    uint32_t value_reaches, membrane_reaches; /* bit i: its gradient gets to parameter i */
    bool spikes;
    /* For sfit_equations_range. */
    int32_t output, next[SFIT_FORMULA_STATES];
    int32_t term_count;
    const sfit_term *terms;
} sfit_equations;

sfit_status sfit_equations_make(sfit_draft *draft, const sfit_hooks *hooks,
                                const sfit_equations **equations, sfit_error *error);
/* Accepts NULL. */
void sfit_equations_free(const sfit_equations *equations);

/* ---- ranges.c ------------------------------------------------------------------------------ */

/* What a value can be: from `low` to `high` and, unless `unit` is 0, a whole multiple of that. */
typedef struct sfit_values {
    float low, high, unit;
} sfit_values;

sfit_values sfit_any_values(void);

/* The values that a term takes at any step. `inputs` has those of the inputs, or is NULL if they
 * are any. Returns false if memory ran out. */
bool sfit_equations_range(const sfit_equations *equations, int32_t term, const sfit_values *inputs,
                          const sfit_hooks *hooks, sfit_values *values);

/* The largest multiple of its unit that it reaches on either side of 0, if that is from 1 to 255,
 * and otherwise 0. */
int32_t sfit_largest_count(sfit_values values);

/* The same as sfit_equations_range, for terms that are no sfit_equations yet. */
typedef struct sfit_term_system {
    const sfit_term *terms;
    int32_t count, states;
    const float *start;
    const int32_t *next;
} sfit_term_system;

bool sfit_terms_range(const sfit_term_system *system, int32_t term, const sfit_values *inputs,
                      const sfit_hooks *hooks, sfit_values *values);

#endif
