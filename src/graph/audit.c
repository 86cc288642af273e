/* Settings that are valid but do nothing where they stand. Released model files must go on
 * opening, so these are warnings. A key that only spells out its default asks for nothing. */
#include "base/error.h"
#include "graph/patterns.h"
#include "graph/reader.h"

#include <stdio.h>
#include <string.h>

typedef struct place {
    const sfit_model *model;
    int64_t timesteps;
    const sfit_layer *layer; /* for a layer's key */
    bool follows_training;   /* the layer, or one that it depends on, is trained */
    const json_t *object, *value;
} place;

static bool always(const place *at) {
    (void)at;
    return true;
}

static bool has_one_step(const place *at) {
    return at->timesteps == 1;
}

static bool is_overruled(const place *at) {
    sfit_fields fields = sfit_fields_of((json_t *)at->object, NULL);
    return sfit_field_choice(&fields, "over_time", sfit_over_time_names) !=
           (int)at->model->loss.over_time;
}

static bool has_no_decay(const place *at) {
    bool none = at->model->optimizer.weight_decay == 0;
    for (size_t i = 0; i < at->model->tensor_count; i++) {
        none &= at->model->tensors[i].weight_decay == 0;
    }
    return none;
}

static bool has_untrained_group(const place *at) {
    bool any = false;
    for (size_t group = 0; group < json_array_size(at->value); group++) {
        const json_t *patterns = json_object_get(json_array_get(at->value, group), "params");
        bool trains = false;
        for (size_t i = 0; !trains && i < at->model->tensor_count; i++) {
            const sfit_model_tensor_spec *tensor = &at->model->tensors[i];
            trains = tensor->trained && sfit_patterns_take(patterns, tensor->name);
        }
        any |= !trains;
    }
    return any;
}

static bool is_frozen_by_halves(const place *at) {
    return sfit_takes_batch_statistics(at->layer) && !json_object_get(at->object, "statistics");
}

static bool spans_all_steps(const place *at) {
    return at->model->truncate >= at->timesteps;
}

static bool has_no_neuron(const place *at) {
    bool none = !spans_all_steps(at);
    for (size_t i = 0; i < at->model->layer_count; i++) {
        none &= sfit_layer_states(&at->model->layers[i]) == 0;
    }
    return none;
}

static bool has_no_momentum(const place *at) {
    return at->model->optimizer.momentum == 0;
}

static bool has_no_durations(const place *at) {
    const sfit_rate_schedule *schedule = &at->model->schedule;
    return schedule->warmup == 0 && schedule->length == 0 && schedule->step_size == 0;
}

static bool has_one_column(const place *at) {
    return at->model->input.frame.width == 1;
}

static bool has_no_parameters(const place *at) {
    return !sfit_layer_has_parameters(at->layer);
}

static bool is_frozen(const place *at) {
    return at->layer->frozen;
}

static bool has_no_gaps(const place *at) {
    return (at->layer->kind == SFIT_LAYER_CONV || at->layer->kind == SFIT_LAYER_TRANSPOSED) &&
           at->layer->conv.gaps[0] == 0 && at->layer->conv.gaps[1] == 0;
}

static bool keeps_statistics(const place *at) {
    return at->layer->norm.running;
}

static bool drops_nothing(const place *at) {
    return at->layer->dropout.p == 0;
}

static bool is_no_decay(const place *at) {
    return json_number_value(at->value) < 0 || json_number_value(at->value) > 1;
}

static bool never_resets(const place *at) {
    return !at->layer->neuron.subtracts && at->layer->neuron.hard_reset == 0;
}

static bool only_integrates(const place *at) {
    const sfit_model *model = at->model;
    const bool has_own_outputs = model->output_count > 1 || !model->outputs[0].membrane;
    return at->layer == &model->layers[model->layer_count - 1] && model->loss.on_membrane &&
           !has_own_outputs && never_resets(at);
}

static bool precedes_training(const place *at) {
    return !at->follows_training;
}

#define LAYERS "layers"
#define PYTORCHS "only chooses among PyTorch's ways to compute the same thing"
#define UNREAD "has no effect, since the loss reads the membrane and the neuron never resets"
#define FROZEN "has no effect, since the layer is frozen"
#define CLAMPED "is outside 0 to 1, and is clamped to that range"

typedef struct rule {
    const char *section, *key; /* "" is the top of the file */
    const char *neutral;       /* the default, as JSON; NULL if there is none */
    bool (*applies)(const place *at);
    const char *verdict;
} rule;

