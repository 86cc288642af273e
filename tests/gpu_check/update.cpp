// gpu_probe update: one training step for each RUN, from the same weights and batch.
//
// All is raw fp32, so that no file is written. Standard input has the inputs, the targets and every
// tensor in the order of their names. For each RUN, standard output gets the loss and the tensors.
#include "tests/gpu_check/probe.h"

#include <cstdio>
#include <map>
#include <stdexcept>

namespace probe {
namespace {

using Floats = std::vector<float>;
using Tensors = std::map<std::string, Floats>;

constexpr int most_halvings = 24; // of fp16's loss scale

Floats take(size_t count) {
    Floats values(count);
    if (std::fread(values.data(), sizeof(float), count, stdin) != count) {
        throw std::runtime_error("the input is too short for this model and batch");
    }
    return values;
}

void give(const Floats &values) {
    if (std::fwrite(values.data(), sizeof(float), values.size(), stdout) != values.size()) {
        throw std::runtime_error("cannot write the result");
    }
}

Tensors take_tensors(const Job &job) {
    std::map<std::string, size_t> counts;
    sfit_tensor_info info = SFIT_INIT(sfit_tensor_info);
    for (size_t i = 0; sfit_model_tensor(job.model.get(), i, &info); i++) {
        counts[info.name] = elements(info.shape);
    }
    Tensors tensors;
    for (const auto &[name, count] : counts) {
        tensors[name] = take(count);
    }
    if (std::getchar() != EOF) {
        throw std::runtime_error("the input is too long for this model and batch");
    }
    return tensors;
}

double update(Job &job, const Floats &inputs, const Floats &targets, const Tensors &tensors) {
    for (int attempt = 0; attempt < most_halvings; attempt++) {
        for (const auto &[name, values] : tensors) {
            job.check(sfit_net_write(job.net.get(), name.c_str(), values.data(), values.size(),
                                     &job.error));
        }
        const sfit_result result = job.train(inputs, targets);
        if (!result.update_skipped) {
            return result.loss;
        }
    }
    throw std::runtime_error("the gradient overflows at every loss scale");
}

} // namespace

void step_once(const Words &words) {
    Floats inputs;
    Floats targets;
    Tensors tensors;
    for (size_t run = 2; run < words.size(); run++) {
        Job job(words[1], words[0], words[run]);
        if (inputs.empty()) {
            inputs = take(job.input_count());
            targets = take(job.target_count());
            tensors = take_tensors(job);
        }
        give({static_cast<float>(update(job, inputs, targets, tensors))});
        for (const auto &[name, before] : tensors) {
            Floats after(before.size());
            job.check(
                sfit_net_read(job.net.get(), name.c_str(), after.data(), after.size(), &job.error));
            give(after);
        }
    }
}

} // namespace probe
