// Tokens, and the layers that attention is made of. PyTorch judges them in tests/python.
#include <gmock/gmock.h>

#include "tests/net/passes.h"
#include "tests/net/tokens.h"

namespace {

using testing::HasSubstr;

std::string shape_after(const std::string &input, const std::string &layers) {
    const parity::Model model = tokens::model_of(R"({"shape": )" + input + "}", layers);
    const sfit_shape shape = sfit_frame_shape(model->layers[model->layer_count - 1].output);
    return testing::PrintToString(std::vector<int64_t>(shape.dims, shape.dims + shape.rank));
}

int ops_of_kind(const parity::Plan &plan, sfit_op_kind kind) {
    const auto &calls = plan->step.calls;
    return static_cast<int>(std::count_if(calls.at, calls.at + calls.count, [&](const auto &call) {
        return sfit_call_is_op(&call, kind);
    }));
}

int64_t largest_product(const parity::Plan &plan) {
    int64_t largest = 0;
    for (int32_t at = 0; at < plan->step.calls.count; at++) {
        const sfit_call &call = plan->step.calls.at[at];
        if (sfit_call_is_op(&call, SFIT_OP_MATMUL)) {
            const sfit_tensor &y = call.op.matmul.y;
            largest = std::max(largest, sfit_pixels(&y) * y.channels);
        }
    }
    return largest;
}

TEST(Tokens, LayersHavePyTorchsShapes) {
    const std::string twice = R"("inputs": ["input", "input"])";
    const std::vector<std::array<std::string, 3>> cases = {
        {"[6, 9]", R"("conv1d", "out_channels": 4, "kernel_size": [3], "stride": 2)", "{ 4, 4 }"},
        {"[6, 9]", R"("linear", "out_features": 4)", "{ 4, 9 }"},
        {"[6, 2, 3]", R"("linear", "out_features": 4, "per_position": true)", "{ 4, 2, 3 }"},
        {"[6, 9]", R"("max_pool1d", "kernel_size": 3, "padding": 1)", "{ 6, 3 }"},
        {"[6, 2, 3]", R"("reshape", "shape": [4, -1])", "{ 4, 9 }"},
        {"[6, 9]", R"("flatten"}, {"type": "reshape", "shape_of": "input")", "{ 6, 9 }"},
        {"[6, 9]", R"("slice", "axis": -1, "start": -2)", "{ 6, 2 }"},
        {"[6, 2, 3]", R"("concat", "axis": 1, )" + twice, "{ 6, 4, 3 }"},
        {"[6, 2, 3]", R"("permute", "order": [2, 0, 1])", "{ 3, 6, 2 }"},
        {"[6, 9]", R"("reduce", "op": "sum", "axes": [0], "heads": 2)", "{ 2, 9 }"},
        {"[6, 9]", R"("reduce", "op": "sum", "axes": [1], "heads": 2)", "{ 6, 1 }"},
        {"[6, 2, 3]", R"("reduce", "op": "max", "axes": 0, "keepdim": false)", "{ 2, 3 }"},
        {"[6, 9]", R"("reduce", "op": "mean", "axes": [0, 1], "keepdim": false)", "{ 1 }"},
        {"[6, 2, 4]", R"("matmul", "heads": 2, "transpose": [false, true], )" + twice, "{ 6, 3 }"},
        {"[6, 9]", R"("matmul", "heads": 2, "transpose": [true, false], )" + twice, "{ 18, 9 }"}};
    for (const auto &[input, keys, shape] : cases) {
        EXPECT_EQ(shape_after(input, R"({"type": )" + keys + "}"), shape) << keys;
    }
}

TEST(Tokens, RefusalsNameTheKey) {
    const std::string twice = R"("inputs": ["input", "input"])";
    const std::map<std::string, std::string> cases = {
        {R"("conv2d", "out_channels": 4, "kernel_size": 1)", "gets [6, 9]; add a reshape"},
        {R"("conv1d", "out_channels": 4, "kernel_size": [1, 3])", R"("kernel_size" must be a)"},
        {R"("avg_pool1d", "kernel_size": 10)", R"("kernel_size" 10 does not fit)"},
        {R"("reshape", "shape": [4, -1])", "a shape that its input [6, 9] fills"},
        {R"("reshape", "shape": [-1, -1])", "with one -1"},
        {R"("reshape", "shape_of": "inpt")", R"("shape_of": there is no layer)"},
        {R"("linear", "out_features": 4, "weight_name": "0.bias")", "a tensor \"0.bias\" already"},
        {R"("slice", "axis": 2)", "from -2 to 1"},
        {R"("slice", "start": 3, "stop": 3)", R"("stop" must be beyond "start")"},
        {R"("permute", "order": [0, 0])", "the axes 0 to 1, each once"},
        {R"("permute", "view": [2, 2, 9], "order": [1, 0, 2])", "as many elements as its input"},
        {R"("permute", "view": [2, 3, 3, 3], "order": [1, 0, 2, 3])", R"("shape" is missing)"},
        {R"("reduce", "op": "sum", "axes": [1, -1])", "different axes of [6, 9]"},
        {R"("reduce", "op": "sum", "axes": [0], "heads": 4)", "a divisor of the 6 channels"},
        {R"("matmul", "heads": 2, )" + twice, "a matrix of 3 x 9 by one of 3 x 9"},
        {R"("matmul", "transpose": true, )" + twice, "true or false for each input"}};
    for (const auto &[keys, complaint] : cases) {
        const std::string layer = R"({"type": )" + keys + "}";
        EXPECT_THAT([&] { shape_after("[6, 9]", layer); },
                    testing::ThrowsMessage<std::runtime_error>(HasSubstr(complaint)));
    }
}

TEST(Tokens, EveryChoiceGivesTheGradientsOfKeepingEverything) {
    for (const std::string encoding : {"direct", "sequence"}) {
        const parity::Model model = tokens::model(encoding);
        sfit_plan_options options = SFIT_INIT(sfit_plan_options);
        options.batch = 5;
        options.threads = 1;
        const choices::Space space = choices::space_of(model.get(), options);
        const parity::Plan plain =
            choices::plan_with(model.get(), options, {0, 1, std::vector<int32_t>(space.blocks)});
        EXPECT_EQ(ops_of_kind(plain, SFIT_OP_RESHAPE), 2); // the last layer's, there and back
        const parity::Weights start = choices::initial_weights(plain.get(), 1);
        const parity::Weights expected = choices::train(plain.get(), 1, false);
        ASSERT_NE(start.at("stem.weight"), expected.at("stem.weight"));
        for (const choices::Choice &choice : choices::covering_choices(space, 6)) {
            const parity::Plan plan = choices::plan_with(model.get(), options, choice);
            EXPECT_TRUE(choices::same_updates(start, expected, choices::train(plan.get(), 1, true)))
                << encoding << ", " << choices::describe(choice);
        }
    }
}

// A reshape that is an output too cannot fuse.
TEST(Tokens, AReshapeDoesNotPartAConvolutionFromItsNormAndNeuron) {
    const parity::Model fused =
        tokens::model_of(R"({"shape": [2, 4, 6], "encoding": "sequence"})", R"(
        {"type": "conv2d", "out_channels": 5, "kernel_size": 3, "padding": 1},
        {"type": "reshape", "name": "tokens", "shape": [5, 24]},
        {"type": "batch_norm"}, {"type": "lif", "v_threshold": 0.3},
        {"type": "conv1d", "out_channels": 3, "kernel_size": 3, "padding": 1}, {"type": "batch_norm"},
        {"type": "reshape", "name": "map", "shape": [3, 6, 4]},
        {"type": "if"}, {"type": "max_pool2d", "name": "result", "kernel_size": 2})");
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.firing_rates = false;
    const parity::Plan apart = choices::searched_plan(
        passes::with(fused, {R"(outputs=["result", "tokens", "map"])"}), options);
    std::seed_seq seed{1};
    std::mt19937 random(seed);
    passes::Problem problem(choices::searched_plan(fused, options)->target, 3, random);
    problem.output_gradients.resize(3);
    parity::Weights expected = passes::run(apart, problem);
    expected.erase("output 1");
    expected.erase("output 2");
    problem.output_gradients.resize(1);

    const choices::Space space = choices::space_of(fused.get(), options);
    const parity::Plan plain =
        choices::plan_with(fused.get(), options, {0, 1, std::vector<int32_t>(space.blocks)});
    EXPECT_EQ(ops_of_kind(plain, SFIT_OP_CELL), 2);
    for (const choices::Choice &choice : choices::covering_choices(space, 3)) {
        const parity::Plan plan = choices::plan_with(fused.get(), options, choice);
        EXPECT_TRUE(
            choices::same_updates(passes::weights_of(fused), expected, passes::run(plan, problem)))
            << choices::describe(choice);
    }
}

// Q^T K and then V, on 40 tokens. Bits 0 and 1 of `form` are the outer product's side and
// transposition, and bits 2 to 4 store a factor transposed.
std::string chain_layers(unsigned form) {
    const auto flag = [](bool value) { return std::string(value ? "true" : "false"); };
    std::string layers;
    for (unsigned at = 0; at < 3; at++) {
        const std::string order =
            form >> (2 + at) & 1U ? R"(2, 1], "shape": [80, 3])" : R"(1, 2], "shape": [6, 40])";
        layers += R"({"type": "linear", "inputs": "input", "out_features": 6}, {"type": "permute",
                      "view": [2, 3, 40], "order": [0, )";
        layers += order + R"(, "name": ")" + "qkv"[at] + "\"}, ";
    }
    const bool v_first = form & 1U;
    const std::string of_scores = flag(form & 2U);
    const std::string of_v = flag(v_first == ((form & 16U) != 0));
    return layers + R"({"type": "matmul", "name": "scores", "inputs": ["q", "k"], "heads": 2,
                        "scale": 0.5, "transpose": [)" +
           flag(!(form & 4U)) + ", " + flag(form & 8U) +
           R"(]}, {"type": "matmul", "name": "result", "heads": 2, "scale": 0.25, "inputs": )" +
           (v_first ? R"(["v", "scores"], "transpose": [)" + of_v + ", " + of_scores
                    : R"(["scores", "v"], "transpose": [)" + of_scores + ", " + of_v) +
           "]}";
}

