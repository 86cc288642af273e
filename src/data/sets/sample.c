/* From what a source reads to what a net is given: checked, mapped, padded, augmented and
 * normalised. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "data/sets/dataset.h"

static void pad(float *values, uint64_t filled, uint64_t elements) {
    memset(values + filled, 0, (elements - filled) * sizeof *values);
}

static sfit_planes planes_of(float *values, uint64_t elements, sfit_frame frame) {
    return (sfit_planes){values, (int64_t)elements / frame.height / frame.width, frame.height,
                         frame.width};
}

static bool are_maps(sfit_frame frame) {
    return frame.height > 1 || frame.width > 1;
}

/* The canvas has cropped it, from the original. What enters is black. */
static void augment_image(const sfit_image_target *image, const sfit_sample *sample) {
    for (int32_t c = 0; c < image->channels; c++) {
        const sfit_planes plane = {sample->values + (int64_t)c * image->height * image->width, 1,
                                   image->height, image->width};
        sfit_move_planes(plane, &sample->variation, (0 - image->mean[c]) / image->std[c]);
    }
}

static sfit_status augment_array(sfit_planes planes, const sfit_sample *sample, sfit_error *error) {
    if (sfit_crops(sample->variation.augmentation)) {
        const sfit_box box = sfit_draw_box(&sample->variation, planes.width, planes.height);
        SFIT_TRY(sfit_crop_planes(planes, box, sample->workspace, error));
    }
    sfit_move_planes(planes, &sample->variation, 0);
    return SFIT_OK;
}

static void normalise(const sfit_sample_spec *spec, const sfit_sample *sample) {
    const int64_t pixels = (int64_t)spec->input.height * spec->input.width;
    float *plane = sample->values;
    for (int64_t i = 0; i < (int64_t)sample->length * spec->input.channels; i++, plane += pixels) {
        const float mean = spec->mean[i % spec->input.channels];
        const float std = spec->std[i % spec->input.channels];
        for (int64_t at = 0; at < pixels; at++) {
            plane[at] = (plane[at] - mean) / std;
        }
    }
}

static uint64_t filled_targets(const sfit_dataset *dataset, const sfit_sample *sample) {
    const sfit_extent whole = {1, dataset->spec.timesteps};
    return dataset->targets == SFIT_NO_TARGETS
               ? 0
               : sfit_target_stretch(&dataset->spec, dataset->targets, whole, 0, sample->length)
                     .count;
}

/* A neuron would hide such a value from the loss, and only the gradients would show it. */
static sfit_status check_finite(const sfit_dataset *dataset, int64_t index, const char *what,
                                const float *values, uint64_t count, sfit_error *error) {
    uint64_t at = 0;
    while (at < count && fabsf(values[at]) <= FLT_MAX) {
        at++;
    }
    if (at == count) {
        return SFIT_OK;
    }
    sfit_sample_name name = {""};
    (void)sfit_dataset_sample(dataset, index, &name);
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s has a value that is not finite: element %" PRIu64 " of its %s is %s; "
                     "repair or remove that sample",
                     name.text, at, what, isnan(values[at]) ? "NaN" : "infinite, or too large");
}

static sfit_status check_arrays(const sfit_dataset *dataset, int64_t index, sfit_sample *sample,
                                sfit_error *error) {
    if (dataset->spec.rules == SFIT_DATA_RULES_0_1_0) {
        return SFIT_OK;
    }
    sample->is_spoiled = check_finite(dataset, index, "inputs", sample->values,
                                      sfit_filled(&dataset->spec, sample), error) != SFIT_OK ||
                         check_finite(dataset, index, "targets", sample->targets,
                                      filled_targets(dataset, sample), error) != SFIT_OK;
    return sample->is_spoiled ? SFIT_INVALID : SFIT_OK;
}

static sfit_planes mask_of(const sfit_sample_spec *spec, const sfit_sample *sample) {
    return (sfit_planes){sample->targets, 1, spec->output.height, spec->output.width};
}

