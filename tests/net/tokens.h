// A model with every layer that works on tokens.
#ifndef SFIT_TESTS_NET_TOKENS_H
#define SFIT_TESTS_NET_TOKENS_H

#include "tests/net/choices.h"

namespace tokens {

inline parity::Model model_of(const std::string &input, const std::string &layers) {
    return parity::parse(R"({"timesteps": 4, "input": )" + input + R"(, "layers": [)" + layers +
                         R"(], "optimizer": {"type": "sgd", "lr": 1}})");
}

// Has a view that is alone in its block, one whose input is also read, and a product of a value
// that is the same at every step with one that is not.
inline parity::Model model(const std::string &encoding) {
    const char *const layers = R"(
    {"type": "conv2d", "name": "stem", "out_channels": 12, "kernel_size": 1},
    {"type": "reshape", "name": "tokens", "shape": [12, 6]},
    {"type": "lif", "name": "spikes", "v_threshold": 0.1},
    {"type": "reshape", "name": "map", "shape": [12, 3, 2]},
    {"type": "linear", "out_features": 12, "per_position": true},
    {"type": "permute", "view": [2, 6, 3, 2], "order": [1, 3, 0, 2], "shape": [12, 6]},
    {"type": "batch_norm"}, {"type": "if", "name": "qk", "v_threshold": 0.3},
    {"type": "slice", "name": "q", "stop": 6},
    {"type": "slice", "name": "k", "inputs": "qk", "start": 6},
    {"type": "matmul", "name": "qTk", "inputs": ["q", "k"], "heads": 2, "transpose": [true, false]},
    {"type": "matmul", "inputs": ["tokens", "qTk"], "heads": 2, "scale": 0.125},
    {"type": "lif", "name": "attended", "v_threshold": 0.05},
    {"type": "reduce", "name": "most", "inputs": "tokens", "op": "max", "axes": [1]},
    {"type": "concat", "inputs": ["most", "attended", "spikes"], "axis": 1},
    {"type": "conv1d", "out_channels": 4, "kernel_size": 3, "stride": 2},
    {"type": "avg_pool1d", "kernel_size": 2},
    {"type": "reduce", "op": "mean", "axes": [0], "keepdim": false})";
    return model_of(R"({"shape": [3, 2, 3], "encoding": ")" + encoding + "\"}", layers);
}

} // namespace tokens

#endif
