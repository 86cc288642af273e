/* Saying what was understood, and what may not be as the user meant it. */
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "data/sets/dataset.h"
#include "data/sources/tree.h"

#define CLASSES_NAMED 5
#define NOTABLE_POOL_BYTES (UINT64_C(64) << 20U)

__attribute__((format(printf, 2, 3))) static void append(sfit_dataset_text *line,
                                                         const char *format, ...) {
    const size_t used = strlen(line->text);
    va_list values;
    va_start(values, format);
    vsnprintf(line->text + used, sizeof line->text - used, format, values);
    va_end(values);
}

/* ---- The summary --------------------------------------------------------------------------- */

static void append_parts(const sfit_dataset *self, sfit_dataset_text *line) {
    const char *train = self->sources[SFIT_TRAIN_SOURCE].origin;
    const char *validation = self->sources[SFIT_VALIDATION_SOURCE].origin;
    const int64_t held = sfit_dataset_size(self) - self->train_samples;
    if (held == 0 && !*train) { /* it may be there to be evaluated or predicted */
        append(line, ": %" PRId64 " sample%s%s", self->train_samples,
               self->train_samples == 1 ? "" : "s",
               self->spec.wants_labels ? ", none set apart for validation" : "");
        return;
    }
    append(line, ": %" PRId64 " for training", self->train_samples);
    if (*train) {
        append(line, " (%s)", train);
    }
    append(line, " and %" PRId64 " for validation", held);
    if (self->selection.words) {
        append(line, " (%g%% held out)", 100 * self->split.fraction);
    } else if (*validation) {
        append(line, " (%s)", validation);
    }
}

static void append_answers(const sfit_dataset *self, sfit_dataset_text *line) {
    const sfit_names *classes = &self->classes.names;
    if (self->labelled) {
        append(line, "; %zu class%s:", classes->count, classes->count == 1 ? "" : "es");
        for (size_t i = 0; i < classes->count && i < CLASSES_NAMED; i++) {
            append(line, "%s %.64s", i ? "," : "", sfit_name_at(classes, i));
        }
        append(line, "%s", classes->count > CLASSES_NAMED ? ", ..." : "");
    } else if (self->targets == SFIT_MASK_TARGETS) {
        append(line, "; masks of %d classes", self->spec.mask_code.classes);
    } else if (self->targets != SFIT_NO_TARGETS) {
        append(line, "; targets for each %s",
               self->targets == SFIT_STEP_TARGETS ? "step" : "sample");
    } else if (self->spec.wants_labels) {
        append(line, "; no labels");
    }
}

void sfit_dataset_summary(const sfit_dataset *dataset, sfit_dataset_text *summary) {
    const sfit_source *source = sfit_first_source(dataset);
    const sfit_arrangement *stored = &source->changed;
    *summary = (sfit_dataset_text){""};
    append(summary, "%s%s", source->layout, stored->is_channels_last ? ", channels last" : "");
    if (stored->height > 0 && sfit_is_resized(&dataset->spec, stored)) {
        append(summary, ", resized from %dx%d", stored->height, stored->width);
    }
    append_parts(dataset, summary);
    append_answers(dataset, summary);
    const int64_t left_out = dataset->sources[0].left_out + dataset->sources[1].left_out;
    if (left_out > 0) {
        append(summary, "; files left out as annotations: %" PRId64, left_out);
    }
    if (dataset->unread.count > 0) {
        append(summary, "; not read: %s", dataset->unread.name);
    }
    if (dataset->unread.count > 1) {
        append(summary, " and %zu more", dataset->unread.count - 1);
    }
}

/* ---- Warnings ------------------------------------------------------------------------------ */

sfit_status sfit_dataset_warn(sfit_dataset *dataset, sfit_error *error, const char *format, ...) {
    sfit_dataset_text line;
    va_list values;
    va_start(values, format);
    vsnprintf(line.text, sizeof line.text, format, values);
    va_end(values);
    return sfit_names_add(dataset->spec.hooks, &dataset->warnings, line.text, error);
}

static bool changes_values(const sfit_sample_spec *spec) {
    bool changes = false;
    for (int32_t c = 0; spec->mean && c < spec->input.channels; c++) {
        changes |= spec->mean[c] != 0 || spec->std[c] != 1;
    }
    return changes;
}

/* Each of these writes nothing if there is nothing to say. */

