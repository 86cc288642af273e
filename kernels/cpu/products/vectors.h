/* What the products need of a register beyond lanes.h, and of each other. */
#ifndef SFIT_KERNELS_CPU_PRODUCTS_VECTORS_H
#define SFIT_KERNELS_CPU_PRODUCTS_VECTORS_H

#include "kernels/cpu/lanes.h"
#include "kernels/cpu/products/products.h"
#include "kernels/cpu/variant.h"

#include <string.h>

#define UNROLLED _Pragma("GCC unroll 16")
/* For a loop whose copies would cost much time to compile and save none in running. */
#define ROLLED _Pragma("GCC unroll 1")

/* The columns of a matrix product whose sums, for SFIT_GEMM_ROWS rows, fit in the registers. */
#define STRIP_VECTORS (LANES == 16 ? 4 : 2)
#define STRIP (STRIP_VECTORS * LANES)

/* Rows of memory that will be needed soon. They need not exist. */
typedef struct sfit_ahead {
    const void *at;
    int64_t rows, bytes, pitch;
} sfit_ahead;

#define SFIT_GEMM_AHEAD 3

/* c = or += a b, for `rows` rows of c. Rows of b are padded to whole vectors, and so are c's unless
 * they are `clipped`. */
typedef struct sfit_gemm {
    const float *a, *b;
    float *c;
    int64_t rows, columns, depth;
    int64_t a_pitch, a_step; /* along a's rows and along the depth */
    int64_t b_pitch, c_pitch;
    int64_t b_gap; /* from the end of one strip's first row to the next's; 0 in a plain matrix */
    bool add, clipped;
    /* Memory to fetch meanwhile: one of these, or neither. `next` is as much as b has, and comes
     * along with a's next rows, which suits short products. */
    const float *next;
    sfit_ahead ahead[SFIT_GEMM_AHEAD];
} sfit_gemm;

void VARIANT(gemm)(const sfit_gemm *g);
/* The same with a and b rounded to bf16, by way of `pairs`. On AVX-512 with bf16 only. */
void VARIANT(gemm_bf16)(const sfit_gemm *g, float *pairs);

typedef void sfit_task_kernel(const sfit_task *task);
sfit_task_kernel VARIANT(spikes_forward), VARIANT(spikes_weight_gradient);
sfit_task_kernel VARIANT(lists_forward), VARIANT(lists_weight_gradient);
sfit_task_kernel VARIANT(groups), VARIANT(groups_weight_gradient);
sfit_task_kernel VARIANT(winograd), VARIANT(winograd_weight_gradient);
sfit_task_kernel VARIANT(patches), VARIANT(patches_weight_gradient);
void VARIANT(transform_filters)(const sfit_task *task, sfit_cpu_part part);
void VARIANT(pack_resident)(const struct sfit_resident *r, sfit_cpu_part part);
void VARIANT(resident)(const struct sfit_resident *r, sfit_cpu_part part);

LANEWISE int64_t length_of(sfit_range range) {
    return range.end - range.begin;
}

LANEWISE int lanes_left(int64_t at, int64_t end) {
    return (int)sfit_min(LANES, end - at);
}

LANEWISE sfit_value load_vector(const float *from) {
    return *(const unaligned_value *)from;
}

LANEWISE void store_vector(float *to, sfit_value value) {
    *(unaligned_value *)to = value;
}

LANEWISE sfit_value multiply_add(sfit_value a, sfit_value b, sfit_value c) {
#if LANES == 16
    return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

/* Into the second-level cache. The bytes need not exist. */
LANEWISE void fetch(const void *base, int64_t offset) {
    const uintptr_t address = (uintptr_t)base + (uintptr_t)offset;
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

LANEWISE void fetch_bytes(const void *base, int64_t offset, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += SFIT_LINE_FLOATS * 4) {
        fetch(base, offset + at);
    }
    fetch(base, offset + bytes - 1);
}

/* Fetches what lies ahead in so many `turns`, since a burst would wait for the memory. */
typedef struct fetcher {
    sfit_ahead from;
    int64_t turns, credit, row;
} fetcher;

static inline void fetch_share(fetcher *f) {
    for (f->credit += f->from.rows; f->credit > 0; f->credit -= f->turns, f->row++) {
        fetch_bytes(f->from.at, f->row * f->from.pitch, f->from.bytes);
    }
}

/* {a0, b0, a1, b1, ...} in two vectors. */
LANEWISE void interleave(sfit_value a, sfit_value b, sfit_value *to) {
#if LANES == 16
    const lane_words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    to[0] = _mm512_permutex2var_ps(a, (__m512i)low, b);
    to[1] = _mm512_permutex2var_ps(a, (__m512i)(low + 8U), b);
#elif LANES == 8
    const sfit_value low = _mm256_unpacklo_ps(a, b);
    const sfit_value high = _mm256_unpackhi_ps(a, b);
    to[0] = _mm256_permute2f128_ps(low, high, 0x20);
    to[1] = _mm256_permute2f128_ps(low, high, 0x31);
#else
    to[0] = (sfit_value){a[0], b[0], a[1], b[1]};
    to[1] = (sfit_value){a[2], b[2], a[3], b[3]};
#endif
}

LANEWISE void transpose(sfit_value square[LANES]) {
    UNROLLED for (int span = 1; span < LANES; span *= 2) {
        sfit_value mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            interleave(square[i], square[i + LANES / 2], &mixed[2 * i]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) {
            square[i] = mixed[i];
        }
    }
}

/* Up to a square of `rows` by `columns`, to a whole square that has it transposed among zeros. */
LANEWISE void copy_transposed(const float *from, int64_t from_pitch, int rows, int columns,
                              float *to, int64_t to_pitch) {
    sfit_value square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = i < rows ? load_lanes(from + i * from_pitch, columns) : sfit_all(0.0F);
    }
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) {
        store_vector(to + i * to_pitch, square[i]);
    }
}

