#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <random>
#include <string>
#include <vector>

extern "C" {
#include "graph/graph.h"
#include "tests/overrides.h"
}

namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Overrides = std::vector<const char *>;

const char *const network = R"({
  "format": 1, "timesteps": 4,
  "input": {"shape": [3, 9, 7], "mean": 0.5},
  "layers": [
    {"type": "conv2d", "name": "block", "out_channels": 8, "kernel_size": 3, "padding": "same"},
    {"type": "batch_norm", "name": "block.1"},
    {"type": "lif", "name": "sn"},
    {"type": "add", "inputs": ["sn", "block"]},
    {"type": "max_pool2d", "name": "pool", "kernel_size": [3, 2]},
    {"type": "flatten"},
    {"type": "dropout"},
    {"type": "linear", "name": "fc", "out_features": 5}
  ]
})";

struct Parsed {
    sfit_status status = SFIT_INTERNAL;
    sfit_error error{};
    std::shared_ptr<sfit_model> model;
};

Parsed parse(const std::string &text, Overrides overrides = {}) {
    Parsed parsed;
    sfit_model *model = nullptr;
    overrides.push_back(nullptr);
    parsed.status = sfit_model_parse(
        text.data(), text.size(), OverrideOptions(overrides.data()).get(), &model, &parsed.error);
    parsed.model.reset(model, sfit_model_destroy);
    return parsed;
}

std::shared_ptr<sfit_model> valid(const Overrides &overrides, const std::string &text = network) {
    const Parsed parsed = parse(text, overrides);
    if (parsed.status != SFIT_OK) {
        throw std::runtime_error(parsed.error.message);
    }
    return parsed.model;
}

std::vector<int64_t> dims(const sfit_shape &shape) {
    return {shape.dims, shape.dims + shape.rank};
}

std::vector<int64_t> output(const std::shared_ptr<sfit_model> &model, size_t index) {
    sfit_layer_info info = SFIT_INIT(sfit_layer_info);
    EXPECT_TRUE(sfit_model_layer(model.get(), index, &info));
    return dims(info.output);
}

TEST(Model, ShippedFilesHaveTheirPublishedSizes) {
    /* torchvision's ResNet-34; its VGG-16 with batch norm and two classes. */
    const std::pair<std::string, int64_t> cases[] = {{"sew-resnet34", 21797672},
                                                     {"vgg16", 138365992 - 998 * 4097}};
    for (const auto &[name, parameters] : cases) {
        sfit_model *model = nullptr;
        sfit_error error{};
        const std::string path = SFIT_SOURCE_DIR "/tools/models/" + name + ".json";
        ASSERT_EQ(sfit_model_load(path.c_str(), nullptr, &model, &error), SFIT_OK) << error.message;
        sfit_model_info info = SFIT_INIT(sfit_model_info);
        sfit_model_describe(model, &info);
        EXPECT_EQ(info.parameters, parameters);
        sfit_model_destroy(model);
    }
}

TEST(Model, InfersShapesAndLinks) {
    const auto model = valid({});
    EXPECT_THAT(output(model, 0), ElementsAre(8, 9, 7));
    EXPECT_THAT(output(model, 4), ElementsAre(8, 3, 3));
    EXPECT_THAT(output(model, 5), ElementsAre(72));
    EXPECT_EQ(model->layers[0].inputs[0], SFIT_NETWORK_INPUT);
    EXPECT_EQ(model->layers[3].inputs[0], 2);
    EXPECT_EQ(model->layers[3].inputs[1], 0);
    EXPECT_STREQ(model->layers[3].name, "3");
    EXPECT_EQ(model->input.mean[2], 0.5F);
    EXPECT_EQ(model->input.std[2], 1.0F);

    const auto strided =
        valid({"layers.block.padding=[2,0]", "layers.block.stride=2", "layers.pool.padding=1",
               "layers.pool.stride=[1,2]", "layers.5.type=global_avg_pool"});
    EXPECT_THAT(output(strided, 0), ElementsAre(8, 6, 3));
    EXPECT_THAT(output(strided, 4), ElementsAre(8, 6, 2));
    EXPECT_THAT(output(strided, 5), ElementsAre(8));
}

