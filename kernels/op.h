/* The ops that a schedule is made of: the contract between the compiler and every back end.
 *
 * An op is a value: its kind, its constants and its operands as they are for one call. Every
 * operand is an sfit_tensor, which lets the executor bind them all alike; those marked "raw" use
 * only `data`, with the layout given here. "Real" operands have the plan's precision (fp32, fp16
 * or bf16), "any" operands may also be bits or counts, and gradients of activations are real.
 * Weights, their gradients, membranes and statistics are always fp32.
 *
 * An operand is aligned to gcd(16, its row's bytes) at least. Two kinds need only a float's 4
 * bytes, so they can lie anywhere in a caller's memory: the fp32 operands of IMPORT, EXPORT and
 * COPY, which are quicker at 16, and raw operands that are one float, or one for each channel.
 * On the CPU the same goes for a linear op's weights.
 *
 * When an op is costed or prepared, its operands have their largest extents and any operand that
 * it will be given has non-zero `channels`. When it runs, `samples` and `steps` may be smaller.
 * The same op on the same extents and values must give the same bits: replay depends on it.
 * Operands never overlap unless an op says so. */
#ifndef SFIT_KERNELS_OP_H
#define SFIT_KERNELS_OP_H

#include "kernels/equations/neuron.h"
#include "kernels/equations/optimizer.h"
#include "kernels/ops/activity.h"
#include "kernels/ops/axes.h"
#include "kernels/ops/formula.h"
#include "kernels/ops/frame_norm.h"
#include "kernels/ops/map.h"
#include "kernels/ops/matmul.h"
#include "kernels/ops/mix.h"
#include "kernels/ops/scan.h"
#include "kernels/tensor.h"

typedef enum sfit_op_kind {
    SFIT_OP_ZERO, /* sfit_zero_args: y, raw, becomes `bytes` zero bytes */

    /* sfit_map_args. COPY keeps the storage and scale, or makes reals of fp32, bits or counts.
     * Whatever the plan's precision, it also works between two fp32 tensors. */
    SFIT_OP_COPY,          /* min(x.steps - x_step, y.steps - y_step) steps */
    SFIT_OP_REPEAT,        /* x has one step, and every step of y gets it */
    SFIT_OP_SUM_TIME,      /* y has one step: the sum of x's */
    SFIT_OP_ADD,           /* y = x + x2 */
    SFIT_OP_RESHAPE,       /* the same elements in C, H, W order, under y's shape */
    SFIT_OP_BIAS,          /* in place: y (real) += x, which is raw: float [y's channels] */
    SFIT_OP_BIAS_GRADIENT, /* y, raw: float [x's channels], gets the sum of x's (real) rows */

    /* sfit_port_args. IMPORT and EXPORT also work between two fp32 tensors. */
    SFIT_OP_IMPORT, /* x: fp32 [samples][x.steps][C][H][W]; y gets steps from `x_step` on */
    SFIT_OP_EXPORT, /* y: fp32 [samples][y.steps][C][H][W]; x goes to steps from `y_step` on */
    SFIT_OP_ENCODE, /* x as for IMPORT, with one step; y (bits) fires where a draw is below x */
    SFIT_OP_MASK,   /* in place: y's (real) frames at steps past a sample's length become 0 */
    SFIT_OP_RATE,   /* both raw: y (a float) = gain * x (a cell's `fired`) */

    SFIT_OP_DROPOUT, /* sfit_dropout_args: y = kept ? x * keep_scale : 0; its own backward */

    /* sfit_activation_args */
    SFIT_OP_ACTIVATE,          /* y (real) = f(x) */
    SFIT_OP_ACTIVATE_BACKWARD, /* y (real) = x * f', where x2 is the value that f gave */

    SFIT_OP_FRAME_NORM, /* sfit_frame_norm_args */
    SFIT_OP_FRAME_NORM_BACKWARD,

    SFIT_OP_MIX, /* sfit_mix_args */
    SFIT_OP_MIX_BACKWARD,

    SFIT_OP_UPSAMPLE, /* sfit_upsample_args */
    SFIT_OP_UPSAMPLE_BACKWARD,

    SFIT_OP_POOL, /* sfit_pool_args */
    SFIT_OP_POOL_BACKWARD,

    SFIT_OP_PLACE,   /* sfit_place_args */
    SFIT_OP_PERMUTE, /* sfit_permute_args */
    SFIT_OP_REDUCE,  /* sfit_reduce_args */
    SFIT_OP_REDUCE_BACKWARD,
    SFIT_OP_MATMUL, /* sfit_matmul_args */

    SFIT_OP_CONV, /* sfit_conv_args */
    SFIT_OP_CONV_INPUT_GRADIENT,
    SFIT_OP_CONV_WEIGHT_GRADIENT,
    SFIT_OP_LINEAR, /* sfit_conv_args, with height and width 1 and no window */
    SFIT_OP_LINEAR_INPUT_GRADIENT,
    SFIT_OP_LINEAR_WEIGHT_GRADIENT,

    SFIT_OP_NORM_SUMS, /* sfit_norm_args */
    SFIT_OP_NORM_STATISTICS,
    SFIT_OP_NORM_GRADIENTS,

    SFIT_OP_CELL, /* sfit_cell_args */
    SFIT_OP_CELL_SUMS,
    SFIT_OP_CELL_BACKWARD,

    SFIT_OP_FORMULA, /* sfit_cell_args, as ops/formula.h says */
    SFIT_OP_FORMULA_SUMS,
    SFIT_OP_FORMULA_BACKWARD,
    SFIT_OP_FORMULA_TABLE, /* sfit_table_args */
    SFIT_OP_FORMULA_GRADIENTS,
    SFIT_OP_FORMULA_GATHER, /* sfit_map_args */

    SFIT_OP_SCAN, /* sfit_scan_args */
    SFIT_OP_SCAN_BACKWARD,
    SFIT_OP_RECALL, /* sfit_recall_args */
    SFIT_OP_RESTORE,
    SFIT_OP_CLEAR_DIAGONAL, /* sfit_map_args */

    SFIT_OP_LOSS_GATHER, /* sfit_loss_args */
    SFIT_OP_LOSS,
    SFIT_OP_LOSS_BACKWARD,
    SFIT_OP_PENALTY,  /* sfit_penalty_args */
    SFIT_OP_ACTIVITY, /* sfit_activity_args */

    SFIT_OP_SQUARES, /* sfit_update_args */
    SFIT_OP_CONTROL,
    SFIT_OP_UPDATE,

    SFIT_OP_KINDS
} sfit_op_kind;

