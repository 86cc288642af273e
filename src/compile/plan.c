/* Making one plan: the search, the check, and its figures. */
#include "compile/plan.h"

#include "base/error.h"
#include "base/hooks.h"

#include <math.h>

#define ROW_TILE_BYTES (UINT64_C(32) << 20U)
#define ROOMY_ROW_TILE_BYTES (UINT64_C(1) << 30U)
/* An estimate: a quarter of a context's memory is the libraries' handles, our kernels and graphs.
 */
#define SHARE_OF_CONTEXT 4

/* Everything that lives only while planning. */
typedef struct workshop {
    sfit_target target;
    sfit_planner step, validation;
} workshop;

static sfit_status open_planner(sfit_planner *planner, const sfit_target *target, bool training,
                                sfit_error *error) {
    SFIT_TRY(sfit_compiler_open(&planner->compiler, target, training, error));
    return sfit_search_create(&planner->compiler.space, &planner->search, error);
}

static void close_planner(sfit_planner *planner) {
    sfit_search_destroy(planner->search);
    sfit_compiler_close(&planner->compiler);
}

static sfit_status make_parcels(const sfit_plan *plan, sfit_target *target, sfit_error *error) {
    const uint64_t usual = target->roomy ? ROOMY_ROW_TILE_BYTES : ROW_TILE_BYTES;
    target->parcels = (sfit_parcels){0};
    return sfit_parcels_make(target->model, target->ranks,
                             plan->row_tile_bytes ? plan->row_tile_bytes : usual, &target->parcels,
                             error);
}

/* `w` must be zeroed but for its target, and be closed whatever the result. */
static sfit_status open_workshop(workshop *w, const sfit_plan *plan, sfit_error *error) {
    SFIT_TRY(w->target.costs->open(&plan->config, &w->target.cost_state, error));
    SFIT_TRY(open_planner(&w->step, &w->target, w->target.trains, error));
    return w->target.trains ? open_planner(&w->validation, &w->target, false, error) : SFIT_OK;
}

static void close_workshop(workshop *w) {
    close_planner(&w->step);
    close_planner(&w->validation);
    if (w->target.cost_state) {
        w->target.costs->close(w->target.cost_state);
    }
}

sfit_effort sfit_effort_of(const sfit_executable *executable, int32_t block) {
    const sfit_schedule *schedule = &executable->schedule;
    sfit_effort effort = {0};
    for (int32_t op = 0; op < schedule->ops.count; op++) {
        if (block == SFIT_NONE || executable->calls.at[op].block == block) {
            const double calls = sfit_op_calls(schedule, op).total;
            effort.seconds += calls * schedule->ops.at[op].seconds;
            effort.forward_work += calls * schedule->ops.at[op].forward_work;
        }
    }
    return effort;
}

