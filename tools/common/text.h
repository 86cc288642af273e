/* Users' text on its way to a terminal or a shell. */
#ifndef SFIT_COMMON_TEXT_H
#define SFIT_COMMON_TEXT_H

#include "report/words.h"

#include <stddef.h>
#include <stdio.h>

/* Writes `word` so that a shell reads it back as one word, and a terminal only shows it. */
void sfit_text_quote(FILE *stream, const char *word);

#endif
