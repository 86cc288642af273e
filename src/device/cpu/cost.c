/* What an op costs on the CPU: a roofline from constants, so that plans are reproducible. A call
 * pays for itself and for its weights whatever its size, so a smaller tile never looks cheaper. */
#include "device/cpu/conv.h"
#include "device/cpu/products.h"
#include "device/cpu/scan.h"
#include "device/op_traits.h"

#include <math.h>

static const double CALL_SECONDS = 3e-6;
static const double LIBRARY_CALL_SECONDS = 20e-6;
static const double CORE_BYTES_PER_SECOND = 8e9;
static const double MOST_BYTES_PER_SECOND = 100e9;
static const double WEIGHT_PASSES = 2.0; /* to reorder or pack them */

/* An element's arithmetic, in units of the lightest op's. */
static double effort(sfit_op_kind kind) {
    switch (kind) {
    case SFIT_OP_CELL:
    case SFIT_OP_RESHAPE:
    case SFIT_OP_UPDATE:
        return 1.5;
    case SFIT_OP_CELL_SUMS:
    case SFIT_OP_CELL_BACKWARD:
    case SFIT_OP_DROPOUT:
    case SFIT_OP_ENCODE:
    case SFIT_OP_UPSAMPLE:
    case SFIT_OP_UPSAMPLE_BACKWARD:
        return 3.0;
    case SFIT_OP_NORM_STATISTICS:
    case SFIT_OP_LOSS_GATHER:
    case SFIT_OP_LOSS:
    case SFIT_OP_LOSS_BACKWARD:
        return 30.0;
    default:
        return 1.0;
    }
}

double sfit_cpu_bandwidth(int32_t threads) {
    return fmin(CORE_BYTES_PER_SECOND * threads, MOST_BYTES_PER_SECOND);
}

static double library_seconds(const sfit_cpu *cpu, const sfit_op *op) {
    const double traffic =
        sfit_op_bytes_moved(op) + WEIGHT_PASSES * (double)sfit_tensor_bytes(&op->conv.weight);
    const int32_t parts = sfit_conv_parts(cpu, op);
    return LIBRARY_CALL_SECONDS + traffic / sfit_cpu_bandwidth(parts) +
           sfit_op_multiply_adds(op) / (cpu->isa->multiply_adds * parts);
}

sfit_status sfit_cpu_cost(void *model, const sfit_op *op, sfit_op_cost *cost, sfit_error *error) {
    sfit_cpu *cpu = model;
    if (sfit_is_scan(op->kind)) {
        return sfit_cpu_scan_cost(cpu, op, cost, error);
    }
    if (sfit_cpu_is_own_product(op)) {
        *cost = sfit_product_cost(cpu, op);
        return SFIT_OK;
    }
    if (sfit_is_conv(op->kind)) {
        cost->seconds = library_seconds(cpu, op);
        return sfit_conv_scratch_bytes(cpu, op, &cost->scratch_bytes, error);
    }
    const int64_t work = sfit_cpu_work(op);
    const int32_t parts = sfit_cpu_parts(work, cpu->threads);
    cost->scratch_bytes = sfit_cpu_scratch_bytes(op, parts);
    cost->seconds =
        CALL_SECONDS + fmax(effort(op->kind) * (double)work / (cpu->isa->elements * parts),
                            sfit_op_bytes_moved(op) / sfit_cpu_bandwidth(parts));
    return SFIT_OK;
}
