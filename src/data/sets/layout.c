/* Recognising what is at a path, and dividing it into parts. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "data/sets/dataset.h"
#include "data/sources/roles.h"
#include "data/sources/tree.h"

#define MOST_BYSTANDERS 4 /* among more folders than this, "train" is likelier to be a class */

/* The first that recognises a place opens it. Files come last, as they take any folder. */
static const sfit_source_kind *const kinds[] = {
    &sfit_masked_image_source, &sfit_idx_source,  &sfit_safetensors_source,
    &sfit_npz_source,          &sfit_file_source, NULL,
};

/* The listing must be freed even if this fails. */
static sfit_status visit(const sfit_dataset *self, const char *path, sfit_place *place,
                         sfit_error *error) {
    *place = (sfit_place){.spec = &self->spec, .path = path};
    SFIT_TRY(sfit_path_check(path, &place->is_folder, error));
    return place->is_folder ? sfit_list_folder(self->spec.hooks, path, &place->listing, error)
                            : SFIT_OK;
}

static const sfit_source_kind *kind_of(const sfit_place *place) {
    for (size_t i = 0; kinds[i]; i++) {
        if (kinds[i]->recognises(place)) {
            return kinds[i];
        }
    }
    return NULL;
}

static bool is_newer(const sfit_dataset *self) {
    return self->spec.rules > SFIT_DATA_RULES_0_1_0;
}

static sfit_status open_source(sfit_dataset *self, size_t index, const sfit_source_kind *kind,
                               sfit_place *place, const char *origin, sfit_error *error) {
    sfit_source *source = &self->sources[index];
    *source = (sfit_source){
        .kind = kind,
        .spec = &self->spec,
        .part = index == SFIT_TRAIN_SOURCE ? SFIT_PART_TRAIN : SFIT_PART_VALIDATION,
        .state = sfit_allocate(self->spec.hooks, 1, kind->state_size),
    };
    snprintf(source->origin, sizeof source->origin, "%s", origin);
    return source->state ? kind->open(source, place, error) : SFIT_FAIL_MEMORY(error);
}

static void note_unread(sfit_dataset *self, const char *name) {
    const bool could_validate = sfit_read_name(name).role > SFIT_ROLE_TRAIN;
    if (self->unread.count++ == 0 || (could_validate && !self->unread.could_validate)) {
        snprintf(self->unread.name, sizeof self->unread.name, "%s", name);
        self->unread.could_validate = could_validate;
    }
}

/* ---- Parts that are files: train.safetensors beside test.safetensors ------------------------ */

typedef struct shard_names {
    size_t counts[SFIT_PART_ROLES];
    const char *firsts[SFIT_PART_ROLES];
    const char *doubtful; /* NULL, or one whose name has the words of two parts */
} shard_names;

static bool is_shard_at(const sfit_source_kind *kind, const sfit_place *place, size_t index) {
    sfit_path path;
    return sfit_path_join(place->path, sfit_name_at(&place->listing.files, index), &path, NULL) ==
               SFIT_OK &&
           kind->is_shard(path.text);
}

static shard_names name_shards(const sfit_dataset *self, const sfit_source_kind *kind,
                               const sfit_place *place) {
    shard_names found = {0};
    const bool has_classes = kind == &sfit_file_source && place->listing.folders.count > 0;
    for (size_t i = 0;
         is_newer(self) && kind->is_shard && !has_classes && i < place->listing.files.count; i++) {
        if (is_shard_at(kind, place, i)) {
            const char *name = sfit_name_at(&place->listing.files, i);
            const sfit_named named = sfit_read_name(name);
            const sfit_role role = named.role;
            found.doubtful = named.has_two ? name : found.doubtful;
            found.firsts[role] = found.counts[role]++ ? found.firsts[role] : name;
        }
    }
    return found;
}

static sfit_role held_out_role(const shard_names *names) {
    return names->counts[SFIT_ROLE_VALIDATION] ? SFIT_ROLE_VALIDATION : SFIT_ROLE_TEST;
}

static sfit_status refuse_shards(const sfit_place *place, const char *held, const char *other,
                                 sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s could mean two things: %s could be held out, or be trained on along with "
                     "%s. To hold it out, move the files into folders \"train\" and \"test\"; to "
                     "train on it, rename it",
                     place->path, held, other);
}

static sfit_status open_shards_of(sfit_dataset *self, size_t index, const sfit_source_kind *kind,
                                  const sfit_place *all, sfit_role role, sfit_error *error) {
    sfit_place place = {.spec = all->spec, .path = all->path, .is_folder = true};
    sfit_names *files = &place.listing.files;
    sfit_status status = SFIT_OK;
    for (size_t i = 0; status == SFIT_OK && i < all->listing.files.count; i++) {
        const char *name = sfit_name_at(&all->listing.files, i);
        if (sfit_read_name(name).role == role && is_shard_at(kind, all, i)) {
            status = sfit_names_add(self->spec.hooks, files, name, error);
        }
    }
    if (status == SFIT_OK && files->count > 0) {
        char origin[sizeof self->sources->origin];
        snprintf(origin, sizeof origin, "%.80s%s", sfit_name_at(files, 0),
                 files->count > 1 ? ", ..." : "");
        status = open_source(self, index, kind, &place, origin, error);
    }
    sfit_listing_free(&place.listing);
    return status;
}

