/* A linear layer's forward pass or input gradient, for weights that are used at every timestep.
 * The other methods pack the weights in each call, which for one step's few rows costs as much as
 * the product. Here they are packed once, into strips of columns.
 *
 * Packed spikes are listed, and each adds its row of a strip to sums that stay in registers. Reals
 * take a matrix product. A row's bits depend on that row and the weights alone. */
#ifndef SFIT_KERNELS_CPU_PRODUCTS_RESIDENT_H
#define SFIT_KERNELS_CPU_PRODUCTS_RESIDENT_H

#include "kernels/cpu/products/products.h"

#define SFIT_RESIDENT_ROWS 66 /* at once; a multiple of SFIT_GEMM_ROWS */

/* Memory with a row for each of the product's, and as long as its depth. */
typedef struct sfit_wanted {
    const char *first;
    int64_t pitch;
} sfit_wanted;

typedef struct sfit_resident {
    sfit_product product; /* whose `accumulate` is obeyed */
    float *packed;
    float *own; /* for each part, sfit_resident_own_floats */
    /* What the next op will need. The product has time to spare for fetching it. */
    const sfit_wanted *wanted;
    int32_t wanted_count;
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

/* The rows or their lists, and a strip of their sums. */
static inline int64_t sfit_resident_own_floats(const sfit_product *p) {
    return sfit_min(sfit_ceil_to(p->frames, SFIT_GEMM_ROWS), SFIT_RESIDENT_ROWS) *
           (sfit_whole_lines(sfit_resident_depth(p)) + SFIT_GEMM_COLUMNS);
}

#endif
