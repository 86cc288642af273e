/* A layer's named tensors. */
#include "base/checked.h"
#include "base/error.h"
#include "graph/reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static sfit_status add_named(sfit_layer_reader *reader, int role, const char *suffix,
                             sfit_model_tensor_spec tensor) {
    uint64_t elements = 1;
    for (int32_t axis = 0; axis < tensor.shape.rank; axis++) {
        elements = sfit_mul(elements, (uint64_t)tensor.shape.dims[axis]);
    }
    if (elements > SFIT_MAX_TENSOR_ELEMENTS) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "its %s is too large: a tensor may have at most %" PRIu64 " elements",
                         suffix, SFIT_MAX_TENSOR_ELEMENTS);
    }
    tensor.name = sfit_text(&reader->model->hooks, "%s.%s", reader->layer->name, suffix);
    if (!tensor.name) {
        return SFIT_FAIL_MEMORY(reader->error);
    }
    tensor.elements = (int64_t)elements;
    tensor.trained = !reader->layer->frozen && !sfit_is_running_statistic(role);
    reader->layer->tensors[role] = (int32_t)reader->model->tensor_count;
    reader->model->tensors[reader->model->tensor_count++] = tensor;
    return SFIT_OK;
}

sfit_status sfit_add_tensor(sfit_layer_reader *reader, sfit_tensor_role role, sfit_shape shape,
                            float centre, float spread) {
    static const char *const suffixes[SFIT_ROLES] = {"weight", "bias", "running_mean",
                                                     "running_var"};
    return add_named(reader, (int)role, suffixes[role],
                     (sfit_model_tensor_spec){.shape = shape, .centre = centre, .spread = spread});
}

sfit_status sfit_add_scalar(sfit_layer_reader *reader, sfit_learned which, const char *name,
                            float value) {
    return add_named(reader, SFIT_ROLE_LEARNED + (int)which, name,
                     (sfit_model_tensor_spec){.centre = value});
}

static bool have_one_shape(const sfit_model *model, int32_t a, int32_t b) {
    if (a == SFIT_NO_TENSOR || b == SFIT_NO_TENSOR) {
        return a == b;
    }
    const sfit_shape *first = &model->tensors[a].shape;
    const sfit_shape *second = &model->tensors[b].shape;
    return first->rank == second->rank &&
           memcmp(first->dims, second->dims, (size_t)first->rank * sizeof *first->dims) == 0;
}

sfit_status sfit_share_tensors(sfit_model *model, sfit_layer *layer, const sfit_layer *owner,
                               sfit_error *error) {
    bool alike = layer->kind == owner->kind && layer->frozen == owner->frozen;
    for (int role = 0; role < SFIT_ROLES; role++) {
        alike = alike && have_one_shape(model, layer->tensors[role], owner->tensors[role]);
    }
    if (!alike) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "\"%s\" must be a %s too, with the same input and output channels, kernel "
                         "size, groups, \"bias\" and \"frozen\"",
                         owner->name, layer->type);
    }
    for (int role = 0; role < SFIT_ROLES; role++) {
        if (layer->tensors[role] != SFIT_NO_TENSOR) {
            sfit_release(model->tensors[--model->tensor_count].name);
        }
        layer->tensors[role] = owner->tensors[role];
    }
    layer->borrowed = ~UINT64_C(0);
    return SFIT_OK;
}
