#include "comm/watch.h"

#include "base/error.h"
#include "base/hooks.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HUB 0
#define LOOK_SECONDS 0.005
/* Of a core. The housekeeping threads of drivers and allocators stay below it. */
#define WORKING_SHARE 0.02
#define FILE_PATIENCE_SECONDS 600 /* as the loader's */

static void introduce(sfit_member *self) {
    self->process = getpid();
    (void)gethostname(self->host, sizeof self->host - 1);
    struct stat space;
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!boot) {
        return;
    }
    if (fgets(self->boot, sizeof self->boot, boot) && stat("/proc/self/ns/pid", &space) == 0) {
        self->process_space = space.st_ino;
    }
    (void)fclose(boot);
}

sfit_status sfit_watch_create(sfit_watch *watch, const sfit_hooks *hooks,
                              const sfit_world_info *place, double patience, pthread_t own,
                              sfit_error *error) {
    *watch = (sfit_watch){
        .rank = place->rank,
        .size = place->size,
        .patience = patience,
        .members = sfit_allocate(hooks, (size_t)place->size, sizeof(sfit_member)),
        .peers = sfit_allocate(hooks, (size_t)place->size, sizeof(sfit_peer)),
        .real_now = sfit_seconds(),
        .failed_rank = place->size,
    };
    if (!watch->members || !watch->peers) {
        return SFIT_FAIL_MEMORY(error);
    }
    if (pthread_getcpuclockid(pthread_self(), &watch->caller_clock) != 0 ||
        pthread_getcpuclockid(own, &watch->own_clock) != 0) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED, "this system has no clocks for threads");
    }
    introduce(&watch->members[watch->rank]);
    return SFIT_OK;
}

void sfit_watch_destroy(sfit_watch *watch) {
    sfit_release(watch->members);
    sfit_release(watch->peers);
}

/* ---- Verdicts ------------------------------------------------------------------------------ */

typedef struct rank_name {
    char text[128];
} rank_name;

static rank_name name_of(const sfit_watch *watch, int32_t rank) {
    rank_name name;
    const sfit_member *member = &watch->members[rank];
    if (watch->introduced) {
        (void)snprintf(name.text, sizeof name.text, "rank %d (process %lld on %s)", rank,
                       (long long)member->process, member->host);
    } else {
        (void)snprintf(name.text, sizeof name.text, "rank %d", rank);
    }
    return name;
}

static bool has_ended(const sfit_watch *watch) {
    return watch->outcome.kind != SFIT_NOTE_REPORT;
}

static void announce(sfit_watch *watch, sfit_link *link, sfit_note_kind kind) {
    watch->outcome.kind = kind;
    watch->found_here = true;
    sfit_link_announce(link, &watch->outcome);
}

/* The report that best says what the job was doing: that of a rank which waits for the culprit. */
static const sfit_heartbeat *witness(const sfit_watch *watch, int32_t culprit) {
    for (int32_t rank = 0; rank < watch->size; rank++) {
        if (rank != culprit && watch->peers[rank].report.waiting) {
            return &watch->peers[rank].report;
        }
    }
    return &watch->own.report;
}

static void blame_during(sfit_watch *watch, sfit_link *link, int32_t rank, const char *fault,
                         const sfit_heartbeat *report) {
    if (has_ended(watch)) {
        return;
    }
    watch->outcome.status = SFIT_RANK_LOST;
    sfit_error_set(&watch->outcome.error, "%s %s (%s: %s)", name_of(watch, rank).text, fault,
                   report->finished < report->started ? "waiting in" : "last operation",
                   report->label);
    announce(watch, link, SFIT_NOTE_LOST);
}

static void blame(sfit_watch *watch, sfit_link *link, int32_t rank, const char *fault) {
    blame_during(watch, link, rank, fault, witness(watch, rank));
}

static void blame_after(sfit_watch *watch, sfit_link *link, int32_t rank, const char *fault) {
    sfit_error text;
    sfit_error_set(&text, "%s for %.3g s", fault, watch->patience);
    blame(watch, link, rank, text.message);
}

