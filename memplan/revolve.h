/* Binomial checkpointing (Griewank and Walther's revolve): the fewest replays that let a sequence
 * of chunks be walked backward with a given number of checkpoints. The state before the first
 * chunk needs none; the state being advanced needs one. */
#ifndef SFIT_MEMPLAN_REVOLVE_H
#define SFIT_MEMPLAN_REVOLVE_H

#include <stdint.h>

/* How many of `chunks` (at least 2) to advance before leaving the next checkpoint. */
int64_t sfit_revolve_split(int64_t chunks, int32_t checkpoints);

/* Forward runs beyond the one that each chunk needs anyway. */
double sfit_revolve_replays(int64_t chunks, int32_t checkpoints);

#endif
