/* A state_dict holds more than weights. snnTorch stores a neuron's settings in it, which are not
 * loaded but must be the model's. */
#include "train/state_dict.h"

#include "base/error.h"
#include "base/hooks.h"
#include "weights/choice.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Findings ------------------------------------------------------------------------------ */

typedef enum finding {
    MISSHAPEN,
    UNREADABLE,
    MISSING,
    SURPLUS,
    CONTRADICTORY,
    FINDINGS
} finding;

/* What all the lists share of an sfit_error, after their headings and a path. */
#define LISTED_BYTES 640

/* The first keys with one finding, and how many there are. */
typedef struct key_list {
    size_t count, shown;
    char text[LISTED_BYTES];
    uint16_t ends[LISTED_BYTES / 4 + 1]; /* the length of the text with that many keys */
} key_list;

static void note(key_list *list, const char *name, const char *detail) {
    if (list->count++ != list->shown) {
        return;
    }
    const size_t used = list->ends[list->shown];
    const size_t room = sizeof list->text - used;
    const int length =
        snprintf(list->text + used, room, "%s\"%s\"%s", used ? ", " : "", name, detail);
    if (length > 0 && (size_t)length < room) {
        list->ends[++list->shown] = (uint16_t)(used + (size_t)length);
    }
}

/* Of the keys that fit in `bytes`. */
static size_t shown_within(const key_list *list, size_t bytes) {
    size_t shown = list->shown;
    while (list->ends[shown] > bytes) {
        shown--;
    }
    return shown;
}

static sfit_status report(const key_list *lists, sfit_error *error) {
    static const char *const headings[FINDINGS] = {
        "misshapen", "of a type that cannot be read (save as dense float32)",
        "missing (partial loading allows that)", "surplus",
        "at odds with a neuron (correct its settings in the model, or its name)"};
    size_t left = 0;
    for (int kind = 0; kind < FINDINGS; kind++) {
        left += lists[kind].count > 0;
    }
    if (left == 0) {
        return SFIT_OK;
    }
    const size_t share = LISTED_BYTES / left;
    sfit_error all = {{0}};
    for (int kind = 0; kind < FINDINGS; kind++) {
        const key_list *list = &lists[kind];
        const size_t shown = shown_within(list, share);
        const size_t used = strlen(all.message);
        if (list->count) {
            (void)snprintf(all.message + used, sizeof all.message - used, "%s%zu %s: %.*s%s",
                           used ? "; " : "", list->count, headings[kind], (int)list->ends[shown],
                           list->text, shown < list->count ? " ..." : "");
        }
    }
    return SFIT_FAIL(
        error, SFIT_INVALID, "its tensors do not match the model's: %s%s", all.message,
        lists[MISSHAPEN].count > 0 && left == 1 ? "; partial loading starts those afresh" : "");
}

/* ---- Keys ---------------------------------------------------------------------------------- */

/* "layer1.0.weight" is the module "layer1.0" and the leaf "weight". */
typedef struct key {
    const sfit_weight *weight;
    const sfit_stored_tensor *stored; /* the weight's */
    char *owned;
    const char *module, *leaf;
} key;

typedef struct matcher {
    const sfit_model *model;
    const sfit_weights *file;
    const sfit_load_options *options;
    sfit_tensor_choice choice;
    json_t *source; /* the model file */
    key *keys;
    size_t count;
    key_list lists[FINDINGS];
    key_list unloaded, unused; /* the model's tensors and the file's, where that is allowed */
} matcher;

static int32_t tensor_named(const sfit_model *model, const char *name) {
    for (size_t at = 0; at < model->tensor_count; at++) {
        if (strcmp(model->tensors[at].name, name) == 0) {
            return (int32_t)at;
        }
    }
    return SFIT_NO_TENSOR;
}

