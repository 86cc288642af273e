/* What is compiled once for each instruction set. The sources hold plain loops and no intrinsics,
 * so the variants differ only in the vectors that the compiler picks. */
#ifndef SFIT_KERNELS_CPU_VARIANT_H
#define SFIT_KERNELS_CPU_VARIANT_H

#include "kernels/cpu/split.h"

#ifndef SFIT_ISA
#define SFIT_ISA portable
#endif

/* VARIANT(cell) is sfit_avx2_cell in the AVX2 build. */
#define SFIT_PASTE_NAME(isa, name) sfit_##isa##_##name
#define SFIT_EXPAND_NAME(isa, name) SFIT_PASTE_NAME(isa, name)
#define VARIANT(name) SFIT_EXPAND_NAME(SFIT_ISA, name)

/* Before a loop whose iterations are independent. */
#define SIMD _Pragma("omp simd")

/* For a loop that takes constant arguments, and needs a copy for each to vectorise. Without
 * optimisation, or with a sanitizer's checks in them, the copies would take minutes to compile. */
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define SPECIALIZED static inline __attribute__((always_inline))
#else
#define SPECIALIZED static inline
#endif

typedef void sfit_kernel(const sfit_op *op, sfit_cpu_part part);
typedef void sfit_join(const sfit_op *op, int32_t parts);

sfit_kernel VARIANT(zero), VARIANT(import), VARIANT(export), VARIANT(map), VARIANT(reshape);
sfit_kernel VARIANT(mask), VARIANT(bias_gradient), VARIANT(rate), VARIANT(upsample);
sfit_kernel VARIANT(pool), VARIANT(pool_backward);
sfit_kernel VARIANT(place), VARIANT(permute), VARIANT(reduce), VARIANT(reduce_backward);
sfit_kernel VARIANT(matmul);
sfit_kernel VARIANT(norm_sums), VARIANT(norm_channels);
sfit_kernel VARIANT(recall), VARIANT(restore), VARIANT(clear_diagonal);
sfit_kernel VARIANT(frame_norm), VARIANT(mix);
sfit_kernel VARIANT(cell);
sfit_kernel VARIANT(formula), VARIANT(formula_logic), VARIANT(formula_table);
sfit_kernel VARIANT(formula_gradients), VARIANT(formula_gather);
sfit_kernel VARIANT(loss_gather), VARIANT(loss), VARIANT(loss_backward);
sfit_kernel VARIANT(penalty), VARIANT(activity);
sfit_kernel VARIANT(squares), VARIANT(control), VARIANT(update);
sfit_join VARIANT(join_bias_gradient), VARIANT(join_loss), VARIANT(join_squares);
sfit_join VARIANT(join_frame_norm), VARIANT(join_mix);
void VARIANT(to_floats)(const sfit_float_copy *copy, sfit_cpu_part part);
void VARIANT(from_floats)(const sfit_float_copy *copy, sfit_cpu_part part);

#endif
