/* Writing safetensors files. */
#include "data/safetensors.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/error.h"
#include "base/hooks.h"
#include "data/stored.h"

/* Flushing as it goes keeps each wait short, so that other ranks do not take it for a stall. */
#define BYTES_BETWEEN_FLUSHES (UINT64_C(256) << 20U)

struct sfit_safetensors_writer {
    const sfit_hooks *hooks;
    sfit_replacement replacement;
    uint64_t data_offset; /* 0 until the first header is written */
    uint64_t data_bytes, written_bytes;
    uint32_t header_crc;
    bool failed;
};

static json_t *describe_tensor(const sfit_stored_tensor *tensor, uint64_t start, uint64_t end) {
    json_t *shape = json_array();
    for (int32_t axis = 0; axis < tensor->shape.rank; axis++) {
        if (json_array_append_new(shape, json_integer(tensor->shape.dims[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[I, I]}", "dtype", sfit_dtype_name(tensor->dtype), "shape",
                     shape, "data_offsets", (json_int_t)start, (json_int_t)end);
}

static sfit_status add_tensors(json_t *header, const sfit_stored_tensor *tensors, size_t count,
                               uint64_t *data_bytes, sfit_error *error) {
    *data_bytes = 0;
    for (const sfit_stored_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        const uint64_t start = *data_bytes;
        const size_t size = sfit_dtype_size(tensor->dtype);
        *data_bytes = sfit_add(start, sfit_mul(sfit_stored_elements(&tensor->shape), size));
        if (size == 0 || *data_bytes > INT64_MAX) {
            return SFIT_FAIL(error, SFIT_INVALID, "tensor \"%s\" is too large or has no dtype",
                             tensor->name);
        }
        if (json_object_get(header, tensor->name) ||
            json_object_set_new(header, tensor->name,
                                describe_tensor(tensor, start, *data_bytes)) != 0) {
            return SFIT_FAIL(error, SFIT_INVALID, "the name \"%s\" is used twice or is not UTF-8",
                             tensor->name);
        }
    }
    return SFIT_OK;
}

static sfit_status add_metadata(json_t *header, const char *const *metadata, sfit_error *error) {
    if (!metadata || !*metadata) {
        return SFIT_OK;
    }
    json_t *pairs = json_object();
    if (json_object_set_new(header, "__metadata__", pairs) != 0) {
        return SFIT_FAIL_MEMORY(error);
    }
    for (; *metadata; metadata += 2) {
        if (json_object_set_new(pairs, metadata[0], json_string(metadata[1])) != 0) {
            return SFIT_FAIL(error, SFIT_INVALID, "the metadata \"%s\" is not UTF-8", metadata[0]);
        }
    }
    return SFIT_OK;
}

/* The text is padded with spaces: the first time to align the data, later to fill the room that
 * the first header took, which it must not exceed. */
static sfit_status store_header(sfit_safetensors_writer *self, const json_t *header,
                                sfit_error *error) {
    uint64_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    if (length > SFIT_SAFETENSORS_MAX_HEADER_BYTES) {
        return SFIT_FAIL(
            error, SFIT_INVALID, "cannot write %s: its names and metadata are past the limit of %s",
            self->replacement.path.text, sfit_size_format(SFIT_SAFETENSORS_MAX_HEADER_BYTES).text);
    }
    if (self->data_offset == 0) {
        self->data_offset = sizeof length + sfit_round_up(length, 8);
    }
    length = self->data_offset - sizeof length;
    char *bytes = sfit_allocate(self->hooks, 1, self->data_offset);
    if (!bytes) {
        return SFIT_FAIL_MEMORY(error);
    }
    memset(bytes, ' ', self->data_offset);
    memcpy(bytes, &length, sizeof length);
    const size_t used = json_dumpb(header, bytes + sizeof length, length, JSON_COMPACT);
    const sfit_status status =
        used == 0 || used > length
            ? SFIT_FAIL_MEMORY(error)
            : sfit_file_write(&self->replacement.file, 0, bytes, self->data_offset, error);
    sfit_crc_add(&self->header_crc, bytes, self->data_offset);
    sfit_release(bytes);
    return status;
}

static sfit_status write_header(sfit_safetensors_writer *self, const sfit_stored_tensor *tensors,
                                size_t count, const char *const *metadata, sfit_error *error) {
    json_t *header = json_object();
    sfit_status status = header ? add_metadata(header, metadata, error) : SFIT_FAIL_MEMORY(error);
    if (status == SFIT_OK) {
        status = add_tensors(header, tensors, count, &self->data_bytes, error);
    }
    if (status == SFIT_OK) {
        status = store_header(self, header, error);
    } else {
        sfit_error_prefix(error, "cannot write %s", self->replacement.path.text);
    }
    json_decref(header);
    return status;
}

sfit_status sfit_safetensors_begin(const sfit_hooks *hooks, const char *path,
                                   const sfit_stored_tensor *tensors, size_t count,
                                   const char *const *metadata, sfit_safetensors_writer **writer,
                                   sfit_error *error) {
    *writer = sfit_allocate(hooks, 1, sizeof **writer);
    if (!*writer) {
        return SFIT_FAIL_MEMORY(error);
    }
    (*writer)->hooks = hooks;
    sfit_status status = sfit_replacement_begin(path, &(*writer)->replacement, error);
    if (status == SFIT_OK) {
        status = write_header(*writer, tensors, count, metadata, error);
    }
    if (status != SFIT_OK) {
        sfit_safetensors_end(*writer);
        *writer = NULL;
    }
    return status;
}

sfit_status sfit_safetensors_append(sfit_safetensors_writer *writer, const void *data, size_t bytes,
                                    sfit_error *error) {
    sfit_file *file = &writer->replacement.file;
    sfit_status status =
        bytes > writer->data_bytes - writer->written_bytes
            ? SFIT_FAIL(error, SFIT_INVALID, "cannot write %s: more data than its tensors hold",
                        file->path)
            : sfit_file_write(file, writer->data_offset + writer->written_bytes, data, bytes,
                              error);
    if (status == SFIT_OK &&
        writer->written_bytes % BYTES_BETWEEN_FLUSHES + bytes >= BYTES_BETWEEN_FLUSHES &&
        fdatasync(file->descriptor) != 0) {
        status = sfit_fail_errno("write", file->path, error);
    }
    if (status == SFIT_OK) {
        writer->written_bytes += bytes;
    } else {
        writer->failed = true;
    }
    return status;
}

sfit_status sfit_safetensors_revise(sfit_safetensors_writer *writer,
                                    const sfit_stored_tensor *tensors, size_t count,
                                    sfit_error *error) {
    return write_header(writer, tensors, count, NULL, error);
}

uint32_t sfit_safetensors_header_crc(const sfit_safetensors_writer *writer) {
    return writer->header_crc;
}

sfit_status sfit_safetensors_commit(sfit_safetensors_writer *writer, sfit_error *error) {
    return sfit_safetensors_commit_keeping(writer, NULL, error);
}

sfit_status sfit_safetensors_commit_keeping(sfit_safetensors_writer *writer, const char *previous,
                                            sfit_error *error) {
    if (writer->failed || writer->written_bytes != writer->data_bytes) {
        return SFIT_FAIL(error, SFIT_INVALID, "cannot write %s: some of its data is missing",
                         writer->replacement.path.text);
    }
    SFIT_TRY(sfit_replacement_commit(&writer->replacement, previous, error));
    sfit_log(writer->hooks, SFIT_LOG_INFO, "wrote %s", writer->replacement.path.text);
    return SFIT_OK;
}

void sfit_safetensors_end(sfit_safetensors_writer *writer) {
    if (writer) {
        sfit_replacement_end(&writer->replacement);
        sfit_release(writer);
    }
}
