// Masks: as arrays, as images in every form, and in the folders that data sets keep them in.
#include "tests/data/support.h"

#include <cmath>

namespace data_test {
namespace {

const char *const three_classes =
    R"(layers=[{"type": "conv2d", "out_channels": 3, "kernel_size": 1}])";
const char *const two_classes =
    R"(layers=[{"type": "conv2d", "out_channels": 2, "kernel_size": 1}])";
const char *const ignoring_255 = "loss.ignore_index=255";

class Masks : public Dataset {
  public:
    // A data set of the picture with one of the masks.
    sfit_status read_with(const std::string &mask) {
        fs::remove_all(root + "set");
        put("set/images/a.png", contents(fixture("masks/picture.png")));
        put("set/masks/a" + fs::path(mask).extension().string(),
            contents(fixture("masks/" + mask)));
        return read(root + "set");
    }

    void put_pairs(const Strings &images, const Strings &masks) {
        fs::remove_all(root + "set");
        for (const std::string &name : images) {
            put("set/" + name, contents(fixture("masks/picture.png")));
        }
        for (const std::string &name : masks) {
            put("set/" + name, contents(fixture("masks/three/grey.png")));
        }
    }

    void expect_every_form(const std::string &folder, const std::vector<const char *> &overrides) {
        const std::pair<const char *, const char *> sizes[] = {
            {"[3, 13, 19]", "/13"}, {"[3, 8, 8]", "/8"}, {"[1, 16, 16]", "/16"}};
        int forms = 0;
        for (const auto &[shape, key] : sizes) {
            use_model(shape, "direct", overrides);
            for (const auto &file : fs::directory_iterator(fixture("masks/" + folder))) {
                SCOPED_TRACE(file.path().filename().string() + " as " + shape);
                ASSERT_OK(read_with(folder + "/" + file.path().filename().string()));
                ASSERT_EQ(samples.size(), 1U) << skips.back();
                EXPECT_EQ(samples[0].targets, values_of(expected, folder + key));
                forms++;
            }
        }
        EXPECT_GE(forms, 30);
    }

    Owned<sfit_safetensors> expected = open_tensors(fixture("masks/expected.safetensors"));
};

TEST_F(Masks, EveryFormOfFileGivesTorchvisionsMask) {
    expect_every_form("three", {three_classes, ignoring_255});
    expect_every_form("two", {two_classes});
}

TEST_F(Masks, ListedValuesAndColoursBecomeClasses) {
    const char *colours = R"(loss.mask_values=["#000000", [128, 0, 0], "#008000"])";
    const std::pair<const char *, const char *> cases[] = {
        {"listed/colours.png", colours},
        {"listed/colours.gif", colours},
        {"three/palette.png", colours},
        {"listed/thousands.png", "loss.mask_values=[1000, 2000, 3000]"}};
    for (const auto &[file, values] : cases) {
        use_model("[3, 13, 19]", "direct", {three_classes, ignoring_255, values});
        ASSERT_OK(read_with(file));
        EXPECT_EQ(samples.at(0).targets, values_of(expected, "three/13")) << file;
    }
    use_model("[3, 13, 19]", "direct", {three_classes, colours});
    EXPECT_FAILS(read_with("listed/colours.png"), SFIT_INVALID, "#e0e0c0, which is not among");
}

TEST_F(Masks, WhatCouldBeMisreadIsRefusedWithItsFix) {
    use_model("[3, 13, 19]", "direct", {three_classes});
    EXPECT_FAILS(read_with("three/palette.png"), SFIT_INVALID, "--set loss.ignore_index=255");
    EXPECT_THAT(error.message, HasSubstr("set/masks/a.png has the value 255"));
    EXPECT_FAILS(read_with("listed/colours.png"), SFIT_INVALID, "loss.mask_values");
    EXPECT_FAILS(read_with("two/white.jpg"), SFIT_INVALID, "is a JPEG");

    use_model("[1, 1, 3]", "direct", {two_classes});
    put("mixed/images/a.pgm", "P2 3 1 255 1 2 3");
    put("mixed/masks/a.pgm", "P2 3 1 255 0 1 255");
    EXPECT_FAILS(read(root + "mixed"), SFIT_INVALID, "has the value 255");
    put("mixed/masks/a.pgm", "P2 1 3 255 0 1 0");
    EXPECT_FAILS(read(root + "mixed"), SFIT_INVALID, "is 1 pixels wide and 3 high");
}

TEST_F(Masks, ASampleWithHalfAMaskIsSkipped) {
    use_model("[3, 8, 8]", "direct", {three_classes, ignoring_255});
    put_pairs({"images/a.png", "images/b.png"}, {"masks/b.png"});
    put("set/masks/a.pgm", contents(fixture("masks/three/grey.pgm")).substr(0, 150));
    ASSERT_OK(read(root + "set"));
    EXPECT_EQ(summary(), "set/images/b.png");
    EXPECT_EQ(samples.at(0).targets, values_of(expected, "three/8"));
    EXPECT_THAT(skips, ElementsAre(HasSubstr("a.png: its mask: unreadable")));
}

TEST_F(Masks, PartsAndPartnersAreFoundAsDataSetsNameThem) {
    use_model("[3, 8, 8]", "direct", {three_classes, ignoring_255});
    const std::vector<std::pair<Strings, Strings>> layouts = {
        {{"train/images/1.jpg", "val/images/2.jpg"}, {"train/masks/1.png", "val/masks/2.png"}},
        {{"images/training/1.jpg", "images/validation/2.jpg", "images/testing/3.jpg"},
         {"annotations/training/1.png", "annotations/validation/2.png"}},
        {{"train_images/1.jpg", "test_images/2.jpg"},
         {"train_masks/1_mask.gif", "test_masks/mask_2.png"}},
        {{"train/1.png", "val/2.png"}, {"trainannot/1.png", "valannot/2_L.png"}},
        {{"leftImg8bit/train/ulm/u_1_leftImg8bit.png", "leftImg8bit/val/jena/j_2_leftImg8bit.png"},
         {"gtFine/train/ulm/u_1_gtFine_labelIds.png", "gtFine/train/ulm/u_1_gtFine_color.png",
          "gtFine/val/jena/j_2_gtFine_labelIds.png"}},
    };
    for (const auto &[images, masks] : layouts) {
        put_pairs(images, masks);
        for (const bool predicts : {false, true}) {
            ASSERT_OK(read(root + "set", predicts));
            EXPECT_EQ(summary(), "set/" + images[0] + " set/" + images[1]);
            EXPECT_EQ(info().validation_samples, 1) << images[0];
            EXPECT_EQ(info().has_masks, !predicts);
        }
    }
}

TEST_F(Masks, ImagesWithoutOneMaskAreNamed) {
    use_model("[3, 8, 8]", "direct", {three_classes, ignoring_255});
    put_pairs({"JPEGImages/1.jpg", "JPEGImages/2.jpg"},
              {"SegmentationClass/2.png", "Annotations/1.xml", "SegmentationObject/1.png"});
    ASSERT_OK(read(root + "set"));
    EXPECT_EQ(summary(), "set/JPEGImages/2.jpg");
    EXPECT_THAT(understood(), HasSubstr("(JPEGImages and SegmentationClass)"));
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr(R"(no mask are left out: 1, such as "1")")));

