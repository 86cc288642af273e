// Plans that the search would not pick for a small model, and models to try them on.
#ifndef SFIT_TESTS_NET_CHOICES_H
#define SFIT_TESTS_NET_CHOICES_H

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "tests/parity/parity.h"

extern "C" {
#include "compile/plan.h"
}

namespace choices {

struct Choice {
    int32_t layout = 0;
    int32_t checkpoints = 1;
    std::vector<int32_t> options;
    sfit_room room = SFIT_ROOM_NONE; // means something only on a GPU
    std::vector<int32_t> runs = {};  // none, or as in sfit_choice
};

std::string describe(const Choice &choice);

// What a model and its options leave to choose.
struct Space {
    int32_t blocks = 0, layouts = 0, options = 0;
};

// Small enough that the tests' linear layers are updated a few rows at a time.
constexpr uint64_t kRowTileBytes = 256;

using Net = std::unique_ptr<sfit_net, decltype(&sfit_net_destroy)>;

// These throw std::runtime_error if the library refuses, as it does a plan that fails its check.
Net make_net(const sfit_plan *plan, uint32_t seed, sfit_world *world = nullptr);
parity::Model installed(const std::string &name, std::vector<const char *> overrides = {});
Net make_net(const sfit_plan *plan, const sfit_net_options &options);
parity::Plan searched_plan(const parity::Model &model, const sfit_plan_options &options);
parity::Plan plan_with(const sfit_model *model, const sfit_plan_options &options,
                       const Choice &choice);
// Calls `visit` with the planner that the search would use.
void with_planner(const sfit_model *model, const sfit_plan_options &options,
                  const std::function<void(const sfit_planner &)> &visit);
// Leaves the choice's schedule built and analysed in the planner's space.
const sfit_schedule &build(const sfit_planner &planner, Choice choice);

Space space_of(const sfit_model *model, const sfit_plan_options &options);
Choice random_choice(const Space &space, std::mt19937 &random);
// Joins all the blocks that can be joined.
Choice one_run(const Space &space, int32_t option);
// Every option on all blocks at once, a run of them all, every layout, and `mixtures` random
// choices.
std::vector<Choice> covering_choices(const Space &space, int mixtures);

// A model file: a random graph with branches, of about `blocks` convolutions.
std::string random_model(std::mt19937 &random, int blocks);

// Random inputs and labels. Sequences differ in length half of the time.
struct Samples {
    Samples(const sfit_target &target, int64_t count, std::mt19937 &random);
    [[nodiscard]] sfit_batch batch() const;

    parity::Floats inputs;
    std::vector<int32_t> labels, lengths;
};

// Fills all of the arena that need not last with NaN.
void poison_arena(sfit_net *net);

// Trains two batches, the second short, on data drawn from `seed`. With `poison`, all of the arena
// that need not last is filled with NaN before each. Returns the losses, what the second
// batch observed, and every tensor.
parity::Weights train(const sfit_plan *plan, uint32_t seed, bool poison);

// Succeeds if every tensor moved from `start` as in `expected`, to within rounding.
testing::AssertionResult same_updates(const parity::Weights &start, const parity::Weights &expected,
                                      const parity::Weights &actual);
parity::Weights read_weights(sfit_net *net);
parity::Weights initial_weights(const sfit_plan *plan, uint32_t seed);

} // namespace choices

#endif
