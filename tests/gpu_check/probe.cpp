// gpu_probe: the measurements of tools/gpu-check that need to look inside the CUDA back end.
#include "tests/gpu_check/probe.h"

#include <cstdio>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>

namespace probe {
namespace {

const char *const usage = R"(Usage: gpu_probe algorithms BATCH RUN MODEL...
       gpu_probe steps BATCH RUN MODEL COUNT
       gpu_probe update BATCH MODEL RUN...
A RUN is a precision and a budget, such as bf16:4GiB, fp32:min or fp16:any.
)";

sfit_precision precision_named(const std::string &name) {
    const std::map<std::string, sfit_precision> known = {{"fp32", SFIT_PRECISION_FP32},
                                                         {"bf16", SFIT_PRECISION_BF16},
                                                         {"fp16", SFIT_PRECISION_FP16}};
    if (known.count(name) == 0) {
        throw std::runtime_error("'" + name + "' is not fp32, bf16 or fp16");
    }
    return known.at(name);
}

} // namespace

size_t elements(const sfit_shape &shape) {
    return std::accumulate(shape.dims, shape.dims + shape.rank, size_t{1}, std::multiplies<>());
}

Job::Job(const std::string &model_path, const std::string &batch, const std::string &run) {
    const size_t colon = run.find(':');
    const std::string budget = run.substr(colon + 1);
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.device = SFIT_DEVICE_CUDA;
    options.card = "h100"; // it has every precision, and its speeds only rank plans
    options.batch = std::stol(batch);
    options.precision = precision_named(run.substr(0, colon));
    options.budget = budget == "min" ? SFIT_BUDGET_MIN : SFIT_BUDGET_NONE;
    if (budget != "min" && budget != "any") {
        check(sfit_size_parse(budget.c_str(), &options.budget, &error));
    }
    sfit_model *loaded = nullptr;
    check(sfit_model_load(model_path.c_str(), nullptr, &loaded, &error));
    model.reset(loaded);
    sfit_model_describe(loaded, &model_info);
    sfit_plan *planned = nullptr;
    check(sfit_plan_create(loaded, &options, &planned, &error));
    plan.reset(planned);
    sfit_plan_describe(planned, &plan_info);
    sfit_net *created = nullptr;
    check(sfit_net_create(planned, nullptr, &created, &error));
    net.reset(created);
}

size_t Job::input_count() const {
    const int64_t frames = model_info.encoding == SFIT_ENCODING_SEQUENCE ? plan_info.timesteps : 1;
    return plan_info.batch * frames * elements(model_info.input);
}

size_t Job::target_count() const {
    return model_info.targets_input ? 0 : plan_info.batch * elements(model_info.output);
}

sfit_result Job::train(const std::vector<float> &inputs, const std::vector<float> &targets) {
    sfit_batch batch = SFIT_INIT(sfit_batch);
    batch.samples = plan_info.batch;
    batch.inputs = inputs.data();
    batch.targets = targets.empty() ? nullptr : targets.data();
    sfit_result result = SFIT_INIT(sfit_result);
    check(sfit_net_train(net.get(), &batch, &result, &error));
    return result;
}

void Job::check(sfit_status status) const {
    if (status != SFIT_OK) {
        throw std::runtime_error(error.message);
    }
}

} // namespace probe

int main(int argc, char **argv) {
    try {
        const std::string command = argc > 4 ? argv[1] : "";
        // A crash must not take earlier lines with it.
        std::setvbuf(stdout, nullptr, command == "update" ? _IOFBF : _IOLBF, 0);
        if (command == "algorithms") {
            probe::survey_algorithms({argv + 2, argv + argc});
        } else if (command == "steps" && argc == 6) {
            probe::watch_steps({argv + 2, argv + argc});
        } else if (command == "update") {
            probe::step_once({argv + 2, argv + argc});
        } else {
            std::fputs(probe::usage, stderr);
            return 2;
        }
    } catch (const std::exception &failure) {
        std::fprintf(stderr, "gpu_probe: %s\n", failure.what());
        return 1;
    }
    return std::fflush(stdout) == 0 ? 0 : 1;
}
