/* Naming layers, and finding them by name. */
#include "base/error.h"
#include "base/hooks.h"
#include "base/suggestion.h"
#include "graph/reader.h"

#include <stdio.h>
#include <string.h>

#define INPUT_NAME "input"

/* Looks among the first `count` layers. */
static bool find_layer(const sfit_model *model, size_t count, const char *name, int32_t *index) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(model->layers[i].name, name) == 0) {
            *index = (int32_t)i;
            return true;
        }
    }
    return false;
}

sfit_status sfit_model_find_layer(const sfit_model *model, const char *name, int32_t *index,
                                  sfit_error *error) {
    if (find_layer(model, model->layer_count, name, index)) {
        return SFIT_OK;
    }
    sfit_suggestion nearest = {.wanted = name};
    for (size_t i = 0; i < model->layer_count; i++) {
        sfit_suggestion_offer(&nearest, model->layers[i].name);
    }
    return SFIT_FAIL(error, SFIT_INVALID, "there is no layer \"%.200s\"%s", name,
                     sfit_suggestion_ask(&nearest, "").text);
}

static bool is_valid_name(const char *name) {
    const size_t length = name ? strlen(name) : 0;
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)name[i] < ' ' || name[i] == '\x7F') {
            return false;
        }
    }
    return length > 0 && length <= SFIT_MAX_NAME_BYTES && strcmp(name, INPUT_NAME) != 0;
}

sfit_status sfit_read_layer_name(sfit_model *model, size_t index, json_t *object,
                                 sfit_error *error) {
    char number[24];
    (void)snprintf(number, sizeof number, "%zu", index);
    sfit_fields fields = sfit_fields_of(object, error);
    const json_t *given = sfit_field(&fields, "name");
    const char *name = given ? json_string_value(given) : number;
    if (!is_valid_name(name)) {
        sfit_field_reject(&fields, "name",
                          "one line of text of 1 to 200 bytes, other than \"" INPUT_NAME "\"");
        return SFIT_INVALID;
    }
    int32_t namesake = 0;
    if (find_layer(model, index, name, &namesake)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "layer %d is called \"%s\" too; give each layer a name of its own",
                         namesake, name);
    }
    model->layers[index].name = sfit_text(&model->hooks, "%s", name);
    return model->layers[index].name ? fields.status : SFIT_FAIL_MEMORY(error);
}

sfit_status sfit_find_source(const sfit_model *model, int32_t reader, const json_t *source,
                             int32_t *index, sfit_error *error) {
    const char *name = json_string_value(source);
    if (name && strcmp(name, INPUT_NAME) == 0) {
        *index = SFIT_NETWORK_INPUT;
    } else if (name) {
        SFIT_TRY(sfit_model_find_layer(model, name, index, error));
    } else if (!sfit_json_int(source, 0, (int32_t)model->layer_count - 1, index)) {
        return SFIT_FAIL(error, SFIT_INVALID, "each must be a layer's name or index, or \"input\"");
    }
    if (*index >= reader) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a layer can read only those before it, and \"%s\" is layer %d",
                         model->layers[*index].name, *index);
    }
    return SFIT_OK;
}
