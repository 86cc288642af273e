/* WebP, or the first frame of an animation. libwebp decodes only whole images, in its own heap. */
#include "data/formats/image/codecs.h"

#include <string.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include "base/error.h"

#define HEADER_BYTES 30 /* as far as the size, in each of the three forms */
#define FIRST_CHUNK 12

static sfit_status fail_damaged(sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INVALID, "it is damaged or cut short");
}

/* The file, three bytes a pixel of result, and the decoder's own: some rows for a plain lossy
 * image; for any other, perhaps four bytes a pixel, a plane of alpha, and Huffman tables. */
sfit_status sfit_measure_webp(sfit_file_reader *reader, uint64_t *bytes, sfit_error *error) {
    uint8_t header[HEADER_BYTES];
    const size_t count = sfit_file_reader_read(reader, header, sizeof header);
    int width = 0;
    int height = 0;
    if (!WebPGetInfo(header, count, &width, &height)) {
        return fail_damaged(error);
    }
    SFIT_TRY(sfit_image_check_size(width, height, error));
    const uint64_t pixels = (uint64_t)width * (uint64_t)height;
    const bool is_plain = memcmp(header + FIRST_CHUNK, "VP8 ", 4) == 0;
    *bytes = reader->end + 3 * pixels + 256 * (uint64_t)width +
             (is_plain ? 64 * 1024 : 7 * pixels + 1024 * 1024);
    return SFIT_OK;
}

static void add_frame(const WebPIterator *frame, const uint8_t *pixels, sfit_canvas *canvas) {
    const size_t stride = 3 * (size_t)frame->width;
    for (int32_t y = 0; y < frame->height; y++) {
        memset(canvas->row, 0, 3 * (size_t)canvas->width);
        memcpy(canvas->row + 3 * (size_t)frame->x_offset, pixels + (size_t)y * stride, stride);
        sfit_canvas_add_row(canvas, frame->y_offset + y, 3);
    }
}

static sfit_status decode_frame(const WebPIterator *frame, sfit_canvas *canvas, sfit_error *error) {
    if (frame->width > canvas->width - frame->x_offset ||
        frame->height > canvas->height - frame->y_offset) {
        return fail_damaged(error);
    }
    const size_t bytes = 3 * (size_t)frame->width * (size_t)frame->height;
    uint8_t *pixels = sfit_allocate(canvas->pool->hooks, bytes, 1);
    if (!pixels) {
        return SFIT_FAIL_MEMORY(error);
    }
    const bool is_decoded = WebPDecodeRGBInto(frame->fragment.bytes, frame->fragment.size, pixels,
                                              bytes, 3 * frame->width) != NULL;
    if (is_decoded) {
        add_frame(frame, pixels, canvas);
    }
    sfit_release(pixels);
    return is_decoded ? SFIT_OK : fail_damaged(error);
}

static sfit_status decode_file(const WebPData *file, sfit_canvas *canvas, sfit_error *error) {
    WebPDemuxer *container = WebPDemux(file);
    WebPIterator frame;
    if (!container || !WebPDemuxGetFrame(container, 1, &frame)) {
        WebPDemuxDelete(container);
        return fail_damaged(error);
    }
    sfit_status status = sfit_canvas_begin(canvas, WebPDemuxGetI(container, WEBP_FF_CANVAS_WIDTH),
                                           WebPDemuxGetI(container, WEBP_FF_CANVAS_HEIGHT), error);
    if (status == SFIT_OK) {
        status = decode_frame(&frame, canvas, error);
    }
    WebPDemuxReleaseIterator(&frame);
    WebPDemuxDelete(container);
    return status;
}

sfit_status sfit_decode_webp(sfit_file_reader *reader, sfit_canvas *canvas, sfit_error *error) {
    uint8_t *bytes = sfit_allocate(canvas->pool->hooks, reader->end, 1);
    if (!bytes) {
        return SFIT_FAIL_MEMORY(error);
    }
    const WebPData file = {bytes, sfit_file_reader_read(reader, bytes, reader->end)};
    const sfit_status status = decode_file(&file, canvas, error);
    sfit_release(bytes);
    return status;
}
