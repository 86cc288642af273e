/* What the remedies, the text and the JSON all read off a report. */
#include "report/report.h"

#include <stdio.h>
#include <string.h>

sfit_setting_text sfit_report_setting(const sfit_report *report, const char *name,
                                      const char *value) {
    sfit_setting_text setting;
    if (!report->options.as_flags) {
        snprintf(setting.text, sizeof setting.text, "%s=%s", name, value);
    } else if (strcmp(value, "always") == 0) { /* a switch */
        snprintf(setting.text, sizeof setting.text, "--%s", name);
    } else {
        snprintf(setting.text, sizeof setting.text, "--%s %s", name, value);
    }
    return setting;
}

const char *sfit_report_block_name(const sfit_plan *plan, const sfit_op_info *op) {
    sfit_block_info block = SFIT_INIT(sfit_block_info);
    return sfit_plan_block(plan, op->block, &block) ? block.name : "";
}

double sfit_report_block_seconds(const sfit_report *report, size_t block) {
    double seconds = 0;
    sfit_op_info op = SFIT_INIT(sfit_op_info);
    for (size_t i = 0; sfit_plan_op(report->plan, i, &op); i++) {
        seconds += op.block == block ? report->times[i].seconds : 0;
    }
    return seconds;
}

const char *sfit_report_sharded(int32_t stage) {
    static const char *const parts[SFIT_STAGES] = {"nothing", "moments", "moments, gradients",
                                                   "moments, gradients, weights"};
    return parts[stage];
}

int64_t sfit_report_idle_ranks(const sfit_plan_info *plan) {
    return plan->ranks > plan->batch ? plan->ranks - plan->batch : 0;
}

bool sfit_report_offload_is_fallback(const sfit_report *report) {
    return report->info.fits && report->info.offloaded_bytes > 0 &&
           report->step.offload == SFIT_OFFLOAD_AUTO && report->step.budget != SFIT_BUDGET_MIN;
}
