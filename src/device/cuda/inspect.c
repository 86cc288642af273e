#include "device/cuda/inspect.h"

#include "device/cuda/presence.h"
#include "device/cuda/results.h"
#include "device/cuda/switches.h"

#include <stdio.h>
#include <string.h>

#define BUILT_MAJOR (CUDART_VERSION / 1000)
#define LAST_CUDNN_BEFORE_TURING 91099

/* This release's forward convolutions are reported to differ from run to run on these cards, and a
 * replay would then not give the forward's spikes. */
#define UNSTEADY_CUDNN 92301
#define UNSTEADY_CAPABILITY 86

/* CUDA tells what is in use on a card, but not by whom. More than this, just after our context
 * was made, is put down to other programs. */
#define MOST_CONTEXT_BYTES (UINT64_C(600) << 20U)

static sfit_status find_driver(const sfit_cuda_api *api, sfit_cuda_facts *facts,
                               sfit_error *error) {
    SFIT_CUDA(api, cudaDriverGetVersion, &facts->driver);
    if (facts->driver == 0) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "no NVIDIA driver was found (libcuda.so.1): run on a machine with a GPU, "
                         "install its driver, or pass --device cpu; plans for a GPU need none");
    }
    SFIT_CUDA(api, cudaRuntimeGetVersion, &facts->runtime);
    if (facts->driver / 1000 < facts->runtime / 1000) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "the NVIDIA driver is too old: it runs CUDA %d.%d, and this build needs "
                         "%d; update the driver%s",
                         facts->driver / 1000, facts->driver % 1000 / 10, facts->runtime / 1000,
                         facts->driver >= 12000 ? ", or rebuild with tools/build --cuda 12" : "");
    }
    return SFIT_OK;
}

static sfit_status find_card(const sfit_device_config *config, const sfit_cuda_api *api,
                             sfit_cuda_facts *facts, sfit_error *error) {
    int count = 0;
    const cudaError_t counted = api->cudaGetDeviceCount(&count);
    if (counted == cudaErrorNoDevice || (counted == cudaSuccess && count == 0)) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "no GPU is visible: check CUDA_VISIBLE_DEVICES and that the job asked "
                         "for one, or pass --device cpu");
    }
    SFIT_TRY(sfit_cuda_check(api, counted, "starting the NVIDIA driver", error));
    facts->count = count;
    facts->ordinal = config->local_rank;
    if (config->on_current_gpu) {
        SFIT_CUDA(api, cudaGetDevice, &facts->ordinal);
    } else if (config->local_size > count) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%d ranks on this machine need a GPU each, but %d %s visible: start fewer "
                         "ranks, check CUDA_VISIBLE_DEVICES, or ask Slurm for GPUs per node",
                         config->local_size, count, count == 1 ? "is" : "are");
    }

    struct cudaDeviceProp card;
    SFIT_CUDA(api, cudaGetDeviceProperties, &card, facts->ordinal);
    snprintf(facts->name, sizeof facts->name, "%.127s", card.name);
    facts->capability = card.major * 10 + card.minor;
    facts->total_bytes = card.totalGlobalMem;
    if (facts->capability < SFIT_MAXWELL) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "the %s (compute capability %d.%d) is too old: 5.2 is the least; pass "
                         "--device cpu",
                         facts->name, card.major, card.minor);
    }
    if (facts->capability < SFIT_TURING && facts->runtime >= 13000) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "the %s (compute capability %d.%d) is too old for this build's CUDA %d: "
                         "rebuild with tools/build --cuda 12",
                         facts->name, card.major, card.minor, facts->runtime / 1000);
    }
    return SFIT_OK;
}

static sfit_status find_cublas(sfit_cuda_api *api, sfit_cuda_facts *facts, sfit_error *error) {
    SFIT_TRY(sfit_cuda_load(api, SFIT_CUDA_CUBLAS, error));
    SFIT_CUBLAS(api, cublasGetProperty, MAJOR_VERSION, &facts->cublas[0]);
    SFIT_CUBLAS(api, cublasGetProperty, MINOR_VERSION, &facts->cublas[1]);
    return SFIT_OK;
}

static sfit_status find_cudnn(sfit_cuda_api *api, sfit_cuda_facts *facts, sfit_error *error) {
    SFIT_TRY(sfit_cuda_load(api, SFIT_CUDA_CUDNN, error));
    facts->cudnn = api->cudnnGetVersion();
    facts->cudnn_cuda = api->cudnnGetCudartVersion();
    if (facts->capability < SFIT_TURING && facts->cudnn > LAST_CUDNN_BEFORE_TURING) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "cuDNN %zu.%zu no longer runs on the %s, which needs 9.10 or older: "
                         "rebuild with tools/build --cuda 12, which fetches it",
                         facts->cudnn / 10000, facts->cudnn / 100 % 100, facts->name);
    }
    if (facts->capability == UNSTEADY_CAPABILITY && facts->cudnn == UNSTEADY_CUDNN) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "cuDNN 9.23.1 does not give the same result twice on the %s, which exact "
                         "gradients need: install another release, such as 9.24",
                         facts->name);
    }
    return SFIT_OK;
}

