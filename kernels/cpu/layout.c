/* Ops that change the order of a frame's elements. */
#include "kernels/cpu/draws.h"
#include "kernels/cpu/map_sizes.h"
#include "kernels/equations/bit_rows.h"
#include "kernels/equations/exchange.h"
#include "kernels/equations/lengths.h"

typedef enum direction {
    FROM_IMAGE,
    TO_IMAGE,
    ADD_TO_IMAGE
} direction;

SPECIALIZED void move_floats(float *image, float *values, int64_t count, direction way) {
    put_floats(way == FROM_IMAGE ? values : image, way == FROM_IMAGE ? image : values, count,
               way == ADD_TO_IMAGE);
}

typedef float quad __attribute__((vector_size(16), aligned(4)));

SPECIALIZED quad low_halves(quad a, quad b) {
    return (quad){a[0], b[0], a[1], b[1]};
}

SPECIALIZED quad high_halves(quad a, quad b) {
    return (quad){a[2], b[2], a[3], b[3]};
}

SPECIALIZED void put_quad(float *to, quad value, bool accumulate) {
    *(quad *)to = accumulate ? *(quad *)to + value : value;
}

/* Four rows of four floats. */
SPECIALIZED void transpose_square(const float *from, int64_t from_pitch, float *to,
                                  int64_t to_pitch, bool accumulate) {
    const quad a = *(const quad *)from;
    const quad b = *(const quad *)(from + from_pitch);
    const quad c = *(const quad *)(from + 2 * from_pitch);
    const quad d = *(const quad *)(from + 3 * from_pitch);
    put_quad(to, low_halves(low_halves(a, c), low_halves(b, d)), accumulate);
    put_quad(to + to_pitch, high_halves(low_halves(a, c), low_halves(b, d)), accumulate);
    put_quad(to + 2 * to_pitch, low_halves(high_halves(a, c), high_halves(b, d)), accumulate);
    put_quad(to + 3 * to_pitch, high_halves(high_halves(a, c), high_halves(b, d)), accumulate);
}

/* Between `channels` planes that lie `pixels` apart and `rows` of values `width` apart. */
SPECIALIZED void move_one_by_one(float *planes, int64_t pixels, float *values, int64_t width,
                                 int64_t rows, int64_t channels, direction way) {
    SIMD for (int64_t p = 0; p < rows; p++) {
        for (int64_t c = 0; c < channels; c++) {
            if (way == FROM_IMAGE) {
                values[p * width + c] = planes[c * pixels + p];
            } else if (way == TO_IMAGE) {
                planes[c * pixels + p] = values[p * width + c];
            } else {
                planes[c * pixels + p] += values[p * width + c];
            }
        }
    }
}

SPECIALIZED void move_squares(float *planes, int64_t pixels, float *values, int64_t width,
                              int64_t rows, direction way) {
    const int64_t done = rows / 4 * 4;
    int64_t c = 0;
    for (; c + 4 <= width; c += 4, planes += 4 * pixels, values += 4) {
        for (int64_t p = 0; p < done; p += 4) {
            if (way == FROM_IMAGE) {
                transpose_square(planes + p, pixels, values + p * width, width, false);
            } else {
                transpose_square(values + p * width, width, planes + p, pixels,
                                 way == ADD_TO_IMAGE);
            }
        }
        move_one_by_one(planes + done, pixels, values + done * width, width, rows - done, 4, way);
    }
    move_one_by_one(planes, pixels, values, width, rows, width - c, way);
}

/* Between a patch's values and a frame in PyTorch's layout. Events and colours have too few
 * channels for a square, but vectorise along the pixels once their number is a constant. */
SPECIALIZED void move_planes(float *image, int64_t pixels, const sfit_patch *patch, float *values,
                             direction way) {
    float *planes = image + patch->channel * pixels + patch->pixel;
    if (patch->width == 2) {
        move_one_by_one(planes, pixels, values, 2, patch->pixels, 2, way);
    } else if (patch->width == 3) {
        move_one_by_one(planes, pixels, values, 3, patch->pixels, 3, way);
    } else {
        move_squares(planes, pixels, values, patch->width, patch->pixels, way);
    }
}

