/* Reading one member of a zip archive from start to end, in a fixed amount of memory. The zip
 * libraries allocate as much as an archive's directory asks for, and do so for every sample.
 *
 * SFIT_INVALID means undecodable content, with the reason alone as the message. */
#ifndef SFIT_DATA_FORMATS_ZIP_H
#define SFIT_DATA_FORMATS_ZIP_H

#define ZLIB_CONST
#include <zlib.h>

#include "data/file_reader.h"
#include "data/workspace.h"

#define SFIT_ZIP_MAX_MEMBERS 4096
#define SFIT_ZIP_MAX_NAME_BYTES 511
#define SFIT_ZIP_WORKSPACE (64 * 1024) /* zlib's window and tables */
#define SFIT_DEFLATE_MAX_RATIO 1032

typedef struct sfit_zip_entry {
    const char *name;      /* empty if it is too long; it lasts for the call */
    uint64_t offset, size; /* where its bytes begin in the archive, and their number unpacked */
    uint32_t crc;
    bool is_stored; /* as they are, so that they can be read in place */
} sfit_zip_entry;

typedef sfit_status (*sfit_zip_visitor)(void *context, const sfit_zip_entry *entry,
                                        sfit_error *error);

/* Visits every member in the directory's order, until `visit` fails. */
sfit_status sfit_zip_list(const sfit_file *archive, uint64_t most_members, sfit_zip_visitor visit,
                          void *context, sfit_error *error);

/* It must not be moved once it is open, and needs no closing. */
typedef struct sfit_zip_member {
    sfit_file_reader reader;
    uint64_t left; /* unpacked bytes */
    bool is_deflated;
    bool is_checked; /* whether `crc` will cover all of it */
    uint32_t crc, wanted_crc;
    z_stream inflater;
} sfit_zip_member;

/* It is no error if there is no member of that name. Clears the workspace. */
sfit_status sfit_zip_member_open(const sfit_file *archive, const char *name,
                                 sfit_workspace *workspace, sfit_zip_member *member, bool *found,
                                 sfit_error *error);
/* For a file that is in no archive. */
void sfit_zip_member_open_bare(const sfit_file *file, sfit_zip_member *member);

/* Reading the last byte tests the checksum. */
sfit_status sfit_zip_member_read(sfit_zip_member *member, void *bytes, size_t count,
                                 sfit_error *error);
/* Gives up the checksum if that saves reading. */
sfit_status sfit_zip_member_skip(sfit_zip_member *member, uint64_t count, sfit_error *error);

#endif
