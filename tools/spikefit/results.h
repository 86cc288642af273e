/* A command's results are one JSON object, printed as it is for --json and else as text. */
#ifndef SFIT_TOOL_RESULTS_H
#define SFIT_TOOL_RESULTS_H

#include "common/flags.h"
#include "common/json.h"
#include "scores.h"

#define SFIT_JSON_STYLE (JSON_INDENT(2) | JSON_REAL_PRECISION(15))

/* An object with `loss` and, where known, `accuracy` and `mean_iou`, each after `prefix`; empty if
 * there are no samples. */
json_t *sfit_json_scores(const sfit_scores *scores, const char *prefix);

/* --json, for sfit_command.groups. */
sfit_flag_group sfit_results_flags(bool *as_json);

/* Prints `results` on standard output and releases it. NULL means that memory ran out. */
sfit_status sfit_results_print(json_t *results, bool as_json, sfit_error *error);
/* The same, but JSON is left without its end, so that more members can follow. */
sfit_status sfit_results_print_opening(json_t *results, bool as_json, sfit_error *error);

#endif
