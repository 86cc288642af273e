/* What a model takes of the host's memory outside the arena, whichever plan is chosen. The figures
 * are a little above those measured on models of hundreds of such layers. */
#include "graph/graph.h"

#include <string.h>

#define LAYER_BYTES (UINT64_C(20) << 10)        /* its ops, in a plan and in the planner */
#define ONEDNN_PASS_BYTES (UINT64_C(160) << 10) /* generated code, for every size of slab */

static sfit_frame input_of(const sfit_model *model, const sfit_layer *layer) {
    return sfit_frame_of(model, layer->inputs[0]);
}

static bool is_grouped(const sfit_model *model, const sfit_layer *layer) {
    const sfit_frame inner =
        layer->kind == SFIT_LAYER_CONV ? input_of(model, layer) : layer->output;
    return model->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].shape.dims[1] != inner.channels;
}

/* oneDNN runs all passes of a grouped convolution, and at most one of any other. */
static uint64_t onednn_passes(const sfit_model *model, const sfit_layer *layer) {
    if (layer->kind != SFIT_LAYER_CONV && layer->kind != SFIT_LAYER_TRANSPOSED) {
        return 0;
    }
    if (is_grouped(model, layer)) {
        return 3;
    }
    const sfit_window *w = &layer->conv.window;
    return w->size[0] > 1 || w->size[1] > 1 || w->stride[0] > 1 || w->stride[1] > 1 ||
           w->padding[0] > 0 || w->padding[1] > 0;
}

/* Layers that are alike share their kernels. */
static bool repeats_earlier(const sfit_model *model, const sfit_layer *layer) {
    for (const sfit_layer *other = model->layers; other < layer; other++) {
        if (other->kind == layer->kind && sfit_frames_equal(other->output, layer->output) &&
            sfit_frames_equal(input_of(model, other), input_of(model, layer)) &&
            memcmp(&other->conv, &layer->conv, sizeof layer->conv) == 0 &&
            model->tensors[other->tensors[SFIT_ROLE_WEIGHT]].elements ==
                model->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].elements) {
            return true;
        }
    }
    return false;
}

/* It cannot overflow: a model has at most a few thousand layers. */
uint64_t sfit_model_host_bytes(const sfit_model *model, sfit_device device) {
    uint64_t bytes = LAYER_BYTES * model->layer_count;
    for (size_t i = 0; device == SFIT_DEVICE_CPU && i < model->layer_count; i++) {
        const uint64_t passes = onednn_passes(model, &model->layers[i]);
        if (passes > 0 && !repeats_earlier(model, &model->layers[i])) {
            bytes += passes * ONEDNN_PASS_BYTES;
        }
    }
    return bytes;
}
