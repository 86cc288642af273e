/* Making and ending a net. */
#include "train/net.h"

#include "base/error.h"
#include "base/hooks.h"
#include "base/versioned.h"

#include <float.h>
#include <string.h>

static uint64_t one_copy(const sfit_executable *executable, int32_t buffer) {
    if (buffer == SFIT_NONE) {
        return 0;
    }
    const sfit_buffer *b = &executable->schedule.buffers.at[buffer];
    return b->bytes / (uint64_t)b->copies;
}

static sfit_status require_runnable(const sfit_plan *plan, sfit_error *error) {
    if (!plan->info.fits) {
        return SFIT_FAIL(
            error, SFIT_DOES_NOT_FIT, "no plan fits %s; the smallest budget that does is %s",
            sfit_size_format(plan->budget).text, sfit_size_format(plan->info.min_peak_bytes).text);
    }
    if (!plan->backend->runtime) {
        sfit_device_info device = SFIT_INIT(sfit_device_info);
        plan->backend->describe(&device);
        return SFIT_FAIL(error, SFIT_UNSUPPORTED, "%s", device.problem);
    }
    return SFIT_OK;
}

static sfit_status check_options(const sfit_plan *plan, const sfit_net_options *options,
                                 sfit_error *error) {
    if (options->arena && options->arena_bytes < plan->info.arena_bytes) {
        return SFIT_FAIL(error, SFIT_DOES_NOT_FIT,
                         "the arena has %llu bytes, but the plan needs %llu; give more, or plan "
                         "with a smaller budget",
                         (unsigned long long)options->arena_bytes,
                         (unsigned long long)plan->info.arena_bytes);
    }
    if ((uintptr_t)options->arena % SFIT_ARENA_ALIGNMENT != 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "the arena must start at a multiple of %d bytes",
                         SFIT_ARENA_ALIGNMENT);
    }
    if (plan->target.own_loss != (options->loss != NULL)) {
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "a plan with `own_loss` and a `loss` callback go together; give both or neither");
    }
    if ((options->cuda_stream || options->nccl_communicator) && plan->device != SFIT_DEVICE_CUDA) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a CUDA stream or NCCL communicator needs a plan for the device cuda");
    }
    return SFIT_OK;
}

static bool allocate_outcome(sfit_outcome *outcome, const sfit_target *target) {
    const size_t labels = (size_t)(target->batch * sfit_label_count(target));
    outcome->labels = sfit_allocate(&target->model->hooks, labels, sizeof(int32_t));
    outcome->predictions =
        target->masks ? sfit_allocate(&target->model->hooks, labels, sizeof(int32_t)) : NULL;
    outcome->results =
        sfit_allocate(&target->model->hooks, (size_t)target->batch, sizeof *outcome->results);
    outcome->observations = sfit_allocate(&target->model->hooks, target->model->layer_count,
                                          sizeof *outcome->observations);
    return outcome->labels && outcome->results && outcome->observations &&
           (outcome->predictions || !target->masks);
}

static bool allocate_lengths(sfit_net *net, const sfit_target *target) {
    const size_t bytes = (size_t)target->batch * sizeof(int32_t);
    net->own_lengths = sfit_allocate(sfit_net_hooks(net), 1, bytes);
    net->all_lengths = sfit_allocate(sfit_net_hooks(net), (size_t)target->ranks, bytes);
    net->alive =
        sfit_allocate(sfit_net_hooks(net), target->trains ? (size_t)target->timesteps + 1 : 1,
                      sizeof *net->alive);
    return net->own_lengths && net->all_lengths && net->alive;
}

static bool allocate_for_own_loss(sfit_net *net) {
    const size_t bytes = (size_t)one_copy(&net->plan->step, net->plan->step.outputs);
    net->host_outputs = sfit_allocate(sfit_net_hooks(net), 1, bytes);
    net->host_gradients = sfit_allocate(sfit_net_hooks(net), 1, bytes);
    return net->host_outputs && net->host_gradients;
}

/* A whole step's loss is always the same, so what it depends on is found once. */
static bool allocate_for_tensors(sfit_net *net) {
    const sfit_model *model = net->plan->target.model;
    const size_t tensors = model->tensor_count;
    sfit_reach *reached = &net->reached;
    const sfit_hooks *hooks = sfit_net_hooks(net);
    reached->tensors = sfit_allocate(hooks, tensors, sizeof *reached->tensors);
    reached->batch_tensors = sfit_allocate(hooks, tensors, sizeof *reached->batch_tensors);
    reached->layers = sfit_allocate(hooks, model->layer_count, sizeof *reached->layers);
    reached->outputs = sfit_allocate(hooks, model->output_count, sizeof *reached->outputs);
    net->tensors = sfit_allocate(hooks, tensors + 1, sizeof *net->tensors);
    net->channels_last = sfit_allocate(hooks, tensors + 1, sizeof *net->channels_last);
    if (!reached->tensors || !reached->batch_tensors || !reached->layers || !reached->outputs) {
        return false;
    }
    const sfit_output_spec read = sfit_loss_output(model);
    if (sfit_penalizes(&net->plan->target)) {
        memcpy(reached->layers, model->penalized, model->layer_count);
    }
    sfit_reach_from(model, &read, 1, NULL, reached->layers, reached->tensors);
    return net->tensors && net->channels_last;
}

