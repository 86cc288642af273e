// What is said of a valid model: its idle settings, and how it differs from another.
#include <gmock/gmock.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "spikefit.h"
#include "tests/overrides.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;
using Overrides = std::vector<const char *>;
using Lines = std::vector<std::string>;

std::shared_ptr<sfit_model> model_with(Overrides overrides) {
    const std::string text = R"({"timesteps": 4, "input": {"shape": [3, 4, 4], "mean": 0.5},
      "layers": [{"type": "conv2d", "name": "conv", "out_channels": 2, "kernel_size": 1},
                 {"type": "batch_norm", "name": "bn"}, {"type": "lif", "name": "sn"},
                 {"type": "flatten"}, {"type": "dropout"},
                 {"type": "linear", "name": "fc", "out_features": 5},
                 {"type": "leaky", "name": "out", "beta": 0.5}]})";
    sfit_model *model = nullptr;
    sfit_error error{};
    overrides.push_back(nullptr);
    if (sfit_model_parse(text.data(), text.size(), OverrideOptions(overrides.data()).get(), &model,
                         &error) != SFIT_OK) {
        throw std::runtime_error(error.message);
    }
    return {model, sfit_model_destroy};
}

void keep(void *lines, sfit_log_level /*level*/, const char *line) {
    static_cast<Lines *>(lines)->emplace_back(line);
}

Lines audit(const sfit_model *model, int64_t timesteps = 0) {
    Lines lines;
    EXPECT_EQ(sfit_model_audit(model, timesteps, keep, &lines, nullptr), SFIT_OK);
    return lines;
}

Lines differences(const Overrides &now, int64_t timesteps = 0) {
    Lines lines;
    EXPECT_EQ(sfit_model_compare(model_with({}).get(), model_with(now).get(), timesteps, keep,
                                 &lines, nullptr),
              SFIT_OK);
    return lines;
}

// The first override is the idle one. Without the others it has an effect, and passes.
TEST(Audit, AnIdleSettingIsNamedByItsKey) {
    const std::vector<Overrides> cases = {
        {"truncate=3", "timesteps=3"},
        {"truncate=3", R"(layers.sn={"type":"relu"})", R"(layers.out={"type":"relu"})"},
        {R"(outputs=["out"])"},
        {"loss.over_time=last", "timesteps=1"},
        {"loss.type=cross_entropy", "layers.fc.out_features=1"},
        {"optimizer.dampening=0.5", "optimizer.type=sgd"},
        {"optimizer.fused=true"},
        {R"(optimizer.groups=[{"params":"bn"},{"params":"fc","lr":1}])", "layers.fc.frozen=true"},
        {"schedule.unit=step"},
        {"augment.flip=true", "input.shape=[3,4,1]"},
        {"layers.sn.frozen=true"},
        {"layers.conv.dilation=2"},
        {"layers.bn.momentum=0.5", "layers.bn.statistics=running"},
        {"layers.4.mask=per_sequence", "layers.4.p=0"},
        {"layers.out.beta=9"},
        {"layers.out.learn_beta=true", "layers.out.frozen=true"},
        {"layers.out.reset_delay=false", "layers.out.reset_mechanism=none"},
        {"layers.out.threshold=2", "layers.out.reset_mechanism=none", "loss.on=membrane"},
        {R"(layers.sn.surrogate={"alpha":4})", "layers.conv.frozen=true", "layers.bn.frozen=true",
         "layers.bn.statistics=per_step"},
    };
    for (const Overrides &overrides : cases) {
        const std::string first = overrides[0];
        const std::string key = first.substr(0, first.find('='));
        EXPECT_THAT(audit(model_with(overrides).get()), ElementsAre(StartsWith(key + " ")));
        if (overrides.size() > 1 && key != "optimizer.dampening") {
            EXPECT_THAT(audit(model_with({overrides[0]}).get()), IsEmpty());
        }
    }
    EXPECT_THAT(audit(model_with({"truncate=3"}).get(), 2), ElementsAre(StartsWith("truncate ")));
    EXPECT_THAT(audit(model_with({"layers.3.frozen=true", "layers.4.frozen=true"}).get()),
                ElementsAre(HasSubstr("in 1 more")));
}

TEST(Audit, DefaultsAndInstalledModelsPass) {
    EXPECT_THAT(audit(model_with({"layers.conv.dilation=[1,1.0]", "layers.sn.frozen=false",
                                  "optimizer.foreach=null", "truncate=null"})
                          .get()),
                IsEmpty());
    for (const auto &file : std::filesystem::directory_iterator(SFIT_SOURCE_DIR "/tools/models")) {
        sfit_model *model = nullptr;
        if (file.path().extension() == ".json") {
            ASSERT_EQ(sfit_model_load(file.path().c_str(), nullptr, &model, nullptr), SFIT_OK);
            EXPECT_THAT(audit(model), IsEmpty()) << file.path();
        }
        sfit_model_destroy(model);
    }
}

TEST(Compare, EachDifferenceIsNamedByItsKey) {
    EXPECT_THAT(differences({"input.mean=0.25", "layers.sn.v_reset=null", "layers.out.beta=0.75",
                             "loss.over_time=last"},
                            9),
                ElementsAre("timesteps was 4, and is 9 now", "input.mean was 0.5, and is 0.25 now",
                            "layers.sn.v_reset was the default, and is null now",
                            "layers.out.beta was 0.5, and is 0.75 now",
                            StartsWith("loss.over_time ")));
    EXPECT_THAT(differences({R"(layers.sn={"type":"if"})"}),
                ElementsAre(R"(layers.sn.type was "lif", and is "if" now)"));
    EXPECT_THAT(
        differences({R"(layers=[{"type":"flatten"}])"}),
        ElementsAre(StartsWith("the number of layers was 7"), StartsWith("layers.0.type ")));
}

TEST(Compare, SpellingAndTheRecipeAreNoDifference) {
    EXPECT_THAT(
        differences({"layers.conv.kernel_size=[1,1.0]", "layers.sn.type=LIF", "layers.sn.tau=2",
                     "layers.out.threshold=1", "input.mean=[0.5,0.5,0.5]", "input.std=1",
                     "loss.type=CrossEntropy", "layers.conv.frozen=true",
                     "layers.sn.surrogate.type=sigmoid", "optimizer.lr=1", "truncate=2"}),
        IsEmpty());
    EXPECT_THAT(differences({"layers.bn.frozen=true", "layers.bn.statistics=running"}), IsEmpty());
    EXPECT_THAT(differences({"layers.bn.statistics=all_steps"}),
                ElementsAre(StartsWith("layers.bn.statistics ")));
    EXPECT_THAT(differences({"input.encoding=sequence", "input.dtype=bits"}),
                ElementsAre(StartsWith("input.encoding ")));
}

TEST(Compare, OverridesMayBeTypedAsInPython) {
    EXPECT_THAT(differences({"layers.sn.v_reset=None", "layers.sn.detach_reset = True",
                             "layers.out.threshold=-.5", "layers.out.reset_mechanism=None"}),
                ElementsAre(HasSubstr("is null now"), HasSubstr("is true now"),
                            HasSubstr("is -0.5 now"), HasSubstr(R"(is "None" now)")));
}

} // namespace
