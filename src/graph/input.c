/* The "input" section. */
#include "base/error.h"
#include "base/hooks.h"
#include "graph/reader.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_IMAGE_CHANNELS 1024
#define MAX_NORMALIZED_CHANNELS 65536

/* One number for every channel, or a list with one for each. */
static void read_per_channel(sfit_fields *fields, const char *key, sfit_bounds range,
                             double fallback, float *values, int32_t channels) {
    const json_t *given = sfit_field(fields, key);
    const size_t listed = json_array_size(given);
    for (size_t channel = 0; channel < (size_t)channels; channel++) {
        const json_t *element = given;
        if (listed == 1 || listed == (size_t)channels) {
            element = json_array_get(given, channel % listed);
        }
        double value = fallback;
        if (given && !sfit_json_number(element, range, &value)) {
            char expected[96];
            (void)snprintf(expected, sizeof expected, "%s, or a list of %d: one for each channel",
                           range.words, channels);
            sfit_field_reject(fields, key, expected);
            return;
        }
        values[channel] = (float)value;
    }
}

static sfit_status read_normalisation(const sfit_hooks *hooks, sfit_input_spec *input,
                                      sfit_fields *fields) {
    const int32_t channels = input->frame.channels;
    const bool is_image = sfit_frame_rank(input->frame) == 3 && channels <= MAX_IMAGE_CHANNELS;
    if (!input->normalizes_arrays && !is_image) {
        return SFIT_FAIL(fields->error, SFIT_INVALID,
                         "\"mean\" and \"std\" are for images, and the shape %s is not an image's "
                         "[channels, height, width]; to apply them to arrays, set "
                         "\"normalize_arrays\" to true",
                         sfit_frame_format(input->frame).text);
    }
    if (channels > MAX_NORMALIZED_CHANNELS) {
        return SFIT_FAIL(fields->error, SFIT_INVALID,
                         "\"mean\" and \"std\" are for at most %d channels or features",
                         MAX_NORMALIZED_CHANNELS);
    }
    input->mean = sfit_allocate(hooks, (size_t)channels, sizeof *input->mean);
    input->std = sfit_allocate(hooks, (size_t)channels, sizeof *input->std);
    if (!input->mean || !input->std) {
        return SFIT_FAIL_MEMORY(fields->error);
    }
    read_per_channel(fields, "mean", SFIT_ANY_NUMBER, 0, input->mean, channels);
    read_per_channel(fields, "std", SFIT_POSITIVE, 1, input->std, channels);
    return fields->status;
}

static sfit_status check_narrow(const sfit_input_spec *input, sfit_error *error) {
    const char *dtype = sfit_input_dtype(input->storage);
    if (input->encoding != SFIT_ENCODING_SEQUENCE) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a \"dtype\" of \"%s\" is for \"encoding\": \"sequence\"; leave it out",
                         dtype);
    }
    if (input->normalizes_arrays || !(input->scale > 0)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a \"dtype\" of \"%s\" holds whole numbers times a positive \"scale\", so "
                         "it cannot go with %s; leave one of them out",
                         dtype, input->normalizes_arrays ? "\"normalize_arrays\"" : "this one");
    }
    return SFIT_OK;
}

sfit_status sfit_read_input(sfit_model *model, json_t *section, sfit_error *error) {
    static const char *const encodings[] = {"direct", "sequence", "rate", NULL};
    static const char *const resamplings[] = {"none", "bilinear", "nearest", "area", NULL};
    static const char *const dtypes[] = {"float32", "uint8", "bits", NULL};
    static const sfit_storage storages[] = {SFIT_F32, SFIT_COUNTS, SFIT_BITS};
    sfit_input_spec *input = &model->input;
    sfit_fields fields = sfit_fields_of(section, error);
    const sfit_shape shape = sfit_read_shape(&fields);
    input->encoding = (sfit_encoding)sfit_field_choice(&fields, "encoding", encodings);
    input->scale = (float)sfit_field_number(&fields, "scale", SFIT_ANY_NUMBER, 1);
    const bool has_mean = sfit_field(&fields, "mean") != NULL;
    const bool has_std = sfit_field(&fields, "std") != NULL;
    input->normalizes_arrays = sfit_field_bool(&fields, "normalize_arrays", false);
    input->resize = (sfit_resize_mode)sfit_field_choice(&fields, "resize", resamplings);
    input->storage = storages[sfit_field_choice(&fields, "dtype", dtypes)];
    SFIT_TRY(sfit_fields_finish(&fields));
    SFIT_TRY(input->storage == SFIT_F32 ? SFIT_OK : check_narrow(input, error));
    if (input->normalizes_arrays && !has_mean && !has_std) {
        return SFIT_FAIL(error, SFIT_INVALID, "\"normalize_arrays\" needs a \"mean\" or a \"std\"");
    }
    SFIT_TRY(sfit_frame_of_shape(shape, &input->frame, error));
    if (input->resize != SFIT_RESAMPLE_NEVER && shape.rank < 3) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"resize\" needs a shape of [channels, height, width], not %s",
                         input->frame.flat ? "a flat one" : sfit_frame_format(input->frame).text);
    }
    return has_mean || has_std ? read_normalisation(&model->hooks, input, &fields) : SFIT_OK;
}
