/* PBM, PGM and PPM, as text or as bytes: "P1" to "P6", a width, a height, the brightest level, and
 * the pixels. Their own library, libnetpbm, exits or jumps through a global when a file is bad. */
#include "data/formats/image/codecs.h"

#include <math.h>

#include "base/error.h"

#define END (-1)
#define BRIGHTEST 65535

typedef struct raster {
    bool is_text, is_bits;
    bool is_mask; /* whose levels are not scaled */
    int32_t channels;
    int64_t brightest;
} raster;

static int next_byte(sfit_file_reader *reader) {
    const uint8_t *byte = NULL;
    return sfit_file_reader_next(reader, 1, &byte) ? *byte : END;
}

/* A comment reads as the line break that ends it. */
static int next_letter(sfit_file_reader *reader) {
    int letter = next_byte(reader);
    if (letter == '#') {
        while (letter != '\n' && letter != '\r' && letter != END) {
            letter = next_byte(reader);
        }
    }
    return letter;
}

static bool is_space(int letter) {
    return letter == ' ' || (letter >= '\t' && letter <= '\r');
}

static int next_after_spaces(sfit_file_reader *reader) {
    int letter = next_letter(reader);
    while (is_space(letter)) {
        letter = next_letter(reader);
    }
    return letter;
}

/* Takes the one space after it too. END if there is no number. */
static int64_t next_number(sfit_file_reader *reader) {
    int64_t number = END;
    int letter = next_after_spaces(reader);
    for (; letter >= '0' && letter <= '9' && number < INT32_MAX; letter = next_letter(reader)) {
        number = (number == END ? 0 : 10 * number) + (letter - '0');
    }
    return is_space(letter) || letter == END ? number : END;
}

static int64_t next_level(sfit_file_reader *reader, const raster *form) {
    if (form->is_text) {
        return next_number(reader);
    }
    const int high = form->brightest > UINT8_MAX ? next_byte(reader) : 0;
    const int low = next_byte(reader);
    return low == END ? END : high * 256 + low;
}

/* A set bit is black. */
static bool read_bits(sfit_file_reader *reader, const raster *form, uint8_t *row, size_t width) {
    int byte = 0;
    for (size_t x = 0; x < width; x++) {
        if (form->is_text) {
            byte = next_after_spaces(reader);
        } else if (x % 8 == 0) {
            byte = next_byte(reader);
        }
        if (byte == END || (form->is_text && byte != '0' && byte != '1')) {
            return false;
        }
        row[x] = ((unsigned)byte >> (form->is_text ? 0 : 7 - x % 8)) & 1U ? 0 : UINT8_MAX;
    }
    return true;
}

static bool read_row(sfit_file_reader *reader, const raster *form, uint8_t *row, size_t count) {
    if (form->is_bits) {
        return read_bits(reader, form, row, count);
    }
    if (!form->is_text && form->brightest == UINT8_MAX) {
        return sfit_file_reader_read(reader, row, count) == count;
    }
    for (size_t i = 0; i < count; i++) {
        const int64_t level = next_level(reader, form);
        if (level == END || (form->is_mask && level > UINT8_MAX && level < form->brightest)) {
            return false;
        }
        const double scaled = rint((double)level / (double)form->brightest * 255);
        row[i] = (uint8_t)fmin(form->is_mask ? (double)level : scaled, 255);
    }
    return true;
}

sfit_status sfit_decode_netpbm(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    reader->position = 1;
    const int kind = next_byte(reader) - '1';
    raster form = {.is_text = kind < 3,
                   .is_bits = kind % 3 == 0,
                   .is_mask = canvas->mask != NULL,
                   .channels = kind % 3 == 2 ? 3 : 1};
    const int64_t width = next_number(reader);
    const int64_t height = next_number(reader);
    form.brightest = form.is_bits ? 1 : next_number(reader);
    if (width == END || height == END || form.brightest < 1 || form.brightest > BRIGHTEST) {
        return SFIT_FAIL(error, SFIT_INVALID, "its header is damaged");
    }
    SFIT_TRY(sfit_canvas_begin(canvas, width, height, error));
    for (int32_t y = 0; y < canvas->height; y++) {
        if (!read_row(reader, &form, canvas->row, (size_t)(width * form.channels))) {
            return SFIT_FAIL(error, SFIT_INVALID, "it is damaged or cut short");
        }
        sfit_canvas_add_row(canvas, y, form.channels);
    }
    return SFIT_OK;
}
