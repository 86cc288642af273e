#include "tests/cuda/routine.h"

#include "device/cuda/api.h"
extern "C" {
#include "device/cuda/graph_cache.h"
#include "train/net.h"
}

#include <array>
#include <cstdlib>
#include <stdexcept>

namespace routine {
namespace {

constexpr int most_samples = 3, timesteps = 3, outputs = 4, layers = 7;

parity::Model model_for(Task task) {
    const bool images = task == Task::images;
    return parity::parse(std::string(R"({"format": 1, "timesteps": 3,
      "input": {"shape": [2, 4, 4], "encoding": ")") +
                         (images ? "rate" : "sequence") + R"("},
      "layers": [
        {"type": "conv2d", "name": "conv", "out_channels": 8, "kernel_size": 3, "padding": 1,
         "bias": false},
        {"type": "batch_norm"}, {"type": "leaky", "beta": 0.5}, {"type": "flatten"},
        {"type": "linear", "out_features": 8}, {"type": "dropout", "p": 0.25},
        {"type": "linear", "out_features": 4}],
      "optimizer": {"type": "sgd", "lr": 0.01, "momentum": 0.9, "accumulate": 2},
      "loss": )" +
                         (images ? R"({"type": "cross_entropy", "over_time": "mean"}})"
                                 : R"({"type": "mse", "over_time": "each"}})"));
}

parity::Floats noise(size_t count, int number) {
    std::mt19937 random(number);
    parity::Floats values(count);
    for (float &value : values) {
        value = static_cast<float>(random() % 256) / 256;
    }
    return values;
}

struct Batch {
    Batch(Task task, int number)
        : inputs(noise(size_t{most_samples} * timesteps * 32, number)),
          targets(noise(size_t{most_samples} * timesteps * outputs, -number)),
          labels{number % outputs, 3, 0}, lengths{1 + number % timesteps, timesteps, 2} {
        const bool images = task == Task::images;
        view.samples = number % 5 == 4 ? 2 : most_samples;
        view.inputs = inputs.data();
        view.labels = images ? labels.data() : nullptr;
        view.targets = images ? nullptr : targets.data();
        view.targets_per_step = !images && number % 7 != 6;
        view.lengths = images || number % 4 == 3 ? nullptr : lengths.data();
        view.position = number;
        view.more_follow = number % 3 == 0;
        view.observe = number % 6 == 1;
    }

    parity::Floats inputs, targets;
    std::array<int32_t, most_samples> labels, lengths;
    sfit_batch view = SFIT_INIT(sfit_batch);
};

class Pupil {
  public:
    explicit Pupil(const Setting &setting) : setting_(setting), model_(model_for(setting.task)) {
        sfit_plan_options options = SFIT_INIT(sfit_plan_options);
        options.batch = most_samples;
        options.device = setting.device;
        options.precision = setting.precision;
        options.card = setting.device == SFIT_DEVICE_CUDA ? "a100-40gb" : nullptr;
        plan_ = choices::searched_plan(model_, options);
        setenv("SPIKEFIT_GPU_GRAPHS", setting.graphs ? "1" : "0", 1);
        net_ = choices::make_net(plan_.get(), 1);
        unsetenv("SPIKEFIT_GPU_GRAPHS");
    }

    void train(int number) {
        check(sfit_net_set_learning_rate(net_.get(), 0.05 / (1 + number), &error_));
        const Batch batch(setting_.task, number);
        check(sfit_net_submit(net_.get(), &batch.view, &error_));
        collect_down_to(setting_.in_flight - 1);
    }

    void evaluate(int number) {
        collect_down_to(0);
        sfit_result result = SFIT_INIT(sfit_result);
        const Batch batch(setting_.task, number);
        check(sfit_net_evaluate(net_.get(), &batch.view, &result, &error_));
        outcome_.numbers.push_back(result.loss);
    }

    // As restoring a checkpoint does.
    void reseed() {
        net_->seed++;
    }

    Outcome finish() {
        collect_down_to(0);
        parity::Floats weights(144);
        check(sfit_net_read(net_.get(), "conv.weight", weights.data(), weights.size(), &error_));
        outcome_.numbers.insert(outcome_.numbers.end(), weights.begin(), weights.end());
        if (setting_.device == SFIT_DEVICE_CUDA) {
            outcome_.graphed_ops = sfit_cuda_graph_cache_of(net_->device)->graphed_ops;
        }
        return outcome_;
    }

  private:
    void check(sfit_status status) const {
        if (status != SFIT_OK) {
            throw std::runtime_error(error_.message);
        }
    }

    void collect_down_to(int in_flight) {
        while (net_->submitted - net_->collected > in_flight) {
            std::array<double, layers> rates{};
            std::array<double, layers> norms{};
            sfit_result result = SFIT_INIT(sfit_result);
            result.firing_rates = rates.data();
            result.gradient_norms = norms.data();
            check(sfit_net_collect(net_.get(), &result, &error_));
            // An overflow leaves NaN, which would equal nothing.
            norms = result.update_skipped ? decltype(norms){} : norms;
            outcome_.numbers.insert(outcome_.numbers.end(), {result.loss, rates[2], norms[0]});
        }
    }

    Setting setting_;
    parity::Model model_;
    parity::Plan plan_;
    choices::Net net_{nullptr, sfit_net_destroy};
    sfit_error error_{};
    Outcome outcome_;
};

} // namespace

Outcome run(const Setting &setting) {
    Pupil pupil(setting);
    for (int number = 0; number < setting.batches; number++) {
        pupil.train(number);
        if (number % 6 == 5) {
            pupil.evaluate(number);
        }
        if (number == 14) {
            pupil.reseed();
        }
    }
    return pupil.finish();
}

} // namespace routine