TEST(Model, ResamplingLayersHavePyTorchsShapes) {
    const std::pair<const char *, std::vector<int64_t>> cases[] = {
        {R"({"type":"conv2d","out_channels":4,"kernel_size":3,"dilation":[3,2],"groups":4})",
         {4, 3, 3}},
        {R"({"type":"conv_transpose2d","out_channels":6,"kernel_size":5,"stride":[5,2],"padding":2,"output_padding":[3,1]})",
         {6, 44, 14}},
        {R"({"type":"upsample","scale_factor":[1.5,2],"mode":"bilinear"})", {8, 13, 14}},
        {R"({"type":"zero_pad2d","padding":[1,2,-3,0]})", {8, 6, 10}},
        {R"({"type":"concat","inputs":[3,"input",2]})", {19, 9, 7}},
    };
    for (const auto &[layer, shape] : cases) {
        EXPECT_EQ(output(valid({(std::string("layers.4=") + layer).c_str()}), 4), shape) << layer;
    }
}

TEST(Model, AFrozenLayerHasNoTrainedTensor) {
    const auto model = valid({"layers.block.frozen=true", "layers.block.1.frozen=true"});
    sfit_model_info info = SFIT_INIT(sfit_model_info);
    sfit_model_describe(model.get(), &info);
    EXPECT_EQ(info.parameters, 5 * 72 + 5);
    EXPECT_EQ(info.tensors, valid({})->tensor_count);
}

TEST(Schedule, WarmsUpAndThenDecays) {
    const auto rates = [](Overrides overrides) {
        overrides.push_back("optimizer.lr=1");
        const auto model = valid(overrides);
        std::vector<float> all(7);
        for (size_t step = 0; step < all.size(); step++) {
            all[step] = static_cast<float>(
                sfit_model_learning_rate(model.get(), static_cast<int64_t>(step), 2, 6));
        }
        return all;
    };
    const auto are = [](const std::vector<float> &values) {
        return testing::Pointwise(testing::FloatNear(1e-4F), values);
    };
    EXPECT_THAT(rates({}), testing::Each(1));
    EXPECT_THAT(rates({"schedule.type=cosine", "schedule.warmup=1"}),
                are({0.5, 1, 1, 0.8536, 0.5, 0.1464, 0}));
    EXPECT_THAT(rates({R"(schedule={"type":"cosine","unit":"step","length":2,"min_lr":0.2})"}),
                are({1, 0.6, 0.2, 0.2, 0.2, 0.2, 0.2}));
    EXPECT_THAT(rates({R"(schedule={"type":"step","step_size":1,"gamma":0.5})"}),
                are({1, 1, 0.5, 0.5, 0.25, 0.25, 0.125}));
}

TEST(Model, TensorsHavePyTorchsNamesShapesAndInitialisation) {
    const auto model = valid({"layers.block.bias=false"});
    std::vector<std::string> trained;
    sfit_tensor_info info = SFIT_INIT(sfit_tensor_info);
    for (size_t i = 0; sfit_model_tensor(model.get(), i, &info); i++) {
        trained.push_back((info.trained ? "+" : "-") + std::string(info.name));
    }
    EXPECT_THAT(trained, ElementsAre("+block.weight", "+block.1.weight", "+block.1.bias",
                                     "-block.1.running_mean", "-block.1.running_var", "+fc.weight",
                                     "+fc.bias"));
    EXPECT_THAT(dims(model->tensors[0].shape), ElementsAre(8, 3, 3, 3));
    EXPECT_THAT(dims(model->tensors[5].shape), ElementsAre(5, 72));
    EXPECT_FLOAT_EQ(model->tensors[0].spread, 1 / std::sqrt(27.0F));
    EXPECT_FLOAT_EQ(model->tensors[6].spread, 1 / std::sqrt(72.0F));
    EXPECT_EQ(model->tensors[1].centre, 1.0F);
    EXPECT_EQ(model->tensors[4].centre, 1.0F);

    int32_t index = 0;
    sfit_error error{};
    EXPECT_EQ(sfit_model_find_tensor(model.get(), "fc.bais", &index, &error), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("did you mean \"fc.bias\""));
}

