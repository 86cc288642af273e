/* The maximum of reals over any window, and its gradient by way of the winners.
 *
 * Parts share out the lines of the result. A line is done a band of channels at a time, so that
 * what a norm contributes to each channel is worked out once for all of its pixels. */
#include "kernels/cpu/lanes.h"

#include "kernels/cpu/pool.h"
#include "kernels/equations/norm.h"

#include <string.h>

enum {
    BAND = 512,
    ELEMENTS_AHEAD = 1024,
    BAND_VECTORS = BAND / LANES,
    GATHERED_VECTORS = 4 * BAND_VECTORS /* a small part of the first-level cache */
};

/* One row of pixels of one frame, for some channels. */
typedef struct line {
    int64_t frame, row, channel, width;
} line;

static inline int lanes_at(const line *l, int64_t c) {
    return (int)sfit_min(LANES, l->width - c);
}

static inline int64_t element_at(const sfit_tensor *t, const line *l, int64_t row, int64_t column) {
    return ((l->frame * t->height + row) * t->width + column) * t->channels + l->channel;
}

static inline int64_t place_in(const sfit_window *w, int axis, int64_t output, int64_t input) {
    return input - output * w->stride[axis] + w->padding[axis];
}

typedef void line_kernel(const sfit_op *op, const line *l);

static void for_lines(const sfit_op *op, const sfit_tensor *t, sfit_cpu_part part,
                      line_kernel *kernel) {
    const sfit_range lines = sfit_share(sfit_frames(t) * t->height, 1, part);
    for (int64_t at = lines.begin; at < lines.end; at++) {
        for (int64_t c = 0; c < t->channels; c += BAND) {
            kernel(op, &(line){at / t->height, at % t->height, c, sfit_min(BAND, t->channels - c)});
        }
    }
}

/* ---- Forward ------------------------------------------------------------------------------- */

/* A window without its padding. */
typedef struct footprint {
    int64_t rows, columns;
    int64_t first, down, across; /* in elements */
    float first_place, row_places;
} footprint;

typedef struct peak {
    sfit_value value, place;
} peak;

/* The first x at which x * sign is largest. The first NaN wins, and then nothing beats it. */
SPECIALIZED peak find_peak(const void *x, sfit_storage real, footprint f, int64_t ahead, int count,
                           sfit_value sign) {
    const sfit_value first = load_real_lanes(x, real, f.first, count);
    sfit_value best = first * sign;
    sfit_value winner = sfit_all(0.0F);
    sfit_value row_place = sfit_all(0.0F);
#pragma GCC unroll 3
    for (int64_t row = 0; row < f.rows; row++, row_place += f.row_places) {
        sfit_value place = row_place;
#pragma GCC unroll 3
        for (int64_t column = 0; column < f.columns; column++, place += 1.0F) {
            const int64_t at = f.first + row * f.down + column * f.across;
            if (row >= f.rows - 2 && column >= f.columns - 2) { /* new at the usual stride of 2 */
                prefetch_real(x, real, at + ahead);
            }
            const sfit_value key = load_real_lanes(x, real, at, count) * sign;
            const sfit_mask wins = but_not(sfit_at_least(best, best), sfit_at_least(best, key));
            best = sfit_choose(wins, key, best);
            winner = sfit_choose(wins, place, winner);
        }
    }
    const sfit_mask flat = sfit_at_least(sfit_all(0.0F), sfit_magnitude(sign));
    return (peak){sfit_choose(flat, first, best * sign), winner + f.first_place};
}

/* Neighbouring windows that the padding cuts alike. */
typedef struct stretch {
    footprint first;
    int64_t pixels, output;
    int64_t step, ahead; /* in x: to the next window, and to the same one in the next line */
} stretch;

SPECIALIZED void find_stretch(const sfit_pool_args *a, sfit_storage real, const line *l, stretch s,
                              const sfit_value *signs) {
    const void *x = a->x.data;
    void *y = a->y.data;
    uint8_t *winners = a->winners.data;
    const int64_t width = l->width;
    const int64_t channels = a->y.channels;
    for (int64_t i = 0; i < s.pixels; i++, s.first.first += s.step, s.output += channels) {
        footprint f = s.first;
        for (int64_t c = 0; c < width; c += LANES, f.first += LANES) {
            const int count = (int)sfit_min(LANES, width - c);
            const sfit_value sign = signs[c / LANES];
            const peak p = count == LANES ? find_peak(x, real, f, s.ahead, LANES, sign)
                                          : find_peak(x, real, f, s.ahead, count, sign);
            store_real_lanes(y, real, s.output + c, count, p.value);
            if (winners) {
                store_byte_lanes(winners + s.output + c, count, p.place);
            }
        }
    }
}

