// Judges a program that has the emulated card in place of a real one, as it exits.
#include "tests/cuda/emulator.h"

#include <unistd.h>

#include <cstdio>

namespace emulator {
namespace {

constexpr int broken_contract = 70;

struct Verdict {
    Verdict() = default;
    Verdict(const Verdict &) = delete;
    Verdict &operator=(const Verdict &) = delete;

    ~Verdict() {
        std::fprintf(stderr, "emulator: %lld launches, at most %llu bytes\n",
                     static_cast<long long>(record().launches),
                     static_cast<unsigned long long>(record().most_bytes));
        reset();
        const std::vector<std::string> all = violations();
        for (const std::string &violation : all) {
            std::fprintf(stderr, "emulator: %s\n", violation.c_str());
        }
        if (!all.empty()) {
            _exit(broken_contract);
        }
    }
} const verdict;

} // namespace
} // namespace emulator
