#include "tests/cuda/card/convolution.h"

#include <algorithm>
#include <array>

namespace emulator {
namespace {

bool read_tensor(cudnnTensorDescriptor_t descriptor, cudnnDataType_t *type, Extents *e) {
    Extents step{};
    return machine().find<void>(Kind::descriptor, descriptor) &&
           cudnnGetTensor4dDescriptor(descriptor, type, &e->n, &e->c, &e->h, &e->w, &step.n,
                                      &step.c, &step.h, &step.w) == CUDNN_STATUS_SUCCESS &&
           step.c == 1 && step.w == e->c && step.h == e->w * e->c && step.n == e->h * step.h;
}

bool read_filter(cudnnFilterDescriptor_t descriptor, cudnnDataType_t *type, Extents *e) {
    cudnnTensorFormat_t format{};
    return machine().find<void>(Kind::descriptor, descriptor) &&
           cudnnGetFilter4dDescriptor(descriptor, type, &format, &e->n, &e->c, &e->h, &e->w) ==
               CUDNN_STATUS_SUCCESS &&
           format == CUDNN_TENSOR_NHWC;
}

bool read_window(cudnnConvolutionDescriptor_t descriptor, Convolution *c) {
    cudnnConvolutionMode_t mode{};
    cudnnDataType_t sums{};
    return machine().find<void>(Kind::descriptor, descriptor) &&
           cudnnGetConvolution2dDescriptor(descriptor, &c->padding[0], &c->padding[1],
                                           &c->stride[0], &c->stride[1], &c->dilation[0],
                                           &c->dilation[1], &mode, &sums) == CUDNN_STATUS_SUCCESS &&
           cudnnGetConvolutionMathType(descriptor, &c->math) == CUDNN_STATUS_SUCCESS &&
           cudnnGetConvolutionGroupCount(descriptor, &c->groups) == CUDNN_STATUS_SUCCESS &&
           mode == CUDNN_CROSS_CORRELATION && sums == CUDNN_DATA_FLOAT;
}

// Calls `tap` with the offsets of the rows of x, of the first filter and of y that meet.
template <typename Tap>
void for_each_tap(const Convolution &c, Tap tap) {
    for (size_t pixel = 0; pixel < c.y.elements() / c.y.c; pixel++) {
        const int column = static_cast<int>(pixel % c.y.w);
        const int row = static_cast<int>(pixel / c.y.w % c.y.h);
        const size_t frame = pixel / c.y.w / c.y.h;
        for (int t = 0; t < c.weight.h * c.weight.w; t++) {
            const int i = row * c.stride[0] - c.padding[0] + t / c.weight.w * c.dilation[0];
            const int j = column * c.stride[1] - c.padding[1] + t % c.weight.w * c.dilation[1];
            if (i >= 0 && i < c.x.h && j >= 0 && j < c.x.w) {
                tap(((frame * c.x.h + i) * c.x.w + j) * c.x.c, size_t{1} * t * c.weight.c,
                    pixel * c.y.c);
            }
        }
    }
}

void add_scaled(float *to, float factor, const float *from, int count) {
    for (int i = 0; i < count; i++) {
        to[i] += factor * from[i];
    }
}

float dot(const float *a, const float *b, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

} // namespace

std::optional<Convolution> Convolution::describe(Pass pass, cudnnTensorDescriptor_t x,
                                                 cudnnFilterDescriptor_t weight,
                                                 cudnnConvolutionDescriptor_t window,
                                                 cudnnTensorDescriptor_t y) {
    Machine &m = machine();
    Convolution c{};
    c.pass = pass;
    std::array<cudnnDataType_t, 3> types{};
    Extents made{};
    if (!m.require(read_tensor(x, types.data(), &c.x) && read_tensor(y, &types[1], &c.y) &&
                       read_filter(weight, &types[2], &c.weight),
                   "a convolution's operand is not dense NHWC") ||
        !m.require(read_window(window, &c), "not a cross-correlation summed in fp32") ||
        !m.require(c.weight.c * c.groups == c.x.c && c.weight.n % c.groups == 0,
                   "a convolution's groups do not share out its channels") ||
        !m.require(cudnnGetConvolution2dForwardOutputDim(window, x, weight, &made.n, &made.c,
                                                         &made.h,
                                                         &made.w) == CUDNN_STATUS_SUCCESS &&
                       made.n == c.y.n && made.c == c.y.c && made.h == c.y.h && made.w == c.y.w,
                   "a convolution's shapes do not agree")) {
        return std::nullopt;
    }
    c.type = types[0] == CUDNN_DATA_HALF ? Real::f16 : Real::f32;
    c.type = types[0] == CUDNN_DATA_BFLOAT16 ? Real::bf16 : c.type;
    const auto most = static_cast<int64_t>(std::max(c.x.elements(), c.y.elements()));
    m.record.largest_tensor = std::max(m.record.largest_tensor, most);
    const bool sound =
        m.require(types[1] == types[0] && types[2] == types[0] && card_supports(c.type) &&
                      (c.type != Real::f32 || types[0] == CUDNN_DATA_FLOAT),
                  "cuDNN has no such combination of types on this card") &&
        m.require(c.type == Real::f32 || c.groups > 1 || (c.x.c % 8 == 0 && c.y.c % 8 == 0),
                  "16-bit channels are not in multiples of 8, as tensor cores need") &&
        m.require(most <= m.settings.element_limit, "a tensor is above cuDNN's element limit");
    return sound ? std::optional(c) : std::nullopt;
}

std::vector<Algorithm> Convolution::algorithms() const {
    // cuDNN's own numbers: all of a pass's, and those that it documents as not deterministic.
    static const std::array<std::vector<int>, 3> steady = {
        {{0, 1, 2, 3, 4, 5, 6, 7}, {1, 2, 3, 4, 5}, {1, 2, 4, 5, 6}}};
    static const std::array<std::vector<int>, 3> racy = {{{}, {0}, {0, 3}}};
    constexpr size_t oversized = size_t{1} << 36U;
    const size_t needed = range(Pass::x, nullptr).bytes + range(Pass::weight, nullptr).bytes +
                          settings().workspace_per_frame * x.n;
    std::vector<Algorithm> list;
    for (const int number : racy.at(static_cast<size_t>(pass))) {
        list.push_back({number, true, false, 0, 0});
    }
    const std::vector<int> &numbers = steady.at(static_cast<size_t>(pass));
    // Groups and dilation change which one works, so a choice made without them does not.
    const uint64_t turn =
        settings().seed + (groups - 1) + uint64_t{2} * (dilation[0] - 1) + (dilation[1] - 1);
    const auto number = [&](size_t i) { return numbers[(turn + i) % numbers.size()]; };
    list.push_back({number(0), false, true, 0, 0});
    list.push_back({number(1), true, true, 0, 0, false});
    list.push_back({number(2), true, true, 0, oversized});
    list.push_back({number(3), true, true, needed / 2, needed});
    for (size_t i = 4; i < numbers.size(); i++) {
        list.push_back({number(i), i == 4 && settings().slow_algorithm, true, 0, 0, true, true});
    }
    return list;
}

Range Convolution::range(Pass operand, const void *data) const {
    const std::array<const Extents *, 3> extents = {&y, &x, &weight};
    return {data, extents.at(static_cast<size_t>(operand))->elements() * size_of(type)};
}

void Convolution::run(Real input, const void *x_data, const void *weight_data, const void *y_data,
                      float alpha, float beta) const {
    const std::array<const void *, 3> data = {y_data, x_data, weight_data};
    const auto result = static_cast<size_t>(pass);
    std::array<std::vector<float>, 3> values;
    for (size_t i = 0; i < values.size(); i++) {
        values[i].resize(range(static_cast<Pass>(i), nullptr).bytes / size_of(type));
        if (i != result) {
            widen(input, data[i], values[i].data(), values[i].size());
        }
    }
    const size_t filter = weight.elements() / weight.n;
    const int group_outputs = y.c / groups;
    for_each_tap(*this, [&](size_t x_row, size_t weight_row, size_t y_row) {
        for (int k = 0; k < y.c; k++) {
            float *in = &values[1][x_row + size_t{1} * (k / group_outputs) * weight.c];
            float &out = values[0][y_row + k];
            float *taps = &values[2][k * filter + weight_row];
            if (pass == Pass::y) {
                out += dot(in, taps, weight.c);
            } else if (pass == Pass::x) {
                add_scaled(in, out, taps, weight.c);
            } else {
                add_scaled(taps, out, in, weight.c);
            }
        }
    });
    blend(type, alpha, values[result].data(), beta, const_cast<void *>(data[result]),
          values[result].size());
}

} // namespace emulator
