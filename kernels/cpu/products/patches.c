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

/* One phase of a pass, or all of them folded. */
typedef struct view {
    const sfit_product *p;
    const sfit_tensor *source;
    int64_t channels; /* of a tap */
    bool folded;
    int32_t phase[2]; /* the result's first pixel in the first cell */
    int64_t cells[2];
    sfit_phase_taps taps[2];
    /* The columns of cells in which a row of the window is one stretch of memory, or one word. */
    sfit_range merged;
} view;

/* They are those of a cell's first pixel. */
static sfit_phase_taps folded_taps(const sfit_product *p, int axis) {
    const int32_t stride = p->window.stride[axis];
    const int32_t count = sfit_folded_taps(p, axis);
    return (sfit_phase_taps){.count = count,
                             .first = (count - 1) * stride,
                             .every = -stride,
                             .stride = 1,
                             .offset = p->window.padding[axis] / stride - (count - 1),
                             .step = 1};
}

static view view_of(const sfit_product *p, int32_t down, int32_t across) {
    view v = {.p = p,
              .source = sfit_source_of(p),
              .channels = sfit_source_channels(p),
              .folded = sfit_folds_phases(p),
              .phase = {down, across}};
    for (int axis = 0; axis < 2; axis++) {
        v.taps[axis] = v.folded ? folded_taps(p, axis) : sfit_phase_taps_of(p, axis, v.phase[axis]);
        v.cells[axis] = v.folded ? sfit_folded_cells(p, axis) : sfit_cells(p, axis);
        v.phase[axis] -= v.folded ? sfit_folded_lead(p, axis) : 0;
    }
    const sfit_phase_taps *t = &v.taps[1];
    const int64_t last = v.source->width - t->offset - t->count;
    const bool fits_word = v.source->storage != SFIT_BITS || t->count * v.channels <= 32;
    if (fits_word && t->step == 1 && v.channels == v.source->channels &&
        v.channels < SFIT_LINE_FLOATS && last >= 0) {
        v.merged =
            (sfit_range){sfit_ceil_div(sfit_max(-t->offset, 0), t->stride), last / t->stride + 1};
    }
    return v;
}

static inline cursor cell_at(const view *v, int64_t unit) {
    return cursor_in(unit, v->cells[0], v->cells[1]);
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

/* For bits. Each row gets its channels from `taps` neighbouring pixels, laid end to end. */
static void copy_joined_bits(const sfit_tensor *t, const run r, int64_t taps) {
    const int32_t channels = t->channels;
    const float scale = t->scale;
    for (int64_t i = 0; i < r.pixels; i++) {
        const uint32_t *pixels = (const uint32_t *)(r.from + i * r.step);
        uint32_t word = 0;
        for (int64_t tap = 0; tap < taps; tap++) {
            word |= pixels[tap] << (uint32_t)(tap * channels);
        }
        float *to = r.to.at + i * r.to.pitch;
        for (int64_t c = r.channels.begin; c < r.channels.end; c += LANES, to += LANES) {
            const uint32_t rest = word >> (uint32_t)c;
            store_vector(to, load_bit_lanes(&rest, 0, LANES, scale));
        }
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
            if (together > 1 && v->source->storage == SFIT_BITS) {
                copy_joined_bits(v->source, r, together);
            } else {
                *ahead = copy_run(v->source, &r);
            }
        }
        across += together;
        down += across == t[1].count;
        across = across == t[1].count ? 0 : across;
    }
}

