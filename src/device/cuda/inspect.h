/* Whether this build can use this machine's GPU and, if not, what is missing. */
#ifndef SFIT_DEVICE_CUDA_INSPECT_H
#define SFIT_DEVICE_CUDA_INSPECT_H

#include "device/backend.h"
#include "device/cuda/api.h"

/* Compute capabilities. */
enum {
    SFIT_MAXWELL = 52,
    SFIT_VOLTA = 70, /* brought tensor cores, for fp16 */
    SFIT_TURING = 75,
    SFIT_AMPERE = 80 /* brought bf16 and TF32 */
};

/* What was not reached stays zero. */
typedef struct sfit_cuda_facts {
    int driver;  /* the newest CUDA that it runs, as 1000 * major + 10 * minor */
    int runtime; /* the release that is linked, likewise */
    int count, ordinal;
    char name[128];
    int capability; /* 70 for 7.0 */
    int cublas[2];
    size_t cudnn, cudnn_cuda;
    uint64_t total_bytes;
    uint64_t free_bytes;    /* once the context exists */
    uint64_t context_bytes; /* our share of what is then in use */
} sfit_cuda_facts;

/* On success `api` is complete but for NCCL, NVML and a cuDNN that is switched off, and the chosen
 * GPU is the thread's current one. No other GPU gets a context. */
sfit_status sfit_cuda_inspect(const sfit_device_config *config, bool with_cudnn, sfit_cuda_api *api,
                              sfit_cuda_facts *facts, sfit_error *error);

void sfit_cuda_describe(sfit_device_info *info);
void sfit_cuda_describe_own(const sfit_device_config *config, sfit_device_info *info);

#endif
