/* A batch's labels or masks: whether they are valid, and what they weigh in the loss. */
#include <stdio.h>

#include "base/error.h"
#include "train/net.h"

static sfit_status check_labels(const sfit_target *target, const sfit_batch *batch,
                                sfit_error *error) {
    const sfit_model *model = target->model;
    const sfit_frame output = model->layers[model->layer_count - 1].output;
    if (sfit_frame_elements(output) != output.channels) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "labels need one output for each class, but the model's is an image; give "
                         "targets or masks, or end with flatten, global_avg_pool or linear");
    }
    for (int64_t sample = 0; sample < batch->samples; sample++) {
        if (batch->labels[sample] < 0 || batch->labels[sample] >= sfit_class_count(model)) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "sample %lld of the batch has label %d, but the model has %d %s",
                             (long long)sample, batch->labels[sample], sfit_class_count(model),
                             model->loss.variant.population > 1 ? "classes" : "outputs");
        }
    }
    return SFIT_OK;
}

static sfit_status refuse_mask(const sfit_model *model, int64_t sample, int32_t label,
                               sfit_error *error) {
    char advice[160] = "; to pass over it, set loss.ignore_index";
    if (model->loss.variant.ignores) {
        snprintf(advice, sizeof advice,
                 " and ignores only %d; give such pixels that value or, if they are a class, give "
                 "the last layer more channels",
                 model->loss.variant.ignore_index);
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "the mask of sample %lld of the batch has the value %d, but the model has the "
                     "classes 0 to %d%s",
                     (long long)sample, label, sfit_class_count(model) - 1, advice);
}

static sfit_status check_masks(const sfit_target *target, const sfit_batch *batch,
                               sfit_error *error) {
    const int32_t classes = sfit_class_count(target->model);
    const int64_t pixels = sfit_label_count(target);
    for (int64_t at = 0; at < batch->samples * pixels; at++) {
        const int32_t label = batch->masks[at];
        if ((label < 0 || label >= classes) && !sfit_is_ignored(target->model, label)) {
            return refuse_mask(target->model, at / pixels, label, error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_check_labels(const sfit_target *target, const sfit_batch *batch,
                              sfit_error *error) {
    if (batch->masks && !target->masks) {
        return SFIT_FAIL(error, SFIT_INVALID, "masks need a plan made with `masks`");
    }
    if (target->masks && (batch->labels || batch->targets)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "this net was planned for masks, which \"ignore_index\" implies, so it "
                         "takes neither labels nor targets");
    }
    if (batch->targets && target->model->loss.needs_labels) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "this type of loss needs labels; for targets use cross_entropy or mse");
    }
    if (batch->masks) {
        return check_masks(target, batch, error);
    }
    return batch->labels ? check_labels(target, batch, error) : SFIT_OK;
}

double sfit_weigh_labels(const sfit_target *target, const sfit_batch *batch) {
    const sfit_model *model = target->model;
    if (!batch->labels || model->loss.counts_samples ||
        !(model->class_weights || model->loss.variant.ignores)) {
        return (double)batch->samples;
    }
    double sum = 0;
    for (int64_t at = 0; at < batch->samples * sfit_label_count(target); at++) {
        if (!sfit_is_ignored(model, batch->labels[at])) {
            sum += model->class_weights ? model->class_weights[batch->labels[at]] : 1;
        }
    }
    return sum / (double)sfit_label_count(target);
}
