/* Finding the known name that a mistyped one was most likely meant to be. */
#ifndef SFIT_BASE_SUGGESTION_H
#define SFIT_BASE_SUGGESTION_H

#include <stddef.h>

/* Start from `{.wanted = name}` and offer every known name. The names are borrowed. */
typedef struct sfit_suggestion {
    const char *wanted;
    const char *best; /* NULL until a near one is offered; the first offered wins a tie */
    size_t distance;
} sfit_suggestion;

void sfit_suggestion_offer(sfit_suggestion *nearest, const char *candidate);

typedef struct sfit_question {
    char text[256];
} sfit_question;

/* To end a message with: `; did you mean "<best>"?`, or `otherwise` if no name was near. */
sfit_question sfit_suggestion_ask(const sfit_suggestion *nearest, const char *otherwise);

#endif
