// A step in two calls. The whole step, which the peers judge, is the measure of it here; PyTorch
// judges it directly in tests/python.
#include <gmock/gmock.h>

#include <numeric>
#include <regex>

#include "tests/net/passes.h"

namespace {

using testing::HasSubstr;

parity::Plan any_plan(const parity::Model &model, const sfit_plan_options &options,
                      std::mt19937 &random) {
    return choices::plan_with(
        model.get(), options,
        choices::random_choice(choices::space_of(model.get(), options), random));
}

parity::Weights only_tensors(parity::Weights found, const parity::Weights &start) {
    for (auto at = found.begin(); at != found.end();) {
        at = start.count(at->first) != 0 ? std::next(at) : found.erase(at);
    }
    return found;
}

class Passes : public testing::TestWithParam<uint32_t> {
  protected:
    std::mt19937 random{GetParam()};
    parity::Model model = passes::random_model(random);
    parity::Weights start = passes::weights_of(model);
};

// The loss is a sum over the samples, where the callback's is their mean.
void given_gradient(void *context, int64_t samples, const float * /*outputs*/, float *gradients) {
    const parity::Floats &given = *static_cast<const parity::Floats *>(context);
    std::transform(given.begin(), given.end(), gradients,
                   [&](float value) { return value * static_cast<float>(samples); });
}

TEST_P(Passes, TrainAsAWholeStepDoes) {
    model = passes::with(model, {"outputs=[" + std::to_string(model->layer_count - 1) + "]"});
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.firing_rates = false;
    const parity::Plan split = any_plan(model, options, random);
    passes::Problem problem(split->target, 3, random);

    options.step = SFIT_STEP_WHOLE;
    options.own_loss = true;
    const parity::Plan whole = choices::searched_plan(model, options);
    auto net_options = SFIT_INIT(sfit_net_options);
    net_options.loss = given_gradient;
    net_options.context = problem.output_gradients.data();
    const choices::Net net = choices::make_net(whole.get(), net_options);
    const sfit_batch batch = problem.samples.batch();
    ASSERT_EQ(sfit_net_train(net.get(), &batch, nullptr, nullptr), SFIT_OK);
    const parity::Weights expected = choices::read_weights(net.get());
    EXPECT_NE(expected, start);
    EXPECT_TRUE(choices::same_updates(start, expected, passes::run(split, problem)));
}

TEST_P(Passes, GiveTheCallerTheGradientsOfTheirOwnUpdateUnderAnyPlan) {
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.input_gradient = model->input.encoding != SFIT_ENCODING_RATE;
    const parity::Plan plain = choices::searched_plan(model, options);
    passes::Problem problem(plain->target, 2 + GetParam() % 2, random);
    const parity::Weights expected = passes::run(plain, problem);
    EXPECT_TRUE(choices::same_updates(start, expected,
                                      passes::run(any_plan(model, options, random), problem)));
    options.step = SFIT_STEP_GRADIENTS;
    problem.weights = start;
    for (int round = 0; round < 4; round++) {
        problem.channels_last = round % 2 != 0;
        problem.accumulate = round / 2 != 0;
        const parity::Plan plan = any_plan(model, options, random);
        EXPECT_EQ(sfit_plan_kind_bytes(plan.get(), SFIT_MEMORY_OPTIMIZER), SFIT_ALIGNMENT);
        EXPECT_TRUE(choices::same_updates(start, expected, passes::run(plan, problem))) << round;
    }
}

// What a way of reducing over time gives each step.
float share_of(sfit_over_time way, int64_t step, int64_t steps) {
    if (way == SFIT_OVER_LAST) {
        return step == steps - 1 ? 1 : 0;
    }
    return way == SFIT_OVER_MEAN ? 1 / static_cast<float>(steps) : 1;
}

// The same loss, written on every step of each output and on the spikes in place of their rates.
TEST_P(Passes, ReductionsAndRatesAreThoseOfTheStepsThatTheySumUp) {
    const parity::Plan plan = any_plan(model, passes::options_for(SFIT_STEP_SPLIT), random);
    passes::Problem problem(plan->target, 3, random);
    problem.samples.lengths.clear();
    const parity::Weights found = passes::run(plan, problem);

    const int64_t steps = model->timesteps;
    std::vector<sfit_output_spec> specs(model->outputs, model->outputs + model->output_count);
    for (int32_t at = 0; at < static_cast<int32_t>(model->layer_count); at++) {
        if (model->layers[at].spikes) {
            specs.push_back({at, false, SFIT_OVER_MAX}); // which stands for its rate here
        }
    }
    std::string list;
    passes::Problem spelt = problem;
    spelt.rate_gradients.clear();
    spelt.output_gradients.resize(specs.size());
    for (size_t entry = 0; entry < specs.size(); entry++) {
        const sfit_output_spec spec = specs[entry];
        const int64_t frame = sfit_frame_elements(model->layers[spec.layer].output);
        list += std::string(entry != 0 ? "," : "") + R"({"layer":)" + std::to_string(spec.layer) +
                (spec.membrane ? R"(,"on":"membrane"})" : "}");
        parity::Floats &gradient = spelt.output_gradients[entry];
        gradient.resize(3 * steps * frame);
        for (int64_t at = 0; spec.over_time != SFIT_OVER_EACH && at < 3 * steps * frame; at++) {
            gradient[at] =
                spec.over_time == SFIT_OVER_MAX
                    ? problem.rate_gradients[spec.layer] / static_cast<float>(gradient.size())
                    : problem.output_gradients[entry][at / frame / steps * frame + at % frame] *
                          share_of(spec.over_time, at / frame % steps, steps);
        }
    }
    const parity::Model each = passes::with(model, {"outputs=[" + list + "]"});
    parity::Weights expected =
        passes::run(choices::searched_plan(each, passes::options_for(SFIT_STEP_SPLIT)), spelt);
    EXPECT_TRUE(choices::same_updates(start, only_tensors(expected, start), found));

    for (size_t entry = 0; entry < specs.size(); entry++) {
        const std::string name = "output " + std::to_string(entry);
        const parity::Floats &all = expected[name];
        const int64_t frame = static_cast<int64_t>(all.size()) / 3 / steps;
        parity::Floats reduced(3 * frame);
        for (int64_t at = 0; at < static_cast<int64_t>(all.size()); at++) {
            reduced[at / frame / steps * frame + at % frame] +=
                all[at] * share_of(specs[entry].over_time, at / frame % steps, steps);
        }
        if (specs[entry].over_time == SFIT_OVER_MAX) {
            EXPECT_NEAR(found.at("rates")[specs[entry].layer],
                        std::accumulate(all.begin(), all.end(), 0.0) /
                            static_cast<double>(all.size()),
                        1e-6);
        } else {
            const bool each_step = specs[entry].over_time == SFIT_OVER_EACH;
            EXPECT_TRUE(choices::same_updates({}, {{name, each_step ? all : reduced}}, found));
        }
    }
}

INSTANTIATE_TEST_SUITE_P(Seeds, Passes, testing::Range(0U, 24U));

// Of spikes, a hoisted value and one input twice.
TEST(Joins, OfManyInputsEqualAChainOfPairsUnderEveryChoice) {
    const auto model_with = [](const std::string &type, const std::string &joins) {
        return parity::parse(R"({"timesteps": 3, "input": {"shape": [4]}, "layers": [
            {"type": "linear", "name": "a", "out_features": 4},
            {"type": "if", "name": "b", "v_threshold": 0.3}, {"type": "linear", "out_features": 4},
            {"type": "if", "name": "c", "v_threshold": 0.1}, )" +
                             std::regex_replace(joins, std::regex("JOIN"), type) +
                             R"(, {"type": "linear", "name": "head", "out_features": 2}],
            "optimizer": {"type": "sgd", "lr": 1}})");
    };
    const sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    for (const char *type : {R"("type": "add")", R"("type": "concat")"}) {
        const parity::Model many = model_with(type, R"({JOIN, "inputs": ["b", "c", "b", "a"]})");
        const parity::Model pairs = model_with(type, R"({JOIN, "inputs": ["b", "c"]},
            {JOIN, "inputs": [4, "b"]}, {JOIN, "inputs": [5, "a"]})");
        const parity::Plan chain = choices::searched_plan(pairs, options);
        std::mt19937 random(many->layer_count);
        const passes::Problem problem(chain->target, 3, random);
        parity::Weights expected = passes::run(chain, problem);
        expected.erase("rates");
        for (const choices::Choice &choice :
             choices::covering_choices(choices::space_of(many.get(), options), 2)) {
            const parity::Plan plan = choices::plan_with(many.get(), options, choice);
            EXPECT_TRUE(choices::same_updates(passes::weights_of(many), expected,
                                              passes::run(plan, problem)));
        }
    }
}

