/* A fused unit: x -> conv or linear -> z -> cell (norm, neuron, pool) -> y.
 *
 * A norm splits each direction into two sweeps over the samples:
 *
 *     forward    z, its sums | statistics | cell
 *     backward   cell sums | the norm's gradients | cell backward, weight and input gradients
 *
 * The block's mode says which sweeps make z anew. One that no other sweep reads is never whole.
 * fused_pool.c has the max pools that the cell cannot do itself. */
#include "compile/units/fused.h"

#include "compile/units/activity.h"

typedef struct fused {
    sfit_emitter *e;
    const sfit_unit *unit;
    sfit_unit_buffers *buffers;
    int32_t index, input;
} fused;

static fused fused_at(sfit_emitter *e, int32_t index) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    return (fused){e, unit, &e->units[index], index, unit->inputs[0]};
}

static bool has_cell(const fused *f) {
    return f->unit->norm || f->unit->neuron;
}

static bool input_needs_gradient(const fused *f) {
    bool any = false;
    for (int32_t at = 0; at < f->unit->input_count; at++) {
        any |= sfit_unit_at(f->e, f->unit->inputs[at])->value.needs_gradient;
    }
    return any;
}

static bool has_state(const fused *f) {
    return f->unit->neuron && sfit_layer_states(f->unit->neuron) > 0;
}

static bool dz_is_wanted(const fused *f) {
    return sfit_layer_is_trained(f->unit->weighted) || input_needs_gradient(f);
}

static int32_t folded_bias(const fused *f) {
    const sfit_layer *layer = sfit_folds_bias(f->e->target, f->unit) ? f->unit->weighted : NULL;
    return layer ? layer->tensors[SFIT_ROLE_BIAS] : SFIT_NO_TENSOR;
}

static bool folded_bias_is_trained(const fused *f) {
    return folded_bias(f) != SFIT_NO_TENSOR && sfit_layer_is_trained(f->unit->weighted);
}

static bool sums_the_batch(const fused *f) {
    return f->e->training && sfit_takes_batch_statistics(f->unit->norm);
}

/* A batch's mean takes a bias out again, so its gradient is the zero that it starts as. */
static bool norm_trains_bias(const fused *f) {
    return f->unit->norm && !sums_the_batch(f) && folded_bias_is_trained(f);
}

static bool norm_gives_gradients(const fused *f) {
    return sfit_layer_is_trained(f->unit->norm) || norm_trains_bias(f);
}

/* Constant statistics need the backward sums only for those gradients. */
static bool needs_sums(const fused *f) {
    return sums_the_batch(f) || (f->e->backward && norm_gives_gradients(f));
}

/* Zeroes the steps past each sample's length, so that they add nothing to a sum. */
static void mask(const fused *f, int32_t buffer) {
    sfit_emitter *e = f->e;
    if (sums_the_batch(f) && sfit_takes_lengths(e->target)) {
        sfit_port_args *port = &sfit_emit_tiled(e, SFIT_OP_MASK)->port;
        sfit_emit_use(e, &port->lengths, e->out->lengths, SFIT_READ);
        sfit_emit_use(e, &port->map.y, buffer, SFIT_MODIFY);
        e->call.occasion = SFIT_ON_LENGTHS;
        sfit_emit_end(e);
    }
}

static void make_z(const fused *f) {
    sfit_emitter *e = f->e;
    const sfit_value_type z = {.frame = (f->unit->view ? f->unit->view : f->unit->weighted)->output,
                               .storage = e->target->real,
                               .scale = 1,
                               .hoisted = f->unit->value.hoisted};
    f->buffers->z = has_cell(f) ? sfit_emit_activation(e, z, SFIT_MEMORY_ACTIVATIONS, "current")
                                : sfit_emit_value(e, f->index);
    sfit_weighted_forward(e, f->index, f->buffers->z);
    mask(f, f->buffers->z);
}

static void remake_z(const fused *f, bool wanted) {
    if (wanted && f->unit->weighted) {
        make_z(f);
    }
}

/* Peaks are a fraction of z, so the mode that would make z again whole keeps them instead. */
static bool keeps_peaks(const fused *f) {
    return f->unit->early_pool && f->e->training && f->e->block->mode <= SFIT_RECOMPUTE;
}

