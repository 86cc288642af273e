/* Offers the planner every way to run a model's step, and builds the ones it asks for.
 *
 * Training: a layout is where the time loops end and how long a chunk is, and the last may be
 * truncated BPTT's windows; the option of a block or a run is its mode and its tile of samples.
 * Inference always goes a step at a time, so that its memory does not grow with the timesteps. The
 * planner sees it as one block, whose option is the tile. */
#ifndef SFIT_COMPILE_COMPILER_H
#define SFIT_COMPILE_COMPILER_H

#include "compile/runs.h"
#include "memplan/search.h"

#define SFIT_MOST_SIZES 32

typedef struct sfit_compiler {
    sfit_space space; /* points into this struct, which therefore must not move */
    sfit_executable executable;

    const sfit_target *target;
    bool training;
    sfit_program program, split;
    int32_t split_at; /* the cut that `split` was made for */
    int32_t cuts[SFIT_MOST_CUTS];
    int64_t chunks[SFIT_MOST_SIZES], tiles[SFIT_MOST_SIZES];
    int32_t cut_count, chunk_count, tile_count;
    sfit_run_list runs;

    /* The last choice with runs, as it was emitted. The next often differs only in their modes. */
    sfit_executable plain;
    int32_t plain_layout, plain_checkpoints;
} sfit_compiler;

/* `compiler` must be zeroed, and be closed whatever the result. */
sfit_status sfit_compiler_open(sfit_compiler *compiler, const sfit_target *target, bool training,
                               sfit_error *error);
void sfit_compiler_close(sfit_compiler *compiler);

#endif