// Two heads on one body. The second ends in a neuron whose threshold only its spikes depend on.
class Heads : public testing::Test {
  protected:
    void make(sfit_step step, const std::vector<std::string> &overrides = {}) {
        net.reset();
        model = passes::with(model, overrides);
        options.step = step;
        plan = choices::searched_plan(model, options);
        net = choices::make_net(plan.get(), 0);
        forward.samples = 3;
        forward.inputs = inputs.data();
        backward.output_gradients = gradients.data();
    }

    sfit_status go_forward() {
        return sfit_net_forward(net.get(), &forward, &backward.ticket, &error);
    }

    sfit_status go_backward() {
        return sfit_net_backward(net.get(), &backward, &error);
    }

    parity::Weights weights() {
        return choices::read_weights(net.get());
    }

    std::string refusal(sfit_step step) {
        try {
            make(step);
        } catch (const std::runtime_error &failure) {
            return failure.what();
        }
        return "accepted";
    }

    parity::Model model = parity::parse(R"({"timesteps": 2, "input": {"shape": [2]}, "layers": [
        {"type": "linear", "name": "body", "out_features": 5, "bias": false},
        {"type": "batch_norm", "name": "norm"}, {"type": "dropout", "name": "drop"},
        {"type": "linear", "name": "left", "out_features": 2},
        {"type": "linear", "name": "right", "out_features": 2, "inputs": "drop"},
        {"type": "leaky", "name": "lif", "beta": 0.5, "learn_beta": true, "learn_threshold": true,
         "reset_mechanism": "zero"}],
        "outputs": ["left", {"layer": "lif", "on": "membrane"}],
        "optimizer": {"type": "adamw", "lr": 0.1, "weight_decay": 0.5}})");
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    parity::Plan plan;
    choices::Net net{nullptr, sfit_net_destroy};
    parity::Floats inputs = {1, -2, 0.5F, 3, -1, 0.25F};
    parity::Floats slopes = {1, 2, 3, 4, -5, 6, 7, -8, 9, 1, -2, 3};
    std::vector<const float *> gradients = {slopes.data(), slopes.data()};
    sfit_forward forward = SFIT_INIT(sfit_forward);
    sfit_backward backward = SFIT_INIT(sfit_backward);
    sfit_error error{};
};

