/* The CUDA back end of a build with CUDA. */
#include "base/hooks.h"
#include "device/cuda/budget.h"
#include "device/cuda/convolution.h"
#include "device/cuda/costs.h"
#include "device/cuda/linear.h"
#include "device/cuda/rehearsal.h"
#include "device/cuda/results.h"
#include "device/op_traits.h"
#include "device/scan.h"
#include "kernels/cuda/geometry.h"
#include "kernels/cuda/launchers.h"

typedef struct gpu {
    sfit_cuda_api api;
    sfit_cuda_switches switches;
    sfit_cuda_facts facts;
    sfit_cuda_context context;
    sfit_cuda_budget budget;
    sfit_cuda_queue queue;
    sfit_cuda_graph_cache graphs;
    sfit_cuda_rehearsal rehearsal;
    sfit_cuda_convolution convolution;
    sfit_cuda_linear linear;
    void *arena, *pinned; /* no arena if it is the caller's */
} gpu;

static sfit_cuda_launcher *const LAUNCHERS[SFIT_OP_KINDS] = {
    [SFIT_OP_IMPORT] = sfit_cuda_import,
    [SFIT_OP_EXPORT] = sfit_cuda_reorder,
    [SFIT_OP_COPY] = sfit_cuda_combine,
    [SFIT_OP_REPEAT] = sfit_cuda_combine,
    [SFIT_OP_SUM_TIME] = sfit_cuda_combine,
    [SFIT_OP_ADD] = sfit_cuda_combine,
    [SFIT_OP_RESHAPE] = sfit_cuda_reorder,
    [SFIT_OP_DROPOUT] = sfit_cuda_dropout,
    [SFIT_OP_ENCODE] = sfit_cuda_encode,
    [SFIT_OP_MASK] = sfit_cuda_mask,
    [SFIT_OP_ACTIVATE] = sfit_cuda_activate,
    [SFIT_OP_ACTIVATE_BACKWARD] = sfit_cuda_activate,
    [SFIT_OP_BIAS] = sfit_cuda_add_bias,
    [SFIT_OP_BIAS_GRADIENT] = sfit_cuda_sum_rows,
    [SFIT_OP_RATE] = sfit_cuda_rate,
    [SFIT_OP_FRAME_NORM] = sfit_cuda_frame_norm,
    [SFIT_OP_FRAME_NORM_BACKWARD] = sfit_cuda_frame_norm,
    [SFIT_OP_MIX] = sfit_cuda_mix,
    [SFIT_OP_MIX_BACKWARD] = sfit_cuda_mix,
    [SFIT_OP_UPSAMPLE] = sfit_cuda_upsample,
    [SFIT_OP_UPSAMPLE_BACKWARD] = sfit_cuda_upsample_backward,
    [SFIT_OP_POOL] = sfit_cuda_pool,
    [SFIT_OP_POOL_BACKWARD] = sfit_cuda_pool_backward,
    [SFIT_OP_PLACE] = sfit_cuda_place,
    [SFIT_OP_PERMUTE] = sfit_cuda_permute,
    [SFIT_OP_REDUCE] = sfit_cuda_reduce,
    [SFIT_OP_REDUCE_BACKWARD] = sfit_cuda_reduce_backward,
    [SFIT_OP_MATMUL] = sfit_cuda_matmul,
    [SFIT_OP_NORM_SUMS] = sfit_cuda_norm_sums,
    [SFIT_OP_NORM_STATISTICS] = sfit_cuda_norm_channels,
    [SFIT_OP_NORM_GRADIENTS] = sfit_cuda_norm_channels,
    [SFIT_OP_CELL] = sfit_cuda_cell,
    [SFIT_OP_CELL_SUMS] = sfit_cuda_cell_sums,
    [SFIT_OP_CELL_BACKWARD] = sfit_cuda_cell_backward,
    [SFIT_OP_FORMULA] = sfit_cuda_formula,
    [SFIT_OP_FORMULA_SUMS] = sfit_cuda_formula,
    [SFIT_OP_FORMULA_BACKWARD] = sfit_cuda_formula,
    [SFIT_OP_FORMULA_TABLE] = sfit_cuda_formula_table,
    [SFIT_OP_FORMULA_GRADIENTS] = sfit_cuda_formula_gradients,
    [SFIT_OP_FORMULA_GATHER] = sfit_cuda_formula_gather,
    [SFIT_OP_RECALL] = sfit_cuda_recall,
    [SFIT_OP_RESTORE] = sfit_cuda_recall,
    [SFIT_OP_CLEAR_DIAGONAL] = sfit_cuda_clear_diagonal,
    [SFIT_OP_LOSS_GATHER] = sfit_cuda_loss_gather,
    [SFIT_OP_LOSS] = sfit_cuda_loss,
    [SFIT_OP_LOSS_BACKWARD] = sfit_cuda_loss_backward,
    [SFIT_OP_PENALTY] = sfit_cuda_penalty,
    [SFIT_OP_ACTIVITY] = sfit_cuda_activity,
    [SFIT_OP_SQUARES] = sfit_cuda_squares,
    [SFIT_OP_CONTROL] = sfit_cuda_control,
    [SFIT_OP_UPDATE] = sfit_cuda_update,
};

