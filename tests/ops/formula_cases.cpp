// The ops of layers that are written as equations.
#include "tests/ops/formula_reference.h"

namespace op_cases {
namespace formulas {

// ---- Drawing a layer ----

int32_t some_divisor(Maker &make, int32_t channels) {
    int32_t divisor = make.coin() ? channels : make.between(1, channels);
    while (channels % divisor != 0) {
        divisor--;
    }
    return divisor;
}

Extents some_extents(Maker &make, const Shape &n, int32_t steps) {
    return {make.between(0, 2) == 0 ? steps : 1, make.coin() ? n.height : 1,
            make.coin() ? n.width : 1, some_divisor(make, n.channels)};
}

void draw_form(Maker &make, int turn, Layer &l) {
    const bool fires = l.specimen.unit > 0;
    if (fires && make.coin()) {
        l.pooling = make.coin() ? SFIT_POOL_MAX : SFIT_POOL_AVERAGE;
        l.pool[0] = make.between(1, 4);
        l.pool[1] = make.between(1, 4);
    }
    const bool is_wide = turn % 7 == 0 && l.pool[0] * l.pool[1] <= 4;
    l.neurons = {make.between(1, 3), make.between(1, 5), l.pool[0] * make.between(1, 3),
                 l.pool[1] * make.between(1, l.pooling == SFIT_POOL_NONE && !is_wide ? 14 : 2),
                 is_wide ? make.between(257, 600) : make.channels()};
    l.has_norm = fires && make.coin();
    l.per_step = l.has_norm && make.coin();
    const bool in_part = !l.has_norm && make.between(0, 2) == 0;
    l.first = in_part ? make.between(0, l.neurons.steps - 1) : 0;
    l.end = in_part ? make.between(l.first + 1, l.neurons.steps) : l.neurons.steps;
    l.first_step = make.between(0, 3);
    l.truncate = make.between(0, 1) * make.between(1, 3);
    for (int32_t at = 0; at < l.specimen.inputs; at++) {
        const Extents e = some_extents(make, l.neurons, 1);
        const Shape n = with_steps(l.neurons, make.between(0, 3) == 0 ? 1 : l.neurons.steps);
        const Shape shape = make.coin() ? n : Shape{n.samples, n.steps, e[1], e[2], e[3]};
        l.shapes.push_back(l.has_norm ? tensor_of(l.neurons, make.real)
                                      : make.any(shape, make.between(0, 1) * turn));
    }
    for (int32_t at = 0; at < l.specimen.parameters; at++) {
        l.extents.push_back(some_extents(make, l.neurons, l.neurons.steps + 4));
    }
}

void draw_values(Maker &make, Layer &l) {
    l.x = l.parameters = {};
    for (const sfit_tensor &shape : l.shapes) {
        l.x.push_back(make.fill(shape));
    }
    for (const Extents &extents : l.extents) {
        l.parameters.push_back(make.fill(shape_of(extents)));
    }
    const size_t channels = l.neurons.channels;
    l.statistics = make.floats((l.per_step ? l.neurons.steps : 1) * 2 * channels, 0.1, 1.1);
    l.gamma = make.floats(channels, -2, 2);
    l.beta = make.floats(channels);
    l.state = make.coin() ? make.fill(l.states()) : Values{};
    l.carry = make.coin() ? make.fill(l.states()) : Values{};
    l.dy = make.fill(tensor_of(l.pooled(), make.real));
    l.lengths = make.coin() ? make.lengths(l.neurons.samples, 6) : Values{};
    l.rate_gradient = l.specimen.unit > 0 && make.coin() ? make.floats(1) : Values{};
}

// ---- The trials ----

Trial &begin(Maker &make, sfit_op_kind kind, const Layer &l, const sfit_formula *f) {
    Trial &trial = make.add(kind);
    sfit_cell_args &cell = trial.op.cell;
    trial.op.at.first_step = l.first_step;
    trial.op.at.batch = l.neurons.samples + 1;
    cell.formula.code = f;
    cell.formula.first_step = l.first;
    cell.formula.steps = l.end - l.first < l.neurons.steps ? l.end - l.first : 0;
    cell.pooling = l.pooling;
    std::copy_n(l.pool, 2, cell.pool_size);
    cell.truncate = l.truncate;
    cell.has_norm = l.has_norm;
    cell.per_step = l.per_step;
    for (size_t at = 0; at < l.x.size(); at++) {
        trial.place(at == 0 ? cell.z : cell.formula.x[at - 1], l.shapes[at], l.x[at]);
    }
    place_table(trial, l.extents, l.parameters);
    if (l.has_norm) {
        trial.place_raw(cell.statistics, Type::F32, l.statistics.size(), l.statistics);
        trial.place_channels(cell.gamma, l.gamma.size(), l.gamma);
        trial.place_channels(cell.beta, l.beta.size(), l.beta);
    }
    if (!l.state.empty()) {
        trial.place_fixed(cell.state_in, l.states(), l.state);
    }
    if (!l.lengths.empty()) {
        trial.place_raw(cell.lengths, Type::I32, l.lengths.size(), l.lengths);
    }
    return trial;
}

// Steps that do not run keep what they held.
void expect_steps(Maker &make, Trial &trial, sfit_tensor &operand, const sfit_tensor &shape,
                  const Layer &l, Values result, bool adds) {
    const Values old = make.fill(shape);
    for (size_t i = 0; i < result.size(); i++) {
        const int64_t step = place_of(shape, i).step;
        const bool runs = shape.steps == 1 || (step >= l.first && step < l.end);
        result[i] += adds || !runs ? old[i] : 0;
    }
    trial.place(operand, shape, old);
    trial.expect(operand, result);
}

void forward_case(Maker &make, const Layer &l, const sfit_formula *f, const Reference &r) {
    Trial &trial = begin(make, SFIT_OP_FORMULA, l, f);
    sfit_cell_args &cell = trial.op.cell;
    const int32_t area = l.pooling == SFIT_POOL_AVERAGE ? l.pool[0] * l.pool[1] : 1;
    const sfit_storage packed = l.specimen.most * area == 1 ? SFIT_BITS : SFIT_COUNTS;
    const sfit_tensor y = l.specimen.unit > 0 && make.between(0, 3) > 0
                              ? tensor_of(l.pooled(), packed, l.specimen.unit / area)
                              : tensor_of(l.pooled(), make.real);
    expect_steps(make, trial, cell.y, y, l, r.y, false);
    if (!l.state.empty() && make.coin()) {
        trial.alias(cell.state_out, cell.state_in);
    } else if (f->states > 0) {
        trial.place_fixed(cell.state_out, l.states());
    }
    if (f->states > 0) {
        trial.expect(cell.state_out, r.after);
    }
    if (l.specimen.unit > 0) {
        trial.op.at.replay = make.between(0, 3) == 0;
        trial.place_raw(cell.fired, Type::U32, 2, {7, 0});
        trial.expect_raw(cell.fired, Type::U32, {7 + (trial.op.at.replay ? 0 : r.fired), 0}, 0);
    }
}

Trial &begin_backward(Maker &make, sfit_op_kind kind, const Layer &l, const sfit_formula *f) {
    Trial &trial = begin(make, kind, l, f);
    trial.place(trial.op.cell.y, tensor_of(l.pooled(), make.real), l.dy);
    if (!l.carry.empty()) {
        trial.place_fixed(trial.op.cell.carry, l.states(), l.carry);
    }
    if (!l.rate_gradient.empty()) {
        trial.place_channels(trial.op.cell.rate_gradient, 1, l.rate_gradient);
    }
    return trial;
}

void sums_case(Maker &make, const Layer &l, const sfit_formula *f, const Reference &r) {
    Trial &trial = begin_backward(make, SFIT_OP_FORMULA_SUMS, l, f);
    Values sums = make.floats(l.statistics.size());
    trial.place_raw(trial.op.cell.sums, Type::F64, sums.size(), sums);
    const Values d = r.gradients(r.x[0]);
    for (size_t i = 0; i < d.size(); i++) {
        const Place at = place_of(tensor_of(l.neurons), i);
        sums[l.statistic(at.step, at.channel, 0)] += d[i];
        sums[l.statistic(at.step, at.channel, 1)] += d[i] * r.xhat[i];
    }
    trial.expect_raw(trial.op.cell.sums, Type::F64, sums, ROUNDING);
}

void go_back_through_norm(Maker &make, Trial &trial, const Layer &l, const Reference &r,
                          Values &d) {
    Values sums(l.statistics.size());
    if (make.coin()) {
        sums = make.floats(sums.size(), -4, 4);
        trial.place_raw(trial.op.cell.sums, Type::F64, sums.size(), sums);
    }
    const double count = static_cast<double>(trial.op.at.batch) * l.neurons.height *
                         l.neurons.width * (l.per_step ? 1 : l.neurons.steps);
    for (size_t i = 0; i < d.size(); i++) {
        const Place at = place_of(tensor_of(l.neurons), i);
        const size_t first = l.statistic(at.step, at.channel, 0);
        const size_t second = l.statistic(at.step, at.channel, 1);
        d[i] = l.gamma[at.channel] * l.statistics[second] *
               (d[i] - sums[first] / count - r.xhat[i] * sums[second] / count);
    }
}

void backward_case(Maker &make, const Layer &l, const sfit_formula *f, const Reference &r) {
    Trial &trial = begin_backward(make, SFIT_OP_FORMULA_BACKWARD, l, f);
    sfit_cell_args &cell = trial.op.cell;
    for (size_t k = 0; k < l.x.size(); k++) {
        Values d = r.gradients(r.x[k]);
        if (l.has_norm) {
            go_back_through_norm(make, trial, l, r, d);
        }
        const sfit_tensor shape = tensor_of(with_steps(l.neurons, l.shapes[k].steps), make.real);
        Values dx(count_of(shape));
        for (size_t i = 0; i < d.size(); i++) {
            dx[l.serving(shape, place_of(tensor_of(l.neurons), i))] += d[i];
        }
        bool &adds = k == 0 ? trial.op.accumulate : cell.formula.adds[k - 1];
        if (l.has_norm && make.coin()) {
            trial.alias(cell.dz, cell.z);
            trial.expect(cell.dz, dx);
        } else if (make.between(0, 4) > 0) {
            adds = make.coin();
            expect_steps(make, trial, k == 0 ? cell.dz : cell.formula.dx[k - 1], shape, l, dx,
                         adds);
        }
    }
    if (!l.carry.empty()) {
        trial.expect(cell.carry, r.gradients(r.before));
    }
    Values sums = make.floats(f->gradient_sums);
    trial.place_raw(cell.formula.gradients, Type::F64, sums.size(), sums);
    for (size_t k = 0, at = 0; k < r.parameters.size(); k++) {
        for (const double gradient : r.gradients(r.parameters[k])) {
            sums[at++] += gradient;
        }
    }
    trial.expect_raw(cell.formula.gradients, Type::F64, sums, ROUNDING);
}

void layer_cases(Maker &make, Layer &l) {
    std::unique_ptr<Reference> r;
    do {
        draw_values(make, l);
        r = std::make_unique<Reference>(l);
    } while (r->margin < 3e-6);
    const sfit_formula *f = compiled(l.specimen, l.extents);
    forward_case(make, l, f, *r);
    if (l.has_norm) {
        sums_case(make, l, f, *r);
    }
    backward_case(make, l, f, *r);
}

void crowded_cases(Maker &make) {
    for (const Shape &neurons : {Shape{3, 2, 60, 50, 2}, Shape{1, 2, 95, 90, 2}}) {
        Layer l;
        l.specimen = adaptive();
        l.neurons = neurons;
        l.has_norm = true;
        l.end = neurons.steps;
        l.shapes = {tensor_of(neurons, make.real)};
        l.extents = {{neurons.steps, 1, 1, neurons.channels}, {1, neurons.height, 1, 1}};
        layer_cases(make, l);
    }
}

// One step of a wide layer without positions, as in a scan. A CPU runs it a sample at a time.
void step_cases(Maker &make, int turn, const Specimen &specimen) {
    const int32_t widths[] = {128, 192, 203, 576, 645};
    Layer l;
    l.specimen = specimen;
    l.neurons = {turn % 4 == 0 ? 35 : 3, 2, 1, 1, widths[turn % (turn % 4 == 0 ? 3 : 5)]};
    l.first = make.between(0, 1);
    l.end = l.first + 1;
    l.first_step = make.between(0, 3);
    l.truncate = make.between(0, 1) * make.between(1, 3);
    for (int32_t at = 0; at < specimen.inputs; at++) {
        Shape shape = with_steps(l.neurons, make.between(1, 2));
        shape.channels = make.coin() ? shape.channels : some_divisor(make, shape.channels);
        l.shapes.push_back(make.any(shape, make.between(0, 1) * turn));
    }
    for (int32_t at = 0; at < specimen.parameters; at++) {
        l.extents.push_back(some_extents(make, l.neurons, l.neurons.steps + 4));
    }
    layer_cases(make, l);
}

// ---- Single functions ----

struct Function {
    const char *text;
    double low, high;
    double (*value)(double, double);
};

// x and y lie on a grid that has the kinks and ties on it. Where PyTorch's gradient there is not
// the mean of the two sides', it `leans` to the side nearer 0, and at 0 to the left.
void function_cases(Maker &make, const Function &function, bool leans) {
    const Specimen specimen = {{std::string("out = ") + function.text}, 2, 0, {}, 0, 0, nullptr};
    const sfit_formula *f = compiled(specimen, {});
    const sfit_tensor shape = tensor_of({1, 1, 1, 3, 33});
    Values in[2] = {make.floats(99, function.low, function.high), make.floats(99, 0.5, 2)};
    Values y;
    Values slopes[2];
    for (size_t i = 0; i < 99; i++) {
        const double a = in[0][i] = std::round(in[0][i] * 4) / 4;
        const double b = in[1][i] = std::round(in[1][i] * 4) / 4;
        const double h = 1e-7;
        const double near = leans ? a - (a < 0 ? -h : h) : a;
        y.push_back(function.value(a, b));
        slopes[0].push_back((function.value(near + h / 8, b) - function.value(near - h / 8, b)) *
                            4 / h);
        slopes[1].push_back((function.value(near, b + h / 8) - function.value(near, b - h / 8)) *
                            4 / h);
    }
    for (const sfit_op_kind kind : {SFIT_OP_FORMULA, SFIT_OP_FORMULA_BACKWARD}) {
        Trial &trial = make.add(kind);
        sfit_cell_args &cell = trial.op.cell;
        cell.pool_size[0] = cell.pool_size[1] = 1;
        cell.formula.code = f;
        place_table(trial, {}, {});
        trial.place(cell.z, shape, in[0]);
        trial.place(cell.formula.x[0], shape, in[1]);
        if (kind == SFIT_OP_FORMULA) {
            trial.place(cell.y, shape);
            trial.expect(cell.y, y, 1e-6);
            continue;
        }
        trial.place(cell.y, shape, Values(99, 1));
        make.output(trial, cell.dz, shape, slopes[0]);
        make.output(trial, cell.formula.dx[0], shape, slopes[1]);
    }
}

#define OF_X(text, low, high, value)                                                               \
    Function {                                                                                     \
        text, low, high, [](double x, [[maybe_unused]] double y) -> double { return (value); }     \
    }

void all_function_cases(Maker &make) {
    for (const Function &function :
         {OF_X("exp(x) / y", -6, 6, std::exp(x) / y), OF_X("expm1(x)", -2, 2, std::expm1(x)),
          OF_X("log(x) - log1p(x * y)", 0.25, 4, std::log(x) - std::log1p(x * y)),
          OF_X("sqrt(x) + rsqrt(y)", 0.25, 4, std::sqrt(x) + 1 / std::sqrt(y)),
          OF_X("x ** y + x ** -3", 0.5, 3, std::pow(x, y) + std::pow(x, -3)),
          OF_X("sin(x) * cos(y) + tan(x)", -1, 1, std::sin(x) * std::cos(y) + std::tan(x)),
          OF_X("sinh(x) + cosh(y)", -2, 2, std::sinh(x) + std::cosh(y)),
          OF_X("atan(x) + erf(x * y)", -2, 2, std::atan(x) + std::erf(x * y)),
          OF_X("tanh(x / y)", -3, 3, std::tanh(x / y)),
          OF_X("sigmoid(x ** 3)", -5, 5, logistic(x * x * x).value),
          OF_X("softplus(x * y)", -9, 14, std::log1p(std::exp(x * y))),
          OF_X("(x + 0.1) % y", -4, 4, x + 0.1 - y * std::floor((x + 0.1) / y)),
          OF_X("abs(x) + min(x, y)", -2, 2, std::fabs(x) + std::fmin(x, y)),
          OF_X("-max(x, y) * -x", -2, 2, std::fmax(x, y) * x),
          OF_X("x * y if x < 0.6 or not y > 0.9 else -y", -2, 2,
               x < 0.6 || y <= 0.9 ? x * y : -y)}) {
        function_cases(make, function, false);
    }
    function_cases(
        make,
        OF_X("relu(x) + clamp(x, -1, 1)", -2, 2, std::fmax(x, 0) + std::fmin(std::fmax(x, -1), 1)),
        true);
}

// ---- The small ops ----

void logic_case(Maker &make, int turn) {
    const char *const texts[] = {"x * y * z", "x * (1 - y) * (z > 0)", "not (x or y) or z"};
    const Specimen specimen = {{std::string("out = ") + texts[turn % 3]}, 3, 0, {}, 0, 0, nullptr};
    Trial &trial = make.add(SFIT_OP_FORMULA);
    sfit_cell_args &cell = trial.op.cell;
    const sfit_tensor shape = tensor_of(some_shape(make, turn), SFIT_BITS);
    const Values x[] = {make.fill(shape), make.fill(shape), make.fill(shape)};
    Values y;
    for (size_t i = 0; i < x[0].size(); i++) {
        const double results[] = {x[0][i] * x[1][i] * x[2][i], x[0][i] * (1 - x[1][i]) * x[2][i],
                                  std::fmax((1 - x[0][i]) * (1 - x[1][i]), x[2][i])};
        y.push_back(results[turn % 3]);
    }
    cell.pool_size[0] = cell.pool_size[1] = 1;
    cell.formula.code = compiled(specimen, {});
    place_table(trial, {}, {});
    trial.place(cell.z, shape, x[0]);
    trial.place(cell.formula.x[0], shape, x[1]);
    trial.place(cell.formula.x[1], shape, x[2]);
    make.output(trial, cell.y, shape, y);
}

void gather_case(Maker &make, int turn) {
    Layer l;
    l.neurons = some_shape(make, turn);
    const Extents e = some_extents(make, l.neurons, 1);
    const sfit_tensor x = tensor_of(l.neurons, make.real);
    const sfit_tensor y = tensor_of({x.samples, x.steps, e[1], e[2], e[3]}, make.real);
    Trial &trial = add_map(make, SFIT_OP_FORMULA_GATHER, y);
    const Values terms = turn % 6 == 5 ? Values{} : make.fill(x);
    Values sums(count_of(y));
    for (size_t i = 0; i < terms.size(); i++) {
        sums[l.serving(y, place_of(x, i))] += terms[i];
    }
    if (!terms.empty()) {
        trial.place(trial.op.map.x, x, terms);
    }
    make.output(trial, trial.op.map.y, y, sums);
}

// `a` varies along every axis, and `b` along some.
void table_cases(Maker &make) {
    Layer l;
    l.neurons = {1, make.between(2, 4), make.between(2, 4), make.between(2, 5), make.channels()};
    const Extents all = {l.neurons.steps, l.neurons.height, l.neurons.width, l.neurons.channels};
    l.extents = {all, some_extents(make, l.neurons, l.neurons.steps)};
    const sfit_formula *f =
        compiled({{"out = x + sigmoid(a - b)"}, 1, 2, {}, 0, 0, nullptr}, l.extents);
    Trial &table = make.add(SFIT_OP_FORMULA_TABLE);
    Trial &back = make.add(SFIT_OP_FORMULA_GRADIENTS);
    table.op.table.code = back.op.table.code = f;
    Values sums;
    for (size_t k = 0; k < 2; k++) {
        const Values &values = l.parameters.emplace_back(make.fill(shape_of(l.extents[k])));
        const Values stored = reversed(l.extents[k], values);
        table.place_channels(table.op.table.parameters[k], values.size(), stored);
        const Values added = make.floats(values.size());
        sums.insert(sums.end(), added.begin(), added.end());
        Values total = reversed(l.extents[k], added);
        std::transform(total.begin(), total.end(), stored.begin(), total.begin(), std::plus<>());
        back.place_channels(back.op.table.parameters[k], values.size(), stored);
        back.expect_raw(back.op.table.parameters[k], Type::F32, total, ROUNDING);
    }
    back.place_raw(back.op.table.table, Type::F64, sums.size(), sums);
    Values wanted(sfit_formula_table_bytes(f) / sizeof(float), ANYTHING);
    for (size_t i = 0; i < l.parameters[0].size(); i++) { // the step's coefficient comes first
        const size_t b = l.serving(shape_of(l.extents[1]), place_of(shape_of(all), i));
        wanted[i] = logistic(l.parameters[0][i] - l.parameters[1][b]).value;
    }
    table.place_raw(table.op.table.table, Type::F32, wanted.size());
    table.expect_raw(table.op.table.table, Type::F32, wanted, ROUNDING);
}

} // namespace formulas

void formula_cases(Maker &make) {
    using namespace formulas;
    const Specimen specimens[] = {adaptive(), gate(), integer_spikes(), adaptive(), integrator()};
    for (int turn = 0; turn < 40; turn++) {
        Layer l;
        l.specimen = specimens[turn % std::size(specimens)];
        draw_form(make, turn, l);
        layer_cases(make, l);
    }
    for (int turn = 0; turn < 12; turn++) {
        logic_case(make, turn);
        gather_case(make, turn);
    }
    for (int turn = 0; turn < 4; turn++) {
        table_cases(make);
    }
    all_function_cases(make);
    for (int turn = 0; turn < 16; turn++) {
        step_cases(make, turn, specimens[(turn + turn / 5) % std::size(specimens)]);
    }
    for (int turn = 0; turn < 2; turn++) {
        Layer l;
        l.specimen = many_registers();
        draw_form(make, turn, l);
        layer_cases(make, l);
    }
}

} // namespace op_cases
