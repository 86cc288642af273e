#include "compile/parcels.h"

#include "base/error.h"
#include "base/hooks.h"

/* Tiles grow rather than become more than this, which bounds the schedule's length. */
#define MOST_TILES 64

void sfit_parcels_free(sfit_parcels *parcels) {
    sfit_release(parcels->all.at);
    sfit_release(parcels->of_layer);
    *parcels = (sfit_parcels){0};
}

const sfit_piece *sfit_piece_of(const sfit_parcel *parcel, int32_t tensor) {
    for (int32_t at = 0; at < parcel->piece_count; at++) {
        if (parcel->pieces[at].tensor == tensor) {
            return &parcel->pieces[at];
        }
    }
    return NULL;
}

/* With `rows` 0, the whole tensor. */
static void add_piece(sfit_parcel *parcel, const sfit_model *model, int32_t layer, int role,
                      int64_t first_row, int64_t rows) {
    const int32_t tensor = model->layers[layer].tensors[role];
    if (tensor == SFIT_NO_TENSOR) {
        return;
    }
    const sfit_shape *whole = &model->tensors[tensor].shape;
    const int64_t rows_left = (whole->rank > 0 ? whole->dims[0] : 1) - first_row;
    const sfit_tensor shape = {.storage = SFIT_F32,
                               .scale = 1,
                               .samples = (int32_t)(rows ? sfit_min(rows, rows_left) : rows_left),
                               .steps = 1,
                               .height = whole->rank == 4 ? (int32_t)whole->dims[2] : 1,
                               .width = whole->rank == 4 ? (int32_t)whole->dims[3] : 1,
                               .channels = whole->rank > 1 ? (int32_t)whole->dims[1] : 1};
    parcel->pieces[parcel->piece_count++] =
        (sfit_piece){tensor, layer, first_row, parcel->elements, shape};
    parcel->elements += sfit_ceil_to(sfit_elements(&shape), SFIT_PARCEL_GRAIN);
}

static void add_pieces(sfit_parcel *parcel, const sfit_model *model, int32_t layer,
                       int64_t first_row, int64_t rows) {
    for (int role = 0; role < SFIT_ROLES; role++) {
        if (sfit_is_running_statistic(role) == parcel->running) {
            add_piece(parcel, model, layer, role, first_row, rows);
        }
    }
}

/* 0 for a layer that is never tiled. */
static int64_t tile_rows(const sfit_model *model, const sfit_layer *layer, uint64_t tile_bytes) {
    if (layer->kind != SFIT_LAYER_LINEAR) {
        return 0;
    }
    const sfit_shape *shape = &model->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].shape;
    const int64_t fit = (int64_t)(tile_bytes / sizeof(float)) / shape->dims[1];
    const int64_t rows = sfit_max(fit, sfit_ceil_div(shape->dims[0], MOST_TILES));
    return rows > SFIT_PARCEL_GRAIN ? sfit_ceil_to(rows, SFIT_PARCEL_GRAIN) : rows;
}

/* Whether a norm is the only reader of a one-parcel layer just before it, so the two are fused. */
static bool joins_previous(const sfit_model *model, const sfit_parcels *parcels, int32_t at) {
    const sfit_layer *layers = model->layers;
    if (layers[at].kind != SFIT_LAYER_NORM || at == 0 || layers[at].inputs[0] != at - 1 ||
        !sfit_layer_is_weighted(&layers[at - 1]) || layers[at - 1].frozen != layers[at].frozen ||
        parcels->of_layer[at - 1].count != 1) {
        return false;
    }
    return !sfit_layer_is_read_after(model, at - 1, at) && !sfit_layer_is_output(model, at - 1);
}

static bool add_parameters(const sfit_model *model, int32_t at, uint64_t tile_bytes,
                           sfit_parcels *parcels) {
    const sfit_layer *layer = &model->layers[at];
    sfit_layer_parcels *own = &parcels->of_layer[at];
    if (joins_previous(model, parcels, at)) {
        *own = own[-1];
        add_pieces(&parcels->all.at[own->first], model, at, 0, 0);
        return true;
    }
    const int64_t rows = tile_rows(model, layer, tile_bytes);
    const int64_t tiles = rows ? sfit_ceil_div(layer->output.channels, rows) : 1;
    for (own->first = parcels->all.count; own->count < tiles; own->count++) {
        sfit_parcel parcel = {.name = layer->name, .trained = !layer->frozen};
        add_pieces(&parcel, model, at, own->count * rows, rows);
        if (!SFIT_PUSH(&model->hooks, parcels->all, parcel)) {
            return false;
        }
    }
    return true;
}

static bool add_running(const sfit_model *model, int32_t at, sfit_parcels *parcels) {
    sfit_parcel parcel = {.name = model->layers[at].name, .running = true};
    add_pieces(&parcel, model, at, 0, 0);
    parcels->of_layer[at].running = parcels->all.count;
    return SFIT_PUSH(&model->hooks, parcels->all, parcel);
}

sfit_status sfit_parcels_make(const sfit_model *model, int32_t ranks, uint64_t tile_bytes,
                              sfit_parcels *parcels, sfit_error *error) {
    parcels->of_layer = sfit_allocate(&model->hooks, model->layer_count, sizeof *parcels->of_layer);
    bool made = parcels->of_layer != NULL;
    for (int32_t at = 0; made && at < (int32_t)model->layer_count; at++) {
        const sfit_layer *layer = &model->layers[at];
        made =
            (!sfit_layer_has_parameters(layer) || add_parameters(model, at, tile_bytes, parcels)) &&
            (layer->kind != SFIT_LAYER_NORM || add_running(model, at, parcels));
    }
    for (int32_t at = 0; at < parcels->all.count; at++) {
        sfit_parcel *parcel = &parcels->all.at[at];
        parcel->elements =
            sfit_ceil_to(parcel->elements, SFIT_PARCEL_GRAIN * (parcel->running ? 1 : ranks));
    }
    return made ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
