// CUDA graphs on the emulator: that they are used, what they may take, and each way to do without.
#include "device/cuda/api.h"
#include "tests/cuda/emulator.h"
#include "tests/cuda/trainer.h"

#include <gmock/gmock.h>

#include <cstdlib>

namespace emulator {
namespace {

using testing::HasSubstr;

// The losses of some steps, then the weights; nothing if a call failed.
std::vector<double> train(Trainer &trainer, int steps = 6) {
    std::vector<double> numbers;
    std::vector<float> weights;
    for (int step = 0; step < steps; step++) {
        if (trainer.submit(step) != SFIT_OK || trainer.collect() != SFIT_OK) {
            return {};
        }
        numbers.push_back(trainer.result.loss);
    }
    if (trainer.read(weights) != SFIT_OK) {
        return {};
    }
    numbers.insert(numbers.end(), weights.begin(), weights.end());
    return numbers;
}

class Graphs : public testing::Test {
  protected:
    static std::vector<double> plainly(int steps = 6) {
        setenv("SPIKEFIT_GPU_GRAPHS", "0", 1);
        Trainer trainer(Trainer::plan());
        unsetenv("SPIKEFIT_GPU_GRAPHS");
        const std::vector<double> numbers = train(trainer, steps);
        EXPECT_FALSE(numbers.empty()) << trainer.error.message;
        EXPECT_EQ(record().graph_launches, 0);
        return numbers;
    }

    static void expect_none_with(const Settings &given) {
        const std::vector<double> expected = plainly();
        reset(given);
        Trainer trainer(Trainer::plan());
        EXPECT_EQ(train(trainer), expected) << trainer.error.message;
        EXPECT_EQ(record().graph_launches, 0);
        EXPECT_EQ(record().graphs, 0);
    }
};

TEST_F(Graphs, SoonReplaceMostCallsAndThenNoMoreAreMade) {
    Trainer trainer(Trainer::plan());
    const Record start = record();
    train(trainer, 1);
    const Record first = record();
    EXPECT_EQ(first.graphs, 0);
    train(trainer, 3);
    const Record warm = record();
    train(trainer, 1);
    EXPECT_GT(record().graph_launches, warm.graph_launches);
    EXPECT_LT(record().calls - warm.calls, (first.calls - start.calls) / 3);
    train(trainer, 4);
    EXPECT_EQ(record().graphs, warm.graphs);
    EXPECT_EQ(record().live_objects, warm.live_objects);
}

TEST_F(Graphs, CanBeSwitchedOffAndABadSwitchIsRefused) {
    plainly();
    setenv("SPIKEFIT_GPU_GRAPHS", "no", 1);
    const Trainer trainer(Trainer::plan());
    unsetenv("SPIKEFIT_GPU_GRAPHS");
    EXPECT_EQ(trainer.created, SFIT_INVALID);
    EXPECT_THAT(trainer.error.message, HasSubstr("SPIKEFIT_GPU_GRAPHS must be 0"));
}

TEST_F(Graphs, AreDoneWithoutIfALibraryRefusesToBeCaptured) {
    Settings given = settings();
    given.call_that_refuses_capture = "cudnnConvolutionForward";
    expect_none_with(given);
}

TEST_F(Graphs, AreDoneWithoutIfTheyProveLargerThanTheirAllowance) {
    Settings given = settings();
    given.graph_node_bytes = 64 * mib;
    expect_none_with(given);
}

TEST_F(Graphs, AreDoneWithoutOnACardThatThePlanFills) {
    sfit_plan_info planned = SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(Trainer::plan().get(), &planned);
    Settings given = settings();
    given.card.taken_bytes = given.card.bytes - planned.arena_bytes - 128 * mib -
                             (context_bytes + 2 * handle_bytes + module_bytes);
    expect_none_with(given);
}

TEST_F(Graphs, StayWithinThePlanHoweverLargeTheyAre) {
    sfit_plan_info planned = SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(Trainer::plan().get(), &planned);
    const std::vector<double> expected = plainly();
    settings().graph_node_bytes = 2 * mib;
    Trainer trainer(Trainer::plan());
    EXPECT_EQ(train(trainer), expected);
    sfit_net_info measured = SFIT_INIT(sfit_net_info);
    sfit_net_describe(trainer.net, &measured);
    EXPECT_GT(record().graph_bytes, 32 * mib);
    EXPECT_LE(record().graph_bytes, 128 * mib);
    EXPECT_LE(measured.device_bytes, planned.peak_bytes);
}

TEST_F(Graphs, AreNotUsedWhileOpsAreTimed) {
    const std::vector<double> expected = plainly();
    Trainer trainer(Trainer::plan());
    sfit_net_trace(
        trainer.net, [](void *, size_t, double, double) {}, nullptr);
    EXPECT_EQ(train(trainer), expected);
    EXPECT_EQ(record().graph_launches, 0);
}

TEST_F(Graphs, AreDroppedOnceAConvolutionIsDoneInAnotherWay) {
    Trainer trainer(Trainer::plan());
    train(trainer, 4);
    ASSERT_GT(record().graphs, 0);
    settings().refusal = CUDNN_STATUS_NOT_SUPPORTED;
    sfit_net_trace(
        trainer.net, [](void *, size_t, double, double) {}, nullptr);
    EXPECT_FALSE(train(trainer, 1).empty()) << trainer.error.message;
    EXPECT_EQ(record().graphs, 0);
}

// The third step is the first to be captured whole.
TEST_F(Graphs, AFailureAtEachCallIsAnErrorOrChangesNoBit) {
    const std::vector<double> expected = plainly(3);
    const parity::Plan plan = Trainer::plan();
    std::set<std::string> survived;
    std::set<std::string> fatal;
    for (int64_t call = 0; call == 0 || !record().failed_call.empty(); call++) {
        reset();
        Trainer trainer(plan);
        const std::vector<double> early = train(trainer, 2);
        settings().failing_call = record().calls + call;
        std::vector<float> weights;
        if (trainer.submit(2) == SFIT_OK && trainer.collect() == SFIT_OK &&
            trainer.read(weights) == SFIT_OK) {
            EXPECT_THAT(weights, testing::ElementsAreArray(&expected[3], weights.size()));
            survived.insert(record().failed_call);
        } else {
            EXPECT_THAT(trainer.error.message, HasSubstr("failed"));
            fatal.insert(record().failed_call);
        }
        settings().failing_call = -1;
    }
    EXPECT_THAT(survived, testing::IsSupersetOf({"cudaStreamBeginCapture", "cudaLaunchKernel",
                                                 "cudaStreamEndCapture", "cudaGraphUpload",
                                                 "cudaGraphInstantiateWithFlags"}));
    EXPECT_THAT(fatal, testing::Contains("cudaGraphLaunch"));
}

TEST_F(Graphs, OneThatIsLaunchedForOtherArgumentsIsCaught) {
    const std::vector<double> expected = plainly();
    settings().graphs_go_stale = true;
    Trainer trainer(Trainer::plan());
    const std::vector<double> stale = train(trainer);
    EXPECT_EQ(stale.size(), expected.size());
    EXPECT_NE(stale, expected);
}

} // namespace
} // namespace emulator
