/* A neuron's "recurrent" maps. Each is read by the reader of the layer that it resembles. */
#include "base/checked.h"
#include "base/error.h"
#include "graph/equation_reader.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    LINEAR,
    CONV2D,
    CONV1D
};

/* One map while it is read, as the only layer of a model of its own. */
typedef struct map_reader {
    sfit_layer_reader *neuron;
    sfit_layer_feedback *feedback;
    int role; /* of its weight */
    sfit_model model;
    sfit_model_tensor_spec tensors[2];
    sfit_layer layer;
    sfit_layer_reader own;
    char name[2 * SFIT_MAX_NAME_BYTES + 2];
} map_reader;

static const char *read_name(sfit_fields *fields, const char *key) {
    const json_t *name = sfit_field(fields, key);
    if (name && (json_string_length(name) == 0 || json_string_length(name) > SFIT_MAX_NAME_BYTES)) {
        sfit_field_reject(fields, key, "a text of 1 to 200 bytes");
    }
    return json_string_value(name);
}

static void read_state(map_reader *m) {
    sfit_fields *fields = &m->own.fields;
    json_t *states = json_object_get(m->neuron->fields.object, "state");
    sfit_field_require(fields, "of");
    const char *wanted = json_string_value(sfit_field(fields, "of"));
    const json_t *start = wanted ? json_object_get(states, wanted) : NULL;
    if (!json_is_number(start)) {
        sfit_field_reject(fields, "of",
                          start ? "a state that starts at a plain number"
                                : "the name of one of the neuron's states");
        return;
    }
    for (void *at = json_object_iter(states); strcmp(json_object_iter_key(at), wanted) != 0;
         at = json_object_iter_next(states, at)) {
        m->feedback->form.state++;
    }
}

/* "shape" only says how the weights file stores the rows. */
static sfit_status read_stored_shape(map_reader *m, const json_t *given) {
    sfit_model_tensor_spec *weight = &m->tensors[0];
    sfit_shape shape = {.rank = (int32_t)sfit_min((int64_t)json_array_size(given), 4)};
    uint64_t elements = 1;
    int32_t long_axes = 0; /* after the first; with two, the filters' layouts would differ */
    for (int32_t axis = 0; axis < shape.rank; axis++) {
        int32_t extent = 0;
        const bool whole =
            sfit_json_int(json_array_get(given, (size_t)axis), 1, INT32_MAX, &extent);
        shape.dims[axis] = whole ? extent : 0;
        elements = sfit_mul(elements, (uint64_t)shape.dims[axis]);
        long_axes += axis > 0 && extent > 1;
    }
    if (json_array_size(given) > 4 || elements != (uint64_t)weight->elements ||
        shape.dims[0] != weight->shape.dims[0] || long_axes > 1) {
        return SFIT_FAIL(m->own.error, SFIT_INVALID,
                         "\"shape\" must be [%lld, %lld], perhaps with 1s after the first",
                         (long long)weight->shape.dims[0], (long long)weight->shape.dims[1]);
    }
    weight->shape = shape;
    return SFIT_OK;
}

/* With groups or positions it is a convolution of one tap. */
static sfit_status read_linear(map_reader *m) {
    sfit_layer_feedback *feedback = m->feedback;
    sfit_fields *fields = &m->own.fields;
    const sfit_frame frame = m->layer.output;
    const sfit_frame input = m->neuron->input;
    feedback->form.with_input = sfit_field_bool(fields, "with_input", false);
    feedback->holds_diagonal = !sfit_field_bool(fields, "train_diagonal", true);
    const int64_t sources =
        (int64_t)frame.channels + (feedback->form.with_input ? input.channels : 0);
    const int32_t groups = sfit_field_int(fields, "groups", 1, INT32_MAX, 1);
    const bool bias = sfit_field_bool(fields, "bias", true);
    const json_t *shape = sfit_field(fields, "shape");
    if (sfit_field_int(fields, "out_features", 1, INT32_MAX, frame.channels) != frame.channels) {
        sfit_field_reject(fields, "out_features", "the number of the neuron's channels");
    }
    if (sfit_field_int(fields, "in_features", 1, INT32_MAX, 0) != sources &&
        sfit_field(fields, "in_features")) {
        sfit_field_reject(fields, "in_features", "the number of channels that the map reads");
    }
    if (frame.channels % groups != 0) {
        sfit_field_reject(fields, "groups", "a divisor of the neuron's channels");
    } else if (groups > 1 && (feedback->form.with_input || feedback->holds_diagonal)) {
        sfit_field_reject(fields, "groups", "1 beside \"with_input\" or \"train_diagonal\"");
    }
    SFIT_TRY(sfit_fields_finish(fields));

    feedback->form.convolves = groups > 1 || !frame.flat;
    feedback->form.window = (sfit_window){.size = {1, 1}, .stride = {1, 1}};
    const sfit_shape weight = {2, {frame.channels, sources / groups}};
    const float spread = (float)(1 / sqrt((double)weight.dims[1]));
    feedback->group_channels = (int32_t)weight.dims[1];
    SFIT_TRY(sfit_add_tensor(&m->own, SFIT_ROLE_WEIGHT, weight, 0, spread));
    if (bias) {
        SFIT_TRY(
            sfit_add_tensor(&m->own, SFIT_ROLE_BIAS, (sfit_shape){1, {frame.channels}}, 0, spread));
    }
    return shape ? read_stored_shape(m, shape) : SFIT_OK;
}