LANEWISE void put_lanes(void *row, sfit_storage real, int64_t at, int count, sfit_value value,
                        bool add) {
    store_real_lanes(row, real, at, count,
                     add ? value + load_real_lanes(row, real, at, count) : value);
}

/* Lanes past `count` may hold later channels. */
LANEWISE sfit_value load_bit_lanes(const uint32_t *row, int64_t at, int count, float scale) {
    const uint32_t skipped = (uint32_t)at % 32U;
    uint32_t bits = row[at / 32] >> skipped;
    if (skipped + (uint32_t)count > 32U) {
        bits |= row[at / 32 + 1] << (32U - skipped);
    }
#if LANES == 16
    const sfit_mask set = (sfit_mask)bits;
#elif LANES == 8
    const sfit_mask set = ((lane_words){1, 2, 4, 8, 16, 32, 64, 128} & bits) != 0;
#else
    const sfit_mask set = ((lane_words){1, 2, 4, 8} & bits) != 0;
#endif
    return sfit_choose(set, sfit_all(scale), sfit_all(0.0F));
}

LANEWISE sfit_value load_count_lanes(const uint8_t *from, int count) {
#if LANES == 16
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), from)));
#else
#if LANES == 8
    if (count == LANES) {
        return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from)));
    }
#endif
    sfit_value value = {0};
    for (int i = 0; i < count; i++) {
        value[i] = from[i];
    }
    return value;
#endif
}

/* From channel `at` of a row in any storage. */
LANEWISE sfit_value load_channels(const void *row, sfit_storage storage, float scale, int64_t at,
                                  int count) {
    if (storage == SFIT_BITS) {
        return load_bit_lanes(row, at, count, scale);
    }
    if (storage == SFIT_COUNTS) {
        return load_count_lanes((const uint8_t *)row + at, count) * scale;
    }
    return load_real_lanes(row, storage, at, count);
}

/* A cell of the result, or a tile of cells, among the chosen frames. */
typedef struct cursor {
    int64_t index, row, column;
    int64_t height, width;
} cursor;

static inline cursor cursor_in(int64_t unit, int64_t height, int64_t width) {
    return (cursor){unit / width / height, unit / width % height, unit % width, height, width};
}

static inline cursor cursor_at(const sfit_product *p, int64_t unit) {
    return cursor_in(unit, sfit_cells(p, 0), sfit_cells(p, 1));
}

/* Moves `pixels` on, but not past the end of the row. */
LANEWISE void advance(cursor *at, int64_t pixels) {
    at->column += pixels;
    if (at->column == at->width) {
        at->column = 0;
        at->row = at->row + 1 == at->height ? 0 : at->row + 1;
        at->index += at->row == 0;
    }
}

LANEWISE char *pixel_in(const sfit_product *p, const sfit_tensor *t, int64_t index, int64_t row,
                        int64_t column) {
    const int64_t pixel = (sfit_chosen_frame(p, index) * t->height + row) * t->width + column;
    return (char *)t->data + pixel * sfit_row_bytes(t);
}

LANEWISE int64_t real_bytes(sfit_storage real) {
    return real == SFIT_F32 ? 4 : 2;
}

/* A weight gradient's task adds to the bias's as it goes, so it starts with this. */
LANEWISE void begin_bias_gradient(const sfit_task *task) {
    if (task->bias && !task->accumulate) {
        memset(task->bias + task->columns.begin, 0,
               (size_t)length_of(task->columns) * sizeof(float));
    }
}

/* Adds to the bias's gradient the sum of `rows` vectors, which hold channels from `column` on. */
LANEWISE void add_bias_gradient(const sfit_task *task, int64_t column, const float *from,
                                int64_t pitch, int64_t rows) {
    if (!task->bias) {
        return;
    }
    sfit_value sum = {0};
    for (int64_t i = 0; i < rows; i++) {
        sum += load_vector(from + i * pitch);
    }
    put_lanes(task->bias, SFIT_F32, column, lanes_left(column, task->columns.end), sum, true);
}

LANEWISE sfit_value load_bias(const sfit_product *p, int64_t column, int count) {
    const bool has = p->bias && p->pass == SFIT_FORWARD;
    return has ? load_lanes(p->bias + column, count) : sfit_all(0.0F);
}

#endif
