/* Exchanges on a GPU's arena, by NCCL. The communicator is non-blocking, so that every wait is
 * ours and has an end. */
#include "comm/collectives.h"
#include "comm/nccl_traffic.h"
#include "comm/watch.h"
#include "device/cuda/results.h"

#include <math.h>
#include <stdlib.h>

#define STARTING "starting NCCL"
#define CLOSING_SECONDS 5.0

/* NCCL picks its algorithm by size, and takes memory for each when it first uses it. So every size
 * up to the plan's largest is tried, in a buffer that fits the room kept for late kernels. */
#define MOST_WARM_UP_ELEMENTS (INT64_C(1) << 25U)
#define LEAST_WARM_UP_ELEMENTS (INT64_C(1) << 16U)
#define WARM_UP_STEP 8

typedef struct nccl_channel {
    sfit_nccl_traffic traffic;
    sfit_world *world;
    sfit_cuda_queue *queue;
    const sfit_cuda_api *api;
    ncclComm_t communicator;
    uint64_t marks[SFIT_EXCHANGE_TICKETS];
    void *warm_up_buffer;
    sfit_status status; /* the first fault, which is final */
    sfit_error fault;
} nccl_channel;

/* ncclInProgress is no failure. */
static sfit_status check(const sfit_cuda_api *api, ncclResult_t result, sfit_error *error) {
    if (result == ncclSuccess || result == ncclInProgress) {
        return SFIT_OK;
    }
    const char *detail = api->ncclGetLastError(NULL);
    return SFIT_FAIL(error, SFIT_DEVICE, "NCCL: %s: %s", api->ncclGetErrorString(result),
                     detail && detail[0] ? detail : "NCCL_DEBUG=WARN may show more");
}

/* An sfit_cuda_question. */
static sfit_status is_idle(const sfit_cuda_api *api, void *communicator, bool *idle,
                           sfit_error *error) {
    ncclResult_t state = ncclSuccess;
    SFIT_TRY(check(api, api->ncclCommGetAsyncError(communicator, &state), error));
    *idle = state != ncclInProgress;
    return check(api, state, error);
}

/* Until this returns, the call may not have reached its stream, and no other may be made. */
static sfit_status complete(nccl_channel *self, ncclResult_t result, sfit_error *error) {
    SFIT_TRY(check(self->api, result, error));
    return result == ncclInProgress
               ? sfit_cuda_queue_await(self->queue, is_idle, self->communicator, error)
               : SFIT_OK;
}

/* Peers would wait for this rank inside NCCL, so a fault here is the whole world's. */
static sfit_status conclude(nccl_channel *self, sfit_status status, sfit_error *cause,
                            sfit_error *error) {
    if (self->status == SFIT_OK && status != SFIT_OK) {
        self->status = self->world ? sfit_world_abandon(self->world, cause) : status;
        self->fault = *cause;
    }
    return self->status == SFIT_OK ? SFIT_OK
                                   : SFIT_FAIL(error, self->status, "%s", self->fault.message);
}

static sfit_status on_wait(void *channel, bool still, sfit_error *error) {
    nccl_channel *self = channel;
    sfit_error cause;
    bool idle = false;
    sfit_status status = self->status;
    status = status == SFIT_OK ? is_idle(self->api, self->communicator, &idle, &cause) : status;
    status = status == SFIT_OK ? sfit_traffic_watch(&self->traffic, still, &cause) : status;
    return conclude(self, status, &cause, error);
}

static sfit_status on_launch(void *channel, sfit_error *error) {
    return sfit_traffic_launched(&((nccl_channel *)channel)->traffic, error);
}

/* ---- Exchanging ---------------------------------------------------------------------------- */

static size_t element_bytes(const sfit_exchange *exchange) {
    return exchange->doubles ? sizeof(double) : sizeof(float);
}

