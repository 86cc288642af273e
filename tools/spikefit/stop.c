#include "stop.h"

#include "base/clock.h"
#include "common/process.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

/* Launchers often deliver one signal twice, to the process and to its group. */
#define SAME_REQUEST_MILLISECONDS 500

/* When the first signal came, or 0. Any thread may run the handler. */
static atomic_llong requested_at;

static void on_signal(int number) {
    const long long now = sfit_nanoseconds() / 1000000 + 1;
    long long first = 0;
    if (!atomic_compare_exchange_strong(&requested_at, &first, now) && number == SIGINT &&
        now - first > SAME_REQUEST_MILLISECONDS) {
        (void)signal(SIGINT, SIG_DFL);
        (void)raise(SIGINT);
    }
}

sfit_status sfit_stop_listen(sfit_error *error) {
    const struct sigaction stop = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    /* Ctrl-C also ends the `tee` that reads our messages; that must not end us before we save. */
    const struct sigaction ignore = {.sa_handler = SIG_IGN};
    if (sigaction(SIGINT, &stop, NULL) != 0 || sigaction(SIGTERM, &stop, NULL) != 0 ||
        sigaction(SIGUSR1, &stop, NULL) != 0 || sigaction(SIGPIPE, &ignore, NULL) != 0 ||
        sigaction(SIGXFSZ, &ignore, NULL) != 0 ||
        (sfit_process_heeds_hangup() && sigaction(SIGHUP, &stop, NULL) != 0)) {
        return SFIT_TOOL_FAIL(error, SFIT_INTERNAL, "cannot handle signals: %s", strerror(errno));
    }
    return SFIT_OK;
}

sfit_status sfit_stop_agree(const sfit_ranks *ranks, sfit_pause *pause, sfit_error *error) {
    uint64_t urgency = atomic_load(&requested_at) != 0 ? SFIT_PAUSE_SIGNAL : *pause;
    SFIT_TOOL_TRY(sfit_ranks_most(ranks, &urgency, "deciding whether to go on", error));
    *pause = (sfit_pause)urgency;
    return SFIT_OK;
}
