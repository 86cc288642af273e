/* The layers that are written as equations: `elementwise`, and `neuron`, which may have states. */
#include "base/error.h"
#include "graph/equation_reader.h"

#include <string.h>

/* One state is kept back, for knowing the first step by. */
#define MOST_STATES (SFIT_FORMULA_STATES - 1)

/* The layer's keys, of which any but `output` may be NULL. */
typedef struct keys {
    json_t *variables, *parameters, *state, *step, *output, *membrane, *owner;
    sfit_shape shape; /* of rank 0 if there is none */
    int32_t heads;
} keys;

static json_t *typed_field(sfit_fields *fields, const char *key, bool (*is_valid)(const json_t *),
                           const char *expected) {
    json_t *value = sfit_field(fields, key);
    if (value && !is_valid(value)) {
        sfit_field_reject(fields, key, expected);
    }
    return value;
}

static bool is_object(const json_t *value) {
    return json_is_object(value);
}

static bool is_text(const json_t *value) {
    return json_is_string(value);
}

/* A single text counts as a list of one. */
static size_t text_count(const json_t *texts) {
    return json_is_string(texts) ? 1 : json_array_size(texts);
}

static const char *text_at(const json_t *texts, size_t index) {
    return json_string_value(json_is_string(texts) ? texts : json_array_get(texts, index));
}

static bool are_texts(const json_t *value) {
    bool are = json_is_string(value) || json_is_array(value);
    for (size_t at = 0; at < text_count(value); at++) {
        are &= text_at(value, at) != NULL;
    }
    return are;
}

static sfit_status read_keys(sfit_fields *fields, bool is_neuron, keys *k) {
    sfit_field_require(fields, "output");
    k->output = typed_field(fields, "output", is_text, "an expression in quotes");
    k->step = typed_field(fields, "step", are_texts, "a list of lines, each in quotes");
    k->variables =
        typed_field(fields, "variables", are_texts, "a list of names, one for each input");
    k->parameters = typed_field(fields, "parameters", is_object, "an object of names and values");
    if (is_neuron) {
        k->state = typed_field(fields, "state", is_object, "an object of names and their starts");
        k->membrane = typed_field(fields, "membrane", is_text, "an expression in quotes");
    } else if (json_object_get(fields->object, "state")) {
        return SFIT_FAIL(fields->error, SFIT_INVALID,
                         "an elementwise layer has no \"state\"; make its type \"neuron\"");
    }
    k->heads = sfit_field_int(fields, "heads", 1, INT32_MAX, 0);
    k->shape = sfit_field(fields, "shape") ? sfit_read_shape(fields) : (sfit_shape){0};
    k->owner = sfit_field(fields, "weights_of");
    return sfit_fields_finish(fields);
}

static sfit_status in_key(sfit_status status, const char *key, sfit_error *error) {
    if (status != SFIT_OK) {
        sfit_error_prefix(error, "\"%s\"", key);
    }
    return status;
}

/* ---- Frames -------------------------------------------------------------------------------- */

static sfit_frame input_frame(const sfit_layer_reader *reader, int32_t index) {
    return sfit_frame_of(reader->model, reader->layer->inputs[index]);
}

static sfit_status find_frame(sfit_layer_reader *reader, const keys *k) {
    sfit_frame *frame = &reader->layer->output;
    sfit_shape shape = k->shape;
    if (shape.rank == 0) {
        sfit_frame most = reader->input;
        for (int32_t at = 0; at < reader->layer->input_count; at++) {
            const sfit_frame one = input_frame(reader, at);
            most = (sfit_frame){(int32_t)sfit_max(most.channels, one.channels),
                                (int32_t)sfit_max(most.height, one.height),
                                (int32_t)sfit_max(most.width, one.width), most.flat && one.flat,
                                sfit_max(sfit_frame_rank(most), sfit_frame_rank(one)) == 2};
        }
        shape = sfit_frame_shape(most);
    }
    SFIT_TRY(sfit_frame_of_shape(shape, frame, reader->error));
    if (k->heads && frame->channels % k->heads != 0) {
        return SFIT_FAIL(reader->error, SFIT_INVALID, "%d \"heads\" do not divide its %d channels",
                         k->heads, frame->channels);
    }
    return SFIT_OK;
}

static bool is_mentioned(sfit_draft *draft, int32_t input) {
    sfit_terms *terms = &draft->scope.terms;
    const int32_t source = sfit_source(terms, SFIT_BANK_INPUT, input);
    bool is = draft->output == source || draft->membrane == source;
    for (int32_t at = 0; at < draft->states; at++) {
        is |= draft->next[at] == source;
    }
    for (int32_t at = 0; at < terms->count; at++) {
        const int32_t *operands = terms->at[at].operand;
        is |= operands[0] == source || operands[1] == source || operands[2] == source;
    }
    return is;
}

