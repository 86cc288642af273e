/* Which pixels a pool's windows cover along one axis, for every back end. */
#ifndef SFIT_EQUATIONS_POOL_H
#define SFIT_EQUATIONS_POOL_H

#include "kernels/op.h"

typedef struct sfit_pool_span {
    int32_t begin, end;
} sfit_pool_span;

SFIT_INLINE sfit_pool_span sfit_pool_span_within(int64_t begin, int64_t end, int64_t size) {
    const sfit_pool_span span = {(int32_t)sfit_max(begin, 0), (int32_t)sfit_min(end, size)};
    return span;
}

SFIT_INLINE int32_t sfit_extent(const sfit_tensor *t, int axis) {
    return axis == 0 ? t->height : t->width;
}

/* The inputs under an output's window, without the padding. `x` has the input's shape. */
SFIT_INLINE sfit_pool_span sfit_pool_inputs(const sfit_pool_args *a, const sfit_tensor *x, int axis,
                                            int64_t output) {
    const int64_t inputs = sfit_extent(x, axis);
    if (a->adaptive) {
        const int64_t outputs = sfit_extent(&a->y, axis);
        return sfit_pool_span_within(output * inputs / outputs,
                                     sfit_ceil_div((output + 1) * inputs, outputs), inputs);
    }
    const int64_t begin = output * a->window.stride[axis] - a->window.padding[axis];
    return sfit_pool_span_within(begin, begin + a->window.size[axis], inputs);
}

/* The outputs whose windows cover any of `count` pixels of dx. */
SFIT_INLINE sfit_pool_span sfit_pool_outputs(const sfit_pool_args *a, int axis, int32_t input,
                                             int32_t count) {
    const int64_t outputs = sfit_extent(&a->y, axis);
    if (a->adaptive) {
        const int64_t inputs = sfit_extent(&a->dx, axis);
        return sfit_pool_span_within(input * outputs / inputs,
                                     sfit_ceil_div((input + count) * outputs, inputs), outputs);
    }
    const int32_t padded = input + a->window.padding[axis];
    const int32_t size = a->window.size[axis];
    const int32_t stride = a->window.stride[axis];
    return sfit_pool_span_within(padded < size ? 0 : (padded - size) / stride + 1,
                                 (padded + count - 1) / stride + 1, outputs);
}

/* What the average of a window divides by, if it covers so many rows and columns. */
SFIT_INLINE float sfit_pool_area(const sfit_pool_args *a, int64_t rows, int64_t columns) {
    return a->adaptive ? (float)rows * (float)columns
                       : (float)a->window.size[0] * (float)a->window.size[1];
}

#endif
