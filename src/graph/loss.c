/* The "loss" section. */
#include "base/error.h"
#include "base/suggestion.h"
#include "graph/patterns.h"
#include "graph/reader.h"

#include <stdlib.h>
#include <string.h>

typedef enum loss_name {
    CROSS_ENTROPY,
    MSE,
    TET,
    CE_RATE, /* from here on they are snnTorch's */
    CE_COUNT,
    CE_MAX_MEMBRANE,
    MSE_COUNT,
    MSE_MEMBRANE,
    LOSS_NAMES
} loss_name;

static const char *const NAMES[LOSS_NAMES + 1] = {
    [CROSS_ENTROPY] = "cross_entropy",
    [MSE] = "mse",
    [TET] = "tet",
    [CE_RATE] = "ce_rate_loss",
    [CE_COUNT] = "ce_count_loss",
    [CE_MAX_MEMBRANE] = "ce_max_membrane_loss",
    [MSE_COUNT] = "mse_count_loss",
    [MSE_MEMBRANE] = "mse_membrane_loss",
};

/* Only the first two let the file choose another `over_time`. */
static const sfit_loss_spec STARTS[LOSS_NAMES] = {
    [CROSS_ENTROPY] = {.type = SFIT_CROSS_ENTROPY, .over_time = SFIT_OVER_MEAN},
    [MSE] = {.type = SFIT_MSE, .over_time = SFIT_OVER_MEAN},
    [TET] = {.type = SFIT_CROSS_ENTROPY, .over_time = SFIT_OVER_EACH},
    [CE_RATE] = {.type = SFIT_CROSS_ENTROPY, .over_time = SFIT_OVER_EACH},
    [CE_COUNT] = {.type = SFIT_CROSS_ENTROPY, .over_time = SFIT_OVER_SUM},
    [CE_MAX_MEMBRANE] = {.type = SFIT_CROSS_ENTROPY,
                         .over_time = SFIT_OVER_MAX,
                         .on_membrane = true},
    [MSE_COUNT] = {.type = SFIT_MSE, .over_time = SFIT_OVER_SUM},
    [MSE_MEMBRANE] = {.type = SFIT_MSE, .over_time = SFIT_OVER_EACH, .on_membrane = true},
};

const char *const sfit_over_time_names[] = {
    [SFIT_OVER_LAST] = "last", [SFIT_OVER_MEAN] = "mean", [SFIT_OVER_SUM] = "sum",
    [SFIT_OVER_MAX] = "max",   [SFIT_OVER_EACH] = "each", NULL};

static const sfit_layer *last_layer(const sfit_model *model) {
    return &model->layers[model->layer_count - 1];
}

static bool ends_with_membrane(const sfit_model *model) {
    return sfit_layer_has_membrane(last_layer(model));
}

static bool is_given(sfit_fields *fields, const char *key) {
    const json_t *value = sfit_field(fields, key);
    return value && !json_is_null(value);
}

/* ---- The keys of each type ----------------------------------------------------------------- */

static void read_common(sfit_fields *fields, loss_name name, sfit_model *model) {
    static const char *const targets[] = {"data", "input", NULL};
    static const char *const values[] = {"output", "membrane", NULL};
    sfit_loss_spec *loss = &model->loss;
    loss->type = STARTS[name].type;
    loss->needs_labels = loss->counts_samples = name >= CE_RATE;
    loss->targets_input = sfit_field_choice(fields, "target", targets) == 1;
    if (loss->targets_input && loss->needs_labels) {
        sfit_field_reject(fields, "target", "\"data\", since this type needs labels");
    }
    loss->on_membrane = sfit_field(fields, "on")
                            ? sfit_field_choice(fields, "on", values) == 1
                            : STARTS[name].on_membrane && ends_with_membrane(model);
    const sfit_over_time chosen = sfit_field_choice(fields, "over_time", sfit_over_time_names);
    loss->over_time =
        name <= MSE && sfit_field(fields, "over_time") ? chosen : STARTS[name].over_time;
    loss->label_smoothing =
        (float)sfit_field_number(fields, "label_smoothing", SFIT_ZERO_TO_ONE, 0);
    if (loss->type == SFIT_MSE && loss->label_smoothing > 0) {
        sfit_field_reject(fields, "label_smoothing", "0 unless the type is cross_entropy");
    }
}

static void read_population(sfit_fields *fields, sfit_model *model) {
    const int32_t outputs = last_layer(model)->output.channels;
    if (sfit_field_bool(fields, "population_code", sfit_field(fields, "num_classes") != NULL)) {
        sfit_field_require(fields, "num_classes");
        const int32_t classes = sfit_field_int(fields, "num_classes", 1, INT32_MAX, outputs);
        sfit_error expected;
        sfit_error_set(&expected, "a divisor of the last layer's %d outputs", outputs);
        if (outputs % classes != 0) {
            sfit_field_reject(fields, "num_classes", expected.message);
        }
        model->loss.variant.population = outputs / classes;
    } else if (is_given(fields, "num_classes") &&
               !json_is_false(sfit_field(fields, "num_classes"))) {
        sfit_field_reject(fields, "population_code", "true if there is a \"num_classes\"");
    }
}

