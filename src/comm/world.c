#include "comm/world.h"

#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"
#include "comm/comm.h"
#include "comm/launcher.h"
#include "comm/roll_call.h"
#include "comm/watch.h"
#include "device/backend.h"

#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_TIMEOUT_SECONDS 60
#define BUSY_NAP_SECONDS 0.001 /* of the world's thread, with exchanges under way and without */
#define IDLE_NAP_SECONDS 0.02
#define YIELD_SECONDS 0.002 /* a wait yields the core for this long, and then sleeps */

/* The world's thread opens and closes the link, because those calls cannot be given a deadline. */
typedef enum phase {
    OPENING,
    OPENED,
    RUNNING,
    CLOSING,
    CLOSED
} phase;

struct sfit_world {
    sfit_world_options options;
    sfit_hooks hooks;
    sfit_world_info info;
    pthread_t thread;
    _Atomic phase phase;
    atomic_bool signed_in;
    sfit_status thread_status;
    sfit_error thread_error;
    uint64_t *words;

    pthread_mutex_t lock; /* over the rest, while running */
    sfit_link *link;
    sfit_queue queue;
    sfit_watch watch;
};

static void nap(double seconds) {
    (void)nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
}

/* The rest of the time-out is for ending the job. */
static double patience(const sfit_world *world) {
    const double timeout = world->options.timeout_seconds;
    return timeout - fmin(timeout / 4, 5);
}

/* ---- Running ------------------------------------------------------------------------------- */

static void tell_caller(const sfit_world *world, sfit_status status, const sfit_error *error,
                        bool found_here) {
    if (world->options.on_lost) {
        world->options.on_lost(world->options.context, status, error->message, found_here);
    }
}

/* Gives an announcement time to go out. MPI is not called after this, so the buffers of
 * unfinished exchanges may be freed. */
static void mourn(sfit_world *world) {
    for (int i = 0; i < 10 && world->watch.found_here; i++) {
        int32_t from = -1;
        (void)sfit_link_fetch(world->link, NULL, &from, NULL);
        nap(BUSY_NAP_SECONDS);
    }
    const sfit_note *outcome = &world->watch.outcome;
    tell_caller(world, outcome->status, &outcome->error, world->watch.found_here);
}

/* With the lock held. `fault` is NULL, or a reason to break the world. */
static void advance(sfit_world *world, const char *fault) {
    sfit_watch *watch = &world->watch;
    if (watch->outcome.kind != SFIT_NOTE_REPORT) {
        return;
    }
    sfit_error cause;
    if (!fault && sfit_queue_advance(&world->queue, world->link, &cause) != SFIT_OK) {
        fault = cause.message;
    }
    sfit_watch_advance(watch, &world->queue, world->link);
    if (fault) {
        sfit_watch_fail(watch, &world->queue, world->link, fault);
    }
    if (watch->outcome.kind == SFIT_NOTE_LOST) {
        mourn(world);
    }
}

static void enter(sfit_world *world) {
    (void)pthread_mutex_lock(&world->lock);
    world->watch.called = true;
}

/* Unlocks, and fails if the world is broken. */
static sfit_status depart(sfit_world *world, sfit_error *error) {
    const bool lost = world->watch.outcome.kind == SFIT_NOTE_LOST;
    (void)pthread_mutex_unlock(&world->lock);
    return lost ? SFIT_FAIL(error, SFIT_RANK_LOST, "%s", world->watch.outcome.error.message)
                : SFIT_OK;
}

sfit_status sfit_world_progress(sfit_world *world, sfit_error *error) {
    if (!world) {
        return SFIT_OK;
    }
    enter(world);
    advance(world, NULL);
    return depart(world, error);
}

void sfit_world_await_files(sfit_world *world, bool waiting) {
    if (world) {
        enter(world);
        world->watch.file_waits += waiting ? 1 : -(world->watch.file_waits > 0);
        (void)depart(world, NULL);
    }
}

