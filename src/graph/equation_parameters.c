/* The "parameters" of a layer that is written as equations: constants, and named tensors. */
#include "base/checked.h"
#include "base/error.h"
#include "graph/equation_reader.h"

#include <string.h>

#define MOST_STORED_AXES 8
#define MOST_KEY_BYTES 400

typedef struct stored_shape {
    int32_t rank;
    int64_t dims[MOST_STORED_AXES];
} stored_shape;

/* One tensor, while it is read. */
typedef struct parameter {
    const sfit_parameter_reader *self;
    sfit_fields fields;
    sfit_formula_parameter *layout;
    int32_t axis_count;
    sfit_formula_axis axes[SFIT_FORMULA_AXES]; /* as they are stored */
    stored_shape shape;
    int64_t elements;
} parameter;

static stored_shape squeezed(stored_shape shape) {
    stored_shape result = {0};
    for (int32_t axis = 0; axis < shape.rank; axis++) {
        if (shape.dims[axis] != 1) {
            result.dims[result.rank++] = shape.dims[axis];
        }
    }
    return result;
}

static bool are_alike(stored_shape a, stored_shape b) {
    a = squeezed(a);
    b = squeezed(b);
    return a.rank == b.rank && memcmp(a.dims, b.dims, sizeof a.dims) == 0;
}

/* ---- "per" and "shape" --------------------------------------------------------------------- */

static void add_axis(parameter *p, sfit_formula_axis axis, int64_t extent) {
    for (int32_t at = 0; at < p->axis_count; at++) {
        if (p->axes[at] == axis) {
            sfit_field_reject(&p->fields, "per", "a list that has no axis twice");
            return;
        }
    }
    p->axes[p->axis_count++] = axis;
    p->layout->part.extent[axis] = (int32_t)extent;
    p->shape.dims[p->shape.rank++] = extent;
}

static void add_axes_named(parameter *p, json_t *name) {
    enum {
        LAYER,
        STEP,
        CHANNEL,
        HEAD,
        POSITION,
        ROW,
        COLUMN,
        NEURON
    };
    static const char *const names[] = {"layer", "step",   "channel", "head", "position",
                                        "row",   "column", "neuron",  NULL};
    const sfit_frame frame = p->self->reader->layer->output;
    const int per = sfit_json_choice(&p->fields, "per", name, names);
    if (per == STEP) {
        p->self->reader->layer->written.by_step = true;
        add_axis(p, SFIT_BY_STEP, p->self->reader->model->timesteps);
    }
    if (per == HEAD && p->self->heads == 0) {
        sfit_field_reject(&p->fields, "per", "another axis, unless the layer has \"heads\"");
    }
    if (per == CHANNEL || per == NEURON || per == HEAD) {
        add_axis(p, SFIT_BY_CHANNEL, per == HEAD ? sfit_max(p->self->heads, 1) : frame.channels);
    }
    const bool all_positions = per == POSITION || per == NEURON;
    if (per == ROW || (all_positions && sfit_frame_rank(frame) == 3)) {
        add_axis(p, SFIT_BY_ROW, frame.height);
    }
    if (per == COLUMN || (all_positions && !frame.flat)) {
        add_axis(p, SFIT_BY_COLUMN, frame.width);
    }
}

static sfit_status read_axes(parameter *p) {
    json_t *per = sfit_field(&p->fields, "per");
    for (int axis = 0; axis < SFIT_FORMULA_AXES; axis++) {
        p->layout->part.extent[axis] = 1;
    }
    for (size_t at = 0; per && at < (json_is_array(per) ? json_array_size(per) : 1); at++) {
        add_axes_named(p, json_is_array(per) ? json_array_get(per, at) : per);
    }
    uint64_t elements = 1;
    for (int32_t at = p->axis_count - 1; at >= 0; at--) {
        p->layout->stride[p->axes[at]] = (int32_t)elements;
        elements = sfit_mul(elements, (uint64_t)p->layout->part.extent[p->axes[at]]);
        if (elements > INT32_MAX) {
            return SFIT_FAIL(p->fields.error, SFIT_INVALID,
                             "it is too large: a parameter may have at most %d elements",
                             INT32_MAX);
        }
    }
    p->elements = (int64_t)elements;
    return SFIT_OK;
}

static void read_stored_shape(parameter *p) {
    const json_t *given = sfit_field(&p->fields, "shape");
    if (!given) {
        return;
    }
    stored_shape shape = {0};
    uint64_t elements = 1;
    bool valid = json_is_array(given) && json_array_size(given) <= MOST_STORED_AXES;
    for (; valid && (size_t)shape.rank < json_array_size(given); shape.rank++) {
        int32_t extent = 1;
        valid = sfit_json_int(json_array_get(given, (size_t)shape.rank), 1, INT32_MAX, &extent);
        shape.dims[shape.rank] = extent;
        elements = sfit_mul(elements, (uint64_t)extent);
    }
    if (valid && elements == (uint64_t)p->elements && squeezed(shape).rank <= SFIT_MAX_RANK) {
        p->shape = shape;
        return;
    }
    sfit_error expected;
    sfit_error_set(&expected, "a list of extents whose product is the %lld that \"per\" asks for",
                   (long long)p->elements);
    sfit_field_reject(&p->fields, "shape", expected.message);
}

