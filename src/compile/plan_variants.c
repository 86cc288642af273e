/* Plans each variant that the options allow, and keeps the best. */
#include "base/error.h"
#include "base/versioned.h"
#include "compile/plan.h"

/* Offloading that was not asked for is a last resort. It takes no more memory than its smallest
 * plan without runs, and gives way to any plan without it whose budget holds such a plan too: a
 * roomier one could be the faster, and more budget would then make a step slower. Below that point
 * both have to make much again, and the faster wins. */
static bool needs_no_offloading(const sfit_plan *plan) {
    return !plan->target.offload &&
           (plan->budget == SFIT_BUDGET_NONE || plan->budget >= plan->peak_without_runs);
}

static bool is_better(const sfit_plan *a, const sfit_plan *b, uint64_t budget) {
    if (a->info.fits != b->info.fits) {
        return a->info.fits;
    }
    if ((!a->info.fits || budget == SFIT_BUDGET_MIN) && a->info.peak_bytes != b->info.peak_bytes) {
        return a->info.peak_bytes < b->info.peak_bytes;
    }
    if (a->target.offload != b->target.offload &&
        (needs_no_offloading(a) || needs_no_offloading(b))) {
        return b->target.offload;
    }
    /* Between stages that move the same bytes, the one that holds least. */
    const double gain = (b->info.seconds - a->info.seconds) / b->info.seconds;
    return gain > 1e-12 || (gain > -1e-12 && a->info.peak_bytes < b->info.peak_bytes);
}

/* Keeps the better of two plans in `*best`, and the lower floor of those that spend no room. */
static void keep_better(sfit_plan **best, sfit_plan *other, uint64_t budget) {
    if (!*best) {
        *best = other;
        return;
    }
    const uint64_t floor = sfit_min_size(
        (*best)->info.min_peak_bytes,
        other->target.room == SFIT_ROOM_NONE ? other->info.min_peak_bytes : UINT64_MAX);
    const bool wins = is_better(other, *best, budget);
    sfit_plan_destroy(wins ? *best : other);
    *best = wins ? other : *best;
    (*best)->info.min_peak_bytes = floor;
}

static bool stage_is_allowed(const sfit_plan_options *options, int32_t stage) {
    if (options->ranks <= 1) {
        return stage == 0;
    }
    return options->zero == SFIT_ZERO_AUTO || (int32_t)options->zero - SFIT_ZERO_0 == stage;
}

static bool offload_is_allowed(const sfit_model *model, const sfit_plan_options *options,
                               bool offload) {
    if (!offload) {
        return options->offload != SFIT_OFFLOAD_ALWAYS;
    }
    return options->offload == SFIT_OFFLOAD_ALWAYS ||
           (options->offload == SFIT_OFFLOAD_AUTO && !options->inference &&
            options->step != SFIT_STEP_GRADIENTS &&
            !sfit_backend_for(options->device)->costs->on_host &&
            sfit_optimizer_moments(&model->optimizer) > 0);
}

/* Room is only spent where the budget leaves some, and offloading as a last resort leaves none. */
static bool room_is_allowed(const sfit_plan_options *options, const sfit_plan_tuning *tuning,
                            sfit_variant variant, const sfit_plan *best) {
    const sfit_cost_model *costs = sfit_backend_for(options->device)->costs;
    if (tuning->room && costs->dense_products) {
        return variant.room == *tuning->room;
    }
    const bool has_room = best && best->info.fits && options->budget != SFIT_BUDGET_MIN &&
                          (!variant.offload || options->offload == SFIT_OFFLOAD_ALWAYS);
    return sfit_room_matters(costs, options->precision, variant.room) &&
           (variant.room == SFIT_ROOM_NONE || has_room);
}

static void log_choice(const sfit_plan *plan) {
    const sfit_plan_info *info = &plan->info;
    sfit_log(plan->config.hooks, info->fits ? SFIT_LOG_INFO : SFIT_LOG_WARNING,
             "%s takes %s and %.2f forward passes for a batch of %lld with %lld timesteps",
             info->fits ? "the plan" : "nothing fits the budget; the smallest plan",
             sfit_size_format(info->peak_bytes).text, info->forward_passes, (long long)info->batch,
             (long long)info->timesteps);
}

sfit_status sfit_plan_create_tuned(const sfit_model *model, const sfit_plan_options *options,
                                   const sfit_plan_tuning *tuning, sfit_plan **plan,
                                   sfit_error *error) {
    if (!model || !plan) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "sfit_plan_create needs a model and a place for the plan");
    }
    sfit_plan_options known;
    sfit_versioned_read(&known, sizeof known, options);
    *plan = NULL;
    SFIT_TRY(sfit_plan_check_options(&known, error));
    for (int32_t at = 0; at < 8 * SFIT_ROOMS; at++) {
        const sfit_variant variant = {at % 4, at / 4 % 2 != 0, (sfit_room)(at / 8), false};
        if (!stage_is_allowed(&known, variant.zero_stage) ||
            !offload_is_allowed(model, &known, variant.offload) ||
            !room_is_allowed(&known, tuning, variant, *plan)) {
            continue;
        }
        sfit_plan *made = NULL;
        const sfit_status status = sfit_plan_variant(model, &known, tuning, variant, &made, error);
        if (status != SFIT_OK) {
            sfit_plan_destroy(made);
            sfit_plan_destroy(*plan);
            *plan = NULL;
            return status;
        }
        keep_better(plan, made, known.budget);
    }
    log_choice(*plan);
    return SFIT_OK;
}

/* Whether another variant might fit where the best so far does not. One that shards or offloads
 * less can save only the shards beside whole weights or gradients, and some gaps. */
static bool is_in_doubt(const sfit_model *model, uint64_t bytes, uint64_t budget) {
    uint64_t weights = 0;
    for (size_t at = 0; at < model->tensor_count; at++) {
        weights = sfit_add(weights, sfit_mul((uint64_t)model->tensors[at].elements, sizeof(float)));
    }
    return bytes == SFIT_TOO_BIG ||
           (bytes > budget && bytes - budget <= sfit_add(weights, bytes / 64));
}

sfit_status sfit_plan_floor(const sfit_model *model, const sfit_plan_options *options,
                            const sfit_plan_tuning *tuning, uint64_t *bytes, sfit_error *error) {
    SFIT_TRY(sfit_plan_check_options(options, error));
    *bytes = SFIT_TOO_BIG;
    /* The variants that hold least come first. */
    for (int32_t at = 7; at >= 0 && is_in_doubt(model, *bytes, options->budget); at--) {
        const sfit_variant variant = {at % 4, at >= 4, SFIT_ROOM_NONE, true};
        if (stage_is_allowed(options, variant.zero_stage) &&
            offload_is_allowed(model, options, variant.offload)) {
            sfit_plan *made = NULL;
            const sfit_status status =
                sfit_plan_variant(model, options, tuning, variant, &made, error);
            *bytes = status == SFIT_OK ? sfit_min_size(*bytes, made->info.min_peak_bytes) : *bytes;
            sfit_plan_destroy(made);
            SFIT_TRY(status);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_plan_create(const sfit_model *model, const sfit_plan_options *options,
                             sfit_plan **plan, sfit_error *error) {
    return sfit_plan_create_tuned(model, options, &(sfit_plan_tuning){0}, plan, error);
}
