/* Sizes and lifetimes. A buffer shrinks to one tile when all its uses share a loop, and one that
 * crosses a loop's edge lives for the whole loop, since the loop comes round again. */
#include "base/error.h"
#include "base/hooks.h"
#include "memplan/schedule.h"

/* Keeps every sum of sizes and offsets, here and in the packer, clear of overflow. */
#define MOST_TOTAL_BYTES (UINT64_C(1) << 62U)

static void cover(sfit_buffer *buffer, int32_t first, int32_t last) {
    buffer->first = first < buffer->first ? first : buffer->first;
    buffer->last = last > buffer->last ? last : buffer->last;
}

/* Covers each loop around `op` that `other` is outside of, or on the other side of a turn in. */
static void cover_crossed_loops(const sfit_schedule *schedule, sfit_buffer *buffer, int32_t op,
                                int32_t other) {
    const sfit_loop *loops = schedule->loops.at;
    for (int32_t at = schedule->ops.at[op].loop; at != SFIT_NONE; at = loops[at].parent) {
        const sfit_loop *loop = &loops[at];
        if (!sfit_loop_holds(loop, other) ||
            sfit_loop_turn_holds(loop, op) != sfit_loop_turn_holds(loop, other)) {
            cover(buffer, loop->begin, loop->end - 1);
        }
    }
}

/* Loops nest, so only its own turn can part two ops that have the same innermost loop. */
static bool may_cross_loops(const sfit_schedule *schedule, int32_t op, int32_t other) {
    const int32_t loop = schedule->ops.at[op].loop;
    return loop != schedule->ops.at[other].loop ||
           (loop != SFIT_NONE && sfit_loop_turn_holds(&schedule->loops.at[loop], op) !=
                                     sfit_loop_turn_holds(&schedule->loops.at[loop], other));
}

static void note_use(const sfit_schedule *schedule, sfit_buffer *buffer, int32_t op,
                     int32_t previous_op) {
    const int32_t tile_loop = sfit_tiling_loop(schedule, op, buffer->axis);
    if (previous_op == SFIT_NONE) {
        buffer->first = buffer->last = op;
        buffer->tile_loop = tile_loop;
    } else {
        cover(buffer, op, op);
        if (may_cross_loops(schedule, op, previous_op)) {
            cover_crossed_loops(schedule, buffer, op, previous_op);
            cover_crossed_loops(schedule, buffer, previous_op, op);
        }
        buffer->tile_loop = tile_loop == buffer->tile_loop ? tile_loop : SFIT_NONE;
    }
    const int32_t time_loop = buffer->tenure == SFIT_CHECKPOINT
                                  ? sfit_tiling_loop(schedule, op, SFIT_AXIS_TIME)
                                  : SFIT_NONE;
    if (time_loop != SFIT_NONE) {
        cover(buffer, schedule->loops.at[time_loop].begin, schedule->loops.at[time_loop].end - 1);
        /* State outlasts the loops inside its time loop, which were opened later. */
        buffer->tile_loop = buffer->tile_loop > time_loop ? SFIT_NONE : buffer->tile_loop;
    }
}

static void find_lifetimes(sfit_schedule *schedule, int32_t *previous_op) {
    for (int32_t at = 0; at < schedule->buffers.count; at++) {
        sfit_buffer *buffer = &schedule->buffers.at[at];
        const bool persistent = buffer->tenure == SFIT_PERSISTENT;
        buffer->first = persistent ? 0 : SFIT_NONE;
        buffer->last = persistent ? schedule->ops.count - 1 : SFIT_NONE;
        buffer->tile_loop = previous_op[at] = SFIT_NONE;
    }
    for (int32_t op = 0; op < schedule->ops.count; op++) {
        const sfit_use *uses = &schedule->uses.at[schedule->ops.at[op].first_use];
        for (int32_t use = 0; use < schedule->ops.at[op].use_count; use++) {
            const int32_t at = uses[use].buffer;
            if (schedule->buffers.at[at].tenure != SFIT_PERSISTENT) {
                note_use(schedule, &schedule->buffers.at[at], op, previous_op[at]);
                previous_op[at] = op;
            }
        }
    }
}

static uint64_t size_of(const sfit_schedule *schedule, const sfit_buffer *buffer) {
    if (buffer->first == SFIT_NONE) {
        return 0;
    }
    const int64_t units = buffer->tile_loop == SFIT_NONE
                              ? buffer->extent
                              : schedule->loops.at[buffer->tile_loop].tile;
    const uint64_t one_copy = sfit_mul(buffer->unit_bytes, (uint64_t)units);
    return sfit_mul(sfit_round_up(one_copy, SFIT_ALIGNMENT), (uint64_t)buffer->copies);
}

/* Each op first collects its change from the op before, in arithmetic modulo 2^64. */
static void find_live_bytes(sfit_schedule *schedule) {
    sfit_scheduled_op *ops = schedule->ops.at;
    for (int32_t op = 0; op < schedule->ops.count; op++) {
        ops[op].live_bytes = 0;
    }
    for (int32_t at = 0; at < schedule->buffers.count; at++) {
        const sfit_buffer *buffer = &schedule->buffers.at[at];
        if (buffer->bytes) {
            ops[buffer->first].live_bytes += buffer->bytes;
        }
        if (buffer->bytes && buffer->last + 1 < schedule->ops.count) {
            ops[buffer->last + 1].live_bytes -= buffer->bytes;
        }
    }
    schedule->peak_op = 0;
    for (int32_t op = 1; op < schedule->ops.count; op++) {
        ops[op].live_bytes += ops[op - 1].live_bytes;
        if (ops[op].live_bytes > ops[schedule->peak_op].live_bytes) {
            schedule->peak_op = op;
        }
    }
    schedule->live_bytes = ops[schedule->peak_op].live_bytes;
}

sfit_status sfit_schedule_analyse(sfit_schedule *schedule, sfit_error *error) {
    if (schedule->ops.count == 0 || schedule->buffers.count == 0) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "the schedule is empty");
    }
    int32_t *previous_op =
        sfit_allocate(schedule->hooks, (size_t)schedule->buffers.count, sizeof *previous_op);
    if (!previous_op) {
        return SFIT_FAIL_MEMORY(error);
    }
    find_lifetimes(schedule, previous_op);
    sfit_release(previous_op);

    uint64_t total = 0;
    for (int32_t at = 0; at < schedule->buffers.count; at++) {
        sfit_buffer *buffer = &schedule->buffers.at[at];
        buffer->bytes = size_of(schedule, buffer);
        total = sfit_add(total, buffer->bytes);
    }
    if (total > MOST_TOTAL_BYTES) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the step's buffers are too large to address; lower the batch or the "
                         "timesteps");
    }
    find_live_bytes(schedule);
    return SFIT_OK;
}
