/* Checks a plan's options and fills in their defaults. */
#include "base/error.h"
#include "compile/plan.h"

#include <stdio.h>

#define DEFAULT_BATCH 8
#define MOST_BATCH (INT64_C(1) << 24U)
#define MOST_THREADS 4096
#define MOST_RANKS (1 << 20)
/* Kernels index one tensor with int64_t. */
#define MOST_TENSOR_BYTES (UINT64_C(1) << 56U)

static sfit_status check_range(const char *name, int64_t value, int64_t most, sfit_error *error) {
    if (value < 0 || value > most) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s is %lld; it must be from 1 to %lld", name,
                         (long long)value, (long long)most);
    }
    return SFIT_OK;
}

static sfit_status check_purpose(const sfit_plan_options *options, sfit_error *error) {
    if (options->output_layer && !options->streaming && !(options->outputs && options->inference)) {
        return SFIT_FAIL(error, SFIT_INVALID, "`output_layer` needs `outputs` and `inference`");
    }
    if (options->own_loss && (options->inference || options->streaming)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`own_loss` is for training; leave out `inference` and `streaming`");
    }
    if (options->own_loss && options->device_arrays) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a `loss` callback works in host memory; for `device_arrays` use `step`");
    }
    if (options->activity && (!options->inference || options->streaming || options->step)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`activity` needs `inference`, without `streaming` or `step`");
    }
    if (options->streaming && options->timesteps > 1) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`streaming` takes one timestep at a time; leave out `timesteps`");
    }
    return SFIT_OK;
}

static sfit_status check_step(const sfit_plan_options *options, sfit_error *error) {
    if (options->step == SFIT_STEP_WHOLE) {
        return options->input_gradient || options->firing_rates
                   ? SFIT_FAIL(error, SFIT_INVALID,
                               "`input_gradient` and `firing_rates` are for a step in two calls; "
                               "set `step`, or leave them out")
                   : SFIT_OK;
    }
    if (options->own_loss || options->streaming || options->output_layer) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`own_loss`, `streaming` and `output_layer` are for whole steps; with "
                         "`step`, the model's \"outputs\" say what the caller gets");
    }
    if (options->step == SFIT_STEP_GRADIENTS &&
        (options->ranks > 1 || options->offload == SFIT_OFFLOAD_ALWAYS)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a net on the caller's tensors has nothing to shard or offload; plan for "
                         "one rank and sum the gradients yourself, or use SFIT_STEP_SPLIT");
    }
    return SFIT_OK;
}

sfit_status sfit_plan_check_options(const sfit_plan_options *options, sfit_error *error) {
    SFIT_TRY(check_range("the batch", options->batch, MOST_BATCH, error));
    SFIT_TRY(check_range("the number of timesteps", options->timesteps, SFIT_MAX_TIMESTEPS, error));
    SFIT_TRY(check_range("the number of threads", options->threads, MOST_THREADS, error));
    SFIT_TRY(check_range("the number of ranks", options->ranks, MOST_RANKS, error));
    if (!sfit_backend_for(options->device) || (unsigned)options->precision > SFIT_PRECISION_FP16 ||
        (unsigned)options->zero > SFIT_ZERO_3 || (unsigned)options->offload > SFIT_OFFLOAD_NEVER ||
        (unsigned)options->step > SFIT_STEP_GRADIENTS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the device, precision, stage, offloading or step is none of those known");
    }
    if (options->offload == SFIT_OFFLOAD_ALWAYS &&
        sfit_backend_for(options->device)->costs->on_host) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "offloading moves moments from a GPU to the host, so it means nothing on "
                         "a CPU; leave it out");
    }
    SFIT_TRY(check_step(options, error));
    return check_purpose(options, error);
}

static sfit_status check_tensor_sizes(const sfit_target *target, sfit_error *error) {
    const uint64_t frames = sfit_mul((uint64_t)target->batch, (uint64_t)target->timesteps);
    for (int32_t at = SFIT_NETWORK_INPUT; at < (int32_t)target->model->layer_count; at++) {
        const uint64_t elements = (uint64_t)sfit_frame_elements(sfit_frame_of(target->model, at));
        if (sfit_mul(sfit_mul(frames, elements), sizeof(float)) > MOST_TENSOR_BYTES) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "a batch of %lld with %lld timesteps is too large to address; lower "
                             "one of them",
                             (long long)target->batch, (long long)target->timesteps);
        }
    }
    return SFIT_OK;
}

