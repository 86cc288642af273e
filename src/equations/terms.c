#include "equations/terms.h"

#include "kernels/equations/operations.h"

static uint32_t bucket_of(const sfit_term *term) {
    uint64_t hash = 0;
    memcpy(&hash, &term->value, sizeof hash);
    const int32_t words[] = {term->kind,       term->operand[0],    term->operand[1],
                             term->operand[2], (int32_t)term->bank, term->index};
    for (size_t at = 0; at < sizeof words / sizeof *words; at++) {
        hash = (hash ^ hash >> 32U ^ (uint32_t)words[at]) * UINT64_C(0x9E3779B97F4A7C15);
    }
    return (uint32_t)(hash >> 32U) % SFIT_TERM_BUCKETS;
}

static bool are_equal(const sfit_term *a, const sfit_term *b) {
    return a->kind == b->kind && memcmp(a->operand, b->operand, sizeof a->operand) == 0 &&
           a->bank == b->bank && a->index == b->index && a->value == b->value;
}

/* A `plain` of SFIT_NO_TERM means the term itself. */
static int32_t intern(sfit_terms *terms, sfit_term term) {
    int32_t *bucket = &terms->buckets[bucket_of(&term)];
    for (int32_t at = *bucket; at != SFIT_NO_TERM; at = terms->at[at].next_alike) {
        if (are_equal(&terms->at[at], &term)) {
            return at;
        }
    }
    if (terms->count == SFIT_MOST_TERMS) {
        terms->full = true;
        return 0;
    }
    term.plain = term.plain == SFIT_NO_TERM ? terms->count : term.plain;
    term.next_alike = *bucket;
    terms->at[terms->count] = term;
    *bucket = terms->count;
    return terms->count++;
}

static int32_t leaf(sfit_terms *terms, int32_t kind, sfit_bank bank, int32_t index, double value) {
    return intern(terms, (sfit_term){.kind = kind,
                                     .operand = {SFIT_NO_TERM, SFIT_NO_TERM, SFIT_NO_TERM},
                                     .bank = bank,
                                     .index = index,
                                     .value = value,
                                     .plain = SFIT_NO_TERM});
}

void sfit_terms_begin(sfit_terms *terms) {
    for (int at = 0; at < SFIT_TERM_BUCKETS; at++) {
        terms->buckets[at] = SFIT_NO_TERM;
    }
    (void)sfit_constant(terms, 0);
}

int32_t sfit_constant(sfit_terms *terms, double value) {
    return leaf(terms, SFIT_CONSTANT_TERM, SFIT_BANKS, 0, value + 0.0); /* -0 becomes 0 */
}

int32_t sfit_source(sfit_terms *terms, sfit_bank bank, int32_t index) {
    return leaf(terms, SFIT_SOURCE_TERM, bank, index, 0);
}

int32_t sfit_parameter(sfit_terms *terms, int32_t index) {
    return leaf(terms, SFIT_PARAMETER_TERM, SFIT_BANKS, index, 0);
}

/* What time constants are worked out with keeps a double's precision. */
static double folded(int32_t kind, double a, double b, double c) {
    switch (kind) {
    case SFIT_ADD_OF:
        return a + b;
    case SFIT_SUBTRACT_OF:
        return a - b;
    case SFIT_MULTIPLY_OF:
        return a * b;
    case SFIT_DIVIDE_OF:
        return a / b;
    case SFIT_NEGATE_OF:
        return -a;
    case SFIT_POWER_OF:
        return pow(a, b);
    case SFIT_EXP_OF:
        return exp(a);
    case SFIT_LOG_OF:
        return log(a);
    case SFIT_SQRT_OF:
        return sqrt(a);
    default:
        return (double)sfit_operate(kind, (float)a, (float)b, (float)c);
    }
}

/* The operand of a negation, or SFIT_NO_TERM. */
static int32_t negated(const sfit_terms *terms, int32_t term) {
    return terms->at[term].kind == SFIT_NEGATE_OF ? terms->at[term].operand[0] : SFIT_NO_TERM;
}

/* The functions that simplify return SFIT_NO_TERM where they cannot. Each rule keeps the value to
 * the bit, but for a zero's sign, and the gradient too: x * 0 is no 0, since x may be infinite. */

static int32_t simpler_sum(sfit_terms *terms, bool subtracts, int32_t a, int32_t b) {
    if (sfit_is_number(terms, b, 0)) {
        return a;
    }
    if (sfit_is_number(terms, a, 0)) {
        return subtracts ? sfit_unary(terms, SFIT_NEGATE_OF, b) : b;
    }
    if (negated(terms, b) != SFIT_NO_TERM) {
        return sfit_binary(terms, subtracts ? SFIT_ADD_OF : SFIT_SUBTRACT_OF, a, negated(terms, b));
    }
    if (!subtracts && negated(terms, a) != SFIT_NO_TERM) {
        return sfit_binary(terms, SFIT_SUBTRACT_OF, b, negated(terms, a));
    }
    return SFIT_NO_TERM;
}

