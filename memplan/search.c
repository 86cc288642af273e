#include "memplan/search.h"

#include "base/error.h"
#include "base/hooks.h"
#include "memplan/survey.h"

#include <math.h>

struct sfit_search {
    sfit_survey survey;
    sfit_pick *picks; /* one for each block */
};

/* What came of looking for a schedule within an arena. */
typedef struct attempt {
    uint64_t live_limit, arena_bytes; /* of the last that was tried */
    double seconds;
    int32_t tries;
} attempt;

sfit_status sfit_search_create(const sfit_space *space, const sfit_search *earlier,
                               sfit_search **search, sfit_error *error) {
    sfit_search *s = sfit_allocate(space->schedule->hooks, 1, sizeof *s);
    if (!s) {
        return SFIT_FAIL_MEMORY(error);
    }
    s->picks = sfit_allocate(space->schedule->hooks, (size_t)space->blocks, sizeof *s->picks);
    const sfit_status status =
        s->picks ? sfit_survey_open(&s->survey, space, earlier ? &earlier->survey : NULL, error)
                 : SFIT_FAIL_MEMORY(error);
    if (status != SFIT_OK) {
        sfit_search_destroy(s);
        return status;
    }
    *search = s;
    return SFIT_OK;
}

void sfit_search_destroy(sfit_search *search) {
    if (search) {
        sfit_survey_close(&search->survey);
        sfit_release(search->picks);
        sfit_release(search);
    }
}

uint64_t sfit_search_host_bytes(const sfit_search *search) {
    const sfit_space *space = &search->survey.space;
    const uint64_t links = (uint64_t)space->blocks + (uint64_t)space->run_count;
    const uint64_t profiles = (uint64_t)space->layouts * (uint64_t)space->blocks + links;
    return (uint64_t)space->options *
           (profiles * sizeof(sfit_block_profile) + links * sizeof(sfit_option));
}

uint64_t sfit_search_least_bytes(const sfit_search *search) {
    return search->survey.least_bytes;
}

static int by_promise(const void *left, const void *right) {
    const sfit_scenario *a = left;
    const sfit_scenario *b = right;
    if (a->least_seconds != b->least_seconds) {
        return a->least_seconds < b->least_seconds ? -1 : 1;
    }
    if (a->has_runs != b->has_runs) {
        return a->has_runs - b->has_runs;
    }
    return a->layout != b->layout ? a->layout - b->layout : a->checkpoints - b->checkpoints;
}

static void rank_scenarios(sfit_survey *s, uint64_t limit, bool with_runs) {
    for (int32_t at = 0; at < s->scenarios.count; at++) {
        sfit_scenario *c = &s->scenarios.at[at];
        c->least_seconds = INFINITY;
        if (sfit_survey_admits(s, c, limit, with_runs)) {
            const sfit_chain chain = sfit_survey_chain(s, c);
            c->least_seconds = sfit_chain_least_seconds(&chain, limit);
        }
    }
    qsort(s->scenarios.at, (size_t)s->scenarios.count, sizeof *s->scenarios.at, by_promise);
}

static void take_picks(sfit_search *search, const sfit_scenario *c) {
    sfit_survey *s = &search->survey;
    s->choice.layout = c->layout;
    s->choice.checkpoints = c->checkpoints;
    for (int32_t block = 0; block < s->space.blocks; block++) {
        const sfit_pick pick = search->picks[block];
        const bool begins_run = c->has_runs && s->link_runs[pick.link] != SFIT_NONE &&
                                s->links[pick.link].first == block;
        s->choice.options[block] = pick.option;
        s->choice.runs[block] = begins_run ? s->links[pick.link].end - block : 0;
    }
}

