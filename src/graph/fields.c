#include "graph/fields.h"

#include "base/error.h"
#include "base/suggestion.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static int append_json(const char *bytes, size_t size, void *destination) {
    enum {
        SHOWN = 80
    };
    char *text = ((sfit_phrase *)destination)->text;
    const size_t used = strlen(text);
    (void)snprintf(text + used, SHOWN + 1 - used, "%.*s", (int)size, bytes);
    return 0;
}

sfit_phrase sfit_json_show(const json_t *value) {
    sfit_phrase shown = {""};
    (void)json_dump_callback(value, append_json, &shown, JSON_ENCODE_ANY | JSON_REAL_PRECISION(12));
    return shown;
}

static sfit_phrase list_names(const char *const *names, size_t count) {
    sfit_phrase list = {""};
    for (size_t i = 0; i < count; i++) {
        const size_t used = strlen(list.text);
        (void)snprintf(list.text + used, sizeof list.text - used, "%s%s", i ? ", " : "", names[i]);
    }
    return list;
}

static sfit_question suggest(const char *wanted, const char *const *names, size_t count) {
    sfit_suggestion nearest = {.wanted = wanted};
    for (size_t i = 0; i < count; i++) {
        sfit_suggestion_offer(&nearest, names[i]);
    }
    return sfit_suggestion_ask(&nearest, ".");
}

/* Returns where to write the message: nowhere, if there is one already. */
static sfit_error *fail(sfit_fields *fields, sfit_status status) {
    if (fields->status != SFIT_OK) {
        return NULL;
    }
    fields->status = status;
    return fields->error;
}

static bool is_known(const sfit_fields *fields, const char *key) {
    for (size_t i = 0; i < fields->known_count; i++) {
        if (strcmp(fields->known[i], key) == 0) {
            return true;
        }
    }
    return false;
}

sfit_fields sfit_fields_of(json_t *object, sfit_error *error) {
    sfit_fields fields = {.object = object, .error = error};
    if (object && !json_is_object(object)) {
        sfit_error_set(fail(&fields, SFIT_INVALID), "must be an object in braces, not %s",
                       sfit_json_show(object).text);
    }
    return fields;
}

sfit_status sfit_fields_finish(sfit_fields *fields) {
    if (fields->status == SFIT_UNSUPPORTED) {
        return fields->status; /* the other keys may belong to what is unsupported */
    }
    for (void *entry = json_object_iter(fields->object); entry;
         entry = json_object_iter_next(fields->object, entry)) {
        const char *key = json_object_iter_key(entry);
        if (!is_known(fields, key)) {
            return SFIT_FAIL(fields->error, SFIT_INVALID,
                             "unknown key \"%.100s\"%s The keys are %s", key,
                             suggest(key, fields->known, fields->known_count).text,
                             list_names(fields->known, fields->known_count).text);
        }
    }
    return fields->status;
}

json_t *sfit_field(sfit_fields *fields, const char *key) {
    if (!is_known(fields, key) && fields->known_count < SFIT_MAX_KEYS) {
        fields->known[fields->known_count++] = key;
    }
    return json_object_get(fields->object, key);
}

void sfit_field_require(sfit_fields *fields, const char *key) {
    if (!sfit_field(fields, key)) {
        sfit_error_set(fail(fields, SFIT_INVALID), "the key \"%s\" is missing", key);
    }
}

void sfit_field_reject(sfit_fields *fields, const char *key, const char *expected) {
    sfit_error_set(fail(fields, SFIT_INVALID), "\"%s\" must be %s, not %s", key, expected,
                   sfit_json_show(sfit_field(fields, key)).text);
}

void sfit_field_unsupported(sfit_fields *fields, const char *key) {
    sfit_error_set(fail(fields, SFIT_UNSUPPORTED), "\"%s\": %s is not supported by this version",
                   key, sfit_json_show(sfit_field(fields, key)).text);
}

static bool prints_as(const json_t *value, const char *text) {
    int32_t whole = 0;
    if (!sfit_json_int(value, INT32_MIN, INT32_MAX, &whole)) {
        return strcmp(sfit_json_show(value).text, text) == 0;
    }
    char digits[16];
    (void)snprintf(digits, sizeof digits, "%d", whole);
    return strcmp(digits, text) == 0;
}

void sfit_field_fixed(sfit_fields *fields, const char *key, const char *only_value) {
    const json_t *value = sfit_field(fields, key);
    const bool is_pair = json_array_size(value) == 2 &&
                         prints_as(json_array_get(value, 0), only_value) &&
                         prints_as(json_array_get(value, 1), only_value);
    if (value && !is_pair && !prints_as(value, only_value)) {
        sfit_error_set(fail(fields, SFIT_UNSUPPORTED),
                       "\"%s\": %s is not supported by this version, only %s", key,
                       sfit_json_show(value).text, only_value);
    }
}

bool sfit_field_bool(sfit_fields *fields, const char *key, bool fallback) {
    const json_t *value = sfit_field(fields, key);
    if (json_is_boolean(value)) {
        return json_is_true(value);
    }
    if (value) {
        sfit_field_reject(fields, key, "true or false");
    }
    return fallback;
}

