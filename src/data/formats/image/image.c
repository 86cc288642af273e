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
    sfit_image_support support;
    sfit_codec *decode; /* NULL: known only so that the reason for skipping it can name it */
    sfit_codec_measure *measure;
} format;

#define ADDED SFIT_IMAGE_READ_AFTER_0_1_0

static const format formats[] = {
    {"JPEG", 0, 2, "\xFF\xD8", SFIT_IMAGE_READ, sfit_decode_jpeg, NULL},
    {"PNG", 0, 4, "\x89PNG", SFIT_IMAGE_READ, sfit_decode_png, NULL},
    {"GIF", 0, 4, "GIF8", SFIT_IMAGE_READ, sfit_decode_gif, NULL},
    {"BMP", 0, 2, "BM", SFIT_IMAGE_READ, sfit_decode_bmp, NULL},
    {"WebP", 8, 4, "WEBP", ADDED, sfit_decode_webp, sfit_measure_webp},
    {"TIFF", 0, 4, "II*\0", ADDED, sfit_decode_tiff, sfit_measure_tiff},
    {"TIFF", 0, 4, "MM\0*", ADDED, sfit_decode_tiff, sfit_measure_tiff},
    {"TIFF", 0, 4, "II+\0", ADDED, sfit_decode_tiff, sfit_measure_tiff},
    {"TIFF", 0, 4, "MM\0+", ADDED, sfit_decode_tiff, sfit_measure_tiff},
    {"HEIF, AVIF or MP4", 4, 4, "ftyp", SFIT_IMAGE_UNREADABLE, NULL, NULL},
    {"Photoshop", 0, 4, "8BPS", SFIT_IMAGE_UNREADABLE, NULL, NULL},
};

static const format *format_of(const uint8_t *start) {
    static const format netpbm = {.name = "PPM", .support = ADDED, .decode = sfit_decode_netpbm};
    static const format unknown = {.support = SFIT_NOT_AN_IMAGE};
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (memcmp(start + formats[i].offset, formats[i].signature, formats[i].length) == 0) {
            return &formats[i];
        }
    }
    const bool is_netpbm = start[0] == 'P' && start[1] >= '1' && start[1] <= '6' && start[2] &&
                           strchr(" \t\r\n#", start[2]);
    return is_netpbm ? &netpbm : &unknown;
}

static const format *format_in(sfit_file_reader *reader) {
    uint8_t start[SIGNATURE_BYTES] = {0};
    sfit_file_reader_read(reader, start, sizeof start);
    reader->position = 0;
    return format_of(start);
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

sfit_image_support sfit_image_support_of(const char *path) {
    uint8_t start[SIGNATURE_BYTES];
    sfit_file_peek(path, start, sizeof start);
    return format_of(start)->support;
}

sfit_status sfit_image_measure(const sfit_file *file, sfit_image_support *support, uint64_t *bytes,
                               sfit_error *error) {
    sfit_file_reader reader;
    sfit_file_reader_begin(&reader, file, 0, file->size);
    const format *found = format_in(&reader);
    *support = found->support;
    *bytes = 0;
    const sfit_status status = found->measure ? found->measure(&reader, bytes, error) : SFIT_OK;
    if (reader.status != SFIT_OK) {
        return SFIT_FAIL(error, reader.status, "%s", reader.error.message);
    }
    return status == SFIT_INVALID ? SFIT_OK : status;
}

static sfit_status decode_in_pool(const format *found, sfit_file_reader *reader,
                                  sfit_canvas *canvas, sfit_error *error) {
    uint64_t bytes = 0;
    SFIT_TRY(found->measure(reader, &bytes, error));
    if (!sfit_pool_take(canvas->pool, bytes)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it needs %s, which is set aside only if its name ends as its format's do",
                         sfit_size_format(bytes).text);
    }
    reader->position = 0;
    const sfit_status status = found->decode(reader, canvas, error);
    sfit_pool_give_back(canvas->pool, bytes);
    return status;
}

static sfit_status decode(sfit_file_reader *reader, sfit_image_support newest, sfit_canvas *canvas,
                          sfit_error *error) {
    const format *found = format_in(reader);
    if (found->support == SFIT_NOT_AN_IMAGE) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         reader->end ? "not a JPEG, PNG, GIF or BMP image, nor WebP, TIFF or PPM"
                                     : "the file is empty");
    }
    if (!found->decode) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s files cannot be read; convert it to PNG or JPEG",
                         found->name);
    }
    if (found->support > newest) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "release 0.1.0, whose rules this run keeps, did not read %s files",
                         found->name);
    }
    if (canvas->mask) {
        canvas->mask->is_lossy = found->decode == sfit_decode_jpeg;
    }
    const sfit_status status = found->measure ? decode_in_pool(found, reader, canvas, error)
                                              : found->decode(reader, canvas, error);
    if (status == SFIT_INVALID) {
        sfit_error_prefix(error, "unreadable %s", found->name);
    }
    return status;
}

/* A codec's complaint may only be the echo of an I/O error or of a full workspace. */
static sfit_status conclude(sfit_status status, const sfit_file_reader *reader, sfit_canvas *canvas,
                            sfit_error *error) {
    if (reader->status != SFIT_OK) {
        return SFIT_FAIL(error, reader->status, "%s", reader->error.message);
    }
    if (canvas->workspace->exhausted) {
        return SFIT_FAIL_MEMORY(error);
    }
    if (canvas->mask) { /* half a mask would teach wrong answers */
        return status;
    }
    if (status == SFIT_OK || (status == SFIT_INVALID && canvas->rows_added > 0)) {
        sfit_canvas_finish(canvas);
        return SFIT_OK;
    }
    return status;
}

sfit_status sfit_image_read(const sfit_file *file, sfit_image_support newest, sfit_canvas *canvas,
                            sfit_error *error) {
    sfit_file_reader reader;
    sfit_file_reader_begin(&reader, file, 0, file->size);
    return conclude(decode(&reader, newest, canvas, error), &reader, canvas, error);
}

sfit_status sfit_image_read_grey(const sfit_file *file, uint64_t offset, uint32_t width,
                                 uint32_t height, sfit_canvas *canvas, sfit_error *error) {
    SFIT_TRY(sfit_canvas_begin(canvas, width, height, error));
    sfit_file_reader reader;
    sfit_file_reader_begin(&reader, file, offset, offset + (uint64_t)width * height);
    for (int32_t y = 0; sfit_file_reader_read(&reader, canvas->row, width) == width; y++) {
        sfit_canvas_add_row(canvas, y, 1);
    }
    return conclude(SFIT_OK, &reader, canvas, error);
}
