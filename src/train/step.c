/* One step, of training or inference: the batch goes in, the results come out. */
#include "base/error.h"
#include "base/versioned.h"
#include "train/figures.h"

#include <string.h>

#define REPLICA_CHECK_STEPS 128

static int32_t slot_of(const sfit_net *net, int64_t step) {
    return (int32_t)(step % net->plan->target.costs->queue_depth);
}

/* Often at first, when a fault of the set-up would show, and then at a cost too small to notice. */
static bool replicas_are_due(int64_t step) {
    return step % REPLICA_CHECK_STEPS == 0 ||
           (step < REPLICA_CHECK_STEPS && (step & (step - 1)) == 0);
}

static sfit_transfer fetch(const sfit_net *net, void *to, int32_t buffer, int64_t units) {
    return (sfit_transfer){to, sfit_net_address(net, buffer, 0),
                           sfit_net_bytes(net, buffer, units)};
}

static sfit_status download(sfit_net *net, const sfit_run *run, sfit_error *error) {
    const sfit_executable *buffers = run->executable;
    const sfit_target *target = &net->plan->target;
    sfit_outcome *outcome = &net->outcomes[run->slot];
    sfit_transfer downloads[5] = {fetch(net, &outcome->control, buffers->control, 1)};
    size_t count = 1;
    if (sfit_step_is_split(target)) {
        count = run->part == SFIT_RUN_BACKWARD && sfit_optimizes(target);
        return net->runtime->end(net->device, run->slot, downloads, count, error);
    }
    if (outcome->samples) {
        downloads[count++] = fetch(net, outcome->results, buffers->results, outcome->samples);
    }
    if (outcome->samples && run->arrays.outputs && !buffers->notes.at[buffers->outputs].in_place) {
        downloads[count++] = fetch(net, run->arrays.outputs[0], buffers->outputs, outcome->samples);
    }
    if (outcome->samples && target->masks) {
        downloads[count++] =
            fetch(net, outcome->predictions, buffers->predictions, outcome->samples);
    }
    if (run->counts) {
        downloads[count++] = fetch(net, outcome->observations, buffers->observations, 1);
    }
    return net->runtime->end(net->device, run->slot, downloads, count, error);
}

static void note_batch(sfit_net *net, const sfit_run *run) {
    sfit_outcome *outcome = &net->outcomes[run->slot];
    const bool has_loss = !sfit_step_is_split(&net->plan->target);
    outcome->samples = has_loss ? run->batch.samples : 0;
    outcome->sample_steps = run->sample_steps;
    outcome->own_sample_steps = run->own_sample_steps;
    outcome->weight = run->weight;
    outcome->penalized = run->training && sfit_penalizes(&net->plan->target);
    outcome->updated = run->training && !run->batch.more_follow;
    outcome->observed = has_loss && run->batch.observe;
    outcome->correction = sfit_gradient_correction(net, run);
    outcome->labelled = run->batch.labels != NULL;
    if (run->batch.labels) {
        memcpy(outcome->labels, run->batch.labels,
               (size_t)(outcome->samples * sfit_label_count(&net->plan->target)) * sizeof(int32_t));
    }
}

/* A step's batches draw as one batch would. Inference draws alike whatever has been trained. */
sfit_status sfit_net_start_run(sfit_net *net, sfit_run *run, sfit_error *error) {
    SFIT_TRY(sfit_net_place_batch(net, run, error));
    if (run->training && net->pending_samples == 0 && replicas_are_due(net->training_steps)) {
        SFIT_TRY(sfit_net_agree_on_replicas(net, error));
    }
    run->slot = slot_of(net, net->submitted);
    run->seed = run->training ? net->seed : 0;
    run->draw_step = run->training ? net->training_steps : 0;
    run->draw_offset = run->training ? net->pending_samples : run->batch.position;
    return SFIT_OK;
}

sfit_status sfit_net_queue_run(sfit_net *net, const sfit_run *run, sfit_error *error) {
    const bool resumes = run->part == SFIT_RUN_BACKWARD;
    note_batch(net, run);
    net->broken = true;
    if (!resumes) {
        sfit_net_remember(net);
    }
    SFIT_TRY(resumes ? net->runtime->begin(net->device, run->slot, NULL, 0, error)
                     : sfit_net_upload(net, run, error));
    const sfit_status status = sfit_net_execute(net, run, error);
    if (status == SFIT_CANCELLED) {
        net->broken = false;
        /* The caller has seen its own statistics move, and they stay so. */
        if (!resumes || sfit_optimizes(&net->plan->target)) {
            sfit_net_undo(net);
        }
    }
    SFIT_TRY(status);
    SFIT_TRY(download(net, run, error));
    net->broken = false;
    return SFIT_OK;
}

