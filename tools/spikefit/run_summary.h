/* What a training run says about itself, at its start and at its end. */
#ifndef SFIT_TOOL_RUN_SUMMARY_H
#define SFIT_TOOL_RUN_SUMMARY_H

#include "loop.h"

/* For run.json: every setting, with its default filled in. NULL if memory ran out. */
json_t *sfit_run_settings(const sfit_training_loop *loop, double max_skipped);

/* All ranks call it, and the first prints. */
sfit_status sfit_run_print_outcome(const sfit_training_loop *loop, bool as_json, sfit_error *error);

#endif
