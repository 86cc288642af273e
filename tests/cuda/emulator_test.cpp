// The emulator itself: that it runs right code rightly, and is as hostile as it claims.
#include "device/cuda/api.h"
#include "tests/cuda/referee.h"
#include "tests/cuda/specimens.h"

#include <gmock/gmock.h>

#include <numeric>

namespace emulator {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Words = std::vector<unsigned>;

const bool refereed = (testing::UnitTest::GetInstance()->listeners().Append(new Referee), true);

// Two streams, an event, the libraries' handles and some memory of each kind.
struct Rig : sfit_cuda_api {
    static constexpr size_t bytes = 8 * mib;

    explicit Rig(uint64_t seed = 0) : sfit_cuda_api{} {
        Settings fresh;
        fresh.seed = seed;
        reset(fresh);
        for (const auto library : {SFIT_CUDA_RUNTIME, SFIT_CUDA_CUBLAS, SFIT_CUDA_CUDNN}) {
            sfit_cuda_load(this, library, nullptr);
        }
        cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking);
        cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
        cudaEventCreateWithFlags(&event, 0);
        cudaMalloc(reinterpret_cast<void **>(&device), bytes);
        cudaHostAlloc(reinterpret_cast<void **>(&pinned), sizeof *pinned, 0);
        cublasCreate_v2(&cublas);
        cudnnCreate(&cudnn);
        cudnnSetStream(cudnn, first);
    }
    ~Rig() {
        cudaFree(device);
        cudaFreeHost(pinned);
        cudnnDestroy(cudnn);
        cublasDestroy_v2(cublas);
        cudaEventDestroy(event);
        cudaStreamDestroy(second);
        cudaStreamDestroy(first);
    }

    Words read(size_t count, cudaStream_t stream) {
        Words words(count);
        status = cudaMemcpyAsync(words.data(), device, count * 4, cudaMemcpyDeviceToHost, stream);
        return words;
    }
    Words run(Specimen specimen, unsigned blocks = 3, unsigned threads = 128) {
        EXPECT_EQ(launch_specimen(specimen, blocks, threads, device, first), cudaSuccess);
        return read(size_t{blocks} * threads, first);
    }

    cudaStream_t first{}, second{};
    cudaEvent_t event{};
    cublasHandle_t cublas{};
    cudnnHandle_t cudnn{};
    unsigned *device{}, *pinned{};
    cudaError_t status{};
};

TEST(Threads, BarriersAndShufflesHaveTheirMeaning) {
    Rig rig;
    const Words reversed = rig.run(Specimen::reverse_block, 3, 100);
    const Words sums = rig.run(Specimen::sum_warp);
    for (unsigned t = 0; t < 300; t++) {
        EXPECT_EQ(reversed[t], 99 - t % 100);
        EXPECT_EQ(sums[t], 496 + t % 128 / 32 * 1024);
    }
}

TEST(Threads, RunInAnOrderThatOnlyTheSeedDecides) {
    const auto turns = [](uint64_t seed) { return Rig(seed).run(Specimen::take_turns, 7); };
    Words in_order(7 * 128);
    std::iota(in_order.begin(), in_order.end(), 0);
    Words first = turns(1);
    EXPECT_EQ(first, turns(1));
    EXPECT_NE(first, turns(2));
    EXPECT_NE(first, in_order);
    std::sort(first.begin(), first.end());
    EXPECT_EQ(first, in_order);
}

TEST(Threads, WhatIsUndefinedIsPoison) {
    Rig rig;
    EXPECT_THAT(rig.run(Specimen::read_unwritten), Each(UINT32_MAX));
    EXPECT_THAT(rig.run(Specimen::read_absent_lane), Each(UINT32_MAX));
}

TEST(Threads, FaultsAreNamedAndStick) {
    const std::pair<Specimen, const char *> faults[] = {
        {Specimen::skip_barrier, "divergent barrier"},
        {Specimen::split_barrier, "divergent barrier"},
        {Specimen::mask_without_self, "missing from its own warp mask"},
        {Specimen::mask_with_absentee, "do not make the same call"},
        {Specimen::misalign_vector, "misaligned address"},
        {Specimen::misalign_scalar, "misaligned address"},
        {Specimen::overrun_shared, "index out of bounds"},
        {Specimen::read_host_memory, "illegal address"},
    };
    for (const auto &[specimen, words] : faults) {
        Rig rig;
        rig.run(specimen);
        EXPECT_EQ(rig.status, cudaErrorLaunchFailure) << words;
        EXPECT_EQ(rig.cudaEventRecord(rig.event, rig.second), cudaErrorLaunchFailure);
        EXPECT_THAT(violations(),
                    ElementsAre(AllOf(HasSubstr(words), HasSubstr("specimens.cpp:"))));
    }
}

