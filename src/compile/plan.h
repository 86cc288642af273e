/* A plan: the executables of a net, chosen under a budget and checked. */
#ifndef SFIT_COMPILE_PLAN_H
#define SFIT_COMPILE_PLAN_H

#include "compile/compiler.h"
#include "compile/plan_figures.h"

/* A compiler with the search over what it offers. */
typedef struct sfit_planner {
    sfit_compiler compiler;
    sfit_search *search;
} sfit_planner;

struct sfit_plan {
    sfit_device device;
    const sfit_backend *backend;
    sfit_device_config config;
    char card[64];
    sfit_target target; /* its cost model is open only while planning */
    uint64_t budget;    /* in bytes; 0 for none */
    /* `step` is what was asked for. A plan for training also has `validation`, an inference
     * executable that shares its arena. */
    sfit_executable step, validation;
    uint64_t least_arena_bytes, process_bytes, row_tile_bytes;
    bool shares_context;
    uint64_t peak_without_runs; /* of the smallest such plan; 0 unless it may offload unasked */
    sfit_effort one_pass;       /* when nothing is recomputed */
    sfit_block_figures *blocks;
    sfit_search *search; /* NULL, or what the search learnt, for sfit_plan_curve */
    sfit_plan_info info;
};

static inline const sfit_executable *sfit_plan_inference(const sfit_plan *plan) {
    return plan->target.trains ? &plan->validation : &plan->step;
}

sfit_status sfit_plan_check_options(const sfit_plan_options *options, sfit_error *error);
/* Fills in a zeroed plan's settings from options that have been checked. */
sfit_status sfit_plan_read_options(sfit_plan *plan, const sfit_model *model,
                                   const sfit_plan_options *options, sfit_error *error);

/* The searches of earlier plans of one model. A plan that differs from one of those only in its
 * budget or its process's bytes is spared most of its work, and comes out the same. */
typedef struct sfit_past_searches {
    SFIT_LIST(struct sfit_past_search) all;
} sfit_past_searches;

void sfit_past_searches_free(sfit_past_searches *past);

/* What tests vary, so that small models take every path, and what a report's plans share. */
typedef struct sfit_plan_tuning {
    uint64_t row_tile_bytes; /* 0: the default */
    const sfit_room *room;   /* NULL, or the only one to plan with on a GPU */
    /* If set, takes the search's place: it leaves a schedule built in the space's. */
    sfit_status (*choose)(void *context, const sfit_planner *planner, sfit_error *error);
    void *context;
    sfit_past_searches *past; /* NULL, or those made with this same tuning; it is added to */
} sfit_plan_tuning;

sfit_status sfit_plan_create_tuned(const sfit_model *model, const sfit_plan_options *options,
                                   const sfit_plan_tuning *tuning, sfit_plan **plan,
                                   sfit_error *error);

/* The `min_peak_bytes` that the plan would have, for a fraction of the work. It may stop at a
 * higher figure that lies on the same side of the options' budget. */
sfit_status sfit_plan_floor(const sfit_model *model, const sfit_plan_options *options,
                            const sfit_plan_tuning *tuning, uint64_t *bytes, sfit_error *error);

/* What is settled before the search begins. */
typedef struct sfit_variant {
    int32_t zero_stage;
    bool offload;
    sfit_room room;
    bool floor_only; /* the plan gets its `min_peak_bytes` and no executable */
} sfit_variant;

/* `*plan` is to be destroyed whatever the result. */
sfit_status sfit_plan_variant(const sfit_model *model, const sfit_plan_options *options,
                              const sfit_plan_tuning *tuning, sfit_variant variant,
                              sfit_plan **plan, sfit_error *error);

#endif
