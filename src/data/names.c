#include "data/names.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/hooks.h"
#include "data/file.h"

void *sfit_make_room(const sfit_hooks *hooks, void *array, size_t *capacity, size_t needed,
                     size_t item_size) {
    if (needed <= *capacity) {
        return array;
    }
    const size_t larger = needed + needed / 2;
    void *grown = sfit_resize(hooks, array, larger, item_size);
    if (grown) {
        *capacity = larger;
    }
    return grown;
}

static void *without_spare_room(const sfit_hooks *hooks, void *array, size_t *capacity,
                                size_t count, size_t item_size) {
    void *shrunk = sfit_resize(hooks, array, count, item_size);
    if (!shrunk) {
        return array;
    }
    *capacity = count;
    return shrunk;
}

sfit_status sfit_names_add(const sfit_hooks *hooks, sfit_names *names, const char *name,
                           sfit_error *error) {
    const size_t size = strlen(name) + 1;
    if (names->letter_count > UINT32_MAX) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED, "one folder has more than 4 GiB of names");
    }
    char *letters = sfit_make_room(hooks, names->letters, &names->letter_capacity,
                                   names->letter_count + size, 1);
    if (!letters) {
        return SFIT_FAIL_MEMORY(error);
    }
    names->letters = letters;
    uint32_t *offsets =
        sfit_make_room(hooks, names->offsets, &names->capacity, names->count + 1, sizeof *offsets);
    if (!offsets) {
        return SFIT_FAIL_MEMORY(error);
    }
    names->offsets = offsets;
    memcpy(letters + names->letter_count, name, size);
    offsets[names->count++] = (uint32_t)names->letter_count;
    names->letter_count += size;
    return SFIT_OK;
}

static int in_byte_order(const void *a, const void *b, void *letters) {
    return strcmp((char *)letters + *(const uint32_t *)a, (char *)letters + *(const uint32_t *)b);
}

/* Puts them in byte order, and gives back the spare room. */
static void sort_names(const sfit_hooks *hooks, sfit_names *names) {
    if (names->count == 0) {
        return;
    }
    names->letters =
        without_spare_room(hooks, names->letters, &names->letter_capacity, names->letter_count, 1);
    names->offsets = without_spare_room(hooks, names->offsets, &names->capacity, names->count,
                                        sizeof *names->offsets);
    qsort_r(names->offsets, names->count, sizeof *names->offsets, in_byte_order, names->letters);
}

size_t sfit_names_find(const sfit_names *names, const char *name, size_t hint) {
    for (size_t i = 0; i < names->count; i++) {
        const size_t index = (hint + i) % names->count;
        if (strcmp(sfit_name_at(names, index), name) == 0) {
            return index;
        }
    }
    return names->count;
}

/* The offsets count twice: sorting borrows as much again, and the allocator may keep it. */
uint64_t sfit_names_bytes(const sfit_names *names) {
    return names->letter_capacity + 2 * names->capacity * sizeof *names->offsets;
}

void sfit_names_crc(const sfit_names *names, uint32_t *crc) {
    for (size_t i = 0; i < names->count; i++) {
        sfit_crc_add(crc, sfit_name_at(names, i), strlen(sfit_name_at(names, i)) + 1);
    }
}

void sfit_names_free(sfit_names *names) {
    sfit_release(names->letters);
    sfit_release(names->offsets);
    *names = (sfit_names){0};
}

/* Beside dot files, what archivers and file systems leave behind. */
static bool is_hidden(const char *name) {
    return name[0] == '.' || strcmp(name, "__MACOSX") == 0 || strcmp(name, "lost+found") == 0;
}

static sfit_status add_entry(const sfit_hooks *hooks, const char *folder,
                             const struct dirent *entry, sfit_listing *listing, sfit_error *error) {
    unsigned type = entry->d_type;
    if (type == DT_LNK || type == DT_UNKNOWN) {
        sfit_path path;
        struct stat about;
        SFIT_TRY(sfit_path_join(folder, entry->d_name, &path, error));
        if (stat(path.text, &about) != 0) {
            return sfit_fail_errno(type == DT_LNK ? "follow the link" : "open", path.text, error);
        }
        type = IFTODT(about.st_mode);
    }
    if (type != DT_REG && type != DT_DIR) {
        return SFIT_OK;
    }
    return sfit_names_add(hooks, type == DT_DIR ? &listing->folders : &listing->files,
                          entry->d_name, error);
}

static sfit_status add_entries(const sfit_hooks *hooks, const char *path, DIR *folder,
                               sfit_listing *listing, sfit_error *error) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry) {
            return errno ? sfit_fail_errno("list", path, error) : SFIT_OK;
        }
        if (!is_hidden(entry->d_name)) {
            SFIT_TRY(add_entry(hooks, path, entry, listing, error));
        }
    }
}

sfit_status sfit_list_folder(const sfit_hooks *hooks, const char *path, sfit_listing *listing,
                             sfit_error *error) {
    *listing = (sfit_listing){0};
    DIR *folder = opendir(path);
    if (!folder) {
        return sfit_fail_errno("list", path, error);
    }
    const sfit_status status = add_entries(hooks, path, folder, listing, error);
    closedir(folder);
    sort_names(hooks, &listing->files);
    sort_names(hooks, &listing->folders);
    return status;
}

void sfit_listing_free(sfit_listing *listing) {
    sfit_names_free(&listing->files);
    sfit_names_free(&listing->folders);
}
