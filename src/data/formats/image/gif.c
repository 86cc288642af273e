/* The first frame of a GIF, in its place on the logical screen. */
#include "data/formats/image/codecs.h"

#include <gif_lib.h>
#include <string.h>

#include "base/error.h"
#include "kernels/tensor.h"

static int read_bytes(GifFileType *gif, GifByteType *bytes, int count) {
    return (int)sfit_file_reader_read(gif->UserData, bytes, (size_t)count);
}

static sfit_status fail(int code, sfit_error *error) {
    if (code == D_GIF_ERR_NOT_ENOUGH_MEM) {
        return SFIT_FAIL_MEMORY(error);
    }
    const char *message = GifErrorString(code);
    const bool is_short = !message || code == D_GIF_ERR_READ_FAILED;
    return SFIT_FAIL(error, SFIT_INVALID, "%s", is_short ? "the file is cut short" : message);
}

/* Notes the transparent index, which is what surrounds a frame smaller than the screen. */
static bool read_extension(GifFileType *gif, uint8_t *surround) {
    int code = 0;
    GifByteType *block = NULL;
    bool ok = DGifGetExtension(gif, &code, &block) == GIF_OK;
    GraphicsControlBlock control;
    if (ok && block && code == GRAPHICS_EXT_FUNC_CODE &&
        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK &&
        control.TransparentColor != NO_TRANSPARENT_COLOR) {
        *surround = (uint8_t)control.TransparentColor;
    }
    while (ok && block) {
        ok = DGifGetExtensionNext(gif, &block) == GIF_OK;
    }
    return ok;
}

static sfit_status find_frame(GifFileType *gif, uint8_t *surround, sfit_error *error) {
    for (;;) {
        GifRecordType type = UNDEFINED_RECORD_TYPE;
        if (DGifGetRecordType(gif, &type) != GIF_OK && gif->Error != D_GIF_ERR_WRONG_RECORD) {
            return fail(gif->Error, error);
        }
        if (type == IMAGE_DESC_RECORD_TYPE) {
            return DGifGetImageDesc(gif) == GIF_OK ? SFIT_OK : fail(gif->Error, error);
        }
        if (type == TERMINATE_RECORD_TYPE) {
            return SFIT_FAIL(error, SFIT_INVALID, "it has no frames");
        }
        if (type == EXTENSION_RECORD_TYPE && !read_extension(gif, surround)) {
            return fail(gif->Error, error);
        }
    }
}

/* With no colour map, indices are grey levels. */
static sfit_palette palette_of(const GifFileType *gif) {
    const ColorMapObject *map = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
    sfit_palette palette = {0};
    for (int i = 0; i < 256; i++) {
        if (!map) {
            memset(palette.colours[i], i, 3);
        } else if (i < map->ColorCount) {
            memcpy(palette.colours[i], &map->Colors[i], 3);
        }
    }
    return palette;
}

static sfit_status read_frame(GifFileType *gif, uint8_t surround, sfit_canvas *canvas,
                              sfit_error *error) {
    /* Passes over the rows: the one of a plain frame, then the four of an interlaced frame. */
    static const struct { int start, step; } passes[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}};
    const GifImageDesc *frame = &gif->Image;
    const sfit_palette palette = palette_of(gif);
    for (int pass = frame->Interlace ? 1 : 0; pass < (frame->Interlace ? 5 : 1); pass++) {
        for (int y = passes[pass].start; y < frame->Height; y += passes[pass].step) {
            memset(canvas->row, surround, (size_t)canvas->width);
            if (DGifGetLine(gif, canvas->row + frame->Left, frame->Width) != GIF_OK) {
                return fail(gif->Error, error);
            }
            sfit_canvas_add_indexed_row(canvas, frame->Top + y, &palette);
        }
    }
    for (int y = 0; y < canvas->height; y++) {
        if (y < frame->Top || y >= frame->Top + frame->Height) {
            memset(canvas->row, surround, (size_t)canvas->width);
            sfit_canvas_add_indexed_row(canvas, y, &palette);
        }
    }
    return SFIT_OK;
}

static sfit_status read_image(GifFileType *gif, sfit_canvas *canvas, sfit_error *error) {
    uint8_t surround = 0;
    SFIT_TRY(find_frame(gif, &surround, error));
    const GifImageDesc *frame = &gif->Image;
    if (frame->Width == 0 || frame->Height == 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "its first frame has no pixels");
    }
    SFIT_TRY(sfit_canvas_begin(canvas, sfit_max(gif->SWidth, frame->Left + frame->Width),
                               sfit_max(gif->SHeight, frame->Top + frame->Height), error));
    return read_frame(gif, surround, canvas, error);
}

sfit_status sfit_decode_gif(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    int code = 0;
    GifFileType *gif = DGifOpen(reader, read_bytes, &code);
    if (!gif) {
        return fail(code, error);
    }
    const sfit_status status = read_image(gif, canvas, error);
    DGifCloseFile(gif, &code);
    return status;
}
