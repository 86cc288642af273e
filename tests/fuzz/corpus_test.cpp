// The fuzzer's targets without the fuzzer. A fault aborts, or is a sanitizer's to find.
#include "tests/fuzz/targets.h"

#include <gtest/gtest.h>

namespace fuzz {
namespace {

using Fuzz = testing::TestWithParam<Target>;

TEST_P(Fuzz, AcceptsItsSeedsAndSurvivesTheirHalvesAndItsFindings) {
    const Target target = GetParam();
    const Inputs seeds = target.seeds();
    EXPECT_FALSE(seeds.empty());
    for (const std::string &seed : seeds) {
        EXPECT_TRUE(target.run(seed)) << seed.substr(0, 200);
        target.run(seed.substr(0, seed.size() / 2));
    }
    EXPECT_FALSE(target.run(""));
    for (const std::string &finding : findings(target)) {
        target.run(finding);
    }
}

INSTANTIATE_TEST_SUITE_P(Targets, Fuzz, testing::ValuesIn(targets()),
                         [](const auto &instance) { return instance.param.name; });

} // namespace
} // namespace fuzz
