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

/* Neighbouring pixels as floats: where they lie if they can be, and otherwise in `room`. */
static inline const float *pixels_at(const source *s, int64_t row, int32_t column, int32_t pixels,
                                     float *room) {
    const sfit_tensor *t = s->tensor;
    const sfit_patch patch = {row * t->width + column, pixels, s->channel, s->width};
    const float *within = patch_within(t, s->frame, &patch);
    if (within) {
        return within;
    }
    VARIANT(load)(t, s->frame, &patch, room);
    return room;
}

static inline void blend(float *to, const float *first, const float *second, float weight,
                         int32_t count) {
    SIMD for (int32_t c = 0; c < count; c++) {
        to[c] = sfit_blend(first[c], second[c], weight);
    }
}

static inline void add_share(float *sum, const float *term, float share, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) {
        sum[i] += share * term[i];
    }
}

static inline void blend_across(const source *s, int32_t row, sfit_taps columns, float *values) {
    float room[2][PATCH_WIDTH];
    const float *first = pixels_at(s, row, columns.first, 1, room[0]);
    if (columns.second == columns.first) {
        put_floats(values, first, s->width, false);
        return;
    }
    blend(values, first, pixels_at(s, row, columns.second, 1, room[1]), columns.weight, s->width);
}

static void interpolate(const source *s, const sfit_line *l, float *values) {
    float second[PATCH_WIDTH];
    const sfit_taps rows = sfit_taps_of(&s->down, l->row);
    for (int32_t i = 0; i < l->pixels; i++, values += s->width) {
        const sfit_taps columns = sfit_taps_of(&s->across, l->column + i);
        blend_across(s, rows.first, columns, values);
        if (rows.second != rows.first) {
            blend_across(s, rows.second, columns, second);
            blend(values, values, second, rows.weight, s->width);
        }
    }
}

/* Deals one column's gradient out to those of its two inputs that are in the line. */
static void deal_across(const source *s, const sfit_line *l, int32_t column, const float *gradient,
                        float *sums) {
    const sfit_taps taps = sfit_taps_of(&s->across, column);
    const int32_t end = (int32_t)sfit_min(taps.second + 1, l->column + l->pixels);
    for (int32_t input = (int32_t)sfit_max(taps.first, l->column); input < end; input++) {
        add_share(sums + (int64_t)(input - l->column) * s->width, gradient,
                  sfit_share_of(taps, input), s->width);
    }
}

/* The rows that read the line are summed first, a patch of columns at a time. */
static void gather(const source *s, const sfit_line *l, float *sums) {
    float room[PATCH_FLOATS];
    float of_rows[PATCH_FLOATS];
    const sfit_readers rows = sfit_readers_of(&s->down, l->row);
    const int32_t end = sfit_readers_of(&s->across, l->column + l->pixels - 1).end;
    fill_floats(sums, 0.0F, (int64_t)l->pixels * s->width);
    for (int32_t first = sfit_readers_of(&s->across, l->column).begin; first < end;) {
        const int32_t pixels = (int32_t)sfit_min(end - first, PATCH_FLOATS / s->width);
        const int64_t floats = (int64_t)pixels * s->width;
        fill_floats(of_rows, 0.0F, floats);
        for (int32_t row = rows.begin; row < rows.end; row++) {
            add_share(of_rows, pixels_at(s, row, first, pixels, room),
                      sfit_share_in(&s->down, l->row, row), floats);
        }
        for (int64_t i = 0; i < pixels; i++, first++) {
            deal_across(s, l, first, of_rows + i * s->width, sums);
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
            (forward ? interpolate : gather)(&s, &l, values + l.before * s.width);
        }
        VARIANT(store)(to, w.frame, &w.patch, values, op->accumulate);
    }
}
