#include "device/cpu/scan.h"

#include "base/error.h"
#include "device/cpu/products.h"
#include "kernels/cpu/formula_sizes.h"
#include "kernels/cpu/products/resident.h"
#include "kernels/equations/formula_ops.h"

#include <stdatomic.h>
#include <string.h>

enum {
    SCRATCH_ALIGNMENT = 256,
    WORKER_MULTIPLY_ADDS = 1 << 17, /* the threads are awake already */
    BAND_ROWS = 16,                 /* the fewest that pay for fetching all the weights */
    ROOMY_BAND_ROWS = 32,           /* so many are hardly slower than more */
    TURNS = 32,                     /* in which a band goes through the steps */
    CACHED_WEIGHTS = 1 << 16        /* so few stay in the second-level cache */
};

/* In multiply-adds, for each weight: to pack it, and to fetch it for a step. */
static const double WEIGHT_PACKING = 25;
static const double WEIGHT_FETCH = 3;
static const double SPIKE_SHARE = 0.3; /* of a dense product's time, at a usual firing rate */
static const double CALL_SECONDS = 3e-6;

static int32_t workers_for(const sfit_cpu *cpu, const sfit_product *p) {
    const double workers = 1 + (double)p->frames * p->in * p->out / WORKER_MULTIPLY_ADDS;
    return workers < cpu->threads ? (int32_t)workers : cpu->threads;
}

/* Where a map's packed weights start in the scratch or, past the last map, where they all end. */
static int64_t packed_offset(const sfit_cpu *cpu, const sfit_op *scan, int32_t map) {
    int64_t bytes = 0;
    for (int32_t before = 0; before < map; before++) {
        const sfit_op op = sfit_scan_product(scan, before, 0);
        if (sfit_is_linear(op.kind)) {
            const sfit_product p = sfit_cpu_product(cpu, &op);
            bytes += sfit_resident_packed_floats(&p) * (int64_t)sizeof(float);
        }
    }
    return sfit_ceil_to(bytes, SCRATCH_ALIGNMENT);
}

/* ---- Bands --------------------------------------------------------------------------------- */

/* A band's place in the scratch. Its own sums for the parameters' gradients follow. */
typedef struct band {
    atomic_int done; /* steps */
    atomic_bool is_taken;
    double sums[];
} band;

/* The threads that would take bands, which is no more for a scan of fewer samples or steps. It is 0
 * if a map is a convolution, or if a copy of the parameters' gradients for each band is too much.
 */
static int32_t band_workers(const sfit_cpu *cpu, const sfit_op *scan) {
    const sfit_op formula = sfit_scan_formula(scan, 0);
    int32_t workers = sfit_cpu_parts(sfit_elements(&scan->scan.cell.y), cpu->threads);
    for (int32_t map = 0; map < scan->scan.maps; map++) {
        const sfit_op op = sfit_scan_product(scan, map, 0);
        if (!sfit_is_linear(op.kind)) {
            return 0;
        }
        const sfit_product p = sfit_cpu_product(cpu, &op);
        workers = (int32_t)sfit_max(workers, workers_for(cpu, &p));
    }
    return sfit_formula_divides_frames(&formula) ? 0 : workers;
}

/* With a band to spare, a fast core takes over work from a slow one. */
static int32_t most_bands(const sfit_op *scan, int32_t workers) {
    const sfit_tensor *y = &scan->scan.cell.y;
    return workers + (workers > 1 && y->samples > workers &&
                      y->samples * sfit_pixels(y) >= (workers + INT64_C(1)) * ROOMY_BAND_ROWS);
}

/* 0 if the threads should share out each op instead. */
static int32_t bands_of(const sfit_cpu *cpu, const sfit_op *scan, int32_t workers) {
    const sfit_tensor *y = &scan->scan.cell.y;
    const bool pays =
        workers == 1 || y->samples * sfit_pixels(y) >= (int64_t)workers * BAND_ROWS ||
        packed_offset(cpu, scan, scan->scan.maps) <= CACHED_WEIGHTS * (int64_t)sizeof(float);
    return pays && y->samples >= workers ? most_bands(scan, workers) : 0;
}

static int64_t band_sums(const sfit_op *scan) {
    const sfit_op formula = sfit_scan_formula(scan, 0);
    return sfit_formula_learns(&formula) ? formula.cell.formula.code->gradient_sums : 0;
}

static int64_t band_bytes(const sfit_op *scan) {
    return sfit_ceil_to((int64_t)sizeof(band) + band_sums(scan) * (int64_t)sizeof(double),
                        SCRATCH_ALIGNMENT);
}

