// A model that uses one convolution three times and one linear layer twice: before, in and after
// time loops, and in tiles of rows.
#ifndef SFIT_TESTS_NET_TIED_H
#define SFIT_TESTS_NET_TIED_H

#include "tests/net/passes.h"

namespace tied {

inline parity::Model apart() {
    return parity::parse(R"({"timesteps": 4, "input": {"shape": [3, 4, 4]}, "layers": [
        {"type": "conv2d", "name": "a", "out_channels": 3, "kernel_size": 3, "padding": 1},
        {"type": "leaky", "beta": 0.8, "threshold": 0.3},
        {"type": "conv2d", "name": "a2", "out_channels": 3, "kernel_size": 3, "padding": 1},
        {"type": "batch_norm", "statistics": "running"}, {"type": "lif", "v_threshold": 0.05},
        {"type": "batch_norm", "statistics": "all_steps"},
        {"type": "conv2d", "name": "a3", "out_channels": 3, "kernel_size": 3, "padding": 1,
         "stride": 2},
        {"type": "if", "v_threshold": 0.3}, {"type": "flatten"},
        {"type": "linear", "name": "b", "out_features": 12}, {"type": "plif", "v_threshold": 0.1},
        {"type": "linear", "name": "b2", "out_features": 12}],
        "optimizer": {"type": "sgd", "lr": 1}})");
}

inline const std::map<std::string, std::string> &owners() {
    static const std::map<std::string, std::string> all = {{"a2", "a"}, {"a3", "a"}, {"b2", "b"}};
    return all;
}

inline parity::Model model() {
    std::vector<std::string> overrides;
    for (const auto &[layer, owner] : owners()) {
        overrides.push_back("layers." + layer);
        overrides.back() += ".weights_of=" + owner;
    }
    return passes::with(apart(), overrides);
}

// The tensors after one step from `start`: each use's change, with the layers apart, added up.
inline parity::Weights expected(const parity::Weights &start, passes::Problem problem) {
    problem.weights = start;
    for (const auto &[layer, owner] : owners()) {
        for (const char *part : {".weight", ".bias"}) {
            problem.weights[layer + part] = start.at(owner + part);
        }
    }
    parity::Weights found = passes::run(
        choices::searched_plan(apart(), passes::options_for(SFIT_STEP_GRADIENTS)), problem);
    for (const auto &[layer, owner] : owners()) {
        for (const char *part : {".weight", ".bias"}) {
            for (size_t at = 0; at < found[owner + part].size(); at++) {
                found[owner + part][at] += found[layer + part][at] - start.at(owner + part)[at];
            }
            found.erase(layer + part);
        }
    }
    return found;
}

} // namespace tied

#endif
