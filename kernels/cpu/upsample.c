/* Upsampling. Backward, each input gathers from the outputs that read it. */
#include "kernels/equations/upsample.h"
#include "kernels/cpu/patch.h"

/* Some channels of the frame that is read. */
typedef struct source {
    const sfit_tensor *tensor;
    sfit_resampled_axis down, across;
    int64_t frame;
    int32_t channel, width;
} source;

static void load_pixel(const source *s, int64_t row, int32_t column, float *values) {
    const sfit_patch patch = {row * s->tensor->width + column, 1, s->channel, s->width};
    VARIANT(load)(s->tensor, s->frame, &patch, values);
}

static void blend(float *first, const float *second, float weight, int32_t count) {
    SIMD for (int32_t c = 0; c < count; c++) {
        first[c] = sfit_blend(first[c], second[c], weight);
    }
}

static void blend_across(const source *s, int32_t row, sfit_taps columns, float *values) {
    float second[PATCH_WIDTH];
    load_pixel(s, row, columns.first, values);
    if (columns.second != columns.first) {
        load_pixel(s, row, columns.second, second);
        blend(values, second, columns.weight, s->width);
    }
}

static void interpolate(const source *s, int32_t row, int32_t column, float *values) {
    float second[PATCH_WIDTH];
    const sfit_taps rows = sfit_taps_of(&s->down, row);
    const sfit_taps columns = sfit_taps_of(&s->across, column);
    blend_across(s, rows.first, columns, values);
    if (rows.second != rows.first) {
        blend_across(s, rows.second, columns, second);
        blend(values, second, rows.weight, s->width);
    }
}

static void gather(const source *s, int32_t row, int32_t column, float *sum) {
    float gradient[PATCH_WIDTH];
    const sfit_readers rows = sfit_readers_of(&s->down, row);
    const sfit_readers columns = sfit_readers_of(&s->across, column);
    const int32_t width = s->width;
    fill_floats(sum, 0.0F, width);
    for (int32_t r = rows.begin; r < rows.end; r++) {
        const float row_share = sfit_share_in(&s->down, row, r);
        for (int32_t c = columns.begin; c < columns.end; c++) {
            const float share = row_share * sfit_share_in(&s->across, column, c);
            load_pixel(s, r, c, gradient);
            SIMD for (int32_t i = 0; i < width; i++) {
                sum[i] += share * gradient[i];
            }
        }
    }
}

/* UPSAMPLE and UPSAMPLE_BACKWARD. */
void VARIANT(upsample)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_upsample_args *a = &op->upsample;
    const bool forward = op->kind == SFIT_OP_UPSAMPLE;
    const sfit_tensor *to = forward ? &a->y : &a->x;
    source s = {.tensor = forward ? &a->x : &a->y,
                .down = sfit_resample_axis(a, 0),
                .across = sfit_resample_axis(a, 1)};
    float values[PATCH_FLOATS];
    for (sfit_patch_walk w = walk_begin(to, sfit_frames(to), part); walk_next(&w);) {
        s.frame = w.frame;
        s.channel = w.patch.channel;
        s.width = w.patch.width;
        for (sfit_line l = line_begin(to, &w.patch); line_next(&l);) {
            for (int32_t i = 0; i < l.pixels; i++) {
                float *pixel = values + (l.before + i) * s.width;
                (forward ? interpolate : gather)(&s, l.row, l.column + i, pixel);
            }
        }
        VARIANT(store)(to, w.frame, &w.patch, values, op->accumulate);
    }
}
