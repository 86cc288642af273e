/* How much of the card's memory this device has taken.
 *
 * NVML knows what each process has. Where it is missing, or hides this process as it does in most
 * containers, all growth on the card is taken for ours. */
#ifndef SFIT_DEVICE_CUDA_METER_H
#define SFIT_DEVICE_CUDA_METER_H

#include "device/cuda/inspect.h"

typedef struct sfit_cuda_meter {
    const sfit_cuda_api *api;
    void *nvml_gpu; /* NULL without NVML */
    uint64_t context_bytes;
    uint64_t free_at_start, own_at_start;
} sfit_cuda_meter;

typedef struct sfit_cuda_reading {
    uint64_t free_bytes; /* on the card */
    uint64_t used_bytes; /* the context, and what has been taken since the meter was opened */
    bool own;            /* whether that leaves out other processes */
} sfit_cuda_reading;

/* Right after sfit_cuda_inspect. `meter` starts as zeros. */
void sfit_cuda_meter_open(sfit_cuda_meter *meter, sfit_cuda_api *api, const sfit_cuda_facts *facts,
                          bool with_nvml);
void sfit_cuda_meter_close(sfit_cuda_meter *meter);

/* The GPU must be the thread's current one. */
sfit_status sfit_cuda_meter_read(const sfit_cuda_meter *meter, sfit_cuda_reading *reading,
                                 sfit_error *error);

/* What was taken between two readings. */
uint64_t sfit_cuda_growth(const sfit_cuda_reading *before, const sfit_cuda_reading *after);

#endif
