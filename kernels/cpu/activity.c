/* Counting a layer's operations, and the penalty on firing rates. */
#include "kernels/equations/activity.h"

#include "kernels/cpu/patch.h"

/* These count a row's inputs, as if each met one weight. */
static sfit_traffic count_bits(const sfit_tensor *x, int64_t row) {
    const uint32_t *words = (const uint32_t *)x->data + row * row_words(x);
    uint64_t set = 0;
    for (int64_t word = 0; word < row_words(x); word++) {
        set += (uint64_t)__builtin_popcount(words[word]);
    }
    return (sfit_traffic){x->scale != 0 ? set : 0, sfit_is_graded(x->scale) ? set : 0};
}

SPECIALIZED sfit_traffic count_values(const sfit_tensor *x, int64_t row, sfit_storage storage) {
    const void *data = x->data;
    const float scale = x->scale;
    uint32_t met = 0;
    uint32_t graded = 0;
    for (int64_t i = row * x->channels; i < (row + 1) * x->channels; i++) {
        const float value = storage == SFIT_F32      ? ((const float *)data)[i]
                            : storage == SFIT_COUNTS ? (float)((const uint8_t *)data)[i] * scale
                                                     : widen_bf16(((const uint16_t *)data)[i]);
        met += value != 0;
        graded += sfit_is_graded(value);
    }
    return (sfit_traffic){met, graded};
}

static sfit_traffic count_row(const sfit_tensor *x, int64_t row) {
    switch (x->storage) {
    case SFIT_BITS:
        return count_bits(x, row);
    case SFIT_COUNTS:
        return count_values(x, row, SFIT_COUNTS);
    case SFIT_F32:
        return count_values(x, row, SFIT_F32);
    default:
        return count_values(x, row, SFIT_BF16);
    }
}

/* Whole numbers add up alike in any order, so the parts need no join. */
void VARIANT(activity)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_activity_args *a = &op->activity;
    const sfit_range rows = sfit_share(sfit_rows(&a->x), 1, part);
    sfit_traffic sum = {0, 0};
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const sfit_traffic inputs = count_row(&a->x, row);
        if (inputs.met > 0 && sfit_row_counts(op, row)) {
            sum.met += inputs.met * sfit_weights_met(a, row);
            sum.graded += inputs.graded;
        }
    }
    sfit_traffic *total = a->traffic.data;
    __atomic_fetch_add(&total->met, sum.met, __ATOMIC_RELAXED);
    __atomic_fetch_add(&total->graded, sum.graded, __ATOMIC_RELAXED);
}

void VARIANT(penalty)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_range layers = sfit_share(op->penalty.gradients.channels, 1, part);
    for (int64_t layer = layers.begin; layer < layers.end; layer++) {
        sfit_penalize(&op->penalty, layer);
    }
}
