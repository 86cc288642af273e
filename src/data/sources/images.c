/* Images: in class folders, loose in one folder, or just one. */
#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/sources/tree.h"

/* Opening every file of a large set would take minutes on a network file system. */
#define MOST_FILES_OPENED 2048
#define USUAL_POOL_BYTES (UINT64_C(8) << 20U)
#define DECODED_AT_ONCE 8

static sfit_status measure(sfit_source *source, const char *path, uint64_t *most,
                           sfit_error *error) {
    sfit_file file;
    if (sfit_file_open(path, &file, NULL) != SFIT_OK) {
        return SFIT_OK; /* the loader names it */
    }
    sfit_image_support support = SFIT_NOT_AN_IMAGE;
    uint64_t bytes = 0;
    const sfit_status status = sfit_image_measure(&file, &support, &bytes, error);
    sfit_file_close(&file);
    source->has_added_formats |= support == SFIT_IMAGE_READ_AFTER_0_1_0;
    sfit_raise(most, bytes);
    return status;
}

/* The pool holds the largest WebP or TIFF, or several small ones. In a large set, those that are
 * named as another format must make do with the usual size. */
static sfit_status size_pool(sfit_source *source, sfit_error *error) {
    const sfit_tree *tree = source->state;
    const bool is_small = tree->files <= MOST_FILES_OPENED;
    uint64_t most = 0;
    for (const sfit_tree_folder *folder = tree->folders; folder < tree->folders + tree->count;
         folder++) {
        for (size_t i = 0; i < folder->files.count; i++) {
            const char *name = sfit_name_at(&folder->files, i);
            sfit_path path;
            source->has_added_formats |= sfit_has_ending(name, " ppm pgm pbm pnm ");
            if (is_small || sfit_has_ending(name, " webp tif tiff ")) {
                SFIT_TRY(sfit_path_join(folder->path, name, &path, error));
                SFIT_TRY(measure(source, path.text, &most, error));
            }
        }
    }
    const uint64_t several = DECODED_AT_ONCE * most;
    source->pool_bytes = is_small && several < USUAL_POOL_BYTES ? several : USUAL_POOL_BYTES;
    sfit_raise(&source->pool_bytes, most);
    return SFIT_OK;
}

static sfit_image_support newest_read(const sfit_source *source) {
    return source->spec->rules > SFIT_DATA_RULES_0_1_0 ? SFIT_IMAGE_READ_AFTER_0_1_0
                                                       : SFIT_IMAGE_READ;
}

static sfit_status open_images(sfit_source *source, sfit_place *place, sfit_error *error) {
    const sfit_tree *tree = source->state;
    const char *loose = place->is_folder ? "loose images" : "an image";
    source->layout = source->labelled ? "images in class folders" : loose;
    source->layout = tree->has_classes && !source->labelled ? "images in folders" : source->layout;
    if (source->samples == 0) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_source_require_images(source, place->path, error));
    return newest_read(source) > SFIT_IMAGE_READ ? size_pool(source, error) : SFIT_OK;
}

static sfit_status read_image(const sfit_source *source, int64_t index, sfit_sample *sample,
                              sfit_error *error) {
    sfit_path path;
    sfit_file file;
    SFIT_TRY(sfit_tree_find(source->state, index, &path, &sample->label, error));
    SFIT_TRY(sfit_file_open(path.text, &file, error));
    sfit_canvas canvas = sfit_sample_canvas(source, sample);
    const sfit_status status = sfit_image_read(&file, newest_read(source), &canvas, error);
    sfit_file_close(&file);
    return sfit_tree_note_reading(source->state, index, &file, status, error);
}

static int64_t locate_image(const sfit_source *source, int64_t index, sfit_path *path) {
    int32_t label = 0;
    (void)sfit_tree_find(source->state, index, path, &label, NULL);
    return -1;
}

const sfit_source_kind sfit_image_source = {
    .name = "images",
    .gives_images = true,
    .open = open_images,
    .read = read_image,
    .labels = sfit_tree_labels,
    .locate = locate_image,
    .digest = sfit_tree_digest,
    .close = sfit_tree_close,
};
