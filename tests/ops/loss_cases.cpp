// The losses, against a reference that sees the whole of time at once.
#include "tests/ops/trial.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

namespace op_cases {
namespace {

struct Loss {
    sfit_loss_type type;
    sfit_over_time over_time;
    float smoothing;
    sfit_tensor shape, targets_shape; // of all the steps
    Values x;
    Values labels, targets, lengths; // each may be empty

    [[nodiscard]] bool each() const {
        return over_time == SFIT_OVER_EACH;
    }
    [[nodiscard]] size_t frame() const {
        return sfit_pixels(&shape) * shape.channels;
    }
    [[nodiscard]] int64_t length(int64_t sample) const {
        return lengths.empty() ? shape.steps : std::lround(lengths[sample]);
    }
    [[nodiscard]] double time_factor(int64_t sample) const {
        return over_time == SFIT_OVER_MEAN || each() ? 1 / static_cast<double>(length(sample)) : 1;
    }
    [[nodiscard]] Values frame_of(int64_t sample, int64_t step) const {
        const double *first = &x[index_of(shape, sample, step, 0, 0)];
        return {first, first + frame()};
    }
    [[nodiscard]] double target(const Place &at) const {
        const double given =
            targets.empty()
                ? static_cast<double>(at.channel == std::lround(labels[at.sample]))
                : targets[planar_index(targets_shape, at, targets_shape.steps > 1 ? at.step : 0)];
        return (1 - double{smoothing}) * given + double{smoothing} / shape.channels;
    }
};

Values softmax(const double *logits, int32_t count) {
    double sum = 0;
    for (int32_t c = 0; c < count; c++) {
        sum += std::exp(logits[c]);
    }
    Values probabilities;
    for (int32_t c = 0; c < count; c++) {
        probabilities.push_back(std::exp(logits[c]) / sum);
    }
    return probabilities;
}

struct Judged {
    double loss;
    Values gradient;
};

Judged judge_frame(const Loss &l, int64_t sample, int64_t step, const Values &frame) {
    const int32_t channels = l.shape.channels;
    const auto pixels = static_cast<double>(sfit_pixels(&l.shape));
    Judged j = {0, Values(frame.size())};
    for (int64_t pixel = 0; pixel < sfit_pixels(&l.shape); pixel++) {
        const double *values = &frame[pixel * channels];
        double *gradient = &j.gradient[pixel * channels];
        const Values p = softmax(values, channels);
        double mass = 0;
        for (int32_t c = 0; c < channels; c++) {
            mass += l.target({sample, step, pixel, c});
        }
        for (int32_t c = 0; c < channels; c++) {
            const double target = l.target({sample, step, pixel, c});
            const double error = values[c] - target;
            const bool mse = l.type == SFIT_MSE;
            j.loss += (mse ? error * error / channels : -target * std::log(p[c])) / pixels;
            gradient[c] = (mse ? 2 * error / channels : mass * p[c] - target) / pixels;
        }
    }
    return j;
}

// What LOSS_GATHER holds after some steps.
struct Gathered {
    Values reduced, when, loss;
};

Gathered gather(const Loss &l, int32_t steps) {
    if (steps == 0) {
        return {};
    }
    const size_t count = l.shape.samples * l.frame();
    Gathered g = {Values(count), Values(count), Values(l.shape.samples)};
    for (int64_t sample = 0; sample < l.shape.samples; sample++) {
        for (int64_t step = 0; step < sfit_min(steps, l.length(sample)); step++) {
            const Values frame = l.frame_of(sample, step);
            for (size_t i = 0; i < frame.size(); i++) {
                double &held = g.reduced[sample * l.frame() + i];
                if (l.over_time != SFIT_OVER_MAX) {
                    held = (l.over_time == SFIT_OVER_LAST ? 0 : held) + frame[i];
                } else if (step == 0 || frame[i] > held) {
                    held = frame[i];
                    g.when[sample * l.frame() + i] = static_cast<double>(step);
                }
            }
            g.loss[sample] += l.each() ? judge_frame(l, sample, step, frame).loss : 0;
        }
    }
    return g;
}

Values reduced_frame(const Loss &l, const Gathered &all, int64_t sample) {
    Values frame(l.frame());
    for (size_t i = 0; i < frame.size(); i++) {
        frame[i] = all.reduced[sample * l.frame() + i] * l.time_factor(sample);
    }
    return frame;
}

Trial &add_loss(Maker &make, sfit_op_kind kind, const Loss &l, const Gathered &g,
                bool has_targets = true) {
    Trial &trial = make.add(kind);
    sfit_loss_args &a = trial.op.loss;
    const size_t count = l.shape.samples * l.frame();
    a.type = l.type;
    a.over_time = l.over_time;
    a.label_smoothing = l.smoothing;
    trial.op.at.timesteps = l.shape.steps;
    trial.op.at.batch = l.shape.samples + 1;
    if (has_targets && l.targets.empty()) {
        trial.place_raw(a.labels, Type::I32, l.labels.size(), l.labels);
    } else if (has_targets) {
        trial.place_unaligned(a.targets, l.targets_shape, l.targets);
    }
    if (!l.lengths.empty()) {
        trial.place_raw(a.lengths, Type::I32, l.lengths.size(), l.lengths);
    }
    if (kind != SFIT_OP_LOSS_BACKWARD || !l.each()) {
        trial.place_raw(a.reduced, Type::F64, count, g.reduced);
    }
    if (l.over_time == SFIT_OVER_MAX) {
        trial.place_raw(a.when, Type::I32, count, g.when);
    }
    std::vector<sfit_sample_result> results(l.shape.samples, {NAN, NAN, -1, -1});
    for (size_t i = 0; l.each() && i < g.loss.size(); i++) {
        results[i].loss = g.loss[i];
    }
    trial.place_bytes(a.results, results.data(), results.size() * sizeof results[0]);
    return trial;
}

void expect_results(Trial &trial, size_t field, Type type, const Values &values) {
    trial.expect_raw(trial.op.loss.results, type, values, type == Type::I32 ? 0 : ROUNDING, field,
                     sizeof(sfit_sample_result));
}

Values window_of(const Loss &l, const Values &values, int32_t first, int32_t steps) {
    Values window;
    for (int64_t sample = 0; sample < l.shape.samples; sample++) {
        const double *begin = &values[index_of(l.shape, sample, first, 0, 0)];
        window.insert(window.end(), begin, begin + steps * l.frame());
    }
    return window;
}

void gather_case(Maker &make, const Loss &l, int32_t first, const sfit_tensor &window) {
    Trial &trial = add_loss(make, SFIT_OP_LOSS_GATHER, l, gather(l, first));
    sfit_loss_args &a = trial.op.loss;
    const Gathered after = gather(l, first + window.steps);
    trial.op.at.first_step = first;
    trial.place(a.x, window, window_of(l, l.x, first, window.steps));
    trial.expect_raw(a.reduced, Type::F64, after.reduced, 1e-12);
    if (l.over_time == SFIT_OVER_MAX) {
        trial.expect_raw(a.when, Type::I32, after.when, 0);
    }
    expect_results(trial, offsetof(sfit_sample_result, loss), Type::F64,
                   l.each() ? after.loss : Values(after.loss.size(), ANYTHING));
}

double place_among(const Values &values, int64_t label) {
    std::vector<int64_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t a, int64_t b) { return values[a] > values[b]; });
    return static_cast<double>(std::find(order.begin(), order.end(), label) - order.begin());
}

