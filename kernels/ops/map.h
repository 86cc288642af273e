/* The arguments of the ops that make y from x, element by element. Those that have constants of
 * their own begin with an sfit_map_args, so `op->map` gives the operands of them all. */
#ifndef SFIT_KERNELS_OPS_MAP_H
#define SFIT_KERNELS_OPS_MAP_H

#include "kernels/tensor.h"

/* With `accumulate`, y += instead (y is then real). Where y is bits or counts, the compiler has
 * chosen its scale so that every result is a whole multiple. */
typedef struct sfit_map_args {
    sfit_tensor x, x2, y; /* any */
    /* Whether the call's window of time lies in x or y: x_step is `at.first_step` if x_is_whole
     * and otherwise 0, and y_step likewise. See sfit_x_step and sfit_y_step. */
    bool x_is_whole, y_is_whole;
} sfit_map_args;

typedef struct sfit_zero_args {
    sfit_map_args map;
    int64_t bytes;
} sfit_zero_args;

/* How IMPORT and EXPORT meet an fp32 side that has one step for the whole of time. */
typedef enum sfit_fold {
    SFIT_FOLD_NONE,
    /* EXPORT sums the steps, afresh when at.first_step is 0. IMPORT feeds them all. */
    SFIT_FOLD_SUM,
    /* EXPORT takes x's last step. IMPORT gives 0 before step at.timesteps - 1. */
    SFIT_FOLD_LAST
} sfit_fold;

/* For what passes between a step and its caller. ENCODE draws as DROPOUT does for each step, with
 * the key sfit_random_key(at.seed, ENCODING, 0). */
typedef struct sfit_port_args {
    sfit_map_args map;
    /* Raw, optional: int32 [samples], each sample's steps in the whole of time. MASK needs it, and
     * IMPORT then gives zeros past a sample's length, whatever x holds. */
    sfit_tensor lengths;
    /* IMPORT, EXPORT and RATE multiply by the gain before they round; 0 counts as 1. No `lengths`
     * come with a fold. IMPORT of an x that has a shape but no data gives zeros. */
    float gain;
    sfit_fold fold;
} sfit_port_args;

/* What one draw keeps or drops. */
typedef enum sfit_dropped {
    SFIT_DROPS_ELEMENTS,
    SFIT_DROPS_CHANNELS, /* by the draws of the frame's first pixel */
    SFIT_DROPS_SAMPLES   /* by the draw of its first element */
} sfit_dropped;

/* See sfit_dropout_draw. The key is sfit_random_key(at.seed, DROPOUT, layer). */
typedef struct sfit_dropout_args {
    sfit_map_args map;
    bool mask_per_step;
    sfit_dropped over;
    uint32_t layer;
    float p, keep_scale;
} sfit_dropout_args;

typedef enum sfit_activation {
    SFIT_LEAKY_RELU, /* ReLU has a slope of 0 */
    SFIT_SIGMOID
} sfit_activation;

typedef struct sfit_activation_args {
    sfit_map_args map;
    sfit_activation function;
    float negative_slope; /* not below 0 */
} sfit_activation_args;

#endif
