/* Users' text on its way to a terminal or a shell. */
#ifndef SFIT_COMMON_TEXT_H
#define SFIT_COMMON_TEXT_H

#include "report/words.h"

#include <stddef.h>
#include <stdio.h>

/* Writes `word` so that a shell reads it back as one word, and a terminal only shows it. */
void sfit_text_quote(FILE *stream, const char *word);

/* Finds what a mistyped `word` meant: offer every candidate, then read `best`. */
typedef struct sfit_nearest {
    const char *word;
    const char *best; /* NULL if no candidate was close */
    size_t distance;
} sfit_nearest;

void sfit_nearest_offer(sfit_nearest *nearest, const char *candidate);

#endif
