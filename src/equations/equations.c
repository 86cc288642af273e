#include "base/error.h"
#include "base/hooks.h"
#include "equations/passes.h"

#include <string.h>

typedef struct maker {
    sfit_draft *draft;
    const sfit_hooks *hooks;
    int32_t *work;
    int32_t fired; /* a term, or SFIT_NO_TERM */
} maker;

static sfit_status make_formula(const maker *m, int32_t output, const sfit_formula **formula,
                                sfit_error *error) {
    sfit_results step = {0};
    sfit_results back = {0};
    sfit_add_result(&step, SFIT_BANK_OUTPUT, 0, output);
    if (m->fired != SFIT_NO_TERM && m->fired != output) {
        sfit_add_result(&step, SFIT_BANK_FIRED, 0, m->fired);
    }
    for (int32_t state = 0; state < m->draft->states; state++) {
        sfit_add_result(&step, SFIT_BANK_NEXT, state, m->draft->next[state]);
    }
    sfit_differentiate(m->draft, &step, &back, m->work);
    sfit_formula *made = NULL;
    SFIT_TRY(sfit_assemble(m->draft, &step, &back, m->hooks, &made, error));
    *formula = made;
    return SFIT_OK;
}

/* A count of three is three spikes, and a negative spike is one too. */
static sfit_status find_spikes(maker *m, sfit_error *error) {
    sfit_draft *draft = m->draft;
    sfit_terms *terms = &draft->scope.terms;
    const sfit_term_system system = {terms->at, terms->count, draft->states, draft->start,
                                     draft->next};
    sfit_values values;
    if (!sfit_terms_range(&system, draft->output, NULL, m->hooks, &values)) {
        return SFIT_FAIL_MEMORY(error);
    }
    if (draft->is_neuron && values.low < values.high && sfit_largest_count(values) > 0) {
        const int32_t size =
            values.low < 0 ? sfit_unary(terms, SFIT_ABS_OF, draft->output) : draft->output;
        m->fired =
            sfit_binary(terms, SFIT_DIVIDE_OF, size, sfit_constant(terms, (double)values.unit));
    }
    return SFIT_OK;
}

static sfit_status fill(maker *m, sfit_equations *made, sfit_error *error) {
    const sfit_draft *draft = m->draft;
    made->term_count = draft->scope.terms.count;
    sfit_term *terms = sfit_allocate(m->hooks, (size_t)made->term_count, sizeof *terms);
    made->terms = terms;
    if (!terms || !m->work) {
        return SFIT_FAIL_MEMORY(error);
    }
    memcpy(terms, draft->scope.terms.at, (size_t)made->term_count * sizeof *terms);
    memcpy(made->next, draft->next, sizeof made->next);
    made->output = draft->output;
    SFIT_TRY(find_spikes(m, error));
    made->spikes = m->fired != SFIT_NO_TERM;
    made->value_reaches = sfit_parameters_reached(draft, draft->output, m->work);
    made->membrane_reaches = made->value_reaches;
    SFIT_TRY(make_formula(m, draft->output, &made->value, error));
    if (draft->membrane == SFIT_NO_TERM) {
        return SFIT_OK;
    }
    made->membrane_reaches = sfit_parameters_reached(draft, draft->membrane, m->work);
    return make_formula(m, draft->membrane, &made->membrane, error);
}

sfit_status sfit_equations_make(sfit_draft *draft, const sfit_hooks *hooks,
                                const sfit_equations **equations, sfit_error *error) {
    sfit_equations *made = sfit_allocate(hooks, 1, sizeof *made);
    maker m = {draft, hooks, sfit_allocate(hooks, SFIT_MOST_TERMS, sizeof *m.work), SFIT_NO_TERM};
    const sfit_status status = made ? fill(&m, made, error) : SFIT_FAIL_MEMORY(error);
    sfit_release(m.work);
    if (status != SFIT_OK) {
        sfit_equations_free(made);
        return status;
    }
    *equations = made;
    return SFIT_OK;
}

void sfit_equations_free(const sfit_equations *equations) {
    if (equations) {
        sfit_release(equations->value);
        sfit_release(equations->membrane);
        sfit_release(equations->terms);
        sfit_release(equations);
    }
}
