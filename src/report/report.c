/* Making a report, and what the caller adds to it. */
#include "report/report.h"

#include "base/error.h"
#include "base/versioned.h"
#include "compile/plan.h"
#include "report/words.h"

/* Each point of the curve is a plan, which for the deepest networks takes most of a second. */
#define MANY_BLOCKS 500
#define FEW_POINTS 3

static sfit_status hold_to_card(sfit_report *report, sfit_error *error) {
    sfit_plan_options *step = &report->step;
    if (step->device != SFIT_DEVICE_CUDA) {
        report->options.for_card = false;
        return SFIT_OK;
    }
    SFIT_TRY(sfit_find_card(step->card, &report->card, error));
    /* The card's size as it is printed, rounded up, is not more than the card has. */
    uint64_t printed = 0;
    SFIT_TRY(sfit_size_parse(sfit_size_format(report->card.bytes).text, &printed, error));
    if (report->options.for_card && (step->budget > printed || step->budget == SFIT_BUDGET_NONE)) {
        report->asked_budget = step->budget;
        step->budget = report->card.bytes;
        report->plan = NULL;
    }
    return SFIT_OK;
}

static void read_plan(sfit_report *report) {
    report->info = (sfit_plan_info)SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(report->plan, &report->info);
    report->step.batch = report->info.batch;
    report->step.timesteps = report->info.timesteps;
    report->step.threads = report->info.threads;
    report->step.ranks = report->info.ranks;
}

static sfit_status plan_step(sfit_report *report, sfit_error *error) {
    sfit_plan_destroy(report->own_plan);
    report->own_plan = NULL;
    SFIT_TRY(sfit_search_plan(report, &report->step, &report->own_plan, error));
    report->plan = report->own_plan;
    read_plan(report);
    return SFIT_OK;
}

/* The caller's own memory can depend on a default, such as the batch, that only planning fills in.
 */
static sfit_status plan_first(sfit_report *report, sfit_error *error) {
    SFIT_TRY(plan_step(report, error));
    const sfit_report_options *options = &report->options;
    const bool is_stale =
        options->process_bytes &&
        options->process_bytes(options->context, &report->step) != report->step.process_bytes;
    return is_stale ? plan_step(report, error) : SFIT_OK;
}

/* One search, over a value that the caller left open, also decides which step is reported. */
static sfit_status search(sfit_report *report, const sfit_plan_options *asked, sfit_error *error) {
    const bool batch = report->options.max_batch, timesteps = report->options.max_timesteps;
    if (batch) {
        SFIT_TRY(sfit_search_largest(report, report->model, SFIT_SEARCH_BATCH,
                                     SFIT_SEARCH_MAX_BATCH, &report->max_batch, error));
    }
    if (timesteps) {
        SFIT_TRY(sfit_search_largest(report, report->model, SFIT_SEARCH_TIMESTEPS,
                                     SFIT_MAX_TIMESTEPS, &report->max_timesteps, error));
    }
    if (batch == timesteps || (batch ? asked->batch : asked->timesteps) != 0) {
        return SFIT_OK;
    }
    const int64_t largest = batch ? report->max_batch : report->max_timesteps;
    sfit_search_set(&report->step, batch ? SFIT_SEARCH_BATCH : SFIT_SEARCH_TIMESTEPS,
                    largest > 0 ? largest : 1);
    return plan_step(report, error);
}

static sfit_status fill(sfit_report *report, sfit_error *error) {
    const sfit_plan_options asked = report->step;
    SFIT_TRY(hold_to_card(report, error));
    if (report->plan) {
        read_plan(report);
    } else {
        SFIT_TRY(plan_first(report, error));
    }
    SFIT_TRY(search(report, &asked, error));
    report->times = sfit_allocate(&report->model->hooks, report->info.ops, sizeof *report->times);
    if (!report->times) {
        return SFIT_FAIL_MEMORY(error);
    }
    return report->info.fits ? SFIT_OK : sfit_remedies_find(report, error);
}

