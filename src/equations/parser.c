/* Recursive descent, a function for each level of Python's precedence. The first failure sticks,
 * and ends the text for every caller, so they need not test for it. */
#include "equations/parser.h"

#include "base/error.h"
#include "base/suggestion.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_" DIGITS
#define BUILT_IN_NAMES 3

/* ---- Names --------------------------------------------------------------------------------- */

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static size_t name_length(const char *text) {
    return is_digit(*text) ? 0 : strspn(text, NAME_CHARACTERS);
}

static bool is_keyword(const char *name) {
    static const char *const KEYWORDS[] = {"and", "or", "not", "if", "else", "True", "False"};
    for (size_t at = 0; at < sizeof KEYWORDS / sizeof *KEYWORDS; at++) {
        if (strcmp(KEYWORDS[at], name) == 0) {
            return true;
        }
    }
    return false;
}

sfit_name *sfit_scope_find(sfit_scope *scope, const char *name) {
    for (int32_t at = scope->count - 1; at >= 0; at--) {
        if (strcmp(scope->names[at].text, name) == 0) {
            return &scope->names[at];
        }
    }
    return NULL;
}

static void add_name(sfit_scope *scope, const char *name, int32_t term) {
    sfit_name *entry = &scope->names[scope->count++];
    (void)snprintf(entry->text, sizeof entry->text, "%s", name);
    entry->term = term;
}

void sfit_scope_begin(sfit_scope *scope) {
    sfit_terms_begin(&scope->terms);
    add_name(scope, "t", sfit_source(&scope->terms, SFIT_BANK_TIME, 0));
    add_name(scope, "pi", sfit_constant(&scope->terms, M_PI));
    add_name(scope, "inf", sfit_constant(&scope->terms, HUGE_VAL));
}

sfit_status sfit_scope_declare(sfit_scope *scope, const char *name, int32_t term,
                               sfit_error *error) {
    const size_t length = name_length(name);
    if (length == 0 || name[length] != '\0' || length > SFIT_MOST_NAME_BYTES || is_keyword(name)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"%.80s\" cannot be a name; use up to %d of the letters a to z, digits "
                         "and underscores, with no digit first, and no keyword",
                         name, SFIT_MOST_NAME_BYTES);
    }
    const sfit_name *known = sfit_scope_find(scope, name);
    if (known && known >= scope->names + BUILT_IN_NAMES) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"%s\" is taken; each input, parameter and state needs a name of its own",
                         name);
    }
    if (scope->count == SFIT_MOST_NAMES) {
        return SFIT_FAIL(error, SFIT_INVALID, "a layer may have at most %d names",
                         SFIT_MOST_NAMES - BUILT_IN_NAMES);
    }
    add_name(scope, name, term);
    return SFIT_OK;
}

/* ---- Tokens -------------------------------------------------------------------------------- */

typedef struct parser {
    sfit_scope *scope;
    const char *text, *at;
    int depth;
    sfit_status status;
    sfit_error *error;
    sfit_error cause;
} parser;

/* Reports `cause` as found at `where`. Returns a term, for the caller to go on with. */
static int32_t stop(parser *p, const char *where) {
    if (p->status == SFIT_OK) {
        p->status = SFIT_FAIL(p->error, SFIT_INVALID, "column %d: %s", (int)(where - p->text) + 1,
                              p->cause.message);
    }
    p->at = p->text + strlen(p->text);
    return 0;
}

#define REFUSE(p, where, ...) (sfit_error_set(&(p)->cause, __VA_ARGS__), stop((p), (where)))

/* Skips to the next token. */
static const char *peek(parser *p) {
    for (;;) {
        p->at += strspn(p->at, " \t\r\n");
        if (*p->at != '#') {
            return p->at;
        }
        p->at += strcspn(p->at, "\n");
    }
}

/* Of two signs that begin alike, the longer must be tried first. */
static bool accept(parser *p, const char *token) {
    const size_t length = strlen(token);
    const char *at = peek(p);
    if (strncmp(at, token, length) != 0 || (name_length(token) && name_length(at) != length)) {
        return false;
    }
    p->at += length;
    return true;
}

static const char *hint_for(const char *at) {
    if ((unsigned char)*at >= 0x80) {
        return "; equations are plain ASCII, with - for minus and * for times";
    }
    switch (*at) {
    case '^':
        return "; a power is written **";
    case '&':
    case '|':
    case '!':
    case '~':
        return "; write and, or, not";
    case '=':
        return "; a comparison is written ==";
    case ';':
        return "; give each assignment a line of its own";
    case '.':
        return "; call a function by its bare name, as in exp(x)";
    default:
        return "";
    }
}

