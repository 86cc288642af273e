/* The layers that work along a frame's axes: their arguments and output shapes. */
#include "base/checked.h"
#include "base/error.h"
#include "graph/reader.h"

#include <stdio.h>

/* Which of channels, height and width a model file's axis is. */
static int32_t stored_axis(sfit_frame frame, int32_t axis) {
    return frame.line && axis == 1 ? 2 : axis;
}

/* As in Python, a negative one counts from the end. */
static int32_t read_axis(sfit_layer_reader *reader) {
    const int32_t rank = sfit_frame_rank(reader->input);
    return (sfit_field_int(&reader->fields, "axis", -rank, rank - 1, 0) + rank) % rank;
}

static int32_t read_heads(sfit_layer_reader *reader) {
    const int32_t heads = sfit_field_int(&reader->fields, "heads", 1, INT32_MAX, 1);
    for (int32_t i = 0; i < reader->layer->input_count; i++) {
        const int32_t channels = sfit_frame_of(reader->model, reader->layer->inputs[i]).channels;
        if (channels % heads != 0) {
            char expected[64];
            (void)snprintf(expected, sizeof expected, "a divisor of the %d channels", channels);
            sfit_field_reject(&reader->fields, "heads", expected);
        }
    }
    return heads;
}

/* Reads a list of different axes below `rank`, and returns how many; 0 if it is no such list. */
static int32_t read_axes(const json_t *given, int32_t rank, int32_t *axes) {
    const size_t count = json_is_array(given) ? json_array_size(given) : 1;
    unsigned seen = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *one = json_is_array(given) ? json_array_get(given, i) : given;
        int32_t axis = 0;
        if (!sfit_json_int(one, -rank, rank - 1, &axis)) {
            return 0;
        }
        axis = (axis + rank) % rank;
        if (seen >> (unsigned)axis & 1U) {
            return 0;
        }
        seen |= 1U << (unsigned)axis;
        axes[i] = axis;
    }
    return (int32_t)count;
}

/* ---- Cutting and joining ------------------------------------------------------------------- */

sfit_status sfit_read_slice(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_shape shape = sfit_frame_shape(reader->input);
    const int32_t axis = read_axis(reader);
    const int32_t extent = (int32_t)shape.dims[axis];
    int32_t start = sfit_field_int(fields, "start", -extent, extent - 1, 0);
    int32_t stop = sfit_field_int(fields, "stop", -extent, extent, extent);
    start += start < 0 ? extent : 0;
    stop += stop < 0 ? extent : 0;
    if (stop <= start) {
        sfit_field_reject(fields, "stop", "beyond \"start\"");
    }
    SFIT_TRY(sfit_fields_finish(fields));

    reader->layer->origin[stored_axis(reader->input, axis)] = -start;
    shape.dims[axis] = stop - start;
    return sfit_frame_of_shape(shape, &reader->layer->output, reader->error);
}

sfit_status sfit_read_concat(sfit_layer_reader *reader) {
    const int32_t axis = read_axis(reader);
    SFIT_TRY(sfit_fields_finish(&reader->fields));
    reader->layer->concat_axis = stored_axis(reader->input, axis);
    sfit_shape shape = sfit_frame_shape(reader->input);
    SFIT_TRY(sfit_check_inputs_agree(reader, axis));
    for (int32_t i = 1; i < reader->layer->input_count; i++) {
        const sfit_frame other = sfit_frame_of(reader->model, reader->layer->inputs[i]);
        shape.dims[axis] += sfit_frame_shape(other).dims[axis];
    }
    return sfit_frame_of_shape(shape, &reader->layer->output, reader->error);
}

/* ---- Permuting ----------------------------------------------------------------------------- */

/* Returns its rank. */
static int32_t read_view(sfit_layer_reader *reader, int32_t view[SFIT_PERMUTE_AXES]) {
    const json_t *given = sfit_field(&reader->fields, "view");
    const sfit_shape own = sfit_frame_shape(reader->input);
    for (int32_t axis = 0; axis < own.rank; axis++) {
        view[axis] = (int32_t)own.dims[axis];
    }
    const size_t rank = json_array_size(given);
    bool valid = rank >= 1 && rank <= SFIT_PERMUTE_AXES;
    uint64_t elements = 1;
    for (size_t axis = 0; valid && axis < rank; axis++) {
        valid = sfit_json_int(json_array_get(given, axis), 1, INT32_MAX, &view[axis]);
        elements = sfit_mul(elements, (uint64_t)view[axis]);
    }
    if (given && (!valid || elements != (uint64_t)sfit_frame_elements(reader->input))) {
        char expected[128];
        (void)snprintf(expected, sizeof expected,
                       "a shape of up to %d axes with as many elements as its input %s",
                       SFIT_PERMUTE_AXES, sfit_frame_format(reader->input).text);
        sfit_field_reject(&reader->fields, "view", expected);
    }
    return given && valid ? (int32_t)rank : own.rank;
}

/* The walk through an array of `extents` that gives its axes in `order`. Axes of extent 1 are left
 * out and neighbours that stay together are merged, so that the innermost runs are long. */
static sfit_permutation walk_in_order(const int32_t *extents, const int32_t *order, int32_t rank) {
    sfit_permutation walk = {{1, 1, 1, 1, 1, 1}, {0}};
    int32_t at = SFIT_PERMUTE_AXES;
    for (int32_t i = rank - 1; i >= 0; i--) {
        int32_t stride = 1;
        for (int32_t inner = order[i] + 1; inner < rank; inner++) {
            stride *= extents[inner];
        }
        const bool continues =
            at < SFIT_PERMUTE_AXES && stride == walk.strides[at] * walk.extents[at];
        if (extents[order[i]] > 1 && !continues) {
            walk.strides[--at] = stride;
        }
        if (extents[order[i]] > 1) {
            walk.extents[at] *= extents[order[i]];
        }
    }
    return walk;
}

