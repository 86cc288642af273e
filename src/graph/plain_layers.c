/* The layers that have neither tensors nor state: their arguments and output shapes. */
#include "base/error.h"
#include "graph/reader.h"

#include <math.h>
#include <stdio.h>

static sfit_status read_pool(sfit_layer_reader *reader, sfit_pooling pooling) {
    sfit_fields *fields = &reader->fields;
    sfit_window *window = &reader->layer->pool.window;
    reader->layer->pool.pooling = pooling;
    window->size[0] = 1;
    sfit_field_require(fields, "kernel_size");
    sfit_field_pair(fields, "kernel_size", 1, window->size);
    window->stride[0] = window->size[0];
    window->stride[1] = window->size[1];
    if (!json_is_null(sfit_field(fields, "stride"))) {
        sfit_field_pair(fields, "stride", 1, window->stride);
    }
    sfit_field_pair(fields, "padding", 0, window->padding);
    if (window->padding[0] > window->size[0] / 2 || window->padding[1] > window->size[1] / 2) {
        sfit_field_reject(fields, "padding", "at most half of kernel_size");
    }
    sfit_field_fixed(fields, "ceil_mode", "false");
    SFIT_TRY(sfit_fields_finish(fields));
    return sfit_slide(reader, window, (const int32_t[2]){0, 0}, reader->input.channels);
}

sfit_status sfit_read_max_pool(sfit_layer_reader *reader) {
    sfit_field_fixed(&reader->fields, "dilation", "1");
    return read_pool(reader, SFIT_POOL_MAX);
}

sfit_status sfit_read_avg_pool(sfit_layer_reader *reader) {
    sfit_field_fixed(&reader->fields, "count_include_pad", "true");
    return read_pool(reader, SFIT_POOL_AVERAGE);
}

sfit_status sfit_read_max_pool1d(sfit_layer_reader *reader) {
    reader->fields.one_axis = true;
    return sfit_read_max_pool(reader);
}

sfit_status sfit_read_avg_pool1d(sfit_layer_reader *reader) {
    reader->fields.one_axis = true;
    return sfit_read_avg_pool(reader);
}

static sfit_frame flat_frame(int64_t features) {
    return (sfit_frame){.channels = (int32_t)features, .height = 1, .width = 1, .flat = true};
}

sfit_status sfit_read_global_pool(sfit_layer_reader *reader) {
    SFIT_TRY(sfit_fields_finish(&reader->fields));
    const sfit_frame input = reader->input;
    reader->layer->pool.pooling = SFIT_POOL_AVERAGE;
    reader->layer->pool.window =
        (sfit_window){.size = {input.height, input.width}, .stride = {input.height, input.width}};
    reader->layer->output = flat_frame(input.channels);
    return input.line ? SFIT_OK : sfit_require_image(reader);
}

sfit_status sfit_read_flatten(sfit_layer_reader *reader) {
    reader->layer->output = flat_frame(sfit_frame_elements(reader->input));
    return sfit_fields_finish(&reader->fields);
}

sfit_status sfit_read_dropout(sfit_layer_reader *reader) {
    static const char *const masks[] = {"per_step", "per_sequence", NULL};
    static const char *const dropped[] = {"element", "channel", "sample", NULL};
    sfit_fields *fields = &reader->fields;
    const float p = (float)sfit_field_number(fields, "p", SFIT_BELOW_ONE, 0.5);
    reader->layer->dropout.p = fminf(p, nextafterf(1, 0)); /* rounding must not make it 1 */
    reader->layer->dropout.per_step = sfit_field_choice(fields, "mask", masks) == 0;
    reader->layer->dropout.over = (sfit_dropped)sfit_field_choice(fields, "over", dropped);
    return sfit_fields_finish(fields);
}

/* One extent may be -1, and is then what the input's elements leave for it. */
static sfit_shape read_open_shape(sfit_layer_reader *reader) {
    const json_t *given = sfit_field(&reader->fields, "shape");
    sfit_shape shape = {(int32_t)sfit_min((int64_t)json_array_size(given), 3), {0}};
    int64_t left = sfit_frame_elements(reader->input);
    int32_t open = -1;
    for (int32_t axis = 0; axis < shape.rank; axis++) {
        int32_t extent = 0;
        (void)sfit_json_int(json_array_get(given, (size_t)axis), -1, INT32_MAX, &extent);
        shape.dims[axis] = extent;
        if (extent == -1 && open < 0) {
            open = axis;
        } else {
            left = extent > 0 && left % extent == 0 ? left / extent : 0;
        }
    }
    if (open < 0 || json_array_size(given) > 3) {
        return sfit_read_shape(&reader->fields);
    }
    if (left == 0) {
        char expected[128];
        (void)snprintf(expected, sizeof expected, "a shape that its input %s fills, with one -1",
                       sfit_frame_format(reader->input).text);
        sfit_field_reject(&reader->fields, "shape", expected);
    }
    shape.dims[open] = left;
    return shape;
}

