#include "run_summary.h"

#include "common/process.h"
#include "results.h"

static json_t *limit_or_null(int64_t limit) {
    return limit == SFIT_NO_LIMIT ? json_null() : json_integer(limit);
}

json_t *sfit_run_settings(const sfit_training_loop *loop, double max_skipped) {
    const sfit_session *session = loop->session;
    const sfit_job *job = &session->job;
    json_t *inputs = json_pack("{ss so so so sI sI so so sb sf}", "version", sfit_version(),
                               "model", sfit_json_text(session->settings.model), "set",
                               sfit_json_texts(session->settings.overrides.items), "data",
                               sfit_json_text(session->data_path), "train_samples",
                               (json_int_t)session->data.train_samples, "val_samples",
                               (json_int_t)session->data.validation_samples, "classes",
                               sfit_json_texts(session->data.classes), "weights",
                               sfit_json_text(session->weights_path), "weights_partial",
                               session->weights_partial, "max_skipped", max_skipped);
    json_t *schedule = json_pack(
        "{so so so sI sI sI sb}", "weights_key", sfit_json_text(session->weights_key), "epochs",
        limit_or_null(loop->max_epochs), "steps", limit_or_null(loop->max_steps), "batch",
        (json_int_t)job->batch, "timesteps", (json_int_t)job->timesteps, "seed",
        (json_int_t)session->seed, "shuffle", !session->no_shuffle);
    const int64_t observe_every = loop->observer.every;
    json_t *recipe = json_pack(
        "{sI sf sI sb so}", "accumulate", (json_int_t)session->model.accumulate, "val_split",
        session->split.fraction, "split_seed", (json_int_t)session->split.seed, "crop_time",
        session->crop_time, "observe_every",
        observe_every == SFIT_OBSERVE_BY_DEFAULT ? json_null() : json_integer(observe_every));
    const sfit_saver *saver = &loop->saver;
    json_t *saving = json_pack(
        "{so so}", "save_every",
        saver->every_steps > 0 ? json_integer(saver->every_steps) : json_null(), "max_seconds",
        saver->max_seconds > 0 ? json_real(saver->max_seconds) : json_null());
    json_t *machine = json_pack(
        "{ss so so ss sb si}", "device", sfit_settings_device_name(job->device), "device_name",
        sfit_json_text(job->device_info.name), "card", sfit_json_text(job->card), "precision",
        sfit_settings_precision_name(job->precision), "tf32", job->tf32, "threads", job->threads);
    const uint64_t peak = session->planned.peak_bytes;
    json_t *plan =
        json_pack("{si si sI sI sI sf so}", "ranks", session->ranks.count, "zero",
                  session->planned.zero_stage, "exchanged_bytes",
                  (json_int_t)session->planned.exchanged_bytes, "budget_bytes",
                  (json_int_t)(job->budget == SFIT_BUDGET_MIN ? peak : job->budget), "peak_bytes",
                  (json_int_t)peak, "forward_passes", session->planned.forward_passes, "model_file",
                  json_loads(session->model.json, 0, NULL));
    json_t *settings = sfit_json_merge(sfit_json_merge(inputs, schedule), recipe);
    return sfit_json_merge(sfit_json_merge(sfit_json_merge(settings, saving), machine), plan);
}

static json_t *describe_best(const sfit_training_loop *loop) {
    const sfit_standing *standing = &loop->standing;
    if (standing->best_epoch == 0) {
        return json_object();
    }
    json_t *best = json_pack("{so sI}", "best_weights", sfit_json_text(loop->saver.folder->best),
                             "best_epoch", (json_int_t)standing->best_epoch);
    return sfit_json_merge(best, sfit_json_scores(&standing->best, "best_val_"));
}

/* Each figure is that of the rank that has the most. */
typedef struct usage {
    uint64_t resident_bytes, device_bytes, exchanged_bytes;
} usage;

static sfit_status measure(const sfit_session *session, usage *most, sfit_error *error) {
    sfit_net_info net = SFIT_INIT(sfit_net_info);
    sfit_net_describe(session->net, &net);
    *most = (usage){sfit_process_peak_bytes(), net.device_bytes, net.exchanged_bytes};
    const char *what = "measuring the run";
    SFIT_TOOL_TRY(sfit_ranks_most(&session->ranks, &most->resident_bytes, what, error));
    SFIT_TOOL_TRY(sfit_ranks_most(&session->ranks, &most->device_bytes, what, error));
    return sfit_ranks_most(&session->ranks, &most->exchanged_bytes, what, error);
}

static json_t *describe_memory(const sfit_session *session, const usage *used) {
    const json_int_t resident = (json_int_t)used->resident_bytes;
    const json_int_t planned = (json_int_t)session->planned.peak_bytes;
    if (session->job.device == SFIT_DEVICE_CPU) {
        return json_pack("{sI sI}", "planned_peak_bytes", planned, "measured_peak_bytes", resident);
    }
    return json_pack("{sI sI sI sI}", "planned_peak_bytes", planned, "measured_peak_bytes",
                     (json_int_t)used->device_bytes, "planned_host_peak_bytes",
                     (json_int_t)session->planned.host_peak_bytes, "measured_host_peak_bytes",
                     resident);
}

static json_t *describe_exchange(const sfit_training_loop *loop, const usage *used) {
    const sfit_session *session = loop->session;
    const int64_t steps = loop->standing.steps - loop->first_step;
    if (session->ranks.count == 1 || steps == 0) {
        return json_object();
    }
    return json_pack("{si si sI sI}", "ranks", session->ranks.count, "zero",
                     session->planned.zero_stage, "planned_exchanged_bytes",
                     (json_int_t)session->planned.exchanged_bytes, "measured_exchanged_bytes",
                     (json_int_t)used->exchanged_bytes / steps);
}

sfit_status sfit_run_print_outcome(const sfit_training_loop *loop, bool as_json,
                                   sfit_error *error) {
    const sfit_session *session = loop->session;
    const sfit_standing *standing = &loop->standing;
    usage used;
    SFIT_TOOL_TRY(measure(session, &used, error));
    if (!session->ranks.is_first) {
        return SFIT_OK;
    }
    json_t *outcome =
        json_pack("{so sI sI sI}", "weights", sfit_json_text(loop->saver.folder->weights), "steps",
                  (json_int_t)standing->steps, "epochs", (json_int_t)standing->epochs,
                  "skipped_files", (json_int_t)session->skipped_files);
    outcome = sfit_json_merge(outcome, sfit_json_scores(&standing->training, "train_"));
    outcome = sfit_json_merge(outcome, sfit_json_scores(&standing->validation, "val_"));
    outcome = sfit_json_merge(outcome, describe_best(loop));
    outcome = sfit_json_merge(outcome, describe_exchange(loop, &used));
    return sfit_results_print(sfit_json_merge(outcome, describe_memory(session, &used)), as_json,
                              error);
}
