/* Makes libjpeg allocate from a workspace. A progressive JPEG needs all its coefficients at once,
 * up to 8 bytes a pixel; when they do not fit they go to a scratch file, a row at a time. */
#ifndef SFIT_DATA_FORMATS_IMAGE_JPEG_MEMORY_H
#define SFIT_DATA_FORMATS_IMAGE_JPEG_MEMORY_H

#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include "data/file.h"
#include "data/workspace.h"

/* One component's coefficients. */
typedef struct sfit_jpeg_plane {
    JDIMENSION width, height; /* in blocks */
    JBLOCKARRAY rows;
    JDIMENSION held_first, held_count; /* the rows that are in memory */
    bool changed;
    uint64_t file_offset;
} sfit_jpeg_plane;

/* The decompressor's client_data. */
typedef struct sfit_jpeg_context {
    jmp_buf escape;
    sfit_status status;
    sfit_error *error;
    sfit_workspace *workspace;
    sfit_file scratch; /* for the owner to close */
    sfit_jpeg_plane planes[MAX_COMPONENTS];
    int plane_count;
} sfit_jpeg_context;

/* Jumps to `escape` unless `status` is SFIT_OK. */
void sfit_jpeg_check(sfit_jpeg_context *context, sfit_status status);

void sfit_jpeg_use_workspace(j_decompress_ptr jpeg);

#endif
