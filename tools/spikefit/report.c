/* spikefit report */
#include "commands.h"
#include "common/models.h"
#include "common/page.h"
#include "common/process.h"
#include "history.h"
#include "observer.h"
#include "results.h"
#include "run_folder.h"
#include "whole_file.h"

#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static const unsigned char markup[] = {
#include "run.html.inc"
};

static const unsigned char style[] = {
#include "run.css.inc"
};

static const unsigned char script[] = {
#include "run.js.inc"
};

typedef struct report {
    sfit_run_folder folder;
    const char *out;
    bool as_json;
    json_t *data;
    sfit_whole_file file;
} report;

/* The curves are worth having without them. */
static json_t *read_settings(const char *path) {
    json_t *settings = json_load_file(path, 0, NULL);
    if (json_is_object(settings)) {
        return settings;
    }
    sfit_process_note("warning: cannot read %s, so the page has no settings", path);
    json_decref(settings);
    return json_object();
}

static json_t *describe_run(const sfit_run_folder *folder) {
    return json_pack("{so so s{sf ss} s{sf ss}}", "folder", sfit_json_text(folder->path),
                     "settings", read_settings(folder->settings), "silent", "below",
                     SFIT_SILENT_BELOW, "advice", SFIT_SILENT_ADVICE, "saturated", "above",
                     SFIT_SATURATED_ABOVE, "advice", SFIT_SATURATED_ADVICE);
}

static bool is_later(struct timespec a, struct timespec b) {
    return a.tv_sec != b.tv_sec ? a.tv_sec > b.tv_sec : a.tv_nsec > b.tv_nsec;
}

/* What eval has left in the folder, if anything. */
static json_t *read_evaluation(const sfit_run_folder *folder) {
    struct stat evaluated;
    if (stat(folder->evaluation, &evaluated) != 0) {
        return json_object();
    }
    json_t *evaluation = json_load_file(folder->evaluation, 0, NULL);
    const char *weights = json_string_value(json_object_get(evaluation, "weights"));
    if (!weights) {
        sfit_process_note("warning: cannot read %s; run eval again", folder->evaluation);
        json_decref(evaluation);
        return json_object();
    }
    struct stat saved;
    const bool is_stale =
        stat(strcmp(weights, SFIT_RUN_BEST) == 0 ? folder->best : folder->weights, &saved) == 0 &&
        is_later(saved.st_mtim, evaluated.st_mtim);
    return json_pack("{so sb}", "evaluation", evaluation, "evaluation_is_stale", is_stale);
}

static sfit_status write_report(report *self, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_run_folder_name(&self->folder, error));
    const char *out = self->out ? self->out : self->folder.page;
    const char *dot = strrchr(out, '.');
    if (!dot || strcasecmp(dot, ".html") != 0) { /* so none of a run's own files is replaced */
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--out %s must be a file ending in .html", out);
    }
    SFIT_TOOL_TRY(sfit_history_read(self->folder.metrics, &self->data, error));
    self->data = sfit_json_merge(self->data, describe_run(&self->folder));
    self->data = sfit_json_merge(self->data, read_evaluation(&self->folder));
    SFIT_TOOL_TRY(sfit_whole_file_begin(&self->file, out, error));
    SFIT_TOOL_TRY(
        sfit_page_write(self->file.stream, &(sfit_page){markup, style, script}, self->data, error));
    SFIT_TOOL_TRY(sfit_whole_file_commit(&self->file, error));
    return sfit_results_print(json_pack("{so}", "out", sfit_json_text(out)), self->as_json, error);
}

int sfit_command_report(int argc, char *const *argv) {
    static const sfit_flag flags[] = {
        {"--out", "FILE", "where the page goes (default: DIR/report.html)", SFIT_FLAG_TEXT,
         .offset = offsetof(report, out)},
        {0},
    };
    report self = {0};
    const sfit_command command = {
        .name = "spikefit report",
        .usage = "DIR [flags]",
        .summary =
            "Draws a run, finished or not, as one self-contained page: loss, accuracy,\n"
            "learning rate, and each layer's firing rate and gradient norm. After 'spikefit\n"
            "eval DIR --activity' it has the confusion matrix and the operations too.",
        .operand = &self.folder.path,
        .operand_help = "DIR: the --out of 'spikefit train'",
        .groups = {{"Output", flags, &self}, sfit_results_flags(&self.as_json)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    const sfit_status status = write_report(&self, &error);
    sfit_whole_file_end(&self.file);
    json_decref(self.data);
    return sfit_process_finish(status, &error);
}
