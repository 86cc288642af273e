// What comes with a sample's inputs, the split, and augmentation. The answers for crops come from
// tools/peers/frame_fixtures.py.
#include "tests/data/support.h"

#include <cmath>
#include <map>
#include <set>

extern "C" {
#include "data/transforms/augment.h"
}

namespace data_test {
namespace {

using testing::FloatNear;
using testing::Pointwise;

using Arrays = Dataset;

TEST_F(Arrays, HaveTargetsForEachSampleOrEachStep) {
    use_model("[1]", "sequence", {mse_at_each_step});
    const Tensor given = inputs({3, {2, 2, 1}}, 1);
    ASSERT_OK(read(put_tensors("data", {given, targets({2, {2, 4}})})));
    EXPECT_TRUE(info().has_targets && !info().labelled);
    EXPECT_THAT(samples.at(1).targets, ElementsAre(4, 5, 6, 7));
    ASSERT_OK(
        read(put_tensors("data", {given, targets({3, {2, 2, 4}}), column("lengths", {2, 1})})));
    EXPECT_THAT(samples.at(0).targets, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 0));
    EXPECT_THAT(samples.at(1).targets, ElementsAre(8, 9, 10, 11, 0, 0, 0, 0, 0, 0, 0, 0));

    use_model("[1]", "direct", {mse_at_each_step, "layers.1.out_features=1"});
    ASSERT_OK(read(put_tensors("data", {inputs({2, {2, 1}}), targets({2, {2, 3}})})));
    EXPECT_THAT(samples.at(1).targets, ElementsAre(3, 4, 5));
}

TEST_F(Arrays, AreRefusedWithTheShapesIfTargetsOrLengthsDoNotFit) {
    use_model("[5]", "sequence", {mse_at_the_end});
    const Tensor good = inputs({3, {2, 3, 5}});
    const std::pair<std::vector<Tensor>, const char *> cases[] = {
        {{good, targets({2, {2, 5}})}, "shape [2, 5], but the model needs [2, 4]"},
        {{good, column("targets", {0, 1})}, "give classes as \"labels\""},
        {{good, targets({3, {2, 3, 4}})}, "a target for every step"},
        {{good, targets({2, {2, 4}}), column("labels", {0, 1})}, "has both"},
        {{good, column("lengths", {3, 0})}, "whole numbers from 1 to 3"},
        {{good, column("lengths", {4, 1})}, "whole numbers from 1 to 3"},
        {{inputs({3, {2, 5, 5}}), column("lengths", {4, 1})}, "has 4 timesteps and the model 3"},
    };
    for (const auto &[tensors, text] : cases) {
        EXPECT_FAILS(open(put_tensors("data", tensors)), SFIT_INVALID, text);
    }
}

TEST_F(Arrays, ArePaddedWithZerosOrCroppedToTheModelsSteps) {
    use_model("[1]", "sequence");
    put_tensors("a", {inputs({3, {2, 5, 1}}, 1), column("lengths", {3, 2})});
    put_tensors("b", {inputs({3, {2, 1, 1}}, 20)});
    options.batch = 1; // so that every row is one that a longer sample has used
    ASSERT_OK(read(root));
    EXPECT_THAT(samples.at(0).values, ElementsAre(1, 2, 3));
    EXPECT_THAT(samples.at(1).values, ElementsAre(6, 7, 0));
    EXPECT_THAT(samples.at(3).values, ElementsAre(21, 0, 0));
    EXPECT_THAT((std::vector{samples[0].length, samples[1].length, samples[3].length}),
                ElementsAre(-1, 2, 1));
    put_tensors("a", {inputs({3, {2, 5, 1}}, 1)});
    EXPECT_FAILS(open(root), SFIT_INVALID, "--crop-time");
    crop_time = true;
    ASSERT_OK(read(root));
    EXPECT_THAT(samples.at(1).values, ElementsAre(6, 7, 8));
}

TEST_F(Arrays, WithTimeFirstAreRefusedWithBothShapes) {
    use_model("[5]", "sequence");
    for (const std::vector<Tensor> &tensors :
         std::vector<std::vector<Tensor>>{{inputs({3, {3, 2, 5}}), column("labels", {0, 1})},
                                          {inputs({3, {3, 2, 5}}), targets({2, {2, 4}})},
                                          {inputs({3, {3, 2, 5}})}}) {
        EXPECT_FAILS(open(put_tensors("data", tensors)), SFIT_INVALID, "look swapped");
        EXPECT_THAT(error.message, testing::AllOf(HasSubstr("[3, 2, 5]"), HasSubstr("[2, 3, 5]")));
    }
    ASSERT_OK(open(put_tensors("data", {inputs({3, {3, 2, 5}}), column("labels", {0, 1, 2})})));
    ASSERT_OK(open(put_tensors("data", {inputs({3, {3, 3, 5}})})));
}

TEST_F(Arrays, NeedNoLabelsIfTheTargetIsTheInput) {
    use_model("[1, 2, 2]", "direct", {same_shape, mse_of_input});
    ASSERT_OK(read(put_tensors("data", {inputs({4, {1, 1, 2, 2}}), column("labels", {9})})));
    EXPECT_EQ(summary(), "data[0]");
    put_images({"images/a/1", "images/b/2"});
    ASSERT_OK(read(root + "images"));
    EXPECT_EQ(summary(), "images/a/1 images/b/2");
    use_model("[1, 2, 2]", "direct", {same_shape, mse_at_the_end});
    EXPECT_FAILS(open(root + "images"), SFIT_INVALID, "class labels, which need a flat output");
}

TEST_F(Arrays, ForRateEncodingAreOneFrameAndKnowTheirPosition) {
    use_model("[1, 1, 1]", "rate");
    put("train-images-idx3-ubyte", idx({5, 1, 1}, "\x33\x66\x99\xCC\xFF"));
    options.batch = 2;
    pass.position = 1;
    ASSERT_OK(read(root, true));
    EXPECT_THAT(samples.at(0).values, ElementsAre(0.4F));
    EXPECT_THAT(positions, ElementsAre(1, 3));
}

class Split : public Dataset {
  public:
    // The names in the validation part, after a check that the parts make up the whole.
    std::set<std::string> held_out(sfit_split split, bool ignore_labels = false) {
        EXPECT_EQ(open(root, ignore_labels), SFIT_OK) << error.message;
        const int64_t total = info().train_samples;
        EXPECT_EQ(sfit_dataset_split(dataset.get(), split, &error), SFIT_OK) << error.message;
        std::set<std::string> all;
        std::set<std::string> held;
        for (int64_t index = 0; index < total; index++) {
            sfit_sample_name name;
            EXPECT_TRUE(sfit_dataset_sample(dataset.get(), index, &name));
            all.insert(name.text + root.size());
            if (index >= info().train_samples) {
                held.insert(name.text + root.size());
            }
        }
        EXPECT_EQ(static_cast<int64_t>(all.size()), total);
        return held;
    }
};

TEST_F(Split, TakesAShareOfEachClassAndLeavesNoneEmpty) {
    std::vector<int64_t> labels(53, 0);
    for (size_t i = 0; i < 50; i += 5) {
        labels[i] = 1;
    }
    labels[50] = labels[51] = 2;
    labels[52] = 3;
    use_model("[1]");
    put_tensors("data", {inputs({2, {53, 1}}), column("labels", labels)});
    const auto held = held_out({0.2, 7, {}});
    pass.part = SFIT_PART_VALIDATION;
    ASSERT_OK(read());
    std::vector<int> counts(4);
    for (const Sample &sample : samples) {
        const auto row = static_cast<size_t>(sample.values.at(0));
        EXPECT_EQ(sample.name, "data[" + std::to_string(row) + "]");
        EXPECT_EQ(sample.label, labels.at(row));
        counts.at(sample.label)++;
    }
    EXPECT_THAT(counts, ElementsAre(8, 2, 1, 0));
    EXPECT_EQ(held_out({0.2, 7, {}}, true), held);
    EXPECT_NE(held_out({0.2, 8, {}}), held);
    EXPECT_EQ(held_out({0.99, 7, {}}).size(), 39U + 9 + 1);
}

TEST_F(Split, IsTheSameForPredictionWhichAlsoReadsLooseFiles) {
    put_images({"a/1", "a/2", "a/3", "a/4", "b/1", "b/2", "b/3", "b/4", "loose"});
    for (uint64_t seed = 0; seed < 4; seed++) {
        EXPECT_EQ(held_out({0.5, seed, {}}, true), held_out({0.5, seed, {}}));
    }
}

TEST_F(Split, FavoursNoSample) {
    use_model("[1]");
    put_tensors("data", {inputs({2, {8, 1}})});
    std::map<std::string, int> times;
    for (uint64_t seed = 0; seed < 400; seed++) {
        for (const std::string &name : held_out({0.25, seed, {}})) {
            times[name]++;
        }
    }
    EXPECT_EQ(times.size(), 8U);
    for (const auto &[name, count] : times) {
        EXPECT_NEAR(count, 100, 4 * std::sqrt(400 * 0.25 * 0.75)) << name;
    }
}

TEST_F(Split, IsRefusedWhereItCannotBeMade) {
    put_images({"train/a/1", "train/b/1", "val/a/1"});
    ASSERT_OK(open(root));
    EXPECT_FAILS(sfit_dataset_split(dataset.get(), {0.1, 0, {}}, &error), SFIT_INVALID, "already");
    ASSERT_OK(open(root + "train"));
    EXPECT_FAILS(sfit_dataset_split(dataset.get(), {0.1, 0, {}}, &error), SFIT_INVALID,
                 "too small");
    for (const double fraction : {-0.1, 1.0, std::nan("")}) {
        EXPECT_FAILS(sfit_dataset_split(dataset.get(), {fraction, 0, {}}, &error), SFIT_INVALID,
                     "from 0 to below 1");
    }
}

class Augmentation : public Dataset {
  public:
    void SetUp() override {
        Dataset::SetUp();
        pass.augment = true;
    }

