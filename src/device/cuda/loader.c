/* The runtime is linked statically, and looks for the driver only when it is called. The other
 * libraries are opened only once there is a GPU to use them on. */
#include "device/cuda/api.h"

#include "base/error.h"

#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <string.h>

#define TEXT_OF(value) #value
#define TEXT(macro) TEXT_OF(macro)
#define CUBLAS_FILE "libcublas.so." TEXT(CUBLAS_VER_MAJOR)
#define CUDNN_FILE "libcudnn.so." TEXT(CUDNN_MAJOR)
#define NCCL_FILE "libnccl.so.2"
#define NVML_FILE "libnvidia-ml.so.1" /* the driver's, so never a toolkit's */
/* The few functions that are used are alike in cuBLAS 12 and 13, and each release has a runtime of
 * its own inside it. So one build serves a PyTorch for either CUDA. */
#if CUBLAS_VER_MAJOR == 12
#define OTHER_CUBLAS_FILE "libcublas.so.13"
#else
#define OTHER_CUBLAS_FILE "libcublas.so.12"
#endif
#define OPEN_FLAGS (RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE)

typedef struct symbol {
    const char *name;
    size_t offset; /* in sfit_cuda_api */
} symbol;

typedef struct shared_object {
    const char *name, *file, *built_with;
    const char *other_file; /* NULL, or another release that serves as well */
    const symbol *symbols;  /* ends with a NULL name */
} shared_object;

#define SYMBOL(name) {#name, offsetof(sfit_cuda_api, name)},
static const symbol CUBLAS_SYMBOLS[] = {SFIT_CUBLAS_FUNCTIONS(SYMBOL) SYMBOL(cublasGemmEx){0}};
static const symbol CUDNN_SYMBOLS[] = {SFIT_CUDNN_FUNCTIONS(SYMBOL){0}};
static const symbol NCCL_SYMBOLS[] = {SFIT_NCCL_FUNCTIONS(SYMBOL){0}};
static const symbol NVML_SYMBOLS[] = {SFIT_NVML_FUNCTIONS(SYMBOL){0}};

#define PATHS(file) file, SFIT_CUDA_LIBRARY_FOLDER "/" file
static const shared_object LIBRARIES[] = {
    [SFIT_CUDA_CUBLAS] = {"cuBLAS", PATHS(CUBLAS_FILE), OTHER_CUBLAS_FILE, CUBLAS_SYMBOLS},
    [SFIT_CUDA_CUDNN] = {"cuDNN", PATHS(CUDNN_FILE), NULL, CUDNN_SYMBOLS},
    [SFIT_CUDA_NCCL] = {"NCCL", PATHS(NCCL_FILE), NULL, NCCL_SYMBOLS},
    [SFIT_CUDA_NVML] = {"NVML", NVML_FILE, NVML_FILE, NULL, NVML_SYMBOLS},
};

static sfit_status find_symbols(sfit_cuda_api *api, const shared_object *wanted, void *handle,
                                sfit_error *error) {
    for (const symbol *s = wanted->symbols; s->name; s++) {
        void *address = dlsym(handle, s->name);
        if (!address) {
            return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                             "%s has no %s: install the %s release that this program was built "
                             "with, or rebuild with tools/build",
                             wanted->file, s->name, wanted->name);
        }
        memcpy((char *)api + s->offset, &address, sizeof address);
    }
    return SFIT_OK;
}

static void *open_by_name(const shared_object *wanted, int flags) {
    void *handle = dlopen(wanted->file, flags);
    return handle || !wanted->other_file ? handle : dlopen(wanted->other_file, flags);
}

/* A copy that the process has already, such as PyTorch's, comes first: cuDNN opens its parts by
 * name, so two releases would mix. The toolkit of the build is next, because a V100 needs its cuDNN
 * whatever the system has. In a wheel, the run path then leads to NVIDIA's Python packages. */
static void *open_library(const shared_object *wanted) {
    void *handle = open_by_name(wanted, OPEN_FLAGS | RTLD_NOLOAD);
    if (!handle && sizeof SFIT_CUDA_LIBRARY_FOLDER > 1) {
        handle = dlopen(wanted->built_with, OPEN_FLAGS);
    }
    return handle ? handle : open_by_name(wanted, OPEN_FLAGS);
}

static sfit_status load_library(sfit_cuda_api *api, const shared_object *wanted,
                                sfit_error *error) {
    void *handle = open_library(wanted);
    if (!handle) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "%s cannot be loaded (%s): add its folder to LD_LIBRARY_PATH; or, with "
                         "pip, install PyTorch or spikefit[cuda]; or run tools/build --cuda %d, "
                         "which fetches it",
                         wanted->name, dlerror(), CUDART_VERSION / 1000);
    }
    const sfit_status status = find_symbols(api, wanted, handle, error);
    dlclose(handle);
    return status;
}

sfit_status sfit_cuda_load(sfit_cuda_api *api, sfit_cuda_library library, sfit_error *error) {
    if (library != SFIT_CUDA_RUNTIME) {
        return load_library(api, &LIBRARIES[library], error);
    }
#define LINK(name) api->name = name;
    SFIT_CUDA_RUNTIME_FUNCTIONS(LINK)
    SFIT_CUDA_GRAPH_FUNCTIONS(LINK)
    LINK(nvtxRangePushA)
    LINK(nvtxRangePop)
    return SFIT_OK;
}