/* A process is watched by the ranks before and after it on its machine, which is far quicker than
 * waiting for its silence. */
static void look_at_neighbour(sfit_watch *watch, sfit_link *link, int32_t step) {
    const sfit_member *self = &watch->members[watch->rank];
    if (!watch->introduced || self->process_space == 0) {
        return;
    }
    for (int32_t rank = watch->rank + step; rank >= 0 && rank < watch->size; rank += step) {
        const sfit_member *other = &watch->members[rank];
        if (other->process_space == self->process_space && strcmp(other->boot, self->boot) == 0) {
            if (kill((pid_t)other->process, 0) != 0 && errno == ESRCH) {
                blame(watch, link, rank, "died");
            }
            return;
        }
    }
}

static void look_at_neighbours(sfit_watch *watch, sfit_link *link) {
    look_at_neighbour(watch, link, 1);
    look_at_neighbour(watch, link, -1);
}

static void confess(sfit_watch *watch, sfit_link *link, const char *cause) {
    look_at_neighbours(watch, link);
    sfit_error text;
    sfit_error_set(&text, "failed: %s", cause);
    blame_during(watch, link, watch->rank, text.message, &watch->own.report);
}

static void look_at_peer(sfit_watch *watch, sfit_link *link, int32_t rank) {
    const sfit_peer *peer = &watch->peers[rank];
    if (watch->now - peer->heard_at >= watch->patience) {
        blame_after(watch, link, rank, "is stopped or cut off: it has not answered");
    } else if (watch->rank == HUB && peer->report.idle_seconds >= watch->patience) {
        blame_after(watch, link, rank, "hangs: it has done nothing");
    }
}

static void judge_leaver(sfit_watch *watch, sfit_link *link, int32_t rank) {
    if (watch->failed_rank == watch->size) {
        blame(watch, link, rank, "left before the others were done");
    } else if (!has_ended(watch)) {
        sfit_error_prefix(&watch->outcome.error, "%s", name_of(watch, watch->failed_rank).text);
        announce(watch, link, SFIT_NOTE_LOST);
    }
}

/* What only the reports of all ranks together show. */
static void look_at_all(sfit_watch *watch, sfit_link *link) {
    int32_t leaving = 0, stuck = 0, last = 0, first_out = -1;
    uint64_t most_started = 0;
    const sfit_peer *peers = watch->peers;
    for (int32_t rank = 0; rank < watch->size; rank++) {
        const sfit_heartbeat *report = &peers[rank].report;
        look_at_peer(watch, link, rank);
        leaving += report->leaving;
        stuck += report->stuck_seconds >= watch->patience;
        last = report->finished < peers[last].report.finished ? rank : last;
        most_started = report->started > most_started ? report->started : most_started;
        if (report->leaving &&
            (first_out < 0 || report->started < peers[first_out].report.started)) {
            first_out = rank;
        }
    }
    if (first_out >= 0 && peers[first_out].report.started < most_started) {
        judge_leaver(watch, link, first_out);
    } else if (leaving == watch->size && !has_ended(watch)) {
        announce(watch, link, SFIT_NOTE_ALL_LEFT);
    } else if (stuck == watch->size) {
        blame_after(watch, link, last, "is out of step or cut off: every rank has waited");
    }
}

/* ---- Reports ------------------------------------------------------------------------------- */

static void take_note(sfit_watch *watch, int32_t from, const sfit_note *note) {
    if (note->kind != SFIT_NOTE_REPORT) {
        watch->outcome = *note;
        return;
    }
    watch->peers[from] = (sfit_peer){watch->now, note->report};
    if (note->status != SFIT_OK && from < watch->failed_rank) {
        watch->failed_rank = from;
        watch->outcome.status = note->status;
        watch->outcome.error = note->error;
    }
}

