/* Saving and loading a net's weights. They are saved as a safetensors file, whose metadata has the
 * model, the class names and the split as JSON, and the timesteps that the net ran for. */
#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"
#include "data/safetensors.h"
#include "graph/source.h"
#include "train/net.h"
#include "train/state_dict.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define CLASSES_KEY "classes"
#define SPLIT_KEY "split"
#define MODEL_KEY "model"
#define TIMESTEPS_KEY "timesteps"

void sfit_class_names_free(char **classes) {
    for (size_t at = 0; classes && classes[at]; at++) {
        sfit_release(classes[at]);
    }
    sfit_release(classes);
}

const char *const *sfit_net_classes(const sfit_net *net) {
    return (const char *const *)net->classes;
}

void sfit_net_set_split(sfit_net *net, sfit_split split) {
    net->split = split;
}

sfit_split sfit_net_split(const sfit_net *net) {
    return net->split;
}

/* ---- Saving -------------------------------------------------------------------------------- */

static sfit_status encode_classes(const sfit_hooks *hooks, const char *const *classes, char **text,
                                  sfit_error *error) {
    json_t *list = json_array();
    for (size_t at = 0; list && classes[at]; at++) {
        if (json_array_append_new(list, json_string(classes[at])) != 0) {
            json_decref(list);
            return SFIT_FAIL(error, SFIT_INVALID, "class name \"%s\" is not UTF-8; rename it",
                             classes[at]);
        }
    }
    *text = sfit_json_dump(hooks, list, JSON_COMPACT);
    json_decref(list);
    return *text ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

static bool is_share(double fraction) {
    return fraction > 0 && fraction < 1;
}

/* The seed is a string, because JSON's readers do not keep all 64 bits of a number. */
static sfit_status encode_split(const sfit_hooks *hooks, sfit_split split, char **text,
                                sfit_error *error) {
    if (!is_share(split.fraction)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the split's fraction must be at least 0 and below 1, not %g",
                         split.fraction);
    }
    char seed[24];
    (void)snprintf(seed, sizeof seed, "%" PRIu64, split.seed);
    json_t *fields =
        json_pack("{s:f,s:s,s:s#}", "fraction", split.fraction, "seed", seed, "data",
                  split.data.text, (int)strnlen(split.data.text, sizeof split.data.text - 1));
    *text = sfit_json_dump(hooks, fields, JSON_COMPACT);
    json_decref(fields);
    return *text ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

/* `classes` and `split` may be NULL. */
static sfit_status begin_file(const sfit_plan *plan, const char *path, const char *classes,
                              const char *split, sfit_safetensors_writer **writer,
                              sfit_error *error) {
    const sfit_model *model = plan->target.model;
    sfit_stored_tensor *list = sfit_allocate(&model->hooks, model->tensor_count + 1, sizeof *list);
    if (!list) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (size_t at = 0; at < model->tensor_count; at++) {
        list[at] = (sfit_stored_tensor){.name = model->tensors[at].name,
                                        .dtype = SFIT_DTYPE_F32,
                                        .shape = sfit_stored_shape_of(&model->tensors[at].shape)};
    }
    char timesteps[24];
    (void)snprintf(timesteps, sizeof timesteps, "%" PRId64,
                   plan->target.streaming ? model->timesteps : plan->info.timesteps);
    const char *metadata[11] = {"format", "pt", MODEL_KEY, model->json, TIMESTEPS_KEY, timesteps};
    size_t used = 6;
    if (classes) {
        metadata[used++] = CLASSES_KEY;
        metadata[used++] = classes;
    }
    if (split) {
        metadata[used++] = SPLIT_KEY;
        metadata[used] = split;
    }
    const sfit_status status = sfit_safetensors_begin(&model->hooks, path, list,
                                                      model->tensor_count, metadata, writer, error);
    sfit_release(list);
    return status;
}

sfit_status sfit_require_finite_weights(const float *values, size_t count, sfit_error *error) {
    for (size_t at = 0; at < count; at++) {
        if (!isfinite(values[at])) {
            return SFIT_FAIL(error, SFIT_INVALID, "the weights are not finite and were not saved");
        }
    }
    return SFIT_OK;
}

static sfit_status append(void *writer, int64_t first, size_t count, float *values,
                          sfit_error *error) {
    (void)first;
    SFIT_TRY(sfit_require_finite_weights(values, count, error));
    return writer ? sfit_safetensors_append(writer, values, count * sizeof *values, error)
                  : SFIT_OK;
}

/* `writer` is NULL on every rank but the first. */
static sfit_status write_tensors(sfit_net *net, sfit_safetensors_writer *writer,
                                 sfit_error *error) {
    for (int32_t at = 0; at < (int32_t)net->plan->target.model->tensor_count; at++) {
        SFIT_TRY(sfit_net_drain(net, (sfit_tensor_part){at, SFIT_NONE}, append, writer, error));
    }
    return sfit_world_settle(net->world, writer ? sfit_safetensors_commit(writer, error) : SFIT_OK,
                             "saving the weights", error);
}

sfit_status sfit_net_save(sfit_net *net, const char *path, const char *const *classes,
                          sfit_error *error) {
    char *text = NULL;
    char *split = NULL;
    sfit_safetensors_writer *writer = NULL;
    SFIT_TRY(sfit_net_require_idle(net, error));
    SFIT_TRY(sfit_net_agree_on_replicas(net, error));
    sfit_status status =
        classes ? encode_classes(sfit_net_hooks(net), classes, &text, error) : SFIT_OK;
    if (status == SFIT_OK && net->split.fraction != 0) {
        status = encode_split(sfit_net_hooks(net), net->split, &split, error);
    }
    sfit_world_await_files(net->world, true);
    if (status == SFIT_OK && sfit_world_rank(net->world) == 0) {
        status = begin_file(net->plan, path, text, split, &writer, error);
    }
    status = sfit_world_settle(net->world, status, "creating the weights file", error);
    if (status == SFIT_OK) {
        status = write_tensors(net, writer, error);
    }
    sfit_safetensors_end(writer);
    sfit_world_await_files(net->world, false);
    sfit_release(text);
    sfit_release(split);
    return status;
}

/* ---- Loading ------------------------------------------------------------------------------- */

static sfit_status decode_split(const char *text, sfit_split *split, sfit_error *error) {
    json_t *fields = json_loads(text, 0, NULL);
    const char *seed = json_string_value(json_object_get(fields, "seed"));
    split->fraction = json_number_value(json_object_get(fields, "fraction"));
    const char *data = json_string_value(json_object_get(fields, "data"));
    (void)snprintf(split->data.text, sizeof split->data.text, "%s", data ? data : "");
    bool sound = is_share(split->fraction) && seed && *seed && !seed[strspn(seed, "0123456789")];
    if (sound) {
        errno = 0;
        split->seed = strtoull(seed, NULL, 10);
        sound = errno == 0;
    }
    json_decref(fields);
    return sound ? SFIT_OK
                 : SFIT_FAIL(error, SFIT_INVALID,
                             "its \"" SPLIT_KEY "\" metadata is not like "
                             "{\"fraction\": 0.1, \"seed\": \"7\"}");
}

static sfit_status decode_classes(const sfit_model *model, const char *text, char ***classes,
                                  sfit_error *error) {
    json_t *list = json_loads(text, 0, NULL);
    const size_t count = json_array_size(list);
    sfit_status status = json_is_array(list) ? SFIT_OK : SFIT_INVALID;
    *classes = (char **)sfit_allocate(&model->hooks, count + 1, sizeof **classes);
    status = *classes ? status : SFIT_NO_MEMORY;
    for (size_t at = 0; status == SFIT_OK && at < count; at++) {
        const char *name = json_string_value(json_array_get(list, at));
        (*classes)[at] = name ? sfit_text(&model->hooks, "%s", name) : NULL;
        if (!(*classes)[at]) {
            status = name ? SFIT_NO_MEMORY : SFIT_INVALID;
        }
    }
    json_decref(list);
    if (status == SFIT_INVALID) {
        return SFIT_FAIL(error, status,
                         "its \"" CLASSES_KEY "\" metadata is not a JSON list of names");
    }
    return status == SFIT_OK ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

typedef struct source {
    const sfit_safetensors *file;
    const sfit_stored_tensor *tensor;
} source;

static sfit_status fetch(void *context, int64_t first, size_t count, float *values,
                         sfit_error *error) {
    const source *from = context;
    return sfit_safetensors_read(from->file, from->tensor, (uint64_t)first, count, values, error);
}

sfit_status sfit_net_fill_from(sfit_net *net, sfit_tensor_part part, const sfit_safetensors *file,
                               const char *name, sfit_error *error) {
    source from = {file, sfit_safetensors_find(file, name)};
    return from.tensor ? sfit_net_fill(net, part, fetch, &from, error) : SFIT_OK;
}

/* Other programs may use the same keys for other things, which are then no model of ours. */
static sfit_status parse_model(const sfit_weights *file, const sfit_model_options *options,
                               sfit_model **model, sfit_error *error) {
    const char *json = sfit_weights_metadata(file, MODEL_KEY);
    const char *timesteps = sfit_weights_metadata(file, TIMESTEPS_KEY);
    if (!json || json[0] != '{' || !strstr(json, "\"layers\"") || !strstr(json, "\"input\"")) {
        return SFIT_OK;
    }
    size_t count = 0;
    while (options->overrides && options->overrides[count]) {
        count++;
    }
    const char **overrides =
        (const char **)sfit_allocate(file->hooks, count + 2, sizeof *overrides);
    if (!overrides) {
        return SFIT_FAIL_MEMORY(error);
    }
    char first[48];
    (void)snprintf(first, sizeof first, "timesteps=%s", timesteps ? timesteps : "");
    overrides[0] = first;
    for (size_t at = 0; at < count; at++) {
        overrides[at + 1] = options->overrides[at];
    }
    const sfit_model_options all = {sizeof all, timesteps ? overrides : overrides + 1, file->hooks};
    const sfit_status status = sfit_model_parse(json, strlen(json), &all, model, error);
    sfit_release((const void *)overrides);
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "the model in %s",
                          file->tensors ? file->tensors->file->path : "the weights");
    }
    return status;
}

