/* cuBLAS is column-major, so it sees x as in x frames, y as out x frames and the weights as
 * in x out. The three passes are then y = w'x, dx = w dy and dw = x dy'. */
#include "device/cuda/linear.h"

#include "device/cuda/results.h"

sfit_status sfit_cuda_linear_open(sfit_cuda_linear *linear, const sfit_cuda_context *context,
                                  sfit_error *error) {
    cublasHandle_t handle = NULL;
    SFIT_CUBLAS(context->api, cublasCreate_v2, &handle);
    *linear = (sfit_cuda_linear){context, handle};
    SFIT_CUBLAS(context->api, cublasSetStream_v2, handle, context->stream);
    /* A 16-bit result would otherwise let cuBLAS add its partial sums in 16 bits. */
    SFIT_CUBLAS(context->api, cublasSetMathMode, handle,
                CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    return SFIT_OK;
}

void sfit_cuda_linear_close(sfit_cuda_linear *linear) {
    if (linear->handle) {
        (void)linear->context->api->cublasDestroy_v2(linear->handle);
    }
}

typedef struct matrix {
    void *data;
    cudaDataType type;
    int rows, columns, pitch;
    bool transposed;
} matrix;

static cudaDataType data_type(sfit_storage storage) {
    if (storage == SFIT_F32) {
        return CUDA_R_32F;
    }
    return storage == SFIT_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

/* Some of a slab's channels, as rows. */
static matrix matrix_of(const sfit_cuda_slab *slab, int64_t first_channel, int32_t channels) {
    const sfit_tensor *seen = &slab->seen;
    const int64_t element_bytes = sfit_row_bytes(seen) / seen->channels;
    return (matrix){(char *)seen->data + first_channel * element_bytes,
                    data_type(seen->storage),
                    channels,
                    seen->samples,
                    seen->channels,
                    false};
}

static matrix whole_matrix(const sfit_cuda_slab *slab) {
    return matrix_of(slab, 0, slab->own.channels);
}

static matrix transpose(matrix m) {
    return (matrix){m.data, m.type, m.columns, m.rows, m.pitch, true};
}

static cublasComputeType_t compute_type(const sfit_cuda_context *context) {
    if (context->real == SFIT_F32) {
        return context->tensor_cores ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    }
    return context->switches->tensor_cores ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_PEDANTIC;
}

/* c = a b or, with `accumulate`, c += a b. */
static sfit_status multiply(const sfit_cuda_linear *linear, matrix a, matrix b, matrix c,
                            bool accumulate, sfit_error *error) {
    const float alpha = 1.0F;
    const float beta = accumulate ? 1.0F : 0.0F;
    SFIT_CUBLAS(linear->context->api, cublasGemmEx, linear->handle,
                a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                c.rows, c.columns, a.columns, &alpha, a.data, a.type, a.pitch, b.data, b.type,
                b.pitch, &beta, c.data, c.type, c.pitch, compute_type(linear->context),
                CUBLAS_GEMM_DEFAULT);
    return SFIT_OK;
}

/* The forward pass or the input's gradient, for one slab of frames. */
static sfit_status apply_weights(const sfit_cuda_linear *linear, const sfit_op *op,
                                 const sfit_cuda_copy *weight_copy, const sfit_cuda_slab *x,
                                 const sfit_cuda_slab *y, sfit_error *error) {
    const sfit_cuda_context *context = linear->context;
    const bool forward = op->kind == SFIT_OP_LINEAR;
    const int64_t outputs = op->conv.weight.samples;
    const sfit_cuda_slab *result = forward ? y : x;
    const bool adds = op->accumulate && !result->copied;
    if (forward) {
        SFIT_TRY(sfit_cuda_slab_fetch(context, x, error));
    }
    /* y is delivered whole, so a tile of rows has to carry the other tiles' results through. */
    if (!forward || outputs < op->conv.y.channels) {
        SFIT_TRY(sfit_cuda_slab_fetch(context, y, error));
    }
    for (int64_t first = 0; first < outputs; first += weight_copy->tensor.samples) {
        const int32_t rows = (int32_t)sfit_min(outputs - first, weight_copy->tensor.samples);
        const sfit_cuda_slab weight =
            sfit_cuda_slab_of(op, &op->conv.weight, weight_copy, first, rows);
        const matrix w = whole_matrix(&weight);
        const matrix y_part = matrix_of(y, op->at.first_row + first, rows);
        SFIT_TRY(sfit_cuda_slab_fetch(context, &weight, error));
        SFIT_TRY(forward ? multiply(linear, transpose(w), whole_matrix(x), y_part, adds, error)
                         : multiply(linear, w, y_part, whole_matrix(x), adds || first > 0, error));
    }
    return sfit_cuda_slab_deliver(context, result, forward ? op : NULL, op->accumulate, error);
}

static sfit_status add_weight_gradient(const sfit_cuda_linear *linear, const sfit_op *op,
                                       const sfit_cuda_slab *x, const sfit_cuda_slab *y,
                                       bool accumulate, sfit_error *error) {
    const sfit_tensor *tile = &op->conv.weight;
    const matrix gradient = {tile->data,    CUDA_R_32F,     tile->channels,
                             tile->samples, tile->channels, false};
    SFIT_TRY(sfit_cuda_slab_fetch(linear->context, x, error));
    SFIT_TRY(sfit_cuda_slab_fetch(linear->context, y, error));
    return multiply(linear, whole_matrix(x),
                    transpose(matrix_of(y, op->at.first_row, tile->samples)), gradient, accumulate,
                    error);
}

sfit_status sfit_cuda_linear_launch(const sfit_cuda_linear *linear, const sfit_op *op,
                                    sfit_error *error) {
    const sfit_cuda_context *context = linear->context;
    const bool for_weights = op->kind == SFIT_OP_LINEAR_WEIGHT_GRADIENT;
    const int64_t frames = sfit_frames(&op->conv.y);
    sfit_cuda_copies copies;
    SFIT_TRY(sfit_cuda_place_copies(context, op, &copies, error));
    SFIT_CUBLAS(context->api, cublasSetWorkspace_v2, linear->handle,
                sfit_cuda_workspace(op, &copies), (size_t)copies.workspace_bytes);
    for (int64_t first = 0; first < frames; first += copies.most_frames) {
        const int64_t count = sfit_min(frames - first, copies.most_frames);
        const sfit_cuda_slab x = sfit_cuda_slab_of(op, &op->conv.x, &copies.x, first, count);
        const sfit_cuda_slab y = sfit_cuda_slab_of(op, &op->conv.y, &copies.y, first, count);
        SFIT_TRY(for_weights
                     ? add_weight_gradient(linear, op, &x, &y, op->accumulate || first > 0, error)
                     : apply_weights(linear, op, &copies.weight, &x, &y, error));
    }
    return for_weights ? sfit_cuda_sum_bias(context, op, &copies, error) : SFIT_OK;
}
