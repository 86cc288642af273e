#include "data/transforms/mask.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

#define WHITE 255

static bool is_colour(int32_t value) {
    return value >= SFIT_MASK_COLOUR;
}

/* The class that has the value, or -1. */
static int32_t class_of(const sfit_mask_code *code, int32_t value) {
    for (int32_t at = 0; code->values && at < code->classes; at++) {
        if (code->values[at] == value) {
            return at;
        }
    }
    return !code->values && value >= 0 && value < code->classes ? value : -1;
}

static bool is_ignored(const sfit_mask_code *code, int32_t value) {
    return code->ignores && value == code->ignore_index;
}

bool sfit_mask_label(const sfit_mask_code *code, int32_t value, int32_t *label) {
    const int32_t found = class_of(code, value);
    *label = found >= 0 ? found : code->ignore_index;
    return found >= 0 || is_ignored(code, value) || (code->values && code->ignores);
}

sfit_status sfit_mask_refuse(const sfit_mask_code *code, const char *what, int32_t value,
                             sfit_error *error) {
    char shown[32];
    snprintf(shown, sizeof shown, is_colour(value) ? "colour #%06x" : "value %d",
             is_colour(value) ? value - SFIT_MASK_COLOUR : value);
    if (code->values) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has the %s, which is not among loss.mask_values; add it, or pass over "
                         "all others with --set loss.ignore_index=-1",
                         what, shown);
    }
    if (is_colour(value)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has the %s; list the colour of each of the model's %d classes, as in "
                         "--set 'loss.mask_values=[\"#000000\", \"#%06x\"]'",
                         what, shown, code->classes, value - SFIT_MASK_COLOUR);
    }
    if (code->ignores) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has the %s, but the model has the classes 0 to %d and ignores only "
                         "%d. If it is a class, give the last layer more channels; to pass over "
                         "several values, list those of the classes in loss.mask_values",
                         what, shown, code->classes - 1, code->ignore_index);
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s has the %s, but the model has the classes 0 to %d. To pass over such "
                     "pixels, add --set loss.ignore_index=%d; if they are a class, give the last "
                     "layer more channels, or list each class's value in loss.mask_values",
                     what, shown, code->classes - 1, value);
}

sfit_status sfit_mask_translate(const sfit_mask_code *code, const char *what, float *values,
                                uint64_t count, sfit_error *error) {
    for (uint64_t at = 0; at < count; at++) {
        if (values[at] != floorf(values[at]) || fabsf(values[at]) >= SFIT_MASK_COLOUR) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "%s has the value %g, which is no class; a mask holds whole numbers, "
                             "so resize it by the nearest pixel and do not scale it",
                             what, (double)values[at]);
        }
        int32_t label = 0;
        if (!sfit_mask_label(code, (int32_t)values[at], &label)) {
            return sfit_mask_refuse(code, what, (int32_t)values[at], error);
        }
        values[at] = (float)label;
    }
    return SFIT_OK;
}

/* Of the `size` pixels from `start` on, the one under the middle of pixel `at` of `count`. The
 * small term keeps rounding from choosing the pixel before an edge. */
static int64_t nearest(double start, double size, int64_t at, int64_t count) {
    return (int64_t)(start + size * ((double)at + 0.5) / (double)count + 1e-7);
}

sfit_status sfit_mask_crop(sfit_planes mask, sfit_box box, sfit_workspace *workspace,
                           sfit_error *error) {
    const size_t pixels = (size_t)mask.height * (size_t)mask.width;
    sfit_workspace_clear(workspace);
    float *before = sfit_workspace_take(workspace, pixels, sizeof *before);
    if (!before) {
        return SFIT_FAIL_MEMORY(error);
    }
    memcpy(before, mask.values, pixels * sizeof *before);
    for (int64_t y = 0; y < mask.height; y++) {
        const float *row =
            before + nearest(box.down.first, box.down.size, y, mask.height) * mask.width;
        for (int64_t x = 0; x < mask.width; x++) {
            mask.values[y * mask.width + x] =
                row[nearest(box.across.first, box.across.size, x, mask.width)];
        }
    }
    return SFIT_OK;
}

void sfit_mask_finish(const sfit_mask_code *code, sfit_planes mask,
                      const sfit_variation *variation) {
    if (variation->augmentation) {
        sfit_move_planes(mask, variation, code->ignores ? (float)code->ignore_index : 0);
    }
    for (int64_t at = 0; at < (int64_t)mask.height * mask.width; at++) {
        const int32_t label = (int32_t)mask.values[at];
        memcpy(&mask.values[at], &label, sizeof label);
    }
}