/* As torch.nn.Upsample with a scale factor. Forward: x (any) to y, which is real or, if nearest,
 * may have x's storage. Backward: y is the output's gradient, and x (real) is written or, with
 * `accumulate`, added to. */
typedef struct sfit_resampling {
    double scale[2]; /* above 0; y's size is floor(x's * scale) */
    bool bilinear, align_corners;
} sfit_resampling;

typedef struct sfit_upsample_args {
    sfit_tensor x, y;
    sfit_resampling how;
} sfit_upsample_args;

typedef enum sfit_pooling {
    SFIT_POOL_NONE,
    SFIT_POOL_MAX,    /* padding never wins; the gradient goes to the first maximum in row order */
    SFIT_POOL_AVERAGE /* padding counts in the divisor */
} sfit_pooling;

/* Any window. Forward: x to y. Backward: y is the output's gradient, and dx is written or, with
 * `accumulate`, added to; x is given for max pooling only.
 *
 * A maximum of reals may leave `winners`, which the backward pass then reads in place of x. Each is
 * a place in the window, in row order, with the padding counted.
 *
 * A norm rises or falls with its input, so a maximum that follows it can be taken before it, and
 * the norm applied to the winners alone. POOL is then given the norm's `gamma`, and y gets the x
 * whose product with gamma is largest. With batch statistics every x also has a gradient through
 * them: POOL_BACKWARD adds that if it is given `sums`, with `winners`, x and the norm's other
 * operands. y must then be a CELL_BACKWARD's dz for constant statistics. dx may be x itself. */
#define SFIT_MOST_PLACES 255 /* in a window with winners */

typedef struct sfit_pool_args {
    sfit_tensor x, y, dx;
    sfit_tensor winners;                        /* optional: counts, with y's shape */
    sfit_tensor statistics, sums, gamma, alive; /* optional, as in sfit_cell_args */
    bool per_step;
    sfit_pooling pooling;
    sfit_window window;
    /* Along each axis, output i of m covers the n inputs from floor(i n / m) to before
     * ceil((i + 1) n / m), and an average divides by what it covers. `window.size` is the most. */
    bool adaptive;
} sfit_pool_args;

