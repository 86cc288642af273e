/* A step in two calls, with the caller's loss between them. */
#include "base/error.h"
#include "base/versioned.h"
#include "train/net.h"

#define GPU_WEIGHT_ALIGNMENT 16

static bool uses_callers_stream(const sfit_net *net) {
    return !net->plan->target.costs->on_host && net->plan->target.arrays_in_place;
}

/* Moves what the caller gives, or what it gets, of the ports that the device has a copy of. */
static sfit_status move_ports(sfit_net *net, const sfit_run *run, bool inward, sfit_error *error) {
    const sfit_executable *step = run->executable;
    for (int32_t at = step->outputs; at < step->notes.count && !net->plan->target.arrays_in_place;
         at++) {
        const sfit_buffer_note *note = &step->notes.at[at];
        const sfit_buffer *buffer = &step->schedule.buffers.at[at];
        if (buffer->tenure != SFIT_PERSISTENT) {
            break;
        }
        char *array = sfit_callers_array(net, run, note, 0);
        const bool is_given =
            note->port == SFIT_PORT_OUTPUT_GRADIENT || note->port == SFIT_PORT_RATE_GRADIENTS;
        const size_t bytes = sfit_net_bytes(net, at, buffer->axis ? run->batch.samples : 1);
        if (array && is_given == inward) {
            SFIT_TRY(inward ? sfit_net_put(net, at, 0, array, bytes, error)
                            : sfit_net_get(net, at, 0, array, bytes, error));
        }
    }
    return SFIT_OK;
}

static sfit_status run_pass(sfit_net *net, const sfit_run *run, void *stream, sfit_error *error) {
    const bool ordered = uses_callers_stream(net);
    SFIT_TRY(ordered ? net->runtime->follow(net->device, stream, error) : SFIT_OK);
    SFIT_TRY(move_ports(net, run, true, error));
    SFIT_TRY(sfit_net_queue_run(net, run, error));
    SFIT_TRY(move_ports(net, run, false, error));
    return ordered ? net->runtime->lead(net->device, stream, error) : SFIT_OK;
}

static sfit_status check_tensor(const sfit_net *net, const sfit_model_tensor_spec *spec,
                                const float *values, sfit_error *error) {
    const bool for_library = spec->shape.rank > 1 && !net->plan->target.costs->on_host;
    const size_t alignment = for_library ? GPU_WEIGHT_ALIGNMENT : sizeof(float);
    if (!values) {
        return SFIT_FAIL(error, SFIT_INVALID, "`tensors` has no values for \"%s\"", spec->name);
    }
    if ((uintptr_t)values % alignment != 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "tensor \"%s\" must start at a multiple of %zu bytes; give it memory of "
                         "its own",
                         spec->name, alignment);
    }
    return SFIT_OK;
}

static sfit_status check_forward(const sfit_net *net, const sfit_forward *forward,
                                 sfit_error *error) {
    const sfit_target *target = &net->plan->target;
    SFIT_TRY(sfit_net_require_idle(net, error));
    if (!sfit_step_is_split(target)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "sfit_net_forward needs a plan whose `step` is SFIT_STEP_SPLIT or "
                         "SFIT_STEP_GRADIENTS");
    }
    if (forward->firing_rates && !target->firing_rates) {
        return SFIT_FAIL(error, SFIT_INVALID, "firing rates need a plan made with `firing_rates`");
    }
    if (!sfit_tensors_are_callers(target)) {
        return forward->tensors ? SFIT_FAIL(error, SFIT_INVALID,
                                            "`tensors` need a plan with SFIT_STEP_GRADIENTS")
                                : SFIT_OK;
    }
    for (size_t at = 0; at < target->model->tensor_count; at++) {
        SFIT_TRY(check_tensor(net, &target->model->tensors[at],
                              forward->tensors ? forward->tensors[at] : NULL, error));
    }
    return SFIT_OK;
}

static void borrow_tensors(sfit_net *net, const sfit_forward *forward) {
    for (size_t at = 0; forward->tensors && at < net->plan->target.model->tensor_count; at++) {
        net->tensors[at] = forward->tensors[at];
        net->channels_last[at] = forward->channels_last && forward->channels_last[at];
    }
}

static sfit_run run_of(const sfit_net *net, const sfit_forward *forward) {
    const bool training = net->plan->target.trains && !forward->evaluate;
    return (sfit_run){.executable = training ? &net->plan->step : sfit_plan_inference(net->plan),
                      .part = training ? SFIT_RUN_FORWARD : SFIT_RUN_ALL,
                      .training = training,
                      .batch = {.samples = forward->samples,
                                .inputs = forward->inputs,
                                .lengths = forward->lengths,
                                .observe = forward->firing_rates != NULL},
                      .arrays = {.outputs = forward->outputs, .rates = forward->firing_rates},
                      .keeps_statistics = forward->keep_statistics};
}