/* A long op and a long listing run the caller's thread or keep another busy. */
static bool has_run(sfit_watch *watch, double interval) {
    const double caller = sfit_seconds_on(watch->caller_clock);
    const double others =
        sfit_seconds_on(CLOCK_PROCESS_CPUTIME_ID) - sfit_seconds_on(watch->own_clock);
    const bool ran = watch->called || caller > watch->caller_seconds ||
                     others - watch->others_seconds > WORKING_SHARE * interval;
    watch->called = false;
    watch->caller_seconds = caller;
    watch->others_seconds = others;
    return ran;
}

static void update_report(sfit_watch *watch, const sfit_queue *queue) {
    sfit_heartbeat *report = &watch->own.report;
    const sfit_heartbeat *device = &watch->device;
    report->waiting = watch->waiting || device->waiting;
    if (!(report->waiting || report->leaving) || queue->rounds != watch->rounds) {
        watch->moved_at = watch->now;
        watch->rounds = queue->rounds;
    }
    report->started = queue->started + device->started;
    report->finished = queue->finished + device->finished;
    report->idle_seconds = watch->now - watch->ran_at;
    report->stuck_seconds = watch->now - watch->moved_at;
    (void)snprintf(report->label, sizeof report->label, "%s",
                   device->label[0] && !watch->waiting ? device->label : sfit_queue_label(queue));
    take_note(watch, watch->rank, &watch->own);
}

static void send_report(sfit_watch *watch, sfit_link *link) {
    const int32_t first = watch->rank == HUB ? HUB + 1 : HUB;
    const int32_t end = watch->rank == HUB ? watch->size : HUB + 1;
    for (int32_t rank = first; rank < end; rank++) {
        sfit_error cause;
        if (sfit_link_post(link, rank, &watch->own, &cause) != SFIT_OK) {
            sfit_error_prefix(&cause, "cannot be reached");
            blame(watch, link, rank, cause.message);
        }
    }
}

static void fetch_notes(sfit_watch *watch, sfit_link *link) {
    for (int32_t from = 0; from >= 0 && !has_ended(watch);) {
        sfit_note note;
        sfit_error cause;
        if (sfit_link_fetch(link, &note, &from, &cause) != SFIT_OK) {
            confess(watch, link, cause.message);
        } else if (from >= 0) {
            take_note(watch, from, &note);
        }
    }
}

void sfit_watch_advance(sfit_watch *watch, const sfit_queue *queue, sfit_link *link) {
    const double real_now = sfit_seconds();
    watch->now += fmin(real_now - watch->real_now, watch->patience / 4);
    watch->real_now = real_now;
    if (watch->now - watch->looked_at < LOOK_SECONDS || has_ended(watch)) {
        return;
    }
    watch->looked_at = watch->now;
    const double interval = watch->now - watch->reported_at;
    const bool hurry = watch->own.report.leaving && watch->rank != HUB;
    const bool due = interval >= (hurry ? 4 * LOOK_SECONDS : fmin(0.5, watch->patience / 16));
    if (due && has_run(watch, interval)) {
        watch->worked_at = watch->ran_at = watch->now;
    }
    if (watch->file_waits > 0 && watch->now - watch->worked_at < FILE_PATIENCE_SECONDS) {
        watch->ran_at = watch->now;
    }
    update_report(watch, queue);
    fetch_notes(watch, link);
    look_at_neighbours(watch, link);
    if (watch->rank == HUB) {
        look_at_all(watch, link);
    } else {
        look_at_peer(watch, link, HUB);
    }
    if (due && !has_ended(watch)) {
        watch->reported_at = watch->now;
        send_report(watch, link);
    }
}

void sfit_watch_fail(sfit_watch *watch, const sfit_queue *queue, sfit_link *link,
                     const char *cause) {
    if (!has_ended(watch)) {
        update_report(watch, queue); /* the last one may be several exchanges old */
        confess(watch, link, cause);
    }
}

void sfit_watch_leave(sfit_watch *watch, sfit_status status, const sfit_error *error) {
    watch->own.report.leaving = true;
    watch->own.status = status;
    if (status != SFIT_OK) {
        sfit_error_set(&watch->own.error, "%s", error ? error->message : "failed");
    }
}
