/* From a parcel's gradient to its new weights:
 *
 *     gradient -> sum over the ranks -> update -> spread the new weights (stages 1 and 2)
 *
 * Each exchange is waited for only when the next parcel's starts, so it overlaps with that
 * parcel's arithmetic. A gradient is applied at once, and so lives for a moment, unless a time loop
 * is still adding to it or the updates must wait for all gradients. That is where the stages
 * differ: up to stage 1 it is then held whole, and from stage 2 on only as a shard. Gradients that
 * are accumulated over batches join a lasting sum, which is sharded like the moments. A caller who
 * owns the tensors is handed each gradient at once, and does the summing over chunks in its memory.
 */
#include "compile/emit.h"

/* A parcel that several layers use may have a term from outside the loop as well. */
static bool sums_whole_over_chunks(const sfit_emitter *e, int32_t parcel) {
    return e->chunked && ((e->target->zero_stage <= 1 && sfit_optimizes(e->target)) ||
                          sfit_parcel_at(e->target, parcel)->shared);
}

static int32_t gradient_buffer(sfit_emitter *e, int32_t parcel, bool shard) {
    e->label = sfit_parcel_at(e->target, parcel)->name;
    return sfit_emit_flat_buffer(e, parcel, shard, SFIT_MEMORY_WEIGHT_GRADIENTS,
                                 shard ? "gradient shard" : "gradient", SFIT_TRANSIENT);
}

void sfit_emit_gradient_accumulator(sfit_emitter *e, int32_t parcel) {
    const bool whole = sums_whole_over_chunks(e, parcel);
    int32_t *sum = whole ? &e->parcels[parcel].gradient : &e->parcels[parcel].total;
    if (*sum == SFIT_NONE && (whole || sfit_optimizes(e->target))) {
        *sum = gradient_buffer(e, parcel, !whole);
        sfit_emit_zero(e, *sum);
    }
}

static void zero_from(sfit_emitter *e, int32_t parcel, int64_t first, sfit_occasion occasion) {
    sfit_op *op = sfit_emit_whole(e, SFIT_OP_ZERO);
    const int64_t grains =
        (sfit_parcel_at(e->target, parcel)->elements - first) / SFIT_PARCEL_GRAIN;
    sfit_emit_use_part(e, &op->map.y, sfit_raw_shape(1, 1, (int32_t)grains, SFIT_PARCEL_GRAIN),
                       (sfit_binding){.buffer = e->parcels[parcel].gradient,
                                      .access = SFIT_WRITE,
                                      .offset = first * (int64_t)sizeof(float)});
    op->zero.bytes = sfit_tensor_bytes(&op->map.y);
    e->call.occasion = occasion;
    sfit_emit_end(e);
}

/* A weight's gradient will be written over. All else is added to or is padding, so starts as 0. */
void sfit_emit_open_gradient(sfit_emitter *e, int32_t parcel) {
    if (e->parcels[parcel].gradient != SFIT_NONE) {
        return;
    }
    const sfit_piece *first = &sfit_parcel_at(e->target, parcel)->pieces[0];
    const bool is_weight = sfit_layer_is_weighted(&e->target->model->layers[first->layer]);
    const int64_t written = is_weight ? sfit_elements(&first->shape) - 1 : 0;
    e->parcels[parcel].gradient = gradient_buffer(e, parcel, false);
    e->parcels[parcel].open_since = e->block_index;
    zero_from(e, parcel, written / SFIT_PARCEL_GRAIN * SFIT_PARCEL_GRAIN, SFIT_ALWAYS);
    if (e->target->ranks > 1) {
        zero_from(e, parcel, 0, SFIT_ON_EMPTY_RANK);
    }
}

static void use_piece(sfit_emitter *e, sfit_tensor *operand, int32_t tensor, bool sums_tiles) {
    const int32_t parcel = sfit_parcel_in_use(e, tensor);
    const sfit_piece *piece = sfit_piece_of(sfit_parcel_at(e->target, parcel), tensor);
    sfit_emit_use_part(e, operand, piece->shape,
                       (sfit_binding){.buffer = e->parcels[parcel].gradient,
                                      .access = SFIT_MODIFY,
                                      .offset = piece->offset * (int64_t)sizeof(float),
                                      .sums_tiles = sums_tiles});
}

