/* The SPIKEFIT_GPU_* variables, which docs/gpu.md explains. */
#ifndef SFIT_DEVICE_CUDA_SWITCHES_H
#define SFIT_DEVICE_CUDA_SWITCHES_H

#include "spikefit.h"

#define SFIT_CUDA_TIMEOUT_VARIABLE "SPIKEFIT_GPU_TIMEOUT"
#define SFIT_CUDA_ANY_ALGORITHM (-1)

typedef struct sfit_cuda_switches {
    bool cudnn, tensor_cores, graphs, nvml, fast_cells, rehearsal;
    int algorithm[3]; /* for a convolution's passes, in the order of their op kinds */
    double timeout_seconds;
} sfit_cuda_switches;

sfit_status sfit_cuda_read_switches(sfit_cuda_switches *switches, sfit_error *error);

#endif
