/* Copies a schedule op by op. A remade value lies in a buffer of its own each time that it is made,
 * and is forgotten when its mode says so. Whoever wants it after that repeats its op. */
#include "base/error.h"
#include "base/hooks.h"
#include "memplan/lineage.h"

/* Where a version of a remade buffer lies, if `era` is the present one. */
typedef struct whereabouts {
    int32_t buffer, era;
} whereabouts;

typedef struct op_state {
    int32_t place;     /* in the copy, of what comes before it */
    int32_t wanted_in; /* the last era that needed it */
    bool has_run;
} op_state;

typedef struct copier {
    const sfit_schedule *plain;
    sfit_schedule *out;
    sfit_lineage lineage;
    whereabouts *versions; /* by use */
    op_state *ops;
    int32_t era;
    const sfit_scheduled_op *here; /* the op of `plain` in whose loop and pass the copies go */
    bool out_of_memory;
} copier;

static bool is_remade(const copier *c, int32_t use) {
    return c->lineage.buffers[c->plain->uses.at[use].buffer].remade;
}

/* The version that a use needs made, or SFIT_NONE. */
static int32_t remade_source(const copier *c, int32_t use) {
    return is_remade(c, use) ? c->lineage.uses[use].source : SFIT_NONE;
}

/* The latest of the op's inputs that is not at hand. It has the longest way to come, and the others
 * would only lie about meanwhile. */
static int32_t missing_input(const copier *c, const sfit_scheduled_op *op) {
    int32_t latest = SFIT_NONE;
    for (int32_t use = op->first_use; use < op->first_use + op->use_count; use++) {
        const int32_t source = remade_source(c, use);
        latest = source > latest && c->versions[source].era != c->era ? source : latest;
    }
    return latest;
}

static int32_t buffer_like(copier *c, int32_t origin) {
    sfit_buffer buffer = c->plain->buffers.at[origin];
    buffer.origin = origin;
    buffer.tenure = SFIT_TRANSIENT;
    buffer.copies = 1;
    c->out_of_memory |= !SFIT_PUSH(c->out->hooks, c->out->buffers, buffer);
    return c->out->buffers.count - 1;
}

/* `copied` is the op's copy, with its uses so far. */
static sfit_use copy_of_use(copier *c, const sfit_scheduled_op *copied, int32_t use) {
    const int32_t first = c->plain->ops.at[copied->origin].first_use;
    sfit_use copy = c->plain->uses.at[use];
    if (remade_source(c, use) != SFIT_NONE) {
        copy.buffer = c->versions[remade_source(c, use)].buffer;
        return copy;
    }
    if (!c->ops[copied->origin].has_run || !sfit_access_writes(copy.access)) {
        return copy;
    }
    for (int32_t before = first; before < use; before++) {
        if (c->plain->uses.at[before].buffer == copy.buffer) {
            return (sfit_use){c->out->uses.at[copied->first_use + before - first].buffer,
                              SFIT_WRITE};
        }
    }
    return (sfit_use){buffer_like(c, copy.buffer), SFIT_WRITE};
}

/* An op that works in place uses up the version that it found. */
static void note_outputs(copier *c, const sfit_scheduled_op *copied) {
    const int32_t first = c->plain->ops.at[copied->origin].first_use;
    for (int32_t at = 0; at < copied->use_count; at++) {
        const sfit_use use = c->out->uses.at[copied->first_use + at];
        if (is_remade(c, first + at) && sfit_access_writes(use.access)) {
            c->versions[first + at] = (whereabouts){use.buffer, c->era};
            if (remade_source(c, first + at) != SFIT_NONE) {
                c->versions[remade_source(c, first + at)].era = 0;
            }
        }
    }
}

/* The recursion is at most as deep as a block's forward pass is long. */
static void copy_op(copier *c, int32_t index) {
    const sfit_scheduled_op *op = &c->plain->ops.at[index];
    for (int32_t missing = missing_input(c, op); missing != SFIT_NONE && !c->out_of_memory;
         missing = missing_input(c, op)) {
        copy_op(c, c->lineage.uses[missing].op);
    }
    sfit_scheduled_op copied = *op;
    copied.origin = index;
    copied.first_use = c->out->uses.count;
    copied.loop = c->here->loop;
    copied.backward = c->here->backward;
    for (int32_t at = 0; at < op->use_count && !c->out_of_memory; at++) {
        const sfit_use use = copy_of_use(c, &copied, op->first_use + at);
        c->out_of_memory |= !SFIT_PUSH(c->out->hooks, c->out->uses, use);
    }
    c->out_of_memory = c->out_of_memory || !SFIT_PUSH(c->out->hooks, c->out->ops, copied);
    if (!c->out_of_memory) {
        note_outputs(c, &copied);
        c->ops[index].has_run = true;
    }
}

