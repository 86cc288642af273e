// What the tests of the CUDA back end open it with.
#ifndef SFIT_TESTS_CUDA_TRAINER_H
#define SFIT_TESTS_CUDA_TRAINER_H

#include "tests/parity/parity.h"

extern "C" {
#include "device/backend.h"
}

#include <cmath>

inline sfit_device_config config_for(sfit_precision precision) {
    sfit_device_config config{};
    config.threads = 1;
    config.precision = precision;
    return config;
}

// A small net that calls every library, for tests that drive the steps themselves.
class Trainer {
  public:
    static constexpr int batch_size = 3;

    static parity::Plan plan(sfit_precision precision = SFIT_PRECISION_FP32, uint64_t budget = 0) {
        static const parity::Model model = parity::parse(R"({
          "format": 1, "timesteps": 2, "input": {"shape": [2, 4, 4], "encoding": "direct"},
          "layers": [
            {"type": "conv2d", "name": "conv", "out_channels": 8, "kernel_size": 3, "padding": 1},
            {"type": "batch_norm"}, {"type": "leaky", "beta": 0.5},
            {"type": "conv2d", "out_channels": 8, "kernel_size": 1}, {"type": "flatten"},
            {"type": "linear", "name": "fc", "out_features": 4}],
          "loss": {"type": "cross_entropy", "over_time": "mean"},
          "optimizer": {"type": "adam", "lr": 0.01}})");
        parity::Case c;
        c.model = model;
        sfit_plan_options options = SFIT_INIT(sfit_plan_options);
        options.batch = batch_size;
        options.device = SFIT_DEVICE_CUDA;
        options.precision = precision;
        options.budget = budget;
        options.card = "a100-40gb";
        return parity::plan(c, options);
    }

    explicit Trainer(parity::Plan given, const sfit_net_options *options = nullptr)
        : plan_(std::move(given)) {
        created = sfit_net_create(plan_.get(), options, &net, &error);
    }
    ~Trainer() {
        sfit_net_destroy(net);
    }
    Trainer(const Trainer &) = delete;
    Trainer &operator=(const Trainer &) = delete;

    // Each `number` is another batch. Its memory is spoiled at once, as a loader may reuse it.
    sfit_status submit(int number) {
        std::vector<float> inputs(batch_size * 32);
        std::vector<int32_t> labels = {number % 4, 3, 0};
        for (size_t i = 0; i < inputs.size(); i++) {
            inputs[i] = std::sin(static_cast<float>(i * i + number));
        }
        sfit_batch batch = SFIT_INIT(sfit_batch);
        batch.samples = batch_size;
        batch.inputs = inputs.data();
        batch.labels = labels.data();
        const sfit_status status = sfit_net_submit(net, &batch, &error);
        inputs.assign(inputs.size(), NAN);
        labels.assign(labels.size(), -1);
        return status;
    }

    sfit_status collect() {
        return sfit_net_collect(net, &result, &error);
    }

    sfit_status read(std::vector<float> &weights, const char *name = "conv.weight",
                     size_t count = 144) {
        weights.resize(count);
        return sfit_net_read(net, name, weights.data(), count, &error);
    }

    sfit_net *net = nullptr;
    sfit_status created;
    sfit_error error{};
    sfit_result result = SFIT_INIT(sfit_result);

  private:
    parity::Plan plan_;
};

#endif