/* Returns a guess at the memory that the next such patches will be the first to read. */
static sfit_ahead gather_patches(const view *v, sfit_range units, sfit_range depth, matrix to) {
    sfit_ahead ahead = {0};
    cursor at = cell_at(v, units.begin);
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

/* A row of a cell's pixels takes neighbouring taps, and zeros where the filter has ended. */
static void read_folded_filters(const view *v, sfit_range depth, sfit_range columns, strips to) {
    const sfit_product *p = v->p;
    const sfit_phase_taps *t = v->taps;
    const int64_t width = (int64_t)p->window.stride[1] * p->in;
    const int64_t filter_width = (int64_t)p->window.size[1] * p->in;
    const int64_t padded = sfit_ceil_to(length_of(columns), LANES);
    for (int64_t k = depth.begin; k < depth.end; k++) {
        const float *filter = p->weight + k % p->out * p->taps * p->in;
        const int64_t left = (t[1].first + k / p->out % t[1].count * t[1].every) * p->in;
        int64_t down = t[0].first + k / p->out / t[1].count * t[0].every + columns.begin / width;
        int64_t across = columns.begin % width;
        for (int64_t c = 0; c < padded; c++) {
            const bool has = down < p->window.size[0] && left + across < filter_width;
            *strip_at(to, k - depth.begin, c) =
                has ? filter[down * filter_width + left + across] : 0.0F;
            down += ++across == width;
            across = across == width ? 0 : across;
        }
    }
}

static strips read_weights(const sfit_task *task, const view *v, sfit_range depth) {
    const strips plain = {task->own[1], task->division->column_panel, 0};
    const strips cut = {task->own[1], STRIP, (sfit_whole_lines(length_of(depth)) - 1) * STRIP};
    const strips to = v->p->bf16_pairs ? plain : cut;
    if (v->p->pass == SFIT_FORWARD) {
        read_filters(v->p, depth, task->columns, to);
    } else if (v->folded) {
        read_folded_filters(v, depth, task->columns, to);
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
            const sfit_value sum = load_lanes(from.at + (c - columns.begin), count);
            put_lanes(to, real, c, count, bias ? sum + load_lanes(bias + c, count) : sum, add);
        }
    }
}

/* Cells may lie past the result's edge, and are then dropped. */
static void write_phase(const sfit_task *task, const view *v, const cursor *at, int64_t cells,
                        matrix from) {
    const sfit_product *p = v->p;
    const sfit_tensor *result = sfit_result_of(p);
    const int64_t phases = sfit_phases(p, 1);
    const int64_t step = phases * sfit_row_bytes(result);
    const int64_t row = at->row * sfit_phases(p, 0) + v->phase[0];
    const int64_t pixels =
        sfit_min(cells, sfit_ceil_div(result->width - v->phase[1], phases) - at->column);
    if (row >= result->height || pixels <= 0) {
        return;
    }
    char *to = pixel_in(p, result, at->index, row, at->column * phases + v->phase[1]);
    if (result->storage == SFIT_F32) {
        write_pixels(task, SFIT_F32, to, step, from, pixels, p->accumulate);
    } else {
        write_pixels(task, SFIT_BF16, to, step, from, pixels, p->accumulate);
    }
}

/* One row of pixels of `cells` folded cells, as elements `part` of each cell's row. */
LANEWISE void write_folded_row(const view *v, sfit_storage real, char *row, int64_t column,
                               int64_t cells, sfit_range part, matrix from) {
    const sfit_product *p = v->p;
    const int64_t width = (int64_t)p->window.stride[1] * p->in;
    const int64_t all = (int64_t)p->x.width * p->in;
    const bool add = p->accumulate;
    int64_t first = column * width + (int64_t)v->phase[1] * p->in + part.begin;
    for (int64_t i = 0; i < cells; i++, first += width, from.at += from.pitch) {
        const int64_t end = sfit_min(first + length_of(part), all);
        for (int64_t at = sfit_max(first, 0); at < end; at += LANES) {
            const int count = lanes_left(at, end);
            put_lanes(row, real, at, count, load_lanes(from.at + (at - first), count), add);
        }
    }
}

static void write_folded(const sfit_task *task, const view *v, const cursor *at, int64_t cells,
                         matrix from) {
    const sfit_product *p = v->p;
    const sfit_range columns = task->columns;
    const int64_t width = (int64_t)p->window.stride[1] * p->in;
    for (int64_t down = columns.begin / width; down * width < columns.end; down++) {
        const int64_t row = at->row * p->window.stride[0] + v->phase[0] + down;
        const sfit_range part = {sfit_max(columns.begin - down * width, 0),
                                 sfit_min(columns.end - down * width, width)};
        const matrix sums = {from.at + (down * width + part.begin - columns.begin), from.pitch};
        if (row < 0 || row >= p->x.height) {
            continue;
        }
        char *to = pixel_in(p, &p->x, at->index, row, 0);
        if (p->x.storage == SFIT_F32) {
            write_folded_row(v, SFIT_F32, to, at->column, cells, part, sums);
        } else {
            write_folded_row(v, SFIT_BF16, to, at->column, cells, part, sums);
        }
    }
}

