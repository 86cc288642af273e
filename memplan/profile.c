#include "memplan/profile.h"

static void add_calls(sfit_tally *tally, double each, sfit_calls calls) {
    tally->fixed += each * calls.without_replay;
    tally->per_replay += each * calls.per_replay;
}

static void add_buffers(const sfit_schedule *schedule, int32_t blocks, sfit_block_profile *profiles,
                        size_t stride) {
    for (int32_t at = 0; at < schedule->buffers.count; at++) {
        const sfit_buffer *buffer = &schedule->buffers.at[at];
        if (buffer->bytes == 0 || buffer->tenure == SFIT_PERSISTENT) {
            continue;
        }
        const sfit_scheduled_op *first = &schedule->ops.at[buffer->first];
        const sfit_scheduled_op *last = &schedule->ops.at[buffer->last];
        /* Whichever block made it, the one that reads it last is why it is kept. */
        if (first->block <= last->block && !first->backward && last->backward) {
            profiles[(size_t)last->block * stride].kept += buffer->bytes;
        }
        /* A time loop encloses every block from its first on. */
        for (int32_t block = first->block; buffer->tenure == SFIT_CHECKPOINT && block < blocks;
             block++) {
            profiles[(size_t)block * stride].checkpoint_bytes +=
                buffer->bytes / (uint64_t)buffer->copies;
        }
    }
}

void sfit_schedule_profile(const sfit_schedule *schedule, int32_t blocks,
                           sfit_block_profile *profiles, size_t stride) {
    for (int32_t block = 0; block < blocks; block++) {
        profiles[(size_t)block * stride] = (sfit_block_profile){0};
    }
    for (int32_t at = 0; at < schedule->ops.count; at++) {
        const sfit_scheduled_op *op = &schedule->ops.at[at];
        const sfit_calls calls = sfit_op_calls(schedule, at);
        sfit_block_profile *profile = &profiles[(size_t)op->block * stride];
        add_calls(&profile->seconds, op->seconds, calls);
        add_calls(&profile->forward_work, op->forward_work, calls);
        profile->peak = sfit_max_size(op->live_bytes, profile->peak);
    }
    add_buffers(schedule, blocks, profiles, stride);

    uint64_t kept_before = 0;
    for (int32_t block = 0; block < blocks; block++) {
        sfit_block_profile *profile = &profiles[(size_t)block * stride];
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
