#include "data/sources/arrangement.h"

#include <string.h>

#include "base/error.h"

static int32_t leading_axes(const sfit_sample_spec *spec, bool has_rows) {
    return has_rows + spec->is_sequence;
}

static int32_t full_rank(const sfit_sample_spec *spec, bool has_rows) {
    return leading_axes(spec, has_rows) + sfit_frame_shape(spec->input).rank;
}

static sfit_stored_shape frame_axes(const sfit_sample_spec *spec, const sfit_arrangement *stored) {
    const int64_t channels = spec->input.channels;
    const sfit_stored_shape first = {3, {channels, stored->height, stored->width}};
    const sfit_stored_shape last = {3, {stored->height, stored->width, channels}};
    return sfit_stored_squeeze(stored->is_channels_last ? &last : &first);
}

static bool has_axes_at(const sfit_stored_shape *shape, int32_t at, const sfit_stored_shape *axes) {
    return at >= 0 && at + axes->rank <= shape->rank &&
           memcmp(shape->dims + at, axes->dims, (size_t)axes->rank * sizeof *axes->dims) == 0;
}

/* Whether the shape ends in this frame, and has rows and steps in front of it. */
static bool find_extent(const sfit_sample_spec *spec, const sfit_stored_shape *shape, bool has_rows,
                        sfit_arrangement *found) {
    const sfit_stored_shape axes = sfit_stored_squeeze(shape);
    const sfit_stored_shape frame = frame_axes(spec, found);
    const int32_t count = axes.rank - frame.rank;
    if (!has_axes_at(&axes, count, &frame) || count > leading_axes(spec, has_rows)) {
        return false;
    }
    const bool has_many_rows =
        has_rows && (count == leading_axes(spec, has_rows) || (count > 0 && shape->dims[0] != 1));
    const int64_t steps = count > has_many_rows ? axes.dims[count - 1] : 1;
    const int64_t rows = has_many_rows ? axes.dims[0] : 1;
    found->extent =
        (sfit_extent){has_rows ? rows : SFIT_NO_AXIS, spec->is_sequence ? steps : SFIT_NO_AXIS};
    /* Still frames are more likely meant for another encoding than as sequences of one step. */
    return !spec->is_sequence || steps > 1 ||
           (steps == 1 && (spec->timesteps == 1 || shape->rank >= full_rank(spec, has_rows)));
}

/* Any other axis as long as the channels could be the channels. */
static bool is_unambiguous(const sfit_sample_spec *spec, const sfit_arrangement *found) {
    const int32_t channels = spec->input.channels;
    return !found->is_channels_last || (found->height != channels && found->width != channels &&
                                        found->extent.steps != channels);
}

static bool take_sides(const sfit_stored_shape *shape, sfit_arrangement *found) {
    const sfit_stored_shape axes = sfit_stored_squeeze(shape);
    const int32_t at = axes.rank - 2 - found->is_channels_last;
    if (at < 0 || sfit_min(axes.dims[at], axes.dims[at + 1]) < 1 ||
        sfit_max(axes.dims[at], axes.dims[at + 1]) > SFIT_MAX_RESIZED_SIDE) {
        return false;
    }
    found->height = (int32_t)axes.dims[at];
    found->width = (int32_t)axes.dims[at + 1];
    return true;
}

/* The plainest reading that fits is taken. */
static bool arrange(const sfit_sample_spec *spec, const sfit_stored_shape *shape, bool has_rows,
                    bool may_resize, sfit_arrangement *found) {
    for (int way = 0; way < (may_resize ? 4 : 2); way++) {
        *found = (sfit_arrangement){.height = spec->input.height,
                                    .width = spec->input.width,
                                    .is_channels_last = way % 2 == 1};
        if ((!found->is_channels_last || spec->input.channels > 1) &&
            (way < 2 || take_sides(shape, found)) && find_extent(spec, shape, has_rows, found) &&
            is_unambiguous(spec, found)) {
            return true;
        }
    }
    return false;
}

bool sfit_arrange(const sfit_sample_spec *spec, const sfit_stored_shape *shape, bool has_rows,
                  sfit_arrangement *found) {
    return arrange(spec, shape, has_rows, spec->resize != SFIT_RESAMPLE_NEVER, found);
}

/* ---- Refusals ------------------------------------------------------------------------------ */

