/* Norm, neuron, pool and packing in one pass over time, forward and backward.
 *
 * A tile of neurons goes through every step before the next tile starts, so its membranes never
 * leave the cache. */
#include "kernels/cpu/cell_steps.h"

#include <string.h>

enum {
    FLOATS_AHEAD = 1024,          /* fetching so far ahead hides the wait for memory */
    STEPS_SUMMED_IN_FLOAT = 4,    /* of a norm that has one group for all */
    STEPS_COUNTED_IN_FLOAT = 1024 /* a tile's spikes in so many stay below 2^24 in each lane */
};

static emission emission_of(const sfit_cell_args *a) {
    if (sfit_is_packed(a->y.storage)) {
        return a->y.storage == SFIT_BITS ? BITS : COUNTS;
    }
    if (a->emit_membrane) {
        return MEMBRANES;
    }
    return a->pooling == SFIT_POOL_AVERAGE ? REAL_AVERAGES : REAL_MAXIMA;
}

/* A pass goes through the steps from `first`. */
static inline bool has_new_terms(const cell_job *job, int64_t step, int64_t first) {
    return step == first || job->op->cell.per_step;
}

SPECIALIZED void forward(cell_job *job, form f, const sfit_neuron n) {
    const int64_t steps = job->op->cell.y.steps;
    const emission output = f.plain ? BITS : emission_of(&job->op->cell);
    for (int64_t step = 0; step < steps;) {
        step_work work = {.way = FORWARD, .neuron = &n, .output = fires(f) ? output : MEMBRANES};
        for (const int64_t end = sfit_min(step + STEPS_COUNTED_IN_FLOAT, steps); step < end;
             step++) {
            if (has_new_terms(job, step, 0)) {
                find_terms(job, step);
            }
            run_step(job, f, step, &work);
        }
        job->fired += sum_of_lanes(work.fired);
    }
}

SPECIALIZED void replay(cell_job *job, form f, const sfit_neuron n) {
    const sfit_cell_args *a = &job->op->cell;
    for (int64_t step = 0; is_replayed(f, a->rectifies) && step < a->y.steps; step++) {
        if (has_new_terms(job, step, 0)) {
            find_terms(job, step);
        }
        run_step(job, f, step, &(step_work){.way = REPLAY, .neuron = &n});
    }
}

SPECIALIZED void run_forward(cell_job *job, form f, sfit_neuron n, bool replays) {
    if (replays) {
        replay(job, f, n);
    } else {
        forward(job, f, n);
    }
}

/* A plain neuron has one kind of reset, and these constants take the other's arithmetic away. */
SPECIALIZED void with_reset(cell_job *job, form f, bool replays) {
    sfit_neuron n = job->neuron;
    if (!f.plain || !fires(f)) {
        run_forward(job, f, n, replays);
    } else if (n.hard_reset != 0.0F) {
        n.hard_reset = 1.0F;
        n.subtract = 0.0F;
        run_forward(job, f, n, replays);
    } else {
        n.hard_reset = 0.0F;
        run_forward(job, f, n, replays);
    }
}

/* Steps come last to first, so a z of one step gets its total at step 0. */
static inline back_step back_step_at(const cell_job *job, int64_t step) {
    const sfit_cell_args *a = &job->op->cell;
    return (back_step){.of_membrane = a->emit_membrane,
                       .of_maximum = a->pooling == SFIT_POOL_MAX,
                       .share = a->pooling == SFIT_POOL_AVERAGE ? 1.0F / (float)job->window : 1.0F,
                       .adds_total = a->z.steps == 1 && step < a->y.steps - 1,
                       .keeps_total = a->z.steps == 1 && step > 0,
                       .adds_dz = job->op->accumulate,
                       .only_writes = !job->op->accumulate && a->z.steps == a->y.steps,
                       .rate_gradient = a->rate_gradient.data,
                       .bias_sums = job->bias_sums ? job->bias_sums + job->tile->channel : NULL,
                       .totals = (sfit_value *)job->room.over_time};
}

SPECIALIZED void backward(cell_job *job, form f, const sfit_neuron n, direction way) {
    const sfit_cell_args *a = &job->op->cell;
    for (int64_t step = a->y.steps - 1; step >= 0; step--) {
        if (sfit_neuron_is_cut_after(job->op->at.first_step + step, a->truncate)) {
            fill_state(job, 0.0F);
        }
        if (has_new_terms(job, step, a->y.steps - 1)) {
            find_terms(job, step);
            if (way == BACK && a->sums.data) {
                find_gradient_terms(job, step);
            }
        }
        back_step b = back_step_at(job, step);
        run_step(job, f, step, &(step_work){.way = way, .neuron = &n, .back = &b});
        if (way == BACK_FOR_SUMS && (a->per_step || step % STEPS_SUMMED_IN_FLOAT == 0)) {
            collect_sums(job, step);
        }
        for (int kind = 0; f.dynamics == UNFOLDED && way == BACK && kind < SFIT_LEARNED_KINDS;
             kind++) {
            job->learned[kind] += sum_of_lanes(b.learned[kind]);
        }
    }
}