static const rule rules[] = {
    {"", "truncate", "null", spans_all_steps,
     "has no effect, since it is not less than the timesteps"},
    {"", "truncate", "null", has_no_neuron, "has no effect, since the model has no neuron"},
    {"", "outputs", NULL, always,
     "is for a program that brings its own loss; the model's loss reads the last layer"},
    {"loss", "over_time", "\"mean\"", has_one_step, "has no effect with one timestep"},
    {"loss", "over_time", NULL, is_overruled,
     "has no effect, since this type of loss has its own way over time"},
    {"optimizer", "no_decay", "false", has_no_decay, "has no effect without a weight_decay"},
    {"optimizer", "groups", NULL, has_untrained_group,
     "has a group with no effect, since it matches only frozen tensors or running statistics"},
    {"optimizer", "dampening", "0", has_no_momentum, "has no effect without momentum"},
    {"optimizer", "foreach", "false", always, PYTORCHS},
    {"optimizer", "fused", "false", always, PYTORCHS},
    {"optimizer", "capturable", "false", always, PYTORCHS},
    {"schedule", "unit", "\"epoch\"", has_no_durations,
     "has no effect without a warmup, length or step_size"},
    {"augment", "flip", "false", has_one_column, "has no effect on an input one pixel wide"},
    {LAYERS, "frozen", "false", has_no_parameters,
     "has no effect, since the layer has no parameters; it does not freeze the layers before it"},
    {LAYERS, "frozen", "false", is_frozen_by_halves,
     "holds the norm's weight and bias, but its statistics still follow the batches; to keep them "
     "too, add \"statistics\": \"running\""},
    {LAYERS, "inplace", "false", always, PYTORCHS},
    {LAYERS, "dilation", "1", has_no_gaps, "has no effect along an axis with a kernel_size of 1"},
    {LAYERS, "momentum", "0.1", keeps_statistics,
     "has no effect, since \"running\" statistics never move"},
    {LAYERS, "mask", "\"per_step\"", drops_nothing, "has no effect, since p is 0"},
    {LAYERS, "beta", NULL, is_no_decay, CLAMPED},
    {LAYERS, "alpha", NULL, is_no_decay, CLAMPED},
    {LAYERS, "learn_beta", "false", is_frozen, FROZEN},
    {LAYERS, "learn_alpha", "false", is_frozen, FROZEN},
    {LAYERS, "learn_threshold", "false", is_frozen, FROZEN},
    {LAYERS, "learn_threshold", "false", only_integrates, UNREAD},
    {LAYERS, "threshold", "1", only_integrates, UNREAD},
    {LAYERS, "reset_delay", "true", never_resets, "has no effect, since the neuron never resets"},
    {LAYERS, "surrogate", "{\"type\": \"atan\", \"alpha\": 2}", precedes_training,
     "has no effect, since no layer before it is trained"},
};

static bool is_idle(const rule *r, const json_t *neutral, place *at) {
    at->value = json_object_get(at->object, r->key);
    return at->value && !json_is_null(at->value) && !sfit_json_alike(at->value, neutral) &&
           r->applies(at);
}

/* Returns false if the rule has nothing to say. A rule about layers names the first. */
static bool judge(const rule *r, const json_t *root, const bool *follows_training, place at,
                  sfit_error *line) {
    json_t *neutral = r->neutral ? json_loads(r->neutral, JSON_DECODE_ANY, NULL) : NULL;
    const json_t *section = *r->section ? json_object_get(root, r->section) : root;
    const char *first = NULL;
    size_t count = 0;
    if (strcmp(r->section, LAYERS) != 0) {
        at.object = section;
        count = is_idle(r, neutral, &at);
    }
    for (size_t i = 0; i < json_array_size(section); i++) {
        at.layer = &at.model->layers[i];
        at.follows_training = follows_training[i];
        at.object = json_array_get(section, i);
        if (is_idle(r, neutral, &at) && count++ == 0) {
            first = at.layer->name;
        }
    }
    json_decref(neutral);
    char more[64] = "";
    if (count > 1) {
        (void)snprintf(more, sizeof more, " (and so in %zu more)", count - 1);
    }
    sfit_error_set(line, "%s%s%s%s%s %s%s", r->section, *r->section ? "." : "", first ? first : "",
                   first ? "." : "", r->key, r->verdict, more);
    return count > 0;
}

static void find_what_follows_training(const sfit_model *model, bool *follows) {
    for (size_t i = 0; i < model->layer_count; i++) {
        const sfit_layer *layer = &model->layers[i];
        follows[i] = sfit_layer_is_trained(layer);
        for (int32_t input = 0; input < layer->input_count; input++) {
            follows[i] |=
                layer->inputs[input] != SFIT_NETWORK_INPUT && follows[layer->inputs[input]];
        }
    }
}

sfit_status sfit_model_audit(const sfit_model *model, int64_t timesteps,
                             sfit_remark_callback remark, void *context, sfit_error *error) {
    if (!model || !remark) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_model_audit needs a model and a callback");
    }
    json_t *root = json_loads(model->json, 0, NULL);
    if (!root) {
        return SFIT_FAIL_MEMORY(error);
    }
    bool follows_training[SFIT_MAX_LAYERS] = {false};
    find_what_follows_training(model, follows_training);
    const place at = {.model = model, .timesteps = timesteps > 0 ? timesteps : model->timesteps};
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        sfit_error line;
        if (judge(&rules[i], root, follows_training, at, &line)) {
            remark(context, SFIT_LOG_WARNING, line.message);
        }
    }
    json_decref(root);
    if (model->loss.type == SFIT_CROSS_ENTROPY &&
        model->layers[model->layer_count - 1].output.channels == 1) {
        remark(context, SFIT_LOG_WARNING,
               "loss.type is cross_entropy, which is always 0 for one output; give the last layer "
               "an output for each class, or use mse");
    }
    return SFIT_OK;
}
