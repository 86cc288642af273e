/* Pooling with any window. The maximum of spikes is found a word of bits at a time. */
#include "kernels/cpu/pool.h"
#include "kernels/cpu/patch.h"

#include <math.h>

/* The pixels of the input under one output pixel, without the padding, for some channels. */
typedef struct footprint {
    const sfit_tensor *x;
    int64_t frame;
    sfit_range rows, columns;
    int32_t channel, width;
} footprint;

static footprint footprint_in(const sfit_pool_args *a, const sfit_patch_walk *w) {
    return (footprint){
        .x = &a->x, .frame = w->frame, .channel = w->patch.channel, .width = w->patch.width};
}

static void load_pixel(const footprint *f, int64_t row, int64_t column, float *values) {
    const sfit_patch patch = {row * f->x->width + column, 1, f->channel, f->width};
    VARIANT(load)(f->x, f->frame, &patch, values);
}

static int32_t index_in(const footprint *f, int64_t row, int64_t column) {
    return (int32_t)((row - f->rows.begin) * (f->columns.end - f->columns.begin) + column -
                     f->columns.begin);
}

/* The first maximum and its index. A NaN wins, as in PyTorch. */
static void find_maximum(const footprint *f, float *best, int32_t *which) {
    float values[PATCH_WIDTH];
    const int32_t width = f->width;
    SIMD for (int32_t c = 0; c < width; c++) {
        best[c] = -INFINITY;
        which[c] = 0;
    }
    for (int64_t row = f->rows.begin; row < f->rows.end; row++) {
        for (int64_t column = f->columns.begin; column < f->columns.end; column++) {
            const int32_t index = index_in(f, row, column);
            load_pixel(f, row, column, values);
            SIMD for (int32_t c = 0; c < width; c++) {
                const bool wins = (values[c] > best[c]) | (bool)isnan(values[c]);
                which[c] = wins ? index : which[c];
                best[c] = wins ? values[c] : best[c];
            }
        }
    }
}

static float average_factor(const sfit_pool_args *a, const footprint *f) {
    return 1.0F / sfit_pool_area(a, f->rows.end - f->rows.begin, f->columns.end - f->columns.begin);
}

static void find_average(const footprint *f, float factor, float *average) {
    float values[PATCH_WIDTH];
    fill_floats(average, 0.0F, f->width);
    for (int64_t row = f->rows.begin; row < f->rows.end; row++) {
        for (int64_t column = f->columns.begin; column < f->columns.end; column++) {
            load_pixel(f, row, column, values);
            add_floats(average, values, f->width);
        }
    }
    scale_floats(average, factor, f->width);
}

static uint32_t *word_at(const sfit_tensor *t, int64_t frame, int64_t row, int64_t column,
                         int32_t channel) {
    return (uint32_t *)t->data + ((frame * t->height + row) * t->width + column) * row_words(t) +
           channel / 32;
}

/* Which of 32 channels fire in the footprint's rows before `end_row`. */
static inline uint32_t any_spike(const footprint *f, int64_t end_row, int32_t channel) {
    const int64_t pitch = row_words(f->x);
    const uint32_t *words = word_at(f->x, f->frame, f->rows.begin, f->columns.begin, channel);
    uint32_t any = 0;
    for (int64_t row = f->rows.begin; row < end_row; row++, words += f->x->width * pitch) {
        for (int64_t i = 0; i < f->columns.end - f->columns.begin; i++) {
            any |= words[i * pitch];
        }
    }
    return any;
}

static bool pools_words(const sfit_pool_args *a) {
    return a->pooling == SFIT_POOL_MAX && a->x.storage == SFIT_BITS && a->y.storage == SFIT_BITS;
}

static void pool_line(const sfit_pool_args *a, footprint f, const sfit_line *l, float *values) {
    int32_t which[PATCH_WIDTH];
    f.rows = inputs_of(a, &a->x, 0, l->row);
    for (int64_t column = l->column; column < l->column + l->pixels; column++, values += f.width) {
        f.columns = inputs_of(a, &a->x, 1, column);
        if (pools_words(a)) {
            uint32_t *words = word_at(&a->y, f.frame, l->row, column, f.channel);
            for (int32_t c = 0; c < f.width; c += 32) {
                *words++ = any_spike(&f, f.rows.end, f.channel + c);
            }
        } else if (a->pooling == SFIT_POOL_MAX) {
            find_maximum(&f, values, which);
        } else {
            find_average(&f, average_factor(a, &f), values);
        }
    }
}

