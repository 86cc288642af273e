#include "device/cuda/copies.h"

#include "kernels/cuda/geometry.h"

#define MIB (INT64_C(1) << 20)

/* The copies of a slab's input and output together: enough work to fill any card. */
#define SLAB_BYTES (128 * MIB)
#define MOST_ELEMENTS (SFIT_CUDA_MOST_ELEMENTS)
#define WEIGHT_SLAB_BYTES (32 * MIB)
#define LEAST_WORKSPACE (4 * MIB)
#define CUDNN_WORKSPACE (192 * MIB)
#define CUBLAS_WORKSPACE (32 * MIB)

sfit_storage sfit_cuda_real_storage(sfit_precision precision) {
    if (precision == SFIT_PRECISION_FP32) {
        return SFIT_F32;
    }
    return precision == SFIT_PRECISION_FP16 ? SFIT_F16 : SFIT_BF16;
}

bool sfit_cuda_is_convolution(sfit_op_kind kind) {
    return kind == SFIT_OP_CONV || kind == SFIT_OP_CONV_INPUT_GRADIENT ||
           kind == SFIT_OP_CONV_WEIGHT_GRADIENT;
}

bool sfit_cuda_is_linear(sfit_op_kind kind) {
    return kind == SFIT_OP_LINEAR || kind == SFIT_OP_LINEAR_INPUT_GRADIENT ||
           kind == SFIT_OP_LINEAR_WEIGHT_GRADIENT;
}

bool sfit_cuda_is_weight_gradient(sfit_op_kind kind) {
    return kind == SFIT_OP_CONV_WEIGHT_GRADIENT || kind == SFIT_OP_LINEAR_WEIGHT_GRADIENT;
}

int sfit_cuda_pass(sfit_op_kind kind) {
    return (int)kind - (sfit_cuda_is_linear(kind) ? SFIT_OP_LINEAR : SFIT_OP_CONV);
}

static sfit_cuda_copy padded_copy(const sfit_tensor *operand, sfit_storage real) {
    const int32_t vector = sfit_cuda_vector_channels(real);
    const int32_t channels = (int32_t)(sfit_ceil_div(operand->channels, vector) * vector);
    return (sfit_cuda_copy){
        .needed = operand->storage != real || operand->channels != channels,
        .tensor = {NULL, real, 1.0F, operand->samples, 1, operand->height, operand->width,
                   channels},
    };
}

/* cuBLAS reads fp32 weights, and writes every weight gradient, where they lie. If a bias or
 * several slabs of weights add up to its result, it leaves that in fp32 for the one rounding. */
static void copies_for_linear(sfit_cuda_copies *copies, const sfit_op *op, sfit_storage real) {
    const bool forward = op->kind == SFIT_OP_LINEAR;
    if (op->kind == SFIT_OP_LINEAR_WEIGHT_GRADIENT || real == SFIT_F32) {
        copies->weight.needed = false;
        return;
    }
    sfit_cuda_copy *result = forward ? &copies->y : &copies->x;
    if (result->needed || copies->weight.needed || (forward && op->conv.bias.channels)) {
        result->needed = true;
        result->tensor.storage = SFIT_F32;
    }
    if (copies->weight.needed) {
        sfit_tensor *weight = &copies->weight.tensor;
        const int64_t rows = sfit_max(WEIGHT_SLAB_BYTES / sfit_row_bytes(weight) / 8, 1) * 8;
        weight->samples = (int32_t)sfit_min(weight->samples, rows);
    }
}

/* Padding would move the borders between groups, so their odd rows are copied only to align them.
 */
static void copies_for_convolution(sfit_cuda_copies *copies, const sfit_conv_args *conv) {
    if (sfit_conv_groups(conv) > 1) {
        copies->x.tensor.channels = conv->x.channels;
        copies->y.tensor.channels = conv->y.channels;
        copies->weight.tensor.channels = conv->weight.channels;
    }
    copies->weight.needed |= copies->weight.tensor.samples != copies->y.tensor.channels;
    copies->weight.tensor.samples = copies->y.tensor.channels;
}

static int64_t copied_frame_bytes(const sfit_cuda_copy *copy) {
    return copy->needed ? sfit_frame_bytes(&copy->tensor) : 0;
}

static int64_t frame_elements(const sfit_cuda_copy *copy) {
    return sfit_pixels(&copy->tensor) * copy->tensor.channels;
}

static int64_t most_frames(const sfit_cuda_copies *copies) {
    const int64_t copied = copied_frame_bytes(&copies->x) + copied_frame_bytes(&copies->y);
    const int64_t most =
        MOST_ELEMENTS / sfit_max(frame_elements(&copies->x), frame_elements(&copies->y));
    return sfit_max(copied ? sfit_min(SLAB_BYTES / copied, most) : most, 1);
}

/* Room for Winograd's transforms up to a cap, and always for a reordered copy of the weights and of
 * enough frames to fill the card. A call whose algorithm wants more is split. */
static int64_t cudnn_workspace(const sfit_cuda_copies *copies) {
    const int64_t frame_bytes =
        sfit_frame_bytes(&copies->x.tensor) + sfit_frame_bytes(&copies->y.tensor);
    const int64_t slab_bytes =
        frame_bytes * sfit_min(copies->x.tensor.samples, sfit_max(SLAB_BYTES / frame_bytes, 1));
    const int64_t weight_bytes = sfit_elements(&copies->weight.tensor) * (int64_t)sizeof(float);
    const int64_t wanted = sfit_min(slab_bytes * 5 / 2 + 8 * weight_bytes, CUDNN_WORKSPACE);
    return LEAST_WORKSPACE + sfit_max(wanted, slab_bytes + weight_bytes);
}

static int64_t place(sfit_cuda_copy *copy, int64_t offset) {
    copy->offset = offset;
    return copy->needed ? offset + sfit_cuda_align(sfit_tensor_bytes(&copy->tensor)) : offset;
}

sfit_cuda_copies sfit_cuda_copies_for(const sfit_op *op, sfit_storage real) {
    const sfit_conv_args *conv = &op->conv;
    const bool linear = sfit_cuda_is_linear(op->kind);
    sfit_cuda_copies copies = {
        .x = padded_copy(&conv->x, real),
        .y = padded_copy(&conv->y, real),
        .weight = padded_copy(&conv->weight, real),
    };
    if (linear) {
        copies_for_linear(&copies, op, real);
    } else {
        copies_for_convolution(&copies, conv);
    }
    copies.most_frames = most_frames(&copies);
    const int32_t frames = (int32_t)sfit_min(sfit_frames(&conv->y), copies.most_frames);
    copies.x.tensor.samples = frames;
    copies.y.tensor.samples = frames;

    int64_t workspace = 0;
    if (linear) {
        const bool large = sfit_tensor_bytes(&conv->weight) >= CUBLAS_WORKSPACE;
        workspace = large ? CUBLAS_WORKSPACE : LEAST_WORKSPACE;
    } else {
        workspace = cudnn_workspace(&copies);
    }
    /* The bias's gradient is summed in the workspace once the library is done with it. */
    copies.workspace_bytes =
        sfit_cuda_align(sfit_max(workspace, sfit_cuda_column_scratch(&conv->y, 1)));
    copies.workspace_offset = place(&copies.weight, place(&copies.y, place(&copies.x, 0)));
    copies.bytes = copies.workspace_offset + copies.workspace_bytes;
    return copies;
}