/* Beside a "shape", an input that the equations leave out only gives the layer a place. */
static sfit_status check_inputs_fit(const sfit_layer_reader *reader, sfit_draft *draft,
                                    const keys *k) {
    const sfit_frame frame = reader->layer->output;
    for (int32_t at = 0; at < reader->layer->input_count; at++) {
        const sfit_frame one = input_frame(reader, at);
        const bool fits =
            (one.channels == frame.channels || one.channels == 1 || one.channels == k->heads) &&
            (one.height == frame.height || one.height == 1) &&
            (one.width == frame.width || one.width == 1);
        if (!fits && (k->shape.rank == 0 || is_mentioned(draft, at))) {
            const int32_t source = reader->layer->inputs[at];
            return SFIT_FAIL(
                reader->error, SFIT_INVALID,
                "the input \"%s\" has shape %s, which does not broadcast to %s; each axis must be "
                "equal or 1, or the channels be the layer's \"heads\"",
                source == SFIT_NETWORK_INPUT ? "input" : reader->model->layers[source].name,
                sfit_frame_format(one).text, sfit_frame_format(frame).text);
        }
    }
    return SFIT_OK;
}

/* ---- Names --------------------------------------------------------------------------------- */

static sfit_status declare_input(sfit_draft *draft, const char *name, sfit_error *error) {
    if (draft->inputs == SFIT_FORMULA_INPUTS) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "equations may have at most %d inputs; split them between two layers",
                         SFIT_FORMULA_INPUTS);
    }
    const int32_t term = sfit_source(&draft->scope.terms, SFIT_BANK_INPUT, draft->inputs++);
    return sfit_scope_declare(&draft->scope, name, term, error);
}

static sfit_status declare_variables(const sfit_layer_reader *reader, sfit_draft *draft,
                                     const json_t *variables) {
    static const char *const usual[] = {"x", "y", "z"};
    const size_t count = (size_t)reader->layer->input_count;
    if (variables ? text_count(variables) != count : count > sizeof usual / sizeof *usual) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "must be a list of %zu name%s, one for each of the \"inputs\"", count,
                         count == 1 ? "" : "s");
    }
    for (size_t at = 0; at < count; at++) {
        SFIT_TRY(
            declare_input(draft, variables ? text_at(variables, at) : usual[at], reader->error));
    }
    return SFIT_OK;
}

static sfit_status declare_parameters(sfit_layer_reader *reader, sfit_draft *draft, const keys *k) {
    sfit_parameter_reader parameters = {reader, draft, reader->layer->name, k->heads};
    if (k->owner) {
        const sfit_layer *layers = reader->model->layers;
        int32_t owner = 0;
        SFIT_TRY(in_key(sfit_find_source(reader->model, (int32_t)(reader->layer - layers), k->owner,
                                         &owner, reader->error),
                        "weights_of", reader->error));
        if (owner == SFIT_NETWORK_INPUT || !layers[owner].equations) {
            return SFIT_FAIL(reader->error, SFIT_INVALID,
                             "\"weights_of\" must name an elementwise or neuron layer");
        }
        parameters.prefix = layers[owner].written.prefix;
    }
    reader->layer->written.prefix = parameters.prefix;
    return sfit_read_parameters(&parameters, k->parameters);
}

/* ---- States and lines ---------------------------------------------------------------------- */

/* The state's name stands for its start, so that later starts can use it. */
static sfit_status read_start(sfit_draft *draft, const char *name, const json_t *given,
                              sfit_error *error) {
    double number = 0;
    int32_t term = 0;
    if (sfit_json_number(given, SFIT_ANY_NUMBER, &number)) {
        term = sfit_constant(&draft->scope.terms, number);
    } else if (json_is_string(given)) {
        SFIT_TRY(sfit_parse_expression(&draft->scope, json_string_value(given), &term, error));
    } else {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "must start at a number or an expression in quotes, not %s",
                         sfit_json_show(given).text);
    }
    return sfit_scope_declare(&draft->scope, name, term, error);
}

/* A start that is no constant is chosen by one more state, which is 0 only in the first step. So
 * kernels, checkpoints and streams need know nothing of it. */