void sfit_emit_use_gradient(sfit_emitter *e, sfit_tensor *operand, int32_t tensor) {
    if (tensor != SFIT_NO_TENSOR) {
        const int32_t opener = e->parcels[sfit_parcel_in_use(e, tensor)].open_since;
        e->call.op.accumulate = opener != e->block_index;
        use_piece(e, operand, tensor, true);
    }
}

void sfit_emit_add_to_gradient(sfit_emitter *e, sfit_tensor *operand, int32_t tensor) {
    if (tensor != SFIT_NO_TENSOR) {
        use_piece(e, operand, tensor, false);
    }
}

static sfit_update_args *begin_optimizer(sfit_emitter *e, sfit_op_kind kind, int32_t parcel) {
    e->label = parcel == SFIT_NONE ? "optimizer" : sfit_parcel_at(e->target, parcel)->name;
    sfit_update_args *update = &sfit_emit_whole(e, kind)->update;
    update->optimizer = e->target->model->optimizer;
    update->dynamic_scale = e->target->real == SFIT_F16;
    sfit_emit_use(e, &update->control, e->out->control, SFIT_MODIFY);
    if (parcel != SFIT_NONE) {
        sfit_emit_use(e, &update->gradient, e->parcels[parcel].total, SFIT_READ);
    }
    e->scheduled.reduces = SFIT_AXIS_BIT(SFIT_AXIS_SAMPLES) | SFIT_AXIS_BIT(SFIT_AXIS_TIME);
    return update;
}

/* Sums the squares of what this rank has of elements [begin, end) of a parcel's gradient. The op
 * touches only control's first word, so a layer's observation can stand in for it. */
static void observe_layer(sfit_emitter *e, int32_t parcel, int32_t layer, int64_t begin,
                          int64_t end) {
    const bool sharded = e->target->zero_stage >= 1;
    sfit_tensor shape = sfit_flat_shape(e->target, parcel, sharded);
    const sfit_binding binding = {.buffer = e->parcels[parcel].total,
                                  .access = SFIT_READ,
                                  .offset = begin * (int64_t)sizeof(float),
                                  .rank_stride = sharded ? -sfit_tensor_bytes(&shape) : 0,
                                  .clipped_bytes = (end - begin) * (int64_t)sizeof(float)};
    shape.width = (int32_t)sfit_min(shape.width, (end - begin) / SFIT_PARCEL_GRAIN);
    e->label = e->target->model->layers[layer].name;
    sfit_update_args *args = &sfit_emit_whole(e, SFIT_OP_SQUARES)->update;
    sfit_emit_use_part(e, &args->gradient, shape, binding);
    sfit_emit_use_observation(e, &args->control, layer, offsetof(sfit_observation, squares));
    e->call.occasion = SFIT_ON_OBSERVED_UPDATE;
    sfit_emit_end(e);
}

static void observe_gradient(sfit_emitter *e, int32_t parcel) {
    const sfit_parcel *p = sfit_parcel_at(e->target, parcel);
    int64_t begin = 0;
    for (int32_t at = 1; at <= p->piece_count; at++) {
        if (at == p->piece_count || p->pieces[at].layer != p->pieces[at - 1].layer) {
            const int64_t end = at < p->piece_count ? p->pieces[at].offset : p->elements;
            observe_layer(e, parcel, p->pieces[at - 1].layer, begin, end);
            begin = end;
        }
    }
}

static bool spreads_updates(const sfit_target *target) {
    return target->zero_stage == 1 || target->zero_stage == 2;
}

static const sfit_model_tensor_spec *tensor_of(const sfit_emitter *e, const sfit_piece *piece) {
    return &e->target->model->tensors[piece->tensor];
}

/* Updates elements [begin, end) of a parcel, as the group of `tensor` says. The operands are bound
 * to all that the rank holds, and narrowed when the op runs; their widths here are for the costs.
 */
