/* Memory against time: the fastest plan at each of a range of budgets. */
#include "base/error.h"
#include "compile/workshop.h"

#include <math.h>

/* The plans with one amount of room. */
typedef struct contender {
    sfit_workshop shop;
    uint64_t least, most; /* arenas: of the smallest plan and of the fastest; 0 if there are none */
} contender;

static sfit_status open_contender(contender *c, const sfit_plan *plan, sfit_room room,
                                  sfit_error *error) {
    sfit_workshop *w = &c->shop;
    if (!sfit_room_matters(plan->target.costs, plan->config.precision, room)) {
        return SFIT_OK;
    }
    w->target = plan->target;
    w->target.room = room;
    w->earlier = room == plan->target.room ? plan->search : NULL;
    SFIT_TRY(sfit_target_make_parcels(&w->target, plan->row_tile_bytes, error));
    SFIT_TRY(sfit_workshop_open(w, &plan->config, error));
    SFIT_TRY(sfit_workshop_least(w, &c->least, error));
    SFIT_TRY(sfit_search_fit(w->step.search, SFIT_TOO_BIG, error));
    c->most = sfit_max_size(c->least, sfit_planner_arena(&w->step));
    return SFIT_OK;
}

/* Replaces `best` if the contender has a faster plan for the limit. Between the two ends the limit
 * is on the live bytes, which spares trying plan after plan until the gaps fit in too. */
static sfit_status contend(contender *c, const sfit_plan *plan, uint64_t limit, sfit_tradeoff *best,
                           sfit_error *error) {
    if (c->least == 0 || c->least > limit) {
        return SFIT_OK;
    }
    SFIT_TRY(limit == c->least ? sfit_search_fit(c->shop.step.search, limit, error)
                               : sfit_search_fastest(c->shop.step.search, limit, error));
    const sfit_effort effort = sfit_effort_of(&c->shop.step.compiler.executable, SFIT_NONE);
    if (effort.seconds < best->seconds) {
        const uint64_t arena = sfit_max_size(sfit_planner_arena(&c->shop.step), c->least);
        *best = (sfit_tradeoff){sfit_add(arena, plan->info.reserve_bytes), effort.seconds,
                                sfit_passes(effort.forward_work, plan->one_pass.forward_work)};
    }
    return SFIT_OK;
}

/* Budgets are spaced evenly in the logarithm; a point is kept if it buys time. */
static sfit_status trace_curve(const sfit_plan *plan, contender all[SFIT_ROOMS],
                               sfit_tradeoff *points, size_t capacity, size_t *count,
                               sfit_error *error) {
    uint64_t most = 0;
    for (sfit_room room = 0; room < SFIT_ROOMS; room++) {
        SFIT_TRY(open_contender(&all[room], plan, room, error));
        most = sfit_max_size(most, all[room].most);
    }
    const uint64_t least = all[SFIT_ROOM_NONE].least;
    sfit_tradeoff best = {.seconds = INFINITY};
    for (size_t at = 0; at < capacity; at++) {
        const double share = at ? (double)at / (double)(capacity - 1) : 0;
        const double spaced = (double)least * pow((double)most / (double)least, share);
        const uint64_t limit = share < 1 ? sfit_max_size((uint64_t)spaced, least) : SFIT_TOO_BIG;
        const double before = best.seconds;
        for (sfit_room room = 0; room < SFIT_ROOMS; room++) {
            SFIT_TRY(contend(&all[room], plan, limit, &best, error));
        }
        if (best.seconds < before) {
            while (*count > 0 && points[*count - 1].peak_bytes >= best.peak_bytes) {
                --*count;
            }
            points[(*count)++] = best;
        }
    }
    return SFIT_OK;
}

sfit_status sfit_plan_curve(const sfit_plan *plan, sfit_tradeoff *points, size_t capacity,
                            size_t *count, sfit_error *error) {
    contender all[SFIT_ROOMS] = {0};
    *count = 0;
    const sfit_status status = trace_curve(plan, all, points, capacity, count, error);
    for (size_t at = 0; at < SFIT_ROOMS; at++) {
        sfit_workshop_close(&all[at].shop);
        sfit_parcels_free(&all[at].shop.target.parcels);
    }
    return status;
}
