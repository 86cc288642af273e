/* Class names, from the data or from a weights file, and the labels that stand for them. */
#include "data/sets/dataset.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hooks.h"

typedef struct numeral {
    char text[24];
} numeral;

static const char *label_name(const sfit_source *source, size_t label, numeral *storage) {
    if (source->class_names.count > 0) {
        return sfit_name_at(&source->class_names, label);
    }
    snprintf(storage->text, sizeof storage->text, "%zu", label);
    return storage->text;
}

static bool are_numerals(const sfit_names *names) {
    for (size_t i = 0; i < names->count; i++) {
        const char *name = sfit_name_at(names, i);
        if (name[strspn(name, "0123456789")] != '\0' || (name[0] == '0' && name[1] != '\0')) {
            return false;
        }
    }
    return true;
}

/* Labels go by name, except that an integer is a place in the list when the names are words. */
static sfit_status match_labels(const sfit_source *source, const sfit_names *names,
                                const char *owner, int32_t *by_label, sfit_error *error) {
    const bool by_name = source->class_names.count > 0 || are_numerals(names);
    size_t found = 0;
    for (size_t label = 0; label < source->label_count; label++) {
        numeral storage;
        const char *name = label_name(source, label, &storage);
        found = by_name ? sfit_names_find(names, name, found) : label;
        if (found >= names->count) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "the class \"%s\" is not one of the %zu in %s (\"%s\" to \"%s\")",
                             name, names->count, owner, sfit_name_at(names, 0),
                             sfit_name_at(names, names->count - 1));
        }
        by_label[label] = (int32_t)found;
    }
    return SFIT_OK;
}

static sfit_status index_classes(const sfit_dataset *dataset, sfit_classes *classes,
                                 const char *owner, sfit_error *error) {
    const sfit_names *names = &classes->names;
    if (names->count > (size_t)dataset->spec.outputs) {
        const sfit_sample_spec *spec = &dataset->spec;
        const bool has_populations = spec->output.flat && spec->outputs < spec->output.channels;
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "there are %zu classes in %s (\"%s\" to \"%s\"), but the model has %" PRId64 " %s",
            names->count, owner, sfit_name_at(names, 0), sfit_name_at(names, names->count - 1),
            spec->outputs,
            has_populations ? "populations; raise loss.num_classes"
                            : "outputs; widen its last layer");
    }
    classes->list = sfit_allocate(dataset->spec.hooks, names->count + 1, sizeof *classes->list);
    if (!classes->list) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (size_t i = 0; i < names->count; i++) {
        classes->list[i] = sfit_name_at(names, i);
    }
    for (size_t i = 0; i < SFIT_SOURCES; i++) {
        const sfit_source *source = &dataset->sources[i];
        classes->by_label[i] = sfit_allocate(dataset->spec.hooks, source->label_count + 1,
                                             sizeof *classes->by_label[i]);
        if (!classes->by_label[i]) {
            return SFIT_FAIL_MEMORY(error);
        }
        SFIT_TRY(match_labels(source, names, owner, classes->by_label[i], error));
    }
    return SFIT_OK;
}

/* Takes `classes`, of which only the names are filled in. A failure leaves the data set as it was.
 */
static sfit_status adopt(sfit_dataset *dataset, sfit_classes *classes, const char *owner,
                         sfit_error *error) {
    const sfit_status status = index_classes(dataset, classes, owner, error);
    if (status == SFIT_OK) {
        sfit_classes_free(&dataset->classes);
        dataset->classes = *classes;
        *classes = (sfit_classes){0};
    } else {
        sfit_error_prefix(error, "%s", dataset->path.text);
    }
    return status;
}

/* Class names are saved as JSON, and the end of training is too late to find that one cannot be. */
static sfit_status add_savable_name(const sfit_hooks *hooks, sfit_names *names, const char *name,
                                    sfit_error *error) {
    json_t *text = json_string(name);
    if (!text) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the class folder \"%s\" is not named in UTF-8; rename it", name);
    }
    json_decref(text);
    return sfit_names_add(hooks, names, name, error);
}

sfit_status sfit_dataset_find_classes(sfit_dataset *dataset, sfit_error *error) {
    const sfit_source *source = sfit_first_source(dataset);
    const sfit_source *validation = &dataset->sources[SFIT_VALIDATION_SOURCE];
    if (source->class_names.count == 0 && validation->label_count > source->label_count) {
        source = validation;
    }
    sfit_classes classes = {0};
    sfit_status status = SFIT_OK;
    for (size_t label = 0; status == SFIT_OK && label < source->label_count; label++) {
        numeral storage;
        status = add_savable_name(dataset->spec.hooks, &classes.names,
                                  label_name(source, label, &storage), error);
    }
    if (status == SFIT_OK) {
        const bool is_divided = source != validation && validation->samples > 0;
        status = adopt(dataset, &classes, is_divided ? "the training part" : "the data", error);
    }
    sfit_classes_free(&classes);
    return status;
}

sfit_status sfit_dataset_map_classes(sfit_dataset *dataset, const char *const *classes,
                                     sfit_error *error) {
    if (!classes || !classes[0] || !dataset->labelled) {
        return SFIT_OK;
    }
    sfit_classes known = {0};
    sfit_status status = SFIT_OK;
    for (; status == SFIT_OK && *classes; classes++) {
        status = sfit_names_add(dataset->spec.hooks, &known.names, *classes, error);
    }
    if (status == SFIT_OK) {
        status = adopt(dataset, &known, "the weights", error);
    }
    sfit_classes_free(&known);
    dataset->has_known_classes |= status == SFIT_OK;
    if (status == SFIT_INVALID) {
        (void)sfit_dataset_check_doubt(dataset, error); /* the likelier cause, if there is one */
    }
    return status;
}

void sfit_classes_free(sfit_classes *classes) {
    sfit_names_free(&classes->names);
    sfit_release(classes->list);
    for (size_t i = 0; i < SFIT_SOURCES; i++) {
        sfit_release(classes->by_label[i]);
    }
}
