/* The tiles of the cell: which neurons each holds, and their state between chunks of time.
 *
 * A tile's rows are the places in the windows of its pixels of y. They go in strips, which are one
 * window or, without a pool, a few pixels. In the scratch a tile is sfit_value [strips][vectors
 * across its width][the strip's rows], which is the order in which every loop visits it. */
#ifndef SFIT_KERNELS_CPU_CELL_TILES_H
#define SFIT_KERNELS_CPU_CELL_TILES_H

#include "kernels/cpu/lanes.h"

#include "kernels/cpu/variant.h"

#define NO_OUTPUT (-1) /* the y_at of a pixel past the last window */

/* Its pixels may belong to several samples. Positions are at the first step. */
typedef struct cell_tile {
    int64_t pixels, channel, width;
    int64_t z_at[SFIT_TILE_MAX_ROWS]; /* each row's first element */
    /* For each pixel: */
    int64_t y_at[SFIT_TILE_MAX_ROWS]; /* its first element or, in bits, word */
    int64_t sample[SFIT_TILE_MAX_ROWS];
    int64_t length[SFIT_TILE_MAX_ROWS]; /* the steps, from the op's first, whose spikes count */
} cell_tile;

/* For one vector of channels. With centred = z - mean, the neuron's input times its gain is
 * centred * scale + shift: the mean is taken off first, which stays accurate when it dwarfs the
 * deviation. Let d be the gradient of that. CELL_SUMS sums d in `first` and d * centred in
 * `second`. For CELL_BACKWARD, dz is d * scale - (centred * second + first). */
typedef struct terms {
    sfit_value mean, scale, shift, first, second;
} terms;

/* Memory is a quarter quicker when it is asked for in the order of its addresses. So a column does
 * not fetch its own channels of a strip, but its share of the rows laid end to end. These are where
 * the shares begin, from the strip's first element. */
typedef struct column_share {
    int64_t z_at, y_at;
} column_share;

/* One part's share of an op. */
typedef struct cell_job {
    const sfit_op *op;
    sfit_neuron neuron; /* with what it has learned */
    sfit_cell_layout room;
    const cell_tile *tile, *next;
    int64_t window;
    int64_t lead;                           /* how many steps ahead to fetch */
    int64_t z_frame, y_frame;               /* in the units of z_at and y_at */
    int64_t place_at[SFIT_CELL_MAX_WINDOW]; /* from a window's corner, in elements */
    double *sums;                           /* the norm's, for CELL_SUMS */
    double *bias_sums;                      /* for CELL_BACKWARD, if they are wanted */
    double fired, learned[SFIT_LEARNED_KINDS];
    terms terms[SFIT_TILE_MAX_WIDTH / LANES];
    column_share shares[SFIT_TILE_MAX_WIDTH / LANES];
} cell_job;

/* The pixels after a tile's last whole strip go one by one. */
static inline int64_t strip_pixels(int64_t window, int64_t pixels_left) {
    return window == 1 && pixels_left >= SFIT_STRIP_ROWS ? SFIT_STRIP_ROWS : 1;
}

static inline int64_t tile_rows(const cell_job *job) {
    return job->tile->pixels * job->window;
}

static inline int64_t tile_vectors(const cell_job *job) {
    return sfit_ceil_div(job->tile->width, LANES) * tile_rows(job);
}

static inline int64_t z_element(const sfit_tensor *z, int64_t sample, int64_t row, int64_t column) {
    return ((sample * z->steps * z->height + row) * z->width + column) * z->channels;
}

static inline int64_t z_step(const cell_job *job, int64_t step) {
    return job->op->cell.z.steps > 1 ? step * job->z_frame : 0;
}

/* The elements or words that hold so many channels of y. */
static inline int64_t y_units(const sfit_tensor *y, int64_t channels) {
    return y->storage == SFIT_BITS ? sfit_ceil_div(channels, 32) : channels;
}

