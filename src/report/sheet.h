/* Text that grows, and tables in it. */
#ifndef SFIT_REPORT_SHEET_H
#define SFIT_REPORT_SHEET_H

#include "base/hooks.h"

#define SFIT_TABLE_COLUMNS 12

/* Start from its `hooks` alone, and end by releasing `text`. */
typedef struct sfit_sheet {
    const sfit_hooks *hooks;
    char *text; /* NULL until something is written */
    size_t length, capacity;
    bool failed; /* memory ran out, and nothing has been added since */
} sfit_sheet;

void sfit_put(sfit_sheet *sheet, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Aligns and indents `rows`, lines of cells divided by tabs. `alignment` has an 'l' or an 'r' for
 * each column; with too few, nothing is written and the result is false. */
bool sfit_put_table(sfit_sheet *sheet, const char *rows, const char *alignment);

/* A bar for a cell, for a `fraction` from 0 to 1. */
void sfit_put_bar(sfit_sheet *sheet, bool unicode, double fraction);

#endif
