/* The losses. A thread takes a whole term, and a block adds up a stripe of terms. */
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/totals.cuh"

#define SFIT_LOSS_FUNCTION static SFIT_DEVICE_FUNCTION

SFIT_LOSS_FUNCTION float read_value(const sfit_tensor *t, int64_t row, int32_t channel) {
    return load_one(*t, row, channel);
}

SFIT_LOSS_FUNCTION void write_value(const sfit_tensor *t, int64_t element, float value,
                                    bool accumulate) {
    const float before = load_real<odd_rows>(*t, element, accumulate ? 1 : 0).at[0];
    store_real<odd_rows>(*t, element, 1, {{before + value}});
}

#include "kernels/equations/loss.h"

namespace {

struct fold_task {
    sfit_op op;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const int64_t row = index / op.loss.x.channels;
        const int64_t pixels = sfit_pixels(&op.loss.x);
        sfit_loss_fold(&op, row / pixels, row % pixels,
                       static_cast<int32_t>(index % op.loss.x.channels));
    }
};

SFIT_KERNEL stripes_kernel(const sfit_op op) {
    const int64_t stripes = sfit_loss_stripes(&op);
    const double mine = sfit_loss_sum_stripe(&op, blockIdx.x / stripes, blockIdx.x % stripes,
                                             thread_in_block(), THREADS);
    const double sum = sum_in_block(mine, 1);
    if (thread_in_block() == 0) {
        static_cast<double *>(op.scratch.data)[blockIdx.x] = sum;
    }
}

struct join_task {
    sfit_op op;

    SFIT_DEVICE_FUNCTION void operator()(int64_t sample) const {
        if (op.kind == SFIT_OP_LOSS) {
            sfit_loss_classify(&op, sample);
        }
        sfit_loss_join(&op, sample);
    }
};

struct predict_task {
    sfit_op op;

    SFIT_DEVICE_FUNCTION void operator()(int64_t row) const {
        sfit_loss_predict(&op, row);
    }
};

struct gradient_task {
    sfit_op op;

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const int64_t terms = sfit_loss_frame_terms(&op);
        const int64_t frame = index / terms;
        const int64_t sample = frame / op.loss.dx.steps;
        sfit_loss_backward(&op, sample, index % terms, frame % op.loss.dx.steps, 1,
                           sfit_loss_gradient_factor(&op, sample));
    }
};

} // namespace

cudaError_t sfit_cuda_loss_gather(const sfit_op *op, cudaStream_t stream) {
    const sfit_tensor &x = op->loss.x;
    if (op->loss.reduced.data) {
        const int64_t elements = x.samples * sfit_pixels(&x) * x.channels;
        SFIT_LAUNCH_TRY(launch_each(elements, stream, fold_task{*op}));
    }
    return op->loss.over_time == SFIT_OVER_EACH ? sfit_cuda_loss(op, stream) : cudaSuccess;
}

cudaError_t sfit_cuda_loss(const sfit_op *op, cudaStream_t stream) {
    const int64_t samples = op->loss.x.samples;
    if (op->kind == SFIT_OP_LOSS && op->loss.predictions.data) {
        SFIT_LAUNCH_TRY(launch_each(samples * sfit_pixels(&op->loss.x), stream, predict_task{*op}));
    }
    SFIT_LAUNCH_TRY(launch_blocks(stripes_kernel, samples * sfit_loss_stripes(op), stream, *op));
    return launch_each(samples, stream, join_task{*op});
}

cudaError_t sfit_cuda_loss_backward(const sfit_op *op, cudaStream_t stream) {
    return launch_each(sfit_frames(&op->loss.dx) * sfit_loss_frame_terms(op), stream,
                       gradient_task{*op});
}