sfit_cuda_queue *sfit_cuda_queue_of(void *device) {
    return &((gpu *)device)->queue;
}

sfit_cuda_graph_cache *sfit_cuda_graph_cache_of(void *device) {
    return &((gpu *)device)->graphs;
}

static sfit_status enter(gpu *self, sfit_error *error) {
    return sfit_cuda_queue_enter(&self->queue, error);
}

static sfit_status refuse_op(const sfit_op *op, sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INTERNAL, "no CUDA kernel does \"%s\"", sfit_op_name(op->kind));
}

static sfit_status convolve(gpu *self, const sfit_op *op, sfit_error *error) {
    const int64_t refusals = self->convolution.refusals;
    const sfit_status status =
        sfit_cuda_convolution_launch(&self->convolution, op, self->graphs.capturing, error);
    if (self->convolution.refusals != refusals) {
        sfit_cuda_graph_cache_forget(&self->graphs);
    }
    return status;
}

static sfit_cuda_launcher *launcher_for(const gpu *self, sfit_op_kind kind) {
    const bool cell =
        kind == SFIT_OP_CELL || kind == SFIT_OP_CELL_SUMS || kind == SFIT_OP_CELL_BACKWARD;
    return cell && !self->switches.fast_cells ? sfit_cuda_general_cell : LAUNCHERS[kind];
}

static sfit_status enqueue(void *device, const sfit_op *op, sfit_error *error) {
    gpu *self = device;
    if (sfit_is_scan(op->kind)) {
        return sfit_scan_run(op, enqueue, self, error);
    }
    if (sfit_cuda_is_convolution(op->kind)) {
        return convolve(self, op, error);
    }
    if (sfit_cuda_is_linear(op->kind)) {
        return sfit_cuda_linear_launch(&self->linear, op, error);
    }
    if (op->kind == SFIT_OP_ZERO) {
        SFIT_CUDA(&self->api, cudaMemsetAsync, op->map.y.data, 0, (size_t)op->zero.bytes,
                  self->queue.compute);
        return SFIT_OK;
    }
    if (!LAUNCHERS[op->kind]) {
        return refuse_op(op, error);
    }
    SFIT_TRY(sfit_cuda_check_scratch(op, sfit_cuda_kernel_scratch(op), error));
    return sfit_cuda_check(&self->api, launcher_for(self, op->kind)(op, self->queue.compute),
                           "launching a kernel", error);
}

static sfit_status enqueue_in_range(void *device, const sfit_op *op, const char *label,
                                    sfit_error *error) {
    gpu *self = device;
    self->api.nvtxRangePushA(label ? label : sfit_op_name(op->kind));
    const sfit_status status = enqueue(self, op, error);
    self->api.nvtxRangePop();
    return status;
}

static sfit_status probe(gpu *self, sfit_error *error) {
    const cudaError_t result = sfit_cuda_probe(self->queue.compute);
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorUnsupportedPtxVersion) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "this build has no kernels for the %s: rebuild with "
                         "-Dgpu_architectures=%d",
                         self->facts.name, self->facts.capability);
    }
    SFIT_TRY(sfit_cuda_check(&self->api, result, "the first kernel", error));
    return sfit_cuda_queue_drain(&self->queue, self->queue.compute, error);
}

