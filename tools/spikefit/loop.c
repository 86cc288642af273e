#include "loop.h"

#include "commands.h"
#include "common/process.h"
#include "duration.h"
#include "forward.h"
#include "suspects.h"

#include <inttypes.h>
#include <math.h>

#define MOST_IN_FLIGHT 8
/* Each halves the loss scale, which by then is far below anything that could overflow. */
#define MOST_SKIPPED_IN_A_ROW 64

/* A batch that has been submitted and not yet collected. */
typedef struct flight {
    int64_t position; /* after it */
    bool ends_step, is_observed;
} flight;

typedef struct epoch {
    char label[48];
    sfit_pass pass;       /* its position follows the steps that are collected */
    int64_t readable_end; /* in the pass: no later batch has a readable sample */
    int64_t depth;        /* batches that may be in flight */
    flight flights[MOST_IN_FLIGHT];
    int64_t submitted, collected; /* batches */
    int64_t steps_in_flight;      /* whose last batch is */
    sfit_scores step;             /* the batches collected since the last whole step */
    int64_t samples;              /* trained on by this process */
    double last_step_end;
} epoch;

static sfit_status fail_diverged(const char *symptom, int64_t step, sfit_error *error) {
    return SFIT_TOOL_FAIL(error, SFIT_RUN_FAILED,
                          "%s at step %" PRId64 "; lower optimizer.lr, set optimizer.clip_norm, "
                          "or look for NaN or huge values in the data",
                          symptom, step);
}

/* The loss does not always show weights that are not finite: a neuron whose membrane is NaN just
 * stays silent. */
static sfit_status explain_saving(const sfit_training_loop *loop, sfit_status status,
                                  sfit_error *error) {
    return status == SFIT_INVALID ? fail_diverged(error->message, loop->standing.steps, error)
                                  : status;
}

static sfit_status save(sfit_training_loop *loop, sfit_error *error) {
    return explain_saving(loop, sfit_saver_save(&loop->saver, &loop->standing, error), error);
}

/* After trouble with the data, which every rank has heard of and which left the net sound. */
static sfit_status save_and_fail(sfit_training_loop *loop, sfit_status status) {
    sfit_error later_error;
    if (loop->has_advanced && (status == SFIT_INVALID || status == SFIT_IO)) {
        (void)save(loop, &later_error);
    }
    return status;
}

static bool has_read_all(const sfit_training_loop *loop) {
    return loop->standing.position == loop->session->data.train_samples;
}

static bool is_save_step(const sfit_training_loop *loop, int64_t step) {
    return loop->saver.every_steps > 0 && step % loop->saver.every_steps == 0;
}

/* A process that could do nothing in its time would be requeued for ever, so it has no deadline
 * until it has done something. */
static double deadline(const sfit_training_loop *loop, int64_t steps_to_come) {
    return loop->has_advanced
               ? sfit_saver_deadline(&loop->saver) - (double)steps_to_come * loop->step_seconds
               : INFINITY;
}

/* `result` is that of its last batch. */
static sfit_status record_step(sfit_training_loop *loop, epoch *current, const sfit_result *result,
                               bool is_observed, sfit_error *error) {
    sfit_standing *standing = &loop->standing;
    const double now = sfit_seconds();
    const sfit_step_record record = {
        .step = standing->steps + 1,
        .epoch = standing->epochs + 1,
        .scores = current->step,
        .learning_rate = sfit_run_schedule_rate(&loop->schedule, standing->steps),
        .seconds = now - current->last_step_end,
        .update_skipped = result->update_skipped,
        .observer = is_observed ? &loop->observer : NULL,
    };
    standing->steps++;
    loop->step_seconds = record.seconds;
    loop->has_advanced = true;
    current->steps_in_flight--;
    current->step = sfit_session_scores(loop->session);
    current->last_step_end = now;
    if (is_observed) {
        sfit_observer_warn(&loop->observer, loop->session, record.step, record.scores.loss_sum);
    }
    return sfit_metrics_step(loop->metrics, &record, error);
}

/* NULL if the batch went well. */
static const char *find_symptom(sfit_training_loop *loop, const sfit_result *result,
                                bool ends_step) {
    if (ends_step) {
        loop->skipped_in_a_row = result->update_skipped ? loop->skipped_in_a_row + 1 : 0;
    }
    if (!isfinite(result->loss)) {
        return "the loss is not finite";
    }
    if (loop->skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW) {
        return "the gradient is not finite at any loss scale";
    }
    return result->weights_not_finite ? "the update is not finite and the weights were not saved"
                                      : NULL;
}

