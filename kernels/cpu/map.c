/* Ops that make each patch of y from one or two patches of their inputs. */
#include "kernels/cpu/draws.h"
#include "kernels/cpu/map_sizes.h"
#include "kernels/equations/activation.h"
#include "kernels/equations/exchange.h"
#include "kernels/equations/lengths.h"

static void zero_share(char *bytes, int64_t count, sfit_cpu_part part) {
    const sfit_range mine = sfit_share(count, 64, part);
    if (mine.begin < mine.end) {
        memset(bytes + mine.begin, 0, (size_t)(mine.end - mine.begin));
    }
}

void VARIANT(zero)(const sfit_op *op, sfit_cpu_part part) {
    zero_share(op->map.y.data, op->zero.bytes, part);
}

void VARIANT(mask)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_tensor *y = &op->map.y;
    const int64_t frame_bytes = sfit_frame_bytes(y);
    for (int64_t sample = 0; sample < y->samples; sample++) {
        const int64_t alive =
            sfit_steps_alive(op->port.lengths.data, sample, op->at.first_step, y->steps);
        zero_share((char *)y->data + (sample * y->steps + alive) * frame_bytes,
                   (y->steps - alive) * frame_bytes, part);
    }
}

void VARIANT(rate)(const sfit_op *op, sfit_cpu_part part) {
    if (part.index == 0) {
        sfit_rate(op);
    }
}

/* Where a patch of y lies. `step` counts from the start of the window. */
typedef struct place {
    int64_t sample, step;
    sfit_patch patch;
} place;

/* Leaves the values of y's patch. */
typedef void rule(const sfit_op *op, const place *at, float *values);

static int64_t floats_in(const place *at) {
    return (int64_t)at->patch.pixels * at->patch.width;
}

static void load_at(const sfit_tensor *t, const place *at, int64_t step, float *values) {
    VARIANT(load)(t, frame_at(t, at->sample, step), &at->patch, values);
}

static void add_from(const sfit_tensor *t, const place *at, int64_t step, float *values) {
    float more[PATCH_FLOATS];
    load_at(t, at, step, more);
    add_floats(values, more, floats_in(at));
}

static void copy(const sfit_op *op, const place *at, float *values) {
    load_at(&op->map.x, at, sfit_x_step(op) + at->step, values);
}

static void sum_time(const sfit_op *op, const place *at, float *values) {
    load_at(&op->map.x, at, 0, values);
    for (int64_t step = 1; step < op->map.x.steps; step++) {
        add_from(&op->map.x, at, step, values);
    }
}

static void add(const sfit_op *op, const place *at, float *values) {
    load_at(&op->map.x, at, at->step, values);
    add_from(&op->map.x2, at, at->step, values);
}

static void dropout(const sfit_op *op, const place *at, float *values) {
    load_at(&op->map.x, at, at->step, values);
    apply_draws(op, at->sample, at->step, &at->patch, values);
}

static void activate(const sfit_op *op, const place *at, float *values) {
    const float slope = op->activation.negative_slope;
    const int64_t count = floats_in(at);
    load_at(&op->map.x, at, at->step, values);
    if (op->activation.function == SFIT_SIGMOID) {
        for (int64_t i = 0; i < count; i++) {
            values[i] = sfit_activate(SFIT_SIGMOID, slope, values[i]);
        }
        return;
    }
    SIMD for (int64_t i = 0; i < count; i++) {
        values[i] = sfit_activate(SFIT_LEAKY_RELU, slope, values[i]);
    }
}

static void activate_backward(const sfit_op *op, const place *at, float *values) {
    const sfit_activation f = op->activation.function;
    const float slope = op->activation.negative_slope;
    const int64_t count = floats_in(at);
    float output[PATCH_FLOATS];
    load_at(&op->map.x, at, at->step, values);
    load_at(&op->map.x2, at, at->step, output);
    SIMD for (int64_t i = 0; i < count; i++) {
        values[i] = sfit_activate_backward(f, slope, values[i], output[i]);
    }
}

static void bias(const sfit_op *op, const place *at, float *values) {
    const float *offsets = (const float *)op->map.x.data + at->patch.channel;
    load_at(&op->map.y, at, at->step, values);
    for (int64_t p = 0; p < at->patch.pixels; p++) {
        add_floats(values + p * at->patch.width, offsets, at->patch.width);
    }
}

static rule *const RULES[SFIT_OP_KINDS] = {
    [SFIT_OP_COPY] = copy,
    [SFIT_OP_REPEAT] = copy,
    [SFIT_OP_SUM_TIME] = sum_time,
    [SFIT_OP_ADD] = add,
    [SFIT_OP_DROPOUT] = dropout,
    [SFIT_OP_ACTIVATE] = activate,
    [SFIT_OP_ACTIVATE_BACKWARD] = activate_backward,
    [SFIT_OP_BIAS] = bias,
};

