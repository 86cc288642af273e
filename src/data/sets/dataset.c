/* Opening a data set, and what it tells of itself. */
#include "data/sets/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"

/* Class names are saved with weights and checkpoints, through JSON trees and texts that are copied
 * several times over. Measured with a million classes, in a run that resumes and saves. */
#define SAVED_CLASS_BYTES 96
#define SAVED_LETTER_BYTES 12

static sfit_status check_parts(sfit_dataset *self, sfit_error *error) {
    const sfit_source *train = &self->sources[SFIT_TRAIN_SOURCE];
    const sfit_source *validation = &self->sources[SFIT_VALIDATION_SOURCE];
    if (sfit_dataset_size(self) == 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s holds no samples; give a folder of <class>/<image> or "
                         "<class>/<sample>.npz, a folder of IDX files, or safetensors data",
                         self->path.text);
    }
    self->train_samples = train->samples;
    self->labelled = sfit_first_source(self)->labelled;
    self->targets = sfit_first_source(self)->targets;
    if (train->samples == 0 || validation->samples == 0) {
        return SFIT_OK;
    }
    if (train->kind != validation->kind) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s: the training part is %s, the validation part %s",
                         self->path.text, train->kind->name, validation->kind->name);
    }
    if (train->labelled != validation->labelled) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: only the %s part has labels; give that part's own folder, or in the "
                         "other: %s",
                         self->path.text, train->labelled ? "training" : "validation",
                         sfit_advise_on_labels(train->labelled ? validation : train));
    }
    if (train->targets != validation->targets) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: one part has \"targets\" and the other has none, or has them in "
                         "another form; give one part's own folder",
                         self->path.text);
    }
    return SFIT_OK;
}

static sfit_status fill(sfit_dataset *self, const char *path, sfit_error *error) {
    bool is_folder = false;
    SFIT_TRY(sfit_path_check(path, &is_folder, error));
    SFIT_TRY(sfit_path_join(NULL, path, &self->path, error));
    SFIT_TRY(sfit_dataset_open_sources(self, error));
    SFIT_TRY(check_parts(self, error));
    if (self->labelled && !self->spec.output.flat) {
        const sfit_frame output = self->spec.output;
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "%s has class labels, which need a flat output, but the model's is "
            "[%d, %d, %d]; end it with global_avg_pool or flatten, give dense "
            "\"targets\", or set the loss's \"target\" to \"input\"%s",
            path, output.channels, output.height, output.width,
            self->spec.takes_masks ? "; for masks, name the folders \"images\" and \"masks\"" : "");
    }
    const sfit_status status = self->labelled ? sfit_dataset_find_classes(self, error) : SFIT_OK;
    if (status == SFIT_INVALID) {
        (void)sfit_dataset_check_doubt(self, error); /* the likelier cause, if there is one */
    }
    return status;
}

static void release(sfit_dataset *dataset) {
    for (size_t i = 0; i < SFIT_SOURCES; i++) {
        sfit_source *source = &dataset->sources[i];
        if (source->state) {
            source->kind->close(source);
        }
        sfit_release(source->state);
        sfit_names_free(&source->class_names);
    }
    sfit_classes_free(&dataset->classes);
    sfit_names_free(&dataset->warnings);
    sfit_release(dataset->selection.words);
    sfit_release(dataset->selection.before);
    sfit_release(dataset);
}

static sfit_status open_once(const sfit_sample_spec *spec, const char *path, sfit_dataset **dataset,
                             sfit_error *error) {
    sfit_dataset *self = sfit_allocate(spec->hooks, 1, sizeof *self);
    if (!self) {
        return SFIT_FAIL_MEMORY(error);
    }
    self->spec = *spec;
    const sfit_status status = fill(self, path, error);
    if (status == SFIT_OK) {
        *dataset = self;
    } else {
        release(self);
    }
    return status;
}

sfit_status sfit_dataset_open_as(const sfit_sample_spec *spec, const char *path,
                                 sfit_dataset **dataset, sfit_error *error) {
    sfit_status status = SFIT_OK;
    int attempts = 0;
    do {
        status = open_once(spec, path, dataset, error);
    } while (sfit_retry(status, &attempts));
    return status;
}

