/* The max pools of a fused unit that its cell cannot do itself.
 *
 * An early pool lies between the norm and the neuron. The norm keeps or reverses the order of a
 * channel's values, so the pool runs first, on z, and the cell sees only its `peaks`:
 *
 *     forward    z -> peaks, winners | statistics of all of z | cell
 *     backward   cell sums | cell backward -> the peaks' gradient -> dz
 *
 * No other value of z gets a gradient from the pool, so the norm's sums over the peaks are its sums
 * over all. The normalised z and its gradient never exist.
 *
 * A late pool has windows that overlap, and takes the cell's spikes as bits. The gradient that
 * reaches the block is the pooled one, and the spikes' own is made when and where z is. */
#include "compile/units/fused.h"

void sfit_fused_find_peaks(sfit_emitter *e, int32_t unit, bool with_winners) {
    const sfit_unit *fused = sfit_unit_at(e, unit);
    sfit_unit_buffers *buffers = &e->units[unit];
    if (!fused->early_pool) {
        return;
    }
    sfit_value_type peaks = sfit_as_real(e->target, fused->value);
    peaks.frame = fused->early_pool->output;
    buffers->peaks = sfit_emit_activation(e, peaks, SFIT_MEMORY_ACTIVATIONS, "pooled current");
    buffers->winners = with_winners ? sfit_emit_winners(e, peaks) : SFIT_NONE;
    sfit_pool_args *pool = sfit_begin_pool(e, SFIT_OP_POOL, fused->early_pool);
    sfit_emit_use(e, &pool->x, buffers->z, SFIT_READ);
    sfit_emit_use_weights(e, &pool->gamma, fused->norm->tensors[SFIT_ROLE_WEIGHT]);
    sfit_emit_use(e, &pool->y, buffers->peaks, SFIT_WRITE);
    sfit_emit_use(e, &pool->winners, buffers->winners, SFIT_WRITE);
    sfit_emit_end(e);
}

int32_t sfit_fused_spread_peaks(sfit_emitter *e, int32_t unit) {
    const sfit_unit *fused = sfit_unit_at(e, unit);
    const sfit_unit_buffers *buffers = &e->units[unit];
    const bool reads_z = sfit_takes_batch_statistics(fused->norm);
    sfit_pool_args *pool = sfit_begin_pool(e, SFIT_OP_POOL_BACKWARD, fused->early_pool);
    sfit_emit_use(e, &pool->y, buffers->peaks, SFIT_READ);
    sfit_emit_use(e, &pool->winners, buffers->winners, SFIT_READ);
    if (reads_z) {
        pool->per_step = fused->norm->norm.per_step;
        sfit_emit_use(e, &pool->x, buffers->z, SFIT_READ);
        sfit_emit_use(e, &pool->statistics, buffers->statistics, SFIT_READ);
        sfit_emit_use(e, &pool->sums, buffers->sums, SFIT_READ);
        sfit_emit_use(e, &pool->alive, e->out->alive, SFIT_READ);
        sfit_emit_use_weights(e, &pool->gamma, fused->norm->tensors[SFIT_ROLE_WEIGHT]);
    }
    int32_t dz = buffers->z;
    if (!fused->weighted) {
        sfit_emit_gradient_term(e, &pool->dx, fused->inputs[0]);
        dz = e->units[fused->inputs[0]].gradient;
    } else if (reads_z) {
        sfit_emit_use(e, &pool->dx, dz, SFIT_MODIFY);
    } else {
        dz = sfit_emit_gradient_like(e, dz);
        sfit_emit_use(e, &pool->dx, dz, SFIT_WRITE);
    }
    sfit_emit_end(e);
    return dz;
}

void sfit_fused_pool_spikes(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_unit_at(e, unit)->late_pool;
    if (!layer) {
        return;
    }
    sfit_pool_args *pool = sfit_begin_pool(e, SFIT_OP_POOL, layer);
    sfit_emit_use(e, &pool->x, e->units[unit].spikes, SFIT_READ);
    sfit_emit_use(e, &pool->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

void sfit_fused_spread_to_spikes(sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_unit_at(e, unit)->late_pool;
    sfit_unit_buffers *buffers = &e->units[unit];
    if (!layer) {
        return;
    }
    buffers->spike_gradient = sfit_emit_gradient_like(e, buffers->spikes);
    sfit_pool_args *pool = sfit_begin_pool(e, SFIT_OP_POOL_BACKWARD, layer);
    sfit_emit_use(e, &pool->x, buffers->spikes, SFIT_READ);
    sfit_emit_use(e, &pool->y, buffers->gradient, SFIT_READ);
    sfit_emit_use(e, &pool->dx, buffers->spike_gradient, SFIT_WRITE);
    sfit_emit_end(e);
}