void finish_case(Maker &make, const Loss &l, const Gathered &all, bool has_targets) {
    Trial &trial = add_loss(make, SFIT_OP_LOSS, l, all, has_targets);
    trial.describe(trial.op.loss.x, l.shape);
    Values losses, scores, classes, places;
    for (int64_t sample = 0; sample < l.shape.samples; sample++) {
        const Values frame = reduced_frame(l, all, sample);
        const double loss = l.each() ? all.loss[sample] * l.time_factor(sample)
                                     : judge_frame(l, sample, 0, frame).loss;
        const bool classifies = sfit_pixels(&l.shape) == 1;
        const auto best = std::max_element(frame.begin(), frame.end()) - frame.begin();
        const bool is_placed = classifies && has_targets && !l.labels.empty();
        places.push_back(is_placed ? place_among(frame, std::lround(l.labels[sample])) : 0);
        losses.push_back(has_targets ? loss : 0);
        scores.push_back(classifies ? softmax(frame.data(), l.shape.channels)[best] : 0);
        classes.push_back(classifies ? static_cast<double>(best) : 0);
    }
    expect_results(trial, offsetof(sfit_sample_result, loss), Type::F64, losses);
    expect_results(trial, offsetof(sfit_sample_result, score), Type::F32, scores);
    expect_results(trial, offsetof(sfit_sample_result, predicted), Type::I32, classes);
    expect_results(trial, offsetof(sfit_sample_result, place), Type::I32, places);
    expect_results(trial, offsetof(sfit_sample_result, place) + 4, Type::I32,
                   Values(places.size()));
}