static int32_t unexpected(parser *p, const char *wanted) {
    const char *at = peek(p);
    if (*at == '\0') {
        return REFUSE(p, at, "expected %s, but the text ends", wanted);
    }
    size_t length = strspn(at, NAME_CHARACTERS);
    length += length == 0;
    while (((unsigned char)at[length] & 0xC0U) == 0x80) {
        length++;
    }
    return REFUSE(p, at, "expected %s, not \"%.*s\"%s", wanted, (int)sfit_min((int64_t)length, 40),
                  at, hint_for(at));
}

static void expect(parser *p, const char *token, const char *wanted) {
    if (!accept(p, token)) {
        (void)unexpected(p, wanted);
    }
}

/* Returns false if no name comes next. */
static bool read_name(parser *p, sfit_name *name) {
    const char *at = peek(p);
    const size_t length = name_length(at);
    if (length > SFIT_MOST_NAME_BYTES) {
        (void)REFUSE(p, at, "a name may have at most %d characters", SFIT_MOST_NAME_BYTES);
        return false;
    }
    (void)snprintf(name->text, sizeof name->text, "%.*s", (int)length, at);
    const bool found = length > 0 && !is_keyword(name->text);
    p->at += found ? length : 0;
    return found;
}

/* strtod would take the decimal point from the locale, so it is given the digits without one. */
static int32_t number(parser *p) {
    enum {
        MOST_DIGITS = 80,
        MOST_EXPONENT = 9999
    };
    const char *start = p->at;
    const size_t whole = strspn(start, DIGITS);
    const char *fraction = start + whole + (start[whole] == '.');
    const size_t decimals = strspn(fraction, DIGITS);
    p->at = fraction + decimals;
    long exponent = 0;
    if ((*p->at == 'e' || *p->at == 'E') &&
        is_digit(p->at[1 + (p->at[1] == '+' || p->at[1] == '-')])) {
        char *end = NULL;
        exponent =
            (long)sfit_max(sfit_min(strtol(p->at + 1, &end, 10), MOST_EXPONENT), -MOST_EXPONENT);
        p->at = end;
    }
    if (whole + decimals > MOST_DIGITS) {
        return REFUSE(p, start, "a number may have at most %d digits", MOST_DIGITS);
    }
    char digits[MOST_DIGITS + 24];
    (void)snprintf(digits, sizeof digits, "%.*s%.*se%ld", (int)whole, start, (int)decimals,
                   fraction, exponent - (long)decimals);
    const double value = strtod(digits, NULL);
    if (value > (double)FLT_MAX) {
        return REFUSE(p, start, "this number is too large for a float; infinity is written inf");
    }
    return sfit_constant(&p->scope->terms, value);
}

/* ---- Expressions --------------------------------------------------------------------------- */

static int32_t checked(parser *p, const char *where, int32_t term) {
    const sfit_terms *terms = &p->scope->terms;
    if (terms->full) {
        return REFUSE(p, where, "the equations are too large; split them between two layers");
    }
    if (sfit_is_constant(terms, term) && isnan(terms->at[term].value)) {
        return REFUSE(p, where, "for these constants the result is not a number");
    }
    return term;
}

/* `where` is the operator. */
static int32_t combine(parser *p, const char *where, int32_t kind, int32_t a, int32_t b) {
    sfit_terms *terms = &p->scope->terms;
    if ((kind == SFIT_DIVIDE_OF || kind == SFIT_MODULO_OF) && sfit_is_number(terms, b, 0)) {
        return REFUSE(p, where, "this divides by 0");
    }
    return checked(p, where, sfit_binary(terms, kind, a, b));
}

static int32_t truth_of(parser *p, int32_t kind, int32_t term) {
    return combine(p, p->at, kind, term, sfit_constant(&p->scope->terms, 0));
}

typedef int32_t level(parser *p);

/* Every way in which the parser can reach itself again comes through here. */
static int32_t nested(parser *p, level *parse) {
    if (p->depth == SFIT_MOST_DEPTH) {
        return REFUSE(p, p->at, "this is nested more than %d deep; give a part a line of its own",
                      SFIT_MOST_DEPTH);
    }
    p->depth++;
    const int32_t term = parse(p);
    p->depth--;
    return term;
}

