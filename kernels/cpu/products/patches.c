/* Any window, as a matrix product. A row of the first factor is a patch: the part of the source
 * under one pixel of the result, in the order of a filter's weights.
 *
 * A block of the weights stays in the second-level cache while runs of patches pass by it, each
 * gathered just before it is used. An input gradient does that for each of its phases. */
#include "kernels/cpu/products/vectors.h"

static void multiply(const sfit_task *task, const sfit_gemm *g) {
#if LANES == 16
    if (task->product->bf16_pairs) {
        VARIANT(gemm_bf16)(g, task->own[3]);
        return;
    }
#else
    (void)task;
#endif
    VARIANT(gemm)(g);
}

/* One phase of a pass. */
typedef struct view {
    const sfit_product *p;
    const sfit_tensor *source;
    int64_t channels; /* of a tap */
    int32_t phase[2];
    sfit_phase_taps taps[2];
    /* The columns of cells in which a row of the window is one stretch of the source's memory. */
    sfit_range merged;
} view;

static view view_of(const sfit_product *p, int32_t down, int32_t across) {
    view v = {.p = p,
              .source = sfit_source_of(p),
              .channels = p->pass == SFIT_INPUT_GRADIENT ? p->out : p->in,
              .phase = {down, across},
              .taps = {sfit_phase_taps_of(p, 0, down), sfit_phase_taps_of(p, 1, across)}};
    const sfit_phase_taps *t = &v.taps[1];
    const int64_t last = v.source->width - t->offset - t->count;
    if (v.source->storage != SFIT_BITS && t->step == 1 && v.channels == v.source->channels &&
        v.channels < SFIT_LINE_FLOATS && last >= 0) {
        v.merged =
            (sfit_range){sfit_ceil_div(sfit_max(-t->offset, 0), t->stride), last / t->stride + 1};
    }
    return v;
}

/* Rows of fp32. */
typedef struct matrix {
    float *at;
    int64_t pitch;
} matrix;

/* ---- Gathering. Each copy ends with a whole vector, which the next one overwrites. ------------
 */

/* The same channels of `pixels` pixels that lie `step` bytes apart, to as many rows. */
typedef struct run {
    const char *from;
    int64_t step, pixels;
    sfit_range channels;
    matrix to;
} run;

LANEWISE void copy_stored(const run r, sfit_storage storage, float scale) {
    const int64_t last = r.channels.end - 1 - (length_of(r.channels) - 1) % LANES;
    const int count = (int)(r.channels.end - last);
    for (int64_t i = 0; i < r.pixels; i++) {
        const char *from = r.from + i * r.step;
        float *to = r.to.at + i * r.to.pitch;
        for (int64_t c = r.channels.begin; c < last; c += LANES, to += LANES) {
            store_vector(to, load_channels(from, storage, scale, c, LANES));
        }
        store_vector(to, load_channels(from, storage, scale, last, count));
    }
}

/* Returns the memory that as many further pixels would take. */
static sfit_ahead copy_run(const sfit_tensor *t, const run *r) {
    switch (t->storage) {
    case SFIT_BITS:
        copy_stored(*r, SFIT_BITS, t->scale);
        return (sfit_ahead){0};
    case SFIT_COUNTS:
        copy_stored(*r, SFIT_COUNTS, t->scale);
        return (sfit_ahead){0};
    case SFIT_F32:
        copy_stored(*r, SFIT_F32, 1.0F);
        break;
    default:
        copy_stored(*r, SFIT_BF16, 1.0F);
    }
    const int64_t size = real_bytes(t->storage);
    return (sfit_ahead){r->from + r->pixels * r->step + r->channels.begin * size, r->pixels,
                        length_of(r->channels) * size, r->step};
}

static inline void clear_rows(matrix to, int64_t first, int64_t end, int64_t width) {
    for (int64_t i = first; i < end; i++) {
        for (int64_t c = 0; c < width; c += LANES) {
            store_vector(to.at + i * to.pitch + c, sfit_all(0.0F));
        }
    }
}

/* Which of `pixels` cells in a row have a tap inside the source, the first's being at `column`. */
static inline sfit_range cells_inside(const view *v, int64_t row, int64_t column, int64_t pixels) {
    const int64_t stride = v->taps[1].stride;
    sfit_range inside = {0, (uint64_t)row < (uint64_t)v->source->height ? pixels : 0};
    while (inside.begin < inside.end && column + inside.begin * stride < 0) {
        inside.begin++;
    }
    while (inside.begin < inside.end && column + (inside.end - 1) * stride >= v->source->width) {
        inside.end--;
    }
    return inside;
}

