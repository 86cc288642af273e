// Recurrence and mixed timesteps under every plan. PyTorch judges them in tests/python/torch.
#include <gmock/gmock.h>

#include "tests/net/sequences.h"

namespace {

TEST(Sequences, EveryChoiceGivesTheGradientsOfKeepingEverything) {
    uint32_t seed = 0;
    for (const parity::Model &model : sequences::variants()) {
        sfit_plan_options options = SFIT_INIT(sfit_plan_options);
        options.batch = 5;
        options.threads = 1;
        const choices::Space space = choices::space_of(model.get(), options);
        const parity::Plan plain =
            choices::plan_with(model.get(), options, {0, 1, std::vector<int32_t>(space.blocks)});
        const parity::Weights start = choices::initial_weights(plain.get(), ++seed);
        const parity::Weights expected = choices::train(plain.get(), seed, false);
        ASSERT_FALSE(choices::same_updates(start, start, expected)) << "nothing was learnt";
        for (const choices::Choice &choice : choices::covering_choices(space, 6)) {
            const parity::Plan plan = choices::plan_with(model.get(), options, choice);
            EXPECT_TRUE(
                choices::same_updates(start, expected, choices::train(plan.get(), seed, true)))
                << "variant " << seed << ", " << choices::describe(choice);
        }
    }
}

// Threads take bands of samples through all steps if there are enough, and else share out each op.
// A thread multiplies 66 rows at a time.
TEST(Sequences, GiveTheSameOnAnyNumberOfThreads) {
    struct Case {
        const char *shape, *map;
        int64_t batch;
    };
    for (const Case &one : {Case{"[320]", R"({"of": "s"})", 99}, Case{"[299]", R"({"of": "s"})", 5},
                            Case{"[131]", R"({"of": "v", "with_input": true})", 37},
                            Case{"[24, 7]", R"({"of": "s"})", 23}}) {
        SCOPED_TRACE(one.shape);
        const parity::Model model = parity::parse(
            std::string(R"({"timesteps": 4, "input": {"encoding": "sequence", "shape": )") +
            one.shape + R"(}, "layers": [)" + sequences::neuron("spike", one.map) + "]}");
        sfit_plan_options options = passes::options_for(SFIT_STEP_GRADIENTS);
        options.input_gradient = options.firing_rates = true;
        options.batch = one.batch;
        options.threads = 1;
        const parity::Plan alone = choices::searched_plan(model, options);
        std::mt19937 random(static_cast<uint32_t>(one.batch));
        passes::Problem problem(alone->target, one.batch, random);
        problem.weights = passes::weights_of(model);
        problem.samples.lengths.resize(one.batch);
        for (int32_t &length : problem.samples.lengths) {
            length = static_cast<int32_t>(1 + random() % 4);
        }
        const parity::Weights expected = passes::run(alone, problem);
        ASSERT_GT(expected.at("rates")[0], 0.1F);
        for (const int32_t threads : {2, 3, 7}) {
            options.threads = threads;
            const parity::Weights found =
                passes::run(choices::searched_plan(model, options), problem);
            EXPECT_EQ(found.at("output 0"), expected.at("output 0")) << threads;
            EXPECT_TRUE(choices::same_updates(problem.weights, expected, found)) << threads;
        }
    }
}

TEST(Sequences, StreamAsTheyRunWhole) {
    const parity::Model model = sequences::model();
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = options.threads = 1;
    options.inference = options.outputs = true;
    const parity::Plan whole = choices::searched_plan(model, options);
    options.streaming = true;
    const parity::Plan stream = choices::searched_plan(model, options);
    std::mt19937 random(model->layer_count);
    const choices::Samples samples(whole->target, 1, random);
    const auto evaluate = [](sfit_net *net, const float *inputs, float *outputs) {
        sfit_batch batch = SFIT_INIT(sfit_batch);
        sfit_result result = SFIT_INIT(sfit_result);
        sfit_error error{};
        batch.samples = 1;
        batch.inputs = inputs;
        result.outputs = outputs;
        ASSERT_EQ(sfit_net_evaluate(net, &batch, &result, &error), SFIT_OK) << error.message;
    };
    parity::Floats expected(3 * model->timesteps);
    evaluate(choices::make_net(whole.get(), 1).get(), samples.inputs.data(), expected.data());
    const choices::Net net = choices::make_net(stream.get(), 1);
    for (int round = 0; round < 2; round++) {
        parity::Floats streamed(expected.size());
        for (int64_t step = 0; step < model->timesteps; step++) {
            evaluate(net.get(), &samples.inputs[step * sfit_frame_elements(model->input.frame)],
                     &streamed[3 * step]);
        }
        EXPECT_THAT(streamed, testing::Pointwise(testing::FloatNear(1e-5F), expected)) << round;
        ASSERT_EQ(sfit_net_reset(net.get(), SFIT_ALL_SAMPLES, nullptr), SFIT_OK);
    }
}

// The states of all the steps would be 12 GiB.
TEST(Sequences, TakeMemoryLogarithmicInTime) {
    const parity::Model model = parity::parse(
        R"({"timesteps": 1, "input": {"shape": [256]}, "layers": [)" +
        sequences::neuron("spike", R"({"of": "s"})") + R"(], "loss": {"over_time": "mean"}})");
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 64;
    options.threads = 1;
    options.budget = 16U << 20U;
    options.timesteps = 100000;
    const sfit_plan_info info = choices::searched_plan(model, options)->info;
    EXPECT_TRUE(info.fits);
    EXPECT_LT(info.forward_passes, std::log2(options.timesteps));
}

} // namespace
