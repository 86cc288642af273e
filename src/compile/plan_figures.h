/* What an executable costs, as a whole and block by block. */
#ifndef SFIT_COMPILE_PLAN_FIGURES_H
#define SFIT_COMPILE_PLAN_FIGURES_H

#include "compile/executable.h"

typedef struct sfit_effort {
    double seconds; /* by estimate */
    double forward_work;
    double backward_work; /* the multiply-adds of the gradients' products */
} sfit_effort;

/* Of one block, or of all with SFIT_NONE. */
sfit_effort sfit_effort_of(const sfit_executable *executable, int32_t block);
double sfit_passes(double work, double one_pass_work);

uint64_t sfit_bytes_at_peak(const sfit_executable *executable, sfit_memory_kind kind);

typedef struct sfit_block_figures {
    sfit_effort one_pass, effort; /* when nothing is recomputed, and as planned */
    uint64_t kept_bytes, peak_bytes;
} sfit_block_figures;

/* `blocks` has a zeroed entry for each. The first fills in `one_pass`, and the second the rest. */
void sfit_measure_one_pass(const sfit_executable *plainest, sfit_block_figures *blocks);
void sfit_measure_blocks(const sfit_executable *step, sfit_block_figures *blocks);

#endif