void VARIANT(pool)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_pool_args *a = &op->pool;
    float values[PATCH_FLOATS];
    if (a->pooling == SFIT_POOL_MAX && !sfit_is_packed(a->x.storage) && !op->accumulate &&
        !a->adaptive) {
        VARIANT(find_peaks)(op, part);
        return;
    }
    for (sfit_patch_walk w = walk_begin(&a->y, sfit_frames(&a->y), part); walk_next(&w);) {
        for (sfit_line l = line_begin(&a->y, &w.patch); line_next(&l);) {
            pool_line(a, footprint_in(a, &w), &l, values + l.before * w.patch.width);
        }
        if (!pools_words(a)) {
            VARIANT(store)(&a->y, w.frame, &w.patch, values, op->accumulate);
        }
    }
}

/* ---- Backward: each of these adds one window's gradient `dy` to a line of dx ----------------- */

static sfit_range columns_in_line(const footprint *f, const sfit_line *l) {
    return (sfit_range){sfit_max(f->columns.begin, l->column),
                        sfit_min(f->columns.end, l->column + l->pixels)};
}

static void spread_evenly(const footprint *f, const sfit_line *l, const float *dy, float *dx) {
    const sfit_range columns = columns_in_line(f, l);
    for (int64_t column = columns.begin; column < columns.end; column++) {
        add_floats(dx + (column - l->column) * f->width, dy, f->width);
    }
}

static void route_to_maximum(const footprint *f, const sfit_line *l, const float *dy, float *dx) {
    float best[PATCH_WIDTH];
    int32_t which[PATCH_WIDTH];
    const sfit_range columns = columns_in_line(f, l);
    const int32_t width = f->width;
    find_maximum(f, best, which);
    for (int64_t column = columns.begin; column < columns.end; column++) {
        const int32_t index = index_in(f, l->row, column);
        float *pixel = dx + (column - l->column) * width;
        SIMD for (int32_t c = 0; c < width; c++) {
            const float gradient = dy[c];
            pixel[c] += which[c] == index ? gradient : 0.0F;
        }
    }
}

SPECIALIZED void add_where(uint32_t word, const float *dy, int32_t count, float *dx) {
    SIMD for (int32_t c = 0; c < count; c++) {
        const float gradient = dy[c];
        dx[c] += word & LANE_BIT[c] ? gradient : 0.0F;
    }
}

/* The first spike wins or, where there is none, the first pixel. */
static void route_to_spike(const footprint *f, const sfit_line *l, const float *dy, float *dx) {
    const sfit_range columns = columns_in_line(f, l);
    for (int32_t c = 0; c < f->width; c += 32) {
        const int32_t channel = f->channel + c;
        uint32_t taken = any_spike(f, l->row, channel);
        uint32_t silent = l->row == f->rows.begin ? ~any_spike(f, f->rows.end, channel) : 0;
        for (int64_t column = f->columns.begin; column < columns.end; column++) {
            const uint32_t wins =
                (*word_at(f->x, f->frame, l->row, column, channel) & ~taken) | silent;
            taken |= wins;
            silent = 0;
            if (column < columns.begin) {
                continue;
            }
            float *pixel = dx + (column - l->column) * f->width + c;
            if (f->width - c >= 32) {
                add_where(wins, dy + c, 32, pixel);
            } else {
                add_where(wins, dy + c, f->width - c, pixel);
            }
        }
    }
}

static void gather_line(const sfit_pool_args *a, footprint f, const sfit_line *l, float *dx) {
    float dy[PATCH_WIDTH];
    const sfit_range rows = outputs_of(a, 0, l->row, 1);
    const sfit_range columns = outputs_of(a, 1, l->column, l->pixels);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        f.rows = inputs_of(a, &a->dx, 0, row);
        for (int64_t column = columns.begin; column < columns.end; column++) {
            const int64_t output = (f.frame * a->y.height + row) * a->y.width + column;
            f.columns = inputs_of(a, &a->dx, 1, column);
            load_reals(&a->y, output * a->y.channels + f.channel, f.width, dy);
            if (a->pooling == SFIT_POOL_AVERAGE) {
                scale_floats(dy, average_factor(a, &f), f.width);
                spread_evenly(&f, l, dy, dx);
            } else if (a->x.storage == SFIT_BITS) {
                route_to_spike(&f, l, dy, dx);
            } else {
                route_to_maximum(&f, l, dy, dx);
            }
        }
    }
}

/* A patch of dx gathers from the windows that cover it, so it is written, and rounded, once. */
void VARIANT(pool_backward)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_pool_args *a = &op->pool;
    float values[PATCH_FLOATS];
    if (a->winners.data) {
        VARIANT(spread_peaks)(op, part);
        return;
    }
    for (sfit_patch_walk w = walk_begin(&a->dx, sfit_frames(&a->dx), part); walk_next(&w);) {
        fill_floats(values, 0.0F, (int64_t)w.patch.pixels * w.patch.width);
        for (sfit_line l = line_begin(&a->dx, &w.patch); line_next(&l);) {
            gather_line(a, footprint_in(a, &w), &l, values + l.before * w.patch.width);
        }
        VARIANT(store)(&a->dx, w.frame, &w.patch, values, op->accumulate);
    }
}
