#include "compile/compiler.h"

#include "base/error.h"
#include "base/hooks.h"
#include "compile/emit.h"

#include <string.h>

/* Lists `whole`, then each size divided by `divisor`, down to 1. Rounding up keeps the last tile
 * nearly full. */
static int32_t list_sizes(int64_t whole, int64_t divisor, int64_t sizes[SFIT_MOST_SIZES]) {
    int32_t count = 0;
    for (sizes[count++] = whole; sizes[count - 1] > 1; count++) {
        sizes[count] = sfit_ceil_div(sizes[count - 1], divisor);
    }
    return count;
}

static sfit_block_plan plan_block(const sfit_compiler *c, const sfit_block *block, int32_t option,
                                  int64_t chunk) {
    const sfit_mode mode = c->training ? option % SFIT_MODES : SFIT_KEEP;
    return (sfit_block_plan){.name = block->name,
                             .first_layer = block->first_layer,
                             .end_layer = block->end_layer,
                             .hoisted = block->hoisted,
                             .mode = mode,
                             .tile_samples = c->tiles[c->training ? option / SFIT_MODES : option],
                             .chunk_steps = block->chunked ? chunk : c->target->timesteps,
                             .update_rows = sfit_block_update_rows(c->target, &c->split, block)};
}

/* Makes a run of up to `length` blocks: it stops short of one that cannot be in a run. */
static int32_t join_run(sfit_compiler *c, int32_t first, int32_t length) {
    sfit_block_plan *blocks = c->executable.blocks.at;
    const sfit_block_plan leader = blocks[first];
    int32_t end = first;
    while (end < first + length && end < c->split.blocks.count &&
           !c->split.blocks.at[end].chunked && blocks[end].update_rows == 0) {
        end++;
    }
    for (int32_t at = first; at < end; at++) {
        blocks[at].mode = SFIT_KEEP;
        blocks[at].tile_samples = leader.tile_samples;
        blocks[at].run_first = first;
        blocks[at].run_blocks = end - first;
        blocks[at].run_mode = leader.mode;
    }
    return end - first;
}

/* Returns whether there are any. */
static bool join_runs(sfit_compiler *c, const sfit_choice *choice) {
    bool any = false;
    for (int32_t at = 0; c->training && choice->runs && at < c->split.blocks.count;) {
        const int32_t length = join_run(c, at, choice->runs[at]);
        any |= length > 0;
        at += length > 0 ? length : 1;
    }
    return any;
}

static bool has_windows(const sfit_compiler *c) {
    const sfit_model *model = c->target->model;
    return c->training && model->truncate > 0 && model->truncate < c->target->timesteps &&
           model->loss.over_time == SFIT_OVER_EACH && !sfit_loss_is_callers(c->target) &&
           !model->penalty.has_target && sfit_program_is_one_loop(&c->program);
}

static bool takes_windows(const sfit_compiler *c, const sfit_choice *choice) {
    return choice->layout > c->cut_count * (c->chunk_count - 1);
}

static sfit_status apply_choice(sfit_compiler *c, const sfit_choice *choice, sfit_error *error) {
    int32_t cut = 0;
    int64_t chunk = 1;
    if (!c->training && c->target->timesteps > 1 && sfit_program_is_one_loop(&c->program)) {
        cut = c->program.blocks.count;
    } else if (takes_windows(c, choice)) {
        cut = c->program.blocks.count;
        chunk = c->target->model->truncate;
    } else if (choice->layout > 0) {
        cut = c->cuts[(choice->layout - 1) / (c->chunk_count - 1)];
        chunk = c->chunks[1 + (choice->layout - 1) % (c->chunk_count - 1)];
    }
    if (cut != c->split_at) {
        SFIT_TRY(sfit_program_split(&c->program, cut, &c->split, error));
        c->split_at = cut;
    }
    for (int32_t at = 0; at < c->split.blocks.count; at++) {
        const int32_t option = choice->options[c->training ? at : 0];
        if (!SFIT_PUSH(c->program.hooks, c->executable.blocks,
                       plan_block(c, &c->split.blocks.at[at], option, chunk))) {
            return SFIT_FAIL_MEMORY(error);
        }
    }
    return SFIT_OK;
}

/* An array of buffer indices, or of structs made of them, all SFIT_NONE. */
static void *no_buffers(const sfit_hooks *hooks, size_t count, size_t size) {
    void *array = sfit_allocate(hooks, count + 1, size);
    return array ? memset(array, SFIT_NONE, count * size) : NULL;
}

