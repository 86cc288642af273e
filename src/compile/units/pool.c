/* A pool that no cell has taken in. */
#include "compile/units/unit.h"

sfit_value_type sfit_pooled(const sfit_target *target, sfit_value_type value,
                            const sfit_layer *pool) {
    if (pool->pool.pooling != SFIT_POOL_AVERAGE || !sfit_is_packed(value.storage)) {
        return value;
    }
    const int64_t area = (int64_t)pool->pool.window.size[0] * pool->pool.window.size[1];
    return sfit_as_counts(target, value, value.largest_count * sfit_min(area, INT32_MAX),
                          value.scale / (float)area);
}

static int32_t lower(sfit_lowering *l, const sfit_layer *layer) {
    sfit_unit unit = sfit_unit_for(l, layer);
    unit.value = sfit_pooled(l->target, unit.value, layer);
    return sfit_push_unit(l, unit);
}

static sfit_pool_args *begin_pool(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    sfit_pool_args *pool = &sfit_emit_tiled(e, kind)->pool;
    pool->pooling = sfit_layer_of(e, unit)->pool.pooling;
    pool->window = sfit_layer_of(e, unit)->pool.window;
    if (kind == SFIT_OP_POOL || pool->pooling == SFIT_POOL_MAX) {
        sfit_emit_use(e, &pool->x, e->units[sfit_input_of(e, unit)].value, SFIT_READ);
    }
    return pool;
}

static void forward(sfit_emitter *e, int32_t unit) {
    sfit_pool_args *pool = begin_pool(e, SFIT_OP_POOL, unit);
    sfit_emit_use(e, &pool->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

static void backward(sfit_emitter *e, int32_t unit) {
    sfit_pool_args *pool = begin_pool(e, SFIT_OP_POOL_BACKWARD, unit);
    sfit_emit_use(e, &pool->y, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &pool->dx, sfit_input_of(e, unit));
    sfit_emit_end(e);
}

const sfit_unit_type sfit_pool_unit = {.lower = lower, .forward = forward, .backward = backward};