/* The workers' own scratch comes after the bands. */
static int64_t worker_bytes(const sfit_cpu *cpu, const sfit_op *scan) {
    const sfit_op formula = sfit_scan_formula(scan, 0);
    int64_t bytes = sfit_cpu_scratch_bytes(&formula, 1);
    for (int32_t map = 0; map < scan->scan.maps; map++) {
        const sfit_op op = sfit_scan_product(scan, map, 0);
        const sfit_product p = sfit_cpu_product(cpu, &op);
        bytes = sfit_max(bytes, sfit_resident_own_floats(&p) * (int64_t)sizeof(float));
    }
    return sfit_ceil_to(bytes, SCRATCH_ALIGNMENT);
}

static void narrow(sfit_tensor *t, sfit_range samples) {
    if (t->data) {
        t->data = (char *)t->data + samples.begin * t->steps * sfit_frame_bytes(t);
    }
    t->samples = t->samples ? (int32_t)(samples.end - samples.begin) : 0;
}

static void narrow_cell(sfit_cell_args *cell, sfit_range samples) {
    sfit_tensor *const all[] = {&cell->z,        &cell->y,         &cell->dz,
                                &cell->state_in, &cell->state_out, &cell->carry};
    for (size_t at = 0; at < sizeof all / sizeof all[0]; at++) {
        narrow(all[at], samples);
    }
    for (int32_t at = 0; at < SFIT_FORMULA_INPUTS - 1; at++) {
        narrow(&cell->formula.x[at], samples);
        narrow(&cell->formula.dx[at], samples);
    }
    if (cell->lengths.data) {
        cell->lengths.data = (int32_t *)cell->lengths.data + samples.begin;
    }
}

/* One of a step's ops, for some of its samples. */
static sfit_op narrowed(const sfit_op *whole, sfit_range samples) {
    sfit_op op = *whole;
    if (sfit_runs_formula(op.kind)) {
        narrow_cell(&op.cell, samples);
    } else if (sfit_is_linear(op.kind)) {
        narrow(&op.conv.x, samples);
        narrow(&op.conv.y, samples);
    } else if (op.kind == SFIT_OP_ZERO) {
        narrow(&op.zero.map.y, samples);
        op.zero.bytes = sfit_tensor_bytes(&op.zero.map.y);
    } else {
        narrow(&op.recall.map.x, samples);
        narrow(&op.recall.map.x2, samples);
        narrow(&op.recall.map.y, samples);
    }
    return op;
}

/* ---- Costs --------------------------------------------------------------------------------- */

static sfit_status cost_within(void *model, const sfit_op *op, sfit_op_cost *cost,
                               sfit_error *error) {
    const sfit_cpu *cpu = model;
    if (!sfit_is_linear(op->kind)) {
        return sfit_cpu_cost(model, op, cost, error);
    }
    const sfit_product p = sfit_cpu_product(cpu, op);
    const int32_t workers = workers_for(cpu, &p);
    const double rows = (double)p.frames * (sfit_resident_lists(&p) ? SPIKE_SHARE : 1);
    cost->scratch_bytes = workers * sfit_resident_own_floats(&p) * (int64_t)sizeof(float);
    cost->seconds =
        CALL_SECONDS + (WEIGHT_FETCH + rows) * p.in * p.out / (cpu->isa->multiply_adds * workers);
    return SFIT_OK;
}

sfit_status sfit_cpu_scan_cost(sfit_cpu *cpu, const sfit_op *op, sfit_op_cost *cost,
                               sfit_error *error) {
    SFIT_TRY(sfit_scan_cost(op, cost_within, cpu, cost, error));
    const int64_t packed = packed_offset(cpu, op, op->scan.maps);
    const int32_t workers = band_workers(cpu, op);
    const int64_t in_bands =
        workers > 0 ? most_bands(op, workers) * band_bytes(op) + workers * worker_bytes(cpu, op)
                    : 0;
    cost->scratch_bytes = packed + sfit_max(cost->scratch_bytes, in_bands);
    cost->seconds +=
        WEIGHT_PACKING * (double)packed / sizeof(float) / (cpu->isa->multiply_adds * cpu->threads);
    return SFIT_OK;
}

/* ---- Running ------------------------------------------------------------------------------- */

typedef struct scanning {
    sfit_cpu *cpu;
    const sfit_op *scan;
    sfit_op_visitor *others;
    float *packed[SFIT_MOST_FEEDBACKS];
    sfit_resident resident; /* the product at hand */
    bool has_restored;      /* it has done the work of the RESTORE that comes next */
    int32_t bands;
    int64_t band_bytes;
    sfit_range samples; /* of the band at hand; without bands only its start, 0, is used */
    int32_t next_step;  /* of the formula */
    sfit_wanted wanted[SFIT_FORMULA_STATES + 2 * SFIT_FORMULA_INPUTS + 1];
} scanning;

