/* Finding the tensors among a pickle's objects, and naming each by the way that leads to it. */
#include "weights/torch.h"

#include "base/checked.h"
#include "base/error.h"

#include <stdio.h>
#include <string.h>

#define MAX_DEPTH 96
#define MAX_VISITS 1000000 /* an object that is shared is visited once for each way to it */
#define MAX_NAME_BYTES 400
#define MAX_EXPANDED_ELEMENTS (1U << 20U) /* of a view that is larger than its storage */
#define REBUILD "torch._utils._rebuild_"

typedef struct dotted {
    char text[96];
} dotted;

/* "<module>.<name>"; "." for what is no global. */
static sfit_status name_global(const sfit_pickle *pickle, sfit_pickled global, dotted *name,
                               sfit_error *error) {
    char parts[2][sizeof name->text / 2] = {"", ""};
    for (size_t i = 0; i < 2 && global.kind == SFIT_PICKLED_GLOBAL; i++) {
        SFIT_TRY(sfit_pickle_text(pickle, sfit_pickle_item(pickle, global, i), parts[i],
                                  sizeof parts[i], error));
    }
    (void)snprintf(name->text, sizeof name->text, "%s.%s", parts[0], parts[1]);
    return SFIT_OK;
}

sfit_status sfit_torch_type(const sfit_pickle *pickle, sfit_pickled global, sfit_dtype *dtype,
                            uint64_t *bytes, sfit_error *error) {
    static const struct {
        const char *name;
        sfit_dtype dtype;
        uint64_t bytes;
    } types[] = {
        {"FloatStorage", SFIT_DTYPE_F32, 4},
        {"DoubleStorage", SFIT_DTYPE_F64, 8},
        {"HalfStorage", SFIT_DTYPE_F16, 2},
        {"BFloat16Storage", SFIT_DTYPE_BF16, 2},
        {"BoolStorage", SFIT_DTYPE_BOOL, 1},
        {"ByteStorage", SFIT_DTYPE_U8, 1},
        {"CharStorage", SFIT_DTYPE_I8, 1},
        {"ShortStorage", SFIT_DTYPE_I16, 2},
        {"IntStorage", SFIT_DTYPE_I32, 4},
        {"LongStorage", SFIT_DTYPE_I64, 8},
        {"UntypedStorage", SFIT_DTYPE_OTHER, 1},
        {"QInt8Storage", SFIT_DTYPE_OTHER, 1},
        {"QUInt8Storage", SFIT_DTYPE_OTHER, 1},
        {"QInt32Storage", SFIT_DTYPE_OTHER, 4},
        {"ComplexFloatStorage", SFIT_DTYPE_OTHER, 8},
        {"ComplexDoubleStorage", SFIT_DTYPE_OTHER, 16},
    };
    dotted name;
    SFIT_TRY(name_global(pickle, global, &name, error));
    *dtype = SFIT_DTYPE_OTHER;
    *bytes = 0;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (strcmp(strrchr(name.text, '.') + 1, types[i].name) == 0) {
            *dtype = types[i].dtype;
            *bytes = types[i].bytes;
        }
    }
    return SFIT_OK;
}

typedef struct walk {
    const sfit_torch_file *file;
    const sfit_pickle *pickle;
    int64_t open_boxes[MAX_DEPTH]; /* for each level above, or -1 */
    int32_t depth, visits;
    char name[MAX_NAME_BYTES + 1];
    sfit_error *error;
} walk;

/* ---- One tensor ---------------------------------------------------------------------------- */

static bool read_count(sfit_pickled value, int64_t *count) {
    *count = value.number;
    return value.kind == SFIT_PICKLED_INTEGER && value.number >= 0;
}

