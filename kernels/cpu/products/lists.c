/* Products of spikes or counts with a window of one pixel, as in a transformer's linear layers.
 *
 * A table of up to 192 rows and 32 columns stays in the first-level cache, and each sum adds the
 * rows that a list names. Going forward a list has a pixel's channels that fired, and the table
 * holds weights. For the weight gradient it has a channel's pixels, and the table is y's gradient.
 * Lists are made without a branch, and then serve every table of the task's columns. */
#include "kernels/cpu/products/masks.h"

enum {
    DEPTH = SFIT_LIST_DEPTH,
    MASKS = DEPTH / CHUNK,
    COLUMNS = SFIT_LIST_COLUMNS,
    VECTORS = COLUMNS / LANES,
    STRIDE = 4,         /* lists are padded to its multiples with the table's last row, of zeros */
    SETS = 8 / VECTORS, /* of sums, so that eight additions are under way at once */
    PIXELS_AHEAD = 8
};

/* ---- Making lists -------------------------------------------------------------------------- */

typedef struct lists {
    uint8_t *entries;
    float *counts; /* for each entry; NULL if x is bits */
    int32_t *ends;
    int64_t made;
    uint64_t places[256]; /* of a byte's set bits, a byte each */
} lists;

static void begin_lists(const sfit_task *task, int64_t most, lists *l) {
    l->entries = (uint8_t *)task->own[1];
    l->ends = (int32_t *)task->own[1] + most * SFIT_LIST_ROOM / 4;
    l->counts = task->product->x.storage == SFIT_COUNTS ? task->own[2] : NULL;
    l->places[0] = 0;
    for (unsigned byte = 1; byte < 256; byte++) {
        l->places[byte] = l->places[byte & (byte - 1)] << 8U | (unsigned)__builtin_ctz(byte);
    }
    memset(task->own[3] + DEPTH * COLUMNS, 0, COLUMNS * sizeof(float));
}

/* From masks that lie `pitch` apart. Returns the new list, without its padding. */
LANEWISE sfit_range add_list(lists *l, const mask *masks, int64_t pitch, int64_t depth) {
    const uint64_t each_byte = UINT64_C(0x0101010101010101);
    const int64_t begin = l->made ? l->ends[l->made - 1] : 0;
    uint8_t *const entries = l->entries;
    int64_t end = begin;
    uint64_t first = 0;
    for (int64_t k = 0; k < depth; k += CHUNK, masks += pitch) {
        uint64_t bits = *masks;
        UNROLLED for (int i = 0; i < CHUNK / 8; i++, bits >>= 8U, first += 8 * each_byte) {
            const uint64_t places = l->places[bits & 0xFFU] + first;
            memcpy(entries + end, &places, sizeof places);
            end += __builtin_popcountll(bits & 0xFFU);
        }
    }
    memset(entries + end, DEPTH, STRIDE);
    if (l->counts) {
        memset(l->counts + end, 0, STRIDE * sizeof(float));
    }
    l->ends[l->made++] = (int32_t)sfit_ceil_to(end, STRIDE);
    return (sfit_range){begin, end};
}

LANEWISE uint64_t mask_of(const sfit_product *p, const char *pixel, int64_t channel, int64_t end) {
    const int count = (int)sfit_min(CHUNK, end - channel);
    return p->x.storage == SFIT_BITS
               ? bits_from((const uint32_t *)(pixel + channel / 8), p->first_bit, count)
               : nonzeros_of((const uint8_t *)pixel + channel, count);
}

/* The pixel of x under the cursor, which then moves on. */
LANEWISE const char *take_pixel(const sfit_product *p, cursor *at) {
    const char *pixel = pixel_in(p, &p->x, at->index, at->row * p->window.stride[0],
                                 at->column * p->window.stride[1]);
    advance(at, 1);
    return pixel;
}

