#include "comm/launcher.h"

#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The innermost first: mpirun's processes also inherit the variables of a Slurm step. A batch
 * script has SLURM_NTASKS without being one of the tasks, so that is no sign. */
static const struct {
    const char *name, *size, *rank;
} launchers[] = {
    {"mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
    {"torchrun", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
    {"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"},
    {"mpiexec", "PMI_SIZE", "PMI_RANK"},
};

static int32_t number_in(const char *variable) {
    const char *text = getenv(variable);
    const long number = text ? strtol(text, NULL, 10) : 0;
    return number > 0 && number <= INT32_MAX ? (int32_t)number : 0;
}

/* `srun --pty bash` launched the shell, not what is typed into it. The tasks of an srun that is
 * typed there inherit the variable, but have no terminal. */
static bool is_in_slurms_shell(void) {
    const int32_t task = number_in("SLURM_TASK_PID");
    if (!getenv("SLURM_PTY_PORT") || task == getpid()) {
        return false;
    }
    char path[32], input[16] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/fd/0", task);
    return readlink(path, input, sizeof input - 1) < 0 || strstr(input, "/dev/pts/") == input;
}

sfit_launcher sfit_launcher_find(void) {
    const bool pmix = getenv("PMIX_RANK") != NULL;
    const bool speaks_mpi = pmix || getenv("PMI_RANK") || getenv("OMPI_COMM_WORLD_RANK");
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++) {
        const int32_t size = number_in(launchers[i].size);
        const bool is_step = strcmp(launchers[i].name, "srun") == 0;
        /* MPICH's mpiexec starts its processes from a step of one task. */
        const bool holds_a_launch = is_step && size == 1 && number_in("PMI_SIZE") > 1;
        if (size > 0 && getenv(launchers[i].rank) && !holds_a_launch) {
            /* A step of one task, such as a notebook's, is only a place to work in. */
            const bool launched = i == 0 || (size > 1 && !(is_step && is_in_slurms_shell()));
            return launched ? (sfit_launcher){launchers[i].name, size, speaks_mpi}
                            : (sfit_launcher){0};
        }
    }
    return (sfit_launcher){pmix ? "the launcher" : NULL, 0, pmix};
}

sfit_status sfit_launcher_check(const sfit_launcher *launcher, int32_t wanted, int32_t size,
                                sfit_error *error) {
    if (launcher->size != 0 && size != launcher->size) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s started %d processes, but MPI finds a world of %d, so each would "
                         "train alone; use Open MPI's mpirun%s, or srun --mpi=pmix, or if each is "
                         "meant to work alone, give it --ranks 1",
                         launcher->name, launcher->size, size,
                         *SFIT_MPIRUN ? " (" SFIT_MPIRUN ")" : "");
    }
    if (wanted == 0 || wanted == size) {
        return SFIT_OK;
    }
    if (!launcher->name) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%d ranks were asked for, but the world has %d; start them with mpirun",
                         wanted, size);
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%d ranks were asked for, but %s started %d; give it the same number, or "
                     "leave the number to it",
                     wanted, launcher->name, size);
}