static void update_part(sfit_emitter *e, int32_t parcel, const sfit_model_tensor_spec *tensor,
                        int64_t begin, int64_t end) {
    const sfit_target *target = e->target;
    const sfit_parcel_buffers buffers = e->out->parcels.at[parcel];
    sfit_update_args *args = begin_optimizer(e, SFIT_OP_UPDATE, parcel);
    args->grouped = tensor->lr_factor != 1 || tensor->weight_decay != args->optimizer.weight_decay;
    args->lr_factor = tensor->lr_factor;
    args->optimizer.weight_decay = tensor->weight_decay;
    e->call.parcel = parcel;
    e->call.update_begin = begin;
    e->call.update_end = end;
    if (spreads_updates(target)) {
        sfit_emit_use_own_shard(e, &args->weight, parcel, buffers.values);
    } else {
        sfit_emit_use(e, &args->weight, buffers.values, SFIT_MODIFY);
    }
    const int32_t grains = (int32_t)sfit_min(args->weight.width, (end - begin) / SFIT_PARCEL_GRAIN);
    args->weight.width = args->gradient.width = grains;
    for (int at = 0; at < SFIT_MOST_MOMENTS && buffers.moments[at] != SFIT_NONE; at++) {
        sfit_emit_use(e, &args->moment[at], buffers.moments[at], SFIT_MODIFY);
        args->moment[at].width = grains;
        if (target->offload) {
            e->scheduled.seconds += 2 * (double)sfit_tensor_bytes(&args->moment[at]) /
                                    target->costs->pinned_bytes_per_second;
        }
    }
    sfit_emit_end(e);
}

/* One op for each run of tensors that the optimizer treats alike. */
static void update_parts(sfit_emitter *e, int32_t parcel) {
    const sfit_parcel *p = sfit_parcel_at(e->target, parcel);
    int64_t begin = 0;
    for (int32_t at = 1; at <= p->piece_count; at++) {
        const sfit_model_tensor_spec *last = tensor_of(e, &p->pieces[at - 1]);
        const bool is_end = at == p->piece_count;
        const sfit_model_tensor_spec *next = is_end ? last : tensor_of(e, &p->pieces[at]);
        if (is_end || next->lr_factor != last->lr_factor ||
            next->weight_decay != last->weight_decay) {
            const int64_t end = is_end ? p->elements : p->pieces[at].offset;
            update_part(e, parcel, last, begin, end);
            begin = end;
        }
    }
}

static void update(sfit_emitter *e, int32_t parcel) {
    if (e->status != SFIT_OK) {
        return;
    }
    if (!sfit_step_is_split(e->target)) {
        observe_gradient(e, parcel);
    }
    update_parts(e, parcel);
    e->parcels[parcel].total = SFIT_NONE;
    if (spreads_updates(e->target)) {
        const int32_t values = e->out->parcels.at[parcel].values;
        sfit_emit_wait(e, &e->spreading);
        e->spreading = sfit_emit_start(e, SFIT_ALL_GATHER, parcel, values, values);
    }
}

static void add_to(sfit_emitter *e, int32_t sum, int32_t term, bool over_batches) {
    sfit_op *op = sfit_emit_whole(e, SFIT_OP_COPY);
    op->accumulate = true;
    e->call.sums_batches = over_batches;
    sfit_emit_use(e, &op->map.x, term, SFIT_READ);
    sfit_emit_use(e, &op->map.y, sum, SFIT_MODIFY);
    sfit_emit_end(e);
}

static void take_total(sfit_emitter *e, int32_t parcel, int32_t total) {
    sfit_parcel_state *state = &e->parcels[parcel];
    if (!sfit_optimizes(e->target)) {
        sfit_emit_deliver(e, parcel, total);
    } else if (e->chunked) {
        add_to(e, state->total, total, false);
    } else if (sfit_accumulates(e->target) && e->status == SFIT_OK) {
        const int32_t accumulated = e->out->parcels.at[parcel].accumulated;
        if (total != accumulated) {
            add_to(e, accumulated, total, true);
        }
        state->total = accumulated;
    } else {
        state->total = total;
        if (!sfit_updates_wait(e->target)) {
            update(e, parcel);
        }
    }
}

static void finish_reducing(sfit_emitter *e, sfit_flight flight) {
    if (flight.ticket != SFIT_NONE) {
        e->label = sfit_parcel_at(e->target, flight.parcel)->name;
        sfit_emit_wait(e, &flight);
        take_total(e, flight.parcel, flight.shard == SFIT_NONE ? flight.whole : flight.shard);
    }
}

