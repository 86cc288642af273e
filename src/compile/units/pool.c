/* A pool that no cell has taken in. */
#include "compile/units/unit.h"

sfit_value_type sfit_pooled(const sfit_target *target, sfit_value_type value,
                            const sfit_layer *pool) {
    if (pool->pool.pooling != SFIT_POOL_AVERAGE || !sfit_is_packed(value.storage)) {
        return value;
    }
    const int64_t area = (int64_t)pool->pool.window.size[0] * pool->pool.window.size[1];
    if (pool->kind == SFIT_LAYER_ADAPTIVE_POOL && area > 1) {
        return sfit_as_real(target, value); /* the windows' areas differ */
    }
    return sfit_as_counts(target, value, value.largest_count * sfit_min(area, INT32_MAX),
                          value.scale / (float)area);
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = sfit_pooled(l->target, unit.value, layer);
    return sfit_push_unit(l, unit);
}

bool sfit_can_mark_winners(const sfit_layer *layer) {
    return layer->kind == SFIT_LAYER_POOL && layer->pool.pooling == SFIT_POOL_MAX &&
           (int64_t)layer->pool.window.size[0] * layer->pool.window.size[1] <= SFIT_MOST_PLACES;
}

sfit_pool_args *sfit_begin_pool(sfit_emitter *e, sfit_op_kind kind, const sfit_layer *pool) {
    sfit_pool_args *args = &sfit_emit_tiled(e, kind)->pool;
    args->pooling = pool->pool.pooling;
    args->window = pool->pool.window;
    args->adaptive = pool->kind == SFIT_LAYER_ADAPTIVE_POOL;
    return args;
}

int32_t sfit_emit_winners(sfit_emitter *e, sfit_value_type pooled) {
    pooled.storage = SFIT_COUNTS;
    pooled.scale = 1;
    return sfit_emit_activation(e, pooled, SFIT_MEMORY_ACTIVATIONS, "winners");
}

/* A byte for each output is less to keep than an input of reals. */
static bool marks_winners(const sfit_emitter *e, int32_t unit) {
    const sfit_value_type *value = &sfit_unit_at(e, unit)->value;
    return e->training && value->needs_gradient && !sfit_is_packed(value->storage) &&
           sfit_can_mark_winners(sfit_layer_of(e, unit));
}

static void forward(sfit_emitter *e, int32_t unit) {
    sfit_pool_args *pool = sfit_begin_pool(e, SFIT_OP_POOL, sfit_layer_of(e, unit));
    sfit_emit_use(e, &pool->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &pool->y, sfit_emit_value(e, unit), SFIT_WRITE);
    if (marks_winners(e, unit)) {
        e->units[unit].winners = sfit_emit_winners(e, sfit_unit_at(e, unit)->value);
        sfit_emit_use(e, &pool->winners, e->units[unit].winners, SFIT_WRITE);
    }
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    sfit_pool_args *pool = sfit_begin_pool(e, SFIT_OP_POOL_BACKWARD, sfit_layer_of(e, unit));
    if (marks_winners(e, unit)) {
        sfit_emit_use(e, &pool->winners, e->units[unit].winners, SFIT_READ);
    } else if (pool->pooling == SFIT_POOL_MAX) {
        sfit_emit_use(e, &pool->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    }
    sfit_emit_use(e, &pool->y, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &pool->dx, sfit_input_of(e, unit));
    sfit_emit_end(e);
}

const sfit_unit_type sfit_pool_unit = {.lower = lower, .forward = forward, .backward = backward};
