/* See resident.h. */
#include "kernels/cpu/products/masks.h"

#include "kernels/cpu/products/resident.h"

enum {
    LINE_BYTES = 4 * SFIT_LINE_FLOATS,
    WANTED_LINES = 4,       /* fetched with each list */
    SHARED_ROWS = 32,       /* fewer lists leave part of the next table unfetched */
    RUN = SFIT_LINE_FLOATS, /* of the depth, in a product of reals */
    TABLE_DEPTH = 256,      /* a table of weights is about the first-level cache */
    TABLE_COLUMNS = 32,
    TABLE_VECTORS = TABLE_COLUMNS / LANES,
    SETS = 8 / TABLE_VECTORS /* of a row's sums, so that eight additions are under way at once */
};

/* A list is its length and then its spikes. A spike's low byte is its row in the table, and the
 * high one its count. */
typedef uint16_t __attribute__((may_alias)) entry;

static int64_t strip_columns(const sfit_product *p) {
    return sfit_resident_lists(p) ? TABLE_COLUMNS : STRIP;
}

/* The strip that starts at a column: [depth][strip_columns]. */
static float *strip_at(const sfit_resident *r, int64_t column) {
    return r->packed + column * sfit_whole_lines(sfit_resident_depth(&r->product));
}

static void pack_vector(const sfit_product *p, int64_t column, float *to) {
    const int count = (int)sfit_max(lanes_left(column, sfit_resident_columns(p)), 0);
    const int64_t from = count ? column : 0;
    const int64_t pitch = strip_columns(p);
    const int64_t depth = sfit_resident_depth(p);
    int64_t k = 0;
    for (; p->pass == SFIT_FORWARD && k < depth; k += LANES) {
        copy_transposed(p->weight + from * p->in + k, p->in, count, lanes_left(k, depth),
                        to + k * pitch, pitch);
    }
    for (; k < sfit_whole_lines(depth); k++) {
        store_vector(to + k * pitch, count && k < depth
                                         ? load_lanes(p->weight + k * p->in + from, count)
                                         : sfit_all(0.0F));
    }
}

void VARIANT(pack_resident)(const sfit_resident *r, sfit_cpu_part part) {
    const sfit_range mine = sfit_share(sfit_resident_columns(&r->product), SFIT_GEMM_COLUMNS, part);
    const int64_t width = strip_columns(&r->product);
    for (int64_t column = mine.begin; column < mine.end; column += width) {
        for (int64_t at = 0; at < width; at += LANES) {
            pack_vector(&r->product, column + at, strip_at(r, column) + at);
        }
    }
}

/* A few rows, and some of their columns. */
typedef struct band {
    const sfit_resident *r;
    const sfit_product *p;
    int64_t first, rows, pitch;
    sfit_range columns;
    float *own;
    int64_t fetched_tensors, fetched_rows; /* of the product's `wanted` */
} band;

static const char *source_row(const band *b, int64_t row) {
    const sfit_tensor *t = sfit_source_of(b->p);
    return (const char *)t->data + (b->first + row) * sfit_row_bytes(t);
}

static char *result_row(const band *b, int64_t row) {
    const sfit_tensor *t = sfit_result_of(b->p);
    return (char *)t->data + (b->first + row) * sfit_row_bytes(t);
}

/* Where a band's sums for one strip wait, after its rows or lists. */
static float *strip_sums(const band *b) {
    return b->own + sfit_ceil_to(b->rows, SFIT_GEMM_ROWS) * b->pitch;
}

/* The next of the band's rows in the tensors that are wanted, or `otherwise` after the last. */
static const void *next_wanted(band *b, const void *otherwise) {
    if (b->fetched_rows == b->rows) {
        b->fetched_rows = 0;
        b->fetched_tensors++;
    }
    if (b->fetched_tensors >= b->r->wanted_count) {
        return otherwise;
    }
    const sfit_wanted *wanted = &b->r->wanted[b->fetched_tensors];
    return wanted->first + (b->first + b->fetched_rows++) * wanted->pitch;
}

