#include "session.h"

#include "common/models.h"
#include "common/process.h"
#include "weights_cost.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static sfit_status open_data(const sfit_session *session, sfit_labels labels,
                             sfit_dataset **dataset, sfit_error *error) {
    sfit_dataset_options options = SFIT_INIT(sfit_dataset_options);
    options.timesteps = session->job.timesteps;
    options.ignore_labels = labels == SFIT_LABELS_IGNORED;
    options.need_labels = labels == SFIT_LABELS_NEEDED;
    options.crop_time = session->crop_time;
    options.rules = session->data_rules;
    return sfit_dataset_open(session->job.model, session->data_path, &options, dataset, error);
}

void sfit_session_find_weights(sfit_session *session) {
    const char *path = session->weights_path;
    char *inside = session->run_weights;
    const char *slash = path && path[strlen(path) - 1] == '/' ? "" : "/";
    if (path && snprintf(inside, PATH_MAX, "%s%s%s", path, slash, SFIT_RUN_SETTINGS) < PATH_MAX &&
        access(inside, F_OK) == 0 &&
        snprintf(inside, PATH_MAX, "%s%s%s", path, slash, SFIT_RUN_WEIGHTS) < PATH_MAX) {
        session->weights_path = inside;
    }
}

/* Whatever is wrong with the weights themselves is left for their loading to say. */
static sfit_status warn_of_another_model(const sfit_session *session, sfit_error *error) {
    sfit_model *earlier = NULL;
    sfit_status status = SFIT_OK;
    if (sfit_models_of_run(session->weights_path, NULL, &earlier, error) == SFIT_OK && earlier) {
        sfit_error subject;
        sfit_tool_error(&subject, "%s was trained with another model", session->weights_path);
        status = sfit_model_compare(earlier, session->job.model, session->job.timesteps,
                                    sfit_models_print_remark, subject.message, error);
    }
    sfit_model_destroy(earlier);
    return status;
}

static sfit_status remark_on_model(const sfit_session *session, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_model_audit(session->job.model, session->job.timesteps,
                                   sfit_models_print_remark, NULL, error));
    return session->weights_path ? warn_of_another_model(session, error) : SFIT_OK;
}

static sfit_status list_data(sfit_session *session, sfit_error *error) {
    const sfit_dataset_info *data = &session->data;
    const sfit_labels labels = session->labels;
    SFIT_TOOL_TRY(open_data(session, labels, &session->dataset, error));
    session->data.struct_size = sizeof session->data;
    sfit_dataset_describe(session->dataset, &session->data);
    session->has_accuracy = (data->labelled || data->has_masks) && !session->model.targets_input;
    return sfit_dataset_fingerprint(session->dataset, &session->fingerprint, error);
}

sfit_status sfit_session_open_model(sfit_session *session, sfit_error *error) {
    sfit_ranks *ranks = &session->ranks;
    SFIT_TOOL_TRY(sfit_ranks_open(ranks, session->settings.world, error));
    session->progress.silent = !ranks->is_first;
    SFIT_TOOL_TRY(sfit_world_settle(
        ranks->world, sfit_job_open(&session->settings, SFIT_JOB_RUN, &session->job, error),
        "opening the model", error));
    session->model.struct_size = sizeof session->model;
    sfit_model_describe(session->job.model, &session->model);
    const sfit_shared_setting shared[] = {
        {"--batch", session->job.batch},
        {"--timesteps", session->job.timesteps},
        {"--seed", session->seed},
        {"--no-shuffle", session->no_shuffle},
        {"--weights", session->weights_path != NULL},
        {"--weights-partial", session->weights_partial},
        {"--split", session->part},
        {"--crop-time", session->crop_time},
        {0},
    };
    return sfit_ranks_agree(ranks, shared, error);
}

