#include "device/cuda/queue.h"

#include "base/checked.h"
#include "base/clock.h"
#include "device/cuda/results.h"
#include "device/cuda/switches.h"

#include <sched.h>
#include <string.h>
#include <time.h>

/* A short wait keeps its core, to see the end promptly; a long one leaves it to the loader. */
#define SPIN_SECONDS 2e-3
#define NAP_NANOSECONDS 50000

/* A failed call may leave anything in its result, which must not then be destroyed. */
sfit_status sfit_cuda_create_stream(const sfit_cuda_api *api, cudaStream_t *stream,
                                    sfit_error *error) {
    cudaStream_t made = NULL;
    SFIT_CUDA(api, cudaStreamCreateWithFlags, &made, cudaStreamNonBlocking);
    *stream = made;
    return SFIT_OK;
}

sfit_status sfit_cuda_create_event(const sfit_cuda_api *api, cudaEvent_t *event,
                                   sfit_error *error) {
    cudaEvent_t made = NULL;
    SFIT_CUDA(api, cudaEventCreateWithFlags, &made, cudaEventDisableTiming);
    *event = made;
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_enter(const sfit_cuda_queue *queue, sfit_error *error) {
    SFIT_CUDA(queue->api, cudaSetDevice, queue->ordinal);
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_open(sfit_cuda_queue *queue, sfit_cuda_api *api, int ordinal,
                                 cudaStream_t callers, sfit_error *error) {
    queue->api = api;
    queue->ordinal = ordinal;
    SFIT_TRY(sfit_cuda_create_event(api, &queue->marker, error));
    queue->compute = callers;
    queue->owns_compute = !callers;
    SFIT_TRY(callers ? SFIT_OK : sfit_cuda_create_stream(api, &queue->compute, error));
    SFIT_TRY(sfit_cuda_create_stream(api, &queue->copy, error));
    for (int i = 0; i < SFIT_MAX_QUEUE_DEPTH; i++) {
        SFIT_TRY(sfit_cuda_create_event(api, &queue->slots[i].uploaded, error));
        SFIT_TRY(sfit_cuda_create_event(api, &queue->slots[i].done, error));
    }
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_pin(sfit_cuda_queue *queue, const sfit_memory_request *request,
                                sfit_error *error) {
    const uint64_t bytes = sfit_add(request->upload_bytes, request->download_bytes);
    for (int i = 0; i < SFIT_MAX_QUEUE_DEPTH && bytes > 0; i++) {
        void *pinned = NULL;
        const cudaError_t result = queue->api->cudaHostAlloc(&pinned, bytes, cudaHostAllocDefault);
        if (result == cudaErrorMemoryAllocation) {
            return SFIT_FAIL(error, SFIT_NO_MEMORY,
                             "cannot pin %s of host memory for a batch: use a smaller --batch",
                             sfit_size_format(bytes).text);
        }
        SFIT_TRY(sfit_cuda_check(queue->api, result, "cudaHostAlloc", error));
        queue->slots[i].pinned = pinned;
    }
    queue->upload_bytes = request->upload_bytes;
    queue->download_bytes = request->download_bytes;
    return SFIT_OK;
}

void sfit_cuda_destroy_event(const sfit_cuda_api *api, cudaEvent_t event) {
    if (event) {
        (void)api->cudaEventDestroy(event);
    }
}

void sfit_cuda_queue_close(sfit_cuda_queue *queue) {
    const sfit_cuda_api *api = queue->api;
    for (int i = 0; i < SFIT_MAX_QUEUE_DEPTH; i++) {
        sfit_cuda_destroy_event(api, queue->slots[i].uploaded);
        sfit_cuda_destroy_event(api, queue->slots[i].done);
        if (queue->slots[i].pinned) {
            (void)api->cudaFreeHost(queue->slots[i].pinned);
        }
    }
    sfit_cuda_destroy_event(api, queue->marker);
    if (queue->copy) {
        (void)api->cudaStreamDestroy(queue->copy);
    }
    if (queue->compute && queue->owns_compute) {
        (void)api->cudaStreamDestroy(queue->compute);
    }
}

sfit_status sfit_cuda_event_is_done(const sfit_cuda_api *api, void *event, bool *done,
                                    sfit_error *error) {
    const cudaError_t result = api->cudaEventQuery(event);
    *done = result != cudaErrorNotReady;
    return *done ? sfit_cuda_check(api, result, "work on the GPU", error) : SFIT_OK;
}

static sfit_status tell_observer(const sfit_cuda_queue *queue, bool still, sfit_error *error) {
    const sfit_cuda_observer *observer = &queue->observer;
    return observer->context ? observer->waits(observer->context, still, error) : SFIT_OK;
}

sfit_status sfit_cuda_queue_await(sfit_cuda_queue *queue, sfit_cuda_question question,
                                  void *subject, sfit_error *error) {
    const double start = sfit_seconds();
    for (;;) {
        bool done = false;
        const sfit_status status = question(queue->api, subject, &done, error);
        queue->hung = status == SFIT_OK && !done;
        SFIT_TRY(status);
        SFIT_TRY(tell_observer(queue, !done, error));
        if (done) {
            return SFIT_OK;
        }
        const double waited = sfit_seconds() - start;
        if (waited > queue->timeout_seconds) {
            return SFIT_FAIL(error, SFIT_DEVICE,
                             "the GPU has not finished after %g s: check it with nvidia-smi, or "
                             "allow more seconds in " SFIT_CUDA_TIMEOUT_VARIABLE,
                             queue->timeout_seconds);
        }
        if (waited < SPIN_SECONDS) {
            sched_yield();
        } else {
            nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
        }
    }
}

static sfit_status check_size(const sfit_transfer *transfers, size_t count, uint64_t limit,
                              sfit_error *error) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes = sfit_add(bytes, transfers[i].bytes);
    }
    if (bytes > limit) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "a step copies more than its plan said it would");
    }
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_order(sfit_cuda_queue *queue, cudaStream_t first, cudaStream_t then,
                                  sfit_error *error) {
    if (first != then) {
        SFIT_CUDA(queue->api, cudaEventRecord, queue->marker, first);
        SFIT_CUDA(queue->api, cudaStreamWaitEvent, then, queue->marker, 0);
    }
    return SFIT_OK;
}

