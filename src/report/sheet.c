#include "report/sheet.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    GUTTER = 2,
    BAR_WIDTH = 24
};

static bool make_room(sfit_sheet *sheet, size_t bytes) {
    if (sheet->length + bytes <= sheet->capacity) {
        return true;
    }
    char *text = sfit_resize(sheet->hooks, sheet->text, 2, sheet->length + bytes);
    if (text) {
        sheet->text = text;
        sheet->capacity = 2 * (sheet->length + bytes);
    }
    return text != NULL;
}

void sfit_put(sfit_sheet *sheet, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    sheet->failed = sheet->failed || length < 0 || !make_room(sheet, (size_t)length + 1);
    if (!sheet->failed) {
        va_start(arguments, format);
        vsnprintf(sheet->text + sheet->length, (size_t)length + 1, format, arguments);
        va_end(arguments);
        sheet->length += (size_t)length;
    }
}

/* In characters: UTF-8's continuation bytes take no room. */
static int width_of(const char *cell, size_t length) {
    int width = 0;
    for (size_t i = 0; i < length; i++) {
        width += ((unsigned char)cell[i] & 0xc0) != 0x80;
    }
    return width;
}

static bool measure_columns(const char *rows, size_t columns, int *widths) {
    size_t column = 0;
    while (*rows != '\0') {
        if (column >= columns) {
            return false;
        }
        const size_t length = strcspn(rows, "\t\n");
        const int width = width_of(rows, length);
        widths[column] = width > widths[column] ? width : widths[column];
        column = rows[length] == '\t' ? column + 1 : 0;
        rows += length + (rows[length] != '\0');
    }
    return true;
}

bool sfit_put_table(sfit_sheet *sheet, const char *rows, const char *alignment) {
    int widths[SFIT_TABLE_COLUMNS] = {0};
    if (!measure_columns(rows, strnlen(alignment, SFIT_TABLE_COLUMNS), widths)) {
        return false;
    }
    size_t column = 0;
    int spaces = 0; /* held back until text follows, so that no line ends in them */
    while (*rows != '\0') {
        const size_t length = strcspn(rows, "\t\n");
        const int padding = widths[column] - width_of(rows, length);
        const bool right = alignment[column] == 'r';
        spaces += (widths[column] > 0 ? GUTTER : 0) + (right ? padding : 0);
        if (length > 0) {
            sfit_put(sheet, "%*s%.*s", spaces, "", (int)length, rows);
            spaces = 0;
        }
        spaces += right ? 0 : padding;
        column++;
        if (rows[length] != '\t') {
            sfit_put(sheet, "\n");
            column = 0;
            spaces = 0;
        }
        rows += length + (rows[length] != '\0');
    }
    return true;
}

void sfit_put_bar(sfit_sheet *sheet, bool unicode, double fraction) {
    for (long i = lround(fmin(fraction, 1) * BAR_WIDTH); i > 0; i--) {
        sfit_put(sheet, "%s", unicode ? "\u2587" : "#");
    }
}
