/* Group and layer norm, and the layer that mixes timesteps: their arguments and tensors. */
#include "base/error.h"
#include "graph/reader.h"

#include <math.h>
#include <stdio.h>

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
