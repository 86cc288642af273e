/* The derivative of a step, as more terms. The rules are PyTorch's, at ties and kinks too.
 *
 * A gradient is the incoming one times a slope, and the slope is made first. Where it depends only
 * on parameters, all of it then becomes a coefficient. */
#include "equations/passes.h"

#include <math.h>

/* A term on the way back: the gradient that has come to it, and the values around it. */
typedef struct junction {
    sfit_terms *terms;
    int32_t g, y, a, b, c;
} junction;

static int32_t number(const junction *j, double value) {
    return sfit_constant(j->terms, value);
}

static int32_t of(const junction *j, int32_t kind, int32_t a) {
    return sfit_unary(j->terms, kind, a);
}

static int32_t both(const junction *j, int32_t kind, int32_t a, int32_t b) {
    return sfit_binary(j->terms, kind, a, b);
}

static int32_t times(const junction *j, int32_t a, int32_t b) {
    return both(j, SFIT_MULTIPLY_OF, a, b);
}

static int32_t from_one(const junction *j, int32_t kind, int32_t a) {
    return both(j, kind, number(j, 1), a);
}

static int32_t choose(const junction *j, int32_t condition, int32_t yes, int32_t no) {
    return sfit_ternary(j->terms, SFIT_WHERE_OF, condition, yes, no);
}

/* Not a product, since an infinite gradient must not come through where the condition fails. */
static int32_t only_if(const junction *j, int32_t condition, int32_t value) {
    return choose(j, condition, value, number(j, 0));
}

/* Of the operand `own`, which wins where it is below `other`. A tie halves it. */
static int32_t of_extreme(const junction *j, int32_t own, int32_t other) {
    const int32_t half = times(j, j->g, number(j, 0.5));
    return choose(j, both(j, SFIT_LESS_OF, own, other), j->g,
                  only_if(j, both(j, SFIT_EQUAL_OF, j->a, j->b), half));
}

static int32_t of_clamp(const junction *j, int operand) {
    if (operand == 0) {
        const int32_t above = both(j, SFIT_AT_MOST_OF, j->b, j->a);
        return only_if(j, times(j, above, both(j, SFIT_AT_MOST_OF, j->a, j->c)), j->g);
    }
    if (operand == 1) {
        const int32_t below = both(j, SFIT_LESS_OF, j->a, j->b);
        return only_if(j, times(j, below, both(j, SFIT_LESS_OF, j->b, j->c)), j->g);
    }
    return only_if(j, both(j, SFIT_LESS_OF, j->c, both(j, SFIT_MAX_OF, j->a, j->b)), j->g);
}

static int32_t slope_of_power(const junction *j, int operand) {
    const int32_t zero = number(j, 0);
    if (operand == 0) {
        const int32_t lower = both(j, SFIT_SUBTRACT_OF, j->b, number(j, 1));
        return only_if(j, j->b, times(j, j->b, both(j, SFIT_POWER_OF, j->a, lower)));
    }
    const int32_t flat =
        times(j, both(j, SFIT_EQUAL_OF, j->a, zero), both(j, SFIT_AT_MOST_OF, zero, j->b));
    return choose(j, flat, zero, times(j, j->y, of(j, SFIT_LOG_OF, j->a)));
}

