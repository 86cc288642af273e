#include "memplan/survey.h"

#include "base/error.h"
#include "base/hooks.h"
#include "memplan/revolve.h"

#include <string.h>

/* An option between the first and the last may undercut both by a little, in its scratch. */
#define BOUND_SLACK 16
/* Of two equally fast choices, the one without a run wins. */
#define RUN_HANDICAP (1 + 1e-10)

static sfit_block_profile *profiles_of(const sfit_survey *s, int32_t layout, int32_t block) {
    return &s->profiles[((size_t)layout * (size_t)s->space.blocks + (size_t)block) *
                        (size_t)s->space.options];
}

static sfit_block_profile *run_profiles_of(const sfit_survey *s, int32_t run) {
    return &s->run_profiles[(size_t)run * (size_t)s->space.options];
}

sfit_status sfit_survey_build(sfit_survey *survey, bool sketch, sfit_error *error) {
    survey->choice.sketch = sketch;
    sfit_schedule_clear(survey->space.schedule);
    SFIT_TRY(survey->space.build(survey->space.context, &survey->choice, error));
    return sfit_schedule_analyse(survey->space.schedule, error);
}

void sfit_survey_choose_uniform(sfit_survey *survey, int32_t layout, int32_t option) {
    survey->choice.layout = layout;
    survey->choice.checkpoints = 1;
    for (int32_t block = 0; block < survey->space.blocks; block++) {
        survey->choice.options[block] = option;
        survey->choice.runs[block] = 0;
    }
}

/* ---- Chains -------------------------------------------------------------------------------- */

static double one_pass_over(const sfit_survey *s, sfit_chain_link link) {
    double work = 0;
    for (int32_t block = link.first; block < link.end; block++) {
        work += profiles_of(s, 0, block)->forward_work.fixed;
    }
    return work;
}

/* With `bounding` it has only the first and the last option, however many passes they take. */
static sfit_chain chain_of(sfit_survey *s, const sfit_scenario *c, bool bounding) {
    const sfit_space *space = &s->space;
    const sfit_chain chain = {.blocks = space->blocks,
                              .link_count = space->blocks + (c->has_runs ? space->run_count : 0),
                              .options = space->options,
                              .links = c->has_runs ? s->links : s->alone,
                              .table = s->table,
                              .ahead = s->ahead,
                              .hooks = space->schedule->hooks};
    sfit_option *option = s->table;
    for (int32_t link = 0; link < chain.link_count; link++) {
        const int32_t run = c->has_runs ? s->link_runs[link] : SFIT_NONE;
        const sfit_block_profile *profile = run == SFIT_NONE
                                                ? profiles_of(s, c->layout, chain.links[link].first)
                                                : run_profiles_of(s, run);
        const double most_work =
            SFIT_MOST_FORWARD_PASSES * one_pass_over(s, chain.links[link]) * (1 + 1e-9);
        const int32_t first = run == SFIT_NONE ? 0 : space->first_run_option;
        for (int32_t at = 0; at < chain.options; at++, profile++) {
            const bool allowed =
                bounding ? at == first || at == chain.options - 1
                         : at >= first &&
                               sfit_tally_total(profile->forward_work, c->replays) <= most_work;
            const uint64_t more_checkpoints =
                sfit_mul(profile->checkpoint_bytes, (uint64_t)c->checkpoints - 1);
            *option++ = (sfit_option){.kept = profile->kept,
                                      .peak = allowed ? sfit_add(profile->peak, more_checkpoints)
                                                      : SFIT_TOO_BIG,
                                      .seconds = sfit_tally_total(profile->seconds, c->replays) *
                                                 (run == SFIT_NONE ? 1 : RUN_HANDICAP)};
        }
    }
    return chain;
}

sfit_chain sfit_survey_chain(sfit_survey *survey, const sfit_scenario *scenario) {
    return chain_of(survey, scenario, false);
}

/* ---- Building ------------------------------------------------------------------------------ */