/* A model's tensors have at most four axes, so a longer shape loses its last extents of 1. */
static sfit_shape public_shape(stored_shape shape) {
    sfit_shape result = {.rank = (int32_t)sfit_min(shape.rank, SFIT_MAX_RANK)};
    for (int32_t from = shape.rank - 1, to = result.rank - 1; to >= 0; from--) {
        if (from == to || shape.dims[from] != 1) {
            result.dims[to--] = shape.dims[from];
        }
    }
    return result;
}

/* ---- "value" ------------------------------------------------------------------------------- */

static stored_shape shape_of_list(const json_t *list) {
    stored_shape shape = {0};
    for (; json_is_array(list) && shape.rank < MOST_STORED_AXES; list = json_array_get(list, 0)) {
        shape.dims[shape.rank++] = (int64_t)json_array_size(list);
    }
    return shape;
}

/* Returns false unless the list has this shape throughout, and numbers at the bottom. A `values`
 * of NULL only checks. */
static bool flatten(const json_t *list, const stored_shape *shape, int32_t axis, float **values) {
    if (axis == shape->rank) {
        double number = 0;
        const bool valid = sfit_json_number(list, SFIT_ANY_NUMBER, &number);
        if (values) {
            *(*values)++ = (float)number;
        }
        return valid;
    }
    bool valid = json_is_array(list) && (int64_t)json_array_size(list) == shape->dims[axis];
    for (size_t at = 0; valid && at < json_array_size(list); at++) {
        valid = flatten(json_array_get(list, at), shape, axis + 1, values);
    }
    return valid;
}

static sfit_status read_value(parameter *p, stored_shape by_axes, sfit_model_tensor_spec *tensor) {
    const json_t *value = sfit_field(&p->fields, "value");
    const stored_shape given = shape_of_list(value);
    const stored_shape flat = {1, {p->elements}};
    if (!flatten(value, &given, 0, NULL)) {
        sfit_field_reject(&p->fields, "value", "a number, or lists of numbers of equal lengths");
        return p->fields.status;
    }
    if (given.rank == 0) {
        tensor->centre = (float)json_number_value(value);
        return SFIT_OK;
    }
    if (!are_alike(given, p->shape) && !are_alike(given, by_axes) && !are_alike(given, flat)) {
        return SFIT_FAIL(
            p->fields.error, SFIT_INVALID,
            "\"value\" must be one number, or %lld of them along the axes that \"per\" "
            "names; its outer list has %zu",
            (long long)p->elements, json_array_size(value));
    }
    tensor->values =
        sfit_allocate(&p->self->reader->model->hooks, (size_t)p->elements, sizeof(float));
    float *next = tensor->values;
    return next && flatten(value, &given, 0, &next) ? SFIT_OK : SFIT_FAIL_MEMORY(p->fields.error);
}

/* ---- The tensor ---------------------------------------------------------------------------- */

static bool is_parameter_of(const sfit_layer *layer, int32_t tensor) {
    bool is = false;
    for (int role = SFIT_ROLE_PARAMETER; role < SFIT_ROLES; role++) {
        is |= layer->tensors[role] == tensor;
    }
    return is;
}

/* The layer's newest tensor has the name of `earlier`. It gives way to that, whose start counts. */
static sfit_status share(sfit_layer_reader *reader, int role, int32_t earlier) {
    sfit_model *model = reader->model;
    const sfit_model_tensor_spec *theirs = &model->tensors[earlier];
    const sfit_model_tensor_spec *ours = &model->tensors[model->tensor_count - 1];
    bool shareable = false;
    for (const sfit_layer *layer = model->layers; layer < reader->layer; layer++) {
        shareable |= is_parameter_of(layer, earlier);
    }
    if (!shareable || is_parameter_of(reader->layer, earlier)) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "there is a tensor \"%s\" already, and only another layer's equations can "
                         "share theirs; give this one a \"name\" of its own",
                         ours->name);
    }
    if (theirs->elements != ours->elements || theirs->trained != ours->trained) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "it shares the tensor \"%s\", so it must have its %lld elements and be %s",
                         ours->name, (long long)theirs->elements,
                         theirs->trained ? "learned too" : "left unlearned too");
    }
    sfit_release(ours->name);
    sfit_release(ours->values);
    model->tensor_count--;
    reader->layer->tensors[role] = earlier;
    reader->layer->borrowed |= SFIT_ROLE_BIT(role);
    return SFIT_OK;
}

