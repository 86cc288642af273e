#include "graph/written_neurons.h"

#include "base/error.h"
#include "graph/equation_reader.h"

#include <math.h>
#include <string.h>

static bool is_within(const json_t *value, sfit_bounds range) {
    double number = 0;
    bool within = json_is_array(value) || sfit_json_number(value, range, &number);
    for (size_t at = 0; within && at < json_array_size(value); at++) {
        within = is_within(json_array_get(value, at), range);
    }
    return within;
}

double sfit_field_constant(sfit_fields *fields, const char *key, sfit_bounds range,
                           double fallback) {
    const json_t *given = sfit_field(fields, key);
    if (json_is_array(given)) {
        sfit_field_reject(fields, key, "a number, or {\"value\": [...], \"per\": \"channel\"}");
    } else if (!json_is_object(given)) {
        return sfit_field_number(fields, key, range, fallback);
    } else if (!is_within(json_object_get(given, "value"), range)) {
        sfit_error expected;
        sfit_error_set(&expected, "%s, in each element of its \"value\"", range.words);
        sfit_field_reject(fields, key, expected.message);
    }
    return fallback;
}

bool sfit_has_tensor_constant(const sfit_layer_reader *reader) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(reader->fields.object, key, value) {
        if (json_is_object(value) && strcmp(key, "surrogate") != 0) {
            return true;
        }
    }
    return false;
}

/* The keys of a `neuron` layer, being written. */
typedef struct writer {
    sfit_layer_reader *reader;
    json_t *parameters, *state, *step;
    bool failed; /* for lack of memory */
} writer;

static writer begin(sfit_layer_reader *reader) {
    return (writer){reader, json_object(), json_object(), json_array(), false};
}

static json_t *given(const writer *w, const char *key) {
    return json_object_get(w->reader->fields.object, key);
}

/* Takes `value`. */
static void set(writer *w, json_t *object, const char *key, json_t *value) {
    w->failed |= json_object_set_new(object, key, value) != 0;
}

static void line(writer *w, const char *text) {
    w->failed |= json_array_append_new(w->step, json_string(text)) != 0;
}

/* A copy of a constant, which is an object if it is learned. */
static json_t *copy_of(writer *w, const char *key, double fallback, bool learned) {
    json_t *value = given(w, key) ? json_deep_copy(given(w, key)) : json_real(fallback);
    if (learned && !json_is_object(value)) {
        value = json_pack("{s:o}", "value", value);
    }
    if (learned) {
        set(w, value, "learn", json_true());
    }
    return value;
}

static void parameter(writer *w, const char *key, double fallback, const char *learn_key) {
    set(w, w->parameters, key,
        copy_of(w, key, fallback, learn_key && json_is_true(given(w, learn_key))));
}

/* Sets s from u, the membrane less the threshold. */
static void fire(writer *w, bool strictly) {
    static const char *const SLOPES[] = {
        [SFIT_SURROGATE_ATAN] = "slope = sharp / 2 / (1 + (pi / 2 * sharp * u) ** 2)",
        [SFIT_SURROGATE_FAST_SIGMOID] = "slope = 1 / (1 + sharp * abs(u)) ** 2",
        [SFIT_SURROGATE_SIGMOID] = "slope = sharp * sigmoid(sharp * u) * (1 - sigmoid(sharp * u))",
        [SFIT_SURROGATE_TRIANGLE] = "slope = sharp * relu(1 - sharp * abs(u))",
        [SFIT_SURROGATE_RECTANGLE] = "slope = sharp * (sharp * abs(u) < 0.5)"};
    const sfit_neuron *n = &w->reader->layer->neuron;
    set(w, w->parameters, "sharp", json_real((double)n->alpha));
    line(w, SLOPES[n->surrogate]);
    line(w, strictly ? "s = gradient(u > 0, u, slope)" : "s = spike(u, slope)");
}

