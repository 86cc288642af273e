/* Small rectangles of a frame, moved between any storage and dense floats, so that no kernel
 * needs to know about bits, counts or bf16. */
#ifndef SFIT_KERNELS_CPU_PATCH_H
#define SFIT_KERNELS_CPU_PATCH_H

#include "kernels/cpu/variant.h"

#include <string.h>

#define PATCH_FLOATS 2048
#define PATCH_WIDTH 256

/* Its values are float [pixels][width]. To store bits, `channel` must be a multiple of 32. */
typedef struct sfit_patch {
    int64_t pixel;
    int32_t pixels, channel, width;
} sfit_patch;

void VARIANT(load)(const sfit_tensor *t, int64_t frame, const sfit_patch *patch, float *values);
void VARIANT(store)(const sfit_tensor *t, int64_t frame, const sfit_patch *patch,
                    const float *values, bool accumulate);
/* As `load`, into rows that lie `pitch` floats apart. */
void VARIANT(load_rows)(const sfit_tensor *t, int64_t frame, const sfit_patch *patch, float *values,
                        int64_t pitch);

/* The patch's values where they lie in the tensor, or NULL if they have to be loaded. */
static inline const float *patch_within(const sfit_tensor *t, int64_t frame,
                                        const sfit_patch *patch) {
    if (t->storage != SFIT_F32 || (patch->pixels > 1 && patch->width != t->channels)) {
        return NULL;
    }
    const int64_t pixel = frame * sfit_pixels(t) + patch->pixel;
    return (const float *)t->data + pixel * t->channels + patch->channel;
}

/* The frame that a step reads: a tensor of one step stands for all. */
static inline int64_t frame_at(const sfit_tensor *t, int64_t sample, int64_t step) {
    return t->steps == 1 ? sample : sample * t->steps + step;
}

/* Walks a part's share of the patches that cover some frames:
 * `for (sfit_patch_walk w = walk_begin(...); walk_next(&w);)`. */
typedef struct sfit_patch_walk {
    int64_t frame;
    sfit_patch patch;
    sfit_range left;
    int64_t pixels, channels, patch_pixels, across, in_frame;
} sfit_patch_walk;

static inline sfit_patch_walk walk_begin(const sfit_tensor *t, int64_t frames, sfit_cpu_part part) {
    sfit_patch_walk w = {.pixels = sfit_pixels(t), .channels = t->channels};
    w.patch_pixels = PATCH_FLOATS / sfit_min(w.channels, PATCH_WIDTH);
    w.across = sfit_ceil_div(w.channels, PATCH_WIDTH);
    w.in_frame = sfit_ceil_div(w.pixels, w.patch_pixels) * w.across;
    w.left = sfit_share(frames * w.in_frame, 1, part);
    return w;
}

static inline bool walk_next(sfit_patch_walk *w) {
    if (w->left.begin >= w->left.end) {
        return false;
    }
    const int64_t index = w->left.begin % w->in_frame;
    const int64_t pixel = index / w->across * w->patch_pixels;
    const int64_t channel = index % w->across * PATCH_WIDTH;
    w->frame = w->left.begin++ / w->in_frame;
    w->patch =
        (sfit_patch){pixel, (int32_t)sfit_min(w->patch_pixels, w->pixels - pixel), (int32_t)channel,
                     (int32_t)sfit_min(PATCH_WIDTH, w->channels - channel)};
    return true;
}

/* Walks the pieces of a patch that each lie in one row of the frame:
 * `for (sfit_line l = line_begin(...); line_next(&l);)`. */
typedef struct sfit_line {
    int32_t row, column, pixels;
    int64_t before; /* the patch's pixels in earlier lines */
    int32_t frame_width, patch_pixels;
} sfit_line;

static inline sfit_line line_begin(const sfit_tensor *t, const sfit_patch *patch) {
    return (sfit_line){.row = (int32_t)(patch->pixel / t->width),
                       .column = (int32_t)(patch->pixel % t->width),
                       .frame_width = t->width,
                       .patch_pixels = patch->pixels};
}

static inline bool line_next(sfit_line *l) {
    if (l->pixels > 0) {
        l->before += l->pixels;
        l->row++;
        l->column = 0;
    }
    l->pixels = (int32_t)sfit_min(l->patch_pixels - l->before, l->frame_width - l->column);
    return l->pixels > 0;
}

static inline void add_floats(float *to, const float *from, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) {
        to[i] += from[i];
    }
}

static inline void fill_floats(float *to, float value, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) {
        to[i] = value;
    }
}

static inline void scale_floats(float *values, float factor, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) {
        values[i] *= factor;
    }
}

/* to = from or, with `accumulate`, to += from. */
static inline void put_floats(float *to, const float *from, int64_t count, bool accumulate) {
    if (accumulate) {
        add_floats(to, from, count);
        return;
    }
    SIMD for (int64_t i = 0; i < count; i++) {
        to[i] = from[i];
    }
}

static inline float widen_bf16(uint16_t half) {
    const uint32_t bits = (uint32_t)half << 16U;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To the nearest, and ties to even. Rounding must not carry a NaN into an infinity or a zero. */
static inline uint16_t round_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return (uint16_t)((is_nan ? bits | 0x400000U : bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

/* A run of a real tensor, fp32 or bf16, from element `first` on. */
static inline void load_reals(const sfit_tensor *t, int64_t first, int64_t count, float *values) {
    if (t->storage == SFIT_F32) {
        put_floats(values, (const float *)t->data + first, count, false);
        return;
    }
    const uint16_t *halves = (const uint16_t *)t->data + first;
    SIMD for (int64_t i = 0; i < count; i++) {
        values[i] = widen_bf16(halves[i]);
    }
}

static inline void store_reals(const sfit_tensor *t, int64_t first, int64_t count,
                               const float *values, bool accumulate) {
    if (t->storage == SFIT_F32) {
        put_floats((float *)t->data + first, values, count, accumulate);
        return;
    }
    uint16_t *halves = (uint16_t *)t->data + first;
    if (accumulate) {
        SIMD for (int64_t i = 0; i < count; i++) {
            halves[i] = round_to_bf16(widen_bf16(halves[i]) + values[i]);
        }
        return;
    }
    SIMD for (int64_t i = 0; i < count; i++) {
        halves[i] = round_to_bf16(values[i]);
    }
}

static inline int64_t row_words(const sfit_tensor *t) {
    return (int64_t)(((uint32_t)t->channels + 31U) / 32U);
}

/* Masks from a table vectorise on every instruction set; shifts by lane do not. */
#define FOUR_BITS(first) 1U << (first), 2U << (first), 4U << (first), 8U << (first)
static const uint32_t LANE_BIT[32] = {FOUR_BITS(0),  FOUR_BITS(4),  FOUR_BITS(8),  FOUR_BITS(12),
                                      FOUR_BITS(16), FOUR_BITS(20), FOUR_BITS(24), FOUR_BITS(28)};

#endif
