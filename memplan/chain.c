/* Dynamic programming over the Pareto frontier of (bytes kept so far, seconds so far). */
#include "memplan/chain.h"

#include "base/error.h"
#include "base/hooks.h"

#include <math.h>
#include <string.h>

/* A long chain's frontiers are smaller, by the square of its length. That bounds the time, and
 * loses little: each of so many blocks makes only a fine difference. */
#define ALL_POINTS (1 << 26)
#define FEWEST_POINTS 32

typedef struct point {
    uint64_t kept;
    double seconds;
    int32_t parent;
    int32_t entry; /* of the table, that leads here from the parent */
} point;

typedef struct solver {
    const sfit_chain *chain;
    uint64_t limit;
    double to_beat;
    SFIT_LIST(point) points; /* the frontier before each block: kept rising, seconds falling */
    int32_t *starts;         /* [blocks + 2]: where each of those begins */
    point *next, *merged;    /* the frontier being built, and room to merge into */
    int32_t next_count, most_points;
} solver;

static const sfit_option *options_of(const sfit_chain *chain, int32_t link) {
    return &chain->table[(size_t)link * (size_t)chain->options];
}

static uint64_t bytes_with(const sfit_option *option, uint64_t later_blocks) {
    const uint64_t later = sfit_add(option->kept, later_blocks);
    return sfit_max_size(later, option->peak);
}

static void look_over(const sfit_chain *chain, int32_t link, uint64_t limit) {
    const sfit_outlook later = chain->ahead[chain->links[link].end];
    sfit_outlook *here = &chain->ahead[chain->links[link].first];
    for (int32_t at = 0; at < chain->options; at++) {
        const sfit_option *option = &options_of(chain, link)[at];
        const uint64_t bytes = bytes_with(option, later.least_bytes);
        here->least_bytes = sfit_min_size(bytes, here->least_bytes);
        if (bytes <= limit && option->seconds + later.least_seconds < here->least_seconds) {
            here->least_seconds = option->seconds + later.least_seconds;
            here->ample_bytes = bytes_with(option, later.ample_bytes);
        }
    }
}

/* Fills in `ahead`, and returns its first. */
static sfit_outlook look_ahead(const sfit_chain *chain, uint64_t limit) {
    for (int32_t block = 0; block < chain->blocks; block++) {
        chain->ahead[block] = (sfit_outlook){SFIT_TOO_BIG, SFIT_TOO_BIG, INFINITY};
    }
    chain->ahead[chain->blocks] = (sfit_outlook){0};
    for (int32_t link = chain->link_count - 1; link >= 0; link--) {
        look_over(chain, link, limit);
    }
    return chain->ahead[0];
}

uint64_t sfit_chain_least_bytes(const sfit_chain *chain) {
    return look_ahead(chain, 0).least_bytes;
}

double sfit_chain_least_seconds(const sfit_chain *chain, uint64_t limit) {
    return look_ahead(chain, limit).least_seconds;
}

/* Points must arrive by rising `kept`. */
static void add_if_undominated(point *frontier, int32_t *count, point p) {
    if (*count > 0 && p.seconds >= frontier[*count - 1].seconds) {
        return;
    }
    *count -= *count > 0 && p.kept == frontier[*count - 1].kept;
    frontier[(*count)++] = p;
}

static int32_t thin(point *frontier, int32_t count, int32_t most) {
    if (count <= most) {
        return count;
    }
    for (int64_t at = 0; at < most; at++) {
        frontier[at] = frontier[at * (count - 1) / (most - 1)];
    }
    return most;
}

