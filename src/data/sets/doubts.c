/* Folders that were taken for classes and may be something else, and data that has no labels. */
#include <string.h>

#include "base/error.h"
#include "data/sets/dataset.h"
#include "data/sources/roles.h"
#include "data/sources/tree.h"

const char *sfit_advise_on_labels(const sfit_source *source) {
    if (!sfit_is_tree(source)) {
        return "give the arrays a tensor \"labels\" or \"targets\"";
    }
    if (source->spec->takes_masks && source->kind->gives_images) {
        return "put the images in a folder \"images\" and their masks in \"masks\" beside it, and "
               "give the folder that holds both";
    }
    sfit_path path = {""};
    if (source->samples > 0) {
        source->kind->locate(source, 0, &path);
    }
    if (strstr(path.text, "ILSVRC2012_val_")) {
        return "these are ImageNet's validation images as they are shipped, with their labels in "
               "the devkit; sort them into a folder for each class, as "
               "torchvision.datasets.ImageNet(root, split=\"val\") does";
    }
    return source->kind->gives_images
               ? "put the files in a folder for each class, since labels in their names or in a "
                 "table are not read"
               : "put the files in a folder for each class, or give each a key \"targets\", or "
                 "save one set with np.savez(path, x=inputs, y=labels)";
}

static const char *class_among(const sfit_names *classes, const char *words) {
    for (size_t i = 0; i < classes->count; i++) {
        const sfit_named named = sfit_read_name(sfit_name_at(classes, i));
        if (named.role == SFIT_ROLE_NONE && sfit_is_among(named.rest, words)) {
            return sfit_name_at(classes, i);
        }
    }
    return NULL;
}

static bool has_samples(const sfit_tree_folder *folder) {
    size_t i = 0;
    while (i < folder->files.count && sfit_is_annotation(sfit_name_at(&folder->files, i))) {
        i++;
    }
    return i < folder->files.count;
}

const char *sfit_find_lone_class(const sfit_source *source, bool *is_nested) {
    const sfit_tree *tree = source->state;
    int32_t label = -1;
    *is_nested = false;
    for (const sfit_tree_folder *folder = tree->folders; folder < tree->folders + tree->count;
         folder++) {
        if (!has_samples(folder)) {
            continue;
        }
        if (label >= 0 && folder->label != label) {
            return NULL;
        }
        label = folder->label;
        *is_nested |= folder->depth > 1;
    }
    return label >= 0 ? sfit_name_at(&source->class_names, (size_t)label) : NULL;
}

static sfit_status doubt_classes(const sfit_source *source, const char *path, sfit_error *error) {
    const sfit_tree *tree = source->state;
    const sfit_names *classes = &source->class_names;
    bool is_nested = false;
    const char *wrapper = sfit_find_lone_class(source, &is_nested);
    if (wrapper && is_nested) {
        sfit_path below;
        SFIT_TRY(sfit_path_join(path, wrapper, &below, error));
        return SFIT_FAIL(
            error, SFIT_INVALID,
            "%s could mean two things: its only folder of samples, \"%s\", could be a "
            "class, or the folders inside it could be the classes. For those, give %s; "
            "for one class, move the files up into \"%s\"",
            path, wrapper, below.text, wrapper);
    }
    if (tree->has_parts_in_classes) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s could mean two things: the training and test folders inside its "
                         "classes could be parts, or all be trained on. For parts, arrange it as "
                         "train/<class> and test/<class>; otherwise rename those folders",
                         path);
    }
    const char *images = class_among(classes, " images imgs jpegimages ");
    const char *answers = class_among(classes, " masks labels annotations segmentationclass ");
    if (images && answers) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s could mean two things: \"%s\" and \"%s\" could be classes, or inputs "
                         "and their answers. Masks need a model with a channel for each class at "
                         "each pixel, and the loss cross_entropy; for other answers save arrays "
                         "with \"targets\"; if they are classes, rename them",
                         path, images, answers);
    }
    return SFIT_OK;
}

sfit_status sfit_dataset_check_doubt(const sfit_dataset *dataset, sfit_error *error) {
    const sfit_source *source = sfit_first_source(dataset);
    if (dataset->spec.rules == SFIT_DATA_RULES_0_1_0 || dataset->has_known_classes ||
        !dataset->labelled || !sfit_is_tree(source)) {
        return SFIT_OK;
    }
    sfit_path path = dataset->path;
    if (source->origin[0]) {
        SFIT_TRY(sfit_path_join(dataset->path.text, source->origin, &path, error));
    }
    return doubt_classes(source, path.text, error);
}
