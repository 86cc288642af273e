#include "data/transforms/canvas.h"

#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "kernels/tensor.h"

static size_t plane_size(const sfit_image_target *target) {
    return (size_t)target->height * (size_t)target->width;
}

static void note_view(sfit_view *view, int axis, sfit_pixel_span span, int64_t extent,
                      int64_t resized, int64_t kept) {
    const double scale = (double)span.size / (double)resized;
    view->start[axis] =
        (span.first + (double)sfit_crop_start(resized, kept) * scale) / (double)extent;
    view->size[axis] = (double)kept * scale / (double)extent;
}

static void choose_taps(sfit_canvas *canvas) {
    const sfit_image_target *target = canvas->target;
    const int64_t width = canvas->width;
    const int64_t height = canvas->height;
    sfit_box box = {{0, canvas->width}, {0, canvas->height}};
    int64_t new_width = target->width;
    int64_t new_height = target->height;
    if (sfit_crops(canvas->variation.augmentation)) {
        box = sfit_draw_box(&canvas->variation, canvas->width, canvas->height);
    } else if (width == new_width && height == new_height) {
        canvas->across = canvas->down = NULL;
        canvas->view = (sfit_view){{0, 0}, {1, 1}};
        return;
    } else { /* the smallest size of the same proportions that covers the target */
        new_width = sfit_max(target->width, target->height * width / height);
        new_height = sfit_max(target->height, target->width * height / width);
    }
    note_view(&canvas->view, 0, box.across, width, new_width, target->width);
    note_view(&canvas->view, 1, box.down, height, new_height, target->height);
    canvas->across = sfit_taps_make(canvas->workspace, box.across, new_width, target->width);
    canvas->down = sfit_taps_make(canvas->workspace, box.down, new_height, target->height);
}

sfit_status sfit_image_check_size(int64_t width, int64_t height, sfit_error *error) {
    if (width < 1 || height < 1) {
        return SFIT_FAIL(error, SFIT_INVALID, "the image has no pixels");
    }
    if (sfit_max(width, height) > SFIT_IMAGE_MAX_SIDE || width * height > SFIT_IMAGE_MAX_PIXELS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "too large at %" PRId64 "x%" PRId64
                         ": the limits are %d pixels a side and %" PRId64 " in all",
                         width, height, SFIT_IMAGE_MAX_SIDE, SFIT_IMAGE_MAX_PIXELS);
    }
    return SFIT_OK;
}

sfit_status sfit_canvas_begin(sfit_canvas *canvas, int64_t width, int64_t height,
                              sfit_error *error) {
    SFIT_TRY(sfit_image_check_size(width, height, error));
    const sfit_image_target *target = canvas->target;
    canvas->width = (int32_t)width;
    canvas->height = (int32_t)height;
    canvas->rows_added = 0;
    canvas->row = sfit_workspace_take(canvas->workspace, (uint64_t)width, 4);
    if (canvas->mask) {
        const sfit_planes mask = canvas->mask->mask;
        memset(mask.values, 0, (size_t)mask.height * (size_t)mask.width * sizeof(float));
        return canvas->row ? SFIT_OK : SFIT_FAIL_MEMORY(error);
    }
    choose_taps(canvas);
    canvas->narrowed =
        sfit_workspace_take(canvas->workspace, (uint64_t)target->width, 3 * sizeof(float));
    if (canvas->workspace->exhausted) {
        return SFIT_FAIL_MEMORY(error);
    }
    memset(canvas->values, 0, (size_t)target->channels * plane_size(target) * sizeof(float));
    return SFIT_OK;
}

/* ITU-R 601 luma, in 16-bit fixed point. */
static void make_grey(uint8_t *row, size_t width) {
    for (size_t x = 0; x < width; x++) {
        const uint8_t *rgb = row + 3 * x;
        row[x] = (uint8_t)((rgb[0] * 19595U + rgb[1] * 38470U + rgb[2] * 7471U + 32768U) >> 16U);
    }
}