/* Layout 0 with its runs is numbered after the layouts. */
static sfit_scenario first_scenario(const sfit_survey *s, int32_t index) {
    const bool has_runs = index == s->space.layouts;
    return (sfit_scenario){.layout = has_runs ? 0 : index, .checkpoints = 1, .has_runs = has_runs};
}

static sfit_status see_layout(sfit_survey *s, int32_t layout, int32_t option, sfit_error *error) {
    sfit_survey_choose_uniform(s, layout, option);
    SFIT_TRY(sfit_survey_build(s, true, error));
    sfit_schedule_profile(s->space.schedule, s->space.blocks, profiles_of(s, layout, 0) + option,
                          (size_t)s->space.options);
    s->layouts[layout].chunks = sfit_schedule_chunks(s->space.schedule);
    if (layout == 0 && option == 0) {
        s->plainest_bytes = s->space.schedule->live_bytes;
    }
    return SFIT_OK;
}

static sfit_status see_round(sfit_survey *s, int32_t round, int32_t option, sfit_error *error) {
    const sfit_chain_link *runs = s->space.runs;
    sfit_survey_choose_uniform(s, 0, 0);
    for (int32_t at = 0; at < s->space.run_count; at++) {
        if (s->rounds[at] == round) {
            s->choice.runs[runs[at].first] = runs[at].end - runs[at].first;
            s->choice.options[runs[at].first] = option;
        }
    }
    SFIT_TRY(sfit_survey_build(s, true, error));
    sfit_schedule_profile(s->space.schedule, s->space.blocks, s->seen, 1);
    for (int32_t at = 0; at < s->space.run_count; at++) {
        if (s->rounds[at] == round) {
            run_profiles_of(s, at)[option] = s->seen[runs[at].first];
        }
    }
    return SFIT_OK;
}

/* Builds the first and the last option or, without `ends`, those between. */
static sfit_status see(sfit_survey *s, int32_t index, bool ends, sfit_error *error) {
    const bool of_runs = index == s->space.layouts;
    const int32_t first = of_runs ? s->space.first_run_option : 0;
    for (int32_t round = 0; round < (of_runs ? s->round_count : 1); round++) {
        for (int32_t option = first; option < s->space.options; option++) {
            if ((option == first || option == s->space.options - 1) == ends) {
                SFIT_TRY(of_runs ? see_round(s, round, option, error)
                                 : see_layout(s, index, option, error));
            }
        }
    }
    return SFIT_OK;
}

static sfit_status find_bound(sfit_survey *s, int32_t index, sfit_error *error) {
    sfit_layout_facts *layout = &s->layouts[index];
    SFIT_TRY(see(s, index, true, error));
    const sfit_scenario c = first_scenario(s, index);
    const sfit_chain chain = chain_of(s, &c, true);
    const uint64_t bytes = sfit_chain_least_bytes(&chain);
    const uint64_t bound = bytes - bytes / BOUND_SLACK;
    layout->bound = sfit_max_size(bound, layout->bound);
    layout->has_own_bound = true;
    return SFIT_OK;
}

/* A layout starts with the bound of the last in its family. */
static sfit_status find_first_bounds(sfit_survey *s, sfit_error *error) {
    const int32_t layouts = s->space.layouts;
    const int32_t family = s->space.family > 0 ? s->space.family : 1;
    SFIT_TRY(find_bound(s, 0, error));
    for (int32_t index = layouts - 1; index > 0; index--) {
        const int32_t last = (index + family - 1) / family * family;
        if (index < last && last < layouts) {
            s->layouts[index].bound = s->layouts[last].bound;
        } else {
            SFIT_TRY(find_bound(s, index, error));
        }
    }
    s->layouts[layouts].bound = s->space.run_count > 0 ? 0 : SFIT_TOO_BIG;
    return s->space.run_count > 0 ? find_bound(s, layouts, error) : SFIT_OK;
}

static sfit_status add_scenario(sfit_survey *s, sfit_scenario c, sfit_error *error) {
    const sfit_chain chain = chain_of(s, &c, false);
    c.least_bytes = sfit_chain_least_bytes(&chain);
    if (c.least_bytes != SFIT_TOO_BIG && !SFIT_PUSH(chain.hooks, s->scenarios, c)) {
        return SFIT_FAIL_MEMORY(error);
    }
    return SFIT_OK;
}

