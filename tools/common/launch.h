/* Starting the ranks of a command, and ending them together.
 *
 *     sfit_status status = sfit_launch_begin(&settings, &error);
 *     if (status == SFIT_OK) {
 *         status = work(settings.world, &error);
 *     }
 *     return sfit_launch_finish(&settings, status, stopped, &error);
 */
#ifndef SFIT_COMMON_LAUNCH_H
#define SFIT_COMMON_LAUNCH_H

#include "common/settings.h"

/* Call it once the flags are parsed, before any thread is started or anything printed. It sets
 * `settings->world`, which stays NULL for a process on its own, and always with --ranks 1.
 *
 * With --ranks and no launcher it does not return: the process runs its own command line on that
 * many ranks, passes stop signals on to each, and exits as they do. From here on, a lost rank
 * ends the process with a message, whatever its threads are doing. */
sfit_status sfit_launch_begin(sfit_settings *settings, sfit_error *error);

/* In place of sfit_process_finish, after the net is destroyed: leaves the world and returns the
 * exit status, which is SFIT_EXIT_STOPPED if the work `stopped` early and no rank failed. A rank
 * may fail alone: its message is printed, once, and its status becomes the job's. */
int sfit_launch_finish(sfit_settings *settings, sfit_status status, bool stopped,
                       sfit_error *error);

#endif
