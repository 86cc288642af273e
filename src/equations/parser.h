/* Reads equations, in Python's syntax, into terms. */
#ifndef SFIT_EQUATIONS_PARSER_H
#define SFIT_EQUATIONS_PARSER_H

#include "equations/terms.h"
#include "spikefit.h"

#define SFIT_MOST_LINES 512
#define SFIT_MOST_LINE_BYTES 4096
#define SFIT_MOST_DEPTH 64
#define SFIT_MOST_NAME_BYTES 64
#define SFIT_MOST_NAMES 1024

typedef struct sfit_name {
    char text[SFIT_MOST_NAME_BYTES + 1];
    int32_t term;
} sfit_name;

/* What each name stands for at the moment. Start from zeros and sfit_scope_begin. */
typedef struct sfit_scope {
    sfit_terms terms;
    int32_t count;
    sfit_name names[SFIT_MOST_NAMES];
} sfit_scope;

/* Defines `t`, `pi` and `inf`, which any later definition may hide. */
void sfit_scope_begin(sfit_scope *scope);
/* Gives a name its first meaning. It fails if the name is no identifier, or is taken. */
sfit_status sfit_scope_declare(sfit_scope *scope, const char *name, int32_t term,
                               sfit_error *error);
/* NULL if there is none. */
sfit_name *sfit_scope_find(sfit_scope *scope, const char *name);

/* A failure's message begins with the column. */
sfit_status sfit_parse_expression(sfit_scope *scope, const char *text, int32_t *term,
                                  sfit_error *error);
/* An assignment, or nothing but a comment. */
sfit_status sfit_parse_line(sfit_scope *scope, const char *text, sfit_error *error);

/* ---- functions.c --------------------------------------------------------------------------- */

#define SFIT_MOST_ARGUMENTS 33

sfit_status sfit_call_function(sfit_terms *terms, const char *name, const int32_t *arguments,
                               int32_t count, int32_t *result, sfit_error *error);
bool sfit_is_function(const char *name);

#endif
