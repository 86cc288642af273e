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

static int64_t update_rows(const sfit_compiler *c, const sfit_block *block) {
    for (int32_t at = block->first_unit; at < block->end_unit; at++) {
        const sfit_layer *layer = c->split.units.at[at].weighted;
        const sfit_tensor_parcels own =
            sfit_parcels_of(c->target, layer ? layer->tensors[SFIT_ROLE_WEIGHT] : SFIT_NO_TENSOR);
        if (own.count > 1) {
            return sfit_parcel_at(c->target, own.first)->pieces[0].shape.samples;
        }
    }
    return 0;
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
                             .update_rows = update_rows(c, block)};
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

static sfit_status build(void *context, const sfit_choice *choice, sfit_error *error) {
    sfit_compiler *c = context;
    sfit_executable *out = &c->executable;
    out->calls.count = out->notes.count = out->bindings.count = 0;
    out->blocks.count = out->parcels.count = 0;
    out->pinned_bytes = 0;
    SFIT_TRY(apply_choice(c, choice, error));

    sfit_emitter e = {
        .target = c->target,
        .program = &c->split,
        .out = out,
        .error = error,
        .training = c->training,
        .windows = takes_windows(c, choice),
        .slots = takes_windows(c, choice) ? 2 : choice->slots, /* a window's start, and its end */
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

sfit_status sfit_compiler_open(sfit_compiler *compiler, const sfit_target *target, bool training,
                               sfit_error *error) {
    sfit_compiler *c = compiler;
    c->target = target;
    c->training = training;
    c->split_at = SFIT_NONE;
    c->executable.schedule.hooks = &target->model->hooks;
    SFIT_TRY(sfit_program_lower(target, training, &c->program, error));
    SFIT_TRY(sfit_program_form_blocks(&c->program, error));
    c->cut_count = training ? sfit_program_cuts(&c->program, c->cuts) : 0;
    c->chunk_count = list_sizes(target->timesteps, 2, c->chunks);
    c->tile_count = list_sizes(target->batch, 4, c->tiles);
    c->space = (sfit_space){.stages = training ? c->program.blocks.count : 1,
                            .layouts = 1 + c->cut_count * (c->chunk_count - 1) + has_windows(c),
                            .options = c->tile_count * (training ? SFIT_MODES : 1),
                            .build = build,
                            .context = c,
                            .schedule = &c->executable.schedule};
    return SFIT_OK;
}

void sfit_compiler_close(sfit_compiler *compiler) {
    sfit_executable_free(&compiler->executable);
    sfit_program_free(&compiler->program);
    sfit_program_free(&compiler->split);
}