sfit_status sfit_model_of_weights(const char *path, const sfit_model_options *options,
                                  sfit_model **model, sfit_error *error) {
    if (!path || !model) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_model_of_weights needs a path and a result");
    }
    *model = NULL;
    sfit_model_options known;
    sfit_hooks hooks;
    sfit_versioned_read(&known, sizeof known, options);
    SFIT_TRY(sfit_hooks_read(known.hooks, &hooks, error));
    sfit_weights file = {.hooks = &hooks};
    sfit_status status = sfit_weights_open(&file, path, error);
    status = status == SFIT_OK ? parse_model(&file, &known, model, error) : status;
    sfit_weights_close(&file);
    return status;
}

/* A file that has been found to match a model. */
typedef struct weights {
    const sfit_model *model;
    sfit_load_options options;
    sfit_weights file;
    sfit_match *tensors; /* by the model's index */
    char **classes;
    sfit_split split;
    const sfit_weight *current, *spoilt; /* being read; the first with a value that is not finite */
} weights;

static void log_remark(void *context, sfit_log_level level, const char *line) {
    sfit_log(&((const weights *)context)->model->hooks, level, "%s", line);
}

static void log_difference(void *context, sfit_log_level level, const char *line) {
    sfit_log(&((const weights *)context)->model->hooks, level,
             "the weights are of another model: %s", line);
}

