/* The second half of every reduction. Blocks leave their partial sums in scratch, and this adds
 * them up in a fixed order, so results never depend on which block ran first. */
#ifndef SFIT_KERNELS_CUDA_TOTALS_CUH
#define SFIT_KERNELS_CUDA_TOTALS_CUH

#include "kernels/cuda/launch.cuh"

/* totals[c] = or += the sum over s of partials[s * pitch + c]. */
template <typename Total>
struct totals_args {
    const double *partials;
    int64_t stripes, pitch, columns;
    Total *totals;
    bool accumulate;
};

constexpr int TOTALS_PER_BLOCK = 8;

/* For each of the first `columns` threads, the sum of `value` over the threads a multiple of
 * `columns` after it. The whole block must call this. */
static SFIT_DEVICE_FUNCTION double sum_in_block(double value, int columns) {
    __shared__ double terms[THREADS];
    const int thread = thread_in_block();
    __syncthreads(); /* an earlier call may still be reading */
    terms[thread] = value;
    __syncthreads();
    double sum = 0.0;
    for (int other = thread; thread < columns && other < THREADS; other += columns) {
        sum += terms[other];
    }
    return sum;
}

/* The whole warp must call this. */
static SFIT_DEVICE_FUNCTION unsigned sum_in_warp(unsigned mine) {
#pragma unroll
    for (int distance = 1; distance < SFIT_CUDA_WARP; distance *= 2) {
        mine += __shfl_xor_sync(0xFFFFFFFFU, mine, distance);
    }
    return mine;
}

/* Counts need no order, so each block makes one atomic addition. The whole block must call this. */
static SFIT_DEVICE_FUNCTION void add_count(void *total, unsigned mine) {
    __shared__ unsigned of_warp[THREADS / SFIT_CUDA_WARP];
    mine = sum_in_warp(mine);
    if (thread_in_block() % SFIT_CUDA_WARP == 0) {
        of_warp[thread_in_block() / SFIT_CUDA_WARP] = mine;
    }
    __syncthreads();
    if (thread_in_block() == 0) {
        unsigned long long sum = 0;
        for (const unsigned count : of_warp) {
            sum += count;
        }
        atomicAdd(static_cast<unsigned long long *>(total), sum);
    }
}

template <typename Total>
static SFIT_KERNEL totals_kernel(const totals_args<Total> args) {
    const int thread = thread_in_block();
    const int64_t column =
        static_cast<int64_t>(blockIdx.x) * TOTALS_PER_BLOCK + thread % TOTALS_PER_BLOCK;
    const int64_t stripes = column < args.columns ? args.stripes : 0;
    double sum = 0.0;
    for (int64_t s = thread / TOTALS_PER_BLOCK; s < stripes; s += THREADS / TOTALS_PER_BLOCK) {
        sum += args.partials[s * args.pitch + column];
    }
    sum = sum_in_block(sum, TOTALS_PER_BLOCK);
    if (thread < TOTALS_PER_BLOCK && column < args.columns) {
        const double before = args.accumulate ? static_cast<double>(args.totals[column]) : 0.0;
        args.totals[column] = static_cast<Total>(before + sum);
    }
}

template <typename Total>
static cudaError_t launch_totals(const totals_args<Total> &args, cudaStream_t stream) {
    return launch_blocks(totals_kernel<Total>, sfit_ceil_div(args.columns, TOTALS_PER_BLOCK),
                         stream, args);
}

/* For partial sums that each have the layout of `sums`. */
static inline cudaError_t add_stripes(const void *partials, int64_t stripes, int64_t columns,
                                      void *sums, cudaStream_t stream) {
    return launch_totals<double>({static_cast<const double *>(partials), stripes, columns, columns,
                                  static_cast<double *>(sums), true},
                                 stream);
}

#endif
