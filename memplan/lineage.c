/* Starts from every buffer that a block's mode would have made again, and takes out those that
 * cannot be, or are not worth it, until none is left to take out. */
#include "memplan/lineage.h"

#define NEVER INT32_MAX

typedef struct operands {
    int32_t begin, end;
} operands;

static operands operands_of(const sfit_lineage *l, int32_t op) {
    const sfit_scheduled_op *o = &l->schedule->ops.at[op];
    return (operands){o->first_use, o->first_use + o->use_count};
}

static sfit_buffer_facts *facts_at(const sfit_lineage *l, int32_t use) {
    return &l->buffers[l->schedule->uses.at[use].buffer];
}

static const sfit_buffer *buffer_at(const sfit_lineage *l, int32_t use) {
    return &l->schedule->buffers.at[l->schedule->uses.at[use].buffer];
}

static bool writes(const sfit_lineage *l, int32_t use) {
    return sfit_access_writes(l->schedule->uses.at[use].access);
}

static bool is_scratch(const sfit_lineage *l, int32_t use) {
    return facts_at(l, use)->per_tile && facts_at(l, use)->first_op == facts_at(l, use)->last_op;
}

static void note_use(const sfit_lineage *l, int32_t op, int32_t use) {
    const sfit_scheduled_op *o = &l->schedule->ops.at[op];
    const bool in_sweep = sfit_op_is_in_sweep(l->schedule, op);
    sfit_buffer_facts *facts = facts_at(l, use);
    l->uses[use] = (sfit_use_facts){op, facts->latest, NEVER};
    facts->first_op = facts->first_op == SFIT_NONE ? op : facts->first_op;
    facts->last_op = op;
    facts->first_block = o->block < facts->first_block ? o->block : facts->first_block;
    facts->last_block = o->block > facts->last_block ? o->block : facts->last_block;
    facts->keeper = o->backward ? o->block : facts->keeper;
    facts->used_whole |= !in_sweep;
    facts->per_tile |= in_sweep && l->schedule->uses.at[use].access == SFIT_WRITE &&
                       buffer_at(l, use)->axis != SFIT_AXIS_SAMPLES;
}

static void find_sources(const sfit_lineage *l) {
    for (int32_t at = 0; at < l->schedule->buffers.count; at++) {
        l->buffers[at] = (sfit_buffer_facts){.first_op = SFIT_NONE,
                                             .first_block = NEVER,
                                             .keeper = NEVER,
                                             .latest = SFIT_NONE,
                                             .until = NEVER};
    }
    for (int32_t op = 0; op < l->schedule->ops.count; op++) {
        const operands all = operands_of(l, op);
        for (int32_t use = all.begin; use < all.end; use++) {
            note_use(l, op, use);
        }
        for (int32_t use = all.begin; use < all.end; use++) {
            facts_at(l, use)->latest = writes(l, use) ? use : facts_at(l, use)->latest;
        }
    }
}

static void find_overwrites(const sfit_lineage *l) {
    for (int32_t op = l->schedule->ops.count - 1; op >= 0; op--) {
        const operands all = operands_of(l, op);
        for (int32_t use = all.begin; use < all.end; use++) {
            if (writes(l, use) && buffer_at(l, use)->upkeep != SFIT_STEADY) {
                facts_at(l, use)->until = op;
            }
        }
        for (int32_t use = all.begin; use < all.end; use++) {
            l->uses[use].overwritten = facts_at(l, use)->until;
        }
    }
}

static bool mode_remakes(const sfit_lineage *l, int32_t index) {
    const sfit_buffer *buffer = &l->schedule->buffers.at[index];
    const sfit_buffer_facts *facts = &l->buffers[index];
    if (buffer->upkeep != SFIT_HOLD_OR_REMAKE || buffer->axis != SFIT_AXIS_SAMPLES ||
        buffer->tenure != SFIT_TRANSIENT || facts->first_block != facts->last_block ||
        facts->used_whole) {
        return false;
    }
    const bool is_gradient = l->schedule->ops.at[facts->first_op].backward;
    return l->modes[facts->first_block] >=
           (is_gradient ? SFIT_STREAM_TILES_BACKWARD : SFIT_RECOMPUTE);
}

/* Holds all that the op writes. Returns whether that changed anything. */
static bool hold_outputs(const sfit_lineage *l, int32_t op) {
    const operands all = operands_of(l, op);
    bool changed = false;
    for (int32_t use = all.begin; use < all.end; use++) {
        if (writes(l, use)) {
            changed |= facts_at(l, use)->remade;
            facts_at(l, use)->remade = false;
        }
    }
    return changed;
}

