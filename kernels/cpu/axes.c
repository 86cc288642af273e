/* Ops along a frame's axes: placing, permuting and reducing. */
#include "kernels/cpu/axes_sizes.h"
#include "kernels/cpu/patch.h"
#include "kernels/equations/bit_rows.h"
#include "kernels/equations/reduction.h"

/* ---- Placing ------------------------------------------------------------------------------- */

/* The channels of y's patch that x covers, as y counts them. */
static sfit_range covered_channels(const sfit_tensor *x, const int32_t origin[3],
                                   const sfit_patch *patch) {
    return (sfit_range){sfit_max(patch->channel, origin[0]),
                        sfit_min(patch->channel + patch->width, (int64_t)origin[0] + x->channels)};
}

static void load_placed(const sfit_tensor *x, const int32_t origin[3], const sfit_tensor *y,
                        const sfit_patch_walk *at, float *values) {
    const sfit_patch *patch = &at->patch;
    const sfit_range channels = covered_channels(x, origin, patch);
    if (channels.begin >= channels.end) {
        return;
    }
    sfit_patch from = {patch->pixel, patch->pixels, (int32_t)(channels.begin - origin[0]),
                       (int32_t)(channels.end - channels.begin)};
    values += channels.begin - patch->channel;
    if (x->height == y->height && x->width == y->width && origin[1] == 0 && origin[2] == 0) {
        VARIANT(load_rows)(x, at->frame, &from, values, patch->width);
        return;
    }
    for (sfit_line l = line_begin(y, patch); line_next(&l);) {
        const int64_t row = (int64_t)l.row - origin[1];
        const int64_t column = (int64_t)l.column - origin[2];
        const int64_t begin = sfit_max(column, 0);
        const int64_t end = sfit_min(column + l.pixels, x->width);
        if (row >= 0 && row < x->height && begin < end) {
            float *first = values + (l.before + begin - column) * patch->width;
            from.pixel = row * x->width + begin;
            from.pixels = (int32_t)(end - begin);
            VARIANT(load_rows)(x, at->frame, &from, first, patch->width);
        }
    }
}

void VARIANT(place)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_place_args *a = &op->place;
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(&a->y, sfit_frames(&a->y), part); walk_next(&w);) {
        const sfit_range covered = covered_channels(&a->x, a->origin[0], &w.patch);
        if (op->accumulate && !a->x2.data && covered.begin >= covered.end) {
            continue; /* most of a slice's gradient is zeros */
        }
        fill_floats(values, 0.0F, (int64_t)w.patch.pixels * w.patch.width);
        load_placed(&a->x, a->origin[0], &a->y, &w, values);
        load_placed(&a->x2, a->origin[1], &a->y, &w, values);
        VARIANT(store)(&a->y, w.frame, &w.patch, values, op->accumulate);
    }
}

/* ---- Permuting ----------------------------------------------------------------------------- */

static sfit_tensor one_frame(const sfit_tensor *t, int64_t frame) {
    sfit_tensor one = *t;
    one.data = (char *)t->data + frame * sfit_frame_bytes(t);
    one.samples = one.steps = 1;
    return one;
}

void VARIANT(permute)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_permute_args *a = &op->permute;
    const sfit_cpu_part whole = {0, 1};
    const sfit_range frames = sfit_share(sfit_frames(&a->y), 1, part);
    const int64_t elements = sfit_pixels(&a->x) * a->x.channels;
    const int64_t run = a->walk.extents[SFIT_PERMUTE_AXES - 1];
    const int64_t stride = a->walk.strides[SFIT_PERMUTE_AXES - 1];
    for (int64_t frame = frames.begin; frame < frames.end; frame++) {
        float *before = (float *)op->scratch.data + part.index * sfit_permute_image_floats(op) * 2;
        float *after = before + sfit_permute_image_floats(op);
        VARIANT(to_floats)(&(sfit_float_copy){one_frame(&a->x, frame), before, 1, false}, whole);
        for (int64_t first = 0; first < elements; first += run) {
            const float *from = before + sfit_permuted_index(&a->walk, (int32_t)first);
            for (int64_t i = 0; i < run; i++) {
                after[first + i] = from[i * stride];
            }
        }
        VARIANT(from_floats)
        (&(sfit_float_copy){one_frame(&a->y, frame), after, 1, op->accumulate}, whole);
    }
}