/* Row by row, since rows that lie a power of two apart push each other out of the cache. */
LANEWISE void put_rows(const band *b, int64_t column, int width, float scale, sfit_storage real,
                       bool is_full) {
    const int64_t pitch = sfit_row_bytes(sfit_result_of(b->p));
    const int64_t end = b->columns.end;
    const bool adds = b->p->accumulate;
    const float *from = strip_sums(b);
    char *to = result_row(b, 0);
    _Alignas(64) float bias[SFIT_GEMM_COLUMNS];
    for (int c = 0; c < width; c += LANES) {
        const int count = lanes_left(column + c, end);
        store_vector(bias + c, count > 0 ? load_bias(b->p, column + c, count) : sfit_all(0.0F));
    }
    for (int64_t left = b->rows; left > 0; left--, from += width, to += pitch) {
        for (int c = 0; c < width && (is_full || column + c < end); c += LANES) {
            put_lanes(to, real, column + c, is_full ? LANES : lanes_left(column + c, end),
                      load_vector(from + c) * scale + load_vector(bias + c), adds);
        }
    }
}

LANEWISE void put_strip(const band *b, int64_t column, int width, float scale) {
    const sfit_storage real = sfit_result_of(b->p)->storage;
    if (real == SFIT_F32 && column + width <= b->columns.end) {
        put_rows(b, column, width, scale, SFIT_F32, true);
    } else {
        put_rows(b, column, width, scale, real, false);
    }
}

/* ---- Spikes -------------------------------------------------------------------------------- */

/* Lists the channels of a row that one table holds. Returns the list's end. */
static entry *list_spikes(const sfit_tensor *x, const char *row, int64_t first, entry *list) {
    const int64_t depth = sfit_min(x->channels - first, TABLE_DEPTH);
    entry *end = list + 1;
    for (int64_t k = 0; k < depth; k += CHUNK) {
        const int count = (int)sfit_min(CHUNK, depth - k);
        const uint8_t *bytes = (const uint8_t *)row + first + k;
        if (x->storage == SFIT_COUNTS) {
            for (uint64_t left = nonzeros_of(bytes, count); left; left &= left - 1) {
                const int place = __builtin_ctzll(left);
                *end++ = (entry)(k + place + bytes[place] * TABLE_DEPTH);
            }
            continue;
        }
        const uint32_t *words = (const uint32_t *)row + (first + k) / 32;
        for (uint64_t left = bits_from(words, 0, count); left; left &= left - 1) {
            *end++ = (entry)(k + __builtin_ctzll(left));
        }
    }
    *list = (entry)(end - list - 1);
    return end;
}

LANEWISE void add_spike(const float *weights, entry spike, bool counts, sfit_value *sums) {
    UNROLLED for (int j = 0; j < TABLE_VECTORS; j++) {
        const sfit_value weight = load_vector(weights + j * LANES);
        sums[j] = counts ? multiply_add(sfit_all((float)(spike >> 8U)), weight, sums[j])
                         : sums[j] + weight;
    }
}

LANEWISE const float *row_of(const float *table, entry spike, bool counts) {
    return table + (size_t)(counts ? (uint8_t)spike : spike) * TABLE_COLUMNS;
}

/* to = or += a list's rows of the table. Returns the list's end. Its last round is filled up
 * with zeros, which costs less than a branch that is missed. */
LANEWISE const entry *add_listed(const entry *list, const float *table, bool counts, bool adds,
                                 float *to) {
    static const float ZEROS[TABLE_COLUMNS] = {0};
    int64_t length = *list++;
    sfit_value sums[SETS][TABLE_VECTORS] = {0};
    UNROLLED for (int j = 0; j < TABLE_VECTORS; j++) {
        sums[0][j] = adds ? load_vector(to + j * LANES) : sfit_all(0.0F);
    }
    for (; length >= SETS; length -= SETS, list += SETS) {
        UNROLLED for (int i = 0; i < SETS; i++) {
            add_spike(row_of(table, list[i], counts), list[i], counts, sums[i]);
        }
    }
    UNROLLED for (int i = 0; i < SETS - 1; i++) {
        const entry spike = list[sfit_min(i, length - 1)];
        const float *const rows[2] = {ZEROS, row_of(table, i < length ? spike : 0, counts)};
        add_spike(rows[i < length], spike, counts, sums[i]);
    }
    UNROLLED for (int j = 0; j < TABLE_VECTORS; j++) {
        UNROLLED for (int i = 1; i < SETS; i++) {
            sums[0][j] += sums[i][j];
        }
        store_vector(to + j * LANES, sums[0][j]);
    }
    return list + length;
}