/* After the lists that there are. */
static void list_channels(const sfit_task *task, sfit_range depth, lists *l) {
    const sfit_product *p = task->product;
    cursor at = cursor_at(p, task->units.begin);
    for (int64_t left = length_of(task->units); left > 0; left--) {
        const char *pixel = take_pixel(p, &at);
        mask masks[MASKS];
        for (int64_t i = 0; i * CHUNK < length_of(depth); i++) {
            masks[i] = mask_of(p, pixel, depth.begin + i * CHUNK, depth.end);
        }
        const sfit_range list = add_list(l, masks, 1, length_of(depth));
        const uint8_t *bytes = (const uint8_t *)pixel + depth.begin;
        for (int64_t i = list.begin; l->counts && i < list.end; i++) {
            l->counts[i] = bytes[l->entries[i]];
        }
    }
}

static void list_pixels(const sfit_task *task, sfit_range units, lists *l) {
    const sfit_product *p = task->product;
    const int64_t count = length_of(units);
    const char *pixels[DEPTH];
    mask masks[DEPTH];
    cursor at = cursor_at(p, units.begin);
    for (int64_t i = 0; i < count; i++) {
        pixels[i] = take_pixel(p, &at);
    }
    l->made = 0;
    for (int64_t k = task->depth.begin; k < task->depth.end; k += CHUNK) {
        for (int64_t i = 0; i < DEPTH; i++) {
            masks[i] = i < count ? mask_of(p, pixels[i], k, task->depth.end) : 0;
        }
        for (int64_t i = 0; i < count; i += CHUNK) {
            VARIANT(transpose_masks)(masks + i);
        }
        for (int64_t c = k; c < sfit_min(k + CHUNK, task->depth.end); c++) {
            const sfit_range list = add_list(l, masks + (c - k), CHUNK, count);
            for (int64_t i = list.begin; l->counts && i < list.end; i++) {
                l->counts[i] = (uint8_t)pixels[l->entries[i]][c];
            }
        }
    }
}

/* ---- Using them ---------------------------------------------------------------------------- */

/* to = or += the sum of one list. */
LANEWISE void sum_list(const uint8_t *entries, const uint8_t *end, const float *counts,
                       bool has_counts, const float *table, float *to, bool add) {
    sfit_value sums[SETS][VECTORS] = {0};
    UNROLLED for (int j = 0; j < VECTORS; j++) {
        sums[0][j] = add ? load_vector(to + j * LANES) : sfit_all(0.0F);
    }
    for (int64_t at = 0; entries < end; entries += STRIDE, at += STRIDE) {
        UNROLLED for (int i = 0; i < STRIDE; i++) {
            const float *from = table + (size_t)entries[i] * COLUMNS;
            sfit_value *sum = sums[i % SETS];
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                const sfit_value term = load_vector(from + j * LANES);
                sum[j] = has_counts ? multiply_add(sfit_all(counts[at + i]), term, sum[j])
                                    : sum[j] + term;
            }
        }
    }
    UNROLLED for (int j = 0; j < VECTORS; j++) {
        UNROLLED for (int i = 1; i < SETS; i++) {
            sums[0][j] += sums[i][j];
        }
        store_vector(to + j * LANES, sums[0][j]);
    }
}

/* to = or += the sum of each of the lists in `which`. Each fetches one row of `ahead`. */
LANEWISE void sum_lists_as(const lists *l, bool has_counts, sfit_range which, const float *table,
                           float *to, bool add, sfit_ahead ahead) {
    const uint8_t *entries = l->entries;
    const float *counts = l->counts;
    const int32_t *ends = l->ends;
    const int64_t last = ahead.rows * ahead.pitch;
    int64_t begin = which.begin ? ends[which.begin - 1] : 0;
    int64_t fetched = 0;
    for (int64_t i = which.begin; i < which.end; begin = ends[i++], to += COLUMNS) {
        if (fetched < last) {
            fetch(ahead.at, fetched);
            fetch(ahead.at, fetched + ahead.bytes - 1);
            fetched += ahead.pitch;
        }
        sum_list(entries + begin, entries + ends[i], has_counts ? counts + begin : NULL, has_counts,
                 table, to, add);
    }
    for (; fetched < last; fetched += ahead.pitch) {
        fetch_bytes(ahead.at, fetched, ahead.bytes);
    }
}

static void sum_lists(const lists *l, sfit_range which, const float *table, float *to, bool add,
                      sfit_ahead ahead) {
    if (l->counts) {
        sum_lists_as(l, true, which, table, to, add, ahead);
    } else if (add) {
        sum_lists_as(l, false, which, table, to, true, ahead);
    } else {
        sum_lists_as(l, false, which, table, to, false, ahead);
    }
}

