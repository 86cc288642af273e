/* spikefit doctor */
#include "commands.h"
#include "common/gpu_report.h"
#include "common/heap.h"
#include "common/process.h"
#include "common/settings.h"
#include "results.h"

#include <math.h>

/* One of each kind of kernel that a real model spends its time in. */
static const char tiny_model[] =
    "{\"timesteps\": 4, \"input\": {\"shape\": [1, 8, 8]}, \"layers\": ["
    "{\"type\": \"conv2d\", \"out_channels\": 8, \"kernel_size\": 3, \"padding\": 1},"
    "{\"type\": \"batch_norm\"}, {\"type\": \"leaky\", \"beta\": 0.5},"
    "{\"type\": \"max_pool2d\", \"kernel_size\": 2}, {\"type\": \"flatten\"},"
    "{\"type\": \"linear\", \"out_features\": 2}],"
    "\"optimizer\": {\"type\": \"adam\", \"lr\": 0.005}}";

enum {
    SAMPLES = 2,
    PIXELS = 8 * 8,
    STEPS = 5
};

/* A device works if the loss falls over a few steps on one batch. */
static sfit_status learn_one_batch(sfit_net *net, sfit_error *error) {
    float inputs[SAMPLES * PIXELS];
    for (int i = 0; i < SAMPLES * PIXELS; i++) {
        inputs[i] = sinf((float)(i * i));
    }
    const int32_t labels[SAMPLES] = {0, 1};
    const sfit_batch batch = {
        .struct_size = sizeof batch, .samples = SAMPLES, .inputs = inputs, .labels = labels};
    sfit_result first = SFIT_INIT(sfit_result);
    sfit_result last = SFIT_INIT(sfit_result);
    for (int step = 0; step < STEPS; step++) {
        SFIT_TOOL_TRY(sfit_net_train(net, &batch, step == 0 ? &first : &last, error));
    }
    if (!(last.loss < first.loss)) {
        return SFIT_TOOL_FAIL(error, SFIT_DEVICE, "the loss went from %g to %g, and should fall",
                              first.loss, last.loss);
    }
    return SFIT_OK;
}

typedef struct findings {
    bool in_words;
    json_t *algorithms, *fp16_algorithms, *memory_stages; /* of a GPU */
} findings;

/* In fp16 the net is only made, which runs each convolution once: its first updates may be skipped
 * while the loss scale settles. */
static sfit_status try_net(sfit_net *net, const sfit_plan_options *options, findings *found,
                           sfit_error *error) {
    if (options->precision == SFIT_PRECISION_FP16) {
        found->fp16_algorithms = sfit_algorithms_json(net, found->in_words);
        return SFIT_OK;
    }
    const sfit_status status = learn_one_batch(net, error);
    if (options->device == SFIT_DEVICE_CUDA) {
        found->algorithms = sfit_algorithms_json(net, found->in_words);
        found->memory_stages = sfit_memory_stages_json(net, found->in_words);
    }
    return status;
}

static sfit_status try_precision(sfit_device device, sfit_precision precision, findings *found,
                                 sfit_error *error) {
    sfit_model *model = NULL;
    sfit_plan *plan = NULL;
    sfit_net *net = NULL;
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = SAMPLES;
    options.device = device;
    options.precision = precision;
    sfit_status status = sfit_model_parse(tiny_model, sizeof tiny_model - 1, NULL, &model, error);
    status = status == SFIT_OK ? sfit_plan_create(model, &options, &plan, error) : status;
    status = status == SFIT_OK ? sfit_net_create(plan, NULL, &net, error) : status;
    status = status == SFIT_OK ? try_net(net, &options, found, error) : status;
    sfit_net_destroy(net);
    sfit_plan_destroy(plan);
    sfit_model_destroy(model);
    return status;
}

static sfit_status try_device(sfit_device device, findings *found, sfit_error *error) {
    SFIT_TOOL_TRY(try_precision(device, SFIT_PRECISION_FP32, found, error));
    return device == SFIT_DEVICE_CUDA ? try_precision(device, SFIT_PRECISION_FP16, found, error)
                                      : SFIT_OK;
}

/* NULL for an empty text, so that json_pack leaves its key out. */
static json_t *if_any(const char *text) {
    return text[0] != '\0' ? sfit_json_text(text) : NULL;
}

static json_t *if_known(uint64_t number) {
    return number != 0 ? json_integer((json_int_t)number) : NULL;
}

/* A device that is usable but fails its step sets `*verdict` and `error`. */
static json_t *examine(sfit_device device, bool as_json, sfit_status *verdict, sfit_error *error) {
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_device_describe(device, &info);
    const char *step = "not run";
    sfit_error failure = {""};
    findings found = {.in_words = !as_json};
    if (info.usable && try_device(device, &found, &failure) == SFIT_OK) {
        step = "ok";
    } else if (info.usable) {
        step = "failed";
        *verdict = SFIT_TOOL_FAIL(error, SFIT_DEVICE, "the tiny step failed on %s: %s",
                                  sfit_settings_device_name(device), failure.message);
    }
    return json_pack("{sb sb sb so* so* so* so* so* ss so* so* so*}", "built", info.built,
                     "present", info.present, "usable", info.usable, "name", if_any(info.name),
                     device == SFIT_DEVICE_CPU ? "cores" : "gpus", if_known((uint64_t)info.count),
                     "details", if_any(info.details), "available_bytes",
                     if_known(info.available_bytes), "problem",
                     if_any(info.usable ? failure.message : info.problem), "tiny_step", step,
                     "algorithms", found.algorithms, "fp16_algorithms", found.fp16_algorithms,
                     "memory_stages", found.memory_stages);
}

int sfit_command_doctor(int argc, char *const *argv) {
    bool as_json = false;
    const sfit_command command = {
        .name = "spikefit doctor",
        .usage = "[--json]",
        .summary =
            "Shows what this build has and what it finds on this machine, and trains a tiny\n"
            "network on each usable device. Exits with 1 if that fails on any.",
        .groups = {sfit_results_flags(&as_json)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    sfit_status verdict = SFIT_OK;
    json_t *cpu = examine(SFIT_DEVICE_CPU, as_json, &verdict, &error);
    json_t *cuda = examine(SFIT_DEVICE_CUDA, as_json, &verdict, &error);
    sfit_heap_usage heap;
    sfit_world_info world = SFIT_INIT(sfit_world_info);
    sfit_world_describe(NULL, &world);
    json_t *ranks =
        json_pack("{sb so sb}", "built", world.built, world.built ? "library" : "problem",
                  sfit_json_text(world.library), "launched", world.launched);
    json_t *results = json_pack("{ss ss so so so}", "version", sfit_version(), "allocator",
                                sfit_heap_measure(&heap) ? "jemalloc" : "system", "ranks", ranks,
                                "cpu", cpu, "cuda", cuda);
    const sfit_status printed = sfit_results_print(results, as_json, &error);
    return sfit_process_finish(printed != SFIT_OK ? printed : verdict, &error);
}
