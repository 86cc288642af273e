/* Where a file from torch.save has its pickle and its storages.
 *
 *     zip, since PyTorch 1.6    <folder>/data.pkl, and <folder>/data/<key> for each storage
 *     legacy                    pickles of a magic number, a version, the system, the object and a
 *                               list of keys; then for each key a count and that many elements
 */
#include "weights/torch.h"

#include "base/checked.h"
#include "base/error.h"
#include "data/formats/zip.h"

#include <string.h>

#define MAX_MEMBERS (SFIT_WEIGHTS_MAX_TENSORS + 1024)
#define STORAGE_FOLDER "data/"

static const char ZIP_MAGIC[] = "PK\3\4";
static const char LEGACY_MAGIC[] = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

bool sfit_is_torch_file(const uint8_t start[SFIT_TORCH_MAGIC_BYTES]) {
    /* A safetensors file begins with a length, which may look like either, and then a brace. */
    const bool is_safetensors = memcmp(start + 4, "\0\0\0\0{", 5) == 0;
    const bool is_pickle = start[0] == 0x80 && start[1] >= 2 && start[1] <= 5;
    return !is_safetensors && (is_pickle || memcmp(start, ZIP_MAGIC, strlen(ZIP_MAGIC)) == 0);
}

/* Reads the object, and lists the storages that it refers to, with no bytes yet. One that several
 * tensors share stands several times, but a search always finds the same of them. */
static sfit_status read_object(sfit_torch_file *file, uint64_t *position, uint64_t end,
                               sfit_error *error) {
    sfit_pickle *pickle = &file->pickle;
    SFIT_TRY(sfit_pickle_read(pickle, position, end, &file->root, error));
    file->storage_count = pickle->references.count;
    if (file->storage_count > SFIT_WEIGHTS_MAX_TENSORS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it has more than %d storages; save the state_dict alone",
                         SFIT_WEIGHTS_MAX_TENSORS);
    }
    sfit_torch_storage *storages =
        sfit_allocate(pickle->hooks, file->storage_count, sizeof *storages);
    if (!storages) {
        return SFIT_FAIL_MEMORY(error);
    }
    file->shard->storages = storages;
    for (size_t i = 0; i < file->storage_count; i++) {
        const sfit_pickled reference = pickle->references.at[i];
        sfit_dtype unused = SFIT_DTYPE_OTHER;
        SFIT_TRY(sfit_pickle_text(pickle, sfit_pickle_item(pickle, reference, SFIT_REFERENCE_KEY),
                                  storages[i].key, sizeof storages[i].key, error));
        SFIT_TRY(sfit_torch_type(pickle, sfit_pickle_item(pickle, reference, SFIT_REFERENCE_TYPE),
                                 &unused, &storages[i].item_bytes, error));
    }
    sfit_torch_sort_storages(file);
    return SFIT_OK;
}

/* ---- The zip format ------------------------------------------------------------------------ */

static const char *name_in_folder(const sfit_zip_entry *entry) {
    const char *slash = strchr(entry->name, '/');
    return slash ? slash + 1 : "";
}

static sfit_status require_stored(const sfit_zip_entry *entry, sfit_error *error) {
    return entry->is_stored ? SFIT_OK
                            : SFIT_FAIL(error, SFIT_INVALID,
                                        "it has been compressed since torch.save wrote it; load "
                                        "it in PyTorch and save it again");
}

static sfit_status take_pickle(void *context, const sfit_zip_entry *entry, sfit_error *error) {
    sfit_torch_file *file = context;
    const char *name = name_in_folder(entry);
    if (strcmp(name, "byteorder") == 0 && entry->size == strlen("big")) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it was saved on a big-endian machine; load it in PyTorch on this one "
                         "and save it again");
    }
    if (strcmp(name, "data.pkl") != 0 || file->shard->storages) {
        return SFIT_OK;
    }
    SFIT_TRY(require_stored(entry, error));
    uint32_t crc = 0;
    SFIT_TRY(sfit_file_crc(&file->shard->file, entry->offset, entry->size, &crc, error));
    if (entry->crc != 0 && entry->crc != crc) {
        return SFIT_FAIL(error, SFIT_INVALID, "its pickle's checksum is wrong; copy it again");
    }
    uint64_t position = entry->offset;
    return read_object(file, &position, entry->offset + entry->size, error);
}

