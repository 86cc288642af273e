#include "forward.h"

#include "common/models.h"
#include "common/process.h"
#include "split.h"
#include "suspects.h"

#include <math.h>

static sfit_status run_batches(sfit_session *session, sfit_forward_pass *forward, sfit_pass pass,
                               sfit_error *error) {
    for (;;) {
        sfit_batch batch = SFIT_INIT(sfit_batch);
        sfit_loaded loaded = SFIT_INIT(sfit_loaded);
        SFIT_TOOL_TRY(sfit_loader_next(session->loader, &batch, &loaded, error));
        if (loaded.samples == 0) {
            return SFIT_OK;
        }
        const bool is_late = forward->deadline != 0 && sfit_seconds() >= forward->deadline;
        forward->pause = is_late ? SFIT_PAUSE_TIME : SFIT_PAUSE_NONE;
        SFIT_TOOL_TRY(sfit_stop_agree(&session->ranks, &forward->pause, error));
        if (forward->pause != SFIT_PAUSE_NONE) {
            return SFIT_OK;
        }
        batch.position = forward->scores.samples;
        SFIT_TOOL_TRY(sfit_net_evaluate(session->net, &batch, &forward->result, error));
        sfit_scores_add(&forward->scores, &forward->result);
        if (session->labels != SFIT_LABELS_IGNORED && !isfinite(forward->scores.loss_sum)) {
            sfit_suspects_name(session, pass, loaded.position);
            return SFIT_OK;
        }
        pass.position = loaded.position;
        if (forward->on_batch) {
            SFIT_TOOL_TRY(forward->on_batch(forward->context, &batch, &loaded, error));
        }
        sfit_progress_update(&session->progress, loaded.position,
                             session->labels == SFIT_LABELS_IGNORED ? NULL : &forward->scores);
    }
}

static sfit_status begin_figures(sfit_session *session, sfit_forward_pass *forward,
                                 sfit_error *error) {
    if (!forward->counts && !session->data.has_masks) {
        return SFIT_OK;
    }
    const sfit_figures_options options = {sizeof options, forward->confuses};
    sfit_figures_destroy(session->figures);
    const sfit_status status =
        sfit_figures_create(session->net, &options, &session->figures, error);
    forward->result.figures = session->figures;
    return sfit_world_settle(session->ranks.world, status, "making room for the figures", error);
}

static sfit_status finish_figures(sfit_forward_pass *forward, sfit_error *error) {
    forward->figures.struct_size = sizeof forward->figures;
    SFIT_TOOL_TRY(sfit_figures_finish(forward->result.figures, &forward->figures, error));
    forward->scores.has_iou = !isnan(forward->figures.mean_iou);
    forward->scores.mean_iou = forward->scores.has_iou ? forward->figures.mean_iou : 0;
    return SFIT_OK;
}

sfit_status sfit_forward_run(sfit_session *session, sfit_forward_pass *forward, sfit_error *error) {
    sfit_pass pass = SFIT_INIT(sfit_pass);
    pass.part = forward->part;
    forward->scores = sfit_session_scores(session);
    forward->result.struct_size = sizeof forward->result;
    SFIT_TOOL_TRY(begin_figures(session, forward, error));
    SFIT_TOOL_TRY(sfit_loader_start(session->loader, &pass, error));
    sfit_progress_begin(&session->progress, forward->label,
                        sfit_session_samples(session, forward->part));
    const sfit_status status = run_batches(session, forward, pass, error);
    sfit_progress_clear(&session->progress);
    if (status == SFIT_OK && forward->scores.samples == 0 && forward->pause == SFIT_PAUSE_NONE) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s has no readable sample for %s",
                              session->data_path, forward->label);
    }
    return status == SFIT_OK && forward->result.figures ? finish_figures(forward, error) : status;
}

sfit_flag_group sfit_forward_flags(sfit_session *session) {
    static const sfit_flag flags[] = {
        {"--weights", "FILE", "trained weights: a file, or a run's folder (default: MODEL's own)",
         SFIT_FLAG_TEXT, .offset = offsetof(sfit_session, weights_path)},
        SFIT_WEIGHTS_KEY_FLAG(0),
        {"--data", "PATH",
         "a folder of images, frames or IDX files, one image, or .npz or safetensors arrays",
         SFIT_FLAG_TEXT, offsetof(sfit_session, data_path), .required = true},
        {"--split", "train|val|all",
         "the data's own part, or that of the weights' --val-split (default: val if there is one, "
         "else all)",
         SFIT_FLAG_CHOICE, .offset = offsetof(sfit_session, part)},
        SFIT_CROP_TIME_FLAG(0),
        {0},
    };
    session->part = SFIT_CHOOSE_DEFAULT_PART;
    return (sfit_flag_group){"Input", flags, session};
}

sfit_status sfit_forward_find_weights(sfit_session *session, sfit_error *error) {
    const char *model = session->settings.model;
    const sfit_model_source source = sfit_models_source(model);
    if (!session->weights_path && source == SFIT_MODEL_RUN) {
        session->weights_path = model;
    }
    if (!session->weights_path && source != SFIT_MODEL_NOWHERE) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "missing --weights FILE; or give the path of a run's folder as "
                              "MODEL, such as ./%s",
                              source == SFIT_MODEL_INSTALLED ? model : "run");
    }
    sfit_session_find_weights(session);
    session->saves_nothing = true;
    return SFIT_OK;
}

sfit_status sfit_forward_prepare(sfit_session *session, sfit_plan_options use, sfit_part *part,
                                 sfit_error *error) {
    use.inference = true;
    SFIT_TOOL_TRY(sfit_session_plan(session, use, error));
    SFIT_TOOL_TRY(sfit_session_allocate(session, error));
    SFIT_TOOL_TRY(sfit_split_choose_part(session, part, error));
    SFIT_TOOL_TRY(sfit_session_name_classes(session, sfit_net_classes(session->net), error));
    SFIT_TOOL_TRY(sfit_session_start_loader(session, (sfit_loader_options){0}, error));
    sfit_session_announce_data(session);
    return SFIT_OK;
}
