/* The files of a source whose samples are files: in class folders, loose in one folder, or one. */
#ifndef SFIT_DATA_SOURCES_TREE_H
#define SFIT_DATA_SOURCES_TREE_H

#include "data/sources/source.h"

#define SFIT_MAX_FOLDER_DEPTH 32

typedef struct sfit_tree_folder {
    int64_t first;
    char *path; /* NULL if the one name is a whole path */
    sfit_names files;
    int32_t label;
} sfit_tree_folder;

typedef struct sfit_tree {
    sfit_tree_folder *folders;
    size_t count, capacity;
    int64_t files;
    int64_t *firsts;  /* if a file may hold several samples: the index of each one's first */
    bool has_classes; /* whether or not they are wanted */
} sfit_tree;

/* The source's state must be an sfit_tree. Every file becomes one of its samples. */
sfit_status sfit_tree_list(sfit_source *source, sfit_place *place, sfit_error *error);

/* The files whose names pass the test. */
int64_t sfit_tree_count(const sfit_tree *tree, bool (*test)(const char *name));

sfit_status sfit_tree_find(const sfit_tree *tree, int64_t file, sfit_path *path, int32_t *label,
                           sfit_error *error);

/* For an sfit_source_kind. */
sfit_status sfit_tree_labels(const sfit_source *source, int32_t *labels, sfit_error *error);
sfit_status sfit_tree_digest(const sfit_source *source, uint32_t *crc, sfit_error *error);
void sfit_tree_close(sfit_source *source);

#endif
