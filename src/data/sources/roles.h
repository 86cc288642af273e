/* What the name of a folder, a file or an array says of the part that it belongs to. */
#ifndef SFIT_DATA_SOURCES_ROLES_H
#define SFIT_DATA_SOURCES_ROLES_H

#include <stdbool.h>

typedef enum sfit_role {
    SFIT_ROLE_NONE,
    SFIT_ROLE_TRAIN,
    SFIT_ROLE_VALIDATION,
    SFIT_ROLE_TEST, /* validates if nothing else does */
    SFIT_PART_ROLES
} sfit_role;

typedef struct sfit_named {
    sfit_role role; /* NONE too if the name has two */
    bool has_two;
    char rest[64]; /* the letters of its other words, in lower case */
    bool is_plain; /* those are such as "set" and "images": not so in "bullet_train" */
} sfit_named;

/* Words end at anything but a letter, and before a capital that follows a small letter. */
sfit_named sfit_read_name(const char *name);

/* Whether `text` is one of `words`, which have a space before and after each. */
bool sfit_is_among(const char *text, const char *words);

#endif
