/* From a path to its files, and from those to one list of tensors. */
#include "weights/weights.h"

#include "base/error.h"
#include "data/names.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define INDEX_ENDING ".index.json"
#define USUAL_FILE "model.safetensors"
#define MAX_INDEX_BYTES (UINT64_C(4) << 20U)

static sfit_status list_safetensors(sfit_weights *weights, const sfit_safetensors *file,
                                    sfit_error *error) {
    for (size_t i = 0; sfit_safetensors_tensor(file, i); i++) {
        const sfit_weight weight = {.stored = *sfit_safetensors_tensor(file, i),
                                    .file = sfit_safetensors_file(file)};
        SFIT_TRY(sfit_weights_add(weights, weight, error));
    }
    return SFIT_OK;
}

/* The content tells the format: people give torch.save's files any ending. */
static sfit_status open_file(sfit_weights *weights, const char *path, sfit_error *error) {
    sfit_shard *shard = sfit_allocate(weights->hooks, 1, sizeof *shard);
    if (!shard) {
        return SFIT_FAIL_MEMORY(error);
    }
    *shard = (sfit_shard){.next = weights->shards, .file = SFIT_NO_FILE};
    weights->shards = shard;
    uint8_t start[SFIT_TORCH_MAGIC_BYTES];
    sfit_file_peek(path, start, sizeof start);
    const bool is_torch = sfit_is_torch_file(start);
    if (is_torch) {
        shard->path = sfit_text(weights->hooks, "%s", path);
        SFIT_TRY(shard->path ? sfit_file_open(shard->path, &shard->file, error)
                             : SFIT_FAIL_MEMORY(error));
    } else {
        SFIT_TRY(sfit_safetensors_open(weights->hooks, path, &shard->safetensors, error));
    }
    const sfit_status status = is_torch ? sfit_torch_file_read(weights, shard, error)
                                        : list_safetensors(weights, shard->safetensors, error);
    if (status == SFIT_INVALID) {
        sfit_error_prefix(error, "%s", path);
    }
    return status;
}

/* ---- Shards -------------------------------------------------------------------------------- */

static int by_name(const void *left, const void *right) {
    const sfit_weight *a = left;
    const sfit_weight *b = right;
    const int order = strcmp(a->stored.name, b->stored.name);
    return order ? order : strcmp(a->file->path, b->file->path);
}

static sfit_status open_shards(sfit_weights *weights, const char *folder, const sfit_names *files,
                               sfit_error *error) {
    if (files->count > SFIT_WEIGHTS_MAX_SHARDS) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s has more than %d shards; save larger ones",
                         folder, SFIT_WEIGHTS_MAX_SHARDS);
    }
    for (size_t i = 0; i < files->count; i++) {
        sfit_path path;
        SFIT_TRY(sfit_path_join(folder, sfit_name_at(files, i), &path, NULL) == SFIT_OK
                     ? open_file(weights, path.text, error)
                     : SFIT_FAIL(error, SFIT_INVALID, "%s: a shard's name is too long", folder));
    }
    if (weights->count > 1) {
        qsort(weights->tensors, weights->count, sizeof *weights->tensors, by_name);
    }
    for (size_t i = 1; i < weights->count; i++) {
        const sfit_weight *a = &weights->tensors[i - 1];
        const sfit_weight *b = &weights->tensors[i];
        if (a->file != b->file && strcmp(a->stored.name, b->stored.name) == 0) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "%s and %s both hold \"%s\", so they are not shards of one set of "
                             "weights; name the file that you mean",
                             a->file->path, b->file->path, a->stored.name);
        }
    }
    return SFIT_OK;
}

