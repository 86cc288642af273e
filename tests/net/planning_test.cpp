// What the planner promises, on real and random models. Nothing here runs a step.
#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "tests/net/choices.h"

extern "C" {
#include "memplan/profile.h"
}

namespace {

constexpr uint64_t kMiB = 1 << 20;

using choices::installed;

sfit_plan_options options_for(int64_t batch, int64_t timesteps, uint64_t budget) {
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = batch;
    options.timesteps = timesteps;
    options.budget = budget;
    options.threads = 2;
    return options;
}

sfit_plan_info info_for(const parity::Model &model, const sfit_plan_options &options) {
    return choices::searched_plan(model, options)->info;
}

struct Target {
    const char *model;
    int64_t batch, timesteps;
    uint64_t budget;
    sfit_device device;
    uint64_t most_arena;
    double most_passes;
};

TEST(Planning, ReachesTheMemoryTargets) {
    const std::vector<Target> targets = {
        {"vgg16", 8, 10, 2950 * kMiB, SFIT_DEVICE_CPU, 2950 * kMiB, 2},
        {"vgg16", 8, 10, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 1950 * kMiB, 8},
        {"vgg16", 8, 10, 2000 * kMiB, SFIT_DEVICE_CPU, 2000 * kMiB, 4.5},
        {"vgg16", 64, 10, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 3100 * kMiB, 8},
        {"vgg16", 512, 10, 32500 * kMiB, SFIT_DEVICE_CUDA, 32500 * kMiB, 3.5},
        {"dvs-vgg", 32, 1000, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 7500 * kMiB, 8},
        {"ms-resnet18", 32, 6, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 614 * kMiB, 8},
        {"spikformer-ti", 16, 8, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 256 * kMiB, 8},
        {"spikformer-ti", 8, 4, 340 * kMiB, SFIT_DEVICE_CPU, 340 * kMiB, 1.5},
        {"qkformer-384", 32, 4, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 900 * kMiB, 8},
        {"qkformer-384", 8, 4, 1220 * kMiB, SFIT_DEVICE_CPU, 1220 * kMiB, 1.5},
        {"unet", 8, 4, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 900 * kMiB, 8},
        {"vgg16", 8, 100, 6000 * kMiB, SFIT_DEVICE_CPU, 6000 * kMiB, 4},
        {"vgg16", 8, 1000, 8000 * kMiB, SFIT_DEVICE_CPU, 8000 * kMiB, 6},
        {"vgg16", 192, 10, 32500 * kMiB, SFIT_DEVICE_CUDA, 32500 * kMiB, 8},
        {"vgg16", 8, 10, 4096 * kMiB, SFIT_DEVICE_CUDA, 3072 * kMiB, 8},
        {"dvs-vgg", 32, 10, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 600 * kMiB, 8},
        {"sew-resnet34", 32, 4, SFIT_BUDGET_MIN, SFIT_DEVICE_CPU, 700 * kMiB, 8},
    };
    for (const Target &target : targets) {
        SCOPED_TRACE(testing::Message() << target.model << " T=" << target.timesteps);
        sfit_plan_options options = options_for(target.batch, target.timesteps, target.budget);
        options.device = target.device;
        options.offload = target.batch == 512 ? SFIT_OFFLOAD_NEVER : SFIT_OFFLOAD_AUTO;
        const sfit_plan_info info = info_for(installed(target.model), options);
        EXPECT_TRUE(info.fits);
        EXPECT_LE(info.arena_bytes, target.most_arena);
        EXPECT_LE(info.forward_passes, target.most_passes);
        EXPECT_LE(info.arena_bytes, info.live_bytes * 103 / 100);
    }
}

TEST(Planning, TheWideTransformerFitsASmallCardInTwoPasses) {
    sfit_plan_options options = options_for(24, 0, 4096 * kMiB);
    options.device = SFIT_DEVICE_CUDA;
    options.precision = SFIT_PRECISION_FP16;
    options.offload = SFIT_OFFLOAD_NEVER;
    const sfit_plan_info info = info_for(installed("qkformer-768"), options);
    EXPECT_TRUE(info.fits);
    EXPECT_LE(info.forward_passes, 2);
    EXPECT_LE(info.arena_bytes, info.live_bytes * 103 / 100);
}

TEST(Planning, TheVideoAutoencodersShareFourSmallCardsEvenly) {
    for (const char *name : {"video-autoencoder", "video-autoencoder-spiking"}) {
        sfit_plan_options options = options_for(200, 0, 7577 * kMiB);
        options.device = SFIT_DEVICE_CUDA;
        options.ranks = 4;
        const sfit_plan_info info = info_for(installed(name), options);
        EXPECT_TRUE(info.fits) << name;
        EXPECT_EQ(info.rank_batch, 50);
    }
}

TEST(Planning, FrozenLayersCostNoGradientOrMoments) {
    const sfit_plan_options options = options_for(8, 0, SFIT_BUDGET_NONE);
    const parity::Model whole = installed("fashion");
    const parity::Model head =
        installed("fashion", {"layers.conv1.frozen=true", "layers.bn1.frozen=true",
                              "layers.conv2.frozen=true", "layers.bn2.frozen=true"});
    const parity::Plan plan = choices::searched_plan(head, options);
    EXPECT_NEAR(sfit_plan_kind_bytes(plan.get(), SFIT_MEMORY_OPTIMIZER), 2 * 4 * (3136 * 10 + 10),
                2048);
    for (int32_t at = 0; at < plan->step.calls.count; at++) {
        ASSERT_EQ(plan->step.calls.at[at].kind, SFIT_CALL_OP);
        EXPECT_THAT(plan->step.calls.at[at].op.kind,
                    testing::Not(testing::AnyOf(SFIT_OP_CELL_BACKWARD, SFIT_OP_CONV_WEIGHT_GRADIENT,
                                                SFIT_OP_LINEAR_INPUT_GRADIENT)));
    }
    EXPECT_LT(plan->info.arena_bytes, info_for(whole, options).arena_bytes);
}

TEST(Planning, TruncatedMemoryDoesNotGrowWithTime) {
    const parity::Model model = installed("fashion", {"truncate=4", "loss.over_time=each"});
    const uint64_t budget = info_for(model, options_for(8, 40, SFIT_BUDGET_NONE)).peak_bytes / 2;
    const sfit_plan_info info = info_for(model, options_for(8, 4000, budget));
    EXPECT_TRUE(info.fits);
    EXPECT_EQ(info.forward_passes, 1);
    EXPECT_EQ(info.min_peak_bytes, info_for(model, options_for(8, 400, budget)).min_peak_bytes);
}

TEST(Planning, TheSmallestBudgetIsExact) {
    const parity::Model model = installed("fashion");
    const sfit_plan_info roomy = info_for(model, options_for(64, 0, SFIT_BUDGET_NONE));
    EXPECT_EQ(roomy.forward_passes, 1);
    EXPECT_TRUE(info_for(model, options_for(64, 0, roomy.min_peak_bytes)).fits);

    const parity::Plan refused =
        choices::searched_plan(model, options_for(64, 0, roomy.min_peak_bytes - 1));
    EXPECT_FALSE(refused->info.fits);
    EXPECT_EQ(refused->info.peak_bytes, roomy.min_peak_bytes);
    sfit_net *net = nullptr;
    sfit_error error{};
    EXPECT_EQ(sfit_net_create(refused.get(), nullptr, &net, &error), SFIT_DOES_NOT_FIT);
    EXPECT_THAT(error.message, testing::HasSubstr(sfit_size_format(roomy.min_peak_bytes).text));
}

TEST(Planning, AMillionTimestepsNeedNoLongSchedule) {
    const parity::Model model = installed("fashion");
    const sfit_plan_info info = info_for(model, options_for(8, 1000000, SFIT_BUDGET_MIN));
    EXPECT_LT(info.ops, 100);
    EXPECT_LE(info.forward_passes, 8);
    EXPECT_LT(info.arena_bytes, 64 * kMiB);
}

TEST(Planning, InferenceMemoryDoesNotGrowWithTime) {
    for (const char *name : {"vgg16", "dvs-vgg", "sew-resnet34"}) {
        const parity::Model model = installed(name);
        sfit_plan_options options = options_for(8, 2, SFIT_BUDGET_NONE);
        options.inference = true;
        const uint64_t brief = info_for(model, options).arena_bytes;
        options.timesteps = 100000;
        EXPECT_EQ(info_for(model, options).arena_bytes, brief) << name;
    }
}

TEST(Planning, SizesThatOverflowAreRefused) {
    const sfit_plan_options options = options_for(1 << 24, 100000000, SFIT_BUDGET_NONE);
    EXPECT_THAT([&] { info_for(installed("vgg16"), options); },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("too large")));
}

