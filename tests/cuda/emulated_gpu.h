// Ways to drive the CUDA back end on the emulator, from single calls to a whole net.
#ifndef SFIT_TESTS_CUDA_EMULATED_GPU_H
#define SFIT_TESTS_CUDA_EMULATED_GPU_H

#include "tests/cuda/emulator.h"
#include "tests/cuda/trainer.h"
#include "tests/ops/op_cases.h"

#include <cstdlib>
#include <cstring>

namespace emulator {

inline const sfit_runtime &runtime = *sfit_cuda_backend.runtime;
inline const sfit_device_config fp32 = config_for(SFIT_PRECISION_FP32);

inline std::vector<std::string> failures(const std::string &group,
                                         const sfit_device_config &config = fp32,
                                         const sfit_backend &backend = sfit_cuda_backend) {
    return op_cases::run(backend, config, group).failures;
}

// Whether a parity case with convolutions and a linear layer holds. Throws if the net fails.
inline testing::AssertionResult trains(sfit_precision precision = SFIT_PRECISION_FP32,
                                       bool tf32 = false) {
    const parity::Case c = parity::load("coarse_direct");
    sfit_plan_options options = c.options();
    options.device = SFIT_DEVICE_CUDA;
    options.precision = precision;
    options.allow_tf32 = tf32;
    return parity::check_training(c, parity::plan(c, options).get(), parity::tolerance(precision));
}

struct Gpu {
    explicit Gpu(const sfit_device_config &config = fp32)
        : opened(runtime.open(&config, &device, &error)) {}
    ~Gpu() {
        if (opened == SFIT_OK) {
            runtime.close(device);
        }
    }
    sfit_status allocate(uint64_t bytes, uint64_t budget = 0) {
        const sfit_memory_request request = {bytes, budget, 4, 4, nullptr};
        return runtime.allocate(device, &request, reinterpret_cast<void **>(&arena), &error);
    }
    // arena[to] = arena[from], by a kernel.
    void copy(int from, int to) {
        copy(arena + from, arena + to);
    }
    // Graphs go by an op's bytes, so its padding is zero, as in a plan.
    void copy(void *from, void *to) {
        static const sfit_tensor one = {nullptr, SFIT_F32, 1, 1, 1, 1, 1, 1};
        sfit_op op;
        std::memset(&op, 0, sizeof op);
        op.kind = SFIT_OP_COPY;
        op.map.x = op.map.y = one;
        op.map.x.data = from;
        op.map.y.data = to;
        EXPECT_EQ(runtime.launch(device, &op, "copy", &error), SFIT_OK);
    }
    // Sends `value` to the slot's input, arena[slot], and fetches it by way of arena[2].
    void submit(int slot, float value, float *result) {
        const sfit_transfer up = {arena + slot, &value, sizeof value};
        const sfit_transfer down = {result, arena + 2, sizeof *result};
        EXPECT_EQ(runtime.begin(device, slot, &up, 1, &error), SFIT_OK);
        copy(slot, 2);
        EXPECT_EQ(runtime.end(device, slot, &down, 1, &error), SFIT_OK);
    }

    sfit_error error{};
    void *device = nullptr;
    float *arena = nullptr;
    const sfit_status opened;
};

// A configuration whose warnings are kept.
struct Warnings {
    explicit Warnings(sfit_precision precision = SFIT_PRECISION_FP32)
        : config(config_for(precision)) {
        hooks.context = this;
        hooks.log = [](void *self, sfit_log_level level, const char *line) {
            if (level == SFIT_LOG_WARNING) {
                static_cast<Warnings *>(self)->lines.emplace_back(line);
            }
        };
        config.hooks = &hooks;
    }
    Warnings(const Warnings &) = delete;
    Warnings &operator=(const Warnings &) = delete;

    sfit_hooks hooks = SFIT_INIT(sfit_hooks);
    sfit_device_config config;
    std::vector<std::string> lines;
};

// An environment variable, for as long as this lives.
class Variable {
  public:
    Variable(const char *name, const char *value) : name_(name) {
        setenv(name, value, 1);
    }
    ~Variable() {
        unsetenv(name_);
    }
    Variable(const Variable &) = delete;
    Variable &operator=(const Variable &) = delete;

  private:
    const char *name_;
};

} // namespace emulator

#endif
