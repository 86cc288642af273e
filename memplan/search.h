/* Picks the fastest schedule that fits, out of a space that the caller builds them from.
 *
 * A choice is a layout of time loops, a number of checkpoints, and an option for each block.
 * It may also join blocks into runs, each of which takes one option for all of its blocks.
 * What the options mean is the caller's business: the search learns their memory and time by
 * building one schedule for each layout and option, and looking at it. */
#ifndef SFIT_MEMPLAN_SEARCH_H
#define SFIT_MEMPLAN_SEARCH_H

#include "memplan/chain.h"
#include "memplan/schedule.h"

/* No choice does the forward work of any block, or of any run, more often than this. */
#define SFIT_MOST_FORWARD_PASSES 8
#define SFIT_MOST_CHECKPOINTS 256

typedef struct sfit_choice {
    int32_t layout, checkpoints;
    int32_t *options; /* one for each block; a run has that of its first */
    int32_t *runs;    /* NULL, or for each block the length of the run that it begins, or 0 */
    bool sketch;      /* only the schedule will be looked at */
} sfit_choice;

/* Layout 0 with option 0 throughout must recompute nothing, and no option may need much less memory
 * than the first and the last do. An option may change only its own block's ops, and what is kept
 * for them. The ops of a run all belong to its first block. A layout's time loops have equally many
 * chunks. */
typedef struct sfit_space {
    int32_t blocks, layouts, options;
    const sfit_chain_link *runs; /* those worth trying in layout 0, by rising `end` */
    int32_t run_count;
    int32_t first_run_option; /* those before it are not worth trying on a run */
    /* The layouts after 0 come in families of this many, of which the last needs least memory. Any
     * that are left over stand alone. */
    int32_t family;
    /* Fills `schedule`, which is empty. */
    sfit_status (*build)(void *context, const sfit_choice *choice, sfit_error *error);
    void *context;
    sfit_schedule *schedule;
} sfit_space;

typedef struct sfit_search sfit_search;

/* `earlier` is NULL, or a search of the same space, which need no longer exist. What that one has
 * learnt is not built again. */
sfit_status sfit_search_create(const sfit_space *space, const sfit_search *earlier,
                               sfit_search **search, sfit_error *error);
void sfit_search_destroy(sfit_search *search);
/* About how much memory it holds. */
uint64_t sfit_search_host_bytes(const sfit_search *search);

/* The least `live_bytes` of any choice. */
uint64_t sfit_search_least_bytes(const sfit_search *search);

/* The next four leave a schedule built, analysed and packed in the space's `schedule`. */

/* Layout 0 with option 0 throughout. */
sfit_status sfit_search_plainest(sfit_search *search, sfit_error *error);
/* The fastest whose `live_bytes` is within the limit, which must be at least the least. */
sfit_status sfit_search_fastest(sfit_search *search, uint64_t live_limit, sfit_error *error);
/* A fast one whose `arena_bytes` is within the limit or, if there is none, the smallest. A higher
 * limit never gives a slower one. */
sfit_status sfit_search_fit(sfit_search *search, uint64_t arena_limit, sfit_error *error);
/* The same among the choices that have no run. */
sfit_status sfit_search_fit_without_runs(sfit_search *search, uint64_t arena_limit,
                                         sfit_error *error);

/* The numbers of checkpoints worth trying are 1 and its successors, while below `chunks`. */
static inline int32_t sfit_next_checkpoints(int32_t checkpoints) {
    return checkpoints + 1 + checkpoints / 16;
}

#endif
