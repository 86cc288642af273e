/* The optimizer: one pass over a weight, its gradient and its moments. */
#include "kernels/cpu/variant.h"

enum {
    LANES = 16
};

static sfit_range elements_of(const sfit_op *op, sfit_cpu_part part) {
    return sfit_share(sfit_elements(&op->update.gradient), LANES, part);
}

SPECIALIZED void add_squares(double *sums, const float *values, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) {
        sums[i] += (double)values[i] * (double)values[i];
    }
}

void VARIANT(squares)(const sfit_op *op, sfit_cpu_part part) {
    const float *gradient = op->update.gradient.data;
    const sfit_range mine = elements_of(op, part);
    double lanes[LANES] = {0};
    int64_t first = mine.begin;
    for (; first + LANES <= mine.end; first += LANES) {
        add_squares(lanes, gradient + first, LANES);
    }
    add_squares(lanes, gradient + first, mine.end - first);
    double sum = 0.0;
    for (int i = 0; i < LANES; i++) {
        sum += lanes[i];
    }
    ((double *)op->scratch.data)[part.index] = sum;
}

void VARIANT(join_squares)(const sfit_op *op, int32_t parts) {
    sfit_control *control = op->update.control.data;
    for (int32_t i = 0; i < parts; i++) {
        control->squares += ((const double *)op->scratch.data)[i];
    }
}

void VARIANT(control)(const sfit_op *op, sfit_cpu_part part) {
    if (part.index == 0) {
        sfit_control_advance(op->update.control.data, &op->update.optimizer,
                             op->update.dynamic_scale, op->update.correction);
    }
}

/* The moments pass through locals, which shows the compiler which of them are absent. */
SPECIALIZED void update_range(const sfit_update_args *a, sfit_range range, int moments,
                              bool nesterov) {
    const sfit_control *control = a->control.data;
    sfit_update_rule rule =
        a->grouped ? sfit_group_rule(control, &a->optimizer, a->lr_factor) : control->rule;
    rule.nesterov = nesterov;
    const float *restrict gradient = a->gradient.data;
    float *restrict weight = a->weight.data;
    float *restrict first = a->moment[0].data;
    float *restrict second = a->moment[1].data;
    float *restrict largest = a->moment[2].data;
    int32_t finite = 1;
    for (int64_t i = range.begin; i < range.end; i++) {
        float m = moments >= 1 ? first[i] : 0.0F;
        float most = moments == 3 ? largest[i] : 0.0F;
        weight[i] = moments >= 2
                        ? sfit_adam_update(&rule, weight[i], gradient[i], &m, second + i,
                                           moments == 3 ? &most : NULL)
                        : sfit_sgd_update(&rule, weight[i], gradient[i], moments == 1 ? &m : NULL);
        finite &= sfit_is_finite(weight[i]);
        if (moments >= 1) {
            first[i] = m;
        }
        if (moments == 3) {
            largest[i] = most;
        }
    }
    if (!finite) {
        __atomic_store_n(&((sfit_control *)a->control.data)->not_finite, 1, __ATOMIC_RELAXED);
    }
}

void VARIANT(update)(const sfit_op *op, sfit_cpu_part part) {
    const sfit_update_args *a = &op->update;
    const sfit_control *control = a->control.data;
    const sfit_range mine = elements_of(op, part);
    const int moments = sfit_optimizer_moments(&a->optimizer);
    if (control->skip) {
        return;
    }
    if (moments == 3) {
        update_range(a, mine, 3, false);
    } else if (moments == 2) {
        update_range(a, mine, 2, false);
    } else if (moments == 0) {
        update_range(a, mine, 0, false);
    } else if (control->rule.nesterov) {
        update_range(a, mine, 1, true);
    } else {
        update_range(a, mine, 1, false);
    }
}
