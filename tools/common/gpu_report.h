/* What a net has to tell of its GPU. Each list is empty on the CPU, and NULL if memory ran out. */
#ifndef SFIT_TOOL_GPU_REPORT_H
#define SFIT_TOOL_GPU_REPORT_H

#include "spikefit.h"

#include <jansson.h>

/* With `in_words`, each item has just two texts, "what" and "how", which are for people to read. */
json_t *sfit_algorithms_json(const sfit_net *net, bool in_words);
json_t *sfit_memory_stages_json(const sfit_net *net, bool in_words);

#endif
