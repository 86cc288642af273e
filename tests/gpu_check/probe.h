// What the commands of gpu_probe share. They report a failure by throwing.
#ifndef SFIT_TESTS_GPU_CHECK_PROBE_H
#define SFIT_TESTS_GPU_CHECK_PROBE_H

#include "spikefit.h"

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace probe {

using Words = std::vector<std::string>;

size_t elements(const sfit_shape &shape);

// A net on the GPU. `run` is a precision and a budget, as in "bf16:4GiB", "fp32:min" or "fp16:any".
class Job {
  public:
    Job(const std::string &model_path, const std::string &batch, const std::string &run);

    [[nodiscard]] size_t input_count() const;
    [[nodiscard]] size_t target_count() const;
    // The targets are dense, and the same at every step.
    sfit_result train(const std::vector<float> &inputs, const std::vector<float> &targets);
    void check(sfit_status status) const;

    sfit_error error{};
    sfit_model_info model_info = SFIT_INIT(sfit_model_info);
    sfit_plan_info plan_info = SFIT_INIT(sfit_plan_info);
    std::unique_ptr<sfit_model, void (*)(sfit_model *)> model{nullptr, sfit_model_destroy};
    std::unique_ptr<sfit_plan, void (*)(sfit_plan *)> plan{nullptr, sfit_plan_destroy};
    std::unique_ptr<sfit_net, void (*)(sfit_net *)> net{nullptr, sfit_net_destroy};
};

template <typename Work>
double seconds_of(const Work &work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void survey_algorithms(const Words &words);
void watch_steps(const Words &words);
void step_once(const Words &words);

} // namespace probe

#endif
