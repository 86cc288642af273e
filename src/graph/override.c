#include "base/error.h"
#include "base/hooks.h"
#include "base/suggestion.h"
#include "graph/source.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LAYERS_PREFIX "layers."
#define WILDCARDS "*?["

/* The length of `name`, if `path` is that name alone or before a dot; otherwise 0. */
static size_t leading_name(const char *path, const char *name) {
    const size_t length = name ? strlen(name) : 0;
    const bool leads = length > 0 && strncmp(path, name, length) == 0;
    return leads && (path[length] == '.' || path[length] == '\0') ? length : 0;
}

static const char *name_of(const json_t *layer) {
    return json_string_value(json_object_get(layer, "name"));
}

static sfit_status fail_no_layer(const json_t *layers, char *path, sfit_error *error) {
    char *last_dot = strrchr(path, '.');
    if (last_dot) {
        *last_dot = '\0';
    }
    sfit_suggestion nearest = {.wanted = path};
    for (size_t i = 0; i < json_array_size(layers); i++) {
        const char *name = name_of(json_array_get(layers, i));
        if (name) {
            sfit_suggestion_offer(&nearest, name);
        }
    }
    if (nearest.best && path[strspn(path, "0123456789")] != '\0') {
        return SFIT_FAIL(error, SFIT_INVALID, "there is no layer \"%s\"; did you mean \"%s\"?",
                         path, nearest.best);
    }
    return SFIT_FAIL(error, SFIT_INVALID, "there is no layer \"%s\"; the %zu layers count from 0",
                     path, json_array_size(layers));
}

/* Finds the layer that `*path` begins with, if any, and moves past it. Names may hold dots, so the
 * longest that fits is meant; a name comes before an index that is spelled alike. */
static bool enter_layer(const json_t *layers, char **path, size_t *layer) {
    size_t longest = 0;
    for (size_t i = 0; i < json_array_size(layers); i++) {
        const json_t *candidate = json_array_get(layers, i);
        char index[24];
        (void)snprintf(index, sizeof index, "%zu", i);
        const size_t by_name = leading_name(*path, name_of(candidate));
        const size_t by_index = leading_name(*path, index);
        if ((by_name > 0 && by_name >= longest) || by_index > longest) {
            longest = by_name > by_index ? by_name : by_index;
            *layer = i;
        }
    }
    *path += longest;
    return longest > 0;
}

sfit_status sfit_source_assign(json_t *object, char *path, json_t *value, sfit_error *error) {
    for (;;) {
        char *rest = path;
        const char *key = strsep(&rest, ".");
        if (!json_is_object(object)) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "what comes before \"%s\" has no keys; set it as a whole", key);
        }
        json_t *existing = json_object_get(object, key);
        if ((!rest || !existing) &&
            json_object_set_new(object, key, rest ? json_object() : json_incref(value)) != 0) {
            return SFIT_FAIL(error, SFIT_INVALID, "the key is not UTF-8 text");
        }
        if (!rest) {
            return SFIT_OK;
        }
        object = json_object_get(object, key);
        path = rest;
    }
}

/* The new layer takes the old one's place in the graph, unless it says otherwise. */
static bool replace_layer(json_t *layers, size_t index, json_t *layer) {
    static const char *const kept[] = {"name", "inputs", NULL};
    for (const char *const *key = kept; *key; key++) {
        json_t *old = json_object_get(json_array_get(layers, index), *key);
        if (old && !json_object_get(layer, *key) && json_object_set(layer, *key, old) != 0) {
            return false;
        }
    }
    return json_array_set(layers, index, layer) == 0;
}

/* For "layers.*.KEY". A layer that leaves the key out may not know it, so it is left alone. */
static sfit_status set_wherever_given(json_t *layers, const char *key, json_t *value,
                                      sfit_error *error) {
    bool found = false;
    for (size_t i = 0; i < json_array_size(layers); i++) {
        json_t *layer = json_array_get(layers, i);
        if (json_object_get(layer, key)) {
            found = true;
            if (json_object_set_new(layer, key, json_deep_copy(value)) != 0) {
                return SFIT_FAIL_MEMORY(error);
            }
        }
    }
    return found ? SFIT_OK
                 : SFIT_FAIL(error, SFIT_INVALID,
                             "\"*\" stands for the layers that give the key, and none gives \"%s\"",
                             key);
}

static bool is_matched(const json_t *layers, size_t at, const char *pattern) {
    char index[24];
    (void)snprintf(index, sizeof index, "%zu", at);
    const char *name = name_of(json_array_get(layers, at));
    return fnmatch(pattern, name ? name : index, 0) == 0;
}

/* Each layer gets its own copy of the value, so that a later override changes only one. */
static sfit_status assign_copy(const sfit_hooks *hooks, json_t *layer, const char *keys,
                               const json_t *value, sfit_error *error) {
    char *path = sfit_text(hooks, "%s", keys);
    json_t *copy = json_deep_copy(value);
    const sfit_status status =
        path && copy ? sfit_source_assign(layer, path, copy, error) : SFIT_FAIL_MEMORY(error);
    json_decref(copy);
    sfit_release(path);
    return status;
}

