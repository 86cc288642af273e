/* One step of one tile of the cell, forward or backward: its innermost loops.
 *
 * They go down a column, one vector of channels through all of the tile's rows, so the norm's
 * constants and sums stay in registers. A tile's steps lie a frame apart, which no hardware
 * prefetcher foresees, so each loop fetches what a later one will read. */
#ifndef SFIT_KERNELS_CPU_CELL_STEPS_H
#define SFIT_KERNELS_CPU_CELL_STEPS_H

#include "kernels/cpu/cell_tiles.h"

#include "kernels/equations/norm.h"

#include <string.h>

typedef enum dynamics {
    NO_NEURON,
    INTEGRATOR, /* a folded neuron that never fires: it is linear, so it needs no replay */
    FOLDED,
    UNFOLDED
} dynamics;

/* What shapes the loops most. Wherever it is a constant, the branches on it vanish. */
typedef struct form {
    sfit_storage real;
    dynamics dynamics;
    int64_t window;
    bool plain; /* see is_plain in cell.c */
} form;

SPECIALIZED bool fires(form f) {
    return f.dynamics == FOLDED || f.dynamics == UNFOLDED;
}

/* A step's operands, at one column. Copies, which no store can be taken to change. */
typedef struct column {
    const cell_tile *tile, *next;
    int64_t step, pixels, width;
    int64_t c; /* counts from the tile's first channel */
    int count;
    const void *z;
    void *y;
    int64_t z_first, y_first; /* what the step adds to the tile's z_at and y_at */
    bool has_norm;
    const float *means, *inverses, *gammas, *betas;
    sfit_value mean, inverse, gamma, beta; /* without a norm: 0, 1, 1 and any bias */
    sfit_value *state, *history;
    int64_t plane; /* from one plane of those two to the next */
} column;

static inline int64_t z_step(const cell_job *job, int64_t step) {
    return job->op->cell.z.steps > 1 ? step * job->z_frame : 0;
}

/* The index of the tile's first channel in a step's statistics and sums. */
static inline int64_t group_first(const cell_job *job, int64_t step) {
    const sfit_cell_args *a = &job->op->cell;
    return (a->per_step ? step * 2 * a->z.channels : 0) + job->tile->channel;
}

/* `for (column col = before_columns(...); next_column(&col, f);)` */
SPECIALIZED column before_columns(const cell_job *job, form f, int64_t step, bool replays) {
    const sfit_cell_args *a = &job->op->cell;
    column col = {.tile = job->tile,
                  .next = job->next,
                  .step = step,
                  .pixels = job->tile->pixels,
                  .width = job->tile->width,
                  .c = -LANES,
                  .z = a->z.data,
                  .y = a->y.data,
                  .z_first = z_step(job, step),
                  .y_first = step * job->y_frame,
                  .has_norm = a->has_norm,
                  .inverse = sfit_all(1.0F),
                  .gamma = sfit_all(1.0F),
                  .state = (sfit_value *)job->room.state,
                  .history = (sfit_value *)job->room.history,
                  .plane = tile_vectors(job)};
    if (replays && fires(f)) {
        col.history += step * sfit_history_planes(&job->neuron) * col.plane;
    }
    if (a->has_norm) {
        col.means = (const float *)a->statistics.data + group_first(job, step);
        col.inverses = col.means + a->z.channels;
        col.gammas = (const float *)a->gamma.data + job->tile->channel;
        col.betas = (const float *)a->beta.data + job->tile->channel;
    } else if (a->bias.data) {
        col.betas = (const float *)a->bias.data + job->tile->channel;
    }
    if (col.pixels < 1 || col.width < 1 || f.window < 1) {
        __builtin_unreachable(); /* so what the loops do not change may be computed before them */
    }
    return col;
}

SPECIALIZED bool next_column(column *col, form f) {
    const int64_t rows = col->c < 0 ? 0 : col->pixels * f.window;
    col->c += LANES;
    if (col->c >= col->width) {
        return false;
    }
    col->state += rows;
    col->history += rows;
    col->count = f.plain ? LANES : (int)sfit_min(LANES, col->width - col->c);
    if (col->has_norm) {
        col->mean = load_lanes(col->means + col->c, col->count);
        col->inverse = load_lanes(col->inverses + col->c, col->count);
        col->gamma = load_lanes(col->gammas + col->c, col->count);
    }
    if (col->betas) {
        col->beta = load_lanes(col->betas + col->c, col->count);
    }
    return true;
}