static sfit_status read_keys(matcher *self, sfit_error *error) {
    const sfit_hooks *hooks = &self->model->hooks;
    SFIT_TRY(
        sfit_weights_choose(self->file, self->model, self->options->key, &self->choice, error));
    self->keys = sfit_allocate(hooks, self->file->count + 1, sizeof *self->keys);
    for (size_t at = 0; self->keys && at < self->file->count; at++) {
        const sfit_weight *weight = &self->file->tensors[at];
        if (!self->choice.names[at]) {
            note(&self->unused, weight->stored.name, "");
            continue;
        }
        char *name = sfit_text(hooks, "%s", self->choice.names[at]);
        if (!name) {
            return SFIT_FAIL_MEMORY(error);
        }
        self->keys[self->count++] = (key){weight, &weight->stored, name, name, NULL};
    }
    return self->keys ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

/* ---- The model's tensors ------------------------------------------------------------------- */

static void compare_shapes(matcher *self, const sfit_model_tensor_spec *spec, sfit_match *match) {
    const sfit_stored_tensor *stored = &match->weight->stored;
    const sfit_stored_shape wanted = sfit_stored_shape_of(&spec->shape);
    if (stored->dtype == SFIT_DTYPE_OTHER) {
        note(&self->lists[UNREADABLE], stored->name, "");
    } else if (!sfit_weight_fits(match->weight, spec)) {
        char detail[2 * sizeof(sfit_shape_text) + 16];
        (void)snprintf(detail, sizeof detail, " is %s, not %s",
                       sfit_stored_shape_text(&stored->shape).text,
                       sfit_stored_shape_text(&wanted).text);
        note(self->options->partial ? &self->unloaded : &self->lists[MISSHAPEN], stored->name,
             detail);
        match->is_misshapen = true;
    }
}

/* Gives every key its module and leaf; one that is a tensor of the model's gets no leaf. */
static void find_tensors(matcher *self, sfit_match *found) {
    for (size_t at = 0; at < self->count; at++) {
        key *next = &self->keys[at];
        char *dot = strrchr(next->owned, '.');
        const int32_t tensor = tensor_named(self->model, next->owned);
        if (tensor != SFIT_NO_TENSOR && !found[tensor].weight) {
            found[tensor].weight = next->weight;
            compare_shapes(self, &self->model->tensors[tensor], &found[tensor]);
        } else {
            next->leaf = dot && tensor == SFIT_NO_TENSOR ? dot + 1 : "";
        }
        if (dot) {
            *dot = '\0';
        }
    }
    const bool partial = self->options->partial;
    for (size_t at = 0; at < self->model->tensor_count; at++) {
        if (!found[at].weight) {
            note(partial ? &self->unloaded : &self->lists[MISSING], self->model->tensors[at].name,
                 partial ? " is missing" : "");
        }
    }
}

/* ---- snnTorch's buffers -------------------------------------------------------------------- */

static bool is_among(const char *name, const char *const *names) {
    while (name && *names && strcmp(name, *names) != 0) {
        names++;
    }
    return name && *names;
}

static bool is_setting(const key *candidate) {
    static const char *const leaves[] = {
        "beta", "alpha", "threshold", "graded_spikes_factor", "reset_mechanism_val", NULL};
    return is_among(candidate->leaf, leaves);
}

/* What a run left behind, on which no later one depends. */
static bool is_leftover(const key *candidate) {
    static const char *const leaves[] = {"num_batches_tracked", "mem", "syn", "spk", "reset", NULL};
    return is_among(candidate->leaf, leaves);
}

static bool follows_snntorch(const sfit_layer *layer) {
    static const char *const types[] = {"leaky", "synaptic", NULL};
    return is_among(layer->type, types);
}

/* The value that snnTorch would store for this layer; NaN if it has no such setting. */
static double setting_of(const matcher *self, size_t layer, const char *leaf) {
    const json_t *fields = json_array_get(json_object_get(self->source, "layers"), layer);
    if (strcmp(leaf, "reset_mechanism_val") == 0) {
        const char *reset = json_string_value(json_object_get(fields, "reset_mechanism"));
        if (!reset || strcasecmp(reset, "subtract") == 0) {
            return 0;
        }
        return strcasecmp(reset, "zero") == 0 ? 1 : 2;
    }
    const json_t *given = json_object_get(fields, leaf);
    if (json_is_number(given)) {
        return json_number_value(given);
    }
    return strcmp(leaf, "alpha") == 0 ? NAN : 1;
}

/* To within the rounding of the file's type. snnTorch clamps the decays when it uses them. */
static bool is_same_setting(const key *buffer, double stored, double wanted) {
    if (!isfinite(stored) || !isfinite(wanted)) {
        return false;
    }
    if (strcmp(buffer->leaf, "beta") == 0 || strcmp(buffer->leaf, "alpha") == 0) {
        stored = fmin(fmax(stored, 0), 1);
        wanted = fmin(fmax(wanted, 0), 1);
    }
    const sfit_dtype dtype = buffer->stored->dtype;
    const double of_float = dtype == SFIT_DTYPE_F16 ? 0x1p-11 : 0x1p-22;
    return fabs(stored - wanted) <= (dtype == SFIT_DTYPE_BF16 ? 0x1p-8 : of_float) * fabs(wanted);
}

/* A buffer may have a value for each neuron, if all of them are the layer's. */
static sfit_status compare_setting(matcher *self, const key *buffer, size_t layer, bool *agrees,
                                   sfit_error *error) {
    const double wanted = setting_of(self, layer, buffer->leaf);
    float values[256];
    const size_t most = sizeof values / sizeof *values;
    for (uint64_t first = 0; first < buffer->stored->elements; first += most) {
        const uint64_t left = buffer->stored->elements - first;
        const size_t count = left < most ? (size_t)left : most;
        SFIT_TRY(sfit_weight_read(buffer->weight, first, count, values, error));
        for (size_t at = 0; at < count; at++) {
            if (!is_same_setting(buffer, values[at], wanted)) {
                char ours[32] = "none";
                char detail[LISTED_BYTES / 2];
                if (!isnan(wanted)) {
                    (void)snprintf(ours, sizeof ours, "%.7g", wanted);
                }
                (void)snprintf(detail, sizeof detail, " has %.7g where layer \"%s\" has %s",
                               values[at], self->model->layers[layer].name, ours);
                note(&self->lists[CONTRADICTORY], buffer->stored->name, detail);
                *agrees = false;
                return SFIT_OK;
            }
        }
    }
    return SFIT_OK;
}

/* The neuron that has this name, or -1. */
static int64_t neuron_named(const sfit_model *model, const char *name) {
    for (size_t at = 0; at < model->layer_count; at++) {
        const sfit_layer *layer = &model->layers[at];
        if ((layer->kind == SFIT_LAYER_NEURON || follows_snntorch(layer)) &&
            strcmp(layer->name, name) == 0) {
            return (int64_t)at;
        }
    }
    return -1;
}

/* A setting of a module that is none of the model's neurons by name. */
static bool is_stray(const matcher *self, const key *candidate) {
    return is_setting(candidate) && neuron_named(self->model, candidate->module) < 0;
}

/* An snnTorch neuron whose name the file does not use. */
static bool is_unclaimed(const matcher *self, size_t layer) {
    bool unclaimed = follows_snntorch(&self->model->layers[layer]);
    for (size_t at = 0; unclaimed && at < self->count; at++) {
        unclaimed = strcmp(self->keys[at].module, self->model->layers[layer].name) != 0;
    }
    return unclaimed;
}

/* "lif2" comes before "lif10". */
static int by_module(const void *left, const void *right) {
    const key *a = left;
    const key *b = right;
    const int order = strverscmp(a->module, b->module);
    return order ? order : strcmp(a->stored->name, b->stored->name);
}

/* Calls with the keys in order count the stray modules. */
static bool begins_stray_module(const matcher *self, const key *next, const char **last) {
    if (!is_stray(self, next) || (*last && strcmp(*last, next->module) == 0)) {
        return false;
    }
    *last = next->module;
    return true;
}

static sfit_status compare_with_each(matcher *self, const key *buffer, const size_t *layers,
                                     size_t count, sfit_error *error) {
    bool agrees = true;
    for (size_t at = 0; agrees && at < count; at++) {
        SFIT_TRY(compare_setting(self, buffer, layers[at], &agrees, error));
    }
    if (count == 0) {
        note(&self->lists[SURPLUS], buffer->stored->name, "");
    }
    return SFIT_OK;
}

/* A model file need not name its neurons. If the stray modules are as many as the `unclaimed`
 * layers they are paired in order, and otherwise each must agree with them all. */
static sfit_status check_other_keys(matcher *self, const size_t *unclaimed, size_t count,
                                    sfit_error *error) {
    const char *last = NULL;
    size_t strays = 0;
    for (size_t at = 0; at < self->count; at++) {
        strays += begins_stray_module(self, &self->keys[at], &last);
    }
    last = NULL;
    for (size_t at = 0, seen = 0; at < self->count; at++) {
        const key *next = &self->keys[at];
        seen += begins_stray_module(self, next, &last);
        if (is_stray(self, next)) {
            SFIT_TRY(strays == count ? compare_with_each(self, next, unclaimed + seen - 1, 1, error)
                                     : compare_with_each(self, next, unclaimed, count, error));
        } else if (is_setting(next)) {
            const size_t layer = (size_t)neuron_named(self->model, next->module);
            const size_t layers = follows_snntorch(&self->model->layers[layer]) ? 1 : 0;
            SFIT_TRY(compare_with_each(self, next, &layer, layers, error));
        } else if (next->leaf && !is_leftover(next)) {
            note(&self->lists[SURPLUS], next->stored->name, "");
        }
    }
    return SFIT_OK;
}

/* ---- All together -------------------------------------------------------------------------- */

static sfit_status match(matcher *self, sfit_match *found, sfit_error *error) {
    SFIT_TRY(read_keys(self, error));
    find_tensors(self, found);
    qsort(self->keys, self->count, sizeof *self->keys, by_module);

    self->source = json_loads(self->model->json, 0, NULL);
    size_t *unclaimed =
        sfit_allocate(&self->model->hooks, self->model->layer_count, sizeof *unclaimed);
    size_t count = 0;
    for (size_t layer = 0; unclaimed && layer < self->model->layer_count; layer++) {
        if (is_unclaimed(self, layer)) {
            unclaimed[count++] = layer;
        }
    }
    const sfit_status status = self->source && unclaimed
                                   ? check_other_keys(self, unclaimed, count, error)
                                   : SFIT_FAIL_MEMORY(error);
    sfit_release(unclaimed);
    return status == SFIT_OK ? report(self->lists, error) : status;
}

static void tell(const matcher *self, sfit_log_level level, const char *what,
                 const key_list *list) {
    const size_t shown =
        shown_within(list, level == SFIT_LOG_INFO ? LISTED_BYTES / 4 : LISTED_BYTES);
    sfit_error line;
    sfit_error_set(&line, "%zu %s: %.*s%s", list->count, what, (int)list->ends[shown], list->text,
                   shown < list->count ? " ..." : "");
    if (list->count > 0) {
        self->options->remark(self->options->context, level, line.message);
    }
}

sfit_status sfit_match_state_dict(const sfit_model *model, const sfit_weights *file,
                                  const sfit_load_options *options, sfit_match *found,
                                  sfit_error *error) {
    matcher self = {.model = model, .file = file, .options = options};
    const sfit_status status = match(&self, found, error);
    if (status == SFIT_OK) {
        sfit_error others;
        sfit_error_set(&others, "not used, as the weights are those under \"%s\"",
                       self.choice.prefix);
        tell(&self, SFIT_LOG_INFO, others.message, &self.unused);
        tell(&self, SFIT_LOG_WARNING, "not loaded, and so starting afresh", &self.unloaded);
    }
    sfit_release((const void *)self.choice.names);
    for (size_t at = 0; at < self.count; at++) {
        sfit_release(self.keys[at].owned);
    }
    sfit_release(self.keys);
    json_decref(self.source);
    return status;
}