static sfit_status take_storage(void *context, const sfit_zip_entry *entry, sfit_error *error) {
    const char *name = name_in_folder(entry);
    const size_t folder = strlen(STORAGE_FOLDER);
    sfit_torch_storage *storage = strncmp(name, STORAGE_FOLDER, folder) == 0
                                      ? sfit_torch_storage_named(context, name + folder)
                                      : NULL;
    if (!storage) {
        return SFIT_OK;
    }
    storage->offset = entry->offset;
    storage->bytes = entry->size;
    storage->crc = entry->crc;
    return require_stored(entry, error);
}

static sfit_status read_zip(sfit_torch_file *file, sfit_error *error) {
    SFIT_TRY(sfit_zip_list(&file->shard->file, MAX_MEMBERS, take_pickle, file, error));
    if (!file->shard->storages) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it is a zip archive that torch.save did not write; unpack it, or save "
                         "the weights with torch.save or as safetensors");
    }
    return sfit_zip_list(&file->shard->file, MAX_MEMBERS, take_storage, file, error);
}

/* ---- The legacy format --------------------------------------------------------------------- */

static sfit_status place_storage(const sfit_torch_file *file, sfit_pickled key, uint64_t *position,
                                 sfit_error *error) {
    const sfit_file *source = &file->shard->file;
    sfit_torch_storage *storage = NULL;
    SFIT_TRY(sfit_torch_find_storage(file, key, &storage, error));
    if (!storage || storage->item_bytes == 0) {
        return SFIT_FAIL(error, SFIT_INVALID, "it is damaged, or has a storage of an unknown type");
    }
    uint64_t elements = 0;
    storage->offset = *position + sizeof elements;
    SFIT_TRY(storage->offset <= source->size
                 ? sfit_file_read(source, *position, &elements, sizeof elements, error)
                 : SFIT_OK);
    storage->bytes = sfit_mul(elements, storage->item_bytes);
    *position = sfit_add(storage->offset, storage->bytes);
    return *position <= source->size
               ? SFIT_OK
               : SFIT_FAIL(error, SFIT_INVALID, "it is cut short; copy it again");
}

static sfit_status read_legacy(sfit_torch_file *file, sfit_error *error) {
    enum {
        PICKLES_BEFORE = 3
    };
    sfit_pickle *pickle = &file->pickle;
    const uint64_t end = file->shard->file.size;
    uint64_t position = 0;
    sfit_pickled keys;
    for (int i = 0; i < PICKLES_BEFORE; i++) {
        SFIT_TRY(sfit_pickle_read(pickle, &position, end, &keys, error));
    }
    SFIT_TRY(read_object(file, &position, end, error));
    pickle->keeps_texts = true;
    SFIT_TRY(sfit_pickle_read(pickle, &position, end, &keys, error));
    const sfit_pickle_box *list = sfit_pickle_box_of(pickle, keys);
    for (int32_t at = list ? list->first : SFIT_NO_ENTRY; at != SFIT_NO_ENTRY;
         at = pickle->entries.at[at].next) {
        SFIT_TRY(place_storage(file, pickle->entries.at[at].value, &position, error));
    }
    return SFIT_OK;
}

static sfit_status read_any(sfit_torch_file *file, sfit_error *error) {
    const sfit_file *source = &file->shard->file;
    char start[32] = ""; /* in protocols 4 and 5 a frame's length comes before the number */
    SFIT_TRY(sfit_file_read(source, 0, start,
                            source->size < sizeof start ? source->size : sizeof start, error));
    if (memcmp(start, ZIP_MAGIC, strlen(ZIP_MAGIC)) == 0) {
        return read_zip(file, error);
    }
    if (memmem(start, sizeof start, LEGACY_MAGIC, strlen(LEGACY_MAGIC))) {
        return read_legacy(file, error);
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "it is a pickle that torch.save did not write; save the weights with "
                     "torch.save or as safetensors");
}

sfit_status sfit_torch_file_read(sfit_weights *weights, sfit_shard *shard, sfit_error *error) {
    sfit_torch_file file = {.weights = weights,
                            .shard = shard,
                            .pickle = {.hooks = weights->hooks, .file = &shard->file}};
    const size_t before = weights->count;
    sfit_status status = read_any(&file, error);
    status = status == SFIT_OK ? sfit_torch_list_tensors(&file, error) : status;
    sfit_pickle_free(&file.pickle);
    if (status == SFIT_OK && weights->count == before) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "it holds no tensors; write it with torch.save(net.state_dict(), path)");
    }
    return status;
}
