/* Weighted sums over timesteps. A small patch of a sample is unpacked once for all its steps, and
 * the sums then run over whole tiles, whose length the compiler knows. */
#include "kernels/cpu/frame_sizes.h"
#include "kernels/cpu/patch.h"

enum {
    TILE = SFIT_MIX_TILE,
    DOT_LANES = 32
};

typedef struct column {
    const sfit_op *op;
    const sfit_mix_args *a;
    int64_t sample, alive, past, steps;
    sfit_patch patch;
    float *x, *dy; /* tiles; x's begin at step -past */
    double *sums;
} column;

/* Zeros for a tensor that is absent. */
static void load_tile(const column *c, const sfit_tensor *t, int64_t step, float *tile) {
    const int64_t given = t && t->data ? (int64_t)c->patch.pixels * c->patch.width : 0;
    if (given) {
        VARIANT(load)(t, c->sample * t->steps + step, &c->patch, tile);
    }
    fill_floats(tile + given, 0.0F, TILE - given);
}

static void store_tile(const column *c, const sfit_tensor *t, int64_t step, const float *tile,
                       bool accumulate) {
    VARIANT(store)(t, c->sample * t->steps + step, &c->patch, tile, accumulate);
}

static void load_inputs(const column *c) {
    for (int64_t u = -c->past; u < 0; u++) {
        load_tile(c, &c->a->state_in, c->past + u, c->x + u * TILE);
    }
    for (int64_t u = 0; u < c->steps; u++) {
        load_tile(c, u < c->alive ? &c->a->x : NULL, u, c->x + u * TILE);
    }
}

static inline void add_multiple(float *sum, float weight, const float *tile) {
    SIMD for (int i = 0; i < TILE; i++) {
        sum[i] += weight * tile[i];
    }
}

static void forward(const column *c) {
    float y[TILE];
    load_inputs(c);
    for (int64_t t = 0; t < c->steps; t++) {
        const sfit_steps sources = sfit_mix_sources(c->op, t);
        fill_floats(y, sfit_mix_bias(c->op, t), TILE);
        for (int64_t u = sources.begin; u < sources.end; u++) {
            add_multiple(y, sfit_mix_weight(c->op, t, u), c->x + u * TILE);
        }
        store_tile(c, &c->a->y, t, y, false);
    }
    for (int64_t at = 0; c->a->state_out.data && at < c->past; at++) {
        store_tile(c, &c->a->state_out, at, c->x + (c->steps - c->past + at) * TILE, false);
    }
}

/* In the same order on every instruction set. */
static double dot(const float *a, const float *b) {
    float lanes[DOT_LANES] = {0};
    for (int first = 0; first < TILE; first += DOT_LANES) {
        SIMD for (int i = 0; i < DOT_LANES; i++) {
            lanes[i] += a[first + i] * b[first + i];
        }
    }
#pragma GCC unroll 5
    for (int half = DOT_LANES / 2; half > 0; half /= 2) {
        SIMD for (int i = 0; i < half; i++) {
            lanes[i] += lanes[half + i];
        }
    }
    return (double)lanes[0];
}

static void add_parameter_sums(const column *c) {
    float ones[TILE];
    fill_floats(ones, 1.0F, TILE);
    load_inputs(c);
    for (int64_t t = 0; t < c->steps; t++) {
        const sfit_steps sources = sfit_mix_sources(c->op, t);
        const int64_t oldest = sfit_mix_column_step(c->op, t, 0);
        double *row = c->sums + t * sfit_mix_columns(c->a);
        for (int64_t u = sources.begin; u < sources.end; u++) {
            row[u - oldest] += dot(c->dy + t * TILE, c->x + u * TILE);
        }
        row[sfit_mix_reach(c->a)] += dot(c->dy + t * TILE, ones);
    }
}

/* Latest first, so that the carry is read before it is written. */
static void send_back(const column *c) {
    float dx[TILE];
    for (int64_t u = c->steps - 1; u >= (c->a->carry.data ? -c->past : 0); u--) {
        const bool lives = u < c->alive;
        const int64_t carried = u - (c->steps - c->past);
        const sfit_steps readers = sfit_mix_readers(c->op, u);
        load_tile(c, lives && carried >= 0 ? &c->a->carry : NULL, carried, dx);
        for (int64_t t = readers.begin; lives && t < readers.end; t++) {
            add_multiple(dx, sfit_mix_weight(c->op, t, u), c->dy + t * TILE);
        }
        if (u >= 0) {
            store_tile(c, &c->a->dx, u, dx, c->op->accumulate);
        } else {
            store_tile(c, &c->a->carry, c->past + u, dx, false);
        }
    }
}

static void backward(const column *c) {
    for (int64_t t = 0; t < c->steps; t++) {
        load_tile(c, &c->a->y, t, c->dy + t * TILE);
    }
    if (c->a->weight_gradient.data) {
        add_parameter_sums(c);
    }
    if (c->a->dx.data) {
        send_back(c);
    }
}

void VARIANT(mix)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_mix_args *a = &op->mix;
    const int64_t pixels = sfit_pixels(&a->x);
    const int64_t rows = TILE / sfit_min(a->x.channels, TILE);
    const int64_t across = sfit_ceil_div(a->x.channels, TILE);
    const int64_t in_frame = sfit_ceil_div(pixels, rows) * across;
    float *tiles = (float *)((char *)op->scratch.data + sfit_mix_sums_bytes(op, part.count));
    column c = {.op = op, .a = a, .past = sfit_mix_past(a), .steps = a->x.steps};
    c.x = tiles + (part.index * sfit_mix_tiles(op) + c.past) * TILE;
    c.dy = c.x + c.steps * TILE;
    c.sums = (double *)op->scratch.data + part.index * sfit_mix_sums(a);
    memset(c.sums, 0, (size_t)sfit_mix_sums(a) * sizeof *c.sums);
    const sfit_range mine = sfit_share(a->x.samples * in_frame, 1, part);
    for (int64_t index = mine.begin; index < mine.end; index++) {
        const int64_t pixel = index % in_frame / across * rows;
        const int64_t channel = index % across * TILE;
        c.sample = index / in_frame;
        c.alive = sfit_steps_alive(a->lengths.data, c.sample, op->at.first_step, c.steps);
        c.patch = (sfit_patch){pixel, (int32_t)sfit_min(rows, pixels - pixel), (int32_t)channel,
                               (int32_t)sfit_min(TILE, a->x.channels - channel)};
        (op->kind == SFIT_OP_MIX ? forward : backward)(&c);
    }
}

void VARIANT(join_mix)(const sfit_op *op, int32_t parts) {
    for (int64_t index = 0; index < sfit_mix_totals(&op->mix); index++) {
        sfit_mix_add_total(op, op->scratch.data, parts, index);
    }
}
