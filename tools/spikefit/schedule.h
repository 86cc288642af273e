/* A run's length in steps, and the learning rate that the model's schedule gives each of them. */
#ifndef SFIT_TOOL_SCHEDULE_H
#define SFIT_TOOL_SCHEDULE_H

#include "session.h"

typedef struct sfit_run_schedule {
    const sfit_model *model;
    int64_t epoch_steps, total_steps; /* if no whole batch is skipped */
} sfit_run_schedule;

/* For a run that ends at whichever limit comes first. The data must have been split. */
sfit_run_schedule sfit_run_schedule_of(const sfit_session *session, int64_t max_epochs,
                                       int64_t max_steps);

/* For the step that follows `steps_done`. */
double sfit_run_schedule_rate(const sfit_run_schedule *schedule, int64_t steps_done);

/* Tells the user if the rates are not those of a run of `former_total` steps, as this one was. */
void sfit_run_schedule_note_change(const sfit_run_schedule *schedule, int64_t former_total,
                                   int64_t steps_done, const sfit_ranks *ranks);

void sfit_run_schedule_note_long_warmup(const sfit_run_schedule *schedule, const sfit_ranks *ranks);

#endif