/* With constants, so that the loops over the window vanish. */
SPECIALIZED stretch squared(stretch s, int64_t side) {
    s.first.rows = s.first.columns = side;
    return s;
}

static void find_any_stretch(const sfit_pool_args *a, const line *l, stretch s,
                             const sfit_value *signs) {
    const int64_t side = s.first.rows == s.first.columns ? s.first.rows : 0;
    if (a->x.storage != SFIT_F32) {
        find_stretch(a, SFIT_BF16, l, s, signs);
    } else if (side == 2) {
        find_stretch(a, SFIT_F32, l, squared(s, 2), signs);
    } else if (side == 3) {
        find_stretch(a, SFIT_F32, l, squared(s, 3), signs);
    } else {
        find_stretch(a, SFIT_F32, l, s, signs);
    }
}

static void find_signs(const float *gamma, const line *l, sfit_value *signs) {
    const sfit_value zero = sfit_all(0.0F);
    for (int64_t c = 0; c < l->width; c += LANES) {
        const sfit_value g = gamma ? load_lanes(gamma + l->channel + c, lanes_at(l, c)) : zero + 1;
        *signs++ =
            sfit_where(sfit_at_least(g, zero), 1.0F) - sfit_where(sfit_at_least(zero, g), 1.0F);
    }
}

static void find_line(const sfit_op *op, const line *l) {
    const sfit_pool_args *a = &op->pool;
    const sfit_window *w = &a->window;
    const sfit_range rows = inputs_of(a, &a->x, 0, l->row);
    sfit_value signs[BAND_VECTORS];
    find_signs(a->gamma.data, l, signs);
    const int64_t last_whole = ((int64_t)a->x.width + w->padding[1] - w->size[1]) / w->stride[1];
    for (int64_t column = 0; column < a->y.width;) {
        const sfit_range columns = inputs_of(a, &a->x, 1, column);
        const footprint f = {.rows = rows.end - rows.begin,
                             .columns = columns.end - columns.begin,
                             .first = element_at(&a->x, l, rows.begin, columns.begin),
                             .down = (int64_t)a->x.width * a->x.channels,
                             .across = a->x.channels,
                             .first_place =
                                 (float)(place_in(w, 0, l->row, rows.begin) * w->size[1] +
                                         place_in(w, 1, column, columns.begin)),
                             .row_places = (float)w->size[1]};
        const int64_t end = f.columns == w->size[1] ? last_whole + 1 : column + 1;
        const stretch s = {f, sfit_min(end, a->y.width) - column,
                           element_at(&a->y, l, l->row, column), w->stride[1] * f.across,
                           w->stride[0] * f.down};
        find_any_stretch(a, l, s, signs);
        column += s.pixels;
    }
}

void VARIANT(find_peaks)(const sfit_op *op, sfit_cpu_part part) {
    for_lines(op, &op->pool.y, part, find_line);
}

/* ---- Backward ------------------------------------------------------------------------------ */

/* The gradient through a norm's statistics is `level` + (x - mean) * `tilt`. */
typedef struct drift {
    float mean[BAND], level[BAND], tilt[BAND];
} drift;

static void find_drift(const sfit_op *op, const line *l, drift *d) {
    const sfit_pool_args *a = &op->pool;
    const int64_t channels = a->x.channels;
    const int64_t group = a->per_step ? l->frame % a->x.steps : 0;
    const double count = sfit_norm_count(&a->x, a->per_step, &a->alive, &op->at, group);
    const double share = count > 0.0 ? 1.0 / count : 0.0;
    const float *statistics = (const float *)a->statistics.data + group * 2 * channels + l->channel;
    const double *sums = (const double *)a->sums.data + group * 2 * channels + l->channel;
    const float *gamma = (const float *)a->gamma.data + l->channel;
    SIMD for (int64_t c = 0; c < l->width; c++) {
        const float inverse = statistics[channels + c];
        d->mean[c] = statistics[c];
        d->level[c] = -gamma[c] * inverse * (float)(sums[c] * share);
        d->tilt[c] = -gamma[c] * inverse * inverse * (float)(sums[channels + c] * share);
    }
}

LANEWISE sfit_mask bytes_equal(const uint8_t *bytes, int count, uint8_t value) {
#if LANES == 16
    return _mm_cmpeq_epi8_mask(_mm_maskz_loadu_epi8(first_lanes(count), bytes),
                               _mm_set1_epi8((char)value));
#else
    sfit_mask wide = {0};
#if LANES == 8
    if (is_whole(count)) {
        return (sfit_mask)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)) == value;
    }
#endif
    for (int i = 0; i < count; i++) {
        wide[i] = bytes[i];
    }
    return wide == value;
#endif
}