/* Opens nothing if the names do not divide them. A sample's own file may be called anything, so
 * among such files a doubt is no reason to refuse. */
static sfit_status open_shard_parts(sfit_dataset *self, const sfit_source_kind *kind,
                                    const sfit_place *place, bool *divided, sfit_error *error) {
    const shard_names names = name_shards(self, kind, place);
    const sfit_role held = held_out_role(&names);
    const bool has_spare = held != SFIT_ROLE_TEST && names.counts[SFIT_ROLE_TEST];
    if (names.counts[held] && names.counts[SFIT_ROLE_NONE]) {
        return kind != &sfit_file_source
                   ? refuse_shards(place, names.firsts[held], names.firsts[SFIT_ROLE_NONE], error)
                   : sfit_dataset_warn(
                         self, error,
                         "%s is not held out, since not every file beside it is "
                         "named for a part; folders \"train\" and \"test\" divide them",
                         names.firsts[held]);
    }
    if (names.doubtful && names.counts[SFIT_ROLE_NONE] > 1 && kind != &sfit_file_source) {
        return sfit_dataset_warn(self, error,
                                 "%s is named for two parts, so it is in one with the files beside "
                                 "it; folders \"train\" and \"test\" divide them",
                                 names.doubtful);
    }
    if (names.counts[SFIT_ROLE_TRAIN] && names.counts[SFIT_ROLE_NONE] &&
        kind != &sfit_file_source) {
        return sfit_dataset_warn(
            self, error, "%s is in one part with %s; to hold it out, put \"val\" in its name",
            names.firsts[SFIT_ROLE_NONE], names.firsts[SFIT_ROLE_TRAIN]);
    }
    *divided = names.counts[held] && (names.counts[SFIT_ROLE_TRAIN] || has_spare);
    if (!*divided) {
        return SFIT_OK;
    }
    if (has_spare) {
        note_unread(self, names.firsts[SFIT_ROLE_TEST]);
        self->unread.count += names.counts[SFIT_ROLE_TEST] - 1;
    }
    SFIT_TRY(open_shards_of(self, SFIT_TRAIN_SOURCE, kind, place, SFIT_ROLE_TRAIN, error));
    return open_shards_of(self, SFIT_VALIDATION_SOURCE, kind, place, held, error);
}

/* ---- Parts that are folders ---------------------------------------------------------------- */

/* Among other folders, one called "train" that holds only files is a class: CIFAR-100 has it. */
static sfit_status open_part(sfit_dataset *self, size_t index, const char *name, bool may_be_class,
                             sfit_error *error) {
    sfit_path path;
    SFIT_TRY(sfit_path_join(self->path.text, name, &path, error));
    sfit_place place;
    sfit_status status = visit(self, path.text, &place, error);
    const sfit_source_kind *kind = status == SFIT_OK ? kind_of(&place) : NULL;
    if (kind && !(may_be_class && kind == &sfit_file_source && place.listing.folders.count == 0)) {
        status = open_source(self, index, kind, &place, name, error);
    }
    sfit_listing_free(&place.listing);
    return status;
}

/* Returns the folder's name or NULL, and adds to `matches` the folders named like this part. The
 * first name that is there wins. */
static const char *find_part(const sfit_names *folders, size_t index, size_t *matches) {
    static const char *const names[SFIT_SOURCES][6] = {
        [SFIT_TRAIN_SOURCE] = {"train", "training", NULL},
        [SFIT_VALIDATION_SOURCE] = {"val", "valid", "validation", "test", "testing", NULL},
    };
    const char *found = NULL;
    for (const char *const *name = names[index]; *name; name++) {
        for (size_t i = 0; i < folders->count; i++) {
            if (strcasecmp(sfit_name_at(folders, i), *name) == 0) {
                found = found ? found : sfit_name_at(folders, i);
                ++*matches;
            }
        }
    }
    return found;
}

typedef struct division {
    bool is_made;
    const char *train, *validation; /* either may be NULL */
} division;

/* Folders whose whole name is that of a part. */
static sfit_status open_named_parts(sfit_dataset *self, const sfit_names *folders, division *parts,
                                    sfit_error *error) {
    size_t matches = 0;
    parts->train = find_part(folders, SFIT_TRAIN_SOURCE, &matches);
    parts->validation = find_part(folders, SFIT_VALIDATION_SOURCE, &matches);
    const bool all_are_parts = matches > 0 && matches == folders->count;
    if (parts->train) {
        SFIT_TRY(open_part(self, SFIT_TRAIN_SOURCE, parts->train, !all_are_parts, error));
    }
    parts->is_made = all_are_parts || self->sources[SFIT_TRAIN_SOURCE].kind;
    return SFIT_OK;
}