/* Elements `depth` of the patches of `pixels` cells in one row, `together` taps at a time. */
static void gather_row(const view *v, const cursor *at, int64_t pixels, sfit_range depth, matrix to,
                       int64_t together, sfit_ahead *ahead) {
    const sfit_phase_taps *t = v->taps;
    const int64_t length = together * v->channels;
    const int64_t step = t[1].stride * sfit_row_bytes(v->source);
    const int64_t first_tap = depth.begin / length * together;
    int64_t down = first_tap / t[1].count;
    int64_t across = first_tap % t[1].count;
    for (int64_t first = first_tap * v->channels; first < depth.end; first += length) {
        const int64_t row = at->row * t[0].stride + t[0].offset + down * t[0].step;
        const int64_t column = at->column * t[1].stride + t[1].offset + across * t[1].step;
        const sfit_range inside = cells_inside(v, row, column, pixels);
        const int64_t skipped = sfit_max(depth.begin - first, 0);
        const int64_t width = sfit_min(depth.end - first, length) - skipped;
        const matrix rows = {to.at + (first + skipped - depth.begin), to.pitch};
        clear_rows(rows, 0, inside.begin, width);
        clear_rows(rows, inside.end, pixels, width);
        if (inside.begin < inside.end) {
            const run r = {
                pixel_in(v->p, v->source, at->index, row, column + inside.begin * t[1].stride),
                step,
                length_of(inside),
                {v->p->first_bit + skipped, v->p->first_bit + skipped + width},
                {rows.at + inside.begin * rows.pitch, rows.pitch}};
            *ahead = copy_run(v->source, &r);
        }
        across += together;
        down += across == t[1].count;
        across = across == t[1].count ? 0 : across;
    }
}

/* Returns a guess at the memory that the next such patches will be the first to read. */
static sfit_ahead gather_patches(const view *v, sfit_range units, sfit_range depth, matrix to) {
    sfit_ahead ahead = {0};
    cursor at = cursor_at(v->p, units.begin);
    for (int64_t left = length_of(units); left > 0;) {
        const bool merge = at.column >= v->merged.begin && at.column < v->merged.end;
        const int64_t unmerged = at.column < v->merged.begin ? v->merged.begin : at.width;
        const int64_t end = sfit_min(merge ? v->merged.end : unmerged, at.width);
        const int64_t pixels = sfit_min(left, end - at.column);
        gather_row(v, &at, pixels, depth, to, merge ? v->taps[1].count : 1, &ahead);
        advance(&at, pixels);
        to.at += pixels * to.pitch;
        left -= pixels;
    }
    ahead.rows = length_of(units);
    return ahead;
}

/* ---- Forward, and the input gradient ------------------------------------------------------- */

/* The weights as [depth][columns], with `gap` as in sfit_gemm. */
typedef struct strips {
    float *at;
    int64_t pitch, gap;
} strips;

LANEWISE float *strip_at(strips to, int64_t row, int64_t column) {
    return to.at + row * to.pitch + column + column / STRIP * to.gap;
}

static void read_filters(const sfit_product *p, sfit_range depth, sfit_range columns, strips to) {
    const int64_t pitch = (int64_t)p->taps * p->in;
    for (int64_t c = columns.begin; c < columns.end; c += LANES) {
        for (int64_t k = depth.begin; k < depth.end; k += LANES) {
            for (int64_t i = 0; i < LANES; i++) {
                fetch(p->weight, ((c + LANES + i) * pitch + k) * 4);
            }
            copy_transposed(p->weight + c * pitch + k, pitch, lanes_left(c, columns.end),
                            lanes_left(k, depth.end),
                            strip_at(to, k - depth.begin, c - columns.begin), to.pitch);
        }
    }
}

static void read_turned_filters(const view *v, sfit_range depth, sfit_range columns, strips to) {
    const sfit_product *p = v->p;
    const sfit_phase_taps *t = v->taps;
    const int64_t pitch = (int64_t)p->taps * p->in;
    for (int64_t k = depth.begin; k < depth.end; k++) {
        const int64_t own = k / p->out;
        const int64_t tap = (t[0].first + own / t[1].count * t[0].every) * p->window.size[1] +
                            t[1].first + own % t[1].count * t[1].every;
        const float *from = p->weight + k % p->out * pitch + tap * p->in;
        for (int64_t c = columns.begin; c < columns.end; c += LANES) {
            fetch(from, (4 * pitch + c) * 4);
            store_vector(strip_at(to, k - depth.begin, c - columns.begin),
                         load_lanes(from + c, lanes_left(c, columns.end)));
        }
    }
}

static strips read_weights(const sfit_task *task, const view *v, sfit_range depth) {
    const strips plain = {task->own[1], task->division->column_panel, 0};
    const strips cut = {task->own[1], STRIP, (sfit_whole_lines(length_of(depth)) - 1) * STRIP};
    const strips to = v->p->bf16_pairs ? plain : cut;
    if (v->p->pass == SFIT_FORWARD) {
        read_filters(v->p, depth, task->columns, to);
    } else {
        read_turned_filters(v, depth, task->columns, to);
    }
    return to;
}

