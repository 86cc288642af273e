/* One step of one tile of the cell, forward or backward: its innermost loops.
 *
 * They work on a column, which is one vector of channels in the few rows of a strip. Its rows share
 * the norm's terms, and memory is read nearly in the order of its addresses. A tile's steps lie a
 * frame apart, which no hardware prefetcher foresees, so each loop fetches the same place in a step
 * that is soon to come. */
#ifndef SFIT_KERNELS_CPU_CELL_STEPS_H
#define SFIT_KERNELS_CPU_CELL_STEPS_H

#include "kernels/cpu/cell_terms.h"

#include <string.h>

#define LINE_BYTES 64

typedef enum dynamics {
    NO_NEURON,
    INTEGRATOR, /* a folded neuron that never fires: it is linear, so only a ReLU needs a replay */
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

/* Whether the way back needs the membranes. */
SPECIALIZED bool is_replayed(form f, bool rectifies) {
    return fires(f) || (f.dynamics == INTEGRATOR && rectifies);
}

typedef enum direction {
    FORWARD,
    REPLAY,
    BACK_FOR_SUMS,
    BACK
} direction;

/* Where the tensors are at a step and a channel, and where to fetch for them. */
typedef struct operands {
    char *z, *y, *dz, *z_ahead, *y_ahead;
} operands;

/* All that a column needs. Copies, which no store can be taken to change. */
typedef struct column {
    operands at;
    int64_t step;
    int64_t pixels;                      /* in the strip */
    const int64_t *z_at, *y_at, *length; /* the tile's, from the strip on */
    int64_t c;                           /* counts from the tile's first channel */
    int count;
    bool rectifies;
    terms norm;
    sfit_value *state, *history;
    int64_t plane; /* from one plane of those two to the next */
} column;

SPECIALIZED sfit_value centred_at(const column *col, form f, int64_t row) {
    return load_real_lanes(col->at.z, f.real, col->z_at[row], col->count) - col->norm.mean;
}

SPECIALIZED sfit_value input_of(const column *col, sfit_value centred) {
    return centred * col->norm.scale + col->norm.shift;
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

/* What a ReLU of x lets through: x itself, or a gradient. As in PyTorch, a NaN stops neither. */
SPECIALIZED sfit_value through_relu(sfit_value x, sfit_value value) {
    return sfit_choose(sfit_at_least(sfit_all(0.0F), x), sfit_all(0.0F), value);
}

/* ---- Forward ------------------------------------------------------------------------------- */

/* Takes a row through a step. Returns the membrane or, with no neuron, the norm's output. Forward
 * and replay both come here, so they agree to the bit. */
SPECIALIZED sfit_value advance(const column *col, form f, const sfit_neuron *n, int64_t row,
                               bool replays) {
    const sfit_value x = input_of(col, centred_at(col, f, row));
    if (f.dynamics == NO_NEURON) {
        return x;
    }
    if (f.dynamics != UNFOLDED) {
        const sfit_value h = col->state[row] + x;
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
    const uint32_t shift = (uint32_t)col->c % 32U;
    sfit_value fired = sfit_all(0.0F);
    for (int64_t p = 0, row = 0; p < col->pixels; p++) {
        sfit_value h = sfit_all(0.0F);
        sfit_value spikes = sfit_all(0.0F);
        for (int64_t k = 0; k < f.window; k++, row++) {
            h = advance(col, f, n, row, false);
            const sfit_value s = sfit_choose(sfit_neuron_fire(n, h), one, sfit_all(0.0F));
            spikes = k > 0 ? spikes + s : s;
        }
        if (__builtin_expect(col->step < col->length[p], 1)) {
            fired += spikes;
        }
        if (__builtin_expect(output == BITS, 1)) {
            uint32_t *word = (uint32_t *)col->at.y + (uint64_t)col->c / 32U + col->y_at[p];
            const uint32_t bits = bits_of(sfit_at_least(spikes, sfit_all(1.0F)));
            *word = shift > 0 ? *word | bits << shift : bits;
        } else if (output == COUNTS) {
            store_byte_lanes((uint8_t *)col->at.y + col->c + col->y_at[p], col->count, spikes);
        } else {
            store_real_lanes(col->at.y, f.real, col->y_at[p], col->count,
                             real_output(f, output, h, spikes));
        }
    }
    return fired;
}

/* The same for a plain cell that fires, whose lanes fill whole bytes of y. */
SPECIALIZED sfit_value fire_column(const column *col, form f, const sfit_neuron *n) {
    char *bytes = col->at.y + (uint64_t)col->c / 8U;
    sfit_value fired = sfit_all(-0.0F);
    sfit_mask any = sfit_every(false);
#pragma GCC unroll 4
    for (int64_t row = 0; row < col->pixels * f.window; row++) {
        const sfit_mask spikes = sfit_neuron_fire(n, advance(col, f, n, row, false));
        fired += sfit_where(spikes, 1.0F);
        any = row % f.window > 0 ? either(any, spikes) : spikes;
        if ((row + 1) % f.window == 0) {
            const uint32_t bits = bits_of(any);
            memcpy(bytes + col->y_at[row / f.window] * 4, &bits, LANES / 8);
        }
    }
    return fired;
}

/* For a cell that never fires, and so has no pool. */
SPECIALIZED void output_column(const column *col, form f, const sfit_neuron *n) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < col->pixels; row++) {
        const sfit_value h = advance(col, f, n, row, false);
        store_real_lanes(col->at.y, f.real, col->y_at[row], col->count,
                         col->rectifies ? through_relu(h, h) : h);
    }
}

/* Fills the history. */
SPECIALIZED void replay_column(const column *col, form f, const sfit_neuron *n) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < col->pixels * f.window; row++) {
        col->history[row] = advance(col, f, n, row, true);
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

/* What a step on the way back does with the gradient at the neuron's input. */
typedef struct back_step {
    bool of_membrane, of_maximum; /* what y's gradient is */
    float share;                  /* of that, for each place that receives it */
    bool adds_total, keeps_total; /* a z of one step sums its gradient over time */
    bool adds_dz;
    bool only_writes;           /* none of those three */
    const float *rate_gradient; /* these two may be NULL */
    double *bias_sums;          /* from the tile's first channel on */
    sfit_value *totals;
    sfit_value learned[SFIT_LEARNED_KINDS];
} back_step;

/* sfit_neuron_backward, but a detached reset costs nothing. */
SPECIALIZED sfit_value folded_backward(const sfit_neuron *n, sfit_value h, sfit_value ds,
                                       sfit_value du) {
    const sfit_value slope = sfit_neuron_surrogate(n, h);
    if (n->reset_gradient != 0.0F) {
        return sfit_neuron_backward_by(n, h, slope, ds, du);
    }
    return ds * slope + sfit_neuron_if_hard(n, sfit_neuron_fire(n, h), 0.0F, du * n->decay);
}

/* Takes a row back through a step, given the gradients of its output and of the firing rate.
 * Returns the gradient of `input_of`. Lanes past the channels have none, and so add nothing to any
 * sum. */
SPECIALIZED sfit_value retreat(const column *col, form f, const sfit_neuron *n, back_step *b,
                               int64_t row, sfit_value centred, sfit_value dy, sfit_value of_rate) {
    if (f.dynamics == NO_NEURON) {
        return col->rectifies ? through_relu(input_of(col, centred), dy) : dy;
    }
    if (f.dynamics == INTEGRATOR) {
        dy = col->rectifies ? through_relu(col->history[row], dy) : dy;
        return col->state[row] = col->state[row] * n->decay + dy;
    }
    if (f.plain) {
        return col->state[row] = folded_backward(n, col->history[row], dy, col->state[row]);
    }
    const sfit_mask of_membrane = sfit_every(f.window == 1 && b->of_membrane);
    const sfit_value ds =
        (f.window == 1 ? sfit_choose(of_membrane, sfit_all(0.0F), dy) : dy) + of_rate;
    if (f.dynamics == FOLDED) {
        const sfit_value dh = folded_backward(n, col->history[row], ds, col->state[row]);
        return col->state[row] = f.window == 1 ? sfit_choose(of_membrane, dh + dy, dh) : dh;
    }
    const sfit_neuron_record record = {get_state(n, col->history + col->plane + row, col->plane),
                                       input_of(col, centred), col->history[row]};
    sfit_neuron_state d = get_state(n, col->state + row, col->plane);
    const sfit_value dx = sfit_neuron_retreat(
        n, record, ds, sfit_choose(of_membrane, dy, sfit_all(0.0F)), &d, b->learned);
    put_state(n, col->state + row, col->plane, d);
    return dx;
}

SPECIALIZED void write_gradient(const column *col, form f, const back_step *b, int64_t row,
                                sfit_value dz) {
    if (__builtin_expect(b->only_writes, 1)) {
        store_real_lanes(col->at.dz, f.real, col->z_at[row], col->count, dz);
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
        dz += load_real_lanes(col->at.dz, f.real, col->z_at[row], col->count);
    }
    store_real_lanes(col->at.dz, f.real, col->z_at[row], col->count, dz);
}

SPECIALIZED sfit_value output_gradient(const column *col, form f, const back_step *b, int64_t p) {
    if (f.dynamics == NO_NEURON && !f.plain && col->y_at[p] == NO_OUTPUT) {
        return sfit_all(0.0F);
    }
    const sfit_value dy = load_real_lanes(col->at.y, f.real, col->y_at[p], col->count);
    return f.window > 1 && !f.plain ? b->share * dy : dy;
}

/* Where there is none it is -0, the one number whose addition changes no bit. */
SPECIALIZED sfit_value rate_gradient(const column *col, const back_step *b, int64_t p) {
    if (__builtin_expect(b->rate_gradient != NULL, 0) && col->step < col->length[p]) {
        return sfit_where(first_lanes(col->count), *b->rate_gradient);
    }
    return sfit_all(-0.0F);
}

/* Takes the window of pixel `p` back. With `sums_only` it adds to the column's sums. */
SPECIALIZED void backward_pixel(column *col, form f, const sfit_neuron *n, back_step *b, int64_t p,
                                bool sums_only, sfit_value *of_bias) {
    const sfit_value dy = output_gradient(col, f, b, p);
    const sfit_value of_rate = rate_gradient(col, b, p);
    terms *norm = &col->norm;
    sfit_mask taken = sfit_every(false);
#pragma GCC unroll 4
    for (int64_t k = 0; k < f.window; k++) {
        const int64_t row = p * f.window + k;
        const sfit_value centred = centred_at(col, f, row);
        sfit_value d = dy;
        if (f.window > 1 && (f.plain || b->of_maximum)) {
            const sfit_mask takes = takes_maximum(f, n, col->history + row - k, k, &taken);
            d = sfit_choose(takes, dy, sfit_all(0.0F));
        }
        d = retreat(col, f, n, b, row, centred, d, of_rate);
        if (sums_only) {
            norm->first += d;
            norm->second += d * centred;
        } else {
            *of_bias += d;
            write_gradient(col, f, b, row,
                           d * norm->scale - (centred * norm->second + norm->first));
        }
    }
}

SPECIALIZED void backward_column(column *col, form f, const sfit_neuron *n, back_step *b,
                                 bool sums_only) {
    sfit_value of_bias = sfit_all(0.0F);
    if (f.plain) {
#pragma GCC unroll 4
        for (int64_t p = 0; p < col->pixels; p++) {
            backward_pixel(col, f, n, b, p, sums_only, &of_bias);
        }
    } else {
        for (int64_t p = 0; p < col->pixels; p++) {
            backward_pixel(col, f, n, b, p, sums_only, &of_bias);
        }
    }
    b->totals += col->pixels * f.window;
    if (!sums_only && f.dynamics != NO_NEURON && !f.plain && b->bias_sums) {
        add_lanes_to(b->bias_sums + col->c, col->count, of_bias * col->norm.scale);
    }
}

/* ---- A step -------------------------------------------------------------------------------- */

/* What a step needs beside its operands, and what it gives. */
typedef struct step_work {
    direction way;
    const sfit_neuron *neuron;
    emission output;  /* FORWARD's, */
    sfit_value fired; /* which adds its spikes here */
    back_step *back;
} step_work;

/* The element need not exist. In bits it is a word. */
static inline char *element_of(const sfit_tensor *x, int64_t at) {
    const uintptr_t size = x->storage == SFIT_COUNTS ? 1 : (x->storage == SFIT_BF16 ? 2 : 4);
    return (char *)((uintptr_t)x->data + (uintptr_t)at * size); // NOLINT(performance-no-int-to-ptr)
}

/* After a tile's last steps come the next tile's first, which is taken to have the same shape. */
static inline operands operands_at(const cell_job *job, int64_t step, bool backward) {
    const sfit_cell_args *a = &job->op->cell;
    const cell_tile *t = job->tile;
    int64_t ahead = backward ? step - job->lead : step + job->lead;
    if (ahead < 0 || ahead >= a->y.steps) {
        ahead += backward ? a->y.steps : -a->y.steps;
        t = job->next->pixels > 0 ? job->next : t;
    }
    return (operands){element_of(&a->z, z_step(job, step)), element_of(&a->y, step * job->y_frame),
                      element_of(&a->dz, z_step(job, step)),
                      element_of(&a->z, z_step(job, ahead) + t->z_at[0] - job->tile->z_at[0]),
                      element_of(&a->y, ahead * job->y_frame + t->y_at[0] - job->tile->y_at[0])};
}

SPECIALIZED bool y_is_packed(const step_work *w) {
    return w->way == FORWARD && (w->output == BITS || w->output == COUNTS);
}

SPECIALIZED int64_t real_bytes(form f) {
    return f.real == SFIT_F32 ? 4 : 2;
}

/* `rows` vectors, from the element `at` on. */
SPECIALIZED void fetch(const char *data, form f, int64_t at, int64_t rows) {
    for (int64_t i = 0; i < rows * LANES; i += LINE_BYTES / real_bytes(f)) {
        prefetch_real(data, f.real, at + i);
    }
}

/* A replay has fetched z already, and reads no y. */
SPECIALIZED void fetch_ahead(const column *col, form f, const step_work *w, const operands *strip,
                             const column_share *share) {
    const int64_t rows = col->pixels * f.window;
    if (w->way <= REPLAY || !is_replayed(f, col->rectifies)) {
        fetch(strip->z_ahead, f, rows > 1 ? share->z_at : col->c, rows);
    }
    if (w->way != REPLAY && !y_is_packed(w)) {
        fetch(strip->y_ahead, f, col->pixels > 1 ? share->y_at : col->c, col->pixels);
    }
}

/* A packed y stays at the tile's first channel. */
SPECIALIZED void move_to_next_column(column *col, form f, const step_work *w) {
    const int64_t bytes = LANES * real_bytes(f);
    col->at.z += bytes;
    col->at.y += y_is_packed(w) ? 0 : bytes;
    if (w->way == BACK) {
        col->at.dz += bytes;
    }
    col->c += LANES;
    col->state += col->pixels * f.window;
    col->history += col->pixels * f.window;
}

SPECIALIZED void run_column(column *col, form f, step_work *w) {
    if (w->way == REPLAY) {
        replay_column(col, f, w->neuron);
    } else if (w->way != FORWARD) {
        backward_column(col, f, w->neuron, w->back, w->way == BACK_FOR_SUMS);
    } else if (!fires(f)) {
        output_column(col, f, w->neuron);
    } else {
        w->fired +=
            f.plain ? fire_column(col, f, w->neuron) : forward_column(col, f, w->neuron, w->output);
    }
}

/* `col` is at the strip's first column, and is left at the next strip's. */
SPECIALIZED void run_strip(cell_job *job, column *col, form f, int64_t pixels, step_work *w) {
    const operands first = col->at;
    const int64_t width = job->tile->width;
    col->pixels = pixels;
    col->c = 0;
    terms *norm = job->terms;
    const column_share *share = job->shares;
    operands strip = first;
    strip.z_ahead += col->z_at[0] * real_bytes(f);
    strip.y_ahead += col->y_at[0] * real_bytes(f);
    do {
        fetch_ahead(col, f, w, &strip, share++);
        col->count = f.plain ? LANES : (int)sfit_min(LANES, width - col->c);
        col->norm = *norm;
        run_column(col, f, w);
        if (w->way == BACK_FOR_SUMS) {
            norm->first = col->norm.first;
            norm->second = col->norm.second;
        }
        move_to_next_column(col, f, w);
        norm++;
    } while (col->c < width);
    col->at = first;
    col->z_at += pixels * f.window;
    col->y_at += pixels;
    col->length += pixels;
}

SPECIALIZED void run_step(cell_job *job, form f, int64_t step, step_work *w) {
    column col = {.at = operands_at(job, step, w->way >= BACK_FOR_SUMS),
                  .step = step,
                  .z_at = job->tile->z_at,
                  .y_at = job->tile->y_at,
                  .length = job->tile->length,
                  .rectifies = job->op->cell.rectifies,
                  .state = (sfit_value *)job->room.state,
                  .history = (sfit_value *)job->room.history,
                  .plane = tile_vectors(job)};
    if (w->way != FORWARD && is_replayed(f, col.rectifies)) {
        col.history += step * sfit_history_planes(&job->neuron) * col.plane;
    }
    int64_t left = job->tile->pixels;
    for (; f.plain && f.window == 1 && left >= SFIT_STRIP_ROWS; left -= SFIT_STRIP_ROWS) {
        run_strip(job, &col, f, SFIT_STRIP_ROWS, w);
    }
    while (left > 0) {
        const int64_t pixels = f.plain ? 1 : strip_pixels(f.window, left);
        run_strip(job, &col, f, pixels, w);
        left -= pixels;
    }
}

#endif
