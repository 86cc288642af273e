/* What the kinds of source share. */
#include "data/sources/source.h"

#include <inttypes.h>
#include <math.h>

#include "base/error.h"

sfit_status sfit_source_require_images(const sfit_source *source, const char *what,
                                       sfit_error *error) {
    if (source->spec->takes_images) {
        return SFIT_OK;
    }
    const sfit_sample_spec *spec = source->spec;
    const sfit_extent extent = {SFIT_NO_AXIS, spec->is_sequence ? spec->timesteps : SFIT_NO_AXIS};
    const sfit_stored_shape shape = sfit_shape_of_array(extent, spec->input);
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s holds images, but the model takes %s of shape %s; images need an input "
                     "of shape [1 or 3, height, width] with the encoding \"direct\" or \"rate\"",
                     what, spec->is_sequence ? "sequences" : "samples",
                     sfit_stored_shape_text(&shape).text);
}

sfit_status sfit_source_check_room(const sfit_source *source, int64_t more, const char *path,
                                   sfit_error *error) {
    if (more > SFIT_MAX_SAMPLES - source->samples) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s brings the data past the limit of %" PRId64 " samples in a part", path,
                         SFIT_MAX_SAMPLES);
    }
    return SFIT_OK;
}

sfit_status sfit_column_range(const sfit_file *file, sfit_column column, uint64_t count,
                              sfit_value_range *range, sfit_error *error) {
    float values[4096];
    const size_t most = sizeof values / sizeof *values;
    *range = (sfit_value_range){INFINITY, -INFINITY};
    for (uint64_t first = 0; first < count; first += most) {
        const size_t piece = count - first < most ? count - first : most;
        SFIT_TRY(sfit_stored_read(file, column.dtype, column.offset, first, piece, values, error));
        for (size_t i = 0; i < piece; i++) {
            if (values[i] != floorf(values[i])) {
                *range = (sfit_value_range){NAN, NAN};
                return SFIT_OK;
            }
            *range =
                (sfit_value_range){fminf(range->least, values[i]), fmaxf(range->most, values[i])};
        }
    }
    return SFIT_OK;
}

sfit_status sfit_source_scan_labels(sfit_source *source, const sfit_file *file, sfit_column labels,
                                    uint64_t count, sfit_error *error) {
    sfit_value_range range;
    SFIT_TRY(sfit_column_range(file, labels, count, &range, error));
    if (isnan(range.least)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s has labels that are not whole numbers",
                         file->path);
    }
    const int64_t outputs = source->spec->outputs;
    if (range.least < 0 || range.most >= (float)outputs) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has labels from %.0f to %.0f, but the model has %" PRId64
                         " outputs, for labels 0 to %" PRId64
                         "; renumber the labels or widen the last layer",
                         file->path, range.least, range.most, outputs, outputs - 1);
    }
    if (range.most >= (float)source->label_count) {
        source->label_count = (size_t)range.most + 1;
    }
    return SFIT_OK;
}

sfit_status sfit_source_read_labels(const sfit_source *source, const sfit_file *file,
                                    sfit_column column, sfit_stretch rows, int32_t *labels,
                                    sfit_error *error) {
    float values[1024];
    const size_t most = sizeof values / sizeof *values;
    for (uint64_t done = 0; source->labelled && done < rows.count; done += most) {
        const size_t piece = rows.count - done < most ? rows.count - done : most;
        SFIT_TRY(sfit_stored_read(file, column.dtype, column.offset, rows.first + done, piece,
                                  values, error));
        for (size_t i = 0; i < piece; i++) {
            if (!(values[i] >= 0 && values[i] < (float)source->label_count)) {
                return sfit_fail_changed(file->path, error);
            }
            labels[done + i] = (int32_t)values[i];
        }
    }
    return SFIT_OK;
}

sfit_status sfit_source_note_targets(sfit_source *source, sfit_target_form form, bool is_first,
                                     const char *path, sfit_error *error) {
    static const char *const words[] = {
        [SFIT_NO_TARGETS] = "no \"targets\"",
        [SFIT_SAMPLE_TARGETS] = "one target for each sample",
        [SFIT_STEP_TARGETS] = "a target for every step",
        [SFIT_MASK_TARGETS] = "masks",
    };
    if (!is_first && form != source->targets) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s has %s, but the files before it have %s", path,
                         words[form], words[source->targets]);
    }
    source->targets = form;
    return SFIT_OK;
}

void sfit_source_note_inputs(sfit_source *source, sfit_dtype dtype,
                             const sfit_arrangement *stored) {
    source->has_floats |= !sfit_dtype_is_integer(dtype);
    if (!sfit_is_plain(source->spec, stored)) {
        source->changed = *stored;
    }
}

void sfit_source_scale(const sfit_source *source, sfit_dtype dtype, float *values, size_t count) {
    const float scale = source->spec->scale;
    if (sfit_dtype_is_integer(dtype) && scale != 1) {
        for (size_t i = 0; i < count; i++) {
            values[i] *= scale;
        }
    }
}

const void *sfit_run_holding(const void *groups, size_t count, size_t group_size, int64_t index) {
    const char *group = groups;
    while (count > 1) {
        const size_t half = count / 2;
        const void *middle = group + half * group_size;
        const bool is_later = *(const int64_t *)middle <= index;
        group = is_later ? middle : group;
        count = is_later ? count - half : half;
    }
    return group;
}