SPECIALIZED int64_t z_at(const column *col, int64_t row) {
    return col->z_first + col->c + col->tile->z_at[row];
}

/* Unless y is bits. */
SPECIALIZED int64_t y_at(const column *col, const cell_tile *tile, int64_t pixel) {
    return col->y_first + col->c + tile->y_at[pixel];
}

SPECIALIZED sfit_value xhat_at(const column *col, form f, int64_t row) {
    const sfit_value z = load_real_lanes(col->z, f.real, z_at(col, row), col->count);
    return sfit_norm_standardize(z, col->mean, col->inverse);
}

SPECIALIZED sfit_neuron_state get_state(const sfit_neuron *n, const sfit_value *v, int64_t plane) {
    return (sfit_neuron_state){*v, n->has_synapse ? v[plane] : sfit_all(0.0F)};
}

SPECIALIZED void put_state(const sfit_neuron *n, sfit_value *v, int64_t plane,
                           sfit_neuron_state state) {
    *v = state.v;
    if (n->has_synapse) {
        v[plane] = state.current;
    }
}

/* ---- Forward ------------------------------------------------------------------------------- */

/* Takes a row through a step. Returns the membrane or, with no neuron, the norm's output. Forward
 * and replay both come here, so they agree to the bit. */
SPECIALIZED sfit_value advance(const column *col, form f, const sfit_neuron *n, int64_t row,
                               bool replays) {
    const sfit_value x = sfit_norm_apply(xhat_at(col, f, row), col->gamma, col->beta);
    if (f.dynamics == NO_NEURON) {
        return x;
    }
    if (f.dynamics != UNFOLDED) {
        const sfit_value h = sfit_neuron_charge(n, col->state[row], x);
        col->state[row] =
            sfit_neuron_leak(n, h, fires(f) ? sfit_neuron_fire(n, h) : sfit_every(false));
        return h;
    }
    sfit_neuron_state state = get_state(n, col->state + row, col->plane);
    if (replays) {
        put_state(n, col->history + col->plane + row, col->plane, state);
    }
    const sfit_value h = sfit_neuron_advance(n, &state, x);
    put_state(n, col->state + row, col->plane, state);
    return h;
}

typedef enum emission {
    BITS,
    COUNTS,
    MEMBRANES, /* or the norm's output */
    REAL_MAXIMA,
    REAL_AVERAGES
} emission;

SPECIALIZED sfit_value real_output(form f, emission output, sfit_value h, sfit_value spikes) {
    if (output == REAL_MAXIMA) {
        return sfit_where(sfit_at_least(spikes, sfit_all(1.0F)), 1.0F);
    }
    return output == MEMBRANES ? h : spikes * (1.0F / (float)f.window);
}

/* Returns how many spikes each lane fired. */
SPECIALIZED sfit_value forward_column(const column *col, form f, const sfit_neuron *n,
                                      emission output) {
    const sfit_value one = sfit_where(first_lanes(col->count), 1.0F);
    const int64_t first_word = col->y_first + (int64_t)((uint64_t)col->c / 32U);
    const uint32_t shift = (uint32_t)col->c % 32U;
    sfit_value fired = sfit_all(0.0F);
    for (int64_t p = 0, row = 0; p < col->pixels; p++) {
        sfit_value h = sfit_all(0.0F);
        sfit_value spikes = sfit_all(0.0F);
#pragma GCC unroll 4
        for (int64_t k = 0; k < f.window; k++, row++) {
            prefetch_real(col->z, f.real, col->z_first + col->c + col->next->z_at[row]);
            h = advance(col, f, n, row, false);
            const sfit_value s = sfit_choose(sfit_neuron_fire(n, h), one, sfit_all(0.0F));
            spikes = k > 0 ? spikes + s : s;
        }
        if (fires(f) && __builtin_expect(col->step < col->tile->length[p], 1)) {
            fired += spikes;
        }
        if (__builtin_expect(output == BITS, 1)) {
            uint32_t *word = (uint32_t *)col->y + first_word + col->tile->y_at[p];
            const uint32_t bits = bits_of(sfit_at_least(spikes, sfit_all(1.0F)));
            *word = shift > 0 ? *word | bits << shift : bits;
        } else if (output == COUNTS) {
            store_byte_lanes((uint8_t *)col->y + y_at(col, col->tile, p), col->count, spikes);
        } else {
            prefetch_real(col->y, f.real, y_at(col, col->next, p));
            store_real_lanes(col->y, f.real, y_at(col, col->tile, p), col->count,
                             real_output(f, output, h, spikes));
        }
    }
    return fired;
}