static sfit_status collect(sfit_training_loop *loop, epoch *current, sfit_error *error) {
    sfit_standing *standing = &loop->standing;
    const flight batch = current->flights[current->collected++ % MOST_IN_FLIGHT];
    sfit_result result = SFIT_INIT(sfit_result);
    if (batch.is_observed) {
        result.firing_rates = loop->observer.firing_rates;
        result.gradient_norms = loop->observer.gradient_norms;
    }
    SFIT_TOOL_TRY(sfit_net_collect(loop->session->net, &result, error));
    const char *symptom = find_symptom(loop, &result, batch.ends_step);
    if (symptom) {
        sfit_suspects_name(loop->session, current->pass, batch.position);
        return fail_diverged(symptom, standing->steps + 1, error);
    }
    if (batch.ends_step) {
        current->pass.position = batch.position;
    }
    current->samples += result.samples;
    sfit_scores_add(&current->step, &result);
    sfit_scores_add(&standing->training, &result);
    sfit_progress_update(&loop->session->progress, batch.position, &standing->training);
    return batch.ends_step ? record_step(loop, current, &result, batch.is_observed, error)
                           : SFIT_OK;
}

static sfit_status collect_down_to(sfit_training_loop *loop, epoch *current, int64_t in_flight,
                                   sfit_error *error) {
    while (current->submitted - current->collected > in_flight) {
        SFIT_TOOL_TRY(collect(loop, current, error));
    }
    return SFIT_OK;
}

/* Half a step cannot be saved: it has moved the running statistics, and not yet the weights. */
static sfit_status load(sfit_training_loop *loop, epoch *current, bool is_mid_step,
                        sfit_batch *batch, sfit_loaded *loaded, sfit_error *error) {
    const sfit_status status = sfit_loader_next(loop->session->loader, batch, loaded, error);
    if (status != SFIT_OK) {
        SFIT_TOOL_TRY(collect_down_to(loop, current, 0, error));
        return is_mid_step ? status : save_and_fail(loop, status);
    }
    if (loaded->samples == 0 && is_mid_step) {
        return SFIT_TOOL_FAIL(error, SFIT_RUN_FAILED, "files in %s were damaged during the epoch",
                              loop->session->data_path);
    }
    loop->standing.position = loaded->position;
    return SFIT_OK;
}

/* Submits nothing if only unreadable files are left. */
static sfit_status submit_step(sfit_training_loop *loop, epoch *current, sfit_error *error) {
    const sfit_session *session = loop->session;
    const int64_t steps_before = loop->standing.steps + current->steps_in_flight;
    const double rate = sfit_run_schedule_rate(&loop->schedule, steps_before);
    SFIT_TOOL_TRY(sfit_net_set_learning_rate(session->net, rate, error));
    bool more_follow = false;
    int64_t batches = 0;
    do {
        sfit_batch batch = SFIT_INIT(sfit_batch);
        sfit_loaded loaded = SFIT_INIT(sfit_loaded);
        SFIT_TOOL_TRY(load(loop, current, more_follow, &batch, &loaded, error));
        if (loaded.samples == 0) {
            return SFIT_OK;
        }
        SFIT_TOOL_TRY(
            sfit_mask_watch_see(&loop->watch, loop->session, &batch, loaded.samples, error));
        more_follow =
            ++batches < session->model.accumulate && loaded.position < current->readable_end;
        batch.more_follow = more_follow;
        batch.observe = !more_follow && sfit_observer_is_due(&loop->observer, steps_before + 1);
        current->flights[current->submitted++ % MOST_IN_FLIGHT] =
            (flight){loaded.position, !more_follow, batch.observe};
        current->steps_in_flight += !more_follow;
        SFIT_TOOL_TRY(sfit_net_submit(session->net, &batch, error));
        SFIT_TOOL_TRY(collect_down_to(loop, current, current->depth - 1, error));
    } while (more_follow);
    return SFIT_OK;
}

static sfit_status agree_on_pause(sfit_training_loop *loop, const epoch *current,
                                  sfit_error *error) {
    loop->pause = sfit_saver_is_overdue(&loop->saver) ? SFIT_PAUSE_SAVE : SFIT_PAUSE_NONE;
    if (sfit_seconds() >= deadline(loop, current->steps_in_flight + 1)) {
        loop->pause = SFIT_PAUSE_TIME;
    }
    return sfit_stop_agree(&loop->session->ranks, &loop->pause, error);
}

