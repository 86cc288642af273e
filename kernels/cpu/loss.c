/* The losses. Parts share the terms, so a few large frames keep every thread busy. */
#include "kernels/cpu/patch.h"

#define SFIT_LOSS_FUNCTION SPECIALIZED

SPECIALIZED float read_value(const sfit_tensor *t, int64_t row, int32_t channel) {
    const int64_t element = row * t->channels + channel;
    if (t->storage == SFIT_F32) {
        return ((const float *)t->data)[element];
    }
    if (t->storage == SFIT_BITS) {
        const uint32_t word = ((const uint32_t *)t->data)[row * row_words(t) + channel / 32];
        return (float)(word >> channel % 32 & 1U) * t->scale;
    }
    return t->storage == SFIT_COUNTS ? (float)((const uint8_t *)t->data)[element] * t->scale
                                     : widen_bf16(((const uint16_t *)t->data)[element]);
}

SPECIALIZED void write_value(const sfit_tensor *t, int64_t element, float value, bool accumulate) {
    store_reals(t, element, 1, &value, accumulate);
}

#include "kernels/equations/loss.h"

/* These work on a copy of the op, which the compiler knows that no store changes. */
static void fold_window(const sfit_op *shared, sfit_cpu_part part) {
    const sfit_op op = *shared;
    for (sfit_patch_walk w = walk_begin(&op.loss.x, op.loss.x.samples, part); walk_next(&w);) {
        for (int64_t p = 0; p < w.patch.pixels; p++) {
            for (int32_t c = 0; c < w.patch.width; c++) {
                sfit_loss_fold(&op, w.frame, w.patch.pixel + p, w.patch.channel + c);
            }
        }
    }
}

static void sum_stripes(const sfit_op *shared, sfit_cpu_part part) {
    const sfit_op op = *shared;
    const int64_t stripes = sfit_loss_stripes(&op);
    if (stripes == 0) {
        return;
    }
    const sfit_range mine = sfit_share(op.loss.x.samples * stripes, 1, part);
    for (int64_t i = mine.begin; i < mine.end; i++) {
        ((double *)op.scratch.data)[i] = sfit_loss_sum_stripe(&op, i / stripes, i % stripes, 0, 1);
    }
}

void VARIANT(loss_gather)(const sfit_op *op, sfit_cpu_part part) {
    if (op->loss.reduced.data) {
        fold_window(op, part);
    }
    sum_stripes(op, part);
}

void VARIANT(loss)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_range samples = sfit_share(op->loss.x.samples, 1, part);
    for (int64_t sample = samples.begin; sample < samples.end; sample++) {
        sfit_loss_classify(op, sample);
    }
    const sfit_range rows = sfit_share(op->loss.x.samples * sfit_pixels(&op->loss.x), 1, part);
    for (int64_t row = rows.begin; op->loss.predictions.data && row < rows.end; row++) {
        sfit_loss_predict(op, row);
    }
    sum_stripes(op, part);
}

void VARIANT(join_loss)(const sfit_op *op, int32_t parts) {
    (void)parts;
    for (int64_t sample = 0; sample < op->loss.x.samples; sample++) {
        sfit_loss_join(op, sample);
    }
}

/* A reduction's derivative is the same for all steps, so they are written together. */
void VARIANT(loss_backward)(const sfit_op *shared, sfit_cpu_part part) {
    const sfit_op op = *shared;
    const int64_t passes = op.loss.over_time == SFIT_OVER_EACH ? op.loss.dx.steps : 1;
    const int64_t steps = op.loss.over_time == SFIT_OVER_EACH ? 1 : op.loss.dx.steps;
    const int64_t terms = sfit_loss_frame_terms(&op);
    const sfit_range mine = sfit_share(op.loss.dx.samples * passes * terms, 1, part);
    for (int64_t pass = mine.begin / terms; pass * terms < mine.end; pass++) {
        const int64_t sample = pass / passes;
        const int64_t first = pass % passes;
        const double factor = sfit_loss_gradient_factor(&op, sample);
        const int64_t end = sfit_min(terms, mine.end - pass * terms);
        for (int64_t term = sfit_max(0, mine.begin - pass * terms); term < end; term++) {
            sfit_loss_backward(&op, sample, term, first, steps, factor);
        }
    }
}
