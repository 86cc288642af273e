/* The input gradients of convolutions over a few channels, through oneDNN, a slab of frames on
 * each thread at a time.
 *
 * A slab has a power of two of frames, its level, so a few primitives made in advance serve every
 * number of samples and steps. Operands are copied to the scratch when they are bf16 or are added
 * to.
 *
 * Every primitive is for one thread. One that was made for an OpenMP team leaves out the shares of
 * threads that OpenMP does not grant, as under OMP_THREAD_LIMIT or in a parallel region. */
#ifndef SFIT_DEVICE_CPU_CONV_H
#define SFIT_DEVICE_CPU_CONV_H

#include "device/cpu/cpu.h"
#include "device/cpu/onednn.h"

#define SFIT_CONV_LEVELS 7

typedef enum sfit_conv_operand {
    SFIT_CONV_X,
    SFIT_CONV_Y,
    SFIT_CONV_WEIGHT, /* in oneDNN's layout */
    SFIT_CONV_SCRATCHPAD,
    SFIT_CONV_OPERANDS
} sfit_conv_operand;

typedef struct sfit_conv_level {
    bool described;
    int64_t bytes[SFIT_CONV_OPERANDS]; /* as oneDNN takes them */
    /* The rest is made when an op is prepared. */
    dnnl_primitive_t primitive;
    dnnl_primitive_t reorder; /* of the weights, from our layout */
    dnnl_memory_t plain_weight;
    sfit_dnnl_layout_view layouts[SFIT_CONV_OPERANDS]; /* the primitive's */
    bool prepared;
} sfit_conv_level;

/* Everything that tells one convolution from another. It has no padding. */
typedef struct sfit_conv_key {
    int32_t gaps[2];
    int32_t channels[2], height[2], width[2]; /* of x and y */
    sfit_window window;
} sfit_conv_key;

typedef struct sfit_conv_plan {
    sfit_conv_key key;
    int32_t top; /* the level of the largest slab */
    sfit_conv_level levels[SFIT_CONV_LEVELS];
    struct sfit_conv_plan *next;
} sfit_conv_plan;

/* NULL if the op was never costed or prepared. */
sfit_conv_plan *sfit_conv_find(const sfit_cpu *cpu, const sfit_op *op);

/* The threads that share an op's frames. */
int32_t sfit_conv_parts(const sfit_cpu *cpu, const sfit_op *op);

/* The level of a thread's next slab when it has `frames` left. */
int32_t sfit_conv_level_for(const sfit_conv_plan *plan, int64_t frames);

/* Where one part's operands lie in the scratch; -1 for those used where they are. Weights come
 * first, and all parts read the same. Returns where they end. */
int64_t sfit_conv_place(const sfit_op *op, const sfit_conv_level *level, bool accumulate,
                        int32_t part, int64_t offsets[SFIT_CONV_OPERANDS]);

/* oneDNN is asked about each level only once. */
sfit_status sfit_conv_scratch_bytes(sfit_cpu *cpu, const sfit_op *op, int64_t *bytes,
                                    sfit_error *error);
sfit_status sfit_conv_prepare(sfit_cpu *cpu, const sfit_op *op, sfit_error *error);
void sfit_conv_destroy_all(sfit_cpu *cpu);

sfit_status sfit_conv_run(const sfit_cpu *cpu, const sfit_op *op, sfit_error *error);

/* The argument of the primitive that an operand is. */
int sfit_conv_argument(sfit_conv_operand operand);

#endif
