// The fused cell.
#include "tests/ops/formula_reference.h"
#include "tests/ops/neuron_reference.h"
#include "tests/ops/norm_groups.h"

#include <algorithm>

namespace op_cases {
namespace {

// Inputs are drawn again until no membrane is this near the threshold, where rounding decides.
constexpr double MARGIN = 2e-4;

// A sum that may cancel, whose rounding goes with the size of its terms.
struct Sum {
    double total, squares;
};

struct Cell {
    Batch batch;
    ReferenceNeuron neuron{};
    sfit_cell_args args{};
    bool ties = false; // every value is exact in any precision, and many lie right at the threshold
    bool is_common = false; // it has nothing that would keep a GPU from its fast kernels
    // `wide` is z with y's steps, and `neurons` has one step.
    sfit_tensor z_shape{}, y_shape{}, wide{}, neurons{}, state_shape{};
    Values z{}, statistics{}, gamma{}, beta{}, state_in{}, carry_in{}, dy{};
    Values bias{}, rate_gradient{}; // empty if there is none
    Values h{}, spikes{}, d{};      // shaped as `wide`
    Values y{}, state_out{}, carry_out{};
    std::array<Sum, SFIT_LEARNED_KINDS> learned{};

    [[nodiscard]] size_t z_index(const Place &at, int64_t step) const {
        return index_of(z_shape, at.sample, z_shape.steps == 1 ? 0 : step, at.pixel, at.channel);
    }
    [[nodiscard]] size_t wide_index(const Place &at, int64_t step) const {
        return index_of(wide, at.sample, step, at.pixel, at.channel);
    }
    [[nodiscard]] size_t first(const Place &at, int64_t step) const {
        return first_of(z_shape, args.per_step, step, at.channel);
    }
    [[nodiscard]] double xhat(const Place &at, int64_t step) const {
        const size_t i = first(at, step);
        return (z[z_index(at, step)] - statistics[i]) * statistics[i + z_shape.channels];
    }
    [[nodiscard]] double input(const Place &at, int64_t step) const {
        return args.has_norm ? xhat(at, step) * gamma[at.channel] + beta[at.channel]
                             : z[z_index(at, step)] + (bias.empty() ? 0 : bias[at.channel]);
    }
    [[nodiscard]] size_t state_index(const Place &at, int64_t plane) const {
        return index_of(state_shape, at.sample, plane, at.pixel, at.channel);
    }
    [[nodiscard]] double state(const Place &at, int64_t plane) const {
        if (state_in.empty() || plane >= state_shape.steps) {
            return plane == 0 ? args.neuron.initial : 0;
        }
        return state_in[state_index(at, plane)];
    }
    [[nodiscard]] bool counts(const Place &at, int64_t step) const {
        return is_common || batch.has(at.sample, step);
    }
    [[nodiscard]] bool reaches_output(const Place &at) const {
        return at.pixel / wide.width < y_shape.height * args.pool_size[0] &&
               at.pixel % wide.width < y_shape.width * args.pool_size[1];
    }
};

// Returns the step at which the neuron came too near the threshold or a ReLU's corner, or -1.
int64_t run_neuron(Cell &c, const Place &at) {
    const auto &[decay, synapse, threshold] = c.neuron.parameters;
    NeuronRun run = {{decay, synapse, threshold}, c.state(at, 0), c.state(at, 1), {}, {}, 0};
    for (int64_t step = 0; step < c.wide.steps; step++) {
        const double x = c.input(at, step);
        take_step(c.neuron, run, x);
        if (c.args.has_neuron && !c.ties && run.margin < MARGIN) {
            return step;
        }
        const double h = c.args.has_neuron ? run.h.value : x;
        if (c.args.rectifies && std::fabs(h) < MARGIN) {
            return step;
        }
        c.h[c.wide_index(at, step)] = h;
        c.spikes[c.wide_index(at, step)] = run.spike.value;
    }
    for (int64_t plane = 0; plane < c.state_shape.steps; plane++) {
        const double value = plane == 0 ? run.v.value : run.current.value;
        c.state_out[c.state_index(at, plane)] = c.reaches_output(at) ? value : ANYTHING;
    }
    return -1;
}

// Makes y, and leaves in d the gradient of each neuron's output.
void pool_outputs(Cell &c) {
    const int32_t *size = c.args.pool_size;
    const bool spikes = c.args.has_neuron && !c.args.emit_membrane;
    for (size_t i = 0; i < c.y.size(); i++) {
        const Place at = place_of(c.y_shape, i);
        std::vector<size_t> window;
        for (int32_t k = 0; k < size[0] * size[1]; k++) {
            const int64_t pixel =
                (at.pixel / c.y_shape.width * size[0] + k / size[1]) * c.wide.width +
                at.pixel % c.y_shape.width * size[1] + k % size[1];
            window.push_back(index_of(c.wide, at.sample, at.step, pixel, at.channel));
        }
        if (c.args.pooling == SFIT_POOL_MAX) {
            window = {*std::max_element(window.begin(), window.end(), [&](size_t a, size_t b) {
                return c.spikes[a] < c.spikes[b];
            })};
        }
        for (const size_t j : window) {
            if (c.args.rectifies && c.h[j] < 0) {
                continue;
            }
            c.y[i] += (spikes ? c.spikes[j] : c.h[j]) / static_cast<double>(window.size());
            c.d[j] = c.dy[i] / static_cast<double>(window.size());
        }
    }
}

// Turns d into the gradient of the neuron's input.
void run_neuron_backward(Cell &c, const Place &at, Tape &tape) {
    tape.clear();
    const Var first_state[] = {tape.input(c.state(at, 0)), tape.input(c.state(at, 1))};
    NeuronRun run = {{}, first_state[0], first_state[1], {}, {}, 0};
    for (int kind = 0; kind < SFIT_LEARNED_KINDS; kind++) {
        run.parameters[kind] = tape.input(c.neuron.parameters[kind]);
    }
    std::vector<Var> inputs(c.wide.steps);
    for (int64_t step = 0; step < c.wide.steps; step++) {
        inputs[step] = tape.input(c.input(at, step));
        take_step(c.neuron, run, inputs[step]);
        tape.seed(c.args.emit_membrane ? run.h : run.spike, c.d[c.wide_index(at, step)]);
        if (!c.rate_gradient.empty() && c.counts(at, step)) {
            tape.seed(run.spike, c.rate_gradient[0]);
        }
        if (c.args.truncate > 0 && (c.batch.first_step + step + 1) % c.args.truncate == 0) {
            run.v = run.v.value;
            run.current = run.current.value;
        }
    }
    const bool carries = !c.carry_in.empty() && c.reaches_output(at);
    for (int64_t plane = 0; carries && plane < c.state_shape.steps; plane++) {
        tape.seed(plane == 0 ? run.v : run.current, c.carry_in[c.state_index(at, plane)]);
    }
    tape.run_backward();
    for (int64_t step = 0; step < c.wide.steps; step++) {
        c.d[c.wide_index(at, step)] = tape.gradient(inputs[step]);
    }
    for (int64_t plane = 0; plane < c.state_shape.steps; plane++) {
        c.carry_out[c.state_index(at, plane)] =
            carries ? tape.gradient(first_state[plane]) : ANYTHING;
    }
    for (int kind = 0; kind < SFIT_LEARNED_KINDS; kind++) {
        const double term = tape.gradient(run.parameters[kind]);
        c.learned[kind].total += term;
        c.learned[kind].squares += term * term;
    }
}

double draw_input(Maker &make, const Cell &c) {
    return c.ties ? make.between(0, 4) / 4.0 : rounded(make.uniform(-0.5, 1.5), make.real);
}

void simulate(Maker &make, Cell &c) {
    const size_t states = count_of(c.state_shape);
    c.z.resize(count_of(c.z_shape));
    std::generate(c.z.begin(), c.z.end(), [&] { return draw_input(make, c); });
    c.statistics = make.floats(sums_count(c.z_shape, c.args.per_step), 0.4, 1.2);
    c.gamma = make.floats(c.z_shape.channels, 0.5, 1.5);
    c.beta = make.floats(c.z_shape.channels, 0, 1);
    c.dy = make.floats(count_of(c.y_shape), -1, 1, make.real);
    c.state_in = make.floats(c.args.has_neuron && !c.ties && make.coin() ? states : 0, -1, 1.5);
    c.carry_in = make.floats(c.args.has_neuron && make.coin() ? states : 0);
    const bool all_reach_output = c.reaches_output(place_of(c.wide, count_of(c.wide) - 1));
    const bool fires = c.args.has_neuron && c.args.neuron.fire_at != INFINITY;
    c.rate_gradient = make.floats(fires && all_reach_output && make.coin() ? 1 : 0);
    c.bias.resize(!c.args.has_norm && make.coin() ? c.z_shape.channels : 0);
    std::generate(c.bias.begin(), c.bias.end(), [&] { return make.between(-1, 2) / 4.0; });
    c.h = c.spikes = c.d = Values(count_of(c.wide));
    c.state_out = c.carry_out = Values(states);
    c.y.resize(c.dy.size());
    for (size_t neuron = 0; neuron < count_of(c.neurons); neuron++) {
        const Place at = place_of(c.neurons, neuron);
        for (int64_t step = 0; (step = run_neuron(c, at)) >= 0;) {
            c.z[c.z_index(at, step)] = draw_input(make, c);
        }
    }
    pool_outputs(c);
    Tape tape;
    for (size_t neuron = 0; c.args.has_neuron && neuron < count_of(c.neurons); neuron++) {
        run_neuron_backward(c, place_of(c.neurons, neuron), tape);
    }
}

void place_lengths(const Cell &c, Trial &trial) {
    if (c.batch.ragged && !c.is_common) {
        const auto lengths = c.batch.lengths.begin();
        trial.place_raw(trial.op.cell.lengths, Type::I32, c.wide.samples,
                        Values(lengths, lengths + c.wide.samples));
    }
}

Trial &add_cell(Maker &make, const Cell &c, sfit_op_kind kind) {
    Trial &trial = make.add(kind);
    sfit_cell_args &a = trial.op.cell;
    a = c.args;
    c.batch.locate(trial);
    trial.place(a.z, c.z_shape, c.z);
    if (a.has_norm) {
        trial.place_raw(a.statistics, Type::F32, c.statistics.size(), c.statistics);
        trial.place_channels(a.gamma, c.gamma.size(), c.gamma);
        trial.place_channels(a.beta, c.beta.size(), c.beta);
    }
    if (!c.bias.empty()) {
        trial.place_channels(a.bias, c.bias.size(), c.bias);
    }
    if (kind != SFIT_OP_CELL && !c.rate_gradient.empty()) {
        trial.place_channels(a.rate_gradient, 1, c.rate_gradient);
        place_lengths(c, trial);
    }
    for (int which = 0; which < SFIT_LEARNED_KINDS; which++) {
        if (c.neuron.learned[which]) {
            trial.place_raw(a.learned[which], Type::F32, 1, {c.neuron.parameters[which]});
        }
    }
    if (!c.state_in.empty()) {
        trial.place(a.state_in, c.state_shape, c.state_in);
    }
    if (kind != SFIT_OP_CELL) {
        trial.place(a.y, c.y_shape, c.dy);
    }
    if (kind != SFIT_OP_CELL && !c.carry_in.empty()) {
        trial.place(a.carry, c.state_shape, c.carry_in);
    }
    return trial;
}

// The count starts just below 2^32, so that it must carry into its upper half.
void expect_fired(Maker &make, const Cell &c, Trial &trial) {
    sfit_cell_args &a = trial.op.cell;
    uint64_t fired = UINT32_MAX - 2;
    trial.place_bytes(a.fired, &fired, sizeof fired);
    place_lengths(c, trial);
    trial.op.at.replay = make.between(0, 4) == 0;
    for (size_t i = 0; !trial.op.at.replay && i < c.spikes.size(); i++) {
        const Place at = place_of(c.wide, i);
        fired += c.spikes[i] == 1 && c.reaches_output(at) && c.counts(at, at.step);
    }
    trial.expect_raw(a.fired, Type::U32,
                     {static_cast<double>(fired & UINT32_MAX), static_cast<double>(fired >> 32U)},
                     0);
}

void forward_case(Maker &make, const Cell &c, bool packs) {
    Trial &trial = add_cell(make, c, SFIT_OP_CELL);
    sfit_cell_args &a = trial.op.cell;
    sfit_tensor y = c.y_shape;
    if (packs && a.pooling == SFIT_POOL_AVERAGE) {
        y.storage = SFIT_COUNTS;
        y.scale = 1 / static_cast<float>(a.pool_size[0] * a.pool_size[1]);
    } else if (packs) {
        y.storage = SFIT_BITS;
    }
    make.output(trial, a.y, y, c.y);
    if (a.has_neuron && make.between(0, 3) > 0) {
        expect_fired(make, c, trial);
    }
    if (!a.has_neuron || make.coin()) {
        return;
    }
    if (!c.state_in.empty() && make.coin()) {
        trial.alias(a.state_out, a.state_in);
    } else {
        trial.place(a.state_out, c.state_shape);
    }
    trial.expect(a.state_out, c.state_out);
}

// Returns the sums, with those that other tiles are taken to have left.
Values sums_case(Maker &make, const Cell &c) {
    Trial &trial = add_cell(make, c, SFIT_OP_CELL_SUMS);
    Values sums = make.floats(c.statistics.size());
    trial.place_raw(trial.op.cell.sums, Type::F64, sums.size(), sums);
    for (size_t i = 0; i < c.d.size(); i++) {
        const Place at = place_of(c.wide, i);
        sums[c.first(at, at.step)] += c.d[i];
        sums[c.first(at, at.step) + c.wide.channels] += c.d[i] * c.xhat(at, at.step);
    }
    trial.expect_raw(trial.op.cell.sums, Type::F64, sums, ROUNDING);
    return sums;
}

// A frozen layer's are not asked for.
void expect_learned_gradients(Maker &make, const Cell &c, Trial &trial) {
    const bool frozen = make.between(0, 5) == 0;
    for (int kind = 0; !frozen && kind < SFIT_LEARNED_KINDS; kind++) {
        if (c.neuron.learned[kind]) {
            sfit_tensor &gradient = trial.op.cell.learned_gradient[kind];
            const Values before = make.floats(1, 0.5, 1);
            const double after = before[0] + c.learned[kind].total;
            const double size = std::sqrt(before[0] * before[0] + c.learned[kind].squares);
            trial.place_raw(gradient, Type::F32, 1, before);
            trial.expect(gradient, {after}, ROUNDING * std::max(1.0, size / std::fabs(after)));
        }
    }
}

void expect_bias_gradient(Maker &make, const Cell &c, Trial &trial) {
    Values gradient = make.floats(c.bias.size());
    trial.place_channels(trial.op.cell.bias_gradient, gradient.size(), gradient);
    for (size_t i = 0; i < c.d.size(); i++) {
        gradient[i % gradient.size()] += c.d[i];
    }
    trial.expect(trial.op.cell.bias_gradient, gradient);
}

void backward_case(Maker &make, const Cell &c, const Values &sums) {
    const bool constant_statistics = make.between(0, 3) == 0;
    Trial &trial = add_cell(make, c, SFIT_OP_CELL_BACKWARD);
    sfit_cell_args &a = trial.op.cell;
    Values dz(c.z.size());
    for (size_t i = 0; i < c.d.size(); i++) {
        const Place at = place_of(c.wide, i);
        const size_t first = c.first(at, at.step);
        const size_t second = first + c.wide.channels;
        const double count = c.batch.group_count(c.z_shape, a.per_step, at.step);
        const double share = count > 0 && !constant_statistics ? 1 / count : 0;
        dz[c.z_index(at, at.step)] +=
            a.has_norm ? c.gamma[at.channel] * c.statistics[second] *
                             (c.d[i] - (sums[first] + c.xhat(at, at.step) * sums[second]) * share)
                       : c.d[i];
    }
    if (a.has_norm && !constant_statistics) {
        trial.place_raw(a.sums, Type::F64, sums.size(), sums);
        c.batch.place_alive(trial, a.alive);
    }
    expect_learned_gradients(make, c, trial);
    if (!c.bias.empty() && make.between(0, 3) > 0) {
        expect_bias_gradient(make, c, trial);
    }
    if (make.between(0, 2) == 0) {
        trial.alias(a.dz, a.z);
        trial.expect(a.dz, dz);
    } else {
        trial.op.accumulate =
            make.coin() && (!c.is_common || (c.z_shape.steps == 1 && !a.has_norm));
        make.output(trial, a.dz, c.z_shape, dz);
    }
    if (!c.carry_in.empty()) {
        trial.expect(a.carry, c.carry_out);
    }
}

enum Output {
    SPIKES,
    MAXIMUM,
    AVERAGE,
    MEMBRANE,
    NORM_ONLY,
    OUTPUTS
};

struct Recipe {
    Output output;
    NeuronFamily family;
    bool has_norm, ties;
    // Of a common cell, these two are not left to chance.
    bool is_common = false, per_step = false;
    sfit_surrogate surrogate = SFIT_SURROGATE_ATAN;
    bool integrates = false, rectifies = false; // a neuron that never fires, and a ReLU
};

void choose_pool(Maker &make, Shape shape, const Recipe &recipe, sfit_cell_args &a) {
    const Output output = recipe.output;
    a.pool_size[0] = a.pool_size[1] = 1;
    if (output == MAXIMUM || output == AVERAGE) {
        const bool usual = make.coin() || recipe.is_common;
        a.pooling = output == MAXIMUM ? SFIT_POOL_MAX : SFIT_POOL_AVERAGE;
        a.pool_size[0] = std::min(shape.height, usual ? 2 : make.between(1, 4));
        a.pool_size[1] = std::min(shape.width, usual ? 2 : make.between(1, 4));
    }
}

void cell_case(Maker &make, Shape shape, const Recipe &recipe) {
    const bool has_neuron = recipe.output != NORM_ONLY;
    const bool has_norm = recipe.has_norm || !has_neuron;
    const bool per_step = has_norm && (recipe.is_common ? recipe.per_step : make.coin());
    const sfit_tensor wide = tensor_of(shape, make.real);
    Cell c{Batch(make, wide, make.between(0, 2), has_norm && !per_step)};
    c.ties = recipe.ties;
    c.neuron = some_neuron(make, has_neuron ? recipe.family : FOLDED, c.ties);
    c.is_common = recipe.is_common;
    if (c.is_common) {
        c.neuron.coefficients.surrogate = recipe.surrogate;
    }
    if (recipe.integrates) {
        sfit_neuron &n = c.neuron.coefficients;
        n.fire_at = INFINITY;
        n.alpha = n.reset_gradient = 0;
        n.surrogate = SFIT_SURROGATE_ATAN;
        c.neuron.parameters[SFIT_LEARNED_THRESHOLD] = 1e30;
    }
    sfit_cell_args &a = c.args;
    a.rectifies = recipe.rectifies;
    a.has_neuron = has_neuron;
    a.has_norm = has_norm;
    a.per_step = per_step;
    a.emit_membrane = recipe.output == MEMBRANE;
    a.neuron = c.neuron.coefficients;
    a.truncate = has_neuron && make.coin() ? make.between(1, 5) : 0;
    choose_pool(make, shape, recipe, a);
    const bool held = !has_norm && shape.steps < 12 && make.coin();
    c.wide = c.y_shape = wide;
    c.z_shape = tensor_of(held ? with_steps(shape, 1) : shape, make.real);
    c.neurons = tensor_of(with_steps(shape, 1));
    c.state_shape = tensor_of(with_steps(shape, c.neuron.family == SYNAPTIC ? 2 : 1));
    c.y_shape.height /= a.pool_size[0];
    c.y_shape.width /= a.pool_size[1];
    simulate(make, c);
    const bool packs = has_neuron && !a.emit_membrane && make.between(0, 2) > 0;
    forward_case(make, c, packs);
    if (c.is_common) {
        forward_case(make, c, !packs);
    }
    backward_case(make, c, a.has_norm ? sums_case(make, c) : Values{});
}

} // namespace

void cell_cases(Maker &make) {
    const Shape large[] = {{2, 3, 13, 14, 32}, {1, 2, 5, 5, 520}, {2, 3, 1, 1, 2100},
                           {1, 4, 33, 35, 3},  {3, 2, 4, 4, 160}, {1, 150, 4, 5, 40}};
    const auto family = [](int turn) { return static_cast<NeuronFamily>(turn % NEURON_FAMILIES); };
    for (int turn = 0; turn < OUTPUTS; turn++) {
        const auto output = static_cast<Output>(turn);
        for (int i = 0; i < static_cast<int>(std::size(large)); i++) {
            cell_case(make, large[i], {output, family(turn + i), make.between(0, 3) > 0, false});
        }
        for (int i = 0; i < (output == NORM_ONLY ? 16 : 48); i++) {
            const bool ties = i % 4 == 1;
            const int32_t steps = i % 8 < 6 ? make.between(1, 5) : make.between(6, 26);
            const int32_t side = steps > 5 ? 3 : 6;
            const Shape shape = {make.between(1, 3), steps, make.between(1, side),
                                 make.between(1, side), make.channels()};
            cell_case(make, shape, {output, family(i / 4 + i / 16), i % 2 == 0, ties});
        }
    }
    cell_case(make, {1, 1100, 1, 1, 70}, {SPIKES, FOLDED, true, false});
}

void relu_cell_cases(Maker &make) {
    const Shape large[] = {
        {2, 3, 13, 14, 32}, {1, 2, 5, 5, 528}, {3, 2, 3, 3, 256}, {1, 150, 2, 3, 48}};
    for (int turn = 0; turn < 72; turn++) {
        const Shape small = {make.between(1, 3), make.between(1, 9), make.between(1, 4),
                             make.between(1, 4),
                             make.coin() ? 16 * make.between(1, 3) : make.channels()};
        Recipe recipe = {turn % 3 == 0 ? NORM_ONLY : MEMBRANE, FOLDED, make.between(0, 3) > 0,
                         false};
        recipe.integrates = recipe.output == MEMBRANE;
        recipe.rectifies = turn % 3 < 2;
        cell_case(make, turn < 12 ? large[turn / 3] : small, recipe);
    }
}

// Sequences end at each edge of a GPU's segments and pages, and rows at those of its tiles.
void common_cell_cases(Maker &make) {
    const int32_t steps[] = {10, 1, 17, 4, 8, 27, 3, 9, 16, 35, 7};
    const int32_t channels[] = {8, 72, 24, 64, 16, 40, 32};
    for (int turn = 0; turn < 54; turn++) {
        const int places = turn % 3; // a window, four pixels or four samples
        const int norm = turn / 3 % 3;
        const Shape shapes[] = {{make.between(1, 3), 0, 2 * make.between(1, 2), 6, 0},
                                {make.between(1, 3), 0, 4, make.between(1, 5), 0},
                                {4 * make.between(1, 2), 0, 1, 1 + 2 * make.between(0, 2), 0}};
        Shape shape = with_steps(shapes[places], steps[turn % std::size(steps)]);
        shape.channels = channels[turn % std::size(channels)];
        const bool ties = norm == 0 && shape.steps < 5;
        cell_case(make, shape,
                  {places == 0 ? MAXIMUM : SPIKES, FOLDED, norm > 0, ties, true, norm == 2,
                   static_cast<sfit_surrogate>(turn / 9 % 3)});
    }
}

// So many neurons that a GPU's threads each come back for more.
void wide_cell_cases(Maker &make) {
    cell_case(make, {1, 17, 92, 92, 72}, {MAXIMUM, FOLDED, true, false, true, true});
    cell_case(make, {2, 2, 66, 128, 72}, {SPIKES, FOLDED, true, false, true});
    for (int turn = 0; turn < 2; turn++) {
        cell_case(make, {2, 2, 66, 128, 72}, {MAXIMUM, FOLDED, false, false, true});
    }
    formulas::crowded_cases(make);
}

} // namespace op_cases
