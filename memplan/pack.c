/* Places buffers in one arena, seeing only their sizes and lifetimes.
 *
 * Buffers are taken in some order, and each goes to the lowest offset that is free for its whole
 * life. No order is best for all schedules, so several are tried, and each is repaired a few times
 * by promoting the buffers that ended up too high. If that still leaves wide gaps, the order is
 * shaken at random, and last the buffers are stacked from the bottom up. The effort and the seed
 * are fixed: the result depends on the schedule alone. */
#include "base/error.h"
#include "base/hooks.h"
#include "memplan/occupancy.h"

#include <math.h>
#include <string.h>

#define REPAIRS 12
#define STACKING_REPAIRS 1
#define MOST_STACKED 1500
#define MANY_BUFFERS 8000
#define MOST_SHAKES 200
/* Shaking helps a long schedule less and costs it more, so it is shaken less often. */
#define SHAKING_WORK 2e7

typedef struct item {
    int32_t buffer, first, last;
    uint64_t bytes, offset;
    double priority;
    double best_priority; /* in the best order so far */
} item;

typedef struct packer {
    sfit_schedule *schedule;
    item *items; /* in the order of placing */
    sfit_occupancy taken;
    size_t count;
    uint64_t base; /* above the persistent buffers */
    uint64_t top;  /* of place_all's latest placing; 0 before the first */
} packer;

static int by_priority(const void *left, const void *right) {
    const item *a = left;
    const item *b = right;
    if (a->priority != b->priority) {
        return a->priority > b->priority ? -1 : 1;
    }
    return a->buffer - b->buffer;
}

static bool is_in_order(const packer *p) {
    size_t at = 1;
    while (at < p->count && by_priority(&p->items[at - 1], &p->items[at]) < 0) {
        at++;
    }
    return at >= p->count;
}

/* Returns the arena's size. A repair that has not changed the order changes nothing. */
static uint64_t place_all(packer *p) {
    if (p->top > 0 && is_in_order(p)) {
        return p->top;
    }
    qsort(p->items, p->count, sizeof *p->items, by_priority);
    sfit_occupancy_clear(&p->taken);
    uint64_t top = p->base;
    for (size_t done = 0; done < p->count; done++) {
        item *next = &p->items[done];
        next->offset =
            sfit_occupancy_take(&p->taken, next->first, next->last, next->bytes, p->base);
        top = next->offset + next->bytes > top ? next->offset + next->bytes : top;
    }
    p->top = top;
    return top;
}

/* Fills the arena from the bottom up: next comes the buffer that can lie lowest on top of those
 * placed so far, and the order only settles ties. That leaves no hole under a branch's gradients,
 * but takes the square of the buffers' number. */
static uint64_t stack_all(packer *p) {
    qsort(p->items, p->count, sizeof *p->items, by_priority);
    for (size_t at = 0; at < p->count; at++) {
        p->items[at].offset = p->base;
    }
    uint64_t top = p->base;
    for (size_t done = 0, lowest = 0; done < p->count; done++) {
        const item next = p->items[lowest];
        memmove(&p->items[done + 1], &p->items[done], (lowest - done) * sizeof next);
        p->items[done] = next;
        const uint64_t end = next.offset + next.bytes;
        top = sfit_max_size(end, top);
        uint64_t least = UINT64_MAX;
        for (size_t at = done + 1; at < p->count; at++) {
            item *other = &p->items[at];
            if (other->first <= next.last && next.first <= other->last && other->offset < end) {
                other->offset = end;
            }
            if (other->offset < least) {
                least = other->offset;
                lowest = at;
            }
        }
    }
    return top;
}

static void keep_if_better(packer *p, uint64_t top) {
    if (top >= p->schedule->arena_bytes) {
        return;
    }
    p->schedule->arena_bytes = top;
    for (size_t at = 0; at < p->count; at++) {
        p->schedule->buffers.at[p->items[at].buffer].offset = p->items[at].offset;
        p->items[at].best_priority = p->items[at].priority;
    }
}

