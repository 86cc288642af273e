/* A linear layer's forward pass or input gradient, for weights that are used at every timestep.
 * The other methods pack the weights in each call, which for one step's few rows costs as much as
 * the product. Here they are packed once, into strips of columns.
 *
 * Packed spikes are listed, and each adds its row of a strip to sums that stay in registers. Reals
 * take the matrix product. A row's bits depend on that row and the weights alone. */
#ifndef SFIT_KERNELS_CPU_PRODUCTS_RESIDENT_H
#define SFIT_KERNELS_CPU_PRODUCTS_RESIDENT_H

#include "kernels/cpu/products/products.h"

#define SFIT_RESIDENT_ROWS 66 /* at once; a multiple of SFIT_GEMM_ROWS */

typedef struct sfit_resident {
    sfit_product product;
    float *packed;
    float *own; /* for each part, sfit_resident_own_floats */
} sfit_resident;

static inline int64_t sfit_resident_depth(const sfit_product *p) {
    return p->pass == SFIT_FORWARD ? p->in : p->out;
}

static inline int64_t sfit_resident_columns(const sfit_product *p) {
    return p->pass == SFIT_FORWARD ? p->out : p->in;
}

static inline bool sfit_resident_lists(const sfit_product *p) {
    return p->pass == SFIT_FORWARD && sfit_is_packed(p->x.storage);
}

static inline int64_t sfit_resident_packed_floats(const sfit_product *p) {
    return sfit_whole_lines(sfit_resident_depth(p)) *
           sfit_ceil_to(sfit_resident_columns(p), SFIT_GEMM_COLUMNS);
}

/* Of a row, or of its list. The odd line keeps the rows out of one cache set. */
static inline int64_t sfit_resident_pitch(const sfit_product *p) {
    return sfit_whole_lines(sfit_resident_depth(p)) | SFIT_LINE_FLOATS;
}

static inline int64_t sfit_resident_own_floats(const sfit_product *p) {
    return sfit_min(p->frames, SFIT_RESIDENT_ROWS) * (sfit_resident_pitch(p) + SFIT_GEMM_COLUMNS);
}

#endif
