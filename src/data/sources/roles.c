#include "data/sources/roles.h"

#include <stdio.h>
#include <string.h>

static const char *const role_words[SFIT_PART_ROLES] = {
    [SFIT_ROLE_TRAIN] = " train training ",
    [SFIT_ROLE_VALIDATION] = " val valid validation dev eval evaluation ",
    [SFIT_ROLE_TEST] = " test testing ",
};

static const char *const plain_words =
    " set data dataset split part images image imgs img frames files samples folder dir ";

typedef struct word {
    char text[32]; /* a longer one is cut short */
} word;

bool sfit_is_among(const char *text, const char *words) {
    const size_t length = strlen(text);
    for (const char *at = length ? strstr(words, text) : NULL; at; at = strstr(at + 1, text)) {
        if (at > words && at[-1] == ' ' && at[length] == ' ') {
            return true;
        }
    }
    return false;
}

static bool is_capital(char letter) {
    return letter >= 'A' && letter <= 'Z';
}

/* Whatever the locale, and with every letter of other alphabets. */
static bool is_small(char letter) {
    return (letter >= 'a' && letter <= 'z') || (unsigned char)letter > 127;
}

static bool take_word(const char **text, word *found) {
    while (**text && !is_capital(**text) && !is_small(**text)) {
        ++*text;
    }
    *found = (word){""};
    size_t length = 0;
    for (bool is_late = false; is_small(**text) || (is_capital(**text) && !is_late); ++*text) {
        is_late = is_small(**text);
        if (length < sizeof found->text - 1) {
            found->text[length++] = (char)(is_late ? **text : **text - 'A' + 'a');
        }
    }
    return length > 0;
}

/* Leaves in `next` what follows the role in a word such as "testset". */
static sfit_role take_role(word *next) {
    for (size_t length = strlen(next->text); length > 0; length--) {
        word start = *next;
        start.text[length] = '\0';
        const char *end = next->text + length;
        for (int role = SFIT_ROLE_TRAIN; role < SFIT_PART_ROLES; role++) {
            if (sfit_is_among(start.text, role_words[role]) &&
                (!*end || sfit_is_among(end, plain_words))) {
                memmove(next->text, end, strlen(end) + 1);
                return (sfit_role)role;
            }
        }
    }
    return SFIT_ROLE_NONE;
}

sfit_named sfit_read_name(const char *name) {
    sfit_named named = {.is_plain = true};
    word next;
    while (take_word(&name, &next)) {
        const sfit_role role = take_role(&next);
        if (role != SFIT_ROLE_NONE) {
            named.has_two |= named.role != SFIT_ROLE_NONE && named.role != role;
            named.role = role;
        }
        const size_t used = strlen(named.rest);
        snprintf(named.rest + used, sizeof named.rest - used, "%s", next.text);
        named.is_plain &= !next.text[0] || sfit_is_among(next.text, plain_words);
    }
    named.role = named.has_two ? SFIT_ROLE_NONE : named.role;
    return named;
}