/* Each list fetches its share of the next table, of the strip's results and of what is wanted. */
LANEWISE void add_tables(band *b, int64_t column, bool counts) {
    const int64_t table_bytes = sfit_min(b->p->in, TABLE_DEPTH) * TABLE_COLUMNS * 4;
    const int64_t share =
        sfit_ceil_div(table_bytes, sfit_max(b->rows, SHARED_ROWS) * LINE_BYTES) * LINE_BYTES;
    const int64_t size = real_bytes(b->p->y.storage);
    const int64_t pitch = sfit_row_bytes(&b->p->y);
    const char *results = result_row(b, 0) + column * size;
    const entry *list = (const entry *)b->own;
    float *const sums = strip_sums(b);
    const int64_t rows = b->rows;
    const int64_t wanted_bytes = b->pitch * 4;
    const void *wanted = NULL;
    int64_t fetched = wanted_bytes;
    for (int64_t k = 0; k < b->p->in; k += TABLE_DEPTH) {
        const float *table = strip_at(b->r, column) + k * TABLE_COLUMNS;
        const int64_t next = sfit_min(b->p->in - k, TABLE_DEPTH) * TABLE_COLUMNS * 4;
        for (int64_t row = 0; row < rows; row++) {
            for (int64_t at = 0; at < share; at += LINE_BYTES) {
                fetch(table, next + row * share + at);
            }
            if (fetched >= wanted_bytes) {
                wanted = next_wanted(b, table);
                fetched = 0;
            }
            UNROLLED for (int i = 0; i < WANTED_LINES; i++, fetched += LINE_BYTES) {
                fetch(wanted, fetched);
            }
            fetch(results, row * pitch + (k > 0 ? TABLE_COLUMNS * size - 1 : 0));
            list = add_listed(list, table, counts, k > 0, sums + row * TABLE_COLUMNS);
        }
    }
}

static void multiply_spikes(band *b) {
    entry *end = (entry *)b->own;
    for (int64_t k = 0; k < b->p->in; k += TABLE_DEPTH) {
        for (int64_t row = 0; row < b->rows; row++) {
            end = list_spikes(&b->p->x, source_row(b, row), k, end);
        }
    }
    for (int64_t column = b->columns.begin; column < b->columns.end; column += TABLE_COLUMNS) {
        if (b->p->x.storage == SFIT_COUNTS) {
            add_tables(b, column, true);
        } else {
            add_tables(b, column, false);
        }
        put_strip(b, column, TABLE_COLUMNS, b->p->x.scale);
    }
}

/* ---- Reals --------------------------------------------------------------------------------- */

/* Two rows take as long as four, so the last eight go as four and four. */
static int64_t corner_rows(int64_t left) {
    return left == 7 || left == 8 ? 4 : sfit_min(left, SFIT_GEMM_ROWS);
}

/* Zeros follow the `depth` values. */
static void pack_row(const band *b, const char *from, int64_t depth, float *to) {
    const sfit_storage real = sfit_source_of(b->p)->storage;
    const int64_t whole = depth / RUN * RUN;
    const int64_t pitch = b->pitch;
    int64_t k = 0;
    for (; real == SFIT_F32 && k < whole; k += RUN, to += SFIT_GEMM_ROWS * RUN) {
        memcpy(to, (const float *)from + k, RUN * sizeof *to);
    }
    for (; k < pitch; k += RUN, to += SFIT_GEMM_ROWS * RUN) {
        for (int at = 0; at < RUN; at += LANES) {
            const int count = lanes_left(k + at, depth);
            store_vector(to + at,
                         count > 0 ? load_real_lanes(from, real, k + at, count) : sfit_all(0.0F));
        }
    }
}

/* Into [corner][run of the depth][SFIT_GEMM_ROWS][RUN], so that a corner finds all its values at
 * constant distances from one pointer. A row of zeros makes their number even. */
static void pack_rows(const band *b) {
    float *corner = b->own;
    for (int64_t row = 0; row < b->rows; corner += SFIT_GEMM_ROWS * b->pitch) {
        const int64_t rows = corner_rows(b->rows - row);
        for (int64_t place = 0; place < rows; place++, row++) {
            pack_row(b, source_row(b, row), sfit_resident_depth(b->p), corner + place * RUN);
        }
        if (rows % 2 != 0) {
            pack_row(b, NULL, 0, corner + rows * RUN);
        }
    }
}