static void write_cells(const sfit_task *task, const view *v, sfit_range units, matrix from) {
    cursor at = cell_at(v, units.begin);
    for (int64_t left = length_of(units); left > 0;) {
        const int64_t cells = sfit_min(left, at.width - at.column);
        (v->folded ? write_folded : write_phase)(task, v, &at, cells, from);
        advance(&at, cells);
        from.at += cells * from.pitch;
        left -= cells;
    }
}

/* Whether a tensor's pixels are the units, in order, and can be read as a matrix of fp32. */
static bool is_matrix(const view *v, const sfit_tensor *t) {
    return t->storage == SFIT_F32 && !v->p->chosen && t->height == v->cells[0] &&
           t->width == v->cells[1];
}

static bool patches_are_pixels(const view *v) {
    bool are = is_matrix(v, v->source);
    for (const sfit_phase_taps *t = v->taps; t < v->taps + 2; t++) {
        are = are && t->count == 1 && t->stride == 1 && t->offset == 0;
    }
    return are;
}

static matrix matrix_of(const sfit_tensor *t, int64_t unit, int64_t channel) {
    return (matrix){(float *)t->data + unit * t->channels + channel, t->channels};
}

static sfit_ahead rows_after(matrix m, int64_t rows, int64_t width) {
    return (sfit_ahead){m.at + rows * m.pitch, rows, width * 4, m.pitch * 4};
}

/* Where these cells will be written, if they lie in one row. Folded ones have a row of pixels for
 * each phase down, of which this is the task's `nth`. */
static sfit_ahead place_of_cells(const sfit_task *task, const view *v, sfit_range units,
                                 int64_t nth) {
    const sfit_product *p = v->p;
    const sfit_tensor *result = sfit_result_of(p);
    const int64_t size = real_bytes(result->storage);
    const int64_t step = sfit_phases(p, 1) * sfit_row_bytes(result);
    const int64_t down = task->columns.begin * size / step + nth;
    const int64_t first = sfit_max(task->columns.begin * size - down * step, 0);
    const int64_t bytes = sfit_min(task->columns.end * size - down * step, step) - first;
    const cursor at = cell_at(v, units.begin);
    const char *to =
        pixel_in(p, result, at.index, sfit_max(at.row * sfit_phases(p, 0) + v->phase[0] + down, 0),
                 at.column * sfit_phases(p, 1));
    return bytes > 0 ? (sfit_ahead){to + sfit_max(v->phase[1], 0) * sfit_row_bytes(result) + first,
                                    length_of(units), bytes, step}
                     : (sfit_ahead){0};
}

/* One block of the depth, of `total`, for one run of cells. */
static void multiply_run(const sfit_task *task, const view *v, sfit_range units, sfit_range depth,
                         int64_t total, strips weights) {
    const sfit_product *p = v->p;
    const sfit_tensor *result = sfit_result_of(p);
    const int64_t rows = length_of(units);
    const int64_t columns = length_of(task->columns);
    const bool in_place = is_matrix(v, result) && sfit_phases(p, 0) * sfit_phases(p, 1) == 1;
    const bool last = depth.end == total;
    matrix patches = {task->own[0], sfit_patch_pitch(length_of(depth))};
    matrix sums = {task->own[2], sfit_whole_lines(columns)};
    sfit_ahead ahead[SFIT_GEMM_AHEAD] = {0};
    if (patches_are_pixels(v)) {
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
        ahead[1] = last ? place_of_cells(task, v, units, 0) : rows_after(sums, rows, columns);
        ahead[2] = last && v->folded ? place_of_cells(task, v, units, 1) : ahead[2];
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
                                .clipped = in_place,
                                .ahead = {ahead[0], ahead[1], ahead[2]}});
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
    const sfit_product *p = task->product;
    const int32_t phases = sfit_folds_phases(p) ? 1 : sfit_phases(p, 0) * sfit_phases(p, 1);
    for (int32_t phase = 0; phase < phases; phase++) {
        const view v = view_of(p, phase / sfit_phases(p, 1), phase % sfit_phases(p, 1));
        multiply_phase(task, &v);
    }
}

