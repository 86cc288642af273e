#include "data/sources/tree.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/hooks.h"

/* The folders above the one being listed, for noticing a link that leads back to one. */
typedef struct ancestor {
    const struct ancestor *parent;
    int depth;
    struct stat about;
    sfit_path path;
} ancestor;

/* Takes the names. */
static sfit_status add_files(sfit_source *source, const char *path, sfit_names *files,
                             int32_t label, sfit_error *error) {
    sfit_tree *self = source->state;
    if (files->count == 0) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_source_check_room(source, (int64_t)files->count, path ? path : "", error));
    sfit_tree_folder *folders = sfit_make_room(source->spec->hooks, self->folders, &self->capacity,
                                               self->count + 1, sizeof *folders);
    if (!folders) {
        return SFIT_FAIL_MEMORY(error);
    }
    self->folders = folders;
    sfit_tree_folder *folder = &folders[self->count++];
    *folder = (sfit_tree_folder){
        self->files, path ? sfit_text(source->spec->hooks, "%s", path) : NULL, *files, label};
    *files = (sfit_names){0};
    self->files += (int64_t)folder->files.count;
    source->samples = self->files;
    source->bytes += 2 * sizeof *folder + (path ? strlen(path) : 0);
    source->bytes += sfit_names_bytes(&folder->files);
    return path && !folder->path ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}

static bool leads_back(const ancestor *folder) {
    for (const ancestor *above = folder->parent; above; above = above->parent) {
        if (above->about.st_dev == folder->about.st_dev &&
            above->about.st_ino == folder->about.st_ino) {
            return true;
        }
    }
    return false;
}

static sfit_status enter(const char *path, const char *name, ancestor *folder, sfit_error *error) {
    SFIT_TRY(sfit_path_join(path, name, &folder->path, error));
    return stat(folder->path.text, &folder->about) == 0
               ? SFIT_OK
               : sfit_fail_errno("list", folder->path.text, error);
}

/* A class holds its folder's files, then those of the folders inside it. */
static sfit_status add_tree(sfit_source *source, const ancestor *parent, const char *name,
                            int32_t label, sfit_error *error) {
    ancestor folder = {.parent = parent, .depth = parent->depth + 1};
    SFIT_TRY(enter(parent->path.text, name, &folder, error));
    if (leads_back(&folder)) {
        return SFIT_OK;
    }
    if (folder.depth > SFIT_MAX_FOLDER_DEPTH) {
        return SFIT_FAIL(error, SFIT_INVALID, "folders may be nested at most %d deep: %s",
                         SFIT_MAX_FOLDER_DEPTH, folder.path.text);
    }
    sfit_listing listing;
    sfit_status status = sfit_list_folder(source->spec->hooks, folder.path.text, &listing, error);
    if (status == SFIT_OK) {
        status = add_files(source, folder.path.text, &listing.files, label, error);
    }
    for (size_t i = 0; status == SFIT_OK && i < listing.folders.count; i++) {
        status = add_tree(source, &folder, sfit_name_at(&listing.folders, i), label, error);
    }
    sfit_listing_free(&listing);
    return status;
}

static sfit_status add_folder(sfit_source *source, sfit_place *place, sfit_error *error) {
    sfit_tree *self = source->state;
    sfit_names *classes = &place->listing.folders;
    self->has_classes = classes->count > 0;
    source->labelled = source->spec->wants_labels && self->has_classes;
    if (!source->labelled) {
        SFIT_TRY(add_files(source, place->path, &place->listing.files, 0, error));
    }
    ancestor top = {0};
    SFIT_TRY(enter(place->path, "", &top, error));
    for (size_t i = 0; i < classes->count; i++) {
        SFIT_TRY(add_tree(source, &top, sfit_name_at(classes, i), (int32_t)i, error));
    }
    if (source->labelled) {
        source->label_count = classes->count;
        source->class_names = *classes;
        *classes = (sfit_names){0};
    }
    return SFIT_OK;
}

sfit_status sfit_tree_list(sfit_source *source, sfit_place *place, sfit_error *error) {
    if (place->is_folder) {
        return add_folder(source, place, error);
    }
    SFIT_TRY(sfit_names_add(source->spec->hooks, &place->listing.files, place->path, error));
    return add_files(source, NULL, &place->listing.files, 0, error);
}

int64_t sfit_tree_count(const sfit_tree *tree, bool (*test)(const char *name)) {
    int64_t count = 0;
    for (size_t i = 0; i < tree->count; i++) {
        for (size_t file = 0; file < tree->folders[i].files.count; file++) {
            count += test(sfit_name_at(&tree->folders[i].files, file));
        }
    }
    return count;
}

sfit_status sfit_tree_find(const sfit_tree *tree, int64_t file, sfit_path *path, int32_t *label,
                           sfit_error *error) {
    const sfit_tree_folder *folder =
        sfit_group_of(tree->folders, tree->count, sizeof *folder, file);
    *label = folder->label;
    return sfit_path_join(
        folder->path, sfit_name_at(&folder->files, (size_t)(file - folder->first)), path, error);
}

sfit_status sfit_tree_labels(const sfit_source *source, int32_t *labels, sfit_error *error) {
    (void)error;
    const sfit_tree *self = source->state;
    for (size_t i = 0; i < self->count; i++) {
        for (size_t file = 0; file < self->folders[i].files.count; file++) {
            *labels++ = self->folders[i].label;
        }
    }
    return SFIT_OK;
}

sfit_status sfit_tree_digest(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    (void)error;
    const sfit_tree *self = source->state;
    for (const sfit_tree_folder *folder = self->folders; folder < self->folders + self->count;
         folder++) {
        sfit_crc_add(crc, &folder->label, sizeof folder->label);
        if (folder->path) {
            sfit_names_crc(&folder->files, crc);
        }
    }
    return SFIT_OK;
}

void sfit_tree_close(sfit_source *source) {
    sfit_tree *self = source->state;
    for (size_t i = 0; i < self->count; i++) {
        sfit_release(self->folders[i].path);
        sfit_names_free(&self->folders[i].files);
    }
    sfit_release(self->folders);
    sfit_release(self->firsts);
}
