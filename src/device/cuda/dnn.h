/* Every call of cuDNN's legacy convolution interface. The caller decides what a failure means. */
#ifndef SFIT_DEVICE_CUDA_DNN_H
#define SFIT_DEVICE_CUDA_DNN_H

#include "device/cuda/slab.h"
#include "kernels/cuda/convolution.h"

/* Every algorithm, with and without tensor cores. */
#define SFIT_CUDNN_MOST_METHODS (2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT)

typedef struct sfit_cudnn {
    const sfit_cuda_context *context;
    cudnnHandle_t handle;
    /* Set anew for each call. */
    cudnnTensorDescriptor_t x, y;
    cudnnFilterDescriptor_t weight;
    cudnnConvolutionDescriptor_t window;
} sfit_cudnn;

typedef struct sfit_cudnn_method {
    int algorithm;
    cudnnMathType_t math;
    bool tensor_cores;
    size_t workspace_bytes; /* once it has been asked for */
} sfit_cudnn_method;

/* `cudnn` starts as zeros, and is closed whether or not this succeeds. */
sfit_status sfit_cudnn_open(sfit_cudnn *cudnn, const sfit_cuda_context *context, sfit_error *error);
void sfit_cudnn_close(sfit_cudnn *cudnn);

/* The deterministic methods, in the order of cuDNN's heuristics, which unlike timing is the same
 * from run to run. */
cudnnStatus_t sfit_cudnn_list(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                              sfit_cudnn_method methods[SFIT_CUDNN_MOST_METHODS], int *count);
/* The workspace in cuDNN's list can differ from what a method needs once its math is set. */
cudnnStatus_t sfit_cudnn_size_workspace(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                                        sfit_cudnn_method *method);
cudnnStatus_t sfit_cudnn_run(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                             const sfit_cudnn_method *method);

/* As cuDNN spells it, without the prefix. */
const char *sfit_cudnn_name(sfit_op_kind kind, int algorithm);

#endif
