/* Exchanges on a CPU's arena, and the choice of collectives for a device. */
#include "comm/collectives.h"

#include "base/error.h"
#include "base/hooks.h"
#include "comm/world.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* While all ranks' copies together are no larger, one round that sends everything to everyone is
 * quicker than two that send less. */
#define SMALL_BYTES ((size_t)64 << 10)

typedef struct cpu_channel {
    sfit_world *world;
    uint64_t marks[SFIT_EXCHANGE_TICKETS], last_mark;
} cpu_channel;

static sfit_status open_channel(sfit_world *world, void *device, void **channel,
                                sfit_error *error) {
    (void)device;
    cpu_channel *opened = sfit_allocate(sfit_world_hooks(world), 1, sizeof *opened);
    if (!opened) {
        return SFIT_FAIL_MEMORY(error);
    }
    opened->world = world;
    *channel = opened;
    return SFIT_OK;
}

/* The arena is about to go, so nothing may be left under way. */
static void close_channel(void *channel) {
    cpu_channel *self = channel;
    if (self && self->world) {
        (void)sfit_world_wait(self->world, self->last_mark, NULL);
    }
    sfit_release(self);
}

/* Fills in up to three tasks, and returns how many. */
static size_t split(const sfit_exchange *exchange, size_t rank, size_t ranks,
                    sfit_comm_task *tasks) {
    const size_t element = exchange->doubles ? sizeof(double) : sizeof(float);
    const size_t bytes = (size_t)exchange->count * element;
    const bool small = exchange->kind == SFIT_ALL_REDUCE && bytes <= SMALL_BYTES / ranks;
    const size_t share = small ? 0 : (size_t)exchange->count / ranks * element;
    char *whole = exchange->whole, *own = whole + rank * share, *rest = whole + ranks * share;
    switch (exchange->kind) {
    case SFIT_REDUCE_SCATTER:
        tasks[0] = (sfit_comm_task){SFIT_TASK_SUM_SHARE, whole, exchange->shard, .bytes = share};
        return 1;
    case SFIT_ALL_GATHER:
        tasks[0] =
            (sfit_comm_task){SFIT_TASK_GATHER, exchange->shard == own ? NULL : exchange->shard,
                             whole, .bytes = share};
        return 1;
    default:
        tasks[0] = (sfit_comm_task){SFIT_TASK_SUM_SHARE, whole, own, .bytes = share};
        tasks[1] = (sfit_comm_task){SFIT_TASK_GATHER, NULL, whole, .bytes = share};
        tasks[2] = (sfit_comm_task){SFIT_TASK_SUM, rest, rest, .bytes = bytes - ranks * share};
        return 3;
    }
}

static sfit_status start(cpu_channel *self, const sfit_exchange *exchange, sfit_error *error) {
    sfit_comm_task tasks[3];
    const size_t count = split(exchange, (size_t)sfit_world_rank(self->world),
                               (size_t)sfit_world_size(self->world), tasks);
    for (size_t i = 0; i < count; i++) {
        tasks[i].doubles = exchange->doubles;
        sfit_exchange_name(exchange, tasks[i].label, sizeof tasks[i].label);
    }
    if (!self->world) {
        if (tasks[0].from) {
            memmove(tasks[0].to, tasks[0].from, tasks[0].bytes);
        }
        return SFIT_OK;
    }
    SFIT_TRY(sfit_world_start(self->world, tasks, count, &self->last_mark, error));
    self->marks[exchange->ticket] = self->last_mark;
    return SFIT_OK;
}

void sfit_exchange_name(const sfit_exchange *exchange, char *text, size_t size) {
    static const char *const names[] = {[SFIT_ALL_REDUCE] = "all-reduce",
                                        [SFIT_REDUCE_SCATTER] = "reduce-scatter",
                                        [SFIT_ALL_GATHER] = "all-gather"};
    (void)snprintf(text, size, "%s of %s", names[exchange->kind],
                   exchange->label ? exchange->label : "a tensor");
}

sfit_status sfit_exchange_check(const sfit_exchange *exchange, int32_t ranks, sfit_error *error) {
    const bool sharded = exchange->kind == SFIT_REDUCE_SCATTER || exchange->kind == SFIT_ALL_GATHER;
    if (exchange->kind == SFIT_EXCHANGE_NONE || exchange->ticket < 0 ||
        exchange->ticket >= SFIT_EXCHANGE_TICKETS || exchange->count < 0 ||
        (sharded && exchange->count % ranks != 0)) {
        return SFIT_FAIL(error, SFIT_INTERNAL,
                         "a malformed exchange: kind %d, ticket %d, count %lld",
                         (int)exchange->kind, exchange->ticket, (long long)exchange->count);
    }
    return SFIT_OK;
}

static sfit_status run(void *channel, const sfit_exchange *exchange, sfit_error *error) {
    cpu_channel *self = channel;
    SFIT_TRY(sfit_exchange_check(exchange, sfit_world_size(self->world), error));
    if (exchange->kind != SFIT_EXCHANGE_WAIT) {
        return start(self, exchange, error);
    }
    return self->world ? sfit_world_wait(self->world, self->marks[exchange->ticket], error)
                       : SFIT_OK;
}

static const sfit_collectives cpu_collectives = {open_channel, close_channel, run};

sfit_status sfit_collectives_for(sfit_device device, const sfit_collectives **collectives,
                                 sfit_error *error) {
    if (device == SFIT_DEVICE_CPU) {
        *collectives = &cpu_collectives;
        return SFIT_OK;
    }
    return sfit_nccl_collectives(collectives, error);
}
