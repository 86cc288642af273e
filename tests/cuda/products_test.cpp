// Convolutions and linear ops on the emulator: their copies, their calls and what the plan counts.
#include "tests/cuda/emulated_gpu.h"

extern "C" {
#include "device/op_traits.h"
}

#include <gmock/gmock.h>

#include <utility>

namespace emulator {
namespace {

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
        op.scratch_bytes = cost.scratch_bytes;
        ASSERT_EQ(runtime.prepare(gpu.device, &op, &gpu.error), SFIT_OK) << gpu.error.message;
        ASSERT_EQ(gpu.allocate(3 * mib + op.scratch_bytes), SFIT_OK);
        float *next = gpu.arena;
        for (sfit_tensor *operand : {&op.conv.x, &op.conv.y, &op.conv.weight, &op.scratch}) {
            operand->data = std::exchange(next, next + mib / sizeof *next);
        }
        const int64_t before = record().launches;
        ASSERT_EQ(runtime.launch(gpu.device, &op, "product", &gpu.error), SFIT_OK);
        ASSERT_EQ(runtime.wait(gpu.device, &gpu.error), SFIT_OK);
        EXPECT_EQ(record().launches - before, cost.launches);
    }
}

} // namespace
} // namespace emulator
