/* Frames, and the rules for output shapes that several layer types share. */
#include "base/checked.h"
#include "base/error.h"
#include "graph/reader.h"

#include <inttypes.h>
#include <stdio.h>

sfit_shape sfit_frame_shape(sfit_frame frame) {
    if (frame.line) {
        return (sfit_shape){2, {frame.channels, frame.width}};
    }
    return frame.flat ? (sfit_shape){1, {frame.channels}}
                      : (sfit_shape){3, {frame.channels, frame.height, frame.width}};
}

sfit_frame_text sfit_frame_format(sfit_frame frame) {
    sfit_frame_text shape;
    if (frame.flat) {
        (void)snprintf(shape.text, sizeof shape.text, "[%d]", frame.channels);
    } else if (frame.line) {
        (void)snprintf(shape.text, sizeof shape.text, "[%d, %d]", frame.channels, frame.width);
    } else {
        (void)snprintf(shape.text, sizeof shape.text, "[%d, %d, %d]", frame.channels, frame.height,
                       frame.width);
    }
    return shape;
}

sfit_status sfit_frame_make(int64_t channels, int64_t height, int64_t width, sfit_frame *frame,
                            sfit_error *error) {
    if (sfit_mul(sfit_mul((uint64_t)channels, (uint64_t)height), (uint64_t)width) > INT32_MAX) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the shape [%" PRId64 ", %" PRId64 ", %" PRId64
                         "] is too large: one sample may have at most %d elements at one step",
                         channels, height, width, INT32_MAX);
    }
    *frame = (sfit_frame){(int32_t)channels, (int32_t)height, (int32_t)width, false, false};
    return SFIT_OK;
}

sfit_status sfit_frame_of_shape(sfit_shape shape, sfit_frame *frame, sfit_error *error) {
    SFIT_TRY(sfit_frame_make(shape.dims[0], shape.rank == 3 ? shape.dims[1] : 1,
                             shape.rank > 1 ? shape.dims[shape.rank - 1] : 1, frame, error));
    frame->flat = shape.rank == 1;
    frame->line = shape.rank == 2;
    return SFIT_OK;
}

sfit_shape sfit_read_shape(sfit_fields *fields) {
    sfit_field_require(fields, "shape");
    const json_t *given = sfit_field(fields, "shape");
    const size_t rank = json_array_size(given);
    sfit_shape shape = {0};
    bool valid = rank >= 1 && rank <= 3;
    for (; valid && (size_t)shape.rank < rank; shape.rank++) {
        int32_t extent = 1;
        valid = sfit_json_int(json_array_get(given, (size_t)shape.rank), 1, INT32_MAX, &extent);
        shape.dims[shape.rank] = extent;
    }
    if (!valid) {
        sfit_field_reject(fields, "shape",
                          "[channels, height, width], [channels, length] or [features] in whole "
                          "numbers above 0, without batch or time");
    }
    return shape;
}

sfit_status sfit_require_image(const sfit_layer_reader *reader) {
    const bool line = reader->fields.one_axis;
    if (sfit_frame_rank(reader->input) != (line ? 2 : 3)) {
        return SFIT_FAIL(reader->error, SFIT_INVALID, "needs an input of shape %s, but gets %s%s",
                         line ? "[channels, length]" : "[channels, height, width]",
                         sfit_frame_format(reader->input).text,
                         line || reader->input.line ? "; add a reshape layer before it" : "");
    }
    return SFIT_OK;
}

sfit_status sfit_set_output(sfit_layer_reader *reader, int32_t channels, const int64_t extents[2],
                            const char *key) {
    if (extents[0] < 1 || extents[1] < 1) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "its \"%s\" leaves nothing of an input of shape %s", key,
                         sfit_frame_format(reader->input).text);
    }
    sfit_frame *output = &reader->layer->output;
    SFIT_TRY(sfit_frame_make(channels, extents[0], extents[1], output, reader->error));
    output->line = reader->input.line;
    return SFIT_OK;
}

sfit_status sfit_set_reshaped_output(sfit_layer_reader *reader, sfit_shape shape) {
    sfit_frame *output = &reader->layer->output;
    SFIT_TRY(sfit_frame_of_shape(shape, output, reader->error));
    if (sfit_frame_elements(*output) != sfit_frame_elements(reader->input)) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "\"shape\" %s has %lld elements, but its input %s has %lld",
                         sfit_frame_format(*output).text, (long long)sfit_frame_elements(*output),
                         sfit_frame_format(reader->input).text,
                         (long long)sfit_frame_elements(reader->input));
    }
    return SFIT_OK;
}

static bool agree(sfit_shape a, sfit_shape b, int32_t free_axis) {
    bool alike = a.rank == b.rank;
    for (int32_t axis = 0; alike && axis < a.rank; axis++) {
        alike = axis == free_axis || a.dims[axis] == b.dims[axis];
    }
    return alike;
}

sfit_status sfit_check_inputs_agree(const sfit_layer_reader *reader, int32_t free_axis) {
    const sfit_frame first = reader->input;
    const char *wanted = free_axis < 0 ? "shape" : "shape but for the \"axis\"";
    for (int32_t i = 1; i < reader->layer->input_count; i++) {
        const int32_t source = reader->layer->inputs[i];
        const sfit_frame other = sfit_frame_of(reader->model, source);
        if (!agree(sfit_frame_shape(first), sfit_frame_shape(other), free_axis)) {
            return SFIT_FAIL(
                reader->error, SFIT_INVALID,
                "its \"inputs\" must have one %s, but the first has %s and \"%s\" has %s",
                free_axis == 0 && !first.line ? "height and width" : wanted,
                sfit_frame_format(first).text,
                source == SFIT_NETWORK_INPUT ? "input" : reader->model->layers[source].name,
                sfit_frame_format(other).text);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_slide(sfit_layer_reader *reader, const sfit_window *window, const int32_t gaps[2],
                       int32_t channels) {
    SFIT_TRY(sfit_require_image(reader));
    int64_t extents[2] = {reader->input.height, reader->input.width};
    for (int axis = 0; axis < 2; axis++) {
        const int64_t padded = extents[axis] + 2 * (int64_t)window->padding[axis];
        const int64_t reach = sfit_reach(window->size[axis], gaps[axis]);
        if (padded > INT32_MAX) {
            return SFIT_FAIL(reader->error, SFIT_INVALID, "a \"padding\" of %d is too large",
                             window->padding[axis]);
        }
        if (padded < reach && reader->input.line) {
            return SFIT_FAIL(reader->error, SFIT_INVALID,
                             "\"kernel_size\" %d%s does not fit an input of shape %s with padding "
                             "%d; use a longer input or fewer strides and pools",
                             window->size[1], gaps[1] ? " with its \"dilation\"" : "",
                             sfit_frame_format(reader->input).text, window->padding[1]);
        }
        if (padded < reach) {
            return SFIT_FAIL(
                reader->error, SFIT_INVALID,
                "\"kernel_size\" [%d, %d]%s does not fit an input of shape %s with "
                "padding [%d, %d]; use a larger input or fewer strides and pools",
                window->size[0], window->size[1], gaps[axis] ? " with its \"dilation\"" : "",
                sfit_frame_format(reader->input).text, window->padding[0], window->padding[1]);
        }
        extents[axis] = (padded - reach) / window->stride[axis] + 1;
    }
    return sfit_set_output(reader, channels, extents, "kernel_size");
}
