/* Tells a slow rank from a lost one.
 *
 * Every rank reports to rank 0 several times a time-out, and rank 0 answers. A rank is lost when
 * its process is gone, when its reports stop, or when they say that it has not run at all. The
 * world is also lost when every rank waits and nothing arrives, or one leaves while it is needed.
 * Whoever finds that out announces it. */
#ifndef SFIT_COMM_WATCH_H
#define SFIT_COMM_WATCH_H

#include "base/clock.h"
#include "comm/queue.h"

#include <pthread.h>
#include <time.h>

/* Who a rank is, for messages and for the rank beside it on its machine. */
typedef struct sfit_member {
    int64_t process;
    uint64_t process_space; /* the PID namespace; 0 if unknown */
    char boot[40], host[64];
} sfit_member;

typedef struct sfit_heartbeat {
    uint64_t started, finished; /* tasks */
    double idle_seconds;        /* since it last ran */
    double stuck_seconds;       /* of waiting with nothing arriving */
    bool waiting, leaving;
    char label[SFIT_LABEL_BYTES];
} sfit_heartbeat;

typedef enum sfit_note_kind {
    SFIT_NOTE_REPORT,
    SFIT_NOTE_LOST,
    SFIT_NOTE_ALL_LEFT
} sfit_note_kind;

typedef struct sfit_note {
    sfit_note_kind kind;
    sfit_heartbeat report;
    sfit_status status; /* of a rank that is leaving, or else of the world */
    sfit_error error;
} sfit_note;

typedef struct sfit_peer {
    double heard_at;
    sfit_heartbeat report;
} sfit_peer;

typedef struct sfit_watch {
    int32_t rank, size;
    double patience;
    sfit_member *members;
    bool introduced; /* `members` has been filled in */
    sfit_peer *peers;

    /* Times are by `now`, which stands still while the process does: a job may be suspended. */
    double now, real_now, reported_at, looked_at;
    double worked_at, ran_at, moved_at; /* waiting for files counts as running, but not as work */
    clockid_t caller_clock, own_clock;
    double caller_seconds, others_seconds;
    uint64_t rounds;

    bool called, waiting;  /* set by the world: the caller has been by, or is waiting */
    sfit_heartbeat device; /* likewise: exchanges that a GPU runs, which count as tasks */
    int32_t file_waits;    /* likewise: see sfit_world_await_files */
    sfit_note own;
    int32_t failed_rank; /* on rank 0: the lowest that has left with a failure, or `size` */
    sfit_note outcome;   /* its kind is SFIT_NOTE_REPORT until the world has ended */
    bool found_here;
} sfit_watch;

/* Called by the thread whose work shows that the rank is alive; `own` is the world's thread. */
sfit_status sfit_watch_create(sfit_watch *watch, const sfit_hooks *hooks,
                              const sfit_world_info *place, double patience, pthread_t own,
                              sfit_error *error);
void sfit_watch_destroy(sfit_watch *watch);

/* Takes in notes, sends those that are due and looks for a fault; cheap when nothing is due. */
void sfit_watch_advance(sfit_watch *watch, const sfit_queue *queue, sfit_link *link);
void sfit_watch_leave(sfit_watch *watch, sfit_status status, const sfit_error *error);
/* Ends the world for a fault of this rank's. */
void sfit_watch_fail(sfit_watch *watch, const sfit_queue *queue, sfit_link *link,
                     const char *cause);

#endif