TEST(Planning, TheReportAddsUp) {
    const parity::Model model = installed("sew-resnet34");
    const parity::Plan plan = choices::searched_plan(model, options_for(8, 0, 400 * kMiB));
    uint64_t bytes = 0;
    for (int kind = 0; kind < SFIT_MEMORY_KINDS; kind++) {
        bytes += sfit_plan_kind_bytes(plan.get(), static_cast<sfit_memory_kind>(kind));
    }
    EXPECT_EQ(bytes, plan->info.live_bytes);
    size_t layers = 0;
    double seconds = 0;
    sfit_block_info block = SFIT_INIT(sfit_block_info);
    for (size_t at = 0; sfit_plan_block(plan.get(), at, &block); at++) {
        EXPECT_EQ(block.first_layer, layers);
        layers += block.layer_count;
        seconds += block.seconds;
    }
    EXPECT_EQ(layers, model->layer_count);
    EXPECT_NEAR(seconds, plan->info.seconds, 1e-9);
}

class RandomPlans : public testing::TestWithParam<uint32_t> {
  protected:
    std::mt19937 random{GetParam()};
};

TEST_P(RandomPlans, MoreBudgetIsNeverSlower) {
    const parity::Model model = parity::parse(choices::random_model(random, 6));
    sfit_plan_options options = options_for(40, 0, SFIT_BUDGET_NONE);
    options.device = GetParam() % 2 ? SFIT_DEVICE_CUDA : SFIT_DEVICE_CPU;
    const sfit_plan_info range = info_for(model, options);
    const uint64_t stride = (range.keep_peak_bytes - range.min_peak_bytes) / 15 + 1;
    double before = INFINITY;
    for (uint64_t step = 0; step <= 15; step++) {
        options.budget = range.min_peak_bytes + step * stride;
        const sfit_plan_info info = info_for(model, options);
        EXPECT_LE(info.peak_bytes, options.budget);
        EXPECT_LE(info.seconds, before * (1 + 1e-12)) << options.budget;
        EXPECT_LE(info.forward_passes, 8);
        before = info.seconds;
    }
}

