// Ops along a frame's axes, and products of two activations.
#include "tests/ops/trial.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace op_cases {
namespace {

using Axes = std::array<int32_t, 3>; // channels, height and width

Axes extents_of(const sfit_tensor &t) {
    return {t.channels, t.height, t.width};
}

Shape with_frame(const sfit_tensor &t, const Axes &frame) {
    return {t.samples, t.steps, frame[1], frame[2], frame[0]};
}

Axes coordinates_of(const sfit_tensor &t, size_t index) {
    const Place at = place_of(t, index);
    return {static_cast<int32_t>(at.channel), static_cast<int32_t>(at.pixel / t.width),
            static_cast<int32_t>(at.pixel % t.width)};
}

// The index in `to` of these coordinates, in the frame that element `index` of `from` lies in.
size_t index_beside(const sfit_tensor &from, size_t index, const sfit_tensor &to, const Axes &at) {
    const Place frame = place_of(from, index);
    return index_of(to, frame.sample, frame.step, at[1] * to.width + at[2], at[0]);
}

void copy_placed(const sfit_tensor &x, const Values &values, const int32_t origin[3],
                 const sfit_tensor &y, Values &result) {
    for (size_t i = 0; i < values.size(); i++) {
        Axes at = coordinates_of(x, i);
        bool inside = true;
        for (int axis = 0; axis < 3; axis++) {
            at[axis] += origin[axis];
            inside = inside && at[axis] >= 0 && at[axis] < extents_of(y)[axis];
        }
        if (inside) {
            result[index_beside(x, i, y, at)] = values[i];
        }
    }
}

// Cuts or pads along one axis or along all of them.
void cutting_case(Maker &make, int turn) {
    const sfit_tensor x = make.any(some_shape(make, turn), turn);
    Axes frame = extents_of(x);
    int32_t origin[3] = {0, 0, 0};
    for (int axis = 0; axis < 3; axis++) {
        if (turn % 4 == axis || turn % 4 == 3) {
            const int32_t kept = axis == 0 ? make.channels() : make.between(1, 6);
            const int32_t spare = kept - frame[axis];
            origin[axis] =
                make.coin() ? spare : make.between(std::min(spare, 0), std::max(spare, 0));
            frame[axis] = kept;
        }
    }
    const Shape shape = with_frame(x, frame);
    const sfit_tensor y =
        make.coin() ? tensor_of(shape, x.storage, x.scale) : tensor_of(shape, make.real);
    const Values values = make.fill(x);
    Values result(count_of(y));
    copy_placed(x, values, origin, y, result);
    Trial &trial = add_map(make, SFIT_OP_PLACE, y);
    std::copy_n(origin, 3, trial.op.place.origin[0]);
    trial.place(trial.op.place.x, x, values);
    make.output(trial, trial.op.place.y, y, result);
}

void joining_case(Maker &make, int turn) {
    const int axis = turn / 9 % 3;
    const sfit_tensor x = make.any(some_shape(make, turn), turn);
    Axes frame = extents_of(x);
    frame[axis] = axis == 0 ? make.channels() : make.between(1, 4);
    const sfit_tensor x2 = make.any(with_frame(x, frame), turn / 3);
    frame[axis] += extents_of(x)[axis];
    sfit_tensor y = tensor_of(with_frame(x, frame), make.real);
    if (sfit_is_packed(x.storage) && sfit_is_packed(x2.storage)) {
        y.storage = x.storage == x2.storage && x.scale == x2.scale ? x.storage : SFIT_COUNTS;
        y.scale = std::fmin(x.scale, x2.scale);
    }
    Trial &trial = add_map(make, SFIT_OP_PLACE, y);
    sfit_place_args &a = trial.op.place;
    a.origin[1][axis] = extents_of(x)[axis];
    const Values first = make.fill(x);
    const Values second = make.fill(x2);
    Values result(count_of(y));
    copy_placed(x, first, a.origin[0], y, result);
    copy_placed(x2, second, a.origin[1], y, result);
    trial.place(a.x, x, first);
    trial.place(a.x2, x2, second);
    make.output(trial, a.y, y, result);
}

// A frame of [a * b, c, d] is seen as [a, b, c, d], and becomes [e, f, g * h] in some order of
// them.
void permute_case(Maker &make, int turn) {
    const int32_t view[4] = {make.between(1, 4), make.channels(), make.between(1, 3),
                             make.between(1, 5)};
    const int32_t strides[4] = {view[1] * view[2] * view[3], view[2] * view[3], view[3], 1};
    int order[4] = {0, 1, 2, 3};
    for (int shuffles = make.between(1, 23); shuffles > 0; shuffles--) {
        std::next_permutation(order, order + 4);
    }
    const sfit_tensor x =
        make.any({2, make.between(1, 2), view[2], view[3], view[0] * view[1]}, turn);
    const int32_t last = view[order[3]];
    const Axes frame = {view[order[0]], view[order[1]], view[order[2]] * last};
    const sfit_tensor y = tensor_of(with_frame(x, frame), x.storage, x.scale);
    const Values values = make.fill(x);
    Values result(values.size());
    for (size_t i = 0; i < values.size(); i++) {
        const Axes at = coordinates_of(x, i);
        const int32_t in_view[4] = {at[0] / view[1], at[0] % view[1], at[1], at[2]};
        const Axes moved = {in_view[order[0]], in_view[order[1]],
                            in_view[order[2]] * last + in_view[order[3]]};
        result[index_beside(x, i, y, moved)] = values[i];
    }
    Trial &trial = add_map(make, SFIT_OP_PERMUTE, y);
    sfit_permutation &walk = trial.op.permute.walk;
    walk = {{1, 1}, {0, 0}};
    for (int axis = 0; axis < 4; axis++) {
        walk.extents[2 + axis] = view[order[axis]];
        walk.strides[2 + axis] = strides[order[axis]];
    }
    trial.place(trial.op.permute.x, x, values);
    make.output(trial, trial.op.permute.y, y, result);
}

struct Reduced {
    Values y, marks, dx;
};

// Each output's inputs, in C, H, W order.
std::vector<std::vector<size_t>> members_of(const sfit_tensor &x, const sfit_tensor &y) {
    std::vector<std::vector<size_t>> members(count_of(y));
    for (size_t i = 0; i < count_of(x); i++) {
        Axes at = coordinates_of(x, i);
        for (int axis = 0; axis < 3; axis++) {
            at[axis] /= extents_of(x)[axis] / extents_of(y)[axis];
        }
        members[index_beside(x, i, y, at)].push_back(i);
    }
    for (std::vector<size_t> &block : members) {
        std::stable_sort(block.begin(), block.end(),
                         [&](size_t a, size_t b) { return a % x.channels < b % x.channels; });
    }
    return members;
}

Reduced reduce_blocks(sfit_reduction how, const std::vector<std::vector<size_t>> &members,
                      const Values &input, const Values &dy) {
    Reduced result = {{}, {}, Values(input.size())};
    for (size_t output = 0; output < members.size(); output++) {
        Values block;
        for (const size_t i : members[output]) {
            block.push_back(input[i]);
        }
        const auto most = std::max_element(block.begin(), block.end());
        const auto first = static_cast<size_t>(most - block.begin());
        const auto ties = static_cast<double>(std::count(block.begin(), block.end(), *most));
        const double divisor = how == SFIT_REDUCE_MEAN ? static_cast<double>(block.size()) : 1;
        const double sum = std::accumulate(block.begin(), block.end(), 0.0);
        result.y.push_back(sfit_is_maximum(how) ? *most : sum / divisor);
        result.marks.push_back(how == SFIT_REDUCE_MAX ? ties : static_cast<double>(first));
        for (size_t at = 0; at < block.size(); at++) {
            const double shares[] = {1, 1 / divisor, block[at] == *most ? 1 / ties : 0,
                                     at == first ? 1.0 : 0};
            result.dx[members[output][at]] = shares[how] * dy[output];
        }
    }
    return result;
}

// Heads that span a patch's edge, and a row longer than a patch, come now and then.
void reduce_cases(Maker &make, int turn) {
    const auto how = static_cast<sfit_reduction>(turn / 3 % 4);
    const int32_t heads = turn % 11 == 10 ? 30 : make.between(1, 3);
    const int32_t group = turn % 11 == 10 ? 70 : make.channels();
    const sfit_tensor x = make.any({make.between(1, 2), make.between(1, 2), make.between(1, 3),
                                    make.between(2, 5), heads * group},
                                   turn);
    const int axes = make.between(1, 7);
    const Shape kept = with_frame(
        x, {axes & 1 ? heads : x.channels, axes & 2 ? 1 : x.height, axes & 4 ? 1 : x.width});
    const sfit_tensor dy = tensor_of(kept, make.real);
    const auto members = members_of(x, dy);
    const auto terms = static_cast<double>(members[0].size());
    sfit_tensor y = sfit_is_maximum(how) ? tensor_of(kept, x.storage, x.scale) : dy;
    if (how == SFIT_REDUCE_SUM && sfit_is_packed(x.storage) && 4 * terms <= UINT8_MAX) {
        y = tensor_of(kept, SFIT_COUNTS, x.scale);
    }
    const Values input = make.fill(x);
    const Values gradient = make.fill(dy);
    const Reduced result = reduce_blocks(how, members, input, gradient);

    Trial &forward = make.add(SFIT_OP_REDUCE);
    forward.op.reduce.how = how;
    forward.place(forward.op.reduce.x, x, input);
    make.output(forward, forward.op.reduce.y, y, result.y);
    if (sfit_is_maximum(how) && turn % 5 > 0) {
        forward.place_raw(forward.op.reduce.marks, Type::I32, result.marks.size());
        forward.expect_raw(forward.op.reduce.marks, Type::I32, result.marks, 0);
    }

    Trial &backward = add_map(make, SFIT_OP_REDUCE_BACKWARD, dy);
    sfit_reduce_args &a = backward.op.reduce;
    a.how = how;
    if (sfit_is_maximum(how)) {
        backward.place(a.x, x, input);
        backward.place(a.y, y, result.y);
        backward.place_raw(a.marks, Type::I32, result.marks.size(), result.marks);
    }
    backward.place(a.dy, dy, gradient);
    make.output(backward, a.dx, tensor_of(with_frame(x, extents_of(x)), make.real), result.dx);
}

struct Factor {
    sfit_tensor tensor;
    Values values;
    bool transposed;
    int32_t heads;