static sfit_status complete(sfit_survey *s, int32_t index, sfit_error *error) {
    sfit_scenario c = first_scenario(s, index);
    if (s->layouts[index].complete) {
        return SFIT_OK;
    }
    SFIT_TRY(c.has_runs ? complete(s, 0, error) : SFIT_OK);
    SFIT_TRY(see(s, index, false, error));
    const int64_t chunks = s->layouts[c.layout].chunks;
    for (; c.checkpoints == 1 || (c.checkpoints < chunks && c.checkpoints <= SFIT_MOST_CHECKPOINTS);
         c.checkpoints = sfit_next_checkpoints(c.checkpoints)) {
        c.replays = sfit_revolve_replays(chunks, c.checkpoints);
        SFIT_TRY(add_scenario(s, c, error));
    }
    s->layouts[index].complete = true;
    return SFIT_OK;
}

static sfit_status learn_more(sfit_survey *s, int32_t index, sfit_error *error) {
    return s->layouts[index].has_own_bound ? complete(s, index, error)
                                           : find_bound(s, index, error);
}

/* A run only ever saves memory, so none is wanted where everything can be kept. */
static bool admits(const sfit_survey *s, int32_t index, uint64_t limit, bool with_runs) {
    return s->layouts[index].bound <= limit &&
           (index < s->space.layouts || (with_runs && limit < s->plainest_bytes));
}

bool sfit_survey_admits(const sfit_survey *survey, const sfit_scenario *scenario, uint64_t limit,
                        bool with_runs) {
    const int32_t index = scenario->has_runs ? survey->space.layouts : scenario->layout;
    return scenario->least_bytes <= limit && admits(survey, index, limit, with_runs);
}

sfit_status sfit_survey_extend(sfit_survey *survey, uint64_t limit, bool with_runs,
                               sfit_error *error) {
    for (int32_t index = 0; index <= survey->space.layouts; index++) {
        while (!survey->layouts[index].complete && admits(survey, index, limit, with_runs)) {
            SFIT_TRY(learn_more(survey, index, error));
        }
    }
    return SFIT_OK;
}

/* Completes layouts by rising bound, until none that is left can be smaller. */
static sfit_status find_least(sfit_survey *s, bool with_runs, uint64_t *least, sfit_error *error) {
    for (*least = SFIT_TOO_BIG;;) {
        for (int32_t at = 0; at < s->scenarios.count; at++) {
            const sfit_scenario *c = &s->scenarios.at[at];
            const uint64_t bound = s->layouts[c->has_runs ? s->space.layouts : c->layout].bound;
            const uint64_t bytes = sfit_max_size(c->least_bytes, bound);
            *least = bytes < *least && (with_runs || !c->has_runs) ? bytes : *least;
        }
        int32_t next = SFIT_NONE;
        for (int32_t index = 0; index < s->space.layouts + with_runs; index++) {
            const uint64_t lowest = next == SFIT_NONE ? *least : s->layouts[next].bound;
            next = !s->layouts[index].complete && s->layouts[index].bound < lowest ? index : next;
        }
        if (next == SFIT_NONE) {
            return SFIT_OK;
        }
        SFIT_TRY(learn_more(s, next, error));
    }
}

/* ---- Setting up ---------------------------------------------------------------------------- */

static void list_links(sfit_survey *s) {
    for (int32_t block = 0, run = 0, link = 0; block < s->space.blocks; block++) {
        s->links[link] = s->alone[block] = (sfit_chain_link){block, block + 1};
        s->link_runs[link++] = SFIT_NONE;
        for (; run < s->space.run_count && s->space.runs[run].end == block + 1; run++) {
            s->links[link] = s->space.runs[run];
            s->link_runs[link++] = run;
        }
    }
}

