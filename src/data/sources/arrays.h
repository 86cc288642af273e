/* Sources whose samples are the rows of arrays, in one file or in shards. A format finds a shard's
 * arrays; checking them against the model and reading them is the same for all. */
#ifndef SFIT_DATA_SOURCES_ARRAYS_H
#define SFIT_DATA_SOURCES_ARRAYS_H

#include "data/sources/source.h"

typedef struct sfit_array {
    const char *name; /* NULL if there is none */
    sfit_stored_shape shape;
    sfit_column column;
} sfit_array;

typedef struct sfit_shard_arrays {
    const sfit_file *file;
    sfit_array inputs, labels, targets, lengths;
} sfit_shard_arrays;

/* The source's state. */
typedef struct sfit_shards {
    sfit_names paths;
    struct sfit_array_shard *shards;
    size_t capacity;
    sfit_file scratch; /* for unpacked arrays; it has a path once it is open */
} sfit_shards;

sfit_status sfit_shards_add(sfit_source *source, const sfit_shard_arrays *arrays,
                            sfit_error *error);
/* Calls `add` for the place if it is a file, and otherwise for each shard in it. */
sfit_status sfit_shards_open(sfit_source *source, const sfit_place *place,
                             sfit_status (*add)(sfit_source *source, const sfit_place *place,
                                                const char *path, sfit_error *error),
                             sfit_error *error);

/* For an sfit_source_kind. */
sfit_status sfit_shards_read(const sfit_source *source, int64_t index, sfit_sample *sample,
                             sfit_error *error);
sfit_status sfit_shards_labels(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                               sfit_error *error);
int64_t sfit_shards_locate(const sfit_source *source, int64_t index, sfit_path *path);
sfit_status sfit_shards_digest(const sfit_source *source, uint32_t *crc, sfit_error *error);
void sfit_shards_close(sfit_source *source);

#endif
