/* Files: reading at an offset, replacing atomically, and scratch space on disk. Every message
 * names the file. */
#ifndef SFIT_DATA_FILE_H
#define SFIT_DATA_FILE_H

#include "spikefit.h"

typedef struct sfit_file {
    int descriptor;
    uint64_t size;
    const char *path; /* borrowed */
    uint64_t stamp;   /* of its size and the time of its last change; 0 for a scratch file */
} sfit_file;

#define SFIT_NO_FILE ((sfit_file){.descriptor = -1})

typedef struct sfit_path {
    char text[4096];
} sfit_path;

/* With no `folder` it copies `name`. */
sfit_status sfit_path_join(const char *folder, const char *name, sfit_path *path,
                           sfit_error *error);
/* For a path that the user gave: SFIT_INVALID unless it is a file or a folder that they can read.
 */
sfit_status sfit_path_check(const char *path, bool *is_folder, sfit_error *error);
/* Ignores case. */
bool sfit_path_ends_with(const char *path, const char *ending);
/* Whether what follows the last dot is, in any case, one of `endings`, such as " jpg png ". */
bool sfit_has_ending(const char *path, const char *endings);

/* SFIT_IO, for a file that is no longer what it was. */
sfit_status sfit_fail_changed(const char *path, sfit_error *error);
/* SFIT_IO, with the message "cannot <action> <path>: <what errno says>". */
sfit_status sfit_fail_errno(const char *action, const char *path, sfit_error *error);

/* For `do status = ...; while (sfit_retry(status, &attempts))`. After SFIT_IO it pauses and returns
 * true, three times at most and for about a second in all. */
bool sfit_retry(sfit_status status, int *attempts);

/* Opens a regular file. These fail only with SFIT_IO. */
sfit_status sfit_file_open(const char *path, sfit_file *file, sfit_error *error);
sfit_status sfit_file_read(const sfit_file *file, uint64_t offset, void *data, size_t bytes,
                           sfit_error *error);
sfit_status sfit_file_write(sfit_file *file, uint64_t offset, const void *data, size_t bytes,
                            sfit_error *error);
/* Fails if it has been written to since it was opened. */
sfit_status sfit_file_check_unchanged(const sfit_file *file, sfit_error *error);
/* A nameless file that goes when it is closed. */
sfit_status sfit_file_scratch(sfit_file *file, sfit_error *error);
void sfit_file_close(sfit_file *file);

/* These carry a CRC-32 on, from 0. */
void sfit_crc_add(uint32_t *crc, const void *data, size_t bytes);
sfit_status sfit_file_crc(const sfit_file *file, uint64_t offset, uint64_t bytes, uint32_t *crc,
                          sfit_error *error);
/* Of the file's size and of `blocks` blocks of 4 KiB, spread evenly: all of a small file. */
sfit_status sfit_file_sampled_crc(const sfit_file *file, uint64_t blocks, uint32_t *crc,
                                  sfit_error *error);

/* The first bytes of a file, and zeros for any that cannot be read. */
void sfit_file_peek(const char *path, uint8_t *start, size_t bytes);

#define SFIT_PARTIAL_ENDING ".partial"

/* A file that takes the place of `path` once it is whole. It must not be moved. */
typedef struct sfit_replacement {
    sfit_file file;
    sfit_path path, partial_path;
} sfit_replacement;

sfit_status sfit_replacement_begin(const char *path, sfit_replacement *replacement,
                                   sfit_error *error);
/* The file that is replaced is moved to `previous`, unless that is NULL. */
sfit_status sfit_replacement_commit(sfit_replacement *replacement, const char *previous,
                                    sfit_error *error);
/* Follows every begin, even one that failed, and removes what was not committed. */
void sfit_replacement_end(sfit_replacement *replacement);

#endif
