#include "tests/gpu_check/reference.h"

#include <random>

namespace probe {
namespace {

// Primes, so that no stride or row length falls into step with them.
constexpr std::array<int64_t, 3> periods = {65521, 65519, 65497};

template <Pass Operand>
double at(int64_t index) {
    static const float *const values = pattern(Operand).data();
    return values[index % periods[Operand]];
}

// Operands are [frame][row][column][channel], and filters [output][row][column][input].
class Convolution {
  public:
    Convolution(const Problem &problem, int frames)
        : p_(problem), frames_(frames), inputs_(p_.x[0] / p_.groups), outputs_(p_.y[0] / p_.groups),
          taps_(p_.kernel[0] * p_.kernel[1]), area_(int64_t{p_.y[1]} * p_.y[2]) {}

    [[nodiscard]] double y(int64_t index) const {
        const int64_t k = index % p_.y[0];
        double sum = 0;
        for (int64_t tap = 0; tap < taps_; tap++) {
            const int64_t pixel = pixel_read(index / p_.y[0], tap);
            for (int64_t c = 0; pixel >= 0 && c < inputs_; c++) {
                sum += at<to_x>(pixel * p_.x[0] + k / outputs_ * inputs_ + c) *
                       at<to_weight>((k * taps_ + tap) * inputs_ + c);
            }
        }
        return sum;
    }

    [[nodiscard]] double x(int64_t index) const {
        const int64_t c = index % p_.x[0];
        const int64_t first = c / inputs_ * outputs_;
        double sum = 0;
        for (int64_t tap = 0; tap < taps_; tap++) {
            const int64_t pixel = pixel_reading(index / p_.x[0], tap);
            for (int64_t k = first; pixel >= 0 && k < first + outputs_; k++) {
                sum += at<to_y>(pixel * p_.y[0] + k) *
                       at<to_weight>((k * taps_ + tap) * inputs_ + c % inputs_);
            }
        }
        return sum;
    }

    [[nodiscard]] double weight(int64_t index) const {
        const int64_t k = index / inputs_ / taps_;
        const int64_t tap = index / inputs_ % taps_;
        const int64_t c = k / outputs_ * inputs_ + index % inputs_;
        double sum = 0;
        for (int64_t pixel = 0; pixel < frames_ * area_; pixel++) {
            const int64_t read = pixel_read(pixel, tap);
            sum += read < 0 ? 0 : at<to_x>(read * p_.x[0] + c) * at<to_y>(pixel * p_.y[0] + k);
        }
        return sum;
    }

  private:
    // The pixel of x that a pixel of y reads through a tap; -1 in the padding.
    [[nodiscard]] int64_t pixel_read(int64_t pixel, int64_t tap) const {
        const int64_t row = pixel % area_ / p_.y[2] * p_.stride[0] + offset(tap, 0);
        const int64_t column = pixel % p_.y[2] * p_.stride[1] + offset(tap, 1);
        const bool inside = row >= 0 && row < p_.x[1] && column >= 0 && column < p_.x[2];
        return inside ? (pixel / area_ * p_.x[1] + row) * p_.x[2] + column : -1;
    }

    // The reverse; -1 if no pixel of y reads it through that tap.
    [[nodiscard]] int64_t pixel_reading(int64_t pixel, int64_t tap) const {
        const int64_t row = (pixel / p_.x[2] % p_.x[1] - offset(tap, 0)) / p_.stride[0];
        const int64_t column = (pixel % p_.x[2] - offset(tap, 1)) / p_.stride[1];
        const bool inside = row >= 0 && row < p_.y[1] && column >= 0 && column < p_.y[2];
        const int64_t reader = pixel / p_.x[2] / p_.x[1] * area_ + row * p_.y[2] + column;
        return inside && pixel_read(reader, tap) == pixel ? reader : -1;
    }

    [[nodiscard]] int64_t offset(int64_t tap, size_t axis) const {
        const int64_t place = axis == 0 ? tap / p_.kernel[1] : tap % p_.kernel[1];
        return place * p_.dilation[axis] - p_.padding[axis];
    }

    Problem p_;
    int64_t frames_, inputs_, outputs_, taps_, area_; // the channels are a group's
};

} // namespace

const std::vector<float> &pattern(Pass operand) {
    static std::array<std::vector<float>, 3> patterns;
    std::vector<float> &values = patterns.at(operand);
    std::mt19937 random(operand);
    while (static_cast<int64_t>(values.size()) < periods.at(operand)) {
        values.push_back(static_cast<float>(static_cast<int>(random() % 257) - 128) / 128);
    }
    return values;
}

int64_t elements(const Problem &problem, int frames, Pass operand) {
    if (operand == to_weight) {
        return int64_t{problem.y[0]} * problem.kernel[0] * problem.kernel[1] * problem.x[0] /
               problem.groups;
    }
    const std::array<int, 3> &shape = operand == to_x ? problem.x : problem.y;
    return int64_t{frames} * shape[0] * shape[1] * shape[2];
}

std::vector<Sample> samples(const Problem &problem, int frames) {
    const Convolution convolution(problem, frames);
    const auto value = std::array{&Convolution::y, &Convolution::x, &Convolution::weight};
    const int64_t count = elements(problem, frames, problem.pass);
    std::vector<Sample> chosen = {{0, 0}, {count - 1, 0}};
    std::mt19937_64 random(count);
    // One weight's gradient sums over millions of pixels.
    while (chosen.size() < (problem.pass == to_weight ? 16 : 128)) {
        chosen.push_back({static_cast<int64_t>(random() % count), 0});
    }
    for (Sample &sample : chosen) {
        sample.value = (convolution.*value.at(problem.pass))(sample.index);
    }
    return chosen;
}

} // namespace probe
