/* Dropout's and rate encoding's random numbers for a patch, many draws to a vector. */
#ifndef SFIT_KERNELS_CPU_DRAWS_H
#define SFIT_KERNELS_CPU_DRAWS_H

#include "kernels/cpu/patch.h"
#include "kernels/equations/draws.h"

typedef struct draw_place {
    uint64_t key;
    int64_t timestep, sample, training_step;
} draw_place;

SPECIALIZED void draw_four(draw_place at, uint32_t index, float *uniform) {
    const sfit_draw draw =
        sfit_dropout_draw(at.key, 4 * (int64_t)index, at.timestep, at.sample, at.training_step);
    uniform[0] = sfit_uniform(draw.word[0]);
    uniform[1] = sfit_uniform(draw.word[1]);
    uniform[2] = sfit_uniform(draw.word[2]);
    uniform[3] = sfit_uniform(draw.word[3]);
}

/* DROPOUT and ENCODE: turns a patch of x into one of y, at a step of the window. */
static inline void apply_draws(const sfit_op *op, int64_t sample, int64_t step,
                               const sfit_patch *patch, float *values) {
    const sfit_map_args *a = &op->map;
    const bool encode = op->kind == SFIT_OP_ENCODE;
    const draw_place at = {sfit_draw_key(op),
                           sfit_draws_each_step(op) ? op->at.first_step + step : 0,
                           op->at.first_sample + sample, op->at.training_step};
    const sfit_dropped over = encode ? SFIT_DROPS_ELEMENTS : op->dropout.over;
    const bool shared = over != SFIT_DROPS_ELEMENTS; /* by all the pixels */
    const int64_t runs = patch->width == a->y.channels && !shared ? 1 : patch->pixels;
    const int64_t length = patch->pixels / runs * patch->width;
    const float p = encode ? 0 : op->dropout.p;
    const float keep_scale = encode ? 1 : op->dropout.keep_scale;
    float draws[PATCH_FLOATS + 8];
    for (int64_t run = 0; run < runs; run++, values += length) {
        const int64_t first = (shared ? 0 : patch->pixel + run) * a->y.channels + patch->channel;
        const float *uniform = draws + first % 4;
        if (run == 0 && over == SFIT_DROPS_SAMPLES) {
            draw_four(at, 0, draws);
            fill_floats(draws, draws[0], first % 4 + length);
        } else if (run == 0 || !shared) {
            const int32_t count = (int32_t)sfit_ceil_div(first % 4 + length, 4);
            SIMD for (int32_t i = 0; i < count; i++) {
                draw_four(at, (uint32_t)(first / 4) + (uint32_t)i, draws + 4 * (int64_t)i);
            }
        }
        SIMD for (int64_t i = 0; i < length; i++) {
            values[i] = sfit_apply_draw(encode, uniform[i], values[i], p, keep_scale);
        }
    }
}

#endif
