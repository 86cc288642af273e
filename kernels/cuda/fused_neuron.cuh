/* The folded neuron of kernels/equations/neuron.h in five instructions, for inputs of 16 bits.
 *
 * The norm or bias and the neuron's gain become one scale and one shift for each channel, and the
 * two kinds of reset become a choice between two multiply-adds. That rounds differently from the
 * shared equations, though by far less than z has been rounded. A replay must give the forward's
 * bits whichever kernel each of them takes, so the general and the fast kernels all come here. */
#ifndef SFIT_KERNELS_CUDA_FUSED_NEURON_CUH
#define SFIT_KERNELS_CUDA_FUSED_NEURON_CUH

#include "kernels/cuda/launch.cuh"

struct affine {
    float scale, shift;

    SFIT_DEVICE_FUNCTION float operator()(float x) const {
        return fmaf(x, scale, shift);
    }
};

/* From z to what a step adds to the membrane. Without a norm, beta is the bias, the mean is 0 and
 * the others are 1. */
static SFIT_DEVICE_FUNCTION affine drive_of(float gain, float mean, float inverse_deviation,
                                            float gamma, float beta) {
    const float slope = gamma * inverse_deviation;
    return {gain * slope, gain * fmaf(-mean, slope, beta)};
}

/* From h to the next step's u. */
struct fused_neuron {
    float fire_at;
    affine if_silent, if_fired;

    SFIT_DEVICE_FUNCTION bool fires(float h) const {
        return h >= fire_at;
    }

    SFIT_DEVICE_FUNCTION float leak(float h) const {
        return fires(h) ? if_fired(h) : if_silent(h);
    }
};

SFIT_INLINE fused_neuron fuse(const sfit_neuron &n) {
    const bool hard = n.hard_reset != 0.0F;
    const float rest = hard ? fmaf(n.decay, n.v_reset, n.rest) : n.rest;
    return {n.fire_at, {n.decay, n.rest}, {hard ? 0.0F : n.decay, rest - n.subtract}};
}

#endif