// Of the sum of the samples' losses, for all of time.
Values loss_gradient(const Loss &l, const Gathered &all, double scale) {
    Values dx(l.x.size());
    for (int64_t sample = 0; sample < l.shape.samples; sample++) {
        for (int64_t step = 0; step < l.length(sample); step++) {
            const Values frame =
                l.each() ? l.frame_of(sample, step) : reduced_frame(l, all, sample);
            const Values gradient = judge_frame(l, sample, step, frame).gradient;
            for (size_t i = 0; i < frame.size(); i++) {
                const bool passed_over =
                    (l.over_time == SFIT_OVER_LAST && step < l.length(sample) - 1) ||
                    (l.over_time == SFIT_OVER_MAX &&
                     step != std::lround(all.when[sample * l.frame() + i]));
                dx[index_of(l.shape, sample, step, 0, 0) + i] =
                    passed_over ? 0 : gradient[i] * l.time_factor(sample) * scale;
            }
        }
    }
    return dx;
}

void backward_case(Maker &make, const Loss &l, const Gathered &all, int32_t first,
                   sfit_tensor window) {
    Trial &trial = add_loss(make, SFIT_OP_LOSS_BACKWARD, l, all);
    sfit_loss_args &a = trial.op.loss;
    sfit_position &at = trial.op.at;
    sfit_control control{};
    control.loss_scale = make.coin() ? 64 : 1024;
    trial.op.accumulate = make.between(0, 3) == 0;
    at.first_step = first;
    at.loss_batch = make.coin() ? 3 * at.batch : 0;
    trial.place_bytes(a.control, &control, sizeof control);
    if (l.each()) {
        trial.place(a.x, window, window_of(l, l.x, first, window.steps));
    }
    const auto divisor = static_cast<double>(std::max(at.batch, at.loss_batch));
    const Values dx = loss_gradient(l, all, control.loss_scale / divisor);
    window.storage = make.real;
    window.scale = 1;
    make.output(trial, a.dx, window, window_of(l, dx, first, window.steps));
}

// Classes, and then frames: the large ones have several stripes of terms.
Shape loss_shape(Maker &make, int turn) {
    if (turn < 5) {
        return {7, make.between(1, 5), 1, 1, 1000};
    }
    if (turn < 60) {
        return {make.between(1, 4), make.between(1, 5), 1, 1, make.channels() + 1};
    }
    if (turn < 70) {
        return {2, 3, 23, 29, make.between(2, 9)};
    }
    return {make.between(1, 3), make.between(1, 4), make.between(1, 3), make.between(2, 4),
            turn < 75 ? 300 : make.channels()};
}

// Nothing past a sample's length may count, so NaNs lie there.
void cut_to_lengths(Maker &make, Loss &l) {
    l.lengths = make.lengths(l.shape.samples, l.shape.steps);
    for (size_t i = 0; i < l.x.size(); i++) {
        const Place at = place_of(l.shape, i);
        if (at.step >= l.length(at.sample) && !sfit_is_packed(l.shape.storage)) {
            l.x[i] = NAN;
        }
        if (at.step >= l.length(at.sample) && !l.targets.empty() && l.targets_shape.steps > 1) {
            l.targets[planar_index(l.targets_shape, at, at.step)] = NAN;
        }
    }
}

Loss some_loss(Maker &make, int turn) {
    const Shape shape = loss_shape(make, turn);
    Loss l{};
    l.type = turn / 5 % 2 == 0 ? SFIT_CROSS_ENTROPY : SFIT_MSE;
    l.over_time = static_cast<sfit_over_time>(turn % 5);
    l.smoothing = make.coin() ? 0.1F : 0;
    l.shape = make.any(shape, turn);
    l.x = make.fill(l.shape);
    if (turn < 30) {
        for (int32_t sample = 0; sample < shape.samples; sample++) {
            l.labels.push_back(make.between(0, shape.channels - 1));
        }
    } else {
        l.targets_shape = tensor_of(l.each() && turn % 4 > 0 ? shape : with_steps(shape, 1));
        l.targets = make.floats(count_of(l.targets_shape), 0, 1);
    }
    if (turn / 10 % 2 == 1) {
        cut_to_lengths(make, l);
    }
    return l;
}

} // namespace

void loss_cases(Maker &make) {
    for (int turn = 0; turn < 100; turn++) {
        const Loss l = some_loss(make, turn);
        const Gathered all = gather(l, l.shape.steps);
        const int32_t first = make.between(0, l.shape.steps - 1);
        sfit_tensor window = l.shape;
        window.steps = make.between(1, l.shape.steps - first);
        gather_case(make, l, first, window);
        finish_case(make, l, all, turn % 7 > 0);
        backward_case(make, l, all, first, window);
    }
    activity_cases(make);
}

} // namespace op_cases