/* snnTorch raises every target to the lower level, and only to one above 0. */
static void read_levels(sfit_fields *fields, const char *on, const char *off, sfit_bounds range,
                        sfit_loss_variant *variant) {
    variant->has_levels = true;
    variant->on = sfit_field_number(fields, on, range, 1);
    variant->off = sfit_field_number(fields, off, range, 0);
    if (variant->off > variant->on) {
        sfit_field_reject(fields, off, "no more than that of the correct class");
    }
}

static void read_variant(sfit_fields *fields, loss_name name, sfit_model *model) {
    sfit_loss_variant *variant = &model->loss.variant;
    if (name == CE_COUNT || name == MSE_COUNT) {
        read_population(fields, model);
    }
    if (name == TET) {
        variant->pull = sfit_field_number(fields, "lamb", SFIT_ZERO_TO_ONE, 1e-3);
        variant->pull_to = sfit_field_number(fields, "means", SFIT_ANY_NUMBER, 1);
    } else if (name == MSE_COUNT) {
        variant->counts = true;
        read_levels(fields, "correct_rate", "incorrect_rate", SFIT_ZERO_TO_ONE, variant);
    } else if (name == MSE_MEMBRANE) {
        read_levels(fields, "on_target", "off_target", SFIT_NOT_NEGATIVE, variant);
    }
    if ((name == CROSS_ENTROPY || name == TET) && is_given(fields, "ignore_index")) {
        variant->ignores = true;
        variant->ignore_index =
            sfit_field_int(fields, "ignore_index", -SFIT_MASK_COLOUR, SFIT_MASK_COLOUR - 1, 0);
    }
}

static sfit_status read_class_weights(sfit_model *model, const json_t *list, sfit_error *error) {
    const size_t classes = (size_t)sfit_class_count(model);
    if (json_array_size(list) != classes) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"weight\" must be a list of %zu numbers, one for each class that the "
                         "model has an output for, not %s",
                         classes, sfit_json_show(list).text);
    }
    model->class_weights = sfit_allocate(&model->hooks, classes, sizeof *model->class_weights);
    if (!model->class_weights) {
        return SFIT_FAIL_MEMORY(error);
    }
    bool any = false;
    for (size_t at = 0; at < classes; at++) {
        double weight = 0;
        if (!sfit_json_number(json_array_get(list, at), SFIT_NOT_NEGATIVE, &weight)) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "\"weight\" has %s for class %zu; it must be a number of at least 0",
                             sfit_json_show(json_array_get(list, at)).text, at);
        }
        model->class_weights[at] = (float)weight;
        any |= model->class_weights[at] > 0;
    }
    return any ? SFIT_OK
               : SFIT_FAIL(error, SFIT_INVALID, "\"weight\" is 0 for every class; raise one");
}

/* A whole number, "#rrggbb" or [red, green, blue]. */
static bool read_mask_value(const json_t *given, int32_t *value) {
    const char *text = json_string_value(given);
    int32_t rgb[3] = {0};
    bool is_colour = json_array_size(given) == 3;
    for (size_t at = 0; is_colour && at < 3; at++) {
        is_colour = sfit_json_int(json_array_get(given, at), 0, UINT8_MAX, &rgb[at]);
    }
    if (text && text[0] == '#' && strspn(text + 1, "0123456789abcdefABCDEF") == 6 && !text[7]) {
        const int32_t all = (int32_t)strtol(text + 1, NULL, 16);
        *value = sfit_mask_colour(all / 65536, all / 256 % 256, all % 256);
        return true;
    }
    *value = sfit_mask_colour(rgb[0], rgb[1], rgb[2]);
    return is_colour || sfit_json_int(given, -SFIT_MASK_COLOUR, SFIT_MASK_COLOUR - 1, value);
}

static sfit_status read_mask_values(sfit_model *model, const json_t *list, sfit_error *error) {
    const int32_t classes = sfit_class_count(model);
    const sfit_loss_variant *variant = &model->loss.variant;
    if (json_array_size(list) != (size_t)classes) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"mask_values\" must be a list of %d values, one for each channel of the "
                         "last layer, not %s",
                         classes, sfit_json_show(list).text);
    }
    if (variant->ignores && variant->ignore_index >= 0 && variant->ignore_index < classes) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "with \"mask_values\", \"ignore_index\" stands for the values that are "
                         "not listed, so it cannot be a class; make it -1");
    }
    int32_t *values = sfit_allocate(&model->hooks, (size_t)classes, sizeof *values);
    model->mask_values = values;
    for (int32_t at = 0; values && at < classes; at++) {
        bool is_valid = read_mask_value(json_array_get(list, (size_t)at), &values[at]);
        for (int32_t other = 0; other < at; other++) {
            is_valid &= values[other] != values[at];
        }
        if (!is_valid) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "\"mask_values\" has %s for class %d; each must have its own whole "
                             "number, or colour such as \"#800000\" or [128, 0, 0]",
                             sfit_json_show(json_array_get(list, (size_t)at)).text, at);
        }
    }
    return values ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

