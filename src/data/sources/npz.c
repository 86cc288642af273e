/* A labelled set in a .npz file, as Keras and MedMNIST ship theirs, or a folder of such shards. The
 * keys say what each array is, and perhaps of which part: x and y, x_train, test_labels. */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/formats/npy.h"
#include "data/sources/arrays.h"
#include "data/sources/roles.h"

#define FILES_SNIFFED 8

/* ---- The keys ------------------------------------------------------------------------------ */

enum {
    INPUTS,
    ANSWERS, /* labels or targets */
    MASKS,   /* read only if there are none of those */
    LENGTHS,
    CONTENTS
};

static const char *const content_words[CONTENTS] = {
    [INPUTS] = " x inputs input images image imgs data features spikes ",
    [ANSWERS] = " y labels label targets target ",
    [MASKS] = " masks mask ",
    [LENGTHS] = " lengths ",
};

typedef struct catalogue {
    sfit_npz_keys listed;
    const char *keys[SFIT_PART_ROLES][CONTENTS];
    const char *rival; /* a second key for what `rivalled` is */
    const char *rivalled;
    bool is_one_sample; /* frames, or events with their own x and y */
} catalogue;

static void enter_key(catalogue *self, const char *key) {
    const sfit_named named = sfit_read_name(key);
    self->is_one_sample |= sfit_is_among(key, " frames t ts p ");
    for (int content = 0; content < CONTENTS; content++) {
        const char **entry = &self->keys[named.role][content];
        /* What np.savez(path, x, y) calls them. */
        const bool is_in_place = self->listed.count == 2 && content <= ANSWERS &&
                                 strcmp(key, content == INPUTS ? "arr_0" : "arr_1") == 0;
        if (!is_in_place && !sfit_is_among(named.rest, content_words[content])) {
            continue;
        }
        if (*entry && content != MASKS) {
            self->rivalled = *entry;
            self->rival = key;
        }
        *entry = key;
    }
}

static sfit_status read_catalogue(const sfit_file *file, catalogue *self, sfit_error *error) {
    *self = (catalogue){0};
    SFIT_TRY(sfit_npz_list(file, &self->listed, error));
    for (size_t i = 0; i < self->listed.count && i < SFIT_NPZ_KEYS_KEPT; i++) {
        enter_key(self, self->listed.names[i]);
    }
    return SFIT_OK;
}

static bool names_parts(const catalogue *self) {
    return self->keys[SFIT_ROLE_TRAIN][INPUTS] || self->keys[SFIT_ROLE_VALIDATION][INPUTS] ||
           self->keys[SFIT_ROLE_TEST][INPUTS];
}

static bool is_set(const catalogue *self) {
    const char *const *plain = self->keys[SFIT_ROLE_NONE];
    return !self->is_one_sample &&
           (names_parts(self) || (plain[INPUTS] && (plain[ANSWERS] || plain[MASKS])));
}

/* ---- Recognising --------------------------------------------------------------------------- */

static bool is_shard(const char *path) {
    return sfit_path_ends_with(path, ".npz");
}

static bool file_is(const char *path, bool (*test)(const catalogue *)) {
    sfit_file file;
    catalogue keys;
    const bool passes = sfit_file_open(path, &file, NULL) == SFIT_OK &&
                        read_catalogue(&file, &keys, NULL) == SFIT_OK && is_set(&keys) &&
                        test(&keys);
    sfit_file_close(&file);
    return passes;
}

static bool has_image(const char *folder, const sfit_names *files) {
    for (size_t i = 0; i < files->count && i < FILES_SNIFFED; i++) {
        sfit_path path;
        if (sfit_path_join(folder, sfit_name_at(files, i), &path, NULL) == SFIT_OK &&
            sfit_is_image(path.text)) {
            return true;
        }
    }
    return false;
}

static bool has_array(const sfit_names *files) {
    size_t i = 0;
    while (i < files->count && !sfit_has_ending(sfit_name_at(files, i), " npy npz ")) {
        i++;
    }
    return i < files->count;
}

