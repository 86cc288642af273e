// A step in two calls on the emulator, against the same step on the CPU.
#include "tests/net/equations.h"
#include "tests/net/tied.h"

#include "device/cuda/api.h"
#include "tests/cuda/emulator.h"

#include <gmock/gmock.h>

namespace emulator {
namespace {

// Arrays on the card, which a stream of the caller's fills and reads and nothing else orders.
class CardMemory : public passes::Memory {
  public:
    explicit CardMemory(bool default_stream) {
        EXPECT_EQ(sfit_cuda_load(&api_, SFIT_CUDA_RUNTIME, nullptr), SFIT_OK);
        EXPECT_TRUE(default_stream ||
                    api_.cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking) == cudaSuccess);
    }

    CardMemory(const CardMemory &) = delete;
    CardMemory &operator=(const CardMemory &) = delete;

    ~CardMemory() override {
        EXPECT_TRUE(stream_ == nullptr || api_.cudaStreamDestroy(stream_) == cudaSuccess);
        for (void *array : arrays_) {
            EXPECT_EQ(api_.cudaFree(array), cudaSuccess);
        }
    }

    float *put(const parity::Floats &values) override {
        const size_t bytes = values.size() * sizeof(float);
        void *&array = arrays_.emplace_back();
        EXPECT_EQ(api_.cudaMalloc(&array, bytes), cudaSuccess);
        EXPECT_EQ(
            api_.cudaMemcpyAsync(array, values.data(), bytes, cudaMemcpyHostToDevice, stream_),
            cudaSuccess);
        waits_after_filling_ = record().host_waits;
        filled_ = true;
        return static_cast<float *>(array);
    }

    parity::Floats get(const float *array, size_t count) override {
        waits = filled_ ? record().host_waits - waits_after_filling_ : waits;
        filled_ = false;
        parity::Floats values(count);
        EXPECT_EQ(api_.cudaMemcpyAsync(values.data(), array, count * sizeof(float),
                                       cudaMemcpyDeviceToHost, stream_),
                  cudaSuccess);
        return values;
    }

    [[nodiscard]] void *stream() const override {
        return stream_;
    }

    int64_t waits = 0; // by the host, between the last array's filling and the first's reading

  private:
    sfit_cuda_api api_{};
    cudaStream_t stream_ = nullptr;
    std::vector<void *> arrays_;
    int64_t waits_after_filling_ = 0;
    bool filled_ = false;
};

class PassesOnCard : public testing::TestWithParam<uint32_t> {
  protected:
    parity::Plan any_plan() {
        options.device = SFIT_DEVICE_CUDA;
        choices::Choice choice =
            choices::random_choice(choices::space_of(model.get(), options), random);
        return choices::plan_with(model.get(), options, choice);
    }

    static sfit_plan_options options_for(const sfit_model &model) {
        sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
        options.input_gradient = model.input.encoding != SFIT_ENCODING_RATE;
        return options;
    }

    std::mt19937 random{GetParam()};
    parity::Model model = passes::random_model(random);
    parity::Weights start = passes::weights_of(model);
    sfit_plan_options options = options_for(*model);
    parity::Plan on_cpu = choices::searched_plan(model, options);
    passes::Problem problem{on_cpu->target, 3, random};
    parity::Weights expected = passes::run(on_cpu, problem);
};

TEST_P(PassesOnCard, TakeArraysFromTheHost) {
    EXPECT_TRUE(choices::same_updates(start, expected, passes::run(any_plan(), problem)));
}

TEST_P(PassesOnCard, WorkOnTheCallersTensorsInTheOrderOfItsStream) {
    options.step = SFIT_STEP_GRADIENTS;
    options.shared_context = true;
    problem.weights = start;
    const parity::Plan plan = any_plan();
    EXPECT_LT(plan->info.reserve_bytes, uint64_t{1} << 30U);
    const choices::Net net = choices::make_net(plan.get(), 0);
    CardMemory memory(GetParam() % 2 != 0);
    problem.channels_last = GetParam() % 3 == 0;
    EXPECT_TRUE(choices::same_updates(start, expected, passes::run(net.get(), problem, memory)));
    EXPECT_EQ(memory.waits, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, PassesOnCard, testing::Range(0U, 6U));

TEST(PassesOnCardWithEquations, GiveWhatTheCpuDoesWithAnyRoom) {
    for (const sfit_room room : {SFIT_ROOM_NONE, SFIT_ROOM_AMPLE}) {
        const parity::Model model =
            equations::model(room == SFIT_ROOM_NONE ? "sequence" : "direct", "per_step");
        sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
        const parity::Plan on_cpu = choices::searched_plan(model, options);
        std::mt19937 random(room);
        const passes::Problem problem(on_cpu->target, 3, random);
        options.device = SFIT_DEVICE_CUDA;
        choices::Choice choice =
            choices::random_choice(choices::space_of(model.get(), options), random);
        choice.room = room;
        const parity::Plan plan = choices::plan_with(model.get(), options, choice);
        EXPECT_TRUE(choices::same_updates(passes::weights_of(model), passes::run(on_cpu, problem),
                                          passes::run(plan, problem)));
    }
}

TEST(PassesOnCardWithSharedWeights, SumTheirUsesWithAnyRoom) {
    const parity::Model model = tied::model();
    const parity::Weights start = passes::weights_of(model);
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    std::mt19937 random(model->layer_count);
    const passes::Problem problem(choices::searched_plan(model, options)->target, 3, random);
    const parity::Weights expected = tied::expected(start, problem);
    options.device = SFIT_DEVICE_CUDA;
    for (const sfit_room room : {SFIT_ROOM_NONE, SFIT_ROOM_AMPLE}) {
        choices::Choice choice =
            choices::random_choice(choices::space_of(model.get(), options), random);
        choice.room = room;
        const parity::Plan plan = choices::plan_with(model.get(), options, choice);
        EXPECT_TRUE(choices::same_updates(start, expected, passes::run(plan, problem)));
    }
}

// No neuron, so that 16 bits flip no spike. The gradients are too small for fp16 unless scaled.
TEST(PassesInFp16, ScaleTheCallersGradientAndTakeTheScaleOutAgain) {
    const parity::Model model = parity::parse(R"({"timesteps": 2, "input": {"shape": [8]},
        "layers": [{"type": "linear", "out_features": 8}, {"type": "li_box"}],
        "optimizer": {"type": "sgd", "lr": 1e8}})");
    sfit_plan_options options = passes::options_for(SFIT_STEP_SPLIT);
    options.input_gradient = true;
    const parity::Plan on_cpu = choices::searched_plan(model, options);
    std::mt19937 random(model->layer_count);
    passes::Problem problem(on_cpu->target, 3, random);
    for (float &gradient : problem.output_gradients[0]) {
        gradient *= 1e-6F;
    }
    options.device = SFIT_DEVICE_CUDA;
    options.precision = SFIT_PRECISION_FP16;
    const parity::Weights found = passes::run(choices::searched_plan(model, options), problem);
    for (const auto &[name, values] : passes::run(on_cpu, problem)) {
        const auto by_size = [](float a, float b) { return std::abs(a) < std::abs(b); };
        const float largest = std::abs(*std::max_element(values.begin(), values.end(), by_size));
        EXPECT_THAT(found.at(name), testing::Pointwise(testing::FloatNear(largest / 200), values))
            << name;
    }
}

} // namespace
} // namespace emulator
