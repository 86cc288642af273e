/* Samples that are files. Once they are listed, their content tells which kind they are. */
#include <string.h>

#include "base/error.h"
#include "data/formats/image/image.h"
#include "data/formats/npy.h"
#include "data/sources/roles.h"
#include "data/sources/tree.h"

#define FILES_SNIFFED 15

/* ---- What a file's name says --------------------------------------------------------------- */

static bool is_array_file(const char *name) {
    return sfit_path_ends_with(name, "-ubyte") || sfit_path_ends_with(name, "-ubyte.gz") ||
           sfit_path_ends_with(name, ".safetensors");
}

bool sfit_is_annotation(const char *name) {
    return sfit_has_ending(name, " xml json jsonl txt csv tsv yaml yml md mat xmp cat pts seg "
                                 "caption cls lab label aae ");
}

static bool is_named_numpy(const char *name) {
    return sfit_has_ending(name, " npy npz ");
}

bool sfit_is_named_image(const char *name) {
    return sfit_has_ending(name, " jpg jpeg png gif bmp webp tif tiff ppm pgm pbm pnm ");
}

/* Such as y_train.npy, or kmnist-train-labels.npz. */
static bool is_named_labels(const char *name) {
    const sfit_named named = sfit_read_name(name);
    return is_named_numpy(name) &&
           (sfit_is_among(named.rest, " ynpy ynpz ") || strstr(named.rest, "labelsnp"));
}

#define SAVE_FRAMES "save each sample with np.save(path, array), in a folder for each class"

/* What people have that cannot be read. */
static const struct {
    const char *endings, *what, *remedy;
} foreign[] = {
    {" bin aedat aedat2 aedat3 aedat4 dat es raw evt ", "raw events or other raw bytes",
     "integrate events into frames first, with SpikingJelly's data_type=\"frame\" or Tonic's "
     "ToFrame, and " SAVE_FRAMES},
    {" pt pth pkl pickle ", "pickles, as torch.save writes",
     "load them in Python and " SAVE_FRAMES},
    {" h5 hdf5 mat ", "HDF5 or MATLAB data", "load it in Python and " SAVE_FRAMES},
    {" wav flac mp3 ogg ", "sound", "compute its features or spikes, and " SAVE_FRAMES},
    {" mp4 avi mov mkv webm ", "video", "decode its frames, and " SAVE_FRAMES},
    {" csv tsv parquet arrow xlsx ", "tables",
     "save the numbers with np.savez(path, x=inputs, y=labels)"},
    {" zip tar gz tgz bz2 xz 7z rar ", "archives", "unpack them first"},
};

sfit_status sfit_refuse_foreign(const char *path, const char *example, sfit_error *error) {
    for (size_t i = 0; i < sizeof foreign / sizeof *foreign; i++) {
        if (sfit_has_ending(example, foreign[i].endings)) {
            return SFIT_FAIL(error, SFIT_INVALID, "%s holds %s (%s), which cannot be read; %s",
                             path, foreign[i].what, strrchr(example, '.'), foreign[i].remedy);
        }
    }
    return SFIT_OK;
}

/* ---- What its content says ----------------------------------------------------------------- */

typedef struct census {
    int arrays, images;
    int readable;
    sfit_path unreadable; /* the last that is not, or one that is known to be foreign */
} census;

static void sniff(const sfit_tree *tree, census *found) {
    *found = (census){0};
    const int64_t sniffed = sfit_min(tree->files, FILES_SNIFFED);
    for (int64_t i = 0; i < sniffed; i++) {
        sfit_path path;
        int32_t label = 0;
        if (sfit_tree_find(tree, tree->files * i / sniffed, &path, &label, NULL) != SFIT_OK) {
            continue;
        }
        const bool is_array = sfit_is_numpy_file(path.text);
        const sfit_image_support support = sfit_image_support_of(path.text);
        found->arrays += is_array;
        found->images += support != SFIT_NOT_AN_IMAGE;
        if (is_array || support > SFIT_IMAGE_UNREADABLE) {
            found->readable++;
        } else if (sfit_refuse_foreign("", found->unreadable.text, NULL) == SFIT_OK) {
            found->unreadable = path;
        }
    }
}

/* A model of images is let through to files of no known kind, so that each is named as it is
 * skipped. */
static sfit_status refuse_unreadable(const sfit_source *source, const census *found,
                                     const char *path, sfit_error *error) {
    const sfit_tree *tree = source->state;
    if (tree->files == 0 || found->readable > 0 || sfit_tree_count(tree, sfit_is_named_image) > 0) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_refuse_foreign(path, found->unreadable.text, error));
    return source->spec->takes_images || found->images > 0
               ? SFIT_OK
               : SFIT_FAIL(
                     error, SFIT_INVALID,
                     "%s holds neither images nor NumPy arrays, but such files as %s; " SAVE_FRAMES,
                     path, found->unreadable.text);
}

/* ---- Opening ------------------------------------------------------------------------------- */

static bool recognises(const sfit_place *place) {
    return place->is_folder || sfit_is_image(place->path) || sfit_is_numpy_file(place->path);
}

static sfit_status choose_kind(sfit_source *source, const char *path, sfit_error *error) {
    const bool is_newer = source->spec->rules > SFIT_DATA_RULES_0_1_0;
    if (is_newer) {
        sfit_tree_leave_out(source, sfit_is_annotation);
    }
    census found;
    sniff(source->state, &found);
    SFIT_TRY(is_newer ? refuse_unreadable(source, &found, path, error) : SFIT_OK);
    /* Files may come in pairs, an array and a picture of it, so a tie goes to what the model takes.
     */
    const bool are_arrays = found.arrays > (source->spec->takes_images ? found.images : 0);
    source->kind = are_arrays ? &sfit_frame_source : &sfit_image_source;
    if (is_newer) {
        sfit_tree_leave_out(source, are_arrays ? sfit_is_named_image : is_named_numpy);
    }
    return SFIT_OK;
}

static sfit_status open_files(sfit_source *source, sfit_place *place, sfit_error *error) {
    SFIT_TRY(sfit_tree_list(source, place, error));
    if (2 * sfit_tree_count(source->state, is_array_file) > source->samples) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s holds IDX or safetensors files, not images; give the folder that they "
                         "are directly in",
                         place->path);
    }
    SFIT_TRY(choose_kind(source, place->path, error));
    SFIT_TRY(sfit_tree_watch(source, error));
    const sfit_status status = source->kind->open(source, place, error);
    if (status == SFIT_INVALID && source->kind == &sfit_frame_source && !source->labelled &&
        source->spec->wants_labels && sfit_tree_count(source->state, is_named_labels) > 0) {
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "%s has its inputs and labels in separate NumPy files; save them as one "
            "set, with np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)",
            place->path);
    }
    return status;
}

const sfit_source_kind sfit_file_source = {
    .state_size = sizeof(sfit_tree),
    .recognises = recognises,
    .is_shard = is_named_numpy,
    .open = open_files,
    .close = sfit_tree_close,
};