void sfit_net_count_batch(sfit_net *net, const sfit_run *run) {
    net->pending_samples = run->batch.more_follow ? net->pending_samples + run->all_samples : 0;
    net->pending_weight = run->batch.more_follow ? net->pending_weight + run->weight : 0;
    net->training_steps += !run->batch.more_follow;
}

sfit_status sfit_net_finish_run(sfit_net *net, int32_t slot, sfit_result *result,
                                sfit_error *error) {
    net->broken = true;
    SFIT_TRY(net->runtime->finish(net->device, slot, error));
    net->broken = false;
    return sfit_net_report(net, &net->outcomes[slot], result, error);
}

static sfit_status submit(sfit_net *net, sfit_run *run, sfit_error *error) {
    if (sfit_step_is_split(&net->plan->target)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "this net was planned for a loss of the caller's; call sfit_net_forward "
                         "and sfit_net_backward, or plan without `step`");
    }
    SFIT_TRY(sfit_net_start_run(net, run, error));
    SFIT_TRY(sfit_net_queue_run(net, run, error));
    net->submitted++;
    net->streamed_steps += net->plan->target.streaming;
    if (run->training) {
        sfit_net_count_batch(net, run);
    }
    return SFIT_OK;
}

static sfit_status submit_training(sfit_net *net, const sfit_batch *batch, float *const *outputs,
                                   sfit_error *error) {
    sfit_run run = {.executable = &net->plan->step, .training = true, .arrays.outputs = outputs};
    sfit_versioned_read(&run.batch, sizeof run.batch, batch);
    SFIT_TRY(sfit_net_require_sound(net, error));
    SFIT_TRY(sfit_net_require_training(net, error));
    if (net->submitted - net->collected == net->plan->target.costs->queue_depth) {
        return SFIT_FAIL(error, SFIT_INVALID, "the queue is full; call sfit_net_collect first");
    }
    return submit(net, &run, error);
}

sfit_status sfit_net_submit(sfit_net *net, const sfit_batch *batch, sfit_error *error) {
    return submit_training(net, batch, NULL, error);
}

static sfit_status check_wishes(const sfit_net *net, const sfit_result *result, sfit_error *error) {
    if (result->masks && !net->plan->target.masks) {
        return SFIT_FAIL(error, SFIT_INVALID, "predicted masks need a plan made with `masks`");
    }
    return sfit_figures_check(result->figures, net, error);
}

sfit_status sfit_net_collect(sfit_net *net, sfit_result *result, sfit_error *error) {
    SFIT_TRY(sfit_net_require_sound(net, error));
    if (net->submitted == net->collected) {
        return SFIT_FAIL(error, SFIT_INVALID, "no step is in flight; call sfit_net_submit first");
    }
    sfit_result known;
    sfit_versioned_read(&known, sizeof known, result);
    SFIT_TRY(check_wishes(net, &known, error));
    const int32_t slot = slot_of(net, net->collected++);
    SFIT_TRY(sfit_net_finish_run(net, slot, &known, error));
    if (known.figures) {
        sfit_figures_add(known.figures, &net->outcomes[slot], &known);
    }
    if (result) {
        sfit_versioned_write(result, &known, sizeof known);
    }
    return SFIT_OK;
}

static sfit_status wanted_outputs(const sfit_net *net, const sfit_result *result, float **outputs,
                                  sfit_error *error) {
    sfit_result known;
    sfit_versioned_read(&known, sizeof known, result);
    *outputs = known.outputs;
    if (known.outputs && !net->plan->target.outputs) {
        return SFIT_FAIL(error, SFIT_INVALID, "outputs need a plan made with `outputs`");
    }
    return check_wishes(net, &known, error);
}

sfit_status sfit_net_train(sfit_net *net, const sfit_batch *batch, sfit_result *result,
                           sfit_error *error) {
    float *outputs = NULL;
    SFIT_TRY(sfit_net_require_idle(net, error));
    SFIT_TRY(wanted_outputs(net, result, &outputs, error));
    SFIT_TRY(submit_training(net, batch, outputs ? &outputs : NULL, error));
    return sfit_net_collect(net, result, error);
}

sfit_status sfit_net_evaluate(sfit_net *net, const sfit_batch *batch, sfit_result *result,
                              sfit_error *error) {
    float *outputs = NULL;
    sfit_run run = {.executable = sfit_plan_inference(net->plan)};
    sfit_versioned_read(&run.batch, sizeof run.batch, batch);
    SFIT_TRY(sfit_net_require_idle(net, error));
    SFIT_TRY(wanted_outputs(net, result, &outputs, error));
    run.arrays.outputs = outputs ? &outputs : NULL;
    SFIT_TRY(submit(net, &run, error));
    return sfit_net_collect(net, result, error);
}
