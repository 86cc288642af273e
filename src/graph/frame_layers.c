/* Adaptive pools, group and layer norm, and the layer that mixes timesteps: their arguments and
 * tensors. */
#include "base/error.h"
#include "graph/reader.h"

#include <math.h>
#include <stdio.h>

/* As in PyTorch, null stands for the input's own size. */
static void read_output_size(sfit_layer_reader *reader, int64_t sizes[2]) {
    sfit_fields *fields = &reader->fields;
    const size_t first = fields->one_axis;
    sfit_field_require(fields, "output_size");
    const json_t *given = sfit_field(fields, "output_size");
    for (size_t axis = first; given && axis < 2; axis++) {
        const json_t *one =
            json_array_size(given) == 2 - first ? json_array_get(given, axis - first) : given;
        int32_t size = (int32_t)sizes[axis];
        if (!json_is_null(one) && !sfit_json_int(one, 1, INT32_MAX, &size)) {
            sfit_field_reject(fields, "output_size",
                              first ? "a whole number above 0"
                                    : "a whole number above 0, or a [height, width] of them");
        }
        sizes[axis] = size;
    }
}

/* Where the outputs divide the inputs it is an ordinary pool, which a neuron can take in. */
static sfit_status read_adaptive_pool(sfit_layer_reader *reader, sfit_pooling pooling) {
    sfit_layer *layer = reader->layer;
    const int64_t inputs[2] = {reader->input.height, reader->input.width};
    int64_t outputs[2] = {inputs[0], inputs[1]};
    read_output_size(reader, outputs);
    SFIT_TRY(sfit_fields_finish(&reader->fields));
    SFIT_TRY(sfit_require_image(reader));

    layer->pool.pooling = pooling;
    for (int axis = 0; axis < 2; axis++) {
        const int64_t n = inputs[axis];
        const int64_t m = outputs[axis];
        const int64_t most = n % m == 0 || m % n == 0 ? sfit_ceil_div(n, m) : n / m + 2;
        layer->pool.window.size[axis] = layer->pool.window.stride[axis] =
            (int32_t)sfit_min(most, n);
        layer->kind = n % m == 0 ? layer->kind : SFIT_LAYER_ADAPTIVE_POOL;
    }
    return sfit_set_output(reader, reader->input.channels, outputs, "output_size");
}

sfit_status sfit_read_adaptive_avg_pool(sfit_layer_reader *reader) {
    return read_adaptive_pool(reader, SFIT_POOL_AVERAGE);
}

sfit_status sfit_read_adaptive_avg_pool1d(sfit_layer_reader *reader) {
    reader->fields.one_axis = true;
    return read_adaptive_pool(reader, SFIT_POOL_AVERAGE);
}

sfit_status sfit_read_adaptive_max_pool(sfit_layer_reader *reader) {
    return read_adaptive_pool(reader, SFIT_POOL_MAX);
}

sfit_status sfit_read_adaptive_max_pool1d(sfit_layer_reader *reader) {
    reader->fields.one_axis = true;
    return read_adaptive_pool(reader, SFIT_POOL_MAX);
}

static sfit_status add_affine(sfit_layer_reader *reader, sfit_shape shape, bool weight, bool bias) {
    if (weight) {
        SFIT_TRY(sfit_add_tensor(reader, SFIT_ROLE_WEIGHT, shape, 1, 0));
    }
    return weight && bias ? sfit_add_tensor(reader, SFIT_ROLE_BIAS, shape, 0, 0) : SFIT_OK;
}

sfit_status sfit_read_group_norm(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_norm_sets *sets = &reader->layer->frame_norm;
    const int32_t channels = reader->input.channels;
    char expected[64];
    sfit_field_require(fields, "num_groups");
    sets->groups = sfit_field_int(fields, "num_groups", 1, INT32_MAX, 1);
    sets->channel_stride = 1;
    sets->eps = sfit_field_number(fields, "eps", SFIT_POSITIVE, 1e-5);
    if (channels % sets->groups != 0) {
        (void)snprintf(expected, sizeof expected, "a divisor of the input's %d channels", channels);
        sfit_field_reject(fields, "num_groups", expected);
    }
    if (sfit_field_int(fields, "num_channels", 1, INT32_MAX, channels) != channels) {
        (void)snprintf(expected, sizeof expected, "the input's %d", channels);
        sfit_field_reject(fields, "num_channels", expected);
    }
    const bool affine = sfit_field_bool(fields, "affine", true);
    SFIT_TRY(sfit_fields_finish(fields));
    return add_affine(reader, (sfit_shape){1, {channels}}, affine, true);
}

sfit_status sfit_read_layer_norm(sfit_layer_reader *reader) {
    enum {
        CHANNELS,
        FRAME,
        POSITIONS
    };
    static const char *const words[] = {"channels", "frame", "positions", NULL};
    sfit_fields *fields = &reader->fields;
    const sfit_frame input = reader->input;
    const int over = sfit_field_choice(fields, "over", words);
    const double eps = sfit_field_number(fields, "eps", SFIT_POSITIVE, 1e-5);
    const bool affine = sfit_field_bool(fields, "elementwise_affine", true);
    const bool bias = sfit_field_bool(fields, "bias", true);
    if (over == POSITIONS && input.flat) {
        sfit_field_reject(fields, "over", "\"channels\" for a flat input, which has no positions");
    }
    SFIT_TRY(sfit_fields_finish(fields));

    const int32_t channel_strides[] = {1, input.height * input.width, 0};
    reader->layer->frame_norm = (sfit_norm_sets){.groups = over == POSITIONS ? input.channels : 1,
                                                 .each_position = over == CHANNELS,
                                                 .channel_stride = channel_strides[over],
                                                 .pixel_stride = over != CHANNELS,
                                                 .eps = eps};
    const sfit_shape frame = sfit_frame_shape(input);
    const sfit_shape shapes[] = {
        {1, {input.channels}}, frame, {frame.rank - 1, {frame.dims[1], frame.dims[2]}}};
    return add_affine(reader, shapes[over], affine, bias);
}

/* The weights start as a linear layer's do. The bias starts at -1, the threshold's negative. */
sfit_status sfit_read_mix(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_mixing *how = &reader->layer->mix;
    const int64_t steps = reader->model->timesteps;
    const bool bias = sfit_field_bool(fields, "bias", true);
    how->sliding = sfit_field_bool(fields, "sliding", false);
    if (how->sliding) {
        sfit_field_require(fields, "band");
    }
    how->band = sfit_field_int(fields, "band", 1, SFIT_MAX_TIMESTEPS, 0);
    SFIT_TRY(sfit_fields_finish(fields));

    how->band = how->sliding ? how->band : (int32_t)sfit_min(how->band, steps);
    const sfit_shape weight =
        how->sliding ? (sfit_shape){1, {how->band}} : (sfit_shape){2, {steps, steps}};
    const sfit_shape offsets = how->sliding ? (sfit_shape){0} : (sfit_shape){2, {steps, 1}};
    const float spread = (float)(1 / sqrt((double)weight.dims[0]));
    SFIT_TRY(sfit_add_tensor(reader, SFIT_ROLE_WEIGHT, weight, 0, spread));
    return bias ? sfit_add_tensor(reader, SFIT_ROLE_BIAS, offsets, -1, 0) : SFIT_OK;
}
