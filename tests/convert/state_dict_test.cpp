// sfit_net_load on what PyTorch users save, and what travels with the weights.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "spikefit.h"

namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

struct Stored {
    std::string dtype, shape, bytes;
};
using StateDict = std::map<std::string, Stored>;

template <typename T>
Stored stored(const char *dtype, const char *shape, std::vector<T> values) {
    return {
        dtype, shape, {reinterpret_cast<const char *>(values.data()), values.size() * sizeof(T)}};
}

Stored pair(float first, float second) {
    return stored<float>("F32", "[2]", {first, second});
}

Stored scalar(float value) {
    return stored<float>("F32", "[]", {value});
}

Stored integer(int64_t value) {
    return stored<int64_t>("I64", "[]", {value});
}

const char *const kLayers = R"(
    {"type": "linear", "name": "fc", "out_features": 2},
    {"type": "batch_norm", "name": "bn"},
    {"type": "leaky", "name": "lif", "beta": 0.9, "reset_mechanism": "zero"})";

// As snnTorch gives it for those layers.
StateDict whole() {
    return {{"fc.weight", stored<float>("F32", "[2,1]", {1, 2})},
            {"fc.bias", pair(3, 4)},
            {"bn.weight", pair(5, 6)},
            {"bn.bias", pair(7, 8)},
            {"bn.running_mean", pair(9, 10)},
            {"bn.running_var", pair(11, 12)},
            {"bn.num_batches_tracked", integer(40)},
            {"lif.beta", scalar(0.9F)},
            {"lif.threshold", scalar(1)},
            {"lif.graded_spikes_factor", scalar(1)},
            {"lif.reset_mechanism_val", integer(1)}};
}

StateDict with(const StateDict &changes) {
    StateDict tensors = changes;
    tensors.merge(whole());
    return tensors;
}

StateDict prefixed(const std::string &prefix, const StateDict &tensors) {
    StateDict result;
    for (const auto &[key, tensor] : tensors) {
        result[prefix + key] = tensor;
    }
    return result;
}

class Weights : public testing::Test {
  protected:
    void SetUp() override {
        create(kLayers);
    }

    void TearDown() override {
        destroy();
        std::filesystem::remove(path);
    }

    void destroy() {
        sfit_net_destroy(net);
        sfit_plan_destroy(plan);
        sfit_model_destroy(model);
        net = nullptr;
        plan = nullptr;
        model = nullptr;
    }

    void create(const std::string &layers) {
        destroy();
        const std::string json =
            R"({"timesteps": 2, "input": {"shape": [1]}, "layers": [)" + layers + "]}";
        auto options = SFIT_INIT(sfit_plan_options);
        options.threads = 1;
        ASSERT_TRUE(sfit_model_parse(json.data(), json.size(), nullptr, &model, &error) ==
                        SFIT_OK &&
                    sfit_plan_create(model, &options, &plan, &error) == SFIT_OK &&
                    sfit_net_create(plan, nullptr, &net, &error) == SFIT_OK)
            << error.message;
    }

    // The message, or "" on success.
    std::string load(bool partial = false) {
        const sfit_status status = sfit_net_load(net, path.c_str(), partial, &error);
        EXPECT_THAT(status, testing::AnyOf(SFIT_OK, SFIT_INVALID));
        return status == SFIT_OK ? "" : error.message;
    }

    std::string load(const StateDict &tensors, bool partial = false,
                     const std::string &metadata = "") {
        std::string header = R"({"__metadata__":{)" + metadata + "}";
        std::string data;
        for (const auto &[key, tensor] : tensors) {
            header += ",\"" + key + R"(":{"dtype":")" + tensor.dtype + R"(","shape":)";
            header += tensor.shape + R"(,"data_offsets":[)" + std::to_string(data.size());
            data += tensor.bytes;
            header += "," + std::to_string(data.size()) + "]}";
        }
        header += "}";
        std::ofstream(path, std::ios::binary)
            << stored<uint64_t>("", "", {header.size()}).bytes << header << data;
        return load(partial);
    }

    std::vector<float> read(const std::string &name, size_t count = 2) {
        std::vector<float> values(count);
        EXPECT_EQ(sfit_net_read(net, name.c_str(), values.data(), count, &error), SFIT_OK);
        return values;
    }

    const std::string path = testing::TempDir() + "state-dict-" + std::to_string(getpid());
    sfit_error error{};
    sfit_model *model = nullptr;
    sfit_plan *plan = nullptr;
    sfit_net *net = nullptr;
};

