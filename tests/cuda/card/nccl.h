// How a test makes NCCL's stand-in misbehave on this rank.
#ifndef SFIT_TESTS_CUDA_NCCL_H
#define SFIT_TESTS_CUDA_NCCL_H

#include "tests/cuda/emulator.h"

namespace emulator {

// Taken of the card at a communicator's first use of each collective, and again at its first use
// for a message of more than `small_message_bytes`.
constexpr uint64_t connection_bytes = 100 * mib;
constexpr uint64_t small_message_bytes = 4 * mib + 4096;

struct NcclFaults {
    bool link_is_cut = false;   // nothing arrives
    bool reports_error = false; // asynchronously, once it has a collective to run
    bool aborting_hangs = false;
};

NcclFaults &nccl_faults();

} // namespace emulator

#endif
