/* The public functions on models. */
#include "base/error.h"
#include "base/hooks.h"
#include "base/suggestion.h"
#include "base/versioned.h"
#include "equations/equations.h"
#include "graph/reader.h"
#include "graph/source.h"

#include <stdlib.h>
#include <string.h>

#define NEWEST_FORMAT 1

static sfit_status in_section(const char *section, sfit_status status, sfit_error *error) {
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "%s", section);
    }
    return status;
}

static sfit_status read_model(sfit_model *model, json_t *root, sfit_error *error) {
    sfit_fields fields = sfit_fields_of(root, error);
    const int32_t format = sfit_field_int(&fields, "format", 1, INT32_MAX, 1);
    if (format > NEWEST_FORMAT) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "\"format\" is %d, but spikefit %s reads formats up to %d; use a newer "
                         "spikefit",
                         format, sfit_version(), NEWEST_FORMAT);
    }
    sfit_field_require(&fields, "timesteps");
    sfit_field_require(&fields, "input");
    sfit_field_require(&fields, "layers");
    model->timesteps = sfit_field_int(&fields, "timesteps", 1, SFIT_MAX_TIMESTEPS, 1);
    json_t *input = sfit_field(&fields, "input");
    json_t *loss = sfit_field(&fields, "loss");
    json_t *outputs = sfit_field(&fields, "outputs");
    json_t *optimizer = sfit_field(&fields, "optimizer");
    json_t *schedule = sfit_field(&fields, "schedule");
    json_t *augment = sfit_field(&fields, "augment");
    if (!json_is_null(sfit_field(&fields, "truncate"))) {
        model->truncate = sfit_field_int(&fields, "truncate", 1, SFIT_MAX_TIMESTEPS, 0);
    }
    SFIT_TRY(sfit_fields_finish(&fields));

    SFIT_TRY(in_section("input", sfit_read_input(model, input, error), error));
    SFIT_TRY(sfit_read_layers(model, sfit_field(&fields, "layers"), error));
    SFIT_TRY(in_section("loss", sfit_read_loss(model, loss, error), error));
    SFIT_TRY(in_section("outputs", sfit_read_outputs(model, outputs, error), error));
    SFIT_TRY(sfit_check_layers_are_read(model, sfit_field(&fields, "layers"), error));
    SFIT_TRY(in_section("optimizer", sfit_read_optimizer(model, optimizer, error), error));
    SFIT_TRY(in_section("schedule", sfit_read_schedule(model, schedule, error), error));
    return in_section("augment", sfit_read_augmentation(model, augment, error), error);
}

sfit_status sfit_model_from_json(json_t *root, const sfit_hooks *hooks, sfit_model **model,
                                 sfit_error *error) {
    sfit_model *made = sfit_allocate(hooks, 1, sizeof *made);
    if (!made) {
        return SFIT_FAIL_MEMORY(error);
    }
    made->hooks = *hooks;
    made->json = sfit_json_dump(hooks, root, 0);
    const sfit_status status = made->json ? read_model(made, root, error) : SFIT_FAIL_MEMORY(error);
    if (status != SFIT_OK) {
        sfit_model_destroy(made);
        return status;
    }
    *model = made;
    return SFIT_OK;
}

/* The caller's options, in this release's form. */
typedef struct request {
    const char *const *overrides;
    sfit_hooks hooks;
} request;

static sfit_status read_request(const sfit_model_options *options, request *asked,
                                sfit_error *error) {
    sfit_model_options known;
    sfit_versioned_read(&known, sizeof known, options);
    asked->overrides = known.overrides;
    return sfit_hooks_read(known.hooks, &asked->hooks, error);
}

static sfit_status apply_overrides(json_t *root, const request *asked, sfit_error *error) {
    for (const char *const *next = asked->overrides; next && *next; next++) {
        const sfit_status status = sfit_source_override(&asked->hooks, root, *next, error);
        if (status != SFIT_OK) {
            sfit_error_prefix(error, "override \"%.200s\"", *next);
            return status;
        }
    }
    return SFIT_OK;
}

sfit_status sfit_model_parse(const char *json, size_t length, const sfit_model_options *options,
                             sfit_model **model, sfit_error *error) {
    if (!json || !model) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_model_parse needs a text and a result");
    }
    *model = NULL;
    request asked;
    json_t *root = NULL;
    SFIT_TRY(read_request(options, &asked, error));
    SFIT_TRY(sfit_source_parse(&asked.hooks, json, length, &root, error));
    sfit_status status = apply_overrides(root, &asked, error);
    if (status == SFIT_OK) {
        status = sfit_model_from_json(root, &asked.hooks, model, error);
    }
    json_decref(root);
    return status;
}