static int32_t slope_of_function(const junction *j, int32_t kind) {
    switch (kind) {
    case SFIT_ABS_OF:
        return of(j, SFIT_SIGN_OF, j->a);
    case SFIT_SQRT_OF:
        return both(j, SFIT_DIVIDE_OF, number(j, 0.5), j->y);
    case SFIT_EXP_OF:
        return j->y;
    case SFIT_EXPM1_OF:
        return from_one(j, SFIT_ADD_OF, j->y);
    case SFIT_LOG_OF:
        return from_one(j, SFIT_DIVIDE_OF, j->a);
    case SFIT_LOG1P_OF:
        return from_one(j, SFIT_DIVIDE_OF, from_one(j, SFIT_ADD_OF, j->a));
    case SFIT_SIGMOID_OF:
        return times(j, j->y, from_one(j, SFIT_SUBTRACT_OF, j->y));
    case SFIT_TANH_OF:
        return from_one(j, SFIT_SUBTRACT_OF, times(j, j->y, j->y));
    case SFIT_SIN_OF:
        return of(j, SFIT_COS_OF, j->a);
    case SFIT_COS_OF:
        return of(j, SFIT_NEGATE_OF, of(j, SFIT_SIN_OF, j->a));
    case SFIT_TAN_OF:
        return from_one(j, SFIT_ADD_OF, times(j, j->y, j->y));
    case SFIT_ATAN_OF:
        return from_one(j, SFIT_DIVIDE_OF, from_one(j, SFIT_ADD_OF, times(j, j->a, j->a)));
    case SFIT_SINH_OF:
        return of(j, SFIT_COSH_OF, j->a);
    case SFIT_COSH_OF:
        return of(j, SFIT_SINH_OF, j->a);
    default: /* erf */
        return times(j, number(j, M_2_SQRTPI),
                     of(j, SFIT_EXP_OF, of(j, SFIT_NEGATE_OF, times(j, j->a, j->a))));
    }
}

static int32_t slope_of(const junction *j, int32_t kind, int operand) {
    switch (kind) {
    case SFIT_MULTIPLY_OF:
        return operand == 0 ? j->b : j->a;
    case SFIT_DIVIDE_OF:
        return operand == 0 ? from_one(j, SFIT_DIVIDE_OF, j->b)
                            : of(j, SFIT_NEGATE_OF, both(j, SFIT_DIVIDE_OF, j->y, j->b));
    case SFIT_POWER_OF:
        return slope_of_power(j, operand);
    case SFIT_MODULO_OF:
        return operand == 0 ? number(j, 1)
                            : of(j, SFIT_NEGATE_OF,
                                 of(j, SFIT_FLOOR_OF, both(j, SFIT_DIVIDE_OF, j->a, j->b)));
    case SFIT_ATTACH_TERM:
        return operand == 0 ? number(j, 1) : j->c;
    default:
        return slope_of_function(j, kind);
    }
}

static int32_t gradient_of(const junction *j, int32_t kind, int operand) {
    switch (kind) {
    case SFIT_ADD_OF:
        return j->g;
    case SFIT_SUBTRACT_OF:
    case SFIT_NEGATE_OF:
        return kind == SFIT_SUBTRACT_OF && operand == 0 ? j->g : of(j, SFIT_NEGATE_OF, j->g);
    case SFIT_WHERE_OF:
        return operand == 1 ? only_if(j, j->a, j->g) : choose(j, j->a, number(j, 0), j->g);
    case SFIT_MIN_OF:
    case SFIT_MAX_OF:
        return (kind == SFIT_MIN_OF) == (operand == 0) ? of_extreme(j, j->a, j->b)
                                                       : of_extreme(j, j->b, j->a);
    case SFIT_CLAMP_OF:
        return of_clamp(j, operand);
    case SFIT_RELU_OF:
        return only_if(j, j->y, j->g);
    default:
        return times(j, j->g, slope_of(j, kind, operand));
    }
}

/* Whether a term passes its gradient on to this operand. */
static bool flows(const sfit_term *term, int operand) {
    switch (term->kind) {
    case SFIT_LESS_OF:
    case SFIT_AT_MOST_OF:
    case SFIT_EQUAL_OF:
    case SFIT_UNEQUAL_OF:
    case SFIT_SIGN_OF:
    case SFIT_FLOOR_OF:
    case SFIT_CEIL_OF:
    case SFIT_ROUND_OF:
    case SFIT_TRUNC_OF:
    case SFIT_DETACH_TERM:
        return false;
    case SFIT_WHERE_OF:
        return operand > 0;
    case SFIT_ATTACH_TERM:
        return operand < 2;
    default:
        return term->operand[operand] != SFIT_NO_TERM;
    }
}

static void add_gradient(sfit_terms *terms, int32_t *sum, int32_t term) {
    *sum = *sum == SFIT_NO_TERM ? term : sfit_binary(terms, SFIT_ADD_OF, *sum, term);
}

