/* Choosing among spikefit's own methods for a convolution or linear layer, and running them. */
#ifndef SFIT_DEVICE_CPU_PRODUCTS_H
#define SFIT_DEVICE_CPU_PRODUCTS_H

#include "device/cpu/cpu.h"

/* Whether the op is a product that these methods serve. The other convolutions are oneDNN's. */
bool sfit_cpu_is_own_product(const sfit_op *op);
sfit_product sfit_cpu_product(const sfit_cpu *cpu, const sfit_op *op);

/* The time for one core, when a frame of x has that many bits set. */
typedef struct sfit_product_time {
    double call, frame, set_bit;
} sfit_product_time;

sfit_product_time sfit_method_time(const sfit_cpu *cpu, sfit_method method, const sfit_product *p);

/* These two depend on the layer alone, not on the frames at hand or the threads. */
typedef struct sfit_method_choice {
    sfit_method dense, sparse;
    double break_even; /* spikes win in a frame with fewer set bits than this, which may be 0 */
} sfit_method_choice;

sfit_method_choice sfit_choose_method(const sfit_cpu *cpu, const sfit_product *p);

int64_t sfit_method_scratch_bytes(const sfit_cpu *cpu, sfit_method method, const sfit_product *p);
void sfit_method_run(const sfit_cpu *cpu, sfit_method method, const sfit_product *p, void *scratch);

/* With the method chosen by the data, which is noted at the start of the scratch. */
int64_t sfit_frame_list_bytes(const sfit_product *p);
sfit_op_cost sfit_product_cost(const sfit_cpu *cpu, const sfit_op *op);
void sfit_product_run(const sfit_cpu *cpu, const sfit_op *op);

#endif
