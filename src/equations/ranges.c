/* What values a term can take, which decides whether an output is stored as bits, counts or reals.
 * Bounds go through the kernels' own float arithmetic, which is monotonic, so they hold to the bit.
 */
#include "base/hooks.h"
#include "equations/equations.h"
#include "kernels/equations/operations.h"

#define LARGEST_COUNT 255
#define EVERY_UNIT INFINITY /* the unit of 0, which is a multiple of anything */

sfit_values sfit_any_values(void) {
    return (sfit_values){-INFINITY, INFINITY, 0};
}

static sfit_values exactly(float value) {
    if (!isfinite(value)) {
        return (sfit_values){value, value, 0};
    }
    return (sfit_values){value, value, value == 0 ? EVERY_UNIT : fabsf(value)};
}

/* Euclid's algorithm. fmodf is exact, so units with nothing in common give a tiny one. */
static float common_unit(float a, float b) {
    if (a == 0 || b == 0 || a == EVERY_UNIT || b == EVERY_UNIT) {
        return fminf(a, b);
    }
    while (b != 0) {
        const float rest = fmodf(a, b);
        a = b;
        b = rest;
    }
    return a;
}

static sfit_values either(sfit_values a, sfit_values b) {
    return (sfit_values){fminf(a.low, b.low), fmaxf(a.high, b.high), common_unit(a.unit, b.unit)};
}

/* For an operation that is monotonic in each operand, and so has its extremes at the corners. */
static sfit_values at_corners(int32_t kind, sfit_values a, sfit_values b, float unit) {
    sfit_values result = {INFINITY, -INFINITY, unit};
    for (int corner = 0; corner < 4; corner++) {
        const float value =
            sfit_operate(kind, corner % 2 ? a.high : a.low, corner / 2 ? b.high : b.low, 0);
        if (isnan(value)) {
            return (sfit_values){-INFINITY, INFINITY, unit};
        }
        result.low = fminf(result.low, value);
        result.high = fmaxf(result.high, value);
    }
    return result;
}

static sfit_values of_product(int32_t kind, sfit_values a, sfit_values b) {
    if (kind == SFIT_DIVIDE_OF && (b.low != b.high || b.unit == EVERY_UNIT)) {
        return b.low > 0 || b.high < 0 ? at_corners(kind, a, b, 0) : sfit_any_values();
    }
    /* A divisor has one value here, which may be several of its units. */
    const float factor = kind == SFIT_DIVIDE_OF ? fabsf(b.low) : b.unit;
    const float unit = a.unit == 0 || b.unit == 0 ? 0 : sfit_operate(kind, a.unit, factor, 0);
    const bool overflows = unit == EVERY_UNIT && a.unit != EVERY_UNIT && b.unit != EVERY_UNIT;
    return at_corners(kind, a, b, overflows ? 0 : unit);
}

static sfit_values of_extreme(int32_t kind, sfit_values a, sfit_values b) {
    const bool is_min = kind == SFIT_MIN_OF;
    if (is_min ? a.high <= b.low : a.low >= b.high) {
        return a;
    }
    if (is_min ? b.high <= a.low : b.low >= a.high) {
        return b;
    }
    return at_corners(kind, a, b, common_unit(a.unit, b.unit));
}

