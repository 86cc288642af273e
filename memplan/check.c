/* The independent checker. It replays the schedule on a model of the arena in which a write wipes
 * out every other buffer at those addresses, and requires each read to find its own tile, whole.
 * Lifetimes play no part in that, so a mistake in them or in the packing cannot hide itself. Loops
 * are cut short after a few tiles: by then every buffer has crossed every edge. */
#include "base/error.h"
#include "base/hooks.h"
#include "memplan/walk.h"

#include <string.h>

#define TILES_CHECKED 4

typedef struct range {
    int64_t begin, end;
} range;

/* What a buffer's addresses hold at the moment. */
typedef struct contents {
    bool resident; /* no other buffer has been written there since its last piece was */
    bool valid;    /* nor since its first */
    range units, steps;
    int64_t precedes[TILES_CHECKED]; /* for each checkpoint, the step that its state precedes */
} contents;

typedef struct checker {
    const sfit_schedule *schedule;
    contents *contents;
    int32_t *residents; /* the buffers that are resident and have bytes, by offset */
    int32_t resident_count;
    int64_t steps;
    int32_t op;
    const sfit_cursor *cursor;
    sfit_error *error;
} checker;

static sfit_status reject(const checker *c, int32_t buffer, const char *problem) {
    return SFIT_FAIL(c->error, SFIT_INTERNAL, "the plan failed its check at op %d: buffer %d %s",
                     c->op, buffer, problem);
}

static range window(const checker *c, sfit_axis axis, int64_t extent) {
    const int64_t first = c->cursor->first[axis];
    return (range){first, first + (c->cursor->count[axis] ? c->cursor->count[axis] : extent)};
}

/* What a buffer that holds all of an axis has after this tile, the last one standing for the rest.
 */
static range filled(const checker *c, sfit_axis axis, int64_t extent) {
    const range tile = window(c, axis, extent);
    const bool last_checked = tile.begin >= (TILES_CHECKED - 1) * (tile.end - tile.begin);
    return (range){0, last_checked ? extent : tile.end};
}

static bool within(range inner, range outer) {
    return outer.begin <= inner.begin && inner.end <= outer.end;
}