// Scores that are an output too have to be made, so that chain runs as it is written.
TEST(Tokens, AChainIsTakenInTheOrderThatNeedsNoMatrixOfTokensByTokens) {
    for (unsigned form = 0; form < 32; form++) {
        const parity::Model chain = tokens::model_of(R"({"shape": [2, 40]})", chain_layers(form));
        sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
        options.firing_rates = false;
        const parity::Plan reordered = choices::searched_plan(chain, options);
        const parity::Plan as_written = choices::searched_plan(
            passes::with(chain, {R"(outputs=["result", "scores"])"}), options);
        EXPECT_EQ(largest_product(reordered), 6 * 40);
        EXPECT_EQ(largest_product(as_written), 2 * 40 * 40);

        std::mt19937 random(form);
        passes::Problem problem(reordered->target, 2, random);
        const parity::Weights found = passes::run(reordered, problem);
        problem.output_gradients.emplace_back();
        parity::Weights expected = passes::run(as_written, problem);
        expected.erase("output 1");
        EXPECT_TRUE(choices::same_updates(passes::weights_of(chain), expected, found)) << form;
    }
}

// Two counts that bf16 would round to the same number are subtracted.
TEST(Tokens, SumsOfSpikesStayExactBetweenProductsInSixteenBits) {
    constexpr size_t TOKENS = 1001;
    const parity::Model model = tokens::model_of(R"({"shape": [3, 1001]})", R"(
        {"type": "if", "name": "spikes", "v_threshold": 0.5},
        {"type": "slice", "name": "k", "stop": 2},
        {"type": "slice", "name": "v", "inputs": "spikes", "stop": 1},
        {"type": "matmul", "name": "kv", "inputs": ["v", "k"], "transpose": [false, true]},
        {"type": "slice", "inputs": "input", "start": 2},
        {"type": "slice", "axis": 1, "stop": 2}, {"type": "reshape", "name": "q", "shape": [2]},
        {"type": "matmul", "inputs": ["kv", "q"]})");
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = options.timesteps = 1;
    options.precision = SFIT_PRECISION_BF16;
    options.inference = options.outputs = true;
    parity::Floats inputs(3 * TOKENS, 1);
    inputs[TOKENS] = 0;
    inputs[2 * TOKENS + 1] = -1;
    const parity::Plan plan = choices::searched_plan(model, options);
    sfit_batch batch = SFIT_INIT(sfit_batch);
    batch.samples = 1;
    batch.inputs = inputs.data();
    float difference = 0;
    sfit_result result = SFIT_INIT(sfit_result);
    result.outputs = &difference;
    sfit_error error{};
    ASSERT_EQ(sfit_net_evaluate(choices::make_net(plan.get(), 1).get(), &batch, &result, &error),
              SFIT_OK)
        << error.message;
    EXPECT_EQ(difference, 1);
}

} // namespace
