// Convolutions and linear ops on the emulator: their calls, their algorithms and the fallbacks.
#include "device/cuda/api.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/net/choices.h"

extern "C" {
#include "device/op_traits.h"
}

#include <gmock/gmock.h>

#include <utility>

namespace emulator {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;

sfit_op_cost cost_of(const sfit_op &op, sfit_precision precision) {
    const sfit_cost_model &costs = *sfit_cuda_backend.costs;
    const sfit_device_config config = config_for(precision);
    void *model = nullptr;
    sfit_op_cost cost{};
    EXPECT_EQ(costs.open(&config, &model, nullptr), SFIT_OK);
    EXPECT_EQ(costs.cost(model, &op, &cost, nullptr), SFIT_OK);
    costs.close(model);
    return cost;
}

// From 16 channels to 24, on 6 frames, with weights that are fp16 already.
sfit_op dense_product(sfit_op_kind kind) {
    const int32_t side = kind < SFIT_OP_LINEAR ? 3 : 1;
    const bool for_weights =
        kind == SFIT_OP_CONV_WEIGHT_GRADIENT || kind == SFIT_OP_LINEAR_WEIGHT_GRADIENT;
    sfit_op op{};
    op.kind = kind;
    op.conv.x = {nullptr, SFIT_F16, 1, 3, 2, side, side, 16};
    op.conv.y = {nullptr, SFIT_F16, 1, 3, 2, side, side, 24};
    op.conv.weight = {nullptr, for_weights ? SFIT_F32 : SFIT_F16, 1, 24, 1, side, side, 16};
    op.conv.window = {{side, side}, {1, 1}, {side / 2, side / 2}};
    return op;
}

// Prepares the op, and gives it an arena.
void place(Gpu &gpu, sfit_op &op) {
    op.scratch_bytes = cost_of(op, SFIT_PRECISION_FP16).scratch_bytes;
    ASSERT_EQ(runtime.prepare(gpu.device, &op, &gpu.error), SFIT_OK) << gpu.error.message;
    ASSERT_EQ(gpu.allocate(3 * mib + op.scratch_bytes), SFIT_OK);
    float *next = gpu.arena;
    for (sfit_tensor *operand : {&op.conv.x, &op.conv.y, &op.conv.weight, &op.scratch}) {
        operand->data = std::exchange(next, next + mib / sizeof *next);
    }
}

TEST(Products, OfPreparedOperandsAreOneCallHoweverSmallTheSlabs) {
    settings().slab_bytes = 1;
    for (int kind = SFIT_OP_CONV; kind <= SFIT_OP_LINEAR_WEIGHT_GRADIENT; kind++) {
        sfit_op op = dense_product(static_cast<sfit_op_kind>(kind));
        SCOPED_TRACE(sfit_op_name(op.kind));
        const sfit_op_cost cost = cost_of(op, SFIT_PRECISION_FP16);
        // cuDNN gives a weight gradient in 16 bits only.
        const bool widens = kind == SFIT_OP_CONV_WEIGHT_GRADIENT;
        EXPECT_EQ(cost.launches, widens ? 2 : 1);
        EXPECT_EQ(cost.extra_bytes, widens ? (2 + 4) * 24 * 9 * 16 : 0);

        Gpu gpu(config_for(SFIT_PRECISION_FP16));
        place(gpu, op);
        const int64_t before = record().launches;
        ASSERT_EQ(runtime.launch(gpu.device, &op, "product", &gpu.error), SFIT_OK);
        ASSERT_EQ(runtime.wait(gpu.device, &gpu.error), SFIT_OK);
        EXPECT_EQ(record().launches - before, cost.launches);
    }
}

TEST(Products, APlanCountsTheLaunchesThatTheCardSees) {
    const std::pair<const char *, uint64_t> cases[] = {{"mini_vgg16", 0},
                                                       {"mini_vgg16", SFIT_BUDGET_MIN},
                                                       {"mini_fashion", 0},
                                                       {"mini_fashion", SFIT_BUDGET_MIN}};
    for (const auto &[name, budget] : cases) {
        const parity::Case c = parity::load(name);
        sfit_plan_options options = c.options();
        options.device = SFIT_DEVICE_CUDA;
        options.precision = SFIT_PRECISION_FP16;
        options.budget = budget;
        const parity::Plan plan = parity::plan(c, options);
        auto planned = SFIT_INIT(sfit_plan_info);
        sfit_plan_describe(plan.get(), &planned);
        const auto net = choices::make_net(plan.get(), 0);
        std::mt19937 random(options.batch);
        const choices::Samples samples(plan->target, options.batch, random);
        const sfit_batch batch = samples.batch();
        auto result = SFIT_INIT(sfit_result);
        ASSERT_EQ(sfit_net_train(net.get(), &batch, &result, nullptr), SFIT_OK);
        const int64_t before = record().launches;
        ASSERT_EQ(sfit_net_train(net.get(), &batch, &result, nullptr), SFIT_OK);
        EXPECT_EQ(record().launches - before, planned.launches) << name << ", " << budget;
    }
}

// ---- Choosing algorithms ----

std::vector<sfit_algorithm_info> algorithms_of(const Trainer &trainer) {
    std::vector<sfit_algorithm_info> all;
    EXPECT_EQ(trainer.created, SFIT_OK) << trainer.error.message;
    auto info = SFIT_INIT(sfit_algorithm_info);
    while (trainer.net != nullptr && sfit_net_algorithm(trainer.net, all.size(), &info)) {
        all.push_back(info);
    }
    EXPECT_GE(all.size(), 5U) << "two convolutions, the first with no input gradient";
    return all;
}

std::vector<sfit_algorithm_info> algorithms() {
    return algorithms_of(Trainer(Trainer::plan(SFIT_PRECISION_FP16)));
}

MATCHER_P2(Is, plain, note, "") {
    *result_listener << arg.pass << " of " << arg.shape << ": " << arg.name << "; " << arg.note;
    return (arg.name == std::string("plain")) == plain &&
           testing::Value(std::string(arg.note), note);
}

TEST(Algorithms, ACallIsSplitBeforeTensorCoresAreGivenUp) {
    settings().slow_algorithm = true;
    settings().workspace_per_frame = 3 * mib / 2;
    EXPECT_TRUE(trains(SFIT_PRECISION_FP16));
    EXPECT_EQ(record().slow_convolutions, 0);
    for (const sfit_algorithm_info &info : algorithms()) {
        EXPECT_TRUE(info.tensor_cores);
        EXPECT_LT(info.frames_per_call, info.frames);
        EXPECT_GE(info.workspace_bytes, info.frames_per_call * settings().workspace_per_frame);
    }
}

TEST(Algorithms, ASlowOneIsTakenAndReportedIfNotOneFrameFits) {
    settings().slow_algorithm = settings().idle_tensor_cores_expected = true;
    settings().workspace_per_frame = 1024 * mib;
    EXPECT_TRUE(trains(SFIT_PRECISION_FP16));
    EXPECT_THAT(algorithms(), Each(Is(false, HasSubstr("no algorithm on tensor cores"))));
}

TEST(Algorithms, ThePlainKernelIsTakenAndReportedIfCudnnOffersNothing) {
    settings().workspace_per_frame = 1024 * mib;
    EXPECT_TRUE(trains());
    EXPECT_THAT(algorithms(), Each(Is(true, HasSubstr("no deterministic algorithm"))));
    EXPECT_EQ(record().convolutions, 0);

    Warnings log(SFIT_PRECISION_FP16);
    Gpu gpu(log.config);
    sfit_op op = dense_product(SFIT_OP_CONV);
    op.scratch_bytes = cost_of(op, SFIT_PRECISION_FP16).scratch_bytes;
    EXPECT_EQ(runtime.prepare(gpu.device, &op, nullptr), SFIT_OK);
    EXPECT_THAT(log.lines, Contains(HasSubstr("16x3x3 to 24, kernel 3x3")));
}

TEST(Algorithms, ThePlainKernelTakesAFrameAboveCudnnsLimit) {
    Gpu gpu(config_for(SFIT_PRECISION_FP16));
    sfit_op op = dense_product(SFIT_OP_CONV);
    op.conv.x.height = op.conv.x.width = op.conv.y.height = op.conv.y.width = 16384;
    op.scratch_bytes = cost_of(op, SFIT_PRECISION_FP16).scratch_bytes;
    auto info = SFIT_INIT(sfit_algorithm_info);
    ASSERT_EQ(runtime.prepare(gpu.device, &op, &gpu.error), SFIT_OK) << gpu.error.message;
    ASSERT_TRUE(runtime.algorithm(gpu.device, 0, &info));
    EXPECT_STREQ(info.name, "plain");
}

TEST(Algorithms, ARefusalIsFoundBeforeTheFirstStep) {
    settings().slow_algorithm = settings().idle_tensor_cores_expected = true;
    settings().refusal = CUDNN_STATUS_EXECUTION_FAILED;
    EXPECT_THAT(algorithms(), Each(Is(false, HasSubstr("CUDNN_STATUS_EXECUTION_FAILED"))));
    EXPECT_TRUE(trains());
}

TEST(Algorithms, ARefusalDuringAStepIsSurvived) {
    const Variable off("SPIKEFIT_GPU_REHEARSAL", "0");
    settings().refusal = CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
    EXPECT_THAT(algorithms(), Each(Is(false, IsEmpty())));
    EXPECT_TRUE(trains());
    EXPECT_EQ(record().convolutions, 0);
}

TEST(Algorithms, AFailureThatMayHaveSpoiltASumIsAnError) {
    const Variable off("SPIKEFIT_GPU_REHEARSAL", "0");
    settings().refusal = CUDNN_STATUS_EXECUTION_FAILED;
    Gpu gpu(config_for(SFIT_PRECISION_FP16));
    sfit_op op = dense_product(SFIT_OP_CONV_INPUT_GRADIENT);
    op.accumulate = true;
    place(gpu, op);
    EXPECT_EQ(runtime.launch(gpu.device, &op, "product", &gpu.error), SFIT_DEVICE);
}

TEST(Switches, NameAnAlgorithm) {
    settings().slow_algorithm = settings().idle_tensor_cores_expected = true;
    settings().seed = 0; // which makes 4 the slow one forward
    const Variable named("SPIKEFIT_GPU_ALGORITHM", "4,,0");
    for (const sfit_algorithm_info &info : algorithms()) {
        const std::string pass = info.pass;
        EXPECT_EQ(info.name == std::string("FFT"), pass == "forward") << pass;
        EXPECT_EQ(info.note[0] != '\0', pass == "weight gradient") << "0 is not deterministic";
    }
}

TEST(Switches, KeepOffTensorCores) {
    const Variable off("SPIKEFIT_GPU_TENSOR_CORES", "0");
    settings().idle_tensor_cores_expected = true;
    EXPECT_TRUE(trains(SFIT_PRECISION_FP16));
    EXPECT_GT(record().calls_off_tensor_cores, record().convolutions) << "cuBLAS's too";
    EXPECT_TRUE(trains(SFIT_PRECISION_FP32, true));
    EXPECT_EQ(record().tf32_calls, 0);
}

TEST(Switches, DoWithoutCudnn) {
    const Variable off("SPIKEFIT_GPU_CUDNN", "0");
    settings().card.missing_library = SFIT_CUDA_CUDNN;
    EXPECT_THAT(algorithms(), Each(Is(true, IsEmpty())));
    EXPECT_TRUE(trains(SFIT_PRECISION_BF16));
}

} // namespace
} // namespace emulator