/* A mask that is an image has had this done as it was decoded. */
static sfit_status prepare_mask(const sfit_dataset *dataset, int64_t index, sfit_sample *sample,
                                sfit_error *error) {
    const sfit_sample_spec *spec = &dataset->spec;
    const sfit_planes mask = mask_of(spec, sample);
    if (sfit_mask_translate(&spec->mask_code, "its mask", mask.values,
                            sfit_target_elements(spec, SFIT_MASK_TARGETS), error) != SFIT_OK) {
        sfit_sample_name name = {""};
        (void)sfit_dataset_sample(dataset, index, &name);
        sfit_error_prefix(error, "%s", name.text);
        sample->is_spoiled = true;
        return SFIT_INVALID;
    }
    return sfit_crops(sample->variation.augmentation)
               ? sfit_mask_crop(mask, sfit_draw_box(&sample->variation, mask.width, mask.height),
                                sample->workspace, error)
               : SFIT_OK;
}

static sfit_status complete_arrays(const sfit_dataset *dataset, sfit_sample *sample,
                                   sfit_error *error) {
    const sfit_sample_spec *spec = &dataset->spec;
    const bool augments = sample->variation.augmentation != NULL;
    const uint64_t inputs = sfit_filled(spec, sample);
    pad(sample->values, inputs, spec->elements);
    if (augments) {
        SFIT_TRY(augment_array(planes_of(sample->values, inputs, spec->input), sample, error));
    }
    if (spec->normalizes_arrays) {
        normalise(spec, sample);
    }
    if (dataset->targets == SFIT_NO_TARGETS || dataset->targets == SFIT_MASK_TARGETS) {
        return SFIT_OK;
    }
    const uint64_t targets = filled_targets(dataset, sample);
    pad(sample->targets, targets, sfit_target_elements(spec, dataset->targets));
    return augments && are_maps(spec->output)
               ? augment_array(planes_of(sample->targets, targets, spec->output), sample, error)
               : SFIT_OK;
}

sfit_status sfit_dataset_read(const sfit_dataset *dataset, int64_t index, sfit_sample *sample,
                              sfit_error *error) {
    const sfit_origin origin = sfit_origin_of(dataset, index);
    const sfit_source *source = &dataset->sources[origin.source];
    const bool has_mask = dataset->targets == SFIT_MASK_TARGETS;
    sfit_workspace_clear(sample->workspace);
    sample->length = 1;
    SFIT_TRY(source->kind->read(source, origin.index, sample, error));
    if (dataset->labelled) {
        sample->label = dataset->classes.by_label[origin.source][sample->label];
    }
    if (!source->kind->gives_images) {
        SFIT_TRY(check_arrays(dataset, index, sample, error));
        SFIT_TRY(complete_arrays(dataset, sample, error));
        SFIT_TRY(has_mask ? prepare_mask(dataset, index, sample, error) : SFIT_OK);
    } else if (sample->variation.augmentation) {
        augment_image(&dataset->spec.image, sample);
    }
    if (has_mask) {
        sfit_mask_finish(&dataset->spec.mask_code, mask_of(&dataset->spec, sample),
                         &sample->variation);
    }
    return SFIT_OK;
}

sfit_status sfit_dataset_check_augmentation(const sfit_dataset *dataset, sfit_error *error) {
    const sfit_frame input = dataset->spec.input;
    const sfit_frame output = dataset->spec.output;
    if (dataset->targets != SFIT_NO_TARGETS && are_maps(output) &&
        (output.height != input.height || output.width != input.width)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: targets of %dx%d cannot be cropped, flipped or shifted along with "
                         "inputs of %dx%d; remove the model's \"augment\", or make its output as "
                         "high and wide as its input",
                         dataset->path.text, output.height, output.width, input.height,
                         input.width);
    }
    return SFIT_OK;
}
