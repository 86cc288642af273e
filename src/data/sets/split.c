/* A seeded validation part for data that has none. Weights record only the fraction and the seed,
 * so a later release must choose the same samples. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/hooks.h"
#include "data/sets/dataset.h"
#include "kernels/equations/random.h"

_Static_assert(SFIT_MAX_SAMPLES <= UINT32_MAX, "samples are counted in 32 bits");

#define LABELS_AT_ONCE 4096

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

typedef struct choice {
    const sfit_source *source; /* of the last samples; any before them stay in the training part */
    int64_t first;
    uint64_t key;
    quota *classes;
    sfit_selection selection;
} choice;

/* Without labels all the samples are one class. */
static sfit_status read_labels(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                               sfit_error *error) {
    sfit_status status = SFIT_OK;
    int attempts = 0;
    do {
        status = source->labelled ? source->kind->labels(source, samples, labels, error) : SFIT_OK;
    } while (sfit_retry(status, &attempts));
    return status;
}

/* The labels are gone through twice, to count and to choose, so that they are never all held. */
static sfit_status go_through(choice *self, bool chooses, sfit_error *error) {
    int32_t labels[LABELS_AT_ONCE] = {0};
    for (int64_t done = 0; done < self->source->samples; done += LABELS_AT_ONCE) {
        const int64_t count = sfit_min(LABELS_AT_ONCE, self->source->samples - done);
        SFIT_TRY(read_labels(self->source, (sfit_stretch){(uint64_t)done, (uint64_t)count}, labels,
                             error));
        for (int64_t i = 0; i < count; i++) {
            const uint64_t sample = (uint64_t)(self->first + done + i);
            quota *class = &self->classes[labels[i]];
            if (!chooses) {
                class->left++;
            } else if (is_chosen(class, self->key, labels[i])) {
                self->selection.words[sample / 64] |= UINT64_C(1) << (sample % 64);
            }
        }
    }
    return SFIT_OK;
}

static sfit_status divide(sfit_dataset *self, sfit_split split, choice *made, size_t class_count,
                          sfit_error *error) {
    SFIT_TRY(go_through(made, false, error));
    for (size_t label = 0; label < class_count; label++) {
        made->classes[label].wanted = share_of(made->classes[label].left, split.fraction);
    }
    SFIT_TRY(go_through(made, true, error));
    const int64_t held = sfit_selection_index(&made->selection);
    if (held == 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s is too small to split: no class has a sample to spare for validation",
                         self->path.text);
    }
    self->split = split;
    self->train_samples = sfit_dataset_size(self) - held;
    self->selection = made->selection;
    made->selection = (sfit_selection){0};
    return SFIT_OK;
}

static sfit_status divide_by(sfit_dataset *self, sfit_split split, const sfit_source *source,
                             sfit_error *error) {
    const int64_t size = sfit_dataset_size(self);
    if (source->samples == 0 || source->samples > size) {
        return sfit_fail_changed(self->path.text, error);
    }
    const sfit_hooks *hooks = self->spec.hooks;
    const size_t class_count = source->labelled ? source->label_count : 1;
    const size_t blocks = sfit_selection_blocks(size);
    choice made = {source,
                   size - source->samples,
                   sfit_random_key(split.seed, SFIT_RANDOM_SPLIT, 0),
                   sfit_allocate(hooks, class_count, sizeof(quota)),
                   {sfit_allocate(hooks, blocks * SFIT_SELECTION_WORDS, sizeof(uint64_t)),
                    sfit_allocate(hooks, blocks, sizeof(uint32_t)), blocks}};
    const sfit_status status = made.classes && made.selection.words && made.selection.before
                                   ? divide(self, split, &made, class_count, error)
                                   : SFIT_FAIL_MEMORY(error);
    sfit_release(made.classes);
    sfit_release(made.selection.words);
    sfit_release(made.selection.before);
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