/* ---- Reducing ------------------------------------------------------------------------------ */

/* Some neighbouring outputs of one pixel of y. */
typedef struct tally {
    const sfit_reduce_args *args;
    sfit_reduced_block block;
    int64_t frame, corner; /* x's pixel at which their blocks begin */
    int32_t channel, width;
    double sums[PATCH_WIDTH];
    sfit_maximum maxima[PATCH_WIDTH];
} tally;

/* Takes in `count` channels of one pixel, from the outputs' channel `first` of x on. */
static void take_channels(tally *t, const float *values, int32_t first, int32_t count, int32_t row,
                          int32_t column) {
    const sfit_reduction how = t->args->how;
    if (t->block.channels == 1 && !sfit_is_maximum(how)) {
        SIMD for (int32_t i = 0; i < count; i++) {
            t->sums[first + i] += (double)values[i];
        }
        return;
    }
    int32_t output = first / t->block.channels;
    int32_t within = first % t->block.channels;
    for (int32_t i = 0; i < count; i++) {
        if (sfit_is_maximum(how)) {
            sfit_maximum_take(&t->maxima[output], how, values[i],
                              sfit_member_at(t->block, within, row, column));
        } else {
            t->sums[output] += (double)values[i];
        }
        if (++within == t->block.channels) {
            within = 0;
            output++;
        }
    }
}

static void take_row(tally *t, int32_t row) {
    const sfit_tensor *x = &t->args->x;
    const int32_t span = t->width * t->block.channels;
    float values[PATCH_FLOATS];
    sfit_patch patch = {0};
    for (int32_t first = 0; first < span; first += patch.width) {
        patch.channel = t->channel * t->block.channels + first;
        patch.width = (int32_t)sfit_min(span - first, PATCH_FLOATS);
        for (int32_t column = 0; column < t->block.columns; column += patch.pixels) {
            patch.pixel = t->corner + (int64_t)row * x->width + column;
            patch.pixels = (int32_t)sfit_min(t->block.columns - column, PATCH_FLOATS / patch.width);
            VARIANT(load)(x, t->frame, &patch, values);
            for (int32_t p = 0; p < patch.pixels; p++) {
                take_channels(t, values + (int64_t)p * patch.width, first, patch.width, row,
                              column + p);
            }
        }
    }
}

/* The spikes of each head, at a single pixel. */
static void count_spikes(tally *t) {
    const sfit_tensor *x = &t->args->x;
    const int64_t row = t->frame * sfit_pixels(x) + t->corner;
    const int64_t size = t->block.channels;
    for (int64_t i = 0; i < t->width; i++) {
        int64_t count = 0;
        for (int64_t done = 0; done < size; done += 32) {
            count += __builtin_popcount(
                sfit_bits_at(x, row, (t->channel + i) * size + done, size - done));
        }
        t->sums[i] = (double)count * (double)x->scale;
    }
}

static void reduce_pixel(tally *t, float *results, int32_t *marks) {
    const sfit_reduction how = t->args->how;
    const bool counts = t->args->x.storage == SFIT_BITS && !sfit_is_maximum(how) &&
                        t->block.rows * t->block.columns == 1;
    for (int32_t i = 0; i < t->width; i++) {
        t->sums[i] = 0;
        t->maxima[i] = sfit_maximum_start(how);
    }
    if (counts) {
        count_spikes(t);
    }
    for (int32_t row = 0; !counts && row < t->block.rows; row++) {
        take_row(t, row);
    }
    const float divisor = sfit_reduction_divisor(how, t->block);
    for (int32_t i = 0; i < t->width; i++) {
        results[i] = sfit_is_maximum(how) ? t->maxima[i].value : (float)t->sums[i] / divisor;
        if (marks) {
            marks[i] = t->maxima[i].mark;
        }
    }
}

