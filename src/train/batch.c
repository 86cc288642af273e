/* A caller's batch: checked, placed among the other ranks', and sent to the device. */
#include "base/error.h"
#include "train/net.h"

#include <string.h>

static sfit_status check_targets(const sfit_target *target, const sfit_run *run,
                                 sfit_error *error) {
    const sfit_model *model = target->model;
    const sfit_batch *batch = &run->batch;
    if (batch->labels && batch->targets) {
        return SFIT_FAIL(error, SFIT_INVALID, "a batch may have labels or targets, but not both");
    }
    SFIT_TRY(sfit_check_labels(target, batch, error));
    if (run->training && !batch->labels && !batch->masks && !batch->targets &&
        !model->loss.targets_input && !sfit_loss_is_callers(target)) {
        return SFIT_FAIL(error, SFIT_INVALID, "training needs %s",
                         target->masks ? "masks" : "labels or targets");
    }
    if (batch->targets && batch->targets_per_step && !sfit_takes_step_targets(model)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "targets for each step need a loss with \"over_time\": \"each\", and mse "
                         "or an input that is a sequence");
    }
    return SFIT_OK;
}

static sfit_status check_lengths(const sfit_target *target, const sfit_batch *batch,
                                 sfit_error *error) {
    if (!sfit_takes_lengths(target)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "lengths need an input that is a sequence, and no stream");
    }
    for (int32_t entry = 0; entry < sfit_export_count(target); entry++) {
        if (sfit_export_at(target, entry).over_time != SFIT_OVER_EACH) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "with lengths every output must have \"over_time\": \"each\", and "
                             "output %d has not; reduce it over each sample's steps yourself",
                             entry);
        }
    }
    for (int64_t sample = 0; sample < batch->samples; sample++) {
        if (batch->lengths[sample] < 1 || batch->lengths[sample] > target->timesteps) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "sample %lld of the batch has length %d; it must be from 1 to %lld, "
                             "the timesteps",
                             (long long)sample, batch->lengths[sample],
                             (long long)target->timesteps);
        }
    }
    return SFIT_OK;
}

static sfit_status check_batch(const sfit_target *target, const sfit_run *run, sfit_error *error) {
    const sfit_batch *batch = &run->batch;
    if (batch->samples > 0 && !batch->inputs && sfit_input_storage(target) != SFIT_F32) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the model's input has a \"dtype\" of \"%s\", so a batch needs "
                         "`narrow_inputs` in place of `inputs`",
                         sfit_input_dtype(sfit_input_storage(target)));
    }
    if (batch->samples < 0 || batch->samples > target->batch ||
        (batch->samples && !batch->inputs)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a batch needs inputs and from 1 to %lld samples, as planned; this one "
                         "has %lld",
                         (long long)target->batch, (long long)batch->samples);
    }
    if (batch->more_follow && !sfit_accumulates(target)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`more_follow` needs room to accumulate gradients in; set the model's "
                         "optimizer.accumulate above 1");
    }
    if (batch->samples == 0) {
        return SFIT_OK;
    }
    SFIT_TRY(check_targets(target, run, error));
    return batch->lengths ? check_lengths(target, batch, error) : SFIT_OK;
}

/* A norm over a single value has no variance; PyTorch refuses it too. */
static sfit_status check_norms(const sfit_net *net, int64_t samples, sfit_error *error) {
    const sfit_target *target = &net->plan->target;
    for (size_t at = 0; samples == 1 && at < target->model->layer_count; at++) {
        const sfit_layer *layer = &target->model->layers[at];
        if (sfit_takes_batch_statistics(layer) && layer->output.height * layer->output.width == 1 &&
            (layer->norm.per_step || layer->norm.once || target->timesteps == 1)) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "layer \"%s\" cannot take the statistics of a batch of one sample; "
                             "choose a batch size that leaves at least two in every batch",
                             layer->name);
        }
    }
    return SFIT_OK;
}

/* Drops what does not apply, so that all that is left counts. */
static void simplify(const sfit_target *target, sfit_run *run) {
    if (sfit_input_storage(target) != SFIT_F32) { /* from here on they are only an address */
        run->batch.inputs = run->batch.narrow_inputs;
    }
    if (target->model->loss.targets_input) {
        run->batch.labels = run->batch.masks = NULL;
        run->batch.targets = NULL;
    }
    run->batch.more_follow &= run->training;
    run->batch.observe &= run->training || sfit_step_is_split(target);
    run->counts =
        run->batch.observe || target->activity || (run->training && sfit_penalizes(target));
}

