/* NumPy's arrays, alone in a .npy file or by name in a .npz archive, read once from front to back.
 *
 * SFIT_INVALID means undecodable content, with the reason alone as the message. */
#ifndef SFIT_DATA_FORMATS_NPY_H
#define SFIT_DATA_FORMATS_NPY_H

#include "data/formats/zip.h"
#include "data/stored.h"

#define SFIT_NPY_MAX_HEADER_BYTES 10000 /* NumPy's own limit */

typedef struct sfit_npy_header {
    bool exists;
    sfit_dtype dtype; /* with SFIT_DTYPE_OTHER the rest may be missing */
    bool is_big_endian, is_column_major;
    sfit_stored_shape shape;
} sfit_npy_header;

typedef struct sfit_npy {
    sfit_npy_header header;
    sfit_zip_member member;
} sfit_npy;

/* By its name or its content. */
bool sfit_is_numpy_file(const char *path);

#define SFIT_NPZ_KEYS_KEPT 32

typedef struct sfit_npz_keys {
    size_t count;                       /* of all its arrays, which may be more than are kept */
    char names[SFIT_NPZ_KEYS_KEPT][64]; /* empty if too long */
} sfit_npz_keys;

typedef struct sfit_npz_text {
    char text[256];
} sfit_npz_text;

sfit_status sfit_npz_list(const sfit_file *file, sfit_npz_keys *keys, sfit_error *error);
sfit_npz_text sfit_npz_keys_text(const sfit_npz_keys *keys); /* "x, y" */

/* A file's only array answers to `key` if `is_main`. Clears the workspace, of which it
 * needs SFIT_ZIP_WORKSPACE until the array has been read. */
sfit_status sfit_npy_open(const sfit_file *file, const char *key, bool is_main,
                          sfit_workspace *workspace, sfit_npy *array, sfit_error *error);

/* Once for each opening: elements [first, first + count) in row-major order, converted. */
sfit_status sfit_npy_read(sfit_npy *array, uint64_t first, uint64_t count, float *values,
                          sfit_error *error);
/* Or else these, as often as need be, which go through the elements in the order stored. */
sfit_status sfit_npy_skip(sfit_npy *array, uint64_t count, sfit_error *error);
sfit_status sfit_npy_read_next(sfit_npy *array, uint64_t count, float *values, sfit_error *error);
/* Unconverted, but little-endian. */
sfit_status sfit_npy_read_bytes(sfit_npy *array, size_t count, uint8_t *bytes, sfit_error *error);
/* Goes on to the end if there is a checksum to test there. */
sfit_status sfit_npy_verify(sfit_npy *array, sfit_error *error);

/* Whether an array that has just been opened lies at `offset` of its file, little-endian and
 * row-major. */
bool sfit_npy_lies_plain(const sfit_npy *array, uint64_t *offset);

#define SFIT_NPY_UNPACK_BYTES (129 * 1024) /* of workspace */

/* For one that does not: appends it to `scratch` in that form. */
sfit_status sfit_npy_unpack(sfit_npy *array, sfit_workspace *workspace, sfit_file *scratch,
                            uint64_t *offset, sfit_error *error);

#endif
