/* Convolutions, through cuDNN or, failing that, our plain kernel. */
#ifndef SFIT_DEVICE_CUDA_CONVOLUTION_H
#define SFIT_DEVICE_CUDA_CONVOLUTION_H

#include "device/cuda/dnn.h"

typedef struct sfit_cuda_convolution {
    const sfit_cuda_context *context;
    sfit_cudnn cudnn;
    struct sfit_cuda_prepared *prepared; /* for sfit_release */
    size_t count;
    int64_t refusals; /* each has changed the way in which some op is done */
} sfit_cuda_convolution;

sfit_status sfit_cuda_convolution_prepare(sfit_cuda_convolution *self, const sfit_op *op,
                                          sfit_error *error);
/* A call that cuDNN refuses is made again in another way, unless it is being captured: then the
 * capture may be what it refuses. */
sfit_status sfit_cuda_convolution_launch(sfit_cuda_convolution *self, const sfit_op *op,
                                         bool capturing, sfit_error *error);

/* As sfit_runtime's `algorithm`. */
bool sfit_cuda_convolution_describe(const sfit_cuda_convolution *self, size_t index,
                                    sfit_algorithm_info *info);

#endif
