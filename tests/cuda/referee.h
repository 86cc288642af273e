#ifndef SFIT_TESTS_CUDA_REFEREE_H
#define SFIT_TESTS_CUDA_REFEREE_H

#include "tests/cuda/emulator.h"

#include <gmock/gmock.h>

#include <cstdlib>

namespace emulator {

// Gives every test of a program a fresh card with a seed of its own, and fails one that leaves a
// violation or a leak. SFIT_EMULATOR_SEED moves all the seeds.
class Referee : public testing::EmptyTestEventListener {
  protected:
    virtual void adjust(Settings & /*fresh*/) {}

  private:
    void OnTestStart(const testing::TestInfo &test) override {
        const char *offset = std::getenv("SFIT_EMULATOR_SEED");
        Settings fresh;
        fresh.seed = std::hash<std::string>()(test.name()) % 1000000 +
                     (offset != nullptr ? std::strtoull(offset, nullptr, 10) : 0);
        const char *tensor_cores = std::getenv("SPIKEFIT_GPU_TENSOR_CORES");
        fresh.idle_tensor_cores_expected = tensor_cores != nullptr && *tensor_cores == '0';
        adjust(fresh);
        reset(fresh);
    }
    void OnTestEnd(const testing::TestInfo & /*test*/) override {
        const uint64_t seed = settings().seed;
        reset();
        EXPECT_THAT(violations(), testing::IsEmpty()) << "seed " << seed;
    }
};

} // namespace emulator

#endif
