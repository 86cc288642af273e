/* Ranks that differ in what they must share would train on, wrongly and without a word. These
 * checks make that an error. */
#include "base/error.h"
#include "train/net.h"

#include <string.h>
#include <zlib.h>

static uLong checksum(uLong sum, const void *data, size_t bytes) {
    return crc32_z(sum, data, bytes);
}

/* The ranks' arenas may differ, since their CPUs may; their sequences of exchanges may not. */
static uLong exchanges_checksum(uLong sum, const sfit_executable *executable) {
    for (int32_t at = 0; at < executable->calls.count; at++) {
        const sfit_call *call = &executable->calls.at[at];
        if (call->kind == SFIT_CALL_EXCHANGE) {
            const double facts[] = {call->exchange.what.kind, call->exchange.what.ticket,
                                    (double)sfit_elements(&call->exchange.whole),
                                    sfit_op_calls(&executable->schedule, at).total};
            sum = checksum(sum, facts, sizeof facts);
        }
    }
    return sum;
}

static sfit_status agree_on_text(const sfit_net *net, const char *text, const char *what,
                                 sfit_error *error) {
    const uint64_t sum = checksum(0, text, strlen(text));
    return sfit_world_agree(net->world, &sum, sizeof sum, what, error);
}

sfit_status sfit_net_agree_on_plan(const sfit_net *net, sfit_error *error) {
    const sfit_plan *plan = net->plan;
    const sfit_target *target = &plan->target;
    const int64_t settings[] = {plan->info.batch, target->timesteps, target->real,
                                plan->device,     target->trains,    target->step,
                                target->masks,    target->activity};
    const int64_t schedule[] = {
        target->zero_stage, plan->info.chunk_steps, plan->info.checkpoints,
        (int64_t)exchanges_checksum(exchanges_checksum(0, &plan->step), &plan->validation)};
    if (!net->world) {
        return SFIT_OK;
    }
    SFIT_TRY(agree_on_text(net, sfit_version(), "spikefit's version", error));
    SFIT_TRY(agree_on_text(net, target->model->json, "the model", error));
    SFIT_TRY(sfit_world_agree(net->world, &net->seed, sizeof net->seed, "the seed", error));
    SFIT_TRY(sfit_world_agree(net->world, settings, sizeof settings,
                              "the batch, timesteps, precision or device", error));
    return sfit_world_agree(net->world, schedule, sizeof schedule,
                            "the plan (give every rank the same budget, stage and threads)", error);
}

static sfit_status add_buffer(sfit_net *net, int32_t buffer, uLong *sum, sfit_error *error) {
    unsigned char *piece = net->scratch;
    const int64_t bytes = sfit_tensor_bytes(&net->plan->step.notes.at[buffer].shape);
    for (int64_t done = 0; done < bytes; done += SFIT_PIECE_BYTES) {
        const size_t count = (size_t)sfit_min(SFIT_PIECE_BYTES, bytes - done);
        SFIT_TRY(sfit_net_get(net, buffer, done, piece, count, error));
        *sum = checksum(*sum, piece, count);
    }
    return SFIT_OK;
}

/* Moments that had drifted would show in the weights a step later. */
static sfit_status sum_replicas(sfit_net *net, uLong *sum, sfit_error *error) {
    const sfit_executable *step = &net->plan->step;
    for (int32_t parcel = 0; parcel < step->parcels.count; parcel++) {
        if (!sfit_values_are_sharded(&net->plan->target, parcel)) {
            SFIT_TRY(add_buffer(net, step->parcels.at[parcel].values, sum, error));
        }
    }
    sfit_control control;
    SFIT_TRY(sfit_net_get(net, step->control, 0, &control, sizeof control, error));
    const double counters[] = {(double)control.updates, control.loss_scale,
                               (double)net->training_steps};
    *sum = checksum(*sum, counters, sizeof counters);
    return SFIT_OK;
}

sfit_status sfit_net_agree_on_replicas(sfit_net *net, sfit_error *error) {
    if (!net->world) {
        return SFIT_OK;
    }
    uLong sum = 0;
    SFIT_TRY(sfit_world_settle(net->world, sum_replicas(net, &sum, error),
                               "reading the replicated weights", error));
    return sfit_world_agree(net->world, &sum, sizeof sum, "the replicated weights and statistics",
                            error);
}
