// The process's measured peak against its budget, and the default budget against limits.
#include "tests/machine/fixture.h"

namespace machine {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr double MiB = 1 << 20;
const char *const SPIKING = R"({"type": "batch_norm"}, {"type": "leaky", "beta": 0.5},)";

string ballast(const char *when) {
    if (!fs::exists(SFIT_BALLAST)) {
        throw std::runtime_error(SFIT_BALLAST " has not been built");
    }
    return string("LD_PRELOAD=" SFIT_BALLAST " BALLAST=") + when;
}

string budget_flag(double bytes) {
    return " --budget " + to_string(static_cast<int64_t>(bytes)) + "B";
}

class Budget : public Machine {
  protected:
    void SetUp() override {
        Machine::SetUp();
        if (SFIT_SANITIZED) {
            GTEST_SKIP() << "a sanitizer's own memory is no part of a budget";
        }
    }

    static Json expect_kept(const string &prefix, const string &flags) {
        const Outcome outcome = Process(training(prefix, flags)).wait();
        EXPECT_EQ(outcome.status, 0) << flags << outcome.err;
        EXPECT_THAT(outcome.err, Not(HasSubstr("over its budget"))) << flags;
        Json summary(outcome.out);
        EXPECT_LE(summary["measured_peak_bytes"].number(), summary["planned_peak_bytes"].number())
            << prefix << ' ' << flags;
        return summary;
    }

    // Deep, wide, grouped, strided or all of those, on few samples or many.
    static void try_odd_jobs(unsigned first_seed, unsigned end_seed, int most_blocks) {
        for (unsigned seed = first_seed; seed < end_seed; seed++) {
            SCOPED_TRACE("seed " + to_string(seed));
            std::mt19937 random(seed);
            const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
            const int blocks = up_to(most_blocks), side = 2 + up_to(14), kinds = up_to(4);
            string layers;
            for (int block = 0; block < blocks; block++) {
                const int groups = up_to(24), channels = groups * up_to(2);
                const string choices[] = {conv(channels, 1) + conv(channels, 3, groups), SPIKING,
                                          conv(channels, 2 * up_to(3) - 1, 1, up_to(2)),
                                          conv(4, 3) + SPIKING};
                layers += choices[(seed + up_to(kinds)) % 4];
            }
            write_file("net.json", model_of(conv(4, 3) + layers, side, up_to(4)));
            write_data(12 + up_to(1 << up_to(12)), side);
            string flags = "--steps 2 --val-split 0.1 --batch " + to_string(1 + up_to(16));
            flags += " --threads " + to_string(up_to(4)) + " --budget min";
            expect_kept(seed % 3 == 0 ? "MALLOC_CONF=thp:always,metadata_thp:always" : "", flags);
        }
    }
};

using SlowBudget = Budget;

TEST_F(Budget, HoldsForOddModelsAndData) {
    try_odd_jobs(0, 6, 16);
}

TEST_F(SlowBudget, HoldsForLargerOnes) {
    try_odd_jobs(100, 124, 120);
}

TEST_F(Budget, CoversTheKernelsOfManyGroupedConvolutions) {
    string layers;
    for (int channels = 16; channels < 76; channels++) {
        layers += conv(channels, 1) + conv(channels, 3, channels);
    }
    write_file("net.json", model_of(layers));
    const string flags = "--batch 7 --threads 1 --budget min";
    EXPECT_EQ(expect_kept("", flags)["planned_peak_bytes"].number(),
              memplan("", flags)["peak_bytes"].number());
}

TEST_F(SlowBudget, CoversThePlanOfADeepModel) {
    string layers;
    for (int block = 0; block < 500; block++) {
        layers += conv(4, 3) + SPIKING;
    }
    write_file("net.json", model_of(layers));
    expect_kept("", "--steps 1 --threads 1 --budget min");
}

TEST_F(Budget, WhatWasNotForeseenIsMeasuredAndPlannedForOrRefused) {
    const double foreseen = memplan("", "--threads 1 --budget min")["peak_bytes"].number();
    for (const char *when : {"start", "moment"}) {
        expect_kept(ballast(when), "--threads 1 --budget min");
        const Outcome refused =
            Process(training(ballast(when), "--threads 1" + budget_flag(foreseen))).wait();
        EXPECT_EQ(refused.status, 3) << when;
        EXPECT_THAT(refused.err, HasSubstr("more than memplan foresees"));
    }
}

TEST_F(Budget, APlanGivesWayToWhatWasNotForeseen) {
    write_file("net.json", model_of(conv(32, 3) + SPIKING + conv(32, 3) + SPIKING, 32, 16));
    write_data(32, 32);
    const string flags = "--threads 1 --batch 32";
    const Json roomy = memplan("", flags + " --budget 10GiB");
    const double budget = roomy["peak_bytes"].number();
    ASSERT_GT(budget, roomy["min_peak_bytes"].number() + 56 * MiB);
    EXPECT_LE(
        expect_kept(ballast("start"), flags + budget_flag(budget))["planned_peak_bytes"].number(),
        budget);
}

TEST_F(Budget, APeakThatPassesItAllTheSameIsReported) {
    Process job(training(ballast("late"), "--threads 1 --budget min --epochs 100000000"));
    ASSERT_TRUE(eventually([] { return !read_file("run/metrics.jsonl").empty(); }));
    write_file("now", "");
    ASSERT_TRUE(eventually([] { return !fs::exists("now"); }));
    job.send(SIGTERM);
    EXPECT_THAT(job.wait().err, HasSubstr("over its budget"));
}

TEST_F(Budget, TheDefaultIsTheLeastOfAllLimits) {
    for (const char *grant :
         {"SLURM_MEM_PER_NODE=200", "SLURM_MEM_PER_CPU=50 SLURM_CPUS_ON_NODE=4"}) {
        EXPECT_NEAR(memplan(grant)["budget_bytes"].number(), 185 * MiB, 15 * MiB) << grant;
    }
    EXPECT_GT(memplan("SLURM_MEM_PER_NODE=0")["budget_bytes"].number(), 200 * MiB); // all of it
}

TEST_F(Budget, TheDefaultLeavesRoomInALimitedAddressSpace) {
    write_file("net.json", model_of(conv(32, 3) + SPIKING + conv(32, 3) + SPIKING, 32, 32));
    write_data(64, 32);
    const string limited = "OMP_NUM_THREADS=2 prlimit --as=" + to_string(600 << 20);
    ASSERT_GT(memplan("", "--batch 64 --budget 10GiB")["peak_bytes"].number(), 600 * MiB);
    expect_kept(limited, "--batch 64 --steps 1");
}

} // namespace
} // namespace machine
