/* Matrix products of blocks that lie in the caches. Each element is summed in order of depth, so
 * its bits do not depend on where in a block it lies. */
#include "kernels/cpu/products/vectors.h"

enum {
    RUN = 8, /* steps of depth between fetches */
    LINE_BYTES = 4 * SFIT_LINE_FLOATS
};

/* ---- Fetching ahead ------------------------------------------------------------------------ */

/* Gives out the lines of a product's `ahead`, a few between runs. The processor does that while it
 * waits for the multiplications, whereas a burst would stop them. */
typedef struct trickle {
    const sfit_ahead *from, *last;
    uintptr_t line, end; /* in the row at hand */
    int64_t row, share;
} trickle;

LANEWISE void begin_row(trickle *t) {
    while (t->row >= t->from->rows && t->from < t->last) {
        t->from++;
        t->row = 0;
    }
    const uintptr_t first = (uintptr_t)t->from->at + (uintptr_t)(t->row * t->from->pitch);
    t->line = first / LINE_BYTES * LINE_BYTES;
    t->end = first + (uintptr_t)t->from->bytes;
    t->share = t->row++ < t->from->rows ? t->share : 0;
}

LANEWISE void fetch_lines(trickle *t) {
    for (int64_t i = 0; i < t->share; i++) {
        fetch(NULL, (int64_t)t->line);
        t->line += LINE_BYTES;
        if (t->line >= t->end) {
            begin_row(t);
        }
    }
}

/* Rows that touch are one row, which shares the lines between them. */
static sfit_ahead joined(sfit_ahead a) {
    return a.rows > 0 && a.bytes == a.pitch ? (sfit_ahead){a.at, 1, a.rows * a.bytes, 0} : a;
}

static trickle trickle_for(const sfit_gemm *g, sfit_ahead *from) {
    const int64_t runs = sfit_ceil_div(g->rows, SFIT_GEMM_ROWS) * sfit_ceil_div(g->columns, STRIP) *
                         sfit_ceil_div(g->depth, RUN);
    int64_t lines = 0;
    for (int i = 0; i < SFIT_GEMM_AHEAD; i++) {
        from[i] = joined(g->ahead[i]);
        const sfit_ahead *a = &from[i];
        const bool aligned = ((uintptr_t)a->at | (uintptr_t)a->pitch) % LINE_BYTES == 0;
        lines += a->rows * (sfit_ceil_div(a->bytes, LINE_BYTES) + !aligned);
    }
    trickle t = {.from = from,
                 .last = from + SFIT_GEMM_AHEAD - 1,
                 .share = lines > 0 && runs > 0 ? sfit_ceil_div(lines, runs) : 0};
    begin_row(&t);
    return t;
}

/* ---- Multiplying --------------------------------------------------------------------------- */

typedef sfit_value product_step(const float *a, sfit_value b, sfit_value sum);