/* Finds the elements of the storage that the view needs. Returns false if it is malformed. */
static bool read_geometry(const sfit_pickle *pickle, sfit_pickled sizes, sfit_pickled strides,
                          sfit_weight *weight, uint64_t *span) {
    sfit_stored_shape *shape = &weight->stored.shape;
    shape->rank = (int32_t)sizes.length;
    *span = 1;
    for (size_t axis = 0; axis < sizes.length; axis++) {
        if (!read_count(sfit_pickle_item(pickle, sizes, axis), &shape->dims[axis]) ||
            !read_count(sfit_pickle_item(pickle, strides, axis), &weight->strides[axis])) {
            return false;
        }
        const uint64_t gaps = (uint64_t)shape->dims[axis] - 1;
        *span = sfit_add(*span, sfit_mul(gaps, (uint64_t)weight->strides[axis]));
    }
    weight->stored.elements = sfit_stored_elements(shape);
    return sizes.kind == SFIT_PICKLED_TUPLE;
}

/* The arguments are (storage, offset, sizes, strides, requires_grad, hooks, flags). A tensor that
 * is valid but cannot be read keeps SFIT_DTYPE_OTHER, and matters only if the model wants it. */
static sfit_status read_view(const walk *w, sfit_pickled arguments, sfit_weight *weight) {
    const sfit_pickle *pickle = w->pickle;
    const sfit_pickled reference = sfit_pickle_item(pickle, arguments, 0);
    const sfit_pickled sizes = sfit_pickle_item(pickle, arguments, 2);
    const sfit_pickle_box *flags =
        sfit_pickle_box_of(pickle, sfit_pickle_item(pickle, arguments, 6));
    sfit_dtype dtype = SFIT_DTYPE_OTHER;
    uint64_t item_bytes = 0;
    SFIT_TRY(sfit_torch_type(pickle, sfit_pickle_item(pickle, reference, SFIT_REFERENCE_TYPE),
                             &dtype, &item_bytes, w->error));
    if (dtype == SFIT_DTYPE_OTHER || sizes.length > SFIT_STORED_MAX_RANK ||
        (flags && flags->count > 0) ||
        sfit_pickle_item(pickle, reference, SFIT_REFERENCE_VIEW).kind != SFIT_PICKLED_OTHER) {
        return SFIT_OK;
    }
    SFIT_TRY(sfit_torch_find_storage(w->file,
                                     sfit_pickle_item(pickle, reference, SFIT_REFERENCE_KEY),
                                     &weight->storage, w->error));
    int64_t first = 0;
    uint64_t span = 0;
    const bool is_sound =
        weight->storage && read_count(sfit_pickle_item(pickle, arguments, 1), &first) &&
        read_geometry(pickle, sizes, sfit_pickle_item(pickle, arguments, 3), weight, &span);
    const uint64_t held = is_sound ? weight->storage->bytes / item_bytes : 0;
    const uint64_t elements = weight->stored.elements;
    if (!is_sound || (elements > 0 && sfit_add((uint64_t)first, span) > held)) {
        return SFIT_FAIL(w->error, SFIT_INVALID,
                         "it is damaged: tensor \"%s\" does not lie inside a storage", w->name);
    }
    weight->stored.offset = weight->storage->offset + (uint64_t)first * item_bytes;
    if (elements <= held || elements <= MAX_EXPANDED_ELEMENTS) {
        weight->stored.dtype = dtype;
    }
    return SFIT_OK;
}

static sfit_status add_tensor(const walk *w, const char *builder, sfit_pickled arguments) {
    sfit_weight weight = {.stored = {.name = w->name, .dtype = SFIT_DTYPE_OTHER},
                          .file = &w->file->shard->file};
    if (strcmp(builder, "tensor_v2") == 0 || strcmp(builder, "tensor") == 0) {
        SFIT_TRY(read_view(w, arguments, &weight));
    }
    return sfit_weights_add(w->file->weights, weight, w->error);
}

/* ---- The way to it ------------------------------------------------------------------------- */

static sfit_status visit(walk *w, sfit_pickled value);

/* An empty segment adds nothing to the name. */
static sfit_status visit_as(walk *w, const char *segment, sfit_pickled value) {
    const size_t length = strlen(w->name);
    const size_t room = sizeof w->name - length;
    const int added =
        snprintf(w->name + length, room, "%s%s", length && *segment ? "." : "", segment);
    const sfit_status status = (size_t)added < room ? visit(w, value) : SFIT_OK;
    w->name[length] = '\0';
    return status;
}

