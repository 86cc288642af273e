/* Holding a device to its budget: before the arena is made, after the libraries have rehearsed, and
 * once more after the first steps, by when every kernel has been loaded. */
#ifndef SFIT_DEVICE_CUDA_BUDGET_H
#define SFIT_DEVICE_CUDA_BUDGET_H

#include "device/cuda/meter.h"

#define SFIT_CUDA_MOST_STAGES 8

typedef struct sfit_cuda_budget {
    sfit_cuda_meter meter;
    const char *card; /* its name */
    const sfit_hooks *hooks;
    sfit_memory_request request;
    sfit_cuda_reading last;

    struct {
        const char *name;
        uint64_t bytes;
    } stages[SFIT_CUDA_MOST_STAGES];
    size_t stage_count;

    uint64_t outside_bytes; /* beside the arena */
    int32_t watched_steps;
} sfit_cuda_budget;

/* Reads the meter into `last`, and lists that under a name that outlives the device. */
sfit_status sfit_cuda_budget_mark(sfit_cuda_budget *budget, const char *stage, sfit_error *error);
bool sfit_cuda_budget_stage(const sfit_cuda_budget *budget, size_t index,
                            sfit_memory_stage_info *info);

/* Refuses an arena that the budget or the card has no room for. */
sfit_status sfit_cuda_budget_admit(sfit_cuda_budget *budget, const sfit_memory_request *request,
                                   sfit_error *error);
/* The refusal for an arena that cudaMalloc did not give after all. */
sfit_status sfit_cuda_budget_refuse_arena(const sfit_cuda_budget *budget, sfit_error *error);
/* After the rehearsal. `*graph_bytes` is what is left over for graphs. */
sfit_status sfit_cuda_budget_confirm(sfit_cuda_budget *budget, uint64_t *graph_bytes,
                                     sfit_error *error);

/* Around the launches of each step. What the caller takes between steps is not counted. */
sfit_status sfit_cuda_budget_begin(sfit_cuda_budget *budget, sfit_error *error);
sfit_status sfit_cuda_budget_end(sfit_cuda_budget *budget, sfit_error *error);

#endif