sfit_status sfit_model_load(const char *path, const sfit_model_options *options, sfit_model **model,
                            sfit_error *error) {
    if (!path || !model) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_model_load needs a path and a result");
    }
    *model = NULL;
    request asked;
    SFIT_TRY(read_request(options, &asked, error));
    char *text = NULL;
    size_t length = 0;
    sfit_status status = sfit_source_read(&asked.hooks, path, &text, &length, error);
    if (status == SFIT_OK) {
        status = sfit_model_parse(text, length, options, model, error);
    }
    sfit_release(text);
    return in_section(path, status, error);
}

void sfit_model_destroy(sfit_model *model) {
    if (!model) {
        return;
    }
    for (size_t i = 0; i < model->layer_count; i++) {
        sfit_release(model->layers[i].name);
        sfit_equations_free(model->layers[i].equations);
    }
    for (size_t i = 0; i < model->tensor_count; i++) {
        sfit_release(model->tensors[i].name);
        sfit_release(model->tensors[i].values);
    }
    sfit_release(model->layers);
    sfit_release(model->tensors);
    sfit_release(model->outputs);
    sfit_release(model->class_weights);
    sfit_release(model->mask_values);
    sfit_release(model->penalized);
    sfit_release(model->input.mean);
    sfit_release(model->input.std);
    sfit_release(model->json);
    sfit_release(model);
}

/* Whether the layer has a parameter of its own in this role, trained or frozen. */
static bool owns(const sfit_layer *layer, int role) {
    return layer->tensors[role] != SFIT_NO_TENSOR && !sfit_is_running_statistic(role) &&
           !((layer->borrowed | layer->buffers) & SFIT_ROLE_BIT(role));
}

static int64_t trained_elements(const sfit_model *model, const sfit_layer *layer) {
    int64_t elements = 0;
    for (int role = 0; role < SFIT_ROLES; role++) {
        const int32_t tensor = layer->tensors[role];
        if (owns(layer, role) && model->tensors[tensor].trained) {
            elements += model->tensors[tensor].elements;
        }
    }
    return elements;
}

static int64_t frozen_elements(const sfit_model *model, const sfit_layer *layer) {
    int64_t elements = 0;
    for (int role = 0; layer->frozen && role < SFIT_ROLES; role++) {
        if (owns(layer, role)) {
            elements += model->tensors[layer->tensors[role]].elements;
        }
    }
    return elements;
}

void sfit_model_describe(const sfit_model *model, sfit_model_info *info) {
    sfit_model_info ours = {
        .timesteps = model->timesteps,
        .encoding = model->input.encoding,
        .input = sfit_frame_shape(model->input.frame),
        .output = sfit_frame_shape(model->layers[model->layer_count - 1].output),
        .layers = model->layer_count,
        .tensors = model->tensor_count,
        .json = model->json,
        .input_dtype = sfit_input_dtype(model->input.storage),
        .accumulate = model->accumulate,
        .targets_input = model->loss.targets_input,
        .truncate = model->truncate,
        .outputs = model->output_count,
        .classes = sfit_class_count(model),
    };
    for (size_t i = 0; i < model->layer_count; i++) {
        ours.parameters += trained_elements(model, &model->layers[i]);
        ours.frozen_parameters += frozen_elements(model, &model->layers[i]);
    }
    sfit_versioned_write(info, &ours, sizeof ours);
}

bool sfit_model_layer(const sfit_model *model, size_t index, sfit_layer_info *info) {
    if (index >= model->layer_count) {
        return false;
    }
    const sfit_layer *layer = &model->layers[index];
    const sfit_layer_info ours = {
        .name = layer->name,
        .type = layer->type,
        .output = sfit_frame_shape(layer->output),
        .parameters = trained_elements(model, layer),
        .spikes = layer->spikes,
        .trained = sfit_layer_is_trained(layer),
        .frozen_parameters = frozen_elements(model, layer),
    };
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

bool sfit_model_tensor(const sfit_model *model, size_t index, sfit_tensor_info *info) {
    if (index >= model->tensor_count) {
        return false;
    }
    const sfit_model_tensor_spec *tensor = &model->tensors[index];
    const sfit_tensor_info ours = {
        .name = tensor->name, .shape = tensor->shape, .trained = tensor->trained};
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

sfit_status sfit_model_find_tensor(const sfit_model *model, const char *name, int32_t *index,
                                   sfit_error *error) {
    for (size_t i = 0; i < model->tensor_count; i++) {
        if (strcmp(model->tensors[i].name, name) == 0) {
            *index = (int32_t)i;
            return SFIT_OK;
        }
    }
    sfit_suggestion nearest = {.wanted = name};
    for (size_t i = 0; i < model->tensor_count; i++) {
        sfit_suggestion_offer(&nearest, model->tensors[i].name);
    }
    return SFIT_FAIL(
        error, SFIT_INVALID, "there is no tensor \"%.200s\"%s", name,
        sfit_suggestion_ask(&nearest, model->tensor_count ? "" : ": the model has none").text);
}
