// Adaptive pools, group and layer norm, the weighted sums over timesteps, and the small
// ops around a recurrent map.
#include "tests/ops/trial.h"

#include <algorithm>
#include <map>

namespace op_cases {
namespace {

// A parameter's gradient, which starts with something to add to.
void expect_added(Maker &make, Trial &trial, sfit_tensor &operand, Values terms) {
    const Values old = make.floats(terms.size());
    for (size_t i = 0; i < terms.size(); i++) {
        terms[i] += old[i];
    }
    trial.place_channels(operand, terms.size(), old);
    trial.expect(operand, terms);
}

// The elements of x under one of y, in row order.
std::vector<size_t> adaptive_window(const sfit_tensor &x, const sfit_tensor &y, const Place &at) {
    const auto covers = [](int64_t output, int64_t outputs, int64_t input, int64_t inputs) {
        return output * inputs < (input + 1) * outputs && input * outputs < (output + 1) * inputs;
    };
    std::vector<size_t> window;
    for (int64_t pixel = 0; pixel < sfit_pixels(&x); pixel++) {
        if (covers(at.pixel / y.width, y.height, pixel / x.width, x.height) &&
            covers(at.pixel % y.width, y.width, pixel % x.width, x.width)) {
            window.push_back(index_of(x, at.sample, at.step, pixel, at.channel));
        }
    }
    return window;
}

void adaptive_pool_cases(Maker &make, int turn) {
    const bool average = turn / 3 % 2 == 0;
    Shape shape = {make.between(1, 2), make.between(1, 2), make.between(1, 7), make.between(1, 7),
                   make.channels()};
    const sfit_tensor x = make.any(shape, turn);
    const sfit_tensor dx = tensor_of(shape, make.real);
    shape.height = make.between(1, 5);
    shape.width = make.between(1, 5);
    const sfit_tensor dy = tensor_of(shape, make.real);
    const Values input = make.fill(x);
    const Values gradient = make.fill(dy);
    Values pooled(gradient.size());
    Values spread(input.size());
    for (size_t i = 0; i < pooled.size(); i++) {
        std::vector<size_t> window = adaptive_window(x, dy, place_of(dy, i));
        if (!average) {
            window = {*std::max_element(window.begin(), window.end(),
                                        [&](size_t a, size_t b) { return input[a] < input[b]; })};
        }
        for (const size_t j : window) {
            pooled[i] += input[j] / static_cast<double>(window.size());
            spread[j] += gradient[i] / static_cast<double>(window.size());
        }
    }
    for (const sfit_op_kind kind : {SFIT_OP_POOL, SFIT_OP_POOL_BACKWARD}) {
        Trial &trial = make.add(kind);
        sfit_pool_args &a = trial.op.pool;
        a.adaptive = true;
        a.pooling = average ? SFIT_POOL_AVERAGE : SFIT_POOL_MAX;
        a.window = {{x.height, x.width}, {1, 1}, {0, 0}};
        if (kind == SFIT_OP_POOL || !average) {
            trial.place(a.x, x, input);
        }
        if (kind == SFIT_OP_POOL) {
            make.output(trial, a.y, average ? dy : tensor_of(shape, x.storage, x.scale), pooled);
        } else {
            trial.op.accumulate = make.coin();
            trial.place(a.y, dy, gradient);
            make.output(trial, a.dx, dx, spread);
        }
    }
}

struct Normalised {
    Values y, dx, gamma_gradient, beta_gradient;
};

Normalised normalise(const sfit_tensor &t, const sfit_norm_sets &sets, const Values &x,
                     const Values &dy, const Values &gamma, const Values &beta) {
    std::map<std::tuple<int64_t, int64_t, int64_t>, std::vector<size_t>> members;
    for (size_t i = 0; i < x.size(); i++) {
        const Place at = place_of(t, i);
        members[{at.sample * t.steps + at.step, sets.each_position ? at.pixel : 0,
                 at.channel / (t.channels / sets.groups)}]
            .push_back(i);
    }
    Normalised result = {x, x, Values(gamma.size()), Values(gamma.size())};
    for (const auto &entry : members) {
        const std::vector<size_t> &set = entry.second;
        const auto mean_of = [&](const auto &term) {
            double sum = 0;
            for (const size_t i : set) {
                sum += term(i);
            }
            return sum / static_cast<double>(set.size());
        };
        const auto own = [&](size_t i) {
            const Place at = place_of(t, i);
            return at.channel * sets.channel_stride + at.pixel * sets.pixel_stride;
        };
        const double mean = mean_of([&](size_t i) { return x[i]; });
        const double deviation =
            std::sqrt(mean_of([&](size_t i) { return std::pow(x[i] - mean, 2); }) + sets.eps);
        const auto xhat = [&](size_t i) { return (x[i] - mean) / deviation; };
        const auto g = [&](size_t i) { return dy[i] * gamma[own(i)]; };
        const double mean_g = mean_of(g);
        const double mean_g_xhat = mean_of([&](size_t i) { return g(i) * xhat(i); });
        for (const size_t i : set) {
            result.y[i] = xhat(i) * gamma[own(i)] + beta[own(i)];
            result.dx[i] = (g(i) - mean_g - xhat(i) * mean_g_xhat) / deviation;
            result.gamma_gradient[own(i)] += dy[i] * xhat(i);
            result.beta_gradient[own(i)] += dy[i];
        }
    }
    return result;
}

// A group norm, and the layer norms over channels, a frame and positions, in turn.
void frame_norm_cases(Maker &make, int turn) {
    Shape shape = some_shape(make, turn);
    const int kind = turn / 4 % 4;
    const int32_t groups = kind == 0 ? make.between(1, 3) : 1;
    shape.channels = groups * std::max(shape.channels / groups, 3);
    shape.width = std::max(shape.width, kind == 3 ? 3 : 1);
    const int32_t pixels = shape.height * shape.width;
    const sfit_norm_sets all[] = {{groups, false, 1, 0, 0.01},
                                  {1, true, 1, 0, 0.01},
                                  {1, false, pixels, 1, 0.01},
                                  {shape.channels, false, 0, 1, 0.01}};
    const sfit_norm_sets sets = all[kind];
    const size_t count = size_t{1} * (kind < 3 ? shape.channels : 1) * (kind > 1 ? pixels : 1);
    const bool has_gamma = turn % 5 > 0;
    const bool has_beta = turn % 5 > 1;
    const sfit_tensor x = make.any(shape, turn);
    const sfit_tensor real = tensor_of(shape, make.real);
    const Values input = make.fill(x);
    const Values dy = make.fill(real);
    const Values gamma = has_gamma ? make.floats(count) : Values(count, 1);
    const Values beta = has_beta ? make.floats(count) : Values(count);
    const Normalised result = normalise(x, sets, input, dy, gamma, beta);
    for (const sfit_op_kind op : {SFIT_OP_FRAME_NORM, SFIT_OP_FRAME_NORM_BACKWARD}) {
        Trial &trial = make.add(op);
        sfit_frame_norm_args &a = trial.op.frame_norm;
        a.sets = sets;
        trial.place(a.x, x, input);
        if (has_gamma) {
            trial.place_channels(a.gamma, count, gamma);
        }
        if (op == SFIT_OP_FRAME_NORM) {
            if (has_beta) {
                trial.place_channels(a.beta, count, beta);
            }
            make.output(trial, a.y, real, result.y);
            continue;
        }
        trial.op.accumulate = make.coin();
        trial.place(a.y, real, dy);
        if (turn % 5 < 4) {
            make.output(trial, a.dx, real, result.dx);
        }
        if (has_gamma) {
            expect_added(make, trial, a.gamma_gradient, result.gamma_gradient);
        }
        if (has_beta) {
            expect_added(make, trial, a.beta_gradient, result.beta_gradient);
        }
    }
}

// One chunk of a longer time.
struct Mixture {
    sfit_mixing how;
    int32_t first, timesteps, truncate;
    sfit_tensor x_shape, past_shape;
    Values lengths, x, dy, weight, bias, state_in, carry_in;
    Values y, dx, weight_gradient, bias_gradient, state_out, carry_out;