/* The residents do not overlap, so their ends rise as their offsets do. */
static int32_t first_resident_past(const checker *c, uint64_t offset) {
    int32_t low = 0;
    for (int32_t high = c->resident_count; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        const sfit_buffer *buffer = &c->schedule->buffers.at[c->residents[middle]];
        if (buffer->offset + buffer->bytes <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static void occupy(checker *c, int32_t index) {
    const sfit_buffer *buffers = c->schedule->buffers.at;
    if (!c->contents[index].resident && buffers[index].bytes) {
        const uint64_t end = buffers[index].offset + buffers[index].bytes;
        const int32_t place = first_resident_past(c, buffers[index].offset);
        int32_t after = place;
        for (; after < c->resident_count && buffers[c->residents[after]].offset < end; after++) {
            c->contents[c->residents[after]] = (contents){0};
        }
        memmove(&c->residents[place + 1], &c->residents[after],
                (size_t)(c->resident_count - after) * sizeof *c->residents);
        c->residents[place] = index;
        c->resident_count += place + 1 - after;
    }
    c->contents[index].resident = true;
}

static void write_piece(checker *c, int32_t index) {
    const sfit_buffer *buffer = &c->schedule->buffers.at[index];
    const bool all_units = buffer->tile_loop == SFIT_NONE;
    const bool all_steps = buffer->span == SFIT_SPAN_WHOLE;
    occupy(c, index);
    contents *now = &c->contents[index];
    now->units = (all_units ? filled : window)(c, buffer->axis, buffer->extent);
    now->steps = (all_steps ? filled : window)(c, SFIT_AXIS_TIME, c->steps);
    const bool continues = (all_units && c->cursor->first[buffer->axis] > 0) ||
                           (all_steps && c->cursor->first[SFIT_AXIS_TIME] > 0);
    now->valid = now->valid || !continues;
}

static void write_state(checker *c, int32_t index) {
    const sfit_buffer *buffer = &c->schedule->buffers.at[index];
    write_piece(c, index);
    contents *now = &c->contents[index];
    if (now->valid && (buffer->tile_loop != SFIT_NONE || now->units.end == buffer->extent)) {
        now->precedes[c->cursor->checkpoint_out] = window(c, SFIT_AXIS_TIME, c->steps).end;
    }
}

static sfit_status check_read(const checker *c, int32_t index) {
    const sfit_buffer *buffer = &c->schedule->buffers.at[index];
    const contents *now = &c->contents[index];
    if (!now->valid) {
        return reject(c, index, "is read after being overwritten, or before being written");
    }
    if (!within(window(c, buffer->axis, buffer->extent), now->units) ||
        (buffer->span != SFIT_SPAN_TIMELESS &&
         !within(window(c, SFIT_AXIS_TIME, c->steps), now->steps))) {
        return reject(c, index, "holds another tile than the one that is read");
    }
    return SFIT_OK;
}

static sfit_status check_state(const checker *c, int32_t index) {
    const int32_t checkpoint = c->cursor->checkpoint_in;
    const int64_t held = checkpoint == SFIT_NONE ? 0 : c->contents[index].precedes[checkpoint];
    const sfit_buffer *buffer = &c->schedule->buffers.at[index];
    const bool other_tile =
        checkpoint != SFIT_NONE && buffer->tile_loop != SFIT_NONE &&
        !within(window(c, buffer->axis, buffer->extent), c->contents[index].units);
    if (held != c->cursor->first[SFIT_AXIS_TIME] || other_tile) {
        return reject(c, index, "does not hold the state that this chunk starts from");
    }
    return SFIT_OK;
}

static sfit_status check_room(const checker *c, int32_t index) {
    const sfit_buffer *buffer = &c->schedule->buffers.at[index];
    const range used = window(c, buffer->axis, buffer->extent);
    const int64_t units = buffer->tile_loop == SFIT_NONE ? buffer->extent : used.end - used.begin;
    const int32_t time_loop = sfit_tiling_loop(c->schedule, c->op, SFIT_AXIS_TIME);
    if (c->op < buffer->first || c->op > buffer->last) {
        return reject(c, index, "is used outside its lifetime");
    }
    if (used.end > buffer->extent ||
        sfit_mul(buffer->unit_bytes, (uint64_t)units) > buffer->bytes / (uint64_t)buffer->copies) {
        return reject(c, index, "is too small");
    }
    if (buffer->tenure == SFIT_CHECKPOINT &&
        (time_loop == SFIT_NONE || c->schedule->loops.at[time_loop].checkpoints > buffer->copies)) {
        return reject(c, index, "has fewer checkpoints than its loop uses");
    }
    return SFIT_OK;
}

static sfit_status check_inputs(const checker *c, sfit_use use) {
    SFIT_TRY(check_room(c, use.buffer));
    if (use.access == SFIT_STATE_IN) {
        return check_state(c, use.buffer);
    }
    return use.access == SFIT_READ || use.access == SFIT_MODIFY ? check_read(c, use.buffer)
                                                                : SFIT_OK;
}

static void apply_outputs(checker *c, sfit_use use) {
    if (use.access == SFIT_STATE_OUT && c->cursor->checkpoint_out != SFIT_NONE) {
        write_state(c, use.buffer);
    } else if (use.access == SFIT_WRITE) {
        write_piece(c, use.buffer);
    }
}

static bool is_touched(const checker *c, sfit_access access) {
    return !(access == SFIT_STATE_IN && c->cursor->checkpoint_in == SFIT_NONE) &&
           !(access == SFIT_STATE_OUT && c->cursor->checkpoint_out == SFIT_NONE);
}

static sfit_status check_barriers(const checker *c) {
    for (sfit_axis axis = SFIT_AXIS_SAMPLES; axis < SFIT_AXES; axis++) {
        if ((c->schedule->ops.at[c->op].reduces & SFIT_AXIS_BIT(axis)) &&
            sfit_tiling_loop(c->schedule, c->op, axis) != SFIT_NONE) {
            return SFIT_FAIL(c->error, SFIT_INTERNAL,
                             "the plan failed its check: op %d is tiled along an axis that it "
                             "reduces over",
                             c->op);
        }
    }
    return SFIT_OK;
}

static sfit_status check_call(void *context, int32_t op, const sfit_cursor *cursor) {
    checker *c = context;
    const sfit_use *uses = &c->schedule->uses.at[c->schedule->ops.at[op].first_use];
    const int32_t count = c->schedule->ops.at[op].use_count;
    c->op = op;
    c->cursor = cursor;
    SFIT_TRY(check_barriers(c));
    for (int32_t at = 0; at < count; at++) {
        SFIT_TRY(check_inputs(c, uses[at]));
    }
    for (int32_t at = 0; at < count; at++) {
        apply_outputs(c, uses[at]);
    }
    for (int32_t at = 0; at < count; at++) {
        if (is_touched(c, uses[at].access) && !c->contents[uses[at].buffer].resident) {
            return reject(c, uses[at].buffer, "overlaps another operand of the same op");
        }
    }
    return SFIT_OK;
}

static sfit_status lay_out(checker *c) {
    for (int32_t at = 0; at < c->schedule->buffers.count; at++) {
        const sfit_buffer *buffer = &c->schedule->buffers.at[at];
        if (buffer->offset % SFIT_ALIGNMENT != 0 ||
            sfit_add(buffer->offset, buffer->bytes) > c->schedule->arena_bytes) {
            return reject(c, at, "is misaligned or outside the arena");
        }
        if (buffer->tenure == SFIT_PERSISTENT) {
            occupy(c, at);
            c->contents[at] = (contents){true, true, {0, buffer->extent}, {0, c->steps}, {0}};
        }
    }
    return SFIT_OK;
}

static int64_t planned_extent(const sfit_schedule *schedule, sfit_axis axis) {
    for (int32_t at = 0; at < schedule->loops.count; at++) {
        if (schedule->loops.at[at].axis == axis) {
            return schedule->loops.at[at].extent;
        }
    }
    return 0; /* never tiled: each buffer is used whole */
}

static sfit_status replay(checker *c) {
    const sfit_walk walk = {.schedule = c->schedule,
                            .samples = planned_extent(c->schedule, SFIT_AXIS_SAMPLES),
                            .steps = c->steps,
                            .most_tiles = TILES_CHECKED,
                            .visit = check_call,
                            .context = c};
    SFIT_TRY(lay_out(c));
    SFIT_TRY(sfit_walk_run(&walk));
    for (int32_t at = 0; at < c->schedule->buffers.count; at++) {
        if (c->schedule->buffers.at[at].tenure == SFIT_PERSISTENT && !c->contents[at].valid) {
            return reject(c, at, "must last, but has been overwritten");
        }
    }
    return SFIT_OK;
}

sfit_status sfit_schedule_check(const sfit_schedule *schedule, sfit_error *error) {
    const size_t buffers = (size_t)schedule->buffers.count;
    checker c = {.schedule = schedule,
                 .contents = sfit_allocate(schedule->hooks, buffers, sizeof *c.contents),
                 .residents = sfit_allocate(schedule->hooks, buffers, sizeof *c.residents),
                 .steps = planned_extent(schedule, SFIT_AXIS_TIME),
                 .error = error};
    const sfit_status status = c.contents && c.residents ? replay(&c) : SFIT_FAIL_MEMORY(error);
    sfit_release(c.contents);
    sfit_release(c.residents);
    return status;
}
