#include "data/formats/image/image.h"

#include <string.h>

#include "base/error.h"
#include "data/formats/image/codecs.h"
#include "kernels/tensor.h"

#define SIGNATURE_BYTES 12
#define LEAST_CODEC_BYTES (384 * 1024)     /* a baseline JPEG 6000 pixels wide */
#define MOST_CODEC_BYTES (4 * 1024 * 1024) /* a progressive one of SFIT_IMAGE_MAX_SIDE */

typedef struct format {
    const char *name;
    size_t offset, length;
    const char *signature;
    sfit_codec *decode; /* NULL: known only so that the reason for skipping it can name it */
} format;

static const format formats[] = {
    {"JPEG", 0, 2, "\xFF\xD8", sfit_decode_jpeg},
    {"PNG", 0, 4, "\x89PNG", sfit_decode_png},
    {"GIF", 0, 4, "GIF8", sfit_decode_gif},
    {"BMP", 0, 2, "BM", sfit_decode_bmp},
    {"WebP", 8, 4, "WEBP", NULL},
    {"TIFF", 0, 4, "II*\0", NULL},
    {"TIFF", 0, 4, "MM\0*", NULL},
    {"HEIF, AVIF or MP4", 4, 4, "ftyp", NULL},
    {"Photoshop", 0, 4, "8BPS", NULL},
};

static const format *format_of(const uint8_t *start) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (memcmp(start + formats[i].offset, formats[i].signature, formats[i].length) == 0) {
            return &formats[i];
        }
    }
    return NULL;
}

static uint64_t workspace_with(const sfit_image_target *target, int64_t codec_bytes) {
    /* The canvas takes less than 64 bytes for each row and column of the target. */
    return (uint64_t)codec_bytes + 64 * ((uint64_t)target->height + (uint64_t)target->width);
}

/* A larger model affords, and is likelier to be fed, larger images. */
uint64_t sfit_image_usual_workspace(const sfit_image_target *target) {
    const int64_t wanted = 32 * (int64_t)target->height * target->width;
    return workspace_with(target, sfit_min(sfit_max(wanted, LEAST_CODEC_BYTES), MOST_CODEC_BYTES));
}

uint64_t sfit_image_largest_workspace(const sfit_image_target *target) {
    return workspace_with(target, MOST_CODEC_BYTES);
}

bool sfit_is_image(const char *path) {
    uint8_t start[SIGNATURE_BYTES];
    sfit_file_peek(path, start, sizeof start);
    return format_of(start) != NULL;
}

static sfit_status decode(sfit_stream *stream, sfit_canvas *canvas, sfit_error *error) {
    uint8_t start[SIGNATURE_BYTES] = {0};
    if (sfit_stream_read(stream, start, sizeof start) == 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "the file is empty");
    }
    const format *found = format_of(start);
    if (!found) {
        return SFIT_FAIL(error, SFIT_INVALID, "not a JPEG, PNG, GIF or BMP image");
    }
    if (!found->decode) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s files cannot be read; convert it to PNG or JPEG",
                         found->name);
    }
    stream->position = 0;
    const sfit_status status = found->decode(stream, canvas, error);
    if (status == SFIT_INVALID) {
        sfit_error_prefix(error, "unreadable %s", found->name);
    }
    return status;
}

/* A codec's complaint may only be the echo of an I/O error or of a full workspace. */
static sfit_status conclude(sfit_status status, const sfit_stream *stream, sfit_canvas *canvas,
                            sfit_error *error) {
    if (stream->status != SFIT_OK) {
        return SFIT_FAIL(error, stream->status, "%s", stream->error.message);
    }
    if (canvas->workspace->exhausted) {
        return SFIT_FAIL_MEMORY(error);
    }
    if (status == SFIT_OK || (status == SFIT_INVALID && canvas->rows_added > 0)) {
        sfit_canvas_finish(canvas);
        return SFIT_OK;
    }
    return status;
}

sfit_status sfit_image_read(const sfit_file *file, sfit_canvas *canvas, sfit_error *error) {
    sfit_stream stream;
    sfit_stream_begin(&stream, file, 0, file->size);
    return conclude(decode(&stream, canvas, error), &stream, canvas, error);
}

sfit_status sfit_image_read_grey(const sfit_file *file, uint64_t offset, uint32_t width,
                                 uint32_t height, sfit_canvas *canvas, sfit_error *error) {
    SFIT_TRY(sfit_canvas_begin(canvas, width, height, error));
    sfit_stream stream;
    sfit_stream_begin(&stream, file, offset, offset + (uint64_t)width * height);
    for (int32_t y = 0; sfit_stream_read(&stream, canvas->row, width) == width; y++) {
        sfit_canvas_add_row(canvas, y, 1);
    }
    return conclude(SFIT_OK, &stream, canvas, error);
}
