/* How a model's tensors are stored. A parcel is a flat run of floats that is updated, sharded and
 * exchanged as one: a layer's small tensors travel with its weight, and a huge linear layer is
 * several parcels, each a tile of its rows, so that its gradient and its gathered weights need
 * never be whole. */
#ifndef SFIT_COMPILE_PARCELS_H
#define SFIT_COMPILE_PARCELS_H

#include "graph/graph.h"
#include "memplan/schedule.h"

/* Pieces and shards start at multiples of this many floats, which keeps them aligned. */
#define SFIT_PARCEL_GRAIN (SFIT_ALIGNMENT / (int64_t)sizeof(float))
#define SFIT_MOST_PIECES 4

/* Some rows of a tensor. A convolution's filters have their input channels last. */
typedef struct sfit_piece {
    int32_t tensor, layer;
    int64_t first_row, offset; /* in the tensor; in the parcel, in floats */
    sfit_tensor shape;         /* `samples` is the rows */
} sfit_piece;

typedef struct sfit_parcel {
    const char *name;
    bool trained;
    bool shared;      /* by several layers */
    bool running;     /* a norm's statistics, which every rank holds whole */
    int64_t elements; /* padded with zeros, so that the ranks' shards are equal */
    int32_t piece_count;
    sfit_piece pieces[SFIT_MOST_PIECES]; /* the weight first */
} sfit_parcel;

/* A tensor is in `count` parcels from `first`. */
typedef struct sfit_tensor_parcels {
    int32_t first, count;
} sfit_tensor_parcels;

typedef struct sfit_parcels {
    SFIT_LIST(sfit_parcel) all;
    sfit_tensor_parcels *of_tensor;
} sfit_parcels;

/* `fused` says for each layer whether it is a norm in one unit with the layer before. `parcels`
 * must be zeroed, and be freed whatever the result. */
sfit_status sfit_parcels_make(const sfit_model *model, const bool *fused, int32_t ranks,
                              uint64_t tile_bytes, sfit_parcels *parcels, sfit_error *error);
void sfit_parcels_free(sfit_parcels *parcels);

/* NULL if the parcel has none of the tensor. */
const sfit_piece *sfit_piece_of(const sfit_parcel *parcel, int32_t tensor);

#endif
