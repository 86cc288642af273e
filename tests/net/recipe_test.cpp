// Laws that lengths, truncation, accumulation and observing obey on any network.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/net/choices.h"
#include "tests/overrides.h"

namespace {

using testing::HasSubstr;
using Overrides = std::vector<const char *>;

const char *const kRecipeModel = R"({
  "timesteps": 5, "input": {"shape": [2, 5, 5], "encoding": "sequence"},
  "layers": [
    {"type": "conv2d", "name": "conv", "out_channels": 6, "kernel_size": 3},
    {"type": "batch_norm", "name": "norm"},
    {"type": "leaky", "name": "spikes", "beta": 0.8, "threshold": 0.4, "learn_beta": true},
    {"type": "flatten"},
    {"type": "linear", "name": "fc", "out_features": 3}],
  "loss": {"over_time": "each"}, "optimizer": {"type": "sgd", "lr": 1}})";

constexpr int64_t kFrame = 50;
constexpr int64_t kSample = 5 * kFrame;

class Trainer {
  public:
    explicit Trainer(Overrides overrides = {}, int64_t batch = 6) {
        overrides.push_back(nullptr);
        sfit_model *parsed = nullptr;
        EXPECT_EQ(sfit_model_parse(kRecipeModel, strlen(kRecipeModel),
                                   OverrideOptions(overrides.data()).get(), &parsed, &error),
                  SFIT_OK)
            << error.message;
        model.reset(parsed, sfit_model_destroy);
        sfit_plan_options options = SFIT_INIT(sfit_plan_options);
        options.batch = batch;
        plan = choices::searched_plan(model, options);
        net = choices::make_net(plan.get(), 0);
    }

    parity::Weights step(const sfit_batch &batch) {
        EXPECT_EQ(sfit_net_train(net.get(), &batch, &result, &error), SFIT_OK) << error.message;
        return choices::read_weights(net.get());
    }

    std::string refusal(const sfit_batch &batch) {
        EXPECT_EQ(sfit_net_train(net.get(), &batch, &result, &error), SFIT_INVALID);
        return error.message;
    }

    sfit_error error{};
    sfit_result result = SFIT_INIT(sfit_result);
    parity::Model model;
    parity::Plan plan;
    choices::Net net{nullptr, sfit_net_destroy};
};

class Recipe : public testing::Test {
  protected:
    void SetUp() override {
        batch.lengths = nullptr;
    }

    Trainer plain;
    parity::Weights start = choices::read_weights(plain.net.get());
    std::seed_seq seed{1};
    std::mt19937 random{seed};
    choices::Samples samples{plain.plan->target, 6, random};
    sfit_batch batch = samples.batch();
};

TEST_F(Recipe, AWindowOfAllTheStepsIsFullBptt) {
    const parity::Weights full = plain.step(batch);
    EXPECT_EQ(Trainer({"truncate=5"}).step(batch), full);
    EXPECT_FALSE(choices::same_updates(start, full, Trainer({"truncate=4"}).step(batch)));
}

TEST_F(Recipe, PaddingChangesNothingWhateverItHolds) {
    parity::Floats brief;
    for (int64_t sample = 0; sample < 6; sample++) {
        const auto first = samples.inputs.begin() + sample * kSample;
        brief.insert(brief.end(), first, first + 3 * kFrame);
        std::fill(first + 3 * kFrame, first + kSample, NAN);
    }
    const std::vector<int32_t> lengths(6, 3);
    for (const char *norm :
         {"layers.norm.statistics=per_step", "layers.norm.statistics=all_steps"}) {
        for (const char *loss :
             {"loss.over_time=each", "loss.over_time=last", "loss.over_time=max"}) {
            sfit_batch unpadded = samples.batch();
            unpadded.inputs = brief.data();
            unpadded.lengths = nullptr;
            batch.lengths = lengths.data();
            EXPECT_TRUE(choices::same_updates(start,
                                              Trainer({norm, loss, "timesteps=3"}).step(unpadded),
                                              Trainer({norm, loss}).step(batch)))
                << norm << ' ' << loss;
        }
    }
}