static sfit_status supply(void *context, int64_t first, size_t count, float *values,
                          sfit_error *error) {
    weights *from = context;
    SFIT_TRY(sfit_weight_read(from->current, (uint64_t)first, count, values, error));
    if (!from->spoilt && sfit_require_finite_weights(values, count, NULL) != SFIT_OK) {
        from->spoilt = from->current;
    }
    return SFIT_OK;
}

static sfit_status read_tensors(sfit_net *net, weights *from, sfit_error *error) {
    for (size_t at = 0; at < from->model->tensor_count; at++) {
        const sfit_tensor_part part = {(int32_t)at, SFIT_NONE};
        from->current = from->tensors[at].is_misshapen ? NULL : from->tensors[at].weight;
        SFIT_TRY(from->current ? sfit_net_fill(net, part, supply, from, error) : SFIT_OK);
    }
    if (from->spoilt) { /* the loss need not show it: a neuron that is fed NaN stays silent */
        sfit_error line;
        sfit_error_set(&line, "\"%s\" has values that are not finite", from->spoilt->stored.name);
        from->options.remark(from->options.context, SFIT_LOG_WARNING, line.message);
    }
    return SFIT_OK;
}

/* The file's class names are then not those of the net's outputs. */
static bool has_new_head(const weights *opened) {
    for (size_t at = opened->model->layer_count; at-- > 0;) {
        const sfit_layer *layer = &opened->model->layers[at];
        if (sfit_layer_is_weighted(layer)) {
            return opened->tensors[layer->tensors[SFIT_ROLE_WEIGHT]].is_misshapen;
        }
    }
    return false;
}

