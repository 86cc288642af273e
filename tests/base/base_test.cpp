#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>

extern "C" {
#include "base/checked.h"
#include "base/error.h"
#include "base/suggestion.h"
#include "base/versioned.h"
}

namespace {

constexpr uint64_t MiB = uint64_t{1} << 20U;
constexpr uint64_t GiB = uint64_t{1} << 30U;

uint64_t parse(const char *text) {
    uint64_t bytes = 0;
    EXPECT_EQ(sfit_size_parse(text, &bytes, nullptr), SFIT_OK) << text;
    return bytes;
}

TEST(Size, EveryUnitIsAPowerOf1024) {
    for (const char *text : {"3GiB", "3G", "3 gb", " 3.0 GIB ", "3Gi", "3072m", "3221225472"}) {
        EXPECT_EQ(parse(text), 3 * GiB) << text;
    }
    EXPECT_EQ(parse("31.74GiB"), 3174 * GiB / 100);
    EXPECT_EQ(parse(".5G"), 512 * MiB);
    EXPECT_EQ(parse("18446744073709551615B"), UINT64_MAX);
}

TEST(Size, RefusesWhatIsNoSizeAndQuotesIt) {
    for (const char *text : {"", "GiB", "-1G", "1,5G", "1.5", "1.2.3G", "3 GiB x", "3GBs", "1e3",
                             "nan", "3BB", "16EiB", "18446744073709551616"}) {
        uint64_t bytes = 7;
        sfit_error error{};
        EXPECT_EQ(sfit_size_parse(text, &bytes, &error), SFIT_INVALID) << text;
        EXPECT_THAT(error.message, testing::HasSubstr('"' + std::string(text) + '"'));
        EXPECT_EQ(bytes, 7U);
    }
}

TEST(Size, TextReadsBackAsAtLeastAndAtMostOnePercentMore) {
    EXPECT_STREQ(sfit_size_format(1023).text, "1023B");
    EXPECT_STREQ(sfit_size_format(3 * GiB).text, "3.00GiB");
    EXPECT_STREQ(sfit_size_format(3 * GiB + 1).text, "3.01GiB");
    std::seed_seq seed{1};
    std::mt19937_64 random(seed);
    for (unsigned i = 0; i < 5000; i++) {
        const uint64_t bytes = random() >> (1 + i % 63);
        const uint64_t read_back = parse(sfit_size_format(bytes).text);
        ASSERT_GE(read_back, bytes);
        ASSERT_LE(read_back - bytes, bytes / 100);
    }
}

TEST(Suggestion, FindsWhatWasMeant) {
    const std::pair<const char *, const char *> cases[] = {
        {"strdie", "stride"},         {"kernel", "kernel_size"}, {"BIAS", "bias"},
        {"channels", "out_channels"}, {"pad", "padding"},        {"", nullptr}};
    for (const auto &[typed, meant] : cases) {
        sfit_suggestion suggestion{typed, nullptr, 0};
        for (const char *known : {"bias", "stride", "kernel_size", "out_channels", "padding"}) {
            sfit_suggestion_offer(&suggestion, known);
        }
        EXPECT_STREQ(suggestion.best, meant) << typed;
    }
}

TEST(Checked, OverflowSticks) {
    EXPECT_EQ(sfit_add(sfit_mul(3, 4), 5), 17U);
    EXPECT_EQ(sfit_add(sfit_mul(GiB * GiB, 16), 5), SFIT_TOO_BIG);
    EXPECT_EQ(sfit_round_up(257, 256), 512U);
    EXPECT_EQ(sfit_round_up(SFIT_TOO_BIG - 1, 256), SFIT_TOO_BIG);
}

TEST(Suggestion, OnlyANearNameIsOffered) {
    EXPECT_EQ(sfit_name_distance("lr", "frozen"), SIZE_MAX);
    EXPECT_EQ(sfit_name_distance("tet", "mse"), SIZE_MAX);
    EXPECT_EQ(sfit_name_distance("--foo", "--out"), SIZE_MAX);
    EXPECT_LT(sfit_name_distance("decay", "weight_decay"), SIZE_MAX);
    EXPECT_LT(sfit_name_distance("--bugdet", "--budget"), SIZE_MAX);
}

TEST(Error, APrefixSurvivesAMessageThatIsTooLong) {
    sfit_error error{};
    sfit_error_set(&error, "%s", std::string(2000, 'x').c_str());
    sfit_error_prefix(&error, "layer %d", 3);
    EXPECT_THAT(error.message, testing::StartsWith("layer 3: xxx"));
    EXPECT_EQ(strlen(error.message), sizeof error.message - 1);
}

TEST(Versioned, TouchesOnlyWhatTheCallerKnows) {
    struct Fields {
        size_t struct_size, old_field, new_field;
    };
    Fields theirs{2 * sizeof(size_t), 1, 2};
    Fields ours{9, 9, 9};
    sfit_versioned_read(&ours, sizeof ours, &theirs);
    EXPECT_EQ(ours.old_field, 1U);
    EXPECT_EQ(ours.new_field, 0U);
    ours = {sizeof ours, 5, 6};
    sfit_versioned_write(&theirs, &ours, sizeof ours);
    EXPECT_EQ(theirs.struct_size, 2 * sizeof(size_t));
    EXPECT_EQ(theirs.old_field, 5U);
    EXPECT_EQ(theirs.new_field, 2U);
}

} // namespace
