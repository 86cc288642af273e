// A rank's GPU with its collectives open, for tests that start exchanges themselves.
#ifndef SFIT_TESTS_CUDA_CHANNEL_H
#define SFIT_TESTS_CUDA_CHANNEL_H

#include "tests/cuda/trainer.h"
#include "tests/net/choices.h"
#include "tests/ranks/ranks.h"

extern "C" {
#include "comm/comm.h"
}

class Channel {
  public:
    static constexpr size_t area_bytes = 4096;

    explicit Channel(int32_t gpu = sfit_world_local_rank(ranks::world()),
                     uint64_t largest_exchange_bytes = 0) {
        sfit_device_config config = config_for(SFIT_PRECISION_FP32);
        config.local_rank = gpu;
        config.largest_exchange_bytes = largest_exchange_bytes;
        const sfit_memory_request request = {4 * area_bytes + largest_exchange_bytes, 0, 0, 0,
                                             nullptr};
        if (ok(sfit_collectives_for(SFIT_DEVICE_CUDA, &collectives_, &error)) &&
            ok(runtime.open(&config, &device, &error)) &&
            ok(collectives_->open(ranks::world(), device, &channel_, &error))) {
            ok(runtime.allocate(device, &request, &arena_, &error));
        }
    }
    ~Channel() {
        if (channel_ != nullptr) {
            collectives_->close(channel_);
        }
        runtime.close(device);
    }
    Channel(const Channel &) = delete;
    Channel &operator=(const Channel &) = delete;

    [[nodiscard]] char *area(size_t index) const {
        return static_cast<char *>(arena_) + index * area_bytes;
    }

    bool ok(sfit_status result) {
        status = result;
        return result == SFIT_OK;
    }

    // An op, in fp32, whose results exchanges must wait for or that must wait for theirs.
    bool copy(void *to, void *from) {
        sfit_op op{};
        op.kind = SFIT_OP_COPY;
        op.map.x = {from, SFIT_F32, 1, 1, 1, 1, 1, area_bytes / sizeof(float)};
        op.map.y = op.map.x;
        op.map.y.data = to;
        return ok(runtime.launch(device, &op, "copy", &error));
    }

    bool exchange(sfit_exchange what) {
        what.label = "the probe";
        const bool started = ok(collectives_->run(channel_, &what, &error));
        what.kind = SFIT_EXCHANGE_WAIT;
        return started && ok(collectives_->run(channel_, &what, &error));
    }

    bool sum() {
        return exchange({SFIT_ALL_REDUCE, 0, area(0), nullptr, 16, false, nullptr});
    }

    bool wait() {
        return ok(runtime.wait(device, &error));
    }

    const sfit_runtime &runtime = *sfit_cuda_backend.runtime;
    void *device = nullptr;
    sfit_status status = SFIT_OK;
    sfit_error error{};

  private:
    const sfit_collectives *collectives_ = nullptr;
    void *channel_ = nullptr, *arena_ = nullptr;
};

inline sfit_plan_options on_every_gpu(sfit_plan_options options, int stage, bool offload = false,
                                      sfit_precision precision = SFIT_PRECISION_FP32) {
    options.device = SFIT_DEVICE_CUDA;
    options.card = "a100-40gb";
    options.precision = precision;
    options.ranks = ranks::size();
    options.zero = static_cast<sfit_zero>(SFIT_ZERO_0 + stage);
    options.offload = offload ? SFIT_OFFLOAD_ALWAYS : SFIT_OFFLOAD_NEVER;
    return options;
}

#endif
