/* memplan: plans a training step and says whether it fits, why, and what to change. */
#include "common/heap.h"
#include "common/json.h"
#include "common/process.h"
#include "html.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <sys/stat.h>

typedef struct arguments {
    sfit_request request;
    bool json;
    const char *html_path;
} arguments;

#define FIELD(name) .offset = offsetof(arguments, name)

static const sfit_flag flags[] = {
    {"--json", NULL, "print the report as JSON", SFIT_FLAG_SWITCH, FIELD(json)},
    {"--html", "FILE", "also write a page with the memory timeline and the arena's map",
     SFIT_FLAG_TEXT, FIELD(html_path)},
    {"--max-batch", NULL, "find the largest batch that fits in at most 8 forward passes",
     SFIT_FLAG_SWITCH, FIELD(request.max_batch)},
    {"--max-timesteps", NULL, "find the most timesteps that do", SFIT_FLAG_SWITCH,
     FIELD(request.max_timesteps)},
    {"--measure", NULL, "run the step on generated data; show measured memory and time per op",
     SFIT_FLAG_SWITCH, FIELD(request.measure)},
    {"--trace", "FILE", "measure, and write the step as a Chrome trace", SFIT_FLAG_TEXT,
     FIELD(request.trace_path)},
    {0},
};

static bool is_same_file(const char *path, const char *other) {
    struct stat a;
    struct stat b;
    return path != NULL && stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

static sfit_status check_arguments(const arguments *args, sfit_error *error) {
    const sfit_request *request = &args->request;
    if ((request->max_batch || request->max_timesteps) &&
        request->settings.budget == SFIT_BUDGET_MIN) {
        return SFIT_TOOL_FAIL(
            error, SFIT_INVALID,
            "--max-batch and --max-timesteps need a size for --budget, not 'min'");
    }
    if (request->measure && request->settings.ranks > 1) {
        return SFIT_TOOL_FAIL(
            error, SFIT_INVALID,
            "--measure and --trace run one process, so they cannot go with --ranks; "
            "'spikefit train --ranks %" PRId64 " --steps 2' runs the step on that many",
            request->settings.ranks);
    }
    const char *model = request->settings.model;
    if (is_same_file(args->html_path, model) || is_same_file(request->trace_path, model)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "%s is the model file; name another file to write", model);
    }
    return SFIT_OK;
}

static sfit_status print_json(const sfit_study *study, sfit_error *error) {
    json_t *document = NULL;
    SFIT_TOOL_TRY(sfit_study_json(study, false, &document, error));
    const int failed = json_dumpf(document, stdout, SFIT_JSON_FORMAT | JSON_INDENT(2));
    json_decref(document);
    putchar('\n');
    return failed ? SFIT_TOOL_FAIL(error, SFIT_IO, "cannot write the report") : SFIT_OK;
}

static sfit_status run(const arguments *args, sfit_study *study, sfit_error *error) {
    SFIT_TOOL_TRY(check_arguments(args, error));
    SFIT_TOOL_TRY(sfit_study_open(&args->request, study, error));
    SFIT_TOOL_TRY(args->json ? print_json(study, error) : sfit_study_print(study, error));
    if (args->html_path != NULL) {
        SFIT_TOOL_TRY(sfit_html_write(study, args->html_path, error));
    }
    return sfit_job_check_fit(&study->job, study->plan, error);
}

int main(int argc, char **argv) {
    arguments args = {0};
    const sfit_command command = {
        .name = "memplan",
        .usage = "MODEL [flags]",
        .summary = "Plans a training step, with no device and no data: whether it fits, where the\n"
                   "memory goes and what to change. MODEL is a file, a name such as vgg16, or\n"
                   "the folder of a run.",
        .notes = "Exit status: 0 fits, 1 failed, 2 bad arguments or model, 3 does not fit.",
        .operand = &args.request.settings.model,
        .groups = {{"Report", flags, &args}, sfit_settings_flags(&args.request.settings)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    args.request.measure |= args.request.trace_path != NULL;
    if (!args.request.measure) {
        sfit_heap_keep_freed_pages();
    }
    setlocale(LC_CTYPE, ""); /* for the bars */

    sfit_study study = {0};
    sfit_error error;
    const sfit_status status = run(&args, &study, &error);
    sfit_study_close(&study);
    return sfit_process_finish(status, &error);
}