/* Going back from the end, each round takes every run that is still free and fits in. */
static void assign_rounds(sfit_survey *s) {
    for (int32_t at = 0; at < s->space.run_count; at++) {
        s->rounds[at] = SFIT_NONE;
    }
    for (int32_t left = s->space.run_count; left > 0; s->round_count++) {
        int32_t room = s->space.blocks;
        for (int32_t at = s->space.run_count - 1; at >= 0; at--) {
            if (s->rounds[at] == SFIT_NONE && s->space.runs[at].end <= room) {
                s->rounds[at] = s->round_count;
                room = s->space.runs[at].first;
                left--;
            }
        }
    }
}

static bool allocate(sfit_survey *s) {
    const sfit_hooks *hooks = s->space.schedule->hooks;
    const size_t blocks = (size_t)s->space.blocks;
    const size_t options = (size_t)s->space.options;
    const size_t layouts = (size_t)s->space.layouts;
    const size_t runs = (size_t)s->space.run_count + 1;
    s->choice.options = sfit_allocate(hooks, blocks, sizeof *s->choice.options);
    s->choice.runs = sfit_allocate(hooks, blocks, sizeof *s->choice.runs);
    s->layouts = sfit_allocate(hooks, layouts + 1, sizeof *s->layouts);
    s->profiles = sfit_allocate(hooks, sfit_mul(blocks * options, layouts), sizeof *s->profiles);
    s->run_profiles = sfit_allocate(hooks, runs * options, sizeof *s->run_profiles);
    s->seen = sfit_allocate(hooks, blocks, sizeof *s->seen);
    s->rounds = sfit_allocate(hooks, runs, sizeof *s->rounds);
    s->alone = sfit_allocate(hooks, blocks, sizeof *s->alone);
    s->links = sfit_allocate(hooks, blocks + runs, sizeof *s->links);
    s->link_runs = sfit_allocate(hooks, blocks + runs, sizeof *s->link_runs);
    s->table = sfit_allocate(hooks, (blocks + runs) * options, sizeof *s->table);
    s->ahead = sfit_allocate(hooks, blocks + 1, sizeof *s->ahead);
    return s->choice.options && s->choice.runs && s->layouts && s->profiles && s->run_profiles &&
           s->seen && s->rounds && s->alone && s->links && s->link_runs && s->table && s->ahead;
}

static sfit_status learn_from(sfit_survey *s, const sfit_survey *earlier, sfit_error *error) {
    const size_t layouts = (size_t)s->space.layouts;
    const size_t row = (size_t)s->space.options * sizeof *s->profiles;
    memcpy(s->layouts, earlier->layouts, (layouts + 1) * sizeof *s->layouts);
    memcpy(s->profiles, earlier->profiles, layouts * (size_t)s->space.blocks * row);
    memcpy(s->run_profiles, earlier->run_profiles, (size_t)s->space.run_count * row);
    s->plainest_bytes = earlier->plainest_bytes;
    for (int32_t at = 0; at < earlier->scenarios.count; at++) {
        if (!SFIT_PUSH(s->space.schedule->hooks, s->scenarios, earlier->scenarios.at[at])) {
            return SFIT_FAIL_MEMORY(error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_survey_open(sfit_survey *survey, const sfit_space *space,
                             const sfit_survey *earlier, sfit_error *error) {
    sfit_survey *s = survey;
    s->space = *space;
    if (!allocate(s)) {
        return SFIT_FAIL_MEMORY(error);
    }
    list_links(s);
    assign_rounds(s);
    SFIT_TRY(earlier ? learn_from(s, earlier, error) : find_first_bounds(s, error));
    SFIT_TRY(find_least(s, false, &s->least_bytes_without_runs, error));
    return find_least(s, true, &s->least_bytes, error);
}

void sfit_survey_close(sfit_survey *survey) {
    void *const all[] = {survey->choice.options, survey->choice.runs, survey->scenarios.at,
                         survey->layouts,        survey->profiles,    survey->run_profiles,
                         survey->seen,           survey->rounds,      survey->alone,
                         survey->links,          survey->link_runs,   survey->table,
                         survey->ahead};
    for (size_t at = 0; at < sizeof all / sizeof *all; at++) {
        sfit_release(all[at]);
    }
}
