/* The maximum of reals over any window, and its gradient by way of the winners.
 *
 * Parts share out the lines of the result. A line is done a band of channels at a time, so that
 * what a norm contributes to each channel is worked out once for all of its pixels. */
#include "kernels/cpu/lanes.h"

#include "kernels/cpu/pool.h"
#include "kernels/equations/norm.h"

enum {
    BAND = 512,
    BAND_VECTORS = BAND / LANES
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
SPECIALIZED peak find_peak(const void *x, sfit_storage real, footprint f, int count,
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
            const sfit_value key = load_real_lanes(x, real, at, count) * sign;
            const sfit_mask wins = but_not(sfit_at_least(best, best), sfit_at_least(best, key));
            best = sfit_choose(wins, key, best);
            winner = sfit_choose(wins, place, winner);
        }
    }
    const sfit_mask flat = sfit_at_least(sfit_all(0.0F), sfit_magnitude(sign));
    return (peak){sfit_choose(flat, first, best * sign), winner + f.first_place};
}

SPECIALIZED void find_pixel(const sfit_pool_args *a, sfit_storage real, const line *l, footprint f,
                            int64_t output, const sfit_value *signs) {
    const void *x = a->x.data;
    void *y = a->y.data;
    uint8_t *winners = a->winners.data;
    const int64_t width = l->width;
    for (int64_t c = 0; c < width; c += LANES, f.first += LANES) {
        const int count = (int)sfit_min(LANES, width - c);
        const peak p = count == LANES ? find_peak(x, real, f, LANES, *signs++)
                                      : find_peak(x, real, f, count, *signs++);
        store_real_lanes(y, real, output + c, count, p.value);
        if (winners) {
            store_byte_lanes(winners + output + c, count, p.place);
        }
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
    for (int64_t column = 0; column < a->y.width; column++) {
        const sfit_range columns = inputs_of(a, &a->x, 1, column);
        const int64_t output = element_at(&a->y, l, l->row, column);
        const footprint f = {.rows = rows.end - rows.begin,
                             .columns = columns.end - columns.begin,
                             .first = element_at(&a->x, l, rows.begin, columns.begin),
                             .down = (int64_t)a->x.width * a->x.channels,
                             .across = a->x.channels,
                             .first_place =
                                 (float)(place_in(w, 0, l->row, rows.begin) * w->size[1] +
                                         place_in(w, 1, column, columns.begin)),
                             .row_places = (float)w->size[1]};
        if (a->x.storage != SFIT_F32) {
            find_pixel(a, SFIT_BF16, l, f, output, signs);
        } else if (f.rows == 3 && f.columns == 3) {
            footprint usual = f; /* with constants, so that its loops vanish */
            usual.rows = usual.columns = 3;
            find_pixel(a, SFIT_F32, l, usual, output, signs);
        } else {
            find_pixel(a, SFIT_F32, l, f, output, signs);
        }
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

/* The outputs whose windows cover one pixel, and its place in each. */
typedef struct cover {
    int64_t count;
    int64_t output[SFIT_MOST_PLACES];
    uint8_t place[SFIT_MOST_PLACES];
} cover;

static inline void find_cover(const sfit_pool_args *a, const line *l, sfit_range rows,
                              sfit_range columns, int64_t column, cover *over) {
    const sfit_window *w = &a->window;
    int64_t count = 0;
    for (int64_t r = rows.begin; r < rows.end; r++) {
        for (int64_t c = columns.begin; c < columns.end; c++, count++) {
            over->output[count] = element_at(&a->y, l, r, c);
            over->place[count] =
                (uint8_t)(place_in(w, 0, r, l->row) * w->size[1] + place_in(w, 1, c, column));
        }
    }
    over->count = count;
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

/* A copy of the op's operands, which no store can be taken to change. */
typedef struct spreading {
    const void *x, *dy;
    const uint8_t *winners;
    void *dx;
    const drift *drift; /* NULL without batch statistics */
    bool accumulate;
} spreading;

SPECIALIZED void spread_vector(spreading s, sfit_storage real, const cover *over, int64_t windows,
                               int64_t pixel, int64_t c, int count) {
    sfit_value sum = sfit_all(0.0F);
    if (s.drift) {
        const sfit_value x = load_real_lanes(s.x, real, pixel + c, count);
        sum = load_lanes(s.drift->level + c, count) +
              (x - load_lanes(s.drift->mean + c, count)) * load_lanes(s.drift->tilt + c, count);
    }
    for (int64_t i = 0; i < windows; i++) {
        const int64_t at = over->output[i] + c;
        sum += sfit_choose(bytes_equal(s.winners + at, count, over->place[i]),
                           load_real_lanes(s.dy, real, at, count), sfit_all(0.0F));
    }
    if (s.accumulate) {
        sum += load_real_lanes(s.dx, real, pixel + c, count);
    }
    store_real_lanes(s.dx, real, pixel + c, count, sum);
}

SPECIALIZED void spread_pixel(spreading s, sfit_storage real, const cover *over, int64_t pixel,
                              int64_t width) {
    const int64_t windows = over->count;
    int64_t c = 0;
    for (; c + LANES <= width; c += LANES) {
        spread_vector(s, real, over, windows, pixel, c, LANES);
    }
    if (c < width) {
        spread_vector(s, real, over, windows, pixel, c, (int)(width - c));
    }
}

/* Each pixel gathers from the windows that cover it, so it is written, and rounded, once. */
static void spread_line(const sfit_op *op, const line *l) {
    const sfit_pool_args *a = &op->pool;
    const sfit_range rows = outputs_of(a, 0, (int32_t)l->row, 1);
    drift d;
    cover over;
    const spreading s = {
        a->x.data,     a->y.data, a->winners.data, a->dx.data, a->sums.data ? &d : NULL,
        op->accumulate};
    if (s.drift) {
        find_drift(op, l, &d);
    }
    sfit_range columns = outputs_of(a, 1, 0, 1);
    for (int64_t column = 0; column < a->dx.width; column++) {
        columns.begin += place_in(&a->window, 1, columns.begin, column) >= a->window.size[1];
        columns.end +=
            columns.end < a->y.width && place_in(&a->window, 1, columns.end, column) >= 0;
        find_cover(a, l, rows, columns, column, &over);
        const int64_t pixel = element_at(&a->dx, l, l->row, column);
        if (a->dx.storage == SFIT_F32) {
            spread_pixel(s, SFIT_F32, &over, pixel, l->width);
        } else {
            spread_pixel(s, SFIT_BF16, &over, pixel, l->width);
        }
    }
}

void VARIANT(spread_peaks)(const sfit_op *op, sfit_cpu_part part) {
    for_lines(op, &op->pool.dx, part, spread_line);
}
