#include "device/cuda/graph_cache.h"

#include "device/cuda/graph.h"
#include "device/cuda/results.h"

#include <string.h>

#define SHORTEST_BURST 4  /* fewer ops are not worth a graph */
#define LONGEST_BURST 128 /* so that the card does not wait for the host to list a whole step */
#define KNOWN_OPS 4096
#define KNOWN_BURSTS (KNOWN_OPS / SHORTEST_BURST)
#define MEMORY_STEPS 64 /* a burst that has not come back by then may lose its place */

typedef struct known_burst {
    size_t first, count; /* in `known_ops` */
    int64_t seen_at;
    cudaGraphExec_t graph; /* NULL until it is seen again */
} known_burst;

typedef struct sfit_cuda_bursts {
    size_t held_count, known_count, known_op_count;
    sfit_op held[LONGEST_BURST];
    const char *labels[LONGEST_BURST];
    known_burst known[KNOWN_BURSTS];
    sfit_op known_ops[KNOWN_OPS];
} sfit_cuda_bursts;

sfit_status sfit_cuda_graph_cache_open(sfit_cuda_graph_cache *cache, const sfit_hooks *hooks,
                                       sfit_error *error) {
    cache->bursts = sfit_allocate(hooks, 1, sizeof *cache->bursts);
    return cache->bursts ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

void sfit_cuda_graph_cache_forget(sfit_cuda_graph_cache *cache) {
    sfit_cuda_bursts *bursts = cache->bursts;
    for (size_t i = 0; bursts && i < bursts->known_count && !cache->queue->hung; i++) {
        if (bursts->known[i].graph) {
            (void)cache->queue->api->cudaGraphExecDestroy(bursts->known[i].graph);
        }
    }
    if (bursts) {
        bursts->known_count = bursts->known_op_count = 0;
    }
}

void sfit_cuda_graph_cache_close(sfit_cuda_graph_cache *cache) {
    sfit_cuda_graph_cache_forget(cache);
    sfit_release(cache->bursts);
}

/* ---- What differs from step to step -------------------------------------------------------- */

/* These alone draw by the seed, the step and the sample's place, or read the learning rate and the
 * gradient's correction. */
static bool differs_each_step(sfit_op_kind kind) {
    return kind == SFIT_OP_DROPOUT || kind == SFIT_OP_ENCODE || kind == SFIT_OP_CONTROL;
}

/* Clears those values from any other op. It is this copy that is launched, so a kernel that came to
 * read one would be wrong from its first step and not merely stale later. */
static void copy_steady_part(sfit_op *copy, const sfit_op *op) {
    /* By position, so that a new field does not compile until it is here. Padding is cleared too.
     */
    static const sfit_position kept = {0, 0, -1, -1, 0, -1, -1, true, -1};
    memcpy(copy, op, sizeof *copy);
    for (size_t i = 0; i < sizeof kept; i++) {
        ((unsigned char *)&copy->at)[i] &= ((const unsigned char *)&kept)[i];
    }
}

/* ---- Remembering bursts ---------------------------------------------------------------------- */

/* Padding that differs can cost a graph, and nothing worse. */
static known_burst *recognise(sfit_cuda_bursts *bursts) {
    for (size_t i = 0; i < bursts->known_count; i++) {
        known_burst *burst = &bursts->known[i];
        if (burst->count == bursts->held_count &&
            memcmp(&bursts->known_ops[burst->first], bursts->held,
                   burst->count * sizeof(sfit_op)) == 0) {
            return burst;
        }
    }
    return NULL;
}

static void forget_strays(sfit_cuda_bursts *bursts, int64_t step) {
    const size_t count = bursts->known_count;
    bursts->known_count = bursts->known_op_count = 0;
    for (size_t i = 0; i < count; i++) {
        known_burst burst = bursts->known[i];
        if (!burst.graph && step - burst.seen_at > MEMORY_STEPS) {
            continue;
        }
        if (burst.first != bursts->known_op_count) {
            memmove(&bursts->known_ops[bursts->known_op_count], &bursts->known_ops[burst.first],
                    burst.count * sizeof(sfit_op));
            burst.first = bursts->known_op_count;
        }
        bursts->known[bursts->known_count++] = burst;
        bursts->known_op_count += burst.count;
    }
}

static bool has_room(const sfit_cuda_bursts *bursts) {
    return bursts->known_op_count + bursts->held_count <= KNOWN_OPS;
}

static void remember(sfit_cuda_bursts *bursts, int64_t step) {
    if (!has_room(bursts)) {
        forget_strays(bursts, step);
    }
    if (has_room(bursts)) {
        memcpy(&bursts->known_ops[bursts->known_op_count], bursts->held,
               bursts->held_count * sizeof(sfit_op));
        bursts->known[bursts->known_count++] =
            (known_burst){bursts->known_op_count, bursts->held_count, step, NULL};
        bursts->known_op_count += bursts->held_count;
    }
}

/* ---- Launching ----------------------------------------------------------------------------- */

/* An sfit_cuda_work. */
static sfit_status enqueue_held(void *context, sfit_error *error) {
    const sfit_cuda_graph_cache *cache = context;
    const sfit_cuda_bursts *bursts = cache->bursts;
    for (size_t i = 0; i < bursts->held_count; i++) {
        SFIT_TRY(cache->enqueue(cache->device, &bursts->held[i], bursts->labels[i], error));
    }
    return SFIT_OK;
}

/* A burst's first time is never captured: the libraries load their kernels then. */
static cudaGraphExec_t graph_for_held(sfit_cuda_graph_cache *cache) {
    if (cache->bursts->held_count < SHORTEST_BURST) {
        return NULL;
    }
    known_burst *burst = recognise(cache->bursts);
    if (!burst) {
        remember(cache->bursts, cache->steps);
        return NULL;
    }
    if (!burst->graph && cache->allowance > 0) {
        cache->capturing = true;
        burst->graph = sfit_cuda_capture(cache->meter, cache->queue->compute, enqueue_held, cache,
                                         &cache->allowance);
        cache->capturing = false;
        cache->allowance = burst->graph ? cache->allowance : 0;
    }
    return burst->graph;
}

static sfit_status send_held(sfit_cuda_graph_cache *cache, sfit_error *error) {
    const sfit_cuda_api *api = cache->queue->api;
    SFIT_TRY(sfit_cuda_queue_enter(cache->queue, error));
    cudaGraphExec_t graph = graph_for_held(cache);
    if (!graph) {
        return enqueue_held(cache, error);
    }
    api->nvtxRangePushA("graph");
    const cudaError_t result = api->cudaGraphLaunch(graph, cache->queue->compute);
    api->nvtxRangePop();
    cache->graphed_ops += cache->bursts->held_count;
    return sfit_cuda_check(api, result, "cudaGraphLaunch", error);
}

sfit_status sfit_cuda_graph_cache_flush(sfit_cuda_graph_cache *cache, sfit_error *error) {
    if (!cache->bursts || cache->bursts->held_count == 0) {
        return SFIT_OK;
    }
    const sfit_status status = send_held(cache, error);
    cache->bursts->held_count = 0;
    return status;
}

/* An observer puts events of its own between the ops, and must see each go out. */
void sfit_cuda_graph_cache_begin(sfit_cuda_graph_cache *cache) {
    cache->holding = cache->bursts && !cache->queue->observer.context;
    cache->steps++;
}

sfit_status sfit_cuda_graph_cache_launch(sfit_cuda_graph_cache *cache, const sfit_op *op,
                                         const char *label, sfit_error *error) {
    sfit_cuda_bursts *bursts = cache->bursts;
    if (!cache->holding || differs_each_step(op->kind)) {
        SFIT_TRY(sfit_cuda_graph_cache_flush(cache, error));
        SFIT_TRY(sfit_cuda_queue_enter(cache->queue, error));
        return cache->enqueue(cache->device, op, label, error);
    }
    copy_steady_part(&bursts->held[bursts->held_count], op);
    bursts->labels[bursts->held_count++] = label;
    return bursts->held_count == LONGEST_BURST ? sfit_cuda_graph_cache_flush(cache, error)
                                               : SFIT_OK;
}

sfit_status sfit_cuda_graph_cache_end(sfit_cuda_graph_cache *cache, sfit_error *error) {
    cache->holding = false;
    return sfit_cuda_graph_cache_flush(cache, error);
}
