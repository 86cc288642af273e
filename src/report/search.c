#include "base/error.h"
#include "compile/plan.h"
#include "report/report.h"

#include <math.h>

void sfit_search_set(sfit_plan_options *step, sfit_search_axis axis, int64_t value) {
    if (axis == SFIT_SEARCH_THREADS || axis == SFIT_SEARCH_RANKS) {
        *(axis == SFIT_SEARCH_THREADS ? &step->threads : &step->ranks) = (int32_t)value;
    } else {
        *(axis == SFIT_SEARCH_BATCH ? &step->batch : &step->timesteps) = value;
    }
}

static sfit_plan_options *up_to_date(const sfit_report *report, sfit_plan_options *step) {
    if (report->options.process_bytes) {
        step->process_bytes = report->options.process_bytes(report->options.context, step);
    }
    return step;
}

/* A remedy that changes the model plans a copy of it. */
static sfit_plan_tuning tuning_for(const sfit_report *report, const sfit_model *model) {
    return (sfit_plan_tuning){.past = model == report->model ? report->past : NULL};
}

sfit_status sfit_search_plan(const sfit_report *report, sfit_plan_options *step, sfit_plan **plan,
                             sfit_error *error) {
    const sfit_plan_tuning tuning = tuning_for(report, report->model);
    return sfit_plan_create_tuned(report->model, up_to_date(report, step), &tuning, plan, error);
}

sfit_status sfit_search_try(const sfit_report *report, const sfit_model *model,
                            sfit_plan_options *step, sfit_plan_info *info, sfit_error *error) {
    sfit_plan *plan = NULL;
    const sfit_plan_tuning tuning = tuning_for(report, model);
    SFIT_TRY(sfit_plan_create_tuned(model, up_to_date(report, step), &tuning, &plan, error));
    *info = (sfit_plan_info)SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(plan, info);
    sfit_plan_destroy(plan);
    return SFIT_OK;
}

/* A value, and the least memory that the step takes with it; 0 if that is not known. */
typedef struct probe {
    int64_t value;
    uint64_t bytes;
} probe;

/* Closes in on the budget from both sides. */
typedef struct bracket {
    const sfit_report *report;
    const sfit_model *model;
    sfit_search_axis axis;
    probe good, bad;
} bracket;

/* The step as given has been planned already, so a value that the planner refuses is one that is
 * out of its range. */
static sfit_status try_value(bracket *b, int64_t value, sfit_error *error) {
    sfit_plan_options step = b->report->step;
    sfit_search_set(&step, b->axis, value);
    const sfit_plan_tuning tuning = tuning_for(b->report, b->model);
    uint64_t bytes = 0;
    const sfit_status status =
        sfit_plan_floor(b->model, up_to_date(b->report, &step), &tuning, &bytes, error);
    const bool fits = status == SFIT_OK && (step.budget <= SFIT_BUDGET_MIN || bytes <= step.budget);
    *(fits ? &b->good : &b->bad) = (probe){value, status == SFIT_OK ? bytes : 0};
    return status == SFIT_INVALID || status == SFIT_UNSUPPORTED ? SFIT_OK : status;
}

/* Memory is nearly linear in the batch, and in one over the ranks. */
static double interpolate(const bracket *b) {
    const double power = b->axis == SFIT_SEARCH_RANKS ? -1 : 1;
    const double good = pow((double)b->good.value, power);
    const double share = ((double)b->report->step.budget - (double)b->good.bytes) /
                         ((double)b->bad.bytes - (double)b->good.bytes);
    return pow(good + share * (pow((double)b->bad.value, power) - good), power);
}

/* With no value that fits yet, memory is taken to be in proportion; failing that, 1 is tried. */
static int64_t guess(const bracket *b, bool trusted) {
    const double budget = (double)b->report->step.budget;
    if (b->good.value == 0) {
        const bool known = trusted && b->bad.bytes > 0;
        return known ? (int64_t)((double)b->bad.value * budget / (double)b->bad.bytes) : 1;
    }
    const bool known = trusted && b->bad.bytes > b->good.bytes && budget > SFIT_BUDGET_MIN;
    return known ? llround(interpolate(b)) : (b->good.value + b->bad.value) / 2;
}

/* Each try plans the step, so a good guess is worth more than halving. After two guesses that did
 * not halve the bracket, it is halved. */
static sfit_status close_in(bracket *b, sfit_error *error) {
    for (int misses = 0; llabs(b->bad.value - b->good.value) > 1;) {
        const int64_t low = sfit_min(b->good.value, b->bad.value);
        const int64_t high = sfit_max(b->good.value, b->bad.value);
        SFIT_TRY(try_value(b, sfit_min(sfit_max(guess(b, misses < 2), low + 1), high - 1), error));
        const bool halved = llabs(b->bad.value - b->good.value) <= (high - low + 1) / 2;
        misses = halved ? 0 : misses + 1;
    }
    return SFIT_OK;
}

/* Gallops up from the step's own value until one fails. */
sfit_status sfit_search_largest(const sfit_report *report, const sfit_model *model,
                                sfit_search_axis axis, int64_t limit, int64_t *largest,
                                sfit_error *error) {
    const int64_t own[] = {[SFIT_SEARCH_BATCH] = report->step.batch,
                           [SFIT_SEARCH_TIMESTEPS] = report->step.timesteps,
                           [SFIT_SEARCH_THREADS] = report->step.threads};
    bracket b = {report, model, axis, .bad = {limit + 1, 0}};
    if (!report->info.fits) {
        b.bad = (probe){own[axis], report->info.min_peak_bytes};
    } else {
        b.good = (probe){own[axis], report->info.min_peak_bytes};
        while (b.bad.value > limit && b.good.value < limit) {
            SFIT_TRY(try_value(&b, sfit_min(4 * b.good.value, limit), error));
        }
    }
    SFIT_TRY(close_in(&b, error));
    *largest = b.good.value;
    return SFIT_OK;
}

/* Guesses that memory goes as one over the ranks, and then gallops up until a number fits. */
sfit_status sfit_search_fewest_ranks(const sfit_report *report, int32_t *fewest,
                                     sfit_error *error) {
    bracket b = {report, report->model, SFIT_SEARCH_RANKS,
                 .bad = {report->step.ranks, report->info.min_peak_bytes}};
    for (int tries = 0; b.good.value == 0 && b.bad.value < SFIT_SEARCH_MAX_RANKS; tries++) {
        const double factor = tries < 2 ? (double)b.bad.bytes / (double)report->step.budget : 16;
        const double next = fmin(floor((double)b.bad.value * factor) + 1, SFIT_SEARCH_MAX_RANKS);
        SFIT_TRY(try_value(&b, sfit_max((int64_t)next, b.bad.value + 1), error));
    }
    SFIT_TRY(b.good.value ? close_in(&b, error) : SFIT_OK);
    *fewest = (int32_t)b.good.value;
    return SFIT_OK;
}
