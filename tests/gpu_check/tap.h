// Listens to the back end's calls of cuDNN and its graph launches, by way of the linker's
// --wrap=sfit_cuda_load. The shipped code has no hook for this.
#ifndef SFIT_TESTS_GPU_CHECK_TAP_H
#define SFIT_TESTS_GPU_CHECK_TAP_H

#include "device/cuda/api.h"

#include <array>
#include <map>
#include <tuple>

extern "C" decltype(sfit_cuda_load) untapped_load __asm__("__real_sfit_cuda_load");
extern "C" decltype(sfit_cuda_load) tapped_load __asm__("__wrap_sfit_cuda_load");

namespace probe {

// Named for the operand that a pass computes, and an index to the operands.
enum Pass {
    to_y,
    to_x,
    to_weight
};

// A convolution as cuDNN is told of it, but for the number of frames.
struct Problem {
    Pass pass;
    cudnnDataType_t type;
    std::array<int, 3> x, y; // channels, height, width
    std::array<int, 2> kernel, padding, stride, dilation;
    int groups;

    bool operator<(const Problem &other) const {
        const auto fields = [](const Problem &p) {
            return std::tie(p.x, p.y, p.kernel, p.padding, p.stride, p.dilation, p.groups, p.type,
                            p.pass);
        };
        return fields(*this) < fields(other);
    }
};

// Of a problem's calls, the one with the most frames.
struct Use {
    int frames = 0;
    int algorithm = -1; // if cuDNN was only asked, and never ran it
    cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

struct Heard {
    std::map<Problem, Use> problems;
    long graph_launches = 0;
};

Heard &heard();

} // namespace probe

#endif
