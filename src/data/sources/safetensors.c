/* A safetensors file of `inputs` and what goes with them, or a folder of such shards. */
#include <string.h>

#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/sources/arrays.h"

#define FILES_SNIFFED 8

static bool is_named_safetensors(const char *name) {
    return sfit_path_ends_with(name, ".safetensors");
}

static bool is_safetensors(const char *path) {
    uint8_t start[9];
    sfit_file_peek(path, start, sizeof start);
    return is_named_safetensors(path) || memcmp(start + 4, "\0\0\0\0{", 5) == 0;
}

static bool is_shard(const char *path) {
    return is_safetensors(path) && !sfit_path_ends_with(path, SFIT_PARTIAL_ENDING);
}

/* Out of memory it may have them: a refusal is better than reading the folder as something else. */
static bool may_have_inputs(const sfit_hooks *hooks, const char *path) {
    sfit_safetensors *file = NULL;
    const sfit_status status = sfit_safetensors_open_tensors(hooks, path, &file, NULL);
    const bool found = status == SFIT_OK && sfit_safetensors_find(file, "inputs");
    sfit_safetensors_close(file);
    return found || status == SFIT_NO_MEMORY;
}

/* Weights or outputs that were saved among images must not turn their folder into one of shards,
 * and a folder of images must not have every file opened. */
static bool recognises(const sfit_place *place) {
    if (!place->is_folder) {
        return is_safetensors(place->path);
    }
    const sfit_names *files = &place->listing.files;
    bool any_named = false;
    bool any_image = false;
    for (size_t i = 0; i < files->count; i++) {
        const bool is_named = is_named_safetensors(sfit_name_at(files, i));
        sfit_path path;
        if ((!is_named && i >= FILES_SNIFFED) ||
            sfit_path_join(place->path, sfit_name_at(files, i), &path, NULL) != SFIT_OK) {
            continue;
        }
        if (may_have_inputs(place->spec->hooks, path.text)) {
            return true;
        }
        any_named = any_named || is_named;
        any_image = any_image || sfit_is_image(path.text);
    }
    /* Shards that are all faulty are taken too, so that the fault is named. */
    return any_named && !any_image && place->listing.folders.count == 0;
}

static sfit_array array_named(const sfit_safetensors *header, const char *name) {
    const sfit_stored_tensor *tensor = sfit_safetensors_find(header, name);
    return tensor ? (sfit_array){name, tensor->shape, {tensor->dtype, tensor->offset, false}}
                  : (sfit_array){0};
}

static sfit_status add_opened(sfit_source *source, const sfit_safetensors *header,
                              sfit_error *error) {
    sfit_shard_arrays arrays = {sfit_safetensors_file(header), array_named(header, "inputs"),
                                array_named(header, "labels"), array_named(header, "targets"),
                                array_named(header, "lengths")};
    if (!arrays.inputs.name) {
        const sfit_stored_tensor *first = sfit_safetensors_tensor(header, 0);
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s has no tensor \"inputs\" (its first is \"%s\"); a data file holds "
                         "\"inputs\", and \"labels\" or \"targets\"",
                         arrays.file->path, first ? first->name : "");
    }
    if (source->spec->takes_masks && !arrays.targets.name && arrays.labels.shape.rank > 1) {
        arrays.targets = arrays.labels; /* as PyTorch's losses call them */
        arrays.labels = (sfit_array){0};
    } else if (source->spec->takes_masks && !arrays.targets.name && !arrays.labels.name) {
        arrays.targets = array_named(header, "masks");
    }
    sfit_raise(&source->header_bytes, sfit_safetensors_bytes(header));
    return sfit_shards_add(source, &arrays, error);
}

static sfit_status add_shard(sfit_source *source, const sfit_place *place, const char *path,
                             sfit_error *error) {
    sfit_safetensors *header = NULL;
    SFIT_TRY(sfit_safetensors_open_tensors(place->spec->hooks, path, &header, error));
    const sfit_status status = add_opened(source, header, error);
    sfit_safetensors_close(header);
    return status;
}

static sfit_status open_safetensors(sfit_source *source, sfit_place *place, sfit_error *error) {
    source->layout = place->is_folder ? "safetensors shards" : "a safetensors file";
    return sfit_shards_open(source, place, add_shard, error);
}

const sfit_source_kind sfit_safetensors_source = {
    .name = "safetensors",
    .state_size = sizeof(sfit_shards),
    .recognises = recognises,
    .is_shard = is_shard,
    .open = open_safetensors,
    .read = sfit_shards_read,
    .labels = sfit_shards_labels,
    .locate = sfit_shards_locate,
    .digest = sfit_shards_digest,
    .close = sfit_shards_close,
};