static sfit_status settle_precision(gpu *self, const sfit_device_config *config,
                                    sfit_error *error) {
    const int capability = self->facts.capability;
    const bool fp32 = config->precision == SFIT_PRECISION_FP32;
    if (config->precision == SFIT_PRECISION_BF16 && capability < SFIT_AMPERE) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED, "the %s has no bf16: use --precision fp16",
                         self->facts.name);
    }
    const bool offered =
        fp32 ? config->allow_tf32 && capability >= SFIT_AMPERE : capability >= SFIT_VOLTA;
    self->context.real = sfit_cuda_real_storage(config->precision);
    self->context.tensor_cores = offered && self->switches.tensor_cores;
    if (fp32 && !offered && capability >= SFIT_VOLTA && config->local_rank == 0) {
        sfit_log(config->hooks, SFIT_LOG_WARNING,
                 "fp32 leaves the tensor cores of the %s idle, and can be several times slower "
                 "than --precision %s",
                 self->facts.name, capability >= SFIT_AMPERE ? "bf16 or --tf32" : "fp16");
    }
    return SFIT_OK;
}

static sfit_status open_queue(gpu *self, const sfit_device_config *config, sfit_error *error) {
    sfit_cuda_queue *queue = &self->queue;
    queue->timeout_seconds = self->switches.timeout_seconds;
    queue->callers_communicator = config->communicator;
    queue->largest_exchange_bytes = config->largest_exchange_bytes;
    SFIT_TRY(sfit_cuda_queue_open(queue, &self->api, self->facts.ordinal, config->stream, error));
    self->context.stream = queue->compute;
    self->graphs = (sfit_cuda_graph_cache){
        .queue = queue, .meter = &self->budget.meter, .enqueue = enqueue_in_range, .device = self};
    return self->switches.graphs ? sfit_cuda_graph_cache_open(&self->graphs, config->hooks, error)
                                 : SFIT_OK;
}

static sfit_status start(gpu *self, const sfit_device_config *config, sfit_error *error) {
    sfit_cuda_budget *budget = &self->budget;
    self->context =
        (sfit_cuda_context){.api = &self->api, .switches = &self->switches, .hooks = config->hooks};
    self->convolution.context = &self->context;
    *budget = (sfit_cuda_budget){.card = self->facts.name, .hooks = config->hooks};
    SFIT_TRY(sfit_cuda_read_switches(&self->switches, error));
    SFIT_TRY(sfit_cuda_inspect(config, self->switches.cudnn, &self->api, &self->facts, error));
    SFIT_TRY(settle_precision(self, config, error));
    sfit_cuda_meter_open(&budget->meter, &self->api, &self->facts, self->switches.nvml);
    SFIT_TRY(sfit_cuda_budget_mark(budget, "context", error));
    SFIT_TRY(open_queue(self, config, error));
    SFIT_TRY(probe(self, error));
    SFIT_TRY(sfit_cuda_budget_mark(budget, "first kernel", error));
    SFIT_TRY(sfit_cuda_linear_open(&self->linear, &self->context, error));
    SFIT_TRY(sfit_cuda_budget_mark(budget, "cuBLAS", error));
    if (!self->switches.cudnn) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_cudnn_open(&self->convolution.cudnn, &self->context, error));
    return sfit_cuda_budget_mark(budget, "cuDNN", error);
}

/* There is nobody to tell of a failure here, so each part is released whatever became of the
 * others. A hung GPU keeps its memory until the process ends: freeing it would wait for ever. */
static void close_gpu(void *device) {
    gpu *self = device;
    if (!self) {
        return;
    }
    sfit_cuda_queue *queue = &self->queue;
    const cudaStream_t streams[] = {queue->compute, queue->copy};
    for (int i = 0; i < 2 && streams[i] && !queue->hung; i++) {
        (void)enter(self, NULL);
        (void)sfit_cuda_queue_drain(queue, streams[i], NULL);
    }
    sfit_cuda_graph_cache_close(&self->graphs);
    if (!queue->hung) {
        sfit_cudnn_close(&self->convolution.cudnn);
        sfit_cuda_linear_close(&self->linear);
        if (self->arena) {
            (void)self->api.cudaFree(self->arena);
        }
        if (self->pinned) {
            (void)self->api.cudaFreeHost(self->pinned);
        }
        sfit_cuda_queue_close(queue);
    }
    sfit_cuda_meter_close(&self->budget.meter);
    sfit_release(self->convolution.prepared);
    sfit_release(self->rehearsal.ops);
    sfit_release(self);
}