/* As test1 is to train_images, and seg_test to seg_train, but not test_tube to bullet_train. */
static const char *partner_of(const sfit_names *folders, const sfit_named *train) {
    for (int role = SFIT_ROLE_VALIDATION; role < SFIT_PART_ROLES; role++) {
        for (size_t i = 0; i < folders->count; i++) {
            const sfit_named other = sfit_read_name(sfit_name_at(folders, i));
            if (other.role == (sfit_role)role &&
                ((train->is_plain && other.is_plain) || strcmp(train->rest, other.rest) == 0)) {
                return sfit_name_at(folders, i);
            }
        }
    }
    return NULL;
}

static sfit_status refuse_loose_parts(const sfit_dataset *self, const division *parts,
                                      sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s could mean two things: \"%s\" and \"%s\" look like a training and a test "
                     "part, but hold loose files with no labels; or they could be classes. If they "
                     "are parts: %s. If they are classes, rename them",
                     self->path.text, parts->train, parts->validation,
                     sfit_advise_on_labels(&self->sources[SFIT_TRAIN_SOURCE]));
}

/* Folders with a part's word in their name, such as training_set. */
static sfit_status open_worded_parts(sfit_dataset *self, const sfit_names *folders, division *parts,
                                     sfit_error *error) {
    const char *rival = NULL;
    size_t bystanders = 0;
    *parts = (division){0};
    for (size_t i = 0; i < folders->count; i++) {
        const sfit_named named = sfit_read_name(sfit_name_at(folders, i));
        const char *partner = named.role == SFIT_ROLE_TRAIN ? partner_of(folders, &named) : NULL;
        bystanders += named.role == SFIT_ROLE_NONE;
        if (partner || (named.role == SFIT_ROLE_TRAIN && named.is_plain)) {
            rival = parts->train;
            *parts = (division){false, sfit_name_at(folders, i), partner};
        }
    }
    if (!parts->train || (!parts->validation && bystanders > MOST_BYSTANDERS)) {
        return SFIT_OK;
    }
    const bool may_be_class = !parts->validation || bystanders > MOST_BYSTANDERS;
    SFIT_TRY(open_part(self, SFIT_TRAIN_SOURCE, parts->train, may_be_class, error));
    const sfit_source *train = &self->sources[SFIT_TRAIN_SOURCE];
    parts->is_made = train->kind != NULL;
    if (parts->is_made && rival) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s could mean two things: \"%s\" and \"%s\" could be classes, or either "
                         "the training part. Name the parts \"train\" and \"test\", or give one "
                         "part's own folder; if they are classes, rename them",
                         self->path.text, rival, parts->train);
    }
    const bool lacks_labels = parts->is_made && parts->validation && self->spec.wants_labels &&
                              !train->labelled && train->targets == SFIT_NO_TARGETS &&
                              sfit_is_tree(train);
    return lacks_labels ? refuse_loose_parts(self, parts, error) : SFIT_OK;
}

/* Opens nothing if the folders are not parts. */
static sfit_status open_folder_parts(sfit_dataset *self, const sfit_names *folders, bool *divided,
                                     sfit_error *error) {
    division parts = {0};
    SFIT_TRY(open_named_parts(self, folders, &parts, error));
    if (!parts.is_made && is_newer(self)) {
        SFIT_TRY(open_worded_parts(self, folders, &parts, error));
    }
    *divided = parts.is_made;
    for (size_t i = 0; *divided && i < folders->count; i++) {
        const char *name = sfit_name_at(folders, i);
        if (name != parts.train && name != parts.validation) {
            note_unread(self, name);
        }
    }
    return *divided && parts.validation
               ? open_part(self, SFIT_VALIDATION_SOURCE, parts.validation, false, error)
               : SFIT_OK;
}

/* ---- The whole ----------------------------------------------------------------------------- */

static sfit_status refuse_file(const char *path, sfit_error *error) {
    SFIT_TRY(sfit_refuse_foreign(path, path, error));
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s is neither an image nor a safetensors or NumPy file; for IDX files give "
                     "their folder, and unpack an archive first",
                     path);
}

static sfit_status open_place(sfit_dataset *self, sfit_place *place, sfit_error *error) {
    const sfit_source_kind *kind = kind_of(place);
    if (!kind) {
        return refuse_file(place->path, error);
    }
    bool divided = false;
    place->holds_both_parts = kind->holds_both_parts && kind->holds_both_parts(place);
    if (place->holds_both_parts) {
        SFIT_TRY(open_source(self, SFIT_VALIDATION_SOURCE, kind, place, "", error));
    } else {
        SFIT_TRY(open_folder_parts(self, &place->listing.folders, &divided, error));
        SFIT_TRY(divided ? SFIT_OK : open_shard_parts(self, kind, place, &divided, error));
    }
    return divided ? SFIT_OK : open_source(self, SFIT_TRAIN_SOURCE, kind, place, "", error);
}

sfit_status sfit_dataset_open_sources(sfit_dataset *dataset, sfit_error *error) {
    sfit_place place;
    sfit_status status = visit(dataset, dataset->path.text, &place, error);
    if (status == SFIT_OK) {
        status = open_place(dataset, &place, error);
    }
    sfit_listing_free(&place.listing);
    return status;
}