/* For "layers.PATTERN.KEY". Both may hold dots, so the longest pattern that matches is meant. */
static sfit_status set_wherever_matched(const sfit_hooks *hooks, json_t *layers, char *path,
                                        const json_t *value, sfit_error *error) {
    for (size_t end = strlen(path); end-- > 0;) {
        if (path[end] != '.') {
            continue;
        }
        path[end] = '\0';
        const bool is_pattern = strpbrk(path, WILDCARDS) != NULL;
        bool found = false;
        for (size_t i = 0; is_pattern && i < json_array_size(layers); i++) {
            if (is_matched(layers, i, path)) {
                found = true;
                SFIT_TRY(
                    assign_copy(hooks, json_array_get(layers, i), path + end + 1, value, error));
            }
        }
        path[end] = '.';
        if (found) {
            return SFIT_OK;
        }
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "no layer's name matches; write it as layers.<pattern>.<key>=VALUE, with a "
                     "pattern such as \"conv*\" that covers a whole name");
}

static sfit_status set_path(const sfit_hooks *hooks, json_t *root, char *path, json_t *value,
                            sfit_error *error) {
    if (strncmp(path, LAYERS_PREFIX, strlen(LAYERS_PREFIX)) != 0) {
        return sfit_source_assign(root, path, value, error);
    }
    json_t *layers = json_object_get(root, "layers");
    char *const whole = path + strlen(LAYERS_PREFIX);
    if (strncmp(whole, "*.", 2) == 0 && !strchr(whole + 2, '.')) {
        return set_wherever_given(layers, whole + 2, value, error);
    }
    size_t layer = 0;
    path = whole;
    const bool is_named = enter_layer(layers, &path, &layer);
    /* A name may itself hold such characters, so only those that are left over count. */
    if (strpbrk(path, WILDCARDS)) {
        return set_wherever_matched(hooks, layers, whole, value, error);
    }
    if (!is_named) {
        return fail_no_layer(layers, whole, error);
    }
    if (*path == '.') {
        return sfit_source_assign(json_array_get(layers, layer), path + 1, value, error);
    }
    if (!json_is_object(value)) {
        return SFIT_FAIL(error, SFIT_INVALID, "write it as layers.<name or index>.<key>=VALUE");
    }
    return replace_layer(layers, layer, value) ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

/* A copy of `length` bytes, without the spaces round them. */
static char *trimmed(const sfit_hooks *hooks, const char *text, size_t length) {
    const size_t start = strspn(text, " ");
    while (length > start && text[length - 1] == ' ') {
        length--;
    }
    return sfit_text(hooks, "%.*s", (int)(length - start), text + start);
}

/* The keys for which any text, or "None", means itself. */
static bool takes_words(const char *path) {
    const char *dot = strrchr(path, '.');
    const char *key = dot ? dot + 1 : path;
    return strcmp(key, "name") == 0 || strcmp(key, "inputs") == 0 ||
           strcmp(key, "reset_mechanism") == 0;
}

/* What people who write Python type: True, False, None and .5. NULL for anything else. */
static json_t *read_python(const char *text) {
    if (strcmp(text, "True") == 0 || strcmp(text, "False") == 0) {
        return json_boolean(text[0] == 'T');
    }
    if (strcmp(text, "None") == 0) {
        return json_null();
    }
    const bool is_negative = text[0] == '-';
    char number[64];
    const int length =
        snprintf(number, sizeof number, "%s0%s", is_negative ? "-" : "", text + is_negative);
    return text[is_negative] == '.' && (size_t)length < sizeof number
               ? json_loads(number, JSON_DECODE_ANY, NULL)
               : NULL;
}

static sfit_status set_text(const sfit_hooks *hooks, json_t *root, char *path, const char *text,
                            sfit_error *error) {
    json_t *value = json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL);
    value = value || takes_words(path) ? value : read_python(text);
    value = value ? value : json_string(text);
    const sfit_status status = value
                                   ? set_path(hooks, root, path, value, error)
                                   : SFIT_FAIL(error, SFIT_INVALID, "the value is not UTF-8 text");
    json_decref(value);
    return status;
}

sfit_status sfit_source_override(const sfit_hooks *hooks, json_t *root, const char *assignment,
                                 sfit_error *error) {
    const char *equals = strchr(assignment, '=');
    if (!equals || equals == assignment) {
        return SFIT_FAIL(error, SFIT_INVALID, "write it as KEY=VALUE, such as optimizer.lr=1e-4");
    }
    char *path = trimmed(hooks, assignment, (size_t)(equals - assignment));
    char *text = trimmed(hooks, equals + 1, strlen(equals + 1));
    const sfit_status status =
        path && text ? set_text(hooks, root, path, text, error) : SFIT_FAIL_MEMORY(error);
    sfit_release(text);
    sfit_release(path);
    return status;
}