TEST_F(Recipe, UnevenBatchesAccumulateToOneLargeBatch) {
    const Overrides no_norm = {R"(layers.norm={"type":"dropout","p":0.3})",
                               "optimizer.clip_norm=0.2"};
    Overrides accumulating = no_norm;
    accumulating.push_back("optimizer.accumulate=2");
    Trainer parts(accumulating, 4);
    const parity::Weights before = choices::read_weights(parts.net.get());
    sfit_batch part = batch;
    part.samples = 4;
    part.more_follow = true;
    EXPECT_EQ(parts.step(part), before);
    EXPECT_EQ(
        sfit_net_checkpoint(parts.net.get(), "/dev/null/unused", nullptr, nullptr, &parts.error),
        SFIT_INVALID);
    part.samples = 2;
    part.inputs += 4 * kSample;
    part.labels += 4;
    part.more_follow = false;
    EXPECT_TRUE(choices::same_updates(before, Trainer(no_norm).step(batch), parts.step(part)));
}

TEST_F(Recipe, TheLearningRateScalesTheNextStep) {
    Trainer slowed;
    EXPECT_EQ(sfit_net_set_learning_rate(slowed.net.get(), NAN, &slowed.error), SFIT_INVALID);
    ASSERT_EQ(sfit_net_set_learning_rate(slowed.net.get(), 0.25, nullptr), SFIT_OK);
    EXPECT_EQ(slowed.step(batch), Trainer({"optimizer.lr=0.25"}).step(batch));
}

// At a learning rate of 1, SGD's step is the gradient. A threshold below all reach always fires.
TEST_F(Recipe, ObservingGivesRatesAndNormsAndChangesNoBit) {
    std::vector<double> rates(5);
    std::vector<double> norms(5);
    Trainer watched;
    Trainer saturated({"layers.spikes.threshold=-100"});
    const parity::Weights unwatched = plain.step(batch);
    batch.observe = true;
    saturated.result.firing_rates = watched.result.firing_rates = rates.data();
    watched.result.gradient_norms = norms.data();
    saturated.step(batch);
    EXPECT_THAT(rates, testing::ElementsAre(0, 0, 1, 0, 0));
    EXPECT_EQ(watched.step(batch), unwatched);
    EXPECT_THAT(rates[2], testing::AllOf(testing::Gt(0.1), testing::Lt(0.6)));

    const std::map<std::string, size_t> layers = {
        {"conv.weight", 0}, {"conv.bias", 0}, {"norm.weight", 1}, {"norm.bias", 1},
        {"spikes.beta", 2}, {"fc.weight", 4}, {"fc.bias", 4}};
    std::vector<double> moved(5);
    for (const auto &[name, layer] : layers) {
        for (size_t at = 0; at < start[name].size(); at++) {
            moved[layer] = std::hypot(moved[layer], unwatched.at(name)[at] - start[name][at]);
        }
    }
    EXPECT_THAT(norms, testing::Pointwise(testing::DoubleNear(1e-6), moved));
}

TEST_F(Recipe, BatchesThatTheModelCannotTakeAreRefused) {
    const std::vector<int32_t> lengths = {1, 2, 6, 3, 4, 5};
    const parity::Floats targets(6 * 5 * 3);
    sfit_batch bad = batch;
    bad.lengths = lengths.data();
    EXPECT_THAT(plain.refusal(bad), HasSubstr("sample 2 of the batch has length 6"));
    EXPECT_THAT(Trainer({"input.encoding=direct"}).refusal(bad), HasSubstr("a sequence"));
    bad = batch;
    bad.more_follow = true;
    EXPECT_THAT(plain.refusal(bad), HasSubstr("optimizer.accumulate"));
    bad = batch;
    bad.targets = targets.data();
    EXPECT_THAT(plain.refusal(bad), HasSubstr("not both"));
    bad.labels = nullptr;
    bad.targets_per_step = true;
    EXPECT_THAT(Trainer({"loss.over_time=mean"}).refusal(bad), HasSubstr("\"each\""));
    EXPECT_EQ(choices::read_weights(plain.net.get()), start);
}

} // namespace
