/* Makes values again instead of holding them.
 *
 * A sweep is a loop over tiles of samples. A value that one sweep writes and another reads must be
 * held for the whole batch. But each tile of it depends only on the same tile of its op's inputs,
 * and on things without a sample axis, such as weights and a norm's finished sums. So a later sweep
 * can repeat the ops that led to it, back to values that are held. That goes for gradients as for
 * activations, and needs no knowledge of what the ops compute. */
#ifndef SFIT_MEMPLAN_REMAKE_H
#define SFIT_MEMPLAN_REMAKE_H

#include "memplan/schedule.h"

/* What becomes of the values that one block alone uses. */
typedef enum sfit_mode {
    SFIT_KEEP,
    SFIT_RECOMPUTE,             /* the forward pass's are made once more, for the backward pass */
    SFIT_STREAM_TILES_BACKWARD, /* each backward sweep makes those that it needs, gradients too */
    SFIT_STREAM_TILES,          /* so does each forward sweep, so that none is ever whole */
    SFIT_MODES
} sfit_mode;

/* Fills `remade`, which is empty, given a mode for each block. A block whose mode is not SFIT_KEEP
 * must lie outside the bodies of time loops, and have one size of tile.
 *
 * Every op of `remade` is a copy of one of `plain`, with the same uses in the same order. Only an
 * op's first copy has its side effects, such as adding to a weight's gradient: the others write
 * those operands to buffers that nothing reads. `plain`'s buffers keep their numbers. */
sfit_status sfit_schedule_remake(const sfit_schedule *plain, const sfit_mode *modes,
                                 sfit_schedule *remade, sfit_error *error);

/* Proves that each op of `remade` reads the very values that its origin reads in `plain`, and that
 * the buffers that last end as they do there. It shares no code with the above. */
sfit_status sfit_schedule_check_remade(const sfit_schedule *plain, const sfit_schedule *remade,
                                       sfit_error *error);

#endif