/* The tile that begins at this site and channel. It is empty if the territory ends before it. */
static inline void place_tile(const cell_job *job, const sfit_territory *mine, int64_t site,
                              int64_t channel, cell_tile *t) {
    const sfit_cell_args *a = &job->op->cell;
    const int32_t *lengths = a->lengths.data;
    const int64_t y_pitch = y_units(&a->y, a->y.channels);
    const int64_t y_first = y_units(&a->y, channel);
    int64_t sample = site / sfit_pixels(&a->y);
    int64_t row = site % sfit_pixels(&a->y) / a->y.width;
    int64_t column = site % a->y.width;
    t->channel = channel;
    t->width = sfit_min(job->room.width, mine->channels.end - channel);
    t->pixels = t->width > 0 ? sfit_min(job->room.pixels, mine->sites.end - site) : 0;
    for (int64_t p = 0; p < t->pixels; p++) {
        const int64_t corner =
            z_element(&a->z, sample, row * a->pool_size[0], column * a->pool_size[1]) + channel;
        for (int64_t k = 0; k < job->window; k++) {
            t->z_at[p * job->window + k] = corner + job->place_at[k];
        }
        t->y_at[p] =
            sample * a->y.steps * job->y_frame + (row * a->y.width + column) * y_pitch + y_first;
        t->sample[p] = sample;
        t->length[p] = lengths ? lengths[sample] - job->op->at.first_step : a->y.steps;
        if (++column == a->y.width) {
            column = 0;
            row = row + 1 < a->y.height ? row + 1 : 0;
            sample += row == 0;
        }
    }
}

/* All strips are taken to lie as the tile's first does. */
static inline void share_out_fetching(cell_job *job) {
    const cell_tile *t = job->tile;
    const int64_t pixels = strip_pixels(job->window, t->pixels);
    const int64_t rows = pixels * job->window;
    int64_t row = 0;
    int64_t channel = 0;
    for (int64_t column = 0; column * LANES < t->width; column++, channel += rows * LANES) {
        for (; channel >= t->width && row < rows - 1; row++) {
            channel -= t->width;
        }
        job->shares[column] = (column_share){t->z_at[row] - t->z_at[0] + channel,
                                             t->y_at[pixels > 1 ? row : 0] - t->y_at[0] + channel};
    }
}

/* Copies a row's state between `floats` and the scratch, where its vectors are `stride` apart. */
static inline void move_row(float *floats, sfit_value *held, int64_t stride, int64_t width,
                            bool store) {
    for (int64_t c = 0; c < width; c += LANES, held += stride) {
        const int count = (int)sfit_min(LANES, width - c);
        if (store) {
            store_lanes(floats + c, count, *held);
        } else {
            *held = load_lanes(floats + c, count);
        }
    }
}

/* Copies the tile's planes of state between `state` and the scratch. */
static inline void move_state(const cell_job *job, const sfit_tensor *state, bool store) {
    const cell_tile *t = job->tile;
    const int64_t planes = sfit_neuron_states(&job->neuron);
    sfit_value *strip = (sfit_value *)job->room.state;
    for (int64_t plane = 0; plane < planes; plane++) {
        for (int64_t p = 0; p < t->pixels;) {
            const int64_t pixels = strip_pixels(job->window, t->pixels - p);
            const int64_t rows = pixels * job->window;
            for (int64_t row = 0; row < rows; row++) {
                const int64_t sample = t->sample[pixels > 1 ? p + row : p];
                const int64_t frames = sample * (planes - job->op->cell.z.steps) + plane;
                const int64_t at = t->z_at[p * job->window + row] + frames * job->z_frame;
                move_row((float *)state->data + at, strip + row, rows, t->width, store);
            }
            strip += rows * sfit_ceil_div(t->width, LANES);
            p += pixels;
        }
    }
}

/* A synapse's current starts at 0. */
static inline void fill_state(const cell_job *job, float membrane) {
    sfit_value *held = (sfit_value *)job->room.state;
    const int64_t size = tile_vectors(job);
    for (int64_t i = 0; i < size; i++) {
        held[i] = sfit_all(membrane);
    }
    for (int64_t i = 0; job->neuron.has_synapse && i < size; i++) {
        held[size + i] = sfit_all(0.0F);
    }
}

static inline void load_state(const cell_job *job, const sfit_tensor *state, float otherwise) {
    if (state->data) {
        move_state(job, state, false);
    } else {
        fill_state(job, otherwise);
    }
}

static inline void store_state(const cell_job *job, const sfit_tensor *state) {
    if (state->data) {
        move_state(job, state, true);
    }
}

#endif
