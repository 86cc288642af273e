/* One block's units, each through its type, and the parcels of their layers' tensors. */
#include "compile/units/unit.h"

typedef void parcel_emitter(sfit_emitter *e, int32_t parcel);

/* A tensor in one parcel is held for all of its unit's ops. One in tiles of rows passes by a tile
 * at a time, which is the unit's own business. */
typedef enum which {
    WHOLE,
    FIRST_TILE,
    ALL
} which;

static void for_parcels(sfit_emitter *e, int32_t index, which wanted, parcel_emitter *emit) {
    const sfit_unit *unit = sfit_unit_at(e, index);
    int32_t last = SFIT_NONE; /* neighbouring tensors often share their parcels */
    for (int32_t layer = unit->first_layer; layer < unit->end_layer; layer++) {
        for (int role = 0; role < sfit_layer_roles(&e->target->model->layers[layer]); role++) {
            const sfit_tensor_parcels own =
                sfit_parcels_of(e->target, e->target->model->layers[layer].tensors[role]);
            if (own.count == 0 || own.first == last ||
                (wanted != ALL && (own.count == 1) != (wanted == WHOLE))) {
                continue;
            }
            last = own.first;
            for (int32_t tile = 0; tile < (wanted == ALL ? own.count : 1); tile++) {
                emit(e, own.first + tile);
            }
        }
    }
}

/* Layers before the first that is trained have no backward pass. */
static bool runs(const sfit_emitter *e, int32_t unit) {
    return !e->backward || sfit_unit_at(e, unit)->value.needs_gradient;
}

static void for_units(sfit_emitter *e, int32_t block, sfit_unit_emitter *emit) {
    const sfit_block *b = &e->program->blocks.at[block];
    for (int32_t unit = b->first_unit; unit < b->end_unit; unit++) {
        if (runs(e, unit)) {
            e->label = sfit_unit_at(e, unit)->name;
            emit(e, unit);
        }
    }
}

static bool goes_back_through_weights(const sfit_emitter *e, int32_t unit) {
    const sfit_layer *layer = sfit_unit_at(e, unit)->weighted;
    return layer &&
           (!layer->frozen || sfit_unit_at(e, sfit_input_of(e, unit))->value.needs_gradient);
}

static void prefetch(sfit_emitter *e, int32_t unit) {
    for_parcels(e, unit, WHOLE, sfit_emit_prefetch);
    if (!e->backward || goes_back_through_weights(e, unit)) {
        for_parcels(e, unit, FIRST_TILE, sfit_emit_prefetch);
    }
}

static void open_gradient(sfit_emitter *e, int32_t parcel) {
    if (e->backward && sfit_parcel_at(e->target, parcel)->trained) {
        sfit_emit_open_gradient(e, parcel);
    }
}

static void prologue(sfit_emitter *e, int32_t unit) {
    for_parcels(e, unit, WHOLE, sfit_emit_acquire);
    for_parcels(e, unit, WHOLE, open_gradient);
    if (sfit_unit_at(e, unit)->type->prologue) {
        sfit_unit_at(e, unit)->type->prologue(e, unit);
    }
}

static void finish_with(sfit_emitter *e, int32_t parcel) {
    sfit_emit_release(e, parcel);
    if (e->backward && sfit_parcel_at(e->target, parcel)->trained) {
        sfit_emit_close_gradient(e, parcel);
    }
}

static void epilogue(sfit_emitter *e, int32_t unit) {
    if (sfit_unit_at(e, unit)->type->epilogue) {
        sfit_unit_at(e, unit)->type->epilogue(e, unit);
    }
}

static void finish_parcels(sfit_emitter *e, int32_t unit) {
    for_parcels(e, unit, WHOLE, finish_with);
}

static void clear_accumulator(sfit_emitter *e, int32_t parcel) {
    if (sfit_parcel_at(e->target, parcel)->trained) {
        sfit_emit_gradient_accumulator(e, parcel);
    }
}

static void clear_accumulators(sfit_emitter *e, int32_t unit) {
    for_parcels(e, unit, ALL, clear_accumulator);
    if (sfit_unit_at(e, unit)->type->clear_carry) {
        sfit_unit_at(e, unit)->type->clear_carry(e, unit);
    }
}

void sfit_emit_block_prefetch(sfit_emitter *e, int32_t block) {
    for_units(e, block, prefetch);
}

void sfit_emit_block_prologue(sfit_emitter *e, int32_t block) {
    for_units(e, block, prologue);
}

void sfit_emit_block(sfit_emitter *e, int32_t block) {
    const sfit_block *b = &e->program->blocks.at[block];
    for (int32_t at = 0; at < b->end_unit - b->first_unit; at++) {
        const int32_t index = e->backward ? b->end_unit - 1 - at : b->first_unit + at;
        const sfit_unit *unit = sfit_unit_at(e, index);
        if (runs(e, index)) {
            e->label = unit->name;
            (e->backward ? unit->type->backward : unit->type->forward)(e, index);
        }
    }
}

void sfit_emit_block_epilogue(sfit_emitter *e, int32_t block) {
    sfit_emit_end_sweep(e);
    for_units(e, block, epilogue);
    for_units(e, block, finish_parcels);
}

void sfit_emit_block_accumulators(sfit_emitter *e, int32_t block) {
    for_units(e, block, clear_accumulators);
}

static void note_use(sfit_emitter *e, int32_t parcel) {
    e->parcels[parcel].last_block = e->block_index;
}

void sfit_emit_find_last_uses(sfit_emitter *e) {
    for (e->block_index = e->program->blocks.count - 1; e->block_index >= 0; e->block_index--) {
        const sfit_block *block = &e->program->blocks.at[e->block_index];
        for (int32_t unit = block->first_unit; unit < block->end_unit; unit++) {
            for_parcels(e, unit, ALL, note_use);
        }
    }
}