static sfit_status finish(writer *w) {
    sfit_layer_reader *reader = w->reader;
    const bool spikes = reader->layer->spikes;
    json_t *keys = json_pack("{s:o, s:o, s:o, s:s}", "parameters", w->parameters, "state", w->state,
                             "step", w->step, "output", spikes ? "s" : "v");
    if (spikes) {
        set(w, keys, "membrane", json_string("h"));
    }
    sfit_layer_reader written = *reader;
    written.fields = sfit_fields_of(keys, reader->error);
    reader->layer->kind = SFIT_LAYER_EQUATIONS;
    const sfit_status status =
        keys && !w->failed ? sfit_read_written(&written) : SFIT_FAIL_MEMORY(reader->error);
    json_decref(keys);
    return status;
}

sfit_status sfit_write_out_snntorch(sfit_layer_reader *reader) {
    const sfit_neuron *n = &reader->layer->neuron;
    writer w = begin(reader);
    parameter(&w, "beta", 1, "learn_beta");
    set(&w, w.state, "v", json_integer(0));
    if (n->has_synapse) {
        parameter(&w, "alpha", 1, "learn_alpha");
        set(&w, w.state, "i", json_integer(0));
    }
    parameter(&w, "threshold", 1, "learn_threshold");
    line(&w, "r = v > threshold");
    line(&w, n->has_synapse ? "i = clamp(alpha, 0, 1) * i + x" : "i = x");
    if (n->hard_reset != 0 && !n->silences) {
        line(&w, "v = (1 - r) * v");
    }
    line(&w, "h = clamp(beta, 0, 1) * v + i");
    if (n->subtracts || n->silences) {
        line(&w, n->subtracts ? "h -= r * threshold" : "h *= 1 - r");
    }
    line(&w, "u = h - threshold");
    fire(&w, true);
    line(&w, "v = h");
    if (n->resets_at_once && (n->subtracts || n->hard_reset != 0)) {
        line(&w, n->subtracts ? "v -= (s - r) * threshold" : "v -= (s - r) * h");
    }
    return finish(&w);
}

/* From time constants to PLIF's w, in place. They are above 1. */
static json_t *as_logits(writer *w, json_t *value) {
    if (!json_is_array(value)) {
        return json_real(-log(json_number_value(value) - 1));
    }
    for (size_t at = 0; at < json_array_size(value); at++) {
        w->failed |= json_array_set_new(value, at, as_logits(w, json_array_get(value, at))) != 0;
    }
    return json_incref(value);
}

static void write_charge(writer *w) {
    const sfit_neuron *n = &w->reader->layer->neuron;
    if (strcmp(w->reader->layer->type, "if") == 0) {
        line(w, "h = v + x");
        return;
    }
    if (n->learns_leak) {
        json_t *tau = copy_of(w, "init_tau", 2, true);
        set(w, tau, "value", as_logits(w, json_object_get(tau, "value")));
        set(w, w->parameters, "w", tau);
    } else {
        parameter(w, "tau", 2, NULL);
    }
    line(w, n->learns_leak ? "k = sigmoid(w)" : "k = 1 / tau");
    line(w, n->decays_input ? "h = v + k * (x - (v - v_reset))" : "h = v - k * (v - v_reset) + x");
}

sfit_status sfit_write_out_spikingjelly(sfit_layer_reader *reader) {
    const sfit_neuron *n = &reader->layer->neuron;
    writer w = begin(reader);
    write_charge(&w);
    parameter(&w, "v_threshold", 1, NULL);
    set(&w, w.parameters, "v_reset",
        n->subtracts ? json_integer(0) : copy_of(&w, "v_reset", 0, false));
    set(&w, w.state, "v", json_string("v_reset"));
    line(&w, "u = h - v_threshold");
    fire(&w, false);
    line(&w, n->reset_gradient != 0 ? "r = s" : "r = detach(s)");
    line(&w, n->subtracts ? "v = h - r * v_threshold" : "v = (1 - r) * h + r * v_reset");
    return finish(&w);
}

sfit_status sfit_write_out_li_box(sfit_layer_reader *reader) {
    writer w = begin(reader);
    parameter(&w, "tau_mem_inv", 100, NULL);
    parameter(&w, "v_leak", 0, NULL);
    parameter(&w, "dt", 0.001, NULL);
    set(&w, w.state, "v", json_string("v_leak"));
    line(&w, "v += dt * tau_mem_inv * (v_leak - v + x)");
    return finish(&w);
}
