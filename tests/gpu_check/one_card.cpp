// Lets several ranks share the first GPU, so that one card can run NCCL's real collective kernels.
// The back end is told of many GPUs, which are all that one. NCCL is told that each rank has a
// machine of its own, and so joins them by sockets where it would refuse a shared GPU.
#include "tests/gpu_check/tap.h"

#include <unistd.h>

#include <cstdlib>
#include <string>

namespace {

constexpr int pretended_gpus = 8;

sfit_cuda_api real;

} // namespace

sfit_status tapped_load(sfit_cuda_api *api, sfit_cuda_library library, sfit_error *error) {
    const sfit_status status = untapped_load(api, library, error);
    if (status != SFIT_OK || library != SFIT_CUDA_RUNTIME) {
        return status;
    }
    real = *api;
    api->cudaGetDeviceCount = [](int *count) {
        const cudaError_t result = real.cudaGetDeviceCount(count);
        *count = result == cudaSuccess && *count > 0 ? pretended_gpus : 0;
        return result;
    };
    api->cudaSetDevice = [](int /*ordinal*/) { return real.cudaSetDevice(0); };
    api->cudaGetDeviceProperties = [](cudaDeviceProp *properties, int /*ordinal*/) {
        return real.cudaGetDeviceProperties(properties, 0);
    };
    api->cudaDeviceGetPCIBusId = [](char *bus, int room, int /*ordinal*/) {
        return real.cudaDeviceGetPCIBusId(bus, room, 0);
    };
    setenv("NCCL_HOSTID", ("rank-" + std::to_string(getpid())).c_str(), 0);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
    return SFIT_OK;
}
