/* See resident.h. */
#include "kernels/cpu/products/vectors.h"

#include "kernels/cpu/products/resident.h"

enum {
    SETS = 8 / STRIP_VECTORS, /* of a row's sums, so that eight additions are under way at once */
    COUNT_BITS = 8            /* of an entry in a list; the rest is the channel */
};

typedef uint32_t __attribute__((may_alias)) entry;

/* The strip that starts at a column: [depth][STRIP]. */
static float *strip_at(const sfit_resident *r, int64_t column) {
    return r->packed + column * sfit_whole_lines(sfit_resident_depth(&r->product));
}

static void pack_vector(const sfit_product *p, int64_t column, float *to) {
    const int count = (int)sfit_max(lanes_left(column, sfit_resident_columns(p)), 0);
    const int64_t from = count ? column : 0;
    for (int64_t k = 0; p->pass == SFIT_FORWARD && k < p->in; k += LANES) {
        copy_transposed(p->weight + from * p->in + k, p->in, count, lanes_left(k, p->in),
                        to + k * STRIP, STRIP);
    }
    for (int64_t k = 0; p->pass != SFIT_FORWARD && k < p->out; k++) {
        store_vector(to + k * STRIP,
                     count ? load_lanes(p->weight + k * p->in + from, count) : sfit_all(0.0F));
    }
}

void VARIANT(pack_resident)(const sfit_resident *r, sfit_cpu_part part) {
    const sfit_range mine = sfit_share(sfit_resident_columns(&r->product), SFIT_GEMM_COLUMNS, part);
    for (int64_t column = mine.begin; column < mine.end; column += STRIP) {
        for (int64_t at = 0; at < STRIP; at += LANES) {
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
} band;

static const char *source_row(const band *b, int64_t row) {
    const sfit_tensor *t = b->p->pass == SFIT_FORWARD ? &b->p->x : &b->p->y;
    return (const char *)t->data + (b->first + row) * sfit_row_bytes(t);
}

LANEWISE void put_vector(const band *b, int64_t row, int64_t column, sfit_value sum) {
    const sfit_tensor *t = sfit_result_of(b->p);
    if (column < b->columns.end) {
        const int count = lanes_left(column, b->columns.end);
        store_real_lanes((char *)t->data + (b->first + row) * sfit_row_bytes(t), t->storage, column,
                         count, sum + load_bias(b->p, column, count));
    }
}

/* Returns the list's length. */
static int64_t list_spikes(const sfit_tensor *x, const char *row, entry *list) {
    int64_t length = 0;
    for (uint32_t c = 0; x->storage == SFIT_COUNTS && c < (uint32_t)x->channels; c++) {
        list[length] = c << COUNT_BITS | (uint8_t)row[c];
        length += row[c] != 0;
    }
    for (uint32_t c = 0; x->storage == SFIT_BITS && c < (uint32_t)x->channels; c += 32) {
        for (uint32_t word = ((const uint32_t *)row)[c / 32]; word; word &= word - 1) {
            list[length++] = (c + (uint32_t)__builtin_ctz(word)) << COUNT_BITS | 1U;
        }
    }
    return length;
}

LANEWISE void add_spike(const float *weights, entry spike, bool counts, sfit_value *sums) {
    UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
        const sfit_value weight = load_vector(weights + j * LANES);
        sums[j] = counts ? multiply_add(sfit_all((float)(uint8_t)spike), weight, sums[j])
                         : sums[j] + weight;
    }
}

/* The list's last round is filled up with zeros, which costs less than a branch that is missed. */
LANEWISE void add_listed(const band *b, int64_t row, int64_t length, int64_t column, bool counts) {
    static const float ZEROS[STRIP] = {0};
    const float *strip = strip_at(b->r, column);
    const entry *list = (const entry *)b->own + row * b->pitch;
    sfit_value sums[SETS][STRIP_VECTORS] = {0};
    for (; length >= SETS; length -= SETS, list += SETS) {
        UNROLLED for (int i = 0; i < SETS; i++) {
            add_spike(strip + (size_t)(list[i] >> COUNT_BITS) * STRIP, list[i], counts, sums[i]);
        }
    }
    UNROLLED for (int i = 0; i < SETS - 1; i++) {
        const entry spike = i < length ? list[i] : 0;
        add_spike(spike ? strip + (size_t)(spike >> COUNT_BITS) * STRIP : ZEROS, spike, counts,
                  sums[i]);
    }
    UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
        UNROLLED for (int i = 1; i < SETS; i++) {
            sums[0][j] += sums[i][j];
        }
        put_vector(b, row, column + j * LANES, sums[0][j] * b->p->x.scale);
    }
}

static void multiply_spikes(const band *b) {
    /* Each row fetches a share of the next strip. */
    const int64_t share = sfit_ceil_div(b->p->in * STRIP * 4, SFIT_RESIDENT_ROWS);
    int64_t lengths[SFIT_RESIDENT_ROWS];
    for (int64_t row = 0; row < b->rows; row++) {
        lengths[row] = list_spikes(&b->p->x, source_row(b, row), (entry *)b->own + row * b->pitch);
    }
    for (int64_t column = b->columns.begin; column < b->columns.end; column += STRIP) {
        for (int64_t row = 0; row < b->rows; row++) {
            fetch_bytes(strip_at(b->r, column + STRIP), row * share, share);
            if (b->p->x.storage == SFIT_COUNTS) {
                add_listed(b, row, lengths[row], column, true);
            } else {
                add_listed(b, row, lengths[row], column, false);
            }
        }
    }
}

static void multiply_reals(const band *b) {
    const sfit_storage real = sfit_result_of(b->p)->storage;
    const int64_t depth = sfit_resident_depth(b->p);
    for (int64_t row = 0; row < b->rows; row++) {
        const char *from = source_row(b, row);
        for (int64_t k = 0; k < depth; k += LANES) {
            store_vector(b->own + row * b->pitch + k,
                         load_real_lanes(from, real, k, lanes_left(k, depth)));
        }
    }
    sfit_gemm g = {.a = b->own,
                   .c = b->own + b->rows * b->pitch,
                   .rows = b->rows,
                   .columns = STRIP,
                   .depth = depth,
                   .a_pitch = b->pitch,
                   .a_step = 1,
                   .b_pitch = STRIP,
                   .c_pitch = STRIP};
    for (int64_t column = b->columns.begin; column < b->columns.end; column += STRIP) {
        g.b = strip_at(b->r, column);
        g.next = strip_at(b->r, column + STRIP);
        VARIANT(gemm)(&g);
        for (int64_t row = 0; row < b->rows; row++) {
            UNROLLED for (int j = 0; j < STRIP_VECTORS; j++) {
                put_vector(b, row, column + j * LANES, load_vector(g.c + row * STRIP + j * LANES));
            }
        }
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
              .pitch = sfit_resident_pitch(p),
              .columns = sfit_share(sfit_resident_columns(p), SFIT_GEMM_COLUMNS, across),
              .own = r->own + part.index * sfit_resident_own_floats(p)};
    for (b.first = rows.begin; b.first < rows.end; b.first += b.rows) {
        b.rows = sfit_min(rows.end - b.first, SFIT_RESIDENT_ROWS);
        (sfit_resident_lists(p) ? multiply_spikes : multiply_reals)(&b);
    }
}