static void want_sources(copier *c, int32_t index) {
    const sfit_scheduled_op *op = &c->plain->ops.at[index];
    for (int32_t use = op->first_use; use < op->first_use + op->use_count; use++) {
        if (remade_source(c, use) != SFIT_NONE) {
            c->ops[c->lineage.uses[remade_source(c, use)].op].wanted_in = c->era;
        }
    }
}

/* Copies a sweep that starts with nothing at hand. Those ops of this pass, from `pass_begin` on,
 * that lead to the sweep's effects keep their order, so each runs once. The forward pass's values
 * are made for the backward pass at the last moment. */
static void stream_sweep(copier *c, const sfit_loop *sweep, int32_t pass_begin) {
    c->era++;
    for (int32_t op = sweep->end - 1; op >= pass_begin; op--) {
        if (op >= sweep->begin && sfit_lineage_has_effect(&c->lineage, op)) {
            c->ops[op].wanted_in = c->era;
        }
        if (c->ops[op].wanted_in == c->era) {
            want_sources(c, op);
        }
    }
    for (int32_t op = pass_begin; op < sweep->end; op++) {
        if (c->ops[op].wanted_in == c->era) {
            copy_op(c, op);
        }
    }
}

static void copy_ops(copier *c) {
    const sfit_scheduled_op *ops = c->plain->ops.at;
    int32_t pass_begin = 0;
    for (int32_t op = 0; op < c->plain->ops.count && !c->out_of_memory;) {
        c->here = &ops[op];
        if (ops[op].block != ops[pass_begin].block ||
            ops[op].backward != ops[pass_begin].backward) {
            pass_begin = op;
            c->era++;
        }
        c->ops[op].place = c->out->ops.count;
        const sfit_mode streams = ops[op].backward ? SFIT_STREAM_TILES_BACKWARD : SFIT_STREAM_TILES;
        if (c->lineage.modes[ops[op].block] >= streams && sfit_op_is_in_sweep(c->plain, op)) {
            stream_sweep(c, &c->plain->loops.at[ops[op].loop], pass_begin);
            op = c->plain->loops.at[ops[op].loop].end;
        } else {
            copy_op(c, op++);
        }
    }
    c->ops[c->plain->ops.count].place = c->out->ops.count;
}

static void copy_schedule(copier *c) {
    for (int32_t at = 0; at < c->plain->buffers.count; at++) {
        sfit_buffer buffer = c->plain->buffers.at[at];
        buffer.origin = at;
        c->out_of_memory |= !SFIT_PUSH(c->out->hooks, c->out->buffers, buffer);
    }
    copy_ops(c);
    for (int32_t at = 0; at < c->plain->loops.count; at++) {
        sfit_loop loop = c->plain->loops.at[at];
        loop.begin = c->ops[loop.begin].place;
        loop.end = c->ops[loop.end].place;
        loop.turn_begin = c->ops[loop.turn_begin].place;
        loop.turn_end = c->ops[loop.turn_end].place;
        c->out_of_memory |= !SFIT_PUSH(c->out->hooks, c->out->loops, loop);
    }
}

sfit_status sfit_schedule_remake(const sfit_schedule *plain, const sfit_mode *modes,
                                 sfit_schedule *remade, sfit_error *error) {
    const sfit_hooks *hooks = plain->hooks;
    const size_t uses = (size_t)plain->uses.count;
    copier c = {
        .plain = plain,
        .out = remade,
        .lineage = {plain, modes, sfit_allocate(hooks, uses, sizeof *c.lineage.uses),
                    sfit_allocate(hooks, (size_t)plain->buffers.count, sizeof *c.lineage.buffers)},
        .versions = sfit_allocate(hooks, uses, sizeof *c.versions),
        .ops = sfit_allocate(hooks, (size_t)plain->ops.count + 1, sizeof *c.ops),
        .era = 1};
    c.out_of_memory = !c.lineage.uses || !c.lineage.buffers || !c.versions || !c.ops;
    if (!c.out_of_memory) {
        sfit_lineage_trace(&c.lineage);
        copy_schedule(&c);
    }
    sfit_release(c.lineage.uses);
    sfit_release(c.lineage.buffers);
    sfit_release(c.versions);
    sfit_release(c.ops);
    return c.out_of_memory ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}