    // Steps count from the chunk's first. The earlier ones lie in `before`.
    double &at(Values &before, Values &chunk, Place place, int64_t step) const {
        const sfit_tensor &t = step < 0 ? past_shape : x_shape;
        const int64_t own = step < 0 ? step + t.steps : step;
        return (step < 0 ? before
                         : chunk)[index_of(t, place.sample, own, place.pixel, place.channel)];
    }

    [[nodiscard]] bool lives(const Place &place, int64_t step) const {
        return step < 0 || static_cast<double>(first + step) < lengths[place.sample];
    }

    void mix_into(size_t i) {
        const Place place = place_of(x_shape, i);
        const int64_t t = first + place.step;
        y[i] = bias[how.sliding ? 0 : t];
        bias_gradient[how.sliding ? 0 : t] += dy[i];
        for (int64_t u = 0; u < timesteps; u++) {
            if ((how.band > 0 && (u > t || t - u >= how.band)) || !lives(place, u - first)) {
                continue;
            }
            const size_t own = how.sliding ? how.band - 1 - (t - u) : t * timesteps + u;
            const double input = at(state_in, x, place, u - first);
            y[i] += weight[own] * input;
            weight_gradient[own] += dy[i] * input;
            if (truncate == 0 || u / truncate == t / truncate) {
                at(carry_out, dx, place, u - first) += weight[own] * dy[i];
            }
        }
    }

