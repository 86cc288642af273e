/* A job written back as flags: the `train` command, and what in it was assumed. */
#ifndef SFIT_MEMPLAN_COMMAND_H
#define SFIT_MEMPLAN_COMMAND_H

#include "common/job.h"

typedef struct sfit_resolved_flag {
    char text[64];       /* such as "--batch 8" */
    const char *assumed; /* why this value was taken; NULL if the user chose it */
} sfit_resolved_flag;

typedef struct sfit_resolved_flags {
    size_t count;
    sfit_resolved_flag items[16];
} sfit_resolved_flags;

sfit_resolved_flags sfit_command_flags(const sfit_settings *settings, const sfit_job *job,
                                       const sfit_plan_info *plan);

/* The command that trains with the job's very plan, quoted for a shell. The caller frees it;
 * NULL if memory ran out. `more` is NULL, or flags to end it with that are quoted already. */
char *sfit_command_train(const sfit_settings *settings, const sfit_job *job,
                         const sfit_plan_info *plan, const char *more);

#endif
