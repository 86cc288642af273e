/* Where a convolution or a linear op keeps, in its scratch, the copies that cuDNN and cuBLAS need.
 *
 * The libraries are only ever given rows that are whole 16-byte vectors in the plan's precision,
 * which is what tensor cores want, and which keeps a tile's address from choosing the kernel.
 * Anything else (spikes, odd channel counts, fp32 weights in a 16-bit plan) goes through a padded
 * copy, a slab of frames at a time. The exception is a convolution in groups, whose copies are
 * aligned and not padded. An op that copies no frames is one slab, up to cuDNN's 2^31 elements. */
#ifndef SFIT_DEVICE_CUDA_COPIES_H
#define SFIT_DEVICE_CUDA_COPIES_H

#include "kernels/op.h"
#include "spikefit.h"

#define SFIT_CUDA_MOST_ELEMENTS INT32_MAX /* cuDNN's limit for a tensor */

typedef struct sfit_cuda_copy {
    bool needed;        /* if not, the library uses the operand where it lies */
    int64_t offset;     /* in the scratch */
    sfit_tensor tensor; /* one slab as the library sees it, without data; steps is 1 */
} sfit_cuda_copy;

typedef struct sfit_cuda_copies {
    sfit_cuda_copy x, y, weight;
    int64_t most_frames; /* in one slab, however many the op has */
    int64_t workspace_offset, workspace_bytes;
    int64_t bytes;
} sfit_cuda_copies;

sfit_storage sfit_cuda_real_storage(sfit_precision precision);

bool sfit_cuda_is_convolution(sfit_op_kind kind);
bool sfit_cuda_is_linear(sfit_op_kind kind);
bool sfit_cuda_is_weight_gradient(sfit_op_kind kind);
/* Of either: 0 for the forward pass, 1 for the input's gradient and 2 for the weights'. */
int sfit_cuda_pass(sfit_op_kind kind);

/* No size in it grows when the op's extents shrink. */
sfit_cuda_copies sfit_cuda_copies_for(const sfit_op *op, sfit_storage real);

#endif