sfit_status sfit_session_open_data(sfit_session *session, sfit_labels labels, sfit_error *error) {
    const sfit_ranks *ranks = &session->ranks;
    session->labels = labels;
    sfit_world_await_files(ranks->world, true);
    sfit_status status = ranks->is_first ? remark_on_model(session, error) : SFIT_OK;
    status = status == SFIT_OK ? list_data(session, error) : status;
    const uint64_t weights_bytes =
        session->weights_path ? sfit_weights_cost(session->weights_path) : 0;
    sfit_world_await_files(ranks->world, false);
    SFIT_TOOL_TRY(sfit_world_settle(ranks->world, status, "opening the data", error));
    SFIT_TOOL_TRY(sfit_ranks_agree_on_data(ranks, &session->fingerprint, error));
    session->job.extra_bytes = session->data.extra_bytes + weights_bytes -
                               (session->saves_nothing ? session->data.saving_bytes : 0);
    /* Paths may differ in length from rank to rank, but all must make the same plan. */
    return sfit_ranks_most(ranks, &session->job.extra_bytes, "sizing the list of samples", error);
}

sfit_status sfit_session_open(sfit_session *session, sfit_labels labels, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_session_open_model(session, error));
    return sfit_session_open_data(session, labels, error);
}

sfit_status sfit_session_reopen_data(sfit_session *session, int64_t rules, sfit_error *error) {
    sfit_dataset_destroy(session->dataset);
    session->dataset = NULL;
    session->data_rules = rules;
    return sfit_world_settle(session->ranks.world, list_data(session, error), "opening the data",
                             error);
}

void sfit_session_announce_plan(const sfit_session *session) {
    if (!session->ranks.is_first) {
        return;
    }
    const sfit_job *job = &session->job;
    const char *precision = sfit_settings_precision_name(job->precision);
    if (job->device == SFIT_DEVICE_CPU) {
        sfit_process_note("on cpu (%s), %d thread%s%s, %s", job->device_info.name, job->threads,
                          job->threads == 1 ? "" : "s",
                          job->lowered_threads ? " (more would not fit)" : "", precision);
    } else {
        sfit_process_note("on %s (%s), %s", sfit_settings_device_name(job->device),
                          job->device_info.name, precision);
    }
    if (session->ranks.count > 1) {
        sfit_process_note("%d ranks at ZeRO stage %d; threads and sizes are those of one rank",
                          session->ranks.count, session->planned.zero_stage);
    }
    sfit_process_note("the plan peaks at %s (budget: %s) and takes %.2f forward passes",
                      sfit_size_format(session->planned.peak_bytes).text,
                      job->budget == SFIT_BUDGET_MIN ? "min" : sfit_size_format(job->budget).text,
                      session->planned.forward_passes);
}

sfit_status sfit_session_try_plan(sfit_session *session, sfit_plan_options use, sfit_error *error) {
    use.masks = session->data.has_masks;
    SFIT_TOOL_TRY(sfit_job_plan(&session->job, use, &session->plan, error));
    session->planned.struct_size = sizeof session->planned;
    sfit_plan_describe(session->plan, &session->planned);
    return SFIT_OK;
}

sfit_status sfit_session_plan(sfit_session *session, sfit_plan_options use, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_session_try_plan(session, use, error));
    SFIT_TOOL_TRY(sfit_job_check_fit(&session->job, session->plan, error));
    sfit_session_announce_plan(session);
    return SFIT_OK;
}

sfit_status sfit_session_create_net(sfit_session *session, sfit_error *error) {
    sfit_net_options options = SFIT_INIT(sfit_net_options);
    options.seed = (uint64_t)session->seed;
    options.world = session->ranks.world;
    return sfit_net_create(session->plan, &options, &session->net, error);
}

static void ignore_remark(void *context, sfit_log_level level, const char *line) {
    (void)context;
    (void)level;
    (void)line;
}

sfit_status sfit_session_allocate(sfit_session *session, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_session_create_net(session, error));
    const sfit_load_options options = {
        .struct_size = sizeof options,
        .key = session->weights_key,
        .remark = session->ranks.is_first ? sfit_models_print_remark : ignore_remark,
        .context = (void *)session->weights_path,
        .partial = session->weights_partial,
    };
    return session->weights_path
               ? sfit_net_load_with(session->net, session->weights_path, &options, error)
               : SFIT_OK;
}

