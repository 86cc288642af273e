/* How a program fails and ends, and how much memory it has taken. */
#ifndef SFIT_COMMON_PROCESS_H
#define SFIT_COMMON_PROCESS_H

#include "spikefit.h"

enum {
    SFIT_EXIT_DONE = 0,
    SFIT_EXIT_FAILED = 1,
    SFIT_EXIT_BAD_INPUT = 2,
    SFIT_EXIT_DOES_NOT_FIT = 3,
    SFIT_EXIT_STOPPED = 75 /* early, with the work saved */
};

int sfit_process_exit_status(sfit_status status);

/* Ends `main`: prints the message of a failure, checks that standard output was written, and
 * returns the exit status. */
int sfit_process_finish(sfit_status status, const sfit_error *error);

/* A line on standard error: "<program>: <message>", made safe for a terminal. */
void sfit_process_note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* False if SIGHUP is ignored, as under nohup. */
bool sfit_process_heeds_hangup(void);

/* The most memory that has been resident at once, and what is now; 0 if the system does not say. */
uint64_t sfit_process_peak_bytes(void);
uint64_t sfit_process_resident_bytes(void);

void sfit_tool_error(sfit_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* `return SFIT_TOOL_FAIL(error, SFIT_INVALID, "...")`. Arguments may point into `error`. */
#define SFIT_TOOL_FAIL(error, status, ...) (sfit_tool_error((error), __VA_ARGS__), (status))

#define SFIT_TOOL_FAIL_MEMORY(error) SFIT_TOOL_FAIL((error), SFIT_NO_MEMORY, "out of host memory")

#define SFIT_TOOL_TRY(call)                                                                        \
    do {                                                                                           \
        const sfit_status outcome = (call);                                                        \
        if (outcome != SFIT_OK) {                                                                  \
            return outcome;                                                                        \
        }                                                                                          \
    } while (0)

#endif
