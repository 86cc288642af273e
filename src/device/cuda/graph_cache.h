/* Launches the ops of a step as CUDA graphs.
 *
 * A graph freezes its arguments, and steps differ: in their slot, their samples and the ops that
 * they skip. So nothing is assumed to repeat. A step's ops are held back in bursts, and a burst
 * goes out as a graph only if it equals an earlier one byte for byte. The few ops that differ in
 * every step are launched directly, between bursts. */
#ifndef SFIT_DEVICE_CUDA_GRAPH_CACHE_H
#define SFIT_DEVICE_CUDA_GRAPH_CACHE_H

#include "device/cuda/meter.h"
#include "device/cuda/queue.h"

/* The most of the card's memory that graphs are ever allowed. */
#define SFIT_CUDA_GRAPH_BYTES (UINT64_C(128) << 20U)

typedef sfit_status sfit_cuda_enqueue(void *device, const sfit_op *op, const char *label,
                                      sfit_error *error);

typedef struct sfit_cuda_graph_cache {
    sfit_cuda_queue *queue;
    const sfit_cuda_meter *meter;
    sfit_cuda_enqueue *enqueue; /* puts one op on the queue's stream */
    void *device;
    struct sfit_cuda_bursts *bursts; /* NULL if the user has turned graphs off */
    uint64_t allowance;              /* left for more graphs; 0 once one has been refused */
    bool holding;                    /* between `begin` and `end` */
    bool capturing;
    int64_t steps;
    uint64_t graphed_ops;
} sfit_cuda_graph_cache;

/* That of a device which the CUDA runtime has opened. */
sfit_cuda_graph_cache *sfit_cuda_graph_cache_of(void *device);

/* `cache` starts as zeros but for its first four fields, and is closed whether or not this
 * succeeds. Nothing is captured unless it is opened and given an allowance. */
sfit_status sfit_cuda_graph_cache_open(sfit_cuda_graph_cache *cache, const sfit_hooks *hooks,
                                       sfit_error *error);
void sfit_cuda_graph_cache_close(sfit_cuda_graph_cache *cache);
/* Drops every graph, once an op is no longer done in the way that it was captured. */
void sfit_cuda_graph_cache_forget(sfit_cuda_graph_cache *cache);

/* An op may be held back until the next flush, which then reports its failure. `label` must last
 * until then. Ending flushes too. */
void sfit_cuda_graph_cache_begin(sfit_cuda_graph_cache *cache);
sfit_status sfit_cuda_graph_cache_launch(sfit_cuda_graph_cache *cache, const sfit_op *op,
                                         const char *label, sfit_error *error);
sfit_status sfit_cuda_graph_cache_flush(sfit_cuda_graph_cache *cache, sfit_error *error);
sfit_status sfit_cuda_graph_cache_end(sfit_cuda_graph_cache *cache, sfit_error *error);

#endif
