/* Dividing machines between the ranks on them. */
#ifndef SFIT_COMMON_SHARE_H
#define SFIT_COMMON_SHARE_H

#include "common/settings.h"

/* Fills in `settings->share`, and refuses more ranks than GPUs. All ranks call it together. */
sfit_status sfit_share_find(sfit_settings *settings, sfit_error *error);

/* The default threads of each of the processes that share these cores. OMP_NUM_THREADS is for one
 * process already. */
int32_t sfit_share_threads(const sfit_device_info *cpu, int32_t sharers);
bool sfit_share_threads_are_named(void);

#endif
