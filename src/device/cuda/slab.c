#include "device/cuda/slab.h"

#include "device/cuda/results.h"
#include "kernels/cuda/launchers.h"

sfit_status sfit_cuda_place_copies(const sfit_cuda_context *context, const sfit_op *op,
                                   sfit_cuda_copies *copies, sfit_error *error) {
    *copies = sfit_cuda_copies_for(op, context->real);
    return sfit_cuda_check_scratch(op, copies->bytes, error);
}

void *sfit_cuda_workspace(const sfit_op *op, const sfit_cuda_copies *copies) {
    return (char *)op->scratch.data + copies->workspace_offset;
}

sfit_cuda_slab sfit_cuda_slab_of(const sfit_op *op, const sfit_tensor *operand,
                                 const sfit_cuda_copy *copy, int64_t first, int64_t count) {
    sfit_cuda_slab slab = {.own = *operand, .seen = copy->tensor, .copied = copy->needed};
    slab.own.data = (char *)operand->data + first * sfit_frame_bytes(operand);
    slab.own.samples = (int32_t)count;
    slab.own.steps = 1;
    slab.seen.data = (char *)op->scratch.data + copy->offset;
    slab.seen.samples = (int32_t)count;
    if (!slab.copied) {
        slab.seen = slab.own;
    }
    return slab;
}

sfit_status sfit_cuda_slab_fetch(const sfit_cuda_context *context, const sfit_cuda_slab *slab,
                                 sfit_error *error) {
    if (!slab->copied) {
        return SFIT_OK;
    }
    return sfit_cuda_check(context->api,
                           sfit_cuda_convert(&slab->own, &slab->seen, NULL, false, context->stream),
                           "converting an input", error);
}

sfit_status sfit_cuda_slab_deliver(const sfit_cuda_context *context, const sfit_cuda_slab *slab,
                                   const sfit_op *forward, bool accumulate, sfit_error *error) {
    sfit_cuda_bias bias = {0};
    if (forward) {
        bias = (sfit_cuda_bias){forward->conv.bias.data, (int32_t)forward->at.first_row,
                                forward->conv.weight.samples};
    }
    if (!slab->copied && !bias.values) {
        return SFIT_OK;
    }
    const cudaError_t result = sfit_cuda_convert(&slab->seen, &slab->own, &bias,
                                                 slab->copied && accumulate, context->stream);
    return sfit_cuda_check(context->api, result, "converting a result", error);
}

sfit_status sfit_cuda_sum_bias(const sfit_cuda_context *context, const sfit_op *op,
                               const sfit_cuda_copies *copies, sfit_error *error) {
    if (!op->conv.bias.data) {
        return SFIT_OK;
    }
    const cudaError_t result =
        sfit_cuda_bias_gradient(op, sfit_cuda_workspace(op, copies), context->stream);
    return sfit_cuda_check(context->api, result, "summing the bias's gradient", error);
}
