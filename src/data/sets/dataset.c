/* Recognising what is at a path, and dividing it into parts. */
#include "data/sets/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"

/* The first that recognises a place opens it. Files come last, as they take any folder. */
static const sfit_source_kind *const kinds[] = {
    &sfit_idx_source,
    &sfit_array_source,
    &sfit_file_source,
    NULL,
};

/* The folders that parts are kept in. The first that is there wins. */
static const char *const part_names[SFIT_SOURCES][6] = {
    [SFIT_TRAIN_SOURCE] = {"train", "training", NULL},
    [SFIT_VALIDATION_SOURCE] = {"val", "valid", "validation", "test", "testing", NULL},
};

/* The listing must be freed even if this fails. */
static sfit_status visit(const sfit_hooks *hooks, const char *path, sfit_place *place,
                         sfit_error *error) {
    *place = (sfit_place){.hooks = hooks, .path = path};
    SFIT_TRY(sfit_path_check(path, &place->is_folder, error));
    return place->is_folder ? sfit_list_folder(hooks, path, &place->listing, error) : SFIT_OK;
}

static const sfit_source_kind *kind_of(const sfit_place *place) {
    for (size_t i = 0; kinds[i]; i++) {
        if (kinds[i]->recognises(place)) {
            return kinds[i];
        }
    }
    return NULL;
}

static sfit_status open_source(sfit_dataset *self, size_t index, const sfit_source_kind *kind,
                               sfit_place *place, sfit_error *error) {
    sfit_source *source = &self->sources[index];
    *source = (sfit_source){
        .kind = kind,
        .spec = &self->spec,
        .part = index == SFIT_TRAIN_SOURCE ? SFIT_PART_TRAIN : SFIT_PART_VALIDATION,
        .state = sfit_allocate(self->spec.hooks, 1, kind->state_size),
    };
    return source->state ? kind->open(source, place, error) : SFIT_FAIL_MEMORY(error);
}

/* Returns the folder's name or NULL, and adds to `matches` the folders named like this part. */
static const char *find_part(const sfit_names *folders, size_t index, size_t *matches) {
    const char *found = NULL;
    for (const char *const *name = part_names[index]; *name; name++) {
        for (size_t i = 0; i < folders->count; i++) {
            if (strcasecmp(sfit_name_at(folders, i), *name) == 0) {
                found = found ? found : sfit_name_at(folders, i);
                ++*matches;
            }
        }
    }
    return found;
}

/* Among other folders, one called "train" that holds only files is a class: CIFAR-100 has it. */
static sfit_status open_part(sfit_dataset *self, size_t index, const char *name, bool may_be_class,
                             sfit_error *error) {
    sfit_path path;
    SFIT_TRY(sfit_path_join(self->path.text, name, &path, error));
    sfit_place place;
    sfit_status status = visit(self->spec.hooks, path.text, &place, error);
    const sfit_source_kind *kind = status == SFIT_OK ? kind_of(&place) : NULL;
    if (kind && !(may_be_class && kind == &sfit_file_source && place.listing.folders.count == 0)) {
        status = open_source(self, index, kind, &place, error);
    }
    sfit_listing_free(&place.listing);
    return status;
}

/* Opens nothing if the folders are not parts. */
static sfit_status open_parts(sfit_dataset *self, const sfit_names *folders, bool *divided,
                              sfit_error *error) {
    size_t matches = 0;
    const char *train = find_part(folders, SFIT_TRAIN_SOURCE, &matches);
    const char *validation = find_part(folders, SFIT_VALIDATION_SOURCE, &matches);
    const bool all_are_parts = matches > 0 && matches == folders->count;
    if (train) {
        SFIT_TRY(open_part(self, SFIT_TRAIN_SOURCE, train, !all_are_parts, error));
    }
    *divided = all_are_parts || self->sources[SFIT_TRAIN_SOURCE].kind;
    return *divided && validation
               ? open_part(self, SFIT_VALIDATION_SOURCE, validation, false, error)
               : SFIT_OK;
}

