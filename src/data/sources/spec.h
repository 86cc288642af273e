/* What a model wants of a sample, and whether stored arrays give it. */
#ifndef SFIT_DATA_SOURCES_SPEC_H
#define SFIT_DATA_SOURCES_SPEC_H

#include "data/stored.h"
#include "data/transforms/canvas.h"

typedef struct sfit_sample_spec {
    const sfit_hooks *hooks;
    sfit_frame input, output;
    int64_t timesteps;
    uint64_t elements;    /* of the input, at all steps for a sequence */
    sfit_storage storage; /* in which a batch holds them */
    bool is_sequence;
    bool takes_images;
    sfit_image_target image; /* if it does */
    float scale;
    const float *mean, *std; /* the model's; NULL if it has none */
    bool normalizes_arrays;
    sfit_resize_mode resize;
    int64_t outputs;   /* the most classes that there may be */
    bool takes_labels; /* or targets; false if the loss is against the input */
    bool takes_step_targets, takes_masks;
    bool needs_labels; /* one for each sample */
    sfit_mask_code mask_code;
    sfit_augmentation augmentation;
    /* From the data set's options. */
    bool wants_labels; /* or targets */
    bool crop_time;
    int64_t rules;
} sfit_sample_spec;

/* `timesteps` is 0 for the model's. */
sfit_sample_spec sfit_sample_spec_of(const sfit_model *model, int64_t timesteps);

typedef enum sfit_target_form {
    SFIT_NO_TARGETS,
    SFIT_SAMPLE_TARGETS,
    SFIT_STEP_TARGETS,
    SFIT_MASK_TARGETS /* a class for each pixel of the output */
} sfit_target_form;

static inline bool sfit_are_dense(sfit_target_form form) {
    return form == SFIT_SAMPLE_TARGETS || form == SFIT_STEP_TARGETS;
}

/* Of one sample's targets. */
uint64_t sfit_target_elements(const sfit_sample_spec *spec, sfit_target_form form);
/* The form that takes the most memory, of those that the model can use. */
sfit_target_form sfit_largest_targets(const sfit_sample_spec *spec);

/* What a stored array has in front of a frame's own axes. */
typedef struct sfit_extent {
    int64_t rows, steps;
} sfit_extent;

#define SFIT_NO_AXIS (-1)

sfit_stored_shape sfit_shape_of_array(sfit_extent extent, sfit_frame frame);

/* These fail with SFIT_INVALID, and name the file. */
sfit_status sfit_check_steps(const sfit_sample_spec *spec, int64_t steps, const char *path,
                             sfit_error *error);
/* Tells the form of the `targets` that go with inputs of this extent. */
sfit_status sfit_match_targets(const sfit_sample_spec *spec, const sfit_stored_shape *targets,
                               sfit_extent inputs, const char *path, const char *name,
                               sfit_target_form *form, sfit_error *error);

/* Where a sample's values lie in a stored array, in elements. */
typedef struct sfit_stretch {
    uint64_t first, count;
} sfit_stretch;

/* Of the first `length` steps of one row; `length` is 1 unless the input is a sequence. */
sfit_stretch sfit_target_stretch(const sfit_sample_spec *spec, sfit_target_form form,
                                 sfit_extent inputs, int64_t row, int64_t length);

#endif