/* Makes anew what the cell reads on the way back. */
static void remake_operands(const fused *f, bool wanted) {
    if (wanted && !keeps_peaks(f)) {
        remake_z(f, true);
        sfit_fused_find_peaks(f->e, f->index, true);
    }
}

/* ---- The norm ------------------------------------------------------------------------------ */

/* Inference has the running statistics for every step. */
static bool per_step(const fused *f) {
    return f->unit->norm->norm.per_step && f->e->training;
}

static int32_t norm_buffer(const fused *f, int32_t words, const char *role) {
    const int64_t groups = per_step(f) && !f->unit->value.hoisted ? f->e->block->chunk_steps : 1;
    const sfit_buffer_note note =
        sfit_note(sfit_raw_shape(1, groups, words, f->unit->norm->output.channels),
                  SFIT_MEMORY_ACTIVATIONS, f->unit->norm->name, role);
    const sfit_buffer layout = {.span = f->e->chunked ? SFIT_SPAN_CHUNK : SFIT_SPAN_TIMELESS};
    return sfit_emit_buffer(f->e, note, layout);
}

static void clear_sums(const fused *f) {
    f->buffers->sums = norm_buffer(f, 2 * sizeof(double) / sizeof(float), "sums");
    sfit_emit_zero(f->e, f->buffers->sums);
}

static sfit_norm_args *describe_norm(const fused *f, sfit_op *op) {
    op->norm.per_step = per_step(f);
    const bool repeats = f->unit->value.hoisted && !f->unit->norm->norm.once;
    op->norm.repeats = repeats ? f->e->target->timesteps : 1;
    op->norm.eps = f->unit->norm->norm.eps;
    op->norm.momentum = f->unit->norm->norm.momentum;
    return &op->norm;
}

/* Begins an op that needs the finished sums. */
static sfit_norm_args *begin_barrier(const fused *f, sfit_op_kind kind) {
    sfit_emitter *e = f->e;
    sfit_norm_args *args = describe_norm(f, sfit_emit_whole(e, kind));
    if (f->buffers->z == SFIT_NONE) {
        args->x = sfit_fp32_shape(1, 1, f->unit->norm->output);
    } else {
        sfit_emit_shape(e, &args->x, f->buffers->z);
    }
    sfit_emit_use(e, &args->sums, f->buffers->sums, SFIT_READ);
    if (e->training) {
        const bool over_time = sums_the_batch(f) && !per_step(f);
        e->scheduled.reduces =
            SFIT_AXIS_BIT(SFIT_AXIS_SAMPLES) | (over_time ? SFIT_AXIS_BIT(SFIT_AXIS_TIME) : 0);
    }
    return args;
}

static void norm_sums(const fused *f) {
    sfit_norm_args *args = describe_norm(f, sfit_emit_tiled(f->e, SFIT_OP_NORM_SUMS));
    sfit_emit_use(f->e, &args->x, f->buffers->z, SFIT_READ);
    sfit_emit_use(f->e, &args->sums, f->buffers->sums, SFIT_MODIFY);
    sfit_emit_end(f->e);
}

static void norm_statistics(const fused *f) {
    sfit_emitter *e = f->e;
    const int32_t *tensors = f->unit->norm->tensors;
    f->buffers->statistics = norm_buffer(f, 2, "statistics");
    sfit_norm_args *args = begin_barrier(f, SFIT_OP_NORM_STATISTICS);
    sfit_emit_use(e, &args->statistics, f->buffers->statistics, SFIT_WRITE);
    sfit_emit_use(e, &args->alive, sums_the_batch(f) ? e->out->alive : SFIT_NONE, SFIT_READ);
    sfit_emit_use_weights(e, &args->running_mean, tensors[SFIT_ROLE_RUNNING_MEAN]);
    sfit_emit_use_weights(e, &args->running_var, tensors[SFIT_ROLE_RUNNING_VAR]);
    sfit_emit_use_weights(e, &args->bias, folded_bias(f));
    sfit_emit_end(e);
}

