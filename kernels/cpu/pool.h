/* What the pools of pool.c share with the quicker maxima of peaks.c. */
#ifndef SFIT_KERNELS_CPU_POOL_H
#define SFIT_KERNELS_CPU_POOL_H

#include "kernels/cpu/variant.h"

/* The inputs under an output's window, without the padding. */
static inline sfit_range inputs_of(const sfit_window *window, int axis, int64_t output,
                                   int64_t size) {
    const int64_t begin = output * window->stride[axis] - window->padding[axis];
    return (sfit_range){sfit_max(begin, 0), sfit_min(begin + window->size[axis], size)};
}

/* The outputs whose windows cover any of `count` inputs. */
static inline sfit_range outputs_of(const sfit_window *window, int axis, int64_t input,
                                    int64_t count, int64_t size) {
    const int64_t padded = input + window->padding[axis];
    const int64_t earliest = sfit_max(padded - window->size[axis] + 1, 0);
    return (sfit_range){sfit_ceil_div(earliest, window->stride[axis]),
                        sfit_min((padded + count - 1) / window->stride[axis] + 1, size)};
}

/* A maximum of reals, and the gradient of one that has left its winners. */
sfit_kernel VARIANT(find_peaks), VARIANT(spread_peaks);

#endif