static sfit_status open_sources(sfit_dataset *self, sfit_place *place, sfit_error *error) {
    const sfit_source_kind *kind = kind_of(place);
    if (!kind) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s is neither an image nor a safetensors or NumPy file; for IDX files "
                         "give their folder, and unpack an archive first",
                         place->path);
    }
    if (kind->holds_both_parts) {
        SFIT_TRY(open_source(self, SFIT_VALIDATION_SOURCE, kind, place, error));
    } else {
        bool divided = false;
        SFIT_TRY(open_parts(self, &place->listing.folders, &divided, error));
        if (divided) {
            return SFIT_OK;
        }
    }
    return open_source(self, SFIT_TRAIN_SOURCE, kind, place, error);
}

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
                         "%s: only the %s part has labels; give that part's own folder",
                         self->path.text, train->labelled ? "training" : "validation");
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
    sfit_place place;
    sfit_status status = visit(self->spec.hooks, path, &place, error);
    if (status == SFIT_OK) {
        status = sfit_path_join(NULL, path, &self->path, error);
    }
    if (status == SFIT_OK) {
        status = open_sources(self, &place, error);
    }
    sfit_listing_free(&place.listing);
    SFIT_TRY(status);
    SFIT_TRY(check_parts(self, error));
    if (self->labelled && !self->spec.output.flat) {
        const sfit_frame output = self->spec.output;
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has class labels, which need a flat output, but the model's is "
                         "[%d, %d, %d]; end it with global_avg_pool or flatten, give dense "
                         "\"targets\", or set the loss's \"target\" to \"input\"",
                         path, output.channels, output.height, output.width);
    }
    return self->labelled ? sfit_dataset_find_classes(self, error) : SFIT_OK;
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
    sfit_release(dataset->origins);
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
    sfit_sample_spec spec = sfit_sample_spec_of(model, given.timesteps);
    spec.wants_labels = spec.takes_labels && !given.ignore_labels;
    spec.crop_time = given.crop_time;
    return sfit_dataset_open_as(&spec, path, dataset, error);
}

void sfit_dataset_destroy(sfit_dataset *dataset) {
    if (dataset && !dataset->abandoned) {
        release(dataset);
    }
}

static uint64_t bytes_held(const sfit_dataset *self) {
    const sfit_names *classes = &self->classes.names;
    uint64_t bytes = (uint64_t)sfit_dataset_size(self) / 8; /* a loader's record of skips */
    if (self->origins) { /* twice: splitting borrows as much again, and the allocator may keep it */
        bytes += 2 * (uint64_t)sfit_dataset_size(self) * sizeof *self->origins;
    }
    bytes += sfit_names_bytes(classes) + classes->count * sizeof *self->classes.list;
    for (const sfit_source *source = self->sources; source < self->sources + SFIT_SOURCES;
         source++) {
        bytes += source->bytes + sfit_names_bytes(&source->class_names) +
                 source->label_count * sizeof(int32_t);
    }
    return bytes;
}

void sfit_dataset_describe(const sfit_dataset *dataset, sfit_dataset_info *info) {
    const uint64_t bytes = bytes_held(dataset);
    const sfit_dataset_info ours = {
        .kind = sfit_first_source(dataset)->kind->name,
        .train_samples = dataset->train_samples,
        .validation_samples = sfit_dataset_size(dataset) - dataset->train_samples,
        .labelled = dataset->labelled,
        .class_count = dataset->classes.names.count,
        .classes = dataset->classes.list,
        .extra_bytes = bytes > SFIT_DATASET_ALLOWANCE ? bytes - SFIT_DATASET_ALLOWANCE : 0,
        .has_targets = dataset->targets != SFIT_NO_TARGETS,
    };
    sfit_versioned_write(info, &ours, sizeof ours);
}

int64_t sfit_dataset_locate(const sfit_dataset *dataset, int64_t index, sfit_path *path) {
    const sfit_origin origin = sfit_origin_of(dataset, index);
    const sfit_source *source = &dataset->sources[origin.source];
    return source->kind->locate(source, origin.index, path);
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
        snprintf(name->text + length, sizeof name->text - length, "[%" PRId64 "]", row);
    }
    return true;
}
