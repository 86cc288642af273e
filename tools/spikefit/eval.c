/* spikefit eval */
#include "commands.h"
#include "common/launch.h"
#include "common/process.h"
#include "forward.h"
#include "results.h"

#include <math.h>

static sfit_status evaluate(sfit_session *session, bool as_json, sfit_error *error) {
    sfit_forward_pass forward = {.label = "evaluation"};
    SFIT_TOOL_TRY(sfit_forward_find_weights(session, error));
    SFIT_TOOL_TRY(sfit_launch_begin(&session->settings, error));
    SFIT_TOOL_TRY(sfit_session_open(session, SFIT_LABELS_NEEDED, error));
    SFIT_TOOL_TRY(sfit_forward_prepare(session, (sfit_plan_options){0}, &forward.part, error));
    SFIT_TOOL_TRY(sfit_forward_run(session, &forward, error));

    const sfit_tally *tally = &forward.tally;
    if (!isfinite(tally->loss_sum)) {
        return SFIT_TOOL_FAIL(error, SFIT_RUN_FAILED,
                              "the loss is not finite; look for NaN or huge values in %s and %s",
                              session->weights_path, session->data_path);
    }
    if (!session->ranks.is_first) {
        return SFIT_OK;
    }
    json_t *results = sfit_json_merge(json_pack("{sI}", "samples", (json_int_t)tally->samples),
                                      sfit_json_scores(tally, ""));
    json_t *skipped = json_pack("{sI}", "skipped_files", (json_int_t)session->skipped_files);
    return sfit_results_print(sfit_json_merge(results, skipped), as_json, error);
}

int sfit_command_eval(int argc, char *const *argv) {
    sfit_session session = {0};
    bool as_json = false;
    const sfit_command command = {
        .name = "spikefit eval",
        .usage = "MODEL [--weights FILE] --data PATH [flags]",
        .summary = "Prints the loss of trained weights and, on labels, their accuracy (0 to 1).\n"
                   "Classes are matched by name with those stored in the weights. MODEL may be a\n"
                   "run's folder or weights file, which gives both the model and the weights.",
        .operand = &session.settings.model,
        .groups = {sfit_forward_flags(&session), sfit_results_flags(&as_json),
                   sfit_settings_flags(&session.settings)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    const sfit_status status = evaluate(&session, as_json, &error);
    sfit_session_close(&session);
    return sfit_launch_finish(&session.settings, status, false, &error);
}
