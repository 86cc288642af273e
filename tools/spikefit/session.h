/* The handles that a command works with, made in the order that lets it fail soonest:
 *
 *     sfit_session_open -> sfit_session_plan -> sfit_session_allocate -> sfit_session_split
 *                       -> sfit_session_name_classes -> sfit_session_start_loader
 */
#ifndef SFIT_TOOL_SESSION_H
#define SFIT_TOOL_SESSION_H

#include "common/job.h"
#include "progress.h"
#include "ranks.h"

#include <limits.h>

/* Dense targets count as labels here, and a model whose target is its input needs neither. */
typedef enum sfit_labels {
    SFIT_LABELS_NEEDED,
    SFIT_LABELS_IF_ANY,
    SFIT_LABELS_IGNORED
} sfit_labels;

/* The words of --split, in order. */
typedef enum sfit_part_choice {
    SFIT_CHOOSE_DEFAULT_PART = -1,
    SFIT_CHOOSE_TRAIN,
    SFIT_CHOOSE_VALIDATION,
    SFIT_CHOOSE_ALL
} sfit_part_choice;

/* Start from {0}, and close it whatever happens. It must not be moved. */
typedef struct sfit_session {
    /* From the command line. */
    sfit_settings settings;
    const char *data_path, *weights_path, *weights_key;
    bool weights_partial, no_shuffle, crop_time;
    int64_t seed;
    int part; /* an sfit_part_choice */

    char run_weights[PATH_MAX]; /* what `weights_path` points to, if a run's folder was named */
    bool saves_nothing;         /* so no memory is set aside for writing the class names */
    int64_t data_rules;         /* 0 for the newest */

    sfit_ranks ranks;
    sfit_job job;
    sfit_model_info model;
    sfit_dataset *dataset;
    sfit_dataset_info data;
    sfit_labels labels;
    bool has_accuracy;            /* the loss is against labels or masks */
    sfit_fingerprint fingerprint; /* of the data as it lies, before any split */
    sfit_split split;             /* that gave the data its validation part, if one did */
    sfit_plan *plan;
    sfit_plan_info planned;
    sfit_net *net;
    sfit_loader *loader;
    sfit_figures *figures; /* of the latest forward pass that counted them */
    sfit_progress progress;
    int64_t skipped_files;
} sfit_session;

/* For the table of any command that reads data. `session` is its offset in the table's values. */
#define SFIT_CROP_TIME_FLAG(session)                                                               \
    {                                                                                              \
        "--crop-time", NULL, "cut off the end of a sequence that is longer than the timesteps",    \
            SFIT_FLAG_SWITCH, .offset = (session) + offsetof(sfit_session, crop_time)              \
    }

#define SFIT_WEIGHTS_KEY_FLAG(session)                                                             \
    {                                                                                              \
        "--weights-key", "KEY",                                                                    \
            "which weights to take from a file that has several sets, such as ema",                \
            SFIT_FLAG_TEXT, .offset = (session) + offsetof(sfit_session, weights_key)              \
    }

/* Makes `weights_path` a file's, if it is a run's folder. */
void sfit_session_find_weights(sfit_session *session);

/* Loads the model, picks the device and lists the data. Ranks that differ are refused. */
sfit_status sfit_session_open(sfit_session *session, sfit_labels labels, sfit_error *error);
/* Its parts, between which the model and `data_rules` may be changed. */
sfit_status sfit_session_open_model(sfit_session *session, sfit_error *error);
sfit_status sfit_session_open_data(sfit_session *session, sfit_labels labels, sfit_error *error);
/* Lists the data again, as other rules read it. */
sfit_status sfit_session_reopen_data(sfit_session *session, int64_t rules, sfit_error *error);

/* Of `use`, only `inference`, `outputs`, `output_layer` and `activity` are read. Refuses what does
 * not fit. */
sfit_status sfit_session_plan(sfit_session *session, sfit_plan_options use, sfit_error *error);
/* Its parts. The first replaces any earlier plan, and succeeds whether or not the new one fits. */
sfit_status sfit_session_try_plan(sfit_session *session, sfit_plan_options use, sfit_error *error);
void sfit_session_announce_plan(const sfit_session *session);

sfit_status sfit_session_create_net(sfit_session *session, sfit_error *error);
/* Makes the net, and loads the weights if there are any. */
sfit_status sfit_session_allocate(sfit_session *session, sfit_error *error);

/* Whether the data is that of a training run's fingerprint. All ranks get the same answer. */
sfit_status sfit_session_has_data(const sfit_session *session, const sfit_fingerprint *trained_on,
                                  bool *matches, sfit_error *error);
/* Holds out a validation part, unless the fraction is 0. Saved weights record it either way. */
sfit_status sfit_session_split(sfit_session *session, double fraction, uint64_t seed,
                               sfit_error *error);
/* Numbers the classes as `names` does, which may be NULL. */
sfit_status sfit_session_name_classes(sfit_session *session, const char *const *names,
                                      sfit_error *error);

/* Says what the data was understood to be, once it is split and its classes are named. */
void sfit_session_announce_data(const sfit_session *session);

/* Fills in what the job decides. Without an `on_skip`, skipped files are named as they are met. */
sfit_status sfit_session_start_loader(sfit_session *session, sfit_loader_options options,
                                      sfit_error *error);

void sfit_session_close(sfit_session *session);

int64_t sfit_session_samples(const sfit_session *session, sfit_part part);
/* The names that the net's outputs stand for; NULL if they are not classes. */
const char *const *sfit_session_classes(const sfit_session *session);
/* One with no samples yet. */
sfit_scores sfit_session_scores(const sfit_session *session);

#endif
