#include "tests/net/choices.h"

namespace choices {
namespace {

// Grows a chain of layers. Any earlier value of the current shape may be added back in, which
// gives skips of every length, across hoisted layers and time loops too.
class ModelWriter {
  public:
    explicit ModelWriter(std::mt19937 &random) : random_(random) {}

    std::string write(int blocks) {
        const std::string input =
            R"({"shape": [)" + std::to_string(channels_) + R"(, 9, 9], "encoding": )" +
            any({R"("direct")", R"("sequence")", R"("sequence")", R"("rate")"}) + "}";
        for (int block = 0; block < blocks; block++) {
            add_block();
        }
        add_head();
        return R"({"format": 1, "timesteps": )" + any({"1", "2", "3", "5", "7"}) +
               any({"", "", R"(, "truncate": 2)", R"(, "truncate": 3)"}) + R"(, "input": )" +
               input + R"(, "layers": [)" + layers_ + R"(], "loss": {"type": )" +
               any({R"("cross_entropy")", R"("mse")"}) + R"(, "over_time": )" +
               any({R"("last")", R"("mean")", R"("sum")", R"("max")", R"("each")", R"("each")"}) +
               R"(}, "optimizer": {"type": "sgd", "lr": 0.02)" +
               any({"", R"(, "momentum": 0.9)", R"(, "clip_norm": 0.5)"}) +
               any({"", "", R"(, "accumulate": 2)"}) + "}}";
    }

  private:
    bool chance(unsigned percent) {
        return random_() % 100 < percent;
    }

    std::string any(const std::vector<std::string> &items) {
        return items[random_() % items.size()];
    }

    void add(const std::string &fields) {
        const std::string name = "\"n" + std::to_string(count_++) + "\"";
        layers_ += (layers_.empty() ? "{" : ", {") + fields + R"(, "name": )" + name + "}";
        same_shape_.push_back(name);
    }

    std::string maybe_frozen() {
        return chance(15) ? R"(, "frozen": true)" : "";
    }

    // A bias just before a norm has no gradient but rounding, which plans need not agree on.
    void maybe_norm() {
        if (chance(70)) {
            const std::string bias = R"("bias": true)";
            if (const size_t at = layers_.find(bias, layers_.rfind(R"({"type")"));
                at != std::string::npos) {
                layers_.replace(at, bias.size(), R"("bias": false)");
            }
            add(R"("type": "batch_norm", "statistics": )" +
                std::string(chance(25) ? R"("all_steps")" : R"("per_step")") + maybe_frozen());
        }
    }

    void add_neuron() {
        add(any(
            {R"("type": "leaky", "beta": 0.8, "threshold": 0.4)",
             R"("type": "leaky", "beta": 0.6, "threshold": 0.3, "reset_mechanism": "zero")",
             R"("type": "if", "v_threshold": 0.5, "v_reset": null)",
             R"("type": "lif", "tau": 2, "v_threshold": 0.2)",
             R"("type": "plif", "v_threshold": 0.2)",
             R"("type": "leaky", "beta": 0.7, "threshold": 0.4, "learn_beta": true, "learn_threshold": true)",
             R"("type": "synaptic", "alpha": 0.5, "beta": 0.7, "threshold": 0.4, "learn_alpha": true)",
             R"("type": "li_box", "tau_mem_inv": 400)", R"("type": "sigmoid")"}));
    }

    // Where a cell can take it in. It draws nothing, so it goes by the layer's number.
    void maybe_relu() {
        const std::string last = layers_.substr(layers_.rfind('{') + 1);
        const bool fuses = last.find("batch_norm") != std::string::npos ||
                           last.find("li_box") != std::string::npos;
        if (fuses && count_ % 2 == 0) {
            add(R"("type": "relu")");
        }
    }

    void maybe_dropout() {
        if (chance(20)) {
            add(R"("type": "dropout", "p": 0.25, "mask": )" +
                any({R"("per_step")", R"("per_sequence")"}));
        }
    }

    void maybe_pool() {
        if (size_ >= 4 && chance(30)) {
            const bool overlaps = chance(40);
            same_shape_.clear();
            add(any({R"("type": "max_pool2d")", R"("type": "avg_pool2d")"}) +
                (overlaps ? R"(, "kernel_size": 3, "stride": 2, "padding": 1)"
                          : R"(, "kernel_size": 2)"));
            size_ = overlaps ? (size_ + 1) / 2 : size_ / 2;
        }
    }

    void maybe_resize() {
        if (size_ <= 9 && chance(25)) {
            const std::pair<std::string, int> ways[] = {
                {R"("type": "upsample", "scale_factor": 2)", size_ * 2},
                {R"("type": "upsample", "scale_factor": 1.5, "mode": "bilinear")", size_ * 3 / 2},
                {R"("type": "zero_pad2d", "padding": [2, -1, 0, 1])", size_ + 1},
                {R"("type": "conv_transpose2d", "kernel_size": 3, "stride": 2, "padding": 1, "out_channels": )" +
                     std::to_string(channels_),
                 size_ * 2 - 1}};
            const auto &[fields, size] = ways[random_() % std::size(ways)];
            same_shape_.clear();
            add(fields);
            size_ = size;
        }
    }

    void add_convolution(bool same_channels) {
        const std::string channels = std::to_string(channels_);
        add(any({R"("type": "conv2d", "padding": 1)", R"("type": "conv2d", "padding": 1)",
                 R"("type": "conv2d", "padding": 2, "dilation": 2)",
                 R"("type": "conv_transpose2d", "padding": 1)"}) +
            R"(, "kernel_size": 3, "out_channels": )" + channels + R"(, "groups": )" +
            (same_channels && chance(25) ? channels : "1") + R"(, "bias": )" +
            any({"true", "false"}) + maybe_frozen());
    }

    void maybe_join() {
        const std::string inputs =
            R"(, "inputs": [)" + same_shape_.back() + ", " + any(same_shape_) + "]";
        if (chance(40)) {
            add(R"("type": "add")" + inputs);
        } else if (chance(30)) {
            same_shape_.clear();
            add(R"("type": "concat")" + inputs);
            channels_ *= 2;
        }
    }

    void add_block() {
        const bool widens = channels_ > 33 || chance(30);
        if (widens) {
            channels_ = std::stoi(any({"2", "5", "33"}));
            same_shape_.clear();
        }
        if (widens || chance(85)) {
            add_convolution(!widens);
        }
        maybe_norm();
        if (chance(85)) {
            add_neuron();
        }
        maybe_relu();
        maybe_join();
        maybe_pool();
        maybe_resize();
        maybe_dropout();
    }

    void add_head() {
        add(any({R"("type": "flatten")", R"("type": "global_avg_pool")"}));
        if (chance(50)) {
            add(R"("type": "linear", "out_features": 11)");
            add_neuron();
            maybe_dropout();
        }
        add(R"("type": "linear", "out_features": 4)");
    }

    std::mt19937 &random_;
    std::string layers_;
    std::vector<std::string> same_shape_ = {R"("input")"};
    int count_ = 0;
    int channels_ = 3;
    int size_ = 9;
};

} // namespace

std::string random_model(std::mt19937 &random, int blocks) {
    return ModelWriter(random).write(blocks);
}

} // namespace choices
