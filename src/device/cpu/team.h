/* OpenMP's threads, without its barriers.
 *
 * An op is cut into parts by the planned number of threads, and its bits depend on that number
 * alone. Which thread runs a part is open: each takes its own first, and then any that nobody has
 * begun. So the op never waits for a thread that another program keeps off its core, and when
 * OpenMP grants fewer threads than were planned, the result is the same.
 *
 * One parallel region serves a whole pass. Its end is still a barrier, so a team whose threads have
 * cost more time than they saved leaves the caller to work alone for a while. */
#ifndef SFIT_DEVICE_CPU_TEAM_H
#define SFIT_DEVICE_CPU_TEAM_H

#include "device/backend.h"
#include "kernels/cpu/kernels.h"

typedef struct sfit_team sfit_team;

typedef void sfit_team_work(void *context, sfit_cpu_part part);

/* The caller counts as one of the threads. NULL if memory runs out; end with sfit_release. */
sfit_team *sfit_team_create(const sfit_device_config *config);

/* Calls `pass` on this thread, with the others standing by for its sfit_team_run calls. */
void sfit_team_hold(sfit_team *team, void (*pass)(void *context), void *context);

/* Returns when every part has run. There are at most as many as the planned threads. */
void sfit_team_run(sfit_team *team, int32_t parts, sfit_team_work *work, void *context);

#endif
