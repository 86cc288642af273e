// Every rank of a real MPI job runs these together.
#include <gmock/gmock.h>

#include "tests/net/sequences.h"
#include "tests/net/tied.h"
#include "tests/ranks/ranks.h"

namespace {

using testing::HasSubstr;

sfit_plan_options sharded(const parity::Case &c, int stage) {
    sfit_plan_options options = c.options();
    options.threads = 1;
    options.ranks = ranks::size();
    options.zero = static_cast<sfit_zero>(SFIT_ZERO_0 + stage);
    return options;
}

class Sharding : public testing::TestWithParam<std::string> {};

// Each stage runs with time whole and with time in chunks, its blocks' options drawn at random.
TEST_P(Sharding, MatchesThePeersAtEveryStage) {
    const parity::Case c = parity::load(GetParam());
    std::mt19937 random(ranks::size());
    const choices::Space space = choices::space_of(c.model.get(), sharded(c, 0));
    for (int run = 0; run < 8; run++) {
        const bool chunked = run >= 4;
        if (chunked && space.layouts == 1) {
            break;
        }
        choices::Choice choice = choices::random_choice(space, random);
        choice.layout = chunked ? 1 + static_cast<int32_t>(random() % (space.layouts - 1)) : 0;
        const parity::Plan plan = choices::plan_with(c.model.get(), sharded(c, run % 4), choice);
        EXPECT_TRUE(parity::check_training(c, plan.get(), {}, ranks::world()))
            << "stage " << run % 4 << ", " << choices::describe(choice);
    }
}

TEST_P(Sharding, GivesThePeersFigures) {
    const parity::Case c = parity::load(GetParam());
    sfit_plan_options options = sharded(c, 3);
    options.inference = options.activity = true;
    EXPECT_TRUE(parity::check_figures(c, parity::plan(c, options).get(), {}, ranks::world()));
}

INSTANTIATE_TEST_SUITE_P(Parity, Sharding, testing::ValuesIn(parity::names()),
                         [](const auto &test) { return test.param; });

class ShardedNet : public testing::Test {
  protected:
    void start(int stage, uint32_t seed = 0) {
        net.reset();
        plan = choices::searched_plan(c.model, sharded(c, stage));
        net = choices::make_net(plan.get(), seed, ranks::world());
    }

    sfit_status step() {
        sfit_batch batch = SFIT_INIT(sfit_batch);
        batch.samples = 1;
        batch.inputs = c.steps[0].inputs.data();
        batch.labels = &label;
        return sfit_net_train(net.get(), &batch, nullptr, &error);
    }

    parity::Case c = parity::load("mini_fashion");
    parity::Plan plan;
    choices::Net net{nullptr, sfit_net_destroy};
    int32_t label = 0;
    sfit_error error{};
    bool is_last = ranks::rank() == ranks::size() - 1;
};

TEST_F(ShardedNet, DrawsTheWeightsOfOneRank) {
    const parity::Weights alone =
        choices::initial_weights(choices::searched_plan(c.model, c.options()).get(), 7);
    start(3, 7);
    for (const auto &[name, expected] : alone) {
        parity::Floats values(expected.size());
        ASSERT_EQ(sfit_net_read(net.get(), name.c_str(), values.data(), values.size(), &error),
                  SFIT_OK);
        EXPECT_EQ(values, expected) << name;
    }
}

// Every rank takes one sample of the batch that one rank takes whole.
void expect_the_training_of_one_rank(const parity::Model &model) {
    const parity::Weights start = passes::weights_of(model);
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.batch = ranks::size();
    const parity::Plan alone = choices::searched_plan(model, options);
    std::mt19937 random(model->layer_count);
    passes::Problem problem(alone->target, options.batch, random);
    parity::Weights expected = passes::run(alone, problem);
    expected.erase("rates");
    expected.erase("output 0");

    for (parity::Floats *all : {&problem.samples.inputs, problem.output_gradients.data()}) {
        const auto share = static_cast<ptrdiff_t>(all->size()) / ranks::size();
        const auto first = all->begin() + share * ranks::rank();
        *all = parity::Floats(first, first + share);
    }
    problem.samples.labels.resize(1);
    for (float &gradient : problem.rate_gradients) {
        gradient /= static_cast<float>(ranks::size());
    }
    options.ranks = ranks::size();
    for (int round = 0; round < 12; round++) {
        options.zero = static_cast<sfit_zero>(SFIT_ZERO_0 + round % 4);
        const choices::Choice choice =
            choices::random_choice(choices::space_of(model.get(), options), random);
        const parity::Plan plan = choices::plan_with(model.get(), options, choice);
        passes::Memory memory;
        const choices::Net net = choices::make_net(plan.get(), 0, ranks::world());
        EXPECT_TRUE(choices::same_updates(start, expected, passes::run(net.get(), problem, memory)))
            << round << ", " << choices::describe(choice);
    }
}

TEST(ShardedPasses, TrainSharedWeightsAsOneRankDoes) {
    expect_the_training_of_one_rank(tied::model());
}

TEST(ShardedPasses, TrainRecurrenceAndMixedStepsAsOneRankDoes) {
    expect_the_training_of_one_rank(sequences::model());
}

TEST_F(ShardedNet, ExchangesWhatWasPlanned) {
    for (int stage = 0; stage < 4; stage++) {
        start(stage);
        ASSERT_EQ(step(), SFIT_OK) << error.message;
        ASSERT_EQ(step(), SFIT_OK) << error.message;
        sfit_net_info info = SFIT_INIT(sfit_net_info);
        sfit_net_describe(net.get(), &info);
        EXPECT_GT(info.exchanged_bytes, 0);
        EXPECT_EQ(info.exchanged_bytes, 2 * plan->info.exchanged_bytes) << stage;
    }
}

TEST_F(ShardedNet, AReplicaThatDriftsStopsEveryRank) {
    start(0);
    ASSERT_EQ(step(), SFIT_OK);
    const sfit_model_tensor_spec &tensor = c.model->tensors[0];
    const parity::Floats values(tensor.elements, is_last ? 0.2F : 0.1F);
    ASSERT_EQ(sfit_net_write(net.get(), tensor.name, values.data(), values.size(), &error),
              SFIT_OK);
    EXPECT_EQ(step(), SFIT_RANKS_DIFFER);
    EXPECT_THAT(error.message, HasSubstr("replicated weights"));
    EXPECT_THAT(error.message, HasSubstr("rank " + std::to_string(ranks::size() - 1)));
}

TEST_F(ShardedNet, OneRanksBadBatchIsEveryonesError) {
    start(2);
    label = is_last ? 1000 : 0;
    EXPECT_EQ(step(), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("label 1000"));
    label = 0;
    EXPECT_EQ(step(), SFIT_OK) << error.message;
}

TEST_F(ShardedNet, RanksThatDifferAtTheStartAreRefused) {
    const auto refused = [](const char *what) {
        return testing::ThrowsMessage<std::runtime_error>(HasSubstr(what));
    };
    EXPECT_THAT([&] { start(is_last ? 3 : 1); }, refused("the plan"));
    EXPECT_THAT([&] { start(1, is_last ? 1 : 0); }, refused("the seed"));
    plan.reset();
    c.model = parity::load(is_last ? "mini_vgg16" : "mini_fashion").model;
    EXPECT_THAT([&] { start(1); }, refused("the model"));
}

} // namespace