/* False only for a few folders that plainly hold no samples, such as a run's. */
static bool may_have_classes(const sfit_place *place) {
    const sfit_names *folders = &place->listing.folders;
    bool may = folders->count > FILES_SNIFFED;
    for (size_t i = 0; !may && i < folders->count; i++) {
        sfit_path path;
        sfit_listing inner = {0};
        may = sfit_path_join(place->path, sfit_name_at(folders, i), &path, NULL) != SFIT_OK ||
              sfit_list_folder(place->spec->hooks, path.text, &inner, NULL) != SFIT_OK ||
              inner.folders.count > 0 || has_array(&inner.files) ||
              has_image(path.text, &inner.files);
        sfit_listing_free(&inner);
    }
    return may;
}

/* A folder is judged by its first archive, unless that only lies among images or classes. */
static bool place_is(const sfit_place *place, bool (*test)(const catalogue *)) {
    if (!place->is_folder) {
        return file_is(place->path, test);
    }
    const sfit_names *files = &place->listing.files;
    size_t first = 0;
    while (first < files->count && !is_shard(sfit_name_at(files, first))) {
        first++;
    }
    sfit_path path;
    return first < files->count &&
           sfit_path_join(place->path, sfit_name_at(files, first), &path, NULL) == SFIT_OK &&
           file_is(path.text, test) && !has_image(place->path, files) && !may_have_classes(place);
}

static bool recognises(const sfit_place *place) {
    return place_is(place, is_set);
}

static bool holds_both_parts(const sfit_place *place) {
    return place_is(place, names_parts);
}

/* ---- Opening ------------------------------------------------------------------------------- */

typedef struct opening {
    sfit_source *source;
    sfit_file file;
    sfit_workspace workspace;
    catalogue keys;
    sfit_npy array;
} opening;

static sfit_status open_array(opening *self, const char *key, sfit_array *found,
                              sfit_error *error) {
    if (!key) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_npy_open(&self->file, key, false, &self->workspace, &self->array, error));
    const sfit_npy_header *header = &self->array.header;
    *found = (sfit_array){key, header->shape, {.dtype = header->dtype}};
    if (header->dtype == SFIT_DTYPE_OTHER) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"%s\" holds objects, records or text; save floats or integers, and "
                         "labels as numbers from 0",
                         key);
    }
    if (sfit_npy_lies_plain(&self->array, &found->column.offset)) {
        return SFIT_OK;
    }
    sfit_file *scratch = &((sfit_shards *)self->source->state)->scratch;
    SFIT_TRY(scratch->path ? SFIT_OK : sfit_file_scratch(scratch, error));
    found->column.is_unpacked = true;
    return sfit_npy_unpack(&self->array, &self->workspace, scratch, &found->column.offset, error);
}

/* One number for each sample is a label, unless the model has one output for it to be the target
 * of. */
static bool are_labels(const sfit_sample_spec *spec, const sfit_shard_arrays *arrays) {
    const sfit_stored_shape axes = sfit_stored_squeeze(&arrays->targets.shape);
    const sfit_stored_shape *inputs = &arrays->inputs.shape;
    const bool is_one_each = axes.rank == 0 || (axes.rank == 1 && inputs->dims[0] == axes.dims[0]);
    return is_one_each
               ? spec->outputs > 1
               : strstr(sfit_read_name(arrays->targets.name).rest, "label") && axes.rank == 1;
}

