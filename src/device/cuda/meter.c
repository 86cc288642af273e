#include "device/cuda/meter.h"

#include "device/cuda/results.h"

#include <limits.h>
#include <unistd.h>

#define MOST_PROCESSES 128

/* A process that starts with more than this has other nets or other libraries on the card. */
#define MOST_OWN_CONTEXT_BYTES (UINT64_C(768) << 20U)

static uint64_t excess(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static bool ask_nvml(const sfit_cuda_meter *meter, uint64_t *bytes) {
    sfit_nvml_process processes[MOST_PROCESSES];
    unsigned count = MOST_PROCESSES;
    if (!meter->nvml_gpu ||
        meter->api->nvmlDeviceGetComputeRunningProcesses_v2(meter->nvml_gpu, &count, processes)) {
        return false;
    }
    for (unsigned i = 0; i < count; i++) {
        if (processes[i].pid == (unsigned)getpid() && processes[i].bytes != ULLONG_MAX) {
            *bytes = processes[i].bytes;
            return true;
        }
    }
    return false;
}

/* NVML numbers the cards in its own way, so it is given the place on the bus. */
static void open_nvml(sfit_cuda_meter *meter, sfit_cuda_api *api, int ordinal) {
    char bus[32] = "";
    void *gpu = NULL;
    if (api->cudaDeviceGetPCIBusId(bus, sizeof bus, ordinal) != cudaSuccess ||
        sfit_cuda_load(api, SFIT_CUDA_NVML, NULL) != SFIT_OK || api->nvmlInit_v2()) {
        return;
    }
    meter->nvml_gpu = api->nvmlDeviceGetHandleByPciBusId_v2(bus, &gpu) ? NULL : gpu;
    if (!ask_nvml(meter, &meter->own_at_start)) {
        meter->nvml_gpu = NULL;
        (void)api->nvmlShutdown();
    }
}

void sfit_cuda_meter_open(sfit_cuda_meter *meter, sfit_cuda_api *api, const sfit_cuda_facts *facts,
                          bool with_nvml) {
    meter->api = api;
    meter->context_bytes = facts->context_bytes;
    meter->free_at_start = facts->free_bytes;
    if (with_nvml) {
        open_nvml(meter, api, facts->ordinal);
    }
    const bool ours = facts->context_bytes > 0;
    if (meter->nvml_gpu && ours && meter->own_at_start <= MOST_OWN_CONTEXT_BYTES) {
        meter->context_bytes = meter->own_at_start;
    }
}

void sfit_cuda_meter_close(sfit_cuda_meter *meter) {
    if (meter->nvml_gpu) {
        (void)meter->api->nvmlShutdown();
    }
}

sfit_status sfit_cuda_meter_read(const sfit_cuda_meter *meter, sfit_cuda_reading *reading,
                                 sfit_error *error) {
    size_t free_bytes = 0;
    size_t total = 0;
    uint64_t own = 0;
    SFIT_CUDA(meter->api, cudaMemGetInfo, &free_bytes, &total);
    reading->free_bytes = free_bytes;
    reading->own = ask_nvml(meter, &own);
    reading->used_bytes =
        meter->context_bytes + (reading->own ? excess(own, meter->own_at_start)
                                             : excess(meter->free_at_start, free_bytes));
    return SFIT_OK;
}

uint64_t sfit_cuda_growth(const sfit_cuda_reading *before, const sfit_cuda_reading *after) {
    return before->own && after->own ? excess(after->used_bytes, before->used_bytes)
                                     : excess(before->free_bytes, after->free_bytes);
}
