/* Running a product by the method that suits its data. */
#include "device/cpu/products.h"

#include "device/cpu/onednn_rule.h"

#include <stdatomic.h>

enum {
    WORKER_MULTIPLY_ADDS = 1 << 20, /* the least that pay for waking a thread */
    COUNTED_ALONE_BYTES = 1 << 17,
    GROUPED_SLAB_BYTES = 2 << 20, /* for each thread */
    MOST_QUEUES = 64
};

sfit_product sfit_cpu_product(const sfit_cpu *cpu, const sfit_op *op) {
    sfit_product p = sfit_product_of(op, cpu->isa->products->lanes);
    p.bf16_pairs = cpu->bf16_pairs;
    return p;
}

bool sfit_cpu_is_own_product(const sfit_op *op) {
    if (!sfit_is_conv(op->kind)) {
        return sfit_is_linear(op->kind);
    }
    const sfit_conv_args *a = &op->conv;
    return op->kind != SFIT_OP_CONV_INPUT_GRADIENT ||
           !sfit_onednn_takes_gradient(a->x.channels, sfit_conv_groups(a) > 1, &a->window, a->gaps);
}

/* What a method takes at one time: all groups, or one. */
static sfit_product piece_of(sfit_method method, const sfit_product *p, int32_t index) {
    return method == SFIT_BY_LANES ? *p : sfit_group_of(p, index);
}

static int32_t workers_for(const sfit_cpu *cpu, const sfit_product *p) {
    /* A weight costs as much to fetch as this many rows take to use it. */
    const double rows = 32.0 + (double)p->frames * (double)sfit_pixels(&p->y);
    const double work = rows * p->taps * p->in * (double)sfit_whole_lines(p->out) * p->groups;
    const double workers = 1 + work / WORKER_MULTIPLY_ADDS;
    return workers < cpu->threads ? (int32_t)workers : cpu->threads;
}

int64_t sfit_method_scratch_bytes(const sfit_cpu *cpu, sfit_method method, const sfit_product *p) {
    const sfit_product piece = piece_of(method, p, 0);
    const int32_t workers = workers_for(cpu, &piece);
    const sfit_division division = sfit_divide(method, &piece, workers);
    return sfit_division_bytes(&division, workers);
}

typedef struct job {
    const sfit_product_kernels *kernels;
    sfit_method method;
    const sfit_product *product;
    sfit_division division;
    void *scratch;
    int64_t end_panel;                      /* of the tasks that are to run now */
    atomic_int_fast64_t taken[MOST_QUEUES]; /* from each queue, over all panels so far */
} job;

/* A queue holds a contiguous share of the bands, for every panel. Its worker so gets the frames
 * that it had in the op before, which are still in its cache. */
static void drain_queue(job *j, sfit_cpu_part queue, int32_t worker) {
    const sfit_range bands = sfit_share(j->division.bands, 1, queue);
    const int64_t count = bands.end - bands.begin;
    int_fast64_t at = atomic_load(&j->taken[queue.index]);
    while (at < j->end_panel * count) {
        if (atomic_compare_exchange_weak(&j->taken[queue.index], &at, at + 1)) {
            const int64_t index = at / count * j->division.bands + bands.begin + at % count;
            const sfit_task task =
                sfit_task_at(j->product, &j->division, index, j->scratch, worker);
            j->kernels->run[j->method][j->product->pass](&task);
            at = atomic_load(&j->taken[queue.index]);
        }
    }
}

/* A worker that has emptied its queue helps with the rest. */
static void run_tasks(void *context, sfit_cpu_part worker) {
    job *j = context;
    const int32_t queues = (int32_t)sfit_min(worker.count, MOST_QUEUES);
    const int32_t own = (int32_t)((int64_t)worker.index * queues / worker.count);
    for (int32_t i = 0; i < queues; i++) {
        drain_queue(j, (sfit_cpu_part){(own + i) % queues, queues}, worker.index);
    }
}

static void transform_filters(void *context, sfit_cpu_part part) {
    const job *j = context;
    const int64_t first = (j->end_panel - 1) * j->division.bands;
    const sfit_task task = sfit_task_at(j->product, &j->division, first, j->scratch, 0);
    j->kernels->transform_filters(&task, part);
}

static void join_bands(void *context, sfit_cpu_part part) {
    const job *j = context;
    sfit_join_bands(j->product, &j->division, j->scratch, part);
}

