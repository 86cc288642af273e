/* Each neuron type's arguments, as the coefficients of kernels/equations/neuron.h. */
#include "base/error.h"
#include "graph/written_neurons.h"

#include <math.h>

static const sfit_bounds ABOVE_ONE = {1, FLT_MAX, true, false, "a number above 1"};

static sfit_status read_surrogate(json_t *section, sfit_neuron *neuron, sfit_error *error) {
    /* In the order of sfit_surrogate. */
    static const char *const types[] = {"atan",     "fast_sigmoid", "sigmoid",
                                        "triangle", "rectangle",    NULL};
    sfit_fields fields = sfit_fields_of(section, error);
    neuron->surrogate = (sfit_surrogate)sfit_field_choice(&fields, "type", types);
    SFIT_TRY(fields.status); /* the type decides which keys are known */
    switch (neuron->surrogate) {
    case SFIT_SURROGATE_ATAN:
        neuron->alpha = (float)sfit_field_number(&fields, "alpha", SFIT_POSITIVE, 2);
        break;
    case SFIT_SURROGATE_FAST_SIGMOID:
    case SFIT_SURROGATE_SIGMOID:
        neuron->alpha = (float)sfit_field_number(&fields, "slope", SFIT_POSITIVE, 25);
        break;
    default:
        neuron->alpha = (float)(1 / sfit_field_number(&fields, "width", SFIT_POSITIVE, 1));
    }
    return sfit_fields_finish(&fields);
}

/* Every spiking neuron's keys end with this. */
static sfit_status finish_with_surrogate(sfit_layer_reader *reader) {
    json_t *section = sfit_field(&reader->fields, "surrogate");
    SFIT_TRY(sfit_fields_finish(&reader->fields));
    reader->layer->spikes = true;
    const sfit_status status = read_surrogate(section, &reader->layer->neuron, reader->error);
    if (status != SFIT_OK) {
        sfit_error_prefix(reader->error, "surrogate");
    }
    return status;
}

/* ---- snnTorch ------------------------------------------------------------------------------ */

typedef struct constant {
    const char *name;
    float value;
    bool learned;
} constant;

static constant read_constant(sfit_fields *fields, const char *name, const char *learn_key) {
    const float value = (float)sfit_field_constant(fields, name, SFIT_ANY_NUMBER, 1);
    return (constant){name, value, sfit_field_bool(fields, learn_key, false)};
}

/* h = beta * h + x, less the threshold or with the old h zeroed if the old h was above the
 * threshold. So the subtraction does not decay, and no gradient passes through that reset.
 * `Synaptic` filters x first, and its zero reset takes the new h instead of the old. */
static sfit_status read_snntorch(sfit_layer_reader *reader, bool has_synapse) {
    enum {
        SUBTRACT,
        ZERO
    };
    static const char *const resets[] = {[SUBTRACT] = "subtract", [ZERO] = "zero", "none", NULL};
    sfit_fields *fields = &reader->fields;
    constant constants[SFIT_LEARNED_KINDS] = {0};
    if (has_synapse) {
        sfit_field_require(fields, "alpha");
        constants[SFIT_LEARNED_SYNAPSE] = read_constant(fields, "alpha", "learn_alpha");
    }
    sfit_field_require(fields, "beta");
    constants[SFIT_LEARNED_DECAY] = read_constant(fields, "beta", "learn_beta");
    constants[SFIT_LEARNED_THRESHOLD] = read_constant(fields, "threshold", "learn_threshold");
    const int reset = sfit_field_choice(fields, "reset_mechanism", resets);
    const bool at_once = !sfit_field_bool(fields, "reset_delay", true);

    const float threshold = constants[SFIT_LEARNED_THRESHOLD].value;
    const float subtract = reset == SUBTRACT ? threshold : 0.0F;
    const bool unfolded = has_synapse || at_once || constants[SFIT_LEARNED_DECAY].learned ||
                          constants[SFIT_LEARNED_THRESHOLD].learned;
    reader->layer->neuron = (sfit_neuron){
        .gain = 1,
        .decay = sfit_neuron_clamp(constants[SFIT_LEARNED_DECAY].value),
        /* The membrane of 0 before the first step is already above a negative threshold. */
        .initial = subtract < 0 && !unfolded ? -subtract : 0.0F,
        .threshold = threshold,
        .fire_at = nextafterf(threshold, INFINITY),
        .subtract = subtract,
        .hard_reset = reset == ZERO ? 1.0F : 0.0F,
        .reset_gradient = at_once ? 1.0F : 0.0F,
        .unfolded = unfolded,
        .has_synapse = has_synapse,
        .resets_late = true,
        .resets_at_once = at_once,
        .silences = has_synapse && reset == ZERO,
        .subtracts = reset == SUBTRACT,
        .synapse = sfit_neuron_clamp(constants[SFIT_LEARNED_SYNAPSE].value),
    };
    SFIT_TRY(finish_with_surrogate(reader));
    if (sfit_has_tensor_constant(reader)) {
        return sfit_write_out_snntorch(reader);
    }
    for (int kind = 0; kind < SFIT_LEARNED_KINDS; kind++) {
        const constant *c = &constants[kind];
        if (c->learned) {
            SFIT_TRY(sfit_add_scalar(reader, (sfit_learned)kind, c->name, c->value));
        }
    }
    return SFIT_OK;
}