// Builds every choice there is, and notes the least seconds for each number of live bytes.
class BruteForce {
  public:
    explicit BruteForce(const sfit_planner &planner)
        : planner_(planner), space_(planner.compiler.space) {
        choice_.options.resize(space_.blocks);
        choice_.runs.resize(space_.blocks);
        for (; choice_.layout < space_.layouts; choice_.layout++) {
            choose_from(0);
        }
    }

    std::map<uint64_t, double> fastest;

  private:
    void choose_from(int32_t block) {
        if (block == space_.blocks) {
            build_with_any_checkpoints();
            return;
        }
        for (int32_t &option = choice_.options[block] = 0; option < space_.options; option++) {
            for (int32_t at = 0; choice_.layout == 0 && at < space_.run_count; at++) {
                if (space_.runs[at].first == block && option >= space_.first_run_option) {
                    choice_.runs[block] = space_.runs[at].end - block;
                    choose_from(space_.runs[at].end);
                }
            }
            choice_.runs[block] = 0;
            choose_from(block + 1);
        }
        choice_.options[block] = 0;
    }

    void build_with_any_checkpoints() {
        choice_.checkpoints = 1;
        for (int64_t chunks = 2; choice_.checkpoints < chunks; choice_.checkpoints++) {
            const sfit_schedule &schedule = choices::build(planner_, choice_);
            const double seconds = sfit_effort_of(&planner_.compiler.executable, SFIT_NONE).seconds;
            double &known = fastest.emplace(schedule.live_bytes, seconds).first->second;
            known = std::min(known, seconds);
            chunks = sfit_schedule_chunks(&schedule);
        }
    }

