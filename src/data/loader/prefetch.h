/* Threads that decode the next batch while the caller works on this one. A sample's tray and row
 * follow from its position alone, so timing and the number of threads change nothing. */
#ifndef SFIT_DATA_LOADER_PREFETCH_H
#define SFIT_DATA_LOADER_PREFETCH_H

#include "data/loader/narrow.h"
#include "data/loader/order.h"
#include "data/sets/dataset.h"

typedef struct sfit_skip_reason {
    char text[128]; /* empty if the sample was read */
} sfit_skip_reason;

/* Holds one batch, with a row for every position, skipped or not. */
typedef struct sfit_tray {
    int64_t rows;
    uint8_t *inputs; /* sfit_input_bytes for each row */
    float *targets;
    int32_t *labels, *lengths;
    int64_t *indices;
    sfit_skip_reason *reasons;
} sfit_tray;

typedef struct sfit_prefetch sfit_prefetch;

uint64_t sfit_prefetch_bytes(const sfit_sample_spec *spec, int64_t batch, int32_t threads);

/* `batch` is this rank's slice of a whole batch, or 1 if that is empty. */
sfit_status sfit_prefetch_create(const sfit_dataset *dataset, int64_t batch, int32_t threads,
                                 sfit_prefetch **prefetch, sfit_error *error);
void sfit_prefetch_destroy(sfit_prefetch *prefetch);

/* `variation` is every sample's, but for the index. */
sfit_status sfit_prefetch_start(sfit_prefetch *prefetch, const sfit_slices *slices,
                                sfit_variation variation, sfit_error *error);

/* The tray is the caller's until the next call. It has no rows once the slices are exhausted.
 * While samples keep coming, the `world` is shown that this rank is at work. */
sfit_status sfit_prefetch_next(sfit_prefetch *prefetch, sfit_world *world, sfit_tray *tray,
                               sfit_error *error);

#endif
