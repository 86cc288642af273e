/* MNIST-style IDX files. A gzip stream cannot be read out of order, so a gzipped file is unpacked
 * once into a scratch file: shuffling then costs a read a sample, and no memory. */
#include "data/sources/source.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/formats/zip.h"

#define UNSIGNED_BYTES 0x0800U /* the magic number, less the rank */

typedef struct idx_array {
    sfit_path path;
    sfit_file file;
    uint32_t dims[3];
    uint64_t offset;
} idx_array;

typedef struct idx {
    idx_array images, labels;
} idx;

static bool has_role(const char *name, sfit_part part, const char *contents) {
    const bool is_of_part = part == SFIT_PART_TRAIN
                                ? strstr(name, "train-") != NULL
                                : strstr(name, "t10k-") || strstr(name, "test-");
    return is_of_part && strstr(name, contents) &&
           (sfit_path_ends_with(name, "-ubyte") || sfit_path_ends_with(name, "-ubyte.gz"));
}

static bool recognises(const sfit_place *place) {
    for (size_t i = 0; i < place->listing.files.count; i++) {
        const char *name = sfit_name_at(&place->listing.files, i);
        if (has_role(name, SFIT_PART_TRAIN, "images") ||
            has_role(name, SFIT_PART_VALIDATION, "images")) {
            return true;
        }
    }
    return false;
}

static bool holds_both_parts(const sfit_place *place) {
    (void)place;
    return true;
}

/* Leaves the path empty if there is none. A plain file is preferred to its gzipped copy. */
static sfit_status find_file(const sfit_place *place, sfit_part part, const char *contents,
                             sfit_path *path, sfit_error *error) {
    const char *found = NULL;
    for (size_t i = 0; i < place->listing.files.count; i++) {
        const char *name = sfit_name_at(&place->listing.files, i);
        if (!has_role(name, part, contents)) {
            continue;
        }
        if (found && strncmp(found, name, (size_t)(strstr(name, contents) - name) + 1) != 0) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "%s holds both %s and %s; give each data set a folder of its own",
                             place->path, found, name);
        }
        if (!found || sfit_path_ends_with(found, ".gz")) {
            found = name;
        }
    }
    return found ? sfit_path_join(place->path, found, path, error) : SFIT_OK;
}

static sfit_status damaged(const idx_array *array, const char *how, sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INVALID, "%s is %s; download it again", array->path.text, how);
}

/* Fails if zlib has met an error. */
static sfit_status check_stream(const idx_array *array, gzFile stream, sfit_error *error) {
    int code = Z_OK;
    gzerror(stream, &code);
    switch (code) {
    case Z_OK:
        return SFIT_OK;
    case Z_ERRNO:
        return sfit_fail_errno("read", array->path.text, error);
    case Z_MEM_ERROR:
        return SFIT_FAIL_MEMORY(error);
    default:
        return damaged(array, code == Z_BUF_ERROR ? "cut short" : "damaged", error);
    }
}

static sfit_status read_header(idx_array *array, gzFile stream, uint32_t rank, uint64_t *bytes,
                               sfit_error *error) {
    uint32_t words[4] = {0};
    const unsigned size = (rank + 1) * sizeof *words;
    if (gzread(stream, words, size) != (int)size || be32toh(words[0]) != UNSIGNED_BYTES + rank) {
        SFIT_TRY(check_stream(array, stream, error));
        return SFIT_FAIL(error, SFIT_INVALID, "%s is not an IDX file of %s, one byte each",
                         array->path.text, rank == 1 ? "labels" : "grey pixels");
    }
    *bytes = 1;
    for (uint32_t axis = 0; axis < rank; axis++) {
        array->dims[axis] = be32toh(words[axis + 1]);
        *bytes = sfit_mul(*bytes, array->dims[axis]);
    }
    array->offset = size;
    if (rank == 3 && sfit_image_check_size(array->dims[2], array->dims[1], error) != SFIT_OK) {
        sfit_error_prefix(error, "%s", array->path.text);
        return SFIT_INVALID;
    }
    return SFIT_OK;
}

/* Goes on to the end of the stream, where zlib tests the checksum, unless it is too long. */
static sfit_status unpack(idx_array *array, gzFile stream, uint64_t bytes, sfit_error *error) {
    const uint64_t most = sfit_mul(array->file.size, SFIT_DEFLATE_MAX_RATIO);
    sfit_file_close(&array->file);
    if (bytes > most) {
        return damaged(array, "cut short", error);
    }
    SFIT_TRY(sfit_file_scratch(&array->file, error));
    array->offset = 0;
    uint8_t piece[64 * 1024];
    while (array->file.size <= bytes) {
        SFIT_TRY(check_stream(array, stream, error)); /* from 1.3.2 on, the next read forgets */
        const int count = gzread(stream, piece, sizeof piece);
        if (count <= 0) {
            break;
        }
        SFIT_TRY(sfit_file_write(&array->file, array->file.size, piece, (size_t)count, error));
    }
    array->file.path = array->path.text;
    return check_stream(array, stream, error);
}