static sfit_status declare_states(sfit_draft *draft, json_t *section, sfit_error *error) {
    sfit_terms *terms = &draft->scope.terms;
    const int32_t count = (int32_t)sfit_min((int64_t)json_object_size(section), INT32_MAX);
    if (count > MOST_STATES) {
        return SFIT_FAIL(error, SFIT_INVALID, "a neuron may have at most %d states", MOST_STATES);
    }
    const char *name = NULL;
    json_t *given = NULL;
    json_object_foreach(section, name, given) {
        const sfit_status status = read_start(draft, name, given, error);
        if (status != SFIT_OK) {
            sfit_error_prefix(error, "state \"%.80s\"", name);
            return status;
        }
    }
    draft->states = count;
    for (int32_t at = 0; at < count; at++) {
        int32_t *meaning = &draft->scope.names[draft->scope.count - count + at].term;
        const int32_t state = sfit_source(terms, SFIT_BANK_STATE, at);
        if (sfit_is_constant(terms, *meaning)) {
            draft->start[at] = (float)terms->at[*meaning].value;
            *meaning = state;
            continue;
        }
        draft->states = count + 1;
        draft->next[count] = sfit_constant(terms, 1);
        *meaning = sfit_ternary(terms, SFIT_WHERE_OF, sfit_source(terms, SFIT_BANK_STATE, count),
                                state, *meaning);
    }
    return SFIT_OK;
}

static sfit_status read_lines(sfit_draft *draft, const keys *k, sfit_error *error) {
    const int32_t count = (int32_t)json_object_size(k->state);
    const sfit_name *states = &draft->scope.names[draft->scope.count - count];
    if (text_count(k->step) > SFIT_MOST_LINES) {
        return SFIT_FAIL(error, SFIT_INVALID, "\"step\" may have at most %d lines",
                         SFIT_MOST_LINES);
    }
    for (size_t at = 0; at < text_count(k->step); at++) {
        const sfit_status status = sfit_parse_line(&draft->scope, text_at(k->step, at), error);
        if (status != SFIT_OK) {
            const json_t *line = json_is_array(k->step) ? json_array_get(k->step, at) : k->step;
            sfit_error_prefix(error, "\"step\" line %zu, %s", at + 1, sfit_json_show(line).text);
            return status;
        }
    }
    for (int32_t at = 0; at < count; at++) {
        draft->next[at] = states[at].term;
    }
    return SFIT_OK;
}

static sfit_status read_result(sfit_draft *draft, const char *key, const json_t *text,
                               int32_t *term, sfit_error *error) {
    *term = SFIT_NO_TERM;
    return text ? in_key(sfit_parse_expression(&draft->scope, json_string_value(text), term, error),
                         key, error)
                : SFIT_OK;
}

/* ---- The layer ----------------------------------------------------------------------------- */

static sfit_status read_draft(sfit_layer_reader *reader, sfit_draft *draft,
                              const char *const *extra, int32_t extra_count) {
    sfit_layer *layer = reader->layer;
    sfit_error *error = reader->error;
    keys k = {0};
    draft->is_neuron = strcmp(layer->type, "elementwise") != 0;
    sfit_scope_begin(&draft->scope);
    SFIT_TRY(read_keys(&reader->fields, draft->is_neuron, &k));
    SFIT_TRY(find_frame(reader, &k));
    SFIT_TRY(in_key(declare_variables(reader, draft, k.variables), "variables", error));
    for (int32_t at = 0; at < extra_count; at++) {
        SFIT_TRY(declare_input(draft, extra[at], error));
    }
    SFIT_TRY(declare_parameters(reader, draft, &k));
    SFIT_TRY(declare_states(draft, k.state, error));
    SFIT_TRY(read_lines(draft, &k, error));
    SFIT_TRY(read_result(draft, "output", k.output, &draft->output, error));
    SFIT_TRY(read_result(draft, "membrane", k.membrane, &draft->membrane, error));
    SFIT_TRY(check_inputs_fit(reader, draft, &k));
    SFIT_TRY(sfit_equations_make(draft, &reader->model->hooks, &layer->equations, error));
    layer->spikes = layer->equations->spikes;
    layer->written.states = draft->states;
    layer->written.membrane_apart = layer->equations->membrane != NULL;
    layer->written.has_membrane = draft->is_neuron && (k.membrane || !layer->spikes);
    return SFIT_OK;
}

sfit_status sfit_read_equations(sfit_layer_reader *reader, const char *const *extra,
                                int32_t extra_count) {
    sfit_draft *draft = sfit_allocate(&reader->model->hooks, 1, sizeof *draft);
    const sfit_status status =
        draft ? read_draft(reader, draft, extra, extra_count) : SFIT_FAIL_MEMORY(reader->error);
    sfit_release(draft);
    return status;
}

sfit_status sfit_read_written(sfit_layer_reader *reader) {
    return sfit_read_equations(reader, NULL, 0);
}