/* ---- Masks that are images ----------------------------------------------------------------- */

/* A picture of two classes is usually black and white. */
static bool takes_white(const sfit_mask_code *code) {
    return code->classes == 2 && !code->values && !is_ignored(code, WHITE);
}

static int32_t colour_value(const uint8_t rgb[3]) {
    return sfit_mask_colour(rgb[0], rgb[1], rgb[2]);
}

/* A palette's indices are the classes, as in Pascal VOC. But a program that shrinks a file turns
 * grey levels into a palette in an order of its own, and then the levels are what was meant. */
static bool means_colours(const sfit_mask_code *code, const sfit_palette *palette) {
    for (int32_t at = 0; code->values && at < code->classes; at++) {
        if (is_colour(code->values[at])) {
            return true;
        }
    }
    int count = 256; /* without the black that fills it up */
    while (count > 0 && colour_value(palette->colours[count - 1]) == 0) {
        count--;
    }
    bool seen[256] = {false};
    for (int at = 0; at < count; at++) {
        const int32_t level = colour_value(palette->colours[at]);
        int32_t label = 0;
        if (is_colour(level) || seen[level] ||
            !(sfit_mask_label(code, level, &label) || (level == WHITE && takes_white(code)))) {
            return false;
        }
        seen[level] = true;
    }
    return count > 0;
}

static int32_t value_of(const sfit_mask_canvas *canvas, const uint8_t *pixel, int32_t bytes) {
    if (bytes == 1) {
        return pixel[0];
    }
    if (!canvas->has_numbers) {
        return colour_value(pixel);
    }
    if (bytes == 2) {
        const int32_t number = pixel[0] * 256 + pixel[1];
        return number == UINT16_MAX && takes_white(canvas->code) ? WHITE : number;
    }
    return ((pixel[0] < 128 ? pixel[0] : pixel[0] - 256) * 256 + pixel[1]) * 256 + pixel[2];
}

static float label_of(sfit_mask_canvas *canvas, int32_t value) {
    int32_t label = 0;
    if (value == WHITE && takes_white(canvas->code)) {
        canvas->has_white = true;
        return 1;
    }
    canvas->has_one |= value == 1;
    if (!sfit_mask_label(canvas->code, value, &label)) {
        canvas->has_stray = true;
        canvas->stray = value;
    }
    return (float)label;
}

static int64_t place_in_file(const sfit_view *view, int axis, int64_t extent, int64_t at,
                             int64_t count) {
    const double whole = (double)extent;
    return sfit_min(nearest(view->start[axis] * whole, view->size[axis] * whole, at, count),
                    extent - 1);
}

static void fill_line(sfit_mask_canvas *canvas, sfit_mask_row row, float *line) {
    for (int64_t at = 0; at < canvas->mask.width; at++) {
        const int64_t x = place_in_file(&canvas->view, 0, row.width, at, canvas->mask.width);
        if (canvas->step && x % canvas->step != canvas->first) {
            continue;
        }
        const uint8_t *pixel = row.pixels + x * row.bytes;
        if (canvas->is_lossy) {
            line[at] = pixel[row.bytes / 2] > WHITE / 2 ? 1 : 0;
        } else {
            line[at] = label_of(canvas, row.palette ? colour_value(row.palette->colours[*pixel])
                                                    : value_of(canvas, pixel, row.bytes));
        }
    }
}

void sfit_mask_add_row(sfit_mask_canvas *canvas, sfit_mask_row row) {
    const sfit_planes mask = canvas->mask;
    if (row.palette && !means_colours(canvas->code, row.palette)) {
        row.palette = NULL;
    }
    for (int64_t line = 0; line < mask.height; line++) {
        if (place_in_file(&canvas->view, 1, row.height, line, mask.height) == row.y) {
            fill_line(canvas, row, mask.values + line * mask.width);
        }
    }
}

sfit_status sfit_mask_check(const sfit_mask_canvas *canvas, const char *what, sfit_error *error) {
    if (canvas->is_lossy && !takes_white(canvas->code)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s is a JPEG, which does not keep its values, so it can only be a black "
                         "and white mask of two classes; save the masks as PNG",
                         what);
    }
    if (canvas->has_stray) {
        return sfit_mask_refuse(canvas->code, what, canvas->stray, error);
    }
    /* With a 1 beside it, white is no second name for class 1. */
    return canvas->has_white && canvas->has_one ? sfit_mask_refuse(canvas->code, what, WHITE, error)
                                                : SFIT_OK;
}
