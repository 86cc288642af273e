// What the stand-ins for cuBLAS and cuDNN have in common.
#ifndef SFIT_TESTS_CUDA_LIBRARY_H
#define SFIT_TESTS_CUDA_LIBRARY_H

#include "tests/cuda/card/machine.h"
#include "tests/cuda/card/numbers.h"

namespace emulator {

struct LibraryHandle {
    cudaStream_t stream = nullptr;
    // cuBLAS's
    Range workspace{};
    bool sums_in_fp32 = false;
};

// Null if the card has no room for one.
inline void *create_handle(Kind kind) {
    Machine &m = machine();
    const bool fits = m.load(Module::context) && m.free_bytes() >= handle_bytes;
    return fits ? m.adopt(kind, std::make_shared<LibraryHandle>()) : nullptr;
}

// Checks that a call's memory is on the device, and that what it writes is its own.
inline bool check_operands(const Range &a, const Range &b, const Range &result,
                           const Range &workspace) {
    Machine &m = machine();
    const auto on_device = [&](const Range &range) {
        return range.bytes == 0 || m.memory.space_of(range) == Space::device;
    };
    return m.require(on_device(a) && on_device(b) && on_device(result),
                     "a library's operand is not wholly in device memory") &&
           m.require(on_device(workspace), "a workspace is not wholly in device memory") &&
           m.require(workspace.aligned(256), "a workspace is not aligned to 256 bytes") &&
           m.require(!result.overlaps(a) && !result.overlaps(b) && !workspace.overlaps(a) &&
                         !workspace.overlaps(b) && !workspace.overlaps(result),
                     "a library's result or workspace overlaps another operand");
}

// How the card reads fp32 inputs when a call lets it use tensor cores.
inline Real tensor_core_f32() {
    if (settings().card.major < 8) {
        return Real::f32;
    }
    machine().require(settings().tf32_expected, "a call allows TF32, which nobody asked for");
    record().tf32_calls++;
    return Real::tf32;
}

// For a call in 16 bits that cannot use them.
inline void idle_tensor_cores() {
    record().calls_off_tensor_cores++;
    machine().require(settings().card.major < 7 || settings().idle_tensor_cores_expected,
                      "a call keeps 16 bits off tensor cores");
}

inline bool card_supports(Real type) {
    return type != Real::bf16 || settings().card.major >= 8;
}

} // namespace emulator

#endif
