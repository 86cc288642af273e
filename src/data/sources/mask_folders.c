/* The parts may lie around the two folders, inside them, or in their names:
 *
 *     train/images, train/masks      images/train, masks/train      train_images, train_masks
 *
 * The first is sets/layout.c's business, which then opens each part as a place of its own. */
#include "data/sources/mask_folders.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "data/sources/roles.h"

/* Of several folders, the one with the earliest of these is taken: Pascal VOC's "Annotations" holds
 * boxes, and its masks are in "SegmentationClass". */
static const char *const MASK_WORDS[] = {
    " mask masks trimap trimaps ",
    " segmentationclass segmentation segmentations seg segs ",
    " gt gts gtfine groundtruth groundtruths ",
    " label labels target targets ",
    " annotation annotations annot annots ann anndir ",
};
#define MASK_RANKS (sizeof MASK_WORDS / sizeof *MASK_WORDS)
#define IMAGE_WORDS " jpegimages leftimgbit input inputs rgb photos "

typedef struct pair {
    const char *images, *masks;
} pair;

/* CamVid's "trainannot" is one word. */
static sfit_named read_folder(const char *name) {
    const size_t length = strlen(name);
    const size_t ending = strlen("annot");
    char spaced[256];
    if (length > ending && length < sizeof spaced - 1 && sfit_path_ends_with(name, "annot")) {
        snprintf(spaced, sizeof spaced, "%.*s_annot", (int)(length - ending), name);
        return sfit_read_name(spaced);
    }
    return sfit_read_name(name);
}

static size_t mask_rank(const sfit_named *named) {
    size_t rank = 0;
    while (rank < MASK_RANKS && !sfit_is_among(named->rest, MASK_WORDS[rank])) {
        rank++;
    }
    return rank;
}

/* Both are NULL unless both are there. */
static pair pair_among(const sfit_names *folders, sfit_role role) {
    pair found = {0};
    size_t best = MASK_RANKS;
    bool says_images = false; /* and is not merely a "data" beside them */
    for (size_t i = 0; i < folders->count; i++) {
        const char *name = sfit_name_at(folders, i);
        const sfit_named named = read_folder(name);
        const bool says = sfit_is_among(named.rest, IMAGE_WORDS "images image imgs img imgdir ");
        const bool is_plain = named.is_plain && (named.rest[0] || role != SFIT_ROLE_NONE);
        if (named.role != role) {
            continue;
        }
        if (mask_rank(&named) < best) {
            best = mask_rank(&named);
            found.masks = name;
        } else if (!says_images && (says || (is_plain && !found.images))) {
            says_images = says;
            found.images = name;
        }
    }
    return found.images && found.masks ? found : (pair){0};
}

bool sfit_has_mask_folders(const sfit_place *place) {
    bool has = false;
    for (int role = 0; role < SFIT_PART_ROLES; role++) {
        has |= pair_among(&place->listing.folders, (sfit_role)role).images != NULL;
    }
    return has;
}

static const char *part_among(const sfit_names *folders, sfit_role role) {
    for (size_t i = 0; i < folders->count; i++) {
        const sfit_named named = sfit_read_name(sfit_name_at(folders, i));
        if (named.role == role && (named.is_plain || mask_rank(&named) < MASK_RANKS)) {
            return sfit_name_at(folders, i);
        }
    }
    return NULL;
}

/* Sets the paths, to inside `outer` if there is an `inner`. */
static sfit_status take(const sfit_place *place, pair outer, pair inner, sfit_mask_folders *found,
                        sfit_error *error) {
    sfit_path images;
    sfit_path masks;
    SFIT_TRY(sfit_path_join(inner.images ? outer.images : NULL,
                            inner.images ? inner.images : outer.images, &images, error));
    SFIT_TRY(sfit_path_join(inner.masks ? outer.masks : NULL,
                            inner.masks ? inner.masks : outer.masks, &masks, error));
    snprintf(found->origin, sizeof found->origin, "%.44s and %.44s", images.text, masks.text);
    found->exist = true;
    SFIT_TRY(sfit_path_join(place->path, images.text, &found->images, error));
    return sfit_path_join(place->path, masks.text, &found->masks, error);
}

/* The roles whose folders serve a part, the first that is there. */
static int first_role(sfit_part part) {
    return part == SFIT_PART_TRAIN ? SFIT_ROLE_TRAIN : SFIT_ROLE_VALIDATION;
}

static int last_role(sfit_part part) {
    return part == SFIT_PART_TRAIN ? SFIT_ROLE_TRAIN : SFIT_ROLE_TEST;
}

static pair parts_inside(const sfit_listing *images, const sfit_listing *masks, sfit_part part) {
    for (int role = first_role(part); role <= last_role(part); role++) {
        const pair inner = {part_among(&images->folders, (sfit_role)role),
                            part_among(&masks->folders, (sfit_role)role)};
        if (inner.images && inner.masks) {
            return inner;
        }
    }
    return (pair){0};
}

static sfit_status look_inside(const sfit_place *place, pair outer, sfit_part part,
                               sfit_mask_folders *found, sfit_error *error) {
    sfit_listing images = {0};
    sfit_listing masks = {0};
    SFIT_TRY(take(place, outer, (pair){0}, found, error));
    sfit_status status = sfit_list_folder(place->spec->hooks, found->images.text, &images, error);
    if (status == SFIT_OK) {
        status = sfit_list_folder(place->spec->hooks, found->masks.text, &masks, error);
    }
    const pair inner = parts_inside(&images, &masks, part);
    const bool has_parts = parts_inside(&images, &masks, SFIT_PART_TRAIN).images ||
                           parts_inside(&images, &masks, SFIT_PART_VALIDATION).images;
    found->exist = !has_parts && part == SFIT_PART_TRAIN;
    if (status == SFIT_OK && inner.images) {
        status = take(place, outer, inner, found, error);
    }
    sfit_listing_free(&images);
    sfit_listing_free(&masks);
    return status;
}

sfit_status sfit_find_mask_folders(const sfit_place *place, sfit_part part,
                                   sfit_mask_folders *found, sfit_error *error) {
    const sfit_names *folders = &place->listing.folders;
    found->exist = false;
    for (int role = first_role(part); role <= last_role(part); role++) {
        const pair named = pair_among(folders, (sfit_role)role);
        if (named.images) {
            return take(place, named, (pair){0}, found, error);
        }
    }
    const pair plain = pair_among(folders, SFIT_ROLE_NONE);
    if (!plain.images) {
        return SFIT_OK;
    }
    return place->holds_both_parts ? look_inside(place, plain, part, found, error)
                                   : take(place, plain, (pair){0}, found, error);
}
