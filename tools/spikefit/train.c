/* spikefit train */
#include "commands.h"
#include "common/launch.h"
#include "common/models.h"
#include "common/process.h"
#include "duration.h"
#include "results.h"
#include "run_summary.h"
#include "split.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct training {
    sfit_session session;
    sfit_run_folder folder;
    sfit_metrics metrics;
    sfit_resume resume;
    sfit_training_loop loop;
    double max_skipped, val_split;
    bool as_json;
} training;

static sfit_status parse_share(const char *text, void *field, sfit_error *error) {
    char *end = NULL;
    const double number = strtod(text, &end);
    const bool percent = strcmp(end, "%") == 0;
    const double share = percent ? number / 100 : number;
    if (end == text || (!percent && *end != '\0') || !(share >= 0 && share <= 1)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "'%s' is not a share; write one like 5%% or 0.05", text);
    }
    *(double *)field = share;
    return SFIT_OK;
}

#define FIELD(name) .offset = offsetof(training, name)

static const sfit_flag flags[] = {
    {"--data", "PATH", "a folder of images, frames or IDX files, or .npz or safetensors arrays",
     SFIT_FLAG_TEXT, FIELD(session.data_path), .required = true},
    {"--out", "DIR", "the folder for the weights, metrics, settings and checkpoints",
     SFIT_FLAG_TEXT, FIELD(folder.path), .required = true},
    {"--overwrite", NULL, "replace a run that is already in DIR", SFIT_FLAG_SWITCH,
     FIELD(folder.overwrite)},
    {"--epochs", "N", "stop after N epochs (default: 1, unless --steps is given)",
     SFIT_FLAG_INTEGER, FIELD(loop.max_epochs), .min = 1, .max = INT32_MAX},
    {"--steps", "N", "stop after N steps in all; 0 saves the initial weights", SFIT_FLAG_INTEGER,
     FIELD(loop.max_steps), .max = INT64_MAX - 1},
    {"--weights", "FILE",
     "initial weights: safetensors, torch.save's file, shards or a run's folder (default: "
     "PyTorch's initialisation)",
     SFIT_FLAG_TEXT, FIELD(session.weights_path)},
    SFIT_WEIGHTS_KEY_FLAG(offsetof(training, session)),
    {"--weights-partial", NULL,
     "start afresh what FILE lacks or has in another shape, and let the data have new classes",
     SFIT_FLAG_SWITCH, FIELD(session.weights_partial)},
    {"--seed", "N", "for initial weights, shuffling and every other draw (default: 0)",
     SFIT_FLAG_INTEGER, FIELD(session.seed)},
    {"--no-shuffle", NULL, "take the samples in their stored order", SFIT_FLAG_SWITCH,
     FIELD(session.no_shuffle)},
    {"--val-split", "F",
     "hold out this share of each class for validation, such as 0.1 (default: as --weights "
     "records, or none)",
     SFIT_FLAG_CUSTOM, FIELD(val_split), .parse = parse_share},
    SFIT_CROP_TIME_FLAG(offsetof(training, session)),
    {"--max-skipped", "SHARE",
     "give up once more than ten files and this share of them are unreadable (default: 2%)",
     SFIT_FLAG_CUSTOM, FIELD(max_skipped), .parse = parse_share},
    {"--resume", NULL, "go on from DIR's checkpoint, if it has one", SFIT_FLAG_SWITCH,
     FIELD(folder.resume)},
    {"--save-every", "N", "save every N steps (default: each epoch, and every 15 minutes)",
     SFIT_FLAG_INTEGER, FIELD(loop.saver.every_steps), .min = 1},
    {"--max-time", "TIME", "save and stop within this time, such as 45m, 1h30m or 12:00:00",
     SFIT_FLAG_CUSTOM, FIELD(loop.saver.max_seconds), .parse = sfit_duration_parse},
    {"--observe-every", "N",
     "record each layer's firing rate and gradient norm at step 1 and every N; 0 for never "
     "(default: steps 1, 2, 4 ... 64, then every 100)",
     SFIT_FLAG_INTEGER, FIELD(loop.observer.every)},
    {0},
};

static sfit_status check_flags(const training *self, sfit_error *error) {
    if (self->session.weights_partial && !self->session.weights_path) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--weights-partial needs --weights FILE");
    }
    if (self->session.weights_key && !self->session.weights_path) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--weights-key needs --weights FILE");
    }
    if (self->val_split == 1) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--val-split 1 would leave nothing to train on");
    }
    if (self->folder.resume && self->folder.overwrite) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "--resume goes on with a run and --overwrite replaces it; give one");
    }
    return SFIT_OK;
}

