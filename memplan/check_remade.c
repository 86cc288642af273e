/* The independent check that making values again has changed none of them. It marks each buffer
 * with the operand that wrote it last, first in the plain schedule and then in the remade one. An
 * op that finds other marks than its origin did has missed a term, added one twice, or read weights
 * that were updated in between. Whether the right tile is in place is check.c's question. */
#include "base/error.h"
#include "base/hooks.h"
#include "memplan/remake.h"

/* A mark is 0 for a buffer that nothing has written, or else one more than a use of `plain`. */
typedef struct marks {
    int32_t *found;  /* by each use of `plain` */
    int32_t *plain;  /* in each of its buffers */
    int32_t *remade; /* in each of the other's */
} marks;

static void mark_outputs(const sfit_schedule *schedule, int32_t op, int32_t first_mark,
                         int32_t *of_buffers) {
    const sfit_use *uses = &schedule->uses.at[schedule->ops.at[op].first_use];
    for (int32_t at = 0; at < schedule->ops.at[op].use_count; at++) {
        if (sfit_access_writes(uses[at].access) &&
            schedule->buffers.at[uses[at].buffer].upkeep != SFIT_STEADY) {
            of_buffers[uses[at].buffer] = first_mark + at;
        }
    }
}

static void run_plain(const sfit_schedule *plain, const marks *m) {
    for (int32_t op = 0; op < plain->ops.count; op++) {
        const int32_t first = plain->ops.at[op].first_use;
        for (int32_t use = first; use < first + plain->ops.at[op].use_count; use++) {
            m->found[use] = m->plain[plain->uses.at[use].buffer];
        }
        mark_outputs(plain, op, first + 1, m->plain);
    }
}

static sfit_status reject(int32_t op, int32_t buffer, const char *problem, sfit_error *error) {
    return SFIT_FAIL(error, SFIT_INTERNAL, "the plan failed its check at op %d: buffer %d %s", op,
                     buffer, problem);
}

static sfit_status run_remade(const sfit_schedule *plain, const sfit_schedule *remade,
                              const marks *m, sfit_error *error) {
    for (int32_t op = 0; op < remade->ops.count; op++) {
        const sfit_use *uses = &remade->uses.at[remade->ops.at[op].first_use];
        const int32_t first = plain->ops.at[remade->ops.at[op].origin].first_use;
        for (int32_t at = 0; at < remade->ops.at[op].use_count; at++) {
            /* Only a sum over the tiles may be left out of an op that would have added to it. */
            const bool reads = uses[at].access != SFIT_WRITE ||
                               (plain->uses.at[first + at].access != SFIT_WRITE &&
                                remade->buffers.at[uses[at].buffer].axis != SFIT_AXIS_NONE);
            if (reads && m->remade[uses[at].buffer] != m->found[first + at]) {
                return reject(op, uses[at].buffer, "holds another value than the op first read",
                              error);
            }
        }
        mark_outputs(remade, op, first + 1, m->remade);
    }
    for (int32_t at = 0; at < plain->buffers.count; at++) {
        if (plain->buffers.at[at].tenure == SFIT_PERSISTENT && m->remade[at] != m->plain[at]) {
            return reject(remade->ops.count - 1, at, "must last, but ends with another value",
                          error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_schedule_check_remade(const sfit_schedule *plain, const sfit_schedule *remade,
                                       sfit_error *error) {
    const marks m = {sfit_allocate(plain->hooks, (size_t)plain->uses.count, sizeof *m.found),
                     sfit_allocate(plain->hooks, (size_t)plain->buffers.count, sizeof *m.plain),
                     sfit_allocate(plain->hooks, (size_t)remade->buffers.count, sizeof *m.remade)};
    const bool ready = m.found && m.plain && m.remade;
    if (ready) {
        run_plain(plain, &m);
    }
    const sfit_status status =
        ready ? run_remade(plain, remade, &m, error) : SFIT_FAIL_MEMORY(error);
    sfit_release(m.found);
    sfit_release(m.plain);
    sfit_release(m.remade);
    return status;
}