static void run_piece(const sfit_cpu *cpu, sfit_method method, const sfit_product *p,
                      void *scratch) {
    const int32_t workers = workers_for(cpu, p);
    job j = {cpu->isa->products, method, p, sfit_divide(method, p, workers), scratch, 0, {0}};
    const bool gradient = p->pass == SFIT_WEIGHT_GRADIENT;
    if (method == SFIT_BY_WINOGRAD && !gradient) {
        for (j.end_panel = 1; j.end_panel <= j.division.column_panels; j.end_panel++) {
            sfit_team_run(cpu->team, workers, transform_filters, &j);
            sfit_team_run(cpu->team, workers, run_tasks, &j);
        }
        return;
    }
    j.end_panel = j.division.column_panels * j.division.depth_panels;
    sfit_team_run(cpu->team, workers, run_tasks, &j);
    if (gradient && j.division.bands > 1) {
        sfit_team_run(cpu->team, workers, join_bands, &j);
    }
}

static sfit_product frames_of(const sfit_product *p, int64_t first, int64_t most) {
    sfit_product some = *p;
    some.frames = sfit_min(most, p->frames - first);
    some.accumulate |= p->pass == SFIT_WEIGHT_GRADIENT && first > 0;
    if (p->chosen) {
        some.chosen += first;
    } else {
        some.x = sfit_slab_of(&p->x, first, some.frames);
        some.y = sfit_slab_of(&p->y, first, some.frames);
    }
    return some;
}

/* Reading one group's channels draws its neighbours' into the cache, so all the groups take a slab
 * of frames before the next. Winograd's filters cost too much to transform for each slab. */
void sfit_method_run(const sfit_cpu *cpu, sfit_method method, const sfit_product *p,
                     void *scratch) {
    const int32_t pieces = method == SFIT_BY_LANES ? 1 : p->groups;
    const int64_t frame_bytes = sfit_frame_bytes(&p->x) + sfit_frame_bytes(&p->y);
    const int64_t most = pieces == 1 || method == SFIT_BY_WINOGRAD
                             ? p->frames
                             : sfit_ceil_div(GROUPED_SLAB_BYTES, frame_bytes) * cpu->threads;
    for (int64_t first = 0; first < p->frames; first += most) {
        const sfit_product slab = frames_of(p, first, most);
        for (int32_t i = 0; i < pieces; i++) {
            const sfit_product piece = piece_of(method, &slab, i);
            run_piece(cpu, method, &piece, scratch);
        }
    }
}

/* Each frame's set bits, and then the frames that one method takes. */
int64_t sfit_frame_list_bytes(const sfit_product *p) {
    return sfit_whole_lines(4 * p->frames) * (int64_t)sizeof(float);
}

typedef struct census {
    const sfit_product_kernels *kernels;
    const sfit_product *product;
    int64_t *counts;
} census;

static void count_share(void *context, sfit_cpu_part part) {
    const census *c = context;
    const sfit_tensor *x = &c->product->x;
    const int64_t bytes = sfit_frame_bytes(x);
    const sfit_range frames = sfit_share(c->product->frames, 1, part);
    for (int64_t i = frames.begin; i < frames.end; i++) {
        c->counts[i] = c->kernels->count_set_bits((const char *)x->data + i * bytes, bytes);
    }
}

static int64_t count_set_bits(const sfit_cpu *cpu, const sfit_product *p, int64_t *counts) {
    const bool alone = p->frames * sfit_frame_bytes(&p->x) <= COUNTED_ALONE_BYTES;
    census c = {cpu->isa->products, p, NULL};
    c.counts = counts;
    sfit_team_run(cpu->team, alone ? 1 : cpu->threads, count_share, &c);
    int64_t total = 0;
    for (int64_t i = 0; i < p->frames; i++) {
        total += counts[i];
    }
    return total;
}

/* Going forward each frame takes its own method, so that it gets the same bits whichever frames
 * share its call. A weight gradient is never replayed, and takes one method for all. */
void sfit_product_run(const sfit_cpu *cpu, const sfit_op *op) {
    sfit_product p = sfit_cpu_product(cpu, op);
    const sfit_method_choice choice = sfit_choose_method(cpu, &p);
    if (choice.break_even <= 0) {
        sfit_method_run(cpu, choice.dense, &p, op->scratch.data);
        return;
    }
    const int64_t frames = p.frames;
    int64_t *counts = op->scratch.data;
    void *scratch = (char *)op->scratch.data + sfit_frame_list_bytes(&p);
    const int64_t total = count_set_bits(cpu, &p, counts);
    if (p.pass == SFIT_WEIGHT_GRADIENT) {
        const bool sparse = (double)total < choice.break_even * (double)frames;
        sfit_method_run(cpu, sparse ? choice.sparse : choice.dense, &p, scratch);
        return;
    }
    int64_t *chosen = counts + frames;
    for (int sparse = 0; sparse < 2; sparse++) {
        p.frames = 0;
        for (int64_t i = 0; i < frames; i++) {
            if (((double)counts[i] < choice.break_even) == sparse) {
                chosen[p.frames++] = i;
            }
        }
        p.chosen = p.frames < frames ? chosen : NULL;
        sfit_method_run(cpu, sparse ? choice.sparse : choice.dense, &p, scratch);
    }
}