/* A sign moves outward, where a sum or a constant can take it in. */
static int32_t simpler_product(sfit_terms *terms, int32_t a, int32_t b) {
    for (int side = 0; side < 2; side++) {
        const int32_t one = side ? b : a;
        const int32_t other = side ? a : b;
        if (sfit_is_number(terms, one, 1)) {
            return other;
        }
        if (negated(terms, one) == SFIT_NO_TERM) {
            continue;
        }
        if (sfit_is_constant(terms, other)) {
            return sfit_binary(terms, SFIT_MULTIPLY_OF, negated(terms, one),
                               sfit_unary(terms, SFIT_NEGATE_OF, other));
        }
        return sfit_unary(terms, SFIT_NEGATE_OF,
                          sfit_binary(terms, SFIT_MULTIPLY_OF, negated(terms, one), other));
    }
    return SFIT_NO_TERM;
}

static int32_t simpler_quotient(sfit_terms *terms, int32_t a, int32_t b) {
    int exponent = 0;
    const double divisor = terms->at[b].value;
    if (sfit_is_constant(terms, b) && fabs(frexp(divisor, &exponent)) == 0.5 && exponent > -120 &&
        exponent < 120) {
        return sfit_binary(terms, SFIT_MULTIPLY_OF, a, sfit_constant(terms, 1 / divisor));
    }
    return SFIT_NO_TERM;
}

/* These may round otherwise than powf. PyTorch takes most of the same short cuts. */
static int32_t simpler_power(sfit_terms *terms, int32_t a, int32_t b) {
    const double exponent = terms->at[b].value;
    const double size = fabs(exponent);
    if (!sfit_is_constant(terms, b) || (size != 0.5 && (size > 4 || size != floor(size)))) {
        return SFIT_NO_TERM;
    }
    const int32_t one = sfit_constant(terms, 1);
    int32_t power = size == 0.5 ? sfit_unary(terms, SFIT_SQRT_OF, a) : one;
    for (int factor = 0; factor < (int)size; factor++) {
        power = sfit_binary(terms, SFIT_MULTIPLY_OF, power, a);
    }
    return exponent < 0 ? sfit_binary(terms, SFIT_DIVIDE_OF, one, power) : power;
}

static bool is_comparison(const sfit_terms *terms, int32_t term) {
    return terms->at[term].kind >= SFIT_LESS_OF && terms->at[term].kind <= SFIT_UNEQUAL_OF;
}

static int32_t simpler(sfit_terms *terms, int32_t kind, int32_t a, int32_t b, int32_t c) {
    switch (kind) {
    case SFIT_COPY_OF:
        return a;
    case SFIT_ADD_OF:
    case SFIT_SUBTRACT_OF:
        return simpler_sum(terms, kind == SFIT_SUBTRACT_OF, a, b);
    case SFIT_MULTIPLY_OF:
        return simpler_product(terms, a, b);
    case SFIT_DIVIDE_OF:
        return simpler_quotient(terms, a, b);
    case SFIT_POWER_OF:
        return simpler_power(terms, a, b);
    case SFIT_NEGATE_OF:
        return negated(terms, a);
    case SFIT_UNEQUAL_OF:
        return is_comparison(terms, a) && sfit_is_number(terms, b, 0) ? a : SFIT_NO_TERM;
    case SFIT_WHERE_OF:
        if (sfit_is_constant(terms, a)) {
            return terms->at[a].value != 0 ? b : c;
        }
        return b == c ? b : SFIT_NO_TERM;
    default:
        return SFIT_NO_TERM;
    }
}

static int32_t plain_form(sfit_terms *terms, const sfit_term *term) {
    if (term->kind == SFIT_DETACH_TERM || term->kind == SFIT_ATTACH_TERM) {
        return terms->at[term->operand[0]].plain;
    }
    int32_t plain[3];
    for (int at = 0; at < 3; at++) {
        const int32_t operand = term->operand[at];
        plain[at] = operand == SFIT_NO_TERM ? operand : terms->at[operand].plain;
    }
    return memcmp(plain, term->operand, sizeof plain) == 0
               ? SFIT_NO_TERM
               : sfit_ternary(terms, term->kind, plain[0], plain[1], plain[2]);
}

int32_t sfit_ternary(sfit_terms *terms, int32_t kind, int32_t a, int32_t b, int32_t c) {
    const bool swaps = b < a && (kind == SFIT_ADD_OF || kind == SFIT_MULTIPLY_OF);
    sfit_term term = {.kind = kind, .operand = {swaps ? b : a, swaps ? a : b, c}};
    double values[3] = {0};
    bool constant = true;
    for (int at = 0; at < 3 && term.operand[at] != SFIT_NO_TERM; at++) {
        constant &= sfit_is_constant(terms, term.operand[at]);
        values[at] = terms->at[term.operand[at]].value;
    }
    if (constant) {
        return kind >= SFIT_OPERATION_COUNT
                   ? a
                   : sfit_constant(terms, folded(kind, values[0], values[1], values[2]));
    }
    const int32_t simple = simpler(terms, kind, a, b, c);
    if (simple != SFIT_NO_TERM) {
        return simple;
    }
    term.plain = plain_form(terms, &term);
    return intern(terms, term);
}
