/* The host memory that opening a weights file takes, for the budget. */
#ifndef SFIT_TOOL_WEIGHTS_COST_H
#define SFIT_TOOL_WEIGHTS_COST_H

#include <stdint.h>

/* Beyond what every process has in reserve, so 0 for usual files. It opens the file to find out;
 * what is wrong with it is left for its loading to say. */
uint64_t sfit_weights_cost(const char *path);

#endif
