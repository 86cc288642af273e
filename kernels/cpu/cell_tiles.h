/* The tiles of the cell: which neurons each holds, and their state between chunks of time.
 *
 * A tile's rows are the places in the windows of its pixels of y. In the scratch it is
 * sfit_value [vectors across its width][rows], which is the order in which every loop visits it. */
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

/* One part's share of an op. */
typedef struct cell_job {
    const sfit_op *op;
    sfit_neuron neuron; /* with what it has learned */
    sfit_cell_layout room;
    const cell_tile *tile, *next;
    int64_t window;
    int64_t z_frame, y_frame;               /* in the units of z_at and y_at */
    int64_t place_at[SFIT_CELL_MAX_WINDOW]; /* from a window's corner, in elements */
    double *sums;                           /* the norm's, for CELL_SUMS */
    double *bias_sums;                      /* for CELL_BACKWARD, if they are wanted */
    double fired, learned[SFIT_LEARNED_KINDS];
} cell_job;

static inline int64_t tile_rows(const cell_job *job) {
    return job->tile->pixels * job->window;
}

static inline int64_t tile_vectors(const cell_job *job) {
    return sfit_ceil_div(job->tile->width, LANES) * tile_rows(job);
}

static inline int64_t z_element(const sfit_tensor *z, int64_t sample, int64_t row, int64_t column) {
    return ((sample * z->steps * z->height + row) * z->width + column) * z->channels;
}

/* The elements or words that hold so many channels of y. */
static inline int64_t y_units(const sfit_tensor *y, int64_t channels) {
    return y->storage == SFIT_BITS ? sfit_ceil_div(channels, 32) : channels;
}

/* The tile that begins at this site and channel. It is empty if the territory ends before it.
 * Entries past its pixels repeat the last, so that a larger tile can prefetch by them. */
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
    for (int64_t p = 0; p < job->room.pixels; p++) {
        const int64_t corner =
            z_element(&a->z, sample, row * a->pool_size[0], column * a->pool_size[1]) + channel;
        for (int64_t k = 0; k < job->window; k++) {
            t->z_at[p * job->window + k] = corner + job->place_at[k];
        }
        t->y_at[p] =
            sample * a->y.steps * job->y_frame + (row * a->y.width + column) * y_pitch + y_first;
        t->sample[p] = sample;
        t->length[p] =
            lengths && p < t->pixels ? lengths[sample] - job->op->at.first_step : a->y.steps;
        if (p + 1 < t->pixels && ++column == a->y.width) {
            column = 0;
            row = row + 1 < a->y.height ? row + 1 : 0;
            sample += row == 0;
        }
    }
}

/* Copies the tile's planes of state between `state` and the scratch. */
static inline void move_state(const cell_job *job, const sfit_tensor *state, bool store) {
    const cell_tile *t = job->tile;
    const int64_t planes = sfit_neuron_states(&job->neuron);
    const int64_t rows = tile_rows(job);
    for (int64_t plane = 0; plane < planes; plane++) {
        for (int64_t row = 0; row < rows; row++) {
            const int64_t sample = t->sample[row / job->window];
            const int64_t frames = sample * (planes - job->op->cell.z.steps) + plane;
            float *floats = (float *)state->data + (t->z_at[row] + frames * job->z_frame);
            sfit_value *held = (sfit_value *)job->room.state + plane * tile_vectors(job);
            for (int64_t c = 0, i = row; c < t->width; c += LANES, i += rows) {
                const int count = (int)sfit_min(LANES, t->width - c);
                if (store) {
                    store_lanes(floats + c, count, held[i]);
                } else {
                    held[i] = load_lanes(floats + c, count);
                }
            }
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