    put_pairs({"images/a/1.jpg", "images/b/1.jpg"}, {"masks/b/1.png"});
    ASSERT_OK(read(root + "set"));
    EXPECT_EQ(summary(), "set/images/b/1.jpg");

    put_pairs({"images/1.jpg"}, {"masks/1.png", "masks/1_mask.png"});
    EXPECT_FAILS(open(root + "set"), SFIT_INVALID, "has two masks");
    put_pairs({"images/1.jpg"}, {"masks/one.png"});
    EXPECT_FAILS(open(root + "set"), SFIT_INVALID, "no image in");
}

TEST_F(Masks, ArraysGiveThemUnderAnyOfTheirKeys) {
    use_model("[1, 2, 2]", "direct", {three_classes, "loss.ignore_index=-100"});
    const auto masks = [](const char *key, const std::vector<int64_t> &values) {
        return Tensor{key, SFIT_DTYPE_I64, {3, {2, 2, 2}}, bytes_of(values)};
    };
    for (const char *key : {"masks", "labels", "targets"}) {
        ASSERT_OK(read(put_tensors("a.safetensors", {inputs({4, {2, 1, 2, 2}}),
                                                     masks(key, {0, 0, 0, 0, 2, 1, -100, 0})})));
        EXPECT_TRUE(info().has_masks && !info().has_targets && !info().labelled);
        EXPECT_THAT(samples.at(1).targets, ElementsAre(2, 1, -100, 0));
    }
    put_tensors("a.safetensors",
                {inputs({4, {2, 1, 2, 2}}), masks("masks", {0, 0, 0, 0, 0, 3, 0, 0})});
    EXPECT_FAILS(read(root + "a.safetensors"), SFIT_INVALID,
                 "[1]: its mask has the value 3, but the model has the classes 0 to 2 and ignores "
                 "only -100");
    put_tensors("a.safetensors", {inputs({4, {2, 1, 2, 2}}), targets({4, {2, 3, 2, 2}})});
    EXPECT_FAILS(open(root + "a.safetensors"), SFIT_INVALID, "needs masks of shape [2, 2, 2]");
}

// The input is its own mask, in blocks: wherever it is not a blend of two, the mask must agree.
TEST_F(Masks, FollowTheirInputThroughCropsFlipsAndShifts) {
    constexpr int side = 24;
    std::string labels;
    for (int i = 0; i < side * side; i++) {
        labels += static_cast<char>((i / side / 8 + 2 * (i % side / 6)) % 3 == 0 ? 1 : 2);
    }
    put("set/images/a.pgm", "P5 24 24 255 " + labels);
    put("set/masks/a.pgm", "P5 24 24 255 " + labels);
    put_tensors("a.safetensors", {{"inputs", SFIT_DTYPE_U8, {3, {1, side, side}}, labels},
                                  {"masks", SFIT_DTYPE_U8, {3, {1, side, side}}, labels}});
    use_model("[1, 24, 24]", "direct",
              {three_classes, ignoring_255, R"(augment={"crop": true, "flip": true, "shift": 3})"});
    pass.augment = true;
    for (pass.epoch = 0; pass.epoch < 16; pass.epoch++) {
        const bool is_image = pass.epoch % 2 == 0;
        ASSERT_OK(read(root + (is_image ? "set" : "a.safetensors")));
        int compared = 0;
        for (size_t i = 0; i < labels.size(); i++) {
            const float level = samples.at(0).values[i] * (is_image ? 255.0F : 1.0F);
            if (std::fabs(level - std::round(level)) < 0.01F) {
                ASSERT_EQ(samples[0].targets[i], level == 0 ? 255 : std::round(level))
                    << pass.epoch;
                compared++;
            }
        }
        EXPECT_GT(compared, side * side / 2);
    }
}

} // namespace
} // namespace data_test