/* The steps of an array that has the frame's axes first and time last, or else 0. */
static int64_t steps_at_the_end(const sfit_sample_spec *spec, const sfit_stored_shape *shape,
                                bool has_rows) {
    if (!spec->is_sequence || shape->rank < has_rows + 2) {
        return 0;
    }
    sfit_stored_shape moved = *shape;
    moved.dims[has_rows] = shape->dims[shape->rank - 1];
    memcpy(moved.dims + has_rows + 1, shape->dims + has_rows,
           (size_t)(shape->rank - has_rows - 1) * sizeof *shape->dims);
    sfit_arrangement found;
    return sfit_arrange(spec, &moved, has_rows, &found) ? found.extent.steps : 0;
}

static const char *remedy_for(const sfit_sample_spec *spec, const sfit_stored_shape *shape,
                              bool has_rows) {
    sfit_arrangement found = {.height = spec->input.height, .width = spec->input.width};
    sfit_sample_spec other = *spec;
    other.is_sequence = !spec->is_sequence;
    if (steps_at_the_end(spec, shape, has_rows) > 0) {
        return has_rows ? "; time is last: save np.moveaxis(inputs, -1, 1)"
                        : "; time is last: save np.moveaxis(frames, -1, 0)";
    }
    found.is_channels_last = true;
    if (find_extent(spec, shape, has_rows, &found)) {
        return "; more than one axis could be the channels: put them before the height and width";
    }
    if (sfit_arrange(&other, shape, has_rows, &found)) {
        return spec->is_sequence
                   ? "; for a model that is shown one frame at every step, set its input's "
                     "\"encoding\" to \"direct\" or \"rate\""
                   : "; for a model that takes them in turn, set its input's \"encoding\" to "
                     "\"sequence\"";
    }
    if (sfit_frame_rank(spec->input) == 3 && arrange(spec, shape, has_rows, true, &found)) {
        return "; to resize them as F.interpolate does, add --set input.resize=bilinear";
    }
    return "";
}

sfit_status sfit_refuse_shape(const sfit_sample_spec *spec, const sfit_stored_shape *shape,
                              bool has_rows, const char *path, const char *name,
                              sfit_error *error) {
    sfit_extent extent = {SFIT_NO_AXIS, SFIT_NO_AXIS};
    if (has_rows) {
        extent.rows = shape->rank > 0 ? shape->dims[0] : 1;
    }
    if (spec->is_sequence) {
        const int64_t steps = steps_at_the_end(spec, shape, has_rows);
        extent.steps = steps > 0 ? steps : spec->timesteps;
    }
    const sfit_stored_shape wanted = sfit_shape_of_array(extent, spec->input);
    return SFIT_FAIL(
        error, SFIT_INVALID, "%s: \"%s\" has shape %s, but the model needs %s%s%s", path, name,
        sfit_stored_shape_text(shape).text, sfit_stored_shape_text(&wanted).text,
        spec->is_sequence && !has_rows ? ", time first" : "", remedy_for(spec, shape, has_rows));
}

/* ---- Reading ------------------------------------------------------------------------------- */

bool sfit_is_resized(const sfit_sample_spec *spec, const sfit_arrangement *stored) {
    return stored->height != spec->input.height || stored->width != spec->input.width;
}

bool sfit_is_plain(const sfit_sample_spec *spec, const sfit_arrangement *stored) {
    return !stored->is_channels_last && !sfit_is_resized(spec, stored);
}

sfit_stretch sfit_stored_stretch(const sfit_sample_spec *spec, const sfit_arrangement *stored,
                                 int64_t row, int64_t length) {
    const uint64_t frame = sfit_mul((uint64_t)spec->input.channels,
                                    (uint64_t)stored->height * (uint64_t)stored->width);
    const uint64_t steps = (uint64_t)sfit_max(stored->extent.steps, 1);
    return (sfit_stretch){sfit_mul(sfit_mul(frame, steps), (uint64_t)row),
                          sfit_mul(frame, (uint64_t)length)};
}

sfit_placer sfit_placer_for(const sfit_sample_spec *spec, const sfit_arrangement *stored,
                            int64_t row, int64_t length, float *values) {
    return (sfit_placer){
        .sizes = {sfit_max(stored->extent.rows, 1), sfit_max(stored->extent.steps, 1),
                  spec->input.channels, stored->height, stored->width},
        .is_channels_last = stored->is_channels_last,
        .row = row,
        .length = length,
        .frame = spec->input,
        .resampling = spec->resize,
        .values = values,
    };
}
