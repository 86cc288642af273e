// Reading equations. What they compute in a net is the subject of tests/ops and tests/net.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

extern "C" {
#include "equations/equations.h"
#include "graph/graph.h"
#include "kernels/equations/operations.h"
}

namespace reading_equations {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Model = std::shared_ptr<sfit_model>;

Model read(const std::string &layers) {
    const std::string text =
        R"({"timesteps": 3, "input": {"shape": [4, 2, 5]}, "loss": {"type": "mse"}, "layers": [)" +
        layers + "]}";
    sfit_model *parsed = nullptr;
    sfit_error error{};
    if (sfit_model_parse(text.data(), text.size(), nullptr, &parsed, &error) != SFIT_OK) {
        throw std::runtime_error(error.message);
    }
    return {parsed, sfit_model_destroy};
}

std::string neuron(const std::string &keys) {
    return R"({"type": "neuron", "name": "n", )" + keys + "}";
}

std::string giving(const std::string &output, const std::string &keys = "") {
    return neuron(keys + R"("output": ")" + output + '"');
}

std::string with_parameter(const std::string &parameter) {
    return giving("x * p", R"("parameters": {"p": )" + parameter + "}, ");
}

std::string refusal(const std::string &layers) {
    try {
        read(layers);
    } catch (const std::runtime_error &error) {
        return error.what();
    }
    return "accepted";
}

float value_of(const std::string &output, float x) {
    const Model model = read(giving(output));
    const sfit_formula *f = model->layers[0].equations->value;
    float registers[SFIT_FORMULA_REGISTERS] = {};
    sfit_load_constants(f, registers);
    registers[f->bank[SFIT_BANK_INPUT]] = x;
    sfit_run_code(f, f->step, registers);
    return registers[f->bank[SFIT_BANK_OUTPUT]];
}

std::string repeated(const std::string &text, int times) {
    std::string all;
    for (int at = 0; at < times; at++) {
        all += text;
    }
    return all;
}

TEST(Equations, HavePythonsSyntaxAndPrecedence) {
    for (const auto &[text, value] : std::vector<std::pair<std::string, float>>{
             {"-x ** 2", -9},
             {"2 ** -x", 0.125},
             {"2 ** x ** 2", 512},
             {"x - 2 - 1", 0},
             {"12 / x / 2", 2},
             {"-7 % x", 2},
             {"-7 // x", -3},
             {"1 < x < 3", 0},
             {"1 < x <= 3", 1},
             {"not x == 2", 1},
             {"0 and x or 5", 1},
             {"x or 0 and 0", 1},
             {"1 if x > 5 else 2 if x > 2 else 3", 2},
             {"round(x - .5) + round(x + 0.5)", 6},
             {"1.e1 + 2E-1 * 5 + x", 14},
             {"True + x  # a comment", 4},
             {"clamp(x, -inf, 2,)", 2},
             {"trunc(-x / 2) + floor(-x / 2) + ceil(x / 2)", -1},
             {"sign(-x) * --+x", -3}}) {
        EXPECT_EQ(value_of(text, 3), value) << text;
    }
}

TEST(Equations, HaveAnExponentialAndATanhWithinAFewUnitsInTheLastPlace) {
    for (int step = -8600; step <= 8800; step++) {
        const float x = static_cast<float>(step) / 100;
        EXPECT_NEAR(sfit_exp(x) / std::exp(double{x}), 1, 2e-7) << x;
        EXPECT_NEAR(sfit_tanh(x / 16), std::tanh(double{x / 16}),
                    3e-7 * std::fabs(std::tanh(x / 16)))
            << x;
    }
    EXPECT_EQ(sfit_exp(-INFINITY), 0);
    EXPECT_EQ(sfit_exp(INFINITY), INFINITY);
    EXPECT_EQ(sfit_tanh(-INFINITY), -1);
    EXPECT_TRUE(std::isnan(sfit_exp(NAN)) && std::isnan(sfit_tanh(NAN)));
}

TEST(Equations, ComputeEachValueOnceAndFunctionsOfParametersApart) {
    const Model model = read(giving("(x + 2 * c) * (c * 2 + x) * exp(-1 / tau) + 0",
                                    R"("step": "unused = sin(x) + 1", "parameters": {"c": 3,
                                       "tau": {"value": 2, "per": "channel"}}, )"));
    const sfit_formula *f = model->layers[0].equations->value;
    EXPECT_EQ(f->step.end - f->step.begin, 3);
    EXPECT_EQ(f->coefficients, 1);
    EXPECT_EQ(f->table_floats, 4);
}

TEST(Equations, FireIfTheOutputIsASmallWholeNumberOfSomething) {
    const std::string delayed = R"json("state": {"s": 0, "v": 0},
        "step": ["old = s", "s = spike(x)", "v += s"], )json";
    for (const char *output : {"old", "s / 3", "round(clamp(x, 0, 8)) / 8", "s - spike(-x)",
                               "where(x > 0, 2, 0)", "floor(4 * sigmoid(x))", "sign(x)"}) {
        EXPECT_TRUE(read(giving(output, delayed))->layers[0].spikes) << output;
    }
    for (const char *output : {"x", "v", "s * x", "round(x)", "round(clamp(x, 0, 256))", "1",
                               "s + pi * old", "clamp(x, 0, 1)"}) {
        EXPECT_FALSE(read(giving(output, delayed))->layers[0].spikes) << output;
    }
}

