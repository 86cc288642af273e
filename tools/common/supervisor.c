#include "common/supervisor.h"

#include "common/process.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define ADDRESS_VARIABLE "SPIKEFIT_SUPERVISOR"
#define TICK_MILLISECONDS 20
#define WITNESS_SECONDS 0.5 /* for a survivor to say what a dead rank was needed for */
#define CLEAN_UP_SECONDS 3  /* for mpirun to end */

typedef struct message {
    int32_t rank;
    int32_t exit_status; /* RUNNING in a rank's first message */
    sfit_error fault;
} message;

enum {
    RUNNING = -1
};

static sfit_status fail_with_errno(const char *what, sfit_error *error) {
    return SFIT_TOOL_FAIL(error, SFIT_IO, "cannot %s: %s", what, strerror(errno));
}

/* ---- In a rank ----------------------------------------------------------------------------- */

static int supervisor_socket = -1;

bool sfit_supervisor_report(int exit_status, const char *fault) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    message said = {rank != NULL ? (int32_t)strtol(rank, NULL, 10) : 0, exit_status, {""}};
    sfit_tool_error(&said.fault, "%s", fault != NULL ? fault : "");
    return supervisor_socket >= 0 && send(supervisor_socket, &said, sizeof said, MSG_NOSIGNAL) > 0;
}

sfit_status sfit_supervisor_connect(sfit_error *error) {
    const char *name = getenv(ADDRESS_VARIABLE);
    if (name == NULL) {
        return SFIT_OK;
    }
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
    const size_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    const int own = supervisor_socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    /* The supervisor never writes, so the only event on the socket is its closing. */
    if (own < 0 || connect(own, (struct sockaddr *)&address, (socklen_t)length) != 0 ||
        fcntl(own, F_SETOWN, getpid()) != 0 || fcntl(own, F_SETSIG, SIGKILL) != 0 ||
        fcntl(own, F_SETFL, O_ASYNC) != 0 || !sfit_supervisor_report(RUNNING, NULL)) {
        return fail_with_errno("reach the process that started the ranks", error);
    }
    return SFIT_OK;
}

/* ---- Starting mpirun ----------------------------------------------------------------------- */

