// Counting operations, against a reference that walks over the outputs as a convolution does.
#include "tests/ops/trial.h"

namespace op_cases {
namespace {

// The pairs of an input's and an output's place that some tap joins, along one axis.
std::vector<int> joins_of_each_input(const sfit_activity_args &a, int axis, int32_t inputs) {
    std::vector<int> joins(inputs);
    const int32_t windows = a.transposed ? inputs : a.output[axis];
    const int32_t covered = a.transposed ? a.output[axis] : inputs;
    for (int32_t window = 0; window < windows; window++) {
        for (int32_t tap = 0; tap < a.window.size[axis]; tap++) {
            const int32_t under =
                window * a.window.stride[axis] - a.window.padding[axis] + tap * (a.gaps[axis] + 1);
            if (under >= 0 && under < covered) {
                joins[a.transposed ? window : under]++;
            }
        }
    }
    return joins;
}

void activity_case(Maker &make, int turn) {
    Trial &trial = make.add(SFIT_OP_ACTIVITY);
    sfit_activity_args &a = trial.op.activity;
    const sfit_tensor shape = make.any(some_shape(make, turn), turn);
    Values x = make.fill(shape);
    for (size_t i = 0; !sfit_is_packed(shape.storage) && i < x.size(); i++) {
        x[i] = turn % 2 == 0 || make.coin() ? make.between(-1, 1) : x[i];
    }
    a.transposed = make.coin();
    a.steps_first = turn % 8 == 0;
    a.fan = make.between(1, 300);
    for (int axis = 0; axis < 2; axis++) {
        a.window.size[axis] = make.between(1, 4);
        a.window.stride[axis] = make.between(1, 3);
        a.window.padding[axis] = make.between(0, 2);
        a.gaps[axis] = make.between(0, 1);
        a.output[axis] = make.between(1, 9);
    }
    trial.op.at.first_step = make.between(0, 1);
    const Values lengths = turn % 4 == 0 ? make.lengths(shape.samples, shape.steps + 1) : Values();
    const std::vector<int> down = joins_of_each_input(a, 0, shape.height);
    const std::vector<int> across = joins_of_each_input(a, 1, shape.width);
    sfit_traffic traffic = {UINT32_MAX, 7};
    trial.place(a.x, shape, x);
    trial.place_bytes(a.traffic, &traffic, sizeof traffic);
    if (!lengths.empty()) {
        trial.place_raw(a.lengths, Type::I32, lengths.size(), lengths);
    }
    for (size_t i = 0; i < x.size(); i++) {
        Place at = place_of(shape, i);
        if (a.steps_first) {
            const auto frame = at.sample * shape.steps + at.step;
            at.step = frame / shape.samples;
            at.sample = frame % shape.samples;
        }
        const auto step = static_cast<double>(trial.op.at.first_step + at.step);
        if (x[i] != 0 && (lengths.empty() || step < lengths[at.sample])) {
            traffic.met += a.fan * down[at.pixel / shape.width] * across[at.pixel % shape.width];
            traffic.graded += std::fabs(x[i]) != 1 ? 1 : 0;
        }
    }
    const auto low = [](uint64_t count) { return static_cast<double>(count & UINT32_MAX); };
    trial.expect_raw(a.traffic, Type::U32,
                     {low(traffic.met), low(traffic.met >> 32U), low(traffic.graded), 0}, 0);
}

void penalty_case(Maker &make, bool has_target) {
    Trial &trial = make.add(SFIT_OP_PENALTY);
    sfit_penalty_args &a = trial.op.penalty;
    a.penalty = {0.3, 0.2, has_target};
    a.share = 0.5;
    sfit_control control{};
    control.loss_scale = 64;
    const Values rates = make.floats(300, 0, 1);
    Values slopes;
    for (const double rate : rates) {
        slopes.push_back(0.3 * (has_target ? 2 * (rate - 0.2) : 1) * 0.5 * 64);
    }
    trial.place_bytes(a.control, &control, sizeof control);
    trial.place_fixed(a.gradients, tensor_of({1, 1, 1, 1, 300}));
    if (has_target) {
        trial.place_raw(a.rates, Type::F32, rates.size(), rates);
    }
    trial.expect(a.gradients, slopes);
}

} // namespace

void activity_cases(Maker &make) {
    for (int turn = 0; turn < 36; turn++) {
        activity_case(make, turn);
    }
    penalty_case(make, false);
    penalty_case(make, true);
}

} // namespace op_cases
