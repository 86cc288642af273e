// The CUDA back end's runtime on the emulator: cards, libraries, streams, and the mutations that
// show that these tests can fail.
#include "device/cuda/api.h"
#include "tests/cuda/emulated_gpu.h"

#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <utility>

namespace emulator {
namespace {

using testing::Contains;
using testing::ElementsAre;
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
        {[](Card &c) { c.major = 5; }, "5.2 is the least"},
        {[](Card &c) { c.major = 6, c.runtime = 13000; }, "rebuild with tools/build --cuda 12"},
        {[](Card &c) { c.minor = 6, c.cudnn_version = 92301; }, "install another release"},
        {[](Card &c) {
             c = {"V100", 7, 0}, c.runtime = 12090, c.cudnn_version = 91100;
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

TEST(Cards, BeforeAmpereHaveFp16AndNeitherBf16NorTf32) {
    for (const Card &card : {Card{"Tesla M60", 5, 2}, Card{"V100", 7, 0}}) {
        reset();
        settings().card = card;
        settings().card.runtime = 12090;
        const Gpu gpu(config_for(SFIT_PRECISION_BF16));
        EXPECT_EQ(gpu.opened, SFIT_UNSUPPORTED);
        EXPECT_THAT(gpu.error.message, HasSubstr("--precision fp16"));
        EXPECT_TRUE(trains(SFIT_PRECISION_FP16));
        EXPECT_TRUE(trains(SFIT_PRECISION_FP32, true));
        EXPECT_EQ(record().calls_off_tensor_cores > 0, card.major < 7);
    }
}

TEST(Cards, WithIdleTensorCoresSaySoAtTheStart) {
    const auto warnings = [](const Card &card, sfit_precision precision, bool tf32) {
        settings().card = card;
        settings().card.runtime = 12090;
        Warnings log(precision);
        log.config.allow_tf32 = tf32;
        EXPECT_EQ(Gpu(log.config).opened, SFIT_OK);
        return log.lines;
    };
    EXPECT_THAT(warnings({}, SFIT_PRECISION_FP32, false),
                ElementsAre(HasSubstr("--precision bf16 or --tf32")));
    EXPECT_THAT(warnings({"V100", 7, 0}, SFIT_PRECISION_FP32, true),
                ElementsAre(HasSubstr("--precision fp16")));
    EXPECT_THAT(warnings({}, SFIT_PRECISION_FP32, true), IsEmpty());
    EXPECT_THAT(warnings({}, SFIT_PRECISION_BF16, false), IsEmpty());
    EXPECT_THAT(warnings({"GTX 1080 Ti", 6, 1}, SFIT_PRECISION_FP32, false), IsEmpty());
}

// A replay may take another kernel than the forward pass did.
TEST(Switches, TheGeneralCellsGiveTheFastOnesSpikesAndStates) {
    const sfit_device_config config = config_for(SFIT_PRECISION_FP16);
    const op_cases::Outcome fast = op_cases::run(sfit_cuda_backend, config, "common");
    const Variable variable("SPIKEFIT_GPU_FAST_CELLS", "0");
    const op_cases::Outcome general = op_cases::run(sfit_cuda_backend, config, "common");
    ASSERT_THAT(general.failures, IsEmpty());
    EXPECT_EQ(general.hashes.at(SFIT_OP_CELL), fast.hashes.at(SFIT_OP_CELL));
    // Their sums round differently, which shows that the switch did something.
    EXPECT_NE(general.hashes.at(SFIT_OP_CELL_SUMS), fast.hashes.at(SFIT_OP_CELL_SUMS));
}

TEST(FastCells, SlowlyTakeSeveralQuadsInEachThread) {
    EXPECT_THAT(failures("wide", config_for(SFIT_PRECISION_FP16)), IsEmpty());
}

TEST(Switches, AWrongValueIsRefusedByName) {
    const std::pair<const char *, const char *> wrong[] = {
        {"SPIKEFIT_GPU_CUDNN", "off"},        {"SPIKEFIT_GPU_TENSOR_CORES", "2"},
        {"SPIKEFIT_GPU_NVML", "no"},          {"SPIKEFIT_GPU_FAST_CELLS", "00"},
        {"SPIKEFIT_GPU_REHEARSAL", "false"},  {"SPIKEFIT_GPU_TIMEOUT", "0"},
        {"SPIKEFIT_GPU_ALGORITHM", "gemm"},   {"SPIKEFIT_GPU_ALGORITHM", "12"},
        {"SPIKEFIT_GPU_ALGORITHM", "1,1,1,1"}};
    for (const auto &[name, value] : wrong) {
        const Variable variable(name, value);
        const Gpu gpu;
        EXPECT_EQ(gpu.opened, SFIT_INVALID) << name << "=" << value;
        EXPECT_THAT(gpu.error.message, HasSubstr(std::string(name) + " must be"));
    }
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
        const bool is_scan = kind == SFIT_OP_SCAN || kind == SFIT_OP_SCAN_BACKWARD;
        if ((kind < SFIT_OP_CONV || kind > SFIT_OP_CONV_WEIGHT_GRADIENT) && !is_scan) {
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

// Whether an arena is given after another program has taken 2 GiB during our start.
sfit_status allocate_beside_a_growing_neighbour() {
    Gpu gpu;
    settings().card.taken_bytes += 2048 * mib;
    return gpu.allocate(16 * mib, 1024 * mib);
}

TEST(Arena, IsNotChargedForOtherProgramsWhereNvmlTellsThemApart) {
    EXPECT_EQ(allocate_beside_a_growing_neighbour(), SFIT_OK);
    {
        const Variable off("SPIKEFIT_GPU_NVML", "0");
        EXPECT_EQ(allocate_beside_a_growing_neighbour(), SFIT_DOES_NOT_FIT);
    }
    settings().card.hides_processes = true;
    EXPECT_EQ(allocate_beside_a_growing_neighbour(), SFIT_DOES_NOT_FIT);
    reset();
    settings().card.missing_library = SFIT_CUDA_NVML;
    EXPECT_TRUE(trains());
}

TEST(Arena, IsHeldToTheBudgetWithTheKernelsThatConvolutionsLoad) {
    const auto create = [] {
        reset();
        settings().convolution_kernel_bytes = 700 * mib;
        const Trainer trainer(Trainer::plan(SFIT_PRECISION_FP32, 1100 * mib));
        return std::pair(trainer.created, std::string(trainer.error.message));
    };
    EXPECT_THAT(create(), testing::Pair(SFIT_DOES_NOT_FIT, HasSubstr("over the budget")));
    const Variable off("SPIKEFIT_GPU_REHEARSAL", "0");
    EXPECT_EQ(create().first, SFIT_OK);
}

// The status of a first step, before and during which the process takes more of the card.
sfit_status step_with_growth(const sfit_device_config &config, uint64_t before, uint64_t during) {
    Gpu gpu(config);
    EXPECT_EQ(gpu.allocate(16 * mib, 1024 * mib), SFIT_OK);
    record().library_bytes += before;
    EXPECT_EQ(runtime.begin(gpu.device, 0, nullptr, 0, nullptr), SFIT_OK);
    record().library_bytes += during;
    const sfit_status status = runtime.end(gpu.device, 0, nullptr, 0, nullptr);
    record().library_bytes = 0;
    return status;
}

TEST(Arena, WhatTheFirstStepsTakeBeyondTheBudgetIsWarnedOf) {
    Warnings log(SFIT_PRECISION_FP16);
    EXPECT_EQ(step_with_growth(log.config, 700 * mib, 100 * mib), SFIT_OK);
    EXPECT_THAT(log.lines, IsEmpty());
    for (const bool hidden : {false, true}) {
        settings().card.hides_processes = hidden;
        log.lines.clear();
        EXPECT_EQ(step_with_growth(log.config, 0, 700 * mib), SFIT_OK);
        EXPECT_THAT(log.lines, ElementsAre(HasSubstr("over the budget")));
    }
}

TEST(Arena, EachStageOfTheStartIsListed) {
    Trainer trainer(Trainer::plan());
    ASSERT_EQ(trainer.submit(0), SFIT_OK);
    std::vector<std::string> names;
    auto stage = SFIT_INIT(sfit_memory_stage_info);
    for (uint64_t before = 0; sfit_net_memory_stage(trainer.net, names.size(), &stage);) {
        EXPECT_GE(stage.bytes, std::exchange(before, stage.bytes)) << stage.name;
        names.emplace_back(stage.name);
    }
    EXPECT_THAT(names, ElementsAre("context", "first kernel", "cuBLAS", "cuDNN",
                                   "algorithms and NCCL", "arena", "rehearsal", "first steps"));
    auto measured = SFIT_INIT(sfit_net_info);
    sfit_net_describe(trainer.net, &measured);
    EXPECT_TRUE(stage.per_process);
    EXPECT_EQ(stage.bytes, measured.device_bytes);
}

// ---- Libraries ----

// cuDNN's limit is far too large to reach here, so it is lowered: on the card, then for the host.
TEST(Libraries, CallsAboveTheElementLimitAreSplit) {
    EXPECT_TRUE(trains());
    settings().element_limit = record().largest_tensor / 2;
    (void)trains(); // it may or may not fail as well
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

// Makes a net, trains a step and reads it, with one call failing. No weights if that was an error.
std::vector<float> live_with_failure(const parity::Plan &plan, int64_t call) {
    Settings fresh;
    fresh.failing_call = call;
    reset(fresh);
    Trainer trainer(plan);
    std::vector<float> weights;
    sfit_status status = trainer.created;
    status = status == SFIT_OK ? trainer.submit(0) : status;
    status = status == SFIT_OK ? trainer.collect() : status;
    status = status == SFIT_OK ? trainer.read(weights) : status;
    EXPECT_EQ(record().open_ranges, 0);
    // Only cuDNN's convolutions and NVML can be done without.
    const std::string failed = record().failed_call;
    const bool optional = failed.rfind("cudnn", 0) == 0 || failed == "cudaDeviceGetPCIBusId";
    if (status == SFIT_OK) {
        EXPECT_TRUE(failed.empty() || optional) << failed;
        return weights;
    }
    EXPECT_EQ(status, SFIT_DEVICE) << "call " << call << ", " << failed;
    EXPECT_THAT(trainer.error.message, HasSubstr("failed"));
    return {};
}

TEST(Net, SurvivesAFailureAtEachCallOrMakesItAnErrorAndLeaksNothing) {
    const parity::Plan plan = Trainer::plan();
    const std::vector<float> expected = live_with_failure(plan, -1);
    const int64_t calls = record().calls; // those of sfit_net_destroy too
    EXPECT_GT(calls, 100);
    for (int64_t call = 0; call < calls; call++) {
        const std::vector<float> weights = live_with_failure(plan, call);
        if (!weights.empty()) {
            EXPECT_THAT(weights, testing::Pointwise(testing::FloatNear(1e-5F), expected)) << call;
        }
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

void remove_each_barrier_of(const std::string &group, const sfit_device_config &config = fp32) {
    ASSERT_THAT(failures(group, config), IsEmpty());
    const std::set<std::string> barriers = record().barriers;
    EXPECT_THAT(barriers, Not(IsEmpty()));
    for (const std::string &barrier : barriers) {
        // The totals' barriers are the norm's to show: a cell does not need them all.
        if (group == "norm" || barrier.rfind("totals.cuh", 0) != 0) {
            settings().removed_barrier = barrier;
            EXPECT_THAT(failures(group, config), Not(IsEmpty()))
                << "without the barrier at " << barrier;
        }
    }
}

TEST(Mutation, EachBarrierRemovedFromTheSumsGivesAWrongAnswer) {
    remove_each_barrier_of("norm");
}

TEST(Mutation, SlowlySoDoesEachRemovedFromTheCell) {
    remove_each_barrier_of("cell");
}

TEST(Mutation, SlowlySoDoesEachRemovedFromTheFastCell) {
    remove_each_barrier_of("common", config_for(SFIT_PRECISION_FP16));
}

TEST(Mutation, AShortWorkspaceIsCaught) {
    settings().workspace_shortfall = 1;
    (void)trains(); // it may or may not fail as well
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
