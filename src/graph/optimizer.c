/* The "optimizer" section. */
#include "base/error.h"
#include "base/suggestion.h"
#include "graph/patterns.h"
#include "graph/reader.h"

#include <string.h>

#define MOST_ACCUMULATED 65536
#define UNCLAIMED (-1.0) /* as a tensor's `lr_factor`: no group has taken it yet */

static void read_sgd(sfit_fields *fields, sfit_optimizer *optimizer) {
    optimizer->momentum = sfit_field_number(fields, "momentum", SFIT_NOT_NEGATIVE, 0);
    optimizer->dampening = sfit_field_number(fields, "dampening", SFIT_ANY_NUMBER, 0);
    optimizer->nesterov = sfit_field_bool(fields, "nesterov", false);
    if (optimizer->nesterov && (optimizer->momentum == 0 || optimizer->dampening != 0)) {
        sfit_field_reject(fields, "nesterov", "false unless there is momentum and no dampening");
    }
}

static void read_adam(sfit_fields *fields, sfit_optimizer *optimizer) {
    optimizer->beta1 = 0.9;
    optimizer->beta2 = 0.999;
    const json_t *betas = sfit_field(fields, "betas");
    if (betas && !(json_array_size(betas) == 2 &&
                   sfit_json_number(json_array_get(betas, 0), SFIT_BELOW_ONE, &optimizer->beta1) &&
                   sfit_json_number(json_array_get(betas, 1), SFIT_BELOW_ONE, &optimizer->beta2))) {
        sfit_field_reject(fields, "betas", "two numbers of at least 0 and below 1");
    }
    optimizer->eps = sfit_field_number(fields, "eps", SFIT_NOT_NEGATIVE, 1e-8);
    optimizer->amsgrad = sfit_field_bool(fields, "amsgrad", false);
    if (optimizer->type == SFIT_ADAM && sfit_field_bool(fields, "decoupled_weight_decay", false)) {
        optimizer->type = SFIT_ADAMW;
    }
    (void)sfit_field(fields, "capturable");
}

/* A pattern that takes nothing is a mistake, which would otherwise only show in the results. */
static sfit_status check_pattern(const sfit_model *model, const char *pattern, sfit_error *error) {
    sfit_suggestion nearest = {.wanted = pattern};
    bool matches = false;
    for (size_t at = 0; at < model->tensor_count; at++) {
        const sfit_model_tensor_spec *tensor = &model->tensors[at];
        if (!sfit_pattern_takes(pattern, tensor->name)) {
            sfit_suggestion_offer(&nearest, tensor->name);
        } else if (tensor->lr_factor == UNCLAIMED) {
            return SFIT_OK;
        } else {
            matches = true;
        }
    }
    if (matches) {
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "all that \"%.200s\" matches is in earlier groups, and a tensor belongs to "
            "the first that takes it; move this group up",
            pattern);
    }
    for (size_t at = 0; at < model->layer_count; at++) {
        if (sfit_layer_has_parameters(&model->layers[at])) {
            sfit_suggestion_offer(&nearest, model->layers[at].name);
        }
    }
    return SFIT_FAIL(error, SFIT_INVALID, "no tensor matches \"%.200s\"%s", pattern,
                     sfit_suggestion_ask(&nearest, "; names are like \"<layer>.weight\"").text);
}

static sfit_status read_group(sfit_model *model, json_t *group, sfit_error *error) {
    const sfit_optimizer *optimizer = &model->optimizer;
    sfit_fields fields = sfit_fields_of(group, error);
    sfit_field_require(&fields, "params");
    const json_t *patterns = sfit_field_patterns(&fields, "params");
    const double lr = sfit_field_number(&fields, "lr", SFIT_NOT_NEGATIVE, optimizer->lr);
    const double decay =
        sfit_field_number(&fields, "weight_decay", SFIT_NOT_NEGATIVE, optimizer->weight_decay);
    SFIT_TRY(sfit_fields_finish(&fields));
    if (lr > 0 && optimizer->lr == 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a group's rate keeps its ratio to optimizer.lr, which therefore cannot "
                         "be 0; give the 0 to a last group, of \"params\": \"*\"");
    }
    for (size_t at = 0; sfit_pattern_at(patterns, at); at++) {
        SFIT_TRY(check_pattern(model, sfit_pattern_at(patterns, at), error));
    }
    for (size_t at = 0; at < model->tensor_count; at++) {
        sfit_model_tensor_spec *tensor = &model->tensors[at];
        if (tensor->lr_factor == UNCLAIMED && sfit_patterns_take(patterns, tensor->name)) {
            tensor->lr_factor = lr == optimizer->lr ? 1 : lr / optimizer->lr;
            tensor->weight_decay = decay;
        }
    }
    return SFIT_OK;
}