static sfit_status choose_role(const opening *self, const sfit_place *place, sfit_role *role,
                               sfit_error *error) {
    const catalogue *keys = &self->keys;
    if (!is_set(keys) || (place->holds_both_parts && !names_parts(keys))) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "its keys are %s, unlike those of the labelled set beside it; move it to "
                         "another folder",
                         sfit_npz_keys_text(&keys->listed).text);
    }
    if (keys->rival) {
        return SFIT_FAIL(error, SFIT_INVALID, "\"%s\" and \"%s\" could be the same thing; keep one",
                         keys->rivalled, keys->rival);
    }
    *role = keys->keys[SFIT_ROLE_VALIDATION][INPUTS] ? SFIT_ROLE_VALIDATION : SFIT_ROLE_TEST;
    *role = self->source->part == SFIT_PART_TRAIN ? SFIT_ROLE_TRAIN : *role;
    /* Beside x_test, a plain x is for training. */
    const bool is_plain = *role == SFIT_ROLE_TRAIN && !keys->keys[SFIT_ROLE_TRAIN][INPUTS];
    *role = names_parts(keys) && !is_plain ? *role : SFIT_ROLE_NONE;
    if (!keys->keys[*role][INPUTS] && !place->holds_both_parts) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "its keys, %s, are of another part than its name or folder says",
                         sfit_npz_keys_text(&keys->listed).text);
    }
    return SFIT_OK;
}

static sfit_status find_arrays(opening *self, const sfit_place *place, sfit_shard_arrays *arrays,
                               sfit_error *error) {
    sfit_source *source = self->source;
    sfit_role role = SFIT_ROLE_NONE;
    SFIT_TRY(read_catalogue(&self->file, &self->keys, error));
    SFIT_TRY(choose_role(self, place, &role, error));
    const char *const *keys = self->keys.keys[role];
    if (!keys[INPUTS]) {
        return SFIT_OK;
    }
    if (place->holds_both_parts) {
        snprintf(source->origin, sizeof source->origin, "%s", keys[INPUTS]);
        source->shares_files = true;
    }
    SFIT_TRY(open_array(self, keys[INPUTS], &arrays->inputs, error));
    SFIT_TRY(open_array(self, keys[LENGTHS], &arrays->lengths, error));
    const char *answers = keys[ANSWERS] || !source->spec->takes_masks ? keys[ANSWERS] : keys[MASKS];
    SFIT_TRY(
        open_array(self, source->spec->wants_labels ? answers : NULL, &arrays->targets, error));
    if (arrays->targets.name && are_labels(source->spec, arrays)) {
        arrays->labels = arrays->targets;
        arrays->targets = (sfit_array){0};
    }
    return SFIT_OK;
}

static sfit_status add_opened(opening *self, const sfit_place *place, sfit_error *error) {
    sfit_shard_arrays arrays = {.file = &self->file};
    const sfit_status status = find_arrays(self, place, &arrays, error);
    if (status == SFIT_INVALID) {
        sfit_error_prefix(error, "%s", self->file.path);
    }
    SFIT_TRY(status);
    return arrays.inputs.name ? sfit_shards_add(self->source, &arrays, error) : SFIT_OK;
}

static sfit_status add_shard(sfit_source *source, const sfit_place *place, const char *path,
                             sfit_error *error) {
    const size_t bytes = SFIT_ZIP_WORKSPACE + SFIT_NPY_UNPACK_BYTES;
    opening self = {
        .source = source,
        .file = SFIT_NO_FILE,
        .workspace = {.memory = sfit_allocate(source->spec->hooks, 1, bytes), .size = bytes}};
    sfit_status status =
        self.workspace.memory ? sfit_file_open(path, &self.file, error) : SFIT_FAIL_MEMORY(error);
    if (status == SFIT_OK) {
        status = add_opened(&self, place, error);
    }
    sfit_file_close(&self.file);
    sfit_release(self.workspace.memory);
    return status;
}

static sfit_status open_npz(sfit_source *source, sfit_place *place, sfit_error *error) {
    source->layout = place->is_folder ? "sets in .npz files" : "a set in a .npz file";
    return sfit_shards_open(source, place, add_shard, error);
}

const sfit_source_kind sfit_npz_source = {
    .name = "npz",
    .state_size = sizeof(sfit_shards),
    .recognises = recognises,
    .holds_both_parts = holds_both_parts,
    .is_shard = is_shard,
    .open = open_npz,
    .read = sfit_shards_read,
    .labels = sfit_shards_labels,
    .locate = sfit_shards_locate,
    .digest = sfit_shards_digest,
    .close = sfit_shards_close,
};
