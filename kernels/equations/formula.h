/* A formula is a layer's equations after compiling: straight-line code over numbered registers,
 * each of which holds one float for each neuron. It is plain data, so a GPU can be given a copy.
 *
 * `step` takes a neuron through one timestep:
 *
 *     INPUT, STATE, TIME                          ->  NEXT, OUTPUT, FIRED
 *
 * `back` makes again what it needs of that step from the same sources, and takes the gradients
 * through it:
 *
 *     the same, and D_NEXT, D_OUTPUT, D_FIRED     ->  D_INPUT, D_STATE, D_PARAMETER
 *
 * Both also read constants and coefficients. A coefficient is a value that depends on parameters
 * alone, so it is worked out once, into a table, and not for each sample and step. Code never
 * writes a source, and writes each result. */
#ifndef SFIT_EQUATIONS_FORMULA_H
#define SFIT_EQUATIONS_FORMULA_H

#include "kernels/tensor.h"

enum {
    SFIT_FORMULA_INPUTS = 4,
    SFIT_FORMULA_STATES = 16,
    SFIT_FORMULA_PARAMETERS = 24,
    SFIT_FORMULA_COEFFICIENTS = 64,
    SFIT_FORMULA_CONSTANTS = 96,
    SFIT_FORMULA_REGISTERS = 208, /* a GPU thread's default stack holds these */
    SFIT_FORMULA_INSTRUCTIONS = 2048
};

/* X(name, operands, value), in terms of the floats a, b and c. See operations.h. */
#define SFIT_OPERATIONS(X)                                                                         \
    X(COPY, 1, a)                                                                                  \
    X(ADD, 2, a + b)                                                                               \
    X(SUBTRACT, 2, a - b)                                                                          \
    X(MULTIPLY, 2, (a * b))                                                                        \
    X(DIVIDE, 2, a / b)                                                                            \
    X(NEGATE, 1, -a)                                                                               \
    X(PRODUCT_PLUS, 3, (a * b) + c)                                                                \
    X(PRODUCT_MINUS, 3, (a * b) - c)                                                               \
    X(MINUS_PRODUCT, 3, c - (a * b))                                                               \
    X(LESS, 2, sfit_truth(a < b))                                                                  \
    X(AT_MOST, 2, sfit_truth(a <= b))                                                              \
    X(EQUAL, 2, sfit_truth(a == b))                                                                \
    X(UNEQUAL, 2, sfit_truth(a != b))                                                              \
    X(WHERE, 3, sfit_select(a != 0.0F, b, c))                                                      \
    X(MIN, 2, sfit_lesser(a, b))                                                                   \
    X(MAX, 2, sfit_greater(a, b))                                                                  \
    X(CLAMP, 3, sfit_lesser(sfit_greater(a, b), c))                                                \
    X(RELU, 1, sfit_greater(a, 0.0F))                                                              \
    X(ABS, 1, fabsf(a))                                                                            \
    X(SIGN, 1, sfit_truth(a > 0.0F) - sfit_truth(a < 0.0F))                                        \
    X(FLOOR, 1, floorf(a))                                                                         \
    X(CEIL, 1, ceilf(a))                                                                           \
    X(ROUND, 1, rintf(a))                                                                          \
    X(TRUNC, 1, truncf(a))                                                                         \
    X(SQRT, 1, sqrtf(a))                                                                           \
    X(EXP, 1, sfit_exp(a))                                                                         \
    X(SIGMOID, 1, 1.0F / (1.0F + sfit_exp(-a)))                                                    \
    X(TANH, 1, sfit_tanh(a))                                                                       \
    SFIT_LIBRARY_OPERATIONS(X)

/* The C library computes these, one float at a time. */
#define SFIT_LIBRARY_OPERATIONS(X)                                                                 \
    X(POWER, 2, powf(a, b))                                                                        \
    X(MODULO, 2, sfit_modulo(a, b))                                                                \
    X(EXPM1, 1, expm1f(a))                                                                         \
    X(LOG, 1, logf(a))                                                                             \
    X(LOG1P, 1, log1pf(a))                                                                         \
    X(SIN, 1, sinf(a))                                                                             \
    X(COS, 1, cosf(a))                                                                             \
    X(TAN, 1, tanf(a))                                                                             \
    X(ATAN, 1, atanf(a))                                                                           \
    X(SINH, 1, sinhf(a))                                                                           \
    X(COSH, 1, coshf(a))                                                                           \
    X(ERF, 1, erff(a))