/* Holds back the copy stream, and if need be the host, until nothing reads the slot's buffers. */
static sfit_status claim(sfit_cuda_queue *queue, sfit_cuda_slot *slot, bool uploads,
                         sfit_error *error) {
    if (slot->in_flight && uploads) {
        SFIT_TRY(sfit_cuda_queue_drain(queue, queue->copy, error));
        SFIT_CUDA(queue->api, cudaStreamWaitEvent, queue->copy, slot->done, 0);
    }
    if (queue->loose_work) {
        SFIT_TRY(sfit_cuda_queue_order(queue, queue->compute, queue->copy, error));
    }
    slot->in_flight = true;
    slot->download_count = 0;
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_begin(sfit_cuda_queue *queue, int32_t slot,
                                  const sfit_transfer *uploads, size_t count, sfit_error *error) {
    sfit_cuda_slot *own = &queue->slots[slot];
    SFIT_TRY(check_size(uploads, count, queue->upload_bytes, error));
    SFIT_TRY(claim(queue, own, count > 0, error));
    size_t offset = 0;
    for (size_t i = 0; i < count; offset += uploads[i++].bytes) {
        if (uploads[i].bytes > 0) {
            memcpy(own->pinned + offset, uploads[i].from, uploads[i].bytes);
            SFIT_CUDA(queue->api, cudaMemcpyAsync, uploads[i].to, own->pinned + offset,
                      uploads[i].bytes, cudaMemcpyHostToDevice, queue->copy);
        }
    }
    SFIT_CUDA(queue->api, cudaEventRecord, own->uploaded, queue->copy);
    SFIT_CUDA(queue->api, cudaStreamWaitEvent, queue->compute, own->uploaded, 0);
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_end(sfit_cuda_queue *queue, int32_t slot,
                                const sfit_transfer *downloads, size_t count, sfit_error *error) {
    sfit_cuda_slot *own = &queue->slots[slot];
    SFIT_TRY(check_size(downloads, count, queue->download_bytes, error));
    if (count > SFIT_CUDA_MOST_DOWNLOADS) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "a step fetches more than %d results",
                         SFIT_CUDA_MOST_DOWNLOADS);
    }
    size_t offset = queue->upload_bytes;
    size_t queued = 0;
    for (size_t i = 0; i < count; offset += downloads[i++].bytes) {
        if (downloads[i].bytes > 0) {
            SFIT_CUDA(queue->api, cudaMemcpyAsync, own->pinned + offset, downloads[i].from,
                      downloads[i].bytes, cudaMemcpyDeviceToHost, queue->compute);
            own->downloads[queued++] =
                (sfit_transfer){downloads[i].to, own->pinned + offset, downloads[i].bytes};
        }
    }
    SFIT_CUDA(queue->api, cudaEventRecord, own->done, queue->compute);
    own->download_count = queued;
    queue->loose_work = false;
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_finish(sfit_cuda_queue *queue, int32_t slot, sfit_error *error) {
    sfit_cuda_slot *own = &queue->slots[slot];
    SFIT_TRY(sfit_cuda_queue_await(queue, sfit_cuda_event_is_done, own->done, error));
    for (size_t i = 0; i < own->download_count; i++) {
        memcpy(own->downloads[i].to, own->downloads[i].from, own->downloads[i].bytes);
    }
    own->download_count = 0;
    own->in_flight = false;
    return SFIT_OK;
}

sfit_status sfit_cuda_queue_drain(sfit_cuda_queue *queue, cudaStream_t stream, sfit_error *error) {
    SFIT_CUDA(queue->api, cudaEventRecord, queue->marker, stream);
    return sfit_cuda_queue_await(queue, sfit_cuda_event_is_done, queue->marker, error);
}

sfit_status sfit_cuda_queue_copy(sfit_cuda_queue *queue, sfit_transfer transfer,
                                 enum cudaMemcpyKind direction, sfit_error *error) {
    /* A copy of pageable memory blocks until the stream is idle, and has no deadline. */
    SFIT_TRY(sfit_cuda_queue_drain(queue, queue->compute, error));
    if (transfer.bytes == 0) {
        return SFIT_OK;
    }
    SFIT_CUDA(queue->api, cudaMemcpyAsync, transfer.to, transfer.from, transfer.bytes, direction,
              queue->compute);
    return sfit_cuda_queue_drain(queue, queue->compute, error);
}
