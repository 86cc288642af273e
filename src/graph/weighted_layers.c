/* Convolutions, linear layers and norms: their arguments, output shapes and tensors. */
#include "base/error.h"
#include "graph/reader.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* PyTorch draws both uniformly within 1 / sqrt(the elements in one row of the weight). */
static sfit_status add_weight_and_bias(sfit_layer_reader *reader, sfit_shape weight, bool bias) {
    double fan_in = 1;
    for (int32_t axis = 1; axis < weight.rank; axis++) {
        fan_in *= (double)weight.dims[axis];
    }
    const float spread = (float)(1 / sqrt(fan_in));
    const sfit_shape outputs = {1, {reader->layer->output.channels}};
    SFIT_TRY(sfit_add_tensor(reader, SFIT_ROLE_WEIGHT, weight, 0, spread));
    return bias ? sfit_add_tensor(reader, SFIT_ROLE_BIAS, outputs, 0, spread) : SFIT_OK;
}

/* PyTorch's arguments for the size of the input are not needed, but must be right if given. */
static void check_input_size(sfit_layer_reader *reader, const char *key) {
    const int32_t channels = reader->input.channels;
    if (sfit_field_int(&reader->fields, key, 1, INT32_MAX, channels) != channels) {
        char expected[96];
        (void)snprintf(expected, sizeof expected, "%d for an input of shape %s", channels,
                       sfit_frame_format(reader->input).text);
        sfit_field_reject(&reader->fields, key, expected);
    }
}

/* What both kinds of convolution read beside their window. */
typedef struct filters {
    int32_t channels, groups;
    bool bias;
} filters;

static filters read_filters(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_layer *layer = reader->layer;
    int32_t dilation[2] = {1, 1};
    layer->conv.window = (sfit_window){.size = {1, 1}, .stride = {1, 1}};
    sfit_field_require(fields, "out_channels");
    sfit_field_require(fields, "kernel_size");
    filters f = {.channels = sfit_field_int(fields, "out_channels", 1, INT32_MAX, 1)};
    sfit_field_pair(fields, "kernel_size", 1, layer->conv.window.size);
    sfit_field_pair(fields, "stride", 1, layer->conv.window.stride);
    sfit_field_pair(fields, "dilation", 1, dilation);
    for (int axis = 0; axis < 2; axis++) {
        /* Dilation means nothing to a filter of one tap. */
        layer->conv.gaps[axis] = layer->conv.window.size[axis] > 1 ? dilation[axis] - 1 : 0;
    }
    f.groups = sfit_field_int(fields, "groups", 1, INT32_MAX, 1);
    if (reader->input.channels % f.groups != 0 || f.channels % f.groups != 0) {
        char expected[96];
        (void)snprintf(expected, sizeof expected,
                       "a divisor of both the %d input and the %d output channels",
                       reader->input.channels, f.channels);
        sfit_field_reject(fields, "groups", expected);
    }
    f.bias = sfit_field_bool(fields, "bias", true);
    sfit_field_fixed(fields, "padding_mode", "\"zeros\"");
    check_input_size(reader, "in_channels");
    return f;
}

static void read_conv_padding(sfit_fields *fields, sfit_window *window, const int32_t gaps[2]) {
    static const char *const words[] = {"valid", "same", NULL};
    if (!json_is_string(sfit_field(fields, "padding"))) {
        sfit_field_pair(fields, "padding", 0, window->padding);
        return;
    }
    const bool same = sfit_field_choice(fields, "padding", words) == 1;
    for (int axis = 0; same && axis < 2; axis++) {
        const int64_t reach = sfit_reach(window->size[axis], gaps[axis]);
        window->padding[axis] = (int32_t)sfit_min(reach / 2, INT32_MAX);
        if (window->stride[axis] != 1) {
            sfit_field_reject(fields, "padding", "a number when there is a stride");
        } else if (reach % 2 == 0) {
            sfit_field_reject(fields, "padding",
                              "a number when \"same\" would pad one side more; put a zero_pad2d "
                              "layer first for that");
        }
    }
}

sfit_status sfit_read_conv(sfit_layer_reader *reader) {
    sfit_window *window = &reader->layer->conv.window;
    const filters f = read_filters(reader);
    read_conv_padding(&reader->fields, window, reader->layer->conv.gaps);
    SFIT_TRY(sfit_fields_finish(&reader->fields));

    SFIT_TRY(sfit_slide(reader, window, reader->layer->conv.gaps, f.channels));
    sfit_shape weight = {2, {f.channels, reader->input.channels / f.groups}};
    for (int axis = reader->fields.one_axis; axis < 2; axis++) {
        weight.dims[weight.rank++] = window->size[axis];
    }
    return add_weight_and_bias(reader, weight, f.bias);
}

sfit_status sfit_read_conv1d(sfit_layer_reader *reader) {
    reader->fields.one_axis = true;
    return sfit_read_conv(reader);
}

