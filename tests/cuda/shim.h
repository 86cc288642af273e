// Gives the host's C++ compiler all that kernels/cuda/platform.cuh lists, and nothing more: a
// kernel that uses another feature of CUDA does not compile until it has a meaning here.
#ifndef SFIT_TESTS_CUDA_SHIM_H
#define SFIT_TESTS_CUDA_SHIM_H

#include "tests/cuda/card/launch.h"
#include "tests/cuda/card/numbers.h"
#include "tests/cuda/simt/simt.h"

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#undef __global__
#undef __device__
#undef __host__
#undef __forceinline__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local // see simt/shared_memory.h

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index

using emulator::bf16_to_float;
using emulator::f16_to_float;
using emulator::float_to_bf16;
using emulator::float_to_f16;

inline void __syncthreads(emulator::Site site = emulator::Site::here()) {
    emulator::barrier(site);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lanes, emulator::Site site = emulator::Site::here()) {
    static_assert(std::is_same_v<T, unsigned>);
    const unsigned source = (threadIdx.x ^ lanes) % emulator::warp_size;
    return emulator::shuffle(mask, value, source, site);
}

inline unsigned __float_as_uint(float value) {
    return __builtin_bit_cast(unsigned, value);
}

inline float __uint_as_float(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}

inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

// NOLINTEND(bugprone-reserved-identifier)

inline void atomicAdd(unsigned long long *address, unsigned long long value,
                      emulator::Site site = emulator::Site::here()) {
    emulator::check_access(address, sizeof value, site);
    *address += value; // threads take turns
}

inline float f16_of_pair(unsigned pair, int which) {
    return f16_to_float(static_cast<uint16_t>(pair >> (16 * which)));
}

inline unsigned f16_pair(float first, float second) {
    return float_to_f16(first) | unsigned{float_to_f16(second)} << 16U;
}

inline unsigned bf16_pair(float first, float second) {
    return float_to_bf16(first) | unsigned{float_to_bf16(second)} << 16U;
}

// A card's approximations are not these bit for bit, so their last bit is spoiled here too.
inline float approximately(float exact) {
    if (!isnormal(exact)) {
        return isfinite(exact) ? 0.0F : exact;
    }
    return __uint_as_float(__float_as_uint(exact) ^ 1U);
}

inline float fast_reciprocal(float x) {
    return approximately(1.0F / x);
}

inline float fast_exp2(float x) {
    return approximately(exp2f(x));
}

template <typename T>
T in_register(T value) {
    return value;
}

inline char *global_in_register(char *global) {
    return global;
}

// nvcc splits the access of a type that is less aligned than it is large.
template <typename T>
constexpr bool is_one_access = sizeof(T) <= 16 && std::alignment_of_v<T> == sizeof(T);

template <typename T>
T load_aligned(const void *address, emulator::Site site = emulator::Site::here()) {
    static_assert(is_one_access<T>);
    emulator::check_access(address, sizeof(T), site);
    T value;
    memcpy(&value, address, sizeof value);
    return value;
}

template <typename T>
void store_aligned(void *address, T value, emulator::Site site = emulator::Site::here()) {
    static_assert(is_one_access<T>);
    emulator::check_access(address, sizeof(T), site);
    memcpy(address, &value, sizeof value);
}

inline void store_if(bool wanted, void *address, unsigned value,
                     emulator::Site site = emulator::Site::here()) {
    if (wanted) {
        store_aligned(address, value, site);
    }
}

constexpr size_t most_shared_bytes = 48 << 10;

// What a launch has not asked for stays poisoned, which is checked as each thread ends.
inline void *shared_memory_of_launch() {
    alignas(16) __shared__ unsigned char of_launch[most_shared_bytes + 512];
    return of_launch;
}

inline void check_shared_memory_beyond(size_t bytes) {
    const auto *beyond = static_cast<const unsigned char *>(shared_memory_of_launch()) + bytes;
    if (beyond[16 * (threadIdx.x % emulator::warp_size)] != emulator::poison) {
        emulator::check_access(nullptr, 16, emulator::Site::here());
    }
}

template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), unsigned blocks, unsigned threads,
                          cudaStream_t stream, const Args &args, size_t shared_bytes = 0) {
    static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= 4096);
    struct Call {
        void (*kernel)(Args);
        Args args;
        size_t shared_bytes;
    };
    const Call call{kernel, args, shared_bytes};
    const auto thread = [](const void *context) {
        const auto *copy = static_cast<const Call *>(context);
        copy->kernel(copy->args);
        check_shared_memory_beyond(copy->shared_bytes);
    };
    return shared_bytes > most_shared_bytes
               ? cudaErrorInvalidValue
               : emulator::launch(blocks, threads, stream, thread, &call, sizeof call);
}

#endif
