#include "base/suggestion.h"

#include "base/checked.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

/* Longer names are compared by their beginnings. */
#define LONGEST 96
#define SHORTEST_PART 3

static int same_letter(const char *a, const char *b) {
    return strncasecmp(a, b, 1) == 0;
}

/* Insertions, deletions and swaps of neighbours cost one edit, and a replacement two, so that a
 * shortened name ("kernel") is nearer to its long form than to another name of its own length. */
static size_t edit_distance(const char *a, const char *b) {
    const size_t a_length = strnlen(a, LONGEST);
    const size_t b_length = strnlen(b, LONGEST);
    size_t rows[3][LONGEST + 1] = {{0}};
    for (size_t j = 0; j <= b_length; j++) {
        rows[0][j] = j;
    }
    for (size_t i = 1; i <= a_length; i++) {
        size_t *row = rows[i % 3];
        const size_t *above = rows[(i + 2) % 3];
        const size_t *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (size_t j = 1; j <= b_length; j++) {
            row[j] = sfit_min_size(above[j], row[j - 1]) + 1;
            if (same_letter(&a[i - 1], &b[j - 1])) {
                row[j] = sfit_min_size(row[j], above[j - 1]);
            }
            if (i > 1 && j > 1 && same_letter(&a[i - 1], &b[j - 2]) &&
                same_letter(&a[i - 2], &b[j - 1])) {
                row[j] = sfit_min_size(row[j], two_above[j - 2] + 1);
            }
        }
    }
    return rows[a_length % 3][b_length];
}

static bool is_part_of(const char *part, const char *whole) {
    return strlen(part) >= SHORTEST_PART && strcasestr(whole, part) != NULL;
}

size_t sfit_name_distance(const char *typed, const char *known) {
    typed += strspn(typed, "-"); /* all flags have these in common */
    known += strspn(known, "-");
    const size_t edits = edit_distance(typed, known);
    const size_t lengths = strnlen(typed, LONGEST) + strnlen(known, LONGEST);
    const bool is_near =
        3 * edits <= lengths || is_part_of(typed, known) || is_part_of(known, typed);
    /* In thousandths of the two lengths, or short names would be near to everything. */
    return is_near ? edits * 1000 / (lengths + 1) : SIZE_MAX;
}

sfit_question sfit_suggestion_ask(const sfit_suggestion *nearest, const char *otherwise) {
    sfit_question question;
    if (nearest->best) {
        (void)snprintf(question.text, sizeof question.text, "; did you mean \"%s\"?",
                       nearest->best);
    } else {
        (void)snprintf(question.text, sizeof question.text, "%s", otherwise);
    }
    return question;
}