/* Once any sample is short, every rank needs to know how many reach each step. */
static sfit_status share_lengths(sfit_net *net, sfit_run *run, sfit_error *error) {
    const sfit_target *target = &net->plan->target;
    const int32_t *given = run->batch.lengths;
    run->own_sample_steps = 0;
    for (int64_t at = 0; at < target->batch; at++) {
        const int32_t whole = at < run->batch.samples ? (int32_t)target->timesteps : 0;
        net->own_lengths[at] = given && whole ? given[at] : whole;
        run->own_sample_steps += net->own_lengths[at];
    }
    run->batch.lengths = net->own_lengths;
    if (!run->training) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_world_gather(net->world, net->own_lengths,
                               (size_t)target->batch * sizeof(int32_t), net->all_lengths,
                               "counting a batch's steps", error));
    memset(net->alive, 0, (size_t)target->timesteps * sizeof *net->alive);
    run->sample_steps = 0;
    for (int64_t at = 0; at < target->batch * target->ranks; at++) {
        if (net->all_lengths[at] > 0) {
            net->alive[net->all_lengths[at] - 1]++;
            run->sample_steps += net->all_lengths[at];
        }
    }
    for (int64_t step = target->timesteps - 1; step > 0; step--) {
        net->alive[step - 1] += net->alive[step];
    }
    net->alive[target->timesteps] = run->sample_steps;
    return SFIT_OK;
}

sfit_status sfit_net_place_batch(sfit_net *net, sfit_run *run, sfit_error *error) {
    enum {
        SAMPLES,
        RAGGED,
        CANCELLED,
        KIND,
        WEIGHT
    };
    const sfit_target *target = &net->plan->target;
    simplify(target, run);
    SFIT_TRY(
        sfit_world_settle(net->world, check_batch(target, run, error), "checking a batch", error));
    run->batch.labels = target->masks ? run->batch.masks : run->batch.labels;
    const double own_weight = sfit_weigh_labels(target, &run->batch);
    int64_t own[SFIT_RANK_WORDS] = {[SAMPLES] = run->batch.samples,
                                    [RAGGED] = run->batch.samples && run->batch.lengths,
                                    [CANCELLED] = sfit_net_take_cancellation(net),
                                    [KIND] =
                                        run->training + 2 * run->batch.more_follow +
                                        4 * (run->batch.observe && !sfit_step_is_split(target))};
    memcpy(&own[WEIGHT], &own_weight, sizeof own_weight);
    SFIT_TRY(
        sfit_world_gather(net->world, own, sizeof own, net->rank_words, "counting a batch", error));
    bool ragged = false;
    for (int32_t rank = 0; rank < target->ranks; rank++) {
        const int64_t *theirs = net->rank_words + (ptrdiff_t)rank * SFIT_RANK_WORDS;
        if (theirs[CANCELLED]) {
            return SFIT_FAIL_CANCELLED(error);
        }
        if (theirs[KIND] != net->rank_words[KIND]) {
            return SFIT_FAIL(error, SFIT_RANKS_DIFFER,
                             "ranks 0 and %d differ in whether this batch is trained on, observed "
                             "or followed by more",
                             rank);
        }
        run->samples_before += rank < sfit_world_rank(net->world) ? theirs[SAMPLES] : 0;
        double weight = 0;
        memcpy(&weight, &theirs[WEIGHT], sizeof weight);
        run->weight += weight;
        run->all_samples += theirs[SAMPLES];
        run->most_samples = sfit_max(run->most_samples, theirs[SAMPLES]);
        ragged |= theirs[RAGGED] != 0;
    }
    if (run->all_samples == 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "the batch has no samples");
    }
    SFIT_TRY(run->training ? check_norms(net, run->all_samples, error) : SFIT_OK);
    run->sample_steps = (double)run->all_samples * (double)target->timesteps;
    run->own_sample_steps = (double)run->batch.samples * (double)target->timesteps;
    run->batch.lengths = ragged ? run->batch.lengths : NULL;
    return ragged ? share_lengths(net, run, error) : SFIT_OK;
}

sfit_status sfit_net_upload(sfit_net *net, const sfit_run *run, sfit_error *error) {
    const sfit_executable *buffers = run->executable;
    const sfit_batch *batch = &run->batch;
    const struct {
        int32_t buffer;
        const void *from;
        int64_t units;
        bool first_step_only;
    } parts[] = {
        {buffers->inputs, batch->inputs, batch->samples, false},
        {buffers->labels, batch->labels, batch->samples, false},
        {buffers->targets, batch->targets, batch->samples, !batch->targets_per_step},
        {buffers->lengths, batch->lengths, batch->samples, false},
        {buffers->alive, batch->lengths && run->training ? net->alive : NULL, 1, false},
        {buffers->class_weights, net->plan->target.model->class_weights, 1, false},
    };
    sfit_transfer uploads[sizeof parts / sizeof *parts];
    size_t count = 0;
    for (size_t at = 0; at < sizeof parts / sizeof *parts; at++) {
        const int32_t buffer = parts[at].buffer;
        /* A buffer that stands for the caller's has no bytes. */
        const size_t bytes = parts[at].from && buffer != SFIT_NONE
                                 ? sfit_net_bytes(net, buffer, parts[at].units)
                                 : 0;
        if (bytes > 0) {
            const int32_t steps =
                parts[at].first_step_only ? buffers->notes.at[buffer].shape.steps : 1;
            uploads[count++] = (sfit_transfer){sfit_net_address(net, buffer, run->slot),
                                               parts[at].from, bytes / (size_t)steps};
        }
    }
    return net->runtime->begin(net->device, run->slot, uploads, count, error);
}
