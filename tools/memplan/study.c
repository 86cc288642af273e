#include "study.h"

#include "command.h"
#include "common/models.h"
#include "common/process.h"

#include <langinfo.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static sfit_status make_report(const sfit_request *request, sfit_study *study, sfit_error *error) {
    sfit_settings *settings = &study->settings;
    sfit_job *job = &study->job;
    if (job->device == SFIT_DEVICE_CPU && !request->max_batch && !request->max_timesteps) {
        SFIT_TOOL_TRY(sfit_job_plan(job, (sfit_plan_options){0}, &study->jobs_plan, error));
    }
    sfit_plan_options step;
    SFIT_TOOL_TRY(sfit_job_options(job, &step, error));
    const bool one_search = request->max_batch != request->max_timesteps;
    const bool finds_batch = one_search && request->max_batch && settings->batch == 0;
    const bool finds_timesteps = one_search && request->max_timesteps && settings->timesteps == 0;
    step.batch = finds_batch ? 0 : step.batch;
    step.timesteps = finds_timesteps ? 0 : step.timesteps;
    const sfit_report_options options = {
        .struct_size = sizeof options,
        .name = settings->model,
        .plan = study->jobs_plan,
        .for_card = settings->card != NULL && !request->measure,
        .max_batch = request->max_batch,
        .max_timesteps = request->max_timesteps,
        .as_flags = true,
        .unicode = strcmp(nl_langinfo(CODESET), "UTF-8") == 0,
        .process_bytes = sfit_job_process_bytes,
        .context = job,
    };
    SFIT_TOOL_TRY(sfit_report_create(job->model, &step, &options, &study->report, error));

    sfit_report_info made = SFIT_INIT(sfit_report_info);
    sfit_report_describe(study->report, &made);
    study->plan = made.plan;
    sfit_plan_describe(study->plan, &study->info);
    job->budget_source = made.options->budget < job->budget ? SFIT_BUDGET_CARD : job->budget_source;
    *job = sfit_job_with(job, made.options);
    settings->batch = finds_batch ? job->batch : settings->batch;
    settings->timesteps = finds_timesteps ? job->timesteps : settings->timesteps;
    return SFIT_OK;
}

static sfit_status list_assumptions(const sfit_study *study, sfit_error *error) {
    const sfit_resolved_flags flags =
        sfit_command_flags(&study->settings, &study->job, &study->info);
    for (const sfit_resolved_flag *flag = flags.items; flag < flags.items + flags.count; flag++) {
        if (flag->assumed != NULL) {
            SFIT_TOOL_TRY(sfit_report_assume(study->report, flag->text, flag->assumed, error));
        }
    }
    return SFIT_OK;
}

sfit_status sfit_study_open(const sfit_request *request, sfit_study *study, sfit_error *error) {
    *study = (sfit_study){.settings = request->settings, .info = SFIT_INIT(sfit_plan_info)};
    const sfit_job_purpose purpose = request->measure ? SFIT_JOB_RUN : SFIT_JOB_PLAN;
    SFIT_TOOL_TRY(sfit_job_open(&study->settings, purpose, &study->job, error));
    SFIT_TOOL_TRY(sfit_model_audit(study->job.model, study->job.timesteps, sfit_models_print_remark,
                                   NULL, error));
    SFIT_TOOL_TRY(make_report(request, study, error));
    SFIT_TOOL_TRY(list_assumptions(study, error));
    study->was_run = request->measure && study->info.fits;
    if (!study->was_run) {
        return SFIT_OK;
    }
    sfit_process_note("running two steps on generated data");
    return sfit_measure(&study->job, study->report, request->trace_path, &study->measurement,
                        error);
}

void sfit_study_close(sfit_study *study) {
    json_decref(study->measurement.algorithms);
    json_decref(study->measurement.memory_stages);
    sfit_report_destroy(study->report);
    sfit_plan_destroy(study->jobs_plan);
    sfit_job_close(&study->job);
}

/* False past the last remedy that fits. */
static bool find_remedy(const sfit_study *study, size_t index, sfit_remedy *remedy) {
    return sfit_report_remedy(study->report, index, remedy) && remedy->plan->fits;
}

/* `remedy` may be NULL. */
static char *train_command(const sfit_study *study, const sfit_remedy *remedy) {
    if (remedy == NULL) {
        return sfit_command_train(&study->settings, &study->job, &study->info, NULL);
    }
    const sfit_job job = sfit_job_with(&study->job, remedy->options);
    sfit_settings settings = study->settings;
    if (strcmp(remedy->change, "accumulate") == 0) {
        settings.accumulate = strtoll(remedy->value, NULL, 10);
    }
    const bool overrides = strcmp(remedy->change, "statistics") == 0;
    return sfit_command_train(&settings, &job, remedy->plan, overrides ? remedy->setting : NULL);
}

sfit_status sfit_study_print(const sfit_study *study, sfit_error *error) {
    const char *text = NULL;
    SFIT_TOOL_TRY(sfit_report_text(study->report, &text, error));
    sfit_remedy first = SFIT_INIT(sfit_remedy);
    const bool remedied = find_remedy(study, 0, &first);
    char *command = train_command(study, remedied ? &first : NULL);
    if (command == NULL) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    printf("%s\nTo train with %s\n  %s\n", text, remedied ? "the first of these" : "this plan",
           command);
    free(command);
    return SFIT_OK;
}

static bool set_command(json_t *object, const sfit_study *study, const sfit_remedy *remedy) {
    char *line = train_command(study, remedy);
    const bool set = json_object_set_new(object, "command", json_string(line)) == 0;
    free(line);
    return set;
}

sfit_status sfit_study_json(const sfit_study *study, bool schedule, json_t **document,
                            sfit_error *error) {
    const char *text = NULL;
    SFIT_TOOL_TRY(sfit_report_json(study->report, schedule, &text, error));
    json_t *root = json_loads(text, 0, NULL);
    bool whole = set_command(root, study, NULL);
    sfit_remedy remedy = SFIT_INIT(sfit_remedy);
    for (size_t i = 0; find_remedy(study, i, &remedy); i++) {
        whole &= set_command(json_array_get(json_object_get(root, "remedies"), i), study, &remedy);
    }
    if (study->was_run) {
        whole &=
            json_object_set_new(root, "measured", sfit_measurement_json(&study->measurement)) == 0;
    }
    if (!whole) {
        json_decref(root);
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    *document = root;
    return SFIT_OK;
}