/* Where a few rows of one strip lie. */
typedef struct corner {
    const float *a, *b;
    float *c;
    const float *next, *next_rows; /* to fetch, or NULL */
    int last_lanes;                /* that are written of the last vector */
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

/* With `next`, a's next rows are taken to be one stretch of memory. */
LANEWISE void fetch_for_run(corner *at, int rows, trickle *ahead) {
    if (!at->next_rows) {
        fetch_lines(ahead);
        return;
    }
    UNROLLED for (int i = 0; i < RUN * rows; i += SFIT_LINE_FLOATS) {
        fetch(at->next_rows, i * 4);
    }
    at->next_rows += RUN * rows;
    if (at->next) {
        UNROLLED for (int i = 0; i < RUN * LANES; i += SFIT_LINE_FLOATS) {
            fetch(at->next, i * 4);
        }
        at->next += RUN * LANES;
    }
}

#if LANES == 8

/* AVX2's steps are so short that a core which runs two threads is held up by the count of their
 * instructions, so a whole corner's runs are unrolled. GCC would then spill the sums. */
_Static_assert(SFIT_GEMM_ROWS == 6 && STRIP == 16 && RUN == 8, "the assembly below assumes these");

// clang-format off
#define ROW(a, left, right)                                                                        \
    "vbroadcastss " a ", %%ymm15\n"                                                                \
    "vfmadd231ps %%ymm15, %%ymm13, %" #left "\n"                                                   \
    "vfmadd231ps %%ymm15, %%ymm14, %" #right "\n"
#define STEP(b, a0, a1, a2, a3, a4, a5)                                                            \
    "vmovups 0+0" b ", %%ymm13\n"                                                                  \
    "vmovups 32+0" b ", %%ymm14\n"                                                                 \
    ROW(a0, 0, 1) ROW(a1, 2, 3) ROW(a2, 4, 5) ROW(a3, 6, 7) ROW(a4, 8, 9) ROW(a5, 10, 11)
#define STEP_DOWN(b, a) STEP(b, a, "4" a, "8" a, "12" a, "16" a, "20" a)
#define SUMS(s)                                                                                    \
    "+x"((s)[0][0]), "+x"((s)[0][1]), "+x"((s)[1][0]), "+x"((s)[1][1]), "+x"((s)[2][0]),           \
    "+x"((s)[2][1]), "+x"((s)[3][0]), "+x"((s)[3][1]), "+x"((s)[4][0]), "+x"((s)[4][1]),           \
    "+x"((s)[5][0]), "+x"((s)[5][1])

/* Where a's rows run along the depth, and b is a strip. */
LANEWISE void add_run_along(const float *a, int64_t a_pitch, const float *b, corner_sums sums) {
    __asm__(".irp k, 0, 1, 2, 3, 4, 5, 6, 7\n"
            STEP("+64*\\k(%[b])",
                 "4*\\k(%[upper])", "4*\\k(%[upper],%[pitch])", "4*\\k(%[upper],%[pitch],2)",
                 "4*\\k(%[lower])", "4*\\k(%[lower],%[pitch])", "4*\\k(%[lower],%[pitch],2)")
            ".endr"
            : SUMS(sums)
            : [upper] "r"(a), [lower] "r"(a + 3 * a_pitch), [pitch] "r"(4 * a_pitch), [b] "r"(b)
            : "xmm13", "xmm14", "xmm15", "memory");
}

/* Where a is transposed. It moves both pointers on. */
LANEWISE void add_run_down(const float **a, int64_t a_step, const float **b, int64_t b_pitch,
                           corner_sums sums) {
    __asm__(".rept 4\n"
            STEP_DOWN("(%[b])", "(%[a])")
            STEP_DOWN("(%[b],%[pitch])", "(%[a],%[step])")
            "lea (%[a],%[step],2), %[a]\n"
            "lea (%[b],%[pitch],2), %[b]\n"
            ".endr"
            : SUMS(sums), [a] "+&r"(*a), [b] "+&r"(*b)
            : [step] "r"(4 * a_step), [pitch] "r"(4 * b_pitch)
            : "xmm13", "xmm14", "xmm15", "memory");
}
// clang-format on

/* Moves `at` on by as many whole runs as the factors' layout allows, and returns their depth. */
LANEWISE int64_t add_runs(const sfit_gemm *g, corner *at, trickle *ahead, corner_sums sums) {
    const int64_t a_pitch = g->a_pitch;
    const int64_t a_step = g->a_step;
    const int64_t b_pitch = g->b_pitch;
    const int64_t depth = g->depth / RUN * RUN;
    if (a_step == 1 && b_pitch == STRIP) {
        for (const float *end = at->a + depth; at->a != end; at->a += RUN, at->b += RUN * STRIP) {
            fetch_for_run(at, SFIT_GEMM_ROWS, ahead);
            add_run_along(at->a, a_pitch, at->b, sums);
        }
        return depth;
    }
    if (a_pitch == 1) {
        for (const float *end = at->b + depth * b_pitch; at->b != end;) {
            fetch_for_run(at, SFIT_GEMM_ROWS, ahead);
            add_run_down(&at->a, a_step, &at->b, b_pitch, sums);
        }
        return depth;
    }
    return 0;
}

#endif

LANEWISE void add_depth(const sfit_gemm *g, corner at, int rows, int vectors, trickle *ahead,
                        product_step *step, corner_sums sums) {
    int64_t left = g->depth;
#if LANES == 8
    if (rows == SFIT_GEMM_ROWS && vectors == STRIP_VECTORS) {
        left -= add_runs(g, &at, ahead, sums);
    }
#endif
    const int64_t a_pitch = g->a_pitch;
    const int64_t a_step = g->a_step;
    const int64_t b_pitch = g->b_pitch;
    for (; left > 0; left -= RUN) {
        fetch_for_run(&at, rows, ahead);
        const float *end = at.b + sfit_min(RUN, left) * b_pitch;
        ROLLED for (; at.b != end; at.a += a_step, at.b += b_pitch) {
            add_step(at.a, a_pitch, at.b, rows, vectors, step, sums);
        }
    }
}

/* By way of memory, so that there is one copy of the slow stores. */
LANEWISE void put_clipped(corner at, int64_t c_pitch, int rows, int vectors, bool add,
                          corner_sums sums) {
    sfit_value last[SFIT_GEMM_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors - 1; j++) {
            put_lanes(at.c, SFIT_F32, i * c_pitch + j * LANES, LANES, sums[i][j], add);
        }
        last[i] = sums[i][vectors - 1];
    }
    ROLLED for (int i = 0; i < rows; i++) {
        put_lanes(at.c, SFIT_F32, i * c_pitch + (vectors - 1) * LANES, at.last_lanes, last[i], add);
    }
}

