/* The tiles of a formula's op: which neurons each holds, and moving them to and from its planes.
 *
 * A tile is some sites, which are pixels of y, by some channels. Its rows are the places in the
 * sites' windows, and a plane is float [rows][width]. */
#ifndef SFIT_KERNELS_CPU_FORMULA_TILES_H
#define SFIT_KERNELS_CPU_FORMULA_TILES_H

#include "kernels/cpu/formula_sizes.h"
#include "kernels/cpu/interpreter.h"
#include "kernels/cpu/patch.h"
#include "kernels/equations/formula_ops.h"

typedef struct spots {
    int32_t count;
    sfit_spot at[SFIT_FORMULA_MOST_ROWS];
} spots;

typedef struct tile {
    int32_t channel, width;
    int32_t channels; /* of the layer */
    spots sites, rows;
} tile;

static inline int64_t tile_floats(const tile *t) {
    return (int64_t)t->rows.count * t->width;
}

/* A part's sites are runs of one length, a frame of y apart: one run, or one for each sample. */
typedef struct tiling {
    sfit_territory mine;
    int64_t run, total; /* in sites */
    int32_t most_sites, most_width;
    int64_t done; /* sites before the next tile */
    int64_t channel;
} tiling;

static inline tiling tiling_of(const sfit_op *op, sfit_cpu_part part, int32_t floats) {
    const sfit_tensor *y = &op->cell.y;
    const int32_t window = sfit_cell_window(&op->cell);
    sfit_tensor divided = *y;
    divided.samples = sfit_formula_divides_frames(op) ? 1 : y->samples;
    tiling all = {.mine = sfit_territory_of(&divided, part)};
    all.run = all.mine.sites.end - all.mine.sites.begin;
    all.channel = all.mine.channels.begin;
    all.total = all.channel < all.mine.channels.end ? all.run * (y->samples / divided.samples) : 0;
    /* Widths that are equal leave no tile nearly empty. */
    const int64_t channels = sfit_max(all.mine.channels.end - all.channel, 1);
    const int64_t across = sfit_ceil_div(channels, floats / window / 32 * 32);
    all.most_width = (int32_t)sfit_min(sfit_ceil_to(sfit_ceil_div(channels, across), 32), channels);
    all.most_sites = (int32_t)sfit_min(floats / all.most_width, SFIT_FORMULA_MOST_ROWS) / window;
    return all;
}

static inline void add_site(const sfit_cell_args *cell, sfit_spot site, tile *t) {
    t->sites.at[t->sites.count++] = site;
    for (int32_t down = 0; down < cell->pool_size[0]; down++) {
        for (int32_t across = 0; across < cell->pool_size[1]; across++) {
            t->rows.at[t->rows.count++] =
                (sfit_spot){site.sample, 0, site.row * cell->pool_size[0] + down,
                            site.column * cell->pool_size[1] + across};
        }
    }
}

/* After the last tile comes an empty one. */
static inline void next_tile(const sfit_cell_args *cell, tiling *all, tile *t) {
    const int64_t pixels = sfit_pixels(&cell->y);
    t->channels = cell->y.channels;
    t->channel = (int32_t)all->channel;
    t->width = (int32_t)sfit_min(all->most_width, all->mine.channels.end - all->channel);
    t->sites.count = t->rows.count = 0;
    sfit_spot site = {0};
    for (int64_t at = all->done, left = 0; at < sfit_min(all->done + all->most_sites, all->total);
         at++, left--) {
        if (left == 0) { /* in this row of y */
            const int64_t index = all->mine.sites.begin + at / all->run * pixels + at % all->run;
            const int32_t pixel = (int32_t)(index % pixels);
            site = (sfit_spot){index / pixels, 0, pixel / cell->y.width, pixel % cell->y.width};
            left = sfit_min(cell->y.width - site.column, all->run - at % all->run);
        }
        add_site(cell, site, t);
        site.column++;
    }
    all->channel += t->width;
    if (all->channel == all->mine.channels.end) {
        all->channel = all->mine.channels.begin;
        all->done += t->sites.count;
    }
}

static inline int64_t row_at(const sfit_tensor *x, const spots *where, int32_t index,
                             int64_t step) {
    sfit_spot spot = where->at[index];
    spot.step = step;
    return sfit_row_serving(x, spot);
}

