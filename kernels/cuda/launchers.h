/* The CUDA kernels, as the host code sees them. Each function queues work on the stream and
 * returns; scratch is as geometry.h sizes it. */
#ifndef SFIT_KERNELS_CUDA_LAUNCHERS_H
#define SFIT_KERNELS_CUDA_LAUNCHERS_H

#include "kernels/op.h"

#include <driver_types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef cudaError_t sfit_cuda_launcher(const sfit_op *op, cudaStream_t stream);

sfit_cuda_launcher sfit_cuda_import;
sfit_cuda_launcher sfit_cuda_reorder; /* EXPORT and RESHAPE */
sfit_cuda_launcher sfit_cuda_combine; /* COPY, REPEAT, SUM_TIME and ADD */
sfit_cuda_launcher sfit_cuda_dropout;
sfit_cuda_launcher sfit_cuda_encode;
sfit_cuda_launcher sfit_cuda_mask;
sfit_cuda_launcher sfit_cuda_activate; /* and its backward */
sfit_cuda_launcher sfit_cuda_add_bias;
sfit_cuda_launcher sfit_cuda_sum_rows; /* BIAS_GRADIENT */
sfit_cuda_launcher sfit_cuda_rate;
sfit_cuda_launcher sfit_cuda_frame_norm; /* and its backward */
sfit_cuda_launcher sfit_cuda_mix;        /* likewise */
sfit_cuda_launcher sfit_cuda_upsample;
sfit_cuda_launcher sfit_cuda_upsample_backward;
sfit_cuda_launcher sfit_cuda_pool;
sfit_cuda_launcher sfit_cuda_pool_backward;
sfit_cuda_launcher sfit_cuda_place;
sfit_cuda_launcher sfit_cuda_permute;
sfit_cuda_launcher sfit_cuda_reduce;
sfit_cuda_launcher sfit_cuda_reduce_backward;
sfit_cuda_launcher sfit_cuda_matmul;
sfit_cuda_launcher sfit_cuda_norm_sums;
sfit_cuda_launcher sfit_cuda_norm_channels; /* NORM_STATISTICS and NORM_GRADIENTS */
sfit_cuda_launcher sfit_cuda_cell;
sfit_cuda_launcher sfit_cuda_cell_sums;
sfit_cuda_launcher sfit_cuda_cell_backward;
/* For diagnosis: any of those three without the fast kernels, and the last two. Spikes and states
 * keep their bits, and gradients differ by rounding. */
sfit_cuda_launcher sfit_cuda_general_cell;
sfit_cuda_launcher sfit_cuda_general_cell_backward;
sfit_cuda_launcher sfit_cuda_formula;          /* and its SUMS and BACKWARD */
sfit_cuda_launcher sfit_cuda_formula_backward; /* which that calls for those two, */
sfit_cuda_launcher sfit_cuda_formula_logic;    /* and this where it can */
sfit_cuda_launcher sfit_cuda_formula_table;
sfit_cuda_launcher sfit_cuda_formula_gradients;
sfit_cuda_launcher sfit_cuda_formula_gather;
sfit_cuda_launcher sfit_cuda_recall; /* and RESTORE */
sfit_cuda_launcher sfit_cuda_clear_diagonal;
sfit_cuda_launcher sfit_cuda_loss_gather;
sfit_cuda_launcher sfit_cuda_loss;
sfit_cuda_launcher sfit_cuda_loss_backward;
sfit_cuda_launcher sfit_cuda_penalty;
sfit_cuda_launcher sfit_cuda_activity;
sfit_cuda_launcher sfit_cuda_squares;
sfit_cuda_launcher sfit_cuda_control;
sfit_cuda_launcher sfit_cuda_update;

/* For `count` channels from `first` on. */
typedef struct sfit_cuda_bias {
    const float *values;
    int32_t first, count;
} sfit_cuda_bias;

/* Row by row, to = from + bias or, with `accumulate`, += that. Rows and channels that `from`
 * lacks count as zeros, and those that `to` lacks are dropped. `bias` may be NULL, and `to` may
 * be `from` itself. */
cudaError_t sfit_cuda_convert(const sfit_tensor *from, const sfit_tensor *to,
                              const sfit_cuda_bias *bias, bool accumulate, cudaStream_t stream);

/* The bias's part of a weight gradient op. `scratch` has sfit_cuda_column_scratch(y, 1) bytes. */
cudaError_t sfit_cuda_bias_gradient(const sfit_op *op, void *scratch, cudaStream_t stream);

/* Launches a kernel that does nothing, which fails if the build has no code for the card. */
cudaError_t sfit_cuda_probe(cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
