/* metrics.jsonl. Each line is flushed as it is written, for whoever follows the file. */
#ifndef SFIT_TOOL_METRICS_H
#define SFIT_TOOL_METRICS_H

#include "observer.h"
#include "scores.h"

#include <stdio.h>

/* Start from {0}. Until it is opened, as on all ranks but the first, it records nothing. */
typedef struct sfit_metrics {
    FILE *stream;
    const char *path;  /* borrowed */
    sfit_world *world; /* the caller's to set: who must wait while the disk is slow */
} sfit_metrics;

/* Keeps the lines of the first `steps` and `epochs`, and drops the rest: they are to come again. */
sfit_status sfit_metrics_open(sfit_metrics *metrics, const char *path, int64_t steps,
                              int64_t epochs, sfit_error *error);
/* Waits until the lines so far are on the disk. */
sfit_status sfit_metrics_sync(sfit_metrics *metrics, sfit_error *error);
void sfit_metrics_close(sfit_metrics *metrics);

typedef struct sfit_step_record {
    int64_t step, epoch;
    sfit_scores scores; /* of all its batches */
    double learning_rate, seconds;
    bool update_skipped;
    const sfit_observer *observer; /* NULL unless it has this step's figures */
} sfit_step_record;

/* Every loss must be finite: JSON has no other numbers. */
sfit_status sfit_metrics_step(sfit_metrics *metrics, const sfit_step_record *record,
                              sfit_error *error);
/* A `validation` without samples is left out. */
sfit_status sfit_metrics_epoch(sfit_metrics *metrics, int64_t epoch, const sfit_scores *training,
                               const sfit_scores *validation, bool is_best, sfit_error *error);

#endif
