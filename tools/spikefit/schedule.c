#include "schedule.h"

#include "common/process.h"

#include <inttypes.h>

sfit_run_schedule sfit_run_schedule_of(const sfit_session *session, int64_t max_epochs,
                                       int64_t max_steps) {
    const int64_t batches = (session->data.train_samples - 1) / session->job.batch + 1;
    const int64_t epoch_steps = (batches - 1) / session->model.accumulate + 1;
    int64_t steps = 0;
    if (__builtin_mul_overflow(epoch_steps, max_epochs, &steps) || steps > max_steps) {
        steps = max_steps;
    }
    return (sfit_run_schedule){session->job.model, epoch_steps, steps};
}

double sfit_run_schedule_rate(const sfit_run_schedule *schedule, int64_t steps_done) {
    return sfit_model_learning_rate(schedule->model, steps_done, schedule->epoch_steps,
                                    schedule->total_steps);
}

/* Only a cosine without a length of its own depends on the run's, and then its end shows that. */
void sfit_run_schedule_note_change(const sfit_run_schedule *schedule, int64_t former_total,
                                   int64_t steps_done, const sfit_ranks *ranks) {
    const int64_t total = schedule->total_steps;
    const sfit_run_schedule former = {schedule->model, schedule->epoch_steps, former_total};
    const bool differs =
        sfit_run_schedule_rate(schedule, total - 1) != sfit_run_schedule_rate(&former, total - 1) ||
        sfit_run_schedule_rate(schedule, former_total) !=
            sfit_run_schedule_rate(&former, former_total);
    if (former_total > 0 && steps_done > 0 && steps_done < total && differs) {
        SFIT_RANKS_NOTE(ranks,
                        "warning: the cosine schedule is %s from %" PRId64 " to %" PRId64
                        " steps, so the next learning rate is %.4g, not %.4g; a run that starts "
                        "with schedule.length keeps its curve",
                        total > former_total ? "stretched" : "shortened", former_total, total,
                        sfit_run_schedule_rate(schedule, steps_done),
                        sfit_run_schedule_rate(&former, steps_done));
    }
}

/* Only a warm-up makes the rate rise. */
void sfit_run_schedule_note_long_warmup(const sfit_run_schedule *schedule,
                                        const sfit_ranks *ranks) {
    const int64_t total = schedule->total_steps;
    if (total > 0 &&
        sfit_run_schedule_rate(schedule, total) > sfit_run_schedule_rate(schedule, total - 1)) {
        SFIT_RANKS_NOTE(ranks,
                        "warning: the warm-up outlasts the run's %" PRId64
                        " steps; schedule.warmup counts epochs, unless schedule.unit is \"step\"",
                        total);
    }
}
