/* A parcel's weights as ops take them. They lie in the arena, in shards on the ranks, or in the
 * caller's memory, whose filters have PyTorch's layout and not ours. Where a product wants them in
 * another layout or in 16 bits, they are prepared once for all of its launches. */
#include "compile/emit.h"

#define FLOAT_BYTES ((int64_t)sizeof(float))

static bool layouts_differ(const sfit_target *target, const sfit_piece *piece) {
    return sfit_tensors_are_callers(target) && sfit_pixels(&piece->shape) > 1 &&
           piece->shape.channels > 1;
}

static sfit_binding in_callers(int32_t buffer, const sfit_piece *piece, sfit_access access) {
    return (sfit_binding){.buffer = buffer,
                          .access = access,
                          .offset = piece->first_row * sfit_frame_bytes(&piece->shape),
                          .tensor = piece->tensor};
}

static void use_stored(sfit_emitter *e, sfit_tensor *operand, int32_t parcel,
                       const sfit_piece *piece) {
    const sfit_access access = sfit_parcel_at(e->target, parcel)->running ? SFIT_MODIFY : SFIT_READ;
    if (sfit_tensors_are_callers(e->target)) {
        sfit_emit_use_part(e, operand, piece->shape, in_callers(e->out->tensors, piece, access));
        return;
    }
    const sfit_binding binding = {.buffer = sfit_values_are_sharded(e->target, parcel)
                                                ? e->parcels[parcel].gathered
                                                : e->out->parcels.at[parcel].values,
                                  .access = access,
                                  .offset = piece->offset * FLOAT_BYTES};
    sfit_emit_use_part(e, operand, piece->shape, binding);
}

/* A product can narrow its own weights, which is as good where a pass launches it only once. */
static bool is_narrowed(const sfit_emitter *e, const sfit_piece *piece) {
    const sfit_target *target = e->target;
    const sfit_layer *layer = &target->model->layers[piece->layer];
    if (sfit_is_feedback_weight(layer, piece->tensor)) { /* which is launched at every step */
        return target->real != SFIT_F32 && target->costs->dense_products;
    }
    const bool launched_again =
        sfit_parcels_of(target, piece->tensor).count == 1 &&
        (e->block->tile_samples < target->batch || e->block->mode != SFIT_KEEP);
    return target->real != SFIT_F32 && sfit_layer_is_weighted(layer) &&
           piece->tensor == layer->tensors[SFIT_ROLE_WEIGHT] &&
           target->room >= (launched_again ? SFIT_ROOM_SOME : SFIT_ROOM_AMPLE);
}

static void prepare(sfit_emitter *e, int32_t parcel) {
    const sfit_parcel *p = sfit_parcel_at(e->target, parcel);
    const sfit_piece *piece = &p->pieces[0];
    sfit_parcel_state *state = &e->parcels[parcel];
    const bool reordered = layouts_differ(e->target, piece);
    if (e->status != SFIT_OK || state->prepared != SFIT_NONE ||
        !(reordered || is_narrowed(e, piece))) {
        return;
    }
    sfit_buffer_note note =
        sfit_note(piece->shape, SFIT_MEMORY_WEIGHTS, p->name, "prepared weights");
    note.shape.storage = e->target->costs->dense_products ? e->target->real : SFIT_F32;
    state->prepared = sfit_emit_buffer(e, note, (sfit_buffer){0});
    e->label = p->name;
    sfit_map_args *map = &sfit_emit_whole(e, reordered ? SFIT_OP_IMPORT : SFIT_OP_COPY)->map;
    use_stored(e, &map->x, parcel, piece);
    sfit_emit_use(e, &map->y, state->prepared, SFIT_WRITE);
    sfit_emit_end_extra(e);
}

/* Holding whole weights would undo what sharding them saves. */
static bool holds_prepared(const sfit_target *target) {
    return target->room == SFIT_ROOM_AMPLE && target->zero_stage < 3;
}

void sfit_emit_prepare_for_step(sfit_emitter *e) {
    for (int32_t at = 0; holds_prepared(e->target) && at < e->target->parcels.all.count; at++) {
        prepare(e, at);
    }
}

void sfit_emit_prefetch(sfit_emitter *e, int32_t parcel) {
    sfit_parcel_state *state = &e->parcels[parcel];
    if (e->status != SFIT_OK || !sfit_values_are_sharded(e->target, parcel) ||
        state->gathered != SFIT_NONE) {
        return;
    }
    state->gathered = sfit_emit_flat_buffer(e, parcel, false, SFIT_MEMORY_WEIGHTS,
                                            "gathered weights", SFIT_TRANSIENT);
    state->gathering = sfit_emit_start(e, SFIT_ALL_GATHER, parcel, state->gathered,
                                       e->out->parcels.at[parcel].values);
}

void sfit_emit_acquire(sfit_emitter *e, int32_t parcel) {
    sfit_emit_prefetch(e, parcel);
    sfit_emit_wait(e, &e->parcels[parcel].gathering);
    prepare(e, parcel);
}

void sfit_emit_release(sfit_emitter *e, int32_t parcel) {
    e->parcels[parcel].gathered = SFIT_NONE;
    if (!holds_prepared(e->target)) {
        e->parcels[parcel].prepared = SFIT_NONE;
    }
}

void sfit_emit_use_weights(sfit_emitter *e, sfit_tensor *operand, int32_t tensor) {
    if (e->status != SFIT_OK || tensor == SFIT_NO_TENSOR) {
        return;
    }
    const int32_t parcel = sfit_parcel_in_use(e, tensor);
    const sfit_parcel *p = sfit_parcel_at(e->target, parcel);
    const sfit_piece *piece = sfit_piece_of(p, tensor);
    if (piece == &p->pieces[0] && e->parcels[parcel].prepared != SFIT_NONE) {
        sfit_emit_use(e, operand, e->parcels[parcel].prepared, SFIT_READ);
    } else {
        use_stored(e, operand, parcel, piece);
    }
}

void sfit_emit_deliver(sfit_emitter *e, int32_t parcel, int32_t gradient) {
    const sfit_parcel *p = sfit_parcel_at(e->target, parcel);
    e->label = p->name;
    for (const sfit_piece *piece = p->pieces; piece < p->pieces + p->piece_count; piece++) {
        const bool is_vector = sfit_frame_bytes(&piece->shape) == FLOAT_BYTES;
        const sfit_tensor shape =
            is_vector ? sfit_raw_shape(1, 1, 1, piece->shape.samples) : piece->shape;
        sfit_op *op =
            sfit_emit_whole(e, layouts_differ(e->target, piece) ? SFIT_OP_EXPORT : SFIT_OP_COPY);
        const sfit_binding ours = {
            .buffer = gradient, .access = SFIT_READ, .offset = piece->offset * FLOAT_BYTES};
        sfit_emit_use_part(e, &op->map.x, shape, ours);
        sfit_emit_use_part(e, &op->map.y, shape,
                           in_callers(e->out->tensor_gradients, piece, SFIT_MODIFY));
        op->accumulate = e->call.delivers = true;
        sfit_emit_end(e);
    }
}
