#include "duration.h"

#include "common/process.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    FIELDS = 4
};

static const double field_seconds[FIELDS] = {86400, 3600, 60, 1};

/* The letters of the unit at `text`, which may be spelled out; 1 for any other mark. */
static size_t unit_length(const char *text) {
    static const char *const words[] = {"days", "hours",   "hrs", "minutes",
                                        "mins", "seconds", "secs"};
    size_t length = 0;
    while (isalpha((unsigned char)text[length])) {
        length++;
    }
    for (size_t i = 0; length > 0 && i < sizeof words / sizeof *words; i++) {
        if (strncasecmp(text, words[i], length) == 0) {
            return length;
        }
    }
    return *text != '\0';
}

/* Splits "1h30m" into its numbers and the marks that follow them, "hm". */
static size_t split_fields(const char *text, double numbers[FIELDS], char marks[FIELDS + 1]) {
    size_t count = 0;
    for (; *text != '\0'; count++) {
        char *end = NULL;
        if (count == FIELDS || !isdigit((unsigned char)*text)) {
            return 0;
        }
        numbers[count] = strtod(text, &end);
        end += strspn(end, " ");
        marks[count] = (char)tolower((unsigned char)*end);
        text = end + unit_length(end);
        text += strspn(text, " ");
    }
    return count;
}

/* NaN if the text has no known form. */
static double read_seconds(const char *text) {
    static const char clock_marks[] = "-::";
    static const char units[] = "dhms";
    double numbers[FIELDS] = {0};
    char marks[FIELDS + 1] = "";
    const size_t count = split_fields(text, numbers, marks);
    const bool is_clock = count > 0 && strcmp(marks, clock_marks + FIELDS - count) == 0;
    double seconds = 0;
    for (size_t i = 0; i < count; i++) {
        const char *unit = marks[i] ? strchr(units, marks[i]) : NULL;
        if (!is_clock && !unit) {
            return NAN;
        }
        seconds +=
            numbers[i] * field_seconds[is_clock ? FIELDS - count + i : (size_t)(unit - units)];
    }
    return seconds;
}

sfit_status sfit_duration_parse(const char *text, void *seconds, sfit_error *error) {
    const double value = read_seconds(text);
    if (!(value > 0 && isfinite(value))) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "'%s' is not a length of time; write one like 90s, 45m, 1h30m or "
                              "12:00:00",
                              text);
    }
    *(double *)seconds = value;
    return SFIT_OK;
}

sfit_duration_text sfit_duration_format(double seconds) {
    const int whole = (int)fmin(round(seconds), INT32_MAX);
    sfit_duration_text duration;
    if (whole < 60) {
        snprintf(duration.text, sizeof duration.text, "%ds", whole);
    } else if (whole < 3600) {
        snprintf(duration.text, sizeof duration.text, "%dm%02ds", whole / 60, whole % 60);
    } else {
        snprintf(duration.text, sizeof duration.text, "%dh%02dm", whole / 3600, whole / 60 % 60);
    }
    return duration;
}
