/* Making one plan: the search, the check, and its figures. */
#include "compile/plan.h"

#include "base/error.h"
#include "base/hooks.h"
#include "compile/workshop.h"

#include <math.h>
#include <string.h>

/* An estimate: a quarter of a context's memory is the libraries' handles, our kernels and graphs.
 */
#define SHARE_OF_CONTEXT 4
/* A plan that fits lasts through training, so it keeps its search only if that is a small part of
 * what sfit_model_host_bytes allows for. It is for the deepest models, whose search takes longest.
 */
#define SEARCH_BYTES_PER_LAYER 4096

static uint64_t host_reserve_bytes(const sfit_plan *plan) {
    const sfit_cost_model *costs = plan->target.costs;
    /* A net keeps each queued batch's masks, and those that were predicted. */
    const uint64_t pixels = plan->target.masks ? (uint64_t)sfit_label_count(&plan->target) : 0;
    const uint64_t masks =
        sfit_mul(pixels * 2 * sizeof(int32_t), (uint64_t)(plan->target.batch * costs->queue_depth));
    return sfit_add(sfit_add(plan->process_bytes, masks),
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
    return sfit_add(sfit_max_size(arena_bytes, plan->least_arena_bytes), reserve_bytes(plan));
}

/* All that a search depends on, but for the model. */
typedef struct search_key {
    sfit_plan_options options;
    sfit_variant variant;
} search_key;

struct sfit_past_search {
    unsigned char key[sizeof(search_key)]; /* padding that differs only costs a search */
    sfit_search *search;
    uint64_t least_arena, least_arena_without_runs; /* 0 until they are found */
};

static struct sfit_past_search entry_for(const sfit_plan *plan, const sfit_plan_options *options) {
    search_key key;
    memset(&key, 0, sizeof key);
    memcpy(&key.options, options, sizeof key.options);
    key.options.struct_size = key.options.budget = key.options.process_bytes = 0;
    key.options.zero = SFIT_ZERO_AUTO;
    key.options.offload = SFIT_OFFLOAD_AUTO;
    key.options.batch = plan->info.batch;
    key.options.timesteps = plan->target.timesteps;
    key.options.threads = plan->config.threads;
    key.options.ranks = plan->target.ranks;
    key.variant.zero_stage = plan->target.zero_stage;
    key.variant.offload = plan->target.offload;
    key.variant.room = plan->target.room;
    struct sfit_past_search entry = {0};
    memcpy(entry.key, &key, sizeof key);
    return entry;
}

void sfit_past_searches_free(sfit_past_searches *past) {
    for (int32_t at = 0; at < past->all.count; at++) {
        sfit_search_destroy(past->all.at[at].search);
    }
    sfit_release(past->all.at);
    *past = (sfit_past_searches){0};
}

/* Leaves `*known` with what has been found out about the step, which lasts if there is a `past`. */
static sfit_status open_workshop(const sfit_plan *plan, sfit_past_searches *past, sfit_workshop *w,
                                 struct sfit_past_search **known, sfit_error *error) {
    struct sfit_past_search entry = **known;
    for (int32_t at = 0; past && at < past->all.count; at++) {
        if (memcmp(past->all.at[at].key, entry.key, sizeof entry.key) == 0) {
            *known = &past->all.at[at];
        }
    }
    w->earlier = (*known)->search;
    SFIT_TRY(sfit_workshop_open(w, &plan->config, error));
    if (!past || w->earlier) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_search_create(&w->step.compiler.space, w->step.search, &entry.search, error));
    if (!SFIT_PUSH(plan->config.hooks, past->all, entry)) {
        sfit_search_destroy(entry.search);
        return SFIT_FAIL_MEMORY(error);
    }
    *known = &past->all.at[past->all.count - 1];
    return SFIT_OK;
}

static sfit_status find_floor(sfit_plan *plan, sfit_workshop *w, struct sfit_past_search *known,
                              sfit_error *error) {
    SFIT_TRY(known->least_arena ? SFIT_OK : sfit_workshop_least(w, &known->least_arena, error));
    plan->least_arena_bytes = known->least_arena;
    plan->info.min_peak_bytes = peak_with(plan, 0);
    return SFIT_OK;
}

/* Looks at the plan that keeps everything, which the others' costs are measured against. */
static sfit_status find_plainest(sfit_plan *plan, sfit_workshop *w, sfit_error *error) {
    SFIT_TRY(sfit_search_plainest(w->step.search, error));
    const sfit_executable *plainest = &w->step.compiler.executable;
    const sfit_effort effort = sfit_effort_of(plainest, SFIT_NONE);
    plan->info.keep_peak_bytes = peak_with(plan, sfit_planner_arena(&w->step));
    plan->info.keep_seconds = effort.seconds;
    plan->one_pass = effort;
    plan->blocks =
        sfit_allocate(plan->config.hooks, (size_t)plainest->blocks.count, sizeof *plan->blocks);
    if (!plan->blocks) {
        return SFIT_FAIL_MEMORY(error);
    }
    sfit_measure_one_pass(plainest, plan->blocks);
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
        bytes += sfit_op_calls(&step->schedule, op).total *
                 (double)sfit_exchanged_bytes(&step->calls.at[op]);
    }
    return bytes < (double)SFIT_TOO_BIG ? (uint64_t)round(bytes) : SFIT_TOO_BIG;
}

