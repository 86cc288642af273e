/* Making an array readable in any order. A deflated stream cannot be entered in the middle, and a
 * row of a column-major array lies all over it, so such arrays are copied once to a scratch file.
 */
#include "data/formats/npy.h"

#include "base/error.h"
#include "kernels/tensor.h"

#include <string.h>

#define TILE 128
#define TILE_BYTES (TILE * TILE * sizeof(uint64_t))

_Static_assert(TILE_BYTES + TILE * sizeof(uint64_t) <= SFIT_NPY_UNPACK_BYTES, "a tile and a row");

static sfit_status append(sfit_npy *array, sfit_file *scratch, uint8_t *buffer, sfit_error *error) {
    const size_t size = sfit_dtype_size(array->header.dtype);
    while (array->member.left > 0) {
        const size_t bytes = array->member.left < TILE_BYTES ? array->member.left : TILE_BYTES;
        SFIT_TRY(sfit_npy_read_bytes(array, bytes / size, buffer, error));
        SFIT_TRY(sfit_file_write(scratch, scratch->size, buffer, bytes, error));
    }
    return SFIT_OK;
}

/* An array as a table with a row for each entry of its first axis. */
typedef struct table {
    const sfit_stored_shape *shape;
    int64_t rows, columns;
    size_t size;       /* of an element */
    uint64_t from, to; /* where it lies column-major, and where it goes */
} table;

/* Column-major order runs through the other axes in reverse too. */
static int64_t stored_column(const sfit_stored_shape *shape, int64_t column) {
    int64_t stored = 0;
    for (int32_t axis = shape->rank - 1; axis > 0; axis--) {
        stored = stored * shape->dims[axis] + column % shape->dims[axis];
        column /= shape->dims[axis];
    }
    return stored;
}

static sfit_status turn_tile(const table *all, int64_t top, int64_t left, sfit_file *scratch,
                             uint8_t *buffer, sfit_error *error) {
    const size_t size = all->size;
    const int64_t rows = sfit_min(TILE, all->rows - top);
    const int64_t columns = sfit_min(TILE, all->columns - left);
    uint8_t *line = buffer + TILE_BYTES;
    for (int64_t x = 0; x < columns; x++) {
        const uint64_t first = (uint64_t)(stored_column(all->shape, left + x) * all->rows + top);
        SFIT_TRY(sfit_file_read(scratch, all->from + first * size, buffer + (size_t)x * TILE * size,
                                (size_t)rows * size, error));
    }
    for (int64_t y = 0; y < rows; y++) {
        for (int64_t x = 0; x < columns; x++) {
            memcpy(line + (size_t)x * size, buffer + (size_t)(x * TILE + y) * size, size);
        }
        const uint64_t first = (uint64_t)((top + y) * all->columns + left);
        SFIT_TRY(
            sfit_file_write(scratch, all->to + first * size, line, (size_t)columns * size, error));
    }
    return SFIT_OK;
}

/* Appends the row-major form of the array at `*offset`, and moves that to it. */
static sfit_status turn(const sfit_npy_header *header, sfit_file *scratch, uint64_t *offset,
                        uint8_t *buffer, sfit_error *error) {
    const int64_t rows = header->shape.dims[0];
    const table all = {&header->shape,
                       rows,
                       (int64_t)sfit_stored_elements(&header->shape) / rows,
                       sfit_dtype_size(header->dtype),
                       *offset,
                       scratch->size};
    for (int64_t top = 0; top < all.rows; top += TILE) {
        for (int64_t left = 0; left < all.columns; left += TILE) {
            SFIT_TRY(turn_tile(&all, top, left, scratch, buffer, error));
        }
    }
    *offset = all.to;
    return SFIT_OK;
}

static bool needs_turning(const sfit_npy_header *header) {
    return header->is_column_major && sfit_stored_squeeze(&header->shape).rank > 1 &&
           sfit_stored_elements(&header->shape) > 0;
}

bool sfit_npy_lies_plain(const sfit_npy *array, uint64_t *offset) {
    *offset = array->member.reader.position;
    return !array->member.is_deflated && !array->header.is_big_endian &&
           !needs_turning(&array->header);
}

sfit_status sfit_npy_unpack(sfit_npy *array, sfit_workspace *workspace, sfit_file *scratch,
                            uint64_t *offset, sfit_error *error) {
    uint8_t *buffer = sfit_workspace_take(workspace, SFIT_NPY_UNPACK_BYTES, 1);
    if (!buffer) {
        return SFIT_FAIL_MEMORY(error);
    }
    *offset = scratch->size;
    SFIT_TRY(append(array, scratch, buffer, error));
    return needs_turning(&array->header) ? turn(&array->header, scratch, offset, buffer, error)
                                         : SFIT_OK;
}