/* How the newest rules read a path, to be compared with an older reading. */
typedef struct reading {
    bool is_refused, has_added_formats;
    sfit_fingerprint fingerprint;
    sfit_dataset_text summary; /* or the refusal */
} reading;

static sfit_status read_by_newest(sfit_sample_spec spec, const char *path, reading *found,
                                  sfit_error *error) {
    spec.rules = SFIT_DATA_RULES_NEWEST;
    sfit_dataset *newest = NULL;
    sfit_error refusal = {""};
    sfit_status status = sfit_dataset_open_as(&spec, path, &newest, &refusal);
    status = status == SFIT_OK ? sfit_dataset_check_doubt(newest, &refusal) : status;
    status = status == SFIT_OK ? sfit_dataset_fingerprint(newest, &found->fingerprint, &refusal)
                               : status;
    found->is_refused = status != SFIT_OK;
    if (status == SFIT_OK) {
        found->has_added_formats =
            newest->sources[0].has_added_formats || newest->sources[1].has_added_formats;
        sfit_dataset_summary(newest, &found->summary);
    } else {
        snprintf(found->summary.text, sizeof found->summary.text, "%s", refusal.message);
    }
    sfit_dataset_destroy(newest);
    return status == SFIT_OK || status == SFIT_INVALID
               ? SFIT_OK
               : SFIT_FAIL(error, status, "%s", refusal.message);
}

static sfit_status warn_if_different(sfit_dataset *self, const reading *newest, sfit_error *error) {
    sfit_fingerprint ours;
    SFIT_TRY(sfit_dataset_fingerprint(self, &ours, error));
    const char *start = "the data is read as release 0.1.0 read it; a new run would";
    if (newest->is_refused) {
        return sfit_dataset_warn(self, error, "%s refuse it: %s", start, newest->summary.text);
    }
    if (strcmp(ours.text, newest->fingerprint.text) != 0) {
        return sfit_dataset_warn(self, error, "%s read it as %s", start, newest->summary.text);
    }
    return newest->has_added_formats
               ? sfit_dataset_warn(self, error, "%s not skip its WebP, TIFF and PPM files", start)
               : SFIT_OK;
}

static sfit_status require_labels(const sfit_dataset *self, sfit_error *error) {
    if (self->labelled || self->targets != SFIT_NO_TARGETS || !self->spec.wants_labels) {
        return SFIT_OK;
    }
    return SFIT_FAIL(error, SFIT_INVALID, "%s has no labels: %s ('spikefit predict' needs none)",
                     self->path.text, sfit_advise_on_labels(sfit_first_source(self)));
}

static sfit_status open_by_rules(const sfit_sample_spec *spec, const char *path, bool need_labels,
                                 sfit_dataset **dataset, sfit_error *error) {
    const bool is_older = spec->rules < SFIT_DATA_RULES_NEWEST;
    reading newest = {0};
    SFIT_TRY(is_older ? read_by_newest(*spec, path, &newest, error) : SFIT_OK);
    SFIT_TRY(sfit_dataset_open_as(spec, path, dataset, error));
    sfit_status status = need_labels ? require_labels(*dataset, error) : SFIT_OK;
    if (status == SFIT_OK && is_older) {
        status = warn_if_different(*dataset, &newest, error);
    }
    if (status != SFIT_OK) {
        sfit_dataset_destroy(*dataset);
        *dataset = NULL;
    }
    return status;
}

