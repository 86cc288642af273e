/* What a kind of unit uses to turn a layer into units. */
#ifndef SFIT_COMPILE_LOWERING_H
#define SFIT_COMPILE_LOWERING_H

#include "compile/program.h"

typedef struct sfit_layer_facts {
    int32_t readers, weighted_readers;
    bool hoisted;
    bool value_is_read, membrane_is_read;
    int32_t unit;     /* whose value is this layer's output */
    int32_t timed;    /* the same with a time axis, once a sink has needed it */
    int32_t membrane; /* whose value is its membrane, if that is read */
} sfit_layer_facts;

typedef struct sfit_lowering {
    const sfit_target *target;
    const sfit_layer *layers;
    int32_t layer_count;
    bool training;
    sfit_program *program;
    sfit_layer_facts *facts; /* indexed by layer, from SFIT_NETWORK_INPUT */
    int32_t next_layer;
    const sfit_unit_type *next_type; /* of the unit that that layer begins */
    bool out_of_memory;
} sfit_lowering;

/* A cell gives spikes or the membrane. For both it runs twice, and the two gradients add up. */
static inline bool sfit_needs_twin(const sfit_lowering *l, int32_t layer) {
    return (l->layers[layer].spikes || l->layers[layer].written.membrane_apart) &&
           l->facts[layer].value_is_read && l->facts[layer].membrane_is_read;
}

sfit_value_type sfit_as_real(const sfit_target *target, sfit_value_type value);
/* For a value that is `scale` times a whole number up to `largest`: the narrowest exact storage. */
sfit_value_type sfit_as_counts(const sfit_target *target, sfit_value_type value, int64_t largest,
                               float scale);

/* A unit that passes its input on, for the caller to alter. It covers no layer yet. */
sfit_unit sfit_unit_after(const sfit_lowering *l, const sfit_unit_type *type, int32_t input);
/* The next layer's unit, on all of its inputs. Each has a time axis if the layer's output has one.
 * The value has the layer's shape and the first input's storage. */
sfit_unit sfit_unit_for(sfit_lowering *l, const sfit_layer *layer);
/* Returns its index. */
int32_t sfit_push_unit(sfit_lowering *l, sfit_unit unit);

/* `input` if it has a time axis, and otherwise a new unit that repeats it. */
int32_t sfit_with_time_axis(sfit_lowering *l, int32_t input);

#endif
