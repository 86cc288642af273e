/* The light units, forward beside backward, and the table of all units. */
#include "compile/emit.h"

static const sfit_unit *unit_at(const sfit_emitter *e, int32_t unit) {
    return &e->program->units.at[unit];
}

static int32_t input_of(const sfit_emitter *e, int32_t unit) {
    return unit_at(e, unit)->inputs[0];
}

static const sfit_layer *layer_of(const sfit_emitter *e, int32_t unit) {
    return &e->target->model->layers[unit_at(e, unit)->first_layer];
}

int32_t sfit_emit_value(sfit_emitter *e, int32_t unit) {
    const sfit_value_type value = unit_at(e, unit)->value;
    const sfit_memory_kind kind =
        sfit_is_packed(value.storage) ? SFIT_MEMORY_SPIKES : SFIT_MEMORY_ACTIVATIONS;
    e->units[unit].value = sfit_emit_activation(e, value, kind, "output");
    return e->units[unit].value;
}

/* These two begin a map op and give it its operands; the caller ends it. */
static sfit_map_args *map_forward(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    sfit_map_args *map = &sfit_emit_tiled(e, kind)->map;
    sfit_emit_use(e, &map->x, e->units[input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &map->y, sfit_emit_value(e, unit), SFIT_WRITE);
    return map;
}

static sfit_map_args *map_backward(sfit_emitter *e, sfit_op_kind kind, int32_t unit,
                                   int32_t input) {
    sfit_map_args *map = &sfit_emit_tiled(e, kind)->map;
    sfit_emit_use(e, &map->x, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &map->y, input);
    return map;
}

static sfit_pool_args *begin_pool(sfit_emitter *e, sfit_op_kind kind, int32_t unit) {
    sfit_pool_args *pool = &sfit_emit_tiled(e, kind)->pool;
    pool->pooling = layer_of(e, unit)->pool.pooling;
    pool->window = layer_of(e, unit)->pool.window;
    if (kind == SFIT_OP_POOL || pool->pooling == SFIT_POOL_MAX) {
        sfit_emit_use(e, &pool->x, e->units[input_of(e, unit)].value, SFIT_READ);
    }
    return pool;
}

static void pool_forward(sfit_emitter *e, int32_t unit) {
    sfit_pool_args *pool = begin_pool(e, SFIT_OP_POOL, unit);
    sfit_emit_use(e, &pool->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

static void pool_backward(sfit_emitter *e, int32_t unit) {
    sfit_pool_args *pool = begin_pool(e, SFIT_OP_POOL_BACKWARD, unit);
    sfit_emit_use(e, &pool->y, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &pool->dx, input_of(e, unit));
    sfit_emit_end(e);
}

static void join_forward(sfit_emitter *e, int32_t unit) {
    const bool adds = unit_at(e, unit)->kind == SFIT_UNIT_ADD;
    sfit_map_args *map = map_forward(e, adds ? SFIT_OP_ADD : SFIT_OP_CONCAT, unit);
    sfit_emit_use(e, &map->x2, e->units[unit_at(e, unit)->inputs[1]].value, SFIT_READ);
    sfit_emit_end(e);
}

/* Both inputs get the sum's gradient. One that has no gradient yet inherits the buffer. */
static void add_backward(sfit_emitter *e, int32_t unit) {
    int32_t heir = SFIT_NONE;
    for (int side = 0; side < 2; side++) {
        const int32_t input = unit_at(e, unit)->inputs[side];
        if (!unit_at(e, input)->value.needs_gradient) {
            continue;
        }
        if (heir == SFIT_NONE && e->units[input].gradient == SFIT_NONE &&
            input != unit_at(e, unit)->inputs[1 - side]) {
            heir = input;
            continue;
        }
        map_backward(e, SFIT_OP_COPY, unit, input);
        sfit_emit_end(e);
    }
    if (heir != SFIT_NONE) {
        e->units[heir].gradient = e->units[unit].gradient;
    }
}

static void concat_backward(sfit_emitter *e, int32_t unit) {
    int32_t first_channel = 0;
    for (int side = 0; side < 2; side++) {
        const int32_t input = unit_at(e, unit)->inputs[side];
        if (unit_at(e, input)->value.needs_gradient) {
            map_backward(e, SFIT_OP_SLICE, unit, input)->first_channel = first_channel;
            sfit_emit_end(e);
        }
        first_channel = unit_at(e, input)->value.frame.channels;
    }
}

static void upsample_forward(sfit_emitter *e, int32_t unit) {
    sfit_upsample_args *args = &sfit_emit_tiled(e, SFIT_OP_UPSAMPLE)->upsample;
    args->how = layer_of(e, unit)->upsample;
    sfit_emit_use(e, &args->x, e->units[input_of(e, unit)].value, SFIT_READ);
    sfit_emit_use(e, &args->y, sfit_emit_value(e, unit), SFIT_WRITE);
    sfit_emit_end(e);
}

static void upsample_backward(sfit_emitter *e, int32_t unit) {
    sfit_upsample_args *args = &sfit_emit_tiled(e, SFIT_OP_UPSAMPLE_BACKWARD)->upsample;
    args->how = layer_of(e, unit)->upsample;
    sfit_emit_use(e, &args->y, e->units[unit].gradient, SFIT_READ);
    sfit_emit_gradient_term(e, &args->x, input_of(e, unit));
    sfit_emit_end(e);
}

static void end_shift(sfit_emitter *e, sfit_map_args *map, int32_t unit, int32_t direction) {
    map->shift[0] = direction * layer_of(e, unit)->pad_before[0];
    map->shift[1] = direction * layer_of(e, unit)->pad_before[1];
    sfit_emit_end(e);
}

static void pad_forward(sfit_emitter *e, int32_t unit) {
    end_shift(e, map_forward(e, SFIT_OP_SHIFT, unit), unit, 1);
}

static void pad_backward(sfit_emitter *e, int32_t unit) {
    end_shift(e, map_backward(e, SFIT_OP_SHIFT, unit, input_of(e, unit)), unit, -1);
}

static void end_activation(sfit_emitter *e, sfit_map_args *map, int32_t unit) {
    map->activation = layer_of(e, unit)->activation.type;
    map->negative_slope = layer_of(e, unit)->activation.negative_slope;
    sfit_emit_end(e);
}

static void activation_forward(sfit_emitter *e, int32_t unit) {
    end_activation(e, map_forward(e, SFIT_OP_ACTIVATE, unit), unit);
}

/* The slope is read from the output, which the next layer keeps anyway. */
static void activation_backward(sfit_emitter *e, int32_t unit) {
    sfit_map_args *map = map_backward(e, SFIT_OP_ACTIVATE_BACKWARD, unit, input_of(e, unit));
    sfit_emit_use(e, &map->x2, e->units[unit].value, SFIT_READ);
    end_activation(e, map, unit);
}

static void end_dropout(sfit_emitter *e, sfit_map_args *map, int32_t unit) {
    const sfit_layer *layer = layer_of(e, unit);
    map->mask_per_step = layer->dropout.per_step;
    map->layer = (uint32_t)unit_at(e, unit)->first_layer;
    map->p = layer->dropout.p;
    map->keep_scale = sfit_keep_scale(layer);
    sfit_emit_end(e);
}

static void dropout_forward(sfit_emitter *e, int32_t unit) {
    end_dropout(e, map_forward(e, SFIT_OP_DROPOUT, unit), unit);
}

static void dropout_backward(sfit_emitter *e, int32_t unit) {
    end_dropout(e, map_backward(e, SFIT_OP_DROPOUT, unit, input_of(e, unit)), unit);
}

static void reshape_forward(sfit_emitter *e, int32_t unit) {
    map_forward(e, SFIT_OP_RESHAPE, unit);
    sfit_emit_end(e);
}

static void reshape_backward(sfit_emitter *e, int32_t unit) {
    map_backward(e, SFIT_OP_RESHAPE, unit, input_of(e, unit));
    sfit_emit_end(e);
}

static void repeat_forward(sfit_emitter *e, int32_t unit) {
    map_forward(e, SFIT_OP_REPEAT, unit);
    sfit_emit_end(e);
}

static void repeat_backward(sfit_emitter *e, int32_t unit) {
    map_backward(e, SFIT_OP_SUM_TIME, unit, input_of(e, unit));
    sfit_emit_end(e);
}

static void enter_forward(sfit_emitter *e, int32_t unit) {
    map_forward(e, SFIT_OP_COPY, unit)->x_is_whole = true;
    sfit_emit_end(e);
}

static void enter_backward(sfit_emitter *e, int32_t unit) {
    map_backward(e, SFIT_OP_COPY, unit, input_of(e, unit))->y_is_whole = true;
    sfit_emit_end(e);
}

static void leave_forward(sfit_emitter *e, int32_t unit) {
    e->chunked = false; /* so that the value's buffer spans all of time */
    map_forward(e, SFIT_OP_COPY, unit)->y_is_whole = true;
    e->chunked = true;
    e->scheduled.once = true;
    sfit_emit_end(e);
}

static void leave_backward(sfit_emitter *e, int32_t unit) {
    map_backward(e, SFIT_OP_COPY, unit, input_of(e, unit))->x_is_whole = true;
    sfit_emit_end(e);
}

static const struct {
    void (*forward)(sfit_emitter *e, int32_t unit);
    void (*backward)(sfit_emitter *e, int32_t unit);
} EMIT[SFIT_UNIT_KINDS] = {
    [SFIT_UNIT_INPUT] = {sfit_emit_input, sfit_emit_input_gradient},
    [SFIT_UNIT_FUSED] = {sfit_emit_fused_forward, sfit_emit_fused_backward},
    [SFIT_UNIT_POOL] = {pool_forward, pool_backward},
    [SFIT_UNIT_ADD] = {join_forward, add_backward},
    [SFIT_UNIT_CONCAT] = {join_forward, concat_backward},
    [SFIT_UNIT_UPSAMPLE] = {upsample_forward, upsample_backward},
    [SFIT_UNIT_PAD] = {pad_forward, pad_backward},
    [SFIT_UNIT_ACTIVATION] = {activation_forward, activation_backward},
    [SFIT_UNIT_DROPOUT] = {dropout_forward, dropout_backward},
    [SFIT_UNIT_RESHAPE] = {reshape_forward, reshape_backward},
    [SFIT_UNIT_REPEAT] = {repeat_forward, repeat_backward},
    [SFIT_UNIT_ENTER] = {enter_forward, enter_backward},
    [SFIT_UNIT_LEAVE] = {leave_forward, leave_backward},
    [SFIT_UNIT_OUTPUT] = {sfit_emit_output, sfit_emit_output_gradient},
    [SFIT_UNIT_LOSS] = {sfit_emit_loss_gather, sfit_emit_loss_backward},
};

void sfit_emit_forward(sfit_emitter *e, int32_t unit) {
    e->label = unit_at(e, unit)->name;
    EMIT[unit_at(e, unit)->kind].forward(e, unit);
}

void sfit_emit_backward(sfit_emitter *e, int32_t unit) {
    if (unit_at(e, unit)->value.needs_gradient) {
        e->label = unit_at(e, unit)->name;
        EMIT[unit_at(e, unit)->kind].backward(e, unit);
    }
}
