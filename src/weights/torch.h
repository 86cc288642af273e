/* What the parts of the reader of torch.save's files share. The file is a pickle, in which
 * each tensor refers to a storage, and the storages' bytes. */
#ifndef SFIT_WEIGHTS_TORCH_H
#define SFIT_WEIGHTS_TORCH_H

#include "weights/pickle.h"
#include "weights/weights.h"

typedef struct sfit_torch_file {
    sfit_weights *weights;
    sfit_shard *shard; /* its storages are in the order of their keys */
    size_t storage_count;
    sfit_pickle pickle;
    sfit_pickled root;
} sfit_torch_file;

/* A reference is ("storage", type, key, device, elements) and, in the legacy format, a view. */
enum {
    SFIT_REFERENCE_TYPE = 1,
    SFIT_REFERENCE_KEY,
    SFIT_REFERENCE_VIEW = 5
};

/* ---- torch_storages.c ---------------------------------------------------------------------- */

/* Must come before the two below. */
void sfit_torch_sort_storages(const sfit_torch_file *file);
/* NULL if there is none. */
sfit_torch_storage *sfit_torch_storage_named(const sfit_torch_file *file, const char *key);
/* `*storage` is NULL if the text `key` names none. */
sfit_status sfit_torch_find_storage(const sfit_torch_file *file, sfit_pickled key,
                                    sfit_torch_storage **storage, sfit_error *error);

/* ---- torch_tensors.c ----------------------------------------------------------------------- */

/* Of a global such as torch.FloatStorage. An unknown one has 0 bytes. */
sfit_status sfit_torch_type(const sfit_pickle *pickle, sfit_pickled global, sfit_dtype *dtype,
                            uint64_t *bytes, sfit_error *error);

/* Adds every tensor that can be reached from the root. */
sfit_status sfit_torch_list_tensors(const sfit_torch_file *file, sfit_error *error);

#endif