sfit_status sfit_read_unflatten(sfit_layer_reader *reader) {
    const json_t *other = sfit_field(&reader->fields, "shape_of");
    if (!other) {
        const sfit_shape shape = read_open_shape(reader);
        SFIT_TRY(sfit_fields_finish(&reader->fields));
        return sfit_set_reshaped_output(reader, shape);
    }
    if (sfit_field(&reader->fields, "shape")) {
        sfit_field_reject(&reader->fields, "shape", "left out when there is a \"shape_of\"");
    }
    SFIT_TRY(sfit_fields_finish(&reader->fields));
    const int32_t own = (int32_t)(reader->layer - reader->model->layers);
    int32_t source = 0;
    const sfit_status status = sfit_find_source(reader->model, own, other, &source, reader->error);
    if (status != SFIT_OK) {
        sfit_error_prefix(reader->error, "\"shape_of\"");
        return status;
    }
    return sfit_set_reshaped_output(reader, sfit_frame_shape(sfit_frame_of(reader->model, source)));
}

sfit_status sfit_read_add(sfit_layer_reader *reader) {
    SFIT_TRY(sfit_fields_finish(&reader->fields));
    return sfit_check_inputs_agree(reader, -1);
}

sfit_status sfit_read_upsample(sfit_layer_reader *reader) {
    static const char *const modes[] = {"nearest", "bilinear", NULL};
    const sfit_bounds factors = {0, 65536, true, false, "a number above 0 and at most 65536"};
    sfit_fields *fields = &reader->fields;
    sfit_resampling *how = &reader->layer->upsample;
    sfit_field_require(fields, "scale_factor");
    sfit_field_numbers(fields, "scale_factor", factors, how->scale);
    how->bilinear = sfit_field_choice(fields, "mode", modes) == 1;
    how->align_corners = !json_is_null(sfit_field(fields, "align_corners")) &&
                         sfit_field_bool(fields, "align_corners", false);
    if (how->align_corners && !how->bilinear) {
        sfit_field_reject(fields, "align_corners", "false unless the mode is bilinear");
    }
    SFIT_TRY(sfit_fields_finish(fields));
    SFIT_TRY(sfit_require_image(reader));

    const int64_t extents[2] = {(int64_t)(reader->input.height * how->scale[0]),
                                (int64_t)(reader->input.width * how->scale[1])};
    return sfit_set_output(reader, reader->input.channels, extents, "scale_factor");
}

sfit_status sfit_read_pad(sfit_layer_reader *reader) {
    enum {
        LEFT,
        RIGHT,
        TOP,
        BOTTOM,
        SIDES
    };
    sfit_fields *fields = &reader->fields;
    sfit_field_require(fields, "padding");
    const json_t *given = sfit_field(fields, "padding");
    int32_t sides[SIDES] = {0};
    for (size_t side = 0; side < SIDES; side++) {
        const json_t *one = json_array_size(given) == SIDES ? json_array_get(given, side) : given;
        if (!sfit_json_int(one, -INT32_MAX / 4, INT32_MAX / 4, &sides[side])) {
            sfit_field_reject(fields, "padding", "a whole number, or [left, right, top, bottom]");
        }
    }
    SFIT_TRY(sfit_fields_finish(fields));
    SFIT_TRY(sfit_require_image(reader));

    reader->layer->origin[1] = sides[TOP];
    reader->layer->origin[2] = sides[LEFT];
    const int64_t extents[2] = {(int64_t)reader->input.height + sides[TOP] + sides[BOTTOM],
                                (int64_t)reader->input.width + sides[LEFT] + sides[RIGHT]};
    return sfit_set_output(reader, reader->input.channels, extents, "padding");
}

sfit_status sfit_read_relu(sfit_layer_reader *reader) {
    reader->layer->activation.type = SFIT_LEAKY_RELU;
    (void)sfit_field_bool(&reader->fields, "inplace", false); /* changes no result */
    return sfit_fields_finish(&reader->fields);
}

sfit_status sfit_read_leaky_relu(sfit_layer_reader *reader) {
    reader->layer->activation.negative_slope =
        (float)sfit_field_number(&reader->fields, "negative_slope", SFIT_NOT_NEGATIVE, 0.01);
    return sfit_read_relu(reader);
}

sfit_status sfit_read_sigmoid(sfit_layer_reader *reader) {
    reader->layer->activation.type = SFIT_SIGMOID;
    return sfit_fields_finish(&reader->fields);
}