sfit_status sfit_read_leaky(sfit_layer_reader *reader) {
    return read_snntorch(reader, false);
}

sfit_status sfit_read_synaptic(sfit_layer_reader *reader) {
    return read_snntorch(reader, true);
}

/* ---- SpikingJelly -------------------------------------------------------------------------- */

/* h = v - leak * (v - v_reset) + gain * x, and v is h after the reset. The next step's leak
 * therefore acts on the reset too. v starts at v_reset, which the leak leaves alone. */
static sfit_status read_spikingjelly(sfit_layer_reader *reader, double leak, bool decays_input,
                                     bool learns_leak) {
    sfit_fields *fields = &reader->fields;
    const double threshold = sfit_field_constant(fields, "v_threshold", SFIT_ANY_NUMBER, 1);
    const bool soft = json_is_null(sfit_field(fields, "v_reset"));
    const double v_reset = soft ? 0 : sfit_field_constant(fields, "v_reset", SFIT_ANY_NUMBER, 0);
    const bool detached = sfit_field_bool(fields, "detach_reset", false);
    const double subtract = learns_leak ? threshold : (1 - leak) * threshold;

    reader->layer->neuron = (sfit_neuron){
        .gain = decays_input ? (float)leak : 1.0F,
        .decay = (float)(1 - leak),
        .rest = (float)(leak * v_reset),
        .initial = (float)v_reset,
        .threshold = (float)threshold,
        .fire_at = (float)threshold,
        .subtract = soft ? (float)subtract : 0.0F,
        .v_reset = (float)v_reset,
        .hard_reset = soft ? 0.0F : 1.0F,
        .reset_gradient = detached ? 0.0F : 1.0F,
        .unfolded = learns_leak,
        .resets_at_once = true,
        .subtracts = soft,
        .learns_leak = learns_leak,
        .decays_input = decays_input,
    };
    SFIT_TRY(finish_with_surrogate(reader));
    return sfit_has_tensor_constant(reader) ? sfit_write_out_spikingjelly(reader) : SFIT_OK;
}

sfit_status sfit_read_if(sfit_layer_reader *reader) {
    return read_spikingjelly(reader, 0, false, false);
}

sfit_status sfit_read_lif(sfit_layer_reader *reader) {
    const double tau = sfit_field_constant(&reader->fields, "tau", ABOVE_ONE, 2);
    const bool decay_input = sfit_field_bool(&reader->fields, "decay_input", true);
    return read_spikingjelly(reader, 1 / tau, decay_input, false);
}

sfit_status sfit_read_plif(sfit_layer_reader *reader) {
    const double tau = sfit_field_constant(&reader->fields, "init_tau", ABOVE_ONE, 2);
    const bool decay_input = sfit_field_bool(&reader->fields, "decay_input", true);
    SFIT_TRY(read_spikingjelly(reader, 1 / tau, decay_input, true));
    return reader->layer->equations
               ? SFIT_OK
               : sfit_add_scalar(reader, SFIT_LEARNED_DECAY, "w", (float)-log(tau - 1));
}

/* ---- Norse --------------------------------------------------------------------------------- */

/* v += dt * tau_mem_inv * (v_leak - v + x), from v_leak. */
sfit_status sfit_read_li_box(sfit_layer_reader *reader) {
    sfit_fields *fields = &reader->fields;
    const double dt = sfit_field_number(fields, "dt", SFIT_POSITIVE, 0.001);
    const sfit_bounds stable = {FLT_MIN, 2 / dt, false, false, "above 0 and at most 2 / dt"};
    const double rate = json_is_object(sfit_field(fields, "tau_mem_inv"))
                            ? sfit_field_constant(fields, "tau_mem_inv", stable, 0)
                            : sfit_field_constant(fields, "tau_mem_inv", SFIT_POSITIVE, 100);
    const double v_leak = sfit_field_constant(fields, "v_leak", SFIT_ANY_NUMBER, 0);
    const double leak = rate * dt;
    SFIT_TRY(sfit_fields_finish(fields));
    if (leak > 2) {
        return SFIT_FAIL(reader->error, SFIT_INVALID,
                         "\"dt\" times \"tau_mem_inv\" is %g, and above 2 the membrane grows "
                         "without bound; lower one of them",
                         leak);
    }
    reader->layer->spikes = false;
    reader->layer->neuron = (sfit_neuron){
        .gain = (float)leak,
        .decay = (float)(1 - leak),
        .rest = (float)(leak * v_leak),
        .initial = (float)v_leak,
        .fire_at = INFINITY,
    };
    return sfit_has_tensor_constant(reader) ? sfit_write_out_li_box(reader) : SFIT_OK;
}
