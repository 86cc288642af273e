#include "data/formats/image/jpeg_memory.h"

#include <string.h>

#include "base/error.h"

#define LATER_TABLE_BYTES (64 * 1024) /* what libjpeg takes after it has its coefficients */

void sfit_jpeg_check(sfit_jpeg_context *context, sfit_status status) {
    if (status != SFIT_OK) {
        context->status = status;
        longjmp(context->escape, 1);
    }
}

static void refuse(sfit_jpeg_context *context) {
    sfit_jpeg_check(context, SFIT_FAIL(context->error, SFIT_INVALID, "its kind is not supported"));
}

static void *take(j_common_ptr jpeg, uint64_t count, size_t size) {
    sfit_jpeg_context *context = jpeg->client_data;
    void *memory = sfit_workspace_take(context->workspace, count, size);
    sfit_jpeg_check(context, memory ? SFIT_OK : SFIT_FAIL_MEMORY(context->error));
    return memory;
}

static void *take_bytes(j_common_ptr jpeg, int pool, size_t size) {
    (void)pool;
    return take(jpeg, 1, size);
}

static JSAMPARRAY take_sample_rows(j_common_ptr jpeg, int pool, JDIMENSION width,
                                   JDIMENSION height) {
    (void)pool;
    JSAMPARRAY rows = take(jpeg, height, sizeof *rows);
    for (JDIMENSION y = 0; y < height; y++) {
        rows[y] = take(jpeg, width, sizeof(JSAMPLE));
    }
    return rows;
}

/* The rows are contiguous and zeroed. */
static JBLOCKARRAY take_block_rows(j_common_ptr jpeg, int pool, JDIMENSION width,
                                   JDIMENSION height) {
    (void)pool;
    JBLOCKARRAY rows = take(jpeg, height, sizeof(JBLOCKROW));
    JBLOCKROW blocks = take(jpeg, (uint64_t)width * height, sizeof(JBLOCK));
    memset(blocks, 0, (size_t)width * height * sizeof(JBLOCK));
    for (JDIMENSION y = 0; y < height; y++) {
        rows[y] = blocks + (size_t)y * width;
    }
    return rows;
}

/* Only colour quantisation and lossless JPEG ask for whole planes of samples. */
static jvirt_sarray_ptr request_samples(j_common_ptr jpeg, int pool, boolean zeroed,
                                        JDIMENSION width, JDIMENSION height, JDIMENSION at_once) {
    (void)pool, (void)zeroed, (void)width, (void)height, (void)at_once;
    refuse(jpeg->client_data);
    return NULL;
}

/* libjpeg asks for one plane for each component, in order. */
static jvirt_barray_ptr request_plane(j_common_ptr jpeg, int pool, boolean zeroed, JDIMENSION width,
                                      JDIMENSION height, JDIMENSION at_once) {
    (void)pool, (void)zeroed, (void)at_once;
    sfit_jpeg_context *context = jpeg->client_data;
    j_decompress_ptr image = (j_decompress_ptr)jpeg;
    if (context->plane_count >= image->num_components) {
        refuse(context);
    }
    /* `at_once` allows for block smoothing, which is off. */
    const int rows = image->comp_info[context->plane_count].v_samp_factor;
    sfit_jpeg_plane *plane = &context->planes[context->plane_count++];
    *plane = (sfit_jpeg_plane){.width = width, .height = height, .held_count = (JDIMENSION)rows};
    return (jvirt_barray_ptr)plane;
}

static uint64_t bytes_of_rows(const sfit_jpeg_plane *plane, JDIMENSION rows) {
    return (uint64_t)rows * plane->width * sizeof(JBLOCK);
}

static void place_planes(j_common_ptr jpeg) {
    sfit_jpeg_context *context = jpeg->client_data;
    sfit_jpeg_plane *end = context->planes + context->plane_count;
    uint64_t bytes = 0;
    uint64_t overhead = LATER_TABLE_BYTES;
    for (sfit_jpeg_plane *plane = context->planes; plane < end; plane++) {
        plane->file_offset = bytes;
        bytes += bytes_of_rows(plane, plane->height);
        overhead += plane->height * sizeof(JBLOCKROW);
    }
    const sfit_workspace *workspace = context->workspace;
    const bool fits = bytes == 0 || bytes + overhead <= workspace->size - workspace->used;
    for (sfit_jpeg_plane *plane = context->planes; plane < end; plane++) {
        plane->held_count = fits ? plane->height : plane->held_count;
        plane->rows = take_block_rows(jpeg, JPOOL_IMAGE, plane->width, plane->held_count);
    }
    if (!fits) {
        /* One byte at the end makes a sparse file of zeros. */
        sfit_jpeg_check(context, sfit_file_scratch(&context->scratch, context->error));
        sfit_jpeg_check(context, sfit_file_write(&context->scratch, bytes, "", 1, context->error));
    }
}

static sfit_status swap_rows(sfit_jpeg_context *context, sfit_jpeg_plane *plane, JDIMENSION first) {
    const size_t bytes = bytes_of_rows(plane, plane->held_count);
    if (plane->changed) {
        SFIT_TRY(sfit_file_write(&context->scratch,
                                 plane->file_offset + bytes_of_rows(plane, plane->held_first),
                                 plane->rows[0], bytes, context->error));
    }
    plane->held_first = first;
    plane->changed = false;
    return sfit_file_read(&context->scratch, plane->file_offset + bytes_of_rows(plane, first),
                          plane->rows[0], bytes, context->error);
}

static JBLOCKARRAY access_plane(j_common_ptr jpeg, jvirt_barray_ptr handle, JDIMENSION first,
                                JDIMENSION count, boolean writable) {
    sfit_jpeg_context *context = jpeg->client_data;
    sfit_jpeg_plane *plane = (sfit_jpeg_plane *)handle;
    if (count > plane->held_count || first + count > plane->height) {
        refuse(context);
    }
    if (first < plane->held_first || first + count > plane->held_first + plane->held_count) {
        sfit_jpeg_check(context, swap_rows(context, plane, first));
    }
    plane->changed = plane->changed || writable;
    return plane->rows + (first - plane->held_first);
}

void sfit_jpeg_use_workspace(j_decompress_ptr jpeg) {
    jpeg->mem->alloc_small = take_bytes;
    jpeg->mem->alloc_large = take_bytes;
    jpeg->mem->alloc_sarray = take_sample_rows;
    jpeg->mem->alloc_barray = take_block_rows;
    jpeg->mem->request_virt_sarray = request_samples;
    jpeg->mem->request_virt_barray = request_plane;
    jpeg->mem->realize_virt_arrays = place_planes;
    jpeg->mem->access_virt_barray = access_plane;
}