static sfit_status emit(sfit_compiler *c, const sfit_choice *choice, sfit_error *error) {
    sfit_executable *out = &c->executable;
    out->calls.count = out->notes.count = out->bindings.count = out->parcels.count = 0;
    out->pinned_bytes = 0;
    sfit_emitter e = {
        .target = c->target,
        .program = &c->split,
        .out = out,
        .error = error,
        .training = c->training,
        .sketch = choice->sketch,
        .windows = takes_windows(c, choice),
        /* A window has one at its start and one at its end. */
        .checkpoints = takes_windows(c, choice) ? 2 : choice->checkpoints,
        .units = no_buffers(c->program.hooks, (size_t)c->split.units.count, sizeof *e.units),
        .parcels =
            no_buffers(c->program.hooks, (size_t)c->target->parcels.all.count, sizeof *e.parcels),
        .reducing.ticket = SFIT_NONE,
        .spreading.ticket = SFIT_NONE,
        .loop = SFIT_NONE,
    };
    if (!e.units || !e.parcels) {
        sfit_emit_fail_memory(&e);
    } else if (c->training) {
        sfit_emit_training(&e);
    } else {
        sfit_emit_inference(&e);
    }
    sfit_release(e.units);
    sfit_release(e.parcels);
    return e.status;
}

static bool was_just_emitted(const sfit_compiler *c, const sfit_choice *choice) {
    bool same = c->plain.blocks.count == c->executable.blocks.count &&
                c->plain_layout == choice->layout && c->plain_checkpoints == choice->checkpoints;
    for (int32_t at = 0; same && at < c->plain.blocks.count; at++) {
        const sfit_block_plan *a = &c->plain.blocks.at[at];
        const sfit_block_plan *b = &c->executable.blocks.at[at];
        same = a->mode == b->mode && a->tile_samples == b->tile_samples &&
               a->run_first == b->run_first && a->run_blocks == b->run_blocks;
    }
    return same;
}

static sfit_status emit_plain(sfit_compiler *c, const sfit_choice *choice, sfit_error *error) {
    c->plain.blocks.count = 0;
    SFIT_TRY(emit(c, choice, error));
    sfit_runs_set_aside(&c->executable, &c->plain);
    c->plain_layout = choice->layout;
    c->plain_checkpoints = choice->checkpoints;
    for (int32_t at = 0; at < c->executable.blocks.count; at++) {
        if (!SFIT_PUSH(c->program.hooks, c->plain.blocks, c->executable.blocks.at[at])) {
            return SFIT_FAIL_MEMORY(error);
        }
    }
    return SFIT_OK;
}

static sfit_status build(void *context, const sfit_choice *choice, sfit_error *error) {
    sfit_compiler *c = context;
    c->executable.blocks.count = 0;
    SFIT_TRY(apply_choice(c, choice, error));
    if (!join_runs(c, choice)) {
        return emit(c, choice, error);
    }
    if (!choice->sketch || !was_just_emitted(c, choice)) {
        SFIT_TRY(emit_plain(c, choice, error));
    }
    return sfit_runs_apply(&c->plain, choice->sketch, &c->executable, error);
}

sfit_status sfit_compiler_open(sfit_compiler *compiler, const sfit_target *target, bool training,
                               sfit_error *error) {
    sfit_compiler *c = compiler;
    c->target = target;
    c->training = training;
    c->split_at = SFIT_NONE;
    c->executable.schedule.hooks = &target->model->hooks;
    SFIT_TRY(sfit_program_lower(target, training, &c->program, error));
    SFIT_TRY(sfit_program_form_blocks(&c->program, error));
    SFIT_TRY(training ? sfit_runs_propose(target, &c->program, &c->runs, error) : SFIT_OK);
    c->cut_count = training ? sfit_program_cuts(&c->program, c->cuts) : 0;
    c->chunk_count = list_sizes(target->timesteps, 2, c->chunks);
    c->tile_count = list_sizes(target->batch, 4, c->tiles);
    c->space = (sfit_space){.blocks = training ? c->program.blocks.count : 1,
                            .layouts = 1 + c->cut_count * (c->chunk_count - 1) + has_windows(c),
                            .options = c->tile_count * (training ? SFIT_MODES : 1),
                            .runs = c->runs.at,
                            .run_count = c->runs.count,
                            .first_run_option = training && c->tile_count > 1 ? SFIT_MODES : 0,
                            .family = c->chunk_count - 1,
                            .build = build,
                            .context = c,
                            .schedule = &c->executable.schedule};
    return SFIT_OK;
}

void sfit_compiler_close(sfit_compiler *compiler) {
    sfit_executable_free(&compiler->executable);
    sfit_executable_free(&compiler->plain);
    sfit_release(compiler->runs.at);
    sfit_program_free(&compiler->program);
    sfit_program_free(&compiler->split);
}