SPECIALIZED void move_patch(const sfit_tensor *t, float *images, int64_t frame, int64_t block,
                            const sfit_patch *patch, float *values, direction way) {
    const int64_t pixels = sfit_pixels(t);
    float *image = images + frame * pixels * t->channels;
    if (block == t->channels || pixels == 1) {
        const int64_t runs = patch->width == t->channels ? 1 : patch->pixels;
        const int64_t length = patch->pixels / runs * patch->width;
        for (int64_t p = 0; p < runs; p++) {
            move_floats(image + (patch->pixel + p) * t->channels + patch->channel,
                        values + p * length, length, way);
        }
    } else {
        move_planes(image, pixels, patch, values, way);
    }
}

/* Some frames of a tensor, from `first` on, and an image that holds only those. */
SPECIALIZED void move_frames(const sfit_float_copy *s, int64_t first, int64_t frames, direction way,
                             sfit_cpu_part part) {
    float values[PATCH_FLOATS];
    const sfit_tensor *t = &s->tensor;
    for (sfit_patch_walk w = walk_begin(t, frames, part); walk_next(&w);) {
        if (way != FROM_IMAGE) {
            VARIANT(load)(t, first + w.frame, &w.patch, values);
        }
        move_patch(t, s->image, w.frame, s->block, &w.patch, values, way);
        if (way == FROM_IMAGE) {
            VARIANT(store)(t, first + w.frame, &w.patch, values, s->accumulate);
        }
    }
}

static void to_image(const sfit_float_copy *s, int64_t first, int64_t frames, sfit_cpu_part part) {
    move_frames(s, first, frames, TO_IMAGE, part);
}

static void from_image(const sfit_float_copy *s, int64_t first, int64_t frames,
                       sfit_cpu_part part) {
    move_frames(s, first, frames, FROM_IMAGE, part);
}

void VARIANT(to_floats)(const sfit_float_copy *copy, sfit_cpu_part part) {
    to_image(copy, 0, sfit_frames(&copy->tensor), part);
}

void VARIANT(from_floats)(const sfit_float_copy *copy, sfit_cpu_part part) {
    from_image(copy, 0, sfit_frames(&copy->tensor), part);
}

static void apply_gain(const sfit_op *op, const sfit_patch *patch, float *values) {
    if (sfit_port_gain(op) != 1.0F) {
        scale_floats(values, sfit_port_gain(op), (int64_t)patch->pixels * patch->width);
    }
}

/* IMPORT and ENCODE. */
void VARIANT(import)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_map_args *a = &op->map;
    const int64_t first = sfit_import_first_step(op);
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(&a->y, sfit_frames(&a->y), part); walk_next(&w);) {
        const int64_t sample = w.frame / a->y.steps;
        const int64_t step = w.frame % a->y.steps;
        const int64_t end =
            sfit_steps_alive(op->port.lengths.data, sample, op->at.first_step, a->y.steps);
        if (step >= first && step < end) {
            const int64_t frame = frame_at(&a->x, sample, sfit_x_step(op) + step);
            move_patch(&a->y, a->x.data, frame, 1, &w.patch, values, FROM_IMAGE);
            apply_gain(op, &w.patch, values);
        } else {
            fill_floats(values, 0.0F, (int64_t)w.patch.pixels * w.patch.width);
        }
        if (op->kind == SFIT_OP_ENCODE) {
            apply_draws(op, sample, step, &w.patch, values);
        }
        VARIANT(store)(&a->y, w.frame, &w.patch, values, op->accumulate);
    }
}

void VARIANT(export)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_map_args *a = &op->map;
    const sfit_export_steps time = sfit_export_steps_of(op);
    float values[PATCH_FLOATS];
    float more[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(&a->x, a->x.samples * time.steps, part); walk_next(&w);) {
        const int64_t sample = w.frame / time.steps;
        const int64_t step = w.frame % time.steps;
        const int64_t from = sample * a->x.steps + time.x_first + step;
        const int64_t to = sample * a->y.steps + time.y_first + step;
        VARIANT(load)(&a->x, from, &w.patch, values);
        for (int64_t term = 1; term < time.terms; term++) {
            VARIANT(load)(&a->x, from + term, &w.patch, more);
            add_floats(values, more, (int64_t)w.patch.pixels * w.patch.width);
        }
        apply_gain(op, &w.patch, values);
        if (time.adds) {
            move_patch(&a->x, a->y.data, to, 1, &w.patch, values, ADD_TO_IMAGE);
        } else {
            move_patch(&a->x, a->y.data, to, 1, &w.patch, values, TO_IMAGE);
        }
    }
}

