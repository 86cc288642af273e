/* Which addresses of an arena are taken during which ops.
 *
 * Comparing each buffer with all that were placed before it would take the square of their number.
 * So the ops are cut into periods, and each period holds its addresses as merged ranges. Buffers
 * that are kept for the backward pass lie side by side, and thousands become one range. */
#ifndef SFIT_MEMPLAN_OCCUPANCY_H
#define SFIT_MEMPLAN_OCCUPANCY_H

#include "memplan/schedule.h"

typedef struct sfit_period sfit_period;

typedef struct sfit_occupancy {
    const sfit_hooks *hooks;
    sfit_period *periods;
    int32_t period_count, period_ops;
    bool out_of_memory; /* and so the offsets that were given out mean nothing */
} sfit_occupancy;

/* False if memory ran out. `taken` must be zeroed, and be closed whatever the result. */
bool sfit_occupancy_open(sfit_occupancy *taken, const sfit_hooks *hooks, int32_t ops);
void sfit_occupancy_close(sfit_occupancy *taken);
void sfit_occupancy_clear(sfit_occupancy *taken);

/* Takes the lowest `bytes` from `floor` up that are free from op `first` through op `last`, and
 * returns their offset. */
uint64_t sfit_occupancy_take(sfit_occupancy *taken, int32_t first, int32_t last, uint64_t bytes,
                             uint64_t floor);

#endif
