/* Holding the whole process to the budget. The plan counts what can be known in advance; the rest
 * is measured, and then planned for, refused or, at the very least, reported. */
#include "base/checked.h"
#include "common/job.h"
#include "common/process.h"

#include <stdlib.h>

#define SIZE(bytes) sfit_size_format(bytes).text
/* Of the reserve, what must still be free after planning: for the code that a step runs, and for
 * each thread. */
#define LATER_BYTES (UINT64_C(4) << 20)
#define LATER_THREAD_BYTES (UINT64_C(2) << 20)
/* Measurements are rounded up to this, so that a few pages more or less seldom change a plan. */
#define GRAIN_BYTES (UINT64_C(4) << 20)

/* A GPU's budget is for the card, and a sanitizer's own memory is no part of any. */
static bool is_measured(const sfit_job *job) {
    return job->purpose == SFIT_JOB_RUN && job->device == SFIT_DEVICE_CPU && !SFIT_SANITIZED;
}

static sfit_plan_info describe(const sfit_plan *plan) {
    sfit_plan_info info = SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(plan, &info);
    return info;
}

static uint64_t excess(uint64_t bytes, uint64_t allowed) {
    return bytes > allowed ? bytes - allowed : 0;
}

static uint64_t in_grains(uint64_t bytes) {
    return (bytes + GRAIN_BYTES - 1) / GRAIN_BYTES * GRAIN_BYTES;
}

static uint64_t loader_bytes(const sfit_job *job) {
    return sfit_loader_bytes(job->model, (job->batch - 1) / job->ranks + 1, job->timesteps,
                             job->threads);
}

/* Ranks run one plan, so the one that has taken most counts. */
static sfit_status most_of_ranks(const sfit_job *job, uint64_t *bytes, sfit_error *error) {
    const size_t ranks = job->world != NULL ? (size_t)job->ranks : 1;
    uint64_t *all = calloc(ranks, sizeof *all);
    if (all == NULL) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    const sfit_status status =
        sfit_world_gather(job->world, bytes, sizeof *bytes, all, "measuring memory", error);
    for (size_t rank = 0; status == SFIT_OK && rank < ranks; rank++) {
        *bytes = sfit_max_size(*bytes, all[rank]);
    }
    free(all);
    return status;
}

static sfit_status options_for(const sfit_job *job, const sfit_plan_options *use,
                               sfit_plan_options *options, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_job_options(job, options, error));
    options->inference = use->inference;
    options->outputs = use->outputs;
    options->output_layer = use->output_layer;
    options->firing_rates = use->firing_rates;
    options->masks = use->masks;
    options->activity = use->activity;
    return SFIT_OK;
}

static sfit_status plan_once(const sfit_job *job, const sfit_plan_options *use, sfit_plan **plan,
                             sfit_error *error) {
    sfit_plan_destroy(*plan);
    *plan = NULL;
    sfit_plan_options options;
    SFIT_TOOL_TRY(options_for(job, use, &options, error));
    return sfit_plan_create(job->model, &options, plan, error);
}

/* Leaves the threads as they are if no smaller number fits. */
static sfit_status lower_threads(sfit_job *job, const sfit_plan_options *use, const sfit_plan *plan,
                                 sfit_error *error) {
    static const char *const others[] = {"zero",       "budget",     "offload", "batch",
                                         "timesteps",  "precision",  "card",    "ranks",
                                         "accumulate", "statistics", NULL};
    const sfit_report_options asking = {.struct_size = sizeof asking,
                                        .plan = plan,
                                        .fixed = others,
                                        .process_bytes = sfit_job_process_bytes,
                                        .context = job};
    sfit_plan_options options;
    SFIT_TOOL_TRY(options_for(job, use, &options, error));
    sfit_report *report = NULL;
    SFIT_TOOL_TRY(sfit_report_create(job->model, &options, &asking, &report, error));
    sfit_remedy remedy = SFIT_INIT(sfit_remedy);
    if (sfit_report_remedy(report, 0, &remedy) && remedy.plan->fits) {
        job->threads = remedy.options->threads;
        job->lowered_threads = true;
    }
    sfit_report_destroy(report);
    return SFIT_OK;
}

