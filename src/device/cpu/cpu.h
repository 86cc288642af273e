/* What the CPU's cost model and runtime both hold: an instruction set, threads and oneDNN. */
#ifndef SFIT_DEVICE_CPU_CPU_H
#define SFIT_DEVICE_CPU_CPU_H

#include "device/backend.h"
#include "device/cpu/team.h"
#include "kernels/cpu/products/products.h"

#include <oneapi/dnnl/dnnl.h>

typedef struct sfit_cpu_isa {
    const char *name;
    const sfit_cpu_kernels *kernels;
    const sfit_product_kernels *products;
    /* For the cost model: what one core is taken to do in a second. */
    double multiply_adds, elements;
} sfit_cpu_isa;

/* The widest that the processor has and SPIKEFIT_ISA allows. */
sfit_status sfit_cpu_choose_isa(const sfit_cpu_isa **isa, sfit_error *error);

bool sfit_cpu_has_bf16(const sfit_cpu_isa *isa);

#define SFIT_CONV_BUCKETS 509

typedef struct sfit_cpu {
    const sfit_hooks *hooks;
    const sfit_cpu_isa *isa;
    int32_t threads;
    bool bf16_pairs; /* as in sfit_product */
    sfit_team *team; /* NULL in a cost model */
    dnnl_engine_t engine;
    struct sfit_conv_plan *convs[SFIT_CONV_BUCKETS]; /* a hash table, chained */
    void *mapping;                                   /* holds the arena */
    size_t mapping_bytes, arena_bytes;
} sfit_cpu;

/* Runs a kernel on as many threads as pay. */
void sfit_cpu_run(const sfit_cpu *cpu, const sfit_op *op);

/* oneDNN's convolutions work on slabs of frames, of about this many bytes on all threads together.
 */
#define SFIT_SLAB_BYTES (INT64_C(16) << 20)

static inline sfit_tensor sfit_slab_of(const sfit_tensor *t, int64_t first, int64_t frames) {
    sfit_tensor slab = *t;
    slab.data = (char *)t->data + first * sfit_frame_bytes(t);
    slab.samples = 1;
    slab.steps = (int32_t)frames;
    return slab;
}

static inline bool sfit_is_conv(sfit_op_kind kind) {
    return kind >= SFIT_OP_CONV && kind <= SFIT_OP_CONV_WEIGHT_GRADIENT;
}

static inline bool sfit_is_linear(sfit_op_kind kind) {
    return kind >= SFIT_OP_LINEAR && kind <= SFIT_OP_LINEAR_WEIGHT_GRADIENT;
}

double sfit_cpu_bandwidth(int32_t threads); /* for the cost model, in bytes a second */
sfit_status sfit_cpu_cost(void *model, const sfit_op *op, sfit_op_cost *cost, sfit_error *error);

#endif