/* The same for a plain cell, whose lanes fill whole bytes of y. */
SPECIALIZED sfit_value fire_column(const column *col, form f, const sfit_neuron *n) {
    char *bytes = (char *)((uint32_t *)col->y + col->y_first) + col->c / 8;
    sfit_value fired = sfit_all(0.0F);
    for (int64_t p = 0, row = 0; p < col->pixels; p++) {
        sfit_mask any = sfit_every(false);
#pragma GCC unroll 4
        for (int64_t k = 0; k < f.window; k++, row++) {
            prefetch_real(col->z, f.real, col->z_first + col->c + col->next->z_at[row]);
            const sfit_mask spikes = sfit_neuron_fire(n, advance(col, f, n, row, false));
            fired += sfit_where(spikes, 1.0F);
            any = either(any, spikes);
        }
        const uint32_t bits = bits_of(any);
        memcpy(bytes + col->tile->y_at[p] * 4, &bits, LANES / 8);
    }
    return fired;
}

/* Fills the history, and fetches y's gradient from `dy_ahead` elements on. */
SPECIALIZED void replay_column(const column *col, form f, const sfit_neuron *n, int64_t dy_ahead) {
    for (int64_t p = 0, row = 0; p < col->pixels; p++) {
        prefetch_real(col->y, f.real, y_at(col, col->tile, p) + dy_ahead);
#pragma GCC unroll 4
        for (int64_t k = 0; k < f.window; k++, row++) {
            col->history[row] = advance(col, f, n, row, true);
        }
    }
}

/* ---- Backward ------------------------------------------------------------------------------ */

/* The first place that fired takes the maximum's gradient or, if none did, the first place.
 * `h` are the window's membranes, and `taken` is where an earlier place has taken it. */
SPECIALIZED sfit_mask takes_maximum(form f, const sfit_neuron *n, const sfit_value *h,
                                    int64_t place, sfit_mask *taken) {
    sfit_mask takes = sfit_neuron_fire(n, h[place]);
    if (place == 0) {
        sfit_mask none_later = sfit_every(true);
#pragma GCC unroll 4
        for (int64_t k = 1; k < f.window; k++) {
            none_later = but_not(none_later, sfit_neuron_fire(n, h[k]));
        }
        *taken = either(takes, none_later);
        return *taken;
    }
    takes = but_not(takes, *taken);
    *taken = either(*taken, takes);
    return takes;
}

/* What a step on the way back does with the gradient at the norm's output. */
typedef struct back_step {
    int64_t z_ahead;              /* the step of the next tile to fetch */
    bool of_membrane, of_maximum; /* what y's gradient is */
    float share;                  /* of that, for each place that receives it */
    bool adds_total, keeps_total; /* a z of one step sums its gradient over time */
    bool adds_dz;
    bool only_writes; /* none of those three */
    void *dz;
    const float *rate_gradient; /* these two may be NULL */
    double *bias_sums;
    sfit_value *totals;
    float *of_d, *of_d_xhat; /* for each channel: CELL_SUMS's sums, or CELL_BACKWARD's means */
    sfit_value learned[SFIT_LEARNED_KINDS];
} back_step;

/* Takes a row back through a step, given the gradients of its output and of the firing rate.
 * Returns the gradient at the norm's output. Lanes past the channels have none, and so add nothing
 * to any sum. A folded neuron has one state, and its surrogate's slopes lie in the second plane. */
SPECIALIZED sfit_value retreat(const column *col, form f, const sfit_neuron *n, back_step *b,
                               int64_t row, sfit_value xhat, sfit_value dy, sfit_value of_rate) {
    if (f.dynamics == NO_NEURON) {
        return dy;
    }
    if (f.dynamics == INTEGRATOR) {
        col->state[row] = col->state[row] * n->decay + dy;
        return n->gain * col->state[row];
    }
    if (f.plain) {
        col->state[row] = sfit_neuron_backward_by(
            n, col->history[row], col->state[col->plane + row], dy, col->state[row]);
        return n->gain * col->state[row];
    }
    const sfit_mask of_membrane = sfit_every(f.window == 1 && b->of_membrane);
    const sfit_value ds =
        (f.window == 1 ? sfit_choose(of_membrane, sfit_all(0.0F), dy) : dy) + of_rate;
    if (f.dynamics == FOLDED) {
        sfit_value dh = sfit_neuron_backward_by(n, col->history[row], col->state[col->plane + row],
                                                ds, col->state[row]);
        dh = f.window == 1 ? sfit_choose(of_membrane, dh + dy, dh) : dh;
        col->state[row] = dh;
        return n->gain * dh;
    }
    const sfit_neuron_record record = {get_state(n, col->history + col->plane + row, col->plane),
                                       sfit_norm_apply(xhat, col->gamma, col->beta),
                                       col->history[row]};
    sfit_neuron_state d = get_state(n, col->state + row, col->plane);
    const sfit_value dx = sfit_neuron_retreat(
        n, record, ds, sfit_choose(of_membrane, dy, sfit_all(0.0F)), &d, b->learned);
    put_state(n, col->state + row, col->plane, d);
    return dx;
}