/* Inlined, so that `channels` is a constant and the sums stay in registers. */
static inline __attribute__((always_inline)) void narrow(sfit_canvas *canvas, size_t channels) {
    const size_t width = (size_t)canvas->target->width;
    for (size_t x = 0; x < width; x++) {
        const sfit_resize_taps *taps = &canvas->across[x];
        const uint8_t *pixel = canvas->row + (size_t)taps->first * channels;
        float sums[3] = {0};
        for (int32_t i = 0; i < taps->count; i++, pixel += channels) {
            for (size_t c = 0; c < channels; c++) {
                sums[c] += taps->weights[i] * (float)pixel[c];
            }
        }
        for (size_t c = 0; c < channels; c++) {
            canvas->narrowed[c * width + x] = sums[c];
        }
    }
}

static void accumulate(sfit_canvas *canvas, int32_t line, float weight, bool is_grey) {
    const sfit_image_target *target = canvas->target;
    const size_t width = (size_t)target->width;
    for (size_t c = 0; c < (size_t)target->channels; c++) {
        const float *restrict from = canvas->narrowed + (is_grey ? 0 : c * width);
        float *restrict to = canvas->values + c * plane_size(target) + (size_t)line * width;
        for (size_t x = 0; x < width; x++) {
            to[x] += weight * from[x];
        }
    }
}

static void add_unresized(sfit_canvas *canvas, int32_t y, bool is_grey) {
    const size_t width = (size_t)canvas->width;
    for (size_t c = 0; c < (size_t)canvas->target->channels; c++) {
        const uint8_t *restrict from = canvas->row;
        float *restrict to = canvas->values + c * plane_size(canvas->target) + (size_t)y * width;
        for (size_t x = 0; x < width; x++) {
            to[x] += (float)(is_grey ? from[x] : from[3 * x + c]);
        }
    }
}

static bool is_cropped_away(const sfit_canvas *canvas, int32_t y) {
    const sfit_resize_taps *last = &canvas->down[canvas->target->height - 1];
    return y < canvas->down[0].first || y >= last->first + last->count;
}

static void add_to_mask(sfit_canvas *canvas, int32_t y, int32_t bytes,
                        const sfit_palette *palette) {
    canvas->rows_added++;
    sfit_mask_add_row(canvas->mask, (sfit_mask_row){canvas->row, bytes, y, canvas->width,
                                                    canvas->height, palette});
}

void sfit_canvas_add_row(sfit_canvas *canvas, int32_t y, int32_t channels) {
    if (canvas->mask) {
        add_to_mask(canvas, y, channels, NULL);
        return;
    }
    const sfit_image_target *target = canvas->target;
    canvas->rows_added++;
    if (y < 0 || y >= canvas->height || (canvas->down && is_cropped_away(canvas, y))) {
        return;
    }
    if (channels > target->channels) {
        make_grey(canvas->row, (size_t)canvas->width);
    }
    const bool is_grey = channels == 1 || target->channels == 1;
    if (!canvas->down) {
        add_unresized(canvas, y, is_grey);
        return;
    }
    if (is_grey) {
        narrow(canvas, 1);
    } else {
        narrow(canvas, 3);
    }
    for (int32_t line = 0; line < target->height && canvas->down[line].first <= y; line++) {
        const sfit_resize_taps *taps = &canvas->down[line];
        if (y < taps->first + taps->count) {
            accumulate(canvas, line, taps->weights[y - taps->first], is_grey);
        }
    }
}

void sfit_canvas_add_indexed_row(sfit_canvas *canvas, int32_t y, const sfit_palette *palette) {
    if (canvas->mask) {
        add_to_mask(canvas, y, 1, palette);
        return;
    }
    for (size_t x = (size_t)canvas->width; x-- > 0;) {
        memcpy(canvas->row + 3 * x, palette->colours[canvas->row[x]], 3);
    }
    sfit_canvas_add_row(canvas, y, 3);
}

void sfit_canvas_finish(sfit_canvas *canvas) {
    const sfit_image_target *target = canvas->target;
    for (size_t c = 0; c < (size_t)target->channels; c++) {
        float *plane = canvas->values + c * plane_size(target);
        const float mean = target->mean[c];
        const float std = target->std[c];
        for (size_t i = 0; i < plane_size(target); i++) {
            plane[i] = (plane[i] / 255 - mean) / std;
        }
    }
}