sfit_status sfit_report_create(const sfit_model *model, const sfit_plan_options *plan_options,
                               const sfit_report_options *options, sfit_report **report,
                               sfit_error *error) {
    if (!model || !report) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "sfit_report_create needs a model and a place for the report");
    }
    sfit_report *made = *report = sfit_allocate(&model->hooks, 1, sizeof *made);
    if (!made) {
        return SFIT_FAIL_MEMORY(error);
    }
    made->model = model;
    made->assumed.hooks = made->tables.hooks = &model->hooks;
    sfit_versioned_read(&made->options, sizeof made->options, options);
    sfit_versioned_read(&made->step, sizeof made->step, plan_options);
    made->step.struct_size = sizeof made->step;
    made->options.name = made->options.name ? made->options.name : "The model";
    made->plan = made->options.plan;
    sfit_past_searches past = {0};
    made->past = &past;
    const sfit_status status = fill(made, error);
    made->past = NULL;
    sfit_past_searches_free(&past);
    if (status != SFIT_OK) {
        sfit_report_destroy(made);
        *report = NULL;
    }
    return status;
}

void sfit_report_destroy(sfit_report *report) {
    if (report) {
        sfit_plan_destroy(report->own_plan);
        sfit_release(report->assumed.text);
        sfit_release(report->tables.text);
        sfit_release(report->times);
        sfit_release(report->shown);
        sfit_release(report);
    }
}

sfit_status sfit_report_complete(sfit_report *report, sfit_error *error) {
    sfit_release(report->shown);
    report->shown = NULL;
    sfit_plan_options trial = report->step;
    for (; trial.ranks > 1 && report->stage_count < SFIT_STAGES; report->stage_count++) {
        trial.zero = (sfit_zero)(SFIT_ZERO_0 + report->stage_count);
        SFIT_TRY(sfit_search_try(report, report->model, &trial,
                                 &report->stages[report->stage_count], error));
    }
    if (report->curve_points == 0) {
        size_t points = 0;
        const size_t most = report->info.blocks > MANY_BLOCKS ? FEW_POINTS : SFIT_CURVE_POINTS;
        SFIT_TRY(sfit_plan_curve(report->plan, report->curve, most, &points, error));
        report->curve_points = points;
    }
    return report->assumed.failed || report->tables.failed ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}

void sfit_report_describe(const sfit_report *report, sfit_report_info *info) {
    const sfit_report_info ours = {.plan = report->plan,
                                   .options = &report->step,
                                   .max_batch = report->max_batch,
                                   .max_timesteps = report->max_timesteps};
    sfit_versioned_write(info, &ours, sizeof ours);
}

bool sfit_report_remedy(const sfit_report *report, size_t index, sfit_remedy *remedy) {
    if (index >= report->remedy_count) {
        return false;
    }
    const sfit_planned_remedy *planned = &report->remedies[index];
    const sfit_remedy ours = {.change = planned->change,
                              .value = planned->value,
                              .setting = planned->setting.text,
                              .note = planned->note,
                              .options = &planned->step,
                              .plan = &planned->plan,
                              .changes_results = planned->changes_results};
    sfit_versioned_write(remedy, &ours, sizeof ours);
    return true;
}

sfit_status sfit_report_assume(sfit_report *report, const char *setting, const char *why,
                               sfit_error *error) {
    sfit_put(&report->assumed, "%s\t%s\n", sfit_text_safe(setting).text, sfit_text_safe(why).text);
    return report->assumed.failed ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}

sfit_status sfit_report_add_table(sfit_report *report, const char *heading, const char *rows,
                                  const char *alignment, sfit_error *error) {
    sfit_sheet *tables = &report->tables;
    const size_t before = tables->length;
    sfit_put(tables, "\n%s\n", sfit_text_safe(heading).text);
    if (!tables->failed && !sfit_put_table(tables, rows, alignment)) {
        tables->length = before;
        tables->text[before] = '\0';
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a table may have %d columns, and needs an alignment for each",
                         SFIT_TABLE_COLUMNS);
    }
    return tables->failed ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}

void sfit_report_record(void *report, size_t op, double start, double seconds) {
    (void)start;
    sfit_report *self = report;
    if (op < self->info.ops) {
        self->was_run = true;
        self->times[op].calls++;
        self->times[op].seconds += seconds;
        self->measured_seconds += seconds;
    }
}
