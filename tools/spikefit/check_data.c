/* spikefit check-data */
#include "commands.h"
#include "common/launch.h"
#include "common/process.h"
#include "common/text.h"
#include "mask_watch.h"
#include "results.h"
#include "session.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct census {
    sfit_session session;
    uint64_t samples, validation_samples; /* readable ones */
    uint64_t *class_samples;              /* or, for masks, their pixels */
    sfit_mask_watch watch;
    /* Each path and reason, with a zero after it. They wait on disk, as there may be millions. */
    FILE *skipped;
    bool lost_skipped;
} census;

static void list_skipped_file(void *context, const char *path, const char *reason) {
    census *self = context;
    if (!self->session.ranks.is_first) {
        return;
    }
    self->skipped = self->skipped ? self->skipped : tmpfile();
    self->lost_skipped |=
        !self->skipped || fprintf(self->skipped, "%s%c%s%c", path, '\0', reason, '\0') < 0;
}

static sfit_status check_budget(const sfit_job *job, sfit_error *error) {
    sfit_plan_options options;
    SFIT_TOOL_TRY(sfit_job_options(job, &options, error));
    if (job->budget != SFIT_BUDGET_MIN && options.process_bytes > job->budget) {
        return SFIT_TOOL_FAIL(error, SFIT_DOES_NOT_FIT,
                              "reading the data does not fit in %s; the smallest budget that fits "
                              "is %s",
                              sfit_size_format(job->budget).text,
                              sfit_size_format(options.process_bytes).text);
    }
    return SFIT_OK;
}

static size_t class_count(const sfit_session *session) {
    return session->data.has_masks ? (size_t)session->model.classes : session->data.class_count;
}

static void count_pixels(census *self, const sfit_batch *batch) {
    for (int64_t i = 0; batch->masks && i < batch->samples * sfit_mask_pixels(&self->session);
         i++) {
        if (batch->masks[i] >= 0 && batch->masks[i] < self->session.model.classes) {
            self->class_samples[batch->masks[i]]++;
        }
    }
}

static sfit_status count_samples(census *self, sfit_error *error) {
    sfit_session *session = &self->session;
    const sfit_pass pass = SFIT_INIT(sfit_pass);
    SFIT_TOOL_TRY(sfit_loader_start(session->loader, &pass, error));
    sfit_progress_begin(&session->progress, "reading", sfit_session_samples(session, pass.part));
    sfit_batch batch = SFIT_INIT(sfit_batch);
    sfit_loaded loaded = SFIT_INIT(sfit_loaded);
    do {
        SFIT_TOOL_TRY(sfit_loader_next(session->loader, &batch, &loaded, error));
        self->samples += (uint64_t)loaded.samples;
        for (int64_t i = 0; i < batch.samples; i++) {
            self->validation_samples += loaded.indices[i] >= session->data.train_samples;
            if (batch.labels) {
                self->class_samples[batch.labels[i]]++;
            }
        }
        count_pixels(self, &batch);
        SFIT_TOOL_TRY(sfit_mask_watch_see(&self->watch, session, &batch, loaded.samples, error));
        sfit_progress_update(&session->progress, loaded.position, NULL);
    } while (loaded.samples > 0);
    sfit_progress_clear(&session->progress);
    return SFIT_OK;
}

static sfit_status add_up_ranks(census *self, sfit_error *error) {
    const sfit_ranks *ranks = &self->session.ranks;
    for (size_t i = 0; i < class_count(&self->session); i++) {
        SFIT_TOOL_TRY(sfit_ranks_sum(ranks, &self->class_samples[i], "counting samples", error));
    }
    return sfit_ranks_sum(ranks, &self->validation_samples, "counting samples", error);
}

/* ---- The results --------------------------------------------------------------------------- */

static json_t *describe(const census *self) {
    const sfit_dataset_info *data = &self->session.data;
    json_t *counts = json_array();
    for (size_t i = 0; i < class_count(&self->session); i++) {
        counts = sfit_json_append(counts, json_integer((json_int_t)self->class_samples[i]));
    }
    sfit_dataset_text line;
    json_t *warnings = json_array();
    for (size_t i = 0; sfit_dataset_warning(self->session.dataset, i, &line); i++) {
        warnings = sfit_json_append(warnings, sfit_json_text(line.text));
    }
    sfit_dataset_summary(self->session.dataset, &line);
    const char *other = data->has_targets ? "dense" : "none";
    other = data->has_masks ? "masks" : other;
    json_t *pixels = data->has_masks ? json_pack("{so}", "class_pixels", counts) : json_object();
    counts = data->has_masks ? json_array() : counts;
    json_t *results = json_pack(
        "{ss so ss sI sI so so so}", "kind", data->kind, "layout", sfit_json_text(line.text),
        "targets", data->labelled ? "labels" : other, "samples", (json_int_t)self->samples,
        "val_samples", (json_int_t)self->validation_samples, "classes",
        sfit_json_texts(data->classes), "class_samples", counts, "warnings", warnings);
    return sfit_json_merge(results, pixels);
}

