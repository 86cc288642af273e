/* Collectives of any size, cut into rounds and run in the order they were started.
 *
 * MPI only moves bytes. Sums are taken here, in rank order, so they have the same bits on every
 * rank and in every run, and the only memory beside the caller's is one inbox. */
#ifndef SFIT_COMM_QUEUE_H
#define SFIT_COMM_QUEUE_H

#include "comm/link.h"
#include "device/exchange.h"

#define SFIT_LABEL_BYTES 160
/* An all-reduce is three tasks, and a call on host memory one more. */
#define SFIT_QUEUE_TASKS (3 * SFIT_EXCHANGE_TICKETS + 1)

typedef enum sfit_comm_task_kind {
    SFIT_TASK_SUM,       /* `to` gets the sum of all ranks' `from` */
    SFIT_TASK_SUM_SHARE, /* likewise of their `from + rank * bytes` */
    SFIT_TASK_GATHER,    /* as the rounds of these names, with a stride of `bytes` */
    SFIT_TASK_OR
} sfit_comm_task_kind;

typedef struct sfit_comm_task {
    sfit_comm_task_kind kind;
    const char *from;
    char *to;
    size_t bytes;
    bool doubles;
    char label[SFIT_LABEL_BYTES];
} sfit_comm_task;

typedef struct sfit_queue {
    size_t ranks;
    char *inbox;
    size_t piece_bytes; /* the most that a round takes from each rank */
    sfit_comm_task tasks[SFIT_QUEUE_TASKS];
    uint64_t started, finished; /* tasks */
    uint64_t rounds;            /* finished */
    size_t offset, running;     /* bytes of the oldest task that are done, and under way */
} sfit_queue;

sfit_status sfit_queue_create(sfit_queue *queue, const sfit_hooks *hooks, int32_t ranks,
                              sfit_error *error);
void sfit_queue_destroy(sfit_queue *queue);

sfit_status sfit_queue_add(sfit_queue *queue, const sfit_comm_task *task, sfit_error *error);
/* Does what can be done without waiting. */
sfit_status sfit_queue_advance(sfit_queue *queue, sfit_link *link, sfit_error *error);

/* That of the oldest unfinished task, or else of the last one. */
const char *sfit_queue_label(const sfit_queue *queue);

#endif