TEST(Equations, KnowTheUnitOfAQuotientByAFixedState) {
    const Model model = read(giving("round(clamp(x, 0, 4)) / (k + 1)", R"("state": {"k": 3}, )"));
    const sfit_equations *equations = model->layers[0].equations;
    sfit_values values{};
    ASSERT_TRUE(
        sfit_equations_range(equations, equations->output, nullptr, &model->hooks, &values));
    EXPECT_EQ(values.unit, 0.25F);
    EXPECT_EQ(sfit_largest_count(values), 4);
}

std::vector<int64_t> dims_of(const std::string &parameter) {
    const Model model = read(with_parameter(parameter));
    const sfit_shape &shape = model->tensors[0].shape;
    return {shape.dims, shape.dims + shape.rank};
}

TEST(Equations, HaveParametersAlongAnyAxes) {
    EXPECT_THAT(dims_of(R"({"value": 1})"), ElementsAre());
    EXPECT_THAT(dims_of(R"({"value": 1, "per": "neuron"})"), ElementsAre(4, 2, 5));
    EXPECT_THAT(dims_of(R"({"value": 1, "per": ["column", "step"]})"), ElementsAre(5, 3));
    EXPECT_THAT(dims_of(R"({"value": 1, "per": "step", "shape": [1, 3, 1, 1, 1]})"),
                ElementsAre(1, 3, 1, 1));
    const Model model = read(with_parameter(R"({"value": [[1, 2, 3], [4, 5, 6]], "learn": true,
                                                "per": ["row", "step"], "name": "block.p"})"));
    const sfit_model_tensor_spec &tensor = model->tensors[0];
    EXPECT_STREQ(tensor.name, "block.p");
    EXPECT_TRUE(tensor.trained);
    EXPECT_THAT(std::vector<float>(tensor.values, tensor.values + 6),
                ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST(Equations, ShareTensorsByNameAndCountThemOnce) {
    const std::string keys = R"("parameters": {"p": {"value": 1, "per": "row", "learn": true},
                                               "b": {"value": 2}}, "output": "x * p + b")";
    const Model model =
        read(neuron(keys) + R"(, {"type": "neuron", "weights_of": "n", )" + keys + "}");
    auto info = SFIT_INIT(sfit_model_info);
    sfit_model_describe(model.get(), &info);
    EXPECT_EQ(info.tensors, 2U);
    EXPECT_EQ(info.parameters, 2);
}

TEST(Equations, CanBeBuiltByCalls) {
    sfit_builder *builder = nullptr;
    ASSERT_EQ(sfit_builder_create(nullptr, &builder, nullptr), SFIT_OK);
    const double values[] = {2, 0.5};
    const char *const lines[] = {"v = beta * v + x", "s = spike(v - 1)"};
    sfit_builder_number(builder, "timesteps", 4);
    sfit_builder_numbers(builder, "input.shape", values, 1);
    sfit_builder_layer(builder, "neuron", "n");
    sfit_builder_number(builder, "state.v", 0);
    sfit_builder_numbers(builder, "parameters.beta.value", values, 2);
    sfit_builder_text(builder, "parameters.beta.per", "channel");
    sfit_builder_texts(builder, "step", lines, 2);
    sfit_builder_text(builder, "output", "s");
    sfit_model *built = nullptr;
    sfit_error error{};
    EXPECT_EQ(sfit_builder_finish(builder, &built, &error), SFIT_OK) << error.message;
    EXPECT_TRUE(built && built->layers[0].spikes && built->tensors[0].values[1] == 0.5F);
    sfit_model_destroy(built);
    sfit_builder_destroy(builder);
}

