#include "compile/parcels.h"

#include "base/error.h"
#include "base/hooks.h"

/* Tiles grow rather than become more than this, which bounds the schedule's length. */
#define MOST_TILES 64

void sfit_parcels_free(sfit_parcels *parcels) {
    sfit_release(parcels->all.at);
    sfit_release(parcels->of_tensor);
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

typedef struct maker {
    const sfit_model *model;
    const bool *fused;
    uint64_t tile_bytes;
    sfit_parcels *parcels;
    int32_t *users; /* for each tensor, the layers that have it */
} maker;

/* A filter of any rank has its input channels last. With `rows` 0, the whole tensor. */
static sfit_tensor piece_shape(const sfit_shape *whole, int64_t first_row, int64_t rows) {
    const int64_t rows_left = (whole->rank > 0 ? whole->dims[0] : 1) - first_row;
    return (sfit_tensor){.storage = SFIT_F32,
                         .scale = 1,
                         .samples = (int32_t)(rows ? sfit_min(rows, rows_left) : rows_left),
                         .steps = 1,
                         .height = whole->rank > 3 ? (int32_t)whole->dims[2] : 1,
                         .width = whole->rank > 2 ? (int32_t)whole->dims[whole->rank - 1] : 1,
                         .channels = whole->rank > 1 ? (int32_t)whole->dims[1] : 1};
}

/* Any other tensor keeps PyTorch's layout. */
static sfit_tensor plain_shape(const sfit_shape *whole) {
    sfit_shape rows = {2, {whole->rank > 0 ? whole->dims[0] : 1, 1}};
    for (int32_t axis = 1; axis < whole->rank; axis++) {
        rows.dims[1] *= whole->dims[axis];
    }
    return piece_shape(&rows, 0, 0);
}

static void add_piece(const maker *m, int32_t index, int32_t layer, int32_t tensor,
                      int64_t first_row, int64_t rows) {
    sfit_parcel *parcel = &m->parcels->all.at[index];
    const sfit_shape *whole = &m->model->tensors[tensor].shape;
    const sfit_layer *owner = &m->model->layers[layer];
    const sfit_tensor shape =
        sfit_layer_is_weighted(owner) || sfit_is_feedback_weight(owner, tensor)
            ? piece_shape(whole, first_row, rows)
            : plain_shape(whole);
    parcel->pieces[parcel->piece_count++] =
        (sfit_piece){tensor, layer, first_row, parcel->elements, shape};
    parcel->elements += sfit_ceil_to(sfit_elements(&shape), SFIT_PARCEL_GRAIN);
    parcel->shared |= m->users[tensor] > 1;
    sfit_tensor_parcels *own = &m->parcels->of_tensor[tensor];
    own->first = index - own->count++;
}

/* Adds a layer's tensors to the parcel `index`: its running statistics, or all the others. */
static void add_pieces(const maker *m, int32_t index, int32_t layer, int64_t first_row,
                       int64_t rows) {
    const bool running = m->parcels->all.at[index].running;
    for (int role = 0; role < SFIT_ROLE_PARAMETER; role++) {
        const int32_t tensor = m->model->layers[layer].tensors[role];
        if (tensor != SFIT_NO_TENSOR && sfit_is_running_statistic(role) == running) {
            add_piece(m, index, layer, tensor, first_row, rows);
        }
    }
}

static bool add_parcel(const maker *m, int32_t layer, bool running, int64_t first_row,
                       int64_t rows) {
    const sfit_layer *owner = &m->model->layers[layer];
    const sfit_parcel parcel = {
        .name = owner->name, .trained = !running && !owner->frozen, .running = running};
    if (!SFIT_PUSH(&m->model->hooks, m->parcels->all, parcel)) {
        return false;
    }
    add_pieces(m, m->parcels->all.count - 1, layer, first_row, rows);
    return true;
}

/* 0 for a layer that is never tiled. */
static int64_t tile_rows(const maker *m, const sfit_layer *layer) {
    if (layer->kind != SFIT_LAYER_LINEAR) {
        return 0;
    }
    const sfit_shape *shape = &m->model->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].shape;
    const int64_t fit = (int64_t)(m->tile_bytes / sizeof(float)) / shape->dims[1];
    const int64_t rows = sfit_max(fit, sfit_ceil_div(shape->dims[0], MOST_TILES));
    return rows > SFIT_PARCEL_GRAIN ? sfit_ceil_to(rows, SFIT_PARCEL_GRAIN) : rows;
}

