/* A list of names packed end to end, so that a million take little more than their letters. */
#ifndef SFIT_DATA_NAMES_H
#define SFIT_DATA_NAMES_H

#include "base/hooks.h"

typedef struct sfit_names {
    char *letters;
    uint32_t *offsets;
    size_t count, letter_count;
    size_t capacity, letter_capacity;
} sfit_names;

static inline const char *sfit_name_at(const sfit_names *names, size_t index) {
    return names->letters + names->offsets[index];
}

sfit_status sfit_names_add(const sfit_hooks *hooks, sfit_names *names, const char *name,
                           sfit_error *error);
/* Returns `count` if it is not there. The search starts at `hint` and wraps round. */
size_t sfit_names_find(const sfit_names *names, const char *name, size_t hint);
uint64_t sfit_names_bytes(const sfit_names *names);
/* Carries a CRC-32 on over the names, in their order. */
void sfit_names_crc(const sfit_names *names, uint32_t *crc);
void sfit_names_free(sfit_names *names);

/* Returns `array` or a larger copy, with room for `needed` items; NULL, leaving it, on failure. */
void *sfit_make_room(const sfit_hooks *hooks, void *array, size_t *capacity, size_t needed,
                     size_t item_size);

/* What a folder holds, in byte order and with links followed. Hidden names are left out, and so
 * is anything that is neither a file nor a folder. */
typedef struct sfit_listing {
    sfit_names files, folders;
} sfit_listing;

/* The listing must be freed even if this fails. */
sfit_status sfit_list_folder(const sfit_hooks *hooks, const char *path, sfit_listing *listing,
                             sfit_error *error);
void sfit_listing_free(sfit_listing *listing);

#endif
