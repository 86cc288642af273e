#include "device/cpu/team.h"

#include "base/clock.h"
#include "device/cpu/cores.h"

#include <limits.h>
#include <linux/futex.h>
#include <omp.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum {
    LINE_BYTES = 64,
    /* A thread that waits spins, to catch the next op of a step; then offers its core to others;
     * and then sleeps. */
    SPIN_NANOSECONDS = 5000,
    AWAKE_NANOSECONDS = 200000,
    /* A team rests once it has lost this much time without making up for it. */
    CREDIT_NANOSECONDS = 10000000,
    /* Long beside that loss, and beside the time that OpenMP's threads spin after a region. */
    REST_NANOSECONDS = 300000000
};

/* A word that threads wait on, in a cache line of its own. */
typedef struct bell {
    char before[LINE_BYTES];
    atomic_uint value, sleepers;
    char after[LINE_BYTES];
} bell;

typedef struct seat {
    atomic_bool open;         /* its part of the present op waits for a thread */
    int64_t busy_nanoseconds; /* of its thread, in the present region */
    char padding[LINE_BYTES];
} seat;

typedef struct op {
    sfit_team *team;
    int32_t parts;
    sfit_team_work *work;
    void *context;
} op;

struct sfit_team {
    int32_t threads; /* to ask OpenMP for */
    bool unbinds;    /* its threads, to all of `allowed` */
    sfit_cpu_set allowed;
    int64_t debt_nanoseconds, alone_until;
    /* Of the present region. */
    int32_t granted; /* 0 outside one */
    int64_t lost_nanoseconds;
    atomic_bool closing;
    /* Of the present op. Only a thread that has taken a part may rely on them. */
    atomic_int parts;
    const op *op;
    bell ops, unfinished; /* counts of ops begun, and of this one's parts */
    seat seats[];
};

/* Every part must round, and treat denormal numbers, as the caller does. */
static unsigned get_rounding(void) {
#ifdef __x86_64__
    return _mm_getcsr();
#else
    return 0;
#endif
}

static void set_rounding(unsigned rounding) {
#ifdef __x86_64__
    _mm_setcsr(rounding);
#else
    (void)rounding;
#endif
}

static void relax(void) {
#ifdef __x86_64__
    _mm_pause();
#endif
}

/* Returns the next value after `seen`. The caller of an op does not yield: it would lose its core
 * for a whole time slice, where one that sleeps is woken at once. */