/* The parcel that a fused norm's tensors can travel in, or SFIT_NONE. */
static int32_t parcel_to_join(const maker *m, int32_t at) {
    const sfit_layer *layers = m->model->layers;
    if (!m->fused[at] || !sfit_layer_is_weighted(&layers[at - 1]) ||
        layers[at - 1].frozen != layers[at].frozen) {
        return SFIT_NONE;
    }
    const int32_t weight = layers[at - 1].tensors[SFIT_ROLE_WEIGHT];
    const sfit_tensor_parcels before = m->parcels->of_tensor[weight];
    return before.count == 1 && m->users[weight] == 1 ? before.first : SFIT_NONE;
}

static bool add_parameters(const maker *m, int32_t at) {
    const sfit_layer *layer = &m->model->layers[at];
    const int32_t joined = parcel_to_join(m, at);
    if (joined != SFIT_NONE) {
        add_pieces(m, joined, at, 0, 0);
        return true;
    }
    const int64_t rows = tile_rows(m, layer);
    const int64_t tiles = rows ? sfit_ceil_div(layer->output.channels, rows) : 1;
    bool made = true;
    for (int64_t tile = 0; made && tile < tiles; tile++) {
        made = add_parcel(m, at, false, tile * rows, rows);
    }
    return made;
}

/* A layer that shares an earlier one's tensors finds them placed. */
static bool lacks_parcel(const maker *m, const sfit_layer *layer, bool running) {
    bool lacks = false;
    for (int role = 0; role < SFIT_ROLE_PARAMETER; role++) {
        const int32_t tensor = layer->tensors[role];
        lacks |= tensor != SFIT_NO_TENSOR && sfit_is_running_statistic(role) == running &&
                 m->parcels->of_tensor[tensor].count == 0;
    }
    return lacks;
}

/* Each parameter of equations may be learned or not, and shared or not, so has its own parcel. */
static bool add_written(const maker *m, int32_t at) {
    const sfit_layer *layer = &m->model->layers[at];
    for (int role = SFIT_ROLE_PARAMETER; role < SFIT_ROLES; role++) {
        const int32_t tensor = layer->tensors[role];
        if (tensor == SFIT_NO_TENSOR || m->parcels->of_tensor[tensor].count > 0) {
            continue;
        }
        const sfit_parcel parcel = {.name = layer->name,
                                    .trained = m->model->tensors[tensor].trained};
        if (!SFIT_PUSH(&m->model->hooks, m->parcels->all, parcel)) {
            return false;
        }
        add_piece(m, m->parcels->all.count - 1, at, tensor, 0, 0);
    }
    return true;
}

static bool add_all(const maker *m) {
    const sfit_layer *layers = m->model->layers;
    for (size_t at = 0; at < m->model->layer_count; at++) {
        for (int role = 0; role < SFIT_ROLES; role++) {
            if (layers[at].tensors[role] != SFIT_NO_TENSOR) {
                m->users[layers[at].tensors[role]]++;
            }
        }
    }
    bool made = true;
    for (int32_t at = 0; made && at < (int32_t)m->model->layer_count; at++) {
        made = (!lacks_parcel(m, &layers[at], false) || add_parameters(m, at)) &&
               (!lacks_parcel(m, &layers[at], true) || add_parcel(m, at, true, 0, 0)) &&
               add_written(m, at);
    }
    return made;
}

sfit_status sfit_parcels_make(const sfit_model *model, const bool *fused, int32_t ranks,
                              uint64_t tile_bytes, sfit_parcels *parcels, sfit_error *error) {
    const size_t tensors = model->tensor_count + 1;
    const maker m = {model, fused, tile_bytes, parcels,
                     sfit_allocate(&model->hooks, tensors, sizeof *m.users)};
    parcels->of_tensor = sfit_allocate(&model->hooks, tensors, sizeof *parcels->of_tensor);
    const bool made = m.users && parcels->of_tensor && add_all(&m);
    sfit_release(m.users);
    for (int32_t at = 0; at < parcels->all.count; at++) {
        sfit_parcel *parcel = &parcels->all.at[at];
        parcel->elements =
            sfit_ceil_to(parcel->elements, SFIT_PARCEL_GRAIN * (parcel->running ? 1 : ranks));
    }
    return made ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
