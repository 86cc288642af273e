// What programs built against release 0.1.0 have compiled in. These figures never change.
#include <gtest/gtest.h>
#include <spikefit.h>

namespace {

TEST(Layout, VersionedStructsGrowOnlyAtTheirEnd) {
    EXPECT_EQ(offsetof(sfit_hooks, context), 32U);
    EXPECT_EQ(offsetof(sfit_model_options, hooks), 16U);
    EXPECT_EQ(offsetof(sfit_model_info, frozen_parameters), 160U);
    EXPECT_EQ(offsetof(sfit_layer_info, frozen_parameters), 80U);
    EXPECT_EQ(offsetof(sfit_tensor_info, trained), 56U);
    EXPECT_EQ(offsetof(sfit_device_info, problem), 672U);
    EXPECT_EQ(offsetof(sfit_card_info, has_bf16), 24U);
    EXPECT_EQ(offsetof(sfit_world_options, hooks), 48U);
    EXPECT_EQ(offsetof(sfit_world_info, library), 34U);
    EXPECT_EQ(offsetof(sfit_plan_options, streaming), 93U);
    EXPECT_EQ(offsetof(sfit_plan_info, exchanged_bytes), 232U);
    EXPECT_EQ(offsetof(sfit_block_info, seconds), 96U);
    EXPECT_EQ(offsetof(sfit_op_info, live_bytes), 48U);
    EXPECT_EQ(offsetof(sfit_buffer_info, last_op), 56U);
    EXPECT_EQ(offsetof(sfit_net_options, context), 72U);
    EXPECT_EQ(offsetof(sfit_net_info, exchanged_bytes), 32U);
    EXPECT_EQ(offsetof(sfit_batch, observe), 65U);
    EXPECT_EQ(offsetof(sfit_result, gradient_norms), 72U);
    EXPECT_EQ(offsetof(sfit_checkpoint_options, hooks), 16U);
    EXPECT_EQ(offsetof(sfit_checkpoint_info, state), 24U);
    EXPECT_EQ(offsetof(sfit_dataset_options, crop_time), 17U);
    EXPECT_EQ(offsetof(sfit_dataset_info, has_targets), 64U);
    EXPECT_EQ(offsetof(sfit_loader_options, world), 64U);
    EXPECT_EQ(offsetof(sfit_pass, augment), 32U);
    EXPECT_EQ(offsetof(sfit_loaded, samples), 24U);
}

// A released program leaves its structs' padding unset, so no later field may lie in it.
TEST(Layout, LaterFieldsLieBeyondTheReleasedSizes) {
    EXPECT_GE(offsetof(sfit_model_info, outputs), 168U);
    EXPECT_GE(offsetof(sfit_device_info, threads), 1184U);
    EXPECT_GE(offsetof(sfit_plan_options, step), 96U);
    EXPECT_GE(offsetof(sfit_plan_info, launches), 240U);
    EXPECT_GE(offsetof(sfit_result, weights_not_finite), 80U);
    EXPECT_GE(offsetof(sfit_checkpoint_info, model), 32U);
    EXPECT_GE(offsetof(sfit_dataset_options, rules), 24U);
    EXPECT_GE(offsetof(sfit_dataset_info, rules), 72U);
    EXPECT_GE(offsetof(sfit_model_info, classes), 176U);
    EXPECT_GE(offsetof(sfit_plan_options, masks), 104U);
    EXPECT_GE(offsetof(sfit_batch, masks), 72U);
    EXPECT_GE(offsetof(sfit_result, masks), 88U);
    EXPECT_GE(offsetof(sfit_backward, weights_not_finite), 64U);
    EXPECT_GE(offsetof(sfit_dataset_info, saving_bytes), 80U);
}

TEST(Layout, OtherStructsKeepTheirSize) {
    EXPECT_EQ(sizeof(sfit_error), 1024U);
    EXPECT_EQ(sizeof(sfit_size_text), 24U);
    EXPECT_EQ(sizeof(sfit_shape), 40U);
    EXPECT_EQ(sizeof(sfit_tradeoff), 24U);
    EXPECT_EQ(sizeof(sfit_fingerprint), 136U);
    EXPECT_EQ(sizeof(sfit_split), 152U);
    EXPECT_EQ(sizeof(sfit_sample_name), 4096U);
}

TEST(Layout, EnumsGrowOnlyAtTheirEnd) {
    EXPECT_EQ(SFIT_CANCELLED, 10);
    EXPECT_EQ(SFIT_LOG_WARNING, 1);
    EXPECT_EQ(SFIT_ENCODING_RATE, 2);
    EXPECT_EQ(SFIT_DEVICE_CUDA, 1);
    EXPECT_EQ(SFIT_PRECISION_FP16, 2);
    EXPECT_EQ(SFIT_ZERO_3, 4);
    EXPECT_EQ(SFIT_OFFLOAD_NEVER, 2);
    EXPECT_EQ(SFIT_MEMORY_BATCH, 8);
    EXPECT_EQ(SFIT_PART_VALIDATION, 2);
}

} // namespace