static bool is_fp32_like(const sfit_tensor *t, const sfit_tensor *y) {
    return t->storage == SFIT_F32 && t->steps == y->steps && t->channels == y->channels &&
           sfit_pixels(t) == sfit_pixels(y);
}

/* The commonest rules on fp32 need no copy, and so read and write memory at the same time. */
static bool is_direct(const sfit_op *op) {
    const sfit_map_args *a = &op->map;
    const bool is_relu = (op->kind == SFIT_OP_ACTIVATE || op->kind == SFIT_OP_ACTIVATE_BACKWARD) &&
                         op->activation.function != SFIT_SIGMOID;
    return (is_relu || op->kind == SFIT_OP_ADD) && is_fp32_like(&a->y, &a->y) &&
           is_fp32_like(&a->x, &a->y) &&
           (op->kind == SFIT_OP_ACTIVATE || is_fp32_like(&a->x2, &a->y));
}

/* y may be x or x2. */
SPECIALIZED void map_floats(const sfit_op *op, sfit_op_kind kind, bool accumulate,
                            sfit_range range) {
    const float slope = kind == SFIT_OP_ADD ? 0 : op->activation.negative_slope;
    const float *x = op->map.x.data;
    const float *x2 = op->map.x2.data;
    float *y = op->map.y.data;
    SIMD for (int64_t i = range.begin; i < range.end; i++) {
        float value = x[i];
        if (kind == SFIT_OP_ADD) {
            value += x2[i];
        } else if (kind == SFIT_OP_ACTIVATE) {
            value = sfit_activate(SFIT_LEAKY_RELU, slope, value);
        } else {
            value = sfit_activate_backward(SFIT_LEAKY_RELU, slope, value, x2[i]);
        }
        y[i] = accumulate ? y[i] + value : value;
    }
}

SPECIALIZED void map_directly(const sfit_op *op, bool accumulate, sfit_cpu_part part) {
    const sfit_tensor *y = &op->map.y;
    const sfit_range mine = sfit_share(sfit_frames(y) * sfit_pixels(y) * y->channels, 64, part);
    if (op->kind == SFIT_OP_ADD) {
        map_floats(op, SFIT_OP_ADD, accumulate, mine);
    } else if (op->kind == SFIT_OP_ACTIVATE) {
        map_floats(op, SFIT_OP_ACTIVATE, accumulate, mine);
    } else {
        map_floats(op, SFIT_OP_ACTIVATE_BACKWARD, accumulate, mine);
    }
}

static void map_patches(const sfit_op *op, sfit_cpu_part part) {
    const sfit_map_args *a = &op->map;
    const bool windowed = op->kind == SFIT_OP_COPY;
    const int64_t y_first = windowed ? sfit_y_step(op) : 0;
    const int64_t steps =
        windowed ? sfit_min(a->x.steps - sfit_x_step(op), a->y.steps - y_first) : a->y.steps;
    const bool accumulate = op->accumulate && op->kind != SFIT_OP_BIAS;
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(&a->y, a->y.samples * steps, part); walk_next(&w);) {
        const place at = {w.frame / steps, w.frame % steps, w.patch};
        const int64_t frame = frame_at(&a->y, at.sample, y_first + at.step);
        RULES[op->kind](op, &at, values);
        VARIANT(store)(&a->y, frame, &w.patch, values, accumulate);
    }
}

void VARIANT(map)(const sfit_op *op, sfit_cpu_part part) {
    if (!is_direct(op)) {
        map_patches(op, part);
    } else if (op->accumulate) {
        map_directly(op, true, part);
    } else {
        map_directly(op, false, part);
    }
}

void VARIANT(bias_gradient)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_tensor *x = &op->map.x;
    double *sums = sfit_map_room(op, part.index);
    float values[PATCH_FLOATS];
    memset(sums, 0, (size_t)x->channels * sizeof *sums);
    for (sfit_patch_walk w = walk_begin(x, sfit_frames(x), part); walk_next(&w);) {
        const int64_t width = w.patch.width;
        double *mine = sums + w.patch.channel;
        VARIANT(load)(x, w.frame, &w.patch, values);
        for (int64_t p = 0; p < w.patch.pixels; p++) {
            SIMD for (int64_t c = 0; c < width; c++) {
                mine[c] += (double)values[p * width + c];
            }
        }
    }
}

void VARIANT(join_bias_gradient)(const sfit_op *op, int32_t parts) {
    float *gradient = op->map.y.data;
    for (int64_t c = 0; c < op->map.x.channels; c++) {
        double sum = op->accumulate ? (double)gradient[c] : 0.0;
        for (int32_t part = 0; part < parts; part++) {
            sum += ((const double *)sfit_map_room(op, part))[c];
        }
        gradient[c] = (float)sum;
    }
}