sfit_status sfit_world_hear(sfit_world *world, const sfit_device_news *news, sfit_error *error) {
    if (!world) {
        return SFIT_OK;
    }
    enter(world);
    sfit_heartbeat *device = &world->watch.device;
    device->started += news->started;
    device->finished += news->finished;
    device->waiting = news->waiting;
    (void)snprintf(device->label, sizeof device->label, "%s", news->label ? news->label : "");
    world->watch.moved_at = news->moved ? world->watch.now : world->watch.moved_at;
    advance(world, NULL);
    return depart(world, error);
}

sfit_status sfit_world_abandon(sfit_world *world, sfit_error *error) {
    if (world) {
        enter(world);
        advance(world, error ? error->message : "no cause was given");
        (void)depart(world, error);
    }
    return SFIT_RANK_LOST;
}

sfit_status sfit_world_start(sfit_world *world, const sfit_comm_task *tasks, size_t count,
                             uint64_t *mark, sfit_error *error) {
    enter(world);
    sfit_error cause;
    sfit_status status = SFIT_OK;
    for (size_t i = 0; i < count && status == SFIT_OK; i++) {
        status = sfit_queue_add(&world->queue, &tasks[i], &cause);
    }
    *mark = world->queue.started;
    advance(world, status == SFIT_OK ? NULL : cause.message);
    return depart(world, error);
}

/* Returns when the mark is reached or the world has ended; the watch sees to one or the other. */
sfit_status sfit_world_wait(sfit_world *world, uint64_t mark, sfit_error *error) {
    enter(world);
    sfit_watch *watch = &world->watch;
    watch->waiting = !watch->own.report.leaving;
    double moved_at = sfit_seconds();
    for (;;) {
        const uint64_t rounds = world->queue.rounds;
        watch->called = true;
        advance(world, NULL);
        if (world->queue.finished >= mark || watch->outcome.kind != SFIT_NOTE_REPORT) {
            break;
        }
        moved_at = world->queue.rounds != rounds ? watch->real_now : moved_at;
        const double waited = watch->real_now - moved_at;
        if (waited < YIELD_SECONDS) {
            (void)sched_yield();
        } else {
            nap(fmin(waited / 128, BUSY_NAP_SECONDS));
        }
    }
    watch->waiting = false;
    return depart(world, error);
}

sfit_status sfit_world_run(sfit_world *world, sfit_comm_task task, const char *what,
                           sfit_error *error) {
    uint64_t mark = 0;
    (void)snprintf(task.label, sizeof task.label, "%s", what);
    SFIT_TRY(sfit_world_start(world, &task, 1, &mark, error));
    return sfit_world_wait(world, mark, error);
}

/* ---- The world's thread -------------------------------------------------------------------- */

static void keep_going(sfit_world *world) {
    for (phase now = world->phase; now < CLOSING; now = world->phase) {
        bool busy = false;
        if (now == RUNNING && pthread_mutex_trylock(&world->lock) == 0) {
            advance(world, NULL);
            busy = world->queue.finished < world->queue.started;
            (void)pthread_mutex_unlock(&world->lock);
        }
        nap(busy ? BUSY_NAP_SECONDS : IDLE_NAP_SECONDS);
    }
}

static void *serve(void *argument) {
    sfit_world *world = argument;
    /* The launcher knows nothing of a communicator of the caller's. */
    world->signed_in = !world->options.mpi_communicator && sfit_roll_call_open();
    world->thread_status = sfit_link_open(&world->options, sizeof(sfit_note), &world->link,
                                          &world->info, &world->thread_error);
    if (world->thread_status == SFIT_OK) {
        world->phase = OPENED;
        keep_going(world);
        if (world->watch.outcome.kind != SFIT_NOTE_LOST) {
            world->thread_status = sfit_link_close(world->link, &world->thread_error);
        }
    }
    if (world->signed_in && world->watch.outcome.kind != SFIT_NOTE_LOST) {
        sfit_roll_call_close();
    }
    world->phase = CLOSED;
    return NULL;
}

/* The thread, and those that MPI starts from it, leave signals to the caller's. */
static sfit_status start_thread(sfit_world *world, sfit_error *error) {
    sigset_t all, before;
    (void)sigfillset(&all);
    (void)pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(&world->thread, NULL, serve, world);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure == 0 ? SFIT_OK : SFIT_FAIL(error, SFIT_NO_MEMORY, "cannot start a thread");
}

