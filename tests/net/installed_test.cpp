// A small copy of each installed model learns: the same layers, with fewer channels and pixels.
#include <filesystem>
#include <regex>

#include "tests/net/choices.h"

namespace {

struct Copy {
    int divisor; // of every hidden layer's width
    std::vector<const char *> overrides;
};

// The names are the files', so a model that is added without a copy fails.
const std::map<std::string, Copy> &copies() {
    static const std::vector<const char *> video = {
        "input.shape=[2,64,48]", "layers.expand.out_features=512", "layers.grid.shape=[512,1,1]"};
    static const std::vector<const char *> small_image = {"input.shape=[3,32,32]",
                                                          "layers.head.out_features=4"};
    static const std::map<std::string, Copy> all = {
        {"dvs-vgg", {16, {"input.shape=[2,16,16]"}}},
        {"fashion", {4, {}}},
        {"fashion-recipe", {4, {}}},
        {"ms-resnet18", {8, {"input.shape=[3,32,32]", "layers.head.out_features=4"}}},
        {"pose", {8, {"input.shape=[1,32,32]"}}},
        {"qkformer-384", {16, small_image}},
        {"qkformer-768", {32, small_image}},
        {"sdt-384", {16, small_image}},
        {"sew-resnet34", {8, {"input.shape=[3,32,32]", "layers.fc.out_features=4"}}},
        {"spikformer-ti", {8, small_image}},
        {"unet", {8, {"input.shape=[3,16,16]"}}},
        {"vgg16", {16, {"input.shape=[3,32,32]"}}},
        {"vgg16-3b", {76, {"input.shape=[3,32,32]"}}},
        {"video-autoencoder", {8, video}},
        {"video-autoencoder-spiking", {8, video}},
    };
    return all;
}

// Widths of 32 and more are those of hidden layers.
std::string narrowed(const std::string &json, int divisor) {
    const std::regex width(
        R"x((?:"out_channels"|"out_features"|"groups"|"shape"|"start"|"stop")\s*:[\s\[]*(\d+))x");
    std::string result;
    size_t done = 0;
    for (std::sregex_iterator at(json.begin(), json.end(), width), end; at != end; ++at) {
        const int count = std::stoi(at->str(1));
        result += json.substr(done, at->position(1) - done);
        result += std::to_string(count >= 32 ? count / divisor : count);
        done = at->position(1) + at->length(1);
    }
    return result + json.substr(done);
}

// Two classes: the left or the right half of the frame is bright. A dense target marks that half.
class Halves {
  public:
    Halves(const sfit_target &target, std::mt19937 &random)
        : samples_(target, target.batch, random) {
        const sfit_frame input = target.model->input.frame;
        const sfit_frame output = sfit_export_frame(&target, 0);
        const auto count = static_cast<size_t>(target.batch);
        for (size_t at = 0; at < count; at++) {
            samples_.labels[at] = static_cast<int32_t>(at % 2);
        }
        samples_.lengths.clear();
        for (size_t at = 0; at < samples_.inputs.size(); at++) {
            const bool bright = is_bright(at / (samples_.inputs.size() / count), at, input.width);
            samples_.inputs[at] = (bright ? 0.85F : 0.1F) + 0.03F * samples_.inputs[at];
        }
        targets_.resize(output.flat ? 0 : count * sfit_frame_elements(output));
        for (size_t at = 0; at < targets_.size(); at++) {
            const bool odd_channel = at / output.width / output.height % output.channels % 2 != 0;
            targets_[at] =
                is_bright(at / (targets_.size() / count), at, output.width) == odd_channel ? 1 : 0;
        }
    }

    [[nodiscard]] sfit_batch batch() const {
        sfit_batch made = samples_.batch();
        made.labels = targets_.empty() ? made.labels : nullptr;
        made.targets = targets_.empty() ? nullptr : targets_.data();
        return made;
    }

  private:
    static bool is_bright(size_t sample, size_t element, size_t width) {
        return 2 * (element % width) / width == sample % 2;
    }

    choices::Samples samples_;
    parity::Floats targets_;
};

class SmallCopy : public testing::TestWithParam<std::string> {};

// Every batch is new, and the loss must fall well below that of the best constant answer.
TEST_P(SmallCopy, Learns) {
    Copy copy = copies().at(GetParam());
    copy.overrides.insert(copy.overrides.end(),
                          {R"(optimizer={"type":"adam","lr":0.005})", "loss.label_smoothing=0"});
    const parity::Model model =
        parity::parse(narrowed(choices::installed(GetParam(), copy.overrides)->json, copy.divisor));
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.timesteps = std::min<int64_t>(model->timesteps, 4);
    options.threads = 1;
    const parity::Plan plan = choices::searched_plan(model, options);
    const choices::Net net = choices::make_net(plan.get(), 1);

    const double spread = model->loss.targets_input ? 0.375 : 0.5;
    const double guessing = model->loss.type == SFIT_MSE ? spread * spread : std::log(2.0);
    std::seed_seq seed{1};
    std::mt19937 random(seed);
    double recent = guessing;
    for (int step = 0; step < 400 && !(recent < guessing / 2); step++) {
        const Halves halves(plan->target, random);
        const sfit_batch batch = halves.batch();
        sfit_result result = SFIT_INIT(sfit_result);
        sfit_error error{};
        ASSERT_EQ(sfit_net_train(net.get(), &batch, &result, &error), SFIT_OK) << error.message;
        recent += (result.loss - recent) / 8;
    }
    EXPECT_LT(recent, guessing / 2);
}

std::vector<std::string> installed_names() {
    std::vector<std::string> names;
    for (const auto &file : std::filesystem::directory_iterator(SFIT_SOURCE_DIR "/tools/models")) {
        if (file.path().extension() == ".json") {
            names.push_back(file.path().stem());
        }
    }
    return names;
}

sfit_plan_info on_h100(const std::string &name, sfit_precision precision, uint64_t budget) {
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.device = SFIT_DEVICE_CUDA;
    options.card = "h100";
    options.precision = precision;
    options.budget = budget;
    return choices::searched_plan(choices::installed(name), options)->info;
}

TEST(GpuPlan, OfTheVgg16MakesFewLaunchesAndExtraPassesWhenThereIsRoom) {
    const sfit_plan_info ample = on_h100("vgg16", SFIT_PRECISION_FP16, uint64_t{12} << 30U);
    EXPECT_LE(ample.launches, 400);
    EXPECT_LE(ample.extra_bytes, 4e9);
    const sfit_plan_info tight = on_h100("vgg16", SFIT_PRECISION_FP16, uint64_t{4} << 30U);
    EXPECT_TRUE(tight.fits);
    EXPECT_GT(tight.launches, 400);
    EXPECT_GT(tight.extra_bytes, 4e9);
    EXPECT_GT(tight.seconds, ample.seconds);
    EXPECT_EQ(tight.min_peak_bytes, ample.min_peak_bytes);
}

INSTANTIATE_TEST_SUITE_P(Installed, SmallCopy, testing::ValuesIn(installed_names()),
                         [](const auto &test) {
                             return std::regex_replace(test.param, std::regex("-"), "_");
                         });

} // namespace
