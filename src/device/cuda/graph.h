/* Turning the work that a function puts on a stream into a CUDA graph, within an allowance of the
 * card's memory. */
#ifndef SFIT_DEVICE_CUDA_GRAPH_H
#define SFIT_DEVICE_CUDA_GRAPH_H

#include "device/cuda/meter.h"

typedef sfit_status sfit_cuda_work(void *context, sfit_error *error);

/* Runs none of the work. Returns NULL if it cannot be captured or does not fit, which is no error:
 * the stream is as it was, and the work can go there directly. `*allowance` is reduced by what the
 * graph takes. */
cudaGraphExec_t sfit_cuda_capture(const sfit_cuda_meter *meter, cudaStream_t stream,
                                  sfit_cuda_work *work, void *context, uint64_t *allowance);

#endif
