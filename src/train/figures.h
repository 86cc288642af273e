/* Counts over many batches. Each rank counts its own samples, and finishing adds them up. */
#ifndef SFIT_TRAIN_FIGURES_H
#define SFIT_TRAIN_FIGURES_H

#include "train/net.h"

/* Fails unless the figures are NULL, or are this net's and still take batches. */
sfit_status sfit_figures_check(const sfit_figures *figures, const sfit_net *net, sfit_error *error);
/* `result` is the outcome's. */
void sfit_figures_add(sfit_figures *figures, const sfit_outcome *outcome,
                      const sfit_result *result);

#endif
