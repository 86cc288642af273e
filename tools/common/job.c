#include "common/job.h"

#include "common/heap.h"
#include "common/models.h"
#include "common/process.h"
#include "common/share.h"

#include <inttypes.h>
#include <stdio.h>

#define DEFAULT_BATCH 8

static sfit_device_info describe(const sfit_settings *settings, sfit_device device) {
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_world_describe_device(settings->world, device, &info);
    return info;
}

static sfit_status choose_device(const sfit_settings *settings, sfit_job_purpose purpose,
                                 sfit_job *job, sfit_error *error) {
    if (settings->device == SFIT_CHOOSE_CPU) {
        return settings->card == NULL
                   ? SFIT_OK
                   : SFIT_TOOL_FAIL(error, SFIT_INVALID,
                                    "--card names a GPU, so it cannot go with --device cpu");
    }
    const sfit_device_info gpu = describe(settings, SFIT_DEVICE_CUDA);
    const bool named = settings->device == SFIT_CHOOSE_CUDA || settings->card != NULL;
    if (!named && !gpu.present) {
        return SFIT_OK;
    }
    if (!gpu.usable && !named) {
        return SFIT_TOOL_FAIL(error, SFIT_UNSUPPORTED,
                              "this machine has a GPU that cannot be used: %s (--device cpu takes "
                              "the CPU instead)",
                              gpu.problem);
    }
    if (!gpu.usable && purpose == SFIT_JOB_RUN) {
        return SFIT_TOOL_FAIL(error, SFIT_UNSUPPORTED, "cannot run on a GPU: %s", gpu.problem);
    }
    job->device = SFIT_DEVICE_CUDA;
    job->device_info = gpu;
    job->card =
        settings->card != NULL ? settings->card : sfit_card_nearest(gpu.name, gpu.total_bytes);
    return SFIT_OK;
}

static sfit_status choose_sharing(const sfit_settings *settings, sfit_job *job, sfit_error *error) {
    if (settings->offload && settings->no_offload) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--offload cannot go with --no-offload");
    }
    job->ranks = settings->ranks != 0 ? (int32_t)settings->ranks : 1;
    job->zero = (sfit_zero)settings->zero;
    if (settings->offload || settings->no_offload) {
        job->offload = settings->offload ? SFIT_OFFLOAD_ALWAYS : SFIT_OFFLOAD_NEVER;
    }
    if (job->threads == 0) {
        job->threads = settings->world != NULL ? (int32_t)settings->share.cores
                                               : sfit_share_threads(&job->device_info, job->ranks);
        job->default_threads = true;
    }
    return SFIT_OK;
}

static sfit_status choose_budget(const sfit_settings *settings, sfit_job_purpose purpose,
                                 sfit_job *job, sfit_error *error) {
    if (settings->budget != 0) {
        job->budget = settings->budget;
        job->budget_source = SFIT_BUDGET_GIVEN;
        return SFIT_OK;
    }
    const bool elsewhere =
        !job->device_info.usable || (purpose == SFIT_JOB_PLAN && settings->card != NULL);
    const bool shared = settings->world != NULL;
    const sfit_budget_options options = {
        .struct_size = sizeof options,
        .device = job->device,
        .card = elsewhere ? job->card : NULL,
        .free_bytes = shared ? settings->share.available_bytes[job->device]
                             : job->device_info.available_bytes,
        /* Without a world, the ranks are taken to share this machine, with a GPU each. */
        .sharers = !shared && job->device == SFIT_DEVICE_CPU ? job->ranks : 1,
    };
    job->budget_source = options.card != NULL ? SFIT_BUDGET_CARD : SFIT_BUDGET_AVAILABLE;
    if ((options.card == NULL && options.free_bytes == 0) ||
        sfit_default_budget(&options, &job->budget, error) != SFIT_OK) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "found no free memory on the device; name a --budget");
    }
    return SFIT_OK;
}

/* The shorthands come last, so that they outlive a --set of a whole section. */
static sfit_status open_model(const sfit_settings *settings, sfit_model **model,
                              sfit_error *error) {
    const struct {
        const char *key;
        int64_t value;
    } shorthands[] = {{"optimizer.accumulate", settings->accumulate},
                      {"truncate", settings->truncate}};
    enum {
        SHORTHANDS = sizeof shorthands / sizeof *shorthands
    };
    char texts[SHORTHANDS][48];
    const char *overrides[SFIT_FLAG_LIST_CAPACITY + SHORTHANDS + 1] = {0};
    size_t count = 0;
    for (; count < settings->overrides.count; count++) {
        overrides[count] = settings->overrides.items[count];
    }
    for (size_t i = 0; i < SHORTHANDS; i++) {
        if (shorthands[i].value != 0) {
            snprintf(texts[i], sizeof texts[i], "%s=%" PRId64, shorthands[i].key,
                     shorthands[i].value);
            overrides[count++] = texts[i];
        }
    }
    return sfit_models_open(settings->model, overrides, model, error);
}