/* Merges into `next` the points before a link, each continued with one of its options. */
static void merge_option(solver *s, int32_t link, int32_t index) {
    const sfit_option *option = &options_of(s->chain, link)[index];
    const int32_t *start = &s->starts[s->chain->links[link].first];
    const sfit_outlook *later = &s->chain->ahead[s->chain->links[link].end];
    const uint64_t needs = bytes_with(option, later->least_bytes);
    /* Keeping less than this helps no later block, so such points differ in time alone. */
    const uint64_t plenty = later->ample_bytes < s->limit ? s->limit - later->ample_bytes : 0;
    int32_t count = 0;
    int32_t old = 0;
    for (int32_t at = start[0]; at < start[1]; at++) {
        const point *from = &s->points.at[at];
        if (sfit_add(from->kept, needs) > s->limit) {
            break;
        }
        point p = {from->kept + option->kept, from->seconds + option->seconds, at,
                   link * s->chain->options + index};
        p.kept = sfit_max_size(p.kept, plenty);
        for (; old < s->next_count && s->next[old].kept <= p.kept; old++) {
            add_if_undominated(s->merged, &count, s->next[old]);
        }
        if (p.seconds + later->least_seconds < s->to_beat) {
            add_if_undominated(s->merged, &count, p);
        }
    }
    for (; old < s->next_count; old++) {
        add_if_undominated(s->merged, &count, s->next[old]);
    }
    s->next_count = thin(s->merged, count, s->most_points);
    memcpy(s->next, s->merged, (size_t)s->next_count * sizeof *s->next);
}

/* Whether an option fits, and no other of its link is as good in every way. */
static bool is_worth_trying(const solver *s, int32_t link, int32_t index) {
    const sfit_option *all = options_of(s->chain, link);
    const uint64_t later = s->chain->ahead[s->chain->links[link].end].least_bytes;
    const uint64_t needs = bytes_with(&all[index], later);
    for (int32_t at = 0; needs <= s->limit && at < s->chain->options; at++) {
        const bool sooner = all[at].seconds < all[index].seconds ||
                            (all[at].seconds == all[index].seconds && at < index);
        if (sooner && all[at].kept <= all[index].kept && bytes_with(&all[at], later) <= needs) {
            return false;
        }
    }
    return needs <= s->limit;
}

/* Leaves `next` as the frontier after the last block, empty if nothing is fast enough. */
static bool build_frontiers(solver *s) {
    const sfit_chain *chain = s->chain;
    s->next[0] = (point){0};
    s->next_count = 1;
    for (int32_t block = 0, link = 0; block < chain->blocks; block++) {
        for (int32_t at = 0; at < s->next_count; at++) {
            if (!SFIT_PUSH(chain->hooks, s->points, s->next[at])) {
                return false;
            }
        }
        s->starts[block + 1] = s->points.count;
        s->next_count = 0;
        for (; link < chain->link_count && chain->links[link].end == block + 1; link++) {
            for (int32_t option = 0; option < chain->options; option++) {
                if (is_worth_trying(s, link, option)) {
                    merge_option(s, link, option);
                }
            }
        }
    }
    return true;
}

static bool solve(solver *s, double *seconds, sfit_pick *picks) {
    const sfit_chain *chain = s->chain;
    look_ahead(chain, s->limit);
    if (!build_frontiers(s)) {
        return false;
    }
    if (s->next_count > 0) {
        const point *p = &s->next[s->next_count - 1];
        *seconds = p->seconds;
        for (int32_t block = chain->blocks - 1; block >= 0; block--) {
            picks[block] = (sfit_pick){p->entry / chain->options, p->entry % chain->options};
            p = chain->links[picks[block].link].first == block ? &s->points.at[p->parent] : p;
        }
    }
    return true;
}

sfit_status sfit_chain_solve(const sfit_chain *chain, uint64_t limit, double *seconds,
                             sfit_pick *picks, sfit_error *error) {
    const int32_t share = FEWEST_POINTS + ALL_POINTS / chain->blocks / chain->blocks;
    const int32_t most = share < SFIT_CHAIN_FRONTIER ? share : SFIT_CHAIN_FRONTIER;
    solver s = {.chain = chain,
                .most_points = most,
                .limit = limit < SFIT_TOO_BIG ? limit : SFIT_TOO_BIG - 1,
                .to_beat = *seconds,
                .starts = sfit_allocate(chain->hooks, (size_t)chain->blocks + 2, sizeof *s.starts),
                .next = sfit_allocate(chain->hooks, (size_t)most, sizeof *s.next),
                .merged = sfit_allocate(chain->hooks, (size_t)most, 2 * sizeof *s.merged)};
    const bool done = s.starts && s.next && s.merged && solve(&s, seconds, picks);
    sfit_release(s.starts);
    sfit_release(s.next);
    sfit_release(s.merged);
    sfit_release(s.points.at);
    return done ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