static bool await_phase(const sfit_world *world, phase wanted) {
    double before = sfit_seconds();
    for (double left = patience(world); world->phase < wanted && left > 0;) {
        nap(2 * BUSY_NAP_SECONDS);
        const double now = sfit_seconds();
        left -= fmin(now - before, patience(world) / 4);
        before = now;
    }
    return world->phase >= wanted;
}

/* The thread is stuck inside MPI and may wake, so the world is never freed. */
static sfit_status give_up(sfit_world *world, const sfit_error *cause, sfit_error *error) {
    (void)pthread_detach(world->thread);
    tell_caller(world, SFIT_RANK_LOST, cause, true);
    return SFIT_FAIL(error, SFIT_RANK_LOST, "%s", cause->message);
}

/* Stops the thread and frees the world. A failure here comes second to `status`. */
static sfit_status close_world(sfit_world *world, sfit_status status, sfit_error *error) {
    phase now = world->phase;
    if (now < CLOSING) {
        (void)atomic_compare_exchange_strong(&world->phase, &now, CLOSING);
    }
    if (!await_phase(world, CLOSED)) {
        sfit_error cause;
        sfit_error_set(&cause, "rank %d has waited %.3g s for the others in MPI_Finalize",
                       world->info.rank, patience(world));
        return give_up(world, &cause, error);
    }
    (void)pthread_join(world->thread, NULL);
    if (status == SFIT_OK && world->thread_status != SFIT_OK) {
        status = SFIT_FAIL(error, world->thread_status, "%s", world->thread_error.message);
    }
    sfit_queue_destroy(&world->queue);
    sfit_watch_destroy(&world->watch);
    sfit_release(world->words);
    sfit_release(world);
    return status;
}

/* ---- Joining and leaving ------------------------------------------------------------------- */

static sfit_status report_absence(sfit_world *world, int32_t size, sfit_error *error) {
    const double spare = world->options.timeout_seconds - patience(world);
    const int32_t absent =
        world->signed_in ? sfit_roll_call_absent(&world->hooks, size, spare / 2) : -1;
    sfit_error cause;
    if (absent >= 0) {
        sfit_error_set(&cause, "rank %d of %d has not arrived in %.3g s (waiting in: start-up)",
                       absent, size, patience(world));
    } else {
        sfit_error_set(&cause,
                       "the %d ranks have not all met in %.3g s (waiting in: start-up); check that "
                       "their machines can reach each other, or allow a longer time-out",
                       size, patience(world));
    }
    return give_up(world, &cause, error);
}

static sfit_status furnish(sfit_world *world, sfit_error *error) {
    SFIT_TRY(sfit_queue_create(&world->queue, &world->hooks, world->info.size, error));
    SFIT_TRY(sfit_watch_create(&world->watch, &world->hooks, &world->info, patience(world),
                               world->thread, error));
    world->words = sfit_allocate(&world->hooks, (size_t)world->info.size, sizeof *world->words);
    if (!world->words) {
        return SFIT_FAIL_MEMORY(error);
    }
    world->phase = RUNNING;
    const sfit_comm_task meet = {SFIT_TASK_GATHER, .to = (char *)world->watch.members,
                                 .bytes = sizeof(sfit_member)};
    SFIT_TRY(sfit_world_run(world, meet, "start-up", error));
    enter(world);
    world->watch.introduced = true;
    return depart(world, error);
}

static sfit_status open_world(const sfit_world_options *options, const sfit_launcher *launcher,
                              sfit_world **opened, sfit_error *error) {
    sfit_hooks hooks;
    SFIT_TRY(sfit_hooks_read(options->hooks, &hooks, error));
    sfit_world *world = sfit_allocate(&hooks, 1, sizeof *world);
    if (!world) {
        return SFIT_FAIL_MEMORY(error);
    }
    *world = (sfit_world){.options = *options, .hooks = hooks, .lock = PTHREAD_MUTEX_INITIALIZER};
    world->options.hooks = &world->hooks;
    sfit_status status = start_thread(world, error);
    if (status != SFIT_OK) {
        sfit_release(world);
        return status;
    }
    if (!await_phase(world, OPENED)) {
        return report_absence(world, launcher->size, error);
    }
    if (world->phase == CLOSED) {
        return close_world(world, SFIT_OK, error);
    }
    status = sfit_launcher_check(launcher, options->ranks, world->info.size, error);
    status = status == SFIT_OK ? furnish(world, error) : status;
    if (status != SFIT_OK) {
        return close_world(world, status, error);
    }
    sfit_log(&world->hooks, SFIT_LOG_INFO, "joined as rank %d of %d", world->info.rank,
             world->info.size);
    *opened = world;
    return SFIT_OK;
}