/* NCCL takes a shard that is the rank's own part of the whole, or none of it. */
static sfit_status check_overlap(const nccl_channel *self, const sfit_exchange *exchange,
                                 sfit_error *error) {
    const size_t bytes = (size_t)exchange->count * element_bytes(exchange);
    const size_t share = bytes / (size_t)sfit_world_size(self->world);
    const uintptr_t whole = (uintptr_t)exchange->whole;
    const uintptr_t shard = (uintptr_t)exchange->shard;
    if (exchange->kind != SFIT_ALL_REDUCE && shard < whole + bytes && whole < shard + share &&
        shard != whole + (size_t)sfit_world_rank(self->world) * share) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "a shard overlaps another rank's part of its whole");
    }
    return SFIT_OK;
}

static ncclResult_t enqueue(const nccl_channel *self, const sfit_exchange *exchange) {
    const ncclDataType_t type = exchange->doubles ? ncclFloat64 : ncclFloat32;
    const size_t count = (size_t)exchange->count;
    const size_t share = count / (size_t)sfit_world_size(self->world);
    cudaStream_t stream = self->traffic.stream;
    switch (exchange->kind) {
    case SFIT_REDUCE_SCATTER:
        return self->api->ncclReduceScatter(exchange->whole, exchange->shard, share, type, ncclSum,
                                            self->communicator, stream);
    case SFIT_ALL_GATHER:
        return self->api->ncclAllGather(exchange->shard, exchange->whole, share, type,
                                        self->communicator, stream);
    default:
        return self->api->ncclAllReduce(exchange->whole, exchange->whole, count, type, ncclSum,
                                        self->communicator, stream);
    }
}

static sfit_status issue(nccl_channel *self, const sfit_exchange *exchange, sfit_error *error) {
    SFIT_TRY(sfit_exchange_check(exchange, sfit_world_size(self->world), error));
    SFIT_TRY(sfit_cuda_queue_enter(self->queue, error));
    uint64_t *mark = &self->marks[exchange->ticket];
    if (exchange->kind == SFIT_EXCHANGE_WAIT) {
        return sfit_traffic_wait(&self->traffic, *mark, error);
    }
    SFIT_TRY(check_overlap(self, exchange, error));
    SFIT_TRY(sfit_traffic_begin(&self->traffic, exchange, error));
    SFIT_TRY(complete(self, enqueue(self, exchange), error));
    return sfit_traffic_end(&self->traffic, mark, error);
}

static sfit_status run(void *channel, const sfit_exchange *exchange, sfit_error *error) {
    nccl_channel *self = channel;
    sfit_error cause;
    return conclude(self, self->status == SFIT_OK ? issue(self, exchange, &cause) : self->status,
                    &cause, error);
}

/* ---- Closing ------------------------------------------------------------------------------- */

typedef struct disposal {
    ncclResult_t (*function)(ncclComm_t);
    ncclComm_t communicator;
    cudaError_t (*set_device)(int);
    int ordinal;
} disposal;

/* NCCL goes back to the thread's current GPU, and so gives it a context. A new thread's is 0. */
static void *dispose(void *argument) {
    const disposal task = *(disposal *)argument;
    sfit_release(argument);
    (void)task.set_device(task.ordinal);
    (void)task.function(task.communicator);
    return NULL;
}

/* Destroying and aborting can both hang, so a thread does it that can be left behind. */
static bool dispose_within(const sfit_hooks *hooks, disposal task, double seconds) {
    disposal *handed = sfit_allocate(hooks, 1, sizeof *handed);
    pthread_t thread;
    if (!handed) {
        return false;
    }
    *handed = task;
    if (pthread_create(&thread, NULL, dispose, handed) != 0) {
        sfit_release(handed);
        return false;
    }
    const double end = sfit_seconds_on(CLOCK_REALTIME) + seconds;
    const struct timespec deadline = {(time_t)end, (long)(fmod(end, 1) * 1e9)};
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        (void)pthread_detach(thread);
        return false;
    }
    return true;
}