static sfit_status allocate_on_host(sfit_net *net, sfit_error *error) {
    const sfit_target *target = &net->plan->target;
    const size_t ranks = (size_t)target->ranks;
    net->rank_words =
        sfit_allocate(sfit_net_hooks(net), ranks, SFIT_RANK_WORDS * sizeof *net->rank_words);
    net->all_observations = sfit_allocate(sfit_net_hooks(net), ranks,
                                          target->model->layer_count * sizeof(sfit_observation));
    const bool needs_scratch = net->world || target->streaming;
    net->scratch = needs_scratch ? sfit_allocate(sfit_net_hooks(net), 1, SFIT_PIECE_BYTES) : NULL;
    bool made = net->rank_words && net->all_observations && (net->scratch || !needs_scratch) &&
                (!sfit_takes_lengths(target) || allocate_lengths(net, target)) &&
                (!target->own_loss || target->costs->on_host || allocate_for_own_loss(net)) &&
                allocate_for_tensors(net) && sfit_net_allocate_undo(net);
    for (int32_t slot = 0; made && slot < target->costs->queue_depth; slot++) {
        made = allocate_outcome(&net->outcomes[slot], target);
    }
    return made ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

static uint64_t largest_exchange_bytes(const sfit_executable *step) {
    int64_t most = 0;
    for (int32_t at = 0; at < step->calls.count; at++) {
        const sfit_call *call = &step->calls.at[at];
        if (sfit_exchanged_bytes(call) > 0) {
            most = sfit_max(most, sfit_tensor_bytes(&call->exchange.whole));
        }
    }
    return (uint64_t)most;
}

static sfit_status open_device(sfit_net *net, sfit_error *error) {
    const sfit_plan *plan = net->plan;
    sfit_device_config config = plan->config;
    config.local_rank = sfit_world_local_rank(net->world);
    config.local_size = sfit_world_local_size(net->world);
    config.stream = net->options.cuda_stream;
    config.communicator = net->options.nccl_communicator;
    config.largest_exchange_bytes = largest_exchange_bytes(&plan->step);
    config.on_current_gpu = config.stream || config.communicator || net->options.arena ||
                            (plan->target.arrays_in_place && !plan->target.costs->on_host);
    SFIT_TRY(require_runnable(plan, error));
    SFIT_TRY(check_options(plan, &net->options, error));
    SFIT_TRY(net->world ? sfit_collectives_for(plan->device, &net->collectives, error) : SFIT_OK);
    SFIT_TRY(allocate_on_host(net, error));
    SFIT_TRY(net->runtime->open(&config, &net->device, error));
    SFIT_TRY(sfit_net_prepare(net, &plan->step, error));
    return sfit_net_prepare(net, &plan->validation, error);
}

static sfit_status allocate(sfit_net *net, sfit_error *error) {
    const sfit_executable *step = &net->plan->step;
    const sfit_memory_request request = {
        .arena_bytes = net->plan->info.arena_bytes,
        .budget = net->plan->shares_context ? 0 : net->plan->budget,
        .upload_bytes = one_copy(step, step->inputs) + one_copy(step, step->labels) +
                        one_copy(step, step->targets) + one_copy(step, step->lengths) +
                        one_copy(step, step->alive) + one_copy(step, step->class_weights),
        .download_bytes = one_copy(step, step->results) + one_copy(step, step->control) +
                          one_copy(step, step->outputs) + one_copy(step, step->observations) +
                          one_copy(step, step->predictions),
        .callers_arena = net->options.arena,
    };
    void *memory = NULL;
    SFIT_TRY(net->world ? net->collectives->open(net->world, net->device, &net->channel, error)
                        : SFIT_OK);
    if (step->pinned_bytes) {
        SFIT_TRY(net->runtime->allocate_pinned(net->device, step->pinned_bytes, &memory, error));
        net->pinned = memory;
    }
    SFIT_TRY(net->runtime->allocate(net->device, &request, &memory, error));
    net->arena = memory;
    return SFIT_OK;
}

static sfit_status start(sfit_net *net, sfit_error *error) {
    SFIT_TRY(sfit_net_agree_on_plan(net, error));
    SFIT_TRY(sfit_world_settle(net->world, open_device(net, error), "opening the device", error));
    SFIT_TRY(sfit_world_settle(net->world, allocate(net, error), "allocating the arena", error));
    SFIT_TRY(sfit_tensors_are_callers(&net->plan->target) ? SFIT_OK
                                                          : sfit_net_initialise(net, error));
    return net->plan->target.streaming ? sfit_net_reset(net, SFIT_ALL_SAMPLES, error) : SFIT_OK;
}

sfit_status sfit_net_create(const sfit_plan *plan, const sfit_net_options *options, sfit_net **net,
                            sfit_error *error) {
    if (!plan || !net) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "sfit_net_create needs a plan and a place for the net");
    }
    *net = NULL;
    sfit_net_options known;
    sfit_versioned_read(&known, sizeof known, options);
    if (sfit_world_size(known.world) != plan->target.ranks) {
        return SFIT_FAIL(error, SFIT_INVALID, "the plan is for %d ranks, but the world has %d",
                         plan->target.ranks, sfit_world_size(known.world));
    }
    sfit_net *made = sfit_allocate(plan->config.hooks, 1, sizeof *made);
    if (!made) {
        return SFIT_FAIL_MEMORY(error);
    }
    *made = (sfit_net){.plan = plan,
                       .runtime = plan->backend->runtime,
                       .options = known,
                       .seed = known.seed,
                       .learning_rate = plan->target.model->optimizer.lr,
                       .world = plan->target.ranks > 1 ? known.world : NULL};
    const sfit_status status = start(made, error);
    if (status != SFIT_OK) {
        sfit_net_destroy(made);
        return status;
    }
    sfit_log(plan->config.hooks, SFIT_LOG_INFO, "made a net on the device %s, in an arena of %s",
             plan->backend->name, sfit_size_format(plan->info.arena_bytes).text);
    *net = made;
    return SFIT_OK;
}

