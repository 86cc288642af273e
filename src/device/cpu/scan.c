#include "device/cpu/scan.h"

#include "base/error.h"
#include "device/cpu/products.h"
#include "kernels/cpu/products/resident.h"

enum {
    SCRATCH_ALIGNMENT = 256,
    WORKER_MULTIPLY_ADDS = 1 << 17 /* the threads are awake already */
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
    cost->scratch_bytes += packed;
    cost->seconds +=
        WEIGHT_PACKING * (double)packed / sizeof(float) / (cpu->isa->multiply_adds * cpu->threads);
    return SFIT_OK;
}

typedef struct scanning {
    sfit_cpu *cpu;
    const sfit_op *scan;
    sfit_op_visitor *others;
    float *packed[SFIT_MOST_FEEDBACKS];
    sfit_resident resident; /* the product at hand */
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

static sfit_status launch_within(void *context, const sfit_op *op, sfit_error *error) {
    scanning *s = context;
    if (!sfit_is_linear(op->kind)) {
        return s->others(s->cpu, op, error);
    }
    int32_t map = 0;
    while (s->scan->scan.feedback[map].weight.data != op->conv.weight.data) {
        map++;
    }
    s->resident = (sfit_resident){sfit_cpu_product(s->cpu, op), s->packed[map], op->scratch.data};
    sfit_team_run(s->cpu->team, workers_for(s->cpu, &s->resident.product), multiply_share, s);
    return SFIT_OK;
}

sfit_status sfit_cpu_scan_run(sfit_cpu *cpu, const sfit_op *op, sfit_op_visitor *launch,
                              sfit_error *error) {
    scanning s = {.cpu = cpu, .scan = op, .others = launch};
    for (int32_t map = 0; map < op->scan.maps; map++) {
        const sfit_op product = sfit_scan_product(op, map, 0);
        if (sfit_is_linear(product.kind)) {
            s.packed[map] = (float *)((char *)op->scratch.data + packed_offset(cpu, op, map));
            s.resident = (sfit_resident){sfit_cpu_product(cpu, &product), s.packed[map], NULL};
            sfit_team_run(cpu->team, workers_for(cpu, &s.resident.product), pack_share, &s);
        }
    }
    const sfit_op steps = past_packed(cpu, op);
    return sfit_scan_run(&steps, launch_within, &s, error);
}
