#include "data/sources/tree.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/hooks.h"
#include "data/sources/roles.h"

#define USUAL_SKIPS_ONE_IN 50
#define FOLDER_BLOCK_BYTES 144 /* the headers and rounding of a folder's three allocations */

/* The folders above the one being listed, for noticing a link that leads back to one. */
typedef struct ancestor {
    const struct ancestor *parent;
    int depth;
    struct stat about;
    sfit_path path;
} ancestor;

/* Takes the names. */
static sfit_status add_files(sfit_source *source, const char *path, sfit_names *files,
                             int32_t label, int32_t depth, sfit_error *error) {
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
    *folder =
        (sfit_tree_folder){self->files, path ? sfit_text(source->spec->hooks, "%s", path) : NULL,
                           *files, label, depth};
    *files = (sfit_names){0};
    self->files += (int64_t)folder->files.count;
    source->samples = self->files;
    source->bytes += 2 * sizeof *folder + (path ? strlen(path) : 0) + FOLDER_BLOCK_BYTES;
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

static void note_inner_folders(sfit_tree *self, const sfit_names *folders, int32_t label) {
    bool roles[SFIT_PART_ROLES] = {false};
    for (size_t i = 0; i < folders->count; i++) {
        const sfit_named named = sfit_read_name(sfit_name_at(folders, i));
        roles[named.role] |= named.is_plain;
    }
    self->has_parts_in_classes |=
        roles[SFIT_ROLE_TRAIN] && (roles[SFIT_ROLE_VALIDATION] || roles[SFIT_ROLE_TEST]);
    uint32_t crc = 0;
    sfit_names_crc(folders, &crc);
    self->first_class_crc = label == 0 ? crc : self->first_class_crc;
    self->like_classes += folders->count > 1 && crc == self->first_class_crc;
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
        status = add_files(source, folder.path.text, &listing.files, label, folder.depth, error);
    }
    if (folder.depth == 1) {
        note_inner_folders(source->state, &listing.folders, label);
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
        SFIT_TRY(add_files(source, place->path, &place->listing.files, 0, 0, error));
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
    return add_files(source, NULL, &place->listing.files, 0, 0, error);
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

/* ---- Files that only go with samples ------------------------------------------------------- */

/* Whether 7.xml or 7.jpg.json has a 7.jpg. Names that begin alike are neighbours in the list. */
static bool has_namesake(const sfit_names *files, size_t index, bool (*test)(const char *name)) {
    const char *name = sfit_name_at(files, index);
    const size_t stem = (size_t)(strrchr(name, '.') - name);
    for (size_t other = index > 2 ? index - 2 : 0; other <= index + 2 && other < files->count;
         other++) {
        const char *near = sfit_name_at(files, other);
        if (strncmp(near, name, stem) == 0 && (near[stem] == '.' || near[stem] == '\0') &&
            !test(near)) {
            return true;
        }
    }
    return false;
}

static bool go_with_others(const sfit_tree_folder *first, const sfit_tree_folder *end,
                           bool (*test)(const char *name)) {
    size_t files = 0;
    size_t passing = 0;
    for (const sfit_tree_folder *folder = first; folder < end; folder++) {
        files += folder->files.count;
        for (size_t i = 0; i < folder->files.count; i++) {
            if (!test(sfit_name_at(&folder->files, i))) {
                continue;
            }
            if (has_namesake(&folder->files, i, test)) {
                return true;
            }
            passing++;
        }
    }
    return passing > SFIT_SKIPS_ALWAYS_ALLOWED && passing * USUAL_SKIPS_ONE_IN > files &&
           passing < files;
}

static void filter(sfit_tree_folder *first, const sfit_tree_folder *end,
                   bool (*test)(const char *name)) {
    if (!go_with_others(first, end, test)) {
        return;
    }
    for (sfit_tree_folder *folder = first; folder < end; folder++) {
        sfit_names *files = &folder->files;
        size_t kept = 0;
        for (size_t i = 0; i < files->count; i++) {
            if (!test(sfit_name_at(files, i))) {
                files->offsets[kept++] = files->offsets[i];
            }
        }
        files->count = kept;
    }
}

/* Loose files are judged apart, so that class folders give the same samples with or without them.
 * A folder that is left empty stays in the list, where the next one's first file hides it. */
void sfit_tree_leave_out(sfit_source *source, bool (*test)(const char *name)) {
    sfit_tree *self = source->state;
    if (self->count == 0) {
        return;
    }
    sfit_tree_folder *classes = self->folders + (self->folders[0].depth == 0);
    filter(self->folders, classes, test);
    filter(classes, self->folders + self->count, test);
    self->files = 0;
    for (size_t i = 0; i < self->count; i++) {
        self->folders[i].first = self->files;
        self->files += (int64_t)self->folders[i].files.count;
    }
    source->left_out += source->samples - self->files;
    source->samples = self->files;
}

/* ---- Reading ------------------------------------------------------------------------------- */

sfit_status sfit_tree_watch(sfit_source *source, sfit_error *error) {
    sfit_tree *self = source->state;
    self->stamps = sfit_allocate(source->spec->hooks, (size_t)self->files, sizeof *self->stamps);
    source->bytes += (uint64_t)self->files * sizeof *self->stamps;
    return self->stamps ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}

/* A file that has only ever been skipped may be repaired. */
sfit_status sfit_tree_note_reading(const sfit_tree *tree, int64_t index, const sfit_file *file,
                                   sfit_status status, sfit_error *error) {
    const uint16_t stamp = (uint16_t)(file->stamp % UINT16_MAX + 1);
    const uint16_t known = atomic_load_explicit(&tree->stamps[index], memory_order_relaxed);
    if (known != 0 && known != stamp) {
        return sfit_fail_changed(file->path, error);
    }
    if (status == SFIT_OK) {
        atomic_store_explicit(&tree->stamps[index], stamp, memory_order_relaxed);
    }
    return status;
}

sfit_status sfit_tree_find(const sfit_tree *tree, int64_t file, sfit_path *path, int32_t *label,
                           sfit_error *error) {
    const sfit_tree_folder *folder =
        sfit_run_holding(tree->folders, tree->count, sizeof *folder, file);
    *label = folder->label;
    return sfit_path_join(
        folder->path, sfit_name_at(&folder->files, (size_t)(file - folder->first)), path, error);
}

sfit_status sfit_tree_labels(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                             sfit_error *error) {
    (void)error;
    const sfit_tree *self = source->state;
    for (uint64_t i = 0; i < samples.count; i++) {
        const sfit_tree_folder *folder = sfit_run_holding(
            self->folders, self->count, sizeof *folder, (int64_t)(samples.first + i));
        labels[i] = folder->label;
    }
    return SFIT_OK;
}

sfit_status sfit_tree_digest(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    (void)error;
    const sfit_tree *self = source->state;
    for (const sfit_tree_folder *folder = self->folders; folder < self->folders + self->count;
         folder++) {
        if (folder->files.count > 0) {
            sfit_crc_add(crc, &folder->label, sizeof folder->label);
        }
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
    sfit_release((const void *)self->stamps);
}
