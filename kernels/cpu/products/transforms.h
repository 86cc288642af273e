/* The transforms of Winograd's F(4x4, 3x3).
 *
 * Filters and tiles are taken as polynomials and evaluated at 0, +-NEAR, +-FAR and infinity, where
 * a convolution is a product at each point. These points round several times less than the usual 1
 * and 2. A weight gradient runs the transforms of y and of the filters transposed. */
#ifndef SFIT_KERNELS_CPU_PRODUCTS_TRANSFORMS_H
#define SFIT_KERNELS_CPU_PRODUCTS_TRANSFORMS_H

#include "kernels/cpu/products/vectors.h"

#define NEAR 0.625F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
/* Lagrange's denominators, which the filters carry. */
#define AT_ZERO (1.0F / (NEAR2 * FAR2))
#define AT_NEAR (1.0F / (2 * NEAR2 * (NEAR2 - FAR2)))
#define AT_FAR (1.0F / (2 * FAR2 * (FAR2 - NEAR2)))

enum {
    TILE = SFIT_WINOGRAD_TILE,
    SIDE = 6,
    POINTS = SFIT_WINOGRAD_POINTS,
    TAPS = 9
};

typedef void transform(const sfit_value *from, sfit_value *to);

LANEWISE sfit_value plus(sfit_value a, float factor, sfit_value b) {
    return multiply_add(sfit_all(factor), b, a);
}

LANEWISE void input_to_points(const sfit_value *d, sfit_value *to) {
    const sfit_value even[2] = {plus(d[4], -FAR2, d[2]), plus(d[4], -NEAR2, d[2])};
    const sfit_value odd[2] = {plus(d[3], -FAR2, d[1]), plus(d[3], -NEAR2, d[1])};
    to[0] = plus(plus(d[4], -(NEAR2 + FAR2), d[2]), NEAR2 * FAR2, d[0]);
    to[1] = plus(even[0], NEAR, odd[0]);
    to[2] = plus(even[0], -NEAR, odd[0]);
    to[3] = plus(even[1], FAR, odd[1]);
    to[4] = plus(even[1], -FAR, odd[1]);
    to[5] = plus(plus(d[5], -(NEAR2 + FAR2), d[3]), NEAR2 * FAR2, d[1]);
}

LANEWISE void points_to_output(const sfit_value *m, sfit_value *to) {
    const sfit_value sum[2] = {m[1] + m[2], m[3] + m[4]};
    const sfit_value difference[2] = {m[1] - m[2], m[3] - m[4]};
    to[0] = m[0] + sum[0] + sum[1];
    to[1] = plus(NEAR * difference[0], FAR, difference[1]);
    to[2] = plus(NEAR2 * sum[0], FAR2, sum[1]);
    to[3] = plus(plus(m[5], NEAR2 * NEAR, difference[0]), FAR2 * FAR, difference[1]);
}

LANEWISE void output_to_points(const sfit_value *y, sfit_value *to) {
    const sfit_value even[2] = {plus(y[0], NEAR2, y[2]), plus(y[0], FAR2, y[2])};
    const sfit_value odd[2] = {plus(y[1], NEAR2, y[3]), plus(y[1], FAR2, y[3])};
    to[0] = y[0];
    to[1] = plus(even[0], NEAR, odd[0]);
    to[2] = plus(even[0], -NEAR, odd[0]);
    to[3] = plus(even[1], FAR, odd[1]);
    to[4] = plus(even[1], -FAR, odd[1]);
    to[5] = y[3];
}

LANEWISE void filter_to_points(const sfit_value *g, sfit_value *to) {
    const sfit_value even[2] = {plus(g[0], NEAR2, g[2]), plus(g[0], FAR2, g[2])};
    to[0] = AT_ZERO * g[0];
    to[1] = AT_NEAR * plus(even[0], NEAR, g[1]);
    to[2] = AT_NEAR * plus(even[0], -NEAR, g[1]);
    to[3] = AT_FAR * plus(even[1], FAR, g[1]);
    to[4] = AT_FAR * plus(even[1], -FAR, g[1]);
    to[5] = g[2];
}

LANEWISE void points_to_filter(const sfit_value *u, sfit_value *to) {
    const sfit_value sum[2] = {AT_NEAR * (u[1] + u[2]), AT_FAR * (u[3] + u[4])};
    to[0] = plus(sum[0] + sum[1], AT_ZERO, u[0]);
    to[1] = plus(AT_NEAR * NEAR * (u[1] - u[2]), AT_FAR * FAR, u[3] - u[4]);
    to[2] = plus(plus(u[5], NEAR2, sum[0]), FAR2, sum[1]);
}

/* A square of vectors in memory. */
typedef struct square {
    float *at;
    int64_t down, across;
} square;

LANEWISE square square_at(float *at, int side, int64_t spacing) {
    return (square){at, side * spacing, spacing};
}

/* Ends a transform whose rows have been done. */
LANEWISE void transform_columns(transform *along, sfit_value half[SIDE][SIDE], int from_side,
                                square to, int to_side) {
    sfit_value line[SIDE];
    sfit_value result[SIDE];
    ROLLED for (int j = 0; j < to_side; j++) {
        UNROLLED for (int i = 0; i < from_side; i++) {
            line[i] = half[i][j];
        }
        along(line, result);
        UNROLLED for (int i = 0; i < to_side; i++) {
            store_vector(to.at + i * to.down + j * to.across, result[i]);
        }
    }
}

LANEWISE void transform_square(transform *along, square from, int from_side, square to,
                               int to_side) {
    sfit_value half[SIDE][SIDE];
    sfit_value line[SIDE];
    ROLLED for (int i = 0; i < from_side; i++) {
        UNROLLED for (int j = 0; j < from_side; j++) {
            line[j] = load_vector(from.at + i * from.down + j * from.across);
        }
        along(line, half[i]);
    }
    transform_columns(along, half, from_side, to, to_side);
}

#endif
