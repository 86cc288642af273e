#include "data/formats/image/codecs.h"

#include <png.h>
#include <string.h>

#include "base/error.h"

static void fail(png_structp png, png_const_charp message) {
    sfit_error_set(png_get_error_ptr(png), "%s", message);
    png_longjmp(png, 1);
}

static void ignore_warning(png_structp png, png_const_charp message) {
    (void)png, (void)message;
}

static png_voidp take(png_structp png, png_alloc_size_t size) {
    return sfit_workspace_take(png_get_mem_ptr(png), 1, size);
}

static void give_back(png_structp png, png_voidp memory) {
    (void)png, (void)memory;
}

static void read_bytes(png_structp png, png_bytep bytes, size_t count) {
    sfit_file_reader *reader = png_get_io_ptr(png);
    if (sfit_file_reader_read(reader, bytes, count) < count) {
        png_error(png, "the file is cut short");
    }
    /* libpng reads ahead within a chunk. Shorten one that the file cuts off, so that all that is
     * there gets decoded before the end is met. */
    const uint64_t left = reader->end - reader->position;
    if ((png_get_io_state(png) & PNG_IO_CHUNK_HDR) && count == 8 &&
        memcmp(bytes + 4, "IDAT", 4) == 0 && png_get_uint_32(bytes) > left) {
        png_save_uint_32(bytes, (png_uint_32)left);
    }
}

/* One pass of an interlaced image is a lattice of pixels; each is moved to its place in a row of
 * zeros, so that the passes add up to the image. */
static void spread(uint8_t *row, size_t width, size_t channels, unsigned pass) {
    const size_t start = PNG_PASS_START_COL(pass);
    const size_t step = PNG_PASS_COL_OFFSET(pass);
    for (size_t x = width; x-- > 0;) {
        if (x % step == start) {
            memmove(row + x * channels, row + x / step * channels, channels);
        } else {
            memset(row + x * channels, 0, channels);
        }
    }
}

typedef struct row_form {
    int32_t bytes; /* of a pixel */
    bool is_indexed;
    sfit_palette palette;
} row_form;

static void add_row(sfit_canvas *canvas, int32_t y, const row_form *form) {
    if (form->is_indexed) {
        sfit_canvas_add_indexed_row(canvas, y, &form->palette);
    } else {
        sfit_canvas_add_row(canvas, y, form->bytes);
    }
}

/* A picture becomes 8-bit grey or RGB. A mask keeps its indices, its bits and its 16-bit numbers.
 */
static void choose_form(png_structp png, png_infop info, sfit_mask_canvas *mask, row_form *form) {
    const int depth = png_get_bit_depth(png, info);
    const unsigned type = png_get_color_type(png, info);
    const bool is_grey = !(type & PNG_COLOR_MASK_COLOR);
    png_colorp colours = NULL;
    int count = 0;
    form->is_indexed = mask && type == PNG_COLOR_TYPE_PALETTE;
    if (form->is_indexed && png_get_PLTE(png, info, &colours, &count)) {
        memcpy(form->palette.colours, colours, (size_t)count * sizeof *colours);
    }
    if (form->is_indexed || (mask && depth == 1)) {
        png_set_packing(png);
    } else {
        png_set_expand(png);
    }
    if (mask && is_grey && depth == 16) {
        mask->has_numbers = true;
    } else {
        png_set_strip_16(png);
    }
    png_set_strip_alpha(png);
    png_read_update_info(png, info);
    form->bytes = png_get_channels(png, info) * png_get_bit_depth(png, info) / 8;
}

static void read_pass(png_structp png, sfit_canvas *canvas, const row_form *form, unsigned pass) {
    if (canvas->mask) {
        canvas->mask->first = (int32_t)PNG_PASS_START_COL(pass);
        canvas->mask->step = PNG_PASS_COL_OFFSET(pass);
    }
    if (PNG_PASS_START_COL(pass) >= (unsigned)canvas->width) {
        return;
    }
    for (int32_t y = (int32_t)PNG_PASS_START_ROW(pass); y < canvas->height;
         y += PNG_PASS_ROW_OFFSET(pass)) {
        png_read_row(png, canvas->row, NULL);
        spread(canvas->row, (size_t)canvas->width, (size_t)form->bytes, pass);
        add_row(canvas, y, form);
    }
}

static sfit_status read_image(png_structp png, png_infop info, sfit_canvas *canvas,
                              sfit_error *error) {
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1); /* text, profiles, ... */
    png_set_crc_action(png, PNG_CRC_QUIET_USE, PNG_CRC_QUIET_USE);
    png_read_info(png, info);
    SFIT_TRY(sfit_canvas_begin(canvas, png_get_image_width(png, info),
                               png_get_image_height(png, info), error));
    row_form form = {0};
    choose_form(png, info, canvas->mask, &form);
    if (png_get_interlace_type(png, info) == PNG_INTERLACE_ADAM7) {
        for (unsigned pass = 0; pass < PNG_INTERLACE_ADAM7_PASSES; pass++) {
            read_pass(png, canvas, &form, pass);
        }
        return SFIT_OK;
    }
    for (int32_t y = 0; y < canvas->height; y++) {
        png_read_row(png, canvas->row, NULL);
        add_row(canvas, y, &form);
    }
    return SFIT_OK;
}

/* All of libpng's memory is the workspace's, so there is nothing to destroy. */
sfit_status sfit_decode_png(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    png_structp png = png_create_read_struct_2(PNG_LIBPNG_VER_STRING, error, fail, ignore_warning,
                                               canvas->workspace, take, give_back);
    png_infop info = png_create_info_struct(png);
    if (!info) {
        return SFIT_FAIL_MEMORY(error);
    }
    if (setjmp(png_jmpbuf(png))) {
        return SFIT_INVALID;
    }
    png_set_read_fn(png, reader, read_bytes);
    return read_image(png, info, canvas, error);
}
