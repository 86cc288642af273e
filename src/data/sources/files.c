/* Samples that are files. Once they are listed, their content tells which kind they are. */
#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/formats/npy.h"
#include "data/sources/tree.h"

#define FILES_SNIFFED 15

static bool is_array_file(const char *name) {
    return sfit_path_ends_with(name, "-ubyte") || sfit_path_ends_with(name, "-ubyte.gz") ||
           sfit_path_ends_with(name, ".safetensors");
}

static bool recognises(const sfit_place *place) {
    return place->is_folder || sfit_is_image(place->path) || sfit_is_numpy_file(place->path);
}

/* Files may come in pairs, an array and a picture of it, so a tie goes to what the model takes. */
static const sfit_source_kind *kind_of_most(const sfit_source *source) {
    const sfit_tree *tree = source->state;
    const int64_t sniffed = sfit_min(tree->files, FILES_SNIFFED);
    int arrays = 0;
    int images = 0;
    for (int64_t i = 0; i < sniffed; i++) {
        sfit_path path;
        int32_t label = 0;
        if (sfit_tree_find(tree, tree->files * i / sniffed, &path, &label, NULL) == SFIT_OK) {
            arrays += sfit_is_numpy_file(path.text);
            images += sfit_is_image(path.text);
        }
    }
    return arrays > (source->spec->takes_images ? images : 0) ? &sfit_frame_source
                                                              : &sfit_image_source;
}

static sfit_status open_files(sfit_source *source, sfit_place *place, sfit_error *error) {
    SFIT_TRY(sfit_tree_list(source, place, error));
    if (2 * sfit_tree_count(source->state, is_array_file) > source->samples) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s holds IDX or safetensors files, not images; give the folder that they "
                         "are directly in",
                         place->path);
    }
    source->kind = kind_of_most(source);
    return source->kind->open(source, place, error);
}

const sfit_source_kind sfit_file_source = {
    .state_size = sizeof(sfit_tree),
    .recognises = recognises,
    .open = open_files,
    .close = sfit_tree_close,
};
