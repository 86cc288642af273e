// Specimens of equations, each written twice: as text, which the library compiles, and as C++ on a
// tape in double.
#ifndef SFIT_TESTS_OPS_FORMULA_REFERENCE_H
#define SFIT_TESTS_OPS_FORMULA_REFERENCE_H

#include "tests/ops/tape.h"
#include "tests/ops/trial.h"

extern "C" {
#include "equations/equations.h"
#include "kernels/equations/formula_ops.h"
}

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>

namespace op_cases::formulas {

using Vars = std::vector<Var>;
using Extents = std::array<int32_t, SFIT_FORMULA_AXES>;

// One neuron in one step. The inputs are x, y, z and q, the parameters a and b, the states v and w.
struct Step {
    Vars x, parameter, state;
    double time = 0;
    Var output, fired;
    double margin = INFINITY; // from the nearest jump, which rounding must not cross
};

struct Specimen {
    std::vector<std::string> lines; // which set `out`
    int32_t inputs, parameters;
    Values start;
    double unit; // of its spikes, or 0
    int32_t most;
    std::function<void(Step &)> step;
};

inline Var fire(Step &s, const Var &u) {
    s.margin = std::fmin(s.margin, std::fabs(u.value));
    return function_of(u.value >= 0, u, 1 / (1 + std::pow(M_PI * u.value, 2)));
}

inline Var logistic(const Var &x) {
    const double y = 1 / (1 + std::exp(-x.value));
    return function_of(y, x, y * (1 - y));
}

inline Specimen adaptive() {
    return {{"h = sigmoid(a) * v + x - w", "out = spike(h - 0.3 * b)", "v = h * (1 - out)",
             "w = 0.9 * w + 0.2 * detach(out)"},
            1,
            2,
            {0.25, -0.125},
            1,
            1,
            [](Step &s) {
                const Var h = logistic(s.parameter[0]) * s.state[0] + s.x[0] - s.state[1];
                s.output = s.fired = fire(s, h - 0.3 * s.parameter[1]);
                s.state = {h * (1 - s.output), 0.9 * s.state[1] + 0.2 * s.output.value};
            }};
}

inline Specimen integer_spikes() {
    return {{"h = 0.5 * v + 3 * x + a", "s = gradient(round(clamp(h, 0, 4)), h, 0 <= h <= 4)",
             "v = h - s", "out = s / 4"},
            1,
            1,
            {0},
            0.25,
            4,
            [](Step &s) {
                const Var h = 0.5 * s.state[0] + 3 * s.x[0] + s.parameter[0];
                s.margin = std::fabs(std::remainder(h.value, 0.5));
                const double count = std::round(std::fmin(std::fmax(h.value, 0), 4));
                s.fired = function_of(count, h, h.value >= 0 && h.value <= 4);
                s.state = {h - s.fired};
                s.output = s.fired * 0.25;
            }};
}

inline Specimen gate() {
    return {{"out = x * sigmoid(y) * a + (z - q) * b * b + t / 8"}, 4, 2, {}, 0, 0, [](Step &s) {
                s.output = s.x[0] * logistic(s.x[1]) * s.parameter[0] +
                           (s.x[2] - s.x[3]) * s.parameter[1] * s.parameter[1] + s.time / 8;
            }};
}

inline Specimen integrator() {
    return {{"v = v * a / 2 + x * y", "out = v"}, 2, 1, {1}, 0, 0, [](Step &s) {
                s.output = s.state[0] = s.state[0] * s.parameter[0] * 0.5 + s.x[0] * s.x[1];
            }};
}

// Each constant takes a register, so a GPU cannot keep these in shared memory.
inline Specimen many_registers() {
    constexpr int terms = 45;
    Specimen made = {{"p = a * v"}, 1, 1, {0.5}, 0, 0, [](Step &s) {
                         Var p = s.parameter[0] * s.state[0];
                         for (int k = 1; k <= terms; k++) {
                             p = p * (1 - k / 512.0) + s.x[0] * (k / 1024.0);
                         }
                         s.output = s.state[0] = p;
                     }};
    for (int k = 1; k <= terms; k++) {
        const std::string number = std::to_string(k);
        made.lines.push_back("p = p * (1 - " + number + " / 512) + x * (" + number + " / 1024)");
    }
    made.lines.insert(made.lines.end(), {"v = p", "out = v"});
    return made;
}

// ---- Compiling ----

inline void must(sfit_status status, const sfit_error &error) {
    if (status != SFIT_OK) {
        throw std::logic_error(error.message);
    }
}

// Parameters are stored with their axes in reverse. Formulas must outlive the trials.
inline const sfit_formula *compiled(const Specimen &specimen, const std::vector<Extents> &extents) {
    static std::deque<std::unique_ptr<const sfit_equations, void (*)(const sfit_equations *)>> all;
    const auto draft = std::make_unique<sfit_draft>();
    sfit_scope *scope = &draft->scope;
    sfit_error error{};
    const auto declare = [&](const char *names, int32_t at, int32_t term) {
        must(sfit_scope_declare(scope, std::string(1, names[at]).c_str(), term, &error), error);
    };
    sfit_scope_begin(scope);
    draft->is_neuron = true;
    for (int32_t &at = draft->inputs; at < specimen.inputs; at++) {
        declare("xyzq", at, sfit_source(&scope->terms, SFIT_BANK_INPUT, at));
    }
    for (int32_t &at = draft->parameters; at < specimen.parameters; at++) {
        declare("ab", at, sfit_parameter(&scope->terms, at));
        draft->parameter[at].learns = true;
        for (int32_t axis = 0, stride = 1; axis < SFIT_FORMULA_AXES;
             stride *= extents[at][axis++]) {
            draft->parameter[at].part.extent[axis] = extents[at][axis];
            draft->parameter[at].stride[axis] = stride;
        }
    }
    for (int32_t &at = draft->states; at < static_cast<int32_t>(specimen.start.size()); at++) {
        declare("vw", at, sfit_source(&scope->terms, SFIT_BANK_STATE, at));
        draft->start[at] = static_cast<float>(specimen.start[at]);
    }
    for (const std::string &line : specimen.lines) {
        must(sfit_parse_line(scope, line.c_str(), &error), error);
    }
    for (int32_t at = 0; at < draft->states; at++) {
        draft->next[at] = sfit_scope_find(scope, at == 0 ? "v" : "w")->term;
    }
    draft->output = sfit_scope_find(scope, "out")->term;
    draft->membrane = SFIT_NO_TERM;
    const sfit_equations *equations = nullptr;
    must(sfit_equations_make(draft.get(), nullptr, &equations, &error), error);
    return all.emplace_back(equations, sfit_equations_free)->value;
}

inline sfit_tensor shape_of(const Extents &e) {
    return tensor_of({1, e[0], e[1], e[2], e[3]});
}

// From the tables' order to the one that `compiled` gives a parameter's own tensor.
inline Values reversed(const Extents &e, const Values &values) {
    Values result(values.size());
    for (size_t i = 0; i < values.size(); i++) {
        const Place at = place_of(shape_of(e), i);
        result[((at.channel * e[2] + at.pixel % e[2]) * e[1] + at.pixel / e[2]) * e[0] + at.step] =
            values[i];
    }
    return result;
}

// As FORMULA_TABLE leaves it, which has cases of its own.
inline void place_table(Trial &trial, const std::vector<Extents> &extents,
                        const std::vector<Values> &parameters) {
    const sfit_formula *f = trial.op.cell.formula.code;
    std::vector<float> table(sfit_formula_table_bytes(f) / sizeof(float));
    std::deque<std::vector<float>> stored;
    sfit_table_args args{};
    args.table.data = table.data();
    for (size_t at = 0; at < parameters.size(); at++) {
        const Values values = reversed(extents[at], parameters[at]);
        args.parameters[at].data = stored.emplace_back(values.begin(), values.end()).data();
    }
    float registers[SFIT_FORMULA_REGISTERS] = {};
    sfit_load_constants(f, registers);
    for (const sfit_coefficient *c = f->coefficient; c < f->coefficient + f->coefficients; c++) {
        for (int64_t i = 0; i < sfit_part_elements(&c->part); i++) {
            sfit_fill_coefficient(f, &args, c, i, registers);
        }
    }
    std::memcpy(&table[sfit_formula_copy_offset(f) / sizeof(float)], f, sfit_formula_bytes(f));
    trial.place_bytes(trial.op.cell.formula.table, table.data(), table.size() * sizeof(float));
}

// ---- A layer, and what autograd makes of it ----

struct Layer {
    Specimen specimen;
    Shape neurons;
    int32_t pool[2] = {1, 1};
    sfit_pooling pooling = SFIT_POOL_NONE;
    bool has_norm = false, per_step = false;
    int32_t first = 0, end = 0; // the steps that run
    int64_t first_step = 0, truncate = 0;
    std::vector<sfit_tensor> shapes;
    std::vector<Extents> extents;
    std::vector<Values> x, parameters;
    Values statistics, gamma, beta, state, carry, dy, lengths, rate_gradient;

