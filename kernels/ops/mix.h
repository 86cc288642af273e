/* Weighted sums over timesteps, as in the parallel spiking neurons (Fang et al., 2023). */
#ifndef SFIT_KERNELS_OPS_MIX_H
#define SFIT_KERNELS_OPS_MIX_H

#include "kernels/tensor.h"

typedef struct sfit_mixing {
    int32_t band; /* step t reads this many steps, ending with itself; 0: it reads all */
    bool sliding; /* the weight is [band], oldest step first, and the bias is one float */
} sfit_mixing;

/* With t and u counted in the whole of time, the weight being [at.timesteps][at.timesteps]:
 *
 * MIX:          y[t] (real) = bias[t] + the sum of weight[t][u] * x[u].
 * MIX_BACKWARD: y is the output's gradient. dx (real, optional) is written or, with `accumulate`,
 *               added to. The two parameters' gradients are always added to.
 *
 * Without a band x is the whole of time. With one it may be a chunk, and the steps before it are
 * the state. Steps past a sample's length count as zeros, and get no gradient. With `truncate` W,
 * no gradient passes between steps that lie in different windows of W. */
typedef struct sfit_mix_args {
    sfit_tensor x, y, dx;
    sfit_tensor weight;                               /* raw: floats */
    sfit_tensor bias, weight_gradient, bias_gradient; /* likewise, and optional */
    sfit_tensor lengths;                              /* optional, as in sfit_port_args */
    /* Each float [samples][band - 1][a frame], optional. */
    sfit_tensor state_in;  /* x at the steps before the first; absent: zeros */
    sfit_tensor state_out; /* likewise after the last; may be state_in itself */
    sfit_tensor carry;     /* state_out's gradient; MIX_BACKWARD leaves state_in's */
    sfit_mixing how;
    int64_t truncate; /* 0: never */
} sfit_mix_args;

#endif
