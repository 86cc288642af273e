// gpu_probe steps: the card's memory after each stage of start-up, then each step's time, memory
// and launches of CUDA graphs, as lines of JSON.
#include "tests/gpu_check/probe.h"
#include "tests/gpu_check/tap.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <random>

namespace probe {
namespace {

std::vector<float> noise(size_t count) {
    std::mt19937 random(count);
    std::vector<float> values(count);
    std::generate(values.begin(), values.end(),
                  [&] { return std::uniform_real_distribution<float>()(random); });
    return values;
}

// Returns the number of stages so far.
size_t print_stages(const Job &job, size_t first) {
    sfit_memory_stage_info stage = SFIT_INIT(sfit_memory_stage_info);
    for (; sfit_net_memory_stage(job.net.get(), first, &stage); first++) {
        std::printf(R"({"stage": "%s", "bytes": %)" PRIu64 "}\n", stage.name, stage.bytes);
    }
    return first;
}

} // namespace

void watch_steps(const Words &words) {
    Job job(words[2], words[0], words[1]);
    std::printf(R"({"planned_bytes": %)" PRIu64 "}\n", job.plan_info.peak_bytes);
    const size_t stages = print_stages(job, 0);
    const std::vector<float> inputs = noise(job.input_count());
    const std::vector<float> targets = noise(job.target_count());
    for (long step = 1; step <= std::stol(words[3]); step++) {
        const long launches = heard().graph_launches;
        const double seconds = seconds_of([&] { job.train(inputs, targets); });
        sfit_net_info info = SFIT_INIT(sfit_net_info);
        sfit_net_describe(job.net.get(), &info);
        std::printf(R"({"step": %ld, "seconds": %.4g, "graphs": %ld, "bytes": %)" PRIu64 "}\n",
                    step, seconds, heard().graph_launches - launches, info.device_bytes);
    }
    print_stages(job, stages);
}

} // namespace probe
