/* Finding the storages of a file from torch.save by their keys. */
#include "weights/torch.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static int by_key(const void *left, const void *right) {
    return strcmp(((const sfit_torch_storage *)left)->key,
                  ((const sfit_torch_storage *)right)->key);
}

void sfit_torch_sort_storages(const sfit_torch_file *file) {
    qsort(file->shard->storages, file->storage_count, sizeof *file->shard->storages, by_key);
}

sfit_torch_storage *sfit_torch_storage_named(const sfit_torch_file *file, const char *key) {
    sfit_torch_storage wanted;
    if (*key == '\0' || strlen(key) >= sizeof wanted.key) {
        return NULL;
    }
    memcpy(wanted.key, key, strlen(key) + 1);
    return bsearch(&wanted, file->shard->storages, file->storage_count, sizeof wanted, by_key);
}

sfit_status sfit_torch_find_storage(const sfit_torch_file *file, sfit_pickled key,
                                    sfit_torch_storage **storage, sfit_error *error) {
    sfit_torch_storage wanted;
    SFIT_TRY(sfit_pickle_text(&file->pickle, key, wanted.key, sizeof wanted.key, error));
    *storage = sfit_torch_storage_named(file, wanted.key);
    return SFIT_OK;
}
