/* The functions that equations can call. */
#include "base/error.h"
#include "base/suggestion.h"
#include "equations/parser.h"

#include <math.h>
#include <string.h>

typedef int32_t composer(sfit_terms *terms, const int32_t *arguments, int32_t count);

static int32_t gradient(sfit_terms *terms, const int32_t *arguments, int32_t count) {
    int32_t value = sfit_unary(terms, SFIT_DETACH_TERM, arguments[0]);
    for (int32_t at = 1; at + 1 < count; at += 2) {
        value = sfit_ternary(terms, SFIT_ATTACH_TERM, value, arguments[at], arguments[at + 1]);
    }
    return value;
}

/* The default slope is that of arctan(pi * u) / pi. */
static int32_t spike(sfit_terms *terms, const int32_t *arguments, int32_t count) {
    const int32_t u = arguments[0];
    int32_t parts[3] = {sfit_binary(terms, SFIT_AT_MOST_OF, sfit_constant(terms, 0), u), u, 0};
    if (count == 2) {
        parts[2] = arguments[1];
    } else {
        const int32_t one = sfit_constant(terms, 1);
        const int32_t angle = sfit_binary(terms, SFIT_MULTIPLY_OF, sfit_constant(terms, M_PI), u);
        const int32_t square = sfit_binary(terms, SFIT_MULTIPLY_OF, angle, angle);
        parts[2] =
            sfit_binary(terms, SFIT_DIVIDE_OF, one, sfit_binary(terms, SFIT_ADD_OF, one, square));
    }
    return gradient(terms, parts, 3);
}

static int32_t rsqrt(sfit_terms *terms, const int32_t *arguments, int32_t count) {
    (void)count;
    return sfit_binary(terms, SFIT_POWER_OF, arguments[0], sfit_constant(terms, -0.5));
}

/* Beyond 20 it is its argument, as in PyTorch. */
static int32_t softplus(sfit_terms *terms, const int32_t *arguments, int32_t count) {
    (void)count;
    const int32_t x = arguments[0];
    const int32_t large = sfit_binary(terms, SFIT_LESS_OF, sfit_constant(terms, 20), x);
    const int32_t curve = sfit_unary(terms, SFIT_LOG1P_OF, sfit_unary(terms, SFIT_EXP_OF, x));
    const int32_t parts[] = {sfit_ternary(terms, SFIT_WHERE_OF, large, x, curve), x,
                             sfit_unary(terms, SFIT_SIGMOID_OF, x)};
    return gradient(terms, parts, 3);
}

typedef struct function {
    const char *name, *arguments;
    int32_t least, most;
    int32_t kind;      /* of the one term that it is, */
    composer *compose; /* unless it is made of several */
} function;

#define OF_ONE(name, kind)                                                                         \
    { name, "x", 1, 1, kind, NULL }

static const function FUNCTIONS[] = {
    {"spike", "u) or spike(u, slope", 1, 2, 0, spike},
    {"gradient", "value, x, slope), with up to 16 pairs (x, slope", 3, SFIT_MOST_ARGUMENTS, 0,
     gradient},
    {"where", "condition, a, b", 3, 3, SFIT_WHERE_OF, NULL},
    {"clamp", "x, low, high", 3, 3, SFIT_CLAMP_OF, NULL},
    {"min", "a, b", 2, 2, SFIT_MIN_OF, NULL},
    {"max", "a, b", 2, 2, SFIT_MAX_OF, NULL},
    {"rsqrt", "x", 1, 1, 0, rsqrt},
    {"softplus", "x", 1, 1, 0, softplus},
    OF_ONE("detach", SFIT_DETACH_TERM),
    OF_ONE("abs", SFIT_ABS_OF),
    OF_ONE("sign", SFIT_SIGN_OF),
    OF_ONE("floor", SFIT_FLOOR_OF),
    OF_ONE("ceil", SFIT_CEIL_OF),
    OF_ONE("round", SFIT_ROUND_OF),
    OF_ONE("trunc", SFIT_TRUNC_OF),
    OF_ONE("sqrt", SFIT_SQRT_OF),
    OF_ONE("exp", SFIT_EXP_OF),
    OF_ONE("expm1", SFIT_EXPM1_OF),
    OF_ONE("log", SFIT_LOG_OF),
    OF_ONE("log1p", SFIT_LOG1P_OF),
    OF_ONE("sin", SFIT_SIN_OF),
    OF_ONE("cos", SFIT_COS_OF),
    OF_ONE("tan", SFIT_TAN_OF),
    OF_ONE("atan", SFIT_ATAN_OF),
    OF_ONE("sinh", SFIT_SINH_OF),
    OF_ONE("cosh", SFIT_COSH_OF),
    OF_ONE("tanh", SFIT_TANH_OF),
    OF_ONE("erf", SFIT_ERF_OF),
    OF_ONE("sigmoid", SFIT_SIGMOID_OF),
    OF_ONE("relu", SFIT_RELU_OF),
};

#define FUNCTION_COUNT (sizeof FUNCTIONS / sizeof *FUNCTIONS)

static const function *find(const char *name) {
    for (size_t at = 0; at < FUNCTION_COUNT; at++) {
        if (strcmp(FUNCTIONS[at].name, name) == 0) {
            return &FUNCTIONS[at];
        }
    }
    return NULL;
}

bool sfit_is_function(const char *name) {
    return find(name) != NULL;
}

sfit_status sfit_call_function(sfit_terms *terms, const char *name, const int32_t *arguments,
                               int32_t count, int32_t *result, sfit_error *error) {
    const function *f = find(name);
    if (!f) {
        sfit_suggestion nearest = {.wanted = name};
        for (size_t at = 0; at < FUNCTION_COUNT; at++) {
            sfit_suggestion_offer(&nearest, FUNCTIONS[at].name);
        }
        return SFIT_FAIL(error, SFIT_INVALID, "there is no function \"%s\"%s", name,
                         sfit_suggestion_ask(&nearest, "; docs/equations.md lists them").text);
    }
    if (count < f->least || count > f->most || (f->compose == gradient && count % 2 == 0)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s is given %d argument%s; write %s(%s)", name,
                         count, count == 1 ? "" : "s", name, f->arguments);
    }
    *result = f->compose ? f->compose(terms, arguments, count)
                         : sfit_ternary(terms, f->kind, arguments[0],
                                        count > 1 ? arguments[1] : SFIT_NO_TERM,
                                        count > 2 ? arguments[2] : SFIT_NO_TERM);
    return SFIT_OK;
}
