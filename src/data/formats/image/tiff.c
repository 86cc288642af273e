/* The first page of a TIFF, a band of strips or tiles at a time. libtiff uses its own heap. */
#include "data/formats/image/codecs.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <tiffio.h>

#include "base/error.h"
#include "kernels/tensor.h"

#define LARGEST_TAG (128 * 1024) /* that measuring reads; larger ones say nothing of the pixels */
#define CODEC_BYTES (512 * 1024) /* tables and windows */
#define MOST_BUFFER_BYTES (UINT64_C(1) << 32U)

/* ---- Opening ------------------------------------------------------------------------------- */

static tmsize_t read_bytes(thandle_t reader, void *bytes, tmsize_t count) {
    return (tmsize_t)sfit_file_reader_read(reader, bytes, (size_t)count);
}

static tmsize_t write_nothing(thandle_t reader, void *bytes, tmsize_t count) {
    (void)reader, (void)bytes, (void)count;
    return -1;
}

static toff_t seek(thandle_t handle, toff_t offset, int whence) {
    sfit_file_reader *reader = handle;
    const uint64_t from = whence == SEEK_CUR ? reader->position : 0;
    reader->position = (whence == SEEK_END ? reader->end : from) + offset;
    return reader->position;
}

static int leave_open(thandle_t reader) {
    (void)reader;
    return 0;
}

static toff_t size_of(thandle_t reader) {
    return ((const sfit_file_reader *)reader)->end;
}

/* Returning 1 keeps the message from libtiff's global handlers, which print. */
__attribute__((format(printf, 4, 0))) static int
keep_message(TIFF *tiff, void *context, const char *module, const char *format, va_list values) {
    (void)tiff, (void)module;
    sfit_error *error = context;
    if (error) {
        vsnprintf(error->message, sizeof error->message, format, values);
    }
    return 1;
}

static sfit_status open_tiff(sfit_file_reader *reader, uint64_t largest_block, TIFF **tiff,
                             sfit_error *error) {
    TIFFOpenOptions *options = TIFFOpenOptionsAlloc();
    if (!options) {
        return SFIT_FAIL_MEMORY(error);
    }
    TIFFOpenOptionsSetMaxSingleMemAlloc(options, (tmsize_t)largest_block);
    TIFFOpenOptionsSetErrorHandlerExtR(options, keep_message, error);
    TIFFOpenOptionsSetWarningHandlerExtR(options, keep_message, NULL);
    sfit_error_set(error, "it is damaged");
    reader->position = 0;
    /* Read, with no mapping, and with the strips' offsets loaded only as they are needed. */
    *tiff = TIFFClientOpenExt("the file", "rmO", reader, read_bytes, write_nothing, seek,
                              leave_open, size_of, NULL, NULL, options);
    TIFFOpenOptionsFree(options);
    return *tiff ? SFIT_OK : SFIT_INVALID;
}

/* ---- Memory -------------------------------------------------------------------------------- */

typedef struct page {
    uint32_t width, height, band; /* as stored; `band` rows are decoded together */
    uint16_t orientation, bits, samples;
    uint64_t buffer_bytes; /* a band, and a strip or tile both packed and unpacked */
} page;

static sfit_status describe(TIFF *tiff, const sfit_file_reader *reader, page *about,
                            sfit_error *error) {
    *about = (page){0};
    TIFFGetField(tiff, TIFFTAG_IMAGEWIDTH, &about->width);
    TIFFGetField(tiff, TIFFTAG_IMAGELENGTH, &about->height);
    SFIT_TRY(sfit_image_check_size(about->width, about->height, error));
    const bool is_tiled = TIFFIsTiled(tiff);
    TIFFGetFieldDefaulted(tiff, is_tiled ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP, &about->band);
    TIFFGetFieldDefaulted(tiff, TIFFTAG_ORIENTATION, &about->orientation);
    TIFFGetFieldDefaulted(tiff, TIFFTAG_BITSPERSAMPLE, &about->bits);
    TIFFGetFieldDefaulted(tiff, TIFFTAG_SAMPLESPERPIXEL, &about->samples);
    if (about->band == 0 || about->band > about->height ||
        about->orientation >= ORIENTATION_LEFTTOP) { /* whose rows are stored as columns */
        about->band = about->height;
    }
    /* One plane, or subsampled colour, unpacks to as much as four times its size. */
    const uint64_t pieces = sfit_mul(is_tiled ? TIFFTileSize64(tiff) : TIFFStripSize64(tiff), 4);
    about->buffer_bytes = sfit_add(sfit_add(pieces, pieces < reader->end ? pieces : reader->end),
                                   4 * (uint64_t)about->width * about->band +
                                       8 * (uint64_t)about->height + LARGEST_TAG);
    return about->buffer_bytes > MOST_BUFFER_BYTES
               ? SFIT_FAIL(error, SFIT_INVALID, "its strips or tiles are too large")
               : SFIT_OK;
}