static void norm_gradients(const fused *f) {
    sfit_emitter *e = f->e;
    const int32_t *tensors = f->unit->norm->tensors;
    sfit_norm_args *args = begin_barrier(f, SFIT_OP_NORM_GRADIENTS);
    if (!f->unit->norm->frozen) {
        sfit_emit_use_gradient(e, &args->gamma, tensors[SFIT_ROLE_WEIGHT]);
        sfit_emit_use_gradient(e, &args->beta, tensors[SFIT_ROLE_BIAS]);
    }
    if (norm_trains_bias(f)) {
        sfit_emit_use(e, &args->statistics, f->buffers->statistics, SFIT_READ);
        sfit_emit_use_weights(e, &args->gamma_value, tensors[SFIT_ROLE_WEIGHT]);
        sfit_emit_use_gradient(e, &args->bias_gradient, folded_bias(f));
    }
    sfit_emit_end(e);
}

/* ---- The cell ------------------------------------------------------------------------------ */

static int32_t membrane_buffer(const fused *f, sfit_memory_kind kind, const char *role,
                               sfit_buffer layout) {
    const sfit_layer *neuron = f->unit->neuron;
    const sfit_tensor shape =
        sfit_fp32_shape(f->e->target->batch, sfit_layer_states(neuron), neuron->output);
    layout.axis = SFIT_AXIS_SAMPLES;
    return sfit_emit_buffer(f->e, sfit_note(shape, kind, neuron->name, role), layout);
}

/* A stream's state is no checkpoint: it lasts from call to call. */
static sfit_access state_access(const fused *f, sfit_access of_checkpoint) {
    return f->e->target->streaming ? SFIT_MODIFY : of_checkpoint;
}

static void describe_neuron(const fused *f, sfit_cell_args *cell) {
    const sfit_layer *layer = f->unit->neuron;
    cell->has_neuron = true;
    cell->neuron = layer->neuron;
    cell->emit_membrane = f->unit->emit_membrane;
    cell->truncate = f->e->target->model->truncate;
    sfit_emit_use(f->e, &cell->state_in, f->buffers->state, state_access(f, SFIT_STATE_IN));
    for (int at = 0; sfit_layer_has_parameters(layer) && at < SFIT_LEARNED_KINDS; at++) {
        sfit_emit_use_weights(f->e, &cell->learned[at], layer->tensors[SFIT_ROLE_LEARNED + at]);
    }
}

static sfit_cell_args *begin_cell(const fused *f, sfit_op_kind kind) {
    const sfit_unit *unit = f->unit;
    const bool is_written = sfit_has_equations(unit);
    sfit_cell_args *cell = &sfit_emit_tiled(f->e, is_written ? sfit_formula_op(kind) : kind)->cell;
    cell->pool_size[0] = cell->pool_size[1] = 1;
    cell->rectifies = unit->rectifies;
    if (unit->norm) {
        cell->has_norm = true;
        cell->per_step = per_step(f);
        sfit_emit_use(f->e, &cell->statistics, f->buffers->statistics, SFIT_READ);
        sfit_emit_use_weights(f->e, &cell->gamma, unit->norm->tensors[SFIT_ROLE_WEIGHT]);
        sfit_emit_use_weights(f->e, &cell->beta, unit->norm->tensors[SFIT_ROLE_BIAS]);
    } else {
        sfit_emit_use_weights(f->e, &cell->bias, folded_bias(f));
    }
    if (unit->neuron) {
        describe_neuron(f, cell);
    }
    if (unit->pool) {
        cell->pooling = unit->pool->pool.pooling;
        cell->pool_size[0] = unit->pool->pool.window.size[0];
        cell->pool_size[1] = unit->pool->pool.window.size[1];
    }
    const int32_t z = unit->early_pool ? f->buffers->peaks : f->buffers->z;
    if (is_written) {
        sfit_equations_describe(f->e, f->index, cell);
        sfit_equations_use_input(f->e, 0, z);
        sfit_recurrence_describe(f->e, f->index);
    } else {
        sfit_emit_use(f->e, &cell->z, z, SFIT_READ);
    }
    return cell;
}