TEST(Equations, AreRefusedWithTheLayerTheLineAndTheCause) {
    EXPECT_EQ(
        refusal(giving("h", R"("parameters": {"beta": 1}, "step": ["h = x", "h = betta * h"], )")),
        R"(layer 0 (neuron "n"): "step" line 2, "h = betta * h": column 5: "betta" is no )"
        R"(input, state or parameter, and no earlier line sets it; did you mean "beta"?)");
    const std::string pool = R"({"type": "max_pool2d", "name": "p", "kernel_size": [1, 2]}, )";
    for (const auto &[layers, cause] : std::vector<std::pair<std::string, std::string>>{
             {giving("x ^ 2"), R"("output": column 3: expected an operator, not "^"; a power is)"},
             {giving("x \xE2\x88\x92 1"), "not \"\xE2\x88\x92\"; equations are plain ASCII"},
             {giving("(x + 1"), "but the text ends"},
             {giving("2x"), R"(expected an operator, not "x")"},
             {giving("torch.exp(x)"), R"(leave out "torch.")"},
             {giving("sigmod(x)"), R"(did you mean "sigmoid"?)"},
             {giving("exp"), "is a function"},
             {giving("clamp(x, 0)"), "write clamp(x, low, high)"},
             {giving("gradient(x, x, 1, x)"), "given 4 arguments"},
             {giving("x / (1 - 1)"), "column 3: this divides by 0"},
             {giving("x + log(-1)"), "not a number"},
             {giving("1e39"), "too large for a float"},
             {giving("x", R"("step": ["x == 1"], )"), "a line must set a name"},
             {giving("x", R"("step": ["a = 1; b = 2"], )"), "a line of its own"},
             {giving("x", R"("step": [1], )"), R"("step" must be a list of lines)"},
             {giving("x", R"("state": {"x": 0}, )"), R"(state "x": "x" is taken)"},
             {giving("x", R"("state": {"v": [0]}, )"), "must start at a number"},
             {giving("x", R"("state": {"a b": 0}, )"), "cannot be a name"},
             {giving("x", R"("variables": ["a", "b"], )"), "a list of 1 name,"},
             {giving("x", R"("heads": 3, )"), "do not divide its 4 channels"},
             {pool + giving("x + y", R"("inputs": ["input", "p"], )"), "does not broadcast"},
             {R"({"type": "elementwise", "state": {}, "output": "x"})",
              R"(make its type "neuron")"},
             {with_parameter("[1, 2]"), R"(parameter "p": must be a number, or an object)"},
             {with_parameter(R"({"value": [1, 2], "per": "channel"})"), "or 4 of them"},
             {with_parameter(R"({"value": [[1], [2, 3]], "per": "row"})"), "of equal lengths"},
             {with_parameter(R"({"value": 1, "per": "chanel"})"), R"(did you mean "channel"?)"},
             {with_parameter(R"({"value": 1, "per": ["neuron", "row"]})"), "no axis twice"},
             {with_parameter(R"({"value": 1, "per": "row", "shape": [3]})"), "product is the 2"},
             {with_parameter(R"({"value": 1, "name": "b.bias"})") +
                  R"(, {"type": "batch_norm", "name": "b"})",
              "a later layer's tensor"},
             {R"({"type": "lif", "tau": {"value": [2, 1], "per": "row"}})", "above 1, in each"},
             {R"({"type": "leaky", "beta": [0.5, 0.6]})", R"("per": "channel")"}}) {
        EXPECT_THAT(refusal(layers), HasSubstr(cause)) << layers;
    }
}

TEST(Equations, HaveLimits) {
    EXPECT_EQ(value_of(repeated("(", 64) + "x" + repeated(")", 64), 3), 3);
    for (const char *opening : {"(", "-", "not ", "abs(", "x ** ", "1 if x else "}) {
        EXPECT_THAT(refusal(giving(repeated(opening, 65) + "x")), HasSubstr("more than 64 deep"));
    }
    EXPECT_THAT(refusal(giving(repeated("x + ", 1024) + "x")), HasSubstr("at most 4096 bytes"));
    const auto lines = [](const std::string &line, int count) {
        return refusal(
            giving("x", R"("step": [)" + repeated('"' + line + "\", ", count) + "\"\"], "));
    };
    EXPECT_EQ(lines("x = x + 1", 511), "accepted");
    EXPECT_THAT(lines("x = x + 1", 512), HasSubstr("at most 512 lines"));
    EXPECT_THAT(lines("x = tanh(x)", 300), HasSubstr("more than 208 values at once"));
    EXPECT_THAT(lines("x = x" + repeated(" + 1", 9), 300), HasSubstr("more than 2048 operations"));
    EXPECT_THAT(lines("x = x" + repeated(" + 1", 30), 300), HasSubstr("too large"));
}

} // namespace
} // namespace reading_equations
