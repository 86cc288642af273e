/* Norm, formula and pool in one pass over time, forward and backward.
 *
 * As in the cell, a tile of neurons goes through every step before the next tile starts. The way
 * back first replays the tile, keeping only the states that each step began with. */
#include "kernels/cpu/formula_job.h"

#include "kernels/equations/norm.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

static void swap_banks(job *j, sfit_bank one, sfit_bank other) {
    for (int32_t at = 0; at < j->f->states; at++) {
        float *held = bank(j, one, at);
        j->planes[j->f->bank[one] + at].at = bank(j, other, at);
        j->planes[j->f->bank[other] + at].at = held;
    }
}

static int64_t whole_chunks(const job *j) {
    return sfit_ceil_to(tile_floats(j->tile), SFIT_PLANE_CHUNK);
}

/* ---- Sources ------------------------------------------------------------------------------- */

/* Points a register at its values within x and returns true, or else at its own plane. */
static bool point_at(job *j, int32_t which, const sfit_tensor *x, int64_t step) {
    float *within = plane_within(x, j->tile, step);
    j->planes[which].at = within ? within : own_plane(j, which);
    return within;
}

/* For a register that is only read. */
static void read_plane(job *j, int32_t which, const sfit_tensor *x, int64_t step) {
    if (!(j->is_scanned && point_at(j, which, x, step))) {
        load_plane(x, j->tile, &j->tile->rows, step, j->planes[which].at);
    }
}

/* The index of the tile's first channel in a step's statistics and sums. */
static int64_t group_first(const job *j, int64_t step) {
    return (j->cell->per_step ? step * 2 * j->tile->channels : 0) + j->tile->channel;
}

SPECIALIZED void load_normalized(const job *j, int64_t step, sfit_storage real) {
    const tile *t = j->tile;
    const int32_t width = t->width;
    const float *means = (const float *)j->cell->statistics.data + group_first(j, step);
    const float *inverses = means + t->channels;
    const float *gammas = (const float *)j->cell->gamma.data + t->channel;
    const float *betas = (const float *)j->cell->beta.data + t->channel;
    const void *z = j->cell->z.data;
    float *xhats = spare(j, SFIT_PLANE_XHAT);
    float *x = bank(j, SFIT_BANK_INPUT, 0);
    for (int32_t row = 0; row < t->rows.count; row++, xhats += width, x += width) {
        const int64_t first = row_at(&j->cell->z, &t->rows, row, step) * t->channels + t->channel;
        SIMD for (int32_t c = 0; c < width; c++) {
            const float value = real == SFIT_F32 ? ((const float *)z)[first + c]
                                                 : widen_bf16(((const uint16_t *)z)[first + c]);
            xhats[c] = sfit_norm_standardize(value, means[c], inverses[c]);
            x[c] = sfit_norm_apply(xhats[c], gammas[c], betas[c]);
        }
    }
}

/* Fills the registers that change with the step. Inputs of one step stay as they are, unless this
 * is the first that a pass loads. */
static void load_step(job *j, int64_t step, uint32_t reads, bool is_first) {
    if (j->cell->has_norm && j->cell->z.storage == SFIT_F32) {
        load_normalized(j, step, SFIT_F32);
    } else if (j->cell->has_norm) {
        load_normalized(j, step, SFIT_BF16);
    }
    for (int32_t at = j->cell->has_norm; at < j->f->inputs; at++) {
        const sfit_tensor *x = sfit_formula_input(j->cell, at);
        if (reads >> at & 1U && (is_first || x->steps > 1)) {
            read_plane(j, j->f->bank[SFIT_BANK_INPUT] + at, x, step);
        }
    }
    load_time(j, step);
}

/* What the next tile will need at a step. */
SPECIALIZED void prefetch_step(const job *j, int64_t step) {
    prefetch_plane(&j->cell->y, j->next, &j->next->sites, step);
    for (int32_t at = 0; at < j->f->inputs; at++) {
        prefetch_plane(sfit_formula_input(j->cell, at), j->next, &j->next->rows, step);
    }
    if (j->end - j->first > 1) {
        return;
    }
    /* In a scan's single step, the states and the gradients are most of what moves. */
    for (int32_t at = 0; at < j->f->states; at++) {
        prefetch_plane(&j->cell->state_in, j->next, &j->next->rows, at);
        prefetch_plane(&j->cell->state_out, j->next, &j->next->rows, at);
    }
    for (int32_t at = 0; at < j->f->inputs; at++) {
        prefetch_plane(sfit_formula_input_gradient(j->cell, at), j->next, &j->next->rows, step);
    }
}

