/* A data set as the loader sees it. */
#ifndef SFIT_DATA_SETS_DATASET_H
#define SFIT_DATA_SETS_DATASET_H

#include <stdatomic.h>

#include "data/sets/selection.h"
#include "data/sources/source.h"

enum {
    SFIT_TRAIN_SOURCE,
    SFIT_VALIDATION_SOURCE,
    SFIT_SOURCES
};

/* What sfit_loader_bytes allows for the list of samples: about 25,000 short names. */
#define SFIT_DATASET_ALLOWANCE (512 * 1024)

/* The class names, and the way from each source's own labels to them. */
typedef struct sfit_classes {
    sfit_names names;
    const char **list; /* the same names, NULL-terminated */
    int32_t *by_label[SFIT_SOURCES];
} sfit_classes;

struct sfit_dataset {
    sfit_path path;
    sfit_sample_spec spec;
    sfit_source sources[SFIT_SOURCES]; /* a missing part has no samples */
    int64_t train_samples;
    sfit_split split;
    sfit_selection selection; /* of the training source, after a split */
    bool labelled;
    sfit_target_form targets;
    sfit_classes classes;
    bool has_known_classes; /* weights have confirmed them */
    struct {
        size_t count;
        char name[96]; /* of one, and of one that could validate if there is any */
        bool could_validate;
    } unread;              /* folders or shards beside the parts */
    sfit_names warnings;   /* that were found while opening it */
    atomic_bool abandoned; /* a thread is stuck reading it, so it must never be freed */
};

static inline int64_t sfit_dataset_size(const sfit_dataset *dataset) {
    return dataset->sources[SFIT_TRAIN_SOURCE].samples +
           dataset->sources[SFIT_VALIDATION_SOURCE].samples;
}

/* Where a sample comes from. */
typedef struct sfit_origin {
    size_t source;
    int64_t index;
} sfit_origin;

static inline sfit_origin sfit_origin_of(const sfit_dataset *dataset, int64_t index) {
    const int64_t boundary = dataset->sources[SFIT_TRAIN_SOURCE].samples;
    if (index >= boundary) {
        return (sfit_origin){SFIT_VALIDATION_SOURCE, index - boundary};
    }
    if (dataset->selection.words) {
        const bool is_held = index >= dataset->train_samples;
        index = sfit_selection_find(&dataset->selection, is_held,
                                    is_held ? index - dataset->train_samples : index);
    }
    return (sfit_origin){SFIT_TRAIN_SOURCE, index};
}

static inline const sfit_source *sfit_first_source(const sfit_dataset *dataset) {
    return &dataset->sources[sfit_origin_of(dataset, 0).source];
}

/* One pool serves both parts. */
static inline uint64_t sfit_dataset_pool_bytes(const sfit_dataset *dataset) {
    uint64_t bytes = dataset->sources[SFIT_TRAIN_SOURCE].pool_bytes;
    sfit_raise(&bytes, dataset->sources[SFIT_VALIDATION_SOURCE].pool_bytes);
    return bytes;
}

/* Recognises what is at its path, and opens a source for each part. */
sfit_status sfit_dataset_open_sources(sfit_dataset *dataset, sfit_error *error);

/* Fails if the folders that were taken for classes may well be something else. Weights that know
 * those classes settle it, so this is asked only when a loader is made. */
sfit_status sfit_dataset_check_doubt(const sfit_dataset *dataset, sfit_error *error);
/* Of a labelled tree: the class that holds all its samples, or NULL. A folder of annotations holds
 * none. `is_nested` says whether some lie in folders inside the class. */
const char *sfit_find_lone_class(const sfit_source *source, bool *is_nested);
/* How a source that has no labels could get them. */
const char *sfit_advise_on_labels(const sfit_source *source);

sfit_status sfit_dataset_warn(sfit_dataset *dataset, sfit_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

sfit_status sfit_dataset_open_as(const sfit_sample_spec *spec, const char *path,
                                 sfit_dataset **dataset, sfit_error *error);

/* As sfit_source_kind.read, with the label among the data set's classes, zeros after a sequence's
 * end, and the sample's variation applied. A value that is not finite spoils it. */
sfit_status sfit_dataset_read(const sfit_dataset *dataset, int64_t index, sfit_sample *sample,
                              sfit_error *error);
/* Fails if the targets could not follow the inputs. */
sfit_status sfit_dataset_check_augmentation(const sfit_dataset *dataset, sfit_error *error);

/* As sfit_source_kind.locate. */
static inline int64_t sfit_dataset_locate(const sfit_dataset *dataset, int64_t index,
                                          sfit_path *path) {
    const sfit_origin origin = sfit_origin_of(dataset, index);
    const sfit_source *source = &dataset->sources[origin.source];
    return source->kind->locate(source, origin.index, path);
}

/* Takes the classes from the data itself. */
sfit_status sfit_dataset_find_classes(sfit_dataset *dataset, sfit_error *error);
void sfit_classes_free(sfit_classes *classes);

#endif
