/* A back end is two tables of functions: a cost model, which plans with no device at hand, and a
 * runtime, which runs ops on one. */
#ifndef SFIT_DEVICE_BACKEND_H
#define SFIT_DEVICE_BACKEND_H

#include "base/hooks.h"
#include "kernels/op.h"

typedef struct sfit_device_config {
    int32_t threads; /* at least 1 */
    sfit_precision precision;
    bool allow_tf32;
    const char *card;            /* may be NULL */
    int32_t local_rank;          /* picks the GPU */
    int32_t local_size;          /* ranks on this machine, which need a GPU each; 0 counts as 1 */
    void *stream, *communicator; /* NULL, or the caller's: see sfit_net_options */
    bool on_current_gpu;         /* the calling thread's, whatever the rank */
    const sfit_hooks *hooks;
    uint64_t largest_exchange_bytes; /* the `whole` of any exchange that will run; 0 for none */
} sfit_device_config;

typedef struct sfit_op_cost {
    int64_t scratch_bytes; /* enough for these extents and all smaller ones */
    double seconds;
    /* These are 0 on the CPU. A library's call counts as one launch. Of the bytes read and written,
     * the extra ones are those of the conversions and the passes for a bias. */
    double launches, moved_bytes, extra_bytes;
} sfit_op_cost;

typedef struct sfit_cost_model {
    /* Refuses a precision or card that the device cannot serve. */
    sfit_status (*open)(const sfit_device_config *config, void **model, sfit_error *error);
    void (*close)(void *model);
    /* The search calls this about a million times: it must be quick. */
    sfit_status (*cost)(void *model, const sfit_op *op, sfit_op_cost *cost, sfit_error *error);
    /* Whether the arena is host memory. Ops then read the caller's batch where it lies. */
    bool on_host;
    /* Whether convolutions and linear ops take only reals of the plan's precision, and add no bias.
     * Any other operand, and a bias, then costs a pass that the compiler may be able to spare. */
    bool dense_products;
    bool cells_rectify;     /* whether a cell can do the ReLU that follows it */
    uint64_t context_bytes; /* an estimate of the device memory taken outside the arena */
    uint64_t host_bytes;    /* likewise of the host memory that a driver and its libraries take */
    int32_t queue_depth;    /* steps in flight; each has its own slot of batch buffers */
    /* With several ranks: what the library of collectives takes outside the arena, on the device
     * and on the host, and a typical link. */
    uint64_t link_context_bytes, link_host_bytes;
    double link_bytes_per_second, link_latency_seconds;
    double pinned_bytes_per_second; /* for ops on pinned host memory; 0 if there is no such thing */
} sfit_cost_model;

#define SFIT_MAX_QUEUE_DEPTH 2

typedef struct sfit_memory_request {
    uint64_t arena_bytes;
    uint64_t budget; /* for the arena and the device's own overheads; 0 for none */
    uint64_t upload_bytes, download_bytes; /* the most that one step sends and fetches */
    void *callers_arena; /* NULL, or aligned memory of `arena_bytes` to use and not to free */
} sfit_memory_request;

/* One copy between the host and the arena. */
typedef struct sfit_transfer {
    void *to;
    const void *from;
    size_t bytes;
} sfit_transfer;

/* Life: open, prepare every op, allocate, then steps. A step is begin, launches, end and, at
 * some later time, finish; slots take turns. Nothing is allocated after `allocate`. */
typedef struct sfit_runtime {
    sfit_status (*open)(const sfit_device_config *config, void **device, sfit_error *error);
    void (*close)(void *device); /* frees the arena too */
    /* `op` has no data, and `scratch_bytes` as the cost model gave it. */
    sfit_status (*prepare)(void *device, const sfit_op *op, sfit_error *error);
    /* The arena is 256-byte aligned, and its contents are unspecified: a caller's is written too.
     */
    sfit_status (*allocate)(void *device, const sfit_memory_request *request, void **arena,
                            sfit_error *error);
    /* Host memory that the update op can stream through where it lies, 256-byte aligned and with
     * one address for host and device. At most once, before `allocate`; NULL on a CPU. */
    sfit_status (*allocate_pinned)(void *device, uint64_t bytes, void **memory, sfit_error *error);
    uint64_t (*used_bytes)(void *device);

    /* Later launches see the uploads. Their sources are free again on return. */
    sfit_status (*begin)(void *device, int32_t slot, const sfit_transfer *uploads, size_t count,
                         sfit_error *error);
    sfit_status (*launch)(void *device, const sfit_op *op, const char *label, sfit_error *error);
    /* The downloads see every launch before them and none after, and have arrived when `finish`
     * returns for the slot. Their destinations stay valid until then. */
    sfit_status (*end)(void *device, int32_t slot, const sfit_transfer *downloads, size_t count,
                       sfit_error *error);
    sfit_status (*finish)(void *device, int32_t slot, sfit_error *error);

    /* These come after every launch so far, and return when done. */
    sfit_status (*wait)(void *device, sfit_error *error);
    sfit_status (*write)(void *device, sfit_transfer to_arena, sfit_error *error);
    sfit_status (*read)(void *device, sfit_transfer from_arena, sfit_error *error);

    /* For a caller whose tensors are on the device. An op's operands may lie there too, outside the
     * arena, if they are aligned as sfit_tensor says. Neither of these waits. Both are NULL on a
     * CPU, where a launch is done on return. */
    /* Later work comes after all that `stream` holds now. NULL is CUDA's legacy default stream. */
    sfit_status (*follow)(void *device, void *stream, sfit_error *error);
    /* What `stream` is given later comes after every launch so far. */
    sfit_status (*lead)(void *device, void *stream, sfit_error *error);

    /* Each fills a zeroed struct of the current size, or returns false past the last index. They
     * are NULL on a device that has nothing to tell. */
    bool (*algorithm)(void *device, size_t index, sfit_algorithm_info *info);
    bool (*memory_stage)(void *device, size_t index, sfit_memory_stage_info *info);

    /* May be NULL. Calls `pass` on this thread, with the device's threads standing by for the
     * launches that it makes. */
    void (*hold)(void *device, void (*pass)(void *context), void *context);
} sfit_runtime;

typedef struct sfit_backend {
    const char *name;
    const sfit_cost_model *costs;
    const sfit_runtime *runtime; /* NULL if this build has none; `describe` then gives the remedy */
    void (*describe)(sfit_device_info *info); /* fills a zeroed struct of the current size */
    /* The same for the device that `open` would pick. NULL if all ranks share one. */
    void (*describe_own)(const sfit_device_config *config, sfit_device_info *info);
} sfit_backend;

/* NULL for a value that names no device. */
const sfit_backend *sfit_backend_for(sfit_device device);

extern const sfit_backend sfit_cpu_backend;
extern const sfit_backend sfit_cuda_backend;

#endif