static void cell_forward(const fused *f) {
    sfit_emitter *e = f->e;
    if (has_state(f) && (e->chunked || e->target->streaming)) {
        const sfit_buffer layout = {.tenure = e->chunked ? SFIT_CHECKPOINT : SFIT_PERSISTENT,
                                    .copies = e->checkpoints};
        f->buffers->state = membrane_buffer(f, SFIT_MEMORY_MEMBRANES, "membranes", layout);
    }
    sfit_value_type output = f->unit->value;
    output.frame = f->unit->neuron && !f->unit->pool ? f->unit->neuron->output : output.frame;
    int32_t *y = f->unit->late_pool ? &f->buffers->spikes : &f->buffers->value;
    sfit_cell_args *cell = begin_cell(f, SFIT_OP_CELL);
    *y = sfit_emit_output_buffer(e, output);
    sfit_emit_use(e, &cell->y, *y, SFIT_WRITE);
    sfit_emit_use(e, &cell->state_out, f->buffers->state, state_access(f, SFIT_STATE_OUT));
    if (sfit_counts_spikes(e, f->unit)) {
        e->call.neuron_layer = (int32_t)(f->unit->neuron - e->target->model->layers);
        sfit_emit_use_observation(e, &cell->fired, e->call.neuron_layer,
                                  offsetof(sfit_observation, fired));
        sfit_emit_use(e, &cell->lengths, e->out->lengths, SFIT_READ);
    }
    if (f->unit->wide) {
        e->call.extra_bytes = (double)sfit_tensor_bytes(&cell->y);
    }
    e->scheduled.forward_work += (double)sfit_elements(&cell->y);
    sfit_emit_end(e);
    sfit_emit_recurrent_activity(e, f->index);
}

static sfit_cell_args *begin_cell_backward(const fused *f, sfit_op_kind kind) {
    sfit_cell_args *cell = begin_cell(f, kind);
    const int32_t dy = f->unit->late_pool ? f->buffers->spike_gradient : f->buffers->gradient;
    sfit_emit_use(f->e, &cell->y, dy, SFIT_READ);
    if (f->buffers->rate_gradient != SFIT_NONE) {
        sfit_emit_use(f->e, &cell->rate_gradient, f->buffers->rate_gradient, SFIT_READ);
        sfit_emit_use(f->e, &cell->lengths, f->e->out->lengths, SFIT_READ);
    }
    return cell;
}

static void cell_sums(const fused *f) {
    sfit_cell_args *cell = begin_cell_backward(f, SFIT_OP_CELL_SUMS);
    sfit_emit_use(f->e, &cell->carry, f->buffers->carry, SFIT_READ);
    sfit_emit_use(f->e, &cell->sums, f->buffers->sums, SFIT_MODIFY);
    sfit_emit_end(f->e);
}

/* Returns the buffer of z's gradient: after a convolution, z's own. */
static int32_t cell_backward(const fused *f) {
    sfit_emitter *e = f->e;
    const sfit_layer *neuron = f->unit->neuron;
    sfit_cell_args *cell = begin_cell_backward(f, SFIT_OP_CELL_BACKWARD);
    sfit_emit_use(e, &cell->carry, f->buffers->carry, SFIT_MODIFY);
    if (sums_the_batch(f) && !f->unit->early_pool) {
        sfit_emit_use(e, &cell->sums, f->buffers->sums, SFIT_READ);
        sfit_emit_use(e, &cell->alive, e->out->alive, SFIT_READ);
    }
    for (int at = 0; sfit_layer_is_trained(neuron) && at < SFIT_LEARNED_KINDS; at++) {
        sfit_emit_add_to_gradient(e, &cell->learned_gradient[at],
                                  neuron->tensors[SFIT_ROLE_LEARNED + at]);
    }
    if (!f->unit->norm && folded_bias_is_trained(f)) {
        sfit_emit_add_to_gradient(e, &cell->bias_gradient, folded_bias(f));
    }
    int32_t dz = f->unit->early_pool ? f->buffers->peaks : f->buffers->z;
    if (f->unit->weighted || f->unit->early_pool) {
        sfit_emit_use(e, &cell->dz, dz, SFIT_MODIFY);
    } else if (sfit_has_equations(f->unit) && !f->unit->norm) {
        sfit_equations_end_backward(e, f->index);
        return SFIT_NONE;
    } else if (input_needs_gradient(f)) {
        sfit_emit_gradient_term(e, &cell->dz, f->input);
        dz = e->units[f->input].gradient;
    } else {
        dz = sfit_emit_gradient_like(e, dz);
        sfit_emit_use(e, &cell->dz, dz, SFIT_WRITE);
    }
    sfit_emit_end(e);
    return dz;
}

