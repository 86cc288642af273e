/* The blocks of a reduction, and who gets a maximum's gradient. */
#ifndef SFIT_EQUATIONS_REDUCTION_H
#define SFIT_EQUATIONS_REDUCTION_H

#include "kernels/ops/axes.h"

#include <math.h>

/* The extents of what one output comes from. Its members are counted in C, H, W order. */
typedef struct sfit_reduced_block {
    int32_t channels, rows, columns;
} sfit_reduced_block;

SFIT_INLINE sfit_reduced_block sfit_reduced_block_of(const sfit_tensor *x, const sfit_tensor *y) {
    const sfit_reduced_block block = {x->channels / y->channels, x->height / y->height,
                                      x->width / y->width};
    return block;
}

SFIT_INLINE int32_t sfit_member_at(sfit_reduced_block block, int32_t channel, int32_t row,
                                   int32_t column) {
    return (channel * block.rows + row) * block.columns + column;
}

/* What a sum, or its gradient, is divided by. */
SFIT_INLINE float sfit_reduction_divisor(sfit_reduction how, sfit_reduced_block block) {
    return how == SFIT_REDUCE_MEAN ? (float)(block.channels * block.rows * block.columns) : 1.0F;
}

/* `mark` is how many members have the value or, for FIRST_MAX, the first that has. */
typedef struct sfit_maximum {
    float value;
    int32_t mark;
} sfit_maximum;

SFIT_INLINE sfit_maximum sfit_maximum_start(sfit_reduction how) {
    const sfit_maximum none = {-INFINITY, how == SFIT_REDUCE_FIRST_MAX ? INT32_MAX : 0};
    return none;
}

/* Members may come in any order. A NaN wins, so that it shows in the loss. */
SFIT_INLINE void sfit_maximum_take(sfit_maximum *m, sfit_reduction how, float value,
                                   int32_t member) {
    const bool first = how == SFIT_REDUCE_FIRST_MAX;
    if (value > m->value || isnan(value)) {
        m->value = value;
        m->mark = first ? member : 1;
    } else if (value == m->value) {
        m->mark = first ? (int32_t)sfit_min(m->mark, member) : m->mark + 1;
    }
}

SFIT_INLINE float sfit_maximum_gradient(sfit_maximum m, sfit_reduction how, float value,
                                        int32_t member, float gradient) {
    if (how == SFIT_REDUCE_FIRST_MAX) {
        return member == m.mark ? gradient : 0.0F;
    }
    return value == m.value ? gradient / (float)m.mark : 0.0F;
}

#endif