    // Element (row, column) of the matrix that is multiplied.
    [[nodiscard]] double at(const Place &frame, int64_t head, int64_t row, int64_t column) const {
        const int64_t channel = head * (tensor.channels / heads) + (transposed ? column : row);
        return values[index_of(tensor, frame.sample, frame.step, transposed ? row : column,
                               channel)];
    }
};

// Storage 0 to 2 is as for Maker::any, and 3 is fp32 in any precision.
Factor factor_of(Maker &make, Shape shape, int32_t heads, std::array<int32_t, 2> sides,
                 bool transposed, int storage) {
    const int32_t pixels = sides[transposed ? 0 : 1];
    shape.height = pixels % 2 == 0 ? 2 : 1;
    shape.width = pixels / shape.height;
    shape.channels = heads * sides[transposed ? 1 : 0];
    const sfit_tensor t = storage == 3 ? tensor_of(shape) : make.any(shape, storage);
    return {t, make.fill(t), transposed, heads};
}

// `sizes` are the result's rows, the depth and the result's columns.
void product_case(Maker &make, int turn, const Axes &sizes, std::array<int, 2> storages) {
    const int32_t heads = sizes[1] > 1000 ? 1 : make.between(1, 3);
    Shape shape = {make.between(1, 2), sizes[1] > 64 ? 1 : 2, 1, sizes[2], heads * sizes[0]};
    const Factor a = factor_of(make, shape, heads, {sizes[0], sizes[1]}, turn & 1, storages[0]);
    const Factor b = factor_of(make, shape, heads, {sizes[1], sizes[2]}, turn & 2, storages[1]);
    const bool whole = sfit_is_packed(a.tensor.storage) && sfit_is_packed(b.tensor.storage);
    const double scale = make.coin() ? 1 : 0.125;
    sfit_tensor y = tensor_of(shape, whole || make.coin() ? SFIT_F32 : make.real);
    if (whole && sizes[1] < (storages[0] + storages[1] == 2 ? 256 : 16) && make.coin()) {
        y = tensor_of(shape, SFIT_COUNTS, scale * a.tensor.scale * b.tensor.scale);
    }
    Values result(count_of(y));
    for (size_t i = 0; i < result.size(); i++) {
        const Place at = place_of(y, i);
        const int64_t head = at.channel / sizes[0];
        for (int64_t k = 0; k < sizes[1]; k++) {
            result[i] +=
                scale * a.at(at, head, at.channel % sizes[0], k) * b.at(at, head, k, at.pixel);
        }
    }
    Trial &trial = whole ? make.add(SFIT_OP_MATMUL) : add_map(make, SFIT_OP_MATMUL, y);
    sfit_matmul_args &args = trial.op.matmul;
    args.how = {heads, {a.transposed, b.transposed}, static_cast<float>(scale)};
    trial.place(args.x[0], a.tensor, a.values);
    trial.place(args.x[1], b.tensor, b.values);
    if (whole) {
        trial.place(args.y, y);
        trial.expect(args.y, result, 0);
    } else {
        make.output(trial, args.y, y, result);
    }
}

} // namespace

void axis_cases(Maker &make) {
    for (int turn = 0; turn < 36; turn++) {
        cutting_case(make, turn);
        joining_case(make, turn);
        permute_case(make, turn);
        reduce_cases(make, turn);
    }
}

// Every transposition, of every pair of storages and of sizes beyond the kernels' tiles.
void matmul_cases(Maker &make) {
    constexpr int BITS = 1;
    for (int turn = 0; turn < 64; turn++) {
        const Axes sizes = {make.between(1, 17), make.channels(), make.between(1, 17)};
        product_case(make, turn, sizes, {turn / 4 % 4, turn / 16});
    }
    for (int turn = 0; turn < 4; turn++) {
        product_case(make, turn, {67, 9, 99}, {BITS, turn % 2 == 0 ? BITS : 0});
        product_case(make, turn, {33, 131, 35}, {turn < 2 ? 0 : 2, BITS});
        product_case(make, turn, {35, 197, 66}, {BITS, BITS});
        product_case(make, turn, {3, 4200, 2}, {BITS, BITS});
    }
}

} // namespace op_cases
