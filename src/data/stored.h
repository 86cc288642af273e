/* Arrays as files hold them: element types, and reading them as fp32. */
#ifndef SFIT_DATA_STORED_H
#define SFIT_DATA_STORED_H

#include "data/file.h"
#include "data/safetensors.h"

/* The names are those of safetensors. An unknown one gives SFIT_DTYPE_OTHER, of size 0. */
sfit_dtype sfit_dtype_named(const char *name);
const char *sfit_dtype_name(sfit_dtype dtype);
size_t sfit_dtype_size(sfit_dtype dtype);
bool sfit_dtype_is_integer(sfit_dtype dtype);

/* SFIT_TOO_BIG if the product overflows. */
uint64_t sfit_stored_elements(const sfit_stored_shape *shape);
/* Without its axes of size 1. */
sfit_stored_shape sfit_stored_squeeze(const sfit_stored_shape *shape);
/* Equal but for axes of size 1. */
bool sfit_stored_shapes_agree(const sfit_stored_shape *a, const sfit_stored_shape *b);

/* As sfit_safetensors_open, but the metadata, which may be large, is passed over. */
sfit_status sfit_safetensors_open_tensors(const sfit_hooks *hooks, const char *path,
                                          sfit_safetensors **file, sfit_error *error);
/* The most memory that opening it took. */
uint64_t sfit_safetensors_bytes(const sfit_safetensors *file);
/* The open file behind a handle. */
const sfit_file *sfit_safetensors_file(const sfit_safetensors *file);

/* From little-endian elements, which need no alignment. */
void sfit_stored_convert(sfit_dtype dtype, const uint8_t *bytes, size_t count, float *values);

/* Elements [first, first + count) of the little-endian array at `offset`. */
sfit_status sfit_stored_read(const sfit_file *file, sfit_dtype dtype, uint64_t offset,
                             uint64_t first, size_t count, float *values, sfit_error *error);

#endif
