/* Images with a mask each, in two folders. The files are paired by their names. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/sources/mask_folders.h"
#include "data/sources/tree.h"

enum {
    IMAGES,
    MASKS,
    SIDES
};

typedef struct pairing {
    uint32_t files[SIDES];
} pairing;

typedef struct masked_images {
    sfit_sample_spec unlabelled; /* so that folders inside the two are not taken for classes */
    sfit_source sides[SIDES];
    sfit_tree trees[SIDES];
    size_t root_lengths[SIDES];
    pairing *pairs;
} masked_images;

/* ---- Pairing ------------------------------------------------------------------------------- */

/* A file, by the part of its name that it shares with its partner. */
typedef struct entry {
    const char *stem, *folder; /* the folder is below the side's own */
    uint32_t length, file;
} entry;

static const char *const ENDINGS[] = {"gtFine_labelIds",
                                      "leftImg8bit",
                                      "segmentation",
                                      "masks",
                                      "mask",
                                      "labels",
                                      "label",
                                      "seg",
                                      "gt",
                                      "image",
                                      "img",
                                      "sat",
                                      "L",
                                      NULL};
static const char *const BEGINNINGS[] = {"mask", "label", "seg", "gt", "image", "img", NULL};

static bool is_joint(char letter) {
    return letter && strchr("_-. ", letter);
}

/* "7.png", "7_mask.png" and "mask_7.png" all go with "7.jpg". So does "7.jpg.png". */
static entry entry_of(const char *name) {
    size_t length = (size_t)(strrchr(name, '.') - name);
    char stem[256];
    snprintf(stem, sizeof stem, "%.*s", (int)length, name);
    length = sfit_is_named_image(stem) ? (size_t)(strrchr(stem, '.') - stem) : length;
    for (const char *const *word = ENDINGS; *word; word++) {
        const size_t size = strlen(*word);
        if (length > size + 1 && is_joint(name[length - size - 1]) &&
            strncasecmp(name + length - size, *word, size) == 0) {
            length -= size + 1;
            break;
        }
    }
    for (const char *const *word = BEGINNINGS; *word; word++) {
        const size_t size = strlen(*word);
        if (length > size + 1 && is_joint(name[size]) && strncasecmp(name, *word, size) == 0) {
            return (entry){.stem = name + size + 1, .length = (uint32_t)(length - size - 1)};
        }
    }
    return (entry){.stem = name, .length = (uint32_t)length};
}