    const char *const everything = R"(augment={"crop": true, "flip": true, "shift": 2})";
    Owned<sfit_safetensors> answers = open_tensors(fixture("crops.safetensors"));
};

// Kolmogorov and Smirnov's test for two samples of 50,000, at one false alarm in 10,000.
TEST_F(Augmentation, DrawsBoxesAsTorchvisionDoes) {
    const sfit_augmentation usual{{0.08, 1}, {3.0 / 4, 4.0 / 3}, 0, 0};
    const int draws = 50000;
    for (const auto &[height, width] : {std::pair{28, 28}, std::pair{13, 60}}) {
        const char *const names[] = {"top", "left", "height", "width"};
        int counts[4][61] = {};
        for (int64_t index = 0; index < draws; index++) {
            const sfit_variation variation{&usual, 1, index};
            const sfit_box box = sfit_draw_box(&variation, width, height);
            ASSERT_TRUE(box.down.first + box.down.size <= height &&
                        box.across.first + box.across.size <= width);
            counts[0][box.down.first]++;
            counts[1][box.across.first]++;
            counts[2][box.down.size]++;
            counts[3][box.across.size]++;
        }
        for (size_t i = 0; i < 4; i++) {
            const std::string key =
                names[i] + (" in " + std::to_string(height) + "x" + std::to_string(width));
            const std::vector<float> shares = values_of(answers, key);
            double gap = 0;
            for (size_t value = 0; value < 61; value++) {
                gap += 1.0 * counts[i][value] / draws - shares.at(value);
                EXPECT_LT(std::abs(gap), 2.23 * std::sqrt(2.0 / draws)) << key;
            }
        }
    }
}

TEST_F(Augmentation, ResizesABoxAsTorchvisionDoes) {
    std::vector<float> values = values_of(answers, "planes");
    std::vector<uint8_t> memory(sfit_crop_workspace({2, 9, 11, false, false}));
    sfit_workspace workspace{memory.data(), memory.size(), 0, false};
    ASSERT_OK(sfit_crop_planes({values.data(), 2, 9, 11}, {{3, 7}, {2, 5}}, &workspace, &error));
    EXPECT_THAT(values, Pointwise(FloatNear(1e-5), values_of(answers, "box 2 3 5 7")));

    use_model("[3, 8, 8]", "direct", {R"(augment={"crop": {"scale": [1, 1], "ratio": [1, 1]}})"});
    ASSERT_OK(read(fixture("images/rgb.png")));
    for (float &value : samples.at(0).values) {
        value *= 255;
    }
    EXPECT_THAT(samples[0].values, Pointwise(FloatNear(1.001), values_of(answers, "rgb.png")));
}

TEST_F(Augmentation, FlipsAndShiftsEveryWayAlikeAndBringsInBlack) {
    use_model(R"([1, 3, 3], "mean": [1], "std": [0.5])", "direct",
              {R"(augment={"flip": true, "shift": 1})"});
    const std::string picture = "\1\2\3\4\5\6\7\10\11";
    std::string pictures;
    for (int copy = 0; copy < 900; copy++) {
        pictures += picture;
    }
    put("train-images-idx3-ubyte", idx({900, 3, 3}, pictures));
    ASSERT_OK(read(root, true));
    std::map<std::vector<float>, int> times;
    for (const Sample &sample : samples) {
        times[sample.values]++;
    }
    EXPECT_EQ(times.size(), 18U);
    for (int way = 0; way < 18; way++) {
        std::vector<float> moved;
        for (int at = 0; at < 9; at++) {
            const int y = at / 3 + way / 3 % 3 - 1;
            const int x = at % 3 + way % 3 - 1;
            const bool is_inside = x >= 0 && x < 3 && y >= 0 && y < 3;
            const int level = is_inside ? picture[3 * y + (way < 9 ? x : 2 - x)] : 0;
            moved.push_back((static_cast<float>(level) / 255 - 1) / 0.5F);
        }
        EXPECT_NEAR(times[moved], 50, 4 * std::sqrt(50)) << way;
    }
}

TEST_F(Augmentation, DependsOnTheSeedTheEpochAndTheSampleAlone) {
    use_model("[3, 8, 8]", "direct", {everything});
    ASSERT_OK(read(fixture("images")));
    const auto first = samples;
    options.batch = 5;
    options.threads = 3;
    pass.shuffle = true;
    pass.position = 7;
    ASSERT_OK(read(fixture("images")));
    EXPECT_EQ(samples.size(), first.size() - 7);
    const auto unchanged = [&] {
        return std::count_if(samples.begin(), samples.end(),
                             [&](const Sample &sample) { return sample == first[sample.index]; });
    };
    EXPECT_EQ(unchanged(), 26);
    pass.epoch = 1;
    ASSERT_OK(read());
    EXPECT_LE(unchanged(), 1); // the picture of one pixel
    pass.epoch = 0;
    options.seed = 1;
    ASSERT_OK(read(fixture("images")));
    EXPECT_LE(unchanged(), 1);

    pass.augment = false;
    ASSERT_OK(read());
    const auto plain = samples;
    use_model("[3, 8, 8]");
    ASSERT_OK(read(fixture("images")));
    EXPECT_TRUE(samples == plain);
}

TEST_F(Augmentation, TreatsAnArrayAsItWouldTheSameImage) {
    std::string pixels(20 * 42, 0);
    std::iota(pixels.begin(), pixels.end(), 0);
    put("idx/train-images-idx3-ubyte", idx({20, 6, 7}, pixels));
    use_model(R"([1, 6, 7], "scale": 0.00392156862745098)", "direct", {everything});
    ASSERT_OK(read(root + "idx", true));
    const auto images = samples;
    ASSERT_OK(read(put("clip.npy", npy("(20, 1, 6, 7)", pixels))));
    for (size_t i = 0; i < 20; i++) {
        EXPECT_THAT(samples.at(i).values, Pointwise(FloatNear(1e-6), images.at(i).values));
    }
}

TEST_F(Augmentation, MovesEveryStepAndItsMapOfTargetsTogether) {
    std::string frames;
    for (int copy = 0; copy < 10 * 3; copy++) {
        frames += inputs({1, {42}}, 1).bytes;
    }
    const sfit_stored_shape shape{5, {10, 3, 1, 6, 7}};
    const Tensor given{"inputs", SFIT_DTYPE_F32, shape, frames};
    use_model("[1, 6, 7]", "sequence", {same_shape, mse_at_each_step, everything});
    ASSERT_OK(read(put_tensors("data", {given, {"targets", SFIT_DTYPE_F32, shape, frames}})));
    for (const Sample &sample : samples) {
        EXPECT_EQ(sample.targets, sample.values);
        EXPECT_TRUE(
            std::equal(sample.values.begin() + 42, sample.values.end(), sample.values.begin()));
    }
    EXPECT_NE(samples.at(0).values, samples.at(1).values);

    use_model("[1, 6, 7]", "sequence",
              {R"(layers=[{"type": "conv2d", "out_channels": 1, "kernel_size": 5}])",
               mse_at_the_end, everything});
    EXPECT_FAILS(read(put_tensors("data", {given, targets({4, {10, 1, 2, 3}})})), SFIT_INVALID,
                 "targets of 2x3 cannot be cropped, flipped or shifted along with inputs of 6x7");
}

} // namespace
} // namespace data_test