/* Hugging Face's index is {"weight_map": {"<tensor>": "<file>", ...}}. */
static sfit_status read_index(const sfit_hooks *hooks, const char *path, sfit_names *files,
                              sfit_error *error) {
    sfit_file file;
    SFIT_TRY(sfit_file_open(path, &file, error));
    json_t *index = file.size <= MAX_INDEX_BYTES ? json_loadfd(file.descriptor, 0, NULL) : NULL;
    sfit_file_close(&file);
    json_t *map = json_object_get(index, "weight_map");
    sfit_status status = json_object_size(map) > 0 ? SFIT_OK : SFIT_INVALID;
    for (void *entry = json_object_iter(map);
         entry && status == SFIT_OK && files->count <= SFIT_WEIGHTS_MAX_SHARDS;
         entry = json_object_iter_next(map, entry)) {
        const char *name = json_string_value(json_object_iter_value(entry));
        if (!name) {
            status = SFIT_INVALID;
        } else if (sfit_names_find(files, name, 0) == files->count) {
            status = sfit_names_add(hooks, files, name, error);
        }
    }
    json_decref(index);
    return status != SFIT_INVALID
               ? status
               : SFIT_FAIL(error, status,
                           "%s is neither weights nor an index of shards, which is a JSON file of "
                           "at most %s with a \"weight_map\" from tensors to files",
                           path, sfit_size_format(MAX_INDEX_BYTES).text);
}

static sfit_status open_index(sfit_weights *weights, const char *path, sfit_error *error) {
    sfit_path folder;
    SFIT_TRY(sfit_path_join(strchr(path, '/') ? NULL : ".", path, &folder, error));
    strrchr(folder.text, '/')[1] = '\0';
    sfit_names files = {0};
    sfit_status status = read_index(weights->hooks, path, &files, error);
    status = status == SFIT_OK ? open_shards(weights, folder.text, &files, error) : status;
    sfit_names_free(&files);
    return status;
}

/* An index or a file of the usual name stands for the folder. Without either, the folder's
 * safetensors files are its shards. */
static sfit_status open_listed(sfit_weights *weights, const char *folder, const sfit_names *files,
                               sfit_names *shards, sfit_error *error) {
    const char *chosen = NULL;
    for (size_t i = 0; i < files->count; i++) {
        const char *name = sfit_name_at(files, i);
        if (sfit_path_ends_with(name, INDEX_ENDING) || strcmp(name, USUAL_FILE) == 0) {
            if (chosen) {
                return SFIT_FAIL(error, SFIT_INVALID,
                                 "%s holds both %s and %s; name the file that you mean", folder,
                                 chosen, name);
            }
            chosen = name;
        } else if (sfit_path_ends_with(name, ".safetensors")) {
            SFIT_TRY(sfit_names_add(weights->hooks, shards, name, error));
        }
    }
    if (chosen) {
        sfit_path path;
        SFIT_TRY(sfit_path_join(folder, chosen, &path, error));
        return strcmp(chosen, USUAL_FILE) == 0 ? open_file(weights, path.text, error)
                                               : open_index(weights, path.text, error);
    }
    return shards->count > 0 ? open_shards(weights, folder, shards, error)
                             : SFIT_FAIL(error, SFIT_INVALID,
                                         "%s is a folder with no safetensors file and no index of "
                                         "shards; name the weights file itself",
                                         folder);
}

sfit_status sfit_weights_open(sfit_weights *weights, const char *path, sfit_error *error) {
    bool is_folder = false;
    SFIT_TRY(sfit_path_check(path, &is_folder, error));
    if (!is_folder) {
        return sfit_path_ends_with(path, ".json") ? open_index(weights, path, error)
                                                  : open_file(weights, path, error);
    }
    sfit_listing listing = {0};
    sfit_names shards = {0};
    sfit_status status = sfit_list_folder(weights->hooks, path, &listing, error);
    if (status == SFIT_OK) {
        status = open_listed(weights, path, &listing.files, &shards, error);
    }
    sfit_names_free(&shards);
    sfit_listing_free(&listing);
    return status;
}

void sfit_weights_close(sfit_weights *weights) {
    for (size_t i = 0; i < weights->count; i++) {
        sfit_release(weights->tensors[i].stored.name);
    }
    sfit_release(weights->tensors);
    while (weights->shards) {
        sfit_shard *shard = weights->shards;
        weights->shards = shard->next;
        sfit_safetensors_close(shard->safetensors);
        sfit_file_close(&shard->file);
        sfit_release(shard->path);
        sfit_release(shard->storages);
        sfit_release(shard);
    }
    *weights = (sfit_weights){.hooks = weights->hooks};
}

const char *sfit_weights_metadata(const sfit_weights *weights, const char *key) {
    const char *value = NULL;
    for (const sfit_shard *shard = weights->shards; shard && !value; shard = shard->next) {
        value = shard->safetensors ? sfit_safetensors_metadata(shard->safetensors, key) : NULL;
    }
    return value;
}
