/* A seeded validation part for data that has none. Weights record only the fraction and the seed,
 * so a later release must choose the same samples. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/hooks.h"
#include "data/sets/dataset.h"
#include "kernels/equations/random.h"

_Static_assert(SFIT_MAX_SAMPLES <= UINT32_MAX, "samples are counted in 32 bits");

/* The samples of one class that are still to come, and how many of them go to validation. */
typedef struct quota {
    uint32_t left, wanted;
} quota;

/* Every class that can spare a sample gives one, and none gives its last. */
static uint32_t share_of(uint32_t samples, double fraction) {
    const int64_t share = sfit_max(llround(fraction * samples), 1);
    return samples < 2 ? 0 : (uint32_t)sfit_min(share, samples - 1);
}

/* Knuth's selection sampling: every subset of the wanted size is as likely as any other. */
static bool is_chosen(quota *class, uint64_t key, int32_t label) {
    const uint64_t word = sfit_philox(key, (uint32_t)label, class->left, 0, 0).word[0];
    const bool chosen = word * class->left >> 32U < class->wanted;
    class->left--;
    class->wanted -= chosen;
    return chosen;
}

/* `labels` are those of the last `count` samples; any before them stay in the training part. */
static sfit_status divide(sfit_dataset *self, sfit_split split, const int32_t *labels,
                          int64_t count, quota *classes, size_t class_count, sfit_error *error) {
    for (int64_t i = 0; i < count; i++) {
        classes[labels[i]].left++;
    }
    int64_t held = 0;
    for (size_t label = 0; label < class_count; label++) {
        classes[label].wanted = share_of(classes[label].left, split.fraction);
        held += classes[label].wanted;
    }
    if (held == 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s is too small to split: no class has a sample to spare for validation",
                         self->path.text);
    }
    const int64_t size = sfit_dataset_size(self);
    self->origins = sfit_allocate(self->spec.hooks, (size_t)size, sizeof *self->origins);
    if (!self->origins) {
        return SFIT_FAIL_MEMORY(error);
    }
    self->split = split;
    self->train_samples = size - held;
    const uint64_t key = sfit_random_key(split.seed, SFIT_RANDOM_SPLIT, 0);
    int64_t next[2] = {0, self->train_samples};
    for (int64_t origin = 0; origin < size; origin++) {
        const int64_t i = origin - (size - count);
        const bool chosen = i >= 0 && is_chosen(&classes[labels[i]], key, labels[i]);
        self->origins[next[chosen]++] = (uint32_t)origin;
    }
    return SFIT_OK;
}

/* Without labels all the samples are one class. */
static sfit_status divide_by(sfit_dataset *self, sfit_split split, const sfit_source *source,
                             sfit_error *error) {
    if (source->samples == 0 || source->samples > sfit_dataset_size(self)) {
        return sfit_fail_changed(self->path.text, error);
    }
    const size_t class_count = source->labelled ? source->label_count : 1;
    int32_t *labels = sfit_allocate(self->spec.hooks, (size_t)source->samples, sizeof *labels);
    quota *classes = sfit_allocate(self->spec.hooks, class_count, sizeof *classes);
    sfit_status status = labels && classes ? SFIT_OK : SFIT_FAIL_MEMORY(error);
    if (status == SFIT_OK && source->labelled) {
        int attempts = 0;
        do {
            status = source->kind->labels(source, labels, error);
        } while (sfit_retry(status, &attempts));
    }
    if (status == SFIT_OK) {
        status = divide(self, split, labels, source->samples, classes, class_count, error);
    }
    sfit_release(labels);
    sfit_release(classes);
    return status;
}

/* Prediction must get the split that training had, so the data is listed again as training lists
 * it. That leaves out only the files beside the class folders, which come first. */
static sfit_status divide_as_labelled(sfit_dataset *self, sfit_split split, sfit_error *error) {
    sfit_sample_spec spec = self->spec;
    spec.wants_labels = true;
    sfit_dataset *labelled = NULL;
    SFIT_TRY(sfit_dataset_open_as(&spec, self->path.text, &labelled, error));
    const sfit_status status = divide_by(self, split, &labelled->sources[SFIT_TRAIN_SOURCE], error);
    sfit_dataset_destroy(labelled);
    return status;
}

sfit_status sfit_dataset_split(sfit_dataset *dataset, sfit_split split, sfit_error *error) {
    if (!(split.fraction >= 0 && split.fraction < 1)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the validation share must be a fraction from 0 to below 1, not %g",
                         split.fraction);
    }
    if (split.fraction == 0) {
        return SFIT_OK;
    }
    if (dataset->train_samples < sfit_dataset_size(dataset)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has a validation part already; leave out --val-split, or give the "
                         "training part's own folder",
                         dataset->path.text);
    }
    return dataset->spec.takes_labels && !dataset->spec.wants_labels
               ? divide_as_labelled(dataset, split, error)
               : divide_by(dataset, split, &dataset->sources[SFIT_TRAIN_SOURCE], error);
}
