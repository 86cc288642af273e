/* The CUDA back end of a build without CUDA: it plans, and says how to get the rest. */
#include "device/cuda/costs.h"
#include "device/cuda/presence.h"

#include <stdio.h>

static void describe(sfit_device_info *info) {
    info->present = sfit_cuda_gpu_is_present();
    (void)snprintf(info->problem, sizeof info->problem, "%s",
                   info->present
                       ? "this machine has an NVIDIA GPU, but this build has no CUDA: "
                         "rebuild with tools/build --cuda 13 (--cuda 12 for a V100 or older), "
                         "or pass --device cpu"
                       : "this build has no CUDA, and no NVIDIA GPU was found: for a "
                         "machine that has one, rebuild with tools/build --cuda 13 "
                         "(--cuda 12 for a V100 or older)");
}

const sfit_backend sfit_cuda_backend = {
    .name = "cuda",
    .costs = &sfit_cuda_costs,
    .runtime = NULL,
    .describe = describe,
};
