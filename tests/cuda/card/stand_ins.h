// A stand-in for each function in the host code's table, under the real one's name and type.
#ifndef SFIT_TESTS_CUDA_STAND_INS_H
#define SFIT_TESTS_CUDA_STAND_INS_H

#include "device/cuda/api.h"
#include "tests/cuda/card/machine.h"

#include <cstring>
#include <type_traits>

namespace emulator {

void fill_runtime(sfit_cuda_api *api);
void fill_graphs(sfit_cuda_api *api);
void fill_cublas(sfit_cuda_api *api);
void fill_cudnn(sfit_cuda_api *api);
void fill_nvml(sfit_cuda_api *api);
// NCCL's stand-in needs MPI, so it sets this in the programs that link it. Else it is missing.
extern void (*fill_nccl)(sfit_cuda_api *api);

// The error that a call gives when it is the one chosen to fail.
template <typename Status>
constexpr Status injected{};
template <>
inline constexpr cudaError_t injected<cudaError_t> = cudaErrorUnknown;
template <>
inline constexpr cublasStatus_t injected<cublasStatus_t> = CUBLAS_STATUS_INTERNAL_ERROR;
template <>
inline constexpr cudnnStatus_t injected<cudnnStatus_t> = CUDNN_STATUS_INTERNAL_ERROR;

// Wraps a stand-in so that it can be made to fail. A call that releases something still does.
template <auto stand_in>
struct Fallible;

template <typename Status, typename... Args, Status (*stand_in)(Args...)>
struct Fallible<stand_in> {
    static inline const char *name;
    static inline bool releases;

    static Status call(Args... args) {
        if (!std::is_enum_v<Status> || !machine().fails(name)) {
            return stand_in(args...);
        }
        if (releases) {
            stand_in(args...);
        }
        return injected<Status>;
    }

    static auto *named(const char *given) {
        name = given;
        releases =
            std::strstr(given, "Destroy") != nullptr || std::strstr(given, "Free") != nullptr;
        return &call;
    }
};

} // namespace emulator

// For the lists in api.h, where the stand-ins are in namespace `stand_in`.
#define SFIT_STAND_IN(name) api->name = Fallible<&stand_in::name>::named(#name);

#endif