/* The scan with the scratch that its steps may use. */
static sfit_op past_packed(const sfit_cpu *cpu, const sfit_op *scan) {
    const int64_t packed = packed_offset(cpu, scan, scan->scan.maps);
    sfit_op op = *scan;
    op.scratch.data = op.scratch.data ? (char *)op.scratch.data + packed : NULL;
    op.scratch_bytes -= packed;
    return op;
}

static sfit_status prepare_within(void *context, const sfit_op *op, sfit_error *error) {
    const scanning *s = context;
    return sfit_is_linear(op->kind) ? SFIT_OK : s->others(s->cpu, op, error);
}

sfit_status sfit_cpu_scan_prepare(sfit_cpu *cpu, const sfit_op *op, sfit_op_visitor *prepare,
                                  sfit_error *error) {
    const sfit_op steps = past_packed(cpu, op);
    return sfit_scan_prepare(&steps, prepare_within, &(scanning){.cpu = cpu, .others = prepare},
                             error);
}

static void pack_share(void *context, sfit_cpu_part part) {
    const scanning *s = context;
    s->cpu->isa->products->pack_resident(&s->resident, part);
}

static void multiply_share(void *context, sfit_cpu_part part) {
    const scanning *s = context;
    s->cpu->isa->products->resident(&s->resident, part);
}

/* A flat map's input gradient is added straight to the carry, whose states it takes for the
 * channels of one row. */
static void take_product(scanning *s, const sfit_op *op) {
    const sfit_scan_args *scan = &s->scan->scan;
    int32_t map = 0;
    while (scan->feedback[map].weight.data != op->conv.weight.data) {
        map++;
    }
    s->resident = (sfit_resident){sfit_cpu_product(s->cpu, op), s->packed[map], op->scratch.data,
                                  s->wanted, 0};
    s->has_restored = op->kind == SFIT_OP_LINEAR_INPUT_GRADIENT &&
                      !scan->feedback[map].form.with_input && sfit_pixels(&scan->cell.y) == 1;
    if (s->has_restored) {
        const sfit_tensor *carry = &scan->cell.carry;
        sfit_product *p = &s->resident.product;
        p->x.storage = SFIT_F32;
        p->x.channels = carry->steps * carry->channels;
        p->x.data = (float *)carry->data + s->samples.begin * p->x.channels +
                    (int64_t)scan->feedback[map].form.state * carry->channels;
        p->accumulate = true;
    }
}

static void want(scanning *s, const sfit_tensor *t, int64_t step) {
    if (t->data && !sfit_is_packed(t->storage) && t->channels == s->scan->scan.cell.y.channels) {
        const int64_t row = sfit_row_serving(t, (sfit_spot){s->samples.begin, step, 0, 0});
        s->wanted[s->resident.wanted_count++] = (sfit_wanted){
            (const char *)t->data + row * sfit_row_bytes(t), t->steps * sfit_row_bytes(t)};
    }
}

/* What the formula's next step will touch, and no earlier op has brought into the caches. */
static void want_next_step(scanning *s) {
    const sfit_tensor *y = &s->scan->scan.cell.y;
    if (s->next_step < 0 || sfit_pixels(y) > 1) {
        return;
    }
    const sfit_op op = sfit_scan_formula(s->scan, s->next_step);
    const bool forward = op.kind == SFIT_OP_FORMULA;
    const sfit_formula *f = op.cell.formula.code;
    for (int32_t at = 0; at < f->states; at++) {
        want(s, forward ? &op.cell.state_out : &op.cell.state_in, at);
    }
    for (int32_t at = 0; at < f->inputs - (forward ? s->scan->scan.maps : 0); at++) {
        want(s, sfit_formula_input(&op.cell, at), s->next_step);
        want(s, sfit_formula_input_gradient(&op.cell, at), s->next_step);
    }
    want(s, y, s->next_step);
}

static bool is_done_already(const scanning *s, const sfit_op *op) {
    return op->kind == SFIT_OP_RESTORE && s->has_restored;
}

static sfit_status launch_on_all(void *context, const sfit_op *op, sfit_error *error) {
    scanning *s = context;
    if (!sfit_is_linear(op->kind)) {
        s->has_restored &= op->kind == SFIT_OP_RESTORE; /* another map may be a convolution */
        return is_done_already(s, op) ? SFIT_OK : s->others(s->cpu, op, error);
    }
    take_product(s, op);
    sfit_team_run(s->cpu->team, workers_for(s->cpu, &s->resident.product), multiply_share, s);
    return SFIT_OK;
}

