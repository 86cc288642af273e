/* Handing a library part of an operand, through its copy in scratch if it has one. */
#ifndef SFIT_DEVICE_CUDA_SLAB_H
#define SFIT_DEVICE_CUDA_SLAB_H

#include "base/hooks.h"
#include "device/cuda/api.h"
#include "device/cuda/copies.h"
#include "device/cuda/switches.h"

/* What cuDNN's and cuBLAS's callers both need. */
typedef struct sfit_cuda_context {
    const sfit_cuda_api *api;
    cudaStream_t stream;
    sfit_storage real;
    bool tensor_cores; /* for fp32, that is TF32 */
    const sfit_cuda_switches *switches;
    const sfit_hooks *hooks;
} sfit_cuda_context;

typedef struct sfit_cuda_slab {
    sfit_tensor own;  /* the operand's frames, or a weight's rows */
    sfit_tensor seen; /* the same, where the library finds them */
    bool copied;
} sfit_cuda_slab;

/* Refuses an op whose scratch is smaller than its copies. */
sfit_status sfit_cuda_place_copies(const sfit_cuda_context *context, const sfit_op *op,
                                   sfit_cuda_copies *copies, sfit_error *error);
void *sfit_cuda_workspace(const sfit_op *op, const sfit_cuda_copies *copies);

sfit_cuda_slab sfit_cuda_slab_of(const sfit_op *op, const sfit_tensor *operand,
                                 const sfit_cuda_copy *copy, int64_t first, int64_t count);

/* Before the library reads it. */
sfit_status sfit_cuda_slab_fetch(const sfit_cuda_context *context, const sfit_cuda_slab *slab,
                                 sfit_error *error);
/* After the library has written it. With no copy, it is the library that accumulates.
 * `forward` is NULL, or the op whose bias is to be added. */
sfit_status sfit_cuda_slab_deliver(const sfit_cuda_context *context, const sfit_cuda_slab *slab,
                                   const sfit_op *forward, bool accumulate, sfit_error *error);

/* Ends a weight gradient op that has a bias. */
sfit_status sfit_cuda_sum_bias(const sfit_cuda_context *context, const sfit_op *op,
                               const sfit_cuda_copies *copies, sfit_error *error);

#endif
