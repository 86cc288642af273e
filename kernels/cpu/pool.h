/* What the pools of pool.c share with the quicker maxima of peaks.c. */
#ifndef SFIT_KERNELS_CPU_POOL_H
#define SFIT_KERNELS_CPU_POOL_H

#include "kernels/cpu/variant.h"
#include "kernels/equations/pool.h"

static inline sfit_range inputs_of(const sfit_pool_args *a, const sfit_tensor *x, int axis,
                                   int64_t output) {
    const sfit_pool_span span = sfit_pool_inputs(a, x, axis, output);
    return (sfit_range){span.begin, span.end};
}

static inline sfit_range outputs_of(const sfit_pool_args *a, int axis, int32_t input,
                                    int32_t count) {
    const sfit_pool_span span = sfit_pool_outputs(a, axis, input, count);
    return (sfit_range){span.begin, span.end};
}

/* A maximum of reals, and the gradient of one that has left its winners. */
sfit_kernel VARIANT(find_peaks), VARIANT(spread_peaks);

#endif