/* Defaults, which the user's environment overrides. PRTE's are for Open MPI 5. */
static const char *const environment[][2] = {
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
    /* One machine: no ssh, no probing of network cards, and no ptrace, which containers deny. */
    {"OMPI_MCA_plm_rsh_agent", ""},
    /* Slurm's name for this node need not be one that mpirun knows as its own. */
    {"OMPI_MCA_ras", "^slurm"},
    {"OMPI_MCA_plm", "^slurm"},
    {"PRTE_MCA_ras", "^slurm"},
    {"PRTE_MCA_plm", "^slurm"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
    {"OMPI_MCA_orte_execute_quiet", "1"},
    {"PRTE_MCA_prte_execute_quiet", "1"},
    {"HOME", "/"}, /* Open MPI 5 does not start without one */
};

/* The words of this process's command line, each ended by a zero. */
static char *read_arguments(size_t *bytes) {
    FILE *file = fopen("/proc/self/cmdline", "re");
    char *text = NULL;
    FILE *copy = open_memstream(&text, bytes);
    for (int c = 0; file != NULL && copy != NULL && (c = getc(file)) != EOF;) {
        putc(c, copy);
    }
    return file != NULL && copy != NULL && fclose(copy) == 0 && fclose(file) == 0 ? text : NULL;
}

/* A shell or a notebook under srun has the address of that step's PMIx server, which mpirun would
 * take for its own. */
static void forget_outer_launcher(void) {
    for (char **entry = environ; *entry != NULL;) {
        char name[128];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        const bool theirs =
            (strncmp(name, "PMIX_", 5) == 0 && strncmp(name, "PMIX_MCA_", 9) != 0) ||
            strncmp(name, "PMI_", 4) == 0;
        entry = theirs && getenv(name) != NULL && unsetenv(name) == 0 ? environ : entry + 1;
    }
}

/* Runs in the child, and returns only on failure. */
static void exec_mpirun(int32_t ranks, const char *address) {
    char count[16], hosts[32], program[PATH_MAX] = "";
    snprintf(count, sizeof count, "%d", ranks);
    snprintf(hosts, sizeof hosts, "localhost:%d", ranks);
    char *const first[] = {SFIT_MPIRUN, "-n",   count,     "--host", hosts,  "--oversubscribe",
                           "--bind-to", "none", "--stdin", "none",   program};
    size_t bytes = 0, used = sizeof first / sizeof *first;
    char *text = read_arguments(&bytes);
    char **words = calloc(used + bytes + 1, sizeof *words);
    bool ready = text != NULL && words != NULL && setenv(ADDRESS_VARIABLE, address, 1) == 0 &&
                 readlink("/proc/self/exe", program, sizeof program - 1) > 0;
    for (size_t i = 0; i < sizeof environment / sizeof *environment; i++) {
        ready = ready && setenv(environment[i][0], environment[i][1], 0) == 0;
    }
    if (ready) {
        forget_outer_launcher();
        memcpy(words, first, sizeof first);
        for (size_t at = strlen(text) + 1; at < bytes; at += strlen(text + at) + 1) {
            words[used++] = text + at;
        }
        execv(words[0], words);
    }
    free(words);
    free(text);
}

/* In a session of its own, mpirun gets none of the terminal's signals. */
static pid_t start_mpirun(int32_t ranks, const char *address, const sigset_t *mask) {
    const pid_t parent = getpid(), child = fork();
    if (child != 0) {
        return child;
    }
    if (setsid() >= 0 && prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent &&
        sigprocmask(SIG_SETMASK, mask, NULL) == 0) {
        exec_mpirun(ranks, address);
    }
    sfit_process_note("cannot run %s: %s", SFIT_MPIRUN, strerror(errno));
    _exit(SFIT_EXIT_FAILED);
}

/* ---- Supervising --------------------------------------------------------------------------- */

typedef struct caller {
    pid_t process;
    int32_t rank; /* -1 until it has said */
    bool done;
} caller;

enum {
    SIGNALS,
    LISTENER,
    CALLERS
};

typedef struct job {
    int32_t ranks, connected;
    struct pollfd *sockets; /* the callers' come in the order they connected */
    caller *callers;
    pid_t mpirun; /* 0 once it has ended */
    int mpirun_status;
    int passed_signal;
    double now, deadline; /* by ticks, which stop while the job is suspended */
    bool death;
    int exit_status;
    sfit_error fault;
} job;

static void signal_ranks(const job *self, int number) {
    for (int32_t i = 0; i < self->connected; i++) {
        if (self->sockets[CALLERS + i].fd >= 0) {
            (void)kill(self->callers[i].process, number);
        }
    }
}

static void take_signal(job *self) {
    struct signalfd_siginfo info;
    if (read(self->sockets[SIGNALS].fd, &info, sizeof info) != sizeof info) {
        return;
    }
    if (info.ssi_signo == SIGTSTP) {
        signal_ranks(self, SIGSTOP);
        (void)raise(SIGSTOP);
        signal_ranks(self, SIGCONT);
    } else if (info.ssi_signo != SIGCHLD) {
        self->passed_signal = (int)info.ssi_signo;
        signal_ranks(self, self->passed_signal);
        self->deadline = self->connected < self->ranks ? 0 : self->deadline;
    }
}

static void take_caller(job *self) {
    const int socket = accept4(self->sockets[LISTENER].fd, NULL, NULL, SOCK_CLOEXEC);
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (socket < 0) {
        return;
    }
    if (self->connected == self->ranks ||
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.uid != geteuid()) {
        (void)close(socket);
        return;
    }
    self->sockets[CALLERS + self->connected] = (struct pollfd){socket, POLLIN, 0};
    self->callers[self->connected++] = (caller){.process = peer.pid, .rank = -1};
    if (self->connected == self->ranks && !self->death) {
        self->deadline = INT_MAX;
    }
}

static void hang_up(struct pollfd *socket) {
    if (socket->fd >= 0) {
        (void)close(socket->fd);
    }
    socket->fd = -1;
}

static void take_message(job *self, caller *from, struct pollfd *socket) {
    message said;
    if (recv(socket->fd, &said, sizeof said, 0) != sizeof said) {
        hang_up(socket);
        if (!from->done && self->fault.message[0] == '\0') {
            sfit_tool_error(&self->fault, "rank %d (process %d) died", from->rank, from->process);
            self->exit_status = SFIT_EXIT_FAILED;
            self->death = true;
            self->deadline = self->now + WITNESS_SECONDS;
        }
        return;
    }
    from->rank = said.rank;
    from->done = said.exit_status != RUNNING;
    if (said.fault.message[0] != '\0' && self->deadline > 0) {
        self->fault = said.fault;
        self->exit_status = said.exit_status;
        self->deadline = 0;
    } else if (from->done && self->exit_status == SFIT_EXIT_DONE) {
        self->exit_status = said.exit_status;
    }
}

/* Returns false once no child is left. The ranks become children if mpirun dies. */
static bool reap(job *self) {
    for (;;) {
        int status = 0;
        const pid_t child = waitpid(-1, &status, WNOHANG);
        if (child <= 0) {
            return child == 0;
        }
        if (child == self->mpirun) {
            self->mpirun = 0;
            self->mpirun_status = status;
        }
    }
}

/* Returns whether anything happened. */
static bool tick(job *self) {
    const int events = poll(self->sockets, CALLERS + (nfds_t)self->connected, TICK_MILLISECONDS);
    self->now += events == 0 ? TICK_MILLISECONDS / 1000.0 : 0;
    for (int32_t i = 0; events > 0 && i < self->connected; i++) {
        if (self->sockets[CALLERS + i].revents != 0) {
            take_message(self, &self->callers[i], &self->sockets[CALLERS + i]);
        }
    }
    if (events > 0 && self->sockets[LISTENER].revents != 0) {
        take_caller(self);
    }
    if (events > 0 && self->sockets[SIGNALS].revents != 0) {
        take_signal(self);
    }
    return events > 0;
}

static void end_everything(job *self) {
    for (int32_t i = LISTENER; i < CALLERS + self->connected; i++) {
        hang_up(&self->sockets[i]);
    }
    /* Otherwise it ends by itself, with the status of the first rank to die. */
    if (self->mpirun != 0 && self->connected < self->ranks) {
        (void)kill(self->mpirun, SIGTERM);
    }
    for (const double end = self->now + CLEAN_UP_SECONDS; reap(self) && self->now < end;) {
        (void)tick(self);
    }
    if (self->mpirun != 0 && kill(self->mpirun, SIGKILL) == 0) {
        (void)waitpid(self->mpirun, NULL, 0);
    }
}

static int32_t first_absent(const job *self) {
    for (int32_t rank = 0;; rank++) {
        bool here = false;
        for (int32_t i = 0; i < self->connected; i++) {
            here = here || self->callers[i].rank == rank;
        }
        if (!here) {
            return rank;
        }
    }
}

static void explain(job *self, bool mpirun_ended_first) {
    const int status = self->mpirun_status;
    const int ranks_signal = WIFEXITED(status) ? WEXITSTATUS(status) - 128 : 0;
    const bool early = self->connected < self->ranks;
    if (self->passed_signal != 0 && (early || ranks_signal == self->passed_signal)) {
        sigset_t none;
        (void)sigemptyset(&none);
        (void)raise(self->passed_signal);
        (void)sigprocmask(SIG_SETMASK, &none, NULL);
    }
    if (mpirun_ended_first && WIFSIGNALED(status)) {
        sfit_tool_error(&self->fault, "mpirun was ended by signal %d", WTERMSIG(status));
    } else if (self->death && ranks_signal > 0) {
        sfit_tool_error(&self->fault, "%s; signal %d%s", self->fault.message, ranks_signal,
                        ranks_signal == SIGKILL ? ", which is also how a lack of memory ends" : "");
    } else if (early && !self->death) {
        sfit_tool_error(&self->fault, "rank %d of %d has not arrived (waiting in: start-up)%s",
                        first_absent(self), self->ranks,
                        mpirun_ended_first ? "; OMPI_MCA_orte_execute_quiet=0 lets mpirun say why"
                                           : "");
    }
    if (self->fault.message[0] != '\0') {
        sfit_process_note("%s", self->fault.message);
        self->exit_status = self->exit_status != 0 ? self->exit_status : SFIT_EXIT_FAILED;
    }
}

static int supervise(job *self) {
    for (bool busy = true; (busy || self->mpirun != 0) && self->now < self->deadline;) {
        (void)reap(self);
        busy = tick(self);
    }
    const bool mpirun_ended_first = self->mpirun == 0;
    end_everything(self);
    explain(self, mpirun_ended_first);
    return self->exit_status;
}

/* The kernel picks an unused abstract name, so there is no file to leave behind. */
static int listen_at(struct sockaddr_un *address) {
    const int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    socklen_t length = sizeof *address;
    const bool ready = listener >= 0 &&
                       bind(listener, (struct sockaddr *)address, sizeof(sa_family_t)) == 0 &&
                       getsockname(listener, (struct sockaddr *)address, &length) == 0 &&
                       listen(listener, SOMAXCONN) == 0;
    return ready ? listener : -1;
}

static sfit_status start(job *self, sfit_error *error) {
    static const int taken[] = {SIGINT, SIGTERM, SIGUSR1, SIGTSTP, SIGCHLD};
    sigset_t signals, before;
    (void)sigemptyset(&signals);
    for (size_t i = 0; i < sizeof taken / sizeof *taken; i++) {
        (void)sigaddset(&signals, taken[i]);
    }
    if (sfit_process_heeds_hangup()) {
        (void)sigaddset(&signals, SIGHUP);
    }
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    self->sockets[LISTENER] = (struct pollfd){listen_at(&address), POLLIN, 0};
    self->sockets[SIGNALS] = (struct pollfd){signalfd(-1, &signals, SFD_CLOEXEC), POLLIN, 0};
    if (self->sockets[LISTENER].fd < 0 || self->sockets[SIGNALS].fd < 0 ||
        signal(SIGCHLD, SIG_DFL) == SIG_ERR || sigprocmask(SIG_BLOCK, &signals, &before) != 0 ||
        prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
        return fail_with_errno("prepare to start the ranks", error);
    }
    self->mpirun = start_mpirun(self->ranks, address.sun_path + 1, &before);
    return self->mpirun > 0 ? SFIT_OK : fail_with_errno("start the ranks", error);
}

sfit_status sfit_supervisor_run(int32_t ranks, double timeout_seconds, sfit_error *error) {
    job self = {.ranks = ranks,
                .sockets = calloc(CALLERS + (size_t)ranks, sizeof(struct pollfd)),
                .callers = calloc((size_t)ranks, sizeof(caller)),
                .deadline = 0.9 * timeout_seconds};
    const sfit_status status = self.sockets != NULL && self.callers != NULL
                                   ? start(&self, error)
                                   : SFIT_TOOL_FAIL_MEMORY(error);
    if (status == SFIT_OK) {
        _exit(supervise(&self));
    }
    free(self.sockets);
    free(self.callers);
    return status;
}