/* ---- The penalty on firing rates ----------------------------------------------------------- */

static sfit_status choose_penalized(sfit_model *model, const char *pattern, sfit_error *error) {
    sfit_suggestion nearest = {.wanted = pattern};
    bool any = false;
    for (size_t at = 0; at < model->layer_count; at++) {
        const sfit_layer *layer = &model->layers[at];
        if (layer->spikes && sfit_pattern_takes(pattern, layer->name)) {
            any = model->penalized[at] = true;
        } else if (layer->spikes) {
            sfit_suggestion_offer(&nearest, layer->name);
        }
    }
    return any ? SFIT_OK
               : SFIT_FAIL(error, SFIT_INVALID, "no layer that spikes matches \"%.200s\"%s",
                           pattern, sfit_suggestion_ask(&nearest, "").text);
}

static sfit_status read_penalty(sfit_model *model, json_t *section, sfit_error *error) {
    sfit_fields fields = sfit_fields_of(section, error);
    sfit_field_require(&fields, "weight");
    model->penalty.weight = sfit_field_number(&fields, "weight", SFIT_NOT_NEGATIVE, 0);
    if (is_given(&fields, "target")) {
        model->penalty.has_target = true;
        model->penalty.target = sfit_field_number(&fields, "target", SFIT_ZERO_TO_ONE, 0);
    }
    const json_t *layers = sfit_field_patterns(&fields, "layers");
    SFIT_TRY(sfit_fields_finish(&fields));
    model->penalized = sfit_allocate(&model->hooks, model->layer_count, sizeof *model->penalized);
    if (!model->penalized) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (size_t at = 0; sfit_pattern_at(layers, at); at++) {
        SFIT_TRY(choose_penalized(model, sfit_pattern_at(layers, at), error));
    }
    return layers ? SFIT_OK : choose_penalized(model, "*", error);
}

/* ---- The whole ----------------------------------------------------------------------------- */

static sfit_status check_input_as_target(const sfit_model *model, sfit_error *error) {
    const sfit_layer *last = last_layer(model);
    if (!sfit_frames_equal(last->output, model->input.frame)) {
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "\"target\" is the input, of shape %s, but the last layer, \"%s\", gives %s",
            sfit_frame_format(model->input.frame).text, last->name,
            sfit_frame_format(last->output).text);
    }
    if (model->input.encoding == SFIT_ENCODING_SEQUENCE &&
        model->loss.over_time != SFIT_OVER_EACH) {
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "\"target\" is the input, which differs at each step, so \"over_time\" must "
            "be \"each\"");
    }
    return SFIT_OK;
}

static sfit_status check_last_layer(const sfit_model *model, loss_name name, sfit_error *error) {
    const sfit_layer *last = last_layer(model);
    if (model->loss.on_membrane && !ends_with_membrane(model)) {
        const bool lacks_key = last->equations && last->spikes;
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"on\" is \"membrane\", but the last layer, \"%s\" (%s), has none; %s or "
                         "use \"output\"",
                         last->name, last->type,
                         lacks_key ? "give it a \"membrane\" expression" : "end with a neuron");
    }
    if (model->loss.needs_labels && !last->output.flat) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s needs a flat output, but the last layer, \"%s\", gives %s; end with "
                         "flatten, or use cross_entropy or mse",
                         NAMES[name], last->name, sfit_frame_format(last->output).text);
    }
    if (model->loss.variant.ignores && !sfit_takes_masks(model)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"ignore_index\" is for masks, which give each pixel of the output a "
                         "class; remove it and, to pass over a class, give that a \"weight\" of 0");
    }
    return model->loss.targets_input ? check_input_as_target(model, error) : SFIT_OK;
}

sfit_status sfit_read_loss(sfit_model *model, json_t *section, sfit_error *error) {
    sfit_fields fields = sfit_fields_of(section, error);
    const loss_name name = sfit_field_choice(&fields, "type", NAMES);
    SFIT_TRY(fields.status);
    read_common(&fields, name, model);
    read_variant(&fields, name, model);
    const bool is_weighted = model->loss.type == SFIT_CROSS_ENTROPY && is_given(&fields, "weight");
    const bool has_code = sfit_takes_masks(model) && is_given(&fields, "mask_values");
    const bool is_penalized = is_given(&fields, "firing_rate");
    SFIT_TRY(sfit_fields_finish(&fields));
    SFIT_TRY(check_last_layer(model, name, error));
    SFIT_TRY(is_weighted ? read_class_weights(model, sfit_field(&fields, "weight"), error)
                         : SFIT_OK);
    SFIT_TRY(has_code ? read_mask_values(model, sfit_field(&fields, "mask_values"), error)
                      : SFIT_OK);
    const sfit_status status =
        is_penalized ? read_penalty(model, sfit_field(&fields, "firing_rate"), error) : SFIT_OK;
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "firing_rate");
    }
    return status;
}
