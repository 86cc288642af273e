// A model that has layers written as equations in every place that a plan treats differently.
#ifndef SFIT_TESTS_NET_EQUATIONS_H
#define SFIT_TESTS_NET_EQUATIONS_H

#include "tests/net/passes.h"

namespace equations {

inline parity::Model model(const std::string &encoding, const std::string &statistics) {
    const parity::Model parsed = parity::parse(R"json({
      "timesteps": 5, "input": {"shape": [2, 4, 4]}, "layers": [
        {"type": "elementwise", "name": "shifted", "output": "x + place",
         "parameters": {"place": {"value": 0, "spread": 0.3, "per": ["position", "channel"],
                                  "learn": true}}},
        {"type": "conv2d", "out_channels": 6, "kernel_size": 3, "padding": 1},
        {"type": "batch_norm", "name": "norm"},
        {"type": "neuron", "name": "adaptive", "state": {"v": "0.1 * beta", "w": 0},
         "parameters": {"beta": {"value": 0.5, "spread": 0.4, "per": "channel", "learn": true},
                        "jump": {"value": 0.2, "spread": 0.1, "per": "neuron"}},
         "step": ["h = sigmoid(beta) * v + x - w", "s = spike(h - 0.4)", "v = h * (1 - s)",
                  "w = 0.9 * w + jump * s"], "output": "s"},
        {"type": "max_pool2d", "name": "pooled", "kernel_size": 2},
        {"type": "elementwise", "name": "halved", "output": "x * 0.5"},
        {"type": "conv2d", "out_channels": 2, "kernel_size": 1},
        {"type": "neuron", "name": "counts", "state": {"v": 0}, "membrane": "h",
         "parameters": {"gain": {"value": 4, "spread": 1, "per": "step", "learn": true}},
         "step": ["h = v / 2 + gain * x + 1", "s = gradient(round(clamp(h, 0, 4)), h, 0 < h < 4)",
                  "v = h - s"], "output": "s / 4"},
        {"type": "elementwise", "name": "gated", "inputs": ["halved", "counts"], "heads": 2,
         "output": "x * y"},
        {"type": "lif", "name": "again", "inputs": "pooled", "v_threshold": 0.6},
        {"type": "elementwise", "name": "both", "inputs": ["pooled", "again"], "output": "x * (1 - y)"},
        {"type": "global_avg_pool", "name": "mean", "inputs": "shifted"},
        {"type": "linear", "name": "drive", "out_features": 6},
        {"type": "elementwise", "name": "mixed", "inputs": ["drive", "gated", "both", "gated"],
         "variables": ["a", "b", "c", "d"], "output": "tanh(a) * k + b * d + c + t / 8",
         "parameters": {"k": {"value": 1, "per": "channel", "learn": true, "name": "adaptive.beta"}}},
        {"type": "neuron", "name": "last", "inputs": ["mixed", "drive"], "state": {"v": 0},
         "parameters": {"k": {"value": 1, "per": "channel", "learn": true, "name": "adaptive.beta"}},
         "step": "v = k * v + x * y", "output": "v"}],
      "outputs": ["last", "counts", {"layer": "counts", "on": "membrane"}],
      "loss": {"type": "mse"}, "optimizer": {"type": "sgd", "lr": 1}})json");
    return passes::with(parsed,
                        {"input.encoding=" + encoding, "layers.norm.statistics=" + statistics});
}

} // namespace equations

#endif
