/* Every function of the CUDA runtime, cuBLAS, cuDNN, NCCL, NVML and NVTX that the host code calls.
 * It reaches them through this table alone, so the program starts where the libraries are missing,
 * and tests can link a loader that fills the table with stand-ins. */
#ifndef SFIT_DEVICE_CUDA_API_H
#define SFIT_DEVICE_CUDA_API_H

#include "spikefit.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#if SFIT_HAVE_NCCL
#include <nccl.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define SFIT_CUDA_PLAIN_FUNCTIONS(X)                                                               \
    X(cudaDriverGetVersion)                                                                        \
    X(cudaRuntimeGetVersion)                                                                       \
    X(cudaDeviceGetPCIBusId)                                                                       \
    X(cudaGetDeviceCount)                                                                          \
    X(cudaGetDeviceProperties)                                                                     \
    X(cudaGetDevice)                                                                               \
    X(cudaSetDevice)                                                                               \
    X(cudaGetErrorString)                                                                          \
    X(cudaMemGetInfo)                                                                              \
    X(cudaFree)                                                                                    \
    X(cudaFreeHost)                                                                                \
    X(cudaMemcpyAsync)                                                                             \
    X(cudaMemsetAsync)                                                                             \
    X(cudaStreamCreateWithFlags)                                                                   \
    X(cudaStreamDestroy)                                                                           \
    X(cudaStreamWaitEvent)                                                                         \
    X(cudaEventCreateWithFlags)                                                                    \
    X(cudaEventDestroy)                                                                            \
    X(cudaEventRecord)                                                                             \
    X(cudaEventQuery)

#define SFIT_CUDA_RUNTIME_FUNCTIONS(X)                                                             \
    SFIT_CUDA_PLAIN_FUNCTIONS(X)                                                                   \
    X(cudaMalloc)                                                                                  \
    X(cudaHostAlloc)                                                                               \
    X(cudaHostGetDevicePointer)

#define SFIT_CUDA_GRAPH_FUNCTIONS(X)                                                               \
    X(cudaStreamBeginCapture)                                                                      \
    X(cudaStreamEndCapture)                                                                        \
    X(cudaGraphGetNodes)                                                                           \
    X(cudaGraphDestroy)                                                                            \
    X(cudaGraphInstantiateWithFlags)                                                               \
    X(cudaGraphUpload)                                                                             \
    X(cudaGraphLaunch)                                                                             \
    X(cudaGraphExecDestroy)

#define SFIT_CUBLAS_FUNCTIONS(X)                                                                   \
    X(cublasGetProperty)                                                                           \
    X(cublasGetStatusString)                                                                       \
    X(cublasCreate_v2)                                                                             \
    X(cublasDestroy_v2)                                                                            \
    X(cublasSetMathMode)                                                                           \
    X(cublasSetStream_v2)                                                                          \
    X(cublasSetWorkspace_v2)

#define SFIT_CUDNN_FUNCTIONS(X)                                                                    \
    X(cudnnGetVersion)                                                                             \
    X(cudnnGetCudartVersion)                                                                       \
    X(cudnnGetErrorString)                                                                         \
    X(cudnnCreate)                                                                                 \
    X(cudnnDestroy)                                                                                \
    X(cudnnSetStream)                                                                              \
    X(cudnnCreateTensorDescriptor)                                                                 \
    X(cudnnDestroyTensorDescriptor)                                                                \
    X(cudnnSetTensor4dDescriptor)                                                                  \
    X(cudnnCreateFilterDescriptor)                                                                 \
    X(cudnnDestroyFilterDescriptor)                                                                \
    X(cudnnSetFilter4dDescriptor)                                                                  \
    X(cudnnCreateConvolutionDescriptor)                                                            \
    X(cudnnDestroyConvolutionDescriptor)                                                           \
    X(cudnnSetConvolution2dDescriptor)                                                             \
    X(cudnnSetConvolutionGroupCount)                                                               \
    X(cudnnSetConvolutionMathType)                                                                 \
    X(cudnnGetConvolutionForwardAlgorithm_v7)                                                      \
    X(cudnnGetConvolutionBackwardDataAlgorithm_v7)                                                 \
    X(cudnnGetConvolutionBackwardFilterAlgorithm_v7)                                               \
    X(cudnnGetConvolutionForwardWorkspaceSize)                                                     \
    X(cudnnGetConvolutionBackwardDataWorkspaceSize)                                                \
    X(cudnnGetConvolutionBackwardFilterWorkspaceSize)                                              \
    X(cudnnConvolutionForward)                                                                     \
    X(cudnnConvolutionBackwardData)                                                                \
    X(cudnnConvolutionBackwardFilter)

