/* A net's outputs as a safetensors file, a batch at a time. The file begins with the longest header
 * that it could need, and gets its true one at the end. What says which sample each row is waits in
 * scratch files until then, since it lies after the outputs. */
#include "data/safetensors.h"

#include <string.h>

#include "base/checked.h"
#include "base/error.h"
#include "base/hooks.h"
#include "data/stored.h"

#define MOST_BYTES (INT64_MAX / 4) /* in a tensor */

enum {
    OUTPUTS,
    INDICES,
    NAMES,
    TENSORS
};

typedef struct spool {
    sfit_file file; /* has a path once it is open */
    uint64_t bytes;
} spool;

struct sfit_outputs {
    sfit_safetensors_writer *writer;
    sfit_stored_tensor tensors[TENSORS];
    uint64_t sample_bytes;
    int64_t rows, identified;
    spool indices, names;
};

sfit_status sfit_outputs_begin(const sfit_hooks *hooks, const char *path, int64_t timesteps,
                               const sfit_shape *shape, sfit_outputs **outputs, sfit_error *error) {
    *outputs = NULL;
    sfit_outputs made = {
        .tensors = {{.name = "outputs", .shape = {2, {1, timesteps}}},
                    {.name = "indices", .dtype = SFIT_DTYPE_I64, .shape = {1, {MOST_BYTES / 8}}},
                    {.name = "names", .dtype = SFIT_DTYPE_U8, .shape = {1, {MOST_BYTES}}}}};
    sfit_stored_shape *rows = &made.tensors[OUTPUTS].shape;
    bool valid = timesteps > 0 && shape->rank >= 0 && shape->rank <= SFIT_MAX_RANK;
    for (int32_t axis = 0; valid && axis < shape->rank; axis++) {
        rows->dims[rows->rank++] = shape->dims[axis];
        valid = shape->dims[axis] > 0;
    }
    made.sample_bytes = sfit_mul(sfit_stored_elements(rows), sizeof(float));
    if (!valid || made.sample_bytes == 0 || made.sample_bytes > MOST_BYTES) {
        return SFIT_FAIL(error, SFIT_INVALID, "cannot write %s: the outputs' shape is not valid",
                         path);
    }
    rows->dims[0] = (int64_t)(MOST_BYTES / made.sample_bytes);
    SFIT_TRY(sfit_safetensors_begin(hooks, path, made.tensors, TENSORS, NULL, &made.writer, error));
    *outputs = sfit_allocate(hooks, 1, sizeof **outputs);
    if (!*outputs) {
        sfit_safetensors_end(made.writer);
        return SFIT_FAIL_MEMORY(error);
    }
    **outputs = made;
    return SFIT_OK;
}

sfit_status sfit_outputs_append(sfit_outputs *outputs, const float *values, int64_t samples,
                                sfit_error *error) {
    SFIT_TRY(sfit_safetensors_append(outputs->writer, values,
                                     sfit_mul((uint64_t)samples, outputs->sample_bytes), error));
    outputs->rows += samples;
    return SFIT_OK;
}

static sfit_status add_to_spool(spool *self, const void *data, size_t bytes, sfit_error *error) {
    if (!self->file.path) {
        sfit_file opened;
        SFIT_TRY(sfit_file_scratch(&opened, error));
        self->file = opened;
    }
    SFIT_TRY(sfit_file_write(&self->file, self->bytes, data, bytes, error));
    self->bytes += bytes;
    return SFIT_OK;
}

sfit_status sfit_outputs_identify(sfit_outputs *outputs, int64_t index, const char *name,
                                  sfit_error *error) {
    if (!outputs || !name) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_outputs_identify needs outputs and a name");
    }
    SFIT_TRY(add_to_spool(&outputs->indices, &index, sizeof index, error));
    SFIT_TRY(add_to_spool(&outputs->names, name, strlen(name) + 1, error));
    outputs->identified++;
    return SFIT_OK;
}

static sfit_status append_spool(sfit_outputs *outputs, const spool *from, uint64_t bytes,
                                sfit_error *error) {
    char piece[16384];
    for (uint64_t done = 0; done < bytes; done += sizeof piece) {
        const size_t count = bytes - done < sizeof piece ? bytes - done : sizeof piece;
        SFIT_TRY(sfit_file_read(&from->file, done, piece, count, error));
        SFIT_TRY(sfit_safetensors_append(outputs->writer, piece, count, error));
    }
    return SFIT_OK;
}

sfit_status sfit_outputs_commit(sfit_outputs *outputs, sfit_error *error) {
    const bool identifies = outputs->identified > 0;
    if (identifies && outputs->identified != outputs->rows) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%lld of the outputs' %lld rows were identified; identify all or none",
                         (long long)outputs->identified, (long long)outputs->rows);
    }
    const uint64_t letters = outputs->names.bytes - identifies; /* without the last 0 */
    outputs->tensors[OUTPUTS].shape.dims[0] = outputs->rows;
    outputs->tensors[INDICES].shape.dims[0] = outputs->rows;
    outputs->tensors[NAMES].shape.dims[0] = (int64_t)letters;
    SFIT_TRY(sfit_safetensors_revise(outputs->writer, outputs->tensors, identifies ? TENSORS : 1,
                                     error));
    SFIT_TRY(append_spool(outputs, &outputs->indices, outputs->indices.bytes, error));
    SFIT_TRY(append_spool(outputs, &outputs->names, letters, error));
    return sfit_safetensors_commit(outputs->writer, error);
}

static void close_spool(spool *self) {
    if (self->file.path) {
        sfit_file_close(&self->file);
    }
}

void sfit_outputs_destroy(sfit_outputs *outputs) {
    if (outputs) {
        close_spool(&outputs->indices);
        close_spool(&outputs->names);
        sfit_safetensors_end(outputs->writer);
        sfit_release(outputs);
    }
}
