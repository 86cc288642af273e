#include "memplan/profile.h"

static void add_calls(sfit_tally *tally, double each, sfit_calls calls) {
    tally->fixed += each * calls.without_replay;
    tally->per_replay += each * calls.per_replay;
}

static void add_buffers(const sfit_schedule *schedule, int32_t stages, sfit_stage_profile *profiles,
                        size_t stride) {
    for (int32_t at = 0; at < schedule->buffers.count; at++) {
        const sfit_buffer *buffer = &schedule->buffers.at[at];
        if (buffer->bytes == 0 || buffer->tenure == SFIT_PERSISTENT) {
            continue;
        }
        const sfit_scheduled_op *first = &schedule->ops.at[buffer->first];
        const sfit_scheduled_op *last = &schedule->ops.at[buffer->last];
        /* Whichever stage made it, the one that reads it last is why it is kept. */
        if (first->stage <= last->stage && !first->backward && last->backward) {
            profiles[(size_t)last->stage * stride].kept += buffer->bytes;
        }
        /* A time loop encloses every stage from its first on. */
        for (int32_t stage = first->stage; buffer->tenure == SFIT_CHECKPOINT && stage < stages;
             stage++) {
            profiles[(size_t)stage * stride].slot_bytes += buffer->bytes / (uint64_t)buffer->copies;
        }
    }
}

void sfit_schedule_profile(const sfit_schedule *schedule, int32_t stages,
                           sfit_stage_profile *profiles, size_t stride) {
    for (int32_t stage = 0; stage < stages; stage++) {
        profiles[(size_t)stage * stride] = (sfit_stage_profile){0};
    }
    for (int32_t at = 0; at < schedule->ops.count; at++) {
        const sfit_scheduled_op *op = &schedule->ops.at[at];
        const sfit_calls calls = sfit_op_calls(schedule, at);
        sfit_stage_profile *profile = &profiles[(size_t)op->stage * stride];
        add_calls(&profile->seconds, op->seconds, calls);
        add_calls(&profile->forward_work, op->forward_work, calls);
        profile->peak = op->live_bytes > profile->peak ? op->live_bytes : profile->peak;
    }
    add_buffers(schedule, stages, profiles, stride);

    uint64_t kept_before = 0;
    for (int32_t stage = 0; stage < stages; stage++) {
        sfit_stage_profile *profile = &profiles[(size_t)stage * stride];
        profile->peak = profile->peak > kept_before ? profile->peak - kept_before : 0;
        kept_before += profile->kept;
    }
}

int64_t sfit_schedule_chunks(const sfit_schedule *schedule) {
    for (int32_t at = 0; at < schedule->loops.count; at++) {
        if (schedule->loops.at[at].reverses) {
            return sfit_loop_tiles(&schedule->loops.at[at]);
        }
    }
    return 1;
}