static sfit_status agree_on_flags(const training *self, sfit_error *error) {
    const sfit_shared_setting shared[] = {
        {"--epochs", self->loop.max_epochs},
        {"--steps", self->loop.max_steps},
        {"--save-every", self->loop.saver.every_steps},
        {"--resume", self->folder.resume},
        {"--max-skipped", (int64_t)(self->max_skipped * 1e15)},
        {"--val-split", (int64_t)(self->val_split * 1e15)},
        {"--observe-every", self->loop.observer.every},
        {0},
    };
    return sfit_ranks_agree(&self->session.ranks, shared, error);
}

static sfit_status check_parts(const training *self, sfit_error *error) {
    const sfit_session *session = &self->session;
    if (session->data.train_samples == 0) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s has no training part", session->data_path);
    }
    if (self->val_split > 0 && session->data.validation_samples > 0) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "%s has a validation part already; leave out --val-split",
                              session->data_path);
    }
    return SFIT_OK;
}

static sfit_status open_folder(training *self, sfit_error *error) {
    json_t *settings = sfit_run_settings(&self->loop, self->max_skipped);
    const sfit_status status = settings ? sfit_run_folder_open(&self->folder, settings, error)
                                        : SFIT_TOOL_FAIL_MEMORY(error);
    json_decref(settings);
    SFIT_TOOL_TRY(status);
    const sfit_standing *standing = &self->loop.standing;
    self->metrics.world = self->session.ranks.world;
    return sfit_metrics_open(&self->metrics, self->folder.metrics, standing->steps,
                             standing->epochs, error);
}

static sfit_status check_folder(training *self, sfit_error *error) {
    return sfit_run_folder_check(&self->folder, error);
}

/* The first rank does the work, however slow the disk, and all get its outcome. */
static sfit_status on_first_rank(training *self, sfit_status (*work)(training *, sfit_error *),
                                 const char *what, sfit_error *error) {
    const sfit_ranks *ranks = &self->session.ranks;
    sfit_world_await_files(ranks->world, true);
    const sfit_status status = ranks->is_first ? work(self, error) : SFIT_OK;
    sfit_world_await_files(ranks->world, false);
    return sfit_world_settle(ranks->world, status, what, error);
}

/* Everything that can be refused is refused before the folder is changed. */
static sfit_status prepare(training *self, sfit_error *error) {
    sfit_session *session = &self->session;
    SFIT_TOOL_TRY(check_flags(self, error));
    SFIT_TOOL_TRY(sfit_run_folder_name(&self->folder, error));
    SFIT_TOOL_TRY(sfit_launch_begin(&session->settings, error));
    sfit_session_find_weights(session);
    SFIT_TOOL_TRY(sfit_session_open_model(session, error));
    SFIT_TOOL_TRY(agree_on_flags(self, error));
    SFIT_TOOL_TRY(on_first_rank(self, check_folder, "checking --out", error));
    SFIT_TOOL_TRY(sfit_resume_find(&self->resume, session, &self->folder, error));
    SFIT_TOOL_TRY(sfit_session_open_data(session, SFIT_LABELS_NEEDED, error));
    SFIT_TOOL_TRY(check_parts(self, error));
    SFIT_TOOL_TRY(
        sfit_resume_check(&self->resume, session, &self->folder, &self->loop.standing, error));
    SFIT_TOOL_TRY(sfit_resume_plan(&self->resume, session, error));
    SFIT_TOOL_TRY(sfit_resume_allocate(&self->resume, session, self->val_split, error));
    SFIT_TOOL_TRY(sfit_observer_open(&self->loop.observer, session, error));
    const sfit_loader_options limits = {.limit_skipped = true, .max_skipped = self->max_skipped};
    SFIT_TOOL_TRY(sfit_session_start_loader(session, limits, error));

    SFIT_TOOL_TRY(sfit_stop_listen(error));
    SFIT_TOOL_TRY(on_first_rank(self, open_folder, "opening --out", error));
    sfit_saver_begin(&self->loop.saver, &self->resume, &self->loop.standing);
    sfit_resume_close(&self->resume); /* or its file would fill the disk after it is replaced */
    return SFIT_OK;
}

