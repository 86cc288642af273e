/* Where each operand's contents come from, and which buffers can be made again from there. */
#ifndef SFIT_MEMPLAN_LINEAGE_H
#define SFIT_MEMPLAN_LINEAGE_H

#include "memplan/remake.h"

/* A version is what an op leaves in a buffer. It is named by the last use that writes it. */
typedef struct sfit_use_facts {
    int32_t op;
    int32_t source;      /* the version that the op finds; SFIT_NONE before the first write */
    int32_t overwritten; /* the first op, from this one on, that writes the buffer */
} sfit_use_facts;

typedef struct sfit_buffer_facts {
    bool remade;
    int32_t first_op, last_op;
    int32_t first_block, last_block;
    int32_t keeper;        /* the earliest block whose backward pass uses it */
    bool used_whole;       /* by an op outside a sweep */
    bool per_tile;         /* it has no axis of samples, yet each tile writes over it */
    int32_t latest, until; /* working values */
} sfit_buffer_facts;

typedef struct sfit_lineage {
    const sfit_schedule *schedule;
    const sfit_mode *modes;
    sfit_use_facts *uses;
    sfit_buffer_facts *buffers;
} sfit_lineage;

/* Fills in `uses` and `buffers`, which have a place for each of the schedule's. */
void sfit_lineage_trace(const sfit_lineage *lineage);

/* Whether the op leaves anything but remade values behind, and so must run where it stands. */
bool sfit_lineage_has_effect(const sfit_lineage *lineage, int32_t op);

static inline bool sfit_op_is_in_sweep(const sfit_schedule *schedule, int32_t op) {
    const int32_t loop = schedule->ops.at[op].loop;
    return loop != SFIT_NONE && schedule->loops.at[loop].axis == SFIT_AXIS_SAMPLES;
}

#endif
