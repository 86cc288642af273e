/* Undoes a broadcast: each element of a small array gets the sum of those that it served. */
#ifndef SFIT_KERNELS_CUDA_BROADCAST_SUMS_CUH
#define SFIT_KERNELS_CUDA_BROADCAST_SUMS_CUH

#include "kernels/cuda/totals.cuh"

/* The large array is [copies][frames][height][width][channels], and the small one lacks the copies.
 * Its height and width are the same or 1, and its channels divide the others. */
struct broadcast {
    int64_t copies, frames;
    int large[3], small[3];
};

/* A task has `double term(int64_t element)` and `void put(int64_t element, double sum)`. */
template <typename Task>
struct broadcast_sums_args {
    Task task;
    broadcast shape;
    int64_t sums, terms;
    int columns; /* the sums that a block makes */
};

template <typename Task>
static SFIT_KERNEL broadcast_sums_kernel(const broadcast_sums_args<Task> args) {
    const broadcast &shape = args.shape;
    const int thread = thread_in_block();
    const int64_t index = static_cast<int64_t>(blockIdx.x) * args.columns + thread % args.columns;
    const int64_t terms = index < args.sums ? args.terms : 0;
    double sum = 0.0;
    for (int64_t term = thread / args.columns; term < terms; term += THREADS / args.columns) {
        int64_t outer = index;
        int64_t inner = term;
        int64_t element = 0;
        int64_t stride = 1;
#pragma unroll
        for (int axis = 2; axis >= 0; axis--) {
            const int run = shape.large[axis] / shape.small[axis];
            element += (outer % shape.small[axis] * run + inner % run) * stride;
            outer /= shape.small[axis];
            inner /= run;
            stride *= shape.large[axis];
        }
        sum += args.task.term(element + (inner * shape.frames + outer) * stride);
    }
    sum = sum_in_block(sum, args.columns);
    if (thread < args.columns && index < args.sums) {
        args.task.put(index, sum);
    }
}

/* The more terms a sum has, the more threads share it. */
template <typename Task>
static cudaError_t launch_broadcast_sums(const Task &task, const broadcast &shape,
                                         cudaStream_t stream) {
    broadcast_sums_args<Task> args = {task, shape, shape.frames, shape.copies, THREADS};
    for (int axis = 0; axis < 3; axis++) {
        args.sums *= shape.small[axis];
        args.terms *= shape.large[axis] / shape.small[axis];
    }
    while (args.columns > 1 && args.terms * args.columns > 32 * THREADS) {
        args.columns /= 2;
    }
    return launch_blocks(broadcast_sums_kernel<Task>, sfit_ceil_div(args.sums, args.columns),
                         stream, args);
}

#endif
