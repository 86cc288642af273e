/* The plain layers: activations, and a bias on its own. */
#include "kernels/cuda/rows.cuh"
#include "kernels/equations/activation.h"

namespace {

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