/* ---- Forward ------------------------------------------------------------------------------- */

static void read_weights(const sfit_task *task, sfit_range depth, int64_t column) {
    const sfit_product *p = task->product;
    for (int64_t c = column; c < column + COLUMNS; c += LANES) {
        const int rows = (int)sfit_max(lanes_left(c, p->out), 0);
        const float *from = p->weight + (rows ? c * p->in : 0);
        for (int64_t k = depth.begin; k < depth.end; k += LANES) {
            for (int64_t i = 0; i < LANES; i++) {
                fetch(from, ((COLUMNS + i) * p->in + k) * 4);
            }
            copy_transposed(from + k, p->in, rows, lanes_left(k, depth.end),
                            task->own[3] + (k - depth.begin) * COLUMNS + (c - column), COLUMNS);
        }
    }
}

LANEWISE void write_pixels(const sfit_product *p, sfit_storage real, char *to, int64_t pixels,
                           int64_t column, const float *from) {
    const int64_t step = sfit_row_bytes(&p->y);
    const sfit_value scale = sfit_all(p->x.scale);
    for (int64_t c = column; c < sfit_min(column + COLUMNS, p->out); c += LANES, from += LANES) {
        const int count = lanes_left(c, p->out);
        const sfit_value bias = load_bias(p, c, count);
        for (int64_t i = 0; i < pixels; i++) {
            store_real_lanes(to + i * step, real, c, count,
                             multiply_add(load_vector(from + i * COLUMNS), scale, bias));
        }
    }
}

/* The last table's sums go to y a few pixels at a time, each fetched while the ones before are
 * summed. Its lists are the last ones. `earlier` has the other tables' sums, or is NULL. */
static void finish_columns(const sfit_task *task, const lists *l, int64_t column, float *earlier) {
    const sfit_product *p = task->product;
    const int64_t size = real_bytes(p->y.storage);
    const int64_t step = sfit_row_bytes(&p->y);
    const int64_t units = length_of(task->units);
    const bool is_one_run = !p->chosen;
    _Alignas(64) float fresh[PIXELS_AHEAD * COLUMNS];
    cursor at = cursor_at(p, task->units.begin);
    for (int64_t first = 0; first < units;) {
        const int64_t run = is_one_run ? units : at.width - at.column;
        const int64_t pixels = sfit_min(sfit_min(units - first, PIXELS_AHEAD), run);
        char *to = is_one_run ? (char *)p->y.data + (task->units.begin + first) * step
                              : pixel_in(p, &p->y, at.index, at.row, at.column);
        float *sums = earlier ? earlier + first * COLUMNS : fresh;
        const sfit_ahead next = {to + pixels * step + column * size, pixels, COLUMNS * size, step};
        const int64_t list = l->made - units + first;
        sum_lists(l, (sfit_range){list, list + pixels}, task->own[3], sums, earlier, next);
        if (p->y.storage == SFIT_F32) {
            write_pixels(p, SFIT_F32, to, pixels, column, sums);
        } else {
            write_pixels(p, SFIT_BF16, to, pixels, column, sums);
        }
        if (!is_one_run) {
            advance(&at, pixels);
        }
        first += pixels;
    }
}

/* Takes some columns through the tables of `depth`, which have `most` rows each. */
static void sum_tables(const sfit_task *task, const lists *l, sfit_range depth, int64_t most,
                       int64_t column, float *sums) {
    const int64_t units = length_of(task->units);
    for (int64_t k = depth.begin, first = 0; k < depth.end; k += most, first += units) {
        read_weights(task, (sfit_range){k, sfit_min(k + most, depth.end)}, column);
        if (k + most >= task->depth.end) {
            finish_columns(task, l, column, k > 0 ? sums : NULL);
        } else {
            sum_lists(l, (sfit_range){first, first + units}, task->own[3], sums, k > 0,
                      (sfit_ahead){0});
        }
    }
}

/* If there is room for the lists of all the tables, only one table's columns have sums at a time,
 * and those stay in the cache. */