void sfit_net_destroy(sfit_net *net) {
    if (!net) {
        return;
    }
    if (net->channel) {
        net->collectives->close(net->channel);
    }
    if (net->device) {
        net->runtime->close(net->device);
    }
    for (int slot = 0; slot < SFIT_MAX_QUEUE_DEPTH; slot++) {
        sfit_release(net->outcomes[slot].labels);
        sfit_release(net->outcomes[slot].predictions);
        sfit_release(net->outcomes[slot].results);
        sfit_release(net->outcomes[slot].observations);
    }
    sfit_release(net->own_lengths);
    sfit_release(net->all_lengths);
    sfit_release(net->alive);
    sfit_release(net->all_observations);
    sfit_release(net->rank_words);
    sfit_release(net->scratch);
    sfit_release(net->host_outputs);
    sfit_release(net->host_gradients);
    sfit_release(net->undo);
    sfit_release(net->reached.tensors);
    sfit_release(net->reached.batch_tensors);
    sfit_release(net->reached.layers);
    sfit_release(net->reached.outputs);
    sfit_release((void *)net->tensors);
    sfit_release(net->channels_last);
    sfit_class_names_free(net->classes);
    sfit_release(net);
}

void sfit_net_describe(const sfit_net *net, sfit_net_info *info) {
    const sfit_net_info ours = {.steps = net->training_steps,
                                .queue_depth = net->plan->target.costs->queue_depth,
                                .exchanged_bytes = net->exchanged_bytes,
                                .device_bytes = net->runtime->used_bytes(net->device)};
    sfit_versioned_write(info, &ours, sizeof ours);
}

bool sfit_net_algorithm(const sfit_net *net, size_t index, sfit_algorithm_info *info) {
    sfit_algorithm_info ours = SFIT_INIT(sfit_algorithm_info);
    if (!net->runtime->algorithm || !net->runtime->algorithm(net->device, index, &ours)) {
        return false;
    }
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

bool sfit_net_memory_stage(const sfit_net *net, size_t index, sfit_memory_stage_info *info) {
    sfit_memory_stage_info ours = SFIT_INIT(sfit_memory_stage_info);
    if (!net->runtime->memory_stage || !net->runtime->memory_stage(net->device, index, &ours)) {
        return false;
    }
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}

sfit_status sfit_net_set_learning_rate(sfit_net *net, double rate, sfit_error *error) {
    if (!(rate >= 0 && rate <= FLT_MAX)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the learning rate is %g; it must be finite and at least 0", rate);
    }
    net->learning_rate = rate;
    return SFIT_OK;
}

void sfit_net_trace(sfit_net *net, sfit_op_callback callback, void *context) {
    net->trace = callback;
    net->trace_context = context;
}
