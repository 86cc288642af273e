// What a program may lend the CUDA back end, on the emulator.
#include "device/cuda/api.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/net/choices.h"

#include <gmock/gmock.h>

namespace emulator {
namespace {

std::vector<float> train(const sfit_net_options *options) {
    Trainer trainer(Trainer::plan(), options);
    std::vector<float> weights;
    bool going = trainer.created == SFIT_OK;
    for (int step = 0; going && step < 6; step++) {
        going = trainer.submit(step) == SFIT_OK && trainer.collect() == SFIT_OK;
    }
    EXPECT_TRUE(going && trainer.read(weights) == SFIT_OK) << trainer.error.message;
    return weights;
}

TEST(Lent, AStreamAndAnArenaAreUsedOnTheirGpuAndOutliveTheNet) {
    settings().card.count = 2;
    sfit_cuda_api api{};
    ASSERT_EQ(sfit_cuda_load(&api, SFIT_CUDA_RUNTIME, nullptr), SFIT_OK);
    auto options = SFIT_INIT(sfit_net_options);
    options.arena_bytes = Trainer::plan()->info.arena_bytes;
    cudaStream_t stream = nullptr;
    ASSERT_EQ(api.cudaSetDevice(1), cudaSuccess);
    ASSERT_EQ(api.cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    ASSERT_EQ(api.cudaMalloc(&options.arena, options.arena_bytes), cudaSuccess);
    options.cuda_stream = stream;

    // Work that the caller has queued comes first, or it would wipe the weights.
    ASSERT_EQ(api.cudaMemsetAsync(options.arena, 0xFF, options.arena_bytes, stream), cudaSuccess);
    const std::vector<float> weights = train(&options);
    EXPECT_THAT(record().gpus, testing::ElementsAre(1));
    EXPECT_EQ(api.cudaStreamDestroy(stream), cudaSuccess);
    EXPECT_EQ(api.cudaFree(options.arena), cudaSuccess);
    EXPECT_EQ(weights, train(nullptr));
}

TEST(Lent, AskingAboutTheGpuLeavesTheThreadOnTheOneThatItChose) {
    settings().card.count = 2;
    sfit_cuda_api api{};
    ASSERT_EQ(sfit_cuda_load(&api, SFIT_CUDA_RUNTIME, nullptr), SFIT_OK);
    ASSERT_EQ(api.cudaSetDevice(1), cudaSuccess);
    auto info = SFIT_INIT(sfit_device_info);
    sfit_device_describe(SFIT_DEVICE_CUDA, &info);
    EXPECT_TRUE(info.usable);
    EXPECT_THAT(record().gpus, testing::ElementsAre(1));
}

// A caller fills a tensor of its own on `stream`, has ops and a copy carry it through the arena to
// another of its own, and reads that on `stream`. Says whether it got each step's value.
bool hands_over(bool default_stream, bool follows, bool leads) {
    Gpu gpu;
    sfit_cuda_api api{};
    cudaStream_t stream = nullptr;
    void *memory = nullptr;
    EXPECT_EQ(gpu.allocate(256), SFIT_OK);
    EXPECT_EQ(sfit_cuda_load(&api, SFIT_CUDA_RUNTIME, nullptr), SFIT_OK);
    EXPECT_EQ(api.cudaMalloc(&memory, 256), cudaSuccess);
    if (!default_stream) {
        api.cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    }
    auto *own = static_cast<float *>(memory);
    bool right = true;
    for (int step = 0; step < 4; step++) {
        const auto value = static_cast<float>(step);
        float result = -1;
        api.cudaMemcpyAsync(own, &value, sizeof value, cudaMemcpyHostToDevice, stream);
        const int64_t waits = record().host_waits;
        EXPECT_TRUE(!follows || runtime.follow(gpu.device, stream, nullptr) == SFIT_OK);
        EXPECT_EQ(runtime.begin(gpu.device, 0, nullptr, 0, nullptr), SFIT_OK);
        gpu.copy(own, gpu.arena);
        gpu.copy(0, 1);
        gpu.copy(1, 2);
        gpu.copy(gpu.arena + 2, own + 1);
        EXPECT_EQ(runtime.end(gpu.device, 0, nullptr, 0, nullptr), SFIT_OK);
        EXPECT_TRUE(!leads || runtime.lead(gpu.device, stream, nullptr) == SFIT_OK);
        EXPECT_EQ(record().host_waits, waits);
        api.cudaMemcpyAsync(&result, own + 1, sizeof result, cudaMemcpyDeviceToHost, stream);
        EXPECT_EQ(runtime.finish(gpu.device, 0, nullptr), SFIT_OK);
        right = right && result == value;
    }
    EXPECT_GT(record().graph_launches, 0);
    EXPECT_TRUE(default_stream || api.cudaStreamDestroy(stream) == cudaSuccess);
    EXPECT_EQ(api.cudaFree(memory), cudaSuccess);
    return right;
}

TEST(Lent, TensorsPassBetweenTheCallersStreamAndOursWithNoWaitByTheHost) {
    for (const bool default_stream : {false, true}) {
        const auto seeds_that_work = [&](bool follows, bool leads) {
            int count = 0;
            for (uint64_t seed = 0; seed < 8; seed++) {
                Settings fresh;
                fresh.seed = seed;
                reset(fresh);
                count += hands_over(default_stream, follows, leads) ? 1 : 0;
            }
            return count;
        };
        EXPECT_EQ(seeds_that_work(true, true), 8);
        EXPECT_LT(seeds_that_work(false, true), 8);
        EXPECT_LT(seeds_that_work(true, false), 8);
    }
}

// The derivative of Trainer's loss: cross entropy of the mean over two steps, of four classes.
void cross_entropy(void *context, int64_t samples, const float *outputs, float *gradients) {
    const int32_t labels[] = {(*static_cast<int *>(context))++ % 4, 3, 0};
    for (int64_t sample = 0; sample < samples; sample++, outputs += 8, gradients += 8) {
        float odds[4];
        float total = 0;
        for (int i = 0; i < 4; i++) {
            total += odds[i] = std::exp((outputs[i] + outputs[4 + i]) / 2);
        }
        for (int i = 0; i < 8; i++) {
            gradients[i] = (odds[i % 4] / total - (i % 4 == labels[sample] ? 1.0F : 0.0F)) / 2;
        }
    }
}

TEST(Lent, TheCallersLossInterruptsTheGraphsAndTrainsAlike) {
    const parity::Plan built_in = Trainer::plan();
    auto own = SFIT_INIT(sfit_plan_options);
    own.batch = Trainer::batch_size;
    own.device = SFIT_DEVICE_CUDA;
    own.own_loss = true;
    sfit_plan *plan = nullptr;
    ASSERT_EQ(sfit_plan_create(built_in->target.model, &own, &plan, nullptr), SFIT_OK);
    int steps = 0;
    auto options = SFIT_INIT(sfit_net_options);
    options.loss = cross_entropy;
    options.context = &steps;
    Trainer trainer(parity::Plan(plan, sfit_plan_destroy), &options);
    ASSERT_EQ(trainer.created, SFIT_OK) << trainer.error.message;
    for (int step = 0; step < 6; step++) {
        ASSERT_EQ(trainer.submit(step), SFIT_OK) << trainer.error.message;
        ASSERT_EQ(trainer.collect(), SFIT_OK);
    }
    EXPECT_GT(record().graph_launches, 0);
    std::vector<float> weights;
    ASSERT_EQ(trainer.read(weights), SFIT_OK);
    EXPECT_THAT(weights, testing::Pointwise(testing::FloatNear(1e-4F), train(nullptr)));
}

} // namespace
} // namespace emulator
