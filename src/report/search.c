#include "base/error.h"
#include "report/report.h"

void sfit_search_set(sfit_plan_options *step, sfit_search_axis axis, int64_t value) {
    if (axis == SFIT_SEARCH_THREADS) {
        step->threads = (int32_t)value;
    } else {
        *(axis == SFIT_SEARCH_BATCH ? &step->batch : &step->timesteps) = value;
    }
}

sfit_status sfit_search_plan(const sfit_report *report, sfit_plan_options *step, sfit_plan **plan,
                             sfit_error *error) {
    if (report->options.process_bytes) {
        step->process_bytes = report->options.process_bytes(report->options.context, step);
    }
    return sfit_plan_create(report->model, step, plan, error);
}

sfit_status sfit_search_try(const sfit_report *report, sfit_plan_options *step,
                            sfit_plan_info *info, sfit_error *error) {
    sfit_plan *plan = NULL;
    SFIT_TRY(sfit_search_plan(report, step, &plan, error));
    *info = (sfit_plan_info)SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(plan, info);
    sfit_plan_destroy(plan);
    return SFIT_OK;
}

/* The step as given has been planned already, so a value that the planner refuses is one that is
 * out of its range. */
static sfit_status try_fit(const sfit_report *report, sfit_plan_options *step, bool *fits,
                           sfit_error *error) {
    sfit_plan_info info;
    const sfit_status status = sfit_search_try(report, step, &info, error);
    *fits = status == SFIT_OK && info.fits && info.forward_passes <= SFIT_SEARCH_MAX_PASSES;
    return status == SFIT_INVALID || status == SFIT_UNSUPPORTED ? SFIT_OK : status;
}

/* Gallops up from the step's own value until one fails, then bisects. */
sfit_status sfit_search_largest(const sfit_report *report, sfit_search_axis axis, int64_t limit,
                                int64_t *largest, sfit_error *error) {
    sfit_plan_options trial = report->step;
    const int64_t own[] = {[SFIT_SEARCH_BATCH] = trial.batch,
                           [SFIT_SEARCH_TIMESTEPS] = trial.timesteps,
                           [SFIT_SEARCH_THREADS] = trial.threads};
    int64_t value = own[axis];
    int64_t good = 0;
    int64_t bad = limit + 1;
    while (bad - good > 1) {
        value = value < limit ? value : limit;
        sfit_search_set(&trial, axis, value);
        bool fits = false;
        SFIT_TRY(try_fit(report, &trial, &fits, error));
        *(fits ? &good : &bad) = value;
        value = bad > limit ? 4 * good : good + (bad - good) / 2;
    }
    *largest = good;
    return SFIT_OK;
}

/* Gallops up until a number fits, then bisects. */
sfit_status sfit_search_fewest_ranks(const sfit_report *report, int32_t *fewest,
                                     sfit_error *error) {
    sfit_plan_options trial = report->step;
    int32_t bad = trial.ranks;
    int32_t good = 0;
    while (good == 0 ? bad < SFIT_SEARCH_MAX_RANKS : good - bad > 1) {
        const int32_t next = good == 0 ? 2 * bad : bad + (good - bad) / 2;
        trial.ranks = next < SFIT_SEARCH_MAX_RANKS ? next : SFIT_SEARCH_MAX_RANKS;
        bool fits = false;
        SFIT_TRY(try_fit(report, &trial, &fits, error));
        *(fits ? &good : &bad) = trial.ranks;
    }
    *fewest = good;
    return SFIT_OK;
}
