/* The inside of a world. Its own thread keeps exchanges and the watch going while the caller
 * computes; a caller that waits does that work itself. */
#ifndef SFIT_COMM_WORLD_H
#define SFIT_COMM_WORLD_H

#include "comm/queue.h"

/* Queues the tasks. `*mark` is what to wait for. `world` is not NULL in any of these. */
sfit_status sfit_world_start(sfit_world *world, const sfit_comm_task *tasks, size_t count,
                             uint64_t *mark, sfit_error *error);
sfit_status sfit_world_wait(sfit_world *world, uint64_t mark, sfit_error *error);
/* Both, for one task. */
sfit_status sfit_world_run(sfit_world *world, sfit_comm_task task, const char *what,
                           sfit_error *error);

/* What has become of the exchanges that a device runs by itself, since the last such news. */
typedef struct sfit_device_news {
    uint64_t started, finished;
    bool moved;        /* the device has finished any work at all */
    bool waiting;      /* the caller waits for the device, and the device for other ranks */
    const char *label; /* of the oldest unfinished exchange; NULL without one */
} sfit_device_news;

/* As sfit_world_progress. `world` may be NULL. */
sfit_status sfit_world_hear(sfit_world *world, const sfit_device_news *news, sfit_error *error);

/* Room for one word from each rank. */
uint64_t *sfit_world_words(sfit_world *world);

#endif
