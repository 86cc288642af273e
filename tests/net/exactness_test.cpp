// Whatever the plan, the gradients are those of BPTT.
#include "tests/net/choices.h"

namespace {

class EveryChoice : public testing::TestWithParam<std::string> {};

TEST_P(EveryChoice, MatchesThePeers) {
    const parity::Case c = parity::load(GetParam());
    sfit_plan_options options = c.options();
    options.threads = 1;
    for (const choices::Choice &choice :
         choices::covering_choices(choices::space_of(c.model.get(), options), 3)) {
        EXPECT_TRUE(
            parity::check_training(c, choices::plan_with(c.model.get(), options, choice).get()))
            << choices::describe(choice);
    }
}

INSTANTIATE_TEST_SUITE_P(Parity, EveryChoice, testing::ValuesIn(parity::names()),
                         [](const auto &test) { return test.param; });

class RandomGraph : public testing::TestWithParam<uint32_t> {};

TEST_P(RandomGraph, GivesTheGradientsOfKeepingEverything) {
    const uint32_t seed = GetParam();
    std::mt19937 random(seed);
    const std::string json = choices::random_model(random, 1 + static_cast<int>(seed % 5));
    SCOPED_TRACE(json);
    const parity::Model model = parity::parse(json);
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 5;
    options.threads = seed % 8 ? 1 : 2;
    const choices::Space space = choices::space_of(model.get(), options);
    const parity::Plan plain =
        choices::plan_with(model.get(), options, {0, 1, std::vector<int32_t>(space.blocks)});
    const parity::Weights start = choices::initial_weights(plain.get(), seed);
    const parity::Weights expected = choices::train(plain.get(), seed, false);
    ASSERT_FALSE(choices::same_updates(start, start, expected)) << "nothing was learnt";

    for (int round = 0; round < 5; round++) {
        choices::Choice choice = choices::random_choice(space, random);
        choice.layout = round < 3 ? choice.layout : 0; // no time loop cuts these runs short
        choice = round < 4 ? choice : choices::one_run(space, choice.options[0]);
        const parity::Plan plan = choices::plan_with(model.get(), options, choice);
        EXPECT_TRUE(choices::same_updates(start, expected, choices::train(plan.get(), seed, true)))
            << choices::describe(choice);
    }
    const sfit_plan_info range = choices::searched_plan(model, options)->info;
    options.budget =
        range.min_peak_bytes + random() % (range.keep_peak_bytes - range.min_peak_bytes + 1);
    const parity::Plan searched = choices::searched_plan(model, options);
    EXPECT_LE(searched->info.peak_bytes, options.budget);
    EXPECT_TRUE(choices::same_updates(start, expected, choices::train(searched.get(), seed, true)))
        << "budget " << options.budget;
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomGraph, testing::Range(0U, 80U));

// 70 elements to a frame, so that bits end within a word.
parity::Model sequence_model(const std::string &dtype) {
    return parity::parse(R"({"format": 1, "timesteps": 5,
      "input": {"shape": [2, 5, 7], "encoding": "sequence", "scale": 0.25, "dtype": ")" +
                         dtype + R"("},
      "layers": [{"type": "conv2d", "out_channels": 3, "kernel_size": 3, "bias": false},
                 {"type": "batch_norm"}, {"type": "leaky", "beta": 0.5, "threshold": 0.4},
                 {"type": "flatten"}, {"type": "linear", "out_features": 4}],
      "loss": {"type": "cross_entropy", "over_time": "mean"},
      "optimizer": {"type": "sgd", "lr": 0.1}})");
}

// The same three sequences as floats and as a narrow type. One is short.
struct Events {
    explicit Events(bool bits) {
        std::seed_seq seed{1};
        std::mt19937 random(seed);
        for (size_t at = 0; at < floats.size(); at++) {
            const uint32_t count = random() % (bits ? 2 : 256);
            floats[at] = 0.25F * static_cast<float>(count);
            narrow[bits ? at / 70 * 12 + at % 70 / 8 : at] |= count << (bits ? at % 70 % 8 : 0);
        }
        batch.samples = 3;
        batch.inputs = floats.data();
        batch.narrow_inputs = narrow.data();
        batch.labels = labels.data();
        batch.lengths = lengths.data();
    }

    [[nodiscard]] parity::Weights train(const parity::Plan &plan) const {
        const choices::Net net = choices::make_net(plan.get(), 1);
        choices::poison_arena(net.get());
        sfit_result trained = SFIT_INIT(sfit_result);
        sfit_result evaluated = SFIT_INIT(sfit_result);
        EXPECT_EQ(sfit_net_train(net.get(), &batch, &trained, nullptr), SFIT_OK);
        EXPECT_EQ(sfit_net_evaluate(net.get(), &batch, &evaluated, nullptr), SFIT_OK);
        parity::Weights weights = choices::read_weights(net.get());
        weights["losses"] = {static_cast<float>(trained.loss), static_cast<float>(evaluated.loss)};
        return weights;
    }

