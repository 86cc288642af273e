/* The folder that a training run writes. */
#ifndef SFIT_TOOL_RUN_FOLDER_H
#define SFIT_TOOL_RUN_FOLDER_H

#include "spikefit.h"

#include <dirent.h>
#include <jansson.h>
#include <limits.h>

/* Start from {0}. */
typedef struct sfit_run_folder {
    const char *path; /* borrowed */
    bool overwrite, resume;
    char weights[PATH_MAX], best[PATH_MAX], metrics[PATH_MAX], settings[PATH_MAX];
    char checkpoint[PATH_MAX], previous[PATH_MAX], page[PATH_MAX], lock[PATH_MAX];
    char evaluation[PATH_MAX];
    bool has_checkpoint; /* either of the two */
    DIR *opened;
    bool has_lock;
    int lock_descriptor; /* with `has_lock` */
} sfit_run_folder;

/* Fills in the paths. The rest is for the first rank alone. */
sfit_status sfit_run_folder_name(sfit_run_folder *folder, sfit_error *error);

/* Whether the folder is a run's, and the file is its last or its best weights. */
bool sfit_run_folder_has_weights(const sfit_run_folder *folder, const char *file);
/* Replaces one of the folder's JSON files. NULL means that memory ran out. */
sfit_status sfit_run_folder_write(const char *path, const json_t *content, sfit_error *error);

/* Refuses a folder that holds a run, unless that may be resumed or overwritten. If the folder
 * exists, other runs are kept out of it until it is closed. Changes none of its files. */
sfit_status sfit_run_folder_check(sfit_run_folder *folder, sfit_error *error);

/* Makes and locks the folder if it is new, and writes run.json. */
sfit_status sfit_run_folder_open(sfit_run_folder *folder, const json_t *settings,
                                 sfit_error *error);

/* Removes the best weights, if there are any. */
sfit_status sfit_run_folder_drop_best(const sfit_run_folder *folder, sfit_error *error);

void sfit_run_folder_close(sfit_run_folder *folder);

#endif
