// The plain layers: activations, a lone bias and upsampling.
#include "tests/ops/trial.h"

#include <algorithm>

namespace op_cases {
namespace {

sfit_tensor stored_as(Shape shape, const sfit_tensor &model) {
    return tensor_of(shape, model.storage, model.scale);
}

// ReLU, leaky ReLU and the sigmoid in turn, forward and backward.
void activation_cases(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const bool sigmoid = turn / 3 % 3 == 2;
    const double slope = turn / 3 % 3 == 1 ? 0.125 : 0;
    const sfit_tensor x = make.any(shape, turn);
    const sfit_tensor real = tensor_of(shape, make.real);
    const Values input =
        sfit_is_packed(x.storage) ? make.fill(x) : make.floats(count_of(x), -6, 6, x.storage);
    const Values dy = make.fill(real);
    Values y, dx;
    for (size_t i = 0; i < input.size(); i++) {
        const double factor = input[i] > 0 ? 1 : slope;
        y.push_back(
            rounded(sigmoid ? 1 / (1 + std::exp(-input[i])) : factor * input[i], make.real));
        dx.push_back(dy[i] * (sigmoid ? y[i] - y[i] * y[i] : factor));
    }
    for (const sfit_op_kind kind : {SFIT_OP_ACTIVATE, SFIT_OP_ACTIVATE_BACKWARD}) {
        const bool forward = kind == SFIT_OP_ACTIVATE;
        Trial &trial = add_map(make, kind, real);
        sfit_map_args &a = trial.op.map;
        trial.op.activation.function = sigmoid ? SFIT_SIGMOID : SFIT_LEAKY_RELU;
        trial.op.activation.negative_slope = static_cast<float>(slope);
        trial.place(a.x, forward ? x : real, forward ? input : dy);
        if (!forward) {
            trial.place(a.x2, real, y);
        }
        make.output(trial, a.y, real, forward ? y : dx);
    }
}

void bias_cases(Maker &make, int turn) {
    const sfit_tensor rows = tensor_of(some_shape(make, turn), make.real);
    const size_t channels = rows.channels;
    const Values bias = make.floats(channels);
    const Values values = make.fill(rows);
    const bool accumulate = make.coin();
    Values biased = values;
    Values sums = accumulate ? bias : Values(channels);
    for (size_t i = 0; i < values.size(); i++) {
        biased[i] += bias[i % channels];
        sums[i % channels] += values[i];
    }
    Trial &forward = make.add(SFIT_OP_BIAS);
    forward.place_raw(forward.op.map.x, Type::F32, channels, bias);
    forward.place(forward.op.map.y, rows, values);
    forward.expect(forward.op.map.y, biased);

    Trial &backward = make.add(SFIT_OP_BIAS_GRADIENT);
    backward.op.accumulate = accumulate;
    backward.place(backward.op.map.x, rows, values);
    backward.place_raw(backward.op.map.y, Type::F32, channels, accumulate ? bias : Values{});
    backward.expect_raw(backward.op.map.y, Type::F32, sums, ROUNDING);
}

// Along one axis, the weight of each input in each output: [outputs][inputs].
Values resampling_matrix(const sfit_resampling &how, int axis, int32_t inputs, int32_t outputs) {
    const double scale = outputs == inputs ? 1 : how.scale[axis];
    Values weights;
    for (int32_t o = 0; o < outputs; o++) {
        const double corners = outputs > 1 ? o * (inputs - 1.0) / (outputs - 1) : 0;
        const double between = how.align_corners ? corners : (o + 0.5) / scale - 0.5;
        const double nearest = outputs == 2 * inputs ? o / 2.0 : o / scale;
        const double at =
            std::clamp(how.bilinear ? between : std::floor(nearest), 0.0, inputs - 1.0);
        for (int32_t i = 0; i < inputs; i++) {
            weights.push_back(std::fmax(1 - std::fabs(at - i), 0));
        }
    }
    return weights;
}

struct Resampled {
    Values y, dx;
};

Resampled resample(const sfit_resampling &how, const sfit_tensor &x, const sfit_tensor &y,
                   const Values &input, const Values &dy) {
    const Values down = resampling_matrix(how, 0, x.height, y.height);
    const Values across = resampling_matrix(how, 1, x.width, y.width);
    Resampled result = {Values(dy.size()), Values(input.size())};
    for (size_t to = 0; to < dy.size(); to += y.channels) {
        const Place at = place_of(y, to);
        for (int64_t pixel = 0; pixel < sfit_pixels(&x); pixel++) {
            const double weight = down[at.pixel / y.width * x.height + pixel / x.width] *
                                  across[at.pixel % y.width * x.width + pixel % x.width];
            const size_t from = index_of(x, at.sample, at.step, pixel, 0);
            for (int32_t c = 0; weight > 0 && c < x.channels; c++) {
                result.y[to + c] += weight * input[from + c];
                result.dx[from + c] += weight * dy[to + c];
            }
        }
    }
    return result;
}

void upsample_cases(Maker &make, int turn) {
    const double scales[] = {0.5, 0.75, 1, 1.25, 1.5, 2, 2, 2.25, 3};
    const Shape shape = turn % 7 == 6
                            ? Shape{1, 2, 5, 9, 264}
                            : Shape{make.between(1, 2), make.between(1, 2), make.between(2, 6),
                                    make.between(2, 9), make.channels()};
    const sfit_resampling how = {{scales[make.between(0, 8)], scales[make.between(0, 8)]},
                                 turn / 3 % 3 > 0,
                                 turn / 3 % 3 == 2};
    Shape scaled = shape;
    scaled.height = static_cast<int32_t>(shape.height * how.scale[0]);
    scaled.width = static_cast<int32_t>(shape.width * how.scale[1]);
    const sfit_tensor x = make.any(shape, turn);
    const sfit_tensor dy = tensor_of(scaled, make.real);
    const Values input = make.fill(x);
    const Values gradient = make.fill(dy);
    const Resampled result = resample(how, x, dy, input, gradient);

    Trial &forward = make.add(SFIT_OP_UPSAMPLE);
    forward.op.upsample.how = how;
    forward.place(forward.op.upsample.x, x, input);
    make.output(forward, forward.op.upsample.y, how.bilinear ? dy : stored_as(scaled, x), result.y);

    Trial &backward = add_map(make, SFIT_OP_UPSAMPLE_BACKWARD, dy);
    backward.op.upsample.how = how;
    backward.place(backward.op.upsample.y, dy, gradient);
    make.output(backward, backward.op.upsample.x, tensor_of(shape, make.real), result.dx);
}

} // namespace

void plain_cases(Maker &make) {
    for (int turn = 0; turn < 36; turn++) {
        activation_cases(make, turn);
        bias_cases(make, turn);
        upsample_cases(make, turn);
    }
}

} // namespace op_cases
