/* What a model takes of the host's memory outside the arena, whichever plan is chosen. The figures
 * are a little above those measured on models of hundreds of such layers. */
#include "device/cpu/onednn_rule.h"
#include "graph/graph.h"

#include <string.h>

#define LAYER_BYTES (UINT64_C(20) << 10)        /* its ops, in a plan and in the planner */
#define ONEDNN_PASS_BYTES (UINT64_C(160) << 10) /* generated code, for every size of slab */

static sfit_frame input_of(const sfit_model *model, const sfit_layer *layer) {
    return sfit_frame_of(model, layer->inputs[0]);
}

static bool uses_onednn(const sfit_model *model, const sfit_layer *layer) {
    if (layer->kind != SFIT_LAYER_CONV && layer->kind != SFIT_LAYER_TRANSPOSED) {
        return false;
    }
    const sfit_frame inner =
        layer->kind == SFIT_LAYER_CONV ? input_of(model, layer) : layer->output;
    const bool grouped =
        model->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].shape.dims[1] != inner.channels;
    return sfit_onednn_takes_gradient(inner.channels, grouped, &layer->conv.window,
                                      layer->conv.gaps);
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
        if (uses_onednn(model, &model->layers[i]) && !repeats_earlier(model, &model->layers[i])) {
            bytes += ONEDNN_PASS_BYTES;
        }
    }
    return bytes;
}