/* Some pixels of a line of dx, whose gradients are gathered in `sums` and then rounded once. */
typedef struct gathering {
    sfit_range columns;
    int64_t vectors; /* of a pixel */
    sfit_value sums[GATHERED_VECTORS];
} gathering;

/* What one place of the windows in one row of y has won. */
SPECIALIZED void gather_place(const sfit_pool_args *a, sfit_storage real, const line *l,
                              int64_t row, int32_t across, gathering *g) {
    const sfit_window *w = &a->window;
    const int64_t stride = w->stride[1];
    const int64_t shift = across - w->padding[1];
    const int64_t first = sfit_ceil_div(sfit_max(g->columns.begin - shift, 0), stride);
    const int64_t end =
        sfit_min(sfit_ceil_div(sfit_max(g->columns.end - shift, 0), stride), a->y.width);
    const uint8_t place = (uint8_t)(place_in(w, 0, row, l->row) * w->size[1] + across);
    const uint8_t *winners = a->winners.data;
    const void *dy = a->y.data;
    const int64_t width = l->width;
    const int64_t channels = a->y.channels;
    const int64_t vectors = g->vectors;
    int64_t at = element_at(&a->y, l, row, first);
    for (int64_t column = first; column < end; column++, at += channels) {
        sfit_value *sum = g->sums + (column * stride + shift - g->columns.begin) * vectors;
        for (int64_t c = 0; c < width; c += LANES) {
            const int count = (int)sfit_min(LANES, width - c);
            prefetch_real(dy, real, at + c + ELEMENTS_AHEAD);
            *sum++ += sfit_choose(bytes_equal(winners + at + c, count, place),
                                  load_real_lanes(dy, real, at + c, count), sfit_all(0.0F));
        }
    }
}

/* Leaves the sums 0. `d` is NULL without batch statistics. */
SPECIALIZED void write_gathered(const sfit_op *op, sfit_storage real, const line *l, const drift *d,
                                gathering *g) {
    const void *x = op->pool.x.data;
    void *dx = op->pool.dx.data;
    const bool accumulate = op->accumulate;
    const int64_t width = l->width;
    const int64_t channels = op->pool.dx.channels;
    const int64_t ahead = (g->columns.end - g->columns.begin) * channels;
    const int64_t first = element_at(&op->pool.dx, l, l->row, g->columns.begin);
    sfit_value *sums = g->sums;
    for (int64_t pixel = first; pixel < first + ahead; pixel += channels) {
        for (int64_t c = 0; c < width; c += LANES) {
            const int count = (int)sfit_min(LANES, width - c);
            sfit_value sum = *sums;
            *sums++ = sfit_all(0.0F);
            prefetch_real(dx, real, pixel + c + ahead);
            if (d) {
                const sfit_value centred =
                    load_real_lanes(x, real, pixel + c, count) - load_lanes(d->mean + c, count);
                sum += load_lanes(d->level + c, count) + centred * load_lanes(d->tilt + c, count);
            }
            if (accumulate) {
                sum += load_real_lanes(dx, real, pixel + c, count);
            }
            store_real_lanes(dx, real, pixel + c, count, sum);
        }
    }
}

SPECIALIZED void spread_stored(const sfit_op *op, sfit_storage real, const line *l,
                               const drift *d) {
    const sfit_pool_args *a = &op->pool;
    const sfit_range rows = outputs_of(a, 0, (int32_t)l->row, 1);
    gathering g;
    g.vectors = sfit_ceil_div(l->width, LANES);
    const int64_t most = sfit_min(GATHERED_VECTORS / g.vectors, a->dx.width);
    memset(g.sums, 0, (size_t)(most * g.vectors) * sizeof *g.sums);
    for (int64_t column = 0; column < a->dx.width; column += most) {
        g.columns = (sfit_range){column, sfit_min(column + most, a->dx.width)};
        for (int64_t row = rows.begin; row < rows.end; row++) {
            for (int32_t across = 0; across < a->window.size[1]; across++) {
                gather_place(a, real, l, row, across, &g);
            }
        }
        write_gathered(op, real, l, d, &g);
    }
}

static void spread_line(const sfit_op *op, const line *l) {
    drift d;
    const bool drifts = op->pool.sums.data != NULL;
    if (drifts) {
        find_drift(op, l, &d);
    }
    if (op->pool.dx.storage == SFIT_F32) {
        spread_stored(op, SFIT_F32, l, drifts ? &d : NULL);
    } else {
        spread_stored(op, SFIT_BF16, l, drifts ? &d : NULL);
    }
}

void VARIANT(spread_peaks)(const sfit_op *op, sfit_cpu_part part) {
    for_lines(op, &op->pool.dx, part, spread_line);
}