    [[nodiscard]] sfit_tensor states() const {
        return tensor_of(with_steps(neurons, static_cast<int32_t>(specimen.start.size())));
    }
    [[nodiscard]] Shape pooled() const {
        return {neurons.samples, neurons.steps, neurons.height / pool[0], neurons.width / pool[1],
                neurons.channels};
    }
    [[nodiscard]] size_t statistic(int64_t step, int64_t channel, int which) const {
        return ((per_step ? step * 2 : 0) + which) * neurons.channels + channel;
    }
    // The element of a broadcast tensor that serves a neuron.
    [[nodiscard]] size_t serving(const sfit_tensor &t, Place at) const {
        const int64_t row = t.height > 1 ? at.pixel / neurons.width : 0;
        const int64_t column = t.width > 1 ? at.pixel % neurons.width : 0;
        return index_of(t, at.sample % t.samples, t.steps > 1 ? at.step : 0, row * t.width + column,
                        at.channel / (neurons.channels / t.channels));
    }
};

struct Reference {
    Tape tape;
    std::vector<Vars> x, parameters; // x has an element for each neuron and step
    Vars output, before;
    Values y, after, xhat;
    double fired = 0, margin = INFINITY;

    explicit Reference(const Layer &l);
    void run_neuron(const Layer &l, Place at);
    void pool(const Layer &l);
    [[nodiscard]] Values gradients(const Vars &vars) const {
        Values result;
        for (const Var &var : vars) {
            result.push_back(var.tape ? tape.gradient(var) : 0);
        }
        return result;
    }
};

inline void Reference::run_neuron(const Layer &l, Place at) {
    const sfit_tensor all = tensor_of(l.neurons);
    const auto state_at = [&](size_t k) {
        return index_of(l.states(), at.sample, static_cast<int64_t>(k), at.pixel, at.channel);
    };
    const double rate_gradient = l.rate_gradient.empty() ? 0 : l.rate_gradient[0];
    Step s;
    for (size_t k = 0; k < l.specimen.start.size(); k++) {
        s.state.push_back(before[state_at(k)] = tape.input(l.state.empty() ? l.specimen.start[k]
                                                                           : l.state[state_at(k)]));
    }
    for (at.step = l.first; at.step < l.end; at.step++) {
        const size_t i = index_of(all, at.sample, at.step, at.pixel, at.channel);
        s.time = static_cast<double>(l.first_step + at.step);
        s.x = s.parameter = {};
        for (size_t k = 0; k < x.size(); k++) {
            double value = l.x[k][l.serving(l.shapes[k], at)];
            if (l.has_norm) {
                xhat[i] = (value - l.statistics[l.statistic(at.step, at.channel, 0)]) *
                          l.statistics[l.statistic(at.step, at.channel, 1)];
                value = xhat[i] * l.gamma[at.channel] + l.beta[at.channel];
            }
            s.x.push_back(x[k][i] = tape.input(value));
        }
        for (size_t k = 0; k < parameters.size(); k++) {
            const Place when = {0, l.first_step + at.step, at.pixel, at.channel};
            s.parameter.push_back(parameters[k][l.serving(shape_of(l.extents[k]), when)]);
        }
        l.specimen.step(s);
        margin = std::fmin(margin, s.margin);
        output[i] = s.output;
        if (l.lengths.empty() || s.time < l.lengths[at.sample]) {
            fired += s.fired.value;
            tape.seed(s.fired, rate_gradient);
        }
        const bool is_cut = l.truncate && (l.first_step + at.step + 1) % l.truncate == 0;
        for (Var &state : s.state) {
            state = is_cut ? Var(state.value) : state;
        }
    }
    for (size_t k = 0; k < s.state.size(); k++) {
        after[state_at(k)] = s.state[k].value;
        tape.seed(s.state[k], l.carry.empty() ? 0 : l.carry[state_at(k)]);
    }
}

inline void Reference::pool(const Layer &l) {
    const sfit_tensor shape = tensor_of(l.pooled());
    const int32_t window = l.pool[0] * l.pool[1];
    for (size_t i = 0; i < y.size(); i++) {
        const Place at = place_of(shape, i);
        if (at.step < l.first || at.step >= l.end) {
            continue;
        }
        Var result;
        for (int32_t k = 0; k < window; k++) {
            const int64_t row = at.pixel / shape.width * l.pool[0] + k / l.pool[1];
            const int64_t column = at.pixel % shape.width * l.pool[1] + k % l.pool[1];
            const Var &one = output[index_of(tensor_of(l.neurons), at.sample, at.step,
                                             row * l.neurons.width + column, at.channel)];
            if (l.pooling != SFIT_POOL_MAX) {
                result = result + one * (1.0 / window);
            } else if (k == 0 || one.value > result.value) {
                result = one;
            }
        }
        y[i] = result.value;
        tape.seed(result, l.dy[i]);
    }
}

inline Reference::Reference(const Layer &l)
    : x(l.x.size(), Vars(count_of(tensor_of(l.neurons)))), output(x[0].size()),
      before(count_of(l.states())), y(l.dy.size()), after(before.size()), xhat(x[0].size()) {
    for (const Values &values : l.parameters) {
        parameters.emplace_back();
        for (const double value : values) {
            parameters.back().push_back(tape.input(value));
        }
    }
    const sfit_tensor frames = tensor_of(with_steps(l.neurons, 1));
    for (size_t i = 0; i < count_of(frames); i++) {
        run_neuron(l, place_of(frames, i));
    }
    pool(l);
    tape.run_backward();
}

// Layers of so many pixels that a GPU's warps each take several.
void crowded_cases(Maker &make);

} // namespace op_cases::formulas

#endif
