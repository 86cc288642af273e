// Reports and the default budget through the public header, as a binding uses them.
#include <gmock/gmock.h>
#include <spikefit.h>

#include <set>

namespace {

using testing::HasSubstr;
using testing::Not;

constexpr uint64_t GiB = UINT64_C(1) << 30;

// A step that fits with a smaller batch, planned through hooks that can refuse one allocation.
class Library : public testing::Test {
  protected:
    void SetUp() override {
        const std::string json = R"({"timesteps": 2, "input": {"shape": [64]},
            "layers": [{"type": "linear", "out_features": 64}]})";
        const sfit_model_options loading = {sizeof loading, nullptr, &hooks};
        ASSERT_EQ(sfit_model_parse(json.data(), json.size(), &loading, &model, &error), SFIT_OK);
        step.threads = 1;
        step.batch = 4;
        step.budget = 3 * GiB + GiB / 2;
        options.process_bytes = [](void *, const sfit_plan_options *tried) {
            return GiB * static_cast<uint64_t>(tried->batch);
        };
        options.fixed = fixed;
    }
    void TearDown() override {
        sfit_report_destroy(report);
        sfit_model_destroy(model);
        EXPECT_TRUE(live.empty());
    }

    sfit_status show() {
        sfit_report_destroy(report);
        sfit_status status = sfit_report_create(model, &step, &options, &report, &error);
        const char *shown = nullptr;
        status = status ? status : sfit_report_assume(report, "threads=1", "one\tcore", &error);
        status = status ? status : sfit_report_json(report, true, &shown, &error);
        json_text = status ? "" : shown;
        status = status ? status : sfit_report_text(report, &shown, &error);
        text = status ? "" : shown;
        return status;
    }

    static void *allocate(void *context, size_t bytes) {
        auto &self = *static_cast<Library *>(context);
        return self.requests++ == self.refused ? nullptr : *self.live.insert(malloc(bytes)).first;
    }
    static void release(void *context, void *memory, size_t /*bytes*/) {
        static_cast<Library *>(context)->live.erase(memory);
        free(memory);
    }

    const char *const fixed[6] = {"accumulate", "ranks",  "precision",
                                  "timesteps",  "budget", nullptr};
    std::set<void *> live;
    int64_t requests = 0, refused = -1;
    sfit_hooks hooks = {sizeof hooks, allocate, release, nullptr, this};
    sfit_model *model = nullptr;
    sfit_plan_options step = SFIT_INIT(sfit_plan_options);
    sfit_report_options options = SFIT_INIT(sfit_report_options);
    sfit_report *report = nullptr;
    sfit_error error{};
    std::string text, json_text;
};

TEST_F(Library, RemediesAreDataAndNameNoFlags) {
    ASSERT_EQ(show(), SFIT_OK) << error.message;
    sfit_remedy remedy = SFIT_INIT(sfit_remedy);
    ASSERT_TRUE(sfit_report_remedy(report, 0, &remedy));
    EXPECT_STREQ(remedy.setting, "batch=3");
    EXPECT_EQ(remedy.options->process_bytes, 3 * GiB);
    EXPECT_TRUE(remedy.plan->fits);
    EXPECT_FALSE(sfit_report_remedy(report, 1, &remedy));
    EXPECT_THAT(text, testing::StartsWith("The model does not fit in 3.50GiB"));
    EXPECT_THAT(text, HasSubstr("threads=1  one\\x09core"));
    EXPECT_THAT(json_text, HasSubstr(R"("flag": "batch=3")"));
    EXPECT_THAT(text + json_text, Not(HasSubstr("--")));
}

TEST_F(Library, ASearchSettlesWhatWasLeftOpen) {
    step.batch = 0;
    options.max_batch = true;
    ASSERT_EQ(show(), SFIT_OK) << error.message;
    sfit_report_info info = SFIT_INIT(sfit_report_info);
    sfit_report_describe(report, &info);
    EXPECT_EQ(info.max_batch, 3);
    EXPECT_EQ(info.options->batch, 3);
}

TEST_F(Library, ATableWithTooFewAlignmentsLeavesNothingBehind) {
    ASSERT_EQ(show(), SFIT_OK);
    EXPECT_EQ(sfit_report_add_table(report, "Wide", "a\tb\tc\n", "ll", &error), SFIT_INVALID);
    EXPECT_EQ(sfit_report_add_table(report, "Mine", "a\t1\nbb\t22\n", "lr", &error), SFIT_OK);
    const char *shown = nullptr;
    ASSERT_EQ(sfit_report_text(report, &shown, &error), SFIT_OK);
    EXPECT_THAT(shown, HasSubstr("\nMine\n  a    1\n  bb  22\n"));
    EXPECT_THAT(shown, Not(HasSubstr("Wide")));
}

TEST_F(Library, EveryAllocationMayFail) {
    requests = 0;
    ASSERT_EQ(show(), SFIT_OK);
    const std::string whole = text + json_text;
    for (int64_t left = requests; left-- > 0;) {
        requests = 0;
        refused = left;
        const sfit_status status = show();
        ASSERT_TRUE(status == SFIT_NO_MEMORY || text + json_text == whole) << refused;
    }
}

TEST(DefaultBudget, IsAShareLessWhatIsSetAsideAndPrintsExactly) {
    sfit_budget_options options = SFIT_INIT(sfit_budget_options);
    options.free_bytes = 8 * GiB + 12345;
    options.sharers = 2;
    options.spare_bytes = GiB;
    uint64_t budget = 0;
    ASSERT_EQ(sfit_default_budget(&options, &budget, nullptr), SFIT_OK);
    EXPECT_LE(budget, options.free_bytes / 2 - GiB);
    EXPECT_STREQ(sfit_size_format(budget).text, "3.00GiB");

    options.spare_bytes = 5 * GiB;
    EXPECT_EQ(sfit_default_budget(&options, &budget, nullptr), SFIT_DOES_NOT_FIT);
    options.card = "v100-32gb";
    EXPECT_EQ(sfit_default_budget(&options, &budget, nullptr), SFIT_OK);
    options.card = "abacus";
    EXPECT_EQ(sfit_default_budget(&options, &budget, nullptr), SFIT_INVALID);
    EXPECT_STREQ(sfit_card_nearest("NVIDIA A100-SXM4-80GB", 80 * GiB), "a100-80gb");
    EXPECT_STREQ(sfit_card_nearest("NVIDIA RTX A6000", 48 * GiB), "l40s") << "one with bf16";
    EXPECT_STREQ(sfit_card_nearest("", 0), "v100-32gb");
}

} // namespace
