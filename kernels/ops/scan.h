/* Recurrence: a neuron whose equations read linear or convolutional maps of its own earlier state.
 *
 * A step cannot begin before the one before has ended everywhere in the frame, so SCAN is no
 * kernel. A back end turns it into a few other ops for each step: see src/device/scan.h. The
 * schedule then has one op, however long the time.
 *
 * SCAN:          is FORMULA, whose last inputs are the maps' `currents`. It also writes those, the
 *                `sources` and the `history`.
 * SCAN_BACKWARD: is FORMULA_BACKWARD. It reads `currents` and `history`, and writes `gradients`.
 *                A weight's gradient is left to one product of those with `sources`. */
#ifndef SFIT_KERNELS_OPS_SCAN_H
#define SFIT_KERNELS_OPS_SCAN_H

#include "kernels/ops/map.h"

#define SFIT_MOST_FEEDBACKS 2

/* What a map is, apart from its tensors. */
typedef struct sfit_feedback_form {
    int32_t state;   /* which it reads */
    bool with_input; /* the first input's channels come before the state's */
    bool convolves;  /* otherwise it is linear */
    sfit_window window;
    int32_t gaps[2];
} sfit_feedback_form;

typedef struct sfit_feedback {
    sfit_feedback_form form;
    sfit_tensor weight, bias; /* as in sfit_conv_args */
    /* These three are [steps][samples], so that a step is contiguous. One step serves for all if
     * nothing will go backward. */
    sfit_tensor sources;   /* any: what the map reads */
    sfit_tensor currents;  /* real: what it gives */
    sfit_tensor gradients; /* real: the currents' */
    sfit_tensor returned;  /* real, one step: room for a source's gradient */
} sfit_feedback;

/* Between one step of a tensor and a map's source, which has only one.
 *
 * RECALL:  y has the channels of x2 at step `x2_step`, if there is an x2, and then those of x at
 *          `step`. An x that has a shape but no data is `start` everywhere.
 * RESTORE: y at `step` += x's channels from `first_channel` on. y may be fp32 in any precision. */
typedef struct sfit_recall_args {
    sfit_map_args map;
    int32_t step, x2_step, first_channel;
    float start;
} sfit_recall_args;

/* CLEAR_DIAGONAL zeroes these elements of y, a linear map's weight or its gradient: those that join
 * a neuron to itself. */
SFIT_INLINE int64_t sfit_diagonal_index(const sfit_tensor *y, int64_t row) {
    return (row + 1) * y->channels - y->samples + row;
}

#endif
