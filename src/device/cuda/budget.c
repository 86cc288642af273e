#include "device/cuda/budget.h"

#include "base/checked.h"
#include "base/error.h"
#include "device/cuda/costs.h"
#include "device/cuda/graph_cache.h"

/* Kernels are loaded at their first use. So much is kept for them until the rehearsal, and half as
 * much after it. */
#define LATE_BYTES (UINT64_C(128) << 20U)

/* Each slot's step is launched op by op, and then captured. */
#define WATCHED_STEPS (2 * SFIT_MAX_QUEUE_DEPTH)

static void list_stage(sfit_cuda_budget *budget, const char *name, uint64_t bytes) {
    if (budget->stage_count < SFIT_CUDA_MOST_STAGES) {
        budget->stages[budget->stage_count].name = name;
        budget->stages[budget->stage_count++].bytes = bytes;
    }
}

sfit_status sfit_cuda_budget_mark(sfit_cuda_budget *budget, const char *stage, sfit_error *error) {
    SFIT_TRY(sfit_cuda_meter_read(&budget->meter, &budget->last, error));
    list_stage(budget, stage, budget->last.used_bytes);
    return SFIT_OK;
}

bool sfit_cuda_budget_stage(const sfit_cuda_budget *budget, size_t index,
                            sfit_memory_stage_info *info) {
    if (index >= budget->stage_count) {
        return false;
    }
    info->name = budget->stages[index].name;
    info->bytes = budget->stages[index].bytes;
    info->per_process = budget->meter.nvml_gpu != NULL;
    return true;
}

static uint64_t own_arena_bytes(const sfit_cuda_budget *budget) {
    return budget->request.callers_arena ? 0 : budget->request.arena_bytes;
}

static sfit_status check_budget(const sfit_cuda_budget *budget, uint64_t reserve,
                                sfit_error *error) {
    const uint64_t outside = budget->outside_bytes + reserve;
    const uint64_t total = sfit_add(budget->request.arena_bytes, outside);
    if (budget->request.budget && total > budget->request.budget) {
        return SFIT_FAIL(error, SFIT_DOES_NOT_FIT,
                         "CUDA and its libraries take %s on the %s%s, so this plan needs %s, which "
                         "is over the budget of %s: raise the budget",
                         sfit_size_format(outside).text, budget->card,
                         budget->last.own ? "" : " (with whatever other programs took meanwhile)",
                         sfit_size_format(total).text,
                         sfit_size_format(budget->request.budget).text);
    }
    return SFIT_OK;
}

sfit_status sfit_cuda_budget_refuse_arena(const sfit_cuda_budget *budget, sfit_error *error) {
    return SFIT_FAIL(error, SFIT_DOES_NOT_FIT,
                     "the plan needs %s more on the %s, which has %s free: lower --budget, or "
                     "stop whatever else is using the card",
                     sfit_size_format(sfit_add(own_arena_bytes(budget), LATE_BYTES)).text,
                     budget->card, sfit_size_format(budget->last.free_bytes).text);
}

sfit_status sfit_cuda_budget_admit(sfit_cuda_budget *budget, const sfit_memory_request *request,
                                   sfit_error *error) {
    budget->request = *request;
    SFIT_TRY(sfit_cuda_budget_mark(budget, "algorithms and NCCL", error));
    budget->outside_bytes = budget->last.used_bytes;
    SFIT_TRY(check_budget(budget, LATE_BYTES, error));
    if (sfit_add(own_arena_bytes(budget), LATE_BYTES) > budget->last.free_bytes) {
        return sfit_cuda_budget_refuse_arena(budget, error);
    }
    return SFIT_OK;
}

/* Graphs get only what is left over, so they never keep a plan from running: of the plan's
 * allowance for CUDA, of the budget, and of the card. */
static uint64_t graph_allowance(const sfit_cuda_budget *budget) {
    const sfit_memory_request *request = &budget->request;
    const int64_t outside = (int64_t)(budget->outside_bytes + LATE_BYTES);
    int64_t left =
        sfit_min(SFIT_CUDA_GRAPH_BYTES, (int64_t)sfit_cuda_costs.context_bytes - outside);
    left = sfit_min(left, (int64_t)budget->last.free_bytes - (int64_t)LATE_BYTES);
    if (request->budget && request->budget < INT64_MAX) {
        left = sfit_min(left, (int64_t)(request->budget - request->arena_bytes) - outside);
    }
    return (uint64_t)sfit_max(left, 0);
}

sfit_status sfit_cuda_budget_confirm(sfit_cuda_budget *budget, uint64_t *graph_bytes,
                                     sfit_error *error) {
    SFIT_TRY(sfit_cuda_budget_mark(budget, "rehearsal", error));
    const int64_t outside = (int64_t)budget->last.used_bytes - (int64_t)own_arena_bytes(budget);
    budget->outside_bytes = (uint64_t)sfit_max(outside, 0);
    SFIT_TRY(check_budget(budget, LATE_BYTES / 2, error));
    *graph_bytes = graph_allowance(budget);
    return SFIT_OK;
}

sfit_status sfit_cuda_budget_begin(sfit_cuda_budget *budget, sfit_error *error) {
    return budget->watched_steps < WATCHED_STEPS
               ? sfit_cuda_meter_read(&budget->meter, &budget->last, error)
               : SFIT_OK;
}

sfit_status sfit_cuda_budget_end(sfit_cuda_budget *budget, sfit_error *error) {
    if (budget->watched_steps == WATCHED_STEPS) {
        return SFIT_OK;
    }
    const sfit_cuda_reading before = budget->last;
    SFIT_TRY(sfit_cuda_meter_read(&budget->meter, &budget->last, error));
    budget->outside_bytes += sfit_cuda_growth(&before, &budget->last);
    if (budget->watched_steps++ == 0) {
        list_stage(budget, "first steps", 0);
    }
    budget->stages[budget->stage_count - 1].bytes = own_arena_bytes(budget) + budget->outside_bytes;

    /* The memory is taken by now, and may be the caller's, so the run is not ended for it. */
    sfit_error excess;
    if (check_budget(budget, 0, &excess) != SFIT_OK) {
        sfit_log(budget->hooks, SFIT_LOG_WARNING, "%s", excess.message);
        budget->watched_steps = WATCHED_STEPS;
    }
    return SFIT_OK;
}