/* Branch and bound: the most promising scenarios first, until none can win. */
static sfit_status choose(sfit_search *search, uint64_t limit, bool with_runs, double *best,
                          sfit_error *error) {
    sfit_survey *s = &search->survey;
    limit = limit < SFIT_TOO_BIG ? limit : SFIT_TOO_BIG - 1;
    SFIT_TRY(sfit_survey_extend(s, limit, with_runs, error));
    rank_scenarios(s, limit, with_runs);
    *best = INFINITY;
    for (int32_t at = 0; at < s->scenarios.count && s->scenarios.at[at].least_seconds < *best;
         at++) {
        const sfit_chain chain = sfit_survey_chain(s, &s->scenarios.at[at]);
        const double before = *best;
        SFIT_TRY(sfit_chain_solve(&chain, limit, best, search->picks, error));
        if (*best < before) {
            take_picks(search, &s->scenarios.at[at]);
        }
    }
    return *best < INFINITY ? SFIT_OK
                            : SFIT_FAIL(error, SFIT_INTERNAL, "the search found no schedule");
}

static sfit_status build_and_pack(sfit_search *search, sfit_error *error) {
    SFIT_TRY(sfit_survey_build(&search->survey, false, error));
    return sfit_schedule_pack(search->survey.space.schedule, error);
}

sfit_status sfit_search_plainest(sfit_search *search, sfit_error *error) {
    sfit_survey_choose_uniform(&search->survey, 0, 0);
    return build_and_pack(search, error);
}

sfit_status sfit_search_fastest(sfit_search *search, uint64_t live_limit, sfit_error *error) {
    double seconds = 0;
    SFIT_TRY(choose(search, live_limit, true, &seconds, error));
    return build_and_pack(search, error);
}

/* The spacing near `bytes` of a fixed ladder of limits, whose rungs are at most 0.2% apart. Runs
 * add so many choices that their ladder has a quarter as many rungs. */
static uint64_t rung_spacing(uint64_t bytes, bool among_runs) {
    uint64_t spacing = 1;
    while (bytes / spacing >= (among_runs ? 256 : 1024)) {
        spacing *= 2;
    }
    return spacing;
}

/* Packing loses a little, so the fastest choice whose live bytes fit may not. Stepping down one
 * ladder visits the same choices whatever the limit was: that is what keeps a higher limit from
 * giving a slower schedule. Without rungs there could be thousands of choices to step through. */
static sfit_status descend(sfit_search *search, uint64_t arena_limit, bool with_runs, attempt *a,
                           sfit_error *error) {
    const sfit_survey *s = &search->survey;
    const sfit_schedule *schedule = s->space.schedule;
    const uint64_t least = with_runs ? s->least_bytes : s->least_bytes_without_runs;
    const bool among_runs = with_runs && s->space.run_count > 0;
    uint64_t rung = sfit_round_up(arena_limit, rung_spacing(arena_limit, among_runs));
    for (a->tries = 1;; a->tries++) {
        a->live_limit = sfit_max_size(rung, least);
        SFIT_TRY(choose(search, a->live_limit, with_runs, &a->seconds, error));
        SFIT_TRY(build_and_pack(search, error));
        a->arena_bytes = schedule->arena_bytes;
        const uint64_t reached =
            schedule->live_bytes < a->live_limit ? schedule->live_bytes : a->live_limit;
        if (a->arena_bytes <= arena_limit || reached <= least) {
            return SFIT_OK;
        }
        rung = reached - 1 - (reached - 1) % rung_spacing(reached - 1, among_runs);
    }
}

sfit_status sfit_search_fit_without_runs(sfit_search *search, uint64_t arena_limit,
                                         sfit_error *error) {
    return descend(search, arena_limit, false, &(attempt){0}, error);
}

/* A choice with runs that packs badly can push the ladder past a simpler one that packs well. */
sfit_status sfit_search_fit(sfit_search *search, uint64_t arena_limit, sfit_error *error) {
    attempt with = {0};
    attempt without = {0};
    SFIT_TRY(descend(search, arena_limit, true, &with, error));
    const bool fits = with.arena_bytes <= arena_limit;
    if (search->survey.space.run_count == 0 || (fits && with.tries == 1) ||
        search->survey.least_bytes_without_runs > (fits ? arena_limit : with.arena_bytes)) {
        return SFIT_OK;
    }
    SFIT_TRY(descend(search, arena_limit, false, &without, error));
    if (fits ? without.arena_bytes <= arena_limit && without.seconds <= with.seconds
             : without.arena_bytes <= with.arena_bytes) {
        return SFIT_OK;
    }
    return sfit_search_fastest(search, with.live_limit, error);
}