bool sfit_json_number(const json_t *value, sfit_bounds range, double *number) {
    const double x = json_number_value(value);
    if (!json_is_number(value) || x < range.low || x > range.high ||
        (range.excludes_low && x == range.low) || (range.excludes_high && x == range.high)) {
        return false;
    }
    *number = x;
    return true;
}

bool sfit_json_int(const json_t *value, int32_t low, int32_t high, int32_t *number) {
    double x = 0;
    if (!sfit_json_number(value, (sfit_bounds){.low = low, .high = high}, &x) || x != floor(x)) {
        return false;
    }
    *number = (int32_t)x;
    return true;
}

double sfit_field_number(sfit_fields *fields, const char *key, sfit_bounds range, double fallback) {
    const json_t *value = sfit_field(fields, key);
    if (value && !sfit_json_number(value, range, &fallback)) {
        sfit_field_reject(fields, key, range.words);
    }
    return fallback;
}

int32_t sfit_field_int(sfit_fields *fields, const char *key, int32_t low, int32_t high,
                       int32_t fallback) {
    const json_t *value = sfit_field(fields, key);
    if (value && !sfit_json_int(value, low, high, &fallback)) {
        char expected[64];
        (void)snprintf(expected, sizeof expected, "a whole number from %d to %d", low, high);
        sfit_field_reject(fields, key, expected);
    }
    return fallback;
}

void sfit_field_pair(sfit_fields *fields, const char *key, int32_t low, int32_t pair[2]) {
    const json_t *value = sfit_field(fields, key);
    const size_t first = fields->one_axis;
    const bool listed = json_array_size(value) == 2 - first;
    for (size_t axis = first; value && axis < 2; axis++) {
        const json_t *element = listed ? json_array_get(value, axis - first) : value;
        if (!sfit_json_int(element, low, INT32_MAX, &pair[axis])) {
            char expected[80];
            (void)snprintf(expected, sizeof expected, "a whole number of at least %d%s", low,
                           first ? "" : ", or a [height, width] of them");
            sfit_field_reject(fields, key, expected);
        }
    }
}

void sfit_field_numbers(sfit_fields *fields, const char *key, sfit_bounds range, double pair[2]) {
    const json_t *value = sfit_field(fields, key);
    for (size_t at = 0; value && at < 2; at++) {
        const json_t *element = json_array_size(value) == 2 ? json_array_get(value, at) : value;
        if (!sfit_json_number(element, range, &pair[at])) {
            char expected[96];
            (void)snprintf(expected, sizeof expected, "%s, or a pair of them", range.words);
            sfit_field_reject(fields, key, expected);
        }
    }
}

/* So that "MaxPool2d" is "max_pool2d". */
static bool same_word(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "_- ");
        b += strspn(b, "_- ");
        if (*a == '\0' || strncasecmp(a, b, 1) != 0) {
            return *a == '\0' && *b == '\0';
        }
    }
}

int sfit_field_choice(sfit_fields *fields, const char *key, const char *const *names) {
    const json_t *value = sfit_field(fields, key);
    return value ? sfit_json_choice(fields, key, value, names) : 0;
}

int sfit_json_choice(sfit_fields *fields, const char *key, const json_t *value,
                     const char *const *names) {
    const char *word = json_is_string(value) ? json_string_value(value) : "";
    int count = 0;
    for (; names[count]; count++) {
        if (same_word(word, names[count])) {
            return count;
        }
    }
    sfit_error_set(fail(fields, SFIT_INVALID), "unknown %s %s%s The choices are %s", key,
                   sfit_json_show(value).text, suggest(word, names, (size_t)count).text,
                   list_names(names, (size_t)count).text);
    return 0;
}

static bool are_objects_alike(const json_t *a, const json_t *b) {
    bool alike = json_object_size(a) == json_object_size(b);
    for (void *entry = json_object_iter((json_t *)a); entry && alike;
         entry = json_object_iter_next((json_t *)a, entry)) {
        alike = sfit_json_alike(json_object_iter_value(entry),
                                json_object_get(b, json_object_iter_key(entry)));
    }
    return alike;
}

bool sfit_json_alike(const json_t *a, const json_t *b) {
    if (json_is_array(a) || json_is_array(b)) {
        const size_t count = json_array_size(json_is_array(a) ? a : b);
        bool alike = count > 0 && (!json_is_array(b) || json_array_size(b) == count);
        for (size_t i = 0; i < count && alike; i++) {
            alike = sfit_json_alike(json_is_array(a) ? json_array_get(a, i) : a,
                                    json_is_array(b) ? json_array_get(b, i) : b);
        }
        return alike;
    }
    if (json_is_object(a) && json_is_object(b)) {
        return are_objects_alike(a, b);
    }
    if (json_is_number(a) && json_is_number(b)) {
        return json_number_value(a) == json_number_value(b);
    }
    return json_equal(a, b);
}