/* Touches the second word only if a spike falls there, so never one past the end. */
static void set_bits(uint32_t *words, uint64_t first, uint32_t bits) {
    const uint64_t shifted = (uint64_t)bits << first % 32;
    const uint32_t high = (uint32_t)(shifted >> 32U);
    words[first / 32] |= (uint32_t)shifted;
    words[first / 32 + (high != 0)] |= high;
}

/* Spikes stay packed: 32 pixels of 32 channels at a time. */
static void flatten_bits(const sfit_tensor *x, const sfit_tensor *y, int64_t frame) {
    const int64_t pixels = sfit_pixels(x);
    const int64_t pitch = row_words(x);
    const uint32_t *from = (const uint32_t *)x->data + frame * pixels * pitch;
    uint32_t *to = (uint32_t *)y->data + frame * row_words(y);
    memset(to, 0, (size_t)sfit_row_bytes(y));
    for (int64_t channel = 0; channel < x->channels; channel += 32) {
        for (int64_t pixel = 0; pixel < pixels; pixel += 32) {
            uint32_t words[32] = {0};
            for (int64_t i = 0; i < sfit_min(32, pixels - pixel); i++) {
                words[i] = from[(pixel + i) * pitch + channel / 32];
            }
            sfit_transpose_bits(words);
            for (int64_t i = 0; i < sfit_min(32, x->channels - channel); i++) {
                set_bits(to, (uint64_t)((channel + i) * pixels + pixel), words[i]);
            }
        }
    }
}

static void reshape_frame(const sfit_op *op, int64_t frame, float *image) {
    const sfit_map_args *a = &op->map;
    const sfit_cpu_part whole = {0, 1};
    if (sfit_is_packed(a->y.storage) && a->x.storage == a->y.storage && a->x.scale == a->y.scale &&
        sfit_pixels(&a->x) == 1 && sfit_pixels(&a->y) == 1) {
        const int64_t bytes = sfit_row_bytes(&a->y);
        memcpy((char *)a->y.data + frame * bytes, (const char *)a->x.data + frame * bytes,
               (size_t)bytes);
        return;
    }
    if (a->x.storage == SFIT_BITS && a->y.storage == SFIT_BITS && sfit_pixels(&a->y) == 1) {
        flatten_bits(&a->x, &a->y, frame);
        return;
    }
    if (a->x.storage == SFIT_F32 && sfit_pixels(&a->x) == 1) {
        image = (float *)a->x.data + frame * a->x.channels;
    } else {
        to_image(&(sfit_float_copy){a->x, image, 1, false}, frame, 1, whole);
    }
    from_image(&(sfit_float_copy){a->y, image, 1, op->accumulate}, frame, 1, whole);
}

/* With the same channels on both sides only the storage changes, and no element moves. */
static void convert_frames(const sfit_op *op, sfit_cpu_part part) {
    const sfit_map_args *a = &op->map;
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(&a->y, sfit_frames(&a->y), part); walk_next(&w);) {
        VARIANT(load)(&a->x, w.frame, &w.patch, values);
        VARIANT(store)(&a->y, w.frame, &w.patch, values, op->accumulate);
    }
}

void VARIANT(reshape)(const sfit_op *op, sfit_cpu_part part) {
    if (op->map.x.channels == op->map.y.channels && sfit_pixels(&op->map.y) > 1) {
        convert_frames(op, part);
        return;
    }
    const sfit_range frames = sfit_share(sfit_frames(&op->map.y), 1, part);
    for (int64_t frame = frames.begin; frame < frames.end; frame++) {
        reshape_frame(op, frame, sfit_map_room(op, part.index));
    }
}
