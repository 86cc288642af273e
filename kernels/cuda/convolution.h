/* A plain convolution, for whatever cuDNN cannot do. It is deterministic, and slow. */
#ifndef SFIT_KERNELS_CUDA_CONVOLUTION_H
#define SFIT_KERNELS_CUDA_CONVOLUTION_H

#include "kernels/op.h"

#include <driver_types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One pass of a convolution as a library takes it: x, y and the weights are reals of one storage
 * with one step, and there is no bias. */
typedef struct sfit_cuda_product {
    sfit_op_kind kind;
    bool accumulate;
    sfit_conv_args conv;
    void *workspace;
    int64_t workspace_bytes;
} sfit_cuda_product;

/* It needs no workspace, but with one a weight gradient is shared among more threads. */
cudaError_t sfit_cuda_convolve(const sfit_cuda_product *product, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