/* Within a thousandth of the bound that no packing can beat, or a hundredth if each try is dear. */
static bool good_enough(const packer *p) {
    const sfit_schedule *schedule = p->schedule;
    const uint64_t parts = p->count > MANY_BUFFERS ? 100 : 1000;
    return schedule->arena_bytes - schedule->live_bytes <= schedule->live_bytes / parts;
}

/* `by_life` is 0 to place the largest first, 1 the longest-lived, and between for a blend. */
static void set_order(packer *p, double by_life) {
    for (size_t at = 0; at < p->count; at++) {
        item *it = &p->items[at];
        it->priority =
            by_life * log2(it->last - it->first + 1) * 4 + (1 - by_life) * log2((double)it->bytes);
    }
}

static void try_order(packer *p, uint64_t (*place)(packer *p), int repairs) {
    for (int repair = 0; repair <= repairs && !good_enough(p); repair++) {
        keep_if_better(p, place(p));
        for (size_t at = 0; at < p->count; at++) {
            item *it = &p->items[at];
            it->priority += it->offset + it->bytes > p->schedule->live_bytes ? 1.1 : 0;
        }
    }
}

/* Knuth's generator; its high bits give a number from 0 to 1. */
static double draw(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return (double)(*state >> 11U) * 0x1p-53;
}

static bool has_wide_gaps(const sfit_schedule *schedule) {
    return schedule->arena_bytes - schedule->live_bytes > schedule->live_bytes / 200;
}

static void shake(packer *p) {
    const sfit_schedule *schedule = p->schedule;
    const double shakes = fmin(MOST_SHAKES, SHAKING_WORK / pow((double)p->count, 2));
    uint64_t state = 1;
    for (int done = 0; done + 1 <= shakes && has_wide_gaps(schedule); done++) {
        const double strength = 8 * draw(&state);
        for (size_t at = 0; at < p->count; at++) {
            p->items[at].priority = p->items[at].best_priority + strength * draw(&state);
        }
        keep_if_better(p, place_all(p));
    }
}

static void gather(packer *p) {
    for (int32_t at = 0; at < p->schedule->buffers.count; at++) {
        sfit_buffer *buffer = &p->schedule->buffers.at[at];
        buffer->offset = p->base;
        if (buffer->tenure == SFIT_PERSISTENT) {
            p->base += buffer->bytes;
        } else if (buffer->bytes) {
            p->items[p->count++] = (item){at, buffer->first, buffer->last, buffer->bytes, 0, 0, 0};
        }
    }
}

sfit_status sfit_schedule_pack(sfit_schedule *schedule, sfit_error *error) {
    static const double BY_LIFE[] = {1, 0, 0.5, 0.2};
    packer p = {
        .schedule = schedule,
        .items = sfit_allocate(schedule->hooks, (size_t)schedule->buffers.count, sizeof *p.items)};
    bool done = p.items && sfit_occupancy_open(&p.taken, schedule->hooks, schedule->ops.count);
    if (done) {
        gather(&p);
        schedule->arena_bytes = UINT64_MAX;
        for (size_t order = 0; order < sizeof BY_LIFE / sizeof *BY_LIFE; order++) {
            set_order(&p, BY_LIFE[order]);
            try_order(&p, place_all, REPAIRS);
        }
        shake(&p);
        for (size_t order = 0; order < sizeof BY_LIFE / sizeof *BY_LIFE &&
                               p.count <= MOST_STACKED && has_wide_gaps(schedule);
             order++) {
            set_order(&p, BY_LIFE[order]);
            try_order(&p, stack_all, STACKING_REPAIRS);
        }
        done = !p.taken.out_of_memory;
    }
    sfit_occupancy_close(&p.taken);
    sfit_release(p.items);
    return done ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