static void warn_of_normalising(const sfit_dataset *self, sfit_dataset_text *line) {
    if (!sfit_first_source(self)->kind->gives_images && !self->spec.normalizes_arrays &&
        changes_values(&self->spec)) {
        append(line, "the model's input.mean and input.std are not applied to arrays; unless these "
                     "are normalised already, add --set input.normalize_arrays=true");
    }
}

static void warn_of_scale(const sfit_dataset *self, sfit_dataset_text *line) {
    const float scale = self->spec.scale;
    if (scale == 1) {
        return;
    }
    if (self->sources[0].has_floats || self->sources[1].has_floats) {
        append(line, "the model's input.scale multiplies only integers, and this data has floats, "
                     "which are used as they are");
    } else if (sfit_first_source(self)->kind->gives_images && fabsf(scale * 255 - 1) > 0.01F) {
        append(line, "the model's input.scale is not applied to images, which are divided by 255");
    }
}

static void warn_of_resizing(const sfit_dataset *self, sfit_dataset_text *line) {
    if (sfit_first_source(self)->kind->gives_images && self->spec.resize != SFIT_RESAMPLE_NEVER) {
        append(line, "the model's input.resize is not applied to images, which are resized and "
                     "cropped as torchvision does");
    }
}

static void warn_of_unread_part(const sfit_dataset *self, sfit_dataset_text *line) {
    if (self->unread.could_validate && self->sources[SFIT_VALIDATION_SOURCE].samples == 0) {
        append(line, "%s is not read; to validate on it, rename it \"val\"", self->unread.name);
    }
}

static void warn_of_classes(const sfit_dataset *self, sfit_dataset_text *line) {
    const sfit_source *source = sfit_first_source(self);
    if (!self->labelled || self->has_known_classes) {
        return;
    }
    const size_t count = self->classes.names.count;
    const sfit_tree *tree = sfit_is_tree(source) ? source->state : NULL;
    bool is_nested = false;
    const char *lone = tree ? sfit_find_lone_class(source, &is_nested) : NULL;
    if (count == 1) {
        append(line, "there is only one class, \"%s\", so the accuracy means nothing",
               sfit_name_at(&self->classes.names, 0));
    } else if (lone) {
        append(line, "only the class \"%s\" has samples, so the accuracy means nothing", lone);
    } else if (tree && tree->like_classes == count) {
        append(line, "every class has the same folders inside it; if those are the classes, and "
                     "these are parts, name the parts \"train\" and \"test\"");
    }
}

/* Weights that know the classes have let it pass. */
static void warn_of_inner_parts(const sfit_dataset *self, sfit_dataset_text *line) {
    const sfit_source *source = sfit_first_source(self);
    if (self->has_known_classes && sfit_is_tree(source) &&
        ((const sfit_tree *)source->state)->has_parts_in_classes) {
        append(line, "the training and test folders inside the classes are not told apart");
    }
}

static void warn_of_unpaired(const sfit_dataset *self, sfit_dataset_text *line) {
    const sfit_source *source = &self->sources[self->sources[0].unpaired > 0 ? 0 : 1];
    if (source->unpaired > 0) {
        append(line, "images that have no mask are left out: %" PRId64 ", such as \"%s\"",
               self->sources[0].unpaired + self->sources[1].unpaired, source->first_unpaired);
    }
}

static void warn_of_pool(const sfit_dataset *self, sfit_dataset_text *line) {
    if (sfit_dataset_pool_bytes(self) > NOTABLE_POOL_BYTES) {
        append(line,
               "%s is set aside for decoding the largest WebP or TIFF file; as PNG or JPEG it "
               "would need none",
               sfit_size_format(sfit_dataset_pool_bytes(self)).text);
    }
}

bool sfit_dataset_warning(const sfit_dataset *dataset, size_t index, sfit_dataset_text *warning) {
    static void (*const checks[])(const sfit_dataset *, sfit_dataset_text *) = {
        warn_of_normalising, warn_of_scale,       warn_of_resizing, warn_of_unread_part,
        warn_of_classes,     warn_of_inner_parts, warn_of_unpaired, warn_of_pool,
    };
    *warning = (sfit_dataset_text){""};
    if (index < dataset->warnings.count) {
        append(warning, "%s", sfit_name_at(&dataset->warnings, index));
        return true;
    }
    index -= dataset->warnings.count;
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
        checks[i](dataset, warning);
        if (warning->text[0] && index-- == 0) {
            return true;
        }
        warning->text[0] = '\0';
    }
    return false;
}
