// Layers that are written as equations, in whole nets. PyTorch judges them in tests/convert.
#include <gmock/gmock.h>

#include "tests/net/equations.h"

namespace equations {
namespace {

using testing::HasSubstr;

void expect_same_under_every_choice(const parity::Model &model) {
    const parity::Weights start = passes::weights_of(model);
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.input_gradient = true;
    const choices::Space space = choices::space_of(model.get(), options);
    const parity::Plan plain =
        choices::plan_with(model.get(), options, {0, 1, std::vector<int32_t>(space.blocks)});
    std::mt19937 random(model->layer_count);
    passes::Problem problem(plain->target, 3, random);
    problem.weights = start;
    const parity::Weights expected = passes::run(plain, problem);
    for (const char *name : {"shifted.place", "adaptive.beta", "counts.gain"}) {
        EXPECT_NE(expected.at(name), start.at(name)) << name;
    }
    EXPECT_EQ(expected.at("adaptive.jump"), start.at("adaptive.jump"));
    for (const choices::Choice &choice : choices::covering_choices(space, 12)) {
        options.step = options.step == SFIT_STEP_SPLIT ? SFIT_STEP_GRADIENTS : SFIT_STEP_SPLIT;
        const parity::Plan plan = choices::plan_with(model.get(), options, choice);
        EXPECT_TRUE(choices::same_updates(start, expected, passes::run(plan, problem)))
            << options.step << ", " << choices::describe(choice);
    }
}

TEST(Equations, GiveTheSameGradientsUnderEveryChoice) {
    expect_same_under_every_choice(model("direct", "per_step"));
    expect_same_under_every_choice(model("sequence", "all_steps"));
    expect_same_under_every_choice(passes::with(model("sequence", "running"), {"truncate=2"}));
}

sfit_tensor output_of(const parity::Plan &plan, const std::string &name) {
    for (int32_t at = 0; at < plan->step.notes.count; at++) {
        const sfit_buffer_note &note = plan->step.notes.at[at];
        if (note.owner == name && note.role == std::string("output")) {
            return note.shape;
        }
    }
    throw std::runtime_error(name + " has no output of its own");
}

TEST(Equations, KeepSpikesAsBitsAndCounts) {
    const parity::Model parsed = model("sequence", "per_step");
    const parity::Plan plan = choices::searched_plan(parsed, passes::options_for(SFIT_STEP_SPLIT));
    EXPECT_EQ(output_of(plan, "both").storage, SFIT_BITS);
    EXPECT_EQ(output_of(plan, "counts").storage, SFIT_COUNTS);
    EXPECT_EQ(output_of(plan, "counts").scale, 0.25F);
    EXPECT_EQ(output_of(plan, "gated").storage, SFIT_COUNTS);
    EXPECT_EQ(output_of(plan, "gated").scale, 0.125F);
    EXPECT_EQ(output_of(plan, "mixed").storage, SFIT_F32);
    EXPECT_ANY_THROW(output_of(plan, "halved")) << "it only changes a scale";
    EXPECT_ANY_THROW(output_of(plan, "adaptive")) << "it is fused with its convolution";
}

parity::Model between_weights(const std::string &neuron) {
    return parity::parse(R"({"timesteps": 6, "input": {"shape": [5], "encoding": "sequence"},
        "layers": [{"type": "linear", "name": "in", "out_features": 9}, {"name": "n", )" +
                         neuron + R"(}, {"type": "linear", "name": "out", "out_features": 2}],
        "outputs": ["out", {"layer": "n", "on": "membrane"}], "optimizer": {"type": "sgd", "lr": 1}})");
}

// `neuron` has a # where the constant goes.
void expect_same_as_built_in(std::string neuron, const std::string &constant) {
    SCOPED_TRACE(neuron);
    const size_t at = neuron.find('#');
    const parity::Model built_in = between_weights(std::string(neuron).replace(at, 1, constant));
    const parity::Model written =
        between_weights(neuron.replace(at, 1, R"({"value": )" + constant + "}"));
    ASSERT_TRUE(written->layers[1].equations && !built_in->layers[1].equations);
    const sfit_plan_options options = passes::options_for(SFIT_STEP_GRADIENTS);
    const parity::Plan plan = choices::searched_plan(built_in, options);
    std::mt19937 random(static_cast<uint32_t>(neuron.size()));
    passes::Problem problem(plan->target, 3, random);
    problem.weights = passes::weights_of(written);
    const parity::Weights expected = passes::run(plan, problem);
    EXPECT_TRUE(!built_in->layers[1].spikes || expected.at("rates")[1] > 0.01F);
    EXPECT_TRUE(choices::same_updates(
        problem.weights, expected, passes::run(choices::searched_plan(written, options), problem)));
}

TEST(Equations, StandInForABuiltInNeuronWhoseConstantIsATensor) {
    const std::string surrogates[] = {"atan", "fast_sigmoid", "sigmoid", "triangle", "rectangle"};
    size_t turn = 0;
    const auto expect_same = [&](const std::string &keys, const char *constant) {
        expect_same_as_built_in(
            keys + R"(, "surrogate": {"type": ")" + surrogates[turn++ % 5] + "\"}", constant);
    };
    for (const std::string flag : {"true", "false"}) {
        for (const std::string reset : {"subtract", "zero", "none"}) {
            std::string keys = R"("beta": #, "threshold": 0.2, "learn_threshold": true, )";
            keys += R"("reset_mechanism": ")" + reset + R"(", "reset_delay": )";
            keys += flag;
            expect_same(keys + R"(, "type": "leaky", "learn_beta": true)", "0.8");
            expect_same(keys + R"(, "type": "synaptic", "alpha": 0.6, "learn_alpha": true)", "0.7");
        }
        for (const std::string reset : {"null", "-0.1"}) {
            std::string keys = R"("v_reset": )" + reset + R"(, "detach_reset": )";
            keys += flag;
            expect_same(keys + R"(, "type": "if", "v_threshold": #)", "0.3");
            keys += R"(, "v_threshold": 0.1, "decay_input": )" + flag;
            expect_same(keys + R"(, "type": "lif", "tau": #)", "3");
            expect_same(keys + R"(, "type": "plif", "init_tau": #)", "3");
        }
    }
    expect_same_as_built_in(R"("type": "li_box", "v_leak": #)", "0.3");
}

TEST(Equations, StreamFromTheirStartsAndCountTheSteps) {
    const parity::Model parsed = parity::parse(R"({"timesteps": 1,
        "input": {"shape": [1], "encoding": "sequence"}, "loss": {"type": "mse"},
        "layers": [{"type": "neuron", "state": {"v": "10 * x", "w": 3},
                    "step": ["v += x", "w *= 2"], "output": "v + w + 1000 * t"}]})");
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 2;
    options.inference = options.streaming = options.outputs = true;
    const parity::Plan plan = choices::searched_plan(parsed, options);
    const choices::Net net = choices::make_net(plan.get(), 0);
    const auto step = [&](const parity::Floats &inputs) {
        parity::Floats outputs(2);
        auto batch = SFIT_INIT(sfit_batch);
        auto result = SFIT_INIT(sfit_result);
        batch.samples = 2;
        batch.inputs = inputs.data();
        result.outputs = outputs.data();
        EXPECT_EQ(sfit_net_evaluate(net.get(), &batch, &result, nullptr), SFIT_OK);
        return outputs;
    };
    EXPECT_EQ(step({1, 2}), parity::Floats({11 + 6, 22 + 6}));
    EXPECT_EQ(sfit_net_reset(net.get(), 1, nullptr), SFIT_OK);
    EXPECT_EQ(step({3, 4}), parity::Floats({1000 + 14 + 12, 1000 + 44 + 6}));
}

TEST(Equations, RunNoMoreStepsThanTheyHaveParametersFor) {
    const parity::Model parsed = model("sequence", "per_step");
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.timesteps = 4;
    EXPECT_NO_THROW(choices::searched_plan(parsed, options));
    options.timesteps = 6;
    EXPECT_THAT([&] { choices::searched_plan(parsed, options); },
                testing::ThrowsMessage<std::runtime_error>(
                    HasSubstr(R"("counts" has a parameter for each of 5 steps)")));
}

} // namespace
} // namespace equations