static sfit_status open_gpu(const sfit_device_config *config, void **device, sfit_error *error) {
    gpu *self = sfit_allocate(config->hooks, 1, sizeof *self);
    if (!self) {
        return SFIT_FAIL_MEMORY(error);
    }
    const sfit_status status = start(self, config, error);
    if (status != SFIT_OK) {
        close_gpu(self);
        return status;
    }
    *device = self;
    return SFIT_OK;
}

static sfit_status prepare(void *device, const sfit_op *op, sfit_error *error) {
    gpu *self = device;
    if (sfit_is_scan(op->kind)) {
        return sfit_scan_prepare(op, prepare, self, error);
    }
    if (op->kind == SFIT_OP_ZERO || LAUNCHERS[op->kind]) {
        return SFIT_OK;
    }
    if (sfit_cuda_is_convolution(op->kind)) {
        SFIT_TRY(enter(self, error));
        SFIT_TRY(sfit_cuda_convolution_prepare(&self->convolution, op, error));
    } else if (!sfit_cuda_is_linear(op->kind)) {
        return refuse_op(op, error);
    }
    return self->switches.rehearsal
               ? sfit_cuda_rehearsal_add(&self->rehearsal, op, self->context.hooks, error)
               : SFIT_OK;
}

static sfit_status make_arena(gpu *self, uint64_t bytes, sfit_error *error) {
    void *made = NULL;
    const cudaError_t result = self->api.cudaMalloc(&made, bytes);
    if (result == cudaErrorMemoryAllocation) {
        return sfit_cuda_budget_refuse_arena(&self->budget, error);
    }
    SFIT_TRY(sfit_cuda_check(&self->api, result, "cudaMalloc", error));
    self->arena = made;
    return sfit_cuda_budget_mark(&self->budget, "arena", error);
}

static sfit_status allocate(void *device, const sfit_memory_request *request, void **arena,
                            sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(enter(self, error));
    SFIT_TRY(sfit_cuda_queue_pin(&self->queue, request, error));
    SFIT_TRY(sfit_cuda_budget_admit(&self->budget, request, error));
    SFIT_TRY(request->callers_arena ? SFIT_OK : make_arena(self, request->arena_bytes, error));
    void *made = request->callers_arena ? request->callers_arena : self->arena;
    SFIT_TRY(
        sfit_cuda_rehearse(&self->rehearsal, &self->graphs, made, request->arena_bytes, error));
    SFIT_TRY(sfit_cuda_budget_confirm(&self->budget, &self->graphs.allowance, error));
    *arena = made;
    return SFIT_OK;
}

static sfit_status allocate_pinned(void *device, uint64_t bytes, void **memory, sfit_error *error) {
    gpu *self = device;
    void *made = NULL;
    SFIT_TRY(enter(self, error));
    const cudaError_t result = self->api.cudaHostAlloc(&made, bytes, cudaHostAllocMapped);
    if (result == cudaErrorMemoryAllocation) {
        return SFIT_FAIL(error, SFIT_NO_MEMORY,
                         "cannot pin %s of host memory for the optimizer's moments: give the job "
                         "more memory, or share them between more ranks",
                         sfit_size_format(bytes).text);
    }
    SFIT_TRY(sfit_cuda_check(&self->api, result, "cudaHostAlloc", error));
    self->pinned = made;
    void *mapped = NULL;
    SFIT_CUDA(&self->api, cudaHostGetDevicePointer, &mapped, made, 0);
    if (mapped != made) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "the %s does not share the host's addresses, which offloading needs",
                         self->facts.name);
    }
    *memory = made;
    return SFIT_OK;
}