static sfit_status read_groups(sfit_model *model, const json_t *groups, sfit_error *error) {
    for (size_t at = 0; at < model->tensor_count; at++) {
        model->tensors[at].lr_factor = UNCLAIMED;
        model->tensors[at].weight_decay = model->optimizer.weight_decay;
    }
    for (size_t at = 0; at < json_array_size(groups); at++) {
        const sfit_status status = read_group(model, json_array_get(groups, at), error);
        if (status != SFIT_OK) {
            sfit_error_prefix(error, "group %zu", at);
            return status;
        }
    }
    for (size_t at = 0; at < model->tensor_count; at++) {
        if (model->tensors[at].lr_factor == UNCLAIMED) {
            model->tensors[at].lr_factor = 1;
        }
    }
    return SFIT_OK;
}

/* Biases, norms, and whatever else has at most one axis, such as a neuron's learned decay. */
static void spare_from_decay(sfit_model *model) {
    for (size_t at = 0; at < model->tensor_count; at++) {
        sfit_model_tensor_spec *tensor = &model->tensors[at];
        if (tensor->shape.rank <= 1 || sfit_pattern_takes("*.bias", tensor->name)) {
            tensor->weight_decay = 0;
        }
    }
    for (size_t at = 0; at < model->layer_count; at++) {
        const int32_t weight = model->layers[at].tensors[SFIT_ROLE_WEIGHT];
        if (strstr(model->layers[at].type, "_norm") && weight != SFIT_NO_TENSOR) {
            model->tensors[weight].weight_decay = 0;
        }
    }
}

sfit_status sfit_read_optimizer(sfit_model *model, json_t *section, sfit_error *error) {
    static const char *const names[] = {"adam", "adamw", "sgd", NULL};
    static const sfit_optimizer_type types[] = {SFIT_ADAM, SFIT_ADAMW, SFIT_SGD};
    sfit_optimizer *optimizer = &model->optimizer;
    sfit_fields fields = sfit_fields_of(section, error);
    optimizer->type = types[sfit_field_choice(&fields, "type", names)];
    SFIT_TRY(fields.status);

    optimizer->lr = sfit_field_number(&fields, "lr", SFIT_NOT_NEGATIVE, 1e-3);
    optimizer->weight_decay = sfit_field_number(&fields, "weight_decay", SFIT_NOT_NEGATIVE,
                                                optimizer->type == SFIT_ADAMW ? 1e-2 : 0);
    if (optimizer->type == SFIT_SGD) {
        read_sgd(&fields, optimizer);
    } else {
        read_adam(&fields, optimizer);
    }
    optimizer->maximize = sfit_field_bool(&fields, "maximize", false);
    if (!json_is_null(sfit_field(&fields, "clip_norm"))) {
        optimizer->clip_norm = sfit_field_number(&fields, "clip_norm", SFIT_NOT_NEGATIVE, 0);
    }
    model->accumulate = sfit_field_int(&fields, "accumulate", 1, MOST_ACCUMULATED, 1);
    /* These, like "capturable", choose among PyTorch's implementations of the same update. */
    (void)sfit_field(&fields, "foreach");
    (void)sfit_field(&fields, "fused");
    sfit_field_fixed(&fields, "differentiable", "false");
    const bool spares = sfit_field_bool(&fields, "no_decay", false);
    const json_t *groups = sfit_field(&fields, "groups");
    if (groups && !json_is_array(groups) && !json_is_null(groups)) {
        sfit_field_reject(&fields, "groups", "a list such as [{\"params\": \"fc\", \"lr\": 0.1}]");
    }
    SFIT_TRY(sfit_fields_finish(&fields));
    SFIT_TRY(read_groups(model, groups, error));
    if (spares) {
        spare_from_decay(model);
    }
    return SFIT_OK;
}
