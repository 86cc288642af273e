/* The files of a source whose samples are files: in class folders, loose in one folder, or one. */
#ifndef SFIT_DATA_SOURCES_TREE_H
#define SFIT_DATA_SOURCES_TREE_H

#include <stdatomic.h>

#include "data/sources/source.h"

#define SFIT_MAX_FOLDER_DEPTH 32

typedef struct sfit_tree_folder {
    int64_t first;
    char *path; /* NULL if the one name is a whole path */
    sfit_names files;
    int32_t label, depth; /* 0 for loose files, and 1 for a class's own */
} sfit_tree_folder;

typedef struct sfit_tree {
    sfit_tree_folder *folders;
    size_t count, capacity;
    int64_t files;
    int64_t *firsts;  /* if a file may hold several samples: the index of each one's first */
    bool has_classes; /* whether or not they are wanted */
    _Atomic uint16_t *stamps; /* of each file as it was first read; 0 until then */
    /* Signs that the classes are not the folders that were taken for them. */
    bool has_parts_in_classes; /* a class has folders named as parts are */
    size_t like_classes;       /* that have the same two or more folders as the first */
    uint32_t first_class_crc;
} sfit_tree;

static inline bool sfit_is_tree(const sfit_source *source) {
    return source->kind == &sfit_image_source || source->kind == &sfit_frame_source;
}

/* The source's state must be an sfit_tree. Every file becomes one of its samples. */
sfit_status sfit_tree_list(sfit_source *source, sfit_place *place, sfit_error *error);

/* By its name, such as 7.xml or classes.txt. */
bool sfit_is_annotation(const char *name);
bool sfit_is_named_image(const char *name);

/* The files whose names pass the test. */
int64_t sfit_tree_count(const sfit_tree *tree, bool (*test)(const char *name));

/* Leaves out the files whose names pass the test, if they go with the others: if one is named
 * after a sample, or there are more than a run would skip. A stray one stays, to be skipped and
 * reported, since every file has its place in the order of an epoch and in a split. */
void sfit_tree_leave_out(sfit_source *source, bool (*test)(const char *name));

/* Call it once the list is final. */
sfit_status sfit_tree_watch(sfit_source *source, sfit_error *error);
/* Passes on the `status` of reading a file, unless the file has changed since it was first read. */
sfit_status sfit_tree_note_reading(const sfit_tree *tree, int64_t index, const sfit_file *file,
                                   sfit_status status, sfit_error *error);

sfit_status sfit_tree_find(const sfit_tree *tree, int64_t file, sfit_path *path, int32_t *label,
                           sfit_error *error);

/* For an sfit_source_kind. */
sfit_status sfit_tree_labels(const sfit_source *source, sfit_stretch samples, int32_t *labels,
                             sfit_error *error);
sfit_status sfit_tree_digest(const sfit_source *source, uint32_t *crc, sfit_error *error);
void sfit_tree_close(sfit_source *source);

#endif
