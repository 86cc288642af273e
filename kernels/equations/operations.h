/* What a formula's operations compute, and its code run for one neuron, for every back end.
 *
 * The functions that surrogates are made of have no branch and call no library, so that a loop over
 * them vectorises and every device gets the same bits. */
#ifndef SFIT_EQUATIONS_OPERATIONS_H
#define SFIT_EQUATIONS_OPERATIONS_H

#include "kernels/ops/formula.h"

#include <math.h>
#include <string.h>

SFIT_INLINE float sfit_select(bool condition, float yes, float no) {
    return condition ? yes : no;
}

SFIT_INLINE float sfit_truth(bool condition) {
    return sfit_select(condition, 1.0F, 0.0F);
}

/* A NaN on either side comes through, as in PyTorch. */
SFIT_INLINE float sfit_lesser(float a, float b) {
    return sfit_select(isnan(b), b, sfit_select(b < a, b, a));
}

SFIT_INLINE float sfit_greater(float a, float b) {
    return sfit_select(isnan(b), b, sfit_select(b > a, b, a));
}

/* Python's: the result has b's sign. */
SFIT_INLINE float sfit_modulo(float a, float b) {
    const float rest = fmodf(a, b);
    return rest != 0.0F && (rest < 0.0F) != (b < 0.0F) ? rest + b : rest;
}

/* 2^n times Taylor's series of what is left, to two units in the last place. Results below 2e-38
 * are 0, and those above 2e38 infinite. */
SFIT_INLINE float sfit_exp(float x) {
    const float rounder = 12582912.0F; /* a sum with it has a whole number in its low bits */
    const float shifted = x * 1.44269504F + rounder;
    const float n = shifted - rounder;
    const float r = x - n * 0.693359375F + n * 2.12194440e-4F; /* ln 2, in two parts */
    const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    const float series = 1.0F + (r + r * r * (0.5F + r * (1.0F / 6 + r * tail)));
    uint32_t bits = 0;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127U) << 23U;
    float power = 0;
    memcpy(&power, &bits, sizeof power);
    return sfit_select(x < -86.9F, 0.0F, sfit_select(x > 88.3F, INFINITY, series * power));
}

/* Near 0 the difference would cancel, so Lambert's continued fraction takes over. */
SFIT_INLINE float sfit_tanh(float x) {
    const float square = x * x;
    const float near_zero =
        x * ((945.0F + square * (105.0F + square)) / (945.0F + square * (420.0F + square * 15.0F)));
    const float elsewhere = 1.0F - 2.0F / (sfit_exp(2.0F * fabsf(x)) + 1.0F);
    return sfit_select(square < 0.8F, near_zero, copysignf(elsewhere, x));
}

#define SFIT_COMPUTE_OPERATION(name, operands, value)                                              \
    case SFIT_##name##_OF:                                                                         \
        return (value);

SFIT_INLINE float sfit_operate(int operation, float a, float b, float c) {
    switch (operation) {
        SFIT_OPERATIONS(SFIT_COMPUTE_OPERATION)
    default:
        return a;
    }
}

/* Once, before any code runs on these registers. */
SFIT_INLINE void sfit_load_constants(const sfit_formula *f, float *registers) {
    for (int32_t at = 0; at < f->constants; at++) {
        registers[f->constant[at].to] = f->constant[at].value;
    }
}

SFIT_INLINE void sfit_run_code(const sfit_formula *f, sfit_code code, float *registers) {
#ifdef __CUDA_ARCH__
#pragma unroll 1 /* each copy of the loop holds every operation */
#endif
    for (int32_t at = code.begin; at < code.end; at++) {
        const sfit_instruction i = f->code[at];
        registers[i.to] = sfit_operate(i.operation, registers[i.a], registers[i.b], registers[i.c]);
    }
}

/* ---- Broadcasting -------------------------------------------------------------------------- */

/* A neuron at a step. */
typedef struct sfit_spot {
    int64_t sample, step;
    int32_t row, column;
} sfit_spot;

/* The row of a tensor that serves a spot. */
SFIT_INLINE int64_t sfit_row_serving(const sfit_tensor *t, sfit_spot at) {
    const int64_t frame = at.sample * t->steps + (t->steps > 1 ? at.step : 0);
    return (frame * t->height + (t->height > 1 ? at.row : 0)) * t->width +
           (t->width > 1 ? at.column : 0);
}

/* A part of a table, as a tensor of one sample and no data. */
SFIT_INLINE sfit_tensor sfit_part_shape(const sfit_table_part *part) {
    const sfit_tensor t = {NULL,
                           SFIT_F32,
                           1.0F,
                           1,
                           part->extent[SFIT_BY_STEP],
                           part->extent[SFIT_BY_ROW],
                           part->extent[SFIT_BY_COLUMN],
                           part->extent[SFIT_BY_CHANNEL]};
    return t;
}

/* ---- The tables ---------------------------------------------------------------------------- */

/* The element of a parameter's tensor that serves element `index` of a part of a table, which
 * varies wherever the parameter does. */
SFIT_INLINE int64_t sfit_parameter_element(const sfit_formula_parameter *parameter,
                                           const sfit_table_part *part, int64_t index) {
    int32_t left = (int32_t)index; /* no part is larger than a parameter */
    int64_t element = 0;
    for (int axis = SFIT_FORMULA_AXES - 1; axis >= 0; axis--) {
        const int32_t extent = part->extent[axis];
        const int32_t own = parameter->part.extent[axis];
        if (own > 1) {
            element += (int64_t)(left % extent / (extent / own)) * parameter->stride[axis];
        }
        left /= extent;
    }
    return element;
}

/* FORMULA_TABLE for one element of one coefficient. `registers` hold the constants. */
SFIT_INLINE void sfit_fill_coefficient(const sfit_formula *f, const sfit_table_args *args,
                                       const sfit_coefficient *coefficient, int64_t index,
                                       float *registers) {
    for (int32_t at = 0; at < f->parameters; at++) {
        if (coefficient->parameters >> at & 1U) {
            const int64_t element =
                sfit_parameter_element(&f->parameter[at], &coefficient->part, index);
            registers[f->bank[SFIT_BANK_D_PARAMETER] + at] =
                ((const float *)args->parameters[at].data)[element];
        }
    }
    sfit_run_code(f, coefficient->code, registers);
    ((float *)args->table.data)[coefficient->part.offset + index] = registers[coefficient->to];
}

/* FORMULA_GRADIENTS for one element of one parameter's part of the table. */
SFIT_INLINE void sfit_deliver_gradient(const sfit_formula_parameter *parameter, const double *table,
                                       float *gradient, int64_t index) {
    gradient += sfit_parameter_element(parameter, &parameter->part, index);
    *gradient = (float)((double)*gradient + table[parameter->part.offset + index]);
}

#endif
