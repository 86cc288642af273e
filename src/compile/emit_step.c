/* The order of a whole step. Blocks run forward, then backward. A run of chunked blocks is a time
 * loop whose turn holds everything after it: the later blocks, the loss, and their backward pass.
 *
 * Truncated BPTT with a loss at each step needs no turn: its loop takes each window forward and
 * straight back. */
#include "compile/emit.h"

static const sfit_block *block_at(const sfit_emitter *e, int32_t block) {
    return &e->program->blocks.at[block];
}

static bool is_chunked(const sfit_emitter *e, int32_t block) {
    return block >= 0 && block < e->program->blocks.count && block_at(e, block)->chunked;
}

static bool starts_time_loop(const sfit_emitter *e, int32_t block) {
    return is_chunked(e, block) && !is_chunked(e, block - 1);
}

static bool ends_time_loop(const sfit_emitter *e, int32_t block) {
    return is_chunked(e, block) && !is_chunked(e, block + 1);
}

static void enter_block(sfit_emitter *e, int32_t block) {
    e->block_index = block;
    e->block = &e->out->blocks.at[block];
    e->chunked = is_chunked(e, block);
}

/* Starts on the next block's weights, unless a time loop's edge lies between. */
static void prefetch_next(sfit_emitter *e, int32_t block) {
    const int32_t next = e->backward ? block - 1 : block + 1;
    if (next >= 0 && next < e->program->blocks.count && is_chunked(e, next) == e->chunked) {
        sfit_emit_block_prefetch(e, next);
    }
}

static void for_blocks_of_run(sfit_emitter *e, void (*emit)(sfit_emitter *e, int32_t block)) {
    const int32_t first = e->block->run_first;
    const int32_t count = e->block->run_blocks;
    for (int32_t at = 0; at < count; at++) {
        enter_block(e, e->backward ? first + count - 1 - at : first + at);
        emit(e, e->block_index);
    }
}

/* Emits the block that has been entered, or the whole of its run, and returns the last block.
 *
 * A run's blocks share their sweeps, and none of their weights is let go or updated before the run
 * ends, since any of their ops may be repeated until then. No exchange stays in flight meanwhile:
 * the norms' sums would come round to its ticket. */
static int32_t emit_block_or_run(sfit_emitter *e) {
    const int32_t block = e->block_index;
    if (e->block->run_blocks == 0) {
        sfit_emit_block_prefetch(e, block);
        sfit_emit_block_prologue(e, block);
        prefetch_next(e, block);
        sfit_emit_block(e, block);
        sfit_emit_block_epilogue(e, block);
        return block;
    }
    sfit_emit_drain(e);
    for_blocks_of_run(e, sfit_emit_block_prologue);
    for_blocks_of_run(e, sfit_emit_block);
    for_blocks_of_run(e, sfit_emit_block_epilogue);
    prefetch_next(e, e->block_index);
    return e->block_index;
}

/* A value from before the loop gets a term of its gradient from every chunk. */
static void clear_outer_gradients(sfit_emitter *e, int32_t first_unit, int32_t end_unit) {
    for (int32_t unit = first_unit; unit < end_unit; unit++) {
        for (int32_t at = 0; at < sfit_unit_at(e, unit)->input_count; at++) {
            const int32_t input = sfit_unit_at(e, unit)->inputs[at];
            if (input < first_unit && e->units[input].gradient == SFIT_NONE &&
                sfit_unit_at(e, input)->value.needs_gradient) {
                e->units[input].gradient = sfit_emit_gradient_like(e, e->units[input].value);
                sfit_emit_zero(e, e->units[input].gradient);
            }
        }
    }
}

/* Clears all that the backward body of the time loop around `block` sums over the chunks. */
static void clear_accumulators(sfit_emitter *e, int32_t block) {
    int32_t last = block;
    while (is_chunked(e, last + 1)) {
        last++;
    }
    int32_t first = last + 1;
    while (is_chunked(e, first - 1)) {
        sfit_emit_block_accumulators(e, --first);
    }
    clear_outer_gradients(e, block_at(e, first)->first_unit, block_at(e, last)->end_unit);
}

/* This and emit_backward return the last block that they emit. */
static int32_t emit_forward(sfit_emitter *e, int32_t block) {
    enter_block(e, block);
    if (starts_time_loop(e, block) && e->windows) {
        clear_accumulators(e, block);
    }
    if (starts_time_loop(e, block)) {
        sfit_emit_open_loop(e, SFIT_AXIS_TIME, e->target->timesteps, e->block->chunk_steps);
    }
    return emit_block_or_run(e);
}

static void begin_turn(sfit_emitter *e) {
    if (e->status == SFIT_OK) {
        e->out->schedule.loops.at[e->loop].reverses = true;
        e->out->schedule.loops.at[e->loop].turn_begin = e->out->schedule.ops.count;
    }
}

static void end_turn(sfit_emitter *e, int32_t last_block) {
    clear_accumulators(e, last_block);
    if (e->status == SFIT_OK) {
        e->out->schedule.loops.at[e->loop].turn_end = e->out->schedule.ops.count;
    }
}

static int32_t emit_backward(sfit_emitter *e, int32_t block) {
    enter_block(e, block);
    if (ends_time_loop(e, block) && !e->windows) {
        end_turn(e, block);
    }
    block = emit_block_or_run(e);
    if (starts_time_loop(e, block) || ends_time_loop(e, block - 1)) {
        sfit_emit_drain(e);
    }
    if (starts_time_loop(e, block)) {
        sfit_emit_close_loop(e);
        e->chunked = false;
        sfit_emit_after_time_loop(e);
    }
    if (starts_time_loop(e, block) && e->windows) {
        sfit_emit_loss(e, e->program->units.count - 1);
    }
    return block;
}

/* The last ops of the forward pass, on samples that have seen the whole of time. */
static void finish_loss(sfit_emitter *e) {
    if (!sfit_step_is_split(e->target)) {
        sfit_emit_loss(e, e->program->units.count - 1);
    }
}

void sfit_emit_training(sfit_emitter *e) {
    const int32_t blocks = e->program->blocks.count;
    sfit_emit_find_last_uses(e);
    sfit_emit_persistent_buffers(e);
    enter_block(e, 0);
    sfit_emit_before_step(e);
    sfit_emit_prepare_for_step(e);
    for (int32_t block = 0; block < blocks; block++) {
        block = emit_forward(e, block);
        if (ends_time_loop(e, block) && !e->windows) {
            begin_turn(e);
        }
    }
    if (!e->windows) {
        finish_loss(e);
    }
    sfit_emit_firing_rates(e);
    if (sfit_loss_is_callers(e->target)) {
        sfit_emit_callers_loss(e);
    }
    sfit_emit_before_backward(e);
    e->backward = true;
    for (int32_t block = blocks - 1; block >= 0; block--) {
        block = emit_backward(e, block);
    }
    sfit_emit_after_step(e);
}

void sfit_emit_inference(sfit_emitter *e) {
    const int64_t tile = e->out->blocks.at[0].tile_samples;
    sfit_emit_persistent_buffers(e);
    enter_block(e, 0);
    sfit_emit_before_step(e);
    sfit_emit_prepare_for_step(e);
    sfit_emit_open_loop(e, SFIT_AXIS_SAMPLES, e->target->batch, tile);
    for (int32_t block = 0; block < e->program->blocks.count; block++) {
        emit_forward(e, block);
    }
    if (e->chunked) {
        sfit_emit_close_loop(e);
    }
    finish_loss(e);
    sfit_emit_close_loop(e);
    sfit_emit_firing_rates(e);
}
