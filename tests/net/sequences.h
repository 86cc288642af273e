// A model with every layer that carries something through time or normalises a frame.
#ifndef SFIT_TESTS_NET_SEQUENCES_H
#define SFIT_TESTS_NET_SEQUENCES_H

#include "tests/net/passes.h"

namespace sequences {

// `fire` is "spike", or "sigmoid" where rounding must not flip anything.
inline std::string neuron(const std::string &fire, const std::string &maps) {
    return R"({"type": "neuron", "state": {"v": 0.1, "s": 0}, "output": "s",
        "parameters": {"beta": {"value": 0.7, "per": "channel", "learn": true}},
        "step": ["v = beta * v + x + r - 0.5 * s", "s = )" +
           fire + R"x((v - 0.3)"], "recurrent": {"r": )x" + maps + "}}";
}

// No norm follows `mix`: it would cancel the gradients of its bias and scale, leaving only
// rounding.
inline parity::Model model(const std::string &fire = "spike") {
    return parity::parse(
        R"({"timesteps": 7, "input": {"shape": [2, 5, 4], "encoding": "sequence"}, "layers": [
        {"type": "conv2d", "out_channels": 4, "kernel_size": 3, "padding": 1}, )" +
        neuron(fire, R"({"of": "s", "type": "conv2d", "kernel_size": 3, "padding": 1})") + R"(,
        {"type": "dropout", "p": 0.25, "over": "channel"},
        {"type": "adaptive_avg_pool2d", "output_size": 3}, {"type": "layer_norm", "over": "frame"},
        {"type": "group_norm", "num_groups": 2},
        {"type": "mix_steps", "name": "mix", "band": 3, "sliding": true}, {"type": "flatten"}, )" +
        neuron(fire, R"({"of": "v", "with_input": true, "train_diagonal": false})") + R"(,
        {"type": "linear", "out_features": 40}, )" +
        neuron(fire, R"({"of": "s"})") + R"(,
        {"type": "linear", "out_features": 3}],
        "loss": {"over_time": "each"}, "optimizer": {"type": "sgd", "lr": 0.05}})");
}

// The same with the other kinds of mixing, truncated, and with frozen layers.
inline std::vector<parity::Model> variants() {
    std::vector<parity::Model> all;
    for (const std::vector<std::string> &overrides : std::vector<std::vector<std::string>>{
             {},
             {"layers.mix.sliding=false", "truncate=3"},
             {R"(layers.mix={"type": "mix_steps"})", "layers.10.frozen=true"}}) {
        all.push_back(passes::with(model(), overrides));
    }
    return all;
}

} // namespace sequences

#endif
