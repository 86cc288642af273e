// A convolution as cuDNN's descriptors give it: its checks, its algorithms and its arithmetic.
#ifndef SFIT_TESTS_CUDA_CONVOLUTION_H
#define SFIT_TESTS_CUDA_CONVOLUTION_H

#include "tests/cuda/card/library.h"

#include <cudnn.h>
#include <optional>

namespace emulator {

// Named for the operand that a pass computes.
enum class Pass {
    y,
    x,
    weight
};

struct Extents {
    int n, c, h, w;
    size_t elements() const {
        return size_t{1} * n * c * h * w;
    }
};

struct Algorithm {
    int number;
    bool supported, deterministic;
    size_t listed_bytes, workspace_bytes; // what the list says it needs, and what it does
    bool can_be_sized = true, slow = false;
};

struct Convolution {
    // Reads the real descriptors. Nothing, and a violation, if they make no sound convolution.
    static std::optional<Convolution> describe(Pass pass, cudnnTensorDescriptor_t x,
                                               cudnnFilterDescriptor_t weight,
                                               cudnnConvolutionDescriptor_t window,
                                               cudnnTensorDescriptor_t y);

    // "Fastest" first: every algorithm that must not be used comes before the fast one that may.
    std::vector<Algorithm> algorithms() const;
    Range range(Pass operand, const void *data) const;
    // The operand that the pass computes is written through its pointer.
    void run(Real input, const void *x_data, const void *weight_data, const void *y_data,
             float alpha, float beta) const;

    Pass pass;
    Real type;
    cudnnMathType_t math;
    Extents x, weight, y;
    int padding[2], stride[2], dilation[2];
    int groups;
};

} // namespace emulator

#endif
