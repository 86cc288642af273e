/* What the search knows of its space. Building a schedule is the dear part of planning, so a layout
 * is first seen with two options only, and the rest are built once it has a chance of fitting. */
#ifndef SFIT_MEMPLAN_SURVEY_H
#define SFIT_MEMPLAN_SURVEY_H

#include "memplan/profile.h"
#include "memplan/search.h"

/* A layout with so many checkpoints, or layout 0 with its runs: what remains is a chain. */
typedef struct sfit_scenario {
    int32_t layout, checkpoints;
    bool has_runs;
    double replays;
    uint64_t least_bytes;
    double least_seconds; /* for the search: under the limit in hand */
} sfit_scenario;

typedef struct sfit_layout_facts {
    int64_t chunks;
    uint64_t bound;     /* no choice is looked for below this many live bytes */
    bool has_own_bound; /* and not only its family's */
    bool complete;
} sfit_layout_facts;

typedef struct sfit_survey {
    sfit_space space;
    sfit_choice choice;
    SFIT_LIST(sfit_scenario) scenarios; /* of what is complete */
    uint64_t least_bytes, least_bytes_without_runs;
    uint64_t plainest_bytes;

    sfit_layout_facts *layouts;       /* and after them, layout 0 with its runs */
    sfit_block_profile *profiles;     /* [layouts][blocks][options], each with one checkpoint */
    sfit_block_profile *run_profiles; /* [run_count][options] */
    sfit_block_profile *seen;         /* [blocks]: of the schedule in hand */
    int32_t *rounds;                  /* [run_count]: runs that do not overlap share schedules */
    int32_t round_count;

    sfit_chain_link *alone; /* a link for each block */
    sfit_chain_link *links; /* those and the runs, */
    int32_t *link_runs;     /* with the run that each is, or SFIT_NONE */
    sfit_option *table;     /* of the scenario in hand */
    sfit_outlook *ahead;
} sfit_survey;

/* `survey` must be zeroed, and be closed whatever the result. `earlier` may be NULL. */
sfit_status sfit_survey_open(sfit_survey *survey, const sfit_space *space,
                             const sfit_survey *earlier, sfit_error *error);
void sfit_survey_close(sfit_survey *survey);

/* Adds the scenarios that may fit in `limit`. */
sfit_status sfit_survey_extend(sfit_survey *survey, uint64_t limit, bool with_runs,
                               sfit_error *error);
/* Whether a scenario is among those, however it came to be known. */
bool sfit_survey_admits(const sfit_survey *survey, const sfit_scenario *scenario, uint64_t limit,
                        bool with_runs);

/* Valid until the next call. */
sfit_chain sfit_survey_chain(sfit_survey *survey, const sfit_scenario *scenario);

/* Makes `choice` one option throughout a layout. */
void sfit_survey_choose_uniform(sfit_survey *survey, int32_t layout, int32_t option);
/* Builds and analyses the schedule of `choice`. */
sfit_status sfit_survey_build(sfit_survey *survey, bool sketch, sfit_error *error);

#endif
