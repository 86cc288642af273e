/* The training loop: epochs of steps, with validation and saving between them. A step is one update
 * of the weights, from `accumulate` batches or from what is left of the epoch. */
#ifndef SFIT_TOOL_LOOP_H
#define SFIT_TOOL_LOOP_H

#include "mask_watch.h"
#include "saver.h"
#include "schedule.h"
#include "stop.h"

#define SFIT_NO_LIMIT INT64_MAX

typedef struct sfit_training_loop {
    sfit_session *session;
    sfit_metrics *metrics;
    sfit_saver saver;
    sfit_mask_watch watch;
    sfit_observer observer;
    sfit_run_schedule schedule;
    int64_t max_epochs, max_steps; /* whichever comes first ends the run */

    sfit_standing standing;
    int64_t first_step;       /* the steps that were done before this process */
    bool has_advanced;        /* by a step or an epoch, in this process */
    double step_seconds;      /* of the latest step */
    int64_t skipped_in_a_row; /* fp16 updates */
    sfit_pause pause;         /* as the ranks last agreed */
} sfit_training_loop;

/* Goes on from `standing`. If it succeeds the run has been saved, also when it was stopped. */
sfit_status sfit_loop_run(sfit_training_loop *loop, sfit_error *error);

static inline bool sfit_loop_was_stopped(const sfit_training_loop *loop) {
    return loop->pause >= SFIT_PAUSE_TIME;
}

#endif
