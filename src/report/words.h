/* Names and times as a report writes them. This needs nothing else of the library's. */
#ifndef SFIT_REPORT_WORDS_H
#define SFIT_REPORT_WORDS_H

#include "spikefit.h"

typedef struct sfit_safe_text {
    char text[4096];
} sfit_safe_text;

/* `printf("%s", sfit_text_safe(name).text)`. Control characters, marks that reorder text and bytes
 * that are not UTF-8 become \xNN, so the result is one line of valid UTF-8 that cannot drive a
 * terminal. Text too long for the buffer ends in "...". */
sfit_safe_text sfit_text_safe(const char *text);

/* The bytes in the printable UTF-8 character at `text`; 0 if there is none. */
size_t sfit_text_printable_length(const char *text);

typedef struct sfit_time_text {
    char text[32];
} sfit_time_text;

sfit_time_text sfit_text_time(double seconds);

const char *sfit_text_device(sfit_device device);
const char *sfit_text_precision(sfit_precision precision);

#endif
