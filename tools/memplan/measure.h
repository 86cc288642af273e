/* Runs a plan on generated data, to set its figures against real ones. */
#ifndef SFIT_MEMPLAN_MEASURE_H
#define SFIT_MEMPLAN_MEASURE_H

#include "common/heap.h"
#include "common/job.h"

#include <jansson.h>

typedef struct sfit_measurement {
    uint64_t resident_bytes; /* the process's peak */
    uint64_t device_bytes;
    bool has_heap;
    sfit_heap_usage heap; /* after the step, with the net still alive */
    double seconds;
    json_t *algorithms, *memory_stages; /* a GPU's; the caller frees them, also after a failure */
} sfit_measurement;

/* Trains one step to warm up and times the next, for the report. `trace_path` is NULL, or where to
 * write that step in Chrome's trace event format. */
sfit_status sfit_measure(const sfit_job *job, sfit_report *report, const char *trace_path,
                         sfit_measurement *measurement, sfit_error *error);

json_t *sfit_measurement_json(const sfit_measurement *run);

#endif