TEST(Model, OptimizersHavePyTorchsDefaults) {
    const sfit_optimizer adam = valid({})->optimizer;
    EXPECT_EQ(adam.type, SFIT_ADAM);
    EXPECT_THAT((std::vector{adam.lr, adam.beta1, adam.beta2, adam.eps, adam.weight_decay}),
                ElementsAre(1e-3, 0.9, 0.999, 1e-8, 0));
    EXPECT_EQ(valid({"optimizer.type=AdamW"})->optimizer.weight_decay, 0.01);
    const sfit_optimizer decoupled = valid({"optimizer.decoupled_weight_decay=true"})->optimizer;
    EXPECT_EQ(decoupled.type, SFIT_ADAMW);
    EXPECT_EQ(decoupled.weight_decay, 0);
}

/* With these inputs and the arguments below, every membrane is exact in fp32. */
constexpr float currents[] = {1.0F, 0.75F, 2.5F, -0.5F, 0.0F, 1.5F, 0.25F};

std::vector<float> membranes(const Overrides &overrides) {
    const sfit_neuron neuron = valid(overrides)->layers[2].neuron;
    std::vector<float> trace;
    float u = neuron.initial;
    for (const float x : currents) {
        const float h = sfit_neuron_charge(&neuron, u, x);
        u = sfit_neuron_leak(&neuron, h, sfit_neuron_fire(&neuron, h));
        trace.push_back(h);
    }
    return trace;
}

/* tests/parity holds the comparison with the libraries themselves. These two follow their update
 * rules literally, for corners that it keeps away from, such as a membrane on the threshold. */
TEST(Neuron, LeakyFollowsSnnTorchsRule) {
    for (const std::string reset : {"subtract", "zero", "none"}) {
        for (const auto &[beta, threshold] : {std::pair{0.5F, 1.0F}, {1.5F, 1.0F}, {0.5F, -0.5F}}) {
            std::vector<float> expected;
            float mem = 0;
            for (const float x : currents) {
                const float fired = mem > threshold ? 1.0F : 0.0F;
                mem *= reset == "zero" ? 1 - fired : 1;
                mem =
                    std::min(beta, 1.0F) * mem + x - (reset == "subtract" ? fired * threshold : 0);
                expected.push_back(mem);
            }
            EXPECT_EQ(membranes({"layers.sn.type=leaky",
                                 ("layers.sn.beta=" + std::to_string(beta)).c_str(),
                                 ("layers.sn.threshold=" + std::to_string(threshold)).c_str(),
                                 ("layers.sn.reset_mechanism=" + reset).c_str()}),
                      expected)
                << reset << ' ' << beta << ' ' << threshold;
        }
    }
}

std::vector<float> spikingjelly_rule(float leak, float gain, bool soft, float v_reset) {
    std::vector<float> trace;
    float v = v_reset;
    for (const float x : currents) {
        const float h = v - leak * (v - v_reset) + gain * x;
        const float after_spike = soft ? h - 1 : v_reset;
        v = h >= 1 ? after_spike : h;
        trace.push_back(h);
    }
    return trace;
}

TEST(Neuron, IfAndLifFollowSpikingJellysRule) {
    const std::pair<const char *, float> resets[] = {{"layers.sn.v_reset=null", 0.0F},
                                                     {"layers.sn.v_reset=0", 0.0F},
                                                     {"layers.sn.v_reset=-0.5", -0.5F}};
    for (const auto &[reset, v_reset] : resets) {
        const bool soft = reset == resets[0].first;
        EXPECT_EQ(membranes({reset, "layers.sn.type=if"}), spikingjelly_rule(0, 1, soft, v_reset));
        EXPECT_EQ(membranes({reset}), spikingjelly_rule(0.5F, 0.5F, soft, v_reset));
        EXPECT_EQ(membranes({reset, "layers.sn.tau=4", "layers.sn.decay_input=false"}),
                  spikingjelly_rule(0.25F, 1, soft, v_reset));
    }
    EXPECT_EQ(valid({})->layers[2].neuron.reset_gradient, 1.0F);
    EXPECT_EQ(valid({"layers.sn.detach_reset=true"})->layers[2].neuron.reset_gradient, 0.0F);
}