/* What a corner fetches, a line of each with every run. */
typedef struct errands {
    const void *weights[2], *rows[2];
} errands;

/* The runs are unrolled, and hold little but multiplications: a core that shares its decoder with
 * another thread cannot afford more. */
LANEWISE void multiply_corner(const float *a, const float *strip, int64_t depth, int rows,
                              errands wanted, float *to) {
    sfit_value sums[SFIT_GEMM_ROWS][STRIP_VECTORS] = {0};
    for (int64_t k = 0; k < depth; k += RUN, a += SFIT_GEMM_ROWS * RUN, strip += RUN * STRIP) {
        UNROLLED for (int step = 0; step < RUN; step++) {
            if (step % (RUN / 4) == 0) {
                const int turn = step / (RUN / 4);
                fetch(turn % 2 ? wanted.rows[turn / 2] : wanted.weights[turn / 2], k * 4);
            }
            UNROLLED for (int i = 0; i < rows; i++) {
                UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
                    sums[i][j] =
                        multiply_add(sfit_all(a[i * RUN + step]),
                                     load_vector(strip + step * STRIP + j * LANES), sums[i][j]);
                }
            }
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
            store_vector(to + i * STRIP + j * LANES, sums[i][j]);
        }
    }
}

static void multiply_strip(band *b, int64_t column) {
    const float *strip = strip_at(b->r, column);
    const int64_t depth = b->pitch;
    const int64_t size = real_bytes(sfit_result_of(b->p)->storage);
    const float *a = b->own;
    for (int64_t row = 0, turn = 0, rows = 0; row < b->rows; row += rows) {
        rows = corner_rows(b->rows - row);
        float *to = strip_sums(b) + row * STRIP;
        errands wanted;
        for (int i = 0; i < 2; i++, turn++) {
            wanted.weights[i] = turn < STRIP ? strip + (STRIP + turn) * depth : strip;
            wanted.rows[i] = next_wanted(b, strip);
        }
        for (int64_t i = 0; i < rows; i++) {
            fetch(result_row(b, row + i), column * size);
        }
        if (rows > 4) {
            multiply_corner(a, strip, depth, SFIT_GEMM_ROWS, wanted, to);
        } else if (rows > 2) {
            multiply_corner(a, strip, depth, 4, wanted, to);
        } else {
            multiply_corner(a, strip, depth, 2, wanted, to);
        }
        a += SFIT_GEMM_ROWS * depth;
    }
}

static void multiply_reals(band *b) {
    pack_rows(b);
    for (int64_t column = b->columns.begin; column < b->columns.end; column += STRIP) {
        multiply_strip(b, column);
        put_strip(b, column, STRIP, 1.0F);
    }
}

/* Parts share out the rows, which the ops before and after share out alike. Where rows are few
 * they share out the columns too, and each then keeps its own strips in its cache. */
void VARIANT(resident)(const sfit_resident *r, sfit_cpu_part part) {
    const sfit_product *p = &r->product;
    const int32_t bands =
        (int32_t)sfit_min(part.count, sfit_ceil_div(p->frames, 4 * SFIT_GEMM_ROWS));
    const sfit_cpu_part own = {part.index % bands, bands};
    const sfit_cpu_part across = {part.index / bands, (part.count - own.index + bands - 1) / bands};
    const sfit_range rows = sfit_share(p->frames, 1, own);
    band b = {.r = r,
              .p = p,
              .pitch = sfit_whole_lines(sfit_resident_depth(p)),
              .columns = sfit_share(sfit_resident_columns(p), SFIT_GEMM_COLUMNS, across),
              .own = r->own + part.index * sfit_resident_own_floats(p)};
    for (b.first = rows.begin; b.first < rows.end; b.first += b.rows) {
        b.rows = sfit_min(rows.end - b.first, SFIT_RESIDENT_ROWS);
        b.fetched_tensors = across.count > 1 ? r->wanted_count : 0;
        b.fetched_rows = 0;
        (sfit_resident_lists(p) ? multiply_spikes : multiply_reals)(&b);
    }
}
