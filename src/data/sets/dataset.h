/* A data set as the loader sees it. */
#ifndef SFIT_DATA_SETS_DATASET_H
#define SFIT_DATA_SETS_DATASET_H

#include <stdatomic.h>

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
    uint32_t *origins; /* after a split: each sample's index in the training source */
    bool labelled;
    sfit_target_form targets;
    sfit_classes classes;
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
    return (sfit_origin){SFIT_TRAIN_SOURCE, dataset->origins ? dataset->origins[index] : index};
}

static inline const sfit_source *sfit_first_source(const sfit_dataset *dataset) {
    return &dataset->sources[sfit_origin_of(dataset, 0).source];
}

sfit_status sfit_dataset_open_as(const sfit_sample_spec *spec, const char *path,
                                 sfit_dataset **dataset, sfit_error *error);

/* As sfit_source_kind.read, with the label among the data set's classes, zeros after a sequence's
 * end, and the sample's variation applied. */
sfit_status sfit_dataset_read(const sfit_dataset *dataset, int64_t index, sfit_sample *sample,
                              sfit_error *error);
/* Fails if the targets could not follow the inputs. */
sfit_status sfit_dataset_check_augmentation(const sfit_dataset *dataset, sfit_error *error);

/* As sfit_source_kind.locate. */
int64_t sfit_dataset_locate(const sfit_dataset *dataset, int64_t index, sfit_path *path);

/* Takes the classes from the data itself. */
sfit_status sfit_dataset_find_classes(sfit_dataset *dataset, sfit_error *error);
void sfit_classes_free(sfit_classes *classes);

#endif
