#include "mask_watch.h"

#include "common/process.h"

#define SAMPLES_WATCHED 64

int64_t sfit_mask_pixels(const sfit_session *session) {
    int64_t pixels = 1;
    for (int32_t axis = 1; axis < session->model.output.rank; axis++) {
        pixels *= session->model.output.dims[axis];
    }
    return pixels;
}

sfit_status sfit_mask_watch_see(sfit_mask_watch *watch, sfit_session *session,
                                const sfit_batch *batch, int64_t all_samples, sfit_error *error) {
    if (!session->data.has_masks || watch->is_over) {
        return SFIT_OK;
    }
    uint64_t is_varied = false;
    for (int64_t i = 0; !is_varied && i < batch->samples * sfit_mask_pixels(session); i++) {
        const int32_t label = batch->masks[i];
        if (label >= 0 && label < session->model.classes) {
            is_varied = watch->has_class && label != watch->only_class;
            watch->has_class = true;
            watch->only_class = label;
        }
    }
    SFIT_TOOL_TRY(sfit_ranks_most(&session->ranks, &is_varied, "looking at the masks", error));
    watch->samples += all_samples;
    watch->is_over = is_varied || watch->samples >= SAMPLES_WATCHED ||
                     watch->samples >= session->data.train_samples;
    if (watch->is_over && !is_varied) {
        sfit_progress_clear(&session->progress);
        SFIT_RANKS_NOTE(&session->ranks,
                        "warning: the first %lld masks have %s; if that is wrong, look at "
                        "loss.ignore_index and loss.mask_values",
                        (long long)watch->samples,
                        watch->has_class ? "only one class" : "no class at all");
    }
    return SFIT_OK;
}