/* Whether the peers are done too. One that takes longer has no more need of this rank. */
static bool finalize_within(nccl_channel *self, double seconds) {
    sfit_cuda_queue briefly = {.api = self->queue->api, .timeout_seconds = seconds};
    return check(self->api, self->api->ncclCommFinalize(self->communicator), NULL) == SFIT_OK &&
           sfit_cuda_queue_await(&briefly, is_idle, self->communicator, NULL) == SFIT_OK;
}

static void close_communicator(nccl_channel *self) {
    sfit_cuda_queue *queue = self->queue;
    const cudaStream_t streams[] = {queue->compute, self->traffic.stream};
    (void)sfit_cuda_queue_enter(queue, NULL);
    for (int i = 0; i < 2 && !queue->hung; i++) {
        (void)sfit_cuda_queue_drain(queue, streams[i], NULL);
    }
    queue->observer = (sfit_cuda_observer){0};
    if (queue->callers_communicator) {
        return;
    }
    /* A rank that is busy here for long would be taken for hung. */
    const double seconds =
        fmin(CLOSING_SECONDS, fmin(self->traffic.patience / 2, queue->timeout_seconds));
    const bool sound = self->status == SFIT_OK && !queue->hung && finalize_within(self, seconds);
    const disposal task = {sound ? self->api->ncclCommDestroy : self->api->ncclCommAbort,
                           self->communicator, self->api->cudaSetDevice, queue->ordinal};
    queue->hung = !dispose_within(sfit_world_hooks(self->world), task, seconds) || queue->hung;
}

static void close_channel(void *channel) {
    nccl_channel *self = channel;
    if (!self) {
        return;
    }
    if (self->communicator) {
        close_communicator(self);
    }
    if (self->warm_up_buffer && !self->queue->hung) {
        (void)self->api->cudaFree(self->warm_up_buffer);
    }
    sfit_traffic_close(&self->traffic);
    sfit_release(self);
}

/* ---- Opening ------------------------------------------------------------------------------- */

static int64_t warm_up_elements(const nccl_channel *self, int64_t about) {
    const int32_t ranks = sfit_world_size(self->world);
    return sfit_ceil_div(about, ranks) * ranks;
}

static int64_t most_warm_up_elements(const nccl_channel *self) {
    const int64_t largest = (int64_t)(self->queue->largest_exchange_bytes / sizeof(float));
    return warm_up_elements(
        self, sfit_min(sfit_max(largest, LEAST_WARM_UP_ELEMENTS), MOST_WARM_UP_ELEMENTS));
}

static sfit_status check_callers(const nccl_channel *self, sfit_error *error) {
    const sfit_cuda_api *api = self->api;
    ncclComm_t given = self->queue->callers_communicator;
    int rank = 0, size = 0, gpu = 0;
    SFIT_TRY(check(api, api->ncclCommUserRank(given, &rank), error));
    SFIT_TRY(check(api, api->ncclCommCount(given, &size), error));
    SFIT_TRY(check(api, api->ncclCommCuDevice(given, &gpu), error));
    if (rank != sfit_world_rank(self->world) || size != sfit_world_size(self->world) ||
        gpu != self->queue->ordinal) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the NCCL communicator is rank %d of %d on GPU %d, but this is rank %d of "
                         "%d on GPU %d; make it from the world's ranks, in their order",
                         rank, size, gpu, sfit_world_rank(self->world),
                         sfit_world_size(self->world), self->queue->ordinal);
    }
    return SFIT_OK;
}

/* All that can fail on one rank alone comes before any rank enters NCCL. */
static sfit_status prepare(nccl_channel *self, ncclUniqueId *id, int *version, sfit_error *error) {
    const sfit_cuda_api *api = self->api;
    SFIT_TRY(sfit_cuda_load(self->queue->api, SFIT_CUDA_NCCL, error));
    SFIT_TRY(check(api, api->ncclGetVersion(version), error));
    SFIT_TRY(sfit_cuda_queue_enter(self->queue, error));
    SFIT_TRY(sfit_traffic_open(&self->traffic, self->world, self->queue, error));
    const size_t bytes = (size_t)most_warm_up_elements(self) * sizeof(float);
    void *buffer = NULL;
    SFIT_CUDA(api, cudaMalloc, &buffer, bytes);
    self->warm_up_buffer = buffer;
    SFIT_CUDA(api, cudaMemsetAsync, buffer, 0, bytes, self->queue->compute);
    if (self->queue->callers_communicator) {
        return check_callers(self, error);
    }
    return sfit_world_rank(self->world) == 0 ? check(api, api->ncclGetUniqueId(id), error)
                                             : SFIT_OK;
}

