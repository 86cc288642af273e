#include "csv.h"

#include <stdbool.h>
#include <string.h>

/* A sign alone, or before a plain number, is no formula: classes such as "-1" stay as they are. */
static bool looks_like_formula(const char *text) {
    if (text[0] == '+' || text[0] == '-') {
        return text[1 + strspn(text + 1, "0123456789.")] != '\0';
    }
    return text[0] != '\0' && strchr("=@\t\r", text[0]) != NULL;
}

static void write_field(FILE *stream, const char *text, const char *guard) {
    const char *quote = strpbrk(text, ",;\t\"\r\n") ? "\"" : "";
    fprintf(stream, "%s%s", quote, looks_like_formula(text) ? guard : "");
    for (; *text != '\0'; text++) {
        if (*text == '"') {
            fputc('"', stream);
        }
        fputc(*text, stream);
    }
    fputs(quote, stream);
}

void sfit_csv_write_class(FILE *stream, const char *name) {
    write_field(stream, name, "'");
}

void sfit_csv_write_row(FILE *stream, const char *path, const char *class_name, float score) {
    write_field(stream, path, "./");
    fputc(',', stream);
    sfit_csv_write_class(stream, class_name);
    fprintf(stream, ",%.7g\n", (double)score);
}