static int32_t plain(const sfit_terms *terms, int32_t term) {
    return term == SFIT_NO_TERM ? term : terms->at[term].plain;
}

/* Gradients that nothing needs are made as well. The assembler leaves them out. */
static void pass_on(sfit_terms *terms, int32_t index, int32_t *gradients) {
    const sfit_term term = terms->at[index];
    const junction j = {terms,
                        gradients[index],
                        term.plain,
                        plain(terms, term.operand[0]),
                        plain(terms, term.operand[1]),
                        plain(terms, term.operand[2])};
    for (int operand = 0; operand < 3; operand++) {
        if (flows(&term, operand) && !sfit_is_constant(terms, term.operand[operand])) {
            add_gradient(terms, &gradients[term.operand[operand]],
                         gradient_of(&j, term.kind, operand));
        }
    }
}

static sfit_bank gradient_bank(sfit_bank bank) {
    if (bank == SFIT_BANK_NEXT) {
        return SFIT_BANK_D_NEXT;
    }
    return bank == SFIT_BANK_OUTPUT ? SFIT_BANK_D_OUTPUT : SFIT_BANK_D_FIRED;
}

static int32_t or_zero(sfit_terms *terms, int32_t gradient) {
    return gradient == SFIT_NO_TERM ? sfit_constant(terms, 0) : gradient;
}

void sfit_differentiate(sfit_draft *draft, const sfit_results *step, sfit_results *back,
                        int32_t *work) {
    sfit_terms *terms = &draft->scope.terms;
    int32_t *gradients = work;
    const int32_t last = terms->count - 1;
    for (int32_t at = 0; at < SFIT_MOST_TERMS; at++) {
        gradients[at] = SFIT_NO_TERM;
    }
    for (const sfit_result_term *r = step->at; r < step->at + step->count; r++) {
        add_gradient(terms, &gradients[r->term],
                     sfit_source(terms, gradient_bank(r->bank), r->index));
    }
    for (int32_t at = last; at >= 0; at--) {
        if (gradients[at] != SFIT_NO_TERM) {
            pass_on(terms, at, gradients);
        }
    }
    for (int32_t at = 0; at < draft->inputs; at++) {
        const int32_t gradient = gradients[sfit_source(terms, SFIT_BANK_INPUT, at)];
        sfit_add_result(back, SFIT_BANK_D_INPUT, at, or_zero(terms, gradient));
    }
    for (int32_t at = 0; at < draft->states; at++) {
        const int32_t gradient = gradients[sfit_source(terms, SFIT_BANK_STATE, at)];
        sfit_add_result(back, SFIT_BANK_D_STATE, at, or_zero(terms, gradient));
    }
    for (int32_t at = 0; at < draft->parameters; at++) {
        const int32_t gradient = gradients[sfit_parameter(terms, at)];
        if (draft->parameter[at].learns && gradient != SFIT_NO_TERM) {
            sfit_add_result(back, SFIT_BANK_D_PARAMETER, at, gradient);
        }
    }
}

uint32_t sfit_parameters_reached(const sfit_draft *draft, int32_t term, int32_t *work) {
    const sfit_terms *terms = &draft->scope.terms;
    int32_t *reached = work;
    for (int32_t at = 0; at < terms->count; at++) {
        reached[at] = at == term;
    }
    uint32_t parameters = 0;
    for (int32_t sweep = 0; sweep <= draft->states; sweep++) {
        for (int32_t at = terms->count - 1; at >= 0; at--) {
            const sfit_term *one = &terms->at[at];
            for (int operand = 0; reached[at] && operand < 3; operand++) {
                if (flows(one, operand)) {
                    reached[one->operand[operand]] = true;
                }
            }
            if (reached[at] && one->kind == SFIT_SOURCE_TERM && one->bank == SFIT_BANK_STATE) {
                reached[draft->next[one->index]] = true;
            }
            parameters |= reached[at] && one->kind == SFIT_PARAMETER_TERM ? 1U << one->index : 0;
        }
    }
    return parameters;
}
