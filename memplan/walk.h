/* Runs through a schedule's ops in the order, and as often, as they execute. */
#ifndef SFIT_MEMPLAN_WALK_H
#define SFIT_MEMPLAN_WALK_H

#include "memplan/schedule.h"

/* The tile that an op is called on. */
typedef struct sfit_cursor {
    int64_t first[SFIT_AXES];
    int64_t count[SFIT_AXES];
    bool replay;
    int32_t checkpoint_in;  /* SFIT_NONE at the start of time */
    int32_t checkpoint_out; /* SFIT_NONE if nothing will read the state */
} sfit_cursor;

typedef sfit_status (*sfit_visit)(void *context, int32_t op, const sfit_cursor *cursor);

typedef struct sfit_walk {
    const sfit_schedule *schedule;
    int64_t samples, steps; /* this run's, which may be fewer than planned */
    int64_t most_tiles;     /* 0, or cuts every loop short at this many tiles */
    sfit_visit visit;
    void *context;
} sfit_walk;

/* Stops at the first visit that fails, and returns its status. Allocates nothing. */
sfit_status sfit_walk_run(const sfit_walk *walk);

#endif