TEST_F(Heads, ABackwardPassIsRefusedOnceItsForwardPassIsGone) {
    make(SFIT_STEP_SPLIT);
    EXPECT_EQ(go_backward(), SFIT_INVALID);
    const std::vector<std::function<sfit_status()>> endings = {
        [&] { return sfit_net_forward(net.get(), &forward, nullptr, &error); },
        [&] { return go_backward(); },
        [&] { return sfit_net_write(net.get(), "left.bias", inputs.data(), 2, &error); },
        [&] {
            sfit_forward evaluation = forward;
            evaluation.evaluate = true;
            return sfit_net_forward(net.get(), &evaluation, &backward.ticket, &error);
        }};
    for (const auto &end : endings) {
        ASSERT_EQ(go_forward(), SFIT_OK) << error.message;
        ASSERT_EQ(end(), SFIT_OK) << error.message;
        const parity::Weights before = weights();
        EXPECT_EQ(go_backward(), SFIT_STALE);
        EXPECT_THAT(error.message, HasSubstr("run the forward pass again"));
        EXPECT_EQ(weights(), before);
    }
}

TEST_F(Heads, ARepeatedForwardPassLeavesTheStepAsItWouldHaveBeen) {
    make(SFIT_STEP_SPLIT);
    forward.seed = 7;
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    const parity::Weights expected = weights();
    make(SFIT_STEP_SPLIT);
    ASSERT_EQ(go_forward(), SFIT_OK);
    forward.keep_statistics = true;
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    EXPECT_EQ(weights(), expected);
    make(SFIT_STEP_SPLIT);
    forward.seed = 8;
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    EXPECT_NE(weights().at("left.weight"), expected.at("left.weight"));
}

