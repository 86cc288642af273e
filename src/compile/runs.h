/* Runs: blocks in a row that are planned as one, so that what passes between them can be made again
 * instead of being held. Their units are emitted as if they kept everything, in sweeps that go from
 * one barrier to the next, and memplan/remake.h then rewrites those. So this works for any unit. */
#ifndef SFIT_COMPILE_RUNS_H
#define SFIT_COMPILE_RUNS_H

#include "compile/emitter.h"
#include "memplan/chain.h"

typedef SFIT_LIST(sfit_chain_link) sfit_run_list;

/* Lists the runs that are worth trying, by rising `end`. */
sfit_status sfit_runs_propose(const sfit_target *target, const sfit_program *program,
                              sfit_run_list *runs, sfit_error *error);

/* The weight rows that a block updates at a time, or 0 if it takes them all at once. Such a block
 * is in no run, since its weights change before the run would end. */
int64_t sfit_block_update_rows(const sfit_target *target, const sfit_program *program,
                               const sfit_block *block);

/* Moves the ops, buffers and bindings that were just emitted from `emitted` to `plain`. */
void sfit_runs_set_aside(sfit_executable *emitted, sfit_executable *plain);
/* Gives `out`, which has its blocks, what their runs' modes make of `plain`. A `sketch` has only
 * its schedule; anything else has been checked against `plain`. */
sfit_status sfit_runs_apply(const sfit_executable *plain, bool sketch, sfit_executable *out,
                            sfit_error *error);

#endif
