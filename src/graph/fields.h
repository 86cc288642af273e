/* Reading the keys of one JSON object.
 *
 * A reader asks for every key that it knows and then calls sfit_fields_finish. The first failure
 * is kept, and a getter that fails returns its fallback, so asking needs no error handling. The
 * keys that were asked for are the known ones: there is no second list to keep in step. */
#ifndef SFIT_GRAPH_FIELDS_H
#define SFIT_GRAPH_FIELDS_H

#include "spikefit.h"

#include <float.h>
#include <jansson.h>

#define SFIT_MAX_KEYS 24

/* Start from sfit_fields_of. */
typedef struct sfit_fields {
    json_t *object; /* NULL: an absent object, in which every key has its default */
    sfit_error *error;
    sfit_status status;
    const char *known[SFIT_MAX_KEYS];
    size_t known_count;
    bool one_axis; /* of a 1-D layer: where a 2-D one takes a pair, it takes the second alone */
} sfit_fields;

typedef struct sfit_bounds {
    double low, high;
    bool excludes_low, excludes_high;
    const char *words;
} sfit_bounds;

/* Every number must survive as a float. */
#define SFIT_ANY_NUMBER ((sfit_bounds){-FLT_MAX, FLT_MAX, false, false, "a number"})
#define SFIT_NOT_NEGATIVE ((sfit_bounds){0, FLT_MAX, false, false, "a number of at least 0"})
#define SFIT_POSITIVE ((sfit_bounds){FLT_MIN, FLT_MAX, false, false, "a number above 0"})
#define SFIT_ZERO_TO_ONE ((sfit_bounds){0, 1, false, false, "a number from 0 to 1"})
#define SFIT_BELOW_ONE ((sfit_bounds){0, 1, false, true, "a number of at least 0 and below 1"})

sfit_fields sfit_fields_of(json_t *object, sfit_error *error);
/* An unknown key is reported before any other failure, which it has probably caused. */
sfit_status sfit_fields_finish(sfit_fields *fields);

/* NULL if the key is absent. */
json_t *sfit_field(sfit_fields *fields, const char *key);
void sfit_field_require(sfit_fields *fields, const char *key);
/* Fails with `"<key>" must be <expected>, not <its value>`. */
void sfit_field_reject(sfit_fields *fields, const char *key, const char *expected);
/* For a valid value that this version cannot run. */
void sfit_field_unsupported(sfit_fields *fields, const char *key);
/* For an argument of which this version runs only the default, given as JSON. */
void sfit_field_fixed(sfit_fields *fields, const char *key, const char *only_value);

bool sfit_field_bool(sfit_fields *fields, const char *key, bool fallback);
double sfit_field_number(sfit_fields *fields, const char *key, sfit_bounds range, double fallback);
int32_t sfit_field_int(sfit_fields *fields, const char *key, int32_t low, int32_t high,
                       int32_t fallback);
/* A number or a pair of them. `pair` holds the fallback. */
void sfit_field_pair(sfit_fields *fields, const char *key, int32_t low, int32_t pair[2]);
void sfit_field_numbers(sfit_fields *fields, const char *key, sfit_bounds range, double pair[2]);

/* The index of the value among the NULL-terminated `names`, whatever its letter case and
 * underscores; the first is the default. */
int sfit_field_choice(sfit_fields *fields, const char *key, const char *const *names);
/* The same for `value`, which is an element of the key's list. */
int sfit_json_choice(sfit_fields *fields, const char *key, const json_t *value,
                     const char *const *names);

/* For the elements of lists. These return whether `value` is of the kind, and 64.0 is whole. */
bool sfit_json_number(const json_t *value, sfit_bounds range, double *number);
bool sfit_json_int(const json_t *value, int32_t low, int32_t high, int32_t *number);
/* Equal, but that 64.0 is 64 and [3, 3] is 3. Either may be NULL, which is like nothing. */
bool sfit_json_alike(const json_t *a, const json_t *b);

typedef struct sfit_phrase {
    char text[700];
} sfit_phrase;

/* The beginning of a value, for a message. */
sfit_phrase sfit_json_show(const json_t *value);

#endif
