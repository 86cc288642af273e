/* Counting a layer's operations, and the penalty on firing rates. */
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/totals.cuh"

#include "kernels/equations/activity.h"

namespace {

struct activity_args {
    sfit_op op;
    int64_t row_runs, blocks; /* a thread takes a run of a few channels at a time */
};

/* A block's sum is a whole number far below 2^53, so a double holds it exactly. */
SFIT_DEVICE_FUNCTION void add_to_total(uint64_t *total, uint64_t mine) {
    const double sum = sum_in_block(static_cast<double>(mine), 1);
    if (thread_in_block() == 0) {
        atomicAdd(reinterpret_cast<unsigned long long *>(total),
                  static_cast<unsigned long long>(sum));
    }
}

SFIT_KERNEL activity_kernel(const activity_args args) {
    using A = odd_rows;
    const sfit_activity_args &a = args.op.activity;
    sfit_traffic mine = {0, 0};
    for (int64_t run = thread_in_grid(); run < sfit_rows(&a.x) * args.row_runs;
         run += args.blocks * THREADS) {
        const int64_t row = run / args.row_runs;
        const int channel = static_cast<int>(run % args.row_runs) * A::width;
        const int count = channels_from<A>(channel, a.x.channels);
        const values<A> inputs = load_any<A>(a.x, row, channel, count);
        sfit_traffic found = {0, 0};
        SFIT_FOR_CHANNELS(i) {
            found.met += i < count && inputs.at[i] != 0.0F ? 1 : 0;
            found.graded += i < count && sfit_is_graded(inputs.at[i]) ? 1 : 0;
        }
        if (found.met > 0 && sfit_row_counts(&args.op, row)) {
            mine.met += found.met * sfit_weights_met(&a, row);
            mine.graded += found.graded;
        }
    }
    auto *total = static_cast<sfit_traffic *>(a.traffic.data);
    add_to_total(&total->met, mine.met);
    add_to_total(&total->graded, mine.graded);
}

struct penalty_task {
    sfit_penalty_args penalty;

    SFIT_DEVICE_FUNCTION void operator()(int64_t layer) const {
        sfit_penalize(&penalty, layer);
    }
};

} // namespace

cudaError_t sfit_cuda_activity(const sfit_op *op, cudaStream_t stream) {
    const sfit_tensor &x = op->activity.x;
    const int64_t row_runs = sfit_ceil_div(x.channels, odd_rows::width);
    const int64_t blocks =
        sfit_min(sfit_ceil_div(sfit_rows(&x) * row_runs, THREADS), SFIT_CUDA_SUMMING_BLOCKS);
    return launch_blocks(activity_kernel, blocks, stream, activity_args{*op, row_runs, blocks});
}

cudaError_t sfit_cuda_penalty(const sfit_op *op, cudaStream_t stream) {
    return launch_each(op->penalty.gradients.channels, stream, penalty_task{op->penalty});
}
