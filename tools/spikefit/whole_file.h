/* A text file that takes the place of another only once it is whole. */
#ifndef SFIT_TOOL_WHOLE_FILE_H
#define SFIT_TOOL_WHOLE_FILE_H

#include "spikefit.h"

#include <stdio.h>

/* Start from {0}. */
typedef struct sfit_whole_file {
    FILE *stream;
    const char *path; /* borrowed */
    char *partial_path;
    bool is_committed;
} sfit_whole_file;

/* SFIT_INVALID if nothing can be written there. */
sfit_status sfit_whole_file_begin(sfit_whole_file *file, const char *path, sfit_error *error);
sfit_status sfit_whole_file_commit(sfit_whole_file *file, sfit_error *error);
/* Removes what was not committed. */
void sfit_whole_file_end(sfit_whole_file *file);

/* Returns `status`, with the message "cannot write <path>: <what errno says>". */
sfit_status sfit_fail_to_write(const char *path, sfit_status status, sfit_error *error);

#endif