sfit_status sfit_read_transposed(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_window *window = &reader->layer->conv.window;
    const filters f = read_filters(reader);
    int32_t extra[2] = {0, 0};
    sfit_field_pair(fields, "padding", 0, window->padding);
    sfit_field_pair(fields, "output_padding", 0, extra);
    if (extra[0] >= window->stride[0] || extra[1] >= window->stride[1]) {
        sfit_field_reject(fields, "output_padding", "less than the stride");
    }
    SFIT_TRY(sfit_fields_finish(fields));
    SFIT_TRY(sfit_require_image(reader));

    int64_t extents[2] = {reader->input.height, reader->input.width};
    for (int axis = 0; axis < 2; axis++) {
        const int64_t padded = (extents[axis] - 1) * window->stride[axis] + extra[axis] +
                               sfit_reach(window->size[axis], reader->layer->conv.gaps[axis]);
        /* The padded size must fit as well, as it must for any convolution. */
        extents[axis] = padded > INT32_MAX ? padded : padded - 2 * (int64_t)window->padding[axis];
    }
    SFIT_TRY(sfit_set_output(reader, f.channels, extents, "padding"));
    const sfit_shape weight = {
        4, {reader->input.channels, f.channels / f.groups, window->size[0], window->size[1]}};
    return add_weight_and_bias(reader, weight, f.bias);
}

/* For a module that keeps its matrix under another key than "weight", as Norse's cells do. */
static sfit_status rename_weight(sfit_layer_reader *reader, const char *name) {
    char **own = &reader->model->tensors[reader->layer->tensors[SFIT_ROLE_WEIGHT]].name;
    for (size_t at = 0; at < reader->model->tensor_count; at++) {
        const char *other = reader->model->tensors[at].name;
        if (other != *own && strcmp(other, name) == 0) {
            return SFIT_FAIL(
                reader->error, SFIT_INVALID,
                "\"weight_name\": there is a tensor \"%s\" already; to share a layer's "
                "weights, use \"weights_of\"",
                name);
        }
    }
    char *copy = sfit_text(&reader->model->hooks, "%s", name);
    if (!copy) {
        return SFIT_FAIL_MEMORY(reader->error);
    }
    sfit_release(*own);
    *own = copy;
    return SFIT_OK;
}

sfit_status sfit_read_linear(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_layer *layer = reader->layer;
    const sfit_frame input = reader->input;
    if (!sfit_field_bool(fields, "per_position", input.line) && !input.flat) {
        SFIT_TRY(fields->status);
        return SFIT_FAIL(
            reader->error, SFIT_INVALID,
            "needs a flat input, but gets %s; add a flatten layer before it, or set "
            "\"per_position\" to true for a layer that acts on each position's channels",
            sfit_frame_format(input).text);
    }
    sfit_field_require(fields, "out_features");
    const int32_t features = sfit_field_int(fields, "out_features", 1, INT32_MAX, 1);
    const bool bias = sfit_field_bool(fields, "bias", true);
    const json_t *weight_name = sfit_field(fields, "weight_name");
    const size_t length = json_string_length(weight_name);
    if (weight_name && (length == 0 || length > SFIT_MAX_NAME_BYTES)) {
        sfit_field_reject(fields, "weight_name", "a text of 1 to 200 bytes");
    }
    check_input_size(reader, "in_features");
    SFIT_TRY(sfit_fields_finish(fields));

    layer->output.channels = features;
    if (!input.flat) {
        layer->kind = SFIT_LAYER_CONV;
        layer->conv.window = (sfit_window){.size = {1, 1}, .stride = {1, 1}};
        const int64_t extents[2] = {input.height, input.width};
        SFIT_TRY(sfit_set_output(reader, features, extents, "out_features"));
    }
    SFIT_TRY(add_weight_and_bias(reader, (sfit_shape){2, {features, input.channels}}, bias));
    return weight_name ? rename_weight(reader, json_string_value(weight_name)) : SFIT_OK;
}

sfit_status sfit_read_batch_norm(sfit_layer_reader *reader) {
    static const char *const statistics[] = {"per_step", "all_steps", "running", "once", NULL};
    sfit_fields *fields = &reader->fields;
    sfit_layer *layer = reader->layer;
    layer->norm.eps = sfit_field_number(fields, "eps", SFIT_POSITIVE, 1e-5);
    if (json_is_null(sfit_field(fields, "momentum"))) {
        sfit_field_unsupported(fields, "momentum"); /* PyTorch's cumulative average */
    }
    layer->norm.momentum = sfit_field_number(fields, "momentum", SFIT_ZERO_TO_ONE, 0.1);
    const int source = sfit_field_choice(fields, "statistics", statistics);
    layer->norm.per_step = source == 0;
    layer->norm.running = source == 2;
    layer->norm.once = source == 3;
    sfit_field_fixed(fields, "affine", "true");
    sfit_field_fixed(fields, "track_running_stats", "true");
    check_input_size(reader, "num_features");
    SFIT_TRY(sfit_fields_finish(fields));

    const sfit_shape shape = {1, {reader->input.channels}};
    SFIT_TRY(sfit_add_tensor(reader, SFIT_ROLE_WEIGHT, shape, 1, 0));
    SFIT_TRY(sfit_add_tensor(reader, SFIT_ROLE_BIAS, shape, 0, 0));
    SFIT_TRY(sfit_add_tensor(reader, SFIT_ROLE_RUNNING_MEAN, shape, 0, 0));
    return sfit_add_tensor(reader, SFIT_ROLE_RUNNING_VAR, shape, 1, 0);
}
