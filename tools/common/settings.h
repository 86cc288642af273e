/* The flags that every command takes, as the user gave them. job.h fills in what was left out. */
#ifndef SFIT_COMMON_SETTINGS_H
#define SFIT_COMMON_SETTINGS_H

#include "common/flags.h"

#define SFIT_MAX_BATCH (INT64_C(1) << 24)
#define SFIT_MAX_TIMESTEPS INT64_C(100000000)
#define SFIT_MAX_ACCUMULATE (INT64_C(1) << 16)
#define SFIT_MAX_THREADS 4096
#define SFIT_MAX_RANKS (INT64_C(1) << 20)

typedef enum sfit_device_choice {
    SFIT_CHOOSE_AUTO,
    SFIT_CHOOSE_CPU,
    SFIT_CHOOSE_CUDA
} sfit_device_choice;

/* What a rank can count on. Ranks run one plan, so each figure is the least that any has. */
typedef struct sfit_share {
    uint64_t cores;
    uint64_t available_bytes[SFIT_DEVICE_CUDA + 1];
} sfit_share;

/* Start from {0}: a zero field is a flag that was not given. */
typedef struct sfit_settings {
    const char *model; /* point sfit_command.operand here */
    int64_t batch, timesteps, threads;
    sfit_flag_list overrides;
    int64_t accumulate, truncate; /* shorthands for overrides */
    uint64_t budget;              /* bytes, or SFIT_BUDGET_MIN */
    int device;                   /* an sfit_device_choice */
    int precision;                /* an sfit_precision */
    bool tf32;
    const char *card; /* a name from sfit_card */
    int64_t ranks;
    int zero; /* an sfit_zero */
    bool offload, no_offload;
    double timeout;
    /* Set by sfit_launch_begin, with `ranks`, in a process that is one of several. */
    sfit_world *world;
    sfit_share share;
} sfit_settings;

/* For sfit_command.groups. */
sfit_flag_group sfit_settings_flags(sfit_settings *settings);

/* The words that the flags take. */
const char *sfit_settings_device_name(sfit_device device);
const char *sfit_settings_precision_name(sfit_precision precision);

#endif
