/* How a formula's op divides its work and its scratch. */
#ifndef SFIT_KERNELS_CPU_FORMULA_SIZES_H
#define SFIT_KERNELS_CPU_FORMULA_SIZES_H

#include "kernels/cpu/split.h"

#define SFIT_FORMULA_MOST_ROWS 64
#define SFIT_FORMULA_MOST_FLOATS 512

/* A part's planes of floats, which lie `pitch` apart: one for each register, then these. */
enum {
    SFIT_PLANE_XHAT,
    SFIT_PLANE_POOLED,
    SFIT_PLANE_MEAN_D,
    SFIT_PLANE_MEAN_D_XHAT,
    SFIT_PLANE_TOTALS /* over time: one for each input, then for each parameter */
};

typedef struct sfit_formula_layout {
    int32_t floats, pitch;
    float *planes;
    float *history; /* going back: for each step and one more, the states and the output */
} sfit_formula_layout;

sfit_formula_layout sfit_formula_layout_of(const sfit_op *op, sfit_cpu_part part);

/* Whether the op is a step that formula_step.c runs, one sample at a time. */
bool sfit_formula_runs_by_samples(const sfit_op *op);

/* Whether some parameter that learns has a value for each neuron. Copies of such gradients would
 * be large, so parts then divide a frame among them, and each takes its share of every sample. */
bool sfit_formula_divides_frames(const sfit_op *op);

/* The sums that a part adds to: FORMULA_SUMS's, and those of each parameter that learns. */
double *sfit_formula_sums_begin(const sfit_op *op, const sfit_territory *territory);
void sfit_formula_gradients_begin(const sfit_op *op, sfit_cpu_part part,
                                  double *sums[SFIT_FORMULA_PARAMETERS]);
void sfit_formula_join(const sfit_op *op, int32_t parts);

int64_t sfit_formula_scratch_bytes(const sfit_op *op, int32_t parts);
/* For any op of ops/formula.h. */
int64_t sfit_formula_work(const sfit_op *op);

#endif