LANEWISE void multiply_corner(const sfit_gemm *g, corner at, int rows, int vectors, trickle *ahead,
                              product_step *step) {
    corner_sums sums;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            sums[i][j] = sfit_all(0.0F);
        }
        UNROLLED for (int j = 0; j < vectors * LANES; j += SFIT_LINE_FLOATS) {
            fetch(at.c, (i * g->c_pitch + j) * 4);
        }
    }
    add_depth(g, at, rows, vectors, ahead, step, sums);
    const int64_t c_pitch = g->c_pitch;
    const bool add = g->add;
    if (at.last_lanes < LANES) {
        put_clipped(at, c_pitch, rows, vectors, add, sums);
        return;
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            put_lanes(at.c, SFIT_F32, i * c_pitch + j * LANES, LANES, sums[i][j], add);
        }
    }
}

LANEWISE void multiply_strip(const sfit_gemm *g, int64_t column, int vectors, trickle *ahead,
                             product_step *step) {
    const float *b = g->b + column + column / STRIP * g->b_gap;
    const int lanes = g->clipped ? lanes_left(column + (vectors - 1) * LANES, g->columns) : LANES;
    for (int64_t row = 0, turn = 0; row < g->rows; turn++) {
        corner at = {.a = g->a + row * g->a_pitch,
                     .b = b,
                     .c = g->c + row * g->c_pitch + column,
                     .last_lanes = lanes};
        if (g->next) {
            at.next = turn < vectors ? g->next + (column + turn * LANES) * g->depth : NULL;
            at.next_rows = at.a + SFIT_GEMM_ROWS * g->a_pitch;
        }
        const int64_t left = g->rows - row;
        if (left >= SFIT_GEMM_ROWS && left != 8) { /* two rows take as long as four */
            multiply_corner(g, at, SFIT_GEMM_ROWS, vectors, ahead, step);
            row += SFIT_GEMM_ROWS;
        } else if (left >= 4) {
            multiply_corner(g, at, 4, vectors, ahead, step);
            row += 4;
        } else if (left >= 2) {
            multiply_corner(g, at, 2, vectors, ahead, step);
            row += 2;
        } else {
            multiply_corner(g, at, 1, vectors, ahead, step);
            row++;
        }
    }
}

LANEWISE void multiply(const sfit_gemm *g, product_step *step) {
    sfit_ahead from[SFIT_GEMM_AHEAD];
    trickle ahead = g->next ? (trickle){0} : trickle_for(g, from);
    for (int64_t column = 0; column < g->columns;) {
        const int64_t left = sfit_ceil_div(g->columns - column, LANES);
        if (left >= STRIP_VECTORS) {
            multiply_strip(g, column, STRIP_VECTORS, &ahead, step);
            column += STRIP;
        } else if (left >= 2) {
            multiply_strip(g, column, 2, &ahead, step);
            column += 2 * LANES;
        } else {
            multiply_strip(g, column, 1, &ahead, step);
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
