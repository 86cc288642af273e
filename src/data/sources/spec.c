#include "data/sources/spec.h"

#include <inttypes.h>

#include "base/error.h"

#define MAX_CLASSES (1 << 24) /* labels are read as floats, which are exact up to here */

static sfit_image_target image_target_of(const sfit_input_spec *input) {
    const sfit_frame frame = input->frame;
    sfit_image_target target = {frame.channels, frame.height, frame.width, {0}, {0}};
    for (int32_t c = 0; c < frame.channels; c++) {
        target.mean[c] = input->mean ? input->mean[c] : 0;
        target.std[c] = input->std ? input->std[c] : 1;
    }
    return target;
}

static uint64_t elements_of(sfit_frame frame, int64_t steps) {
    return sfit_mul((uint64_t)sfit_frame_elements(frame), (uint64_t)steps);
}

sfit_sample_spec sfit_sample_spec_of(const sfit_model *model, int64_t timesteps) {
    const sfit_frame frame = model->input.frame;
    sfit_sample_spec spec = {
        .hooks = &model->hooks,
        .input = frame,
        .output = model->layers[model->layer_count - 1].output,
        .timesteps = timesteps ? timesteps : model->timesteps,
        .is_sequence = model->input.encoding == SFIT_ENCODING_SEQUENCE,
        .storage = model->input.storage,
        .scale = model->input.scale,
        .mean = model->input.mean,
        .std = model->input.std,
        .normalizes_arrays = model->input.normalizes_arrays,
        .resize = model->input.resize,
        .rules = SFIT_DATA_RULES_NEWEST,
        .takes_labels = !model->loss.targets_input,
        .takes_step_targets = sfit_takes_step_targets(model),
        .takes_masks = sfit_takes_masks(model),
        .needs_labels = model->loss.needs_labels,
        .mask_code = {sfit_class_count(model), model->mask_values, model->loss.variant.ignores,
                      model->loss.variant.ignore_index},
        .augmentation = model->augmentation,
    };
    spec.outputs = sfit_min(
        spec.output.flat ? sfit_class_count(model) : sfit_frame_elements(spec.output), MAX_CLASSES);
    spec.elements = elements_of(frame, spec.is_sequence ? spec.timesteps : 1);
    spec.takes_images = !spec.is_sequence && sfit_frame_rank(frame) == 3 &&
                        (frame.channels == 1 || frame.channels == 3);
    if (spec.takes_images) {
        spec.image = image_target_of(&model->input);
    }
    return spec;
}

static sfit_frame mask_frame(const sfit_sample_spec *spec) {
    sfit_frame frame = spec->output;
    frame.channels = 1;
    return frame;
}

uint64_t sfit_target_elements(const sfit_sample_spec *spec, sfit_target_form form) {
    if (form == SFIT_MASK_TARGETS) {
        return elements_of(mask_frame(spec), 1);
    }
    return elements_of(spec->output,
                       form == SFIT_STEP_TARGETS ? spec->timesteps : form == SFIT_SAMPLE_TARGETS);
}

sfit_target_form sfit_largest_targets(const sfit_sample_spec *spec) {
    if (!spec->takes_labels) {
        return SFIT_NO_TARGETS;
    }
    if (spec->mask_code.ignores) {
        return SFIT_MASK_TARGETS;
    }
    return spec->takes_step_targets ? SFIT_STEP_TARGETS : SFIT_SAMPLE_TARGETS;
}

sfit_stored_shape sfit_shape_of_array(sfit_extent extent, sfit_frame frame) {
    sfit_stored_shape shape = {0};
    if (extent.rows != SFIT_NO_AXIS) {
        shape.dims[shape.rank++] = extent.rows;
    }
    if (extent.steps != SFIT_NO_AXIS) {
        shape.dims[shape.rank++] = extent.steps;
    }
    const sfit_shape own = sfit_frame_shape(frame);
    for (int32_t axis = 0; axis < own.rank; axis++) {
        shape.dims[shape.rank++] = own.dims[axis];
    }
    return shape;
}

sfit_status sfit_check_steps(const sfit_sample_spec *spec, int64_t steps, const char *path,
                             sfit_error *error) {
    if (steps > spec->timesteps && !spec->crop_time) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: the data has %" PRId64 " timesteps and the model %" PRId64
                         "; raise --timesteps, or give --crop-time to drop the later steps",
                         path, steps, spec->timesteps);
    }
    return SFIT_OK;
}

