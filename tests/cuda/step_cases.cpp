// Steps that differ from one another, on a real GPU or on the emulator: copies and CUDA graphs.
#include "tests/cuda/on_gpu.h"
#include "tests/cuda/routine.h"

#include <gmock/gmock.h>

namespace {

class Routine : public OnGpu {
  protected:
    [[nodiscard]] routine::Setting setting() const {
        routine::Setting made;
        made.task = name == "images" ? routine::Task::images : routine::Task::sequences;
        made.precision = precision;
        return made;
    }
};

TEST_P(Routine, GraphsWithTwoInFlightGiveTheBitsOfPlainLaunchesOneAtATime) {
    routine::Setting plainly = setting();
    plainly.graphs = false;
    plainly.in_flight = 1;
    const routine::Outcome plain = routine::run(plainly);
    const routine::Outcome graphed = routine::run(setting());
    EXPECT_EQ(plain.graphed_ops, 0U);
    EXPECT_GT(graphed.graphed_ops, 100U);
    EXPECT_EQ(graphed.numbers, plain.numbers);
}

INSTANTIATE_TEST_SUITE_P(Gpu, Routine, in_every_precision([](auto) {
                             return std::vector<std::string>{"images", "sequences"};
                         }),
                         label);

using RoutineInFp32 = Routine;

TEST_P(RoutineInFp32, ReportsWhatTheCpuDoes) {
    routine::Setting on_card = setting();
    on_card.batches = 8;
    routine::Setting on_cpu = on_card;
    on_cpu.device = SFIT_DEVICE_CPU;
    on_cpu.in_flight = 1;
    const std::vector<double> expected = routine::run(on_cpu).numbers;
    EXPECT_GT(expected.at(4), 0.01) << "the second batch's firing rate";
    EXPECT_GT(expected.at(5), 0.01) << "and its gradient's norm";
    EXPECT_THAT(routine::run(on_card).numbers,
                testing::Pointwise(testing::DoubleNear(1e-4), expected));
}

INSTANTIATE_TEST_SUITE_P(Gpu, RoutineInFp32,
                         testing::Values(Variant{SFIT_PRECISION_FP32, "images"},
                                         Variant{SFIT_PRECISION_FP32, "sequences"}),
                         label);

} // namespace
