#include "tests/parity/parity.h"

#include <algorithm>
#include <cmath>

namespace {

class Parity : public testing::TestWithParam<std::string> {};

testing::AssertionResult trains(const parity::Case &c, uint64_t budget = SFIT_BUDGET_NONE) {
    sfit_plan_options options = c.options();
    options.budget = budget;
    return parity::check_training(c, parity::plan(c, options).get());
}

testing::AssertionResult infers(const parity::Case &c, uint64_t budget = SFIT_BUDGET_NONE) {
    sfit_plan_options options = c.options();
    options.budget = budget;
    options.inference = true;
    options.outputs = true;
    return parity::check_inference(c, parity::plan(c, options).get());
}

TEST_P(Parity, TrainsWithNoBudget) {
    const testing::AssertionResult result = trains(parity::load(GetParam()));
    RecordProperty("score", result.message());
    EXPECT_TRUE(result);
}

TEST_P(Parity, TrainsInTheSmallestBudget) {
    EXPECT_TRUE(trains(parity::load(GetParam()), SFIT_BUDGET_MIN));
}

TEST_P(Parity, Infers) {
    const parity::Case c = parity::load(GetParam());
    EXPECT_TRUE(infers(c));
    EXPECT_TRUE(infers(c, SFIT_BUDGET_MIN));
}

testing::AssertionResult counts(const parity::Case &c, uint64_t budget = SFIT_BUDGET_NONE) {
    sfit_plan_options options = c.options();
    options.budget = budget;
    options.inference = options.activity = true;
    return parity::check_figures(c, parity::plan(c, options).get());
}

TEST_P(Parity, GivesThePeersFigures) {
    const parity::Case c = parity::load(GetParam());
    EXPECT_TRUE(counts(c));
    EXPECT_TRUE(counts(c, SFIT_BUDGET_MIN));
}

INSTANTIATE_TEST_SUITE_P(Peers, Parity, testing::ValuesIn(parity::names()),
                         [](const auto &test) { return test.param; });

// One edit to a case's model file.
struct Edit {
    const char *name, *from, *to;
};

parity::Case edited(const Edit &edit) {
    parity::Case c = parity::load(edit.name);
    const std::string from = edit.from;
    c.model = parity::parse(c.json.replace(c.json.find(from), from.size(), edit.to));
    return c;
}

TEST(Truncation, AWindowThatHoldsEveryStepIsFullBptt) {
    ASSERT_NE(parity::load("synaptic_resets").json.find(R"("timesteps": 5)"), std::string::npos);
    EXPECT_TRUE(trains(edited({"synaptic_resets", "{", R"({"truncate": 5,)"})));
    EXPECT_TRUE(trains(edited({"synaptic_resets", "{", R"({"truncate": 9,)"})));
    EXPECT_FALSE(trains(edited({"synaptic_resets", "{", R"({"truncate": 4,)"})));
}

// The cases pad with NaN, which would show in any sum. A finite value could win a maximum.
TEST(Lengths, PaddingOfAnyValueChangesNothing) {
    for (const char *name : {"lengths_max", "lengths_mean", "truncated_lengths_stepwise"}) {
        parity::Case c = parity::load(name);
        const auto is_padding = [](float value) { return std::isnan(value); };
        ptrdiff_t padding = 0;
        for (parity::Batch &batch : c.steps) {
            padding += std::count_if(batch.inputs.begin(), batch.inputs.end(), is_padding);
            std::replace_if(batch.inputs.begin(), batch.inputs.end(), is_padding, 100.0F);
            std::replace_if(batch.targets.begin(), batch.targets.end(), is_padding, 100.0F);
        }
        EXPECT_GT(padding, 0) << name;
        EXPECT_TRUE(trains(c));
    }
}

TEST(ParityMeasure, FailsAWrongModel) {
    const std::vector<Edit> mistakes = {
        {"mini_fashion", R"("lr": 0.005)", R"("lr": 0.005005)"},
        {"mini_vgg16", R"("beta": 0.5)", R"("beta": 0.51)"},
        {"mini_dvs_vgg", R"("weight_decay": 0.0005)", R"("weight_decay": 0)"},
        {"mini_sew_resnet", R"("detach_reset": true)", R"("detach_reset": false)"},
        {"leaky_resets", R"("amsgrad": true)", R"("amsgrad": false)"},
        {"leaky_resets", R"("alpha": 3)", R"("alpha": 2.9)"},
        {"if_resets", R"("label_smoothing": 0.1)", R"("label_smoothing": 0.099)"},
        {"hoisted_norms", R"("all_steps")", R"("per_step")"},
        {"mixed_statistics", R"("clip_norm": 0.8)", R"("clip_norm": 0.81)"},
        {"mixed_statistics", R"("momentum": 0.25)", R"("momentum": 0.24)"},
        {"dropout", R"("per_sequence")", R"("per_step")"},
        {"synaptic_resets", R"("alpha": 0.3)", R"("alpha": 0.31)"},
        {"plif_resets", R"("width": 1.5)", R"("width": 1.45)"},
        {"plif_resets", R"("v_leak": 0.2)", R"("v_leak": 0.21)"},
        {"plif_resets", R"("gamma": 0.5)", R"("gamma": 0.499)"},
        {"learned_leaky_dense", R"("width": 1.6)", R"("width": 1.55)"},
        {"undelayed_resets", R"("reset_delay": false)", R"("reset_delay": true)"},
        {"resampling", R"("align_corners": true)", R"("align_corners": false)"},
        {"autoencoder", R"("warmup": 2)", R"("warmup": 3)"},
        {"frozen_prefix", R"("frozen": true)", R"("frozen": false)"},
        {"rate_accumulated", R"("rate")", R"("direct")"},
        {"truncated_mean", R"("truncate": 2)", R"("truncate": 3)"},
        {"truncated_lengths_stepwise", R"("truncate": 3)", R"("truncate": 6)"},
        {"groups_weighted", R"("no_decay": true)", R"("no_decay": false)"},
        {"groups_weighted", R"("lr": 0.001)", R"("lr": 0.00101)"},
        {"groups_weighted", "[0.2, 3,", "[0.2, 3.1,"},
        {"frozen_norms_tet", R"("running", "frozen")", R"("per_step", "frozen")"},
        {"frozen_norms_tet", R"("means": 0.7)", R"("means": 0.71)"},
        {"frozen_norms_tet", R"("layers": "a")", R"("layers": "*")"},
        {"unet_masks", R"("target": 0.05)", R"("target": 0.051)"},
        {"mse_count_lengths", R"("incorrect_rate": 0.2)", R"("incorrect_rate": 0.25)"},
        {"mse_membrane", R"("off_target": 0.1)", R"("off_target": 0.11)"},
    };
    for (const Edit &edit : mistakes) {
        EXPECT_FALSE(trains(edited(edit))) << edit.to;
    }
}

TEST(ParityMeasure, FailsAWrongModelAtTheToleranceOf16Bits) {
    const std::vector<Edit> mistakes = {
        {"coarse_direct", R"("lr": 0.05)", R"("lr": 0.06)"},
        {"coarse_sequence", R"("detach_reset": true)", R"("detach_reset": false)"},
        {"coarse_flat", R"("beta": 0.9)", R"("beta": 0.8)"},
        {"coarse_residual", R"("batch_norm")", R"("batch_norm", "statistics": "all_steps")"},
    };
    for (const Edit &edit : mistakes) {
        const parity::Case c = edited(edit);
        const parity::Tolerance loosest = parity::tolerance(SFIT_PRECISION_BF16);
        EXPECT_FALSE(parity::check_training(c, parity::plan(c, c.options()).get(), loosest))
            << edit.to;
    }
}

TEST(ParityMeasure, FailsEachKindOfWrongAnswer) {
    const parity::Case right = parity::load("mini_fashion");
    parity::Case c = right;
    c.steps.back().loss += 1e-3;
    EXPECT_FALSE(trains(c));

    c = right;
    c.trained.at("bn2.running_var").back() = NAN;
    EXPECT_FALSE(trains(c));

    c = right;
    c.steps.front().firing_rates.at(2) += 1e-4F;
    EXPECT_FALSE(trains(c));

    c = right;
    c.steps.front().gradient_norms.front() *= 1.002F;
    EXPECT_FALSE(trains(c));

    c = right;
    c.evaluation.classes.back() += 1;
    EXPECT_FALSE(infers(c));

    c = right;
    c.outputs.back() += 0.1F;
    EXPECT_FALSE(infers(c));

    c = parity::load("unet_masks");
    c.evaluation.activity.at(2) += 1;
    EXPECT_FALSE(counts(c));

    c = parity::load("groups_weighted");
    c.evaluation.places.back() = c.evaluation.places.back() < 5 ? 5 : 4;
    EXPECT_FALSE(counts(c));
}

} // namespace