#if SFIT_HAVE_NCCL
#define SFIT_NCCL_FUNCTIONS(X)                                                                     \
    X(ncclGetVersion)                                                                              \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommCount)                                                                               \
    X(ncclCommUserRank)                                                                            \
    X(ncclCommCuDevice)                                                                            \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommFinalize)                                                                            \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommAbort)                                                                               \
    X(ncclAllReduce)                                                                               \
    X(ncclReduceScatter)                                                                           \
    X(ncclAllGather)
#else
#define SFIT_NCCL_FUNCTIONS(X)
#endif

/* NVML comes with the driver, and its header with no toolkit that is used here. Its functions
 * return 0 for success. */
#define SFIT_NVML_FUNCTIONS(X)                                                                     \
    X(nvmlInit_v2)                                                                                 \
    X(nvmlShutdown)                                                                                \
    X(nvmlDeviceGetHandleByPciBusId_v2)                                                            \
    X(nvmlDeviceGetComputeRunningProcesses_v2)

typedef struct sfit_nvml_process {
    unsigned pid;
    unsigned long long bytes; /* all ones if the driver cannot tell */
    unsigned gpu_instance, compute_instance;
} sfit_nvml_process;

typedef struct sfit_cuda_api {
#define SFIT_DECLARE(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    SFIT_CUDA_PLAIN_FUNCTIONS(SFIT_DECLARE)
    SFIT_CUDA_GRAPH_FUNCTIONS(SFIT_DECLARE)
    SFIT_CUBLAS_FUNCTIONS(SFIT_DECLARE)
    SFIT_CUDNN_FUNCTIONS(SFIT_DECLARE)
    SFIT_NCCL_FUNCTIONS(SFIT_DECLARE)
#undef SFIT_DECLARE
    /* Spelled out because C++ sees these names overloaded. */
    cudaError_t (*cudaMalloc)(void **memory, size_t bytes);
    cudaError_t (*cudaHostAlloc)(void **memory, size_t bytes, unsigned flags);
    cudaError_t (*cudaHostGetDevicePointer)(void **mapped, void *host, unsigned flags);
    cublasStatus_t (*cublasGemmEx)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m,
                                   int n, int k, const void *alpha, const void *a, cudaDataType,
                                   int lda, const void *b, cudaDataType, int ldb, const void *beta,
                                   void *c, cudaDataType, int ldc, cublasComputeType_t,
                                   cublasGemmAlgo_t);
    /* These come with the runtime. */
    int (*nvtxRangePushA)(const char *label);
    int (*nvtxRangePop)(void);
    int (*nvmlInit_v2)(void);
    int (*nvmlShutdown)(void);
    int (*nvmlDeviceGetHandleByPciBusId_v2)(const char *bus, void **gpu);
    int (*nvmlDeviceGetComputeRunningProcesses_v2)(void *gpu, unsigned *count,
                                                   sfit_nvml_process *processes);
} sfit_cuda_api;

typedef enum sfit_cuda_library {
    SFIT_CUDA_RUNTIME,
    SFIT_CUDA_CUBLAS,
    SFIT_CUDA_CUDNN,
    SFIT_CUDA_NCCL, /* only with SFIT_HAVE_NCCL */
    SFIT_CUDA_NVML
} sfit_cuda_library;

/* Fills in one library's functions, or returns SFIT_UNSUPPORTED with the remedy. A library stays
 * loaded for the life of the process. */
sfit_status sfit_cuda_load(sfit_cuda_api *api, sfit_cuda_library library, sfit_error *error);

#ifdef __cplusplus
}
#endif

#endif
