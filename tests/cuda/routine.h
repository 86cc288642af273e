// A run of batches in which everything changes that can change between steps.
#ifndef SFIT_TESTS_CUDA_ROUTINE_H
#define SFIT_TESTS_CUDA_ROUTINE_H

#include "tests/net/choices.h"

#include <cstdint>
#include <vector>

namespace routine {

enum class Task {
    images,   // rate-encoded, with labels and dropout
    sequences // of different lengths, with a target for each step
};

struct Setting {
    Task task = Task::images;
    sfit_device device = SFIT_DEVICE_CUDA;
    sfit_precision precision = SFIT_PRECISION_FP32;
    bool graphs = true;
    int in_flight = 2;
    int batches = 24;
};

struct Outcome {
    std::vector<double> numbers; // every loss, firing rate and gradient norm, then some weights
    uint64_t graphed_ops = 0;
};

// Batches differ in size, lengths, observation and accumulation; the learning rate moves each
// time and the seed once; evaluations come between. Throws std::runtime_error if a call fails.
Outcome run(const Setting &setting);

} // namespace routine

#endif
