/* The "outputs" section, and what a loss on some of the outputs depends on. */
#include "base/error.h"
#include "base/versioned.h"
#include "equations/equations.h"
#include "graph/reader.h"

#define MOST_OUTPUTS SFIT_MAX_LAYERS

static sfit_status read_settings(json_t *object, sfit_output_spec *output, const json_t **layer,
                                 sfit_error *error) {
    static const char *const values[] = {"output", "membrane", NULL};
    static const char *const names[] = {"each", "mean", "sum", "last", NULL};
    static const sfit_over_time reductions[] = {SFIT_OVER_EACH, SFIT_OVER_MEAN, SFIT_OVER_SUM,
                                                SFIT_OVER_LAST};
    sfit_fields fields = sfit_fields_of(object, error);
    sfit_field_require(&fields, "layer");
    *layer = sfit_field(&fields, "layer");
    output->membrane = sfit_field_choice(&fields, "on", values) == 1;
    output->over_time = reductions[sfit_field_choice(&fields, "over_time", names)];
    return sfit_fields_finish(&fields);
}

/* `entry` is an object, or only the layer. */
static sfit_status read_output(const sfit_model *model, json_t *entry, sfit_output_spec *output,
                               sfit_error *error) {
    const json_t *layer = entry;
    output->over_time = SFIT_OVER_EACH;
    SFIT_TRY(json_is_object(entry) ? read_settings(entry, output, &layer, error) : SFIT_OK);
    SFIT_TRY(sfit_find_source(model, (int32_t)model->layer_count, layer, &output->layer, error));
    if (output->layer == SFIT_NETWORK_INPUT) {
        return SFIT_FAIL(error, SFIT_INVALID, "the input cannot be an output; name a layer");
    }
    const sfit_layer *source = &model->layers[output->layer];
    if (output->membrane && source->spikes && !sfit_layer_has_membrane(source)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"%s\" does not say what its membrane is; give it a \"membrane\"",
                         source->name);
    }
    if (output->membrane && !sfit_layer_has_membrane(source)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "only a neuron has a membrane, and \"%s\" is a %s; leave out \"on\"",
                         source->name, source->type);
    }
    return SFIT_OK;
}

sfit_status sfit_read_outputs(sfit_model *model, json_t *section, sfit_error *error) {
    const size_t count = section ? json_array_size(section) : 1;
    if (count == 0 || count > MOST_OUTPUTS) {
        return SFIT_FAIL(error, SFIT_INVALID, "must be a list of 1 to %d layers", MOST_OUTPUTS);
    }
    model->outputs = sfit_allocate(&model->hooks, count, sizeof *model->outputs);
    if (!model->outputs) {
        return SFIT_FAIL_MEMORY(error);
    }
    model->output_count = count;
    if (!section) {
        model->outputs[0] = sfit_loss_output(model);
    }
    for (size_t at = 0; section && at < count; at++) {
        const sfit_status status =
            read_output(model, json_array_get(section, at), &model->outputs[at], error);
        if (status != SFIT_OK) {
            sfit_error_prefix(error, "entry %zu", at);
            return status;
        }
    }
    return SFIT_OK;
}

bool sfit_model_output(const sfit_model *model, size_t index, sfit_output_info *info) {
    if (index >= model->output_count) {
        return false;
    }
    const sfit_output_spec *output = &model->outputs[index];
    const sfit_output_info ours = {.layer = (size_t)output->layer,
                                   .shape = sfit_frame_shape(model->layers[output->layer].output),
                                   .membrane = output->membrane,
                                   .each_step = output->over_time == SFIT_OVER_EACH};
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

/* A membrane depends on the threshold only through a reset that subtracts it or is not detached. */
static bool threshold_moves_membrane(const sfit_neuron *neuron) {
    return neuron->subtracts || (neuron->resets_at_once && neuron->reset_gradient != 0);
}

/* Whether a gradient of the layer's output, or of its membrane, gets to the tensor in a role. */
static bool reaches(const sfit_layer *layer, int role, bool membrane) {
    if (role >= SFIT_ROLE_FEEDBACK) {
        return true;
    }
    if (role >= SFIT_ROLE_PARAMETER) {
        return (membrane ? layer->equations->membrane_reaches : layer->equations->value_reaches) &
               SFIT_ROLE_BIT(role - SFIT_ROLE_PARAMETER);
    }
    return !membrane || role != SFIT_ROLE_LEARNED + SFIT_LEARNED_THRESHOLD ||
           threshold_moves_membrane(&layer->neuron);
}

static void reach_tensors(const sfit_model *model, const sfit_layer *layer, bool value,
                          bool membrane, bool *tensors) {
    for (int role = 0; role < SFIT_ROLES; role++) {
        const int32_t tensor = layer->tensors[role];
        if (tensor != SFIT_NO_TENSOR) {
            tensors[tensor] |=
                model->tensors[tensor].trained && ((value && reaches(layer, role, false)) ||
                                                   (membrane && reaches(layer, role, true)));
        }
    }
}

void sfit_reach_from(const sfit_model *model, const sfit_output_spec *outputs, size_t count,
                     const bool *read, bool *layers, bool *tensors) {
    for (size_t at = 0; at < model->tensor_count; at++) {
        tensors[at] = false;
    }
    for (int32_t at = (int32_t)model->layer_count - 1; at >= 0; at--) {
        const sfit_layer *layer = &model->layers[at];
        bool membrane = false;
        for (size_t index = 0; index < count; index++) {
            const bool counts = outputs[index].layer == at && (!read || read[index]);
            membrane |= counts && outputs[index].membrane;
            layers[at] |= counts && !outputs[index].membrane;
        }
        reach_tensors(model, layer, layers[at], membrane, tensors);
        layers[at] |= membrane;
        for (int32_t index = 0; layers[at] && index < layer->input_count; index++) {
            if (layer->inputs[index] != SFIT_NETWORK_INPUT) {
                layers[layer->inputs[index]] = true;
            }
        }
    }
}

void sfit_model_reach(const sfit_model *model, const bool *outputs, bool *layers, bool *tensors) {
    sfit_reach_from(model, model->outputs, model->output_count, outputs, layers, tensors);
}
