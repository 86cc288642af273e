#include "device/cuda/graph_cache.h"

#include "device/cuda/graph.h"
#include "device/cuda/results.h"

#include <string.h>

#define SHORTEST_RUN 4  /* fewer ops are not worth a graph */
#define LONGEST_RUN 128 /* so that the card does not wait for the host to list a whole step */
#define KNOWN_OPS 4096
#define KNOWN_RUNS (KNOWN_OPS / SHORTEST_RUN)
#define MEMORY_STEPS 64 /* a run that has not come back by then may lose its place */

typedef struct known_run {
    size_t first, count; /* in `known_ops` */
    int64_t seen_at;
    cudaGraphExec_t graph; /* NULL until it is seen again */
} known_run;

typedef struct sfit_cuda_runs {
    size_t held_count, known_count, known_op_count;
    sfit_op held[LONGEST_RUN];
    const char *labels[LONGEST_RUN];
    known_run known[KNOWN_RUNS];
    sfit_op known_ops[KNOWN_OPS];
} sfit_cuda_runs;

sfit_status sfit_cuda_graph_cache_open(sfit_cuda_graph_cache *cache, const sfit_hooks *hooks,
                                       sfit_error *error) {
    cache->runs = sfit_allocate(hooks, 1, sizeof *cache->runs);
    return cache->runs ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

void sfit_cuda_graph_cache_forget(sfit_cuda_graph_cache *cache) {
    sfit_cuda_runs *runs = cache->runs;
    for (size_t i = 0; runs && i < runs->known_count && !cache->queue->hung; i++) {
        if (runs->known[i].graph) {
            (void)cache->queue->api->cudaGraphExecDestroy(runs->known[i].graph);
        }
    }
    if (runs) {
        runs->known_count = runs->known_op_count = 0;
    }
}

void sfit_cuda_graph_cache_close(sfit_cuda_graph_cache *cache) {
    sfit_cuda_graph_cache_forget(cache);
    sfit_release(cache->runs);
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

/* ---- Remembering runs ---------------------------------------------------------------------- */

/* Padding that differs can cost a graph, and nothing worse. */
static known_run *recognise(sfit_cuda_runs *runs) {
    for (size_t i = 0; i < runs->known_count; i++) {
        known_run *run = &runs->known[i];
        if (run->count == runs->held_count &&
            memcmp(&runs->known_ops[run->first], runs->held, run->count * sizeof(sfit_op)) == 0) {
            return run;
        }
    }
    return NULL;
}

static void forget_strays(sfit_cuda_runs *runs, int64_t step) {
    const size_t count = runs->known_count;
    runs->known_count = runs->known_op_count = 0;
    for (size_t i = 0; i < count; i++) {
        known_run run = runs->known[i];
        if (!run.graph && step - run.seen_at > MEMORY_STEPS) {
            continue;
        }
        if (run.first != runs->known_op_count) {
            memmove(&runs->known_ops[runs->known_op_count], &runs->known_ops[run.first],
                    run.count * sizeof(sfit_op));
            run.first = runs->known_op_count;
        }
        runs->known[runs->known_count++] = run;
        runs->known_op_count += run.count;
    }
}

static bool has_room(const sfit_cuda_runs *runs) {
    return runs->known_op_count + runs->held_count <= KNOWN_OPS;
}

static void remember(sfit_cuda_runs *runs, int64_t step) {
    if (!has_room(runs)) {
        forget_strays(runs, step);
    }
    if (has_room(runs)) {
        memcpy(&runs->known_ops[runs->known_op_count], runs->held,
               runs->held_count * sizeof(sfit_op));
        runs->known[runs->known_count++] =
            (known_run){runs->known_op_count, runs->held_count, step, NULL};
        runs->known_op_count += runs->held_count;
    }
}

/* ---- Launching ----------------------------------------------------------------------------- */

/* An sfit_cuda_work. */
static sfit_status enqueue_held(void *context, sfit_error *error) {
    const sfit_cuda_graph_cache *cache = context;
    const sfit_cuda_runs *runs = cache->runs;
    for (size_t i = 0; i < runs->held_count; i++) {
        SFIT_TRY(cache->enqueue(cache->device, &runs->held[i], runs->labels[i], error));
    }
    return SFIT_OK;
}

/* A run's first time is never captured: the libraries load their kernels then. */
static cudaGraphExec_t graph_for_held(sfit_cuda_graph_cache *cache) {
    if (cache->runs->held_count < SHORTEST_RUN) {
        return NULL;
    }
    known_run *run = recognise(cache->runs);
    if (!run) {
        remember(cache->runs, cache->steps);
        return NULL;
    }
    if (!run->graph && cache->allowance > 0) {
        cache->capturing = true;
        run->graph = sfit_cuda_capture(cache->meter, cache->queue->compute, enqueue_held, cache,
                                       &cache->allowance);
        cache->capturing = false;
        cache->allowance = run->graph ? cache->allowance : 0;
    }
    return run->graph;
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
    cache->graphed_ops += cache->runs->held_count;
    return sfit_cuda_check(api, result, "cudaGraphLaunch", error);
}

sfit_status sfit_cuda_graph_cache_flush(sfit_cuda_graph_cache *cache, sfit_error *error) {
    if (!cache->runs || cache->runs->held_count == 0) {
        return SFIT_OK;
    }
    const sfit_status status = send_held(cache, error);
    cache->runs->held_count = 0;
    return status;
}

/* An observer puts events of its own between the ops, and must see each go out. */
void sfit_cuda_graph_cache_begin(sfit_cuda_graph_cache *cache) {
    cache->holding = cache->runs && !cache->queue->observer.context;
    cache->steps++;
}

sfit_status sfit_cuda_graph_cache_launch(sfit_cuda_graph_cache *cache, const sfit_op *op,
                                         const char *label, sfit_error *error) {
    sfit_cuda_runs *runs = cache->runs;
    if (!cache->holding || differs_each_step(op->kind)) {
        SFIT_TRY(sfit_cuda_graph_cache_flush(cache, error));
        SFIT_TRY(sfit_cuda_queue_enter(cache->queue, error));
        return cache->enqueue(cache->device, op, label, error);
    }
    copy_steady_part(&runs->held[runs->held_count], op);
    runs->labels[runs->held_count++] = label;
    return runs->held_count == LONGEST_RUN ? sfit_cuda_graph_cache_flush(cache, error) : SFIT_OK;
}

sfit_status sfit_cuda_graph_cache_end(sfit_cuda_graph_cache *cache, sfit_error *error) {
    cache->holding = false;
    return sfit_cuda_graph_cache_flush(cache, error);
}
