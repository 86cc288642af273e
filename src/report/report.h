/* Everything that there is to say about a planned step. text.c and json.c only show it. */
#ifndef SFIT_REPORT_REPORT_H
#define SFIT_REPORT_REPORT_H

#include "graph/graph.h"
#include "report/sheet.h"

#define SFIT_CURVE_POINTS 8
#define SFIT_STAGES 4
#define SFIT_MOST_REMEDIES 12

/* A plan that recomputes more than this is not offered as fitting. */
#define SFIT_SEARCH_MAX_PASSES 8
#define SFIT_SEARCH_MAX_BATCH (INT64_C(1) << 24)
#define SFIT_SEARCH_MAX_RANKS 4096

typedef struct sfit_setting_text {
    char text[96];
} sfit_setting_text;

typedef struct sfit_planned_remedy {
    const char *change;
    char value[64], note[256];
    sfit_setting_text setting;
    sfit_plan_options step;
    sfit_plan_info plan;
    bool changes_results;
} sfit_planned_remedy;

typedef struct sfit_op_time {
    int64_t calls;
    double seconds;
} sfit_op_time;

struct sfit_report {
    const sfit_model *model;
    sfit_report_options options;
    sfit_plan_options step; /* with its defaults filled in */
    sfit_card_info card;    /* without a name on a CPU */
    uint64_t asked_budget;  /* if it was more than the card has; otherwise 0 */
    const sfit_plan *plan;
    sfit_plan *own_plan; /* NULL if the plan is the caller's */
    sfit_plan_info info;
    struct sfit_past_searches *past; /* of `model`, while the report is being made; then NULL */
    int64_t max_batch, max_timesteps;
    size_t remedy_count;
    sfit_planned_remedy remedies[SFIT_MOST_REMEDIES];

    /* From sfit_report_complete. One rank has nothing to share, and so no stages. */
    size_t curve_points, stage_count;
    sfit_tradeoff curve[SFIT_CURVE_POINTS];
    sfit_plan_info stages[SFIT_STAGES];

    /* From the caller. */
    sfit_sheet assumed; /* a line for each: the setting, a tab, and why */
    sfit_sheet tables;
    bool was_run;
    sfit_op_time *times; /* by sfit_plan_op's index */
    double measured_seconds;

    char *shown; /* the text or JSON that was last given out */
};

/* Readies the report to be shown, and releases what was shown before. */
sfit_status sfit_report_complete(sfit_report *report, sfit_error *error);

/* facts.c */

/* An option with its value, as a flag or as a key, whichever the caller uses. */
sfit_setting_text sfit_report_setting(const sfit_report *report, const char *name,
                                      const char *value);
/* The name of the block that an op belongs to; "" if it belongs to none. */
const char *sfit_report_block_name(const sfit_plan *plan, const sfit_op_info *op);
/* The seconds that a block's ops were measured to take. */
double sfit_report_block_seconds(const sfit_report *report, size_t block);
/* What the ranks share out at a stage. */
const char *sfit_report_sharded(int32_t stage);
/* The ranks that get no sample of a whole batch. */
int64_t sfit_report_idle_ranks(const sfit_plan_info *plan);
/* Whether the planner fell back on offloading, and so took a small plan though the budget may
 * have room for more. */
bool sfit_report_offload_is_fallback(const sfit_report *report);

/* budget.c. NULL names the default card. */
sfit_status sfit_find_card(const char *name, sfit_card_info *card, sfit_error *error);

/* remedies.c */
sfit_status sfit_remedies_find(sfit_report *report, sfit_error *error);

/* search.c: questions that are answered by planning the report's step again with other numbers. */

typedef enum sfit_search_axis {
    SFIT_SEARCH_BATCH,
    SFIT_SEARCH_TIMESTEPS,
    SFIT_SEARCH_THREADS,
    SFIT_SEARCH_RANKS
} sfit_search_axis;

void sfit_search_set(sfit_plan_options *step, sfit_search_axis axis, int64_t value);
/* These two first bring the step's `process_bytes` up to date. The second keeps only figures, and
 * takes the report's model or one that a remedy has changed. */
sfit_status sfit_search_plan(const sfit_report *report, sfit_plan_options *step, sfit_plan **plan,
                             sfit_error *error);
sfit_status sfit_search_try(const sfit_report *report, const sfit_model *model,
                            sfit_plan_options *step, sfit_plan_info *info, sfit_error *error);
/* A value up to `limit` that fits while the next does not; 0 if 1 does not fit. */
sfit_status sfit_search_largest(const sfit_report *report, const sfit_model *model,
                                sfit_search_axis axis, int64_t limit, int64_t *largest,
                                sfit_error *error);
/* A number of ranks, over the step's and up to SFIT_SEARCH_MAX_RANKS, that fits while one fewer
 * does not; 0 if none was found. */
sfit_status sfit_search_fewest_ranks(const sfit_report *report, int32_t *fewest, sfit_error *error);

#endif