static int compare_stems(const entry *a, const entry *b) {
    const int order = memcmp(a->stem, b->stem, a->length < b->length ? a->length : b->length);
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

static int compare_entries(const void *first, const void *second) {
    const entry *a = first;
    const entry *b = second;
    const int order = compare_stems(a, b);
    return order ? order : (a->file > b->file) - (a->file < b->file);
}

typedef struct entries {
    entry *at;
    size_t count;
} entries;

/* Of the files that are named as images, in the order of their stems. */
static entries list_entries(const masked_images *self, int side) {
    const sfit_tree *tree = &self->trees[side];
    entries list = {sfit_allocate(self->unlabelled.hooks, (size_t)tree->files + 1, sizeof(entry)),
                    0};
    for (size_t i = 0; list.at && i < tree->count; i++) {
        const sfit_tree_folder *folder = &tree->folders[i];
        for (size_t file = 0; file < folder->files.count; file++) {
            if (sfit_is_named_image(sfit_name_at(&folder->files, file))) {
                entry *made = &list.at[list.count++];
                *made = entry_of(sfit_name_at(&folder->files, file));
                made->folder = folder->path + self->root_lengths[side];
                made->file = (uint32_t)(folder->first + (int64_t)file);
            }
        }
    }
    if (list.at) {
        qsort(list.at, list.count, sizeof *list.at, compare_entries);
    }
    return list;
}

/* Takes those from the front of the list that have this stem, passing over any before them. */
static entries take_namesakes(entries *list, const entry *like) {
    for (; list->count > 0 && compare_stems(list->at, like) < 0; list->count--) {
        list->at++;
    }
    entries run = {list->at, 0};
    while (run.count < list->count && compare_stems(&run.at[run.count], like) == 0) {
        run.count++;
    }
    *list = (entries){list->at + run.count, list->count - run.count};
    return run;
}

static sfit_path path_of(const masked_images *self, int side, uint32_t file) {
    sfit_path path = {""};
    int32_t label = 0;
    (void)sfit_tree_find(&self->trees[side], file, &path, &label, NULL);
    return path;
}

/* Where names repeat, as the frames of several videos do, the folders must agree too. */
static sfit_status choose_mask(sfit_source *source, const entry *image, bool repeats, entries masks,
                               sfit_error *error) {
    masked_images *self = source->state;
    const entry *chosen = NULL;
    for (const entry *mask = masks.at; mask < masks.at + masks.count; mask++) {
        if (repeats && strcmp(mask->folder, image->folder) != 0) {
            continue;
        }
        if (chosen) {
            return SFIT_FAIL(error, SFIT_INVALID,
                             "%s has two masks, %s and %s; keep one, which holds all the classes",
                             path_of(self, IMAGES, image->file).text,
                             path_of(self, MASKS, chosen->file).text,
                             path_of(self, MASKS, mask->file).text);
        }
        chosen = mask;
    }
    if (chosen) {
        self->pairs[source->samples++] = (pairing){{image->file, chosen->file}};
    } else if (source->unpaired++ == 0) {
        snprintf(source->first_unpaired, sizeof source->first_unpaired, "%s%s%.*s",
                 image->folder + (*image->folder == '/'), *image->folder ? "/" : "",
                 (int)image->length, image->stem);
    }
    return SFIT_OK;
}

static sfit_status match(sfit_source *source, entries images, entries masks, sfit_error *error) {
    while (images.count > 0) {
        const entry first = *images.at;
        const entries alike = take_namesakes(&images, &first);
        const entries theirs = take_namesakes(&masks, &first);
        for (size_t i = 0; i < alike.count; i++) {
            SFIT_TRY(choose_mask(source, &alike.at[i], alike.count > 1, theirs, error));
        }
    }
    return SFIT_OK;
}

static sfit_status pair_files(sfit_source *source, sfit_error *error) {
    masked_images *self = source->state;
    const entries images = list_entries(self, IMAGES);
    const entries masks = list_entries(self, MASKS);
    self->pairs = sfit_allocate(source->spec->hooks, images.count + 1, sizeof *self->pairs);
    source->bytes += images.count * sizeof *self->pairs;
    source->header_bytes = 2 * (images.count + masks.count) * sizeof(entry); /* qsort copies them */
    const sfit_status status = images.at && masks.at && self->pairs
                                   ? match(source, images, masks, error)
                                   : SFIT_FAIL_MEMORY(error);
    sfit_release(images.at);
    sfit_release(masks.at);
    return status;
}

/* ---- Opening ------------------------------------------------------------------------------- */

static bool recognises(const sfit_place *place) {
    return place->spec->takes_masks && place->spec->takes_images &&
           place->spec->rules > SFIT_DATA_RULES_0_1_0 && sfit_has_mask_folders(place);
}

static bool holds_both_parts(const sfit_place *place) {
    (void)place;
    return true;
}

static sfit_status open_side(sfit_source *source, int side, const char *path, sfit_error *error) {
    masked_images *self = source->state;
    sfit_source *own = &self->sides[side];
    *own = (sfit_source){
        .kind = &sfit_image_source, .spec = &self->unlabelled, .state = &self->trees[side]};
    self->root_lengths[side] = strlen(path);
    sfit_place place = {.spec = own->spec, .path = path, .is_folder = true};
    sfit_status status = sfit_list_folder(own->spec->hooks, path, &place.listing, error);
    status = status == SFIT_OK ? sfit_tree_list(own, &place, error) : status;
    status = status == SFIT_OK ? sfit_tree_watch(own, error) : status;
    status = status == SFIT_OK ? own->kind->open(own, &place, error) : status;
    sfit_listing_free(&place.listing);
    source->bytes += own->bytes;
    sfit_raise(&source->pool_bytes, own->pool_bytes);
    return status;
}

static sfit_status open_masked(sfit_source *source, sfit_place *place, sfit_error *error) {
    masked_images *self = source->state;
    self->unlabelled = *source->spec;
    self->unlabelled.wants_labels = false;
    source->layout = "images with masks";
    source->targets = source->spec->wants_labels ? SFIT_MASK_TARGETS : SFIT_NO_TARGETS;
    sfit_mask_folders folders;
    SFIT_TRY(sfit_find_mask_folders(place, source->part, &folders, error));
    if (!folders.exist) {
        return SFIT_OK;
    }
    if (place->holds_both_parts) {
        snprintf(source->origin, sizeof source->origin, "%s", folders.origin);
    }
    SFIT_TRY(open_side(source, IMAGES, folders.images.text, error));
    SFIT_TRY(open_side(source, MASKS, folders.masks.text, error));
    SFIT_TRY(pair_files(source, error));
    if (source->samples == 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "no image in %s has a mask in %s; a mask is an image file with the same "
                         "name, such as 7.png or 7_mask.png for 7.jpg",
                         folders.images.text, folders.masks.text);
    }
    return SFIT_OK;
}

