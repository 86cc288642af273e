// Stands in for NVML.
#include "tests/cuda/card/stand_ins.h"

#include <unistd.h>

#include <cstdlib>

namespace emulator {
namespace {

constexpr int invalid_argument = 2;

int find_gpu(const char *bus, void **gpu) {
    *gpu = &machine();
    const long number = std::strtol(std::strchr(bus, ':') + 1, nullptr, 16);
    return machine().require(number == current_gpu(), "NVML is asked about another GPU")
               ? 0
               : invalid_argument;
}

int list_processes(void *gpu, unsigned *count, sfit_nvml_process *processes) {
    if (!machine().require(gpu == &machine() && *count >= 2, "NVML has no GPU, or no room")) {
        return invalid_argument;
    }
    const Card &card = settings().card;
    const auto pid = static_cast<unsigned>(getpid());
    processes[0] = {pid + 1, card.taken_bytes, 0, 0};
    processes[1] = {card.hides_processes ? pid + 2 : pid, machine().own_bytes(), 0, 0};
    *count = 2;
    return 0;
}

} // namespace

void fill_nvml(sfit_cuda_api *api) {
    api->nvmlInit_v2 = [] { return record().live_objects++, 0; };
    api->nvmlShutdown = [] { return record().live_objects--, 0; };
    api->nvmlDeviceGetHandleByPciBusId_v2 = find_gpu;
    api->nvmlDeviceGetComputeRunningProcesses_v2 = list_processes;
}

} // namespace emulator