/* Forward:         y (real) = x (any) * weight + bias.
 * Input gradient:  x (real) = or, with `accumulate`, += the gradient from y's gradient in y.
 * Weight gradient: weight and bias = or += their gradients, from x and y's gradient in y.
 *
 * `weight` is [out][window height][window width][in / groups]: samples = out, and channels says
 * how many groups there are. A linear op has one group, and may cover a tile of rows:
 * `weight.samples` of them, for y's channels from `at.first_row` on. `weight` and `bias` then point
 * at the tile, and y's other channels are left as they are.
 *
 * A transposed convolution is these same ops with their roles exchanged. */
typedef struct sfit_conv_args {
    sfit_tensor x, y, weight;
    sfit_tensor bias; /* raw, optional: float [out] */
    sfit_window window;
    int32_t gaps[2]; /* between a filter's taps: PyTorch's dilation less 1 */
} sfit_conv_args;

SFIT_INLINE int32_t sfit_conv_groups(const sfit_conv_args *conv) {
    return conv->x.channels / conv->weight.channels;
}

/* Batch norm is two phases, gather sums and then apply, so tiles and ranks can share a batch.
 * There is one group of statistics for each step (`per_step`), or one for all.
 *
 * NORM_SUMS:       sums += {sum of x, sum of x^2} of x (real).
 * NORM_STATISTICS: statistics from sums, each over at.batch * x's pixels * (per_step ? 1 : x.steps)
 *                  values; of x only the shape is given. Unless at.replay, the running statistics
 *                  move as PyTorch's, group after group. Without `sums` (inference) there is one
 *                  group, from the running statistics.
 *                  An x that stands for `repeats` equal steps moves them that many times if
 *                  `per_step`; if not, the variance is unbiased for `repeats` times the values.
 * NORM_GRADIENTS:  gamma and beta = or += their gradients, from CELL_SUMS's sums, all groups.
 *                  The two may be absent together.
 *
 * A bias before a norm needs no pass over x, since the batch's mean takes it out again. `bias` is
 * one that x lacks: NORM_STATISTICS adds it to the mean that moves the running mean and, without
 * `sums`, subtracts it from the running mean. NORM_GRADIENTS gives `bias_gradient` (= or +=) its
 * gradient, which is 0 unless the statistics are constants. It is told that they are by being given
 * `statistics` and `gamma_value`; the gradient is then gamma * inverse deviation * sum of d.
 *
 * Samples of different lengths: x has been masked, and `alive` replaces at.batch. Element t counts
 * the whole batch's samples that reach step t of the whole of time, and element at.timesteps is the
 * sum of those. A group of fewer than two values leaves the running statistics alone, and an empty
 * one has mean 0 and variance 1. */
typedef struct sfit_norm_args {
    sfit_tensor x;
    sfit_tensor sums;       /* raw: double [groups][2][channels] */
    sfit_tensor statistics; /* raw: float [groups][2][channels]: mean, 1 / sqrt(variance + eps) */
    sfit_tensor running_mean, running_var, gamma, beta; /* raw: float [channels] */
    sfit_tensor bias, bias_gradient, gamma_value;       /* raw, optional: float [channels] */
    sfit_tensor alive; /* raw, optional: double [at.timesteps + 1] */
    bool per_step;
    int64_t repeats;
    double eps, momentum;
} sfit_norm_args;

/* Norm, neuron and pool or ReLU in one pass over time. It has a norm, a neuron or both; it pools
 * only after a neuron, and only with windows that neither overlap nor pad (stride = size), at most
 * SFIT_CELL_MAX_WINDOW pixels each. Pixels past the last window reach no output: their neurons
 * get no gradient and need no state, but the norm still gives them a dz.
 *
 * CELL:          z to y. Spikes are bits (max-pooled or not), counts (their average) or, in either
 *                case, reals. With no neuron, or with `emit_membrane`, y is real. Without a norm z
 *                may have one step, which then drives every step of y.
 * CELL_SUMS:     with y's gradient in y, replays the neurons and adds {sum of d, sum of d * xhat}
 *                to sums, d being the gradient at the norm's output. Changes nothing else.
 * CELL_BACKWARD: replays them again and writes or, with `accumulate`, adds z's gradient to dz,
 *                summed over time if z has one step. The norm's sums are over at.batch samples.
 *                With a norm and no `sums` the statistics are constants, and dz is d * gamma *
 *                inverse deviation. dz may be z itself. It always adds to each `learned_gradient`
 *                that is given, and to `bias_gradient` the sum of the rows of z's gradient.
 *
 * With `truncate` W, no gradient passes into a step whose index in the whole of time is a multiple
 * of W from the step before it: the state there counts as a constant. */
#define SFIT_CELL_MAX_WINDOW 16

