#include "memplan/walk.h"

#include "base/error.h"
#include "memplan/revolve.h"

/* The recursion is as deep as loops nest, plus one level for each checkpoint. */

/* One execution of a loop. */
typedef struct pass {
    const sfit_walk *walk;
    int32_t index;
    const sfit_loop *loop;
    sfit_cursor outside;
    int64_t extent, tiles;
    int64_t tiles_seen; /* a chunk before this one is a replay */
} pass;

static sfit_status run_ops(const sfit_walk *walk, int32_t loop, int32_t begin, int32_t end,
                           const sfit_cursor *cursor);

static sfit_cursor cursor_at(const pass *p, int64_t tile) {
    sfit_cursor cursor = p->outside;
    const int64_t first = tile * p->loop->tile;
    const int64_t left = p->extent - first;
    cursor.first[p->loop->axis] = first;
    cursor.count[p->loop->axis] = left < p->loop->tile ? left : p->loop->tile;
    return cursor;
}

static sfit_status run_forward(pass *p, int64_t chunk, int32_t checkpoint_in,
                               int32_t checkpoint_out) {
    sfit_cursor cursor = cursor_at(p, chunk);
    cursor.checkpoint_in = checkpoint_in;
    cursor.checkpoint_out = checkpoint_out;
    cursor.replay = chunk < p->tiles_seen;
    p->tiles_seen += !cursor.replay;
    const int32_t end = p->loop->reverses ? p->loop->turn_begin : p->loop->end;
    return run_ops(p->walk, p->index, p->loop->begin, end, &cursor);
}

/* Runs chunks [from, to) forward, leaving the state after them in `checkpoint_out`. */
static sfit_status advance(pass *p, int64_t from, int64_t to, int32_t checkpoint_in,
                           int32_t checkpoint_out) {
    for (int64_t chunk = from; chunk < to; chunk++) {
        SFIT_TRY(
            run_forward(p, chunk, chunk == from ? checkpoint_in : checkpoint_out, checkpoint_out));
    }
    return SFIT_OK;
}

/* A loop that does not reverse. With two checkpoints, a chunk's first state outlasts the chunk. */
static sfit_status run_through(pass *p) {
    const int32_t checkpoints = p->loop->checkpoints > 1 ? 2 : 1;
    for (int64_t chunk = 0; chunk < p->tiles; chunk++) {
        const int32_t checkpoint_in = chunk ? (int32_t)((chunk - 1) % checkpoints) : SFIT_NONE;
        SFIT_TRY(run_forward(p, chunk, checkpoint_in, (int32_t)(chunk % checkpoints)));
    }
    return SFIT_OK;
}

static sfit_status reverse_chunk(pass *p, int64_t chunk, int32_t checkpoint) {
    SFIT_TRY(run_forward(p, chunk, checkpoint, SFIT_NONE));
    if (chunk == p->tiles - 1) {
        SFIT_TRY(run_ops(p->walk, p->index, p->loop->turn_begin, p->loop->turn_end, &p->outside));
    }
    sfit_cursor cursor = cursor_at(p, chunk);
    cursor.checkpoint_in = checkpoint;
    return run_ops(p->walk, p->index, p->loop->turn_end, p->loop->end, &cursor);
}

/* Reverses chunks [from, to). `checkpoint` holds the state before them; later ones are free. */
static sfit_status reverse(pass *p, int64_t from, int64_t to, int32_t checkpoint) {
    const int32_t next = checkpoint + 1;
    while (to - from > 1) {
        const int64_t split = from + sfit_revolve_split(to - from, p->loop->checkpoints - next);
        SFIT_TRY(advance(p, from, split, checkpoint, next));
        SFIT_TRY(reverse(p, split, to, next));
        to = split;
    }
    return reverse_chunk(p, from, checkpoint);
}

static sfit_status run_loop(const sfit_walk *walk, int32_t index, const sfit_cursor *outside) {
    const sfit_loop *loop = &walk->schedule->loops.at[index];
    pass p = {.walk = walk, .index = index, .loop = loop, .outside = *outside};
    p.extent = outside->count[loop->axis];
    p.tiles = (p.extent + loop->tile - 1) / loop->tile;
    if (walk->most_tiles && p.tiles > walk->most_tiles) {
        p.tiles = walk->most_tiles;
    }
    if (loop->axis == SFIT_AXIS_TIME) {
        return loop->reverses ? reverse(&p, 0, p.tiles, SFIT_NONE) : run_through(&p);
    }
    for (int64_t tile = 0; tile < p.tiles; tile++) {
        const sfit_cursor cursor = cursor_at(&p, tile);
        SFIT_TRY(run_ops(walk, index, loop->begin, loop->end, &cursor));
    }
    return SFIT_OK;
}

/* Runs [begin, end), which lie in `loop` directly or in loops within it. */
static sfit_status run_ops(const sfit_walk *walk, int32_t loop, int32_t begin, int32_t end,
                           const sfit_cursor *cursor) {
    const sfit_schedule *schedule = walk->schedule;
    for (int32_t op = begin; op < end;) {
        int32_t inner = schedule->ops.at[op].loop;
        if (inner == loop) {
            if (!cursor->replay || !schedule->ops.at[op].once) {
                SFIT_TRY(walk->visit(walk->context, op, cursor));
            }
            op++;
            continue;
        }
        while (schedule->loops.at[inner].parent != loop) {
            inner = schedule->loops.at[inner].parent;
        }
        SFIT_TRY(run_loop(walk, inner, cursor));
        op = schedule->loops.at[inner].end;
    }
    return SFIT_OK;
}

sfit_status sfit_walk_run(const sfit_walk *walk) {
    sfit_cursor cursor = {.checkpoint_in = SFIT_NONE, .checkpoint_out = SFIT_NONE};
    cursor.count[SFIT_AXIS_SAMPLES] = walk->samples;
    cursor.count[SFIT_AXIS_TIME] = walk->steps;
    return run_ops(walk, SFIT_NONE, 0, walk->schedule->ops.count, &cursor);
}
