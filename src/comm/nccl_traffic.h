/* The work that a rank's GPU has been given, and how far it has got.
 *
 * Exchanges run on a stream of their own, tied to the ops' stream by events. The same events tell a
 * GPU that is slow from one that has stopped, and one that has stopped from one that waits for its
 * peers. A rank reports the second case itself, and leaves the third to the world's watch. */
#ifndef SFIT_COMM_NCCL_TRAFFIC_H
#define SFIT_COMM_NCCL_TRAFFIC_H

#include "comm/queue.h"
#include "device/cuda/queue.h"

/* The host runs at most this far ahead. The driver's own queue, when full, would block it with no
 * deadline. */
#define SFIT_TRAFFIC_EXCHANGES 64
#define SFIT_TRAFFIC_MILESTONES 32
#define SFIT_TRAFFIC_MILESTONE_OPS 8

typedef struct sfit_passage {
    cudaEvent_t ready, done; /* on the ops' stream before the exchange; on its own after it */
    char label[SFIT_LABEL_BYTES];
} sfit_passage;

typedef struct sfit_nccl_traffic {
    sfit_world *world;
    sfit_cuda_queue *queue;
    cudaStream_t stream;
    const char *calling; /* what NCCL has yet to accept; NULL for nothing */

    /* Rings, counted from the start. */
    sfit_passage passages[SFIT_TRAFFIC_EXCHANGES];
    uint64_t started, finished;
    cudaEvent_t milestones[SFIT_TRAFFIC_MILESTONES];
    uint64_t ops, passed;

    double patience, moved_at; /* `moved_at` is 0 unless the host waits for the GPU's own work */
} sfit_nccl_traffic;

/* `traffic` starts as zeros, and is closed whether or not this succeeds. */
sfit_status sfit_traffic_open(sfit_nccl_traffic *traffic, sfit_world *world, sfit_cuda_queue *queue,
                              sfit_error *error);
void sfit_traffic_close(sfit_nccl_traffic *traffic);

/* An exchange is put on `stream` between these two. `*mark` is what to wait for. */
sfit_status sfit_traffic_begin(sfit_nccl_traffic *traffic, const sfit_exchange *exchange,
                               sfit_error *error);
sfit_status sfit_traffic_end(sfit_nccl_traffic *traffic, uint64_t *mark, sfit_error *error);
/* Holds back later ops, and not the host. */
sfit_status sfit_traffic_wait(sfit_nccl_traffic *traffic, uint64_t mark, sfit_error *error);

/* As in sfit_cuda_observer. */
sfit_status sfit_traffic_launched(sfit_nccl_traffic *traffic, sfit_error *error);
sfit_status sfit_traffic_watch(sfit_nccl_traffic *traffic, bool waiting, sfit_error *error);

#endif
