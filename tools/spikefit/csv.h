/* Names, and rows of predictions, as RFC 4180 quotes them. */
#ifndef SFIT_TOOL_CSV_H
#define SFIT_TOOL_CSV_H

#include <stdio.h>

#define SFIT_CSV_HEADER "path,class,score\n"

/* Text that a spreadsheet would run as a formula is kept as text: such a path gets "./" in front
 * and such a class an apostrophe. */
void sfit_csv_write_row(FILE *stream, const char *path, const char *class_name, float score);
/* One field, without a comma. */
void sfit_csv_write_class(FILE *stream, const char *name);

#endif
