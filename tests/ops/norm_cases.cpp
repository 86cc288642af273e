// Batch norm's sums, statistics and gradients.
#include "tests/ops/norm_groups.h"

namespace op_cases {
namespace {

void add_sums(const sfit_tensor &x, bool per_step, const Values &values, Values &sums) {
    for (size_t i = 0; i < values.size(); i++) {
        const Place at = place_of(x, i);
        const size_t first = first_of(x, per_step, at.step, at.channel);
        sums[first] += values[i];
        sums[first + x.channels] += values[i] * values[i];
    }
}

// With a large mean, the variance lies in the sums' last digits.
void norm_sums_case(Maker &make, const sfit_tensor &x, bool per_step, double mean) {
    Trial &trial = make.add(SFIT_OP_NORM_SUMS);
    sfit_norm_args &a = trial.op.norm;
    const Values values = make.floats(count_of(x), mean - 1, mean + 1, x.storage);
    Values sums = make.floats(sums_count(x, per_step));
    a.per_step = per_step;
    trial.place(a.x, x, values);
    trial.place_raw(a.sums, Type::F64, sums.size(), sums);
    add_sums(x, per_step, values, sums);
    trial.expect_raw(a.sums, Type::F64, sums, mean > 100 ? 1e-10 : 1e-6);
}

Trial &add_norm(Maker &make, sfit_op_kind kind, const sfit_tensor &x, bool per_step) {
    Trial &trial = make.add(kind);
    trial.describe(trial.op.norm.x, x);
    trial.op.norm.per_step = per_step;
    trial.op.norm.repeats = x.steps == 1 ? make.between(1, 4) : 1;
    trial.op.norm.eps = 1e-3;
    trial.op.norm.momentum = 0.2;
    return trial;
}

// The sums of the whole batch, in which steps past a sample's length have been masked.
Values batch_sums(Maker &make, sfit_tensor x, bool per_step, const Batch &batch) {
    x.samples = static_cast<int32_t>(batch.lengths.size());
    Values values = make.floats(count_of(x), 0, 2);
    for (size_t i = 0; i < values.size(); i++) {
        const Place at = place_of(x, i);
        values[i] = batch.has(at.sample, at.step) ? values[i] : 0;
    }
    Values sums(sums_count(x, per_step));
    add_sums(x, per_step, values, sums);
    return sums;
}

void statistics_case(Maker &make, const sfit_tensor &x, bool per_step, bool training) {
    Trial &trial = add_norm(make, SFIT_OP_NORM_STATISTICS, x, per_step);
    sfit_norm_args &a = trial.op.norm;
    const size_t channels = x.channels;
    const Batch batch(make, x, 2, !per_step);
    batch.locate(trial);
    trial.op.at.replay = make.between(0, 3) == 0;
    Values mean = make.floats(channels);
    Values variance = make.floats(channels, 0.5, 2);
    trial.place_channels(a.running_mean, channels, mean);
    trial.place_channels(a.running_var, channels, variance);
    Values bias(channels);
    if (make.coin()) {
        bias = make.floats(channels);
        trial.place_channels(a.bias, channels, bias);
    }
    const Values sums = training ? batch_sums(make, x, per_step, batch) : Values(2 * channels);
    if (training) {
        trial.place_raw(a.sums, Type::F64, sums.size(), sums);
        batch.place_alive(trial, a.alive);
    }
    const int64_t moves = (per_step ? a.repeats : 1) * (training && !trial.op.at.replay);
    Values statistics(sums.size());
    for (size_t i = 0; i < sums.size() / 2; i++) {
        const size_t c = i % channels;
        const size_t first = 2 * (i - c) + c;
        const double count = batch.group_count(x, per_step, static_cast<int64_t>(i / channels));
        const double seen = count * static_cast<double>(per_step ? 1 : a.repeats);
        double m = training ? 0 : mean[c] - bias[c];
        double v = training ? 1 : variance[c];
        if (training && count > 0) {
            m = sums[first] / count;
            v = sums[first + channels] / count - m * m;
        }
        statistics[first] = m;
        statistics[first + channels] = 1 / std::sqrt(v + a.eps);
        for (int64_t move = 0; seen > 1 && move < moves; move++) {
            mean[c] += a.momentum * (m + bias[c] - mean[c]);
            variance[c] += a.momentum * (v * seen / (seen - 1) - variance[c]);
        }
    }
    trial.place_raw(a.statistics, Type::F32, statistics.size());
    trial.expect(a.statistics, statistics);
    trial.expect(a.running_mean, mean);
    trial.expect(a.running_var, variance);
}

void norm_gradients_case(Maker &make, const sfit_tensor &x, bool per_step) {
    Trial &trial = add_norm(make, SFIT_OP_NORM_GRADIENTS, x, per_step);
    sfit_norm_args &a = trial.op.norm;
    const Values sums = make.floats(sums_count(x, per_step));
    trial.op.accumulate = make.coin();
    trial.place_raw(a.sums, Type::F64, sums.size(), sums);
    for (const size_t half : {0, 1}) {
        sfit_tensor &operand = half == 0 ? a.beta : a.gamma;
        Values total = trial.op.accumulate ? make.floats(x.channels) : Values{};
        trial.place_channels(operand, x.channels, total);
        total.resize(x.channels);
        for (size_t i = 0; i < sums.size(); i++) {
            total[i % x.channels] += i / x.channels % 2 == half ? sums[i] : 0;
        }
        trial.expect(operand, total);
    }
}

// The gradient of a bias before the norm, whose gamma and beta are frozen.
void bias_gradient_case(Maker &make, const sfit_tensor &x, bool constant) {
    Trial &trial = add_norm(make, SFIT_OP_NORM_GRADIENTS, x, !constant && make.coin());
    sfit_norm_args &a = trial.op.norm;
    const size_t channels = x.channels;
    const Values sums = make.floats(sums_count(x, a.per_step));
    trial.op.accumulate = make.coin();
    trial.place_raw(a.sums, Type::F64, sums.size(), sums);
    Values gradient = trial.op.accumulate ? make.floats(channels) : Values{};
    trial.place_channels(a.bias_gradient, channels, gradient);
    gradient.resize(channels);
    if (constant) {
        const Values statistics = make.floats(2 * channels, 0.4, 1.2);
        const Values gamma = make.floats(channels);
        trial.place_raw(a.statistics, Type::F32, statistics.size(), statistics);
        trial.place_channels(a.gamma_value, channels, gamma);
        for (size_t c = 0; c < channels; c++) {
            gradient[c] += gamma[c] * statistics[channels + c] * sums[c];
        }
    }
    trial.expect(a.bias_gradient, gradient);
}

} // namespace

void norm_cases(Maker &make) {
    const Shape large[] = {{3, 2, 15, 13, 32}, {2, 3, 1, 1, 4096}, {2, 2, 4, 5, 300}};
    for (int turn = 0; turn < 30; turn++) {
        const Shape shape = turn < 6
                                ? large[turn / 2]
                                : Shape{make.between(1, 3), make.between(1, 3), make.between(1, 6),
                                        make.between(1, 6), make.channels()};
        const sfit_tensor x = tensor_of(shape, make.real);
        const bool per_step = turn % 2 == 0;
        norm_sums_case(make, x, per_step, turn % 3 == 0 ? 1000 : 0.5);
        statistics_case(make, x, per_step, turn % 5 > 0);
        norm_gradients_case(make, x, per_step);
        bias_gradient_case(make, x, turn % 3 > 0);
    }
    for (int turn = 0; turn < 12; turn++) { // late steps have one value, or none
        statistics_case(make, tensor_of({1, 6, 1, 1, make.channels()}, make.real), true, true);
    }
}

} // namespace op_cases
