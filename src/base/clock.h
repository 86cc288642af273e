/* Reading the time. These may be called from a signal handler. */
#ifndef SFIT_BASE_CLOCK_H
#define SFIT_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

/* 0 if the clock cannot be read, as that of a thread which has ended. */
static inline int64_t sfit_nanoseconds_on(clockid_t clock) {
    struct timespec time = {0};
    return clock_gettime(clock, &time) == 0 ? time.tv_sec * INT64_C(1000000000) + time.tv_nsec : 0;
}

static inline double sfit_seconds_on(clockid_t clock) {
    return (double)sfit_nanoseconds_on(clock) * 1e-9;
}

/* Both count from an arbitrary start, and never go back. */
static inline int64_t sfit_nanoseconds(void) {
    return sfit_nanoseconds_on(CLOCK_MONOTONIC);
}

static inline double sfit_seconds(void) {
    return sfit_seconds_on(CLOCK_MONOTONIC);
}

#endif
