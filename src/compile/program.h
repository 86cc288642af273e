/* A model as the compiler sees it: units, each making one value, gathered into blocks. */
#ifndef SFIT_COMPILE_PROGRAM_H
#define SFIT_COMPILE_PROGRAM_H

#include "compile/target.h"

typedef enum sfit_unit_kind {
    SFIT_UNIT_INPUT,
    SFIT_UNIT_FUSED, /* any run of: conv or linear, norm, neuron, pool */
    SFIT_UNIT_POOL,
    SFIT_UNIT_ADD,
    SFIT_UNIT_CONCAT,
    SFIT_UNIT_UPSAMPLE,
    SFIT_UNIT_PAD,
    SFIT_UNIT_ACTIVATION,
    SFIT_UNIT_DROPOUT,
    SFIT_UNIT_RESHAPE, /* also turns spikes into reals */
    SFIT_UNIT_REPEAT,  /* gives a hoisted value a time axis */
    SFIT_UNIT_ENTER,   /* takes a chunk out of a value made before a time loop */
    SFIT_UNIT_LEAVE,   /* collects a value's chunks for use after its time loop */
    SFIT_UNIT_OUTPUT,
    SFIT_UNIT_LOSS,
    SFIT_UNIT_KINDS
} sfit_unit_kind;

typedef struct sfit_value_type {
    sfit_frame frame;
    sfit_storage storage;
    float scale;
    int32_t largest_count; /* for bits and counts */
    bool hoisted;          /* the same at every step, so it is made once */
    bool needs_gradient;
} sfit_value_type;

typedef struct sfit_unit {
    sfit_unit_kind kind;
    const char *name;
    int32_t inputs[2]; /* earlier units, or SFIT_NONE */
    int32_t first_layer, end_layer;
    sfit_value_type value;
    /* A fused unit's parts. Any other unit's layer is `layers[first_layer]`. */
    const sfit_layer *weighted, *norm, *neuron, *pool;
    bool emit_membrane;
    bool folds_bias; /* the norm or the neuron sees to the first layer's bias */
    bool wide;       /* its spikes could be packed, but are reals for the products that read them */
    bool twin;       /* runs the neuron of the unit before it again, for its membrane */
    int32_t entry;   /* which of the exports an output is */
} sfit_unit;

/* Light units followed by at most one that has weights. A block's backward pass runs in one loop
 * over tiles of samples, so the gradients between its units need never be whole: that is why a
 * hoisted layer's neuron belongs to the block after it. */
typedef struct sfit_block {
    const char *name;
    int32_t first_unit, end_unit;
    int32_t first_layer, end_layer;
    bool hoisted;
    bool reduces_time; /* has a norm whose statistics span all steps */
    bool chunked;      /* runs in a time loop, with its chunked neighbours */
} sfit_block;

typedef struct sfit_program {
    const sfit_hooks *hooks;
    SFIT_LIST(sfit_unit) units; /* the hoisted ones first */
    SFIT_LIST(sfit_block) blocks;
} sfit_program;

/* What a dropout layer multiplies the values that it keeps by. */
static inline float sfit_keep_scale(const sfit_layer *dropout) {
    return dropout->dropout.p < 1 ? (float)(1.0 / (1.0 - (double)dropout->dropout.p)) : 1.0F;
}

void sfit_program_free(sfit_program *program);

/* Makes the units for training or, without `training`, for inference. */
sfit_status sfit_program_lower(const sfit_target *target, bool training, sfit_program *program,
                               sfit_error *error);

sfit_status sfit_program_form_blocks(sfit_program *program, bool training, sfit_error *error);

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
