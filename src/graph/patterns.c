#include "graph/patterns.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#define LONGEST_NAME 512

const char *sfit_pattern_at(const json_t *patterns, size_t index) {
    return json_string_value(
        json_is_string(patterns) && index == 0 ? patterns : json_array_get(patterns, index));
}

const json_t *sfit_field_patterns(sfit_fields *fields, const char *key) {
    const json_t *patterns = sfit_field(fields, key);
    size_t count = 0;
    while (sfit_pattern_at(patterns, count)) {
        count++;
    }
    if (patterns && (count == 0 || count < json_array_size(patterns))) {
        sfit_field_reject(fields, key, "a name or a pattern such as \"stem.*\", or a list of them");
        return NULL;
    }
    return patterns;
}

bool sfit_pattern_takes(const char *pattern, const char *name) {
    char start[LONGEST_NAME];
    (void)snprintf(start, sizeof start, "%s", name);
    for (char *end = start + strlen(start); end; end = strrchr(start, '.')) {
        *end = '\0';
        /* A name may itself have brackets in it. */
        if (strcmp(pattern, start) == 0 || fnmatch(pattern, start, 0) == 0) {
            return true;
        }
    }
    return false;
}

bool sfit_patterns_take(const json_t *patterns, const char *name) {
    bool takes = false;
    for (size_t at = 0; !takes && sfit_pattern_at(patterns, at); at++) {
        takes = sfit_pattern_takes(sfit_pattern_at(patterns, at), name);
    }
    return takes;
}