TEST_F(Weights, EveryFloatingTypeIsRead) {
    EXPECT_EQ(load(with({{"fc.bias", stored<uint16_t>("F16", "[2]", {0x3E00, 0xC000})},
                         {"bn.bias", stored<uint16_t>("BF16", "[2]", {0x3FC0, 0xC040})},
                         {"bn.weight", stored<double>("F64", "[2]", {0.1, -4})}})),
              "");
    EXPECT_THAT(read("fc.bias"), ElementsAre(1.5F, -2));
    EXPECT_THAT(read("bn.bias"), ElementsAre(1.5F, -3));
    EXPECT_THAT(read("bn.weight"), ElementsAre(0.1F, -4));
}

TEST_F(Weights, WrappersPrefixesAreTakenOff) {
    float mark = 0;
    for (const char *prefix : {"module.", "module.module.", "_orig_mod.", "_orig_mod.module."}) {
        mark++;
        EXPECT_EQ(load(prefixed(prefix, with({{"fc.bias", pair(mark, 0)}}))), "") << prefix;
        EXPECT_THAT(read("fc.bias"), ElementsAre(mark, 0));
    }
}

TEST_F(Weights, AModelsOwnModulePrefixStays) {
    create(R"({"type": "linear", "name": "module.fc", "out_features": 2, "bias": false})");
    EXPECT_EQ(load({{"module.fc.weight", whole()["fc.weight"]}}), "");
    EXPECT_EQ(load({{"module.module.fc.weight", whole()["fc.weight"]}}), "");
    EXPECT_THAT(read("module.fc.weight"), ElementsAre(1, 2));
}

TEST_F(Weights, EveryKindOfMismatchIsListedAndNothingChanges) {
    const std::vector<float> before = read("fc.bias");
    StateDict tensors =
        with({{"fc.weight", pair(1, 2)}, {"head.weight", scalar(1)}, {"lif.beta", scalar(0.5)}});
    tensors.erase("bn.bias");
    EXPECT_THAT(load(tensors),
                AllOf(HasSubstr(path), HasSubstr(R"(1 misshapen: "fc.weight" is [2], not [2, 1])"),
                      HasSubstr(R"(allows that): "bn.bias")"),
                      HasSubstr(R"(1 surplus: "head.weight")"),
                      HasSubstr(R"("lif.beta" has 0.5 where layer "lif" has 0.9)")));
    EXPECT_EQ(read("fc.bias"), before);
}

TEST_F(Weights, ALongListIsCountedAndLeavesRoomForTheOthers) {
    StateDict tensors = with({{"lif.threshold", scalar(2)}});
    for (int at = 0; at < 300; at++) {
        tensors["features." + std::to_string(at) + ".weight"] = scalar(0);
    }
    EXPECT_THAT(load(tensors),
                AllOf(HasSubstr("300 surplus"), HasSubstr("..."), HasSubstr("lif.threshold")));
}

TEST_F(Weights, PartialLoadingAllowsMissingKeysButNoOthers) {
    EXPECT_EQ(load({{"module.fc.bias", pair(3, 4)}}, true), "");
    EXPECT_THAT(read("fc.bias"), ElementsAre(3, 4));
    EXPECT_THAT(read("bn.weight"), ElementsAre(1, 1));
    EXPECT_THAT(load({{"other.bias", pair(3, 4)}}, true), HasSubstr("surplus"));
    EXPECT_THAT(load({{"lif.beta", scalar(0.5)}}, true), HasSubstr("at odds"));
}

TEST_F(Weights, ABufferThatContradictsItsNeuronIsRefused) {
    const StateDict wrong = {{"lif.beta", pair(0.9F, 0.8F)},
                             {"lif.alpha", scalar(0.5)},
                             {"lif.threshold", scalar(NAN)},
                             {"lif.graded_spikes_factor", scalar(2)},
                             {"lif.reset_mechanism_val", integer(0)}};
    for (const auto &[key, tensor] : wrong) {
        EXPECT_THAT(load(with({{key, tensor}})), AllOf(HasSubstr("1 at odds"), HasSubstr(key)));
    }
}

TEST_F(Weights, ABufferAgreesToWithinItsOwnRounding) {
    EXPECT_EQ(load(with({{"lif.beta", stored<uint16_t>("F16", "[]", {0x3B33})}})), "");
    EXPECT_EQ(load(with({{"lif.beta", stored<uint16_t>("BF16", "[]", {0x3F66})}})), "");
    EXPECT_EQ(load(with({{"lif.beta", pair(0.9F, 0.9F)}, {"lif.mem", pair(1, 2)}})), "");
    EXPECT_THAT(load(with({{"lif.beta", scalar(0.9001F)}})), HasSubstr("at odds"));
}

