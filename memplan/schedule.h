/* A schedule: ops inside nested loops, using buffers. Nothing here knows what an op computes. */
#ifndef SFIT_MEMPLAN_SCHEDULE_H
#define SFIT_MEMPLAN_SCHEDULE_H

#include "memplan/list.h"
#include "spikefit.h"

#define SFIT_NONE (-1)
#define SFIT_ALIGNMENT 256

typedef enum sfit_axis {
    SFIT_AXIS_NONE,
    SFIT_AXIS_SAMPLES,
    SFIT_AXIS_TIME,
    SFIT_AXES
} sfit_axis;

#define SFIT_AXIS_BIT(axis) (1U << (unsigned)(axis))

/* Runs ops [begin, end) on one tile of an axis after another.
 *
 * A loop over time hands state from chunk to chunk. If it `reverses`, it has three parts:
 *
 *     forward body [begin, turn_begin)   on each chunk, and again whenever one is replayed
 *     turn [turn_begin, turn_end)        once, after the last chunk; sees the whole of time
 *     backward body [turn_end, end)      on each chunk, last to first, right after its forward body
 *
 * and reaches earlier chunks by replaying from the state at one of its `checkpoints`. */
typedef struct sfit_loop {
    sfit_axis axis;
    int64_t extent, tile;
    int32_t parent, begin, end;
    bool reverses;
    int32_t turn_begin, turn_end, checkpoints;
} sfit_loop;

typedef enum sfit_span {
    SFIT_SPAN_TIMELESS, /* has no time axis */
    SFIT_SPAN_CHUNK,    /* holds the current chunk */
    SFIT_SPAN_WHOLE     /* holds all of time, and may be filled a chunk at a time */
} sfit_span;

typedef enum sfit_tenure {
    SFIT_TRANSIENT,
    SFIT_CHECKPOINT, /* a time loop's state: one copy for each of its checkpoints */
    SFIT_PERSISTENT  /* valid before, during and after the schedule */
} sfit_tenure;

/* What memplan/remake.h may do about a buffer. */
typedef enum sfit_upkeep {
    SFIT_HOLD,
    SFIT_HOLD_OR_REMAKE,
    SFIT_STEADY /* stands for many tensors, and no op in a loop reads one that is written */
} sfit_upkeep;

typedef struct sfit_buffer {
    /* `extent` units along `axis`; one unit if the axis is SFIT_AXIS_NONE. */
    sfit_axis axis;
    int64_t extent;
    uint64_t unit_bytes;
    int32_t copies;
    sfit_span span;
    sfit_tenure tenure;
    sfit_upkeep upkeep;
    int32_t origin; /* from sfit_schedule_remake: the buffer that it stands for */

    /* From sfit_schedule_analyse. */
    int32_t first, last; /* the ops between which it is alive; SFIT_NONE if it is never used */
    int32_t tile_loop;   /* the loop that all its uses are in, so that it holds only one tile */
    uint64_t bytes;      /* of all copies, each aligned */

    /* From sfit_schedule_pack. */
    uint64_t offset;
} sfit_buffer;

typedef enum sfit_access {
    SFIT_READ,
    SFIT_WRITE,
    SFIT_MODIFY,
    SFIT_STATE_IN, /* the checkpoint at the start of this chunk */
    SFIT_STATE_OUT /* the checkpoint at its end */
} sfit_access;

typedef struct sfit_use {
    int32_t buffer;
    sfit_access access;
} sfit_use;

/* A schedule runs its blocks forward in order, then backward in reverse order. */
typedef struct sfit_scheduled_op {
    int32_t first_use, use_count;
    int32_t loop; /* the innermost */
    int32_t block;
    bool backward;
    bool once;        /* left out when its chunk is replayed */
    unsigned reduces; /* SFIT_AXIS_BIT of each axis that it must see whole: the barriers */
    double seconds, forward_work; /* of one call */
    uint64_t live_bytes;          /* from sfit_schedule_analyse */
    int32_t origin;               /* from sfit_schedule_remake: the op that it is a copy of */
} sfit_scheduled_op;

typedef struct sfit_schedule {
    const sfit_hooks *hooks;
    SFIT_LIST(sfit_scheduled_op) ops;
    SFIT_LIST(sfit_use) uses;
    SFIT_LIST(sfit_buffer) buffers;
    SFIT_LIST(sfit_loop) loops;
    uint64_t live_bytes; /* from sfit_schedule_analyse: the most at any op */
    int32_t peak_op;
    uint64_t arena_bytes; /* from sfit_schedule_pack */
} sfit_schedule;

static inline bool sfit_access_writes(sfit_access access) {
    return access != SFIT_READ && access != SFIT_STATE_IN;
}

/* Empties a schedule, keeping its memory for the next. */
void sfit_schedule_clear(sfit_schedule *schedule);
void sfit_schedule_free(sfit_schedule *schedule);

static inline bool sfit_loop_holds(const sfit_loop *loop, int32_t op) {
    return op >= loop->begin && op < loop->end;
}

static inline bool sfit_loop_turn_holds(const sfit_loop *loop, int32_t op) {
    return loop->reverses && op >= loop->turn_begin && op < loop->turn_end;
}

static inline int64_t sfit_loop_tiles(const sfit_loop *loop) {
    return (loop->extent + loop->tile - 1) / loop->tile;
}

/* The loop that gives `op` one tile of `axis`, or SFIT_NONE if it sees the axis whole. */
int32_t sfit_tiling_loop(const sfit_schedule *schedule, int32_t op, sfit_axis axis);

/* How often an op runs, a short last tile counting as a fraction. */
typedef struct sfit_calls {
    double without_replay;
    double per_replay; /* for each further run of its time loop's forward body */
    double total;
    double whole; /* the total, with a short tile counting as a call like any other */
} sfit_calls;

sfit_calls sfit_op_calls(const sfit_schedule *schedule, int32_t op);

/* Finds each buffer's size and lifetime, and the bytes alive at each op. */
sfit_status sfit_schedule_analyse(sfit_schedule *schedule, sfit_error *error);

/* Gives each buffer its offset. Persistent buffers come first, in order, so schedules that declare
 * the same ones can share an arena. */
sfit_status sfit_schedule_pack(sfit_schedule *schedule, sfit_error *error);

/* Proves that every read finds what was written for it, trusting neither of the two above. */
sfit_status sfit_schedule_check(const sfit_schedule *schedule, sfit_error *error);

#endif