    const sfit_planner &planner_;
    const sfit_space &space_;
    choices::Choice choice_;
};

TEST_P(RandomPlans, TheSearchAgreesWithBruteForce) {
    const sfit_plan_options options = options_for(4, 3, SFIT_BUDGET_NONE);
    parity::Model model;
    do {
        model = parity::parse(choices::random_model(random, 2));
    } while (choices::space_of(model.get(), options).blocks > (GetParam() < 2 ? 4 : 3));
    choices::with_planner(model.get(), options, [](const sfit_planner &planner) {
        const std::map<uint64_t, double> fastest = BruteForce(planner).fastest;
        ASSERT_EQ(sfit_search_least_bytes(planner.search), fastest.begin()->first);
        double best = INFINITY;
        for (const auto &[limit, seconds] : fastest) {
            best = std::min(best, seconds);
            ASSERT_EQ(sfit_search_fastest(planner.search, limit, nullptr), SFIT_OK);
            EXPECT_LE(planner.compiler.executable.schedule.live_bytes, limit);
            EXPECT_NEAR(sfit_effort_of(&planner.compiler.executable, SFIT_NONE).seconds, best,
                        best * 1e-9);
        }
    });
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomPlans, testing::Range(0U, 8U));

// Moves each buffer of a real plan onto one that an op uses beside it.
void expect_every_overlap_to_be_caught(sfit_schedule &schedule) {
    int tried = 0;
    for (int32_t op = 0; op < schedule.ops.count; op++) {
        const sfit_use *uses = &schedule.uses.at[schedule.ops.at[op].first_use];
        for (int32_t at = 1; at < schedule.ops.at[op].use_count; at++) {
            sfit_buffer &moved = schedule.buffers.at[uses[at].buffer];
            const sfit_buffer &other = schedule.buffers.at[uses[0].buffer];
            if (&moved != &other && moved.bytes && other.bytes) {
                const uint64_t offset = std::exchange(moved.offset, other.offset);
                EXPECT_EQ(sfit_schedule_check(&schedule, nullptr), SFIT_INTERNAL)
                    << op << ' ' << at;
                moved.offset = offset;
                tried++;
            }
        }
    }
    EXPECT_GT(tried, 50);
    EXPECT_EQ(sfit_schedule_check(&schedule, nullptr), SFIT_OK);
}

TEST(Planning, TheCheckerCatchesEveryOverlapInARealPlan) {
    const parity::Model model = installed("fashion");
    const parity::Plan in_time =
        choices::searched_plan(model, options_for(8, 500, SFIT_BUDGET_MIN));
    ASSERT_GT(in_time->info.checkpoints, 1);
    expect_every_overlap_to_be_caught(in_time->step.schedule);
    const parity::Plan in_runs = choices::searched_plan(model, options_for(64, 8, SFIT_BUDGET_MIN));
    ASSERT_GT(in_runs->info.backward_passes, 1);
    expect_every_overlap_to_be_caught(in_runs->step.schedule);
}

} // namespace