/* A tensor of states has them where others have steps. Without data they are `otherwise`, or 0. */
static void load_states(job *j, const sfit_tensor *states, sfit_bank to, const float *otherwise) {
    const int64_t loaded = states->data ? tile_floats(j->tile) : 0;
    for (int32_t at = 0; at < j->f->states; at++) {
        if (j->is_scanned && point_at(j, j->f->bank[to] + at, states, at)) {
            continue;
        }
        if (states->data) {
            load_plane(states, j->tile, &j->tile->rows, at, bank(j, to, at));
        }
        fill_floats(bank(j, to, at) + loaded, otherwise ? otherwise[at] : 0.0F,
                    whole_chunks(j) - loaded);
    }
}

static void store_states(const job *j, const sfit_tensor *states, sfit_bank from) {
    for (int32_t at = 0; states->data && at < j->f->states; at++) {
        if (bank(j, from, at) != plane_within(states, j->tile, at)) {
            store_plane(states, j->tile, &j->tile->rows, at, bank(j, from, at), false);
        }
    }
}

/* ---- Forward ------------------------------------------------------------------------------- */

/* Returns the plane of y, which has a row for each site. */
static const float *pooled(const job *j, const float *outputs) {
    const int32_t window = sfit_cell_window(j->cell);
    const int64_t width = j->tile->width;
    const bool takes_maximum = j->cell->pooling == SFIT_POOL_MAX;
    if (window == 1) {
        return outputs;
    }
    float *y = spare(j, SFIT_PLANE_POOLED);
    for (int32_t site = 0; site < j->tile->sites.count; site++, y += width) {
        const float *so_far = outputs;
        outputs += width;
        for (int32_t place = 1; place < window; place++, outputs += width, so_far = y) {
            const float share = takes_maximum || place < window - 1 ? 1.0F : 1.0F / (float)window;
            SIMD for (int64_t c = 0; c < width; c++) {
                y[c] = sfit_select(takes_maximum, sfit_greater(so_far[c], outputs[c]),
                                   (so_far[c] + outputs[c]) * share);
            }
        }
    }
    return spare(j, SFIT_PLANE_POOLED);
}

static void count_spikes(job *j, int64_t step) {
    const int64_t width = j->tile->width;
    for (int32_t row = 0; row < j->tile->rows.count; row++) {
        if (is_alive(j, row, step)) {
            j->fired += rint(sum_of_floats(bank(j, SFIT_BANK_FIRED, 0) + row * width, width));
        }
    }
}

static void forward(job *j) {
    const sfit_cell_args *cell = j->cell;
    load_states(j, &cell->state_in, SFIT_BANK_STATE, j->f->start);
    const bool writes_within = j->is_scanned && cell->state_out.data != cell->state_in.data;
    for (int32_t at = 0; writes_within && at < j->f->states; at++) {
        point_at(j, j->f->bank[SFIT_BANK_NEXT] + at, &cell->state_out, at);
    }
    for (int64_t step = j->first; step < j->end; step++) {
        if (step > j->first) {
            swap_banks(j, SFIT_BANK_STATE, SFIT_BANK_NEXT);
        }
        prefetch_step(j, step);
        load_step(j, step, j->f->step_reads, step == j->first);
        VARIANT(interpret)(j->f->code, j->f->step, j->planes, tile_floats(j->tile));
        if (cell->fired.data && !j->op->at.replay) {
            count_spikes(j, step);
        }
        store_plane(&cell->y, j->tile, &j->tile->sites, step,
                    pooled(j, bank(j, SFIT_BANK_OUTPUT, 0)), false);
    }
    store_states(j, &cell->state_out, SFIT_BANK_NEXT);
}

/* ---- Backward ------------------------------------------------------------------------------ */

/* The code then reads and writes the history itself, so nothing is copied. */
static void point_at_history(job *j, int64_t step) {
    const sfit_formula *f = j->f;
    const int64_t pitch = j->room.pitch;
    const int64_t each_step = sfit_formula_remembered(j->cell) * pitch;
    float *planes = j->room.history + (step - j->first) * each_step;
    for (int32_t at = 0; at < f->states; at++) {
        j->planes[f->bank[SFIT_BANK_STATE] + at].at = planes + at * pitch;
        j->planes[f->bank[SFIT_BANK_NEXT] + at].at = planes + each_step + at * pitch;
    }
    if (j->cell->pooling == SFIT_POOL_MAX) {
        j->planes[f->bank[SFIT_BANK_OUTPUT]].at = planes + f->states * pitch;
    }
}