std::set<std::string> changed(const parity::Weights &before, const parity::Weights &after) {
    std::set<std::string> names;
    for (const auto &[name, values] : before) {
        if (values != after.at(name) && name.rfind("norm.", 0) != 0) {
            names.insert(name);
        }
    }
    return names;
}

TEST_F(Heads, WhatTheLossDoesNotDependOnIsNotDecayed) {
    make(SFIT_STEP_SPLIT);
    const parity::Weights start = weights();
    gradients[0] = nullptr;
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    EXPECT_THAT(changed(start, weights()),
                testing::ElementsAre("body.weight", "lif.beta", "right.bias", "right.weight"));

    make(SFIT_STEP_SPLIT);
    gradients = {slopes.data(), nullptr};
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    EXPECT_THAT(changed(start, weights()),
                testing::ElementsAre("body.weight", "left.bias", "left.weight"));

    options.firing_rates = false;
    make(SFIT_STEP_WHOLE, {"layers.right.inputs=left", "outputs=[\"lif\"]", "loss.on=membrane"});
    const parity::Weights chained = weights();
    const std::vector<int32_t> labels = {0, 1, 1};
    auto batch = SFIT_INIT(sfit_batch);
    batch.samples = 3;
    batch.inputs = inputs.data();
    batch.labels = labels.data();
    ASSERT_EQ(sfit_net_train(net.get(), &batch, nullptr, &error), SFIT_OK) << error.message;
    EXPECT_THAT(changed(chained, weights()), testing::Contains("lif.beta"));
    EXPECT_EQ(weights().at("lif.threshold"), chained.at("lif.threshold"));
}

TEST_F(Heads, ANormInEvalModeTrainsOnItsRunningStatisticsAndLeavesThem) {
    make(SFIT_STEP_SPLIT, {"layers.norm.statistics=running", "layers.drop.p=0"});
    const parity::Floats variances = {4, 1, 0.25F, 2, 9};
    ASSERT_EQ(sfit_net_write(net.get(), "norm.running_var", variances.data(), 5, &error), SFIT_OK);
    const parity::Weights start = weights();
    parity::Floats evaluated(12);
    parity::Floats trained(12);
    std::vector<float *> outputs = {evaluated.data(), nullptr};
    forward.outputs = outputs.data();
    forward.evaluate = true;
    ASSERT_EQ(go_forward(), SFIT_OK) << error.message;
    outputs[0] = trained.data();
    forward.evaluate = false;
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    EXPECT_EQ(trained, evaluated);
    EXPECT_EQ(weights().at("norm.running_var"), variances);
    EXPECT_EQ(weights().at("norm.running_mean"), start.at("norm.running_mean"));
    EXPECT_NE(weights().at("norm.weight"), start.at("norm.weight"));
}

// The body is linear in its input and in its weight, so scaling either changes the loss alike.
TEST_F(Heads, TheInputsGradientAgreesWithTheFirstWeights) {
    options.input_gradient = true;
    make(SFIT_STEP_GRADIENTS, {"layers.norm.statistics=running"});
    std::mt19937 random(model->layer_count);
    passes::Problem problem(plan->target, 3, random);
    problem.weights = passes::weights_of(model);
    const parity::Weights found = passes::run(plan, problem);
    const parity::Floats &weight = problem.weights["body.weight"];
    double by_weight = 0;
    for (size_t at = 0; at < weight.size(); at++) {
        by_weight += weight[at] * (weight[at] - found.at("body.weight")[at]);
    }
    const parity::Floats &given = problem.samples.inputs;
    EXPECT_GT(std::abs(by_weight), 1e-3);
    EXPECT_NEAR(
        std::inner_product(given.begin(), given.end(), found.at("input gradient").begin(), 0.0),
        by_weight, 1e-6);
}