/* Of a step that updates, on samples of one length, unobserved. */
static void count_traffic(const sfit_executable *step, sfit_plan_info *info) {
    for (int32_t op = 0; op < step->calls.count; op++) {
        const sfit_call *call = &step->calls.at[op];
        if (call->occasion == SFIT_ALWAYS || call->occasion == SFIT_ON_UPDATE) {
            const sfit_calls calls = sfit_op_calls(&step->schedule, op);
            info->launches += calls.whole * call->launches;
            info->moved_bytes += calls.total * call->moved_bytes;
            info->extra_bytes += calls.total * call->extra_bytes;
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
    info->arena_bytes = sfit_max_size(schedule->arena_bytes, plan->validation.schedule.arena_bytes);
    /* A schedule that happens to pack better than the smallest one still needs that one's budget.
     */
    info->arena_bytes = sfit_max_size(info->arena_bytes, plan->least_arena_bytes);
    info->live_bytes = schedule->live_bytes;
    info->peak_bytes = sfit_add(info->arena_bytes, info->reserve_bytes);
    info->host_peak_bytes = sfit_add(host_reserve_bytes(plan), info->offloaded_bytes);
    /* A device outside host memory is fed from pinned copies of its batch buffers. */
    info->host_peak_bytes = sfit_add(
        info->host_peak_bytes,
        costs->on_host ? info->arena_bytes : sfit_bytes_at_peak(&plan->step, SFIT_MEMORY_BATCH));
    info->forward_passes = sfit_passes(effort.forward_work, plan->one_pass.forward_work);
    info->backward_passes = sfit_passes(effort.backward_work, plan->one_pass.backward_work);
    sfit_measure_blocks(&plan->step, plan->blocks);
    info->seconds = effort.seconds;
    info->blocks = (size_t)plan->step.blocks.count;
    info->ops = (size_t)schedule->ops.count;
    info->buffers = (size_t)schedule->buffers.count;
    info->peak_op = (size_t)schedule->peak_op;
    info->output = sfit_frame_shape(sfit_export_frame(&plan->target, 0));
    for (int32_t at = 0; at < schedule->loops.count; at++) {
        if (schedule->loops.at[at].axis == SFIT_AXIS_TIME) {
            info->chunk_steps = schedule->loops.at[at].tile;
            info->checkpoints = schedule->loops.at[at].checkpoints;
        }
    }
}

/* The smallest plan that joins no blocks is a turning point for offloading: see plan_variants.c. */
static sfit_status find_turning_point(sfit_plan *plan, sfit_workshop *w,
                                      struct sfit_past_search *known, sfit_error *error) {
    if (known->least_arena_without_runs == 0) {
        SFIT_TRY(sfit_search_fit_without_runs(w->step.search, 0, error));
        known->least_arena_without_runs = sfit_planner_arena(&w->step);
    }
    plan->peak_without_runs = peak_with(plan, known->least_arena_without_runs);
    return SFIT_OK;
}

static sfit_status choose(sfit_plan *plan, sfit_workshop *w, const sfit_plan_tuning *tuning,
                          struct sfit_past_search *known, bool may_fall_back, sfit_error *error) {
    SFIT_TRY(find_floor(plan, w, known, error));
    SFIT_TRY(find_plainest(plan, w, error));
    SFIT_TRY(may_fall_back ? find_turning_point(plan, w, known, error) : SFIT_OK);
    const uint64_t least = plan->info.min_peak_bytes;
    plan->budget = plan->budget == SFIT_BUDGET_MIN ? least : plan->budget;
    plan->info.fits = plan->budget == SFIT_BUDGET_NONE || plan->budget >= least;
    uint64_t budget = plan->budget == SFIT_BUDGET_NONE ? SFIT_TOO_BIG : plan->budget;
    if (may_fall_back && plan->target.offload && budget > plan->peak_without_runs) {
        budget = plan->peak_without_runs;
    }
    const uint64_t limit =
        budget == SFIT_TOO_BIG ? budget : sfit_max_size(budget, least) - reserve_bytes(plan);
    SFIT_TRY(tuning->choose ? tuning->choose(tuning->context, &w->step, error)
                            : sfit_search_fit(w->step.search, limit, error));
    SFIT_TRY(take_executable(&w->step, &plan->step, error));
    if (w->validation.search) {
        SFIT_TRY(sfit_search_fit(w->validation.search, plan->step.schedule.arena_bytes, error));
        SFIT_TRY(take_executable(&w->validation, &plan->validation, error));
    }
    summarise(plan);
    if (!plan->info.fits || sfit_search_host_bytes(w->step.search) <=
                                SEARCH_BYTES_PER_LAYER * plan->target.model->layer_count) {
        plan->search = w->step.search;
        w->step.search = NULL;
    }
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
    made->target.room = variant.room;
    made->row_tile_bytes = tuning->row_tile_bytes;
    SFIT_TRY(sfit_target_make_parcels(&made->target, made->row_tile_bytes, error));
    const bool may_fall_back =
        options->offload == SFIT_OFFLOAD_AUTO && !made->target.costs->on_host;
    sfit_workshop w = {.target = made->target};
    struct sfit_past_search fresh = entry_for(made, options);
    struct sfit_past_search *known = &fresh;
    sfit_status status = open_workshop(made, tuning->past, &w, &known, error);
    if (status == SFIT_OK) {
        status = variant.floor_only ? find_floor(made, &w, known, error)
                                    : choose(made, &w, tuning, known, may_fall_back, error);
    }
    sfit_workshop_close(&w);
    return status;
}

void sfit_plan_destroy(sfit_plan *plan) {
    if (plan) {
        sfit_executable_free(&plan->step);
        sfit_executable_free(&plan->validation);
        sfit_parcels_free(&plan->target.parcels);
        sfit_release(plan->blocks);
        sfit_search_destroy(plan->search);
        sfit_release(plan);
    }
}