sfit_status sfit_dataset_open(const sfit_model *model, const char *path,
                              const sfit_dataset_options *options, sfit_dataset **dataset,
                              sfit_error *error) {
    *dataset = NULL;
    sfit_dataset_options given;
    sfit_versioned_read(&given, sizeof given, options);
    if (given.timesteps < 0 || given.timesteps > SFIT_MAX_TIMESTEPS) {
        return SFIT_FAIL(error, SFIT_INVALID, "timesteps must be positive, and at most %d",
                         SFIT_MAX_TIMESTEPS);
    }
    if (given.rules < 0 || given.rules > SFIT_DATA_RULES_NEWEST) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "the data is to be read by rules %" PRId64
                         ", which this release does not know; use a later one",
                         given.rules);
    }
    sfit_sample_spec spec = sfit_sample_spec_of(model, given.timesteps);
    spec.rules = given.rules ? given.rules : SFIT_DATA_RULES_NEWEST;
    spec.wants_labels = spec.takes_labels && !given.ignore_labels;
    spec.crop_time = given.crop_time;
    return open_by_rules(&spec, path, given.need_labels, dataset, error);
}

void sfit_dataset_destroy(sfit_dataset *dataset) {
    if (dataset && !dataset->abandoned) {
        release(dataset);
    }
}

static uint64_t saving_bytes(const sfit_dataset *self) {
    const sfit_names *classes = &self->classes.names;
    return classes->count * SAVED_CLASS_BYTES + classes->letter_count * SAVED_LETTER_BYTES;
}

static uint64_t beyond_allowance(uint64_t bytes) {
    return bytes > SFIT_DATASET_ALLOWANCE ? bytes - SFIT_DATASET_ALLOWANCE : 0;
}

/* It is asked before the plan is made, so it counts what may yet be done with the data set. */
static uint64_t bytes_needed(const sfit_dataset *self) {
    const sfit_names *classes = &self->classes.names;
    uint64_t bytes = sfit_names_bytes(classes) + classes->count * sizeof *self->classes.list;
    uint64_t header = 0;
    for (const sfit_source *source = self->sources; source < self->sources + SFIT_SOURCES;
         source++) {
        bytes += source->bytes + sfit_names_bytes(&source->class_names) +
                 source->label_count * sizeof(int32_t);
        sfit_raise(&header, source->header_bytes);
    }
    if (self->spec.takes_labels && !self->spec.wants_labels) {
        bytes *= 2; /* to find training's split, it is listed again with labels */
    }
    const uint64_t skips = (uint64_t)sfit_dataset_size(self) / 8; /* a loader's record of them */
    return bytes + header + skips + sfit_selection_bytes(sfit_dataset_size(self));
}

void sfit_dataset_describe(const sfit_dataset *dataset, sfit_dataset_info *info) {
    const uint64_t bytes = bytes_needed(dataset);
    const uint64_t with_saving = beyond_allowance(bytes + saving_bytes(dataset));
    const sfit_dataset_info ours = {
        .kind = sfit_first_source(dataset)->kind->name,
        .train_samples = dataset->train_samples,
        .validation_samples = sfit_dataset_size(dataset) - dataset->train_samples,
        .labelled = dataset->labelled,
        .class_count = dataset->classes.names.count,
        .classes = dataset->classes.list,
        .extra_bytes = with_saving + sfit_dataset_pool_bytes(dataset),
        .saving_bytes = with_saving - beyond_allowance(bytes),
        .has_targets = sfit_are_dense(dataset->targets),
        .has_masks = dataset->targets == SFIT_MASK_TARGETS,
        .rules = dataset->spec.rules,
    };
    sfit_versioned_write(info, &ours, sizeof ours);
}

bool sfit_dataset_sample(const sfit_dataset *dataset, int64_t index, sfit_sample_name *name) {
    if (index < 0 || index >= sfit_dataset_size(dataset)) {
        return false;
    }
    sfit_path path;
    const int64_t row = sfit_dataset_locate(dataset, index, &path);
    const size_t length = strlen(path.text);
    _Static_assert(sizeof name->text >= sizeof path.text, "a name can hold any path");
    memcpy(name->text, path.text, length + 1);
    if (row >= 0) {
        const sfit_source *source = &dataset->sources[sfit_origin_of(dataset, index).source];
        snprintf(name->text + length, sizeof name->text - length, "%s%s[%" PRId64 "]",
                 source->shares_files ? ":" : "", source->shares_files ? source->origin : "", row);
    }
    return true;
}
