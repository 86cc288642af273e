// One op with its operands laid out between guard bytes, and what it must leave there.
#ifndef SFIT_TESTS_OPS_TRIAL_H
#define SFIT_TESTS_OPS_TRIAL_H

#include "tests/ops/op_cases.h"

#include <cmath>
#include <deque>

namespace op_cases {

using Values = std::vector<double>;
using Bytes = std::vector<uint8_t>;

// As an expected value: the op may leave anything there.
constexpr double ANYTHING = NAN;

// The rounding allowed in fp32 arithmetic, as a share of an output's largest magnitude.
constexpr double ROUNDING = 1e-5;

enum class Type {
    F32,
    F16,
    BF16,
    F64,
    I32,
    U32,
    U8
};

struct Shape {
    int32_t samples, steps, height, width, channels;
};

sfit_tensor tensor_of(Shape shape, sfit_storage storage = SFIT_F32, double scale = 1);
Shape with_steps(Shape shape, int32_t steps);
size_t count_of(const sfit_tensor &t);
size_t index_of(const sfit_tensor &t, int64_t sample, int64_t step, int64_t pixel, int64_t channel);

struct Place {
    int64_t sample, step, pixel, channel;
};

Place place_of(const sfit_tensor &t, size_t index);
size_t planar_index(const sfit_tensor &t, const Place &at, int64_t step); // in C, H, W order
double rounded(double value, sfit_storage storage);

class Trial {
  public:
    Trial(sfit_op_kind kind, int32_t growth);

    sfit_op op{};

    // Each of these takes a member of `op`. Without values the operand is poisoned.
    void place(sfit_tensor &operand, const sfit_tensor &shape, const Values &values = {});
    // Its extents are not samples and steps, so they are the same when the op is prepared.
    void place_fixed(sfit_tensor &operand, const sfit_tensor &shape, const Values &values = {});
    // Aligned to four bytes only, as a caller's array may be.
    void place_unaligned(sfit_tensor &operand, const sfit_tensor &shape, const Values &values);
    void place_channels(sfit_tensor &operand, size_t count, const Values &values); // likewise, raw
    void place_raw(sfit_tensor &operand, Type type, size_t count, const Values &values = {});
    void place_bytes(sfit_tensor &operand, const void *bytes, size_t size);
    void describe(sfit_tensor &operand, const sfit_tensor &shape); // a shape with no data
    void alias(sfit_tensor &operand, const sfit_tensor &placed);

    // Whatever is not expected to change must stay as it was. Packed values must be exact.
    void expect(const sfit_tensor &operand, const Values &values, double tolerance = ROUNDING);
    void expect_raw(const sfit_tensor &operand, Type type, const Values &values, double tolerance,
                    size_t first_byte = 0, size_t stride = 0);

    [[nodiscard]] sfit_op to_prepare() const;
    void reserve_scratch(int64_t bytes);
    [[nodiscard]] sfit_op to_launch(void *arena) const;
    [[nodiscard]] const Bytes &image() const {
        return before;
    }
    // The first fault in the image after the op; empty if there is none. Blanks the scratch.
    std::string judge(Bytes &after) const;

  private:
    struct Operand {
        size_t member, offset; // in the op, and in the image
        bool has_data, grows;
    };
    struct Check {
        size_t offset, stride;
        Type type;
        Values wanted;
        double allowed;
    };

    size_t reserve(sfit_tensor &operand, size_t size, size_t misalignment, bool grows);
    void write(size_t offset, Type type, const Values &values);
    [[nodiscard]] size_t member_of(const sfit_tensor &operand) const;
    [[nodiscard]] size_t offset_of(const sfit_tensor &operand) const;

    int32_t growth;
    Bytes before;
    std::vector<Operand> operands;
    std::vector<Check> checks;
};

// What the cases are written with. The same precision gives the same cases everywhere.
class Maker {
  public:
    explicit Maker(sfit_precision precision);

    const sfit_storage real;
    std::deque<Trial> trials;

    Trial &add(sfit_op_kind kind);
    double uniform(double low, double high);
    int32_t between(int32_t low, int32_t high); // both included
    bool coin();
    int32_t channels(); // near the edges of vectors and words
    Values floats(size_t count, double low = -1, double high = 1, sfit_storage storage = SFIT_F32);
    Values fill(const sfit_tensor &t); // values that it can hold
    Values lengths(int32_t samples, int32_t longest);
    // Real, bits and counts in turn.
    sfit_tensor any(Shape shape, int turn);
    // Places an output, with values to add to if the op accumulates, and expects the result.
    void output(Trial &trial, sfit_tensor &operand, const sfit_tensor &shape, Values result);

  private:
    uint64_t draws = 0;
};

// Mostly small, and now and then with long rows or with enough rows for several threads.
Shape some_shape(Maker &make, int turn);
// An op that may accumulate if its output is real.
Trial &add_map(Maker &make, sfit_op_kind kind, const sfit_tensor &y);

void map_cases(Maker &make);
void plain_cases(Maker &make);
void axis_cases(Maker &make);
void matmul_cases(Maker &make);
void frame_cases(Maker &make);
void pool_cases(Maker &make);
void conv_cases(Maker &make);
void linear_cases(Maker &make);
void block_cases(Maker &make);
void large_cases(Maker &make);
void norm_cases(Maker &make);
void cell_cases(Maker &make);
void common_cell_cases(Maker &make);
void relu_cell_cases(Maker &make);
void wide_cell_cases(Maker &make);
void formula_cases(Maker &make);
void loss_cases(Maker &make);
void activity_cases(Maker &make);
void update_cases(Maker &make);

} // namespace op_cases

#endif
