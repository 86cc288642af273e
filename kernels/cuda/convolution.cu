/* A thread computes one element of the result, and adds its terms in a fixed order. */
#include "kernels/cuda/convolution.h"

#include "kernels/cuda/access.cuh"

namespace {

constexpr int64_t STRIPE_ROWS = 512;       /* fewer are not worth a thread of their own */
constexpr int64_t ENOUGH_THREADS = 262144; /* to fill any card */

SFIT_DEVICE_FUNCTION float value_at(const sfit_tensor &t, int64_t element) {
    return load_real<odd_rows>(t, element, 1).at[0];
}

SFIT_DEVICE_FUNCTION void deliver(const sfit_tensor &t, int64_t element, float value,
                                  bool accumulate) {
    store_real<odd_rows>(t, element, 1, {{accumulate ? value_at(t, element) + value : value}});
}

/* Where an element lies. For the weights, `frame` is the output channel. */
struct place {
    int64_t frame, row, column, channel;
};

SFIT_DEVICE_FUNCTION place place_of(const sfit_tensor &t, int64_t element) {
    const int64_t pixel = element / t.channels;
    const int64_t line = pixel / t.width;
    return {line / t.height, line % t.height, pixel % t.width, element % t.channels};
}

SFIT_DEVICE_FUNCTION int64_t element_at(const sfit_tensor &t, const place &p) {
    return ((p.frame * t.height + p.row) * t.width + p.column) * t.channels + p.channel;
}

SFIT_DEVICE_FUNCTION bool is_inside(const sfit_tensor &t, const place &p) {
    return p.row >= 0 && p.row < t.height && p.column >= 0 && p.column < t.width;
}

SFIT_DEVICE_FUNCTION int64_t tap_offset(const sfit_conv_args &conv, int axis, int64_t tap) {
    return tap * (conv.gaps[axis] + 1) - conv.window.padding[axis];
}

/* The row (axis 0) or column of x that a tap reads for an output. */
SFIT_DEVICE_FUNCTION int64_t input_for(const sfit_conv_args &conv, int axis, int64_t output,
                                       int64_t tap) {
    return output * conv.window.stride[axis] + tap_offset(conv, axis, tap);
}

/* The reverse; negative where the stride steps over the input. */
SFIT_DEVICE_FUNCTION int64_t output_for(const sfit_conv_args &conv, int axis, int64_t input,
                                        int64_t tap) {
    const int64_t distance = input - tap_offset(conv, axis, tap);
    return distance % conv.window.stride[axis] == 0 ? distance / conv.window.stride[axis] : -1;
}

SFIT_DEVICE_FUNCTION int group_outputs(const sfit_conv_args &conv) {
    return conv.y.channels / sfit_conv_groups(&conv);
}

/* The sum of the products of `count` neighbours in `t` and as many weights, `step` apart. */
SFIT_DEVICE_FUNCTION float dot(const sfit_tensor &t, const place &first, const sfit_tensor &weight,
                               const place &tap, int64_t step, int count) {
    const int64_t element = element_at(t, first);
    const int64_t first_weight = element_at(weight, tap);
    float sum = 0.0F;
    for (int i = 0; i < count; i++) {
        sum = fmaf(value_at(t, element + i), value_at(weight, first_weight + i * step), sum);
    }
    return sum;
}

struct forward_task {
    sfit_conv_args conv;
    bool accumulate;

    SFIT_DEVICE_FUNCTION void operator()(int64_t element) const {
        const sfit_tensor &weight = conv.weight;
        const place out = place_of(conv.y, element);
        const int64_t first_input = out.channel / group_outputs(conv) * weight.channels;
        float sum = 0.0F;
        for (int r = 0; r < weight.height; r++) {
            for (int c = 0; c < weight.width; c++) {
                const place in = {out.frame, input_for(conv, 0, out.row, r),
                                  input_for(conv, 1, out.column, c), first_input};
                if (is_inside(conv.x, in)) {
                    sum += dot(conv.x, in, weight, {out.channel, r, c, 0}, 1, weight.channels);
                }
            }
        }
        deliver(conv.y, element, sum, accumulate);
    }
};

struct input_gradient_task {
    sfit_conv_args conv;
    bool accumulate;

