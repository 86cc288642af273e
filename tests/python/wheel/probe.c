#include "device/cuda/api.h"

/* Finds all that is used of cuBLAS and cuDNN. */
__attribute__((visibility("default"))) sfit_status probe(sfit_error *error);

sfit_status probe(sfit_error *error) {
    sfit_cuda_api api;
    const sfit_status status = sfit_cuda_load(&api, SFIT_CUDA_CUBLAS, error);
    return status != SFIT_OK ? status : sfit_cuda_load(&api, SFIT_CUDA_CUDNN, error);
}