sfit_status sfit_job_open(const sfit_settings *settings, sfit_job_purpose purpose, sfit_job *job,
                          sfit_error *error) {
    const sfit_device_info cpu = describe(settings, SFIT_DEVICE_CPU);
    *job = (sfit_job){
        .world = settings->world,
        .purpose = purpose,
        .device = SFIT_DEVICE_CPU,
        .device_info = cpu,
        .precision = (sfit_precision)settings->precision,
        .tf32 = settings->tf32,
        .batch = settings->batch != 0 ? settings->batch : DEFAULT_BATCH,
        .threads = (int32_t)settings->threads,
    };
    SFIT_TOOL_TRY(choose_sharing(settings, job, error));
    SFIT_TOOL_TRY(open_model(settings, &job->model, error));
    sfit_model_info model = SFIT_INIT(sfit_model_info);
    sfit_model_describe(job->model, &model);
    job->timesteps = settings->timesteps != 0 ? settings->timesteps : model.timesteps;
    SFIT_TOOL_TRY(choose_device(settings, purpose, job, error));
    return choose_budget(settings, purpose, job, error);
}

static void warn_if_over_budget(const sfit_job *job) {
    const uint64_t peak = sfit_process_peak_bytes();
    if (job->promised_bytes > 0 && peak > job->promised_bytes) {
        sfit_process_note("warning: the process peaked at %s, which is %s over its budget of %s",
                          sfit_size_format(peak).text,
                          sfit_size_format(peak - job->promised_bytes).text,
                          sfit_size_format(job->promised_bytes).text);
    }
}

void sfit_job_close(sfit_job *job) {
    warn_if_over_budget(job);
    sfit_model_destroy(job->model);
    job->model = NULL;
}

/* The fixed reserve has room for an ordinary model's tables and kernels. */
static uint64_t large_model_bytes(const sfit_job *job) {
    const uint64_t bytes = sfit_model_host_bytes(job->model, job->device);
    return bytes > SFIT_RESERVE_MODEL_BYTES ? bytes - SFIT_RESERVE_MODEL_BYTES : 0;
}

/* Each thread has a part of the heap to itself, which is then rounded up to whole huge pages. */
static uint64_t huge_page_bytes(const sfit_job *job) {
    return sfit_heap_has_huge_pages() ? (UINT64_C(4) << 20) * (2 + (uint64_t)job->threads) : 0;
}

sfit_status sfit_job_options(const sfit_job *job, sfit_plan_options *options, sfit_error *error) {
    const uint64_t code_bytes = SFIT_RESERVE_BYTES + ((uint64_t)SFIT_LARGE_LIBRARIES_MIB << 20);
    uint64_t process_bytes = code_bytes + SFIT_RESERVE_THREAD_BYTES * job->threads +
                             large_model_bytes(job) + huge_page_bytes(job) + job->unforeseen_bytes;
    const int64_t rank_batch = (job->batch + job->ranks - 1) / job->ranks;
    const uint64_t loader = sfit_loader_bytes(job->model, rank_batch, job->timesteps, job->threads);
    if (__builtin_add_overflow(process_bytes, loader, &process_bytes) ||
        __builtin_add_overflow(process_bytes, job->extra_bytes, &process_bytes)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "a batch's size overflows 64 bits; lower --batch or --timesteps");
    }
    *options = (sfit_plan_options){
        .struct_size = sizeof *options,
        .budget = job->budget,
        .batch = job->batch,
        .timesteps = job->timesteps,
        .threads = job->threads,
        .device = job->device,
        .precision = job->precision,
        .allow_tf32 = job->tf32,
        .card = job->card,
        .process_bytes = process_bytes,
        .ranks = job->ranks,
        .zero = job->zero,
        .offload = job->offload,
    };
    return SFIT_OK;
}

sfit_job sfit_job_with(const sfit_job *job, const sfit_plan_options *options) {
    sfit_job changed = *job;
    changed.budget = options->budget;
    changed.batch = options->batch != 0 ? options->batch : job->batch;
    changed.timesteps = options->timesteps != 0 ? options->timesteps : job->timesteps;
    changed.threads = options->threads;
    changed.precision = options->precision;
    changed.card = options->card;
    changed.ranks = options->ranks;
    changed.zero = options->zero;
    changed.offload = options->offload;
    return changed;
}

uint64_t sfit_job_process_bytes(void *job, const sfit_plan_options *options) {
    const sfit_job changed = sfit_job_with(job, options);
    sfit_plan_options result;
    sfit_error error;
    return sfit_job_options(&changed, &result, &error) == SFIT_OK ? result.process_bytes
                                                                  : UINT64_MAX;
}
