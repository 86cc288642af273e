#include "device/cuda/dnn.h"

#include "device/cuda/results.h"

#define CUDNN_TRY(call)                                                                            \
    do {                                                                                           \
        const cudnnStatus_t tried = (call);                                                        \
        if (tried != CUDNN_STATUS_SUCCESS) {                                                       \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

sfit_status sfit_cudnn_open(sfit_cudnn *cudnn, const sfit_cuda_context *context,
                            sfit_error *error) {
    const sfit_cuda_api *api = context->api;
    cudnnHandle_t handle = NULL;
    cudnn->context = context;
    SFIT_CUDNN(api, cudnnCreate, &handle);
    cudnn->handle = handle;
    SFIT_CUDNN(api, cudnnSetStream, handle, context->stream);
    SFIT_CUDNN(api, cudnnCreateTensorDescriptor, &cudnn->x);
    SFIT_CUDNN(api, cudnnCreateTensorDescriptor, &cudnn->y);
    SFIT_CUDNN(api, cudnnCreateFilterDescriptor, &cudnn->weight);
    SFIT_CUDNN(api, cudnnCreateConvolutionDescriptor, &cudnn->window);
    return SFIT_OK;
}

void sfit_cudnn_close(sfit_cudnn *cudnn) {
    if (!cudnn->handle) {
        return;
    }
    const sfit_cuda_api *api = cudnn->context->api;
    if (cudnn->window) {
        (void)api->cudnnDestroyConvolutionDescriptor(cudnn->window);
    }
    if (cudnn->weight) {
        (void)api->cudnnDestroyFilterDescriptor(cudnn->weight);
    }
    if (cudnn->y) {
        (void)api->cudnnDestroyTensorDescriptor(cudnn->y);
    }
    if (cudnn->x) {
        (void)api->cudnnDestroyTensorDescriptor(cudnn->x);
    }
    (void)api->cudnnDestroy(cudnn->handle);
}

static cudnnDataType_t data_type(sfit_storage storage) {
    if (storage == SFIT_F32) {
        return CUDNN_DATA_FLOAT;
    }
    return storage == SFIT_F16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

/* For fp32, the default math is the one that allows TF32. */
static cudnnMathType_t preferred_math(const sfit_cuda_context *context) {
    if (!context->tensor_cores) {
        return CUDNN_FMA_MATH;
    }
    return context->real == SFIT_F32 ? CUDNN_DEFAULT_MATH : CUDNN_TENSOR_OP_MATH;
}

/* Whatever a candidate would like, no precision is lost that was not given up. */
static sfit_cudnn_method method_for(const sfit_cuda_context *context, int algorithm,
                                    cudnnMathType_t math) {
    const bool fp32 = context->real == SFIT_F32;
    if (!context->tensor_cores || (fp32 && math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION)) {
        math = preferred_math(context);
    }
    const bool tensor_cores = math != CUDNN_FMA_MATH && (fp32 || math != CUDNN_DEFAULT_MATH);
    return (sfit_cudnn_method){algorithm, math, tensor_cores, 0};
}

static cudnnStatus_t describe(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                              cudnnMathType_t math) {
    const sfit_cuda_api *api = cudnn->context->api;
    const cudnnDataType_t type = data_type(cudnn->context->real);
    const sfit_conv_args *conv = &product->conv;
    const sfit_tensor *x = &conv->x;
    const sfit_tensor *y = &conv->y;
    const sfit_window *w = &conv->window;
    if (sfit_max(sfit_elements(x), sfit_elements(y)) > SFIT_CUDA_MOST_ELEMENTS) {
        return CUDNN_STATUS_NOT_SUPPORTED;
    }
    CUDNN_TRY(api->cudnnSetTensor4dDescriptor(cudnn->x, CUDNN_TENSOR_NHWC, type, x->samples,
                                              x->channels, x->height, x->width));
    CUDNN_TRY(api->cudnnSetTensor4dDescriptor(cudnn->y, CUDNN_TENSOR_NHWC, type, y->samples,
                                              y->channels, y->height, y->width));
    CUDNN_TRY(api->cudnnSetFilter4dDescriptor(cudnn->weight, type, CUDNN_TENSOR_NHWC, y->channels,
                                              conv->weight.channels, w->size[0], w->size[1]));
    CUDNN_TRY(api->cudnnSetConvolution2dDescriptor(
        cudnn->window, w->padding[0], w->padding[1], w->stride[0], w->stride[1], conv->gaps[0] + 1,
        conv->gaps[1] + 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    CUDNN_TRY(api->cudnnSetConvolutionGroupCount(cudnn->window, sfit_conv_groups(conv)));
    return api->cudnnSetConvolutionMathType(cudnn->window, math);
}

/* The three passes report in structs of different types with the same fields. */
#define LIST_METHODS(type, function, ...)                                                          \
    do {                                                                                           \
        type reports[SFIT_CUDNN_MOST_METHODS];                                                     \
        int listed = 0;                                                                            \
        CUDNN_TRY(cudnn->context->api->function(cudnn->handle, __VA_ARGS__,                        \
                                                SFIT_CUDNN_MOST_METHODS, &listed, reports));       \
        for (const type *r = reports; r < reports + listed; r++) {                                 \
            if (r->status == CUDNN_STATUS_SUCCESS && r->determinism == CUDNN_DETERMINISTIC) {      \
                methods[(*count)++] = method_for(cudnn->context, (int)r->algo, r->mathType);       \
            }                                                                                      \
        }                                                                                          \
    } while (0)

cudnnStatus_t sfit_cudnn_list(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                              sfit_cudnn_method methods[SFIT_CUDNN_MOST_METHODS], int *count) {
    *count = 0;
    CUDNN_TRY(describe(cudnn, product, preferred_math(cudnn->context)));
    if (product->kind == SFIT_OP_CONV) {
        LIST_METHODS(cudnnConvolutionFwdAlgoPerf_t, cudnnGetConvolutionForwardAlgorithm_v7,
                     cudnn->x, cudnn->weight, cudnn->window, cudnn->y);
    } else if (product->kind == SFIT_OP_CONV_INPUT_GRADIENT) {
        LIST_METHODS(cudnnConvolutionBwdDataAlgoPerf_t, cudnnGetConvolutionBackwardDataAlgorithm_v7,
                     cudnn->weight, cudnn->y, cudnn->window, cudnn->x);
    } else {
        LIST_METHODS(cudnnConvolutionBwdFilterAlgoPerf_t,
                     cudnnGetConvolutionBackwardFilterAlgorithm_v7, cudnn->x, cudnn->y,
                     cudnn->window, cudnn->weight);
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t sfit_cudnn_size_workspace(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                                        sfit_cudnn_method *method) {
    const sfit_cuda_api *api = cudnn->context->api;
    CUDNN_TRY(describe(cudnn, product, method->math));
    if (product->kind == SFIT_OP_CONV) {
        return api->cudnnGetConvolutionForwardWorkspaceSize(
            cudnn->handle, cudnn->x, cudnn->weight, cudnn->window, cudnn->y, method->algorithm,
            &method->workspace_bytes);
    }
    if (product->kind == SFIT_OP_CONV_INPUT_GRADIENT) {
        return api->cudnnGetConvolutionBackwardDataWorkspaceSize(
            cudnn->handle, cudnn->weight, cudnn->y, cudnn->window, cudnn->x, method->algorithm,
            &method->workspace_bytes);
    }
    return api->cudnnGetConvolutionBackwardFilterWorkspaceSize(
        cudnn->handle, cudnn->x, cudnn->y, cudnn->window, cudnn->weight, method->algorithm,
        &method->workspace_bytes);
}

cudnnStatus_t sfit_cudnn_run(const sfit_cudnn *cudnn, const sfit_cuda_product *product,
                             const sfit_cudnn_method *method) {
    const sfit_cuda_api *api = cudnn->context->api;
    const float alpha = 1.0F;
    const float beta = product->accumulate ? 1.0F : 0.0F;
    void *x = product->conv.x.data;
    void *y = product->conv.y.data;
    void *weight = product->conv.weight.data;
    CUDNN_TRY(describe(cudnn, product, method->math));
    if (product->kind == SFIT_OP_CONV) {
        return api->cudnnConvolutionForward(
            cudnn->handle, &alpha, cudnn->x, x, cudnn->weight, weight, cudnn->window,
            method->algorithm, product->workspace, method->workspace_bytes, &beta, cudnn->y, y);
    }
    if (product->kind == SFIT_OP_CONV_INPUT_GRADIENT) {
        return api->cudnnConvolutionBackwardData(
            cudnn->handle, &alpha, cudnn->weight, weight, cudnn->y, y, cudnn->window,
            method->algorithm, product->workspace, method->workspace_bytes, &beta, cudnn->x, x);
    }
    return api->cudnnConvolutionBackwardFilter(
        cudnn->handle, &alpha, cudnn->x, x, cudnn->y, y, cudnn->window, method->algorithm,
        product->workspace, method->workspace_bytes, &beta, cudnn->weight, weight);
}

const char *sfit_cudnn_name(sfit_op_kind kind, int algorithm) {
    static const char *const names[3][CUDNN_CONVOLUTION_FWD_ALGO_COUNT] = {
        {"IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM", "DIRECT", "FFT", "FFT_TILING",
         "WINOGRAD", "WINOGRAD_NONFUSED"},
        {"ALGO_0", "ALGO_1", "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"},
        {"ALGO_0", "ALGO_1", "FFT", "ALGO_3", "WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING"},
    };
    const bool known = algorithm >= 0 && algorithm < CUDNN_CONVOLUTION_FWD_ALGO_COUNT;
    const char *name = known ? names[sfit_cuda_pass(kind)][algorithm] : NULL;
    return name ? name : "unknown";
}