static unsigned await_change(bell *b, unsigned seen, bool yields) {
    const int64_t start = sfit_nanoseconds();
    unsigned value = atomic_load(&b->value);
    for (; value == seen; value = atomic_load(&b->value)) {
        const int64_t waited = sfit_nanoseconds() - start;
        if (waited >= AWAKE_NANOSECONDS) {
            atomic_fetch_add(&b->sleepers, 1);
            (void)syscall(SYS_futex, &b->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            atomic_fetch_sub(&b->sleepers, 1);
        } else if (yields && waited >= SPIN_NANOSECONDS) {
            (void)sched_yield();
        } else {
            relax();
        }
    }
    return value;
}

static void wake(bell *b) {
    if (atomic_load(&b->sleepers) > 0) {
        (void)syscall(SYS_futex, &b->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    }
}

static void take_parts(sfit_team *team, int32_t own) {
    const int32_t parts = atomic_load(&team->parts);
    for (int32_t i = 0; own < parts && i < parts; i++) {
        const int32_t index = (own + i) % parts;
        atomic_bool *open = &team->seats[index].open;
        if (!atomic_load(open) || !atomic_exchange(open, false)) {
            continue;
        }
        const int64_t start = sfit_nanoseconds();
        team->op->work(team->op->context, (sfit_cpu_part){index, team->op->parts});
        team->seats[own].busy_nanoseconds += sfit_nanoseconds() - start;
        if (atomic_fetch_sub(&team->unfinished.value, 1) == 1) {
            wake(&team->unfinished);
        }
    }
}

static void serve(sfit_team *team, int32_t own, unsigned seen, unsigned callers_rounding) {
    const unsigned rounding = get_rounding();
    set_rounding(callers_rounding);
    omp_set_num_threads(1); /* for oneDNN, until the region ends */
    if (team->unbinds) {
        (void)sched_setaffinity(0, sizeof team->allowed, team->allowed.words);
    }
    while (!atomic_load(&team->closing)) {
        take_parts(team, own);
        seen = await_change(&team->ops, seen, true);
    }
    set_rounding(rounding);
}

static void ring(sfit_team *team) {
    atomic_fetch_add(&team->ops.value, 1);
    wake(&team->ops);
}

static void weigh(sfit_team *team) {
    int64_t loss = team->lost_nanoseconds;
    for (int32_t i = 0; i < team->granted; i++) {
        loss -= i > 0 ? team->seats[i].busy_nanoseconds : 0;
        team->seats[i].busy_nanoseconds = 0;
    }
    team->debt_nanoseconds = sfit_max(team->debt_nanoseconds + loss, 0);
    if (team->debt_nanoseconds > CREDIT_NANOSECONDS) {
        team->debt_nanoseconds = CREDIT_NANOSECONDS / 2;
        team->alone_until = sfit_nanoseconds() + REST_NANOSECONDS;
    }
}

void sfit_team_hold(sfit_team *team, void (*pass)(void *context), void *context) {
    if (team->granted > 0 || team->threads == 1 || sfit_nanoseconds() < team->alone_until) {
        pass(context);
        return;
    }
    const unsigned seen = atomic_load(&team->ops.value), rounding = get_rounding();
    atomic_store(&team->closing, false);
    team->lost_nanoseconds = -sfit_nanoseconds();
#pragma omp parallel num_threads(team->threads)
    if (omp_get_thread_num() == 0) {
        team->granted = omp_get_num_threads();
        team->lost_nanoseconds += sfit_nanoseconds();
        pass(context);
        team->lost_nanoseconds -= sfit_nanoseconds();
        atomic_store(&team->closing, true);
        ring(team);
    } else {
        serve(team, omp_get_thread_num(), seen, rounding);
    }
    team->lost_nanoseconds += sfit_nanoseconds();
    weigh(team);
    team->granted = 0;
}

static void share_out(void *context) {
    const op *o = context;
    sfit_team *team = o->team;
    if (o->parts == 1 || team->granted <= 1) {
        for (sfit_cpu_part part = {0, o->parts}; part.index < o->parts; part.index++) {
            o->work(o->context, part);
        }
        return;
    }
    team->op = o;
    atomic_store(&team->parts, o->parts);
    atomic_store(&team->unfinished.value, (unsigned)o->parts);
    for (int32_t i = 0; i < o->parts; i++) {
        atomic_store_explicit(&team->seats[i].open, true, memory_order_release);
    }
    ring(team);
    take_parts(team, 0);
    const int64_t start = sfit_nanoseconds();
    for (unsigned left = atomic_load(&team->unfinished.value); left > 0;) {
        left = await_change(&team->unfinished, left, false);
    }
    team->lost_nanoseconds += sfit_nanoseconds() - start;
}

void sfit_team_run(sfit_team *team, int32_t parts, sfit_team_work *work, void *context) {
    op o = {team, parts, work, context};
    if (parts == 1) {
        share_out(&o);
    } else {
        sfit_team_hold(team, share_out, &o);
    }
}

sfit_team *sfit_team_create(const sfit_device_config *config) {
    sfit_team *team =
        sfit_allocate(config->hooks, 1, sizeof *team + (size_t)config->threads * sizeof(seat));
    if (team) {
        team->threads = (int32_t)sfit_min(config->threads, sfit_cores_allowed(&team->allowed));
        /* OpenMP would bind the threads of every rank on this machine to the same few places. */
        team->unbinds = config->local_size > 1 && omp_get_proc_bind() != omp_proc_bind_false;
    }
    return team;
}
