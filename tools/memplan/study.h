/* The library's report on a job, with what only a command line has: flags that were assumed, the
 * command that trains, and a measured run. */
#ifndef SFIT_MEMPLAN_STUDY_H
#define SFIT_MEMPLAN_STUDY_H

#include "measure.h"

typedef struct sfit_request {
    sfit_settings settings;
    bool max_batch, max_timesteps, measure;
    const char *trace_path;
} sfit_request;

/* It must not be moved. */
typedef struct sfit_study {
    sfit_settings settings; /* with the value that a search settled on */
    sfit_job job;
    sfit_plan *jobs_plan; /* NULL if the report made its own */
    sfit_report *report;
    const sfit_plan *plan;
    sfit_plan_info info;
    bool was_run;
    sfit_measurement measurement;
} sfit_study;

/* Close the study whether or not this succeeds. Not fitting is no failure. */
sfit_status sfit_study_open(const sfit_request *request, sfit_study *study, sfit_error *error);
void sfit_study_close(sfit_study *study);

sfit_status sfit_study_print(const sfit_study *study, sfit_error *error);
/* `schedule` adds every op and buffer, from which the page is drawn. The caller owns the result. */
sfit_status sfit_study_json(const sfit_study *study, bool schedule, json_t **document,
                            sfit_error *error);

#endif
