/* Reading and writing safetensors files without holding their data in memory. */
#ifndef SFIT_DATA_SAFETENSORS_H
#define SFIT_DATA_SAFETENSORS_H

#include "base/hooks.h"

#define SFIT_STORED_MAX_RANK 8
#define SFIT_SAFETENSORS_MAX_HEADER_BYTES (UINT64_C(32) << 20U)

typedef enum sfit_dtype {
    SFIT_DTYPE_F32,
    SFIT_DTYPE_F64,
    SFIT_DTYPE_F16,
    SFIT_DTYPE_BF16,
    SFIT_DTYPE_BOOL,
    SFIT_DTYPE_U8,
    SFIT_DTYPE_I8,
    SFIT_DTYPE_U16,
    SFIT_DTYPE_I16,
    SFIT_DTYPE_U32,
    SFIT_DTYPE_I32,
    SFIT_DTYPE_U64,
    SFIT_DTYPE_I64,
    SFIT_DTYPE_OTHER /* such as an 8-bit float: it may be in a file, but cannot be read */
} sfit_dtype;

typedef struct sfit_stored_shape {
    int32_t rank;
    int64_t dims[SFIT_STORED_MAX_RANK];
} sfit_stored_shape;

typedef struct sfit_shape_text {
    char text[SFIT_STORED_MAX_RANK * 22 + 3];
} sfit_shape_text;

sfit_stored_shape sfit_stored_shape_of(const sfit_shape *shape);
bool sfit_stored_shape_equal(const sfit_stored_shape *a, const sfit_stored_shape *b);
sfit_shape_text sfit_stored_shape_text(const sfit_stored_shape *shape); /* "[64, 3, 3, 3]" */

typedef struct sfit_stored_tensor {
    const char *name;
    sfit_dtype dtype;
    sfit_stored_shape shape;
    uint64_t elements, offset; /* set by the reader; `offset` counts from the start of the file */
} sfit_stored_tensor;

/* ---- Reading. Every message names the file. Threads may share a handle. -------------------- */

typedef struct sfit_safetensors sfit_safetensors;

/* Checks the header, and that the tensors fill the file exactly. A file that is missing or
 * malformed is SFIT_INVALID. */
sfit_status sfit_safetensors_open(const sfit_hooks *hooks, const char *path,
                                  sfit_safetensors **file, sfit_error *error);
void sfit_safetensors_close(sfit_safetensors *file);

/* In the order of their data; NULL past the last index. */
const sfit_stored_tensor *sfit_safetensors_tensor(const sfit_safetensors *file, size_t index);
/* These return NULL if there is none. */
const sfit_stored_tensor *sfit_safetensors_find(const sfit_safetensors *file, const char *name);
const char *sfit_safetensors_metadata(const sfit_safetensors *file, const char *key);

/* Elements [first, first + count), converted. Allocates nothing. */
sfit_status sfit_safetensors_read(const sfit_safetensors *file, const sfit_stored_tensor *tensor,
                                  uint64_t first, size_t count, float *values, sfit_error *error);

/* ---- Writing. `path` stays as it was until a commit succeeds. ------------------------------ */

typedef struct sfit_safetensors_writer sfit_safetensors_writer;

/* `metadata` is NULL, or key, value, key, value, ..., NULL, in UTF-8. Nothing is borrowed. */
sfit_status sfit_safetensors_begin(const sfit_hooks *hooks, const char *path,
                                   const sfit_stored_tensor *tensors, size_t count,
                                   const char *const *metadata, sfit_safetensors_writer **writer,
                                   sfit_error *error);
/* The tensors' data in the order listed and in their dtypes, in pieces of any size. */
sfit_status sfit_safetensors_append(sfit_safetensors_writer *writer, const void *data, size_t bytes,
                                    sfit_error *error);
/* Replaces the list of tensors with one whose header is no longer, and drops the metadata. */
sfit_status sfit_safetensors_revise(sfit_safetensors_writer *writer,
                                    const sfit_stored_tensor *tensors, size_t count,
                                    sfit_error *error);
/* Fails unless all the data has been given. */
sfit_status sfit_safetensors_commit(sfit_safetensors_writer *writer, sfit_error *error);
/* Likewise, and moves the file that it replaces to `previous`, unless that is NULL. */
sfit_status sfit_safetensors_commit_keeping(sfit_safetensors_writer *writer, const char *previous,
                                            sfit_error *error);
/* The CRC-32 of all that comes before the tensors' data. */
uint32_t sfit_safetensors_header_crc(const sfit_safetensors_writer *writer);
/* Call it in every case; it removes what was not committed. Accepts NULL. */
void sfit_safetensors_end(sfit_safetensors_writer *writer);

/* sfit_outputs_create, for outputs of any shape. */
sfit_status sfit_outputs_begin(const sfit_hooks *hooks, const char *path, int64_t timesteps,
                               const sfit_shape *shape, sfit_outputs **outputs, sfit_error *error);

#endif
