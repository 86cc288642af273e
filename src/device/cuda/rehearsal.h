/* Runs each distinct convolution and linear op once, on whatever a new arena holds. The libraries
 * then load their kernels, and make their refusals, while the net can still be refused. */
#ifndef SFIT_DEVICE_CUDA_REHEARSAL_H
#define SFIT_DEVICE_CUDA_REHEARSAL_H

#include "device/cuda/graph_cache.h"

typedef struct sfit_cuda_rehearsal {
    sfit_op *ops; /* for sfit_release */
    size_t count;
} sfit_cuda_rehearsal;

sfit_status sfit_cuda_rehearsal_add(sfit_cuda_rehearsal *rehearsal, const sfit_op *op,
                                    const sfit_hooks *hooks, sfit_error *error);

/* An op whose operands are the caller's, and too large for the arena, is left out. */
sfit_status sfit_cuda_rehearse(const sfit_cuda_rehearsal *rehearsal, sfit_cuda_graph_cache *graphs,
                               char *arena, uint64_t arena_bytes, sfit_error *error);

#endif