typedef struct sfit_cell_args {
    sfit_tensor z, y, dz;                             /* z and dz: real */
    sfit_tensor statistics, sums, gamma, beta, alive; /* as in sfit_norm_args */
    /* Raw, optional: float [channels], only with a neuron and no norm. z + bias is its input. */
    sfit_tensor bias, bias_gradient;
    /* Raw, optional: one float each, which takes the place of an unfolded neuron's constant. */
    sfit_tensor learned[SFIT_LEARNED_KINDS], learned_gradient[SFIT_LEARNED_KINDS];
    /* Raw, optional: one uint64. Unless at.replay, CELL adds the spikes before pooling, leaving out
     * pixels past the last window and, given `lengths` as in sfit_port_args, steps past them. */
    sfit_tensor fired, lengths;
    /* Raw, optional: one float. CELL_SUMS and CELL_BACKWARD add it to the gradient of every spike
     * that `fired` would count, with `emit_membrane` too. No pixel may lie past the last window. */
    sfit_tensor rate_gradient;
    /* Each float [samples][sfit_neuron_states][z's height][width][channels], optional. */
    sfit_tensor state_in;  /* u before the first step; absent: neuron.initial */
    sfit_tensor state_out; /* u after the last; may be state_in itself */
    sfit_tensor carry; /* dL/du after the last step; CELL_BACKWARD leaves that before the first */
    bool has_norm, per_step, has_neuron;
    bool emit_membrane; /* y is h, not s; no pooling */
    sfit_neuron neuron;
    sfit_formula_args formula;
    sfit_pooling pooling;
    int32_t pool_size[2]; /* {1, 1} without pooling */
    /* y is the ReLU of what it would be. Only for a back end whose `cells_rectify`, and only with
     * no neuron or a leaky integrator: a folded one that emits its membrane, never fires, and has
     * no `reset_gradient` and no `rate_gradient`. */
    bool rectifies;
    int64_t truncate; /* 0: never */
} sfit_cell_args;

/* See ops/scan.h. The cell has no norm and no pool. Going backward it always has a `carry`. */
typedef struct sfit_scan_args {
    sfit_cell_args cell;
    /* fp32 [steps][samples], as a feedback's `currents` are: the states after each step. A frame
     * has them one under another. */
    sfit_tensor history;
    sfit_feedback feedback[SFIT_MOST_FEEDBACKS];
    int32_t maps;
    bool carries; /* otherwise `carry` is only room to work in */
} sfit_scan_args;

typedef enum sfit_over_time {
    SFIT_OVER_LAST,
    SFIT_OVER_MEAN,
    SFIT_OVER_SUM,
    SFIT_OVER_MAX, /* the gradient goes to the first step that reaches it */
    SFIT_OVER_EACH
} sfit_over_time;

typedef enum sfit_loss_type {
    SFIT_CROSS_ENTROPY, /* over each pixel's channels, averaged over the pixels */
    SFIT_MSE            /* averaged over a frame's elements */
} sfit_loss_type;

/* All but `loss` are 0 unless a frame is one pixel. */
typedef struct sfit_sample_result {
    double loss;
    float score;       /* the predicted class's softmax probability */
    int32_t predicted; /* the largest reduced value (the mean for EACH); lowest index on a tie */
    int64_t place;     /* with labels: how many classes would be predicted before the label */
} sfit_sample_result;

/* What sets a loss apart from the plain one of its type. All zeros: nothing. */
typedef struct sfit_loss_variant {
    /* A class's value is the sum of this many neighbouring channels; 0 counts as 1. Labels only. */
    int32_t population;
    bool ignores; /* CROSS_ENTROPY: a pixel whose label is `ignore_index` adds nothing to it */
    int32_t ignore_index;
    /* MSE: with `has_levels` the label's class has the target `on`, and the others `off`. With
     * `counts` too these are rates: a target is floor(the sample's steps * rate * population), and
     * the sample's loss is divided by its steps. */
    bool has_levels, counts;
    double on, off;
    /* CROSS_ENTROPY, as in TET: it is multiplied by 1 - `pull`, and `pull` * the op's `mean_weight`
     * * the mean of (value - `pull_to`)^2 is added. */
    double pull, pull_to;
} sfit_loss_variant;

