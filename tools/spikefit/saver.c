#include "saver.h"

#include "common/process.h"

#include <math.h>
#include <stdlib.h>

#define SECONDS_BETWEEN_SAVES (15 * 60)
/* Until a save has been timed: Adam's checkpoint and the weights, on a slow network disk. */
#define BYTES_A_PARAMETER 16
#define BYTES_A_SECOND 100e6
#define SAVE_MARGIN 1.5
/* For a launcher to start the ranks, and for them to exit: a share of the time, up to a limit. */
#define SPARE_SHARE 0.05
#define MOST_SPARE_SECONDS 10

void sfit_saver_begin(sfit_saver *saver, const sfit_resume *resume, const sfit_standing *standing) {
    saver->save_seconds =
        (double)saver->session->model.parameters * BYTES_A_PARAMETER / BYTES_A_SECOND;
    saver->saved_at = sfit_seconds();
    saver->saved = *standing;
    saver->has_checkpoint = resume->checkpoint && !resume->newest_is_damaged;
    saver->keep_newest = saver->has_checkpoint;
}

/* The metrics reach the disk first, so that they never lack a step that a checkpoint has. */
static sfit_status write_checkpoint(sfit_saver *saver, const sfit_standing *standing,
                                    sfit_error *error) {
    const sfit_session *session = saver->session;
    SFIT_TOOL_TRY(sfit_metrics_sync(saver->metrics, error));
    char *state = sfit_resume_encode(session, standing);
    const sfit_status status =
        state
            ? sfit_net_checkpoint(session->net, saver->folder->checkpoint,
                                  saver->keep_newest ? saver->folder->previous : NULL, state, error)
            : SFIT_TOOL_FAIL_MEMORY(error);
    free(state);
    SFIT_TOOL_TRY(status);
    saver->saved = *standing;
    saver->has_checkpoint = saver->keep_newest = true;
    saver->has_weights = false;
    return SFIT_OK;
}

/* The checkpoint comes before the weights: a folder with weights alone cannot be resumed. */
sfit_status sfit_saver_save(sfit_saver *saver, const sfit_standing *standing, sfit_error *error) {
    const sfit_session *session = saver->session;
    const double start = sfit_seconds();
    const bool moved_on = !saver->has_checkpoint || standing->steps != saver->saved.steps ||
                          standing->epochs != saver->saved.epochs;
    SFIT_TOOL_TRY(moved_on ? write_checkpoint(saver, standing, error) : SFIT_OK);
    if (!saver->has_weights) {
        SFIT_TOOL_TRY(sfit_net_save(session->net, saver->folder->weights,
                                    sfit_session_classes(session), error));
        saver->has_weights = true;
        if (standing->best_epoch == 0 && session->ranks.is_first) { /* any are another run's */
            sfit_world_await_files(session->ranks.world, true);
            const sfit_status status = sfit_run_folder_drop_best(saver->folder, error);
            sfit_world_await_files(session->ranks.world, false);
            SFIT_TOOL_TRY(status);
        }
    }
    saver->saved_at = sfit_seconds();
    saver->save_seconds = moved_on ? saver->saved_at - start : saver->save_seconds;
    return SFIT_OK;
}

sfit_status sfit_saver_keep_best(const sfit_saver *saver, sfit_standing *standing,
                                 sfit_error *error) {
    const sfit_session *session = saver->session;
    if (standing->validation.samples == 0 ||
        (standing->best_epoch > 0 &&
         !sfit_scores_are_better(&standing->validation, &standing->best))) {
        return SFIT_OK;
    }
    SFIT_TOOL_TRY(
        sfit_net_save(session->net, saver->folder->best, sfit_session_classes(session), error));
    standing->best_epoch = standing->epochs;
    standing->best = standing->validation;
    return SFIT_OK;
}

bool sfit_saver_is_overdue(const sfit_saver *saver) {
    return saver->every_steps == 0 && sfit_seconds() - saver->saved_at >= SECONDS_BETWEEN_SAVES;
}

double sfit_saver_deadline(const sfit_saver *saver) {
    if (saver->max_seconds == 0) {
        return INFINITY;
    }
    const double spare = fmin(SPARE_SHARE * saver->max_seconds, MOST_SPARE_SECONDS);
    return saver->started + saver->max_seconds - spare - SAVE_MARGIN * saver->save_seconds;
}