/* The tile's channels of the rows of x that follow each other, from spot `index` on. */
static inline sfit_patch patch_at(const sfit_tensor *x, const tile *t, const spots *where,
                                  int32_t index, int64_t step) {
    sfit_patch patch = {row_at(x, where, index, step), 1, t->channel, t->width};
    while (index + patch.pixels < where->count &&
           row_at(x, where, index + patch.pixels, step) == patch.pixel + patch.pixels) {
        patch.pixels++;
    }
    return patch;
}

/* For an x each of whose channels serves a run of the layer's. */
static inline void load_by_heads(const sfit_tensor *x, const tile *t, const spots *where,
                                 int64_t step, float *plane) {
    const int32_t run = t->channels / x->channels;
    const int32_t first = t->channel / run;
    const int32_t count = (t->channel + t->width - 1) / run + 1 - first;
    float heads[SFIT_FORMULA_MOST_FLOATS];
    for (int32_t index = 0; index < where->count; index++, plane += t->width) {
        VARIANT(load)(x, 0, &(sfit_patch){row_at(x, where, index, step), 1, first, count}, heads);
        for (int32_t head = 0, begin = 0; head < count; head++) {
            const int32_t end = (int32_t)sfit_min((first + head + 1) * run - t->channel, t->width);
            fill_floats(plane + begin, heads[head], end - begin);
            begin = end;
        }
    }
}

static inline void load_plane(const sfit_tensor *x, const tile *t, const spots *where, int64_t step,
                              float *plane) {
    if (x->channels != t->channels) {
        load_by_heads(x, t, where, step, plane);
        return;
    }
    for (int32_t index = 0; index < where->count;) {
        const sfit_patch patch = patch_at(x, t, where, index, step);
        VARIANT(load)(x, 0, &patch, plane + (int64_t)index * t->width);
        index += patch.pixels;
    }
}

/* The tile's plane within x itself, or NULL if x does not hold it as whole chunks of floats. */
static inline float *plane_within(const sfit_tensor *x, const tile *t, int64_t step) {
    if (!x->data || x->storage != SFIT_F32 || x->channels != t->channels ||
        tile_floats(t) % SFIT_PLANE_CHUNK != 0 || (t->rows.count > 1 && t->width != t->channels)) {
        return NULL;
    }
    const sfit_patch patch = patch_at(x, t, &t->rows, 0, step);
    return patch.pixels == t->rows.count ? (float *)x->data + patch.pixel * t->channels + t->channel
                                         : NULL;
}

static inline void store_plane(const sfit_tensor *y, const tile *t, const spots *where,
                               int64_t step, const float *plane, bool accumulate) {
    for (int32_t index = 0; index < where->count;) {
        const sfit_patch patch = patch_at(y, t, where, index, step);
        VARIANT(store)(y, 0, &patch, plane + (int64_t)index * t->width, accumulate);
        index += patch.pixels;
    }
}

/* A tile's steps lie a frame apart, which no hardware prefetcher foresees. Spikes are too few bytes
 * to matter. GCC drops a call that only prefetches, so this and its callers must be inlined. */
SPECIALIZED void prefetch_plane(const sfit_tensor *x, const tile *t, const spots *where,
                                int64_t step) {
    if (!x->data || sfit_is_packed(x->storage) || x->channels != t->channels) {
        return;
    }
    const int64_t size = x->storage == SFIT_F32 ? 4 : 2;
    for (int32_t index = 0; index < where->count; index++) {
        const char *first = (const char *)x->data +
                            (row_at(x, where, index, step) * x->channels + t->channel) * size;
        for (int64_t at = 0; at < t->width * size;
             at += SFIT_LINE_FLOATS * (int64_t)sizeof(float)) {
            __builtin_prefetch(first + at, 0, 2);
        }
    }
}

static inline double sum_of_floats(const float *values, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) {
        sum += (double)values[i];
    }
    return sum;
}

/* Adds `count` floats, which begin at the layer's channel `channel`, to the sums that each serve a
 * run of channels. */
static inline void add_to_sums(double *sums, int32_t run, int32_t channel, const float *values,
                               int32_t count) {
    if (run == 1) {
        SIMD for (int32_t c = 0; c < count; c++) {
            sums[channel + c] += (double)values[c];
        }
        return;
    }
    for (int32_t head = channel / run, begin = 0; begin < count; head++) {
        const int32_t end = (int32_t)sfit_min((head + 1) * run - channel, count);
        sums[head] += sum_of_floats(values + begin, end - begin);
        begin = end;
    }
}

#endif
