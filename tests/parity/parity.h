// Compares spikefit with snnTorch, SpikingJelly and Norse, on cases that they trained in float64.
// tools/peers/make_fixtures.py writes the cases and describes their files.
//
//     const parity::Case c = parity::load(name);
//     sfit_plan_options options = c.options();
//     options.budget = SFIT_BUDGET_MIN;
//     EXPECT_TRUE(parity::check_training(c, parity::plan(c, options).get()));
#ifndef SFIT_TESTS_PARITY_PARITY_H
#define SFIT_TESTS_PARITY_PARITY_H

#include <gtest/gtest.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "spikefit.h"

namespace parity {

using Floats = std::vector<float>;
using Weights = std::map<std::string, Floats>;
using Model = std::shared_ptr<sfit_model>;
using Plan = std::shared_ptr<sfit_plan>;

// A batch, and what the peers made of it. An array that does not apply is empty.
struct Batch {
    int64_t samples = 0;
    int64_t position = 0;
    Floats inputs, targets;
    std::vector<int32_t> labels, masks, lengths;
    bool more_follow = false;

    std::vector<int32_t> classes; // predicted, for each label or each pixel of the masks
    std::vector<int32_t> places;  // of each label among the classes, from 0
    Floats activity;              // by layer: its firing rate, synops and MACs
    double loss = 0;
    Floats firing_rates, gradient_norms; // by layer
    Floats learning_rate;                // one, if the model has a schedule
};

struct Case {
    std::string name;
    std::string json; // the model file
    Model model;
    uint64_t seed = 0; // decides dropout and rate encoding
    Weights initial, trained;
    std::vector<Batch> steps; // the last is short; an update follows each without `more_follow`
    Batch evaluation;         // in eval mode, with the trained weights
    Floats outputs;           // of `evaluation`: [samples, timesteps, ...output]

    // A training plan on the CPU, with no budget, for the case's largest batch.
    [[nodiscard]] sfit_plan_options options() const;
};

// The most that each score may be. NaN always fails, and so does any other predicted class.
struct Tolerance {
    // For each tensor of n elements: |ours - peer| / (|the peer's change| + 1e-3 sqrt(n)).
    // And for each layer's gradient norm: |ours - peer| / (peer + 0.01).
    double tensor = 2e-4;
    double loss = 2e-4;    // |ours - peer|
    double outputs = 2e-4; // as a tensor, changed from zero
};

// The defaults for fp32. For 16 bits, four times what PyTorch's autocast may score on a case.
Tolerance tolerance(sfit_precision precision);

// The cases that hold in this precision, in order, usable as GoogleTest parameter names. Rounding
// to 16 bits flips spikes in most, and then even PyTorch's weights end as far from the right ones
// as they began. Those named coarse_* keep every membrane 0.025 from its threshold.
std::vector<std::string> names(sfit_precision precision = SFIT_PRECISION_FP32);

// These throw std::runtime_error, which GoogleTest reports as the test's failure.
Case load(const std::string &name);
Model parse(const std::string &json);
Plan plan(const Case &c, const sfit_plan_options &options);

// Success or failure, the result's message gives the worst score and what had it. A call that the
// library refuses throws instead, so it is never mistaken for a wrong answer.

// Trains a net of this plan from the initial weights, then evaluates it. Checks every loss,
// predicted class and learning rate, every tensor, and at every other step the firing rates and
// gradient norms. A step that overflows fp16 is repeated.
// In a world, every rank calls it and takes a share of each batch.
testing::AssertionResult check_training(const Case &c, const sfit_plan *plan,
                                        const Tolerance &tolerance = {},
                                        sfit_world *world = nullptr);
// For a plan with `inference` and `outputs`: evaluates the peers' trained weights. Checks the
// outputs, the loss and the predicted classes.
testing::AssertionResult check_inference(const Case &c, const sfit_plan *plan,
                                         const Tolerance &tolerance = {});
// For a plan with `activity`: evaluates the peers' trained weights twice over, into one set of
// figures. Checks those of the classes, and the layers' too if the case has a record of them.
testing::AssertionResult check_figures(const Case &c, const sfit_plan *plan,
                                       const Tolerance &tolerance = {},
                                       sfit_world *world = nullptr);

} // namespace parity

#endif
