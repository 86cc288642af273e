/* Reading a tensor's values. A view, such as a transposed or channels-last one, is cut into boxes
 * that each lie close together in the file, so it is never held whole. */
#include "weights/weights.h"

#include "base/error.h"

#define WINDOW 8192 /* elements */
/* A box is read in one go, gaps and all, if that wastes no more than a call to the system costs. */
#define SPARE_FACTOR 4
#define SPARE_ELEMENTS 256

sfit_status sfit_weight_verify(const sfit_weight *weight, sfit_error *error) {
    sfit_torch_storage *storage = weight->storage;
    if (!storage || storage->crc == 0) {
        return SFIT_OK;
    }
    uint32_t crc = 0;
    SFIT_TRY(sfit_file_crc(weight->file, storage->offset, storage->bytes, &crc, error));
    if (crc != storage->crc) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s is damaged: the checksum of \"%s\" is wrong; copy it again",
                         weight->file->path, weight->stored.name);
    }
    storage->crc = 0;
    return SFIT_OK;
}

typedef struct view {
    const sfit_weight *weight;
    int32_t rank;
    int64_t steps[SFIT_STORED_MAX_RANK]; /* the strides of the result */
    float *window;
    sfit_error *error;
} view;

typedef struct box {
    int64_t dims[SFIT_STORED_MAX_RANK];
    int64_t source; /* its first element, from the tensor's */
    float *target;
} box;

static void scatter(const view *v, const box *b, int32_t axis, const float *from, float *to) {
    const int64_t stride = v->weight->strides[axis];
    for (int64_t i = 0; i < b->dims[axis]; i++) {
        if (axis + 1 == v->rank) {
            to[i] = from[i * stride];
        } else {
            scatter(v, b, axis + 1, from + i * stride, to + i * v->steps[axis]);
        }
    }
}

static sfit_status read_box(const view *v, box b) {
    const sfit_weight *weight = v->weight;
    int64_t span = 1;
    int64_t elements = 1;
    int32_t widest = -1;
    for (int32_t axis = 0; axis < v->rank; axis++) {
        span += (b.dims[axis] - 1) * weight->strides[axis];
        elements *= b.dims[axis];
        if (b.dims[axis] > 1 && (widest < 0 || weight->strides[axis] > weight->strides[widest])) {
            widest = axis;
        }
    }
    if (widest < 0 || (span <= WINDOW && span <= SPARE_FACTOR * elements + SPARE_ELEMENTS)) {
        SFIT_TRY(sfit_stored_read(weight->file, weight->stored.dtype, weight->stored.offset,
                                  (uint64_t)b.source, (size_t)span, v->window, v->error));
        scatter(v, &b, 0, v->window, b.target);
        return SFIT_OK;
    }
    const int64_t half = b.dims[widest] / 2;
    box rest = b;
    b.dims[widest] = half;
    rest.dims[widest] -= half;
    rest.source += half * weight->strides[widest];
    rest.target += half * v->steps[widest];
    SFIT_TRY(read_box(v, b));
    return read_box(v, rest);
}

/* The largest box that begins at element `first` and has at most `*count`, which it then sets. */
static box next_box(const view *v, int64_t first, int64_t *count) {
    const int64_t *dims = v->weight->stored.shape.dims;
    box b = {0};
    bool is_inner = false;
    for (int32_t axis = 0; axis < v->rank; axis++) {
        const int64_t step = v->steps[axis];
        const int64_t index = first / step % dims[axis];
        b.source += index * v->weight->strides[axis];
        b.dims[axis] = is_inner ? dims[axis] : 1;
        if (!is_inner && first % step == 0 && *count >= step) {
            b.dims[axis] = *count / step < dims[axis] - index ? *count / step : dims[axis] - index;
            *count = b.dims[axis] * step;
            is_inner = true;
        }
    }
    return b;
}

sfit_status sfit_weight_read(const sfit_weight *weight, uint64_t first, size_t count, float *values,
                             sfit_error *error) {
    const sfit_stored_tensor *stored = &weight->stored;
    if (stored->dtype == SFIT_DTYPE_OTHER) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "%s: tensor \"%s\" has a type that cannot be read; save it as float32",
                         weight->file->path, stored->name);
    }
    float window[WINDOW];
    view v = {.weight = weight, .rank = stored->shape.rank, .window = window, .error = error};
    bool is_in_order = true;
    for (int64_t axis = v.rank - 1, step = 1; count > 0 && axis >= 0; axis--) {
        v.steps[axis] = step;
        is_in_order &= stored->shape.dims[axis] == 1 || weight->strides[axis] == step;
        step *= stored->shape.dims[axis];
    }
    if (!weight->storage || is_in_order) {
        return sfit_stored_read(weight->file, stored->dtype, stored->offset, first, count, values,
                                error);
    }
    for (int64_t done = 0; done < (int64_t)count;) {
        int64_t taken = (int64_t)count - done;
        box b = next_box(&v, (int64_t)first + done, &taken);
        b.target = values + done;
        SFIT_TRY(read_box(&v, b));
        done += taken;
    }
    return SFIT_OK;
}