SPECIALIZED void write_gradient(const column *col, form f, const back_step *b, int64_t row,
                                sfit_value dz) {
    if (__builtin_expect(b->only_writes, 1)) {
        store_real_lanes(b->dz, f.real, z_at(col, row), col->count, dz);
        return;
    }
    if (b->adds_total) {
        dz += b->totals[row];
    }
    if (b->keeps_total) {
        b->totals[row] = dz;
        return;
    }
    if (b->adds_dz) {
        dz += load_real_lanes(b->dz, f.real, z_at(col, row), col->count);
    }
    store_real_lanes(b->dz, f.real, z_at(col, row), col->count, dz);
}

SPECIALIZED sfit_value output_gradient(const column *col, form f, const back_step *b, int64_t p) {
    if (f.dynamics == NO_NEURON && col->tile->y_at[p] == NO_OUTPUT) {
        return sfit_all(0.0F);
    }
    if (!fires(f)) {
        prefetch_real(col->y, f.real, y_at(col, col->next, p)); /* no replay has */
    }
    const sfit_value dy = load_real_lanes(col->y, f.real, y_at(col, col->tile, p), col->count);
    return f.window > 1 && !f.plain ? b->share * dy : dy;
}

/* Where there is none it is -0, the one number whose addition changes no bit. */
SPECIALIZED sfit_value rate_gradient(const column *col, const back_step *b, int64_t p) {
    if (__builtin_expect(b->rate_gradient != NULL, 0) && col->step < col->tile->length[p]) {
        return sfit_where(first_lanes(col->count), *b->rate_gradient);
    }
    return sfit_all(-0.0F);
}

SPECIALIZED void backward_column(const column *col, form f, const sfit_neuron *n, back_step *b,
                                 bool sums_only) {
    sfit_value *of_d = (sfit_value *)(b->of_d + col->c);
    sfit_value *of_d_xhat = (sfit_value *)(b->of_d_xhat + col->c);
    const sfit_value slope = col->gamma * col->inverse;
    sfit_value first = sums_only ? sfit_all(0.0F) : *of_d;
    sfit_value second = sums_only ? sfit_all(0.0F) : *of_d_xhat;
    sfit_value of_bias = sfit_all(0.0F);
    for (int64_t p = 0, row = 0; p < col->pixels; p++) {
        const sfit_value dy = output_gradient(col, f, b, p);
        const sfit_value of_rate = rate_gradient(col, b, p);
        sfit_mask taken = sfit_every(false);
#pragma GCC unroll 4
        for (int64_t k = 0; k < f.window; k++, row++) {
            prefetch_real(col->z, f.real, b->z_ahead + col->c + col->next->z_at[row]);
            const sfit_value xhat = xhat_at(col, f, row);
            sfit_value d = dy;
            if (f.window > 1 && (f.plain || b->of_maximum)) {
                const sfit_mask takes = takes_maximum(f, n, col->history + row - k, k, &taken);
                d = sfit_choose(takes, dy, sfit_all(0.0F));
            }
            d = retreat(col, f, n, b, row, xhat, d, of_rate);
            if (sums_only) {
                first += d;
                second += d * xhat;
            } else {
                of_bias += d;
                write_gradient(col, f, b, row, sfit_norm_backward(d, xhat, first, second, slope));
            }
        }
    }
    b->totals += col->pixels * f.window;
    if (sums_only) {
        *of_d = first;
        *of_d_xhat = second;
    } else if (f.dynamics != NO_NEURON && !f.plain && b->bias_sums) {
        add_lanes_to(b->bias_sums + col->tile->channel + col->c, col->count, of_bias);
    }
}

#endif