    std::vector<float> floats = std::vector<float>(3 * 5 * 70);
    std::vector<uint8_t> narrow = std::vector<uint8_t>(floats.size());
    std::vector<int32_t> labels = {0, 3, 1}, lengths = {5, 2, 5};
    sfit_batch batch = SFIT_INIT(sfit_batch);
};

TEST(NarrowInputs, TrainAsTheirFloatsDoUnderEveryChoice) {
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 3;
    options.threads = 1;
    const parity::Model wide = sequence_model("float32");
    const parity::Plan plain = choices::searched_plan(wide, options);
    const parity::Weights start = choices::initial_weights(plain.get(), 1);
    for (const std::string dtype : {"uint8", "bits"}) {
        const parity::Model model = sequence_model(dtype);
        Events events(dtype == "bits");
        const parity::Weights expected = events.train(plain);
        for (const choices::Choice &choice :
             choices::covering_choices(choices::space_of(model.get(), options), 2)) {
            const parity::Plan plan = choices::plan_with(model.get(), options, choice);
            EXPECT_TRUE(choices::same_updates(start, expected, events.train(plan)))
                << dtype << ", " << choices::describe(choice);
        }
        events.batch.narrow_inputs = nullptr;
        const parity::Plan plan = choices::searched_plan(model, options);
        sfit_error error{};
        EXPECT_EQ(
            sfit_net_train(choices::make_net(plan.get(), 1).get(), &events.batch, nullptr, &error),
            SFIT_INVALID);
        EXPECT_NE(std::string(error.message).find("narrow_inputs"), std::string::npos);
    }
}

// Fifteen million membranes a step: some lie within rounding of the threshold, and one spike that
// differed in a replay would change the gradients' bits.
const char *const kLargeNet = R"({
  "format": 1, "timesteps": 6, "input": {"shape": [3, 64, 64], "encoding": "direct"},
  "layers": [
    {"type": "conv2d", "out_channels": 32, "kernel_size": 3, "padding": 1},
    {"type": "batch_norm"}, {"type": "leaky", "beta": 0.5},
    {"type": "conv2d", "out_channels": 32, "kernel_size": 3, "padding": 1},
    {"type": "batch_norm"}, {"type": "leaky", "beta": 0.5}, {"type": "max_pool2d", "kernel_size": 2},
    {"type": "conv2d", "out_channels": 64, "kernel_size": 3, "padding": 1},
    {"type": "batch_norm"}, {"type": "lif", "tau": 2, "decay_input": false},
    {"type": "max_pool2d", "kernel_size": 4}, {"type": "flatten"}, {"type": "dropout", "p": 0.5},
    {"type": "linear", "out_features": 10}],
  "loss": {"type": "cross_entropy", "over_time": "mean"},
  "optimizer": {"type": "sgd", "lr": 0.1, "clip_norm": 1000}})";

class Replay : public testing::Test {
  protected:
    parity::Weights train(int32_t layout, int32_t checkpoints, int32_t option, uint32_t seed = 1) {
        const choices::Choice choice = {layout, checkpoints,
                                        std::vector<int32_t>(space.blocks, option)};
        return choices::train(choices::plan_with(model.get(), options, choice).get(), seed, true);
    }

    parity::Model model = parity::parse(kLargeNet);
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    choices::Space space = choices::space_of(model.get(), options);
};

TEST_F(Replay, RecomputingGivesTheBitsOfKeeping) {
    const int32_t second_tile = SFIT_MODES;
    const parity::Weights kept = train(0, 1, second_tile + SFIT_KEEP);
    EXPECT_TRUE(kept == train(0, 1, second_tile + SFIT_RECOMPUTE));
    EXPECT_TRUE(kept == train(0, 1, second_tile + SFIT_STREAM_TILES));
}

TEST_F(Replay, ARunThatMakesEverythingAgainGivesTheBitsOfKeeping) {
    const int32_t second_tile = SFIT_MODES;
    const parity::Plan plan = choices::plan_with(
        model.get(), options, choices::one_run(space, second_tile + SFIT_STREAM_TILES));
    EXPECT_GT(plan->info.backward_passes, 1.3);
    EXPECT_TRUE(train(0, 1, second_tile + SFIT_KEEP) == choices::train(plan.get(), 1, true));
}

TEST_F(Replay, TheNumberOfReplaysInTimeChangesNoBit) {
    const int32_t single_steps = space.layouts - 1;
    EXPECT_TRUE(train(single_steps, 5, SFIT_KEEP) == train(single_steps, 2, SFIT_KEEP));
}

TEST_F(Replay, TheSeedDecidesEveryBit) {
    const parity::Weights first = train(0, 1, SFIT_KEEP);
    EXPECT_TRUE(first == train(0, 1, SFIT_KEEP));
    EXPECT_FALSE(first == train(0, 1, SFIT_KEEP, 2));
}

} // namespace
