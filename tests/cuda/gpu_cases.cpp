// The tests that a real GPU and the emulator both take. Only what they are linked with differs.
#include "tests/cuda/on_gpu.h"
#include "tests/net/sequences.h"
#include "tests/net/tokens.h"
#include "tests/ops/op_cases.h"

extern "C" {
#include "train/net.h"
}

#include <gmock/gmock.h>

namespace {

using Ops = OnGpu;

TEST_P(Ops, MatchTheReferences) {
    const auto outcome = op_cases::run(sfit_cuda_backend, config_for(precision), name);
    EXPECT_EQ(outcome.failures.size(), 0U)
        << "of " << outcome.cases << ": " << testing::PrintToString(outcome.failures);
}

INSTANTIATE_TEST_SUITE_P(Gpu, Ops, in_every_precision([](auto) { return op_cases::groups(); }),
                         label);

using PlainConvolution = OnGpu;

TEST_P(PlainConvolution, MatchesTheReferences) {
    const char *given = getenv("SPIKEFIT_GPU_CUDNN");
    const std::string before = given != nullptr ? given : "1";
    setenv("SPIKEFIT_GPU_CUDNN", "0", 1);
    const auto outcome = op_cases::run(sfit_cuda_backend, config_for(precision), name);
    setenv("SPIKEFIT_GPU_CUDNN", before.c_str(), 1);
    EXPECT_THAT(outcome.failures, testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Gpu, PlainConvolution,
                         in_every_precision([](auto) { return std::vector<std::string>{"conv"}; }),
                         label);

using Parity = OnGpu;

TEST_P(Parity, TrainsAndInfers) {
    const parity::Case c = parity::load(name);
    const parity::Tolerance tolerance = parity::tolerance(precision);
    sfit_plan_options options = on_gpu(c.options());
    EXPECT_TRUE(parity::check_training(c, parity::plan(c, options).get(), tolerance));
    expect_parity(c, every_choice(c).back());
    options.inference = options.outputs = true;
    EXPECT_TRUE(parity::check_inference(c, parity::plan(c, options).get(), tolerance));
    if (!c.evaluation.activity.empty()) {
        options.activity = true;
        EXPECT_TRUE(parity::check_figures(c, parity::plan(c, options).get(), tolerance));
    }
}

TEST_P(Parity, SlowlyTrainsUnderEveryChoice) {
    const parity::Case c = parity::load(name);
    for (const choices::Choice &choice : every_choice(c)) {
        expect_parity(c, choice);
    }
    sfit_plan_options options = on_gpu(c.options());
    options.budget = SFIT_BUDGET_MIN;
    EXPECT_TRUE(
        parity::check_training(c, parity::plan(c, options).get(), parity::tolerance(precision)));
}

INSTANTIATE_TEST_SUITE_P(Gpu, Parity, in_every_precision(parity::names), label);

using Sequences = OnGpu;

double distance(const parity::Floats &a, const parity::Floats &b) {
    double squares = 0;
    for (size_t at = 0; at < a.size(); at++) {
        squares += std::pow(a[at] - b[at], 2);
    }
    return std::sqrt(squares);
}

// The model is smooth, so that no rounding flips a spike.
TEST_P(Sequences, TrainAsOnTheCpu) {
    const parity::Model model = sequences::model("sigmoid");
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 3;
    const parity::Plan on_cpu = choices::searched_plan(model, options);
    const parity::Weights start = choices::initial_weights(on_cpu.get(), 1);
    const parity::Weights expected = choices::train(on_cpu.get(), 1, false);
    const choices::Space space = choices::space_of(model.get(), on_gpu(options));
    for (const int32_t layout : {0, space.layouts / 2}) {
        const int32_t mode = layout == 0 ? SFIT_RECOMPUTE : SFIT_KEEP;
        const choices::Choice choice = {layout, 2, std::vector<int32_t>(space.blocks, mode)};
        const parity::Plan plan = choices::plan_with(model.get(), on_gpu(options), choice);
        for (const auto &[tensor, values] : choices::train(plan.get(), 1, true)) {
            const parity::Floats &wanted = expected.at(tensor);
            const parity::Floats before =
                start.count(tensor) > 0 ? start.at(tensor) : parity::Floats(values.size());
            EXPECT_LE(distance(values, wanted) /
                          (distance(before, wanted) + 1e-3 * std::sqrt(values.size())),
                      parity::tolerance(precision).tensor)
                << tensor << ", " << choices::describe(choice);
        }
    }
}

INSTANTIATE_TEST_SUITE_P(Gpu, Sequences, in_every_precision([](auto) {
                             return std::vector<std::string>{"recurrent"};
                         }),
                         label);

// Random graphs under random choices, on a poisoned arena, against keeping everything.
class Plans : public OnGpu {
  protected:
    void check_graphs(uint32_t first_seed, uint32_t end) const {
        sfit_plan_options options = on_gpu(SFIT_INIT(sfit_plan_options));
        options.batch = 5;
        for (uint32_t seed = first_seed; seed < end; seed++) {
            std::mt19937 random(seed);
            const parity::Model model = parity::parse(choices::random_model(random, 1 + seed % 4));
            const choices::Space space = choices::space_of(model.get(), options);
            const choices::Choice choice = choices::random_choice(space, random);
            const auto kept = choices::plan_with(model.get(), options,
                                                 {0, 1, std::vector<int32_t>(space.blocks)});
            const auto other = choices::plan_with(model.get(), options, choice);
            EXPECT_TRUE(choices::same_updates(choices::initial_weights(kept.get(), seed),
                                              choices::train(kept.get(), seed, false),
                                              choices::train(other.get(), seed, true)))
                << "graph " << seed << ", " << choices::describe(choice);
        }
    }
};

TEST_P(Plans, AgreeOnRandomGraphs) {
    check_graphs(0, 6);
}

TEST_P(Plans, SlowlyAgreeOnMore) {
    check_graphs(6, 60);
}

TEST_P(Plans, GiveTokensTheCpusGradients) {
    const parity::Model model = tokens::model("direct");
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 5;
    const parity::Plan on_cpu = choices::searched_plan(model, options);
    const parity::Weights expected = choices::train(on_cpu.get(), 1, false);
    options = on_gpu(options);
    std::seed_seq seed{1};
    std::mt19937 random(seed);
    for (int round = 0; round < 3; round++) {
        const auto choice = choices::random_choice(choices::space_of(model.get(), options), random);
        const parity::Plan plan = choices::plan_with(model.get(), options, choice);
        EXPECT_TRUE(choices::same_updates(choices::initial_weights(on_cpu.get(), 1), expected,
                                          choices::train(plan.get(), 1, true)))
            << choices::describe(choice);
    }
}

INSTANTIATE_TEST_SUITE_P(Gpu, Plans, testing::Values(Variant{SFIT_PRECISION_FP32, "plans"}), label);

using Steps = OnGpu;

// The losses of six steps, then the first layer's weights.
std::vector<double> train_with_queue(sfit_precision precision, int depth) {
    Trainer trainer(Trainer::plan(precision));
    EXPECT_EQ(trainer.created, SFIT_OK) << trainer.error.message;
    std::vector<double> numbers;
    for (int submitted = 0, collected = 0; trainer.net != nullptr && collected < 6; collected++) {
        for (; submitted < std::min(collected + depth, 6); submitted++) {
            EXPECT_EQ(trainer.submit(submitted), SFIT_OK) << trainer.error.message;
        }
        EXPECT_EQ(trainer.collect(), SFIT_OK) << trainer.error.message;
        numbers.push_back(trainer.result.loss);
    }
    std::vector<float> weights;
    EXPECT_TRUE(trainer.net != nullptr && trainer.read(weights) == SFIT_OK);
    numbers.insert(numbers.end(), weights.begin(), weights.end());
    return numbers;
}

TEST_P(Steps, TwoInFlightGiveTheBitsOfOneAtATime) {
    EXPECT_EQ(train_with_queue(precision, 2), train_with_queue(precision, 1));
}

TEST_P(Steps, RecomputingGivesTheBitsOfKeeping) {
    const parity::Case c = parity::load("mini_vgg16");
    const sfit_plan_options options = on_gpu(c.options());
    const size_t blocks = choices::space_of(c.model.get(), options).blocks;
    const auto train = [&](int32_t option) {
        const choices::Choice choice = {0, 1, std::vector<int32_t>(blocks, option)};
        return choices::train(choices::plan_with(c.model.get(), options, choice).get(), 1, true);
    };
    EXPECT_TRUE(train(SFIT_KEEP) == train(SFIT_RECOMPUTE));
}

INSTANTIATE_TEST_SUITE_P(Gpu, Steps,
                         in_every_precision([](auto) { return std::vector<std::string>{"steps"}; }),
                         label);

using LossScale = OnGpu;

TEST_P(LossScale, IsHalvedWithNoUpdateUntilNothingOverflows) {
    Trainer trainer(Trainer::plan(precision));
    ASSERT_EQ(trainer.created, SFIT_OK) << trainer.error.message;
    std::vector<float> initial;
    ASSERT_EQ(trainer.read(initial, "fc.weight", 512), SFIT_OK);
    for (float &weight : initial) {
        weight *= 1000; // and so the gradient that it passes back
    }
    ASSERT_EQ(sfit_net_write(trainer.net, "fc.weight", initial.data(), 512, nullptr), SFIT_OK);
    ASSERT_EQ(trainer.read(initial), SFIT_OK);

    float scale = SFIT_INITIAL_LOSS_SCALE;
    std::vector<float> weights;
    int step = 0;
    do {
        ASSERT_EQ(trainer.submit(0), SFIT_OK);
        ASSERT_EQ(trainer.collect(), SFIT_OK);
        ASSERT_EQ(trainer.read(weights), SFIT_OK);
        scale /= trainer.result.update_skipped ? 2 : 1;
        EXPECT_EQ(trainer.net->outcomes[step % 2].control.loss_scale, scale);
        EXPECT_EQ(weights == initial, trainer.result.update_skipped);
        EXPECT_TRUE(std::isfinite(trainer.result.loss));
    } while (trainer.result.update_skipped && ++step < 30);
    EXPECT_GT(step, 0);
    EXPECT_LT(step, 30);
    EXPECT_THAT(weights, testing::Each(testing::FloatNear(0, 1)));
}

TEST_P(LossScale, GoesOnFromACheckpoint) {
    const auto train = [](Trainer &trainer, int steps) {
        for (int step = 0; step < steps; step++) {
            ASSERT_EQ(trainer.submit(0), SFIT_OK) << trainer.error.message;
            ASSERT_EQ(trainer.collect(), SFIT_OK);
        }
    };
    Trainer unbroken(Trainer::plan(precision));
    Trainer resumed(Trainer::plan(precision));
    std::vector<float> expected;
    ASSERT_EQ(unbroken.read(expected, "fc.weight", 512), SFIT_OK);
    for (float &weight : expected) {
        weight *= 1000;
    }
    ASSERT_EQ(sfit_net_write(unbroken.net, "fc.weight", expected.data(), 512, nullptr), SFIT_OK);
    train(unbroken, 2);
    ASSERT_TRUE(unbroken.result.update_skipped);

    const std::string path = testing::TempDir() + "checkpoint-" + std::to_string(getpid());
    sfit_checkpoint *checkpoint = nullptr;
    ASSERT_EQ(sfit_net_checkpoint(unbroken.net, path.c_str(), nullptr, nullptr, nullptr), SFIT_OK);
    ASSERT_EQ(sfit_checkpoint_open(path.c_str(), nullptr, &checkpoint, nullptr), SFIT_OK);
    EXPECT_EQ(sfit_net_restore(resumed.net, checkpoint, nullptr), SFIT_OK);
    sfit_checkpoint_destroy(checkpoint);
    unlink(path.c_str());

    train(unbroken, 12);
    train(resumed, 12);
    std::vector<float> weights;
    ASSERT_EQ(unbroken.read(expected), SFIT_OK);
    ASSERT_EQ(resumed.read(weights), SFIT_OK);
    EXPECT_GT(resumed.net->outcomes[1].control.updates, 0);
    EXPECT_EQ(weights, expected);
}

INSTANTIATE_TEST_SUITE_P(Gpu, LossScale, testing::Values(Variant{SFIT_PRECISION_FP16, "scale"}),
                         label);

} // namespace
