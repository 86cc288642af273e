/* Windows and OS/2 bitmaps: palettes of 1 to 8 bits, run-length coded or not, and 16, 24 or 32
 * bits of colour. */
#include "data/formats/image/codecs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

#define FILE_HEADER_BYTES 14
#define CORE_HEADER_BYTES 12
#define INFO_HEADER_BYTES 40
#define MASK_BYTES 12

enum {
    PLAIN,
    RUNS_OF_8_BITS,
    RUNS_OF_4_BITS,
    MASKS,
    MASKS_WITH_ALPHA = 6
};

typedef struct bitmap {
    int64_t width, height; /* a negative height means that the top row comes first */
    uint32_t bits, compression;
    uint32_t masks[3];
    sfit_palette palette;
} bitmap;

static uint32_t little_endian(const uint8_t *bytes, size_t count) {
    uint32_t value = 0;
    memcpy(&value, bytes, count);
    return value;
}

static sfit_status cut_short(sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INVALID, "the file is cut short");
}

static bool has_masks(const bitmap *image) {
    return image->compression == MASKS || image->compression == MASKS_WITH_ALPHA;
}

static bool is_supported(const bitmap *image) {
    const uint32_t bits = image->bits;
    switch (image->compression) {
    case PLAIN:
        return bits == 1 || bits == 2 || bits == 4 || (bits % 8 == 0 && bits >= 8 && bits <= 32);
    case RUNS_OF_8_BITS:
        return bits == 8;
    case RUNS_OF_4_BITS:
        return bits == 4;
    default:
        return has_masks(image) && (bits == 16 || bits == 24 || bits == 32);
    }
}

static void choose_masks(bitmap *image, const uint8_t *stored) {
    for (size_t c = 0; c < 3; c++) {
        const uint32_t usual = image->bits == 16 ? 0x7C00U >> (5 * c) : 0xFF0000U >> (8 * c);
        image->masks[c] = has_masks(image) ? little_endian(stored + 4 * c, 4) : usual;
    }
}

static void read_palette(sfit_file_reader *reader, bitmap *image, uint32_t count,
                         size_t entry_bytes) {
    const uint32_t most = 1U << image->bits;
    uint8_t entry[4];
    for (uint32_t i = 0; i < (count == 0 || count > most ? most : count) &&
                         sfit_file_reader_read(reader, entry, entry_bytes) == entry_bytes;
         i++) {
        for (size_t c = 0; c < 3; c++) {
            image->palette.colours[i][c] = entry[2 - c];
        }
    }
}

/* Leaves the reader at the pixels. */
static sfit_status read_header(sfit_file_reader *reader, bitmap *image, sfit_error *error) {
    uint8_t header[FILE_HEADER_BYTES + INFO_HEADER_BYTES + MASK_BYTES] = {0};
    if (sfit_file_reader_read(reader, header, sizeof header) <
        FILE_HEADER_BYTES + CORE_HEADER_BYTES) {
        return cut_short(error);
    }
    const uint8_t *info = header + FILE_HEADER_BYTES;
    const uint32_t info_bytes = little_endian(info, 4);
    const bool is_core = info_bytes == CORE_HEADER_BYTES;
    if (!is_core && (info_bytes < INFO_HEADER_BYTES || info_bytes > 124)) {
        return SFIT_FAIL(error, SFIT_INVALID, "its header is of no known kind");
    }
    const size_t size_bytes = is_core ? 2 : 4;
    image->width = (int32_t)little_endian(info + 4, size_bytes);
    image->height = (int32_t)little_endian(info + 4 + size_bytes, size_bytes);
    image->bits = little_endian(info + 6 + 2 * size_bytes, 2);
    image->compression = is_core ? PLAIN : little_endian(info + 16, 4);
    if (!is_supported(image)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "compression %" PRIu32 " at %" PRIu32 " bits is not supported",
                         image->compression, image->bits);
    }
    choose_masks(image, info + INFO_HEADER_BYTES);
    const uint32_t header_end = FILE_HEADER_BYTES + info_bytes;
    reader->position = header_end;
    if (image->bits <= 8) {
        read_palette(reader, image, is_core ? 0 : little_endian(info + 32, 4), is_core ? 3 : 4);
    }
    /* Some writers leave the offset 0, or forget to count the palette. */
    const uint32_t pixels_offset = little_endian(header + 10, 4);
    if (pixels_offset > header_end) {
        reader->position = pixels_offset;
    }
    return SFIT_OK;
}

static int32_t row_at(const bitmap *image, int32_t stored_row) {
    return image->height < 0 ? stored_row : (int32_t)image->height - 1 - stored_row;
}

static uint8_t packed_index(const uint8_t *bytes, size_t x, uint32_t bits) {
    return (uint8_t)((unsigned)bytes[x * bits / 8] >> (8 - bits - x * bits % 8) &
                     ((1U << bits) - 1));
}

