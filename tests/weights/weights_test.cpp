// sfit_net_load on PyTorch's own files, which make_fixtures.py writes, and on shards.
#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <sstream>

extern "C" {
#include "weights/weights.h"
}

namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::AllOf;
using testing::AnyOf;
using testing::HasSubstr;

std::string fixture(const std::string &name) {
    return SFIT_SOURCE_DIR "/tests/weights/fixtures/" + name;
}

std::string contents(const std::string &path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

std::string put(const std::string &bytes, const std::string &path = "file") {
    fs::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
}

// A file of the legacy format, with no storages, whose object is what `program` leaves.
std::string legacy(const std::string &program) {
    return "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N." + program + ".].";
}

std::string repeated(const std::string &text, size_t times) {
    std::string all;
    for (size_t i = 0; i < times; i++) {
        all += text;
    }
    return all;
}

class Files : public testing::Test {
  protected:
    void SetUp() override {
        ASSERT_NE(mkdtemp(folder.data()), nullptr);
        fs::current_path(folder);
        create(nullptr);
    }

    void TearDown() override {
        destroy();
        fs::current_path(home);
        fs::remove_all(folder);
    }

    void destroy() {
        sfit_net_destroy(net);
        sfit_plan_destroy(plan);
        sfit_model_destroy(model);
    }

    void create(const char *change, int64_t timesteps = 0) {
        destroy();
        const char *const overrides[] = {change, nullptr};
        auto hooks = SFIT_INIT(sfit_hooks);
        hooks.context = &warnings;
        hooks.log = [](void *text, sfit_log_level level, const char *line) {
            *static_cast<std::string *>(text) += level == SFIT_LOG_WARNING ? line + "\n"s : "";
        };
        const sfit_model_options source = {sizeof source, overrides, &hooks};
        auto options = SFIT_INIT(sfit_plan_options);
        options.threads = 1;
        options.timesteps = timesteps;
        ASSERT_TRUE(sfit_model_load(fixture("net.json").c_str(), &source, &model, &error) ==
                        SFIT_OK &&
                    sfit_plan_create(model, &options, &plan, &error) == SFIT_OK &&
                    sfit_net_create(plan, nullptr, &net, &error) == SFIT_OK)
            << error.message;
    }

    // The message, or "" on success.
    std::string load(const std::string &path, const char *key = nullptr, bool partial = false) {
        auto options = SFIT_INIT(sfit_load_options);
        options.key = key;
        options.partial = partial;
        const sfit_status status = sfit_net_load_with(net, path.c_str(), &options, &error);
        EXPECT_THAT(status, AnyOf(SFIT_OK, SFIT_INVALID)) << error.message;
        return status == SFIT_OK ? "" : error.message;
    }

    // Of all tensors, one after the other.
    std::vector<float> values() {
        std::vector<float> all;
        auto info = SFIT_INIT(sfit_tensor_info);
        for (size_t i = 0; sfit_model_tensor(model, i, &info); i++) {
            const size_t count = std::accumulate(info.shape.dims, info.shape.dims + info.shape.rank,
                                                 size_t{1}, std::multiplies<>());
            all.resize(all.size() + count);
            EXPECT_EQ(sfit_net_read(net, info.name, &all[all.size() - count], count, &error),
                      SFIT_OK);
        }
        return all;
    }

    std::vector<float> loaded(const std::string &path, const char *key = nullptr) {
        create(nullptr);
        EXPECT_EQ(load(path, key), "");
        return values();
    }

    fs::path home = fs::current_path();
    std::string folder = testing::TempDir() + "spikefit-weights-XXXXXX";
    std::string warnings;
    sfit_error error{};
    sfit_model *model = nullptr;
    sfit_plan *plan = nullptr;
    sfit_net *net = nullptr;
};

TEST_F(Files, EveryWayOfSavingGivesTheSameWeightsAndRunsNothing) {
    const std::vector<float> expected = loaded(fixture("expected.safetensors"));
    ASSERT_EQ(expected.back(), static_cast<float>(expected.size()) / 8);
    for (const char *name :
         {"plain.pth", "narrow.pth", "nested.pth", "legacy.pth", "protocol-5.pth", "module.pth",
          "lightning.ckpt", "shards", "shards/model.safetensors.index.json"}) {
        EXPECT_EQ(loaded(fixture(name)), expected) << name;
    }
    EXPECT_THAT(contents(fixture("nested.pth")), HasSubstr("the-pickle-was-run"));
    EXPECT_TRUE(fs::is_empty("."));
    EXPECT_EQ(warnings, "");
}

TEST_F(Files, TwoSetsOfWeightsNeedAKey) {
    const std::string two = fixture("two.pth");
    EXPECT_THAT(load(two),
                AllOf(HasSubstr(R"("model", "ema.module")"), HasSubstr("--weights-key")));
    EXPECT_THAT(load(two, "em"), HasSubstr(R"(it has some under "model", "ema.module")"));
    EXPECT_EQ(loaded(two, "model")[0], 0.125F);
    EXPECT_EQ(loaded(two, "ema")[0], -0.125F);
    EXPECT_EQ(loaded(two, "ema.module.")[0], -0.125F);
}

TEST_F(Files, AHeadOfAnotherShapeStartsAfreshWithoutItsClasses) {
    const char *const classes[] = {"a", "b", "c", "d", nullptr};
    const std::vector<float> saved = loaded(fixture("plain.pth"));
    ASSERT_EQ(sfit_net_save(net, "four", classes, &error), SFIT_OK);
    create("layers.fc.out_features=2");
    std::vector<float> expected = values();
    std::copy_n(saved.begin(), expected.size() - 2 * 7, expected.begin());
    EXPECT_THAT(load("four"), HasSubstr("partial loading starts those afresh"));
    EXPECT_EQ(load("four", nullptr, true), "");
    EXPECT_EQ(values(), expected);
    EXPECT_THAT(warnings, HasSubstr(R"("fc.weight" is [4, 6], not [2, 6], "fc.bias" is [4])"));
    EXPECT_EQ(sfit_net_classes(net), nullptr);
}

TEST_F(Files, WeightsCarryTheirModelAndItsTimesteps) {
    create("layers.body.1.eps=0.5", 7);
    ASSERT_EQ(sfit_net_save(net, "saved", nullptr, &error), SFIT_OK);
    EXPECT_EQ(load("saved"), "");
    EXPECT_EQ(warnings, "");
    loaded("saved");
    EXPECT_THAT(warnings, AllOf(HasSubstr("timesteps was 7, and is 2 now"),
                                HasSubstr("layers.body.1.eps was 0.5, and is the default now")));
    sfit_model *none = model;
    EXPECT_EQ(sfit_model_of_weights(fixture("plain.pth").c_str(), nullptr, &none, &error), SFIT_OK);
    EXPECT_EQ(none, nullptr);
}

TEST_F(Files, ShardsMustBeOneWholeSet) {
    const std::vector<float> expected = loaded(fixture("plain.pth"));
    fs::copy(fixture("shards"), "shards");
    fs::rename("shards/fc.safetensors", "fc");
    EXPECT_THAT(load("shards"), HasSubstr("shards/fc.safetensors"));
    fs::rename("fc", "shards/fc.safetensors");
    fs::remove("shards/model.safetensors.index.json");
    EXPECT_EQ(loaded("shards"), expected);
    fs::copy("shards/fc.safetensors", "shards/old.safetensors");
    EXPECT_THAT(load("shards"), HasSubstr("old.safetensors both hold"));
    EXPECT_THAT(load(fixture("net.json")), HasSubstr("weight_map"));
    EXPECT_THAT(load("."), HasSubstr("name the weights file itself"));
}

TEST_F(Files, DamageIsRefusedAndChangesNothing) {
    const std::vector<float> before = values();
    std::string bytes = contents(fixture("plain.pth"));
    const float last = 79.0F / 8;
    bytes[bytes.find({reinterpret_cast<const char *>(&last), sizeof last})] ^= 1;
    EXPECT_THAT(load(put(bytes)), HasSubstr(R"(checksum of "fc.bias")"));
    for (const char *name : {"plain.pth", "legacy.pth"}) {
        bytes = contents(fixture(name));
        EXPECT_THAT(load(put(bytes.substr(0, bytes.size() - 1))), HasSubstr("cut short"));
    }
    EXPECT_THAT(load(put("\x80\4}.")), HasSubstr("torch.save did not write"));
    EXPECT_EQ(values(), before);
}

TEST_F(Files, APicklesLimitsHold) {
    const std::pair<std::string, const char *> cases[] = {
        {"]q\0h\0a"s, "no tensors"},                               // a list in itself
        {"]" + repeated("\x85", 100000), "no tensors"},            // deep
        {"]" + repeated("q\0h\0\x86"s, 60), "nested objects"},     // 2^60 ways to one list
        {"Nr\xff\xff\xff\x7f", "more objects than can be listed"}, // a huge memo
        {"X\xff\xff\xff\xff", "cut short"},
        {"\x86", "damaged"},
    };
    for (const auto &[program, message] : cases) {
        EXPECT_THAT(load(put(legacy(program))), HasSubstr(message));
    }
}

TEST_F(Files, AnyChangedByteGivesWeightsOrAMessage) {
    const std::string sound = contents(fixture("legacy.pth")); // it has no checksums to stop at
    std::seed_seq seed{1};
    std::mt19937 random(seed);
    int refused = 0;
    for (int trial = 0; trial < 500; trial++) {
        std::string bytes = sound;
        bytes[random() % bytes.size()] = static_cast<char>(random());
        refused += load(put(bytes)).empty() ? 0 : 1;
    }
    EXPECT_THAT(refused, AllOf(testing::Gt(50), testing::Lt(450)));
}

// Element i of the storage is i, so a view's values are its elements' places.
TEST_F(Files, AnyStretchOfAnyViewIsReadInOrder) {
    std::vector<float> places(1U << 20U);
    std::iota(places.begin(), places.end(), 0.0F);
    put({reinterpret_cast<const char *>(places.data()), places.size() * sizeof(float)});
    sfit_file file;
    ASSERT_EQ(sfit_file_open("file", &file, &error), SFIT_OK);
    std::seed_seq seed{2};
    std::mt19937 random(seed);
    sfit_torch_storage storage{};
    for (int trial = 0; trial < 300; trial++) {
        sfit_weight view = {
            {"view", SFIT_DTYPE_F32, {1 + trial % 4, {}}, 1, 0}, &file, &storage, {}};
        sfit_stored_shape &shape = view.stored.shape;
        for (int32_t axis = 0; axis < shape.rank; axis++) {
            shape.dims[axis] = static_cast<int64_t>(1 + random() % 12);
            view.strides[axis] = static_cast<int64_t>(random() % (2U << (random() % 14)));
            view.stored.elements *= static_cast<uint64_t>(shape.dims[axis]);
        }
        const uint64_t first = random() % view.stored.elements;
        std::vector<float> expected(1 + random() % (view.stored.elements - first));
        for (size_t i = 0; i < expected.size(); i++) {
            auto rest = static_cast<int64_t>(first + i);
            for (int32_t axis = shape.rank - 1; axis >= 0; rest /= shape.dims[axis--]) {
                expected[i] += static_cast<float>(rest % shape.dims[axis] * view.strides[axis]);
            }
        }
        std::vector<float> read(expected.size());
        ASSERT_EQ(sfit_weight_read(&view, first, read.size(), read.data(), &error), SFIT_OK);
        ASSERT_EQ(read, expected) << trial;
    }
    sfit_file_close(&file);
}

} // namespace