sfit_status sfit_share_if_named_alike(sfit_layer_reader *reader, int role) {
    const sfit_model_tensor_spec *tensors = reader->model->tensors;
    const int32_t own = reader->layer->tensors[role];
    int32_t first = 0;
    while (strcmp(tensors[first].name, tensors[own].name) != 0) {
        first++;
    }
    return first == own ? SFIT_OK : share(reader, role, first);
}

static sfit_status read_tensor(const sfit_parameter_reader *self, const char *name,
                               json_t *object) {
    sfit_layer_reader *reader = self->reader;
    sfit_model *model = reader->model;
    const int role = SFIT_ROLE_PARAMETER + self->draft->parameters;
    parameter p = {.self = self,
                   .fields = sfit_fields_of(object, reader->error),
                   .layout = &self->draft->parameter[self->draft->parameters++]};
    sfit_field_require(&p.fields, "value");
    SFIT_TRY(read_axes(&p));
    const stored_shape by_axes = p.shape;
    read_stored_shape(&p);
    const bool learns = sfit_field_bool(&p.fields, "learn", false);
    const float spread = (float)sfit_field_number(&p.fields, "spread", SFIT_NOT_NEGATIVE, 0);
    const json_t *key = sfit_field(&p.fields, "name");
    if (key && (json_string_length(key) == 0 || json_string_length(key) > MOST_KEY_BYTES)) {
        sfit_field_reject(&p.fields, "name", "a text of 1 to 400 bytes");
    }
    SFIT_TRY(sfit_fields_finish(&p.fields));

    p.layout->learns = learns && !reader->layer->frozen;
    reader->layer->buffers |= learns ? 0 : SFIT_ROLE_BIT(role);
    reader->layer->tensors[role] = (int32_t)model->tensor_count;
    sfit_model_tensor_spec *tensor = &model->tensors[model->tensor_count++];
    *tensor = (sfit_model_tensor_spec){
        .name = key ? sfit_text(&model->hooks, "%s", json_string_value(key))
                    : sfit_text(&model->hooks, "%s.%s", self->prefix, name),
        .shape = public_shape(p.shape),
        .elements = p.elements,
        .trained = p.layout->learns,
        .spread = spread};
    SFIT_TRY(tensor->name ? read_value(&p, by_axes, tensor) : SFIT_FAIL_MEMORY(reader->error));
    return sfit_share_if_named_alike(reader, role);
}

static sfit_status read_parameter(const sfit_parameter_reader *self, const char *name,
                                  json_t *given) {
    sfit_draft *draft = self->draft;
    sfit_error *error = self->reader->error;
    double number = 0;
    if (sfit_json_number(given, SFIT_ANY_NUMBER, &number)) {
        return sfit_scope_declare(&draft->scope, name, sfit_constant(&draft->scope.terms, number),
                                  error);
    }
    if (!json_is_object(given)) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "must be a number, or an object such as {\"value\": 0.9, \"per\": "
                         "\"channel\", \"learn\": true}, not %s",
                         sfit_json_show(given).text);
    }
    if (draft->parameters == SFIT_FORMULA_PARAMETERS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a layer may have at most %d parameters that are tensors; write constants "
                         "as plain numbers",
                         SFIT_FORMULA_PARAMETERS);
    }
    SFIT_TRY(sfit_scope_declare(&draft->scope, name,
                                sfit_parameter(&draft->scope.terms, draft->parameters), error));
    return read_tensor(self, name, given);
}

sfit_status sfit_read_parameters(const sfit_parameter_reader *self, json_t *section) {
    const char *name = NULL;
    json_t *given = NULL;
    json_object_foreach(section, name, given) {
        const sfit_status status = read_parameter(self, name, given);
        if (status != SFIT_OK) {
            sfit_error_prefix(self->reader->error, "parameter \"%.80s\"", name);
            return status;
        }
    }
    return SFIT_OK;
}

sfit_status sfit_check_tensor_names(const sfit_model *model, sfit_error *error) {
    for (const sfit_layer *layer = model->layers; layer < model->layers + model->layer_count;
         layer++) {
        for (int role = SFIT_ROLE_PARAMETER; role < SFIT_ROLES; role++) {
            const int32_t own = layer->tensors[role];
            for (size_t later = (size_t)own + 1;
                 own != SFIT_NO_TENSOR && later < model->tensor_count; later++) {
                if (strcmp(model->tensors[own].name, model->tensors[later].name) == 0) {
                    return SFIT_FAIL(error, SFIT_INVALID,
                                     "layer \"%s\" calls a parameter \"%s\", which is a later "
                                     "layer's tensor; give it a \"name\" of its own",
                                     layer->name, model->tensors[own].name);
                }
            }
        }
    }
    return SFIT_OK;
}
