/* How a sample's loss is cut up, for every back end. It is a sum of terms, and the terms are added
 * in stripes whose bounds depend on neither the threads nor the tile of samples. */
#ifndef SFIT_EQUATIONS_LOSS_TERMS_H
#define SFIT_EQUATIONS_LOSS_TERMS_H

#include "kernels/op.h"

enum {
    SFIT_LOSS_MSE_CHANNELS = 8,
    SFIT_LOSS_STRIPE_TERMS = 512,
    SFIT_LOSS_MOST_STRIPES = 256
};

/* The operand that every call of the op has a shape for. */
SFIT_INLINE const sfit_tensor *sfit_loss_shape(const sfit_op *op) {
    return op->kind == SFIT_OP_LOSS_BACKWARD ? &op->loss.dx : &op->loss.x;
}

SFIT_INLINE int32_t sfit_loss_population(const sfit_op *op) {
    return op->loss.variant.population > 1 ? op->loss.variant.population : 1;
}

/* A class is a channel, or a population of them. */
SFIT_INLINE int32_t sfit_loss_classes(const sfit_op *op) {
    const int32_t channels = sfit_loss_shape(op)->channels;
    return op->loss.variant.population > 1 ? channels / op->loss.variant.population : channels;
}

/* A term covers neighbouring classes of one pixel: all of them for a softmax. */
SFIT_INLINE int32_t sfit_loss_term_classes(const sfit_op *op) {
    return op->loss.type == SFIT_MSE ? (int32_t)SFIT_LOSS_MSE_CHANNELS : sfit_loss_classes(op);
}

SFIT_INLINE int64_t sfit_loss_pixel_terms(const sfit_op *op) {
    return op->loss.type == SFIT_MSE ? sfit_ceil_div(sfit_loss_classes(op), SFIT_LOSS_MSE_CHANNELS)
                                     : 1;
}

SFIT_INLINE int64_t sfit_loss_frame_terms(const sfit_op *op) {
    return sfit_pixels(sfit_loss_shape(op)) * sfit_loss_pixel_terms(op);
}

/* The terms that a call adds up for each sample: those of EACH in LOSS_GATHER, others in LOSS. */
SFIT_INLINE int64_t sfit_loss_summed_terms(const sfit_op *op) {
    if (op->loss.over_time == SFIT_OVER_EACH) {
        return op->kind == SFIT_OP_LOSS_GATHER ? op->loss.x.steps * sfit_loss_frame_terms(op) : 0;
    }
    return op->kind == SFIT_OP_LOSS ? sfit_loss_frame_terms(op) : 0;
}

SFIT_INLINE int64_t sfit_loss_stripes(const sfit_op *op) {
    return sfit_min(sfit_ceil_div(sfit_loss_summed_terms(op), SFIT_LOSS_STRIPE_TERMS),
                    SFIT_LOSS_MOST_STRIPES);
}

/* For LOSS_GATHER and LOSS: double [samples][stripes]. */
SFIT_INLINE int64_t sfit_loss_scratch_bytes(const sfit_op *op) {
    return op->loss.x.samples * sfit_loss_stripes(op) * (int64_t)sizeof(double);
}

#endif