TEST(Threads, LaunchesHaveLimits) {
    Rig rig;
    for (const auto &[blocks, threads] : {std::pair{0U, 32U}, {1U << 31U, 32U}, {1U, 1025U}}) {
        EXPECT_EQ(launch_specimen(Specimen::sum_warp, blocks, threads, rig.device, rig.first),
                  cudaErrorInvalidConfiguration);
        EXPECT_EQ(violations().size(), 1U);
    }
}

TEST(MemoryDeathTest, TheHostCannotTouchTheDevice) {
    Rig rig;
    rig.run(Specimen::sum_warp);
    EXPECT_DEATH(std::exit(*static_cast<volatile unsigned *>(rig.device) * 0), "");
}

TEST(Memory, RunsOutAndChecksCopies) {
    Rig rig;
    size_t free = 0;
    size_t total = 0;
    void *more = nullptr;
    ASSERT_EQ(rig.cudaMemGetInfo(&free, &total), cudaSuccess);
    EXPECT_EQ(total - free, context_bytes + 2 * handle_bytes + Rig::bytes);
    EXPECT_EQ(rig.cudaMalloc(&more, free + 1), cudaErrorMemoryAllocation);

    EXPECT_NE(rig.cudaMemcpyAsync(rig.pinned, rig.device, 8, cudaMemcpyDeviceToHost, rig.first), 0);
    EXPECT_NE(rig.cudaMemcpyAsync(rig.pinned, rig.device, 4, cudaMemcpyHostToDevice, rig.first), 0);
    EXPECT_NE(rig.cudaMemsetAsync(rig.device, 0, 4, reinterpret_cast<cudaStream_t>(&free)), 0);
    EXPECT_THAT(violations(),
                ElementsAre(HasSubstr("past the end"), HasSubstr("its kind"), HasSubstr("stale")));
}

TEST(Streams, PinnedCopiesAreLateAndPageableOnesStall) {
    Rig rig;
    unsigned pageable = 1;
    *rig.pinned = 1;
    rig.cudaMemcpyAsync(rig.device, rig.pinned, 4, cudaMemcpyHostToDevice, rig.first);
    EXPECT_EQ(record().host_waits, 0);
    rig.cudaMemcpyAsync(rig.device + 1, &pageable, 4, cudaMemcpyHostToDevice, rig.first);
    EXPECT_EQ(record().host_waits, 1);
    *rig.pinned = pageable = 2;
    EXPECT_THAT(rig.read(2, rig.first), ElementsAre(2, 1));
}

TEST(Streams, AreOrderedByEventsAndNothingElse) {
    const auto seen = [](bool waits) {
        std::set<unsigned> values;
        for (uint64_t seed = 0; seed < 16; seed++) {
            Rig rig(seed);
            rig.cudaMemsetAsync(rig.device, 0, 4, rig.first);
            rig.cudaEventRecord(rig.event, rig.first);
            if (waits) {
                rig.cudaStreamWaitEvent(rig.second, rig.event, 0);
            }
            values.insert(rig.read(1, rig.second)[0]);
        }
        return values;
    };
    EXPECT_THAT(seen(true), ElementsAre(0));
    EXPECT_THAT(seen(false), ElementsAre(0, UINT32_MAX));
}

