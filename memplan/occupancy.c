#include "memplan/occupancy.h"

#include <math.h>
#include <string.h>

/* Addresses [begin, end), taken from op `first` through op `last`. */
typedef struct claim {
    uint64_t begin, end;
    int32_t first, last;
} claim;

typedef SFIT_LIST(claim) claims; /* by rising `begin` */

struct sfit_period {
    claims ever;   /* taken at any of its ops: merged, and without times */
    claims always; /* taken by buffers that outlast it: likewise */
    claims partly; /* by those that begin or end in it: one by one */
};

bool sfit_occupancy_open(sfit_occupancy *taken, const sfit_hooks *hooks, int32_t ops) {
    taken->hooks = hooks;
    taken->period_ops = 1 + 2 * (int32_t)sqrt(ops);
    const int32_t count = ops / taken->period_ops + 1;
    taken->periods = sfit_allocate(hooks, (size_t)count, sizeof *taken->periods);
    taken->period_count = taken->periods ? count : 0;
    return taken->periods != NULL;
}

void sfit_occupancy_close(sfit_occupancy *taken) {
    for (int32_t at = 0; at < taken->period_count; at++) {
        sfit_release(taken->periods[at].ever.at);
        sfit_release(taken->periods[at].always.at);
        sfit_release(taken->periods[at].partly.at);
    }
    sfit_release(taken->periods);
}

void sfit_occupancy_clear(sfit_occupancy *taken) {
    for (int32_t at = 0; at < taken->period_count; at++) {
        sfit_period *period = &taken->periods[at];
        period->ever.count = period->always.count = period->partly.count = 0;
    }
}

/* The first of some merged ranges that ends at or after `address`. */
static int32_t first_reaching(const claims *merged, uint64_t address) {
    int32_t low = 0;
    for (int32_t high = merged->count; low < high;) {
        const int32_t middle = low + (high - low) / 2;
        if (merged->at[middle].end < address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* These two raise `wanted` until it is clear of a list. */
static void clear_of_merged(const claims *merged, claim *wanted) {
    for (int32_t at = first_reaching(merged, wanted->begin);
         at < merged->count && merged->at[at].begin < wanted->end; at++) {
        wanted->end += merged->at[at].end - wanted->begin;
        wanted->begin = merged->at[at].end;
    }
}

/* `wanted` only ever rises, so it stays clear of the first `passed`. Returns how many those are
 * now. No processor can predict which claims are in the way, so the loop does not branch on it. */
static int32_t clear_of_each(const claims *others, int32_t passed, claim *wanted) {
    const uint64_t bytes = wanted->end - wanted->begin;
    uint64_t begin = wanted->begin;
    for (; passed < others->count && others->at[passed].begin < begin + bytes; passed++) {
        const claim *other = &others->at[passed];
        const uint64_t meets =
            (uint64_t)(other->first <= wanted->last) & (uint64_t)(wanted->first <= other->last);
        const uint64_t end = other->end & -meets;
        begin = sfit_max_size(end, begin);
    }
    wanted->begin = begin;
    wanted->end = begin + bytes;
    return passed;
}

/* Puts one claim in the place of those in [from, to). */
static void replace(sfit_occupancy *taken, claims *list, int32_t from, int32_t to, claim one) {
    const int32_t later = list->count - to;
    if (from == to && !SFIT_PUSH(taken->hooks, *list, one)) {
        taken->out_of_memory = true;
        return;
    }
    if (later > 0 && from + 1 != to) {
        memmove(&list->at[from + 1], &list->at[to], (size_t)later * sizeof one);
    }
    list->at[from] = one;
    list->count = from + 1 + later;
}

static void merge(sfit_occupancy *taken, claims *merged, claim one) {
    const int32_t from = first_reaching(merged, one.begin);
    int32_t to = from;
    for (; to < merged->count && merged->at[to].begin <= one.end; to++) {
        one.begin = sfit_min_size(merged->at[to].begin, one.begin);
        one.end = sfit_max_size(merged->at[to].end, one.end);
    }
    replace(taken, merged, from, to, one);
}

static void insert(sfit_occupancy *taken, claims *list, claim one) {
    int32_t place = 0;
    for (int32_t high = list->count; place < high;) {
        const int32_t middle = place + (high - place) / 2;
        const bool is_above = list->at[middle].begin > one.begin;
        high = is_above ? middle : high;
        place = is_above ? place : middle + 1;
    }
    replace(taken, list, place, place, one);
}

uint64_t sfit_occupancy_take(sfit_occupancy *taken, int32_t first, int32_t last, uint64_t bytes,
                             uint64_t floor) {
    sfit_period *periods = &taken->periods[first / taken->period_ops];
    const int32_t count = last / taken->period_ops - first / taken->period_ops + 1;
    claim wanted = {floor, floor + bytes, first, last};
    int32_t passed[2] = {0, 0}; /* in the first period and in the last */
    /* Goes round the periods until all in a row have let it be. The middle is usually fullest. */
    for (int32_t at = count / 2, content = 0; content < count; at = at + 1 < count ? at + 1 : 0) {
        const uint64_t before = wanted.begin;
        if (at == 0 || at == count - 1) {
            clear_of_merged(&periods[at].always, &wanted);
            passed[at > 0] = clear_of_each(&periods[at].partly, passed[at > 0], &wanted);
        } else {
            clear_of_merged(&periods[at].ever, &wanted);
        }
        content = wanted.begin == before ? content + 1 : 0;
    }
    for (int32_t at = 0; at < count; at++) {
        merge(taken, &periods[at].ever, wanted);
        if (at == 0 || at == count - 1) {
            insert(taken, &periods[at].partly, wanted);
        } else {
            merge(taken, &periods[at].always, wanted);
        }
    }
    return wanted.begin;
}