LANEWISE void write_pixels(const sfit_task *task, sfit_storage real, char *to, int64_t step,
                           matrix from, int64_t pixels, bool add) {
    const sfit_range columns = task->columns;
    const float *bias = task->product->pass == SFIT_FORWARD ? task->product->bias : NULL;
    for (int64_t i = 0; i < pixels; i++, to += step, from.at += from.pitch) {
        for (int64_t c = columns.begin; c < columns.end; c += LANES) {
            const int count = lanes_left(c, columns.end);
            const sfit_value sum = load_vector(from.at + (c - columns.begin));
            put_lanes(to, real, c, count, bias ? sum + load_lanes(bias + c, count) : sum, add);
        }
    }
}

/* Cells may lie past the result's edge, and are then dropped. */
static void write_cells(const sfit_task *task, const view *v, sfit_range units, matrix from) {
    const sfit_product *p = v->p;
    const sfit_tensor *result = sfit_result_of(p);
    const int64_t phases = sfit_phases(p, 1);
    const int64_t step = phases * sfit_row_bytes(result);
    const int64_t width = sfit_ceil_div(result->width - v->phase[1], phases);
    cursor at = cursor_at(p, units.begin);
    for (int64_t left = length_of(units); left > 0;) {
        const int64_t cells = sfit_min(left, at.width - at.column);
        const int64_t row = at.row * sfit_phases(p, 0) + v->phase[0];
        const int64_t pixels = sfit_min(cells, width - at.column);
        if (row < result->height && pixels > 0) {
            char *to = pixel_in(p, result, at.index, row, at.column * phases + v->phase[1]);
            if (result->storage == SFIT_F32) {
                write_pixels(task, SFIT_F32, to, step, from, pixels, p->accumulate);
            } else {
                write_pixels(task, SFIT_BF16, to, step, from, pixels, p->accumulate);
            }
        }
        advance(&at, cells);
        from.at += cells * from.pitch;
        left -= cells;
    }
}

/* Whether a tensor's pixels are the units, in order, and can be read as a matrix of fp32. */
static bool is_matrix(const sfit_product *p, const sfit_tensor *t) {
    return t->storage == SFIT_F32 && !p->chosen && sfit_phases(p, 0) * sfit_phases(p, 1) == 1;
}

static matrix matrix_of(const sfit_tensor *t, int64_t unit, int64_t channel) {
    return (matrix){(float *)t->data + unit * t->channels + channel, t->channels};
}

static sfit_ahead rows_after(matrix m, int64_t rows, int64_t width) {
    return (sfit_ahead){m.at + rows * m.pitch, rows, width * 4, m.pitch * 4};
}

/* Where the cells after these will be written, if they lie in the same row. */
static sfit_ahead cells_after(const sfit_task *task, const view *v, sfit_range units) {
    const sfit_product *p = v->p;
    const sfit_tensor *result = sfit_result_of(p);
    const int64_t size = real_bytes(result->storage);
    const cursor at = cursor_at(p, units.begin);
    const char *first = pixel_in(p, result, at.index, at.row * sfit_phases(p, 0) + v->phase[0],
                                 at.column * sfit_phases(p, 1) + v->phase[1]);
    return (sfit_ahead){first + task->columns.begin * size, length_of(units),
                        length_of(task->columns) * size,
                        sfit_phases(p, 1) * sfit_row_bytes(result)};
}

/* One block of the depth, of `total`, for one run of cells. */
static void multiply_run(const sfit_task *task, const view *v, sfit_range units, sfit_range depth,
                         int64_t total, strips weights) {
    const sfit_product *p = v->p;
    const sfit_tensor *result = sfit_result_of(p);
    const int64_t rows = length_of(units);
    const int64_t columns = length_of(task->columns);
    const bool in_place = is_matrix(p, result) && columns % LANES == 0;
    const bool last = depth.end == total;
    matrix patches = {task->own[0], sfit_patch_pitch(length_of(depth))};
    matrix sums = {task->own[2], sfit_whole_lines(columns)};
    sfit_ahead ahead[2] = {0};
    if (sfit_is_pointwise(p) && is_matrix(p, v->source)) {
        patches = matrix_of(v->source, units.begin, depth.begin);
        ahead[0] = rows_after(patches, rows, length_of(depth));
    } else if (total > 0) {
        ahead[0] = gather_patches(v, units, depth, patches);
    }
    if (in_place) {
        sums = matrix_of(result, units.begin, task->columns.begin);
        ahead[1] = rows_after(sums, rows, columns);
    } else {
        sums.at += length_of(depth) < total ? (units.begin - task->units.begin) * sums.pitch : 0;
        ahead[1] = last ? cells_after(task, v, units) : rows_after(sums, rows, columns);
    }
    multiply(task, &(sfit_gemm){.a = patches.at,
                                .b = weights.at,
                                .c = sums.at,
                                .rows = rows,
                                .columns = columns,
                                .depth = length_of(depth),
                                .a_pitch = patches.pitch,
                                .a_step = 1,
                                .b_pitch = weights.pitch,
                                .c_pitch = sums.pitch,
                                .b_gap = weights.gap,
                                .add = depth.begin > 0 || (in_place && p->accumulate),
                                .ahead = {ahead[0], ahead[1]}});
    if (last && (!in_place || (p->bias && p->pass == SFIT_FORWARD))) {
        write_cells(task, v, units, sums);
    }
}