/* ---- The weight gradient ------------------------------------------------------------------- */

enum {
    NEAR_CHANNELS = 256 /* rows further apart than this crowd into a few sets of the caches */
};

/* Such passes take all the frames. */
static sfit_ahead gradients_at(const sfit_task *task, sfit_range units, sfit_range columns) {
    const sfit_tensor *y = &task->product->y;
    const int64_t size = real_bytes(y->storage);
    const int64_t step = sfit_row_bytes(y);
    return (sfit_ahead){(const char *)y->data + units.begin * step + columns.begin * size,
                        length_of(units), length_of(columns) * size, step};
}

static matrix read_gradients(const sfit_task *task, sfit_range units, sfit_range columns) {
    const sfit_product *p = task->product;
    const sfit_ahead from = gradients_at(task, units, columns);
    matrix to = {task->own[0], SFIT_GRADIENT_RUN};
    if (p->y.storage == SFIT_F32 && p->y.channels <= NEAR_CHANNELS &&
        length_of(columns) % LANES == 0) {
        to = matrix_of(&p->y, units.begin, columns.begin);
    } else {
        copy_run(&p->y, &(run){from.at, from.pitch, from.rows, {0, length_of(columns)}, to});
    }
    for (int64_t c = columns.begin; c < columns.end; c += LANES) {
        add_bias_gradient(task, c, to.at + (c - columns.begin), to.pitch, from.rows);
    }
    return to;
}

static sfit_range next_part(sfit_range part, int64_t most, int64_t end) {
    return (sfit_range){part.end, sfit_min(part.end + most, end)};
}

/* One block of patches stays in the second-level cache, and y's gradient passes by it in runs of
 * channels. The last run fetches what the `later` block will read first. */
static void add_block(const sfit_task *task, const view *v, sfit_range units, sfit_range later) {
    const int64_t pitch = (int64_t)task->product->taps * task->product->in;
    const int64_t end = task->columns.end;
    const sfit_range first =
        next_part((sfit_range){0, task->columns.begin}, SFIT_GRADIENT_RUN, end);
    const matrix patches = {task->own[1], sfit_patch_pitch(length_of(task->depth))};
    const sfit_ahead of_x = gather_patches(v, units, task->depth, patches);
    for (sfit_range columns = first; columns.begin < end;) {
        const sfit_range next = next_part(columns, SFIT_GRADIENT_RUN, end);
        const matrix gradients = read_gradients(task, units, columns);
        sfit_gemm g = {.a = gradients.at,
                       .b = patches.at,
                       .rows = length_of(columns),
                       .columns = length_of(task->depth),
                       .depth = length_of(units),
                       .a_pitch = 1,
                       .a_step = gradients.pitch,
                       .b_pitch = patches.pitch,
                       .c_pitch = pitch,
                       .add = task->accumulate || units.begin > task->units.begin,
                       .clipped = true};
        g.c = task->weight + columns.begin * pitch + task->depth.begin;
        if (next.begin < end) {
            g.ahead[0] = gradients_at(task, units, next);
        } else if (length_of(later) > 0) {
            g.ahead[0] = of_x;
            g.ahead[1] = gradients_at(task, later, first);
        }
        multiply(task, &g);
        columns = next;
    }
}

void VARIANT(patches_weight_gradient)(const sfit_task *task) {
    const view v = view_of(task->product, 0, 0);
    const int64_t total = length_of(task->units);
    const int64_t most = sfit_ceil_div(total, sfit_ceil_div(total, task->division->block));
    const int64_t depth = length_of(task->depth);
    /* What lies past the depth is multiplied too, and must not be a slow subnormal number. */
    clear_rows((matrix){task->own[1] + depth, sfit_patch_pitch(depth)}, 0, most, 1);
    begin_bias_gradient(task);
    for (sfit_range units = {task->units.begin, task->units.begin + most}; length_of(units) > 0;) {
        const sfit_range later = next_part(units, most, task->units.end);
        add_block(task, &v, units, later);
        units = later;
    }
}
