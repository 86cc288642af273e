/* From flags to a plan. Every command comes this way, so memplan's figures are train's.
 *
 *     sfit_job_open -> sfit_job_plan -> sfit_job_check_fit -> the net -> sfit_job_check_memory
 */
#ifndef SFIT_COMMON_JOB_H
#define SFIT_COMMON_JOB_H

#include "common/settings.h"

/* Host memory set aside for code, libraries and generated kernels, and for each thread's stack
 * and allocator cache. */
#define SFIT_RESERVE_BYTES (UINT64_C(20) << 20)
#define SFIT_RESERVE_MODEL_BYTES (UINT64_C(4) << 20) /* of those, for sfit_model_host_bytes */
#define SFIT_RESERVE_THREAD_BYTES (UINT64_C(4) << 20)

typedef enum sfit_job_purpose {
    SFIT_JOB_RUN, /* the device must be usable */
    SFIT_JOB_PLAN /* a device that was asked for by name need not be here */
} sfit_job_purpose;

typedef enum sfit_budget_source {
    SFIT_BUDGET_GIVEN,
    SFIT_BUDGET_AVAILABLE, /* what the device has free */
    SFIT_BUDGET_CARD       /* all of `card`'s memory */
} sfit_budget_source;

/* The settings with every default filled in. A copy with other numbers is a job too. */
typedef struct sfit_job {
    sfit_world *world; /* borrowed */
    sfit_job_purpose purpose;
    sfit_model *model;
    sfit_device device;
    sfit_device_info device_info;
    const char *card; /* whose speeds to plan with; NULL on a CPU */
    sfit_precision precision;
    bool tf32;
    int64_t batch, timesteps;
    int32_t threads, ranks;
    bool default_threads; /* so there may be fewer, if that makes the step fit */
    bool lowered_threads;
    sfit_zero zero;
    sfit_offload offload;
    uint64_t budget; /* bytes, or SFIT_BUDGET_MIN */
    sfit_budget_source budget_source;
    /* The caller's to set: host memory beyond the reserve and a loader with `threads` threads,
     * such as sfit_dataset_info.extra_bytes. */
    uint64_t extra_bytes;
    uint64_t unforeseen_bytes; /* that the process was measured to hold beyond all this */
    uint64_t promised_bytes;   /* what its peak is held to once work has begun; otherwise 0 */
} sfit_job;

/* Loads the model and picks the device. Close the job whether or not this succeeds. */
sfit_status sfit_job_open(const sfit_settings *settings, sfit_job_purpose purpose, sfit_job *job,
                          sfit_error *error);
/* Warns if the process took more memory than it promised. */
void sfit_job_close(sfit_job *job);

/* The options of a training step. */
sfit_status sfit_job_options(const sfit_job *job, sfit_plan_options *options, sfit_error *error);

/* The job with the numbers of `options`, as a report or one of its remedies has changed them. */
sfit_job sfit_job_with(const sfit_job *job, const sfit_plan_options *options);
/* For sfit_report_options.process_bytes, with a job as its context. */
uint64_t sfit_job_process_bytes(void *job, const sfit_plan_options *options);

/* fit.c: holding the whole process to the budget. All ranks make these calls together. */

/* Plans the job, which may lower its default threads. Of `use`, only what says what the net is for
 * is read: `inference`, `outputs`, `output_layer`, `firing_rates`, `masks` and `activity`. A job
 * that is to run is planned again if the process holds more memory than was foreseen. `*plan` is
 * NULL or an earlier plan, which is replaced. Not fitting is no failure. */
sfit_status sfit_job_plan(sfit_job *job, sfit_plan_options use, sfit_plan **plan,
                          sfit_error *error);
/* SFIT_DOES_NOT_FIT, with the smallest budget that does, unless the job's plan fits. */
sfit_status sfit_job_check_fit(const sfit_job *job, const sfit_plan *plan, sfit_error *error);
/* Call it when all but the loader has been made. Refuses to begin work that would pass the budget.
 * `plan` is NULL for work without a net. */
sfit_status sfit_job_check_memory(sfit_job *job, const sfit_plan *plan, sfit_error *error);

#endif