/* The commonest surrogate is so little arithmetic that the branches on a neuron's kind would tell.
 */
SPECIALIZED void with_surrogate(cell_job *job, form f, direction way) {
    sfit_neuron n = job->neuron;
    if (f.plain && fires(f) && n.surrogate == SFIT_SURROGATE_ATAN && n.reset_gradient == 0.0F) {
        n.surrogate = SFIT_SURROGATE_ATAN;
        n.reset_gradient = 0.0F;
        backward(job, f, n, way);
    } else {
        backward(job, f, n, way);
    }
}

/* ---- Choosing a form ----------------------------------------------------------------------- */

typedef void tile_pass(cell_job *job);

typedef struct tile_passes {
    tile_pass *forward, *replay, *sums, *backward;
} tile_passes;

#define PASSES(name, ...)                                                                          \
    static void name##_forward(cell_job *job) {                                                    \
        with_reset(job, (form){__VA_ARGS__}, false);                                               \
    }                                                                                              \
    static void name##_replay(cell_job *job) {                                                     \
        with_reset(job, (form){__VA_ARGS__}, true);                                                \
    }                                                                                              \
    static void name##_sums(cell_job *job) {                                                       \
        with_surrogate(job, (form){__VA_ARGS__}, BACK_FOR_SUMS);                                   \
    }                                                                                              \
    static void name##_backward(cell_job *job) {                                                   \
        with_surrogate(job, (form){__VA_ARGS__}, BACK);                                            \
    }                                                                                              \
    static const tile_passes name = {name##_forward, name##_replay, name##_sums, name##_backward}

PASSES(fp32_norm, SFIT_F32, NO_NEURON, 1, true);
PASSES(bf16_norm, SFIT_BF16, NO_NEURON, 1, true);
PASSES(any_norm, job->op->cell.z.storage, NO_NEURON, 1, false);
PASSES(fp32_integrator, SFIT_F32, INTEGRATOR, 1, true);
PASSES(any_integrator, job->op->cell.z.storage, INTEGRATOR, 1, false);
PASSES(fp32_plain, SFIT_F32, FOLDED, 1, true);
PASSES(bf16_plain, SFIT_BF16, FOLDED, 1, true);
PASSES(fp32_plain_by_four, SFIT_F32, FOLDED, 4, true);
PASSES(bf16_plain_by_four, SFIT_BF16, FOLDED, 4, true);
PASSES(unpooled_folded, job->op->cell.z.storage, FOLDED, 1, false);
PASSES(any_folded, job->op->cell.z.storage, FOLDED, job->window, false);
PASSES(unpooled_unfolded, job->op->cell.z.storage, UNFOLDED, 1, false);
PASSES(any_unfolded, job->op->cell.z.storage, UNFOLDED, job->window, false);

/* The usual cell, whose loops need none of the branches for the rest. */
static bool is_plain(const cell_job *job) {
    const sfit_cell_args *a = &job->op->cell;
    const bool fills_bytes = LANES >= 8 && a->y.storage == SFIT_BITS && a->z.channels % 32 == 0;
    return (job->op->kind == SFIT_OP_CELL ? fills_bytes : a->z.channels % LANES == 0) &&
           (job->window == 1 || (job->window == 4 && a->pooling == SFIT_POOL_MAX)) &&
           (a->neuron.hard_reset == 0.0F || a->neuron.subtract == 0.0F) && !a->emit_membrane &&
           !a->lengths.data && !a->rate_gradient.data && !job->bias_sums;
}

static bool is_integrator(const sfit_cell_args *a) {
    return a->emit_membrane && a->neuron.fire_at == INFINITY && a->neuron.reset_gradient == 0.0F &&
           !a->rate_gradient.data;
}

static const tile_passes *passes_for(const cell_job *job) {
    const sfit_cell_args *a = &job->op->cell;
    const bool fp32 = a->z.storage == SFIT_F32;
    const bool fills_vectors = a->z.channels % LANES == 0;
    if (!a->has_neuron && fills_vectors) {
        return fp32 ? &fp32_norm : &bf16_norm;
    }
    if (!a->has_neuron) {
        return &any_norm;
    }
    if (a->neuron.unfolded) {
        return job->window == 1 ? &unpooled_unfolded : &any_unfolded;
    }
    if (is_integrator(a)) {
        return fp32 && fills_vectors && !job->bias_sums ? &fp32_integrator : &any_integrator;
    }
    if (!is_plain(job)) {
        return job->window == 1 ? &unpooled_folded : &any_folded;
    }
    if (job->window == 1) {
        return fp32 ? &fp32_plain : &bf16_plain;
    }
    return fp32 ? &fp32_plain_by_four : &bf16_plain_by_four;
}

static void run_tile(cell_job *job, const tile_passes *passes) {
    const sfit_cell_args *a = &job->op->cell;
    if (a->has_neuron) {
        load_state(job, &a->state_in, job->neuron.initial);
    }
    if (job->op->kind == SFIT_OP_CELL) {
        passes->forward(job);
        store_state(job, &a->state_out);
        return;
    }
    if (a->has_neuron) {
        passes->replay(job);
        load_state(job, &a->carry, 0.0F);
    }
    if (job->op->kind == SFIT_OP_CELL_SUMS) {
        passes->sums(job);
        return;
    }
    passes->backward(job);
    store_state(job, &a->carry);
}

/* ---- Walking the tiles --------------------------------------------------------------------- */

static void run_tiles(cell_job *job, const sfit_territory *mine) {
    const tile_passes *passes = passes_for(job);
    cell_tile tiles[2] = {0};
    int64_t site = mine->sites.begin;
    place_tile(job, mine, site, mine->channels.begin, &tiles[0]);
    for (int now = 0; tiles[now].pixels > 0; now = 1 - now) {
        int64_t channel = tiles[now].channel + tiles[now].width;
        if (channel == mine->channels.end) {
            channel = mine->channels.begin;
            site += tiles[now].pixels;
        }
        place_tile(job, mine, site, channel, &tiles[1 - now]);
        job->tile = &tiles[now];
        job->next = &tiles[1 - now];
        share_out_fetching(job);
        run_tile(job, passes);
    }
    job->tile = job->next = NULL;
}

/* Pixels past the last window get only the gradient that comes through the norm's statistics. */
static void write_margins(cell_job *job, sfit_cpu_part part) {
    const sfit_cell_args *a = &job->op->cell;
    tile_pass *const pass = any_norm.backward;
    const int64_t covered_rows = (int64_t)a->y.height * a->pool_size[0];
    const int64_t covered_columns = (int64_t)a->y.width * a->pool_size[1];
    const sfit_range lines = sfit_share((int64_t)a->z.samples * a->z.height, 1, part);
    cell_tile t = {0};
    job->window = 1;
    job->tile = job->next = &t;
    for (t.channel = 0; t.channel < a->z.channels; t.channel += t.width) {
        t.width = sfit_min(job->room.width, a->z.channels - t.channel);
        for (int64_t line = lines.begin; line < lines.end; line++) {
            const int64_t row = line % a->z.height;
            for (int64_t x = row < covered_rows ? covered_columns : 0; x < a->z.width; x++) {
                t.y_at[t.pixels] = NO_OUTPUT;
                t.z_at[t.pixels++] = z_element(&a->z, line / a->z.height, row, x) + t.channel;
                if (t.pixels == job->room.pixels) {
                    pass(job);
                    t.pixels = 0;
                }
            }
        }
        if (t.pixels > 0) {
            pass(job);
            t.pixels = 0;
        }
    }
    job->tile = job->next = NULL;
}

/* CELL, CELL_SUMS and CELL_BACKWARD. */
void VARIANT(cell)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_cell_args *a = &op->cell;
    const sfit_territory mine = sfit_territory_of(&a->y, part);
    cell_job job = {.op = op,
                    .neuron = sfit_neuron_with(a->neuron, a->learned),
                    .room = sfit_cell_layout_of(op, part),
                    .window = (int64_t)a->pool_size[0] * a->pool_size[1],
                    .z_frame = sfit_pixels(&a->z) * a->z.channels,
                    .y_frame = sfit_pixels(&a->y) * y_units(&a->y, a->y.channels)};
    job.lead = sfit_min(a->y.steps,
                        sfit_ceil_div(FLOATS_AHEAD, job.room.pixels * job.window * job.room.width));
    for (int64_t k = 0; k < job.window; k++) {
        job.place_at[k] = z_element(&a->z, 0, k / a->pool_size[1], k % a->pool_size[1]);
    }
    if (op->kind == SFIT_OP_CELL_SUMS) {
        job.sums = sfit_channel_sums_begin(op, &mine);
    }
    if (op->kind == SFIT_OP_CELL_BACKWARD && a->bias_gradient.data) {
        job.bias_sums = sfit_bias_sums_begin(op, &mine, part.count);
    }
    run_tiles(&job, &mine);
    if (op->kind == SFIT_OP_CELL && a->fired.data && !op->at.replay) {
        (void)__atomic_fetch_add((uint64_t *)a->fired.data, (uint64_t)job.fired, __ATOMIC_RELAXED);
    }
    if (op->kind == SFIT_OP_CELL_BACKWARD && a->neuron.unfolded) {
        memcpy(sfit_learned_sums_of(op, part), job.learned, sizeof job.learned);
    }
    if (op->kind == SFIT_OP_CELL_BACKWARD && a->pooling != SFIT_POOL_NONE) {
        write_margins(&job, part);
    }
}
