/* Finding the known name that a mistyped one was most likely meant to be. */
#ifndef SFIT_BASE_SUGGESTION_H
#define SFIT_BASE_SUGGESTION_H

#include "spikefit.h"

/* Start from `{.wanted = name}` and offer every known name. The names are borrowed. */
typedef struct sfit_suggestion {
    const char *wanted;
    const char *best; /* NULL until a near one is offered; the first offered wins a tie */
    size_t distance;
} sfit_suggestion;

static inline void sfit_suggestion_offer(sfit_suggestion *nearest, const char *candidate) {
    const size_t distance = sfit_name_distance(nearest->wanted, candidate);
    if (distance < (nearest->best ? nearest->distance : SIZE_MAX)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}

typedef struct sfit_question {
    char text[256];
} sfit_question;

/* To end a message with: `; did you mean "<best>"?`, or `otherwise` if no name was near. */
sfit_question sfit_suggestion_ask(const sfit_suggestion *nearest, const char *otherwise);

#endif