static sfit_status probe(sfit_file_reader *reader, page *about, sfit_error *error) {
    TIFF *tiff = NULL;
    SFIT_TRY(open_tiff(reader, LARGEST_TAG, &tiff, error));
    const sfit_status status = describe(tiff, reader, about, error);
    TIFFClose(tiff);
    return status;
}

sfit_status sfit_measure_tiff(sfit_file_reader *reader, uint64_t *bytes, sfit_error *error) {
    page about;
    SFIT_TRY(probe(reader, &about, error));
    *bytes = about.buffer_bytes + CODEC_BYTES;
    return SFIT_OK;
}

/* ---- Pixels -------------------------------------------------------------------------------- */

/* Pillow turns a TIFF upright as it loads it. */
static bool is_transposed(const page *about) {
    return about->orientation >= ORIENTATION_LEFTTOP;
}

static bool runs_leftward(const page *about) {
    const unsigned way = about->orientation;
    return way == ORIENTATION_TOPRIGHT || way == ORIENTATION_BOTRIGHT ||
           way == ORIENTATION_RIGHTTOP || way == ORIENTATION_RIGHTBOT;
}

static bool runs_upward(const page *about) {
    const unsigned way = about->orientation;
    return way == ORIENTATION_BOTRIGHT || way == ORIENTATION_BOTLEFT ||
           way == ORIENTATION_RIGHTBOT || way == ORIENTATION_LEFTBOT;
}

/* What a pixel's fourth byte is. */
typedef enum fourth {
    IGNORED,
    PREMULTIPLIED_ALPHA,
    BLACK_INK
} fourth;

typedef struct band {
    uint32_t *pixels; /* libtiff's packed ABGR, in the order stored */
    uint32_t first, rows;
    fourth last;
} band;

static void unpack(uint32_t pixel, fourth meaning, uint8_t *rgb) {
    const uint32_t last = pixel >> 24U;
    for (unsigned c = 0; c < 3; c++) {
        uint32_t level = (pixel >> (8 * c)) & 255U;
        if (meaning == BLACK_INK) {
            level = ((255 - level) * (255 - last) + 127) / 255;
        } else if (meaning == PREMULTIPLIED_ALPHA && last > 0) {
            level = level < last ? level * 255 / last : 255;
        }
        rgb[c] = (uint8_t)level;
    }
}

static void add_band(const page *about, const band *from, sfit_canvas *canvas) {
    const size_t width = (size_t)canvas->width;
    const size_t across = is_transposed(about) ? about->width : 1;
    const size_t down = is_transposed(about) ? 1 : about->width;
    const bool is_mirrored = runs_leftward(about);
    for (uint32_t line = 0; line < (is_transposed(about) ? about->width : from->rows); line++) {
        for (size_t x = 0; x < width; x++) {
            unpack(from->pixels[line * down + x * across], from->last,
                   canvas->row + 3 * (is_mirrored ? width - 1 - x : x));
        }
        const int32_t y = (int32_t)(from->first + line);
        sfit_canvas_add_row(canvas, runs_upward(about) ? canvas->height - 1 - y : y, 3);
    }
}

/* libtiff multiplies by alpha, which Pillow drops, and rounds inks otherwise. It hands four samples
 * over untouched if it is told that they are premultiplied RGBA. */
static fourth keep_fourth_sample(TIFF *tiff, const page *about) {
    uint16_t colours = 0;
    uint16_t count = 0;
    const uint16_t *kinds = NULL;
    TIFFGetField(tiff, TIFFTAG_PHOTOMETRIC, &colours);
    TIFFGetField(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
    fourth meaning =
        count == 1 && kinds[0] == EXTRASAMPLE_ASSOCALPHA ? PREMULTIPLIED_ALPHA : IGNORED;
    if (colours == PHOTOMETRIC_SEPARATED && about->samples == 4 && count == 0) {
        TIFFSetField(tiff, TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB);
        meaning = BLACK_INK;
    }
    if (count == 1 || meaning == BLACK_INK) {
        const uint16_t told = EXTRASAMPLE_ASSOCALPHA;
        TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, 1, &told);
    }
    return meaning;
}

static sfit_status read_colours(TIFF *tiff, const page *about, band *next, sfit_canvas *canvas,
                                sfit_error *error) {
    char complaint[1024] = "";
    TIFFRGBAImage image;
    next->last = keep_fourth_sample(tiff, about);
    if (!TIFFRGBAImageBegin(&image, tiff, 1, complaint)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s", complaint);
    }
    image.req_orientation = image.orientation;
    for (; next->first < about->height; next->first += next->rows) {
        next->rows = (uint32_t)sfit_min(about->band, about->height - next->first);
        image.row_offset = (int)next->first;
        if (!TIFFRGBAImageGet(&image, next->pixels, about->width, next->rows)) {
            break;
        }
        add_band(about, next, canvas);
    }
    TIFFRGBAImageEnd(&image);
    return next->first < about->height ? SFIT_INVALID : SFIT_OK;
}

