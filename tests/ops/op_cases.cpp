#include "tests/ops/trial.h"

extern "C" {
#include "device/op_traits.h"
}

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string_view>

namespace op_cases {
namespace {

const struct {
    const char *name;
    void (*make)(Maker &make);
} GROUPS[] = {{"map", map_cases},        {"plain", plain_cases},     {"pool", pool_cases},
              {"conv", conv_cases},      {"linear", linear_cases},   {"norm", norm_cases},
              {"cell", cell_cases},      {"loss", loss_cases},       {"update", update_cases},
              {"large", large_cases},    {"blocks", block_cases},    {"common", common_cell_cases},
              {"wide", wide_cell_cases}, {"axes", axis_cases},       {"matmul", matmul_cases},
              {"frame", frame_cases},    {"formula", formula_cases}, {"relu", relu_cell_cases}};

// A back end's cost model and runtime, open. A call that fails throws its message.
class Device {
  public:
    Device(const sfit_backend &backend, const sfit_device_config &config)
        : costs(*backend.costs), runtime(*backend.runtime), model(nullptr, costs.close),
          device(nullptr, runtime.close) {
        void *opened = nullptr;
        check(costs.open(&config, &opened, &error));
        model.reset(opened);
        check(runtime.open(&config, &opened, &error));
        device.reset(opened);
    }

    void prepare(Trial &trial) {
        sfit_op op = trial.to_prepare();
        sfit_op_cost cost{};
        check(costs.cost(model.get(), &op, &cost, &error));
        if (!(cost.seconds >= 0) || cost.scratch_bytes < 0) {
            throw std::runtime_error("its cost is negative or not a number");
        }
        op.scratch_bytes = cost.scratch_bytes;
        check(runtime.prepare(device.get(), &op, &error));
        trial.reserve_scratch(cost.scratch_bytes);
        arena_bytes = std::max<uint64_t>(arena_bytes, trial.image().size());
    }

    void allocate() {
        const sfit_memory_request request = {arena_bytes, 0, 0, 0, nullptr};
        check(runtime.allocate(device.get(), &request, &arena, &error));
    }

    // Returns a hash of all that it left.
    size_t verify(const Trial &trial) {
        const Bytes first = launch(trial);
        if (launch(trial) != first) {
            throw std::runtime_error("a second run gave other bits");
        }
        return std::hash<std::string_view>()(
            {reinterpret_cast<const char *>(first.data()), first.size()});
    }

  private:
    void check(sfit_status status) const {
        if (status != SFIT_OK) {
            throw std::runtime_error(error.message);
        }
    }

    Bytes launch(const Trial &trial) {
        const sfit_op op = trial.to_launch(arena);
        Bytes after(trial.image().size());
        check(runtime.write(device.get(), {arena, trial.image().data(), after.size()}, &error));
        check(runtime.begin(device.get(), slot, nullptr, 0, &error));
        const sfit_status launched = runtime.launch(device.get(), &op, "case", &error);
        check(runtime.end(device.get(), slot, nullptr, 0, &error));
        check(runtime.finish(device.get(), slot, &error));
        slot = (slot + 1) % costs.queue_depth;
        check(launched);
        check(runtime.read(device.get(), {after.data(), arena, after.size()}, &error));
        const std::string fault = trial.judge(after);
        if (!fault.empty()) {
            throw std::runtime_error(fault);
        }
        return after;
    }

    const sfit_cost_model &costs;
    const sfit_runtime &runtime;
    std::unique_ptr<void, void (*)(void *)> model, device;
    sfit_error error{};
    uint64_t arena_bytes = 0;
    void *arena = nullptr;
    int32_t slot = 0;
};

// Every op's arguments begin with its main input.
std::string name_of(size_t index, const sfit_op &op) {
    const sfit_tensor &x = op.map.x;
    const char *storages[] = {"fp32", "fp16", "bf16", "bits", "counts"};
    std::string name = "case " + std::to_string(index) + ", " + sfit_op_name(op.kind) + " of ";
    for (const int32_t extent : {x.samples, x.steps, x.height, x.width, x.channels}) {
        name += "[" + std::to_string(extent) + "]";
    }
    return name + " " + storages[x.storage] + (op.accumulate ? ", accumulating: " : ": ");
}

void run_trials(Device &device, std::deque<Trial> &trials, Outcome &outcome) {
    std::vector<bool> failed(trials.size());
    const auto attempt = [&](auto action) {
        for (size_t i = 0; i < trials.size(); i++) {
            try {
                if (!failed[i]) {
                    action(trials[i]);
                }
            } catch (const std::runtime_error &fault) {
                failed[i] = true;
                outcome.failures.push_back(name_of(i, trials[i].op) + fault.what());
            }
        }
    };
    attempt([&](Trial &trial) { device.prepare(trial); });
    device.allocate();
    attempt([&](Trial &trial) { outcome.hashes[trial.op.kind].push_back(device.verify(trial)); });
    outcome.cases = trials.size();
}

} // namespace

std::vector<std::string> groups() {
    std::vector<std::string> names;
    for (const auto &group : GROUPS) {
        if (group.make != large_cases && group.make != block_cases &&
            group.make != wide_cell_cases && group.make != relu_cell_cases) {
            names.emplace_back(group.name);
        }
    }
    return names;
}

Outcome run(const sfit_backend &backend, const sfit_device_config &config,
            const std::string &group) {
    Maker make(config.precision);
    for (const auto &known : GROUPS) {
        if (group == known.name) {
            known.make(make);
        }
    }
    Outcome outcome;
    try {
        if (make.trials.empty()) {
            throw std::runtime_error("no group is named " + group);
        }
        Device device(backend, config);
        run_trials(device, make.trials, outcome);
    } catch (const std::runtime_error &fault) {
        outcome.failures.emplace_back(fault.what());
    }
    return outcome;
}

} // namespace op_cases