static void unpack_colours(const bitmap *image, const uint8_t *stored, uint8_t *row) {
    const size_t pixel_bytes = image->bits / 8;
    for (size_t c = 0; c < 3; c++) {
        const uint32_t mask = image->masks[c];
        const unsigned shift = mask ? (unsigned)__builtin_ctz(mask) : 0;
        const uint32_t full = mask ? mask >> shift : 1;
        for (size_t x = 0; x < (size_t)image->width; x++) {
            /* Reading 4 bytes whatever the pixel's size is faster; the row has room. */
            const uint32_t pixel = little_endian(stored + x * pixel_bytes, 4);
            const uint64_t level = (pixel & mask & UINT32_MAX >> (32 - image->bits)) >> shift;
            row[3 * x + c] = (uint8_t)(full == 255 ? level : level * 255 / full);
        }
    }
}

static sfit_status read_plain(sfit_file_reader *reader, const bitmap *image, sfit_canvas *canvas,
                              sfit_error *error) {
    const size_t bytes = ((size_t)canvas->width * image->bits + 7) / 8;
    uint8_t *stored = sfit_workspace_take(canvas->workspace, bytes + 3, 1);
    if (!stored) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (int32_t y = 0; y < canvas->height; y++) {
        if (sfit_file_reader_read(reader, stored, bytes) < bytes) {
            return cut_short(error);
        }
        reader->position += sfit_round_up(bytes, 4) - bytes;
        if (image->bits > 8) {
            unpack_colours(image, stored, canvas->row);
            sfit_canvas_add_row(canvas, row_at(image, y), 3);
            continue;
        }
        for (size_t x = 0; x < (size_t)canvas->width; x++) {
            canvas->row[x] = packed_index(stored, x, image->bits);
        }
        sfit_canvas_add_indexed_row(canvas, row_at(image, y), &image->palette);
    }
    return SFIT_OK;
}

/* Where run-length decoding has got to. Pixels that it jumps over have index 0. */
typedef struct pen {
    const bitmap *image;
    sfit_canvas *canvas;
    int64_t x;
    int32_t y;
} pen;

static void move_down(pen *self, int32_t rows) {
    for (; rows > 0 && self->y < self->canvas->height; rows--, self->y++) {
        sfit_canvas_add_indexed_row(self->canvas, row_at(self->image, self->y),
                                    &self->image->palette);
        memset(self->canvas->row, 0, (size_t)self->canvas->width);
    }
}

/* Draws `count` pixels, going round the first `period` of `bytes`. */
static void draw(pen *self, const uint8_t *bytes, size_t count, size_t period) {
    for (size_t i = 0; i < count && self->x < self->canvas->width; i++) {
        self->canvas->row[self->x++] = packed_index(bytes, i % period, self->image->bits);
    }
}

/* Returns false at the end of the file. */
static bool follow_code(pen *self, sfit_file_reader *reader) {
    enum {
        END_OF_ROW,
        END_OF_IMAGE,
        JUMP
    };
    uint8_t code[2];
    uint8_t operand[256];
    if (sfit_file_reader_read(reader, code, 2) < 2) {
        return false;
    }
    if (code[0] > 0) {
        draw(self, &code[1], code[0], 8 / self->image->bits);
        return true;
    }
    if (code[1] == END_OF_ROW || code[1] == END_OF_IMAGE) {
        move_down(self, code[1] == END_OF_ROW ? 1 : self->canvas->height);
        self->x = 0;
        return true;
    }
    const size_t bytes = code[1] == JUMP ? 2 : sfit_round_up(code[1] * self->image->bits, 16) / 8;
    if (sfit_file_reader_read(reader, operand, bytes) < bytes) {
        return false;
    }
    if (code[1] == JUMP) {
        self->x += operand[0];
        move_down(self, operand[1]);
    } else {
        draw(self, operand, code[1], code[1]);
    }
    return true;
}

static sfit_status read_runs(sfit_file_reader *reader, const bitmap *image, sfit_canvas *canvas,
                             sfit_error *error) {
    pen self = {.image = image, .canvas = canvas};
    memset(canvas->row, 0, (size_t)canvas->width);
    while (self.y < canvas->height) {
        if (!follow_code(&self, reader)) {
            move_down(&self, self.x > 0);
            return cut_short(error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_decode_bmp(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    bitmap image = {0};
    SFIT_TRY(read_header(reader, &image, error));
    SFIT_TRY(sfit_canvas_begin(canvas, image.width, llabs(image.height), error));
    if (image.compression == RUNS_OF_8_BITS || image.compression == RUNS_OF_4_BITS) {
        return read_runs(reader, &image, canvas, error);
    }
    return read_plain(reader, &image, canvas, error);
}
