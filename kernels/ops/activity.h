/* The arguments of the ops that are about how much a network fires. */
#ifndef SFIT_KERNELS_OPS_ACTIVITY_H
#define SFIT_KERNELS_OPS_ACTIVITY_H

#include "kernels/tensor.h"

typedef struct sfit_traffic {
    uint64_t met;    /* pairs of a weight and an input that is not 0 */
    uint64_t graded; /* inputs that are none of 0, 1 and -1, and so need a multiplication */
} sfit_traffic;

/* ACTIVITY: adds to `traffic` what x (any) does to a layer of weights. An input meets `fan` weights
 * for each tap of the window that joins it to a pixel of the output; padding meets none. A linear
 * layer has a window of one pixel. Steps past a sample's length count for nothing. */
typedef struct sfit_activity_args {
    sfit_tensor x;
    sfit_tensor lengths; /* optional, as in sfit_map_args */
    sfit_tensor traffic; /* raw: sfit_traffic */
    sfit_window window;
    int32_t gaps[2];   /* as in sfit_conv_args */
    int32_t output[2]; /* height and width */
    bool transposed;   /* the window slides over the output, and not over x */
    bool steps_first;  /* x is [steps][samples], as a scan's sources are */
    int64_t fan;
} sfit_activity_args;

/* A penalty on a firing rate r: weight * r or, with a target, weight * (r - target)^2. */
typedef struct sfit_penalty {
    double weight, target;
    bool has_target;
} sfit_penalty;

/* PENALTY: each of `gradients` = the penalty's slope at that rate * `share` * the loss scale. */
typedef struct sfit_penalty_args {
    sfit_tensor rates;     /* raw: float [gradients' channels]; only with a target */
    sfit_tensor gradients; /* raw: float [channels] */
    sfit_tensor control;   /* raw: sfit_control */
    sfit_penalty penalty;
    double share;
} sfit_penalty_args;

#endif
