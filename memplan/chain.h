/* The fastest way through a chain of blocks under a memory limit.
 *
 * Blocks run forward in order and backward in reverse, so while one runs, exactly the blocks
 * before it are holding something for their backward pass. A choice of one option for each block
 * therefore needs
 *
 *     max over blocks i of (the sum of `kept` over the blocks before i) + `peak` of i
 *
 * bytes, and takes the sum of `seconds`. Several blocks in a row may also be taken as one, so the
 * chain is given as links, each over one block or more, and a choice is a path of links. */
#ifndef SFIT_MEMPLAN_CHAIN_H
#define SFIT_MEMPLAN_CHAIN_H

#include "memplan/list.h"
#include "spikefit.h"

typedef struct sfit_option {
    uint64_t kept, peak; /* a peak of SFIT_TOO_BIG rules the option out */
    double seconds;
} sfit_option;

typedef struct sfit_chain_link {
    int32_t first, end; /* blocks */
} sfit_chain_link;

/* What the blocks from some one on can do at best. */
typedef struct sfit_outlook {
    uint64_t least_bytes;
    uint64_t ample_bytes; /* enough for their fastest options */
    double least_seconds;
} sfit_outlook;

typedef struct sfit_chain {
    int32_t blocks, link_count, options;
    const sfit_chain_link *links; /* by rising `end` */
    const sfit_option *table;     /* [link_count][options] */
    sfit_outlook *ahead;          /* [blocks + 1]: room for the functions below to work in */
    const sfit_hooks *hooks;
} sfit_chain;

typedef struct sfit_pick {
    int32_t link, option;
} sfit_pick;

/* The least that any choice needs; SFIT_TOO_BIG if no path has options. */
uint64_t sfit_chain_least_bytes(const sfit_chain *chain);

/* No choice within `limit` is faster than this; INFINITY if plainly none fits. */
double sfit_chain_least_seconds(const sfit_chain *chain, uint64_t limit);

/* If a choice within `limit` takes less than *seconds, writes its time to *seconds, and for
 * each block the link that it lies in, with that link's option, to `picks`.
 *
 * Exact unless a block has more trade-offs worth keeping than SFIT_CHAIN_FRONTIER, or than its
 * share in a chain of over 64 blocks; it then thins them evenly. */
#define SFIT_CHAIN_FRONTIER 4096
sfit_status sfit_chain_solve(const sfit_chain *chain, uint64_t limit, double *seconds,
                             sfit_pick *picks, sfit_error *error);

#endif