/* ---- The unit ------------------------------------------------------------------------------ */

void sfit_fused_prologue(sfit_emitter *e, int32_t unit) {
    const fused f = fused_at(e, unit);
    if (needs_sums(&f)) {
        clear_sums(&f);
    }
    if (!e->backward && e->training && f.unit->norm && !sums_the_batch(&f)) {
        norm_statistics(&f); /* they need no z, so one sweep over the samples does it all */
    }
    if (e->backward) {
        f.buffers->rate_gradient = sfit_emit_rate_gradient(e, unit);
    }
    sfit_equations_prologue(e, unit);
}

void sfit_fused_forward(sfit_emitter *e, int32_t unit) {
    const fused f = fused_at(e, unit);
    if (f.unit->weighted) {
        make_z(&f);
    } else {
        f.buffers->z = e->units[f.input].value;
        mask(&f, f.buffers->z);
    }
    const bool peaks_first = sums_the_batch(&f) && e->block->mode != SFIT_STREAM_TILES;
    if (peaks_first) {
        sfit_fused_find_peaks(e, unit, keeps_peaks(&f));
    }
    if (sums_the_batch(&f)) {
        norm_sums(&f);
        sfit_emit_sum_over_ranks(e, f.buffers->sums, false);
    }
    if (sums_the_batch(&f) || (f.unit->norm && !e->training)) {
        norm_statistics(&f);
        remake_z(&f, e->block->mode == SFIT_STREAM_TILES);
    }
    if (!peaks_first) {
        sfit_fused_find_peaks(e, unit, keeps_peaks(&f));
    }
    if (has_cell(&f)) {
        cell_forward(&f);
        sfit_fused_pool_spikes(e, unit);
    }
}

void sfit_fused_backward(sfit_emitter *e, int32_t unit) {
    const fused f = fused_at(e, unit);
    const bool cell_goes_back =
        has_cell(&f) && (dz_is_wanted(&f) || f.buffers->carry != SFIT_NONE ||
                         sfit_layer_is_trained(f.unit->neuron));
    remake_operands(&f, has_cell(&f) && e->block->mode != SFIT_KEEP);
    sfit_fused_spread_to_spikes(e, unit);
    if (needs_sums(&f)) {
        cell_sums(&f);
        if (norm_gives_gradients(&f)) {
            norm_gradients(&f); /* from this rank's own sums, like any other gradient */
        }
        sfit_emit_end_sweep(e);
        if (sums_the_batch(&f)) {
            sfit_emit_sum_over_ranks(e, f.buffers->sums, false);
        }
        if (cell_goes_back && e->block->mode >= SFIT_STREAM_TILES_BACKWARD) {
            remake_operands(&f, true);
            sfit_fused_spread_to_spikes(e, unit);
        }
    }
    sfit_recurrence_remake(e, unit);
    int32_t dz = cell_goes_back ? cell_backward(&f) : f.buffers->gradient;
    sfit_recurrence_weight_gradients(e, unit);
    if (dz_is_wanted(&f) && f.unit->early_pool) {
        remake_z(&f, sums_the_batch(&f) && e->block->mode == SFIT_RECOMPUTE);
        dz = sfit_fused_spread_peaks(e, unit);
    }
    if (dz_is_wanted(&f)) {
        mask(&f, dz);
    }
    if (dz_is_wanted(&f) && f.unit->weighted) {
        sfit_weighted_backward(e, unit, dz);
    }
}

void sfit_fused_clear_carry(sfit_emitter *e, int32_t unit) {
    const fused f = fused_at(e, unit);
    if (has_state(&f) && f.unit->value.needs_gradient && !e->windows) {
        f.buffers->carry =
            membrane_buffer(&f, SFIT_MEMORY_GRADIENTS, "membrane gradient", (sfit_buffer){0});
        sfit_emit_zero(e, f.buffers->carry);
    }
}
