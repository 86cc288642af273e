#include "common/launch.h"

#include "common/process.h"
#include "common/share.h"
#include "common/supervisor.h"
#include "device/cpu/cores.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

/* A launcher kills the rest as soon as one rank exits, so the one that reports goes first. */
#define REPORT_MILLISECONDS 200

/* Open MPI's mpirun or daemon on this machine, in a job that spans several; otherwise 0. */
static _Atomic pid_t launcher;

static void nap(long milliseconds) {
    (void)nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
}

/* The nearest ancestor that is one: a script may stand in between. */
static pid_t find_launcher(void) {
    static const char *const names[] = {"mpirun", "mpiexec", "orte", "prte"};
    pid_t process = getenv("OMPI_COMM_WORLD_RANK") != NULL ? getppid() : 0;
    while (process > 1) {
        char line[256];
        snprintf(line, sizeof line, "/proc/%d/stat", process);
        FILE *file = fopen(line, "re");
        if (file == NULL) {
            return 0;
        }
        const bool read = fgets(line, sizeof line, file) != NULL;
        fclose(file);
        /* "<process> (<name>) <state> <parent> ..." */
        const char *name = strchr(line, '('), *rest = strrchr(line, ')');
        if (!read || name == NULL || rest == NULL) {
            return 0;
        }
        for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
            if (strncmp(name + 1, names[i], strlen(names[i])) == 0) {
                return process;
            }
        }
        process = (pid_t)strtol(rest + strlen(") S "), NULL, 10);
    }
    return 0;
}

/* Left alone, it would wait many minutes for a machine that is cut off. Asked twice, it stops
 * waiting, and this process goes with it. */
static void dismiss_launcher(void) {
    for (int i = 0; i < 20; i++) {
        if (kill(launcher, SIGTERM) != 0) {
            return;
        }
        nap(20);
    }
    (void)kill(launcher, SIGKILL);
}

static void end_process(void *context, sfit_status status, const char *message, bool found_here) {
    (void)context;
    const int exit_status = sfit_process_exit_status(status);
    if (sfit_supervisor_report(exit_status, message)) {
        _exit(exit_status);
    }
    if (found_here) {
        sfit_process_note("%s", message);
    }
    nap(REPORT_MILLISECONDS);
    if (status == SFIT_RANK_LOST && launcher != 0) {
        dismiss_launcher();
    }
    _exit(exit_status);
}

static _Atomic pid_t parent;

/* The kernel also signals when only the thread that started this process ends. */
static void follow_parent(int number) {
    (void)number;
    if (getppid() != parent) {
        (void)raise(SIGKILL);
    }
}

/* No rank outlives its launcher. */
static void tie_to_parent(void) {
    const struct sigaction action = {.sa_handler = follow_parent, .sa_flags = SA_RESTART};
    parent = getppid();
    if (sigaction(SIGRTMIN, &action, NULL) == 0) {
        (void)prctl(PR_SET_PDEATHSIG, SIGRTMIN);
    }
}

/* Under OMP_PROC_BIND, OpenMP binds this thread to one place as it loads, and the loader's threads
 * and every rank would inherit that. */
static void take_all_places(void) {
    sfit_cpu_set allowed;
    (void)sfit_cores_allowed(&allowed);
    (void)sched_setaffinity(0, sizeof allowed, allowed.words);
}

sfit_status sfit_launch_begin(sfit_settings *settings, sfit_error *error) {
    take_all_places();
    if (settings->ranks == 1) {
        return SFIT_OK;
    }
    sfit_world_info info = SFIT_INIT(sfit_world_info);
    sfit_world_describe(NULL, &info);
    const sfit_world_options options = {
        .struct_size = sizeof options,
        .ranks = (int32_t)settings->ranks,
        .timeout_seconds = settings->timeout > 0 ? settings->timeout : info.timeout_seconds,
        .on_lost = end_process,
    };
    if (!info.launched && options.ranks > 1) {
        return info.built ? sfit_supervisor_run(options.ranks, options.timeout_seconds, error)
                          : SFIT_TOOL_FAIL(error, SFIT_UNSUPPORTED, "--ranks %d: %s", options.ranks,
                                           info.library);
    }
    if (info.launched) {
        tie_to_parent();
        SFIT_TOOL_TRY(sfit_supervisor_connect(error));
    }
    SFIT_TOOL_TRY(sfit_world_join(&options, &settings->world, error));
    if (settings->world == NULL) {
        return SFIT_OK;
    }
    sfit_world_describe(settings->world, &info);
    settings->ranks = info.size;
    launcher = info.local_size < info.size ? find_launcher() : 0;
    return sfit_share_find(settings, error);
}

int sfit_launch_finish(sfit_settings *settings, sfit_status status, bool stopped,
                       sfit_error *error) {
    sfit_world_info info = SFIT_INIT(sfit_world_info);
    sfit_world_describe(settings->world, &info);
    status = sfit_world_leave(settings->world, status, error);
    settings->world = NULL;
    int exit_status =
        info.rank == 0 ? sfit_process_finish(status, error) : sfit_process_exit_status(status);
    exit_status = stopped && exit_status == SFIT_EXIT_DONE ? SFIT_EXIT_STOPPED : exit_status;
    if (sfit_supervisor_report(exit_status, NULL) && info.size > 1) {
        return SFIT_EXIT_DONE; /* the supervisor exits with it, and mpirun has nothing to abort */
    }
    if (info.rank != 0 && exit_status != SFIT_EXIT_DONE) {
        nap(REPORT_MILLISECONDS);
    }
    return exit_status;
}