/* Rounded, so that a plan that recomputes nothing reports exactly 1. */
double sfit_forward_passes(double work, double one_pass_work) {
    return one_pass_work > 0 ? round(work / one_pass_work * 1e6) / 1e6 : 1;
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static uint64_t arena_of(const sfit_planner *planner) {
    return planner->compiler.executable.schedule.arena_bytes;
}

static uint64_t host_reserve_bytes(const sfit_plan *plan) {
    const sfit_cost_model *costs = plan->target.costs;
    return sfit_add(plan->process_bytes,
                    costs->host_bytes + (plan->target.ranks > 1 ? costs->link_host_bytes : 0));
}

static uint64_t reserve_bytes(const sfit_plan *plan) {
    const sfit_cost_model *costs = plan->target.costs;
    if (costs->on_host) {
        return host_reserve_bytes(plan);
    }
    const uint64_t own = costs->context_bytes / (plan->shares_context ? SHARE_OF_CONTEXT : 1);
    return own + (plan->target.ranks > 1 ? costs->link_context_bytes : 0);
}

static uint64_t peak_with(const sfit_plan *plan, uint64_t arena_bytes) {
    return sfit_add(larger(arena_bytes, plan->least_arena_bytes), reserve_bytes(plan));
}

static sfit_status find_least(workshop *w, uint64_t *arena_bytes, sfit_error *error) {
    if (w->validation.search) {
        SFIT_TRY(sfit_search_fit(w->validation.search, 0, error));
    }
    SFIT_TRY(sfit_search_fit(w->step.search, 0, error));
    *arena_bytes = larger(arena_of(&w->step), arena_of(&w->validation));
    return SFIT_OK;
}

/* Looks at the two ends of the range: the smallest plan, and the one that keeps everything. */
static sfit_status find_extremes(sfit_plan *plan, workshop *w, sfit_error *error) {
    SFIT_TRY(find_least(w, &plan->least_arena_bytes, error));
    plan->info.min_peak_bytes = peak_with(plan, 0);

    SFIT_TRY(sfit_search_plainest(w->step.search, error));
    const sfit_executable *plainest = &w->step.compiler.executable;
    const sfit_effort effort = sfit_effort_of(plainest, SFIT_NONE);
    plan->info.keep_peak_bytes = peak_with(plan, arena_of(&w->step));
    plan->info.keep_seconds = effort.seconds;
    plan->one_pass_work = effort.forward_work;
    plan->block_pass_work = sfit_allocate(plan->config.hooks, (size_t)plainest->blocks.count,
                                          sizeof *plan->block_pass_work);
    if (!plan->block_pass_work) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (int32_t block = 0; block < plainest->blocks.count; block++) {
        plan->block_pass_work[block] = sfit_effort_of(plainest, block).forward_work;
    }
    return SFIT_OK;
}

static sfit_status take_executable(sfit_planner *planner, sfit_executable *executable,
                                   sfit_error *error) {
    *executable = planner->compiler.executable;
    planner->compiler.executable = (sfit_executable){0};
    return sfit_schedule_check(&executable->schedule, error);
}

static uint64_t exchanged_bytes(const sfit_executable *step) {
    double bytes = 0;
    for (int32_t op = 0; op < step->calls.count; op++) {
        const sfit_call *call = &step->calls.at[op];
        bytes += sfit_op_calls(&step->schedule, op).total *
                 (double)sfit_exchanged_bytes(call->exchange.kind, &call->op.map.x);
    }
    return bytes < (double)SFIT_TOO_BIG ? (uint64_t)round(bytes) : SFIT_TOO_BIG;
}

/* Of a step that updates, on samples of one length, unobserved. */
static void count_traffic(const sfit_executable *step, sfit_plan_info *info) {
    for (int32_t op = 0; op < step->calls.count; op++) {
        const sfit_call *call = &step->calls.at[op];
        if (call->occasion == SFIT_ALWAYS || call->occasion == SFIT_ON_UPDATE) {
            const double calls = sfit_op_calls(&step->schedule, op).total;
            info->launches += calls * call->launches;
            info->moved_bytes += calls * call->moved_bytes;
            info->extra_bytes += calls * call->extra_bytes;
        }
    }
}

static void summarise(sfit_plan *plan) {
    const sfit_schedule *schedule = &plan->step.schedule;
    const sfit_cost_model *costs = plan->target.costs;
    const sfit_effort effort = sfit_effort_of(&plan->step, SFIT_NONE);
    sfit_plan_info *info = &plan->info;
    info->rank_batch = plan->target.batch;
    info->ranks = plan->target.ranks;
    info->zero_stage = plan->target.zero_stage;
    info->offloaded_bytes = plan->step.pinned_bytes;
    info->exchanged_bytes = exchanged_bytes(&plan->step);
    count_traffic(&plan->step, info);
    info->timesteps = info->chunk_steps = plan->target.timesteps;
    info->threads = plan->config.threads;
    info->reserve_bytes = reserve_bytes(plan);
    info->arena_bytes = larger(schedule->arena_bytes, plan->validation.schedule.arena_bytes);
    info->live_bytes = schedule->live_bytes;
    info->peak_bytes = sfit_add(info->arena_bytes, info->reserve_bytes);
    info->host_peak_bytes = sfit_add(host_reserve_bytes(plan), info->offloaded_bytes);
    /* A device outside host memory is fed from pinned copies of its batch buffers. */
    info->host_peak_bytes = sfit_add(
        info->host_peak_bytes,
        costs->on_host ? info->arena_bytes : sfit_plan_kind_bytes(plan, SFIT_MEMORY_BATCH));
    info->forward_passes = sfit_forward_passes(effort.forward_work, plan->one_pass_work);
    info->seconds = effort.seconds;
    info->blocks = (size_t)plan->step.blocks.count;
    info->ops = (size_t)schedule->ops.count;
    info->buffers = (size_t)schedule->buffers.count;
    info->peak_op = (size_t)schedule->peak_op;
    info->output = sfit_frame_shape(sfit_export_frame(&plan->target, 0));
    for (int32_t at = 0; at < schedule->loops.count; at++) {
        if (schedule->loops.at[at].axis == SFIT_AXIS_TIME) {
            info->chunk_steps = schedule->loops.at[at].tile;
            info->checkpoints = schedule->loops.at[at].slots;
        }
    }
}

static sfit_status choose(sfit_plan *plan, workshop *w, const sfit_plan_tuning *tuning,
                          bool smallest, sfit_error *error) {
    SFIT_TRY(open_workshop(w, plan, error));
    SFIT_TRY(find_extremes(plan, w, error));
    const uint64_t least = plan->info.min_peak_bytes;
    plan->budget = plan->budget == SFIT_BUDGET_MIN ? least : plan->budget;
    plan->info.fits = plan->budget == SFIT_BUDGET_NONE || plan->budget >= least;
    const uint64_t budget = smallest ? least : larger(plan->budget, least);
    const uint64_t limit =
        plan->budget == SFIT_BUDGET_NONE && !smallest ? SFIT_TOO_BIG : budget - reserve_bytes(plan);
    SFIT_TRY(tuning->choose ? tuning->choose(tuning->context, &w->step, error)
                            : sfit_search_fit(w->step.search, limit, error));
    SFIT_TRY(take_executable(&w->step, &plan->step, error));
    if (w->validation.search) {
        SFIT_TRY(sfit_search_fit(w->validation.search, plan->step.schedule.arena_bytes, error));
        SFIT_TRY(take_executable(&w->validation, &plan->validation, error));
    }
    summarise(plan);
    return SFIT_OK;
}

sfit_status sfit_plan_variant(const sfit_model *model, const sfit_plan_options *options,
                              const sfit_plan_tuning *tuning, sfit_variant variant,
                              sfit_plan **plan, sfit_error *error) {
    sfit_plan *made = *plan = sfit_allocate(&model->hooks, 1, sizeof *made);
    if (!made) {
        return SFIT_FAIL_MEMORY(error);
    }
    SFIT_TRY(sfit_plan_read_options(made, model, options, error));
    made->target.zero_stage = variant.zero_stage;
    made->target.offload = variant.offload;
    made->target.roomy = variant.roomy;
    made->row_tile_bytes = tuning->row_tile_bytes;
    SFIT_TRY(make_parcels(made, &made->target, error));
    /* Offloading as a last resort takes its smallest plan. A roomier one could beat the smallest
     * plan without offloading, and more budget would then make a step slower. */
    const bool smallest = variant.offload && options->offload == SFIT_OFFLOAD_AUTO;
    workshop w = {.target = made->target};
    const sfit_status status = choose(made, &w, tuning, smallest, error);
    close_workshop(&w);
    return status;
}

void sfit_plan_destroy(sfit_plan *plan) {
    if (plan) {
        sfit_executable_free(&plan->step);
        sfit_executable_free(&plan->validation);
        sfit_parcels_free(&plan->target.parcels);
        sfit_release(plan->block_pass_work);
        sfit_release(plan);
    }
}

/* One of a plan's variants, as the curve sees it. */
typedef struct contender {
    workshop shop;
    uint64_t least, most; /* arenas: of its smallest plan and of its fastest */
} contender;

static sfit_status open_contender(contender *c, const sfit_plan *plan, bool roomy,
                                  sfit_error *error) {
    workshop *w = &c->shop;
    w->target = plan->target;
    w->target.roomy = roomy;
    SFIT_TRY(make_parcels(plan, &w->target, error));
    SFIT_TRY(open_workshop(w, plan, error));
    SFIT_TRY(find_least(w, &c->least, error));
    SFIT_TRY(sfit_search_fit(w->step.search, SFIT_TOO_BIG, error));
    c->most = larger(c->least, arena_of(&w->step));
    return SFIT_OK;
}

/* Replaces `best` if the contender has a faster plan within the limit. */
static sfit_status contend(contender *c, const sfit_plan *plan, uint64_t limit, sfit_tradeoff *best,
                           sfit_error *error) {
    SFIT_TRY(sfit_search_fit(c->shop.step.search, limit, error));
    const sfit_effort effort = sfit_effort_of(&c->shop.step.compiler.executable, SFIT_NONE);
    if (effort.seconds < best->seconds) {
        const uint64_t arena = larger(arena_of(&c->shop.step), c->least);
        *best = (sfit_tradeoff){sfit_add(arena, reserve_bytes(plan)), effort.seconds,
                                sfit_forward_passes(effort.forward_work, plan->one_pass_work)};
    }
    return SFIT_OK;
}

/* Budgets are spaced evenly in the logarithm; a point is kept if it buys time. */
static sfit_status trace_curve(const sfit_plan *plan, contender both[2], sfit_tradeoff *points,
                               size_t capacity, size_t *count, sfit_error *error) {
    const bool may_be_roomy = plan->target.costs->dense_products;
    SFIT_TRY(open_contender(&both[0], plan, false, error));
    SFIT_TRY(may_be_roomy ? open_contender(&both[1], plan, true, error) : SFIT_OK);
    const double least = (double)both[0].least;
    const double ratio = (double)larger(both[0].most, both[1].most) / least;
    sfit_tradeoff best = {.seconds = INFINITY};
    for (size_t at = 0; at < capacity; at++) {
        const uint64_t limit =
            at > 0 && at + 1 == capacity
                ? SFIT_TOO_BIG
                : (uint64_t)(least * pow(ratio, at ? (double)at / (double)(capacity - 1) : 0));
        const double before = best.seconds;
        SFIT_TRY(contend(&both[0], plan, limit, &best, error));
        if (may_be_roomy && both[1].least <= limit) {
            SFIT_TRY(contend(&both[1], plan, limit, &best, error));
        }
        if (best.seconds < before) {
            points[(*count)++] = best;
        }
    }
    return SFIT_OK;
}

sfit_status sfit_plan_curve(const sfit_plan *plan, sfit_tradeoff *points, size_t capacity,
                            size_t *count, sfit_error *error) {
    contender both[2] = {0};
    *count = 0;
    const sfit_status status = trace_curve(plan, both, points, capacity, count, error);
    for (size_t at = 0; at < 2; at++) {
        close_workshop(&both[at].shop);
        sfit_parcels_free(&both[at].shop.target.parcels);
    }
    return status;
}