sfit_status sfit_read_permute(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_layer *layer = reader->layer;
    int32_t view[SFIT_PERMUTE_AXES] = {0};
    int32_t order[SFIT_PERMUTE_AXES] = {0};
    const int32_t rank = read_view(reader, view);
    sfit_field_require(fields, "order");
    if (read_axes(sfit_field(fields, "order"), rank, order) != rank) {
        char expected[64];
        (void)snprintf(expected, sizeof expected, "a list of the axes 0 to %d, each once",
                       rank - 1);
        sfit_field_reject(fields, "order", expected);
    }
    const bool has_shape = sfit_field(fields, "shape") || rank > 3;
    sfit_shape shape = has_shape ? sfit_read_shape(fields) : (sfit_shape){.rank = rank};
    SFIT_TRY(sfit_fields_finish(fields));

    int32_t permuted[SFIT_PERMUTE_AXES] = {0};
    int32_t inverse[SFIT_PERMUTE_AXES] = {0};
    for (int32_t axis = 0; axis < rank; axis++) {
        permuted[axis] = view[order[axis]];
        inverse[order[axis]] = axis;
        if (!has_shape) {
            shape.dims[axis] = permuted[axis];
        }
    }
    layer->permute.forward = walk_in_order(view, order, rank);
    layer->permute.backward = walk_in_order(permuted, inverse, rank);
    if (layer->permute.forward.extents[SFIT_PERMUTE_AXES - 2] == 1) {
        layer->kind = SFIT_LAYER_RESHAPE; /* no element changes its place in the order */
    }
    return sfit_set_reshaped_output(reader, shape);
}

/* ---- Reducing ------------------------------------------------------------------------------ */

static sfit_reduction read_reduction(sfit_fields *fields) {
    static const char *const ops[] = {"sum", "mean", "max", NULL};
    static const char *const ties[] = {"share", "first", NULL};
    sfit_field_require(fields, "op");
    const sfit_reduction how = (sfit_reduction)sfit_field_choice(fields, "op", ops);
    const bool first = how == SFIT_REDUCE_MAX && sfit_field_choice(fields, "ties", ties) == 1;
    return first ? SFIT_REDUCE_FIRST_MAX : how;
}

sfit_status sfit_read_reduce(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    sfit_shape kept = sfit_frame_shape(reader->input);
    int32_t axes[3] = {0};
    bool reduced[3] = {false};
    reader->layer->reduce.how = read_reduction(fields);
    sfit_field_require(fields, "axes");
    const int32_t count = read_axes(sfit_field(fields, "axes"), kept.rank, axes);
    if (count == 0) {
        char expected[128];
        (void)snprintf(expected, sizeof expected, "a list of different axes of %s, counted from 0",
                       sfit_frame_format(reader->input).text);
        sfit_field_reject(fields, "axes", expected);
    }
    for (int32_t i = 0; i < count; i++) {
        reduced[axes[i]] = true;
    }
    const int32_t heads = read_heads(reader);
    const bool keepdim = sfit_field_bool(fields, "keepdim", true);
    SFIT_TRY(sfit_fields_finish(fields));

    sfit_shape left = {0, {1}};
    for (int32_t axis = 0; axis < kept.rank; axis++) {
        if (reduced[axis]) {
            kept.dims[axis] = axis == 0 ? heads : 1;
        }
        if (keepdim || !reduced[axis] || kept.dims[axis] > 1) {
            left.dims[left.rank++] = kept.dims[axis];
        }
    }
    left.rank += left.rank == 0;
    SFIT_TRY(sfit_frame_of_shape(kept, &reader->layer->reduce.kept, reader->error));
    return sfit_frame_of_shape(left, &reader->layer->output, reader->error);
}

/* ---- Multiplying --------------------------------------------------------------------------- */

static void read_transpose(sfit_fields *fields, bool transposed[2]) {
    const json_t *given = sfit_field(fields, "transpose");
    for (size_t i = 0; given && i < 2; i++) {
        if (json_array_size(given) != 2 || !json_is_boolean(json_array_get(given, i))) {
            sfit_field_reject(fields, "transpose",
                              "true or false for each input, as [false, true]");
        }
        transposed[i] = json_is_true(json_array_get(given, i));
    }
}

sfit_status sfit_read_matmul(sfit_layer_reader *reader) {
    sfit_layer *layer = reader->layer;
    sfit_multiplication *how = &layer->matmul;
    if (layer->input_count != 2) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "multiplies two layers, but \"inputs\" lists %d", layer->input_count);
    }
    how->heads = read_heads(reader);
    read_transpose(&reader->fields, how->transposed);
    how->scale = (float)sfit_field_number(&reader->fields, "scale", SFIT_ANY_NUMBER, 1);
    SFIT_TRY(sfit_fields_finish(&reader->fields));

    const sfit_matrix a = sfit_matrix_of(reader->input, how->heads, how->transposed[0]);
    const sfit_matrix b = sfit_matrix_of(sfit_frame_of(reader->model, layer->inputs[1]), how->heads,
                                         how->transposed[1]);
    if (a.columns != b.rows) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "cannot multiply a matrix of %d x %d by one of %d x %d. Each head has a "
                         "row for each of its channels and a column for each position, or the "
                         "reverse where \"transpose\" is true",
                         a.rows, a.columns, b.rows, b.columns);
    }
    const sfit_shape shape = {2, {(int64_t)how->heads * a.rows, b.columns}};
    return sfit_frame_of_shape(shape, &layer->output, reader->error);
}