/* One 32-bit number a pixel, for which libtiff has no colours. Pillow clips it to a grey level. */
static sfit_status read_numbers(TIFF *tiff, const page *about, band *next, sfit_canvas *canvas) {
    uint16_t form = 0;
    TIFFGetFieldDefaulted(tiff, TIFFTAG_SAMPLEFORMAT, &form);
    for (; next->first < about->height; next->first += next->rows) {
        next->rows = (uint32_t)sfit_min(about->band, about->height - next->first);
        for (uint32_t row = 0; row < next->rows; row++) {
            if (TIFFScanlineSize64(tiff) != 4 * (uint64_t)about->width ||
                TIFFReadScanline(tiff, next->pixels + (size_t)row * about->width, next->first + row,
                                 0) < 0) {
                return SFIT_INVALID;
            }
        }
        for (size_t i = 0; i < (size_t)next->rows * about->width; i++) {
            float number = (float)(int32_t)next->pixels[i];
            if (form == SAMPLEFORMAT_IEEEFP) {
                memcpy(&number, &next->pixels[i], sizeof number);
            }
            next->pixels[i] = (uint32_t)fminf(fmaxf(number, 0), 255) * 0x010101U;
        }
        add_band(about, next, canvas);
    }
    return SFIT_OK;
}

/* A mask's sample as three bytes for `unpack`, the highest first. What they cannot hold becomes the
 * largest number, which is no class. */
static uint32_t mask_number(const uint8_t *sample, const page *about, uint16_t form) {
    const double largest = (1 << 23) - 1;
    union {
        uint16_t natural16;
        int16_t whole16;
        int32_t whole32;
        float real;
    } as = {.whole32 = 0};
    memcpy(&as, sample, about->bits / 8U);
    double number = about->bits == 8 ? *sample : as.whole32;
    number = about->bits == 16 ? form == SAMPLEFORMAT_INT ? as.whole16 : as.natural16 : number;
    number = form == SAMPLEFORMAT_IEEEFP ? as.real : number;
    const int32_t whole =
        (int32_t)(fabs(number) < largest && number == floor(number) ? number : largest);
    return __builtin_bswap32((uint32_t)whole << 8U);
}

static bool has_mask_numbers(TIFF *tiff, const page *about) {
    uint16_t colours = 0;
    TIFFGetField(tiff, TIFFTAG_PHOTOMETRIC, &colours);
    return about->samples == 1 && (about->bits == 16 || about->bits == 32 ||
                                   (about->bits == 8 && colours == PHOTOMETRIC_PALETTE));
}

/* libtiff's colours would lose a mask's indices and its low bytes. */
static sfit_status read_mask(TIFF *tiff, const page *about, band *next, sfit_canvas *canvas,
                             sfit_error *error) {
    const size_t size = about->bits / 8U;
    uint16_t form = 0;
    TIFFGetFieldDefaulted(tiff, TIFFTAG_SAMPLEFORMAT, &form);
    if (TIFFIsTiled(tiff) || is_transposed(about) ||
        TIFFScanlineSize64(tiff) != size * about->width) {
        return SFIT_FAIL(error, SFIT_INVALID, "it is tiled or turned; save the masks as PNG");
    }
    canvas->mask->has_numbers = true;
    for (next->rows = 1; next->first < about->height; next->first++) {
        if (TIFFReadScanline(tiff, next->pixels, next->first, 0) < 0) {
            return SFIT_INVALID;
        }
        for (size_t x = about->width; x-- > 0;) {
            next->pixels[x] = mask_number((const uint8_t *)next->pixels + x * size, about, form);
        }
        add_band(about, next, canvas);
    }
    return SFIT_OK;
}

static sfit_status read_page(TIFF *tiff, const page *about, sfit_canvas *canvas,
                             sfit_error *error) {
    SFIT_TRY(sfit_canvas_begin(canvas, is_transposed(about) ? about->height : about->width,
                               is_transposed(about) ? about->width : about->height, error));
    band next = {.pixels = sfit_allocate(canvas->pool->hooks, (size_t)about->width * about->band,
                                         sizeof *next.pixels)};
    if (!next.pixels) {
        return SFIT_FAIL_MEMORY(error);
    }
    sfit_status status = SFIT_OK;
    if (canvas->mask && has_mask_numbers(tiff, about)) {
        status = read_mask(tiff, about, &next, canvas, error);
    } else if (about->bits == 32 && about->samples == 1) {
        status = read_numbers(tiff, about, &next, canvas);
    } else {
        status = read_colours(tiff, about, &next, canvas, error);
    }
    sfit_release(next.pixels);
    return status;
}

sfit_status sfit_decode_tiff(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    page measured;
    page about;
    TIFF *tiff = NULL;
    SFIT_TRY(probe(reader, &measured, error));
    SFIT_TRY(open_tiff(reader, measured.buffer_bytes, &tiff, error));
    sfit_status status = describe(tiff, reader, &about, error);
    if (status == SFIT_OK) {
        status = about.buffer_bytes > measured.buffer_bytes
                     ? SFIT_FAIL(error, SFIT_INVALID, "it is damaged")
                     : read_page(tiff, &about, canvas, error);
    }
    TIFFClose(tiff);
    return status;
}
