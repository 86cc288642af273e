#include "comm/queue.h"

#include "base/error.h"
#include "base/hooks.h"

#include <stdlib.h>
#include <string.h>

#define INBOX_BYTES ((size_t)4 << 20)
#define LEAST_PIECE_BYTES ((size_t)4 << 10)

sfit_status sfit_queue_create(sfit_queue *queue, const sfit_hooks *hooks, int32_t ranks,
                              sfit_error *error) {
    const size_t units = INBOX_BYTES / LEAST_PIECE_BYTES / (size_t)ranks;
    queue->ranks = (size_t)ranks;
    queue->piece_bytes = (units > 0 ? units : 1) * LEAST_PIECE_BYTES;
    queue->inbox = sfit_allocate(hooks, queue->ranks, queue->piece_bytes);
    return queue->inbox ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

void sfit_queue_destroy(sfit_queue *queue) {
    sfit_release(queue->inbox);
}

sfit_status sfit_queue_add(sfit_queue *queue, const sfit_comm_task *task, sfit_error *error) {
    if (queue->started - queue->finished == SFIT_QUEUE_TASKS) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "too many exchanges are under way for %s",
                         task->label);
    }
    if (task->bytes > 0) {
        queue->tasks[queue->started++ % SFIT_QUEUE_TASKS] = *task;
    }
    return SFIT_OK;
}

static sfit_round next_round(const sfit_queue *queue, const sfit_comm_task *task) {
    const size_t left = task->bytes - queue->offset;
    const size_t bytes = left < queue->piece_bytes ? left : queue->piece_bytes;
    const char *from = task->from ? task->from + queue->offset : NULL;
    char *to = task->to + queue->offset;
    switch (task->kind) {
    case SFIT_TASK_SUM:
        return (sfit_round){SFIT_ROUND_GATHER, from, queue->inbox, bytes, bytes};
    case SFIT_TASK_SUM_SHARE:
        return (sfit_round){SFIT_ROUND_DEAL, from, queue->inbox, bytes, task->bytes};
    case SFIT_TASK_GATHER:
        return (sfit_round){SFIT_ROUND_GATHER, from, to, bytes, task->bytes};
    default:
        return (sfit_round){SFIT_ROUND_OR, NULL, to, bytes, 0};
    }
}

static void add_floats(float *restrict sum, const float *restrict part, size_t count) {
    for (size_t i = 0; i < count; i++) {
        sum[i] += part[i];
    }
}

static void add_doubles(double *restrict sum, const double *restrict part, size_t count) {
    for (size_t i = 0; i < count; i++) {
        sum[i] += part[i];
    }
}

static void sum_inbox(const sfit_queue *queue, const sfit_comm_task *task) {
    const size_t bytes = queue->running;
    void *sum = memcpy(task->to + queue->offset, queue->inbox, bytes);
    for (size_t rank = 1; rank < queue->ranks; rank++) {
        const void *part = queue->inbox + rank * bytes;
        if (task->doubles) {
            add_doubles(sum, part, bytes / sizeof(double));
        } else {
            add_floats(sum, part, bytes / sizeof(float));
        }
    }
}

static void finish_round(sfit_queue *queue, const sfit_comm_task *task) {
    if (task->kind == SFIT_TASK_SUM || task->kind == SFIT_TASK_SUM_SHARE) {
        sum_inbox(queue, task);
    }
    queue->offset += queue->running;
    queue->running = 0;
    queue->rounds++;
    if (queue->offset == task->bytes) {
        queue->offset = 0;
        queue->finished++;
    }
}

static sfit_status start_round(sfit_queue *queue, sfit_link *link, sfit_error *error) {
    if (queue->running > 0 || queue->finished == queue->started) {
        return SFIT_OK;
    }
    const sfit_round round = next_round(queue, &queue->tasks[queue->finished % SFIT_QUEUE_TASKS]);
    queue->running = round.bytes;
    return sfit_link_start(link, &round, error);
}

sfit_status sfit_queue_advance(sfit_queue *queue, sfit_link *link, sfit_error *error) {
    bool done = false;
    if (queue->running > 0) {
        SFIT_TRY(sfit_link_test(link, &done, error));
    }
    if (done) {
        finish_round(queue, &queue->tasks[queue->finished % SFIT_QUEUE_TASKS]);
    }
    return start_round(queue, link, error);
}

const char *sfit_queue_label(const sfit_queue *queue) {
    if (queue->started == 0) {
        return "start-up";
    }
    const uint64_t task = queue->finished - (queue->finished == queue->started);
    return queue->tasks[task % SFIT_QUEUE_TASKS].label;
}