/* Keeps the net's queue full until the data or the steps run out, or a pause is due, and then
 * empties it. Weights are updated during the backward pass, so only then can they be saved. */
static sfit_status run_to_pause(sfit_training_loop *loop, epoch *current, sfit_error *error) {
    const sfit_standing *standing = &loop->standing;
    loop->pause = SFIT_PAUSE_NONE;
    while (!has_read_all(loop) && standing->steps + current->steps_in_flight < loop->max_steps &&
           loop->pause == SFIT_PAUSE_NONE) {
        SFIT_TOOL_TRY(agree_on_pause(loop, current, error));
        if (loop->pause == SFIT_PAUSE_NONE) {
            SFIT_TOOL_TRY(submit_step(loop, current, error));
            loop->pause = is_save_step(loop, standing->steps + current->steps_in_flight)
                              ? SFIT_PAUSE_SAVE
                              : SFIT_PAUSE_NONE;
        }
    }
    return collect_down_to(loop, current, 0, error);
}

/* A save that falls due on an epoch's last step waits for the validation. */
static sfit_status run_steps(sfit_training_loop *loop, epoch *current, sfit_error *error) {
    for (;;) {
        SFIT_TOOL_TRY(run_to_pause(loop, current, error));
        if (loop->pause != SFIT_PAUSE_SAVE || has_read_all(loop)) {
            return SFIT_OK;
        }
        SFIT_TOOL_TRY(save(loop, error));
        current->last_step_end = sfit_seconds();
    }
}

static void begin_progress(const sfit_training_loop *loop, epoch *current) {
    sfit_session *session = loop->session;
    if (loop->max_epochs == SFIT_NO_LIMIT) {
        snprintf(current->label, sizeof current->label, "epoch %" PRId64,
                 loop->standing.epochs + 1);
    } else {
        snprintf(current->label, sizeof current->label, "epoch %" PRId64 "/%" PRId64,
                 loop->standing.epochs + 1, loop->max_epochs);
    }
    /* In floating point, because a limit that was not given is huge. */
    const double samples = (double)session->data.train_samples;
    const double left =
        fmin((double)(loop->max_epochs - loop->standing.epochs) * samples,
             (double)loop->standing.position + (double)(loop->max_steps - loop->standing.steps) *
                                                   (double)session->job.batch *
                                                   (double)session->model.accumulate);
    sfit_progress_begin(&session->progress, current->label, (int64_t)fmin(left, samples));
    session->progress.before = loop->standing.position;
    session->progress.beyond = fmax(left - samples, 0);
}

static void print_summary(const sfit_training_loop *loop, const epoch *current, double seconds) {
    const sfit_standing *standing = &loop->standing;
    const sfit_scores_text validated = standing->validation.samples > 0
                                           ? sfit_scores_format(&standing->validation, "val_")
                                           : (sfit_scores_text){""};
    const double rate = (double)current->samples / seconds;
    fprintf(stderr, "%s  step %" PRId64 "%s%s  %.*f samples/s  %s\n", current->label,
            standing->steps, sfit_scores_format(&standing->training, "").text, validated.text,
            rate < 10 ? 2 : 0, rate, sfit_duration_format(seconds).text);
}

/* If it is stopped the epoch stays open, and a resumed run validates it. */
static sfit_status finish_epoch(sfit_training_loop *loop, sfit_error *error) {
    sfit_standing *standing = &loop->standing;
    if (standing->training.samples == 0) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s has no readable sample for training",
                              loop->session->data_path);
    }
    sfit_forward_pass forward = {
        .label = "validation", .part = SFIT_PART_VALIDATION, .deadline = deadline(loop, 1)};
    if (loop->session->data.validation_samples > 0) {
        const sfit_status status = sfit_forward_run(loop->session, &forward, error);
        SFIT_TOOL_TRY(status == SFIT_OK ? SFIT_OK : save_and_fail(loop, status));
    }
    if (!isfinite(forward.scores.loss_sum)) {
        return fail_diverged("the validation loss is not finite", standing->steps, error);
    }
    if (forward.pause != SFIT_PAUSE_NONE) {
        loop->pause = forward.pause;
        return SFIT_OK;
    }
    standing->validation = forward.scores;
    standing->epochs++;
    standing->position = 0;
    loop->has_advanced = true;
    SFIT_TOOL_TRY(explain_saving(loop, sfit_saver_keep_best(&loop->saver, standing, error), error));
    SFIT_TOOL_TRY(sfit_metrics_epoch(loop->metrics, standing->epochs, &standing->training,
                                     &standing->validation,
                                     standing->best_epoch == standing->epochs, error));
    return loop->saver.every_steps == 0 || loop->pause == SFIT_PAUSE_SAVE ? save(loop, error)
                                                                          : SFIT_OK;
}

