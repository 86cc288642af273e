/* Images: in class folders, loose in one folder, or just one. */
#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/sources/tree.h"

static sfit_status open_images(sfit_source *source, sfit_place *place, sfit_error *error) {
    return source->samples ? sfit_source_require_images(source, place->path, error) : SFIT_OK;
}

static sfit_status read_image(const sfit_source *source, int64_t index, sfit_sample *sample,
                              sfit_error *error) {
    sfit_path path;
    sfit_file file;
    SFIT_TRY(sfit_tree_find(source->state, index, &path, &sample->label, error));
    SFIT_TRY(sfit_file_open(path.text, &file, error));
    sfit_canvas canvas = sfit_sample_canvas(source, sample);
    const sfit_status status = sfit_image_read(&file, &canvas, error);
    sfit_file_close(&file);
    return status;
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
