/* All that the kernels take from CUDA. Tests compile the same sources for the host by defining
 * SFIT_CUDA_SHIM as the name of a header that gives each item here its meaning.
 *
 * Declarations  __global__ __device__ __host__ __forceinline__ __launch_bounds__, #pragma unroll,
 *               and __shared__ arrays of a fixed size, in kernels and in functions they call
 * Indices       threadIdx.x and blockIdx.x: grids and blocks have one dimension
 * Barriers      __syncthreads, reached by every thread of the block
 * Warps         __shfl_xor_sync of unsigned, always with all 32 lanes
 * Atomics       atomicAdd of unsigned long long, whose result no order can change
 * Arithmetic    __float_as_uint, __uint_as_float, __popc, <math.h>
 * Types         cudaError_t, cudaStream_t
 * Functions     those below
 *
 * A kernel takes one struct by value:
 *
 *     __global__ void __launch_bounds__(THREADS, 1) scale_kernel(const scale_args args);
 *     return launch_kernel(scale_kernel, blocks, THREADS, stream, args);
 */
#ifndef SFIT_KERNELS_CUDA_PLATFORM_CUH
#define SFIT_KERNELS_CUDA_PLATFORM_CUH

#ifdef SFIT_CUDA_SHIM
#include SFIT_CUDA_SHIM
#else

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

template <typename Args>
static cudaError_t launch_kernel(void (*kernel)(Args), unsigned blocks, unsigned threads,
                                 cudaStream_t stream, const Args &args, size_t shared_bytes = 0) {
    void *arguments[] = {const_cast<Args *>(&args)};
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, shared_bytes, stream);
}

/* The block's `shared_bytes`, which are 48 KiB at most. */
static __device__ __forceinline__ void *shared_memory_of_launch() {
    extern __shared__ uint4 of_launch[];
    return of_launch;
}

/* One access of sizeof(T) bytes, at most 16. The address must be a multiple of that. */
template <typename T>
static __device__ __forceinline__ T load_aligned(const void *address) {
    return *static_cast<const T *>(address);
}

template <typename T>
static __device__ __forceinline__ void store_aligned(void *address, T value) {
    *static_cast<T *>(address) = value;
}

static __device__ __forceinline__ float f16_to_float(uint16_t bits) {
    return __half2float(__ushort_as_half(bits));
}

static __device__ __forceinline__ float bf16_to_float(uint16_t bits) {
    return __uint_as_float(static_cast<unsigned>(bits) << 16U);
}

/* These round to the nearest, and ties to even. */
static __device__ __forceinline__ uint16_t float_to_f16(float value) {
    return __half_as_ushort(__float2half_rn(value));
}

static __device__ __forceinline__ uint16_t float_to_bf16(float value) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

/* Two 16-bit values in a word, the first in its lower half, take one instruction to pack. */
static __device__ __forceinline__ float f16_of_pair(unsigned pair, int which) {
    const __half2 halves = *reinterpret_cast<const __half2 *>(&pair);
    return which == 0 ? __low2float(halves) : __high2float(halves);
}

static __device__ __forceinline__ unsigned f16_pair(float first, float second) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | static_cast<unsigned>(pair.y) << 16U;
}

static __device__ __forceinline__ unsigned bf16_pair(float first, float second) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | static_cast<unsigned>(pair.y) << 16U;
}

/* One instruction each, within two units in the last place. Subnormal numbers count as zero. */
static __device__ __forceinline__ float fast_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

static __device__ __forceinline__ float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* The rest only steer the compiler. Left alone, it fetches a kernel's argument again at every use
 * and works addresses out afresh, which doubles the cost of a tight loop. It cannot know that
 * threadIdx.y is 0, so it takes these values to be each thread's own, and it cannot repeat a
 * shuffle. The whole warp must call in_register. */
static __device__ __forceinline__ unsigned in_register(unsigned value) {
    return __shfl_xor_sync(0xFFFFFFFFU, value + threadIdx.y, 0);
}

static __device__ __forceinline__ float in_register(float value) {
    return __uint_as_float(in_register(__float_as_uint(value)));
}

template <typename T>
static __device__ __forceinline__ T *in_register(T *shared) {
    const unsigned address = in_register(static_cast<unsigned>(__cvta_generic_to_shared(shared)));
    return static_cast<T *>(__cvta_shared_to_generic(address));
}

static __device__ __forceinline__ char *global_in_register(char *global) {
    size_t address = __cvta_generic_to_global(global);
    asm volatile("" : "+l"(address));
    return static_cast<char *>(__cvta_global_to_generic(address));
}

/* A store to global memory with no branch around it, which would make the compiler provide for a
 * warp that has split in all the code that follows. */
static __device__ __forceinline__ void store_if(bool wanted, void *address, unsigned value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }"
                 :
                 : "r"(static_cast<unsigned>(wanted)), "l"(__cvta_generic_to_global(address)),
                   "r"(value)
                 : "memory");
}

#endif
#endif
