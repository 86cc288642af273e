// The optimizer.
#include "tests/ops/trial.h"

#include <algorithm>
#include <cstddef>

namespace op_cases {
namespace {

sfit_optimizer some_optimizer(Maker &make, int turn) {
    sfit_optimizer o{};
    o.type = static_cast<sfit_optimizer_type>(turn % 3);
    o.lr = 0.25;
    o.weight_decay = make.coin() ? 0.1 : 0;
    o.maximize = make.coin();
    if (o.type == SFIT_SGD) {
        o.momentum = turn % 4 > 0 ? 0.9 : 0;
        o.nesterov = turn % 4 == 1;
        o.dampening = turn % 4 == 2 ? 0.2 : 0;
    } else {
        o.beta1 = 0.8;
        o.beta2 = 0.95;
        o.eps = 1e-3;
        o.amsgrad = turn % 2 == 0;
    }
    return o;
}

// One element, as torch.optim's documentation gives it.
void optimize(const sfit_optimizer &o, int updates, double g, double &w, double &m, double &v,
              double &most) {
    g = (o.maximize ? -g : g) + (o.type == SFIT_ADAMW ? 0 : o.weight_decay * w);
    if (o.type == SFIT_SGD) {
        m = updates == 1 || o.momentum == 0 ? g : o.momentum * m + (1 - o.dampening) * g;
        w -= o.lr * (o.nesterov ? g + o.momentum * m : m);
        return;
    }
    w -= o.type == SFIT_ADAMW ? o.lr * o.weight_decay * w : 0;
    m = o.beta1 * m + (1 - o.beta1) * g;
    v = o.beta2 * v + (1 - o.beta2) * g * g;
    most = std::max(most, v);
    const double second = (o.amsgrad ? most : v) / (1 - std::pow(o.beta2, updates));
    w -= o.lr * m / (1 - std::pow(o.beta1, updates)) / (std::sqrt(second) + o.eps);
}

void update_case(Maker &make, const sfit_tensor &shape, int turn) {
    Trial &trial = make.add(SFIT_OP_UPDATE);
    sfit_update_args &a = trial.op.update;
    a.optimizer = some_optimizer(make, turn);
    const int moments = sfit_optimizer_moments(&a.optimizer);
    const int updates = make.between(1, 3);
    sfit_control control{};
    control.skip = turn % 7 == 6;
    control.rule = sfit_optimizer_rule(&a.optimizer, updates, 0.5);
    const Values gradient = make.fill(shape);
    Values weight = make.fill(shape);
    Values moment[3];
    trial.place_bytes(a.control, &control, sizeof control);
    trial.place_fixed(a.gradient, shape, gradient);
    trial.place_fixed(a.weight, shape, weight);
    for (int k = 0; k < 3; k++) {
        moment[k] = updates == 1 ? Values(weight.size()) : make.floats(weight.size(), 0.1, 1);
        if (k < moments) {
            trial.place_fixed(a.moment[k], shape, moment[k]);
        }
    }
    if (control.skip) {
        return;
    }
    for (size_t i = 0; i < weight.size(); i++) {
        optimize(a.optimizer, updates, 0.5 * gradient[i], weight[i], moment[0][i], moment[1][i],
                 moment[2][i]);
    }
    trial.expect(a.weight, weight);
    for (int k = 0; k < moments; k++) {
        trial.expect(a.moment[k], moment[k]);
    }
}

// Plain SGD on a prefix of the weights, one of which becomes an infinity or a NaN.
void not_finite_case(Maker &make, const sfit_tensor &shape) {
    Trial &trial = make.add(SFIT_OP_UPDATE);
    sfit_update_args &a = trial.op.update;
    a.optimizer.lr = 1;
    sfit_control control{};
    control.rule = sfit_optimizer_rule(&a.optimizer, 1, 1);
    Values gradient(count_of(shape));
    const size_t bad = make.between(0, static_cast<int32_t>(gradient.size()) - 1);
    gradient[bad] = make.coin() ? INFINITY : NAN;
    sfit_tensor longer = shape;
    longer.samples++;
    Values weight = make.fill(longer);
    trial.place_bytes(a.control, &control, sizeof control);
    trial.place_fixed(a.gradient, shape, gradient);
    trial.place_fixed(a.weight, longer, weight);
    weight[bad] = ANYTHING;
    trial.expect(a.weight, weight, 0);
    trial.expect_raw(a.control, Type::I32, {1}, 0, offsetof(sfit_control, not_finite));
}

void squares_case(Maker &make, const sfit_tensor &shape) {
    Trial &trial = make.add(SFIT_OP_SQUARES);
    sfit_update_args &a = trial.op.update;
    const Values gradient = make.fill(shape);
    sfit_control control{};
    control.squares = 2;
    trial.place_bytes(a.control, &control, sizeof control);
    trial.place_fixed(a.gradient, shape, gradient);
    for (const double g : gradient) {
        control.squares += g * g;
    }
    trial.expect_raw(a.control, Type::F64, {control.squares}, 1e-6,
                     offsetof(sfit_control, squares));
}

// The gradients' norm is 2 once the loss scale of 8 is undone, before any correction and unless
// they overflowed.
void control_case(Maker &make, int turn) {
    Trial &trial = make.add(SFIT_OP_CONTROL);
    sfit_update_args &a = trial.op.update;
    const bool overflowed = turn % 4 == 1;
    const bool grows = turn % 4 == 2;
    a.optimizer = some_optimizer(make, turn);
    a.optimizer.clip_norm = make.between(0, 3);
    a.dynamic_scale = turn % 4 > 0;
    a.correction = turn % 3 == 0 ? 0.5 : 0;
    const int32_t clean = grows ? SFIT_LOSS_SCALE_GROWTH_STEPS - 1 : 5;
    const sfit_control control = {overflowed ? INFINITY : 256.0, 2, 8, clean, 0, {}, 0, 0};
    trial.place_bytes(a.control, &control, sizeof control);
    const auto expect = [&](size_t field, Type type, const Values &values) {
        trial.expect_raw(a.control, type, values, type == Type::I32 ? 0 : 1e-6, field);
    };
    expect(offsetof(sfit_control, squares), Type::F64, {0});
    if (overflowed) {
        expect(offsetof(sfit_control, loss_scale), Type::F32, {4});
        expect(offsetof(sfit_control, clean_steps), Type::I32, {0, 1});
        return;
    }
    const double norm = 2 * (1 + a.correction);
    const double clip =
        a.optimizer.clip_norm == 0 ? 1 : std::min(1.0, a.optimizer.clip_norm / norm);
    const sfit_update_rule r = sfit_optimizer_rule(&a.optimizer, 3, (1 + a.correction) * clip / 8);
    const double counted = a.dynamic_scale ? clean + 1 : clean;
    expect(offsetof(sfit_control, updates), Type::I32, {3});
    expect(offsetof(sfit_control, lr), Type::F64, {a.optimizer.lr});
    expect(offsetof(sfit_control, loss_scale), Type::F32, {grows ? 16.0 : 8.0});
    expect(offsetof(sfit_control, clean_steps), Type::I32, {grows ? 0 : counted});
    expect(offsetof(sfit_control, rule), Type::F32,
           {r.gradient_factor, r.l2, r.shrink, r.keep1, r.take1, r.keep2, r.take2, r.step_size,
            r.eps, r.second_correction});
    expect(offsetof(sfit_control, rule.nesterov), Type::I32, {r.nesterov ? 1.0 : 0.0});
}

} // namespace

void update_cases(Maker &make) {
    for (int turn = 0; turn < 36; turn++) {
        const int32_t rows = turn < 12 ? 151 : make.between(1, 3);
        const sfit_tensor shape = tensor_of({rows, 1, 1, 1, turn < 12 ? 67 : make.channels()});
        update_case(make, shape, turn);
        squares_case(make, shape);
        control_case(make, turn);
        if (turn % 4 == 0) {
            not_finite_case(make, shape);
        }
    }
}

} // namespace op_cases
