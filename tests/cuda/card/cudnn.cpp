// Stands in for the calls of cuDNN that need a device. Descriptors are the real library's.
#include "tests/cuda/card/convolution.h"
#include "tests/cuda/card/stand_ins.h"

#include <algorithm>
#include <array>

namespace emulator {
namespace {

using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Window = cudnnConvolutionDescriptor_t;
using Described = std::optional<Convolution>;

template <typename Descriptor>
cudnnStatus_t create(Descriptor *made, cudnnStatus_t (*make)(Descriptor *),
                     cudnnStatus_t (*destroy)(Descriptor)) {
    const cudnnStatus_t status = make(made);
    if (status == CUDNN_STATUS_SUCCESS) {
        machine().adopt(Kind::descriptor, {*made, destroy});
    }
    return status;
}

cudnnStatus_t release(Kind kind, const void *handle) {
    return machine().release(kind, handle) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

// The math type that a list reports. For fp32 it may be the default, which allows TF32, even when
// the descriptor forbids that.
cudnnMathType_t listed_math(const Convolution &c, const Algorithm &algorithm) {
    if (algorithm.slow) {
        return c.type == Real::f32 ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
    }
    const bool forgets = c.math == CUDNN_FMA_MATH && settings().seed / 2 % 2 == 1;
    return forgets ? CUDNN_DEFAULT_MATH : c.math;
}

template <typename Entry>
cudnnStatus_t list(cudnnHandle_t handle, const Described &c, int wanted, int *count,
                   Entry *entries) {
    if (!machine().find<LibraryHandle>(Kind::cudnn, handle) || !c || wanted < 1) {
        return CUDNN_STATUS_BAD_PARAM;
    }
    const std::vector<Algorithm> algorithms = c->algorithms();
    *count = std::min(wanted, static_cast<int>(algorithms.size()));
    for (int i = 0; i < *count; i++) {
        const Algorithm &a = algorithms[i];
        entries[i] = {static_cast<decltype(Entry::algo)>(a.number),
                      a.supported ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED_SHAPE,
                      -1.0F,
                      a.listed_bytes,
                      a.deterministic ? CUDNN_DETERMINISTIC : CUDNN_NON_DETERMINISTIC,
                      listed_math(*c, a),
                      {}};
    }
    return CUDNN_STATUS_SUCCESS;
}

Algorithm look_up(const Convolution &c, int number) {
    for (const Algorithm &algorithm : c.algorithms()) {
        if (algorithm.number == number) {
            return algorithm;
        }
    }
    return {};
}

cudnnStatus_t measure(cudnnHandle_t handle, const Described &c, int number, size_t *bytes) {
    if (!machine().find<LibraryHandle>(Kind::cudnn, handle) || !c) {
        return CUDNN_STATUS_BAD_PARAM;
    }
    const Algorithm algorithm = look_up(*c, number);
    if (!algorithm.can_be_sized) {
        return CUDNN_STATUS_INTERNAL_ERROR;
    }
    *bytes = algorithm.workspace_bytes -
             std::min(algorithm.workspace_bytes, settings().workspace_shortfall);
    return algorithm.supported ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
}

struct Call {
    const void *x, *weight, *y;
    const void *alpha, *beta;
    int algorithm;
    Range workspace;
};

bool is_sound(const Convolution &c, const Call &call) {
    Machine &m = machine();
    const Algorithm algorithm = look_up(c, call.algorithm);
    std::array<Range, 3> operands = {c.range(Pass::y, call.y), c.range(Pass::x, call.x),
                                     c.range(Pass::weight, call.weight)};
    std::swap(operands[2], operands.at(static_cast<size_t>(c.pass)));
    return m.require(algorithm.supported && algorithm.can_be_sized,
                     "a convolution's algorithm is not supported") &&
           m.require(algorithm.deterministic, "a convolution's algorithm is not deterministic") &&
           m.require(call.workspace.bytes >= algorithm.workspace_bytes,
                     "a convolution's workspace is too small for its algorithm") &&
           m.require(operands[0].aligned(16) && operands[1].aligned(16) && operands[2].aligned(16),
                     "a convolution's operand is not aligned to 16 bytes") &&
           m.require(c.type != Real::f32 || c.math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION,
                     "a convolution's math type halves fp32") &&
           m.require(settings().card.major >= 7 || c.math == CUDNN_FMA_MATH ||
                         c.math == CUDNN_DEFAULT_MATH,
                     "a convolution asks for tensor cores on a card without them") &&
           check_operands(operands[0], operands[1], operands[2], call.workspace);
}

cudnnStatus_t convolve(cudnnHandle_t handle, const Described &c, const Call &call) {
    Machine &m = machine();
    const auto state = m.find<LibraryHandle>(Kind::cudnn, handle);
    const auto stream = state ? m.find<Stream>(Kind::stream, state->stream) : nullptr;
    if (!stream || !c || !is_sound(*c, call)) {
        return CUDNN_STATUS_BAD_PARAM;
    }
    if (m.sticky_error != cudaSuccess || !m.load(Module::cudnn)) {
        return CUDNN_STATUS_EXECUTION_FAILED;
    }
    const bool slow = look_up(*c, call.algorithm).slow;
    if (!slow && m.settings.refusal != 0) {
        return static_cast<cudnnStatus_t>(m.settings.refusal);
    }
    if (c->type != Real::f32 && c->math != CUDNN_TENSOR_OP_MATH) {
        idle_tensor_cores();
    }
    m.record.library_bytes +=
        m.record.convolutions++ == 0 ? m.settings.convolution_kernel_bytes : 0;
    m.record.slow_convolutions += slow ? 1 : 0;
    const Real input =
        c->type == Real::f32 && c->math != CUDNN_FMA_MATH ? tensor_core_f32() : c->type;
    const float alpha = *static_cast<const float *>(call.alpha);
    const float beta = *static_cast<const float *>(call.beta);
    m.launch(*stream, [=] {
        scribble(call.workspace);
        c->run(input, call.x, call.weight, call.y, alpha, beta);
    });
    return CUDNN_STATUS_SUCCESS;
}

// NOLINTBEGIN(readability-function-size): cuDNN's parameters
namespace stand_in {

using ::cudnnGetErrorString;
using ::cudnnSetConvolution2dDescriptor;
using ::cudnnSetConvolutionGroupCount;
using ::cudnnSetConvolutionMathType;
using ::cudnnSetFilter4dDescriptor;
using ::cudnnSetTensor4dDescriptor;

size_t cudnnGetVersion() {
    return settings().card.cudnn_version;
}

size_t cudnnGetCudartVersion() {
    return CUDART_VERSION;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = static_cast<cudnnHandle_t>(create_handle(Kind::cudnn));
    return *handle ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    return release(Kind::cudnn, handle);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    const auto state = machine().find<LibraryHandle>(Kind::cudnn, handle);
    if (!state) {
        return CUDNN_STATUS_BAD_PARAM;
    }
    state->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(Tensor *made) {
    return create(made, ::cudnnCreateTensorDescriptor, ::cudnnDestroyTensorDescriptor);
}

cudnnStatus_t cudnnCreateFilterDescriptor(Filter *made) {
    return create(made, ::cudnnCreateFilterDescriptor, ::cudnnDestroyFilterDescriptor);
}

cudnnStatus_t cudnnCreateConvolutionDescriptor(Window *made) {
    return create(made, ::cudnnCreateConvolutionDescriptor, ::cudnnDestroyConvolutionDescriptor);
}

cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor descriptor) {
    return release(Kind::descriptor, descriptor);
}

cudnnStatus_t cudnnDestroyFilterDescriptor(Filter descriptor) {
    return release(Kind::descriptor, descriptor);
}

cudnnStatus_t cudnnDestroyConvolutionDescriptor(Window descriptor) {
    return release(Kind::descriptor, descriptor);
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, Tensor x, Filter w,
                                                     Window window, Tensor y, int wanted,
                                                     int *count,
                                                     cudnnConvolutionFwdAlgoPerf_t *entries) {
    return list(handle, Convolution::describe(Pass::y, x, w, window, y), wanted, count, entries);
}

cudnnStatus_t
cudnnGetConvolutionBackwardDataAlgorithm_v7(cudnnHandle_t handle, Filter w, Tensor y, Window window,
                                            Tensor x, int wanted, int *count,
                                            cudnnConvolutionBwdDataAlgoPerf_t *entries) {
    return list(handle, Convolution::describe(Pass::x, x, w, window, y), wanted, count, entries);
}

cudnnStatus_t
cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnnHandle_t handle, Tensor x, Tensor y,
                                              Window window, Filter w, int wanted, int *count,
                                              cudnnConvolutionBwdFilterAlgoPerf_t *entries) {
    return list(handle, Convolution::describe(Pass::weight, x, w, window, y), wanted, count,
                entries);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, Tensor x, Filter w,
                                                      Window window, Tensor y,
                                                      cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t *bytes) {
    return measure(handle, Convolution::describe(Pass::y, x, w, window, y), algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t handle, Filter w, Tensor y,
                                                           Window window, Tensor x,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm,
                                                           size_t *bytes) {
    return measure(handle, Convolution::describe(Pass::x, x, w, window, y), algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t handle, Tensor x, Tensor y, Window window, Filter w,
    cudnnConvolutionBwdFilterAlgo_t algorithm, size_t *bytes) {
    return measure(handle, Convolution::describe(Pass::weight, x, w, window, y), algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void *alpha, Tensor x,
                                      const void *x_data, Filter w, const void *w_data,
                                      Window window, cudnnConvolutionFwdAlgo_t algorithm,
                                      void *workspace, size_t bytes, const void *beta, Tensor y,
                                      void *y_data) {
    return convolve(handle, Convolution::describe(Pass::y, x, w, window, y),
                    {x_data, w_data, y_data, alpha, beta, algorithm, {workspace, bytes}});
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void *alpha, Filter w,
                                           const void *w_data, Tensor y, const void *y_data,
                                           Window window, cudnnConvolutionBwdDataAlgo_t algorithm,
                                           void *workspace, size_t bytes, const void *beta,
                                           Tensor x, void *x_data) {
    return convolve(handle, Convolution::describe(Pass::x, x, w, window, y),
                    {x_data, w_data, y_data, alpha, beta, algorithm, {workspace, bytes}});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void *alpha, Tensor x,
                                             const void *x_data, Tensor y, const void *y_data,
                                             Window window,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void *workspace, size_t bytes, const void *beta,
                                             Filter w, void *w_data) {
    return convolve(handle, Convolution::describe(Pass::weight, x, w, window, y),
                    {x_data, w_data, y_data, alpha, beta, algorithm, {workspace, bytes}});
}

} // namespace stand_in
// NOLINTEND(readability-function-size)
} // namespace

void fill_cudnn(sfit_cuda_api *api) {
    SFIT_CUDNN_FUNCTIONS(SFIT_STAND_IN)
}

} // namespace emulator