/* Repeating a forward op keeps its held inputs alive, which must cost less than its outputs do. An
 * input that a later block uses is not kept for this one: the blocks' costs would no longer add. */
static bool is_worth_repeating(const sfit_lineage *l, int32_t op) {
    const int32_t block = l->schedule->ops.at[op].block;
    const operands all = operands_of(l, op);
    uint64_t saved = 0;
    uint64_t spent = 0;
    for (int32_t use = all.begin; use < all.end; use++) {
        const sfit_buffer *buffer = buffer_at(l, use);
        const sfit_buffer_facts *facts = facts_at(l, use);
        if (facts->remade) {
            saved = sfit_add(saved, writes(l, use) ? buffer->unit_bytes : 0);
        } else if (!writes(l, use) && buffer->axis == SFIT_AXIS_SAMPLES &&
                   buffer->tenure == SFIT_TRANSIENT && facts->keeper > block) {
            spent = sfit_add(spent, facts->last_block > block ? SFIT_TOO_BIG : buffer->unit_bytes);
        }
    }
    return spent < saved;
}

/* Whether a copy of the op, anywhere up to op `until`, would find a held operand as the op did, or
 * can do without it. A sum over the tiles cannot bear on any tile's results, so it can. */
static bool stays_usable(const sfit_lineage *l, int32_t use, int32_t until) {
    const sfit_buffer *buffer = buffer_at(l, use);
    if (facts_at(l, use)->per_tile) {
        return is_scratch(l, use);
    }
    if (!writes(l, use)) {
        return l->uses[use].overwritten > until;
    }
    return buffer->axis != SFIT_AXIS_SAMPLES ||
           (l->schedule->uses.at[use].access == SFIT_WRITE && buffer->tenure == SFIT_TRANSIENT);
}

/* The ops come last to first. Notes in `until` how late the op's remade inputs may be wanted. */
static bool hold_if_unrepeatable(const sfit_lineage *l, int32_t op) {
    const operands all = operands_of(l, op);
    int32_t until = op;
    for (int32_t use = all.begin; use < all.end; use++) {
        const sfit_buffer_facts *facts = facts_at(l, use);
        until = facts->remade && writes(l, use) && facts->until > until ? facts->until : until;
    }
    bool repeatable = true;
    for (int32_t use = all.begin; use < all.end; use++) {
        repeatable &= facts_at(l, use)->remade || stays_usable(l, use, until);
    }
    until = repeatable ? until : op;
    for (int32_t use = all.begin; use < all.end; use++) {
        sfit_buffer_facts *facts = facts_at(l, use);
        facts->until = until > facts->until ? until : facts->until;
    }
    return !repeatable && hold_outputs(l, op);
}

static bool hold_more(const sfit_lineage *l) {
    const sfit_scheduled_op *ops = l->schedule->ops.at;
    bool changed = false;
    for (int32_t op = 0; op < l->schedule->ops.count && !ops[op].backward; op++) {
        if (l->modes[ops[op].block] != SFIT_KEEP && !is_worth_repeating(l, op)) {
            changed |= hold_outputs(l, op);
        }
    }
    for (int32_t at = 0; at < l->schedule->buffers.count; at++) {
        l->buffers[at].until = SFIT_NONE;
    }
    for (int32_t op = l->schedule->ops.count - 1; op >= 0; op--) {
        if (l->modes[ops[op].block] != SFIT_KEEP && sfit_op_is_in_sweep(l->schedule, op)) {
            changed |= hold_if_unrepeatable(l, op);
        }
    }
    return changed;
}

void sfit_lineage_trace(const sfit_lineage *lineage) {
    find_sources(lineage);
    find_overwrites(lineage);
    for (int32_t at = 0; at < lineage->schedule->buffers.count; at++) {
        lineage->buffers[at].remade = mode_remakes(lineage, at);
    }
    while (hold_more(lineage)) {
    }
}

bool sfit_lineage_has_effect(const sfit_lineage *lineage, int32_t op) {
    const operands all = operands_of(lineage, op);
    for (int32_t use = all.begin; use < all.end; use++) {
        if (writes(lineage, use) && !facts_at(lineage, use)->remade && !is_scratch(lineage, use)) {
            return true;
        }
    }
    return false;
}