/* Only a maximum needs anything of the last step. */
static void replay(job *j) {
    const int64_t end = j->cell->pooling == SFIT_POOL_MAX ? j->end : j->end - 1;
    point_at_history(j, j->first);
    load_states(j, &j->cell->state_in, SFIT_BANK_STATE, j->f->start);
    for (int64_t step = j->first; step < end; step++) {
        point_at_history(j, step);
        load_step(j, step, j->f->step_reads, step == j->first);
        VARIANT(interpret)(j->f->code, j->f->step, j->planes, tile_floats(j->tile));
    }
}

/* The first place that holds a window's maximum takes its gradient, and leaves 0 for the others. */
static void spread_to_maxima(const job *j, float *dy, float *to) {
    const int32_t window = sfit_cell_window(j->cell);
    const int64_t width = j->tile->width;
    const float *outputs = bank(j, SFIT_BANK_OUTPUT, 0);
    const float *maxima = pooled(j, outputs);
    for (int32_t site = 0; site < j->tile->sites.count; site++, dy += width, maxima += width) {
        for (int32_t place = 0; place < window; place++, outputs += width, to += width) {
            SIMD for (int64_t c = 0; c < width; c++) {
                const bool wins = outputs[c] == maxima[c];
                to[c] = sfit_select(wins, dy[c], 0.0F);
                dy[c] = sfit_select(wins, 0.0F, dy[c]);
            }
        }
    }
}

static void load_output_gradient(const job *j, int64_t step) {
    const tile *t = j->tile;
    const int32_t window = sfit_cell_window(j->cell);
    const int64_t width = t->width;
    float *to = bank(j, SFIT_BANK_D_OUTPUT, 0);
    float *dy = window == 1 ? to : bank(j, SFIT_BANK_D_INPUT, 0); /* which is idle until the code */
    load_plane(&j->cell->y, t, &t->sites, step, dy);
    if (window > 1 && j->cell->pooling == SFIT_POOL_MAX) {
        spread_to_maxima(j, dy, to);
    } else if (window > 1) {
        const float share = 1.0F / (float)window;
        for (int32_t site = 0; site < t->sites.count; site++, dy += width) {
            for (int32_t place = 0; place < window; place++, to += width) {
                SIMD for (int64_t c = 0; c < width; c++) {
                    to[c] = share * dy[c];
                }
            }
        }
    }
}

static void add_norm_sums(const job *j, int64_t step) {
    const int64_t width = j->tile->width;
    double *sum_d = j->norm_sums + group_first(j, step);
    double *sum_d_xhat = sum_d + j->tile->channels;
    const float *d = bank(j, SFIT_BANK_D_INPUT, 0);
    const float *xhat = spare(j, SFIT_PLANE_XHAT);
    for (int32_t row = 0; row < j->tile->rows.count; row++, d += width, xhat += width) {
        SIMD for (int64_t c = 0; c < width; c++) {
            sum_d[c] += (double)d[c];
            sum_d_xhat[c] += (double)(d[c] * xhat[c]);
        }
    }
}

/* From the gradient at the norm's output to z's, in place. Without sums the means stay 0. */
static void go_back_through_norm(const job *j, int64_t step) {
    const sfit_cell_args *cell = j->cell;
    const tile *t = j->tile;
    const int64_t width = t->width;
    float *mean_d = spare(j, SFIT_PLANE_MEAN_D);
    float *mean_d_xhat = spare(j, SFIT_PLANE_MEAN_D_XHAT);
    if (cell->sums.data && (cell->per_step || step == j->end - 1)) {
        const double *sum_d = (const double *)cell->sums.data + group_first(j, step);
        const double *sum_d_xhat = sum_d + t->channels;
        const double share = sfit_norm_share(cell, &j->op->at, step);
        SIMD for (int64_t c = 0; c < width; c++) {
            mean_d[c] = (float)(sum_d[c] * share);
            mean_d_xhat[c] = (float)(sum_d_xhat[c] * share);
        }
    }
    const float *inverses =
        (const float *)cell->statistics.data + group_first(j, step) + t->channels;
    const float *gammas = (const float *)cell->gamma.data + t->channel;
    const float *xhat = spare(j, SFIT_PLANE_XHAT);
    float *d = bank(j, SFIT_BANK_D_INPUT, 0);
    for (int32_t row = 0; row < t->rows.count; row++, d += width, xhat += width) {
        SIMD for (int64_t c = 0; c < width; c++) {
            d[c] = sfit_norm_backward(d[c], xhat[c], mean_d[c], mean_d_xhat[c],
                                      gammas[c] * inverses[c]);
        }
    }
}

/* What has one step gets the sum over time, which is due only at the first. */
static bool is_due(const job *j, int32_t steps, int64_t step) {
    return steps > 1 || step == j->first;
}