static sfit_status warm_up(nccl_channel *self, sfit_error *error) {
    float *whole = self->warm_up_buffer;
    for (int64_t about = most_warm_up_elements(self); about > 0; about /= WARM_UP_STEP) {
        const int64_t count = warm_up_elements(self, about);
        float *own = whole + count / sfit_world_size(self->world) * sfit_world_rank(self->world);
        for (sfit_exchange_kind kind = SFIT_ALL_REDUCE; kind <= SFIT_ALL_GATHER; kind++) {
            const sfit_exchange exchange = {kind, 0, whole, own, count, false, "the warm-up"};
            SFIT_TRY(issue(self, &exchange, error));
        }
    }
    const sfit_exchange sums = {SFIT_ALL_REDUCE, 0, whole, NULL, 1, true, "the warm-up"};
    SFIT_TRY(issue(self, &sums, error));
    SFIT_TRY(sfit_cuda_queue_drain(self->queue, self->traffic.stream, error));
    self->warm_up_buffer = NULL;
    SFIT_CUDA(self->api, cudaFree, whole);
    return SFIT_OK;
}

static sfit_status join(nccl_channel *self, ncclUniqueId id, sfit_error *error) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made = self->queue->callers_communicator;
    if (!made) {
        SFIT_TRY(check(self->api,
                       self->api->ncclCommInitRankConfig(&made, sfit_world_size(self->world), id,
                                                         sfit_world_rank(self->world), &config),
                       error));
    }
    self->communicator = made;
    self->queue->observer = (sfit_cuda_observer){on_wait, on_launch, self};
    self->traffic.calling = STARTING;
    /* Some releases report success at once, and are still in progress. */
    SFIT_TRY(complete(self, ncclInProgress, error));
    self->traffic.calling = NULL;
    return warm_up(self, error);
}

static sfit_status start(nccl_channel *self, sfit_error *error) {
    ncclUniqueId id = {{0}};
    int version = 0;
    SFIT_TRY(sfit_world_settle(self->world, prepare(self, &id, &version, error), STARTING, error));
    SFIT_TRY(sfit_world_agree(self->world, &version, sizeof version, "NCCL's version", error));
    const bool given = self->queue->callers_communicator != NULL;
    SFIT_TRY(sfit_world_agree(self->world, &given, sizeof given,
                              "whether an NCCL communicator is given", error));
    SFIT_TRY(sfit_world_merge(self->world, &id, sizeof id, STARTING, error));
    sfit_error cause;
    return conclude(self, join(self, id, &cause), &cause, error);
}

static sfit_status open_channel(sfit_world *world, void *device, void **channel,
                                sfit_error *error) {
    nccl_channel *self = sfit_allocate(sfit_world_hooks(world), 1, sizeof *self);
    if (!self) {
        return sfit_world_settle(world, SFIT_FAIL_MEMORY(error), STARTING, error);
    }
    self->world = world;
    self->queue = sfit_cuda_queue_of(device);
    self->api = self->queue->api;
    const sfit_status status = start(self, error);
    if (status != SFIT_OK) {
        close_channel(self);
        return status;
    }
    *channel = self;
    return SFIT_OK;
}

sfit_status sfit_nccl_collectives(const sfit_collectives **collectives, sfit_error *error) {
    static const sfit_collectives nccl = {open_channel, close_channel, run};
    (void)error;
    *collectives = &nccl;
    return SFIT_OK;
}
