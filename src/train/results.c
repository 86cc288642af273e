/* What a finished step reports, summed over the ranks. */
#include "base/error.h"
#include "kernels/equations/activity.h"
#include "train/net.h"

#include <string.h>

typedef struct totals {
    int64_t samples, answers, correct;
    double loss;
    int64_t not_finite;
} totals;

_Static_assert(sizeof(totals) <= SFIT_RANK_WORDS * sizeof(int64_t), "they are gathered there");

static totals own_totals(const sfit_target *target, const sfit_outcome *outcome,
                         const sfit_result *result) {
    totals own = {.samples = outcome->samples, .not_finite = outcome->control.not_finite};
    for (int64_t sample = 0; sample < outcome->samples; sample++) {
        const sfit_sample_result *one = &outcome->results[sample];
        own.loss += one->loss;
        if (result->classes) {
            result->classes[sample] = one->predicted;
        }
        if (result->scores) {
            result->scores[sample] = one->score;
        }
    }
    const int64_t labels = outcome->samples * sfit_label_count(target);
    for (int64_t at = 0; outcome->labelled && at < labels; at++) {
        if (!sfit_is_ignored(target->model, outcome->labels[at])) {
            own.answers++;
            own.correct += sfit_predicted_at(outcome, at) == outcome->labels[at];
        }
    }
    if (result->masks) {
        memcpy(result->masks, outcome->predictions, (size_t)labels * sizeof *result->masks);
    }
    return own;
}

static sfit_observation summed(const sfit_net *net, size_t layer) {
    const sfit_target *target = &net->plan->target;
    sfit_observation sum = {0};
    for (int32_t rank = 0; rank < target->ranks; rank++) {
        const sfit_observation one =
            net->all_observations[(size_t)rank * target->model->layer_count + layer];
        sum.fired += one.fired;
        /* At stage 0 every rank has the whole gradient. */
        sum.squares += rank == 0 || target->zero_stage >= 1 ? one.squares : 0;
    }
    return sum;
}

/* Only the cell knows how many of a layer's neurons reach its output, and so are counted. */
static void find_firing_rates(const sfit_net *net, const sfit_outcome *outcome, double *rates) {
    const sfit_executable *step = &net->plan->step;
    for (int32_t at = 0; at < step->calls.count; at++) {
        const sfit_call *call = &step->calls.at[at];
        const sfit_cell_args *cell = &call->op.cell;
        if ((sfit_call_is_op(call, SFIT_OP_CELL) || sfit_call_is_op(call, SFIT_OP_FORMULA)) &&
            cell->fired.channels > 0) {
            const double neurons = (double)sfit_pixels(&cell->y) * cell->y.channels *
                                   cell->pool_size[0] * cell->pool_size[1];
            rates[call->neuron_layer] = (double)summed(net, (size_t)call->neuron_layer).fired /
                                        (neurons * outcome->sample_steps);
        }
    }
}

/* The step has since adjusted the scale that its gradients had. */
static double loss_scale_used(const sfit_net *net, const sfit_control *control) {
    const bool grew = net->plan->target.real == SFIT_F16 && control->clean_steps == 0;
    return (double)control->loss_scale * (control->skip ? 2 : grew ? 0.5 : 1);
}

static double penalty_of(const sfit_net *net, const sfit_outcome *outcome) {
    const sfit_model *model = net->plan->target.model;
    double sum = 0;
    for (size_t layer = 0; layer < model->layer_count; layer++) {
        const double chances =
            (double)sfit_frame_elements(model->layers[layer].output) * outcome->sample_steps;
        const double rate = (double)summed(net, layer).fired / chances;
        sum += model->penalized[layer] ? sfit_penalty_at(&model->penalty, rate) : 0;
    }
    return sum;
}

static void report_layers(const sfit_net *net, const sfit_outcome *outcome,
                          const sfit_result *result) {
    const size_t layers = net->plan->target.model->layer_count;
    const double factor = (1 + outcome->correction) / loss_scale_used(net, &outcome->control);
    for (size_t layer = 0; result->gradient_norms && layer < layers; layer++) {
        result->gradient_norms[layer] = factor * sqrt(summed(net, layer).squares);
    }
    if (result->firing_rates) {
        memset(result->firing_rates, 0, layers * sizeof *result->firing_rates);
        find_firing_rates(net, outcome, result->firing_rates);
    }
}

sfit_status sfit_net_report(sfit_net *net, const sfit_outcome *outcome, sfit_result *result,
                            sfit_error *error) {
    const totals own = own_totals(&net->plan->target, outcome, result);
    SFIT_TRY(sfit_world_gather(net->world, &own, sizeof own, net->rank_words, "summing the loss",
                               error));
    totals all = {0};
    for (int32_t rank = 0; rank < net->plan->target.ranks; rank++) {
        totals one;
        memcpy(&one, (const char *)net->rank_words + (size_t)rank * sizeof one, sizeof one);
        all = (totals){all.samples + one.samples, all.answers + one.answers,
                       all.correct + one.correct, all.loss + one.loss,
                       all.not_finite + one.not_finite};
    }
    result->samples = all.samples;
    result->correct = all.correct;
    result->answers = all.answers;
    result->weight = outcome->weight;
    result->loss = outcome->weight > 0 ? all.loss / outcome->weight : 0;
    result->weights_not_finite = all.not_finite > 0;
    result->update_skipped = outcome->updated && outcome->control.skip;
    if (result->update_skipped) {
        sfit_log(sfit_net_hooks(net), SFIT_LOG_WARNING,
                 "a gradient overflowed, so the update was skipped and the loss scale is now %g",
                 (double)outcome->control.loss_scale);
    }
    if (outcome->observed || outcome->penalized) {
        const size_t bytes = net->plan->target.model->layer_count * sizeof(sfit_observation);
        SFIT_TRY(sfit_world_gather(net->world, outcome->observations, bytes, net->all_observations,
                                   "summing rates and norms", error));
    }
    result->loss += outcome->penalized ? penalty_of(net, outcome) : 0;
    if (outcome->observed) {
        report_layers(net, outcome, result);
    }
    return SFIT_OK;
}

sfit_status sfit_outputs_create(const sfit_plan *plan, const char *path, sfit_outputs **outputs,
                                sfit_error *error) {
    return sfit_outputs_begin(plan->config.hooks, path, plan->info.timesteps, &plan->info.output,
                              outputs, error);
}
