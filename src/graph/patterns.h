/* Choosing layers or tensors by name. A pattern is a shell's, with *, ? and [...], and takes every
 * name that it matches whole or up to a dot: "stem" takes "stem.conv.weight". */
#ifndef SFIT_GRAPH_PATTERNS_H
#define SFIT_GRAPH_PATTERNS_H

#include "graph/fields.h"

/* Reads a key that holds one pattern or a list of them. NULL if it is absent or wrong. */
const json_t *sfit_field_patterns(sfit_fields *fields, const char *key);
/* NULL past the last. */
const char *sfit_pattern_at(const json_t *patterns, size_t index);

bool sfit_pattern_takes(const char *pattern, const char *name);
bool sfit_patterns_take(const json_t *patterns, const char *name);

#endif
