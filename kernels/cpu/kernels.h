/* The CPU's kernels: every op but convolutions and matrix products, which are in products/.
 *
 * An op is cut into parts that may run at the same time. What a part does depends only on its
 * index and their count, never on a thread, so results do not depend on scheduling. */
#ifndef SFIT_KERNELS_CPU_KERNELS_H
#define SFIT_KERNELS_CPU_KERNELS_H

#include "kernels/op.h"

typedef struct sfit_cpu_part {
    int32_t index, count;
} sfit_cpu_part;

/* A tensor and its fp32 image in a library's layout: [frames][channels / block][pixels][block],
 * where a block is 1 (PyTorch's layout) or `channels` (ours). */
typedef struct sfit_float_copy {
    sfit_tensor tensor;
    float *image;
    int32_t block;
    bool accumulate; /* for from_floats */
} sfit_float_copy;

typedef struct sfit_cpu_kernels {
    void (*run[SFIT_OP_KINDS])(const sfit_op *op, sfit_cpu_part part);
    /* For ops that reduce: once every part has run, adds up what they left in the scratch. */
    void (*join[SFIT_OP_KINDS])(const sfit_op *op, int32_t parts);
    void (*to_floats)(const sfit_float_copy *copy, sfit_cpu_part part);   /* tensor to image */
    void (*from_floats)(const sfit_float_copy *copy, sfit_cpu_part part); /* image to tensor */
} sfit_cpu_kernels;

/* One source, compiled for each instruction set. The last two exist on x86-64 only. */
extern const sfit_cpu_kernels sfit_portable_kernels;
extern const sfit_cpu_kernels sfit_avx2_kernels;
extern const sfit_cpu_kernels sfit_avx512_kernels;

/* The elements that an op visits. */
int64_t sfit_cpu_work(const sfit_op *op);

/* Into how many parts it pays to cut that much work. */
int32_t sfit_cpu_parts(int64_t work, int32_t threads);

/* Enough for these extents and parts, and for all smaller ones. */
int64_t sfit_cpu_scratch_bytes(const sfit_op *op, int32_t parts);

#endif
