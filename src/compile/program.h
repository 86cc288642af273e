/* A model as the compiler sees it: units, each making one value, gathered into blocks. */
#ifndef SFIT_COMPILE_PROGRAM_H
#define SFIT_COMPILE_PROGRAM_H

#include "compile/target.h"

typedef struct sfit_unit_type sfit_unit_type; /* units/unit.h */

typedef struct sfit_value_type {
    sfit_frame frame;
    sfit_storage storage;
    float scale;
    int32_t largest_count; /* for bits and counts */
    bool hoisted;          /* the same at every step, so it is made once */
    bool needs_gradient;
} sfit_value_type;

typedef struct sfit_unit {
    const sfit_unit_type *type;
    const char *name;
    int32_t input_count;
    int32_t inputs[SFIT_MAX_LAYER_INPUTS]; /* earlier units */
    int32_t first_layer, end_layer;        /* whose parameters it owns */
    sfit_value_type value;
    bool ends_block;
    bool needs_all_steps;        /* at once, so that it cannot run in a time loop */
    sfit_multiplication product; /* of a matmul, which may not be its layer's */
    int32_t entry;               /* which of the exports an output is */

    /* A fused unit's parts. Any other unit's layer is `layers[first_layer]`. */
    const sfit_layer *weighted, *norm, *neuron, *pool;
    /* Max pools that are ops of their own, before the neuron or after it. */
    const sfit_layer *early_pool, *late_pool;
    const sfit_layer *view; /* a reshape between `weighted` and the neuron, whose shape z has */
    bool emit_membrane;
    bool rectifies; /* its cell does the ReLU that follows */
    bool wide;      /* its spikes could be packed, but are reals for the products that read them */
    bool twin;      /* runs the neuron of the unit before it again, for its membrane */
} sfit_unit;

/* Light units followed by at most one that has weights. A block's backward pass runs in one loop
 * over tiles of samples, so the gradients between its units need never be whole: that is why a
 * hoisted layer's neuron belongs to the block after it. */
typedef struct sfit_block {
    const char *name;
    int32_t first_unit, end_unit;
    int32_t first_layer, end_layer;
    bool hoisted;
    bool needs_all_steps;
    bool chunked; /* runs in a time loop, with its chunked neighbours */
} sfit_block;

typedef struct sfit_program {
    const sfit_hooks *hooks;
    SFIT_LIST(sfit_unit) units; /* the hoisted ones first */
    SFIT_LIST(sfit_block) blocks;
} sfit_program;

void sfit_program_free(sfit_program *program);

/* Makes the units for training or, without `training`, for inference. */
sfit_status sfit_program_lower(const sfit_target *target, bool training, sfit_program *program,
                               sfit_error *error);

sfit_status sfit_program_form_blocks(sfit_program *program, sfit_error *error);

/* The block counts worth ending the time loops at, in rising order. Returns how many. */
#define SFIT_MOST_CUTS 10
int32_t sfit_program_cuts(const sfit_program *program, int32_t cuts[SFIT_MOST_CUTS]);

/* Whether one time loop can hold all that varies in time. */
bool sfit_program_is_one_loop(const sfit_program *program);

/* Makes `split` a copy in which every block before `cut` is chunked if it can be, with units that
 * carry values into and out of the time loops. */
sfit_status sfit_program_split(const sfit_program *program, int32_t cut, sfit_program *split,
                               sfit_error *error);

#endif