    SFIT_DEVICE_FUNCTION void operator()(int64_t element) const {
        const sfit_tensor &weight = conv.weight;
        const place in = place_of(conv.x, element);
        const int outputs = group_outputs(conv);
        const int64_t first_output = in.channel / weight.channels * outputs;
        const int64_t channel = in.channel % weight.channels;
        const int64_t filter = sfit_pixels(&weight) * weight.channels;
        float sum = 0.0F;
        for (int r = 0; r < weight.height; r++) {
            for (int c = 0; c < weight.width; c++) {
                const place out = {in.frame, output_for(conv, 0, in.row, r),
                                   output_for(conv, 1, in.column, c), first_output};
                if (is_inside(conv.y, out)) {
                    sum += dot(conv.y, out, weight, {first_output, r, c, channel}, filter, outputs);
                }
            }
        }
        deliver(conv.x, element, sum, accumulate);
    }
};

/* A thread takes one weight and every `stripes`-th line of y. It sums a line in fp32, and the lines
 * in double, in which most cards are slow. */
struct weight_gradient_task {
    sfit_conv_args conv;
    bool accumulate;
    int64_t stripes;
    double *partials; /* [stripes][weights]; unused for one stripe */

    SFIT_DEVICE_FUNCTION float sum_line(const place &tap, int64_t line) const {
        const int64_t group = tap.frame / group_outputs(conv);
        place out = {line / conv.y.height, line % conv.y.height, 0, tap.frame};
        place in = {out.frame, input_for(conv, 0, out.row, tap.row), 0,
                    group * conv.weight.channels + tap.channel};
        float sum = 0.0F;
        for (; out.column < conv.y.width; out.column++) {
            in.column = input_for(conv, 1, out.column, tap.column);
            if (is_inside(conv.x, in)) {
                sum = fmaf(value_at(conv.x, element_at(conv.x, in)),
                           value_at(conv.y, element_at(conv.y, out)), sum);
            }
        }
        return sum;
    }

    SFIT_DEVICE_FUNCTION void operator()(int64_t index) const {
        const int64_t weights = sfit_elements(&conv.weight);
        const place tap = place_of(conv.weight, index % weights);
        const int64_t lines = sfit_frames(&conv.y) * conv.y.height;
        double sum = 0.0;
        for (int64_t line = index / weights; line < lines; line += stripes) {
            sum += sum_line(tap, line);
        }
        if (stripes > 1) {
            partials[index] = sum;
        } else {
            deliver(conv.weight, index, static_cast<float>(sum), accumulate);
        }
    }
};

struct join_task {
    weight_gradient_task parts;

    SFIT_DEVICE_FUNCTION void operator()(int64_t element) const {
        double sum = 0.0;
        for (int64_t stripe = 0; stripe < parts.stripes; stripe++) {
            sum += parts.partials[stripe * sfit_elements(&parts.conv.weight) + element];
        }
        deliver(parts.conv.weight, element, static_cast<float>(sum), parts.accumulate);
    }
};

cudaError_t launch_weight_gradient(const sfit_cuda_product &product, cudaStream_t stream) {
    const int64_t weights = sfit_elements(&product.conv.weight);
    const int64_t room = product.workspace_bytes / (weights * static_cast<int64_t>(sizeof(double)));
    const int64_t useful = sfit_min(sfit_ceil_div(sfit_rows(&product.conv.y), STRIPE_ROWS),
                                    sfit_ceil_div(ENOUGH_THREADS, weights));
    const weight_gradient_task task = {product.conv, product.accumulate,
                                       sfit_max(sfit_min(room, useful), 1),
                                       static_cast<double *>(product.workspace)};
    SFIT_LAUNCH_TRY(launch_each(weights * task.stripes, stream, task));
    return task.stripes > 1 ? launch_each(weights, stream, join_task{task}) : cudaSuccess;
}

} // namespace

cudaError_t sfit_cuda_convolve(const sfit_cuda_product *product, cudaStream_t stream) {
    const sfit_conv_args &conv = product->conv;
    if (product->kind == SFIT_OP_CONV) {
        return launch_each(sfit_elements(&conv.y), stream, forward_task{conv, product->accumulate});
    }
    if (product->kind == SFIT_OP_CONV_INPUT_GRADIENT) {
        return launch_each(sfit_elements(&conv.x), stream,
                           input_gradient_task{conv, product->accumulate});
    }
    return launch_weight_gradient(*product, stream);
}
