/* Equations as a graph. A term is an operation on earlier terms, and is named by its index. Making
 * a term folds constants, drops what changes nothing and finds an equal one, so each value exists
 * once however often it is written. */
#ifndef SFIT_EQUATIONS_TERMS_H
#define SFIT_EQUATIONS_TERMS_H

#include "kernels/equations/formula.h"

#define SFIT_MOST_TERMS 8192
#define SFIT_NO_TERM (-1)

/* The kinds of term beside the sfit_operation ones. */
enum {
    SFIT_CONSTANT_TERM = SFIT_OPERATION_COUNT,
    SFIT_SOURCE_TERM,    /* a register that the kernel fills */
    SFIT_PARAMETER_TERM, /* a tensor's element */
    SFIT_DETACH_TERM,    /* its operand, with no gradient */
    /* Its first operand. The second also gets the gradient, times the third. */
    SFIT_ATTACH_TERM
};

typedef struct sfit_term {
    int32_t kind;
    int32_t operand[3]; /* SFIT_NO_TERM for those that it lacks */
    sfit_bank bank;     /* a source's */
    int32_t index;      /* in its bank, or among the parameters */
    double value;       /* a constant's; they fold in double, as Python's numbers do */
    int32_t plain;      /* the same value with no DETACH or ATTACH in it */
    int32_t next_alike; /* in its hash bucket */
} sfit_term;

#define SFIT_TERM_BUCKETS 1024

/* Start from zeros and sfit_terms_begin. When it is full, every new term is 0 and `full` is set. */
typedef struct sfit_terms {
    int32_t count;
    bool full;
    int32_t buckets[SFIT_TERM_BUCKETS];
    sfit_term at[SFIT_MOST_TERMS];
} sfit_terms;

void sfit_terms_begin(sfit_terms *terms);

int32_t sfit_constant(sfit_terms *terms, double value);
int32_t sfit_source(sfit_terms *terms, sfit_bank bank, int32_t index);
int32_t sfit_parameter(sfit_terms *terms, int32_t index);
int32_t sfit_ternary(sfit_terms *terms, int32_t kind, int32_t a, int32_t b, int32_t c);

static inline int32_t sfit_binary(sfit_terms *terms, int32_t kind, int32_t a, int32_t b) {
    return sfit_ternary(terms, kind, a, b, SFIT_NO_TERM);
}

static inline int32_t sfit_unary(sfit_terms *terms, int32_t kind, int32_t a) {
    return sfit_ternary(terms, kind, a, SFIT_NO_TERM, SFIT_NO_TERM);
}

static inline bool sfit_is_constant(const sfit_terms *terms, int32_t term) {
    return terms->at[term].kind == SFIT_CONSTANT_TERM;
}

static inline bool sfit_is_number(const sfit_terms *terms, int32_t term, double value) {
    return sfit_is_constant(terms, term) && terms->at[term].value == value;
}

#endif