TEST_F(Weights, ALearnedSettingIsLoaded) {
    create(R"({"type": "leaky", "name": "lif", "beta": 0.9, "learn_beta": true},
              {"type": "plif", "name": "node"})");
    EXPECT_EQ(load({{"lif.beta", stored<float>("F32", "[1]", {0.25})}, {"node.w", scalar(2)}}), "");
    EXPECT_THAT(read("lif.beta", 1), ElementsAre(0.25));
    EXPECT_THAT(read("node.w", 1), ElementsAre(2));
    EXPECT_THAT(load({{"lif.beta", pair(1, 1)}}), HasSubstr("misshapen"));
    EXPECT_THAT(load({{"node.beta", scalar(0.5)}}, true), HasSubstr("surplus"));
}

TEST_F(Weights, UnnamedNeuronsArePairedInOrder) {
    create(R"({"type": "leaky", "beta": 0.25}, {"type": "leaky", "beta": 0.5},
              {"type": "linear", "out_features": 2})");
    EXPECT_EQ(load({{"lif2.beta", scalar(0.25)}, {"lif10.beta", scalar(0.5)}}, true), "");
    EXPECT_THAT(load({{"lif2.beta", scalar(0.5)}, {"lif10.beta", scalar(0.25)}}, true),
                HasSubstr("2 at odds"));
    EXPECT_THAT(load({{"lif.beta", scalar(0.5)}}, true), HasSubstr("1 at odds"));
}

TEST_F(Weights, AnyKeysLeftOutAreExactlyThoseNamed) {
    for (uint32_t seed = 0; seed < 50; seed++) {
        std::mt19937 random(seed);
        StateDict kept;
        std::map<std::string, bool> is_missed;
        for (const auto &[key, tensor] : whole()) {
            const bool keep = random() % 4 != 0;
            is_missed[key] = !keep && tensor.shape != "[]";
            if (keep) {
                kept[key] = tensor;
            }
        }
        const std::string message = load(prefixed(seed % 2 ? "module." : "", kept));
        for (const auto &[key, missed] : is_missed) {
            EXPECT_EQ(message.find('"' + key + '"') != std::string::npos, missed) << message;
        }
    }
}

TEST_F(Weights, TheTopIsChosenOverACopyBelowItByADot) {
    StateDict tensors = prefixed("ema.", with({{"fc.bias", pair(0, 0)}}));
    tensors.merge(whole());
    EXPECT_THAT(load(tensors), HasSubstr(R"(2 keys: ".", "ema")"));
    auto options = SFIT_INIT(sfit_load_options);
    options.key = ".";
    ASSERT_EQ(sfit_net_load_with(net, path.c_str(), &options, &error), SFIT_OK) << error.message;
    EXPECT_THAT(read("fc.bias"), ElementsAre(3, 4));
}

TEST_F(Weights, TheSplitTravelsWithThem) {
    sfit_net_set_split(net, {0.1, UINT64_MAX, {"of the data"}});
    ASSERT_EQ(sfit_net_save(net, path.c_str(), nullptr, &error), SFIT_OK);
    create(kLayers);
    EXPECT_EQ(load(), "");
    EXPECT_EQ(sfit_net_split(net).fraction, 0.1);
    EXPECT_EQ(sfit_net_split(net).seed, UINT64_MAX);
    EXPECT_STREQ(sfit_net_split(net).data.text, "of the data");
    EXPECT_EQ(load(whole()), "");
    EXPECT_EQ(sfit_net_split(net).fraction, 0);
}

TEST_F(Weights, AnImpossibleSplitIsNeitherSavedNorLoaded) {
    sfit_net_set_split(net, {1.5, 0, {}});
    EXPECT_EQ(sfit_net_save(net, path.c_str(), nullptr, &error), SFIT_INVALID);
    for (const char *text :
         {"0.1", R"({\"fraction\":1,\"seed\":\"1\"})", R"({\"fraction\":0.1,\"seed\":\"-1\"})",
          R"({\"fraction\":0.1,\"seed\":\"18446744073709551616\"})"}) {
        EXPECT_THAT(load(whole(), false, std::string(R"("split":")") + text + '"'),
                    HasSubstr("\"split\" metadata"));
    }
}

} // namespace
