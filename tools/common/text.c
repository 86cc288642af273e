#include "common/text.h"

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