static void remark_on_run(const training *self) {
    const sfit_session *session = &self->session;
    const sfit_ranks *ranks = &session->ranks;
    const char *model = session->settings.model;
    const int64_t outputs = session->model.classes;
    const int64_t classes = (int64_t)session->data.class_count;
    if (session->has_accuracy && classes > 0 && outputs > classes) {
        SFIT_RANKS_NOTE(ranks,
                        "note: the model has %" PRId64 " outputs for %" PRId64
                        " classes; each output is a class of its own, so the last %" PRId64
                        " are never the answer%s",
                        outputs, classes, outputs - classes,
                        outputs % classes == 0
                            ? ". For population coding, use the loss ce_count_loss or "
                              "mse_count_loss with num_classes, or end the model with an unflatten "
                              "to [classes, 1, outputs a class] and a global_avg_pool"
                            : "");
    }
    if (session->model.parameters == 0) {
        SFIT_RANKS_NOTE(
            ranks,
            "warning: the model has no parameter that is not frozen, so it will learn nothing");
    }
    if (!session->weights_path && self->loop.standing.steps == 0 &&
        sfit_models_source(model) == SFIT_MODEL_RUN) {
        SFIT_RANKS_NOTE(
            ranks,
            "note: only the model is taken from %s; --weights %s starts from its weights too",
            model, model);
    }
}

static sfit_status train(training *self, sfit_error *error) {
    sfit_training_loop *loop = &self->loop;
    const sfit_ranks *ranks = &self->session.ranks;
    if (loop->max_epochs == SFIT_NO_LIMIT && loop->max_steps == SFIT_NO_LIMIT) {
        loop->max_epochs = 1;
    }
    SFIT_TOOL_TRY(prepare(self, error));
    sfit_session_announce_data(&self->session);
    remark_on_run(self);

    const sfit_status status = sfit_loop_run(loop, error);
    sfit_progress_clear(&self->session.progress);
    if (status != SFIT_OK && loop->saver.saved.steps > 0) {
        sfit_tool_error(error, "%s (%s has a checkpoint of step %" PRId64 ")", error->message,
                        self->folder.path, loop->saver.saved.steps);
    }
    SFIT_TOOL_TRY(status);
    if (sfit_loop_was_stopped(loop)) {
        SFIT_RANKS_NOTE(ranks, "stopped by %s and saved after step %" PRId64 "; --resume goes on",
                        loop->pause == SFIT_PAUSE_TIME ? "--max-time" : "a signal",
                        loop->standing.steps);
    }
    return sfit_run_print_outcome(loop, self->as_json, error);
}

int sfit_command_train(int argc, char *const *argv) {
    training self = {
        .loop = {.session = &self.session,
                 .metrics = &self.metrics,
                 .saver = {&self.session, &self.folder, &self.metrics, .started = sfit_seconds()},
                 .observer = {.every = SFIT_OBSERVE_BY_DEFAULT},
                 .max_epochs = SFIT_NO_LIMIT,
                 .max_steps = SFIT_NO_LIMIT},
        .max_skipped = 0.02,
        .val_split = SFIT_SPLIT_NOT_GIVEN,
    };
    const sfit_command command = {
        .name = "spikefit train",
        .usage = "MODEL --data PATH --out DIR [flags]",
        .summary =
            "Trains MODEL, a JSON file or an installed model such as vgg16, with the fastest\n"
            "plan that fits the budget. Validates and saves after each epoch, and keeps the\n"
            "best weights. 'spikefit report DIR' draws the run.",
        .notes = "Ctrl-C, SIGTERM or SIGUSR1 finishes the step, saves and exits with 75.\n"
                 "A step that cannot fit exits with 3 and names the smallest budget that would.\n\n"
                 "Example:\n  spikefit train vgg16 --data pets --out run --epochs 10 --budget 5GiB",
        .operand = &self.session.settings.model,
        .groups = {{"Training", flags, &self},
                   sfit_results_flags(&self.as_json),
                   sfit_settings_flags(&self.session.settings)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    const sfit_status status = train(&self, &error);
    sfit_resume_close(&self.resume);
    sfit_observer_close(&self.loop.observer);
    sfit_world_await_files(self.session.ranks.world, true);
    sfit_metrics_close(&self.metrics);
    sfit_run_folder_close(&self.folder);
    sfit_world_await_files(self.session.ranks.world, false);
    sfit_session_close(&self.session);
    return sfit_launch_finish(&self.session.settings, status, sfit_loop_was_stopped(&self.loop),
                              &error);
}