static void close_masked(sfit_source *source) {
    masked_images *self = source->state;
    for (sfit_source *side = self->sides; side < self->sides + SIDES; side++) {
        if (side->state) {
            sfit_tree_close(side);
        }
    }
    sfit_release(self->pairs);
}

/* ---- Reading ------------------------------------------------------------------------------- */

static sfit_status decode(const masked_images *self, int side, uint32_t index, sfit_canvas *canvas,
                          sfit_error *error) {
    const sfit_path path = path_of(self, side, index);
    sfit_file file;
    SFIT_TRY(sfit_file_open(path.text, &file, error));
    const sfit_status status = sfit_image_read(&file, SFIT_IMAGE_READ_AFTER_0_1_0, canvas, error);
    sfit_file_close(&file);
    return sfit_tree_note_reading(&self->trees[side], index, &file, status, error);
}

/* A mask may have been saved smaller than its image, which rounds each of its sides. */
static sfit_status check_proportions(const sfit_canvas *image, const sfit_canvas *mask,
                                     const char *path, sfit_error *error) {
    const int64_t skew =
        (int64_t)image->width * mask->height - (int64_t)image->height * mask->width;
    const int64_t slack = sfit_max(image->width + image->height, mask->width + mask->height);
    if (llabs(skew) < slack) {
        return SFIT_OK;
    }
    return SFIT_FAIL(error, SFIT_INVALID,
                     "%s is %d pixels wide and %d high, but its image is %d and %d; save both with "
                     "the same proportions, and turned the same way",
                     path, mask->width, mask->height, image->width, image->height);
}

static sfit_status read_masked(const sfit_source *source, int64_t index, sfit_sample *sample,
                               sfit_error *error) {
    const masked_images *self = source->state;
    const sfit_sample_spec *spec = source->spec;
    const uint32_t *files = self->pairs[index].files;
    sfit_canvas image = sfit_sample_canvas(source, sample);
    SFIT_TRY(decode(self, IMAGES, files[IMAGES], &image, error));
    if (source->targets == SFIT_NO_TARGETS) {
        return SFIT_OK;
    }
    sfit_mask_canvas labels = {
        .code = &spec->mask_code,
        .mask = {sample->targets, 1, spec->output.height, spec->output.width},
        .view = image.view};
    sfit_canvas mask = {.workspace = sample->workspace, .pool = sample->pool, .mask = &labels};
    sfit_workspace_clear(sample->workspace);
    const sfit_status status = decode(self, MASKS, files[MASKS], &mask, error);
    if (status == SFIT_INVALID) {
        sfit_error_prefix(error, "its mask");
    }
    SFIT_TRY(status);
    const sfit_path path = path_of(self, MASKS, files[MASKS]);
    sample->is_spoiled = check_proportions(&image, &mask, path.text, error) != SFIT_OK ||
                         sfit_mask_check(&labels, path.text, error) != SFIT_OK;
    return sample->is_spoiled ? SFIT_INVALID : SFIT_OK;
}

static int64_t locate_masked(const sfit_source *source, int64_t index, sfit_path *path) {
    const masked_images *self = source->state;
    *path = path_of(self, IMAGES, self->pairs[index].files[IMAGES]);
    return -1;
}

static sfit_status digest_masked(const sfit_source *source, uint32_t *crc, sfit_error *error) {
    const masked_images *self = source->state;
    SFIT_TRY(sfit_tree_digest(&self->sides[IMAGES], crc, error));
    return sfit_tree_digest(&self->sides[MASKS], crc, error);
}

const sfit_source_kind sfit_masked_image_source = {
    .name = "images",
    .state_size = sizeof(masked_images),
    .gives_images = true,
    .recognises = recognises,
    .holds_both_parts = holds_both_parts,
    .open = open_masked,
    .read = read_masked,
    .locate = locate_masked,
    .digest = digest_masked,
    .close = close_masked,
};
