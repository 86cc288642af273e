/* SIGINT, SIGTERM, SIGUSR1 and SIGHUP as a request to stop at the next step boundary. */
#ifndef SFIT_TOOL_STOP_H
#define SFIT_TOOL_STOP_H

#include "ranks.h"

/* What interrupts the work, from the least urgent to the most. */
typedef enum sfit_pause {
    SFIT_PAUSE_NONE,
    SFIT_PAUSE_SAVE,
    SFIT_PAUSE_TIME, /* this and the next end the work */
    SFIT_PAUSE_SIGNAL
} sfit_pause;

/* From here on a signal only sets the request; Ctrl-C pressed again ends the process at once. */
sfit_status sfit_stop_listen(sfit_error *error);

/* `pause` is this rank's wish. It becomes the most urgent of any rank's, signals included. */
sfit_status sfit_stop_agree(const sfit_ranks *ranks, sfit_pause *pause, sfit_error *error);

#endif