TEST(Override, ReachesEveryLevelAndIsKeptInTheJson) {
    const auto model =
        valid({"timesteps=9", "optimizer.lr=1e-4", "loss.over_time=last", "input.shape=[1,6,6]",
               "layers.block.1.eps=0.25", "layers.2.surrogate.alpha=4", "layers.fc.name=fc=2"});
    for (const auto &each : {model, valid({}, model->json)}) {
        EXPECT_EQ(each->timesteps, 9);
        EXPECT_EQ(each->optimizer.lr, 1e-4);
        EXPECT_EQ(each->loss.over_time, SFIT_OVER_LAST);
        EXPECT_THAT(output(each, 0), ElementsAre(8, 6, 6));
        EXPECT_EQ(each->layers[1].norm.eps, 0.25);
        EXPECT_EQ(each->layers[2].neuron.alpha, 4.0F);
        EXPECT_STREQ(each->layers[7].name, "fc=2");
    }
}

TEST(Override, OfAWholeLayerKeepsItsName) {
    const auto model = valid({R"(layers.sn={"type":"if"})"});
    EXPECT_STREQ(model->layers[2].name, "sn");
    EXPECT_STREQ(model->layers[2].type, "if");
}

TEST(Override, WithAPatternReachesEveryLayerThatMatches) {
    const auto model = valid({"layers.block*.frozen=true", "layers.*.1.statistics=running",
                              "layers.s?.surrogate.alpha=4", "layers.[6-9].p=0.25",
                              "layers.fc.name=fc[0]", "layers.fc[0].out_features=3"});
    EXPECT_TRUE(model->layers[0].frozen && model->layers[1].frozen);
    EXPECT_FALSE(model->layers[7].frozen);
    EXPECT_TRUE(model->layers[1].norm.running);
    EXPECT_EQ(model->layers[2].neuron.alpha, 4.0F);
    EXPECT_EQ(model->layers[6].dropout.p, 0.25);
    EXPECT_THAT(output(model, 7), ElementsAre(3));
    EXPECT_THAT(parse(network, {"layers.conv*.frozen=true"}).error.message,
                HasSubstr("no layer's name matches"));
    EXPECT_THAT(parse(network, {"layers.block*.eps=0.1"}).error.message,
                HasSubstr("(conv2d \"block\"): unknown key \"eps\""));
}

struct Refusal {
    Overrides overrides;
    const char *message;
};

void expect_refusals(sfit_status status, const std::vector<Refusal> &cases) {
    for (const auto &[overrides, message] : cases) {
        const Parsed parsed = parse(network, overrides);
        EXPECT_EQ(parsed.status, status) << overrides[0];
        EXPECT_THAT(parsed.error.message, HasSubstr(message));
        EXPECT_EQ(parsed.model, nullptr);
    }
}

