/* Matrix products of blocks that lie in the caches. Each element is summed in order of depth, so
 * its bits do not depend on where in a block it lies. */
#include "kernels/cpu/products/vectors.h"

enum {
    RUN = 8 /* steps of depth between fetches */
};

typedef sfit_value product_step(const float *a, sfit_value b, sfit_value sum);

/* Where a few rows of one strip lie. */
typedef struct corner {
    const float *a, *b;
    float *c;
    const float *next;
} corner;

typedef sfit_value corner_sums[SFIT_GEMM_ROWS][STRIP_VECTORS];

LANEWISE void add_step(const float *a, int64_t a_pitch, const float *b, int rows, int vectors,
                       product_step *step, corner_sums sums) {
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            sums[i][j] = step(a + i * a_pitch, load_vector(b + j * LANES), sums[i][j]);
        }
    }
}

/* Where both factors are dense along the depth, the fetches come between runs of steps, which then
 * hold little but multiplications. Returns the depth that is done. */
LANEWISE int64_t add_runs(const sfit_gemm *g, corner at, int rows, product_step *step,
                          corner_sums sums) {
    const int64_t a_pitch = g->a_pitch;
    const int64_t depth = g->depth / RUN * RUN;
    const float *next = at.next == g->b ? NULL : at.next; /* b itself is being read anyway */
    for (int64_t k = 0; k < depth; k += RUN) {
        if (at.next) {
            UNROLLED for (int i = 0; i < RUN * rows; i += SFIT_LINE_FLOATS) {
                fetch(at.a, (rows * (a_pitch + k) - k + i) * 4);
            }
        }
        if (next) {
            UNROLLED for (int i = 0; i < RUN * LANES; i += SFIT_LINE_FLOATS) {
                fetch(next, (k * LANES + i) * 4);
            }
        }
        ROLLED for (const float *end = at.a + RUN; at.a < end; at.a++, at.b += STRIP) {
            add_step(at.a, a_pitch, at.b, rows, STRIP_VECTORS, step, sums);
        }
    }
    return depth;
}

LANEWISE void multiply_corner(const sfit_gemm *g, corner at, int rows, int vectors,
                              product_step *step) {
    corner_sums sums;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            sums[i][j] = sfit_all(0.0F);
            fetch(at.c, (i * g->c_pitch + j * LANES) * 4);
        }
    }
    const int64_t a_pitch = g->a_pitch;
    const float *next_rows = at.a + rows * a_pitch;
    int64_t k = 0;
    if (rows == SFIT_GEMM_ROWS && vectors == STRIP_VECTORS && g->a_step == 1 &&
        g->b_pitch == STRIP) {
        k = add_runs(g, at, rows, step, sums);
        at.a += k;
        at.b += k * STRIP;
    }
    for (; k < g->depth; k++, at.a += g->a_step, at.b += g->b_pitch) {
        if (at.next) {
            fetch(at.next, k * LANES * 4);
            fetch(next_rows, k * rows * 4);
        }
        add_step(at.a, a_pitch, at.b, rows, vectors, step, sums);
    }
    const int64_t c_pitch = g->c_pitch;
    const bool add = g->add;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            put_lanes(at.c, SFIT_F32, i * c_pitch + j * LANES, LANES, sums[i][j], add);
        }
    }
}

LANEWISE void multiply_strip(const sfit_gemm *g, int64_t column, int vectors, fetcher *ahead,
                             product_step *step) {
    const float *b = g->b + column + column / STRIP * g->b_gap;
    for (int64_t row = 0, turn = 0; row < g->rows; turn++) {
        corner at = {g->a + row * g->a_pitch, b, g->c + row * g->c_pitch + column, NULL};
        if (g->next) {
            at.next = turn < vectors ? g->next + (column + turn * LANES) * g->depth : g->b;
        }
        fetch_share(&ahead[0]);
        fetch_share(&ahead[1]);
        if (g->rows - row >= SFIT_GEMM_ROWS) {
            multiply_corner(g, at, SFIT_GEMM_ROWS, vectors, step);
            row += SFIT_GEMM_ROWS;
        } else if (g->rows - row >= 4) {
            multiply_corner(g, at, 4, vectors, step);
            row += 4;
        } else if (g->rows - row >= 2) {
            multiply_corner(g, at, 2, vectors, step);
            row += 2;
        } else {
            multiply_corner(g, at, 1, vectors, step);
            row++;
        }
    }
}