static sfit_status read_array(idx_array *array, gzFile stream, uint32_t rank, sfit_error *error) {
    uint64_t bytes = 0;
    SFIT_TRY(read_header(array, stream, rank, &bytes, error));
    SFIT_TRY(sfit_file_open(array->path.text, &array->file, error));
    if (!gzdirect(stream)) {
        SFIT_TRY(unpack(array, stream, bytes, error));
    }
    const uint64_t end = sfit_add(array->offset, bytes);
    if (array->file.size != end) {
        return damaged(array, array->file.size < end ? "cut short" : "longer than its header says",
                       error);
    }
    return SFIT_OK;
}

static sfit_status open_array(idx_array *array, uint32_t rank, sfit_error *error) {
    gzFile stream = gzopen(array->path.text, "rbe"); /* zlib reads a plain file as it is */
    if (!stream) {
        return sfit_fail_errno("open", array->path.text, error);
    }
    const sfit_status status = read_array(array, stream, rank, error);
    gzclose(stream);
    return status;
}

static sfit_column column_of(const idx_array *labels) {
    return (sfit_column){SFIT_DTYPE_U8, labels->offset, false};
}

static sfit_status open_labels(sfit_source *source, const sfit_place *place, sfit_error *error) {
    idx *self = source->state;
    SFIT_TRY(find_file(place, source->part, "labels", &self->labels.path, error));
    if (!self->labels.path.text[0]) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s has no *-labels-idx1-ubyte file to go with it",
                         self->images.path.text);
    }
    SFIT_TRY(open_array(&self->labels, 1, error));
    if (self->labels.dims[0] != self->images.dims[0]) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has %" PRIu32 " images, but %s has %" PRIu32 " labels",
                         self->images.path.text, self->images.dims[0], self->labels.path.text,
                         self->labels.dims[0]);
    }
    source->labelled = true;
    return sfit_source_scan_labels(source, &self->labels.file, column_of(&self->labels),
                                   self->labels.dims[0], error);
}

static sfit_status open_idx(sfit_source *source, sfit_place *place, sfit_error *error) {
    idx *self = source->state;
    self->images.file = SFIT_NO_FILE;
    self->labels.file = SFIT_NO_FILE;
    source->layout = "IDX files";
    SFIT_TRY(find_file(place, source->part, "images", &self->images.path, error));
    if (!self->images.path.text[0]) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_source_require_images(source, self->images.path.text, error));
    SFIT_TRY(open_array(&self->images, 3, error));
    source->samples = self->images.dims[0];
    return source->spec->wants_labels ? open_labels(source, place, error) : SFIT_OK;
}

static sfit_status read_idx(const sfit_source *source, int64_t index, sfit_sample *sample,
                            sfit_error *error) {
    const idx *self = source->state;
    const uint32_t height = self->images.dims[1];
    const uint32_t width = self->images.dims[2];
    SFIT_TRY(sfit_file_check_unchanged(&self->images.file, error));
    SFIT_TRY(sfit_file_check_unchanged(&self->labels.file, error));
    SFIT_TRY(sfit_source_read_labels(source, &self->labels.file, column_of(&self->labels),
                                     (sfit_stretch){(uint64_t)index, 1}, &sample->label, error));
    sfit_canvas canvas = sfit_sample_canvas(source, sample);
    return sfit_image_read_grey(&self->images.file,
                                self->images.offset + (uint64_t)index * height * width, width,
                                height, &canvas, error);
}

static sfit_status label_idx(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                             sfit_error *error) {
    const idx *self = source->state;
    return sfit_source_read_labels(source, &self->labels.file, column_of(&self->labels), samples,
                                   labels, error);
}

static int64_t locate_idx(const sfit_source *source, int64_t index, sfit_path *path) {
    const idx *self = source->state;
    *path = self->images.path;
    return index;
}

static sfit_status digest_idx(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    const idx *self = source->state;
    SFIT_TRY(sfit_file_sampled_crc(&self->images.file, SFIT_DIGEST_BLOCKS, crc, error));
    return source->labelled
               ? sfit_file_crc(&self->labels.file, 0, self->labels.file.size, crc, error)
               : SFIT_OK;
}

static void close_idx(sfit_source *source) {
    idx *self = source->state;
    sfit_file_close(&self->images.file);
    sfit_file_close(&self->labels.file);
}

const sfit_source_kind sfit_idx_source = {
    .name = "idx",
    .state_size = sizeof(idx),
    .holds_both_parts = holds_both_parts,
    .gives_images = true,
    .recognises = recognises,
    .open = open_idx,
    .read = read_idx,
    .labels = label_idx,
    .locate = locate_idx,
    .digest = digest_idx,
    .close = close_idx,
};