static int64_t target_steps(const sfit_sample_spec *spec, sfit_extent inputs) {
    return spec->is_sequence ? inputs.steps : spec->timesteps;
}

static sfit_status match_dense(const sfit_sample_spec *spec, const sfit_stored_shape *targets,
                               sfit_extent inputs, const char *path, const char *name,
                               sfit_target_form *form, sfit_error *error) {
    const sfit_stored_shape of_samples =
        sfit_shape_of_array((sfit_extent){inputs.rows, SFIT_NO_AXIS}, spec->output);
    const sfit_stored_shape of_steps =
        sfit_shape_of_array((sfit_extent){inputs.rows, target_steps(spec, inputs)}, spec->output);
    /* With one step the two agree, and then an axis for it decides. */
    const bool has_step_axis = spec->takes_step_targets && targets->rank > of_samples.rank &&
                               sfit_stored_shapes_agree(targets, &of_steps);
    *form = sfit_stored_shapes_agree(targets, &of_samples) && !has_step_axis ? SFIT_SAMPLE_TARGETS
                                                                             : SFIT_STEP_TARGETS;
    if (*form == SFIT_STEP_TARGETS && !sfit_stored_shapes_agree(targets, &of_steps)) {
        const bool are_labels = targets->rank == (inputs.rows != SFIT_NO_AXIS);
        return SFIT_FAIL(
            error, SFIT_INVALID, "%s: \"%s\" has shape %s, but the model needs %s%s%s%s", path,
            name, sfit_stored_shape_text(targets).text, sfit_stored_shape_text(&of_samples).text,
            spec->takes_step_targets ? " or " : "",
            spec->takes_step_targets ? sfit_stored_shape_text(&of_steps).text : "",
            are_labels ? "; give classes as \"labels\" or as folders" : "");
    }
    if (*form == SFIT_STEP_TARGETS && !spec->takes_step_targets) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"%s\" of shape %s has a target for every step, which needs a "
                         "loss with \"over_time\": \"each\"%s; or give targets of shape %s",
                         path, name, sfit_stored_shape_text(targets).text,
                         spec->is_sequence ? "" : " of the type \"mse\"",
                         sfit_stored_shape_text(&of_samples).text);
    }
    return SFIT_OK;
}

sfit_status sfit_match_targets(const sfit_sample_spec *spec, const sfit_stored_shape *targets,
                               sfit_extent inputs, const char *path, const char *name,
                               sfit_target_form *form, sfit_error *error) {
    if (spec->needs_labels) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has \"%s\", but the model's type of loss needs labels; give those, or "
                         "use cross_entropy or mse",
                         path, name);
    }
    const sfit_status dense = match_dense(spec, targets, inputs, path, name, form, error);
    if (!spec->takes_masks || (dense == SFIT_OK && !spec->mask_code.ignores)) {
        return dense;
    }
    const sfit_stored_shape of_masks =
        sfit_shape_of_array((sfit_extent){inputs.rows, SFIT_NO_AXIS}, mask_frame(spec));
    const sfit_stored_shape shown = sfit_stored_squeeze(&of_masks);
    *form = SFIT_MASK_TARGETS;
    if (sfit_stored_shapes_agree(targets, &of_masks)) {
        return SFIT_OK;
    }
    if (spec->mask_code.ignores) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: \"%s\" has shape %s, but loss.ignore_index needs masks of shape %s",
                         path, name, sfit_stored_shape_text(targets).text,
                         sfit_stored_shape_text(&shown).text);
    }
    const sfit_error reason = error ? *error : (sfit_error){""};
    return SFIT_FAIL(error, SFIT_INVALID, "%.900s; masks of classes would have the shape %s",
                     reason.message, sfit_stored_shape_text(&shown).text);
}

static sfit_stretch stretch_of(sfit_frame frame, int64_t steps, int64_t row, int64_t length) {
    return (sfit_stretch){sfit_mul(elements_of(frame, steps), (uint64_t)row),
                          elements_of(frame, length)};
}

sfit_stretch sfit_target_stretch(const sfit_sample_spec *spec, sfit_target_form form,
                                 sfit_extent inputs, int64_t row, int64_t length) {
    if (form != SFIT_STEP_TARGETS) {
        return stretch_of(form == SFIT_MASK_TARGETS ? mask_frame(spec) : spec->output, 1, row, 1);
    }
    return stretch_of(spec->output, target_steps(spec, inputs), row,
                      spec->is_sequence ? length : spec->timesteps);
}