static sfit_status plan_to_fit(sfit_job *job, const sfit_plan_options *use, sfit_plan **plan,
                               sfit_error *error) {
    SFIT_TOOL_TRY(plan_once(job, use, plan, error));
    if (describe(*plan).fits || !job->default_threads) {
        return SFIT_OK;
    }
    const int32_t before = job->threads;
    SFIT_TOOL_TRY(lower_threads(job, use, *plan, error));
    return job->threads == before ? SFIT_OK : plan_once(job, use, plan, error);
}

/* What the process holds now beyond the plan's allowance for it. The smallest budget must also
 * cover what it took for a moment, to list the data or to plan. */
static uint64_t unforeseen_bytes(const sfit_job *job, const sfit_plan_info *plan) {
    const uint64_t to_come =
        loader_bytes(job) + LATER_THREAD_BYTES * (uint64_t)job->threads + LATER_BYTES;
    const uint64_t held = excess(sfit_process_resident_bytes() + to_come, plan->reserve_bytes);
    const bool least = job->budget == SFIT_BUDGET_MIN || sfit_process_peak_bytes() > job->budget;
    return sfit_max_size(held, least ? excess(sfit_process_peak_bytes(), plan->min_peak_bytes) : 0);
}

sfit_status sfit_job_plan(sfit_job *job, sfit_plan_options use, sfit_plan **plan,
                          sfit_error *error) {
    SFIT_TOOL_TRY(plan_to_fit(job, &use, plan, error));
    if (!is_measured(job)) {
        return SFIT_OK;
    }
    const sfit_plan_info planned = describe(*plan);
    uint64_t unforeseen = in_grains(unforeseen_bytes(job, &planned));
    SFIT_TOOL_TRY(most_of_ranks(job, &unforeseen, error));
    if (unforeseen == 0) {
        return SFIT_OK;
    }
    job->unforeseen_bytes += unforeseen;
    return plan_to_fit(job, &use, plan, error);
}

static sfit_status refuse(const sfit_job *job, uint64_t least, uint64_t unforeseen,
                          sfit_error *error) {
    static const char *const sources[] = {[SFIT_BUDGET_GIVEN] = "",
                                          [SFIT_BUDGET_AVAILABLE] = ", all that is free",
                                          [SFIT_BUDGET_CARD] = ", all that the card has"};
    sfit_error aside = {""};
    if (unforeseen > 0) {
        sfit_tool_error(&aside, ", as the process has taken %s more than memplan foresees",
                        SIZE(unforeseen));
    }
    return SFIT_TOOL_FAIL(error, SFIT_DOES_NOT_FIT,
                          "the step does not fit in %s%s%s; the smallest budget that fits is %s",
                          SIZE(job->budget), sources[job->budget_source], aside.message,
                          SIZE(least));
}

sfit_status sfit_job_check_fit(const sfit_job *job, const sfit_plan *plan, sfit_error *error) {
    const sfit_plan_info info = describe(plan);
    return info.fits ? SFIT_OK : refuse(job, info.min_peak_bytes, job->unforeseen_bytes, error);
}

sfit_status sfit_job_check_memory(sfit_job *job, const sfit_plan *plan, sfit_error *error) {
    const bool least = job->budget == SFIT_BUDGET_MIN;
    if (!is_measured(job) || (least && plan == NULL)) {
        return SFIT_OK;
    }
    uint64_t needed =
        sfit_max_size(sfit_process_peak_bytes(), sfit_process_resident_bytes() + loader_bytes(job));
    SFIT_TOOL_TRY(most_of_ranks(job, &needed, error));
    if (!least && needed > job->budget) {
        return SFIT_TOOL_FAIL(error, SFIT_DOES_NOT_FIT,
                              "the process needs %s before its first step, which is more than was "
                              "planned and more than the budget of %s; give a larger --budget",
                              SIZE(needed), SIZE(job->budget));
    }
    job->promised_bytes = least ? describe(plan).peak_bytes : job->budget;
    return SFIT_OK;
}
