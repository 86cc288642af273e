#include "split.h"

#include "common/process.h"

#include <string.h>

/* Release 0.1.0 counted annotations as samples, so the split of its weights is of that list. The
 * data stays under its rules only if they give the list that was split. */
static sfit_status try_older_rules(sfit_session *session, const sfit_fingerprint *split_data,
                                   bool *applies, sfit_error *error) {
    const bool are_files =
        strcmp(session->data.kind, "images") == 0 || strcmp(session->data.kind, "frames") == 0;
    if (!are_files || session->data.rules == SFIT_DATA_RULES_0_1_0 || !split_data->text[0]) {
        return SFIT_OK;
    }
    const sfit_status status = sfit_session_reopen_data(session, SFIT_DATA_RULES_0_1_0, error);
    SFIT_TOOL_TRY(status == SFIT_INVALID ? SFIT_OK : status);
    SFIT_TOOL_TRY(status == SFIT_OK ? sfit_session_has_data(session, split_data, applies, error)
                                    : SFIT_OK);
    return *applies ? SFIT_OK : sfit_session_reopen_data(session, SFIT_DATA_RULES_NEWEST, error);
}

/* The weights' split, unless the data has a validation part of its own. It `applies` only to the
 * data that it was made of: other data may be a test set, all of which is new to the weights. */
static sfit_status recall(sfit_session *session, sfit_split *recorded, bool *applies,
                          sfit_error *error) {
    *recorded =
        session->data.validation_samples > 0 ? (sfit_split){0} : sfit_net_split(session->net);
    *applies = false;
    if (recorded->fraction == 0) {
        return SFIT_OK;
    }
    SFIT_TOOL_TRY(sfit_session_has_data(session, &recorded->data, applies, error));
    return *applies ? SFIT_OK : try_older_rules(session, &recorded->data, applies, error);
}

sfit_status sfit_split_for_training(sfit_session *session, double fraction, sfit_error *error) {
    sfit_split recorded;
    bool applies = false;
    SFIT_TOOL_TRY(recall(session, &recorded, &applies, error));
    if (!applies) {
        return sfit_session_split(session, fraction, (uint64_t)session->seed, error);
    }
    if (fraction == SFIT_SPLIT_NOT_GIVEN) {
        fraction = recorded.fraction;
        SFIT_RANKS_NOTE(&session->ranks,
                        "holding out %g%%, as the weights' run did; --val-split 0 trains on all",
                        100 * fraction);
    } else if (fraction > 0 && fraction != recorded.fraction) {
        SFIT_RANKS_NOTE(&session->ranks,
                        "warning: the weights' run had --val-split %g, so they may have been "
                        "trained on samples that now validate them",
                        recorded.fraction);
    }
    return sfit_session_split(session, fraction, recorded.seed, error);
}

static sfit_status reuse_split(sfit_session *session, sfit_error *error) {
    const bool is_asked_for = session->part != SFIT_CHOOSE_DEFAULT_PART;
    sfit_split recorded;
    bool applies = false;
    SFIT_TOOL_TRY(recall(session, &recorded, &applies, error));
    if (recorded.fraction == 0 || (!applies && !is_asked_for)) {
        return SFIT_OK;
    }
    if (!is_asked_for) {
        SFIT_RANKS_NOTE(
            &session->ranks,
            "reading the %g%% that the weights' run held out; --split all reads everything",
            100 * recorded.fraction);
    } else if (!applies && recorded.data.text[0] != '\0') {
        SFIT_RANKS_NOTE(&session->ranks,
                        "warning: %s is not the data that the weights' run split, so other samples "
                        "are held out",
                        session->data_path);
    }
    return sfit_session_split(session, recorded.fraction, recorded.seed, error);
}

sfit_status sfit_split_choose_part(sfit_session *session, sfit_part *part, sfit_error *error) {
    *part = SFIT_PART_ALL;
    if (session->part == SFIT_CHOOSE_ALL) {
        return SFIT_OK;
    }
    SFIT_TOOL_TRY(reuse_split(session, error));
    if (session->part == SFIT_CHOOSE_DEFAULT_PART && session->data.validation_samples == 0) {
        return SFIT_OK;
    }
    *part = session->part == SFIT_CHOOSE_TRAIN ? SFIT_PART_TRAIN : SFIT_PART_VALIDATION;
    if (sfit_session_samples(session, *part) == 0) {
        return SFIT_TOOL_FAIL(
            error, SFIT_INVALID, "%s has no %s; use --split all", session->data_path,
            *part == SFIT_PART_TRAIN ? "training part"
                                     : "validation part, and the weights record no --val-split");
    }
    return SFIT_OK;
}