static level expression, signed_factor;

static int32_t call(parser *p, const char *where, const char *name) {
    int32_t arguments[SFIT_MOST_ARGUMENTS + 1] = {0};
    int32_t count = 0;
    while (*peek(p) != ')') {
        arguments[sfit_min(count++, SFIT_MOST_ARGUMENTS)] = nested(p, expression);
        if (!accept(p, ",")) {
            break;
        }
    }
    expect(p, ")", "\",\" or \")\"");
    int32_t result = 0;
    if (sfit_call_function(&p->scope->terms, name, arguments, count, &result, &p->cause) !=
        SFIT_OK) {
        return stop(p, where);
    }
    return checked(p, where, result);
}

static int32_t variable(parser *p, const char *where, const char *name) {
    const sfit_name *known = sfit_scope_find(p->scope, name);
    if (known) {
        return known->term;
    }
    if (sfit_is_function(name)) {
        return REFUSE(p, where, "\"%s\" is a function; give it its arguments in brackets", name);
    }
    if (*peek(p) == '.') {
        return REFUSE(p, where, "a name has no dot in it; leave out \"%s.\"", name);
    }
    sfit_suggestion nearest = {.wanted = name};
    for (int32_t at = p->scope->count - 1; at >= 0 && strlen(name) > 2; at--) {
        sfit_suggestion_offer(&nearest, p->scope->names[at].text);
    }
    return REFUSE(p, where, "\"%s\" is no input, state or parameter, and no earlier line sets it%s",
                  name, sfit_suggestion_ask(&nearest, "").text);
}

static int32_t atom(parser *p) {
    const char *where = peek(p);
    if (is_digit(where[*where == '.'])) {
        return number(p);
    }
    if (accept(p, "(")) {
        const int32_t term = nested(p, expression);
        expect(p, ")", "an operator or \")\"");
        return term;
    }
    if (accept(p, "True") || accept(p, "False")) {
        return sfit_constant(&p->scope->terms, *where == 'T');
    }
    sfit_name name;
    if (!read_name(p, &name)) {
        return unexpected(p, "a number, a name or \"(\"");
    }
    return accept(p, "(") ? call(p, where, name.text) : variable(p, where, name.text);
}

static int32_t signed_factor(parser *p) {
    if (accept(p, "-")) {
        return combine(p, p->at, SFIT_NEGATE_OF, nested(p, signed_factor), SFIT_NO_TERM);
    }
    if (accept(p, "+")) {
        return nested(p, signed_factor);
    }
    const int32_t base = atom(p);
    const char *where = peek(p);
    return accept(p, "**") ? combine(p, where, SFIT_POWER_OF, base, nested(p, signed_factor))
                           : base;
}

static int32_t product(parser *p) {
    for (int32_t left = signed_factor(p);;) {
        const char *where = peek(p);
        if (accept(p, "*")) {
            left = combine(p, where, SFIT_MULTIPLY_OF, left, signed_factor(p));
        } else if (accept(p, "//")) {
            left = combine(p, where, SFIT_DIVIDE_OF, left, signed_factor(p));
            left = combine(p, where, SFIT_FLOOR_OF, left, SFIT_NO_TERM);
        } else if (accept(p, "/")) {
            left = combine(p, where, SFIT_DIVIDE_OF, left, signed_factor(p));
        } else if (accept(p, "%")) {
            left = combine(p, where, SFIT_MODULO_OF, left, signed_factor(p));
        } else {
            return left;
        }
    }
}

static int32_t sum(parser *p) {
    for (int32_t left = product(p);;) {
        const char *where = peek(p);
        if (!accept(p, "+") && !accept(p, "-")) {
            return left;
        }
        left = combine(p, where, *where == '+' ? SFIT_ADD_OF : SFIT_SUBTRACT_OF, left, product(p));
    }
}

typedef struct operator_sign {
    const char *sign;
    int32_t kind;
    bool swaps;
} operator_sign;

/* The list ends with a NULL sign. Returns NULL if none comes next. */
static const operator_sign *accept_any(parser *p, const operator_sign *signs) {
    while (signs->sign && !accept(p, signs->sign)) {
        signs++;
    }
    return signs->sign ? signs : NULL;
}