/* A phase that has no taps makes one pass all the same, which writes its zeros. */
static void multiply_phase(const sfit_task *task, const view *v) {
    const int64_t total = v->channels * v->taps[0].count * v->taps[1].count;
    const int64_t blocks = sfit_max(sfit_ceil_div(total, SFIT_PATCH_DEPTH), 1);
    const int64_t most = sfit_whole_lines(sfit_ceil_div(total, blocks));
    const int64_t at_once = v->p->bf16_pairs ? length_of(task->units) : SFIT_PATCH_RUN;
    sfit_range depth = {0, 0};
    do {
        depth = (sfit_range){depth.end, sfit_min(depth.end + most, total)};
        const strips weights = read_weights(task, v, depth);
        for (int64_t first = task->units.begin; first < task->units.end; first += at_once) {
            const sfit_range units = {first, sfit_min(first + at_once, task->units.end)};
            multiply_run(task, v, units, depth, total, weights);
        }
    } while (depth.end < total);
}

void VARIANT(patches)(const sfit_task *task) {
    for (int32_t down = 0; down < sfit_phases(task->product, 0); down++) {
        for (int32_t across = 0; across < sfit_phases(task->product, 1); across++) {
            const view v = view_of(task->product, down, across);
            multiply_phase(task, &v);
        }
    }
}

/* ---- The weight gradient ------------------------------------------------------------------- */

/* Such passes take all the frames. */
static sfit_ahead gather_gradients(const sfit_task *task, sfit_range units, matrix to) {
    const sfit_tensor *y = &task->product->y;
    const int64_t bytes = sfit_row_bytes(y);
    const run r = {(const char *)y->data + units.begin * bytes, bytes, length_of(units),
                   task->columns, to};
    const sfit_ahead ahead = copy_run(y, &r);
    for (int64_t c = task->columns.begin; c < task->columns.end; c += LANES) {
        add_bias_gradient(task, c, to.at + (c - task->columns.begin), to.pitch, r.pixels);
    }
    return ahead;
}

void VARIANT(patches_weight_gradient)(const sfit_task *task) {
    const sfit_product *p = task->product;
    const sfit_range columns = task->columns;
    const view v = view_of(p, 0, 0);
    const int64_t block = task->division->block;
    const matrix gradients = {task->own[0], sfit_patch_pitch(length_of(columns))};
    const matrix patches = {task->own[1], sfit_patch_pitch(length_of(task->depth))};
    const matrix sums = {task->own[2], sfit_odd_lines(length_of(task->depth))};
    /* What lies past the depth is multiplied too, and must not be a slow subnormal number. */
    clear_rows((matrix){patches.at + length_of(task->depth), patches.pitch}, 0, block, 1);
    begin_bias_gradient(task);
    for (int64_t first = task->units.begin; first < task->units.end; first += block) {
        const sfit_range units = {first, sfit_min(first + block, task->units.end)};
        const sfit_ahead of_y = gather_gradients(task, units, gradients);
        const sfit_ahead of_x = gather_patches(&v, units, task->depth, patches);
        multiply(task, &(sfit_gemm){.a = gradients.at,
                                    .b = patches.at,
                                    .c = sums.at,
                                    .rows = length_of(columns),
                                    .columns = length_of(task->depth),
                                    .depth = length_of(units),
                                    .a_pitch = 1,
                                    .a_step = gradients.pitch,
                                    .b_pitch = patches.pitch,
                                    .c_pitch = sums.pitch,
                                    .add = first > task->units.begin,
                                    .ahead = {of_x, of_y}});
    }
    for (int64_t c = columns.begin; c < columns.end; c++) {
        const float *from = sums.at + (c - columns.begin) * sums.pitch;
        for (int64_t k = task->depth.begin; k < task->depth.end; k += LANES, from += LANES) {
            put_lanes(task->weight, SFIT_F32, c * p->taps * p->in + k,
                      lanes_left(k, task->depth.end), load_vector(from), task->accumulate);
        }
    }
}
