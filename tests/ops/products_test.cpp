// Each of the CPU's methods for products, whether or not it would be chosen, and the choice.
#include "tests/ops/trial.h"

extern "C" {
#include "device/cpu/products.h"
}

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <memory>

namespace {

using op_cases::tensor_of;
using testing::IsEmpty;

struct ProductVariant {
    const char *isa;
    int32_t threads;
    sfit_precision precision;
};

class Products : public testing::TestWithParam<ProductVariant> {
  protected:
    void SetUp() override {
        setenv("SPIKEFIT_ISA", GetParam().isa, 1);
        config.threads = GetParam().threads;
        config.precision = GetParam().precision;
        void *device = nullptr;
        ASSERT_EQ(sfit_cpu_backend.runtime->open(&config, &device, nullptr), SFIT_OK);
        cpu = static_cast<sfit_cpu *>(device);
        if (std::strcmp(cpu->isa->name, GetParam().isa) != 0) {
            GTEST_SKIP() << "this processor lacks " << GetParam().isa;
        }
    }
    void TearDown() override {
        sfit_cpu_backend.runtime->close(cpu);
        unsetenv("SPIKEFIT_ISA");
    }

    sfit_device_config config{};
    sfit_cpu *cpu = nullptr;
};

// The CPU, but that a product takes the first method from `earliest` on that serves it.
sfit_method earliest;
int passes_forced[SFIT_METHODS][SFIT_PASSES];

sfit_method forced_method(const sfit_product &p) {
    int method = earliest;
    while (!sfit_method_serves(static_cast<sfit_method>(method), &p)) {
        method++;
    }
    return static_cast<sfit_method>(method);
}

sfit_status forced_cost(void *model, const sfit_op *op, sfit_op_cost *cost, sfit_error *error) {
    const auto *cpu = static_cast<const sfit_cpu *>(model);
    if (!sfit_cpu_is_own_product(op)) {
        return sfit_cpu_cost(model, op, cost, error);
    }
    const sfit_product p = sfit_cpu_product(cpu, op);
    *cost = {};
    cost->scratch_bytes = sfit_method_scratch_bytes(cpu, forced_method(p), &p);
    return SFIT_OK;
}

sfit_status forced_prepare(void *device, const sfit_op *op, sfit_error *error) {
    return sfit_cpu_is_own_product(op) ? SFIT_OK
                                       : sfit_cpu_backend.runtime->prepare(device, op, error);
}

sfit_status forced_launch(void *device, const sfit_op *op, const char *label, sfit_error *error) {
    const auto *cpu = static_cast<const sfit_cpu *>(device);
    if (!sfit_cpu_is_own_product(op)) {
        return sfit_cpu_backend.runtime->launch(device, op, label, error);
    }
    const sfit_product p = sfit_cpu_product(cpu, op);
    sfit_method_run(cpu, forced_method(p), &p, op->scratch.data);
    passes_forced[forced_method(p)][p.pass]++;
    return SFIT_OK;
}

TEST_P(Products, MatchTheReferencesByEveryMethod) {
    sfit_cost_model costs = *sfit_cpu_backend.costs;
    sfit_runtime runtime = *sfit_cpu_backend.runtime;
    costs.cost = forced_cost;
    runtime.prepare = forced_prepare;
    runtime.launch = forced_launch;
    const sfit_backend backend = {"forced", &costs, &runtime, nullptr, nullptr};
    std::memset(passes_forced, 0, sizeof passes_forced);
    for (const sfit_method method : {SFIT_BY_SPIKES, SFIT_BY_LANES, SFIT_BY_PATCHES}) {
        earliest = method;
        for (const char *group : {"conv", "linear", "blocks"}) {
            EXPECT_THAT(op_cases::run(backend, config, group).failures, IsEmpty())
                << group << " from method " << method;
        }
    }
    for (int method = 0; method < SFIT_METHODS; method++) {
        EXPECT_GT(passes_forced[method][SFIT_FORWARD], 10) << method;
        EXPECT_GT(passes_forced[method][SFIT_WEIGHT_GRADIENT], 10) << method;
        EXPECT_EQ(passes_forced[method][SFIT_INPUT_GRADIENT] > 10, method >= SFIT_BY_LANES);
    }
}

// What replay depends on. The frames run from silent to full, so that both methods take some.
TEST_P(Products, GiveAFrameTheSameBitsWhicheverFramesShareItsCall) {
    op_cases::Maker make(config.precision);
    constexpr int32_t FRAMES = 9;
    for (const int32_t size : {5, 3, 1}) {
        sfit_op op = op_cases::Trial(SFIT_OP_CONV, 0).op;
        sfit_conv_args &a = op.conv;
        a.x = tensor_of({FRAMES, 1, 9, 10, 64}, SFIT_BITS);
        a.y = tensor_of({FRAMES, 1, 9, 10, 80}, make.real);
        a.weight = tensor_of({80, 1, size, size, 64});
        a.window = {{size, size}, {1, 1}, {size / 2, size / 2}};
        const sfit_product p = sfit_cpu_product(cpu, &op);
        const size_t frame_bits = 8 * sfit_frame_bytes(&a.x);
        const double break_even = sfit_choose_method(cpu, &p).break_even;
        ASSERT_GT(break_even, 0);
        ASSERT_LT(break_even, frame_bits);

        std::vector<uint32_t> x(FRAMES * frame_bits / 32);
        for (size_t bit = 0; bit < 32 * x.size(); bit++) {
            const double rate = std::pow(static_cast<double>(bit / frame_bits * 4 % FRAMES) / 8, 2);
            x[bit / 32] |= static_cast<uint32_t>(make.uniform(0, 1) < rate) << bit % 32;
        }
        const op_cases::Values drawn = make.floats(op_cases::count_of(a.weight));
        std::vector<float> weight(drawn.begin(), drawn.end());
        std::vector<char> scratch(sfit_product_cost(cpu, &op).scratch_bytes);
        a.weight.data = weight.data();
        op.scratch.data = scratch.data();
        const auto in_tiles_of = [&](int32_t frames) {
            std::vector<char> y(FRAMES * sfit_frame_bytes(&a.y));
            for (int32_t first = 0; first < FRAMES; first += frames) {
                a.x.data = &x[first * frame_bits / 32];
                a.y.data = &y[first * sfit_frame_bytes(&a.y)];
                a.x.samples = a.y.samples = std::min(frames, FRAMES - first);
                sfit_product_run(cpu, &op);
            }
            return y;
        };
        const std::vector<char> whole = in_tiles_of(FRAMES);
        EXPECT_TRUE(in_tiles_of(1) == whole);
        EXPECT_TRUE(in_tiles_of(4) == whole);
    }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Products,
                         testing::Values(ProductVariant{"portable", 2, SFIT_PRECISION_FP32},
                                         ProductVariant{"avx2", 5, SFIT_PRECISION_FP32},
                                         ProductVariant{"avx2", 1, SFIT_PRECISION_BF16},
                                         ProductVariant{"avx512", 3, SFIT_PRECISION_FP32},
                                         ProductVariant{"avx512", 2, SFIT_PRECISION_BF16}),
                         [](const testing::TestParamInfo<ProductVariant> &variant) {
                             const bool bf16 = variant.param.precision == SFIT_PRECISION_BF16;
                             return std::string(variant.param.isa) + (bf16 ? "_bf16" : "_fp32");
                         });

// A short batch runs in the scratch that was planned for a whole one.
TEST(Products, NeedNoMoreScratchForFewerFrames) {
    op_cases::Maker make(SFIT_PRECISION_FP32);
    for (int turn = 0; turn < 300; turn++) {
        sfit_cpu cpu{};
        ASSERT_EQ(sfit_cpu_choose_isa(&cpu.isa, nullptr), SFIT_OK);
        cpu.threads = make.between(1, 40);
        const int32_t side = make.between(1, 1 << make.between(1, 8));
        const int32_t size = 1 + 2 * make.between(0, 3);
        const int32_t stride = make.between(1, 2);
        const int32_t cells = (side - 1) / stride + 1;
        const int32_t in = make.between(1, 1 << make.between(3, 10));
        const int32_t out = make.between(1, 1 << make.between(3, 10));
        sfit_op op = op_cases::Trial(static_cast<sfit_op_kind>(SFIT_OP_CONV + turn % 3), 0).op;
        op.conv.x = make.any({1, 1, side, side, in}, turn / 3);
        op.conv.y = tensor_of({1, 1, cells, cells, out});
        op.conv.weight = tensor_of({out, 1, size, size, in});
        op.conv.window = {{size, size}, {stride, stride}, {size / 2, size / 2}};
        int64_t fewer = 0;
        for (int32_t frames = 1; frames < 200 && sfit_cpu_is_own_product(&op); frames++) {
            op.conv.x.samples = op.conv.y.samples = frames;
            const int64_t bytes = sfit_product_cost(&cpu, &op).scratch_bytes;
            ASSERT_GE(bytes, fewer) << "turn " << turn << ", " << frames << " frames";
            fewer = bytes;
        }
    }
}

} // namespace
