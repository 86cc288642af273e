// The CUDA back end's runtime on the emulator: cards, libraries, streams, and the mutations that
// show that these tests can fail.
#include "device/cuda/api.h"
#include "tests/cuda/emulated_gpu.h"

#include <gmock/gmock.h>

#include <array>
#include <cstdlib>

namespace emulator {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// ---- Cards ----

TEST(Cards, AGoodOneIsDescribed) {
    settings().card.count = 4;
    settings().card.taken_bytes = 10240 * mib;
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_cuda_backend.describe(&info);
    EXPECT_TRUE(info.built && info.present && info.usable);
    EXPECT_EQ(info.count, 4);
    EXPECT_STREQ(info.name, settings().card.name);
    EXPECT_THAT(info.details, HasSubstr("compute capability 8.0"));
    EXPECT_EQ(info.total_bytes, 40960 * mib);
    EXPECT_NEAR(info.available_bytes, 30720 * mib, 512 * mib);
}

TEST(Cards, EachLackIsNamedWithItsRemedy) {
    const std::pair<void (*)(Card &), const char *> lacks[] = {
        {[](Card &c) { c.driver = 0; }, "no NVIDIA driver"},
        {[](Card &c) { c.driver = CUDART_VERSION - 1000; }, "update the driver"},
        {[](Card &c) { c.count = 0; }, "CUDA_VISIBLE_DEVICES"},
        {[](Card &c) { c.major = 6; }, "too old"},
        {[](Card &c) {
             c = {"V100", 7, 0}, c.cudnn_version = 91100;
         },
         "tools/build --cuda 12"},
        {[](Card &c) { c.missing_library = SFIT_CUDA_CUBLAS; }, "library 1 is missing"},
        {[](Card &c) { c.missing_library = SFIT_CUDA_CUDNN; }, "library 2 is missing"},
    };
    for (const auto &[spoil, words] : lacks) {
        reset();
        spoil(settings().card);
        sfit_device_info info = SFIT_INIT(sfit_device_info);
        sfit_cuda_backend.describe(&info);
        EXPECT_FALSE(info.usable) << words;
        EXPECT_THAT(info.problem, HasSubstr(words));
        const Gpu gpu;
        EXPECT_EQ(gpu.opened, SFIT_UNSUPPORTED);
        EXPECT_THAT(gpu.error.message, HasSubstr(words));
    }
}

// A V100 where this build's CUDA has one, and otherwise the oldest card that it does.
TEST(Cards, BeforeAmpereHaveFp16AndNeitherBf16NorTf32) {
    settings().card = CUDART_VERSION < 13000 ? Card{"V100", 7, 0} : Card{"T4", 7, 5};
    const Gpu gpu(config_for(SFIT_PRECISION_BF16));
    EXPECT_EQ(gpu.opened, SFIT_UNSUPPORTED);
    EXPECT_THAT(gpu.error.message, HasSubstr("--precision fp16"));
    EXPECT_TRUE(trains(SFIT_PRECISION_FP16));
    EXPECT_TRUE(trains(SFIT_PRECISION_FP32, true));
}

TEST(Cards, AHungOneIsAnErrorAndNotAHang) {
    settings().polls_until_ready = 0;
    setenv("SPIKEFIT_GPU_TIMEOUT", "0.01", 1);
    Gpu gpu;
    unsetenv("SPIKEFIT_GPU_TIMEOUT");
    ASSERT_EQ(gpu.allocate(256), SFIT_OK);
    settings().polls_until_ready = INT64_MAX;
    gpu.copy(0, 1);
    EXPECT_EQ(runtime.wait(gpu.device, &gpu.error), SFIT_DEVICE);
    EXPECT_THAT(gpu.error.message, HasSubstr("has not finished"));
    settings().polls_until_ready = 0;
    EXPECT_EQ(runtime.wait(gpu.device, &gpu.error), SFIT_OK);
}

TEST(Cards, HaveAKernelForEveryOpThatNoLibraryDoes) {
    Gpu gpu;
    for (int kind = 0; kind < SFIT_OP_KINDS; kind++) {
        sfit_op op{};
        op.kind = static_cast<sfit_op_kind>(kind);
        if (kind < SFIT_OP_CONV || kind > SFIT_OP_CONV_WEIGHT_GRADIENT) {
            EXPECT_EQ(runtime.prepare(gpu.device, &op, &gpu.error), SFIT_OK) << gpu.error.message;
        }
    }
}

// ---- The arena ----

TEST(Arena, IsHeldToTheBudgetWithAllThatCudaTakes) {
    const uint64_t overhead = context_bytes + 2 * handle_bytes + 3 * module_bytes;
    {
        Gpu gpu;
        EXPECT_EQ(gpu.allocate(16 * mib, 16 * mib + overhead - 1), SFIT_DOES_NOT_FIT);
        EXPECT_THAT(gpu.error.message, HasSubstr("over the budget"));
        EXPECT_EQ(record().device_allocations, 0);
    }
    Gpu gpu;
    EXPECT_EQ(gpu.allocate(16 * mib, 1024 * mib), SFIT_OK);
    EXPECT_EQ(runtime.used_bytes(gpu.device), 16 * mib + overhead - 2 * module_bytes);
}

TEST(Arena, LeavesRoomOnTheCardForModulesThatLoadLater) {
    Gpu gpu;
    const uint64_t in_use = context_bytes + 2 * handle_bytes + module_bytes;
    settings().card.taken_bytes = settings().card.bytes - in_use - 16 * mib - module_bytes;
    EXPECT_EQ(gpu.allocate(16 * mib), SFIT_DOES_NOT_FIT);
    EXPECT_THAT(gpu.error.message, HasSubstr("whatever else is using the card"));
    EXPECT_EQ(record().device_allocations, 0);
}

// ---- Libraries ----

// cuDNN's limit is far too large to reach here, so it is lowered: on the card, then for the host.
TEST(Libraries, CallsAboveTheElementLimitAreSplit) {
    EXPECT_TRUE(trains());
    settings().element_limit = record().largest_tensor / 2;
    EXPECT_THROW(trains(), std::runtime_error);
    EXPECT_THAT(violations(), Contains(HasSubstr("element limit")));
    settings().call_elements = settings().element_limit;
    EXPECT_TRUE(trains());
}

TEST(Libraries, SlowlyPassTheOpCasesInSlabsOfAnySize) {
    for (const int64_t bytes : {1, 20000}) {
        settings().slab_bytes = bytes;
        for (const auto precision : {SFIT_PRECISION_FP32, SFIT_PRECISION_FP16}) {
            EXPECT_THAT(failures("linear", config_for(precision)), IsEmpty());
            EXPECT_THAT(failures("conv", config_for(precision)), IsEmpty());
        }
    }
}

TEST(Libraries, ABatchIsSplitUntilAnAlgorithmFitsTheWorkspace) {
    settings().workspace_per_frame = 3 * mib / 2;
    EXPECT_TRUE(trains());
    settings().workspace_per_frame = 1024 * mib;
    const Trainer trainer(Trainer::plan());
    EXPECT_EQ(trainer.created, SFIT_UNSUPPORTED);
    EXPECT_THAT(trainer.error.message, HasSubstr("no deterministic algorithm"));
}

TEST(Libraries, UseTf32OnRequest) {
    settings().tf32_expected = true;
    EXPECT_FALSE(trains(SFIT_PRECISION_FP32, true)) << "TF32 cannot meet fp32's tolerance";
    EXPECT_GT(record().tf32_calls, 0);
}

// ---- Streams ----

// Whether steps that overlap as far as they may all get their own input.
bool pipelines() {
    Gpu gpu;
    EXPECT_EQ(gpu.allocate(256), SFIT_OK);
    std::array<float, 6> results{};
    const int64_t waits = record().host_waits;
    gpu.submit(0, 0, results.data());
    for (int step = 1; step < 6; step++) {
        gpu.submit(step % 2, static_cast<float>(step), &results[step]);
        EXPECT_TRUE(step > 1 || record().host_waits == waits);
        EXPECT_EQ(runtime.finish(gpu.device, (step - 1) % 2, &gpu.error), SFIT_OK);
    }
    EXPECT_EQ(runtime.finish(gpu.device, 1, &gpu.error), SFIT_OK);

    // An upload must not overtake work from outside any step either.
    float kept = 0;
    float last = 0;
    gpu.copy(0, 3);
    gpu.submit(0, 6, &last);
    EXPECT_EQ(runtime.finish(gpu.device, 0, &gpu.error), SFIT_OK);
    EXPECT_EQ(runtime.read(gpu.device, {&kept, gpu.arena + 3, sizeof kept}, &gpu.error), SFIT_OK);
    return results == std::array<float, 6>{0, 1, 2, 3, 4, 5} && kept == 4 && last == 6;
}

int seeds_that_pipeline(int stream_that_never_waits) {
    int count = 0;
    for (uint64_t seed = 0; seed < 32; seed++) {
        Settings fresh;
        fresh.seed = seed;
        fresh.stream_that_never_waits = stream_that_never_waits;
        reset(fresh);
        count += pipelines() ? 1 : 0;
    }
    return count;
}

TEST(Steps, OverlapInEveryOrderThatTheStreamsAllow) {
    EXPECT_EQ(seeds_that_pipeline(-1), 32);
}

// ---- Whole nets ----

TEST(Net, HasOneAllocationAndNeverWaitsInsideAStep) {
    const parity::Plan plan = Trainer::plan(SFIT_PRECISION_FP16);
    sfit_plan_info planned = SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(plan.get(), &planned);
    Trainer trainer(plan);
    ASSERT_EQ(trainer.created, SFIT_OK) << trainer.error.message;
    const Record created = record();
    EXPECT_EQ(created.allocated_bytes, planned.arena_bytes);
    EXPECT_EQ(created.handles_before_allocation, 2);

    for (int step = 0; step < 4; step++) {
        const int64_t waits = record().host_waits;
        ASSERT_EQ(trainer.submit(step), SFIT_OK);
        EXPECT_EQ(record().host_waits, waits);
        ASSERT_TRUE(step == 0 || trainer.collect() == SFIT_OK);
    }
    EXPECT_EQ(record().device_allocations, 1);
    EXPECT_EQ(record().pinned_allocations, created.pinned_allocations);
    EXPECT_EQ(record().live_objects, created.live_objects + record().graphs);
    EXPECT_GT(record().ranges, created.ranges);
    EXPECT_EQ(record().open_ranges, 0);

    sfit_net_info measured = SFIT_INIT(sfit_net_info);
    sfit_net_describe(trainer.net, &measured);
    EXPECT_GT(measured.device_bytes, planned.arena_bytes + context_bytes);
    EXPECT_LE(measured.device_bytes, planned.peak_bytes);
} // with a step still in flight

TEST(Net, IsRefusedByAFullCardBeforeAnythingIsAllocated) {
    settings().card.taken_bytes = settings().card.bytes - context_bytes - 3 * handle_bytes;
    const Trainer trainer(Trainer::plan());
    EXPECT_EQ(trainer.created, SFIT_DOES_NOT_FIT);
    EXPECT_THAT(trainer.error.message, HasSubstr("free"));
    EXPECT_EQ(record().device_allocations, 0);
}

// Makes a net, trains a step and reads it, with one call failing.
void live_with_failure(const parity::Plan &plan, int64_t call) {
    Settings fresh;
    fresh.failing_call = call;
    reset(fresh);
    Trainer trainer(plan);
    std::vector<float> weights;
    sfit_status status = trainer.created;
    status = status == SFIT_OK ? trainer.submit(0) : status;
    status = status == SFIT_OK ? trainer.collect() : status;
    status = status == SFIT_OK ? trainer.read(weights) : status;
    if (record().failed_call.empty()) {
        EXPECT_EQ(status, SFIT_OK) << trainer.error.message;
    } else {
        EXPECT_EQ(status, SFIT_DEVICE) << "call " << call << ", " << record().failed_call;
        EXPECT_THAT(trainer.error.message, HasSubstr("failed"));
    }
    EXPECT_EQ(record().open_ranges, 0);
}

TEST(Net, TurnsAFailureAtEachCallIntoAnErrorAndLeaksNothing) {
    const parity::Plan plan = Trainer::plan();
    live_with_failure(plan, -1);
    const int64_t calls = record().calls; // those of sfit_net_destroy too
    EXPECT_GT(calls, 100);
    for (int64_t call = 0; call < calls; call++) {
        live_with_failure(plan, call);
        EXPECT_EQ(record().live_objects, 0) << "call " << call << ", " << record().failed_call;
    }
}

// ---- Mutations ----

TEST(Mutation, EachRemovedEventWaitGivesAWrongAnswer) {
    ASSERT_TRUE(pipelines());
    const std::set<int> streams = record().waiting_streams;
    EXPECT_EQ(streams.size(), 2U);
    for (const int stream : streams) {
        EXPECT_LT(seeds_that_pipeline(stream), 32) << "stream " << stream;
    }
}

void remove_each_barrier_of(const std::string &group) {
    ASSERT_THAT(failures(group), IsEmpty());
    const std::set<std::string> barriers = record().barriers;
    EXPECT_THAT(barriers, Not(IsEmpty()));
    for (const std::string &barrier : barriers) {
        // The totals' barriers are the norm's to show: a cell does not need them all.
        if (group == "norm" || barrier.rfind("totals.cuh", 0) != 0) {
            settings().removed_barrier = barrier;
            EXPECT_THAT(failures(group), Not(IsEmpty())) << "without the barrier at " << barrier;
        }
    }
}

TEST(Mutation, EachBarrierRemovedFromTheSumsGivesAWrongAnswer) {
    remove_each_barrier_of("norm");
}

TEST(Mutation, SlowlySoDoesEachRemovedFromTheCell) {
    remove_each_barrier_of("cell");
}

TEST(Mutation, AShortWorkspaceIsCaught) {
    settings().workspace_shortfall = 1;
    EXPECT_THROW(trains(), std::runtime_error);
    EXPECT_THAT(violations(), Contains(HasSubstr("workspace is too small")));

    // The plan's scratch ends 256 bytes before the back end thinks that it does.
    sfit_runtime shifted = runtime;
    shifted.launch = [](void *device, const sfit_op *op, const char *label, sfit_error *error) {
        sfit_op moved = *op;
        moved.scratch.data =
            op->scratch_bytes ? static_cast<char *>(op->scratch.data) + 256 : nullptr;
        return runtime.launch(device, &moved, label, error);
    };
    sfit_backend backend = sfit_cuda_backend;
    backend.runtime = &shifted;
    EXPECT_THAT(failures("linear", fp32, backend), Contains(HasSubstr("in a guard")));
    violations(); // the largest case's may also run off the arena
}

} // namespace
} // namespace emulator
