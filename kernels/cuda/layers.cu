/* The plain layers: joining and cutting channels, padding, activations and a bias on its own. */
#include "kernels/cuda/rows.cuh"
#include "kernels/equations/activation.h"

namespace {

/* Channels outside the tensor read as zero. Only whole vectors need `channel` to be aligned. */
template <typename A>
SFIT_DEVICE_FUNCTION values<A> load_displaced(const sfit_tensor &t, int64_t row, int channel) {
    values<A> result = {};
    if constexpr (A::whole) {
        if (channel >= 0) {
            result = load_any<A>(t, row, channel);
        }
    } else {
        SFIT_FOR_CHANNELS(i) {
            if (channel + i >= 0 && channel + i < t.channels) {
                result.at[i] = load_one(t, row, channel + i);
            }
        }
    }
    return result;
}

/* y's channel c is x's channel c + first, counting on into x2 where x ends. */
struct channels_rule {
    sfit_tensor x, x2;
    int first;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        values<A> result = load_displaced<A>(x, row, first + channel);
        add_to(result, load_displaced<A>(x2, row, first + channel - x.channels));
        return result;
    }
};

struct shift_rule {
    sfit_tensor x, y;
    int down, across;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        const pixel output = locate(y, row);
        const int64_t r = static_cast<int64_t>(output.row) - down;
        const int64_t c = static_cast<int64_t>(output.column) - across;
        if (r < 0 || r >= x.height || c < 0 || c >= x.width) {
            return {};
        }
        return load_any<A>(x, row_of(x, {output.frame, static_cast<int>(r), static_cast<int>(c)}),
                           channel);
    }
};

struct activate_rule {
    sfit_tensor x, output; /* which only the backward pass has */
    sfit_activation f;
    float negative_slope;

    template <typename A>
    SFIT_DEVICE_FUNCTION values<A> compute(int64_t row, int channel) const {
        values<A> result = load_any<A>(x, row, channel);
        if (!output.data) {
            SFIT_FOR_CHANNELS(i) {
                result.at[i] = sfit_activate(f, negative_slope, result.at[i]);
            }
            return result;
        }
        const values<A> y = load_any<A>(output, row, channel);
        SFIT_FOR_CHANNELS(i) {
            result.at[i] = sfit_activate_backward(f, negative_slope, result.at[i], y.at[i]);
        }
        return result;
    }
};

} // namespace

cudaError_t sfit_cuda_channels(const sfit_op *op, cudaStream_t stream) {
    const sfit_map_args &map = op->map;
    const bool concat = op->kind == SFIT_OP_CONCAT;
    const channels_rule rule = {map.x, concat ? map.x2 : sfit_tensor{},
                                concat ? 0 : op->offset.first_channel};
    sfit_tensor skipped = map.x; /* vectors must fit these channels too */
    skipped.channels = rule.first;
    return launch_rows(rule, {map.x, rule.x2, skipped}, all_steps(map.y), op->accumulate, stream);
}

cudaError_t sfit_cuda_shift(const sfit_op *op, cudaStream_t stream) {
    const sfit_map_args &map = op->map;
    return launch_rows(shift_rule{map.x, map.y, op->offset.shift[0], op->offset.shift[1]}, {map.x},
                       all_steps(map.y), op->accumulate, stream);
}

cudaError_t sfit_cuda_activate(const sfit_op *op, cudaStream_t stream) {
    const sfit_map_args &map = op->map;
    const sfit_activation_args &f = op->activation;
    const sfit_tensor output = op->kind == SFIT_OP_ACTIVATE ? sfit_tensor{} : map.x2;
    return launch_rows(activate_rule{map.x, output, f.function, f.negative_slope}, {map.x, output},
                       all_steps(map.y), op->accumulate, stream);
}

cudaError_t sfit_cuda_add_bias(const sfit_op *op, cudaStream_t stream) {
    const sfit_tensor &y = op->map.y;
    const sfit_cuda_bias bias = {static_cast<const float *>(op->map.x.data), 0, y.channels};
    return sfit_cuda_convert(&y, &y, &bias, false, stream);
}

/* The same sum as a convolution's bias gets. */
cudaError_t sfit_cuda_sum_rows(const sfit_op *op, cudaStream_t stream) {
    sfit_op convolution = *op;
    convolution.kind = SFIT_OP_CONV_WEIGHT_GRADIENT;
    convolution.conv = {};
    convolution.conv.y = op->map.x;
    convolution.conv.bias = op->map.y;
    convolution.conv.weight.samples = op->map.x.channels;
    return sfit_cuda_bias_gradient(&convolution, op->scratch.data, stream);
}