static sfit_status check_gradients(const sfit_target *target, sfit_error *error) {
    const sfit_model *model = target->model;
    if (target->input_gradient && model->input.encoding == SFIT_ENCODING_RATE) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "rate encoding draws its spikes, so the input has no gradient; leave out "
                         "`input_gradient`, or draw them yourself and give a sequence");
    }
    if (!target->trains || sfit_step_is_split(target)) {
        return SFIT_OK;
    }
    for (size_t at = 0; at < model->output_count; at++) {
        const int32_t layer = model->outputs[at].layer;
        if ((size_t)layer + 1 < model->layer_count &&
            !sfit_layer_is_read_after(model, layer, layer)) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "layer \"%s\" is an output that the model's loss does not read, so it "
                             "would never learn; remove it, or train with a loss of your own",
                             model->layers[layer].name);
        }
    }
    return SFIT_OK;
}

static int32_t usable_cores(void) {
    sfit_device_info cpu = SFIT_INIT(sfit_device_info);
    sfit_device_describe(SFIT_DEVICE_CPU, &cpu);
    const int32_t threads = cpu.threads > 0 ? cpu.threads : cpu.count;
    return threads > 0 ? threads : 1;
}

sfit_status sfit_plan_read_options(sfit_plan *plan, const sfit_model *model,
                                   const sfit_plan_options *options, sfit_error *error) {
    static const sfit_storage REAL[] = {[SFIT_PRECISION_FP32] = SFIT_F32,
                                        [SFIT_PRECISION_BF16] = SFIT_BF16,
                                        [SFIT_PRECISION_FP16] = SFIT_F16};

    plan->device = options->device;
    plan->backend = sfit_backend_for(options->device);
    (void)snprintf(plan->card, sizeof plan->card, "%s", options->card ? options->card : "");
    plan->config =
        (sfit_device_config){.hooks = &model->hooks,
                             .threads = options->threads ? options->threads : usable_cores(),
                             .precision = options->precision,
                             .allow_tf32 = options->allow_tf32,
                             .card = options->card ? plan->card : NULL};
    plan->budget = options->budget;
    plan->process_bytes = options->process_bytes;
    plan->info.batch = options->batch ? options->batch : DEFAULT_BATCH;
    const int32_t ranks = options->ranks ? options->ranks : 1;
    const int64_t timesteps = options->timesteps ? options->timesteps : model->timesteps;
    plan->target = (sfit_target){
        .model = model,
        .costs = plan->backend->costs,
        .batch = sfit_ceil_div(plan->info.batch, ranks),
        .timesteps = options->streaming ? 1 : timesteps,
        .real = REAL[options->precision],
        .trains = !options->inference && !options->streaming,
        .outputs = options->outputs || options->own_loss || options->streaming,
        .output = sfit_loss_output(model),
        .ranks = ranks,
        .own_loss = options->own_loss,
        .streaming = options->streaming,
        .step = options->step,
        .input_gradient = options->input_gradient && !options->inference,
        .firing_rates = options->firing_rates,
        .arrays_in_place = plan->backend->costs->on_host || options->device_arrays ||
                           options->step == SFIT_STEP_GRADIENTS,
    };
    plan->target.masks = !options->step && (options->masks || model->loss.variant.ignores);
    plan->target.activity = options->activity;
    plan->target.firing_rates |= options->activity || sfit_penalizes(&plan->target);
    if (options->masks && !sfit_takes_masks(model)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "`masks` need the loss cross_entropy or tet, on an output with pixels");
    }
    plan->shares_context = options->shared_context;
    if (options->output_layer) {
        plan->target.output.membrane = false;
        SFIT_TRY(
            sfit_model_find_layer(model, options->output_layer, &plan->target.output.layer, error));
    }
    if (model->loss.targets_input && sfit_input_storage(&plan->target) != SFIT_F32) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a loss against the input needs it as floats; leave out the input's "
                         "\"dtype\"");
    }
    SFIT_TRY(check_gradients(&plan->target, error));
    return check_tensor_sizes(&plan->target, error);
}