void VARIANT(lists_forward)(const sfit_task *task) {
    const int64_t total = task->depth.end;
    const int64_t units = length_of(task->units);
    const int64_t most = sfit_ceil_to(sfit_ceil_div(total, sfit_ceil_div(total, DEPTH)), 32);
    const int64_t tables = sfit_listed_tables(task->product);
    lists l;
    begin_lists(task, units * tables, &l);
    for (int64_t first = 0; first < total; first += tables * most) {
        const sfit_range depth = {first, sfit_min(first + tables * most, total)};
        l.made = 0;
        for (int64_t k = depth.begin; k < depth.end; k += most) {
            list_channels(task, (sfit_range){k, sfit_min(k + most, total)}, &l);
        }
        for (int64_t c = task->columns.begin; c < task->columns.end; c += COLUMNS) {
            const int64_t before = length_of(depth) < total ? c - task->columns.begin : 0;
            sum_tables(task, &l, depth, most, c, task->own[0] + before * units);
        }
    }
}

/* ---- The weight gradient ------------------------------------------------------------------- */

LANEWISE void copy_gradients(sfit_storage real, const char *from, int64_t step, int64_t pixels,
                             int64_t width, float *table) {
    for (int64_t i = 0; i < pixels; i++, from += step, table += COLUMNS) {
        UNROLLED for (int64_t c = 0; c < COLUMNS; c += LANES) {
            store_vector(table + c, c < width ? load_real_lanes(from, real, c, lanes_left(c, width))
                                              : sfit_all(0.0F));
        }
    }
}

/* Returns where the next table lies. */
static sfit_ahead read_gradients(const sfit_task *task, sfit_range units, int64_t column) {
    const sfit_tensor *y = &task->product->y;
    const int64_t size = real_bytes(y->storage);
    const int64_t step = sfit_row_bytes(y);
    const int64_t width = sfit_min(COLUMNS, task->columns.end - column);
    const char *rows = (const char *)y->data + units.begin * step;
    if (y->storage == SFIT_F32) {
        copy_gradients(SFIT_F32, rows + column * size, step, length_of(units), width, task->own[3]);
    } else {
        copy_gradients(SFIT_BF16, rows + column * size, step, length_of(units), width,
                       task->own[3]);
    }
    for (int64_t c = 0; c < width; c += LANES) {
        add_bias_gradient(task, column + c, task->own[3] + c, COLUMNS, length_of(units));
    }
    const int64_t next = column + width < task->columns.end
                             ? (column + width) * size
                             : length_of(units) * step + task->columns.begin * size;
    return (sfit_ahead){rows + next, length_of(units), COLUMNS * size, step};
}

static void write_gradients(const sfit_task *task, int64_t column, const float *sums) {
    const sfit_product *p = task->product;
    const sfit_range depth = task->depth;
    _Alignas(64) float turned[LANES * LANES];
    for (int64_t c = column; c < sfit_min(column + COLUMNS, task->columns.end); c += LANES) {
        for (int64_t k = depth.begin; k < depth.end; k += LANES) {
            const int count = lanes_left(k, depth.end);
            copy_transposed(sums + (k - depth.begin) * COLUMNS + (c - column), COLUMNS, count,
                            LANES, turned, LANES);
            for (int i = 0; i < lanes_left(c, task->columns.end); i++) {
                put_lanes(task->weight, SFIT_F32, (c + i) * p->in + k, count,
                          load_vector(turned + i * LANES) * p->x.scale, task->accumulate);
            }
        }
    }
}

void VARIANT(lists_weight_gradient)(const sfit_task *task) {
    lists l;
    begin_lists(task, length_of(task->depth), &l);
    begin_bias_gradient(task);
    for (int64_t first = task->units.begin; first < task->units.end; first += DEPTH) {
        const sfit_range units = {first, sfit_min(first + DEPTH, task->units.end)};
        list_pixels(task, units, &l);
        for (int64_t c = task->columns.begin; c < task->columns.end; c += COLUMNS) {
            float *sums = task->own[0] + (c - task->columns.begin) * l.made;
            const sfit_ahead next = read_gradients(task, units, c);
            sum_lists(&l, (sfit_range){0, l.made}, task->own[3], sums, first > task->units.begin,
                      next);
            if (units.end == task->units.end) {
                write_gradients(task, c, sums);
            }
        }
    }
}