#define SFIT_NAME_OPERATION(name, operands, value) SFIT_##name##_OF,
typedef enum sfit_operation {
    SFIT_OPERATIONS(SFIT_NAME_OPERATION) SFIT_OPERATION_COUNT
} sfit_operation;

/* Register `to` gets the operation of registers a, b and c. Those that it does not need repeat a.
 */
typedef struct __attribute__((aligned(8))) sfit_instruction {
    uint8_t operation, to, a, b, c;
} sfit_instruction;

typedef struct sfit_code {
    int32_t begin, end; /* among the formula's instructions */
} sfit_code;

/* Runs of registers: one for each input, state or parameter, and otherwise one in all. */
typedef enum sfit_bank {
    SFIT_BANK_STATE,
    SFIT_BANK_NEXT,
    SFIT_BANK_D_NEXT,
    SFIT_BANK_D_STATE,
    SFIT_BANK_TIME, /* the step's index in the whole of time */
    SFIT_BANK_INPUT,
    SFIT_BANK_D_INPUT,
    SFIT_BANK_OUTPUT,
    SFIT_BANK_D_OUTPUT,
    /* How many spikes the output stands for. Where that is the output itself, or nothing fires,
     * these two are the registers of the two before. */
    SFIT_BANK_FIRED,
    SFIT_BANK_D_FIRED,
    SFIT_BANK_D_PARAMETER, /* a coefficient's code finds the parameters themselves here */
    SFIT_BANKS
} sfit_bank;

/* The axes along which a parameter can vary, in the order in which the tables store them. An extent
 * is 1 or the layer's own, or a number of heads that share its channels. */
typedef enum sfit_formula_axis {
    SFIT_BY_STEP,
    SFIT_BY_ROW,
    SFIT_BY_COLUMN,
    SFIT_BY_CHANNEL,
    SFIT_FORMULA_AXES
} sfit_formula_axis;

/* A dense part of a table. */
typedef struct sfit_table_part {
    int64_t offset; /* in elements */
    int32_t extent[SFIT_FORMULA_AXES];
} sfit_table_part;

typedef struct sfit_coefficient {
    sfit_table_part part; /* of the table of coefficients */
    sfit_code code;
    int32_t to;          /* its register */
    uint32_t parameters; /* bit i: it depends on parameter i */
} sfit_coefficient;

typedef struct sfit_formula_parameter {
    sfit_table_part part;              /* of the table of gradients, if it `learns` */
    int32_t stride[SFIT_FORMULA_AXES]; /* in its own tensor */
    bool learns;                       /* `back` gives it a gradient */
} sfit_formula_parameter;

typedef struct sfit_formula_constant {
    float value;
    int32_t to;
} sfit_formula_constant;

typedef struct sfit_formula {
    int32_t inputs, states, parameters, coefficients, constants, registers, instructions;
    int32_t bank[SFIT_BANKS]; /* the first register of each */
    sfit_code step, back;
    /* Bit i: `step` reads input i, or `back` does. `back_replays` if it reads a state. */
    uint32_t step_reads, back_reads;
    bool back_replays, reads_time;
    int64_t table_floats, gradient_sums; /* the two tables' elements */
    /* A start that is no constant is part of the code, which keeps a state of its own to know the
     * first step by. */
    float start[SFIT_FORMULA_STATES];
    sfit_formula_constant constant[SFIT_FORMULA_CONSTANTS];
    sfit_formula_parameter parameter[SFIT_FORMULA_PARAMETERS];
    sfit_coefficient coefficient[SFIT_FORMULA_COEFFICIENTS];
    sfit_instruction code[SFIT_FORMULA_INSTRUCTIONS]; /* only `instructions` of them are stored */
} sfit_formula;

SFIT_INLINE int64_t sfit_formula_bytes(const sfit_formula *f) {
    return (int64_t)(offsetof(sfit_formula, code) + (size_t)f->instructions * sizeof *f->code);
}

/* The buffer of coefficients ends with room for a device's copy of the formula. */
SFIT_INLINE int64_t sfit_formula_copy_offset(const sfit_formula *f) {
    return sfit_ceil_to(f->table_floats * (int64_t)sizeof(float), 16);
}

SFIT_INLINE int64_t sfit_formula_table_bytes(const sfit_formula *f) {
    return sfit_formula_copy_offset(f) + sfit_formula_bytes(f);
}

SFIT_INLINE int64_t sfit_part_elements(const sfit_table_part *part) {
    return (int64_t)part->extent[0] * part->extent[1] * part->extent[2] * part->extent[3];
}

#endif
