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

static void clear_of_each(const claims *others, claim *wanted) {
    for (int32_t at = 0; at < others->count && others->at[at].begin < wanted->end; at++) {
        const claim *other = &others->at[at];
        if (other->first <= wanted->last && wanted->first <= other->last &&
            other->end > wanted->begin) {
            wanted->end += other->end - wanted->begin;
            wanted->begin = other->end;
        }
    }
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
        one.begin = merged->at[to].begin < one.begin ? merged->at[to].begin : one.begin;
        one.end = merged->at[to].end > one.end ? merged->at[to].end : one.end;
    }
    replace(taken, merged, from, to, one);
}

static void insert(sfit_occupancy *taken, claims *list, claim one) {
    int32_t place = list->count;
    while (place > 0 && list->at[place - 1].begin > one.begin) {
        place--;
    }
    replace(taken, list, place, place, one);
}

uint64_t sfit_occupancy_take(sfit_occupancy *taken, int32_t first, int32_t last, uint64_t bytes,
                             uint64_t floor) {
    sfit_period *periods = &taken->periods[first / taken->period_ops];
    const int32_t count = last / taken->period_ops - first / taken->period_ops + 1;
    claim wanted = {floor, floor + bytes, first, last};
    /* Goes round the periods until all in a row have let it be. The middle is usually fullest. */
    for (int32_t at = count / 2, content = 0; content < count; at = at + 1 < count ? at + 1 : 0) {
        const uint64_t before = wanted.begin;
        if (at == 0 || at == count - 1) {
            clear_of_merged(&periods[at].always, &wanted);
            clear_of_each(&periods[at].partly, &wanted);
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