sfit_status sfit_net_forward(sfit_net *net, const sfit_forward *forward, uint64_t *ticket,
                             sfit_error *error) {
    sfit_forward known;
    sfit_versioned_read(&known, sizeof known, forward);
    SFIT_TRY(sfit_world_settle(net->world, check_forward(net, &known, error),
                               "checking a forward pass", error));
    sfit_run run = run_of(net, &known);
    net->ticket = 0;
    SFIT_TRY(sfit_net_start_run(net, &run, error));
    if (known.seed) {
        run.seed = known.seed;
        run.draw_step = run.draw_offset = 0;
    }
    borrow_tensors(net, &known);
    SFIT_TRY(run_pass(net, &run, known.cuda_stream, error));
    net->collected = ++net->submitted;
    net->tickets_given++;
    if (run.training) {
        net->forward = run;
        net->ticket = net->tickets_given;
        /* The steps of the caller's optimizer are unknown here, so each pass draws anew. */
        net->training_steps += sfit_tensors_are_callers(&net->plan->target);
    }
    if (ticket) {
        *ticket = net->tickets_given;
    }
    return SFIT_OK;
}

static sfit_status check_backward(const sfit_net *net, const sfit_backward *backward,
                                  sfit_error *error) {
    const sfit_target *target = &net->plan->target;
    SFIT_TRY(sfit_net_require_idle(net, error));
    SFIT_TRY(sfit_net_require_training(net, error));
    if (backward->ticket == 0 || backward->ticket > net->tickets_given) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a backward pass needs a ticket from sfit_net_forward");
    }
    if (backward->ticket != net->ticket) {
        return SFIT_FAIL(
            error, SFIT_STALE,
            "the net does not hold this forward pass: it was an evaluation, it has had "
            "its backward pass, or another pass or new weights have come since; run "
            "the forward pass again");
    }
    if ((backward->input_gradient && !target->input_gradient) ||
        (backward->rate_gradients && !target->firing_rates)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the input's gradient needs a plan made with `input_gradient`, and the "
                         "rates' gradients one made with `firing_rates`");
    }
    if (backward->gradients && !sfit_tensors_are_callers(target)) {
        return SFIT_FAIL(error, SFIT_INVALID, "`gradients` need a plan with SFIT_STEP_GRADIENTS");
    }
    if (backward->more_follow && !sfit_accumulates(target)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`more_follow` needs SFIT_STEP_SPLIT, and room to accumulate gradients "
                         "in; set the model's optimizer.accumulate above 1");
    }
    return SFIT_OK;
}

/* What any rank's loss depends on, in any of the step's batches, is updated. */
static sfit_status find_reached(sfit_net *net, const sfit_backward *backward, sfit_error *error) {
    const sfit_model *model = net->plan->target.model;
    const sfit_reach *reached = &net->reached;
    for (size_t at = 0; at < model->layer_count; at++) {
        reached->layers[at] = backward->rate_gradients && model->layers[at].spikes;
    }
    for (size_t at = 0; at < model->output_count; at++) {
        reached->outputs[at] = backward->output_gradients && backward->output_gradients[at];
    }
    sfit_model_reach(model, reached->outputs, reached->layers, reached->batch_tensors);
    for (size_t at = 0; at < model->tensor_count; at++) {
        reached->tensors[at] =
            reached->batch_tensors[at] || (net->pending_samples > 0 && reached->tensors[at]);
    }
    return sfit_world_merge(net->world, reached->tensors, model->tensor_count,
                            "finding what the loss depends on", error);
}

static sfit_status prepare_update(sfit_net *net, const sfit_backward *backward, sfit_run *run,
                                  sfit_error *error) {
    SFIT_TRY(sfit_world_agree(net->world, &backward->more_follow, sizeof backward->more_follow,
                              "whether more batches follow", error));
    SFIT_TRY(find_reached(net, backward, error));
    if (net->plan->target.real != SFIT_F16) {
        return SFIT_OK;
    }
    return sfit_net_get(net, run->executable->control, offsetof(sfit_control, loss_scale),
                        &run->loss_scale, sizeof run->loss_scale, error);
}

sfit_status sfit_net_backward(sfit_net *net, sfit_backward *backward, sfit_error *error) {
    sfit_backward known;
    sfit_versioned_read(&known, sizeof known, backward);
    SFIT_TRY(sfit_world_settle(net->world, check_backward(net, &known, error),
                               "checking a backward pass", error));
    const bool updates = sfit_optimizes(&net->plan->target);
    sfit_run run = net->forward;
    run.part = SFIT_RUN_BACKWARD;
    run.batch.more_follow = known.more_follow;
    run.adds_to_gradients = known.accumulate;
    run.arrays = (sfit_arrays){.output_gradients = known.output_gradients,
                               .rate_gradients = known.rate_gradients,
                               .input_gradient = known.input_gradient,
                               .gradients = known.gradients};
    SFIT_TRY(updates ? prepare_update(net, &known, &run, error) : SFIT_OK);
    net->ticket = 0;
    SFIT_TRY(run_pass(net, &run, known.cuda_stream, error));
    sfit_result result = SFIT_INIT(sfit_result);
    if (updates) {
        sfit_net_count_batch(net, &run);
        SFIT_TRY(sfit_net_finish_run(net, run.slot, &result, error));
    }
    known.update_skipped = result.update_skipped;
    known.weights_not_finite = result.weights_not_finite;
    sfit_versioned_write(backward, &known, sizeof known);
    return SFIT_OK;
}
