/* Sizing grids, and kernels that run one function for each index. */
#ifndef SFIT_KERNELS_CUDA_LAUNCH_CUH
#define SFIT_KERNELS_CUDA_LAUNCH_CUH

#include "kernels/cuda/platform.cuh"

#include "kernels/cuda/geometry.h"
#include "kernels/cuda/launchers.h"

#define SFIT_DEVICE_FUNCTION __device__ __forceinline__
/* Asking for just one resident block stops ptxas from spilling registers to fit more. */
#define SFIT_KERNEL __global__ void __launch_bounds__(SFIT_CUDA_THREADS, 1)

#define SFIT_LAUNCH_TRY(call)                                                                      \
    do {                                                                                           \
        const cudaError_t launch_result = (call);                                                  \
        if (launch_result != cudaSuccess) {                                                        \
            return launch_result;                                                                  \
        }                                                                                          \
    } while (0)

constexpr int THREADS = SFIT_CUDA_THREADS;
constexpr int SEGMENT = SFIT_CUDA_SEGMENT_STEPS;

template <typename Args>
static cudaError_t launch_blocks(void (*kernel)(Args), int64_t blocks, cudaStream_t stream,
                                 const Args &args) {
    if (blocks > INT32_MAX) {
        return cudaErrorInvalidConfiguration;
    }
    if (blocks == 0) {
        return cudaSuccess;
    }
    return launch_kernel(kernel, static_cast<unsigned>(blocks), THREADS, stream, args);
}

static SFIT_DEVICE_FUNCTION int thread_in_block() {
    return static_cast<int>(threadIdx.x);
}

static SFIT_DEVICE_FUNCTION int64_t thread_in_grid() {
    return static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x;
}

template <typename Task>
struct each_args {
    Task task;
    int64_t count;
};

template <typename Task>
static SFIT_KERNEL each_kernel(const each_args<Task> args) {
    if (thread_in_grid() < args.count) {
        args.task(thread_in_grid());
    }
}

/* Calls task(index) for every index below `count`, each in a thread of its own. */
template <typename Task>
static cudaError_t launch_each(int64_t count, cudaStream_t stream, const Task &task) {
    return launch_blocks(each_kernel<Task>, sfit_ceil_div(count, THREADS), stream,
                         each_args<Task>{task, count});
}

#endif