static sfit_values of_operation(int32_t kind, sfit_values a, sfit_values b, sfit_values c) {
    switch (kind) {
    case SFIT_DETACH_TERM:
    case SFIT_ATTACH_TERM:
        return a;
    case SFIT_ADD_OF:
    case SFIT_SUBTRACT_OF:
        return at_corners(kind, a, b, common_unit(a.unit, b.unit));
    case SFIT_MULTIPLY_OF:
    case SFIT_DIVIDE_OF:
        return of_product(kind, a, b);
    case SFIT_NEGATE_OF:
    case SFIT_RELU_OF:
        return at_corners(kind, a, a, a.unit);
    case SFIT_LESS_OF:
    case SFIT_AT_MOST_OF:
    case SFIT_EQUAL_OF:
    case SFIT_UNEQUAL_OF:
        return (sfit_values){0, 1, 1};
    case SFIT_WHERE_OF:
        return either(b, c);
    case SFIT_MIN_OF:
    case SFIT_MAX_OF:
        return of_extreme(kind, a, b);
    case SFIT_CLAMP_OF:
        return of_extreme(SFIT_MIN_OF, of_extreme(SFIT_MAX_OF, a, b), c);
    case SFIT_ABS_OF:
        return (sfit_values){0, fmaxf(fabsf(a.low), fabsf(a.high)), a.unit};
    case SFIT_SIGN_OF:
    case SFIT_FLOOR_OF:
    case SFIT_CEIL_OF:
    case SFIT_ROUND_OF:
    case SFIT_TRUNC_OF:
        return at_corners(kind, a, a, 1);
    case SFIT_SIGMOID_OF:
        return (sfit_values){0, 1, 0};
    case SFIT_TANH_OF:
        return (sfit_values){-1, 1, 0};
    default:
        return sfit_any_values();
    }
}

static sfit_values of_term(const sfit_term *term, const sfit_values *known,
                           const sfit_values *inputs, const sfit_values *states) {
    if (term->kind == SFIT_CONSTANT_TERM) {
        return isnan(term->value) ? sfit_any_values() : exactly((float)term->value);
    }
    if (term->kind == SFIT_SOURCE_TERM && term->bank == SFIT_BANK_STATE) {
        return states[term->index];
    }
    if (term->kind == SFIT_SOURCE_TERM && term->bank == SFIT_BANK_INPUT && inputs) {
        return inputs[term->index];
    }
    sfit_values operands[3];
    for (int at = 0; at < 3; at++) {
        operands[at] =
            term->operand[at] == SFIT_NO_TERM ? sfit_any_values() : known[term->operand[at]];
    }
    return of_operation(term->kind, operands[0], operands[1], operands[2]);
}

/* A state's values grow from its start with each sweep. One that is still growing when a chain
 * through all states has had the time to settle can be anything. */
bool sfit_terms_range(const sfit_term_system *system, int32_t term, const sfit_values *inputs,
                      const sfit_hooks *hooks, sfit_values *values) {
    sfit_values *known = sfit_allocate(hooks, (size_t)system->count, sizeof *known);
    if (!known) {
        return false;
    }
    sfit_values states[SFIT_FORMULA_STATES] = {{0}};
    for (int32_t at = 0; at < system->states; at++) {
        states[at] = exactly(system->start[at]);
    }
    bool growing = true;
    for (int32_t sweep = 0; growing; sweep++) {
        for (int32_t at = 0; at < system->count; at++) {
            known[at] = of_term(&system->terms[at], known, inputs, states);
        }
        growing = false;
        for (int32_t at = 0; at < system->states; at++) {
            const sfit_values wider = either(states[at], known[system->next[at]]);
            if (wider.low != states[at].low || wider.high != states[at].high ||
                wider.unit != states[at].unit) {
                states[at] = sweep > system->states ? sfit_any_values() : wider;
                growing = true;
            }
        }
    }
    *values = known[term];
    sfit_release(known);
    return true;
}

bool sfit_equations_range(const sfit_equations *equations, int32_t term, const sfit_values *inputs,
                          const sfit_hooks *hooks, sfit_values *values) {
    const sfit_term_system system = {equations->terms, equations->term_count,
                                     equations->value->states, equations->value->start,
                                     equations->next};
    return sfit_terms_range(&system, term, inputs, hooks, values);
}

/* The kernels multiply by the unit and by its inverse, so both must be ordinary floats. */
int32_t sfit_largest_count(sfit_values values) {
    if (!isnormal(values.unit) || !isnormal(1 / values.unit)) {
        return 0;
    }
    const float count = rintf(fmaxf(fabsf(values.low), fabsf(values.high)) / values.unit);
    return count <= LARGEST_COUNT ? (int32_t)count : 0;
}
