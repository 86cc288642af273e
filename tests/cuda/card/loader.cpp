// Takes the place of the loader that opens NVIDIA's libraries.
#include "tests/cuda/card/stand_ins.h"
extern "C" {
#include "tests/cuda/card/slabs.h"
}

#include <array>
#include <cstdio>

void (*emulator::fill_nccl)(sfit_cuda_api *api);

sfit_status sfit_cuda_load(sfit_cuda_api *api, sfit_cuda_library library, sfit_error *error) {
    const std::array fill = {emulator::fill_runtime, emulator::fill_cublas, emulator::fill_cudnn,
                             emulator::fill_nccl, emulator::fill_nvml};
    if (emulator::settings().card.missing_library == library || fill.at(library) == nullptr) {
        if (error != nullptr) {
            std::snprintf(error->message, sizeof error->message, "library %d is missing", library);
        }
        return SFIT_UNSUPPORTED;
    }
    fill.at(library)(api);
    return SFIT_OK;
}

int64_t sfit_emulated_slab_bytes(int64_t shipped) {
    return emulator::settings().slab_bytes > 0 ? emulator::settings().slab_bytes : shipped;
}

int64_t sfit_emulated_call_elements(int64_t shipped) {
    return emulator::settings().call_elements > 0 ? emulator::settings().call_elements : shipped;
}
