// The tests of several GPUs that need the emulator's controls.
#include "tests/cuda/card/nccl.h"
#include "tests/cuda/card/stand_ins.h"
#include "tests/cuda/channel.h"
#include "tests/cuda/referee.h"

extern "C" {
#include "device/cuda/queue.h"
}

#include <unistd.h>

#include <chrono>
#include <filesystem>

namespace emulator {
namespace {

using testing::HasSubstr;

constexpr int exchange_stream = 2; // after those of the ops and the uploads

class RanksReferee : public Referee {
    void adjust(Settings &fresh) override {
        fresh.card.count = ranks::size();
        fresh.seed += ranks::rank();
        nccl_faults() = {};
    }
};

const bool refereed =
    (testing::UnitTest::GetInstance()->listeners().Append(new RanksReferee), true);

bool is_last() {
    return ranks::rank() == ranks::size() - 1;
}

bool on_any_rank(bool holds) {
    EXPECT_EQ(sfit_world_merge(ranks::world(), &holds, sizeof holds, "a verdict", nullptr),
              SFIT_OK);
    return holds;
}

sfit_device_info described() {
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_world_describe_device(ranks::world(), SFIT_DEVICE_CUDA, &info);
    return info;
}

testing::AssertionResult train(int stage) {
    static const parity::Case c = parity::load("mini_fashion");
    try {
        const parity::Plan plan = parity::plan(c, on_every_gpu(c.options(), stage));
        return parity::check_training(c, plan.get(), {}, ranks::world());
    } catch (const std::runtime_error &error) {
        return testing::AssertionFailure() << error.what();
    }
}

// What a failure leaves on the card stays there until the process ends.
void forgive_leaks() {
    record().live_objects = 0;
}

TEST(Together, EachRankTouchesItsOwnGpuAlone) {
    EXPECT_THAT(described().details, HasSubstr("loaded NCCL 2."));
    EXPECT_TRUE(train(3));
    EXPECT_THAT(record().gpus, testing::ElementsAre(ranks::rank()));
}

// As a program would make one: here with each rank on the GPU of its opposite number.
ncclComm_t own_communicator(sfit_cuda_api &api) {
    EXPECT_EQ(sfit_cuda_load(&api, SFIT_CUDA_RUNTIME, nullptr), SFIT_OK);
    EXPECT_EQ(sfit_cuda_load(&api, SFIT_CUDA_NCCL, nullptr), SFIT_OK);
    api.cudaSetDevice(ranks::size() - 1 - ranks::rank());
    ncclUniqueId id{};
    if (ranks::rank() == 0) {
        api.ncclGetUniqueId(&id);
    }
    EXPECT_EQ(sfit_world_merge(ranks::world(), &id, sizeof id, "the id", nullptr), SFIT_OK);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made = nullptr;
    api.ncclCommInitRankConfig(&made, ranks::size(), id, ranks::rank(), &config);
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;) {
        api.ncclCommGetAsyncError(made, &state);
    }
    return made;
}

TEST(Together, TheCallersCommunicatorIsCheckedUsedAndLeftOpen) {
    sfit_cuda_api api{};
    auto options = SFIT_INIT(sfit_net_options);
    options.world = ranks::world();
    options.nccl_communicator = own_communicator(api);
    const parity::Case c = parity::load("mini_fashion");
    const parity::Plan plan = parity::plan(c, on_every_gpu(c.options(), 3));
    const parity::Weights weights =
        choices::read_weights(choices::make_net(plan.get(), options).get());
    EXPECT_THAT(record().gpus, testing::ElementsAre(ranks::size() - 1 - ranks::rank()));

    api.cudaSetDevice((current_gpu() + 1) % ranks::size());
    sfit_net *net = nullptr;
    sfit_error error{};
    EXPECT_EQ(sfit_net_create(plan.get(), &options, &net, &error), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("the NCCL communicator is rank 0 of"));
    EXPECT_EQ(api.ncclCommAbort(static_cast<ncclComm_t>(options.nccl_communicator)), ncclSuccess);
    EXPECT_EQ(weights,
              choices::read_weights(choices::make_net(plan.get(), 0, ranks::world()).get()));
}

TEST(Together, NoGraphHidesTheOpsFromTheWatch) {
    Channel gpu;
    for (int step = 0; step < 3; step++) {
        ASSERT_TRUE(gpu.ok(gpu.runtime.begin(gpu.device, 0, nullptr, 0, &gpu.error)));
        for (int op = 0; op < 16; op++) {
            ASSERT_TRUE(gpu.copy(gpu.area(0), gpu.area(1)));
        }
        ASSERT_TRUE(gpu.ok(gpu.runtime.end(gpu.device, 0, nullptr, 0, &gpu.error)) && gpu.wait());
    }
    EXPECT_EQ(record().graph_launches, 0);
}

TEST(Together, TooFewGpusAreRefusedWithBothNumbers) {
    settings().card.count = ranks::size() - 1;
    const auto refusal =
        HasSubstr(std::to_string(ranks::size()) + " ranks on this machine need a GPU each, but " +
                  std::to_string(ranks::size() - 1));
    EXPECT_THAT(described().problem, refusal);
    EXPECT_THAT(train(0).message(), refusal);
    EXPECT_THAT(record().gpus, testing::IsEmpty());
}

TEST(Together, ARankWithoutNcclIsNamed) {
    if (is_last()) {
        settings().card.missing_library = SFIT_CUDA_NCCL;
        EXPECT_TRUE(described().usable);
        EXPECT_THAT(described().details, HasSubstr("one GPU only: library 3 is missing"));
    }
    EXPECT_THAT(train(0).message(),
                HasSubstr("rank " + std::to_string(ranks::size() - 1) + ": library 3 is missing"));
}

TEST(Together, NcclTakesItsMemoryFirstAndAWaitCostsTheHostNothing) {
    Channel gpu;
    ASSERT_EQ(gpu.status, SFIT_OK) << gpu.error.message;
    EXPECT_GT(gpu.runtime.used_bytes(gpu.device), context_bytes + 3 * connection_bytes);
    ASSERT_TRUE(gpu.copy(gpu.area(0), gpu.area(1)) && gpu.sum() && gpu.wait());
    settings().polls_until_ready = INT64_MAX; // so that a wait by the host would never end
    EXPECT_TRUE(gpu.sum() && gpu.copy(gpu.area(1), gpu.area(0))) << gpu.error.message;
    settings().polls_until_ready = 1;
}

TEST(Together, TheLargestExchangeTakesNoMemoryThatWasNotCounted) {
    const int64_t count = (small_message_bytes / sizeof(float) / ranks::size() + 1) * ranks::size();
    Channel gpu(ranks::rank(), count * sizeof(float));
    ASSERT_EQ(gpu.status, SFIT_OK) << gpu.error.message;
    const uint64_t counted = gpu.runtime.used_bytes(gpu.device);
    ASSERT_TRUE(gpu.exchange({SFIT_ALL_REDUCE, 0, gpu.area(0), nullptr, count, false, ""}));
    ASSERT_TRUE(gpu.wait());
    EXPECT_EQ(gpu.runtime.used_bytes(gpu.device), counted);
}

TEST(Together, ARemovedEventWaitIsCaughtInEitherDirection) {
    for (int Settings::*const mutation :
         {&Settings::stream_that_never_waits, &Settings::stream_never_waited_for}) {
        Settings mutated = settings();
        mutated.stream_that_never_waits = -1;
        mutated.*mutation = exchange_stream;
        reset(mutated);
        EXPECT_TRUE(on_any_rank(!train(3)));
        violations();
    }
}

TEST(Alone, AnErrorIsFinalAndClosingOutlastsAnAbortThatHangs) {
    {
        Channel gpu;
        ASSERT_EQ(gpu.status, SFIT_OK) << gpu.error.message;
        sfit_cuda_queue_of(gpu.device)->timeout_seconds = 0.5;
        nccl_faults().reports_error = nccl_faults().aborting_hangs = true;
        EXPECT_FALSE(gpu.sum() && gpu.wait());
        EXPECT_FALSE(gpu.sum());
        EXPECT_EQ(gpu.status, SFIT_DEVICE);
        EXPECT_THAT(gpu.error.message, HasSubstr("NCCL: an emulated network error"));
    }
    forgive_leaks();
}

TEST(Alone, AShardThatOverlapsOutOfPlaceIsRefusedByUsAndByTheStandIn) {
    Channel gpu;
    EXPECT_FALSE(gpu.exchange({SFIT_ALL_GATHER, 0, gpu.area(0), gpu.area(0) + 4, 8, false, ""}));
    EXPECT_THAT(gpu.error.message, HasSubstr("overlaps"));

    const sfit_cuda_queue &queue = *sfit_cuda_queue_of(gpu.device);
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t own = nullptr;
    ncclResult_t state = ncclSuccess;
    const auto gather = [&] {
        return queue.api->ncclAllGather(gpu.area(0) + 4, gpu.area(0), 8, ncclFloat32, own,
                                        queue.compute);
    };
    queue.api->ncclGetUniqueId(&id);
    queue.api->ncclCommInitRankConfig(&own, 1, id, 0, &config);
    EXPECT_EQ(gather(), ncclInvalidArgument);
    queue.api->ncclCommGetAsyncError(own, &state);
    EXPECT_EQ(gather(), ncclInvalidArgument);
    queue.api->ncclCommAbort(own);
    EXPECT_THAT(violations(),
                testing::ElementsAre(HasSubstr("in progress"), HasSubstr("not in place")));
}

// ---- Each of these is a job of its own on three ranks, because a fault ends it. ----

void hold_gpu(Channel &gpu, const std::function<bool()> &released) {
    const auto stream =
        machine().find<Stream>(Kind::stream, sfit_cuda_queue_of(gpu.device)->compute);
    Streams::push_gate(*stream, released);
}

void sum_and_wait(Channel &gpu) {
    EXPECT_TRUE(gpu.status == SFIT_OK && gpu.sum() && gpu.wait()) << gpu.error.message;
}

TEST(Job, SharedGpu) {
    Channel gpu(is_last() ? 0 : ranks::rank());
    sum_and_wait(gpu);
}

TEST(Job, NetworkError) {
    Channel gpu;
    nccl_faults().reports_error = is_last();
    sum_and_wait(gpu);
}

TEST(Job, OtherCount) {
    Channel gpu;
    gpu.exchange({SFIT_ALL_REDUCE, 0, gpu.area(0), nullptr, is_last() ? 8 : 16, false, ""});
    EXPECT_TRUE(gpu.wait());
}

TEST(Job, AbsentPeer) {
    Channel gpu;
    while (is_last()) {
        pause();
    }
    sum_and_wait(gpu);
}

TEST(Job, StalledGpu) {
    Channel gpu;
    hold_gpu(gpu, [] { return !is_last(); });
    sum_and_wait(gpu);
}

TEST(Job, CutLink) {
    Channel gpu;
    nccl_faults().link_is_cut = true;
    sum_and_wait(gpu);
}

// The others wait inside the collective for longer than the time-out.
TEST(Job, SlowGpu) {
    Channel gpu;
    const auto start = std::chrono::steady_clock::now();
    for (int op = 0; op < 500 && is_last(); op++) {
        const auto end = start + op * std::chrono::milliseconds(10);
        hold_gpu(gpu, [end] { return std::chrono::steady_clock::now() > end; });
        ASSERT_TRUE(gpu.copy(gpu.area(1), gpu.area(2))) << gpu.error.message;
    }
    sum_and_wait(gpu);
}

struct Ending {
    const char *job;
    std::vector<const char *> words; // of the failure; none for success
};

class Faults : public testing::TestWithParam<Ending> {};

TEST_P(Faults, EndTheJobWithTheirCause) {
    setenv("PROGRAM", std::filesystem::read_symlink("/proc/self/exe").c_str(), 1);
    setenv("JOB", GetParam().job, 1);
    // NOLINTNEXTLINE(cert-env33-c): the command is fixed.
    FILE *job = popen(
        R"("$PROGRAM" --ranks 3 --timeout 4 --gtest_color=no "--gtest_filter=Job.$JOB" 2>&1)", "r");
    ASSERT_NE(job, nullptr);
    std::string output;
    for (int letter = std::fgetc(job); letter != EOF; letter = std::fgetc(job)) {
        output += static_cast<char>(letter);
    }
    EXPECT_EQ(pclose(job) == 0, GetParam().words.empty()) << output;
    EXPECT_THAT(output, HasSubstr(GetParam().words.empty() ? "PASSED  ] 1 test" : "rank "));
    for (const char *word : GetParam().words) {
        EXPECT_THAT(output, HasSubstr(word));
    }
}

const Ending endings[] = {
    {"SharedGpu", {"two ranks have one GPU", "starting NCCL"}},
    {"NetworkError",
     {"rank 2 (", "failed: NCCL: an emulated network error", "all-reduce of the probe"}},
    {"OtherCount", {"an emulated misuse", "all-reduce of the probe"}},
};

// Each of these takes a whole time-out.
const Ending late_endings[] = {
    {"AbsentPeer", {"rank 2 (", "hangs", "waiting in: all-reduce of the probe"}},
    {"StalledGpu", {"rank 2 (", "GPU 2 has finished nothing", "all-reduce of the probe"}},
    {"CutLink", {"every rank has waited", "waiting in: all-reduce of the probe"}},
    {"SlowGpu", {}},
};

const auto job_name = [](const auto &test) { return test.param.job; };
INSTANTIATE_TEST_SUITE_P(Alone, Faults, testing::ValuesIn(endings), job_name);
INSTANTIATE_TEST_SUITE_P(AloneSlowly, Faults, testing::ValuesIn(late_endings), job_name);

} // namespace
} // namespace emulator