static void reduce(sfit_emitter *e, int32_t parcel) {
    const int32_t gradient = e->parcels[parcel].gradient;
    const sfit_flight earlier = e->reducing;
    e->parcels[parcel].gradient = SFIT_NONE;
    if (e->target->ranks == 1) {
        take_total(e, parcel, gradient);
        return;
    }
    e->reducing = e->target->zero_stage == 0
                      ? sfit_emit_start(e, SFIT_ALL_REDUCE, parcel, gradient, SFIT_NONE)
                      : sfit_emit_start(e, SFIT_REDUCE_SCATTER, parcel, gradient,
                                        gradient_buffer(e, parcel, true));
    finish_reducing(e, earlier);
}

void sfit_emit_close_gradient(sfit_emitter *e, int32_t parcel) {
    const bool held_to_the_end =
        e->target->zero_stage == 1 && sfit_updates_wait(e->target) && !sfit_accumulates(e->target);
    const bool used_again = e->parcels[parcel].last_block < e->block_index;
    const bool is_open = e->parcels[parcel].gradient != SFIT_NONE; /* a block may use it twice */
    if (is_open && !sums_whole_over_chunks(e, parcel) && !held_to_the_end && !used_again) {
        reduce(e, parcel);
    }
}

void sfit_emit_drain(sfit_emitter *e) {
    finish_reducing(e, e->reducing);
    e->reducing.ticket = SFIT_NONE;
    sfit_emit_wait(e, &e->spreading);
}

void sfit_emit_after_time_loop(sfit_emitter *e) {
    for (int32_t parcel = 0; parcel < e->target->parcels.all.count; parcel++) {
        if (e->parcels[parcel].gradient != SFIT_NONE) {
            sfit_emit_close_gradient(e, parcel);
        } else if (e->parcels[parcel].total != SFIT_NONE) {
            take_total(e, parcel, e->parcels[parcel].total);
        }
    }
}

static void control(sfit_emitter *e) {
    begin_optimizer(e, SFIT_OP_CONTROL, SFIT_NONE);
    sfit_emit_end(e);
}

static void squares(sfit_emitter *e, int32_t parcel) {
    begin_optimizer(e, SFIT_OP_SQUARES, parcel);
    sfit_emit_end(e);
}

static void for_each_total(sfit_emitter *e, void (*emit)(sfit_emitter *e, int32_t parcel)) {
    for (int32_t parcel = 0; parcel < e->target->parcels.all.count; parcel++) {
        if (e->parcels[parcel].total != SFIT_NONE) {
            emit(e, parcel);
        }
    }
}

static void sum_squares(sfit_emitter *e) {
    for_each_total(e, squares);
    if (e->target->zero_stage >= 1) {
        _Static_assert(offsetof(sfit_control, squares) == 0, "it is the first that is summed");
        sfit_emit_sum_over_ranks(e, e->out->control, true);
    }
}

void sfit_emit_before_step(sfit_emitter *e) {
    const bool split = sfit_step_is_split(e->target);
    e->label = "optimizer";
    if (e->target->firing_rates || (e->training && !split)) {
        e->occasion = SFIT_ON_OBSERVING;
        sfit_emit_zero(e, e->out->observations);
        e->occasion = SFIT_ALWAYS;
    }
    if (e->training && !split && !sfit_updates_wait(e->target)) {
        control(e);
    }
}

/* A forward pass that no backward pass follows must not count as a step of the optimizer. */
void sfit_emit_before_backward(sfit_emitter *e) {
    if (e->target->step == SFIT_STEP_SPLIT && !sfit_updates_wait(e->target)) {
        control(e);
    }
}

void sfit_emit_after_step(sfit_emitter *e) {
    for (int32_t parcel = 0; parcel < e->target->parcels.all.count; parcel++) {
        if (e->parcels[parcel].gradient != SFIT_NONE) {
            reduce(e, parcel);
        }
    }
    sfit_emit_drain(e);
    if (!sfit_updates_wait(e->target)) {
        return;
    }
    e->occasion = SFIT_ON_UPDATE;
    if (e->target->model->optimizer.clip_norm > 0 || e->target->real == SFIT_F16) {
        sum_squares(e);
    }
    control(e);
    for_each_total(e, update);
    sfit_emit_drain(e);
}
