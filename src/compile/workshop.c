#include "compile/workshop.h"

#include "base/error.h"
#include "base/hooks.h"

#define ROW_TILE_BYTES (UINT64_C(32) << 20U)
#define AMPLE_ROW_TILE_BYTES (UINT64_C(1) << 30U)

static sfit_status find_fused_norms(const sfit_target *target, bool *fused, sfit_error *error) {
    sfit_program program = {0};
    const sfit_status status = sfit_program_lower(target, target->trains, &program, error);
    for (int32_t at = 0; at < program.units.count; at++) {
        const sfit_unit *unit = &program.units.at[at];
        if (unit->weighted && unit->norm) {
            fused[unit->norm - target->model->layers] = true;
        }
    }
    sfit_program_free(&program);
    return status;
}

sfit_status sfit_target_make_parcels(sfit_target *target, uint64_t row_tile_bytes,
                                     sfit_error *error) {
    const sfit_model *model = target->model;
    const uint64_t usual = target->room == SFIT_ROOM_AMPLE ? AMPLE_ROW_TILE_BYTES : ROW_TILE_BYTES;
    target->parcels = (sfit_parcels){0};
    bool *fused = sfit_allocate(&model->hooks, model->layer_count, sizeof *fused);
    sfit_status status = fused ? find_fused_norms(target, fused, error) : SFIT_FAIL_MEMORY(error);
    if (status == SFIT_OK) {
        status =
            sfit_parcels_make(model, fused, target->ranks, row_tile_bytes ? row_tile_bytes : usual,
                              &target->parcels, error);
    }
    sfit_release(fused);
    return status;
}

static sfit_status open_planner(sfit_planner *planner, const sfit_target *target, bool training,
                                const sfit_search *earlier, sfit_error *error) {
    SFIT_TRY(sfit_compiler_open(&planner->compiler, target, training, error));
    return sfit_search_create(&planner->compiler.space, earlier, &planner->search, error);
}

static void close_planner(sfit_planner *planner) {
    sfit_search_destroy(planner->search);
    sfit_compiler_close(&planner->compiler);
}

sfit_status sfit_workshop_open(sfit_workshop *w, const sfit_device_config *config,
                               sfit_error *error) {
    SFIT_TRY(w->target.costs->open(config, &w->target.cost_state, error));
    SFIT_TRY(open_planner(&w->step, &w->target, w->target.trains, w->earlier, error));
    return w->target.trains ? open_planner(&w->validation, &w->target, false, NULL, error)
                            : SFIT_OK;
}

void sfit_workshop_close(sfit_workshop *w) {
    close_planner(&w->step);
    close_planner(&w->validation);
    if (w->target.cost_state) {
        w->target.costs->close(w->target.cost_state);
    }
}

sfit_status sfit_workshop_least(sfit_workshop *w, uint64_t *arena_bytes, sfit_error *error) {
    if (w->validation.search) {
        SFIT_TRY(sfit_search_fit(w->validation.search, 0, error));
    }
    SFIT_TRY(sfit_search_fit(w->step.search, 0, error));
    *arena_bytes = sfit_max_size(sfit_planner_arena(&w->step), sfit_planner_arena(&w->validation));
    return SFIT_OK;
}