TEST(Errors, NameThePlaceAndTheFix) {
    expect_refusals(
        SFIT_INVALID,
        {
            {{"timestep=4"}, R"(unknown key "timestep"; did you mean "timesteps"?)"},
            {{"timesteps=2.5"}, R"("timesteps" must be a whole number from 1)"},
            {{"timesteps"}, "KEY=VALUE"},
            {{"timesteps.x=1"}, "set it as a whole"},
            {{"layers.blok.1.eps=1"}, R"(no layer "blok.1"; did you mean "block.1"?)"},
            {{"layers.8.bias=true"}, "the 8 layers count from 0"},
            {{"layers=[]"}, "1 to 4096 layers"},
            {{"layers=[3]"}, R"(layer 0 ("0"): must be an object)"},
            {{"layers=[{}]"}, R"(the key "type" is missing)"},
            {{"input.shape=[1,1,28,28]"}, R"(input: "shape" must be [channels, height, width])"},
            {{"input.shape=[3,65536,65536]"}, "too large"},
            {{"input.std=[1,2]"}, "a list of 3"},
            {{"input.std=0"}, "above 0"},
            {{"layers.0.type=conv"}, R"(unknown type "conv"; did you mean "conv2d"?)"},
            {{"layers.0.kernel=3"},
             R"(layer 0 (conv2d "block"): unknown key "kernel"; did you mean "kernel_size")"},
            {{"layers.0.stride=2"}, R"("padding" must be a number when there is a stride)"},
            {{"layers.0.padding=2000000000"}, "too large"},
            {{"layers.0.bias=1"}, "true or false, not 1"},
            {{"layers.0.in_channels=1"}, "must be 3 for an input of shape [3, 9, 7]"},
            {{"layers.0.name=input"}, "other than \"input\""},
            {{"layers.1.name=block"}, R"(layer 1: layer 0 is called "block" too)"},
            {{"layers.sn.tau=1"}, "above 1"},
            {{"layers.sn.v_threshold=1e39"}, "must be a number"},
            {{"layers.sn.type=leaky"}, R"(the key "beta" is missing)"},
            {{"layers.sn.surrogate.slope=1"}, R"(surrogate: unknown key "slope")"},
            {{R"(layers.3.inputs=["sn","input"])"}, R"([8, 9, 7] and "input" has [3, 9, 7])"},
            {{R"(layers.3.inputs=["sn","fc"])"}, "only those before it"},
            {{R"(layers.3.inputs=["sn","blck"])"}, R"(did you mean "block"?)"},
            {{"layers.3.inputs=sn"}, "a list of 2 to 16"},
            {{"layers.pool.inputs=[1,2]"}, "join layers with add"},
            {{"layers.pool.inputs=[2]"}, R"(layer 3 (add "3"): no layer reads its output)"},
            {{"layers.pool.kernel_size=8"}, "does not fit an input of shape [8, 9, 7]"},
            {{"layers.pool.padding=2"}, "at most half"},
            {{"layers.5.type=dropout"}, "gets [8, 3, 3]; add a flatten layer"},
            {{"layers.6.type=global_avg_pool"}, "but gets [72]"},
            {{"layers.6.p=1"}, "below 1"},
            {{"input.shape=[3,900,900]", "layers.fc.out_features=2e9"}, "weight is too large"},
            {{"layers.0.groups=2"}, "a divisor of both the 3 input and the 8 output channels"},
            {{"layers.0.kernel_size=2"}, "put a zero_pad2d layer first"},
            {{"layers.0.dilation=0"}, "dilation"},
            {{"layers.0.type=conv_transpose2d", "layers.0.padding=1", "layers.0.output_padding=1"},
             "less than the stride"},
            {{"layers.3.type=concat", R"(layers.3.inputs=["sn","input"])", "layers.0.padding=0"},
             R"(one height and width, but the first has [8, 7, 5] and "input" has [3, 9, 7])"},
            {{"layers.6.type=unflatten", "layers.6.shape=[8,3,4]"},
             "has 96 elements, but its input [72] has 72"},
            {{R"(layers.4={"type":"upsample","scale_factor":0.1})"}, "scale_factor"},
            {{R"(layers.4={"type":"zero_pad2d","padding":[1,2]})"}, "[left, right, top, bottom]"},
            {{"loss.type=mse", "loss.target=input"},
             R"(of shape [3, 9, 7], but the last layer, "fc", gives [5])"},
            {{"loss.type=mse", "loss.label_smoothing=0.1"}, "unless the type is cross_entropy"},
            {{"optimizer.accumulate=0"}, "from 1 to"},
            {{"schedule.type=step"}, R"(the key "step_size" is missing)"},
            {{"schedule.type=cosine", "schedule.warmup=3", "schedule.length=2"},
             "more than the warm-up"},
            {{"augment.shift=9"}, "from 0 to 8"},
            {{"augment.crop.scale=[0.9,0.5]"}, "[least, most]"},
            {{"loss.on=membrane"}, R"("fc" (linear), has none)"},
            {{"loss.over_time=avg"}, "last, mean, sum, max, each"},
            {{"optimizer.momentum=0.9"}, R"(optimizer: unknown key "momentum")"},
            {{"optimizer.betas=[0.9,1]"}, "below 1"},
            {{"optimizer.type=sgd", "optimizer.nesterov=true"}, "momentum"},
        });
}

