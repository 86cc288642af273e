// gpu_probe algorithms: makes each model's net and notes the convolutions that the back end puts to
// cuDNN. Then it runs every candidate for each of them, also those that the back end would refuse,
// and prints a line of JSON with its status, workspace, time and error.
#include "tests/cuda/card/numbers.h"
#include "tests/gpu_check/probe.h"
#include "tests/gpu_check/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <set>
#include <stdexcept>

namespace probe {
namespace {

constexpr size_t most_workspace = size_t{1} << 30U;
constexpr int most_candidates = 2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT;
constexpr double seconds_to_time = 0.002;

sfit_cuda_api api;

void check(cudaError_t status) {
    if (status != cudaSuccess) {
        throw std::runtime_error(api.cudaGetErrorString(status));
    }
}

void check(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS) {
        throw std::runtime_error(api.cudnnGetErrorString(status));
    }
}

using Memory = std::shared_ptr<char>;

Memory allocate(size_t bytes) {
    void *memory = nullptr;
    check(api.cudaMalloc(&memory, std::max<size_t>(bytes, 1)));
    return {static_cast<char *>(memory), api.cudaFree};
}

struct Candidate {
    int algorithm;
    cudnnMathType_t math;
    cudnnStatus_t listed;
    bool deterministic;
};

template <typename Report, typename List>
std::vector<Candidate> candidates_from(const List &list) {
    std::array<Report, most_candidates> reports{};
    int count = 0;
    const cudnnStatus_t status = list(most_candidates, &count, reports.data());
    if (status != CUDNN_STATUS_SUCCESS) {
        return {{-1, CUDNN_DEFAULT_MATH, status, false}};
    }
    std::vector<Candidate> found;
    std::transform(reports.begin(), reports.begin() + count, std::back_inserter(found), [](auto r) {
        return Candidate{r.algo, r.mathType, r.status, r.determinism == CUDNN_DETERMINISTIC};
    });
    return found;
}

// A stream, a handle and descriptors of its own, which last until the process ends.
class Bench {
  public:
    Bench() {
        check(api.cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
        check(api.cudaEventCreateWithFlags(&done_, cudaEventDisableTiming));
        check(api.cudnnCreate(&handle_));
        check(api.cudnnSetStream(handle_, stream_));
        check(api.cudnnCreateTensorDescriptor(&x_));
        check(api.cudnnCreateTensorDescriptor(&y_));
        check(api.cudnnCreateFilterDescriptor(&weight_));
        check(api.cudnnCreateConvolutionDescriptor(&window_));
    }

    void survey(const Problem &problem, const Use &use) {
        p_ = problem;
        frames_ = use.frames;
        describe(use.math);
        for (const Pass operand : {to_y, to_x, to_weight}) {
            data_.at(operand) = filled(operand);
        }
        const std::vector<Sample> expected = samples(p_, frames_);
        for (Candidate candidate : candidates()) {
            // As in the back end, no candidate may bring TF32 in.
            candidate.math = use.math == CUDNN_FMA_MATH ? use.math : candidate.math;
            print_start(candidate, use);
            print_outcome(candidate, expected);
        }
        data_ = {};
    }

  private:
    [[nodiscard]] emulator::Real real() const {
        if (p_.type == CUDNN_DATA_FLOAT) {
            return emulator::Real::f32;
        }
        return p_.type == CUDNN_DATA_HALF ? emulator::Real::f16 : emulator::Real::bf16;
    }

    [[nodiscard]] size_t bytes_of(Pass operand) const {
        return elements(p_, frames_, operand) * size_of(real());
    }

    void wait() const {
        check(api.cudaEventRecord(done_, stream_));
        while (api.cudaEventQuery(done_) == cudaErrorNotReady) {
        }
        check(api.cudaEventQuery(done_));
    }

    void describe(cudnnMathType_t math) const {
        const auto format = CUDNN_TENSOR_NHWC;
        check(api.cudnnSetTensor4dDescriptor(x_, format, p_.type, frames_, p_.x[0], p_.x[1],
                                             p_.x[2]));
        check(api.cudnnSetTensor4dDescriptor(y_, format, p_.type, frames_, p_.y[0], p_.y[1],
                                             p_.y[2]));
        check(api.cudnnSetFilter4dDescriptor(weight_, p_.type, format, p_.y[0], p_.x[0] / p_.groups,
                                             p_.kernel[0], p_.kernel[1]));
        check(api.cudnnSetConvolution2dDescriptor(
            window_, p_.padding[0], p_.padding[1], p_.stride[0], p_.stride[1], p_.dilation[0],
            p_.dilation[1], CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
        check(api.cudnnSetConvolutionGroupCount(window_, p_.groups));
        check(api.cudnnSetConvolutionMathType(window_, math));
    }

    [[nodiscard]] Memory filled(Pass operand) const {
        const std::vector<float> &values = pattern(operand);
        std::vector<char> period(values.size() * size_of(real()));
        emulator::blend(real(), 1, values.data(), 0, period.data(), values.size());
        const size_t bytes = bytes_of(operand);
        Memory memory = allocate(bytes);
        check(api.cudaMemcpyAsync(memory.get(), period.data(), std::min(period.size(), bytes),
                                  cudaMemcpyHostToDevice, stream_));
        for (size_t done = period.size(); done < bytes; done *= 2) {
            check(api.cudaMemcpyAsync(memory.get() + done, memory.get(),
                                      std::min(done, bytes - done), cudaMemcpyDeviceToDevice,
                                      stream_));
        }
        wait();
        return memory;
    }

    [[nodiscard]] std::vector<Candidate> candidates() const {
        if (p_.pass == to_y) {
            return candidates_from<cudnnConvolutionFwdAlgoPerf_t>([&](auto... results) {
                return api.cudnnGetConvolutionForwardAlgorithm_v7(handle_, x_, weight_, window_, y_,
                                                                  results...);
            });
        }
        if (p_.pass == to_x) {
            return candidates_from<cudnnConvolutionBwdDataAlgoPerf_t>([&](auto... results) {
                return api.cudnnGetConvolutionBackwardDataAlgorithm_v7(handle_, weight_, y_,
                                                                       window_, x_, results...);
            });
        }
        return candidates_from<cudnnConvolutionBwdFilterAlgoPerf_t>([&](auto... results) {
            return api.cudnnGetConvolutionBackwardFilterAlgorithm_v7(handle_, x_, y_, window_,
                                                                     weight_, results...);
        });
    }

    cudnnStatus_t ask_workspace(int algorithm, size_t *bytes) const {
        if (p_.pass == to_y) {
            return api.cudnnGetConvolutionForwardWorkspaceSize(
                handle_, x_, weight_, window_, y_, cudnnConvolutionFwdAlgo_t(algorithm), bytes);
        }
        if (p_.pass == to_x) {
            return api.cudnnGetConvolutionBackwardDataWorkspaceSize(
                handle_, weight_, y_, window_, x_, cudnnConvolutionBwdDataAlgo_t(algorithm), bytes);
        }
        return api.cudnnGetConvolutionBackwardFilterWorkspaceSize(
            handle_, x_, y_, window_, weight_, cudnnConvolutionBwdFilterAlgo_t(algorithm), bytes);
    }

    cudnnStatus_t launch(int algorithm, void *space, size_t bytes) const {
        const float one = 1;
        const float zero = 0;
        char *x = data_[to_x].get();
        char *y = data_[to_y].get();
        char *weight = data_[to_weight].get();
        if (p_.pass == to_y) {
            return api.cudnnConvolutionForward(handle_, &one, x_, x, weight_, weight, window_,
                                               cudnnConvolutionFwdAlgo_t(algorithm), space, bytes,
                                               &zero, y_, y);
        }
        if (p_.pass == to_x) {
            return api.cudnnConvolutionBackwardData(handle_, &one, weight_, weight, y_, y, window_,
                                                    cudnnConvolutionBwdDataAlgo_t(algorithm), space,
                                                    bytes, &zero, x_, x);
        }
        return api.cudnnConvolutionBackwardFilter(handle_, &one, x_, x, y_, y, window_,
                                                  cudnnConvolutionBwdFilterAlgo_t(algorithm), space,
                                                  bytes, &zero, weight_, weight);
    }

    // The norm of the difference over that of the reference; 1 if anything is not finite.
    [[nodiscard]] double error_against(const std::vector<Sample> &expected) const {
        const size_t size = size_of(real());
        std::vector<char> stored(expected.size() * size);
        for (size_t i = 0; i < expected.size(); i++) {
            check(api.cudaMemcpyAsync(&stored[i * size],
                                      data_.at(p_.pass).get() + expected[i].index * size, size,
                                      cudaMemcpyDeviceToHost, stream_));
        }
        wait();
        std::vector<float> found(expected.size());
        emulator::widen(real(), stored.data(), found.data(), found.size());
        double difference = 0;
        double norm = 1e-30;
        for (size_t i = 0; i < expected.size(); i++) {
            difference += std::pow(found[i] - expected[i].value, 2);
            norm += std::pow(expected[i].value, 2);
        }
        return std::isfinite(difference) ? std::sqrt(difference / norm) : 1;
    }

    // Half a line, so that the log names a candidate that brings the process down.
    void print_start(const Candidate &candidate, const Use &use) const {
        const std::array passes = {"forward", "input gradient", "weight gradient"};
        const bool chosen = use.algorithm >= 0 && candidate.algorithm == use.algorithm &&
                            candidate.math == use.math;
        std::printf(R"({"pass": "%s", "shape": "%dx%dx%dx%d to %d, kernel %dx%d, stride %dx%d, )"
                    R"(padding %dx%d, dilation %dx%d, groups %d", "algorithm": %d, "math": %d, )"
                    R"("deterministic": %d, "chosen": %d, )",
                    passes.at(p_.pass), frames_, p_.x[0], p_.x[1], p_.x[2], p_.y[0], p_.kernel[0],
                    p_.kernel[1], p_.stride[0], p_.stride[1], p_.padding[0], p_.padding[1],
                    p_.dilation[0], p_.dilation[1], p_.groups, candidate.algorithm, candidate.math,
                    candidate.deterministic ? 1 : 0, chosen ? 1 : 0);
        std::fflush(stdout);
    }

    void print_outcome(const Candidate &candidate, const std::vector<Sample> &expected) const {
        cudnnStatus_t status = candidate.listed;
        size_t bytes = 0;
        if (status == CUDNN_STATUS_SUCCESS) {
            check(api.cudnnSetConvolutionMathType(window_, candidate.math));
            status = ask_workspace(candidate.algorithm, &bytes);
        }
        if (status == CUDNN_STATUS_SUCCESS && bytes <= most_workspace) {
            const Memory space = allocate(bytes);
            check(api.cudaMemsetAsync(data_.at(p_.pass).get(), 0xFF, bytes_of(p_.pass), stream_));
            status = launch(candidate.algorithm, space.get(), bytes);
            wait();
            if (status == CUDNN_STATUS_SUCCESS) {
                const double error = error_against(expected);
                std::printf(R"("error": %.3g, "seconds": %.4g, )", error,
                            time(candidate.algorithm, space.get(), bytes));
            }
        }
        std::printf(R"("workspace_bytes": %zu, "status": "%s"})"
                    "\n",
                    bytes, api.cudnnGetErrorString(status));
    }

    double time(int algorithm, void *space, size_t bytes) const {
        for (int calls = 1;; calls *= 4) {
            const double seconds = seconds_of([&] {
                for (int i = 0; i < calls; i++) {
                    check(launch(algorithm, space, bytes));
                }
                wait();
            });
            if (seconds > seconds_to_time) {
                return seconds / calls;
            }
        }
    }

    cudaStream_t stream_{};
    cudaEvent_t done_{};
    cudnnHandle_t handle_{};
    cudnnTensorDescriptor_t x_{}, y_{};
    cudnnFilterDescriptor_t weight_{};
    cudnnConvolutionDescriptor_t window_{};
    Problem p_{};
    int frames_ = 0;
    std::array<Memory, 3> data_;
};

} // namespace

void survey_algorithms(const Words &words) {
    sfit_error error{};
    for (const auto library : {SFIT_CUDA_RUNTIME, SFIT_CUDA_CUDNN}) {
        if (untapped_load(&api, library, &error) != SFIT_OK) {
            throw std::runtime_error(error.message);
        }
    }
    Bench bench;
    std::set<Problem> surveyed;
    for (size_t i = 2; i < words.size(); i++) {
        try {
            // cuDNN's choices are made, and each is run, when a net is created.
            const Job job(words[i], words[0], words[1]);
        } catch (const std::runtime_error &failure) {
            // What cuDNN offered for such a model is the most telling of all.
            std::printf("Refused: %s: %s\n", words[i].c_str(), failure.what());
        }
        for (const auto &[problem, use] : heard().problems) {
            if (surveyed.insert(problem).second) {
                bench.survey(problem, use);
            }
        }
    }
}

} // namespace probe
