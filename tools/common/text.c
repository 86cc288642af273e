#include "common/text.h"

#include <stdbool.h>
#include <string.h>

void sfit_text_quote(FILE *stream, const char *word) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
    if (*word != '\0' && word[strspn(word, plain)] == '\0') {
        fputs(word, stream);
        return;
    }
    fputc('\'', stream);
    while (*word != '\0') {
        const size_t length = sfit_text_printable_length(word);
        if (length == 0) {
            fprintf(stream, "'$'\\x%02x''", (unsigned char)*word);
        } else if (*word == '\'') {
            fputs("'\\''", stream);
        } else {
            fprintf(stream, "%.*s", (int)length, word);
        }
        word += length > 0 ? length : 1;
    }
    fputc('\'', stream);
}

enum {
    LONGEST_CANDIDATE = 63
};

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static size_t edit_distance(const char *word, const char *candidate, size_t length) {
    size_t row[LONGEST_CANDIDATE + 1] = {0};
    for (size_t j = 0; j <= length; j++) {
        row[j] = j;
    }
    for (; *word != '\0'; word++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            const size_t replaced = diagonal + (*word != candidate[j - 1]);
            diagonal = row[j];
            row[j] = smaller(replaced, smaller(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

void sfit_nearest_offer(sfit_nearest *nearest, const char *candidate) {
    const size_t length = strnlen(candidate, LONGEST_CANDIDATE);
    const size_t common = smaller(length, strlen(nearest->word));
    const size_t distance = edit_distance(nearest->word, candidate, length);
    /* One that begins the other is close too: --time for --timesteps, --batch-size for --batch. */
    const bool close = distance <= 1 + length / 5 ||
                       (common > 3 && strncmp(nearest->word, candidate, common) == 0);
    if (close && (nearest->best == NULL || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}