static sfit_status read_convolution(map_reader *m, bool line) {
    sfit_feedback_form *form = &m->feedback->form;
    json_t *object = m->own.fields.object;
    if (!json_object_get(object, "out_channels") &&
        json_object_set_new(object, "out_channels", json_integer(m->own.input.channels)) != 0) {
        return SFIT_FAIL_MEMORY(m->own.error);
    }
    SFIT_TRY((line ? sfit_read_conv1d : sfit_read_conv)(&m->own));
    if (!sfit_frames_equal(m->layer.output, m->own.input)) {
        return SFIT_FAIL(m->own.error, SFIT_INVALID,
                         "must keep the neuron's shape %s, but gives %s; leave out \"stride\" and "
                         "\"out_channels\", and set \"padding\" to \"same\"",
                         sfit_frame_format(m->own.input).text,
                         sfit_frame_format(m->layer.output).text);
    }
    form->convolves = true;
    form->window = m->layer.conv.window;
    memcpy(form->gaps, m->layer.conv.gaps, sizeof form->gaps);
    m->feedback->group_channels = (int32_t)m->tensors[0].shape.dims[1];
    return SFIT_OK;
}

/* Filters have a layout of their own, so a tensor cannot be one here and something else there. */
static sfit_status check_shared(const map_reader *m, int role,
                                const sfit_model_tensor_spec *wanted) {
    const sfit_model *model = m->neuron->model;
    const int32_t tensor = m->neuron->layer->tensors[role];
    const sfit_shape *shape = &model->tensors[tensor].shape;
    const sfit_layer *first = model->layers;
    while (first < m->neuron->layer && !sfit_is_feedback_weight(first, tensor)) {
        first++;
    }
    const bool is_filter_there =
        first < m->neuron->layer || !(first->borrowed & SFIT_ROLE_BIT(role));
    if (shape->rank != wanted->shape.rank ||
        memcmp(shape->dims, wanted->shape.dims, (size_t)shape->rank * sizeof *shape->dims) != 0 ||
        (role == m->role && !is_filter_there)) {
        return SFIT_FAIL(
            m->own.error, SFIT_INVALID,
            "it can share \"%s\" only with a map of the same shape; give it a \"name\" of its own",
            model->tensors[tensor].name);
    }
    return SFIT_OK;
}

static sfit_status hand_over(map_reader *m, size_t index, const char *whole_name) {
    sfit_model *model = m->neuron->model;
    const sfit_model_tensor_spec *tensor = &m->tensors[index];
    const int role = m->role + (int)index;
    m->neuron->layer->tensors[role] = (int32_t)model->tensor_count;
    sfit_model_tensor_spec *copy = &model->tensors[model->tensor_count++];
    *copy = *tensor;
    copy->name = sfit_text(&model->hooks, "%s", whole_name ? whole_name : tensor->name);
    SFIT_TRY(copy->name ? sfit_share_if_named_alike(m->neuron, role)
                        : SFIT_FAIL_MEMORY(m->own.error));
    return check_shared(m, role, tensor);
}

