/* The named tensors of a weights file of any format, or of a set of shards. Their values stay on
 * disk until they are asked for. Every message names the file. */
#ifndef SFIT_WEIGHTS_WEIGHTS_H
#define SFIT_WEIGHTS_WEIGHTS_H

#include "data/stored.h"

#define SFIT_WEIGHTS_MAX_TENSORS 65536
#define SFIT_WEIGHTS_MAX_SHARDS 512

/* The bytes that one or more of torch.save's tensors are views of. */
typedef struct sfit_torch_storage {
    char key[32];
    uint64_t item_bytes, offset, bytes;
    uint32_t crc; /* 0 if there is none, or it has been verified */
} sfit_torch_storage;

typedef struct sfit_weight {
    sfit_stored_tensor stored; /* nested dicts show as dots in its name */
    const sfit_file *file;
    sfit_torch_storage *storage;           /* NULL: its elements lie in order */
    int64_t strides[SFIT_STORED_MAX_RANK]; /* with a storage; in elements */
} sfit_weight;

/* One file. */
typedef struct sfit_shard {
    struct sfit_shard *next;
    sfit_safetensors *safetensors; /* or else these: */
    char *path;
    sfit_file file;
    sfit_torch_storage *storages;
} sfit_shard;

/* Start from `hooks` and zeros, and close it whatever happens. */
typedef struct sfit_weights {
    const sfit_hooks *hooks;
    sfit_weight *tensors;
    size_t count, capacity;
    sfit_shard *shards;
} sfit_weights;

/* `path` is a file, an index of shards, or a folder that holds either. */
sfit_status sfit_weights_open(sfit_weights *weights, const char *path, sfit_error *error);
void sfit_weights_close(sfit_weights *weights);

/* NULL if there is none. */
const char *sfit_weights_metadata(const sfit_weights *weights, const char *key);

/* Tests the checksum of the tensor's bytes, if the format has one. */
sfit_status sfit_weight_verify(const sfit_weight *weight, sfit_error *error);
/* Elements [first, first + count) in PyTorch's order, as fp32. Allocates nothing. */
sfit_status sfit_weight_read(const sfit_weight *weight, uint64_t first, size_t count, float *values,
                             sfit_error *error);

/* ---- For the formats' readers --------------------------------------------------------------- */

/* Copies the name. SFIT_INVALID has the reason alone as its message, here and below. */
sfit_status sfit_weights_add(sfit_weights *weights, sfit_weight weight, sfit_error *error);

/* Whether a file that begins so is one of torch.save's. */
#define SFIT_TORCH_MAGIC_BYTES 16
bool sfit_is_torch_file(const uint8_t start[SFIT_TORCH_MAGIC_BYTES]);
/* Adds the tensors of the shard's open `file`. */
sfit_status sfit_torch_file_read(sfit_weights *weights, sfit_shard *shard, sfit_error *error);

#endif