sfit_status sfit_world_join(const sfit_world_options *options, sfit_world **world,
                            sfit_error *error) {
    *world = NULL;
    sfit_world_options own;
    sfit_versioned_read(&own, sizeof own, options);
    if (own.ranks < 0 || !isfinite(own.timeout_seconds) || own.timeout_seconds < 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "a world's ranks and time-out cannot be negative");
    }
    own.timeout_seconds = own.timeout_seconds > 0 ? own.timeout_seconds : DEFAULT_TIMEOUT_SECONDS;
    if (own.mpi_communicator) {
        return sfit_link_started() ? open_world(&own, &(sfit_launcher){0}, world, error)
                                   : SFIT_FAIL(error, SFIT_INVALID,
                                               "`mpi_communicator` needs a build with MPI, and a "
                                               "caller that has initialised it");
    }
    const sfit_launcher launcher = sfit_launcher_find();
    if (sfit_link_started()) {
        return open_world(&own, &launcher, world, error);
    }
    if (!launcher.speaks_mpi || launcher.size == 1) {
        return sfit_launcher_check(&launcher, own.ranks, 1, error);
    }
    if (launcher.size != 0) {
        SFIT_TRY(sfit_launcher_check(&launcher, own.ranks, launcher.size, error));
    }
    return open_world(&own, &launcher, world, error);
}

sfit_status sfit_world_leave(sfit_world *world, sfit_status status, sfit_error *error) {
    if (!world) {
        return status;
    }
    enter(world);
    sfit_watch_leave(&world->watch, status, error);
    (void)depart(world, NULL);
    (void)sfit_world_wait(world, UINT64_MAX, NULL);
    const sfit_note *outcome = &world->watch.outcome;
    if (outcome->status != SFIT_OK) {
        sfit_error_set(error, "%s", outcome->error.message);
    }
    return close_world(world, outcome->status, error);
}

/* ---- Describing ---------------------------------------------------------------------------- */

void sfit_world_describe(const sfit_world *world, sfit_world_info *info) {
    sfit_world_info own = world ? world->info : (sfit_world_info){.size = 1, .local_size = 1};
    own.timeout_seconds = world ? world->options.timeout_seconds : DEFAULT_TIMEOUT_SECONDS;
    own.launched = sfit_launcher_find().name != NULL;
    sfit_link_describe(&own);
    sfit_versioned_write(info, &own, sizeof own);
}

void sfit_world_describe_device(const sfit_world *world, sfit_device device,
                                sfit_device_info *info) {
    const sfit_backend *backend = sfit_backend_for(device);
    if (!backend || !backend->describe_own) {
        sfit_device_describe(device, info);
        return;
    }
    const sfit_device_config config = {.local_rank = sfit_world_local_rank(world),
                                       .local_size = sfit_world_local_size(world)};
    sfit_device_info own = SFIT_INIT(sfit_device_info);
    backend->describe_own(&config, &own);
    sfit_versioned_write(info, &own, sizeof own);
}

const sfit_hooks *sfit_world_hooks(const sfit_world *world) {
    return world ? &world->hooks : NULL;
}

int32_t sfit_world_rank(const sfit_world *world) {
    return world ? world->info.rank : 0;
}

int32_t sfit_world_size(const sfit_world *world) {
    return world ? world->info.size : 1;
}

int32_t sfit_world_local_rank(const sfit_world *world) {
    return world ? world->info.local_rank : 0;
}

int32_t sfit_world_local_size(const sfit_world *world) {
    return world ? world->info.local_size : 1;
}

uint64_t *sfit_world_words(sfit_world *world) {
    return world->words;
}