sfit_status sfit_session_has_data(const sfit_session *session, const sfit_fingerprint *trained_on,
                                  bool *matches, sfit_error *error) {
    sfit_fingerprint ours = session->fingerprint;
    if (session->labels == SFIT_LABELS_IGNORED) { /* but training's fingerprint counts them */
        sfit_dataset *labelled = NULL;
        sfit_status status = open_data(session, SFIT_LABELS_IF_ANY, &labelled, error);
        status = status == SFIT_OK ? sfit_dataset_fingerprint(labelled, &ours, error) : status;
        sfit_dataset_destroy(labelled);
        /* What training would refuse is other data. */
        SFIT_TOOL_TRY(status == SFIT_INVALID ? SFIT_OK : status);
    }
    uint64_t differs = !sfit_fingerprints_match(trained_on, &ours);
    SFIT_TOOL_TRY(sfit_ranks_most(&session->ranks, &differs, "recognising the data", error));
    *matches = !differs;
    return SFIT_OK;
}

sfit_status sfit_session_split(sfit_session *session, double fraction, uint64_t seed,
                               sfit_error *error) {
    if (fraction > 0) {
        session->split = (sfit_split){fraction, seed, session->fingerprint};
    }
    sfit_net_set_split(session->net, session->split);
    const sfit_status status = sfit_dataset_split(session->dataset, session->split, error);
    sfit_dataset_describe(session->dataset, &session->data);
    return sfit_world_settle(session->ranks.world, status, "splitting the data", error);
}

sfit_status sfit_session_name_classes(sfit_session *session, const char *const *names,
                                      sfit_error *error) {
    const sfit_status status =
        sfit_dataset_map_classes(session->dataset, session->has_accuracy ? names : NULL, error);
    if (status == SFIT_INVALID && session->weights_partial) {
        SFIT_RANKS_NOTE(&session->ranks,
                        "the data has classes that the weights do not know, so its own are used");
        return SFIT_OK;
    }
    sfit_dataset_describe(session->dataset, &session->data);
    return status;
}

void sfit_session_announce_data(const sfit_session *session) {
    sfit_dataset_text line;
    sfit_dataset_summary(session->dataset, &line);
    SFIT_RANKS_NOTE(&session->ranks, "%s", line.text);
    for (size_t i = 0; sfit_dataset_warning(session->dataset, i, &line); i++) {
        SFIT_RANKS_NOTE(&session->ranks, "warning: %s", line.text);
    }
}

static void name_skipped_file(void *context, const char *path, const char *reason) {
    sfit_session *session = context;
    session->skipped_files++;
    sfit_progress_clear(&session->progress);
    SFIT_RANKS_NOTE(&session->ranks, "skipped %s: %s", path, reason);
}

sfit_status sfit_session_start_loader(sfit_session *session, sfit_loader_options options,
                                      sfit_error *error) {
    SFIT_TOOL_TRY(sfit_job_check_memory(&session->job, session->plan, error));
    options.struct_size = sizeof options;
    options.batch = session->job.batch;
    options.threads = session->job.threads;
    options.seed = (uint64_t)session->seed;
    options.world = session->ranks.world;
    if (!options.on_skip) {
        options.on_skip = name_skipped_file;
        options.context = session;
    }
    return sfit_loader_create(session->dataset, &options, &session->loader, error);
}

void sfit_session_close(sfit_session *session) {
    sfit_progress_clear(&session->progress);
    sfit_loader_destroy(session->loader);
    sfit_figures_destroy(session->figures);
    sfit_net_destroy(session->net);
    sfit_plan_destroy(session->plan);
    sfit_dataset_destroy(session->dataset);
    sfit_job_close(&session->job);
    sfit_ranks_close(&session->ranks);
}

int64_t sfit_session_samples(const sfit_session *session, sfit_part part) {
    return (part == SFIT_PART_VALIDATION ? 0 : session->data.train_samples) +
           (part == SFIT_PART_TRAIN ? 0 : session->data.validation_samples);
}

const char *const *sfit_session_classes(const sfit_session *session) {
    return session->has_accuracy ? session->data.classes : NULL;
}

sfit_scores sfit_session_scores(const sfit_session *session) {
    return (sfit_scores){.has_accuracy = session->has_accuracy};
}
