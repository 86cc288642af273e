#include "memplan/schedule.h"

#include "memplan/revolve.h"

void sfit_schedule_clear(sfit_schedule *schedule) {
    schedule->ops.count = 0;
    schedule->uses.count = 0;
    schedule->buffers.count = 0;
    schedule->loops.count = 0;
}

void sfit_schedule_free(sfit_schedule *schedule) {
    sfit_release(schedule->ops.at);
    sfit_release(schedule->uses.at);
    sfit_release(schedule->buffers.at);
    sfit_release(schedule->loops.at);
    *schedule = (sfit_schedule){0};
}

int32_t sfit_tiling_loop(const sfit_schedule *schedule, int32_t op, sfit_axis axis) {
    const sfit_loop *loops = schedule->loops.at;
    for (int32_t at = schedule->ops.at[op].loop; at != SFIT_NONE; at = loops[at].parent) {
        if (loops[at].axis == axis && !sfit_loop_turn_holds(&loops[at], op)) {
            return at;
        }
    }
    return SFIT_NONE;
}

sfit_calls sfit_op_calls(const sfit_schedule *schedule, int32_t op) {
    const sfit_loop *loops = schedule->loops.at;
    const sfit_loop *replaying = NULL;
    double calls = 1;
    double whole = 1;
    for (int32_t at = schedule->ops.at[op].loop; at != SFIT_NONE; at = loops[at].parent) {
        const sfit_loop *loop = &loops[at];
        if (!sfit_loop_turn_holds(loop, op)) {
            calls *= (double)loop->extent / (double)loop->tile;
            whole *= (double)sfit_loop_tiles(loop);
        }
        if (loop->reverses && op < loop->turn_begin && !schedule->ops.at[op].once) {
            replaying = loop;
        }
    }
    if (!replaying) {
        return (sfit_calls){.without_replay = calls, .total = calls, .whole = whole};
    }
    const double per_replay = calls * (double)replaying->tile / (double)replaying->extent;
    const double replays = sfit_revolve_replays(sfit_loop_tiles(replaying), replaying->checkpoints);
    return (sfit_calls){calls, per_replay, calls + per_replay * replays,
                        whole + whole / (double)sfit_loop_tiles(replaying) * replays};
}