static int32_t *marks_at(const sfit_reduce_args *a, int64_t frame, int64_t pixel, int64_t channel) {
    const int64_t row = frame * sfit_pixels(&a->y) + pixel;
    return a->marks.data ? (int32_t *)a->marks.data + row * a->y.channels + channel : NULL;
}

void VARIANT(reduce)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_reduce_args *a = &op->reduce;
    float values[PATCH_FLOATS];
    tally t = {.args = a, .block = sfit_reduced_block_of(&a->x, &a->y)};
    for (sfit_patch_walk w = walk_begin(&a->y, sfit_frames(&a->y), part); walk_next(&w);) {
        t.frame = w.frame;
        t.channel = w.patch.channel;
        t.width = w.patch.width;
        for (int32_t p = 0; p < w.patch.pixels; p++) {
            const int32_t pixel = (int32_t)w.patch.pixel + p;
            t.corner = pixel / a->y.width * a->x.width + pixel % a->y.width;
            reduce_pixel(&t, values + (int64_t)p * t.width, marks_at(a, w.frame, pixel, t.channel));
        }
        VARIANT(store)(&a->y, w.frame, &w.patch, values, op->accumulate);
    }
}

/* Leaves the gradient of one pixel's part of a patch in `values`, which hold x for a maximum. */
static void spread_pixel(const sfit_reduce_args *a, const sfit_patch_walk *at, int32_t pixel,
                         float *values) {
    const sfit_reduced_block block = sfit_reduced_block_of(&a->dx, &a->dy);
    const int32_t row = pixel / a->dx.width;
    const int32_t column = pixel % a->dx.width;
    const int32_t width = at->patch.width;
    sfit_patch outputs = {.pixel = row / block.rows * a->dy.width + column / block.columns,
                          .pixels = 1,
                          .channel = at->patch.channel / block.channels};
    outputs.width = (at->patch.channel + width - 1) / block.channels + 1 - outputs.channel;
    float gradients[PATCH_WIDTH];
    float maxima[PATCH_WIDTH];
    const int32_t *marks = marks_at(a, at->frame, outputs.pixel, outputs.channel);
    VARIANT(load)(&a->dy, at->frame, &outputs, block.channels == 1 && !marks ? values : gradients);
    if (marks) {
        VARIANT(load)(&a->y, at->frame, &outputs, maxima);
    } else if (block.channels == 1) {
        return;
    }
    int32_t within = at->patch.channel % block.channels;
    for (int32_t output = 0, done = 0; done < width; output++, within = 0) {
        const int32_t run = (int32_t)sfit_min(block.channels - within, width - done);
        for (int32_t i = 0; marks && i < run; i++) {
            const int32_t member =
                sfit_member_at(block, within + i, row % block.rows, column % block.columns);
            values[done + i] =
                sfit_maximum_gradient((sfit_maximum){maxima[output], marks[output]}, a->how,
                                      values[done + i], member, gradients[output]);
        }
        fill_floats(values + done, gradients[output], marks ? 0 : run);
        done += run;
    }
}

void VARIANT(reduce_backward)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_reduce_args *a = &op->reduce;
    const float share = 1 / sfit_reduction_divisor(a->how, sfit_reduced_block_of(&a->dx, &a->dy));
    float values[PATCH_FLOATS] = {0};
    for (sfit_patch_walk w = walk_begin(&a->dx, sfit_frames(&a->dx), part); walk_next(&w);) {
        if (sfit_is_maximum(a->how)) {
            VARIANT(load)(&a->x, w.frame, &w.patch, values);
        }
        for (int32_t p = 0; p < w.patch.pixels; p++) {
            spread_pixel(a, &w, (int32_t)w.patch.pixel + p, values + (int64_t)p * w.patch.width);
        }
        scale_floats(values, share, (int64_t)w.patch.pixels * w.patch.width);
        VARIANT(store)(&a->dx, w.frame, &w.patch, values, op->accumulate);
    }
}
