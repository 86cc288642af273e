/* All that lives only while one variant of a plan is being searched. */
#ifndef SFIT_COMPILE_WORKSHOP_H
#define SFIT_COMPILE_WORKSHOP_H

#include "compile/plan.h"

typedef struct sfit_workshop {
    sfit_target target;
    const sfit_search *earlier; /* NULL, or one that was made for the same step */
    sfit_planner step, validation;
} sfit_workshop;

/* Gives the target parcels of its own, to be freed whatever the result. `row_tile_bytes` is 0 for
 * the size that suits its room. */
sfit_status sfit_target_make_parcels(sfit_target *target, uint64_t row_tile_bytes,
                                     sfit_error *error);

/* `w` must be zeroed but for its first two fields, and be closed whatever the result. */
sfit_status sfit_workshop_open(sfit_workshop *w, const sfit_device_config *config,
                               sfit_error *error);
void sfit_workshop_close(sfit_workshop *w);
/* The smallest arena that serves both the step and its validation. */
sfit_status sfit_workshop_least(sfit_workshop *w, uint64_t *arena_bytes, sfit_error *error);

/* Of the schedule that it built last. */
static inline uint64_t sfit_planner_arena(const sfit_planner *planner) {
    return planner->compiler.executable.schedule.arena_bytes;
}

#endif