TEST(Errors, WhatThisVersionCannotRunIsNeverAcceptedSilently) {
    const char *const unsupported = "not supported by this version";
    expect_refusals(SFIT_UNSUPPORTED, {
                                          {{"format=2", "new_key=1"}, "use a newer spikefit"},
                                          {{"layers.1.momentum=null"}, unsupported},
                                          {{"layers.1.affine=false"}, unsupported},
                                          {{"layers.0.padding_mode=reflect"}, unsupported},
                                          {{"layers.pool.ceil_mode=true"}, unsupported},
                                      });
    EXPECT_EQ(parse(network, {"layers.0.padding_mode=zeros", "layers.pool.dilation=1"}).status,
              SFIT_OK);
}

TEST(Files, SyntaxErrorsNameTheLine) {
    const std::pair<std::string, const char *> cases[] = {
        {"", "empty"},
        {"[]", "not a list"},
        {"{\n\"timesteps\": 4,\n}", "line 3"},
        {"{\"timesteps\": 4,\n\"timesteps\": 5}", "line 2, column 11: duplicate"},
        {"{\"caf\xE9\": 1}", "UTF-8"},
        {std::string("\xFF\xFE{\0\0", 5), "UTF-8"},
        {std::string(5 << 20, ' '), "at most 4 MiB"},
    };
    for (const auto &[text, message] : cases) {
        const Parsed parsed = parse(text);
        EXPECT_EQ(parsed.status, SFIT_INVALID);
        EXPECT_THAT(parsed.error.message, HasSubstr(message));
    }
    sfit_model *model = nullptr;
    sfit_error error{};
    EXPECT_EQ(sfit_model_load(SFIT_SOURCE_DIR "/tools", nullptr, &model, &error), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("/tools: cannot read the model file"));
}

TEST(Files, ReadTheSameHoweverTheyWereSaved) {
    std::string windows = "\xEF\xBB\xBF";
    std::string little_endian = "\xFF\xFE";
    std::string big_endian;
    for (const char c : std::string(network)) {
        windows += c == '\n' ? "\r\n" : std::string(1, c);
        little_endian += {c, '\0'};
        big_endian += {'\0', c};
    }
    const auto plain = valid({});
    for (const std::string &text : {windows, little_endian, big_endian}) {
        EXPECT_STREQ(valid({}, text)->json, plain->json);
    }
    const auto loose = valid({"layers.pool.type=MaxPool2d", "layers.0.out_channels=8.0"});
    EXPECT_STREQ(loose->layers[4].type, "max_pool2d");
    EXPECT_EQ(output(loose, 4), output(plain, 4));
}

TEST(Files, AnyValueAnywhereGivesAModelOrAMessage) {
    const std::vector<std::string> places = {"",          "input.",    "loss.",     "optimizer.",
                                             "layers.0.", "layers.1.", "layers.2.", "layers.3.",
                                             "layers.4.", "layers.7."};
    const std::vector<std::string> keys = {"type",   "name",    "inputs",       "shape",    "std",
                                           "stride", "padding", "kernel_size",  "layers",   "betas",
                                           "input",  "loss",    "out_features", "surrogate"};
    const std::vector<std::string> values = {"null",       "0",       "-1",   "2",
                                             "2147483647", "1e300",   "[]",   "{}",
                                             "[1,1]",      "[1,1,1]", "\"\"", "add"};
    std::seed_seq seed{1};
    std::mt19937 random(seed);
    const auto pick = [&](const auto &list) { return list[random() % list.size()]; };
    for (int i = 0; i < 3000; i++) {
        std::string change = pick(places);
        change += pick(keys) + "=";
        change += pick(values);
        const Parsed parsed = parse(network, {change.c_str()});
        ASSERT_EQ(parsed.status == SFIT_OK, parsed.model != nullptr) << change;
        ASSERT_EQ(parsed.status == SFIT_OK, parsed.error.message[0] == '\0') << change;
    }
}

} // namespace
