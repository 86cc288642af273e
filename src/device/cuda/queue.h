/* The streams, and the copies between host and card.
 *
 * Ops and downloads run in order on one stream. Uploads run on another, through a pinned buffer
 * for each slot, so that one batch travels while the one before it trains. */
#ifndef SFIT_DEVICE_CUDA_QUEUE_H
#define SFIT_DEVICE_CUDA_QUEUE_H

#include "device/backend.h"
#include "device/cuda/api.h"

#define SFIT_CUDA_MOST_DOWNLOADS 16

typedef struct sfit_cuda_slot {
    char *pinned; /* the uploads, then the downloads */
    cudaEvent_t uploaded, done;
    bool in_flight; /* begun and not yet finished */
    sfit_transfer downloads[SFIT_CUDA_MOST_DOWNLOADS];
    size_t download_count;
} sfit_cuda_slot;

/* Lets a layer above, whose own work the streams may wait for, take part. A failure of either
 * function ends the wait or the launch. */
typedef struct sfit_cuda_observer {
    /* Called again and again while the host waits, and once more when it no longer does. */
    sfit_status (*waits)(void *context, bool still, sfit_error *error);
    sfit_status (*launched)(void *context, sfit_error *error); /* after each op */
    void *context;                                             /* NULL without an observer */
} sfit_cuda_observer;

typedef struct sfit_cuda_queue {
    sfit_cuda_api *api;
    int ordinal; /* of the GPU */
    sfit_cuda_observer observer;
    cudaStream_t compute, copy;
    bool owns_compute;
    cudaEvent_t marker;
    sfit_cuda_slot slots[SFIT_MAX_QUEUE_DEPTH];
    uint64_t upload_bytes, download_bytes;
    double timeout_seconds;
    bool loose_work; /* something was launched that no slot's `done` follows */
    bool hung;       /* a wait was given up: any call that synchronises might never return */

    /* For the layer above. */
    void *callers_communicator; /* may be NULL */
    uint64_t largest_exchange_bytes;
} sfit_cuda_queue;

/* That of a device which the CUDA runtime has opened. */
sfit_cuda_queue *sfit_cuda_queue_of(void *device);

/* Each thread has its own current GPU, and the caller may have used another since. */
sfit_status sfit_cuda_queue_enter(const sfit_cuda_queue *queue, sfit_error *error);

/* These leave their result alone if they fail. Destroying takes NULL too. */
sfit_status sfit_cuda_create_stream(const sfit_cuda_api *api, cudaStream_t *stream,
                                    sfit_error *error);
sfit_status sfit_cuda_create_event(const sfit_cuda_api *api, cudaEvent_t *event, sfit_error *error);
void sfit_cuda_destroy_event(const sfit_cuda_api *api, cudaEvent_t event);

/* `queue` starts as zeros but for its time-out, and is closed whether or not these succeed.
 * `callers` is NULL, or the stream to compute on. */
sfit_status sfit_cuda_queue_open(sfit_cuda_queue *queue, sfit_cuda_api *api, int ordinal,
                                 cudaStream_t callers, sfit_error *error);
sfit_status sfit_cuda_queue_pin(sfit_cuda_queue *queue, const sfit_memory_request *request,
                                sfit_error *error);
void sfit_cuda_queue_close(sfit_cuda_queue *queue);

/* As in sfit_runtime. */
sfit_status sfit_cuda_queue_begin(sfit_cuda_queue *queue, int32_t slot,
                                  const sfit_transfer *uploads, size_t count, sfit_error *error);
sfit_status sfit_cuda_queue_end(sfit_cuda_queue *queue, int32_t slot,
                                const sfit_transfer *downloads, size_t count, sfit_error *error);
sfit_status sfit_cuda_queue_finish(sfit_cuda_queue *queue, int32_t slot, sfit_error *error);

/* Asks until the answer is that it is done, the deadline passes or the observer objects. */
typedef sfit_status (*sfit_cuda_question)(const sfit_cuda_api *api, void *subject, bool *done,
                                          sfit_error *error);
sfit_status sfit_cuda_queue_await(sfit_cuda_queue *queue, sfit_cuda_question question,
                                  void *subject, sfit_error *error);
/* The question for a cudaEvent_t. */
sfit_status sfit_cuda_event_is_done(const sfit_cuda_api *api, void *event, bool *done,
                                    sfit_error *error);

/* What `then` is given from now on waits for all that `first` holds. The host does not. */
sfit_status sfit_cuda_queue_order(sfit_cuda_queue *queue, cudaStream_t first, cudaStream_t then,
                                  sfit_error *error);
/* Returns when everything on the stream is done. */
sfit_status sfit_cuda_queue_drain(sfit_cuda_queue *queue, cudaStream_t stream, sfit_error *error);
/* After all earlier work, and done on return. The host's side need not be pinned. */
sfit_status sfit_cuda_queue_copy(sfit_cuda_queue *queue, sfit_transfer transfer,
                                 enum cudaMemcpyKind direction, sfit_error *error);

#endif