TEST(Libraries, CublasChecksItsWorkspaceAndTypes) {
    Rig rig;
    const float one = 1;
    const auto multiply = [&](cudaDataType type, int leading, cublasComputeType_t compute) {
        rig.cublasGemmEx(rig.cublas, CUBLAS_OP_T, CUBLAS_OP_N, 4, 4, 4, &one, rig.device, type,
                         leading, rig.device, type, 8, &one, rig.device + 64, CUDA_R_32F, 4,
                         compute, CUBLAS_GEMM_DEFAULT);
        return violations();
    };
    rig.cublasSetWorkspace_v2(rig.cublas, rig.device + 256, 4 * mib);
    rig.cublasSetStream_v2(rig.cublas, rig.first);
    EXPECT_THAT(multiply(CUDA_R_32F, 4, CUBLAS_COMPUTE_32F), ElementsAre(HasSubstr("discards")));
    rig.cublasSetWorkspace_v2(rig.cublas, rig.device + 256, 4 * mib);
    EXPECT_THAT(multiply(CUDA_R_32F, 4, CUBLAS_COMPUTE_32F), ElementsAre());
    EXPECT_THAT(multiply(CUDA_R_32F, 3, CUBLAS_COMPUTE_32F), ElementsAre(HasSubstr("leading")));
    EXPECT_THAT(multiply(CUDA_R_32F, 32, CUBLAS_COMPUTE_32F), ElementsAre(HasSubstr("overlaps")));
    EXPECT_THAT(multiply(CUDA_R_16F, 4, CUBLAS_COMPUTE_32F),
                ElementsAre(HasSubstr("tensor cores")));
    EXPECT_THAT(multiply(CUDA_R_16F, 8, CUBLAS_COMPUTE_16F), ElementsAre(HasSubstr("in fp32")));
    EXPECT_THAT(multiply(CUDA_R_32F, 4, CUBLAS_COMPUTE_32F_FAST_TF32),
                ElementsAre(HasSubstr("TF32")));
    settings().card.major = 7;
    EXPECT_THAT(multiply(CUDA_R_16BF, 8, CUBLAS_COMPUTE_32F), ElementsAre(HasSubstr("this card")));
}

TEST(Libraries, CudnnListsOneUsableAlgorithmAmongTraps) {
    Rig rig;
    cudnnTensorDescriptor_t x{};
    cudnnFilterDescriptor_t w{};
    cudnnConvolutionDescriptor_t window{};
    ASSERT_EQ(rig.cudnnCreateTensorDescriptor(&x), CUDNN_STATUS_SUCCESS);
    rig.cudnnCreateFilterDescriptor(&w);
    rig.cudnnCreateConvolutionDescriptor(&window);
    EXPECT_NE(
        rig.cudnnSetTensor4dDescriptor(x, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, 800, 64, 224, 224),
        0);
    rig.cudnnSetTensor4dDescriptor(x, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, 2, 4, 3, 3);
    rig.cudnnSetFilter4dDescriptor(w, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, 4, 4, 1, 1);
    rig.cudnnSetConvolution2dDescriptor(window, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION,
                                        CUDNN_DATA_FLOAT);
    const float one = 1;
    const auto use = [&](int algorithm, size_t workspace) {
        rig.cudnnConvolutionBackwardFilter(rig.cudnn, &one, x, rig.device, x, rig.device, window,
                                           static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm),
                                           rig.device + 1024, workspace, &one, w, rig.device + 512);
        const std::vector<std::string> found = violations();
        return found.empty() ? "" : found[0];
    };
    cudnnConvolutionBwdFilterAlgoPerf_t list[8];
    int count = 0;
    rig.cudnnGetConvolutionBackwardFilterAlgorithm_v7(rig.cudnn, x, x, window, w, 8, &count, list);
    ASSERT_EQ(count, 7);
    EXPECT_THAT(use(list[5].algo, mib), HasSubstr("TF32"));
    rig.cudnnSetConvolutionMathType(window, CUDNN_FMA_MATH);
    EXPECT_THAT(use(list[0].algo, mib), HasSubstr("not deterministic"));
    EXPECT_THAT(use(list[2].algo, mib), HasSubstr("not supported"));
    EXPECT_THAT(use(list[3].algo, mib), HasSubstr("not supported"));
    EXPECT_THAT(use(list[4].algo, mib), HasSubstr("too small"));
    EXPECT_THAT(use(list[5].algo, list[5].memory), HasSubstr("too small"));
    EXPECT_THAT(use(list[5].algo, Rig::bytes), HasSubstr("not wholly in device memory"));
    EXPECT_EQ(use(list[5].algo, mib), "");
    settings().element_limit = 71;
    EXPECT_THAT(use(list[5].algo, mib), HasSubstr("element limit"));
    rig.cudnnDestroyTensorDescriptor(x);
    rig.cudnnDestroyFilterDescriptor(w);
    rig.cudnnDestroyConvolutionDescriptor(window);
}

TEST(Leaks, AreViolations) {
    cudaEvent_t event{};
    Rig().cudaEventCreateWithFlags(&event, 0);
    reset();
    EXPECT_THAT(violations(), ElementsAre(HasSubstr("never released")));
}

} // namespace
} // namespace emulator
