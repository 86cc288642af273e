/* How two models differ, by the keys of their files. A layer or section that was read to the same
 * bytes is the same, however it is spelled; only the others have their keys compared. */
#include "base/error.h"
#include "graph/reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define MOST_NAMED 8

typedef struct comparison {
    sfit_remark_callback remark;
    void *context;
    size_t count;
} comparison;

static void report(comparison *self, const char *key, const char *before, const char *now) {
    sfit_error line;
    sfit_error_set(&line, "%s was %s, and is %s now", key, before, now);
    if (++self->count <= MOST_NAMED) {
        self->remark(self->context, SFIT_LOG_WARNING, line.message);
    }
}

static void compare_counts(comparison *self, const char *key, int64_t before, int64_t now) {
    char texts[2][24];
    (void)snprintf(texts[0], sizeof texts[0], "%" PRId64, before);
    (void)snprintf(texts[1], sizeof texts[1], "%" PRId64, now);
    if (before != now) {
        report(self, key, texts[0], texts[1]);
    }
}

/* Like `frozen`, this only keeps training from changing the layer. */
static bool freezes_statistics(const char *key, const json_t *now) {
    const char *word = json_string_value(now);
    return word && strcmp(key, "statistics") == 0 && strcasecmp(word, "running") == 0;
}

static void compare_key(comparison *self, const char *path, const char *key, const json_t *before,
                        const json_t *now) {
    const bool computes_nothing = strcmp(key, "name") == 0 || strcmp(key, "frozen") == 0 ||
                                  strcmp(key, "surrogate") == 0 || strcmp(key, "dtype") == 0;
    before = json_object_get(before, key);
    now = json_object_get(now, key);
    if (!computes_nothing && !freezes_statistics(key, now) && !sfit_json_alike(before, now)) {
        sfit_error name;
        sfit_error_set(&name, "%s.%s", path, key);
        report(self, name.message, before ? sfit_json_show(before).text : "the default",
               now ? sfit_json_show(now).text : "the default");
    }
}

static void compare_objects(comparison *self, const char *path, json_t *before, json_t *now) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(before, key, value) {
        compare_key(self, path, key, before, now);
    }
    json_object_foreach(now, key, value) {
        if (!json_object_get(before, key)) {
            compare_key(self, path, key, before, now);
        }
    }
}

/* Padding that differs can only make the keys be compared where they need not be. */
static bool same_bytes(const void *a, const void *b, size_t from, size_t end) {
    return memcmp((const char *)a + from, (const char *)b + from, end - from) == 0;
}

static bool is_same_layer(const sfit_layer *a, const sfit_layer *b) {
    sfit_layer like_a;
    memcpy(&like_a, b, sizeof like_a);
    like_a.frozen = a->frozen;
    if (b->kind == SFIT_LAYER_NEURON) {
        like_a.neuron.surrogate = a->neuron.surrogate;
        like_a.neuron.alpha = a->neuron.alpha;
    }
    return same_bytes(a, &like_a, offsetof(sfit_layer, kind), sizeof like_a);
}

static bool is_same_input(const sfit_input_spec *a, const sfit_input_spec *b) {
    sfit_input_spec like_a;
    memcpy(&like_a, b, sizeof like_a);
    like_a.mean = a->mean;
    like_a.std = a->std;
    const size_t bytes = (size_t)a->frame.channels * sizeof *a->mean;
    return same_bytes(a, &like_a, 0, sizeof like_a) && !a->mean == !b->mean &&
           (!a->mean ||
            (same_bytes(a->mean, b->mean, 0, bytes) && same_bytes(a->std, b->std, 0, bytes)));
}

static void compare_layers(comparison *self, const sfit_model *earlier, const sfit_model *model,
                           const json_t *before, const json_t *now) {
    compare_counts(self, "the number of layers", (int64_t)earlier->layer_count,
                   (int64_t)model->layer_count);
    for (size_t i = 0; i < model->layer_count && i < earlier->layer_count; i++) {
        const sfit_layer *a = &earlier->layers[i];
        const sfit_layer *b = &model->layers[i];
        sfit_error path;
        sfit_error_set(&path, "layers.%s", b->name);
        if (strcmp(a->type, b->type) != 0) {
            compare_key(self, path.message, "type", json_array_get(before, i),
                        json_array_get(now, i));
            if (earlier->layer_count != model->layer_count) {
                return; /* the layers after it no longer pair up */
            }
        } else if (!is_same_layer(a, b)) {
            compare_objects(self, path.message, json_array_get(before, i), json_array_get(now, i));
        }
    }
}

static void compare(comparison *self, const sfit_model *earlier, const sfit_model *model,
                    const json_t *before, const json_t *now) {
    if (!is_same_input(&earlier->input, &model->input)) {
        compare_objects(self, "input", json_object_get(before, "input"),
                        json_object_get(now, "input"));
    }
    compare_layers(self, earlier, model, json_object_get(before, "layers"),
                   json_object_get(now, "layers"));
    if (!same_bytes(&earlier->loss, &model->loss, 0, sizeof model->loss)) {
        compare_objects(self, "loss", json_object_get(before, "loss"),
                        json_object_get(now, "loss"));
    }
    if (self->count > MOST_NAMED) {
        sfit_error line;
        sfit_error_set(&line, "%zu more keys differ", self->count - MOST_NAMED);
        self->remark(self->context, SFIT_LOG_WARNING, line.message);
    }
}

sfit_status sfit_model_compare(const sfit_model *earlier, const sfit_model *model,
                               int64_t timesteps, sfit_remark_callback remark, void *context,
                               sfit_error *error) {
    if (!earlier || !model || !remark) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_model_compare needs two models and a callback");
    }
    comparison self = {remark, context, 0};
    compare_counts(&self, "timesteps", earlier->timesteps,
                   timesteps > 0 ? timesteps : model->timesteps);
    if (strcmp(earlier->json, model->json) == 0) {
        return SFIT_OK;
    }
    json_t *before = json_loads(earlier->json, 0, NULL);
    json_t *now = json_loads(model->json, 0, NULL);
    const bool are_parsed = before && now;
    if (are_parsed) {
        compare(&self, earlier, model, before, now);
    }
    json_decref(before);
    json_decref(now);
    return are_parsed ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
