/* Ranks that exchange a few words while one of them misbehaves as told: in ways that the real
 * program cannot be made to from outside. */
#include "common/launch.h"
#include "common/process.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define ACTS "compute|delegate|poll|hang|leave|fail|refuse|vanish|write"

enum {
    COMPUTE,  /* for a long time, without calling the library */
    DELEGATE, /* the same on another thread, while this one sleeps */
    POLL,     /* short sleeps, as when a slow disk is read */
    HANG,
    LEAVE,
    FAIL,   /* alone */
    REFUSE, /* all together */
    VANISH,
    WRITE /* one long sleep, as in a slow fsync */
};

typedef struct part {
    int act;
    int64_t rank;
    double seconds;
} part;

static double now(void) {
    struct timespec time = {0};
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void *take_time(void *argument) {
    const part *self = argument;
    for (const double end = now() + self->seconds; now() < end;) {
        if (self->act == POLL) {
            (void)usleep(100000);
        }
    }
    return NULL;
}

static sfit_status act(part *self, sfit_world *world, sfit_error *error) {
    pthread_t thread;
    switch (self->act) {
    case DELEGATE:
        return pthread_create(&thread, NULL, take_time, self) == 0 &&
                       pthread_join(thread, NULL) == 0
                   ? SFIT_OK
                   : SFIT_TOOL_FAIL_MEMORY(error);
    case HANG: /* after files that were waited for */
        sfit_world_await_files(world, true);
        sfit_world_await_files(world, false);
        (void)pause();
        return SFIT_OK;
    case WRITE:
        sfit_world_await_files(world, true);
        (void)usleep((useconds_t)(1e6 * self->seconds));
        sfit_world_await_files(world, false);
        return SFIT_OK;
    case FAIL:
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "a bad file");
    case VANISH:
        (void)raise(SIGKILL);
        return SFIT_OK;
    default:
        (void)take_time(self);
        return SFIT_OK;
    }
}

static sfit_status play(part *self, sfit_world *world, sfit_error *error) {
    sfit_world_info info = SFIT_INIT(sfit_world_info);
    sfit_world_describe(world, &info);
    SFIT_TOOL_TRY(sfit_world_settle(world, SFIT_OK, "the first act", error));
    if (self->act == REFUSE) {
        return SFIT_TOOL_FAIL(error, SFIT_DOES_NOT_FIT, "too big for all");
    }
    if (info.rank == self->rank && self->act == LEAVE) {
        return SFIT_OK;
    }
    if (info.rank == self->rank) {
        SFIT_TOOL_TRY(act(self, world, error));
    }
    return sfit_world_settle(world, SFIT_OK, "the second act", error);
}

int main(int argc, char **argv) {
    static const sfit_flag flags[] = {
        {"--act", ACTS, "what to do", SFIT_FLAG_CHOICE, .offset = offsetof(part, act)},
        {"--by", "RANK", "who does it", SFIT_FLAG_INTEGER, .offset = offsetof(part, rank)},
        {"--for", "SECONDS", "how long", SFIT_FLAG_NUMBER, .offset = offsetof(part, seconds)},
        {0},
    };
    part self = {0};
    sfit_settings settings = {.device = SFIT_CHOOSE_CPU};
    const sfit_command command = {
        "actor", "[flags]", "Misbehaves on one rank.",
        .groups = {{"The part", flags, &self}, sfit_settings_flags(&settings)}};
    const int parsed = sfit_flags_parse(&command, argc, argv);
    if (parsed != SFIT_FLAGS_PARSED) {
        return parsed;
    }
    sfit_error error;
    sfit_status status = sfit_launch_begin(&settings, &error);
    /* Training outlasts SIGTERM too, which Open MPI 5 sends the moment that a rank dies. */
    (void)signal(SIGTERM, SIG_IGN);
    status = status == SFIT_OK ? play(&self, settings.world, &error) : status;
    return sfit_launch_finish(&settings, status, false, &error);
}