/* Spikes are multiplied as such if the state's start is one of their values too. */
static sfit_status find_counts(map_reader *m) {
    const sfit_equations *equations = m->neuron->layer->equations;
    sfit_layer_feedback *feedback = m->feedback;
    sfit_values values = sfit_any_values();
    if (!sfit_equations_range(equations, equations->next[feedback->form.state], NULL,
                              &m->model.hooks, &values)) {
        return SFIT_FAIL_MEMORY(m->own.error);
    }
    const float start = equations->value->start[feedback->form.state];
    const bool holds_start = start == 0 || start == values.high;
    feedback->largest_count = values.low >= 0 && holds_start && !feedback->form.with_input
                                  ? sfit_largest_count(values)
                                  : 0;
    feedback->unit = values.unit;
    return SFIT_OK;
}

static sfit_status read_keys(map_reader *m, const char *variable) {
    static const char *const types[] = {"linear", "conv2d", "conv1d", NULL};
    sfit_fields *fields = &m->own.fields;
    const int type = sfit_field_choice(fields, "type", types);
    const char *name = read_name(fields, "name");
    const char *weight_name = read_name(fields, "weight_name");
    read_state(m);
    if (name) {
        (void)snprintf(m->name, sizeof m->name, "%s", name);
    } else {
        (void)snprintf(m->name, sizeof m->name, "%s.%s", m->neuron->layer->written.prefix,
                       variable);
    }
    SFIT_TRY(type == LINEAR ? read_linear(m) : read_convolution(m, type == CONV1D));
    for (size_t at = 0; at < m->model.tensor_count; at++) {
        SFIT_TRY(hand_over(m, at, at == 0 ? weight_name : NULL));
    }
    return find_counts(m);
}

static sfit_status read_map(sfit_layer_reader *reader, const char *variable, json_t *given) {
    sfit_layer *neuron = reader->layer;
    const int32_t index = neuron->feedbacks++;
    map_reader m = {.neuron = reader,
                    .feedback = &neuron->feedback[index],
                    .role = sfit_feedback_role(index),
                    .model = {.hooks = reader->model->hooks, .tensors = m.tensors},
                    .layer = {.name = m.name, .output = neuron->output, .frozen = neuron->frozen}};
    json_t *object = json_copy(given);
    m.own = (sfit_layer_reader){.model = &m.model,
                                .layer = &m.layer,
                                .fields = sfit_fields_of(object, reader->error),
                                .input = neuron->output,
                                .error = reader->error};
    const sfit_status status = object ? read_keys(&m, variable) : SFIT_FAIL_MEMORY(reader->error);
    for (size_t at = 0; at < m.model.tensor_count; at++) {
        sfit_release(m.tensors[at].name);
    }
    json_decref(object);
    return status;
}

static sfit_status check_frames(const sfit_layer_reader *reader) {
    const sfit_layer *layer = reader->layer;
    sfit_frame all_states;
    bool with_input = false;
    for (int32_t at = 0; at < layer->feedbacks; at++) {
        with_input |= layer->feedback[at].form.with_input;
    }
    if (with_input && !sfit_frames_equal(reader->input, layer->output)) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "\"with_input\" needs a first input of the neuron's shape %s, not %s",
                         sfit_frame_format(layer->output).text,
                         sfit_frame_format(reader->input).text);
    }
    return sfit_frame_make(layer->output.channels,
                           (int64_t)layer->output.height * (layer->written.states + with_input),
                           layer->output.width, &all_states, reader->error);
}

sfit_status sfit_read_neuron(sfit_layer_reader *reader) {
    json_t *maps = sfit_field(&reader->fields, "recurrent");
    const char *variables[SFIT_MOST_FEEDBACKS];
    int32_t count = 0;
    bool valid = !maps || (json_is_object(maps) && json_object_size(maps) <= SFIT_MOST_FEEDBACKS);
    for (void *at = json_object_iter(maps); valid && at; at = json_object_iter_next(maps, at)) {
        variables[count++] = json_object_iter_key(at);
        valid = json_is_object(json_object_iter_value(at));
    }
    if (!valid) {
        sfit_field_reject(
            &reader->fields, "recurrent",
            "one or two named maps, such as {\"r\": {\"of\": \"s\", \"type\": \"linear\"}}");
    }
    SFIT_TRY(sfit_read_equations(reader, variables, count));
    for (int32_t at = 0; at < count; at++) {
        const sfit_status status =
            read_map(reader, variables[at], json_object_get(maps, variables[at]));
        if (status != SFIT_OK) {
            sfit_error_prefix(reader->error, "recurrent map \"%.80s\"", variables[at]);
            return status;
        }
    }
    return count > 0 ? check_frames(reader) : SFIT_OK;
}