/* A loss, with time seen a window at a time. It is against `labels` as one-hot targets or
 * against `targets`, which label smoothing applies to as well; with neither it is 0. Steps past a
 * sample's length count for nothing and get a gradient of 0, whatever x and the targets hold there.
 * Class weights multiply the smoothed targets, and neither they nor ignored pixels change a
 * divisor.
 *
 * LOSS_GATHER:   folds x (any) into `reduced` and `when` and, for EACH, into the results' loss.
 *                It starts them afresh when at.first_step is 0.
 * LOSS:          after the last window: finishes the results and `predictions`. Of x only the
 *                shape is given.
 * LOSS_BACKWARD: dx = the gradient for this window's steps, times control's loss scale, over
 *                sfit_loss_divisor. EACH is given x, and neither `reduced` nor `when`. */
typedef struct sfit_loss_args {
    sfit_tensor x, dx;
    sfit_tensor labels;      /* raw, optional: int32 [samples][pixels] */
    sfit_tensor predictions; /* likewise: each pixel's predicted class */
    sfit_tensor weights;     /* raw, optional: float [classes]; for CROSS_ENTROPY */
    /* Optional: fp32 [samples][targets.steps][C][H][W], with one step or, for EACH, at.timesteps.
     */
    sfit_tensor targets;
    sfit_tensor lengths; /* optional, as in sfit_port_args */
    sfit_tensor reduced; /* raw: double [samples][a frame's elements] */
    sfit_tensor when;    /* raw: int32, likewise; for MAX only */
    sfit_tensor results; /* raw: sfit_sample_result [samples] */
    sfit_tensor control; /* raw: sfit_control */
    sfit_loss_type type;
    sfit_over_time over_time;
    float label_smoothing;
    sfit_loss_variant variant;
    double mean_weight;
} sfit_loss_args;

/* SQUARES: control's `squares` += those of the gradient's elements.
 * CONTROL: sfit_control_advance, with `optimizer.lr` as it is for this step.
 * UPDATE:  control's rule on every element of `weight`, unless control says to skip. `gradient`
 *          says how many there are. It sets control's `not_finite` if a new weight is not. With
 *          `grouped` the rule has `lr_factor` times the step's rate, and `optimizer`'s decay. */
typedef struct sfit_update_args {
    sfit_tensor weight, gradient, moment[3]; /* fp32, one shape; see sfit_optimizer_moments */
    sfit_tensor control;                     /* raw: sfit_control */
    sfit_optimizer optimizer;
    bool dynamic_scale, grouped;
    double lr_factor;
    double correction; /* CONTROL: the gradient is 1 + this times what was summed */
} sfit_update_args;

/* Where one call lies in the whole step. Known only when it runs. */
typedef struct sfit_position {
    uint64_t seed;
    int64_t training_step;    /* from 0 */
    int64_t batch, timesteps; /* samples in the whole batch, on every rank; steps in all */
    int64_t first_sample;     /* of this tile, in the whole batch */
    int64_t first_step;       /* of this chunk of time */
    int64_t first_row;        /* of this tile of weights */
    bool replay;              /* this chunk has run forward before */
    int64_t loss_batch;       /* when gradients are accumulated: see sfit_loss_divisor */
} sfit_position;

typedef struct sfit_op {
    sfit_op_kind kind;
    bool accumulate;
    sfit_position at;
    sfit_tensor scratch;   /* raw: 256-byte aligned, holding anything */
    int64_t scratch_bytes; /* what the back end asked for when it costed the op */
    union {
        sfit_map_args map;
        sfit_zero_args zero;
        sfit_port_args port;
        sfit_dropout_args dropout;
        sfit_activation_args activation;
        sfit_frame_norm_args frame_norm;
        sfit_mix_args mix;
        sfit_upsample_args upsample;
        sfit_pool_args pool;
        sfit_place_args place;
        sfit_permute_args permute;
        sfit_reduce_args reduce;
        sfit_matmul_args matmul;
        sfit_conv_args conv;
        sfit_norm_args norm;
        sfit_cell_args cell;
        sfit_scan_args scan;
        sfit_recall_args recall;
        sfit_table_args table;
        sfit_loss_args loss;
        sfit_penalty_args penalty;
        sfit_activity_args activity;
        sfit_update_args update;
    };
} sfit_op;

SFIT_INLINE double sfit_loss_divisor(const sfit_op *op) {
    return (double)(op->at.loss_batch ? op->at.loss_batch : op->at.batch);
}

SFIT_INLINE int64_t sfit_x_step(const sfit_op *op) {
    return op->map.x_is_whole ? op->at.first_step : 0;
}

SFIT_INLINE int64_t sfit_y_step(const sfit_op *op) {
    return op->map.y_is_whole ? op->at.first_step : 0;
}

#endif
