// A convolution's operands as short repeating patterns, so that single elements of a result of any
// size can be worked out on the host, in double precision.
#ifndef SFIT_TESTS_GPU_CHECK_REFERENCE_H
#define SFIT_TESTS_GPU_CHECK_REFERENCE_H

#include "tests/gpu_check/tap.h"

#include <vector>

namespace probe {

// One period, in values that every precision holds exactly.
const std::vector<float> &pattern(Pass operand);

int64_t elements(const Problem &problem, int frames, Pass operand);

struct Sample {
    int64_t index;
    double value;
};

// Of the pass's result: the first element, the last, and some at random.
std::vector<Sample> samples(const Problem &problem, int frames);

} // namespace probe

#endif
