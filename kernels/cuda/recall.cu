/* The small ops around a recurrent map. */
#include "kernels/cuda/rows.cuh"

namespace {

/* The launch sees to it that a whole vector lies in one of the two tensors. */
struct recall_rule {
    sfit_recall_args a;

    [[nodiscard]] static SFIT_DEVICE_FUNCTION int64_t row_at(const sfit_tensor &t, int64_t row,
                                                             int step) {
        return time_window{t, t.steps > 1 ? step : 0, 1}.tensor_row(row);
    }

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> from(int64_t row, int channel) const {
        const sfit_tensor &x = a.map.x;
        const sfit_tensor &x2 = a.map.x2;
        if (channel < x2.channels) {
            return load_any<A>(x2, row_at(x2, row, a.x2_step), channel);
        }
        return x.data ? load_any<A>(x, row_at(x, row, a.step), channel - x2.channels)
                      : all_equal<A>(a.start);
    }

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const int own = a.first_channel + channel;
        if constexpr (A::whole) {
            return from<A>(row, own);
        } else {
            values<A> result = {};
            SFIT_FOR_CHANNELS(i) {
                if (own + i < a.map.x.channels + a.map.x2.channels) {
                    result.at[i] = from<A>(row, own + i).at[0];
                }
            }
            return result;
        }
    }
};

struct diagonal_task {
    sfit_tensor y;

    SFIT_DEVICE_FUNCTION void operator()(int64_t row) const {
        static_cast<float *>(y.data)[sfit_diagonal_index(&y, row)] = 0.0F;
    }
};

} // namespace

cudaError_t sfit_cuda_recall(const sfit_op *op, cudaStream_t stream) {
    const sfit_map_args &map = op->map;
    sfit_tensor skipped = map.x; /* vectors must fit these channels too */
    skipped.channels = op->recall.first_channel;
    const time_window y = {map.y, map.y.steps > 1 ? op->recall.step : 0, 1};
    return launch_rows(recall_rule{op->recall}, {map.x, map.x2, skipped}, y,
                       op->kind == SFIT_OP_RESTORE, stream);
}

cudaError_t sfit_cuda_clear_diagonal(const sfit_op *op, cudaStream_t stream) {
    return launch_each(op->map.y.samples, stream, diagonal_task{op->map.y});
}
