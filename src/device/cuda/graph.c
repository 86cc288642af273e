#include "device/cuda/graph.h"

/* What users of CUDA 11 have reported. It is assumed until a graph exists and can be measured. */
#define MOST_NODE_BYTES (UINT64_C(64) << 10U)

static cudaGraph_t record(const sfit_cuda_api *api, cudaStream_t stream, sfit_cuda_work *work,
                          void *context) {
    /* This mode leaves the program's other threads free to use CUDA meanwhile. */
    if (api->cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal) != cudaSuccess) {
        return NULL;
    }
    const bool complete = work(context, NULL) == SFIT_OK;
    cudaGraph_t graph = NULL;
    if (api->cudaStreamEndCapture(stream, &graph) != cudaSuccess) {
        return NULL;
    }
    if (!complete) {
        (void)api->cudaGraphDestroy(graph);
        return NULL;
    }
    return graph;
}

static cudaGraphExec_t instantiate(const sfit_cuda_meter *meter, cudaStream_t stream,
                                   cudaGraph_t graph, uint64_t *allowance) {
    const sfit_cuda_api *api = meter->api;
    size_t nodes = 0;
    sfit_cuda_reading before = {0};
    sfit_cuda_reading after = {0};
    cudaGraphExec_t made = NULL;
    if (api->cudaGraphGetNodes(graph, NULL, &nodes) != cudaSuccess ||
        nodes > *allowance / MOST_NODE_BYTES ||
        sfit_cuda_meter_read(meter, &before, NULL) != SFIT_OK ||
        api->cudaGraphInstantiateWithFlags(&made, graph, 0) != cudaSuccess) {
        return NULL;
    }
    /* Without the upload, the first launch would take the memory unseen. */
    const bool measured = api->cudaGraphUpload(made, stream) == cudaSuccess &&
                          sfit_cuda_meter_read(meter, &after, NULL) == SFIT_OK;
    const uint64_t taken = sfit_cuda_growth(&before, &after);
    if (!measured || taken > *allowance) {
        (void)api->cudaGraphExecDestroy(made);
        return NULL;
    }
    *allowance -= taken;
    return made;
}

cudaGraphExec_t sfit_cuda_capture(const sfit_cuda_meter *meter, cudaStream_t stream,
                                  sfit_cuda_work *work, void *context, uint64_t *allowance) {
    cudaGraph_t graph = record(meter->api, stream, work, context);
    if (!graph) {
        return NULL;
    }
    cudaGraphExec_t made = instantiate(meter, stream, graph, allowance);
    (void)meter->api->cudaGraphDestroy(graph);
    return made;
}