static const float *summed(const job *j, const float *gradient, int32_t total, int32_t steps,
                           int64_t step) {
    if (steps > 1 || j->end - j->first == 1) {
        return gradient;
    }
    float *sum = spare(j, SFIT_PLANE_TOTALS + total);
    put_floats(sum, gradient, tile_floats(j->tile), step < j->end - 1);
    return sum;
}

static void store_input_gradients(const job *j, int64_t step) {
    if (j->cell->has_norm) {
        go_back_through_norm(j, step);
    }
    for (int32_t at = 0; at < j->f->inputs; at++) {
        const sfit_tensor *dx = sfit_formula_input_gradient(j->cell, at);
        if (!dx->data) {
            continue;
        }
        const float *plane = summed(j, bank(j, SFIT_BANK_D_INPUT, at), at, dx->steps, step);
        if (is_due(j, dx->steps, step)) {
            store_plane(dx, j->tile, &j->tile->rows, step, plane, sfit_formula_adds(j->op, at));
        }
    }
}

static void add_parameter_gradient(const job *j, int32_t index, int64_t step) {
    const int32_t steps = j->f->parameter[index].part.extent[SFIT_BY_STEP];
    const float *plane =
        summed(j, bank(j, SFIT_BANK_D_PARAMETER, index), j->f->inputs + index, steps, step);
    if (is_due(j, steps, step)) {
        add_to_parameter_sums(j, index, step, plane);
    }
}

static void backward(job *j) {
    const sfit_op *op = j->op;
    const bool replays = sfit_formula_replays(op);
    if (replays) {
        replay(j);
    }
    load_states(j, &j->cell->carry, SFIT_BANK_D_NEXT, NULL);
    for (int64_t step = j->end - 1; step >= j->first; step--) {
        if (step < j->end - 1) {
            swap_banks(j, SFIT_BANK_D_NEXT, SFIT_BANK_D_STATE);
        }
        if (sfit_neuron_is_cut_after(op->at.first_step + step, j->cell->truncate)) {
            load_states(j, &(sfit_tensor){0}, SFIT_BANK_D_NEXT, NULL);
        }
        if (replays && !j->is_scanned) {
            point_at_history(j, step);
        }
        prefetch_step(j, j->first + j->end - 1 - step);
        load_step(j, step, j->f->back_reads, step == j->end - 1);
        load_output_gradient(j, step);
        load_rate_gradient(j, step);
        VARIANT(interpret)(j->f->code, j->f->back, j->planes, tile_floats(j->tile));
        (op->kind == SFIT_OP_FORMULA_SUMS ? add_norm_sums : store_input_gradients)(j, step);
        for (int32_t at = 0; sfit_formula_learns(op) && at < j->f->parameters; at++) {
            if (j->f->parameter[at].learns) {
                add_parameter_gradient(j, at, step);
            }
        }
    }
    if (op->kind == SFIT_OP_FORMULA_BACKWARD) {
        store_states(j, &j->cell->carry, SFIT_BANK_D_STATE);
    }
}

/* ---- Walking the tiles --------------------------------------------------------------------- */

static void run_tiles(const sfit_op *op, sfit_cpu_part part) {
    job j;
    begin_job(&j, op, part);
    tiling all = tiling_of(op, part, j.room.floats);
    if (op->kind == SFIT_OP_FORMULA_SUMS) {
        j.norm_sums = sfit_formula_sums_begin(op, &all.mine);
    }
    tile tiles[2];
    next_tile(j.cell, &all, &tiles[0]);
    for (int now = 0; tiles[now].sites.count > 0; now = 1 - now) {
        next_tile(j.cell, &all, &tiles[1 - now]);
        j.tile = &tiles[now];
        j.next = &tiles[1 - now];
        load_steady_coefficients(&j);
        (op->kind == SFIT_OP_FORMULA ? forward : backward)(&j);
    }
    end_job(&j);
}

/* A silent neuron's states decay until they are subnormal and stick there, where x86 computes a
 * hundred times more slowly. So they are flushed to 0. */
void VARIANT(formula)(const sfit_op *op, sfit_cpu_part part) {
    if (sfit_formula_is_logic(op)) {
        VARIANT(formula_logic)(op, part);
        return;
    }
    sfit_kernel *run = sfit_formula_runs_by_samples(op) ? VARIANT(formula_step) : run_tiles;
#ifdef __x86_64__
    const unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | _MM_FLUSH_ZERO_ON);
    run(op, part);
    _mm_setcsr(modes);
#else
    run(op, part);
#endif
}