/* a < b < c is a < b and b < c. */
static int32_t comparison(parser *p) {
    static const operator_sign SIGNS[] = {{"<=", SFIT_AT_MOST_OF, false},
                                          {">=", SFIT_AT_MOST_OF, true},
                                          {"<", SFIT_LESS_OF, false},
                                          {">", SFIT_LESS_OF, true},
                                          {"==", SFIT_EQUAL_OF, false},
                                          {"!=", SFIT_UNEQUAL_OF, false},
                                          {NULL, 0, false}};
    int32_t left = sum(p);
    int32_t all = SFIT_NO_TERM;
    for (const operator_sign *sign = accept_any(p, SIGNS); sign; sign = accept_any(p, SIGNS)) {
        const int32_t right = sum(p);
        const int32_t holds =
            combine(p, p->at, sign->kind, sign->swaps ? right : left, sign->swaps ? left : right);
        all = all == SFIT_NO_TERM ? holds : combine(p, p->at, SFIT_MULTIPLY_OF, all, holds);
        left = right;
    }
    return all == SFIT_NO_TERM ? left : all;
}

static int32_t negation(parser *p) {
    return accept(p, "not") ? truth_of(p, SFIT_EQUAL_OF, nested(p, negation)) : comparison(p);
}

static int32_t logic(parser *p, const char *word, int32_t kind, level *operand) {
    int32_t left = operand(p);
    while (accept(p, word)) {
        left = truth_of(p, SFIT_UNEQUAL_OF, left);
        const int32_t right = truth_of(p, SFIT_UNEQUAL_OF, operand(p));
        left = combine(p, p->at, kind, left, right);
    }
    return left;
}

static int32_t conjunction(parser *p) {
    return logic(p, "and", SFIT_MULTIPLY_OF, negation);
}

static int32_t expression(parser *p) {
    const int32_t value = logic(p, "or", SFIT_MAX_OF, conjunction);
    if (!accept(p, "if")) {
        return value;
    }
    const int32_t condition = logic(p, "or", SFIT_MAX_OF, conjunction);
    expect(p, "else", "\"else\"");
    const int32_t otherwise = nested(p, expression);
    return checked(p, p->at,
                   sfit_ternary(&p->scope->terms, SFIT_WHERE_OF, condition, value, otherwise));
}

static int32_t rest_of_text(parser *p) {
    const int32_t term = expression(p);
    return *peek(p) == '\0' ? checked(p, p->at, term) : unexpected(p, "an operator");
}

static void begin(parser *p, sfit_scope *scope, const char *text, sfit_error *error) {
    *p = (parser){.scope = scope, .text = text, .at = text, .error = error};
    if (strlen(text) > SFIT_MOST_LINE_BYTES) {
        (void)REFUSE(p, text + SFIT_MOST_LINE_BYTES,
                     "a line may have at most %d bytes; give a part a line of its own",
                     SFIT_MOST_LINE_BYTES);
    }
}

sfit_status sfit_parse_expression(sfit_scope *scope, const char *text, int32_t *term,
                                  sfit_error *error) {
    parser p;
    begin(&p, scope, text, error);
    *term = rest_of_text(&p);
    return p.status;
}

sfit_status sfit_parse_line(sfit_scope *scope, const char *text, sfit_error *error) {
    static const operator_sign SIGNS[] = {
        {"=", SFIT_COPY_OF, false},      {"+=", SFIT_ADD_OF, false},
        {"-=", SFIT_SUBTRACT_OF, false}, {"*=", SFIT_MULTIPLY_OF, false},
        {"/=", SFIT_DIVIDE_OF, false},   {NULL, 0, false}};
    parser p;
    begin(&p, scope, text, error);
    const char *where = peek(&p);
    if (*where == '\0') {
        return p.status;
    }
    sfit_name name;
    const operator_sign *sign = read_name(&p, &name) ? accept_any(&p, SIGNS) : NULL;
    if (!sign || *p.at == '=') {
        (void)REFUSE(&p, where, "a line must set a name, as in \"v = 0.9 * v + x\"");
        return p.status;
    }
    const int32_t old = sign->kind == SFIT_COPY_OF ? 0 : variable(&p, where, name.text);
    int32_t term = rest_of_text(&p);
    term = sign->kind == SFIT_COPY_OF ? term : combine(&p, where, sign->kind, old, term);
    SFIT_TRY(p.status);
    sfit_name *known = sfit_scope_find(scope, name.text);
    if (!known) {
        return sfit_scope_declare(scope, name.text, term, error);
    }
    known->term = term;
    return SFIT_OK;
}
