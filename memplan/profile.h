/* What each block of an analysed schedule costs, in the terms of memplan/chain.h. */
#ifndef SFIT_MEMPLAN_PROFILE_H
#define SFIT_MEMPLAN_PROFILE_H

#include "memplan/schedule.h"

/* A quantity that grows with each replay of a chunk. */
typedef struct sfit_tally {
    double fixed, per_replay;
} sfit_tally;

typedef struct sfit_block_profile {
    uint64_t kept, peak;
    uint64_t checkpoint_bytes; /* what one more checkpoint would add to the peak */
    sfit_tally seconds, forward_work;
} sfit_block_profile;

static inline double sfit_tally_total(sfit_tally tally, double replays) {
    return tally.fixed + tally.per_replay * replays;
}

/* Block i's profile goes to profiles[i * stride]. */
void sfit_schedule_profile(const sfit_schedule *schedule, int32_t blocks,
                           sfit_block_profile *profiles, size_t stride);

/* The chunks in each of the schedule's reversing loops; 1 if it has none. */
int64_t sfit_schedule_chunks(const sfit_schedule *schedule);

#endif
