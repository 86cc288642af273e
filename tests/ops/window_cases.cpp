// Pooling, convolutions and linear layers.
#include "tests/ops/norm_groups.h"

#include <algorithm>

namespace op_cases {
namespace {

struct Geometry {
    Shape x;
    int32_t out;
    sfit_window window;
    int32_t groups = 1;
    int32_t gaps[2] = {0, 0};

    [[nodiscard]] Shape y() const {
        const auto slide = [&](int axis, int32_t size) {
            const int32_t span = (window.size[axis] - 1) * (gaps[axis] + 1) + 1;
            return (size + 2 * window.padding[axis] - span) / window.stride[axis] + 1;
        };
        return {x.samples, x.steps, slide(0, x.height), slide(1, x.width), out};
    }

    // For each place in the window, in row order, the row of x under a row of y; -1 for padding.
    [[nodiscard]] std::vector<int64_t> rows_under(int64_t row) const {
        const Shape output = y();
        const int64_t frame = row / output.width / output.height;
        std::vector<int64_t> rows;
        for (int32_t i = 0; i < window.size[0] * window.size[1]; i++) {
            const int64_t down = row / output.width % output.height * window.stride[0] -
                                 window.padding[0] + int64_t{i} / window.size[1] * (gaps[0] + 1);
            const int64_t across = row % output.width * window.stride[1] - window.padding[1] +
                                   int64_t{i} % window.size[1] * (gaps[1] + 1);
            const bool inside = down >= 0 && down < x.height && across >= 0 && across < x.width;
            rows.push_back(inside ? (frame * x.height + down) * x.width + across : -1);
        }
        return rows;
    }
};

sfit_window square(int32_t size, int32_t stride, int32_t padding) {
    return {{size, size}, {stride, stride}, {padding, padding}};
}

Geometry some_geometry(Maker &make, int32_t in, int32_t out) {
    sfit_window window{};
    for (int axis = 0; axis < 2; axis++) {
        window.size[axis] = make.between(1, 3);
        window.stride[axis] = make.between(1, 3);
        window.padding[axis] = make.between(0, window.size[axis] / 2);
    }
    return {{make.between(1, 3), make.between(1, 3), make.between(3, 7), make.between(3, 7), in},
            out,
            window};
}

struct Pooled {
    Values y, dx;
};

Pooled pool(const Geometry &g, sfit_pooling pooling, const Values &x, const Values &dy) {
    Pooled result = {Values(dy.size()), Values(x.size())};
    for (size_t i = 0; i < dy.size(); i++) {
        const std::vector<int64_t> rows = g.rows_under(static_cast<int64_t>(i / g.out));
        std::vector<size_t> sources;
        for (const int64_t row : rows) {
            const size_t j = row * g.out + i % g.out;
            if (row >= 0 && (pooling == SFIT_POOL_AVERAGE || sources.empty())) {
                sources.push_back(j);
            } else if (row >= 0 && x[j] > x[sources[0]]) {
                sources[0] = j;
            }
        }
        const double share = pooling == SFIT_POOL_MAX ? 1 : 1 / static_cast<double>(rows.size());
        for (const size_t j : sources) {
            result.y[i] += share * x[j];
            result.dx[j] += share * dy[i];
        }
    }
    return result;
}

void pool_case(Maker &make, const Geometry &g, int turn) {
    const sfit_pooling pooling = turn / 3 % 2 == 0 ? SFIT_POOL_MAX : SFIT_POOL_AVERAGE;
    const sfit_tensor x = make.any(g.x, turn);
    const sfit_tensor dy = tensor_of(g.y(), make.real);
    sfit_tensor y = tensor_of(g.y(), x.storage, x.scale);
    if (pooling == SFIT_POOL_AVERAGE && sfit_is_packed(x.storage)) {
        const double area = g.window.size[0] * g.window.size[1];
        y = turn % 4 == 0 ? dy : tensor_of(g.y(), SFIT_COUNTS, x.scale / area);
    }
    const Values values = make.fill(x);
    const Values gradient = make.fill(dy);
    const Pooled result = pool(g, pooling, values, gradient);
    for (const sfit_op_kind kind : {SFIT_OP_POOL, SFIT_OP_POOL_BACKWARD}) {
        Trial &trial = make.add(kind);
        sfit_pool_args &a = trial.op.pool;
        a.pooling = pooling;
        a.window = g.window;
        if (kind == SFIT_OP_POOL || pooling == SFIT_POOL_MAX) {
            trial.place(a.x, x, values);
        }
        if (kind == SFIT_OP_POOL) {
            make.output(trial, a.y, y, result.y);
        } else {
            trial.op.accumulate = make.coin();
            trial.place(a.y, dy, gradient);
            make.output(trial, a.dx, tensor_of(g.x, make.real), result.dx);
        }
    }
}

// For each output, the place in its window where x times gamma is first largest.
Values winners_of(const Geometry &g, const Values &x, const Values &gamma) {
    Values winners(count_of(tensor_of(g.y())));
    for (size_t i = 0; i < winners.size(); i++) {
        const std::vector<int64_t> rows = g.rows_under(static_cast<int64_t>(i / g.out));
        double best = -HUGE_VAL;
        for (size_t place = 0; place < rows.size(); place++) {
            if (rows[place] >= 0 && gamma[i % g.out] * x[rows[place] * g.out + i % g.out] > best) {
                best = gamma[i % g.out] * x[rows[place] * g.out + i % g.out];
                winners[i] = static_cast<double>(place);
            }
        }
    }
    return winners;
}

// Places a norm's operands, and adds the gradient that comes through its statistics to dx.
void add_norm_gradient(Maker &make, Trial &trial, const sfit_tensor &shape, const Values &x,
                       const Values &gamma, Values &dx) {
    sfit_pool_args &a = trial.op.pool;
    a.per_step = make.coin();
    const Batch batch(make, shape, 2, !a.per_step);
    const Values statistics = make.floats(sums_count(shape, a.per_step), 0.4, 1.2);
    const Values sums = make.floats(statistics.size(), -20, 20);
    batch.locate(trial);
    batch.place_alive(trial, a.alive);
    trial.place(a.x, shape, x);
    trial.place_channels(a.gamma, gamma.size(), gamma);
    trial.place_raw(a.statistics, Type::F32, statistics.size(), statistics);
    trial.place_raw(a.sums, Type::F64, sums.size(), sums);
    for (size_t i = 0; i < x.size(); i++) {
        const Place at = place_of(shape, i);
        const size_t first = first_of(shape, a.per_step, at.step, at.channel);
        const double count = batch.group_count(shape, a.per_step, at.step);
        const double inverse = statistics[first + shape.channels];
        const double xhat = (x[i] - statistics[first]) * inverse;
        const double sum = sums[first] + xhat * sums[first + shape.channels];
        dx[i] -= count > 0 ? gamma[at.channel] * inverse * sum / count : 0;
    }
}

// A maximum with winners. The values are few, so that they tie, and gamma has every sign.
void peaks_case(Maker &make, const Geometry &g, int turn) {
    const bool has_norm = turn % 3 > 0;
    const sfit_tensor x = tensor_of(g.x, make.real);
    const sfit_tensor y = tensor_of(g.y(), make.real);
    const sfit_tensor marks = tensor_of(g.y(), SFIT_COUNTS);
    Values values(count_of(x));
    Values gamma(g.out);
    std::generate(values.begin(), values.end(), [&] { return make.between(-4, 4) / 4.0; });
    std::generate(gamma.begin(), gamma.end(),
                  [&] { return has_norm ? make.between(-2, 2) / 2.0 : 1; });
    const Values winners = winners_of(g, values, gamma);
    const Values gradient = make.fill(y);
    Pooled result = {Values(winners.size()), Values(values.size())};
    for (size_t i = 0; i < winners.size(); i++) {
        const auto place = static_cast<size_t>(winners[i]);
        const size_t j = g.rows_under(static_cast<int64_t>(i / g.out))[place] * g.out + i % g.out;
        result.y[i] = values[j];
        result.dx[j] += gradient[i];
    }
    const auto begin = [&](sfit_op_kind kind) -> Trial & {
        Trial &trial = make.add(kind);
        trial.op.pool.pooling = SFIT_POOL_MAX;
        trial.op.pool.window = g.window;
        return trial;
    };
    Trial &forward = begin(SFIT_OP_POOL);
    forward.place(forward.op.pool.x, x, values);
    make.output(forward, forward.op.pool.y, y, result.y);
    if (has_norm) {
        forward.place_channels(forward.op.pool.gamma, gamma.size(), gamma);
    }
    if (turn % 4 < 3) {
        make.output(forward, forward.op.pool.winners, marks, winners);
    }
    Trial &backward = begin(SFIT_OP_POOL_BACKWARD);
    sfit_pool_args &a = backward.op.pool;
    backward.place(a.y, y, gradient);
    backward.place(a.winners, marks, winners);
    if (has_norm) {
        add_norm_gradient(make, backward, x, values, gamma, result.dx);
    }
    if (turn % 3 == 2) {
        backward.alias(a.dx, a.x);
        backward.expect(a.dx, result.dx);
    } else {
        backward.op.accumulate = make.coin();
        make.output(backward, a.dx, x, result.dx);
    }
}

// The operands and results of a layer's three passes.
struct Layer {
    Geometry g;
    bool linear, has_bias;
    sfit_tensor x_shape, y_shape, weight_shape;
    Values x, dy, weight, bias;
    Values y, dx, weight_gradient, bias_gradient;
};

void convolve(Layer &l) {
    const size_t in = l.weight_shape.channels;
    const size_t out = l.g.out;
    l.y.resize(l.dy.size());
    l.dx.resize(l.x.size());
    l.weight_gradient.resize(l.weight.size());
    l.bias_gradient.resize(out);
    for (size_t i = 0; i < l.y.size(); i++) {
        const std::vector<int64_t> rows = l.g.rows_under(static_cast<int64_t>(i / out));
        l.y[i] = l.has_bias ? l.bias[i % out] : 0;
        l.bias_gradient[i % out] += l.dy[i];
        const size_t first_channel = i % out / (out / l.g.groups) * in;
        for (size_t place = 0; place < rows.size(); place++) {
            for (size_t c = 0; rows[place] >= 0 && c < in; c++) {
                const size_t at_x = rows[place] * l.g.x.channels + first_channel + c;
                const size_t at_weight = (i % out * rows.size() + place) * in + c;
                l.y[i] += l.x[at_x] * l.weight[at_weight];
                l.dx[at_x] += l.dy[i] * l.weight[at_weight];
                l.weight_gradient[at_weight] += l.dy[i] * l.x[at_x];
            }
        }
    }
}

Trial &add_pass(Maker &make, const Layer &l, int pass) {
    Trial &trial =
        make.add(static_cast<sfit_op_kind>((l.linear ? SFIT_OP_LINEAR : SFIT_OP_CONV) + pass));
    trial.op.conv.window = l.linear ? sfit_window{} : l.g.window;
    trial.op.conv.gaps[0] = l.g.gaps[0];
    trial.op.conv.gaps[1] = l.g.gaps[1];
    trial.op.accumulate = pass > 0 && make.coin();
    return trial;
}

// A library may round a weight gradient to the real type before it widens it.
void expect_gradient(Maker &make, Trial &trial, sfit_tensor &operand, const sfit_tensor &shape,
                     const double *gradient) {
    const Values old = trial.op.accumulate ? make.fill(shape) : Values{};
    Values result(gradient, gradient + count_of(shape));
    for (size_t i = 0; i < old.size(); i++) {
        result[i] += old[i];
    }
    const double roundings[] = {0, 0x1p-10, 0x1p-7};
    trial.place_fixed(operand, shape, old);
    trial.expect(operand, result, ROUNDING + roundings[make.real]);
}

void weight_gradient_case(Maker &make, const Layer &l, int32_t first_row, int32_t rows) {
    Trial &trial = add_pass(make, l, 2);
    sfit_conv_args &a = trial.op.conv;
    sfit_tensor tile = l.weight_shape;
    tile.samples = rows;
    trial.op.at.first_row = first_row;
    trial.place(a.x, l.x_shape, l.x);
    trial.place(a.y, l.y_shape, l.dy);
    expect_gradient(make, trial, a.weight, tile,
                    &l.weight_gradient[index_of(tile, first_row, 0, 0, 0)]);
    if (l.has_bias) {
        expect_gradient(make, trial, a.bias, tensor_of({1, 1, 1, 1, rows}),
                        &l.bias_gradient[first_row]);
    }
}

// A linear layer's forward pass and input gradient, with only some rows of its weights at hand.
void row_tile_cases(Maker &make, const Layer &l, int32_t first_row, int32_t rows) {
    const size_t in = l.g.x.channels;
    const size_t out = l.g.out;
    sfit_tensor tile = l.weight_shape;
    tile.samples = rows;
    const Values weight(&l.weight[first_row * in], l.weight.data() + (first_row + rows) * in);
    const Values old_y = make.fill(l.y_shape);
    Values y = old_y;
    Values dx(l.x.size());
    for (size_t frame = 0; frame < y.size() / out; frame++) {
        for (int32_t row = 0; row < rows; row++) {
            const size_t at = frame * out + first_row + row;
            y[at] = l.y[at];
            for (size_t c = 0; c < in; c++) {
                dx[frame * in + c] += l.dy[at] * weight[row * in + c];
            }
        }
    }

    Trial &forward = add_pass(make, l, 0);
    sfit_conv_args &a = forward.op.conv;
    forward.op.at.first_row = first_row;
    forward.place(a.x, l.x_shape, l.x);
    forward.place_fixed(a.weight, tile, weight);
    if (l.has_bias) {
        forward.place_raw(a.bias, Type::F32, rows,
                          Values(&l.bias[first_row], &l.bias[first_row] + rows));
    }
    forward.place(a.y, l.y_shape, old_y);
    forward.expect(a.y, y);

    Trial &backward = add_pass(make, l, 1);
    backward.op.at.first_row = first_row;
    backward.place(backward.op.conv.y, l.y_shape, l.dy);
    backward.place_fixed(backward.op.conv.weight, tile, weight);
    make.output(backward, backward.op.conv.x, tensor_of(l.g.x, make.real), dx);
}

// Each frame keeps its own share of its spikes, mostly a small one.
void silence_some(Maker &make, Layer &l) {
    const size_t frame = l.x.size() / sfit_frames(&l.x_shape);
    double kept = 0;
    for (size_t i = 0; i < l.x.size(); i++) {
        kept = i % frame == 0 ? std::pow(make.uniform(0, 1), 3) : kept;
        l.x[i] = make.uniform(0, 1) < kept ? l.x[i] : 0;
    }
}

void layer_cases(Maker &make, const Geometry &g, bool linear, int turn) {
    Layer l{};
    l.g = g;
    l.linear = linear;
    l.has_bias = make.coin();
    l.x_shape = make.any(g.x, turn);
    l.y_shape = tensor_of(g.y(), make.real);
    l.weight_shape =
        tensor_of({g.out, 1, g.window.size[0], g.window.size[1], g.x.channels / g.groups});
    l.x = make.fill(l.x_shape);
    if (sfit_is_packed(l.x_shape.storage) && make.coin()) {
        silence_some(make, l);
    }
    l.dy = make.fill(l.y_shape);
    l.weight = make.floats(count_of(l.weight_shape), -1, 1, make.real);
    l.bias = make.floats(g.out, -1, 1, make.real);
    convolve(l);

    Trial &forward = add_pass(make, l, 0);
    forward.place(forward.op.conv.x, l.x_shape, l.x);
    forward.place_fixed(forward.op.conv.weight, l.weight_shape, l.weight);
    if (l.has_bias) {
        forward.place_raw(forward.op.conv.bias, Type::F32, g.out, l.bias);
    }
    make.output(forward, forward.op.conv.y, l.y_shape, l.y);

    Trial &backward = add_pass(make, l, 1);
    backward.place(backward.op.conv.y, l.y_shape, l.dy);
    backward.place_fixed(backward.op.conv.weight, l.weight_shape, l.weight);
    make.output(backward, backward.op.conv.x, tensor_of(g.x, make.real), l.dx);

    weight_gradient_case(make, l, 0, g.out);
    if (linear) {
        const int32_t first_row = make.between(0, g.out - 1);
        const int32_t rows = make.between(1, g.out - first_row);
        weight_gradient_case(make, l, first_row, rows);
        row_tile_cases(make, l, first_row, rows);
    }
}

// Windows that a fast convolution cuts into pieces, and phases that are folded into one product.
void piece_cases(Maker &make) {
    const Geometry layers[] = {{{1, 2, 7, 8, 19}, 17, square(5, 1, 2)},
                               {{1, 1, 8, 7, 20}, 16, square(7, 1, 3)},
                               {{1, 2, 15, 14, 37}, 18, square(3, 2, 1)},
                               {{1, 1, 16, 13, 16}, 21, square(7, 2, 3)},
                               {{1, 1, 12, 11, 18}, 16, {{4, 1}, {3, 1}, {1, 0}}},
                               {{1, 1, 15, 13, 32}, 34, square(4, 2, 1), 2},
                               {{1, 1, 13, 9, 16}, 16, {{2, 6}, {3, 1}, {0, 4}}},
                               {{1, 2, 13, 12, 3}, 110, square(4, 2, 1)},
                               {{1, 1, 7, 6, 70}, 9, square(2, 2, 0)},
                               {{2, 1, 11, 14, 2}, 5, {{5, 7}, {3, 4}, {4, 2}}},
                               {{1, 2, 20, 19, 5}, 60, square(1, 1, 0)}};
    int turn = 0;
    for (const Geometry &g : layers) {
        layer_cases(make, g, false, turn++);
    }
}

} // namespace

void pool_cases(Maker &make) {
    const Geometry usual[] = {{{2, 2, 12, 12, 64}, 64, square(3, 2, 1)},
                              {{2, 1, 7, 7, 300}, 300, square(7, 7, 0)},
                              {{1, 3, 9, 11, 33}, 33, square(2, 2, 0)}};
    for (int turn = 0; turn < 54; turn++) {
        const int32_t channels = make.channels();
        pool_case(make, turn < 18 ? usual[turn / 6] : some_geometry(make, channels, channels),
                  turn);
    }
    for (int turn = 0; turn < 30; turn++) {
        const int32_t channels = make.channels();
        peaks_case(make, turn < 9 ? usual[turn / 3] : some_geometry(make, channels, channels),
                   turn);
    }
}

void conv_cases(Maker &make) {
    const Geometry usual[] = {
        {{2, 1, 12, 12, 3}, 32, square(3, 1, 1)}, {{1, 3, 6, 6, 32}, 64, square(3, 1, 1)},
        {{2, 2, 6, 6, 32}, 48, square(1, 2, 0)},  {{1, 2, 17, 17, 3}, 16, square(7, 2, 3)},
        {{1, 2, 3, 3, 288}, 16, square(3, 2, 1)}, {{15, 10, 3, 3, 8}, 8, square(3, 1, 1)},
        {{2, 2, 9, 9, 1}, 32, square(5, 1, 2)},   {{1, 3, 4, 4, 16}, 16, square(2, 1, 2)},
        {{2, 1, 3, 3, 24}, 272, square(3, 1, 0)}};
    int turn = 0;
    for (const Geometry &g : usual) {
        layer_cases(make, g, false, turn++);
    }
    while (turn < 27) {
        const int32_t in = make.channels();
        layer_cases(make, some_geometry(make, in, make.between(1, 20)), false, turn++);
    }
    // Groups, depthwise filters, dilation, and the shapes that transposed convolutions make.
    const Geometry special[] = {{{1, 2, 6, 5, 32}, 32, square(3, 1, 1), 32},
                                {{2, 1, 7, 7, 20}, 20, square(3, 2, 1), 20},
                                {{1, 3, 5, 5, 3}, 6, square(3, 1, 1), 3},
                                {{1, 2, 5, 6, 32}, 64, square(3, 1, 1), 2},
                                {{2, 1, 5, 5, 12}, 9, square(1, 1, 0), 3},
                                {{1, 2, 8, 9, 16}, 32, square(3, 1, 2), 1, {1, 1}},
                                {{1, 2, 9, 8, 5}, 7, square(3, 2, 1), 1, {2, 0}},
                                {{1, 2, 9, 9, 32}, 32, square(3, 2, 3), 1, {2, 1}},
                                {{1, 1, 8, 8, 16}, 16, square(3, 1, 2), 16, {1, 1}},
                                {{1, 2, 15, 10, 2}, 16, square(5, 5, 0)},
                                {{1, 2, 14, 13, 16}, 16, square(5, 5, 0)},
                                {{2, 1, 9, 11, 6}, 4, square(2, 3, 1), 2}};
    for (const Geometry &g : special) {
        layer_cases(make, g, false, turn++);
    }
}

void linear_cases(Maker &make) {
    const sfit_window none = square(1, 1, 0);
    for (int turn = 0; turn < 18; turn++) {
        const int32_t in = turn < 3 ? 1000 : make.channels();
        const Shape x = {make.between(1, 5), make.between(1, 4), 1, 1, in};
        layer_cases(make, {x, make.channels(), none}, true, turn);
    }
}

void block_cases(Maker &make) {
    // Turns 0, 1 and 2 take reals, bits and counts.
    const struct {
        Geometry g;
        int turn;
    } layers[] = {{{{1, 1, 70, 67, 2}, 17, square(3, 1, 1)}, 1}, // pieces of a frame
                  {{{1, 2, 3, 131, 5}, 3, square(5, 2, 2)}, 2},
                  {{{3, 30, 5, 7, 3}, 66, square(3, 1, 1)}, 1},   // blocks of pieces
                  {{{2, 4, 13, 14, 16}, 17, square(3, 1, 1)}, 0}, // blocks of tiles
                  {{{1, 2, 9, 10, 19}, 16, square(3, 1, 2)}, 2},
                  {{{1, 2, 7, 11, 33}, 70, square(3, 1, 0)}, 1},
                  {{{1, 2, 3, 2, 300}, 18, square(3, 1, 1)}, 2}, // panels of depth and of columns
                  {{{1, 1, 2, 2, 20}, 275, square(3, 1, 1)}, 1},
                  {{{1, 1, 1, 2, 590}, 70, square(3, 1, 1)}, 1},
                  {{{1, 3, 5, 4, 70}, 140, square(1, 1, 0)}, 2}};
    for (const auto &layer : layers) {
        layer_cases(make, layer.g, false, layer.turn);
    }
    const Geometry pointwise[] = {{{2, 2, 11, 13, 40}, 35, square(1, 1, 0)}, // blocks of lists
                                  {{1, 1, 2, 3, 420}, 20, square(1, 1, 0)},
                                  {{1, 1, 2, 3, 20}, 400, square(1, 1, 0)},
                                  {{1, 2, 7, 8, 210}, 24, square(1, 2, 0), 3},
                                  {{1, 2, 4, 5, 20}, 9, square(1, 2, 1)}};
    const Geometry grouped[] = {{{1, 2, 9, 19, 20}, 20, square(7, 1, 3), 20},
                                {{1, 1, 5, 4, 300}, 300, square(3, 1, 1), 300}, // panels
                                {{2, 1, 8, 9, 28}, 28, square(3, 2, 1), 7},
                                {{1, 2, 7, 6, 15}, 10, square(4, 3, 0), 5, {1, 0}},
                                {{1, 2, 6, 7, 12}, 24, square(2, 4, 1), 12, {0, 1}},
                                {{1, 1, 8, 7, 48}, 51, square(3, 1, 1), 3},
                                {{1, 1, 5, 6, 140}, 36, square(3, 2, 1), 2}};
    for (int turn = 0; turn < 3; turn++) {
        for (const Geometry &g : pointwise) {
            layer_cases(make, g, false, turn);
        }
        for (const Geometry &g : grouped) {
            layer_cases(make, g, false, turn);
        }
    }
    layer_cases(make, {{1, 2, 9, 8, 20}, 70, square(4, 2, 1)}, false, 0); // phases, in blocks
    layer_cases(make, {{1, 2, 11, 10, 9}, 5, square(3, 4, 2), 1, {1, 2}}, false, 0);
    layer_cases(make, {{1, 7, 1, 1, 1100}, 130, square(1, 1, 0)}, true, 1);
    layer_cases(make, {{1, 3, 19, 18, 196}, 33, square(1, 1, 0)}, false, 1); // all tables listed
    layer_cases(make, {{3, 101, 1, 1, 9}, 270, square(1, 1, 0)}, true, 2);
    piece_cases(make);
}

// More rows of bits than a back end would unpack at once.
void large_cases(Maker &make) {
    layer_cases(make, {{1, 6, 64, 64, 80}, 2, square(1, 8, 0), 2}, false, 0); // slabs for groups
    layer_cases(make, {{41, 100, 1, 1, 1024}, 2, square(1, 1, 0)}, true, 1);
}

} // namespace op_cases
