/* What DROPOUT and ENCODE do with their random numbers, for every back end. */
#ifndef SFIT_EQUATIONS_DRAWS_H
#define SFIT_EQUATIONS_DRAWS_H

#include "kernels/equations/random.h"
#include "kernels/op.h"

SFIT_INLINE uint64_t sfit_draw_key(const sfit_op *op) {
    return op->kind == SFIT_OP_ENCODE
               ? sfit_random_key(op->at.seed, SFIT_RANDOM_ENCODING, 0)
               : sfit_random_key(op->at.seed, SFIT_RANDOM_DROPOUT, op->dropout.layer);
}

SFIT_INLINE bool sfit_draws_each_step(const sfit_op *op) {
    return op->kind == SFIT_OP_ENCODE || op->dropout.mask_per_step;
}

SFIT_INLINE float sfit_apply_draw(bool encode, float uniform, float x, float p, float keep_scale) {
    const float spike = uniform < x ? 1.0F : 0.0F;
    const float kept = uniform >= p ? x * keep_scale : 0.0F;
    return encode ? spike : kept;
}

#endif
