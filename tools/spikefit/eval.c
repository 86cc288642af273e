/* spikefit eval */
#include "commands.h"
#include "common/launch.h"
#include "common/process.h"
#include "evaluation.h"
#include "results.h"
#include "whole_file.h"

#include <math.h>
#include <string.h>
#include <strings.h>

typedef struct evaluation {
    sfit_session session;
    const char *confusion;
    bool activity, as_json;
} evaluation;

static sfit_status check_flags(const evaluation *self, sfit_error *error) {
    const char *dot = self->confusion ? strrchr(self->confusion, '.') : NULL;
    if (self->confusion && !(dot && strcasecmp(dot, ".csv") == 0)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--confusion %s must be a file ending in .csv",
                              self->confusion);
    }
    return SFIT_OK;
}

/* Before the pass, so that none is wasted on a file that cannot be written. */
static sfit_status check_confusion(const evaluation *self, sfit_error *error) {
    const sfit_session *session = &self->session;
    if (self->confusion && !session->has_accuracy) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "--confusion needs labels or masks, and the loss here is against %s",
                              session->model.targets_input ? "the input" : "dense targets");
    }
    sfit_whole_file file = {0};
    const sfit_status status = self->confusion && session->ranks.is_first
                                   ? sfit_whole_file_begin(&file, self->confusion, error)
                                   : SFIT_OK;
    sfit_whole_file_end(&file);
    return sfit_world_settle(session->ranks.world, status, "opening --confusion", error);
}

/* The figures are held outside the net, but inside the budget. */
static sfit_status reserve_figures(evaluation *self, sfit_forward_pass *pass, sfit_error *error) {
    sfit_job *job = &self->session.job;
    const sfit_shared_setting shared[] = {
        {"--confusion", self->confusion != NULL}, {"--activity", self->activity}, {0}};
    SFIT_TOOL_TRY(sfit_ranks_agree(&self->session.ranks, shared, error));
    pass->counts = true;
    pass->confuses =
        self->session.has_accuracy &&
        (self->confusion || self->session.model.classes <= SFIT_CLASSES_ALWAYS_CONFUSED);
    const sfit_figures_options options = {sizeof options, pass->confuses};
    if (__builtin_add_overflow(job->extra_bytes, sfit_figures_bytes(job->model, &options),
                               &job->extra_bytes)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "there are too many classes for --confusion");
    }
    return SFIT_OK;
}

static void note_uncounted_products(const sfit_session *session) {
    size_t products = 0;
    sfit_layer_info layer = SFIT_INIT(sfit_layer_info);
    for (size_t i = 0; sfit_model_layer(session->job.model, i, &layer); i++) {
        products += strcmp(layer.type, "matmul") == 0;
    }
    if (products > 0) {
        sfit_process_note("note: attention's products (%zu matmul layers) have no weights, so they "
                          "are not among the operations",
                          products);
    }
}

static sfit_status hand_over(const evaluation *self, const sfit_forward_pass *pass,
                             sfit_error *error) {
    const sfit_session *session = &self->session;
    if (self->activity) {
        note_uncounted_products(session);
    }
    sfit_evaluation_keep(session, pass);
    SFIT_TOOL_TRY(sfit_evaluation_print(session, pass, self->as_json, error));
    return self->confusion ? sfit_evaluation_write_confusion(session, pass, self->confusion, error)
                           : SFIT_OK;
}

static sfit_status evaluate(evaluation *self, sfit_error *error) {
    sfit_session *session = &self->session;
    sfit_forward_pass pass = {.label = "evaluation"};
    SFIT_TOOL_TRY(check_flags(self, error));
    SFIT_TOOL_TRY(sfit_forward_find_weights(session, error));
    SFIT_TOOL_TRY(sfit_launch_begin(&session->settings, error));
    SFIT_TOOL_TRY(sfit_session_open(session, SFIT_LABELS_NEEDED, error));
    SFIT_TOOL_TRY(reserve_figures(self, &pass, error));
    SFIT_TOOL_TRY(check_confusion(self, error));
    const sfit_plan_options use = {.activity = self->activity};
    SFIT_TOOL_TRY(sfit_forward_prepare(session, use, &pass.part, error));
    SFIT_TOOL_TRY(sfit_forward_run(session, &pass, error));
    if (!isfinite(pass.scores.loss_sum)) {
        return SFIT_TOOL_FAIL(error, SFIT_RUN_FAILED,
                              "the loss is not finite; look for NaN or huge values in %s and %s",
                              session->weights_path, session->data_path);
    }
    sfit_world_await_files(session->ranks.world, true);
    const sfit_status status = session->ranks.is_first ? hand_over(self, &pass, error) : SFIT_OK;
    sfit_world_await_files(session->ranks.world, false);
    return status;
}

int sfit_command_eval(int argc, char *const *argv) {
    static const sfit_flag flags[] = {
        {"--activity", NULL,
         "also count each layer's firing rate, synaptic operations, multiply-accumulates and "
         "energy",
         SFIT_FLAG_SWITCH, .offset = offsetof(evaluation, activity)},
        {"--confusion", "FILE",
         "write the confusion matrix to a .csv: a row for each true class, a column for each "
         "predicted one",
         SFIT_FLAG_TEXT, .offset = offsetof(evaluation, confusion)},
        {0},
    };
    evaluation self = {0};
    const sfit_command command = {
        .name = "spikefit eval",
        .usage = "MODEL [--weights FILE] --data PATH [flags]",
        .summary =
            "Prints the loss of trained weights and their accuracy (0 to 1): overall, among\n"
            "the top five and by class, or for masks with the mean IoU. Classes are matched\n"
            "by name with those stored in the weights. MODEL may be a run's folder or\n"
            "weights file, which gives both the model and the weights. A run's folder keeps\n"
            "the latest figures, for 'spikefit report'.",
        .operand = &self.session.settings.model,
        .groups = {sfit_forward_flags(&self.session),
                   {"Figures", flags, &self},
                   sfit_results_flags(&self.as_json),
                   sfit_settings_flags(&self.session.settings)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    const sfit_status status = evaluate(&self, &error);
    sfit_session_close(&self.session);
    return sfit_launch_finish(&self.session.settings, status, false, &error);
}