static sfit_status launch_in_band(void *context, const sfit_op *whole, sfit_error *error) {
    (void)error;
    scanning *s = context;
    const sfit_cpu_part alone = {0, 1};
    const sfit_op op = narrowed(whole, s->samples);
    if (sfit_is_linear(op.kind)) {
        take_product(s, &op);
        want_next_step(s);
        multiply_share(s, alone);
    } else if (!is_done_already(s, &op)) {
        if (sfit_runs_formula(op.kind)) {
            s->next_step = op.cell.formula.first_step + (op.kind == SFIT_OP_FORMULA ? 1 : -1);
        }
        s->cpu->isa->kernels->run[op.kind](&op, alone); /* one part leaves nothing to join */
    }
    return SFIT_OK;
}

static band *band_at(const scanning *s, int32_t index) {
    return (band *)((char *)s->scan->scratch.data + index * s->band_bytes);
}

/* Takes the free band that is furthest behind, and of equals the first from `first` on. Returns -1
 * if there is none, and then the threads that hold the others will finish them. */
static int32_t take_band(const scanning *s, int32_t first) {
    for (;;) {
        int32_t found = -1;
        int32_t least = s->scan->scan.cell.y.steps;
        for (int32_t i = 0; i < s->bands; i++) {
            const int32_t index = (first + i) % s->bands;
            const int32_t done = atomic_load(&band_at(s, index)->done);
            if (done < least && !atomic_load(&band_at(s, index)->is_taken)) {
                found = index;
                least = done;
            }
        }
        if (found < 0 || !atomic_exchange(&band_at(s, found)->is_taken, true)) {
            return found;
        }
    }
}

/* The products take rows in pairs. Which thread takes which turn changes no bit. */
static void take_turns(void *context, sfit_cpu_part worker) {
    scanning s = *(const scanning *)context;
    sfit_op scan = *s.scan;
    const sfit_tensor *y = &scan.scan.cell.y;
    const int64_t unit = y->samples >= (int64_t)s.bands * BAND_ROWS ? 2 : 1;
    const int64_t turn = s.bands > worker.count ? sfit_ceil_div(y->steps, TURNS) : y->steps;
    scan.scratch.data = (char *)band_at(&s, s.bands) + worker.index * worker_bytes(s.cpu, &scan);
    for (int32_t at = take_band(&s, worker.index); at >= 0; at = take_band(&s, at)) {
        band *b = band_at(&s, at);
        const int32_t done = atomic_load(&b->done);
        const int32_t count = (int32_t)sfit_min(turn, y->steps - done);
        scan.scan.cell.formula.gradients.data = b->sums;
        s.samples = sfit_share(y->samples, unit, (sfit_cpu_part){at, s.bands});
        s.next_step = done;
        /* Only the visitor could fail. */
        (void)sfit_scan_run_some(&scan, done, count, launch_in_band, &s, NULL);
        atomic_store(&b->done, done + count);
        atomic_store(&b->is_taken, false);
    }
}

static void run_in_bands(scanning *s, int32_t workers) {
    double *sums = s->scan->scan.cell.formula.gradients.data;
    const int64_t count = band_sums(s->scan);
    s->band_bytes = band_bytes(s->scan);
    memset(band_at(s, 0), 0, (size_t)(s->bands * s->band_bytes));
    sfit_team_run(s->cpu->team, workers, take_turns, s);
    for (int32_t index = 0; index < s->bands; index++) {
        const double *own = band_at(s, index)->sums;
        for (int64_t at = 0; at < count; at++) {
            sums[at] += own[at];
        }
    }
}

sfit_status sfit_cpu_scan_run(sfit_cpu *cpu, const sfit_op *op, sfit_op_visitor *launch,
                              sfit_error *error) {
    const sfit_op steps = past_packed(cpu, op);
    scanning s = {.cpu = cpu, .scan = &steps, .others = launch};
    for (int32_t map = 0; map < op->scan.maps; map++) {
        const sfit_op product = sfit_scan_product(op, map, 0);
        if (sfit_is_linear(product.kind)) {
            s.packed[map] = (float *)((char *)op->scratch.data + packed_offset(cpu, op, map));
            s.resident = (sfit_resident){.product = sfit_cpu_product(cpu, &product),
                                         .packed = s.packed[map]};
            sfit_team_run(cpu->team, workers_for(cpu, &s.resident.product), pack_share, &s);
        }
    }
    const int32_t workers = band_workers(cpu, op);
    s.bands = bands_of(cpu, op, workers);
    if (s.bands == 0) {
        return sfit_scan_run(&steps, launch_on_all, &s, error);
    }
    run_in_bands(&s, workers);
    return SFIT_OK;
}