static sfit_status count_visit(walk *w) {
    return ++w->visits <= MAX_VISITS
               ? SFIT_OK
               : SFIT_FAIL(w->error, SFIT_INVALID,
                           "its pickle has more than %d nested objects; save the state_dict alone",
                           MAX_VISITS);
}

/* A whole torch.nn.Module has its state_dict in three dicts, which are no part of the names. */
static bool is_module_dict(const char *key) {
    return strcmp(key, "_parameters") == 0 || strcmp(key, "_buffers") == 0 ||
           strcmp(key, "_modules") == 0;
}

static sfit_status visit_entries(walk *w, const sfit_pickle_box *box) {
    const sfit_pickle_entry *entries = w->pickle->entries.at;
    char key[MAX_NAME_BYTES + 1];
    bool is_module = false;
    for (int32_t at = box->first; at != SFIT_NO_ENTRY && !is_module; at = entries[at].next) {
        SFIT_TRY(count_visit(w));
        SFIT_TRY(sfit_pickle_text(w->pickle, entries[at].key, key, sizeof key, w->error));
        is_module = is_module_dict(key);
    }
    for (int32_t at = box->first; at != SFIT_NO_ENTRY; at = entries[at].next) {
        SFIT_TRY(count_visit(w));
        SFIT_TRY(sfit_pickle_text(w->pickle, entries[at].key, key, sizeof key, w->error));
        const bool is_state = entries[at].key.kind == SFIT_PICKLED_MARK;
        if (is_module ? is_module_dict(key) : *key != '\0' || is_state) {
            SFIT_TRY(visit_as(w, is_module ? "" : key, entries[at].value));
        }
    }
    return SFIT_OK;
}

static sfit_status visit_box(walk *w, const sfit_pickle_box *box) {
    sfit_pickled arguments = box->arguments;
    dotted callable;
    SFIT_TRY(name_global(w->pickle, box->callable, &callable, w->error));
    /* A tensor of a subclass, or with attributes: (builder, type, its arguments, state). */
    if (strcmp(callable.text, "torch._tensor._rebuild_from_type_v2") == 0) {
        SFIT_TRY(
            name_global(w->pickle, sfit_pickle_item(w->pickle, arguments, 0), &callable, w->error));
        arguments = sfit_pickle_item(w->pickle, arguments, 2);
    }
    if (strncmp(callable.text, REBUILD, strlen(REBUILD)) != 0) {
        return visit_entries(w, box);
    }
    const char *builder = callable.text + strlen(REBUILD);
    return strncmp(builder, "parameter", strlen("parameter")) == 0
               ? visit(w, sfit_pickle_item(w->pickle, arguments, 0))
               : add_tensor(w, builder, arguments);
}

static sfit_status visit_tuple(walk *w, sfit_pickled tuple) {
    for (uint32_t i = 0; i < tuple.length; i++) {
        char index[16];
        (void)snprintf(index, sizeof index, "%u", i);
        SFIT_TRY(count_visit(w));
        SFIT_TRY(visit_as(w, index, sfit_pickle_item(w->pickle, tuple, i)));
    }
    return SFIT_OK;
}

static sfit_status visit(walk *w, sfit_pickled value) {
    const sfit_pickle_box *box = sfit_pickle_box_of(w->pickle, value);
    bool is_cycle = false;
    for (int32_t level = 0; box && level < w->depth; level++) {
        is_cycle |= w->open_boxes[level] == value.number;
    }
    if (is_cycle || w->depth == MAX_DEPTH || (!box && value.kind != SFIT_PICKLED_TUPLE)) {
        return SFIT_OK;
    }
    w->open_boxes[w->depth++] = box ? value.number : -1;
    const sfit_status status = box ? visit_box(w, box) : visit_tuple(w, value);
    w->depth--;
    return status;
}

sfit_status sfit_torch_list_tensors(const sfit_torch_file *file, sfit_error *error) {
    walk w = {.file = file, .pickle = &file->pickle, .error = error};
    return visit(&w, file->root);
}