/* The batch that ends a step must say so, and the epoch's last ones may be all unreadable. So this
 * reads the end of the pass beforehand, ever more of it until there is a sample. */
static sfit_status find_readable_end(const sfit_session *session, epoch *current,
                                     sfit_error *error) {
    const int64_t batch = session->job.batch;
    const int64_t batches = (session->data.train_samples - 1) / batch + 1;
    sfit_pass tail = current->pass;
    tail.position = session->data.train_samples;
    for (int64_t count = 1; current->readable_end == 0 && tail.position > 0; count *= 2) {
        tail.position = count < batches ? (batches - count) * batch : 0;
        SFIT_TOOL_TRY(sfit_loader_start(session->loader, &tail, error));
        sfit_batch unused = SFIT_INIT(sfit_batch);
        sfit_loaded loaded = SFIT_INIT(sfit_loaded);
        do {
            current->readable_end = loaded.position;
            SFIT_TOOL_TRY(sfit_loader_next(session->loader, &unused, &loaded, error));
        } while (loaded.samples > 0);
    }
    return SFIT_OK;
}

static sfit_status begin_epoch(sfit_training_loop *loop, epoch *current, sfit_error *error) {
    const sfit_session *session = loop->session;
    sfit_standing *standing = &loop->standing;
    sfit_net_info net = SFIT_INIT(sfit_net_info);
    sfit_net_describe(session->net, &net);
    *current = (epoch){
        .pass = {.struct_size = sizeof(sfit_pass),
                 .part = SFIT_PART_TRAIN,
                 .shuffle = !session->no_shuffle,
                 .epoch = standing->epochs,
                 .position = standing->position,
                 .augment = true},
        .depth = net.queue_depth < MOST_IN_FLIGHT ? net.queue_depth : MOST_IN_FLIGHT,
        .step = sfit_session_scores(session),
    };
    if (session->model.accumulate > 1) {
        const sfit_status status = find_readable_end(session, current, error);
        SFIT_TOOL_TRY(status == SFIT_OK ? SFIT_OK : save_and_fail(loop, status));
    }
    if (standing->position == 0) {
        standing->training = standing->validation = sfit_session_scores(session);
    }
    begin_progress(loop, current);
    return sfit_loader_start(session->loader, &current->pass, error);
}

static sfit_status run_epoch(sfit_training_loop *loop, sfit_error *error) {
    sfit_session *session = loop->session;
    epoch current;
    SFIT_TOOL_TRY(begin_epoch(loop, &current, error));
    const double start = sfit_seconds();
    current.last_step_end = start;
    SFIT_TOOL_TRY(run_steps(loop, &current, error));
    sfit_progress_clear(&session->progress);
    SFIT_TOOL_TRY(has_read_all(loop) ? finish_epoch(loop, error) : SFIT_OK);
    if (current.samples > 0 && session->ranks.is_first) {
        print_summary(loop, &current, current.last_step_end - start);
    }
    return SFIT_OK;
}

static bool is_finished(const sfit_training_loop *loop) {
    return loop->standing.epochs >= loop->max_epochs ||
           (loop->standing.steps >= loop->max_steps && !has_read_all(loop));
}

sfit_status sfit_loop_run(sfit_training_loop *loop, sfit_error *error) {
    loop->first_step = loop->standing.steps;
    loop->schedule = sfit_run_schedule_of(loop->session, loop->max_epochs, loop->max_steps);
    sfit_run_schedule_note_change(&loop->schedule, loop->standing.total_steps, loop->first_step,
                                  &loop->session->ranks);
    sfit_run_schedule_note_long_warmup(&loop->schedule, &loop->session->ranks);
    loop->standing.total_steps = loop->schedule.total_steps;
    if (loop->first_step > 0 && is_finished(loop)) {
        SFIT_RANKS_NOTE(&loop->session->ranks,
                        "the run is finished; more --epochs or --steps would take it further");
    }
    while (!is_finished(loop) && !sfit_loop_was_stopped(loop)) {
        SFIT_TOOL_TRY(run_epoch(loop, error));
    }
    return save(loop, error);
}
