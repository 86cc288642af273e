#include "device/cuda/switches.h"

#include "base/error.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define ALGORITHM_VARIABLE "SPIKEFIT_GPU_ALGORITHM"
#define DEFAULT_TIMEOUT_SECONDS 600.0

/* An empty variable is the same as none. */
static const char *value_of(const char *name) {
    const char *text = getenv(name);
    return text ? text : "";
}

static sfit_status read_flag(const char *name, bool *on, sfit_error *error) {
    const char *text = value_of(name);
    *on = strcmp(text, "0") != 0;
    if (*on && text[0] && strcmp(text, "1") != 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s must be 0 (off) or 1 (on)", name);
    }
    return SFIT_OK;
}

static sfit_status read_timeout(double *seconds, sfit_error *error) {
    const char *text = value_of(SFIT_CUDA_TIMEOUT_VARIABLE);
    char *end = NULL;
    const double given = strtod(text, &end);
    *seconds = text[0] ? given : DEFAULT_TIMEOUT_SECONDS;
    if (*end || !isfinite(*seconds) || *seconds <= 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         SFIT_CUDA_TIMEOUT_VARIABLE " must be a positive number of seconds");
    }
    return SFIT_OK;
}

static sfit_status read_algorithms(int *numbers, sfit_error *error) {
    const char *next = value_of(ALGORITHM_VARIABLE);
    for (int pass = 0; pass < 3; pass++) {
        numbers[pass] = isdigit((unsigned char)*next) ? *next++ - '0' : SFIT_CUDA_ANY_ALGORITHM;
        if (*next == ',' && pass < 2) {
            next++;
        } else if (*next) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             ALGORITHM_VARIABLE " must be cuDNN's numbers for the forward pass, "
                                                "the input's gradient and the weights' gradient, "
                                                "such as 1,1,1 or ,,1");
        }
    }
    return SFIT_OK;
}

sfit_status sfit_cuda_read_switches(sfit_cuda_switches *switches, sfit_error *error) {
    SFIT_TRY(read_flag("SPIKEFIT_GPU_CUDNN", &switches->cudnn, error));
    SFIT_TRY(read_flag("SPIKEFIT_GPU_TENSOR_CORES", &switches->tensor_cores, error));
    SFIT_TRY(read_flag("SPIKEFIT_GPU_GRAPHS", &switches->graphs, error));
    SFIT_TRY(read_flag("SPIKEFIT_GPU_NVML", &switches->nvml, error));
    SFIT_TRY(read_flag("SPIKEFIT_GPU_FAST_CELLS", &switches->fast_cells, error));
    SFIT_TRY(read_flag("SPIKEFIT_GPU_REHEARSAL", &switches->rehearsal, error));
    SFIT_TRY(read_algorithms(switches->algorithm, error));
    return read_timeout(&switches->timeout_seconds, error);
}