LANEWISE void multiply(const sfit_gemm *g, product_step *step) {
    const int64_t corners =
        sfit_ceil_div(g->rows, SFIT_GEMM_ROWS) * sfit_ceil_div(g->columns, STRIP);
    fetcher ahead[2] = {{g->ahead[0], corners, 0, 0}, {g->ahead[1], corners, 0, 0}};
    for (int64_t column = 0; column < g->columns;) {
        const int64_t left = sfit_ceil_div(g->columns - column, LANES);
        if (left >= STRIP_VECTORS) {
            multiply_strip(g, column, STRIP_VECTORS, ahead, step);
            column += STRIP;
        } else if (left >= 2) {
            multiply_strip(g, column, 2, ahead, step);
            column += 2 * LANES;
        } else {
            multiply_strip(g, column, 1, ahead, step);
            column += LANES;
        }
    }
}

LANEWISE sfit_value fp32_step(const float *a, sfit_value b, sfit_value sum) {
    return multiply_add(sfit_all(*a), b, sum);
}

void VARIANT(gemm)(const sfit_gemm *g) {
    multiply(g, fp32_step);
}

#if LANES == 16

/* From here on a "float" is two bf16 values that are neighbours in depth. */
#ifndef WITH_BF16
#define WITH_BF16 __attribute__((target("avx512bf16")))
#endif

WITH_BF16 static inline sfit_value bf16_step(const float *a, sfit_value b, sfit_value sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_broadcastss_ps(_mm_load_ss(a)), (__m512bh)b);
}

/* Pairs the rows of a matrix whose depth runs down it. Returns the end of the pairs. */
WITH_BF16 static float *pair_rows(const float *from, int64_t pitch, int64_t depth, int64_t width,
                                  float *to) {
    for (int64_t k = 0; k < depth; k += 2) {
        for (int64_t i = 0; i < width; i += LANES, to += LANES) {
            const float *upper = from + k * pitch + i;
            sfit_value mixed[2];
            interleave(load_vector(upper),
                       k + 1 < depth ? load_vector(upper + pitch) : sfit_all(0.0F), mixed);
            store_vector(to, (sfit_value)_mm512_cvtne2ps_pbh(mixed[1], mixed[0]));
        }
    }
    return to;
}

WITH_BF16 static void pair_columns(const sfit_gemm *g, float *to, int64_t pitch) {
    for (int64_t row = 0; row < g->rows; row++) {
        for (int64_t k = 0; k < g->depth; k += LANES) {
            const sfit_value a = load_lanes(g->a + row * g->a_pitch + k, lanes_left(k, g->depth));
            _mm256_storeu_ps(to + row * pitch + k / 2, (__m256)_mm512_cvtneps_pbh(a));
        }
    }
}

WITH_BF16 void VARIANT(gemm_bf16)(const sfit_gemm *g, float *pairs) {
    sfit_gemm paired = *g;
    float *a = pair_rows(g->b, g->b_pitch, g->depth, g->columns, pairs);
    paired.a = a;
    paired.b = pairs;
    paired.b_pitch = sfit_whole_lines(g->columns);
    paired.depth = sfit_ceil_div(g->depth, 2);
    if (g->a_step == 1) {
        paired.a_pitch = sfit_whole_lines(g->depth) / 2;
        pair_columns(g, a, paired.a_pitch);
    } else {
        paired.a_step = sfit_whole_lines(g->rows);
        pair_rows(g->a, g->a_step, g->depth, g->rows, a);
    }
    multiply(&paired, bf16_step);
}

#endif