static uint64_t used_bytes(void *device) {
    gpu *self = device;
    sfit_cuda_reading reading;
    const bool known = enter(self, NULL) == SFIT_OK &&
                       sfit_cuda_meter_read(&self->budget.meter, &reading, NULL) == SFIT_OK;
    return known ? reading.used_bytes : 0;
}

static bool algorithm(void *device, size_t index, sfit_algorithm_info *info) {
    return sfit_cuda_convolution_describe(&((gpu *)device)->convolution, index, info);
}

static bool memory_stage(void *device, size_t index, sfit_memory_stage_info *info) {
    return sfit_cuda_budget_stage(&((gpu *)device)->budget, index, info);
}

static sfit_status launch(void *device, const sfit_op *op, const char *label, sfit_error *error) {
    gpu *self = device;
    self->queue.loose_work = true;
    SFIT_TRY(sfit_cuda_graph_cache_launch(&self->graphs, op, label, error));
    const sfit_cuda_observer *observer = &self->queue.observer;
    return observer->context ? observer->launched(observer->context, error) : SFIT_OK;
}

/* Before anything that must come after every op so far. */
static sfit_status catch_up(gpu *self, sfit_error *error) {
    SFIT_TRY(enter(self, error));
    return sfit_cuda_graph_cache_flush(&self->graphs, error);
}

static sfit_status begin(void *device, int32_t slot, const sfit_transfer *uploads, size_t count,
                         sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(catch_up(self, error));
    SFIT_TRY(sfit_cuda_budget_begin(&self->budget, error));
    sfit_cuda_graph_cache_begin(&self->graphs);
    return sfit_cuda_queue_begin(&self->queue, slot, uploads, count, error);
}

static sfit_status end(void *device, int32_t slot, const sfit_transfer *downloads, size_t count,
                       sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(sfit_cuda_graph_cache_end(&self->graphs, error));
    SFIT_TRY(enter(self, error));
    SFIT_TRY(sfit_cuda_budget_end(&self->budget, error));
    return sfit_cuda_queue_end(&self->queue, slot, downloads, count, error);
}

static sfit_status finish(void *device, int32_t slot, sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(enter(self, error));
    return sfit_cuda_queue_finish(&self->queue, slot, error);
}

static sfit_status wait_for_all(void *device, sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(catch_up(self, error));
    return sfit_cuda_queue_drain(&self->queue, self->queue.compute, error);
}

static sfit_status copy_and_wait(gpu *self, sfit_transfer transfer, enum cudaMemcpyKind direction,
                                 sfit_error *error) {
    SFIT_TRY(catch_up(self, error));
    return sfit_cuda_queue_copy(&self->queue, transfer, direction, error);
}

static sfit_status write_arena(void *device, sfit_transfer to_arena, sfit_error *error) {
    return copy_and_wait(device, to_arena, cudaMemcpyHostToDevice, error);
}

static sfit_status read_arena(void *device, sfit_transfer from_arena, sfit_error *error) {
    return copy_and_wait(device, from_arena, cudaMemcpyDeviceToHost, error);
}

static sfit_status follow(void *device, void *stream, sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(catch_up(self, error));
    self->queue.loose_work = true;
    return sfit_cuda_queue_order(&self->queue, stream, self->queue.compute, error);
}

static sfit_status lead(void *device, void *stream, sfit_error *error) {
    gpu *self = device;
    SFIT_TRY(catch_up(self, error));
    return sfit_cuda_queue_order(&self->queue, self->queue.compute, stream, error);
}

static const sfit_runtime RUNTIME = {
    .open = open_gpu,
    .close = close_gpu,
    .prepare = prepare,
    .allocate = allocate,
    .allocate_pinned = allocate_pinned,
    .used_bytes = used_bytes,
    .begin = begin,
    .launch = launch,
    .end = end,
    .finish = finish,
    .wait = wait_for_all,
    .write = write_arena,
    .read = read_arena,
    .follow = follow,
    .lead = lead,
    .algorithm = algorithm,
    .memory_stage = memory_stage,
};

const sfit_backend sfit_cuda_backend = {
    .name = "cuda",
    .costs = &sfit_cuda_costs,
    .runtime = &RUNTIME,
    .describe = sfit_cuda_describe,
    .describe_own = sfit_cuda_describe_own,
};
