// One seeded list of cases that checks any back end, through its tables alone, against plain
// double-precision references.
#ifndef SFIT_TESTS_OPS_OP_CASES_H
#define SFIT_TESTS_OPS_OP_CASES_H

extern "C" {
#include "device/backend.h"
}

#include <map>
#include <string>
#include <vector>

namespace op_cases {

struct Outcome {
    size_t cases = 0;
    std::vector<std::string> failures;                  // one line for each case that failed
    std::map<sfit_op_kind, std::vector<size_t>> hashes; // of the memory after each that passed
};

// "map", "plain", "axes", "matmul", "pool", "conv", "linear", "norm", "cell", "loss", "update" and
// "common", whose cells take a GPU's fast kernels in 16 bits. `run` also knows "large", whose
// tensors take tens of MiB, "blocks", whose layers cross the edges of the CPU's blocks and panels,
// "wide", whose common cells have a million neurons, and "relu", for a back end whose cells
// rectify.
std::vector<std::string> groups();

// Opens the back end, runs a group's cases in the precision of `config`, and closes it again.
// Every op is prepared for larger extents than it runs on, or for the same, and runs twice.
Outcome run(const sfit_backend &backend, const sfit_device_config &config,
            const std::string &group);

} // namespace op_cases

#endif
