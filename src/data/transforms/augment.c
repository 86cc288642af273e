#include "data/transforms/augment.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "kernels/equations/random.h"

#define CROP_ATTEMPTS 10
#define MOVE_DRAW CROP_ATTEMPTS /* the draws before it are the crop's */

static sfit_draw draw(const sfit_variation *variation, uint32_t which) {
    const uint64_t index = (uint64_t)variation->index;
    return sfit_philox(variation->key, (uint32_t)index, (uint32_t)(index >> 32U), which, 0);
}

static double between(uint32_t word, double least, double most) {
    return least + (most - least) * sfit_uniform(word);
}

/* From 0 to `most`, which is below 2^32. */
static int64_t up_to(uint32_t word, int64_t most) {
    return (int64_t)((uint64_t)word * (uint64_t)(most + 1) >> 32U);
}

/* ---- Crops --------------------------------------------------------------------------------- */

static sfit_pixel_span middle(int32_t size, double wanted) {
    const int32_t kept = (int32_t)fmax(1, fmin(size, rint(wanted)));
    return (sfit_pixel_span){(size - kept) / 2, kept};
}

sfit_box sfit_draw_box(const sfit_variation *variation, int32_t width, int32_t height) {
    const double *scale = variation->augmentation->crop_scale;
    const double *ratio = variation->augmentation->crop_ratio;
    for (uint32_t attempt = 0; attempt < CROP_ATTEMPTS; attempt++) {
        const sfit_draw words = draw(variation, attempt);
        const double area = (double)width * height * between(words.word[0], scale[0], scale[1]);
        const double aspect = exp(between(words.word[1], log(ratio[0]), log(ratio[1])));
        const double across = rint(sqrt(area * aspect));
        const double down = rint(sqrt(area / aspect));
        if (across >= 1 && across <= width && down >= 1 && down <= height) {
            return (sfit_box){
                {(int32_t)up_to(words.word[2], width - (int32_t)across), (int32_t)across},
                {(int32_t)up_to(words.word[3], height - (int32_t)down), (int32_t)down}};
        }
    }
    /* The largest box in the middle whose proportions are allowed. */
    return (sfit_box){middle(width, height * ratio[1]), middle(height, width / ratio[0])};
}

uint64_t sfit_crop_workspace(sfit_frame frame) {
    const uint64_t height = (uint64_t)frame.height;
    const uint64_t width = (uint64_t)frame.width;
    return height * width * sizeof(float) + SFIT_TAP_BYTES * (height + width) +
           5 * SFIT_WORKSPACE_ALIGNMENT;
}

static void resize_across(const float *from, const sfit_resize_taps *across, size_t width,
                          float *to) {
    for (size_t x = 0; x < width; x++) {
        float sum = 0;
        for (int32_t i = 0; i < across[x].count; i++) {
            sum += across[x].weights[i] * from[across[x].first + i];
        }
        to[x] = sum;
    }
}

static void resize_down(const float *restrict rows, const sfit_resize_taps *down, size_t width,
                        float *restrict to) {
    memset(to, 0, width * sizeof *to);
    for (int32_t i = 0; i < down->count; i++) {
        const float *from = rows + (size_t)(down->first + i) * width;
        const float weight = down->weights[i];
        for (size_t x = 0; x < width; x++) {
            to[x] += weight * from[x];
        }
    }
}

sfit_status sfit_crop_planes(sfit_planes planes, sfit_box box, sfit_workspace *workspace,
                             sfit_error *error) {
    const size_t width = (size_t)planes.width;
    const size_t height = (size_t)planes.height;
    sfit_workspace_clear(workspace);
    const sfit_resize_taps *across =
        sfit_taps_make(workspace, box.across, planes.width, planes.width);
    const sfit_resize_taps *down =
        sfit_taps_make(workspace, box.down, planes.height, planes.height);
    float *widened = sfit_workspace_take(workspace, height * width, sizeof *widened);
    if (!across || !down || !widened) {
        return SFIT_FAIL_MEMORY(error);
    }
    float *plane = planes.values;
    for (int64_t i = 0; i < planes.count; i++, plane += height * width) {
        for (int32_t y = box.down.first; y < box.down.first + box.down.size; y++) {
            resize_across(plane + (size_t)y * width, across, width, widened + (size_t)y * width);
        }
        for (size_t y = 0; y < height; y++) {
            resize_down(widened, &down[y], width, plane + y * width);
        }
    }
    return SFIT_OK;
}

/* ---- Flips and shifts ---------------------------------------------------------------------- */

static void reverse(float *row, int64_t width) {
    for (int64_t x = 0; x < width / 2; x++) {
        const float left = row[x];
        row[x] = row[width - 1 - x];
        row[width - 1 - x] = left;
    }
}

/* Moves the values `by` places toward their end, or toward their start if that is negative. */
static void slide(float *values, int64_t count, int64_t by, float fill) {
    const int64_t entering = sfit_min(llabs(by), count);
    const int64_t staying = count - entering;
    memmove(by > 0 ? values + entering : values, by > 0 ? values : values + entering,
            (size_t)staying * sizeof *values);
    float *empty = by > 0 ? values : values + staying;
    for (int64_t i = 0; i < entering; i++) {
        empty[i] = fill;
    }
}

void sfit_move_planes(sfit_planes planes, const sfit_variation *variation, float fill) {
    const sfit_draw words = draw(variation, MOVE_DRAW);
    const int64_t most = variation->augmentation->shift;
    const bool flips = sfit_uniform(words.word[0]) < variation->augmentation->flip;
    const int64_t right = up_to(words.word[1], 2 * most) - most;
    const int64_t down = up_to(words.word[2], 2 * most) - most;
    const int64_t width = planes.width;
    const int64_t size = planes.height * width;
    for (int64_t row = 0; flips && row < planes.count * planes.height; row++) {
        reverse(planes.values + row * width, width);
    }
    for (int64_t row = 0; right != 0 && row < planes.count * planes.height; row++) {
        slide(planes.values + row * width, width, right, fill);
    }
    for (int64_t plane = 0; down != 0 && plane < planes.count; plane++) {
        slide(planes.values + plane * size, size, down * width, fill);
    }
}
