// Layers that share their weights.
#include <gmock/gmock.h>

#include "tests/net/tied.h"

namespace {

using testing::HasSubstr;

TEST(Tied, WeightsGetTheSumOfTheirUsesGradientsUnderEveryChoice) {
    const parity::Model model = tied::model();
    const parity::Weights start = passes::weights_of(model);
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    std::mt19937 random(model->layer_count);
    passes::Problem problem(choices::searched_plan(model, options)->target, 3, random);
    problem.weights = start;
    const parity::Weights expected = tied::expected(start, problem);
    for (const sfit_step step : {SFIT_STEP_SPLIT, SFIT_STEP_GRADIENTS}) {
        options.step = step;
        for (const choices::Choice &choice :
             choices::covering_choices(choices::space_of(model.get(), options), 6)) {
            const parity::Plan plan = choices::plan_with(model.get(), options, choice);
            EXPECT_TRUE(choices::same_updates(start, expected, passes::run(plan, problem)))
                << step << ", " << choices::describe(choice);
        }
    }
}

TEST(Tied, WeightsAreCountedOnceAndMustMatch) {
    auto info = SFIT_INIT(sfit_model_info);
    sfit_model_describe(tied::model().get(), &info);
    EXPECT_EQ(info.parameters, (81 + 3) + 2 * 6 + (144 + 12) + 1);
    for (const auto &[override, complaint] : std::map<std::string, std::string>{
             {"layers.a2.bias=false", R"("weights_of": "a" must be a conv2d too)"},
             {"layers.a.frozen=true", R"("bias" and "frozen")"},
             {"layers.b2.weights_of=a", "must be a linear too"},
             {"layers.b.weights_of=b2", "only those before it"},
             {"layers.a.weights_of=input", "the input has none"}}) {
        const std::string text = override;
        EXPECT_THAT([&] { passes::with(tied::model(), {text}); },
                    testing::ThrowsMessage<std::runtime_error>(HasSubstr(complaint)));
    }
}

} // namespace
