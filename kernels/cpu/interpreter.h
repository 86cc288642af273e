/* Runs a formula's code on a tile of neurons, an instruction at a time. Choosing the instruction
 * then costs little beside its few dozen vectors, and the tile stays in the first-level cache. */
#ifndef SFIT_KERNELS_CPU_INTERPRETER_H
#define SFIT_KERNELS_CPU_INTERPRETER_H

#include "kernels/cpu/variant.h"

#define SFIT_PLANE_CHUNK 64

/* A register, which is read a chunk of floats at a time. It may lie within a tensor. */
typedef struct sfit_plane {
    float *at;
    int64_t advance; /* from chunk to chunk: a chunk, or 0 if one stands for them all */
} sfit_plane;

/* There is a plane for each register. `floats` is rounded up to whole chunks. */
void VARIANT(interpret)(const sfit_instruction *instructions, sfit_code code,
                        const sfit_plane *planes, int64_t floats);

#endif