static sfit_status match_file(weights *opened, sfit_error *error) {
    const sfit_model *model = opened->model;
    opened->tensors =
        sfit_allocate(&model->hooks, model->tensor_count + 1, sizeof *opened->tensors);
    if (!opened->tensors) {
        return SFIT_FAIL_MEMORY(error);
    }
    SFIT_TRY(sfit_match_state_dict(model, &opened->file, &opened->options, opened->tensors, error));
    const char *classes =
        has_new_head(opened) ? NULL : sfit_weights_metadata(&opened->file, CLASSES_KEY);
    const char *split = sfit_weights_metadata(&opened->file, SPLIT_KEY);
    SFIT_TRY(classes ? decode_classes(model, classes, &opened->classes, error) : SFIT_OK);
    return split ? decode_split(split, &opened->split, error) : SFIT_OK;
}

/* A model that cannot be read, such as a later release's, does not keep its weights out. */
static sfit_status log_differences(const sfit_plan *plan, weights *opened, sfit_error *error) {
    const sfit_model_options options = SFIT_INIT(sfit_model_options);
    sfit_model *earlier = NULL;
    sfit_status status = parse_model(&opened->file, &options, &earlier, error);
    if (earlier) {
        status = sfit_model_compare(earlier, opened->model,
                                    plan->target.streaming ? 0 : plan->info.timesteps,
                                    log_difference, opened, error);
    }
    sfit_model_destroy(earlier);
    return status == SFIT_NO_MEMORY ? status : SFIT_OK;
}

static sfit_status open_matching(const sfit_plan *plan, const char *path, weights *opened,
                                 sfit_error *error) {
    SFIT_TRY(sfit_weights_open(&opened->file, path, error));
    const bool is_logged = opened->model->hooks.log && opened->options.remark == log_remark;
    SFIT_TRY(is_logged ? log_differences(plan, opened, error) : SFIT_OK);
    const sfit_status status = match_file(opened, error);
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "%s", path);
        return status;
    }
    for (size_t at = 0; at < opened->model->tensor_count; at++) {
        const sfit_weight *weight = opened->tensors[at].weight;
        SFIT_TRY(weight ? sfit_weight_verify(weight, error) : SFIT_OK);
    }
    return SFIT_OK;
}

/* Nothing in the net changes until the whole file has been found to match. */
sfit_status sfit_net_load_with(sfit_net *net, const char *path, const sfit_load_options *options,
                               sfit_error *error) {
    const sfit_model *model = net->plan->target.model;
    weights opened = {.model = model, .file = {.hooks = &model->hooks}};
    sfit_versioned_read(&opened.options, sizeof opened.options, options);
    if (!opened.options.remark) {
        opened.options.remark = log_remark;
        opened.options.context = &opened;
    }
    SFIT_TRY(sfit_net_require_idle(net, error));
    sfit_world_await_files(net->world, true);
    sfit_status status = open_matching(net->plan, path, &opened, error);
    status = sfit_world_settle(net->world, status, "opening the weights", error);
    if (status == SFIT_OK) {
        status = read_tensors(net, &opened, error);
    }
    sfit_weights_close(&opened.file);
    sfit_world_await_files(net->world, false);
    sfit_release(opened.tensors);
    if (status != SFIT_OK) {
        sfit_class_names_free(opened.classes);
        return status;
    }
    sfit_class_names_free(net->classes);
    net->classes = opened.classes;
    net->split = opened.split;
    sfit_log(sfit_net_hooks(net), SFIT_LOG_INFO, "loaded the weights in %s", path);
    return SFIT_OK;
}

sfit_status sfit_net_load(sfit_net *net, const char *path, bool partial, sfit_error *error) {
    const sfit_load_options options = {.struct_size = sizeof options, .partial = partial};
    return sfit_net_load_with(net, path, &options, error);
}