TEST_F(Heads, TheBatchesOfAStepAddUp) {
    const std::vector<std::string> plain = {R"(optimizer={"type":"sgd","lr":1,"accumulate":2})",
                                            "layers.drop.p=0", "layers.norm.statistics=running"};
    make(SFIT_STEP_SPLIT, plain);
    const parity::Weights start = weights();
    ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
    const parity::Weights expected = weights();
    make(SFIT_STEP_SPLIT);
    for (float &slope : slopes) {
        slope /= 2;
    }
    for (const bool more : {true, false}) {
        backward.more_follow = more;
        ASSERT_TRUE(go_forward() == SFIT_OK && go_backward() == SFIT_OK) << error.message;
        EXPECT_EQ(weights() == start, more);
    }
    EXPECT_TRUE(choices::same_updates(start, expected, weights()));
}

TEST_F(Heads, ACancelledForwardPassLeavesTheCallersStatistics) {
    struct Canceller {
        sfit_net *net;
        int ops_left;
    } canceller{};
    make(SFIT_STEP_GRADIENTS);
    auto net_options = SFIT_INIT(sfit_net_options);
    net_options.context = &canceller;
    net_options.on_progress = [](void *context, double /*fraction*/) {
        auto &c = *static_cast<Canceller *>(context);
        if (c.ops_left-- == 0) {
            sfit_net_cancel(c.net);
        }
    };
    net = choices::make_net(plan.get(), net_options);
    const parity::Weights start = passes::weights_of(model);
    parity::Weights held = start;
    std::vector<float *> tensors;
    for (size_t at = 0; at < model->tensor_count; at++) {
        tensors.push_back(held[model->tensors[at].name].data());
    }
    forward.tensors = tensors.data();
    int ops = 0;
    for (canceller = {net.get(), 0}; go_forward() == SFIT_CANCELLED; canceller.ops_left = ++ops) {
        ASSERT_EQ(held, start) << ops;
    }
    EXPECT_GT(ops, 8);
    EXPECT_NE(held, start);
}

TEST_F(Heads, CallsAndOptionsThatDoNotGoTogetherAreRefused) {
    make(SFIT_STEP_GRADIENTS);
    EXPECT_EQ(go_forward(), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr(R"(no values for "body.weight")"));
    EXPECT_EQ(sfit_net_read(net.get(), "left.bias", inputs.data(), 2, &error), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("the caller's tensors"));
    const auto batch = SFIT_INIT(sfit_batch);
    EXPECT_EQ(sfit_net_train(net.get(), &batch, nullptr, &error), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("call sfit_net_forward"));

    make(SFIT_STEP_SPLIT);
    ASSERT_EQ(go_forward(), SFIT_OK);
    backward.input_gradient = inputs.data();
    EXPECT_EQ(go_backward(), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("`input_gradient`"));
    backward.input_gradient = nullptr;
    EXPECT_EQ(go_backward(), SFIT_OK) << "a refused call must not end the forward pass";

    EXPECT_THAT(refusal(SFIT_STEP_WHOLE), HasSubstr("set `step`"));
    options.firing_rates = false;
    EXPECT_THAT(refusal(SFIT_STEP_WHOLE),
                HasSubstr(R"("left" is an output that the model's loss)"));
    options.ranks = 2;
    EXPECT_THAT(refusal(SFIT_STEP_GRADIENTS), HasSubstr("nothing to shard"));
    for (const auto &[outputs, complaint] : std::map<std::string, std::string>{
             {"[]", "a list of 1 to"},
             {R"(["lif"])", "no layer reads its output"},
             {R"(["lif", "input"])", "entry 1: the input cannot be an output"},
             {R"(["lif", "lefd"])", R"(did you mean "left")"},
             {R"(["lif", {"layer": "left", "on": "membrane"}])", "only a neuron has a membrane"}}) {
        const std::string override = "outputs=" + outputs;
        EXPECT_THAT([&] { passes::with(model, {override}); },
                    testing::ThrowsMessage<std::runtime_error>(HasSubstr(complaint)));
    }
}

} // namespace
