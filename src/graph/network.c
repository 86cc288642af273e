/* The "layers" section: each layer in turn, and who reads whom. */
#include "base/error.h"
#include "base/hooks.h"
#include "graph/reader.h"

static sfit_status read_inputs(sfit_layer_reader *reader, int32_t index, bool joins) {
    sfit_layer *layer = reader->layer;
    const json_t *inputs = sfit_field(&reader->fields, "inputs");
    const size_t count = json_is_array(inputs) ? json_array_size(inputs) : 1;
    if (joins && (count < 2 || count > SFIT_MAX_LAYER_INPUTS)) {
        return SFIT_FAIL(reader->error, SFIT_INVALID, "needs \"inputs\", a list of 2 to %d layers",
                         SFIT_MAX_LAYER_INPUTS);
    }
    if (layer->kind == SFIT_LAYER_EQUATIONS && (count < 1 || count > SFIT_FORMULA_INPUTS)) {
        return SFIT_FAIL(reader->error, SFIT_INVALID, "\"inputs\" must list 1 to %d layers",
                         SFIT_FORMULA_INPUTS);
    }
    if (!joins && layer->kind != SFIT_LAYER_EQUATIONS && count != 1) {
        return SFIT_FAIL(
            reader->error, SFIT_INVALID,
            "reads one layer, but \"inputs\" lists %zu; join layers with add or concat", count);
    }
    layer->input_count = (int32_t)count;
    layer->inputs[0] = index == 0 ? SFIT_NETWORK_INPUT : index - 1;
    for (size_t i = 0; inputs && i < count; i++) {
        const json_t *source = json_is_array(inputs) ? json_array_get(inputs, i) : inputs;
        const sfit_status status =
            sfit_find_source(reader->model, index, source, &layer->inputs[i], reader->error);
        if (status != SFIT_OK) {
            sfit_error_prefix(reader->error, "\"inputs\"");
            return status;
        }
    }
    return SFIT_OK;
}

static sfit_status share_weights(sfit_model *model, int32_t index, const json_t *source,
                                 sfit_error *error) {
    int32_t owner = 0;
    sfit_status status = sfit_find_source(model, index, source, &owner, error);
    if (status == SFIT_OK) {
        status =
            owner == SFIT_NETWORK_INPUT
                ? SFIT_FAIL(error, SFIT_INVALID, "the input has none; name an earlier layer")
                : sfit_share_tensors(model, &model->layers[index], &model->layers[owner], error);
    }
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "\"weights_of\"");
    }
    return status;
}

static sfit_status read_layer(sfit_model *model, size_t index, json_t *object, sfit_error *error) {
    sfit_layer *layer = &model->layers[index];
    sfit_layer_reader reader = {
        .model = model, .layer = layer, .fields = sfit_fields_of(object, error), .error = error};
    const sfit_layer_type *type = sfit_read_layer_type(&reader.fields);
    if (!type) {
        return reader.fields.status;
    }
    (void)sfit_field(&reader.fields, "name");
    layer->frozen = sfit_field_bool(&reader.fields, "frozen", false);
    layer->type = type->name;
    layer->kind = type->kind;
    for (int role = 0; role < SFIT_ROLES; role++) {
        layer->tensors[role] = SFIT_NO_TENSOR;
    }
    SFIT_TRY(read_inputs(&reader, (int32_t)index, type->joins));
    reader.input = sfit_frame_of(model, layer->inputs[0]);
    layer->output = reader.input;
    const json_t *owner =
        sfit_layer_is_weighted(layer) ? sfit_field(&reader.fields, "weights_of") : NULL;
    SFIT_TRY(type->read(&reader));
    return owner ? share_weights(model, (int32_t)index, owner, error) : SFIT_OK;
}

static bool is_output(const sfit_model *model, int32_t layer) {
    for (size_t at = 0; at < model->output_count; at++) {
        if (model->outputs[at].layer == layer) {
            return true;
        }
    }
    return false;
}

bool sfit_layer_is_read_after(const sfit_model *model, int32_t layer, int32_t after) {
    for (size_t later = (size_t)after + 1; later < model->layer_count; later++) {
        for (int32_t i = 0; i < model->layers[later].input_count; i++) {
            if (model->layers[later].inputs[i] == layer) {
                return true;
            }
        }
    }
    return false;
}

static sfit_status check_is_read(sfit_model *model, size_t index, json_t *object,
                                 sfit_error *error) {
    (void)object;
    const int32_t layer = (int32_t)index;
    if (sfit_layer_is_read_after(model, layer, layer) || is_output(model, layer)) {
        return SFIT_OK;
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "no layer reads its output; name it in a later layer's \"inputs\" or in "
                     "the model's \"outputs\", or remove it");
}

/* Says as much about the layer as is known so far. */
static void blame_layer(const sfit_layer *layer, size_t index, sfit_error *error) {
    if (layer->name && layer->type) {
        sfit_error_prefix(error, "layer %zu (%s \"%s\")", index, layer->type, layer->name);
    } else if (layer->name) {
        sfit_error_prefix(error, "layer %zu (\"%s\")", index, layer->name);
    } else {
        sfit_error_prefix(error, "layer %zu", index);
    }
}

typedef sfit_status (*layer_pass)(sfit_model *model, size_t index, json_t *object,
                                  sfit_error *error);

static sfit_status for_each_layer(sfit_model *model, const json_t *layers, layer_pass pass,
                                  sfit_error *error) {
    for (size_t i = 0; i < model->layer_count; i++) {
        const sfit_status status = pass(model, i, json_array_get(layers, i), error);
        if (status != SFIT_OK) {
            blame_layer(&model->layers[i], i, error);
            return status;
        }
    }
    return SFIT_OK;
}

sfit_status sfit_read_layers(sfit_model *model, json_t *section, sfit_error *error) {
    const size_t count = json_array_size(section);
    if (count == 0 || count > SFIT_MAX_LAYERS) {
        return SFIT_FAIL(error, SFIT_INVALID, "\"layers\" must be a list of 1 to %d layers",
                         SFIT_MAX_LAYERS);
    }
    model->layers = sfit_allocate(&model->hooks, count, sizeof *model->layers);
    model->tensors = sfit_allocate(&model->hooks, count * SFIT_ROLES, sizeof *model->tensors);
    if (!model->layers || !model->tensors) {
        return SFIT_FAIL_MEMORY(error);
    }
    model->layer_count = count;
    SFIT_TRY(for_each_layer(model, section, sfit_read_layer_name, error));
    SFIT_TRY(for_each_layer(model, section, read_layer, error));
    return sfit_check_tensor_names(model, error);
}

sfit_status sfit_check_layers_are_read(sfit_model *model, json_t *layers, sfit_error *error) {
    return for_each_layer(model, layers, check_is_read, error);
}