static bool print_skipped_file(const char *path, const char *reason, bool as_json) {
    if (!as_json) {
        printf("\n  %s:", sfit_text_safe(path).text);
        return printf(" %s", sfit_text_safe(reason).text) >= 0;
    }
    json_t *entry =
        json_pack("{so so}", "path", sfit_json_text(path), "reason", sfit_json_text(reason));
    fputs("\n    ", stdout);
    const bool printed = entry && json_dumpf(entry, stdout, 0) == 0;
    json_decref(entry);
    return printed;
}

static bool print_skipped(FILE *list, bool as_json) {
    char *path = NULL;
    char *reason = NULL;
    size_t sizes[2] = {0};
    bool printed = fseek(list, 0, SEEK_SET) == 0;
    fputs(as_json ? ",\n  \"skipped\": [" : "skipped:", stdout);
    for (size_t i = 0; printed && getdelim(&path, &sizes[0], '\0', list) > 0 &&
                       getdelim(&reason, &sizes[1], '\0', list) > 0;
         i++) {
        fputs(as_json && i > 0 ? "," : "", stdout);
        printed = print_skipped_file(path, reason, as_json);
    }
    fputs(as_json ? "\n  ]\n}\n" : "\n", stdout);
    free(path);
    free(reason);
    return printed && !ferror(list);
}

static sfit_status print_results(const census *self, bool as_json, sfit_error *error) {
    if (self->lost_skipped) {
        return SFIT_TOOL_FAIL(error, SFIT_IO, "cannot list the skipped files: /tmp has no room");
    }
    json_t *results = describe(self);
    if (!self->skipped) {
        return sfit_results_print(sfit_json_merge(results, json_pack("{s[]}", "skipped")), as_json,
                                  error);
    }
    SFIT_TOOL_TRY(sfit_results_print_opening(results, as_json, error));
    return print_skipped(self->skipped, as_json)
               ? SFIT_OK
               : SFIT_TOOL_FAIL(error, SFIT_IO, "cannot print the skipped files");
}

/* ---- The command --------------------------------------------------------------------------- */

static sfit_status check_data(census *self, bool as_json, sfit_error *error) {
    sfit_session *session = &self->session;
    /* Data is read on the host, whichever device the same flags would train on. */
    session->settings.device = SFIT_CHOOSE_CPU;
    session->settings.card = NULL;
    SFIT_TOOL_TRY(sfit_launch_begin(&session->settings, error));
    SFIT_TOOL_TRY(sfit_session_open(session, SFIT_LABELS_IF_ANY, error));
    SFIT_TOOL_TRY(check_budget(&session->job, error));
    self->class_samples = calloc(class_count(session) + 1, sizeof *self->class_samples);
    if (!self->class_samples) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    const sfit_loader_options options = {.on_skip = list_skipped_file, .context = self};
    SFIT_TOOL_TRY(sfit_session_start_loader(session, options, error));
    SFIT_TOOL_TRY(count_samples(self, error));
    SFIT_TOOL_TRY(add_up_ranks(self, error));
    return session->ranks.is_first ? print_results(self, as_json, error) : SFIT_OK;
}

int sfit_command_check_data(int argc, char *const *argv) {
    static const sfit_flag flags[] = {
        {"--data", "PATH", "the data set, as train would get it", SFIT_FLAG_TEXT,
         offsetof(sfit_session, data_path), .required = true},
        SFIT_CROP_TIME_FLAG(0),
        {0},
    };
    census self = {0};
    bool as_json = false;
    const sfit_command command = {
        .name = "spikefit check-data",
        .usage = "MODEL --data PATH [flags]",
        .summary = "Reads every sample once. Prints how the data was understood, how many samples\n"
                   "are readable, the classes, and each file that training would skip, with the\n"
                   "reason. Such files are no failure, but a value that is not finite is.",
        .operand = &self.session.settings.model,
        .groups = {{"Input", flags, &self.session},
                   sfit_results_flags(&as_json),
                   sfit_settings_flags(&self.session.settings)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    const sfit_status status = check_data(&self, as_json, &error);
    sfit_session_close(&self.session);
    if (self.skipped) {
        (void)fclose(self.skipped);
    }
    free(self.class_samples);
    return sfit_launch_finish(&self.session.settings, status, false, &error);
}
