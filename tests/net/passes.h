// Runs a step in two calls, on arrays in host memory or wherever a test puts them.
#ifndef SFIT_TESTS_NET_PASSES_H
#define SFIT_TESTS_NET_PASSES_H

#include <list>

#include "tests/net/choices.h"

namespace passes {

// Host memory, with every array off the alignment that an allocator would give it.
class Memory {
  public:
    Memory() = default;
    Memory(const Memory &) = delete;
    Memory &operator=(const Memory &) = delete;
    virtual ~Memory() = default;
    virtual float *put(const parity::Floats &values);
    virtual parity::Floats get(const float *array, size_t count);
    [[nodiscard]] virtual void *stream() const {
        return nullptr;
    }

  private:
    std::list<parity::Floats> arrays_;
};

// A batch, and a loss that is linear in the outputs and the rates. An empty gradient is absent.
struct Problem {
    // Random inputs, and gradients for every output and every rate.
    Problem(const sfit_target &target, int64_t count, std::mt19937 &random);

    choices::Samples samples;
    std::vector<parity::Floats> output_gradients;
    parity::Floats rate_gradients;
    parity::Weights weights; // for a plan with SFIT_STEP_GRADIENTS
    bool channels_last = false, accumulate = false, more_follow = false;
};

// Has several outputs of every kind, and some of its norms in eval mode.
parity::Model random_model(std::mt19937 &random);
parity::Model with(const parity::Model &model, const std::vector<std::string> &overrides);
sfit_plan_options options_for(sfit_step step);
// The model's first weights.
parity::Weights weights_of(const parity::Model &model);

// A forward and a backward pass, on a poisoned arena.
// Gives "output 0" and so on, "rates", "input gradient" and each of the model's tensors afterwards,
// with the caller's ones stepped down their gradient as SGD with a rate of 1 would.
parity::Weights run(sfit_net *net, const Problem &problem, Memory &memory);
parity::Weights run(const parity::Plan &plan, const Problem &problem);

} // namespace passes

#endif