sfit_status sfit_cuda_inspect(const sfit_device_config *config, bool with_cudnn, sfit_cuda_api *api,
                              sfit_cuda_facts *facts, sfit_error *error) {
    *facts = (sfit_cuda_facts){0};
    SFIT_TRY(sfit_cuda_load(api, SFIT_CUDA_RUNTIME, error));
    SFIT_TRY(find_driver(api, facts, error));
    SFIT_TRY(find_card(config, api, facts, error));
    SFIT_TRY(find_cublas(api, facts, error));
    SFIT_TRY(with_cudnn ? find_cudnn(api, facts, error) : SFIT_OK);

    size_t free_bytes = 0;
    size_t total_bytes = 0;
    SFIT_CUDA(api, cudaSetDevice, facts->ordinal);
    SFIT_CUDA(api, cudaMemGetInfo, &free_bytes, &total_bytes);
    /* A caller that has been at work on the card made the context, and answers for it. */
    const uint64_t in_use = config->on_current_gpu ? 0 : total_bytes - free_bytes;
    facts->free_bytes = free_bytes;
    facts->context_bytes = in_use < MOST_CONTEXT_BYTES ? in_use : MOST_CONTEXT_BYTES;
    return SFIT_OK;
}

static void write_details(const sfit_cuda_facts *facts, char *text, size_t size) {
    char driver[48] = "";
    char card[48] = "";
    char libraries[128] = "";
    if (facts->driver) {
        snprintf(driver, sizeof driver, "; driver for CUDA %d.%d", facts->driver / 1000,
                 facts->driver % 1000 / 10);
    }
    if (facts->capability) {
        snprintf(card, sizeof card, "compute capability %d.%d; ", facts->capability / 10,
                 facts->capability % 10);
    }
    if (facts->cudnn) {
        snprintf(libraries, sizeof libraries,
                 "; loaded cuBLAS %d.%d and cuDNN %zu.%zu for CUDA %zu", facts->cublas[0],
                 facts->cublas[1], facts->cudnn / 10000, facts->cudnn / 100 % 100,
                 facts->cudnn_cuda / 1000);
    }
    snprintf(text, size, "%sbuilt with CUDA %d.%d and cuDNN %d.%d%s%s", card, BUILT_MAJOR,
             CUDART_VERSION % 1000 / 10, CUDNN_MAJOR, CUDNN_MINOR, driver, libraries);
}

/* One GPU does without NCCL, so its absence is a detail and not a problem. */
static void add_nccl(sfit_cuda_api *api, bool usable, char *text, size_t size) {
    const size_t used = strlen(text);
#if SFIT_HAVE_NCCL
    sfit_error problem = {""};
    int version = 0;
    if (usable && sfit_cuda_load(api, SFIT_CUDA_NCCL, &problem) != SFIT_OK) {
        snprintf(text + used, size - used, "; one GPU only: %.280s", problem.message);
    } else if (usable && api->ncclGetVersion(&version) == ncclSuccess) {
        snprintf(text + used, size - used, "; loaded NCCL %d.%d", version / 10000,
                 version / 100 % 100);
    } else {
        snprintf(text + used, size - used, "; built with NCCL %d.%d", NCCL_MAJOR, NCCL_MINOR);
    }
#else
    (void)api, (void)usable;
    snprintf(text + used, size - used, "; one GPU only: built without NCCL");
#endif
}

/* A thread that has chosen another GPU than the first stays on it, and is told about it. */
void sfit_cuda_describe(sfit_device_info *info) {
    sfit_cuda_api api = {0};
    int current = 0;
    const bool has_chosen = sfit_cuda_load(&api, SFIT_CUDA_RUNTIME, NULL) == SFIT_OK &&
                            api.cudaGetDevice(&current) == cudaSuccess && current != 0;
    sfit_cuda_describe_own(&(sfit_device_config){.on_current_gpu = has_chosen}, info);
}

void sfit_cuda_describe_own(const sfit_device_config *config, sfit_device_info *info) {
    sfit_cuda_api api = {0};
    sfit_cuda_facts facts;
    sfit_error problem = {""};
    sfit_cuda_switches switches;
    /* A wrong switch is for `open` to refuse: it does not make the card one to pass over. */
    const bool with_cudnn = sfit_cuda_read_switches(&switches, NULL) != SFIT_OK || switches.cudnn;
    info->built = true;
    info->usable = sfit_cuda_inspect(config, with_cudnn, &api, &facts, &problem) == SFIT_OK;
    info->present = facts.count > 0 || sfit_cuda_gpu_is_present();
    info->count = facts.count;
    info->total_bytes = facts.total_bytes;
    info->available_bytes = facts.free_bytes + facts.context_bytes;
    snprintf(info->name, sizeof info->name, "%s", facts.name);
    snprintf(info->problem, sizeof info->problem, "%.511s", problem.message);
    write_details(&facts, info->details, sizeof info->details);
    add_nccl(&api, info->usable, info->details, sizeof info->details);
}