    void hand_over(size_t i) {
        const Place place = place_of(past_shape, i);
        const int64_t step = x_shape.steps - past_shape.steps + place.step;
        if (lives(place, step)) {
            state_out[i] = at(state_in, x, place, step);
            at(carry_out, dx, place, step) += carry_in[i];
        }
    }
};

Mixture some_mixture(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    Mixture m{};
    m.how = {turn / 4 % 3 == 0 ? 0 : make.between(1, 4), turn / 4 % 3 == 2};
    m.first = m.how.band > 0 ? make.between(0, 4) : 0;
    m.timesteps = m.first + shape.steps + (m.how.band > 0 ? make.between(0, 1) : 0);
    m.truncate = turn % 5 == 4 ? make.between(1, 3) : 0;
    m.x_shape = make.any(shape, turn);
    m.past_shape = tensor_of(with_steps(shape, std::max(m.how.band - 1, 0)));
    m.lengths = turn % 5 == 3 ? make.lengths(shape.samples, m.timesteps)
                              : Values(shape.samples, m.timesteps);
    m.x = make.fill(m.x_shape);
    m.dy = make.fill(tensor_of(shape, make.real));
    m.weight = make.floats(m.how.sliding ? m.how.band : m.timesteps * m.timesteps);
    m.bias = make.floats(m.how.sliding ? 1 : m.timesteps);
    m.state_in = make.fill(m.past_shape);
    for (size_t i = 0; i < m.state_in.size(); i++) {
        m.state_in[i] *= place_of(m.past_shape, i).step + m.first >= m.past_shape.steps ? 1 : 0;
    }
    m.carry_in = make.fill(m.past_shape);
    m.y = m.dx = Values(m.x.size());
    m.state_out = m.carry_out = Values(m.state_in.size());
    m.weight_gradient.resize(m.weight.size());
    m.bias_gradient.resize(m.bias.size());
    for (size_t i = 0; i < m.x.size(); i++) {
        m.mix_into(i);
    }
    for (size_t i = 0; i < m.state_in.size(); i++) {
        m.hand_over(i);
    }
    return m;
}

Trial &add_mix(Maker &make, sfit_op_kind kind, const Mixture &m) {
    Trial &trial = make.add(kind);
    sfit_mix_args &a = trial.op.mix;
    a.how = m.how;
    a.truncate = m.truncate;
    trial.op.at.first_step = m.first;
    trial.op.at.timesteps = m.timesteps;
    trial.place(a.x, m.x_shape, m.x);
    trial.place_channels(a.weight, m.weight.size(), m.weight);
    if (*std::min_element(m.lengths.begin(), m.lengths.end()) < m.timesteps) {
        trial.place_raw(a.lengths, Type::I32, m.lengths.size(), m.lengths);
    }
    if (m.first > 0 && !m.state_in.empty()) {
        trial.place_fixed(a.state_in, m.past_shape, m.state_in);
    }
    return trial;
}

void mix_cases(Maker &make, int turn) {
    const Mixture m = some_mixture(make, turn);
    sfit_tensor real = m.x_shape;
    real.storage = make.real;
    real.scale = 1;
    Trial &forward = add_mix(make, SFIT_OP_MIX, m);
    sfit_mix_args &f = forward.op.mix;
    forward.place_channels(f.bias, m.bias.size(), m.bias);
    make.output(forward, f.y, real, m.y);

    Trial &backward = add_mix(make, SFIT_OP_MIX_BACKWARD, m);
    sfit_mix_args &b = backward.op.mix;
    backward.op.accumulate = make.coin();
    backward.place(b.y, real, m.dy);
    make.output(backward, b.dx, real, m.dx);
    if (turn % 7 > 0) {
        expect_added(make, backward, b.weight_gradient, m.weight_gradient);
        expect_added(make, backward, b.bias_gradient, m.bias_gradient);
    }
    if (m.state_in.empty()) {
        return;
    }
    if (m.first > 0 && make.coin()) {
        forward.alias(f.state_out, f.state_in);
    } else {
        forward.place_fixed(f.state_out, m.past_shape);
    }
    forward.expect(f.state_out, m.state_out);
    backward.place_fixed(b.carry, m.past_shape, m.carry_in);
    backward.expect(b.carry, m.carry_out);
}

// RECALL from a state or its start, with or without an input before it, and RESTORE of either part.
void recall_cases(Maker &make, int turn) {
    const Shape shape = some_shape(make, turn);
    const bool with_input = turn % 2 == 0;
    Shape joined = with_steps(shape, 1);
    joined.channels *= with_input ? 2 : 1;
    const sfit_tensor states = tensor_of(shape);
    const sfit_tensor input = make.any(shape, turn);
    const sfit_tensor real = tensor_of(joined, make.real);
    const sfit_tensor source = with_input ? real : make.any(joined, turn);
    const Values held = make.fill(tensor_of(shape, source.storage, source.scale));
    const Values given = make.fill(input);
    Trial &recall = make.add(SFIT_OP_RECALL);
    sfit_recall_args &a = recall.op.recall;
    a.step = make.between(0, shape.steps - 1);
    a.x2_step = make.between(0, shape.steps - 1);
    a.start = source.scale;
    if (turn % 5 > 0) {
        recall.place(a.map.x, states, held);
    } else {
        recall.describe(a.map.x, states);
    }
    if (with_input) {
        recall.place(a.map.x2, input, given);
    }
    Values recalled(count_of(source), a.start);
    for (size_t i = 0; i < recalled.size(); i++) {
        const Place at = place_of(source, i);
        const int64_t own = at.channel - a.map.x2.channels;
        if (own < 0) {
            recalled[i] = given[index_of(input, at.sample, a.x2_step, at.pixel, at.channel)];
        } else if (turn % 5 > 0) {
            recalled[i] = held[index_of(states, at.sample, a.step, at.pixel, own)];
        }
    }
    make.output(recall, a.map.y, source, recalled);

    Trial &restore = make.add(SFIT_OP_RESTORE);
    sfit_recall_args &b = restore.op.recall;
    const sfit_tensor y = make.coin() ? states : tensor_of(shape, make.real);
    const Values returned = make.fill(real);
    restore.op.accumulate = true;
    b.step = a.step;
    b.first_channel = with_input && make.coin() ? shape.channels : 0;
    restore.place(b.map.x, real, returned);
    Values terms(count_of(y));
    for (size_t i = 0; i < terms.size(); i++) {
        const Place at = place_of(y, i);
        const size_t from = index_of(real, at.sample, 0, at.pixel, b.first_channel + at.channel);
        terms[i] = at.step == b.step ? returned[from] : 0;
    }
    make.output(restore, b.map.y, y, terms);
}

void diagonal_case(Maker &make, int32_t rows, int32_t columns) {
    const sfit_tensor weight = tensor_of({rows, 1, 1, 1, columns});
    Values values = make.fill(weight);
    Trial &trial = make.add(SFIT_OP_CLEAR_DIAGONAL);
    trial.place_fixed(trial.op.map.y, weight, values);
    for (int32_t row = 0; row < rows; row++) {
        values[index_of(weight, row, 0, 0, columns - rows + row)] = 0;
    }
    trial.expect(trial.op.map.y, values, 0);
}

} // namespace

void frame_cases(Maker &make) {
    for (int turn = 0; turn < 36; turn++) {
        adaptive_pool_cases(make, turn);
        frame_norm_cases(make, turn);
        mix_cases(make, turn);
        recall_cases(make, turn);
    }
    diagonal_case(make, 130, 130);
    diagonal_case(make, 5, 10);
}

} // namespace op_cases
