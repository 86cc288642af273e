// Threads under OpenMP's variables, inside a caller's region, and on machines of other shapes.
#include "tests/machine/fixture.h"

#include <omp.h>
#include <spikefit.h>

extern "C" {
#include "device/cpu/host.h"
}

namespace machine {
namespace {

using Threads = Machine;

TEST_F(Threads, WeightsDoNotDependOnHowManyOpenMpGrants) {
    const auto weights = [](const string &variables) {
        succeed(training(variables, "--threads 3 --budget 1GiB"));
        return read_file("run/model.safetensors");
    };
    const string undisturbed = weights("");
    for (const char *variables : {"OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=2", "OMP_DYNAMIC=true",
                                  "OMP_MAX_ACTIVE_LEVELS=0", "OMP_PROC_BIND=master"}) {
        EXPECT_TRUE(weights(variables) == undisturbed) << variables;
    }
}

// The grouped filters after two steps, of which `wrap` runs the second.
template <typename Wrap>
std::vector<float> filters_after(const Wrap &wrap) {
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.threads = 2;
    sfit_model *model = nullptr;
    sfit_plan *plan = nullptr;
    sfit_net *net = nullptr;
    const std::vector<float> inputs = noise(8 * 3 * 8 * 8);
    const std::vector<int32_t> labels = {0, 1, 1, 0, 1, 0, 0, 1};
    sfit_batch batch = SFIT_INIT(sfit_batch);
    batch.samples = 8;
    batch.inputs = inputs.data();
    batch.labels = labels.data();
    sfit_result result = SFIT_INIT(sfit_result);
    std::vector<float> filters(32 * 9);
    if (sfit_model_load("net.json", nullptr, &model, nullptr) == SFIT_OK &&
        sfit_plan_create(model, &options, &plan, nullptr) == SFIT_OK &&
        sfit_net_create(plan, nullptr, &net, nullptr) == SFIT_OK) {
        const auto step = [&] {
            EXPECT_EQ(sfit_net_train(net, &batch, &result, nullptr), SFIT_OK);
        };
        step();
        wrap(step);
        EXPECT_EQ(sfit_net_read(net, "1.weight", filters.data(), filters.size(), nullptr), SFIT_OK);
    }
    EXPECT_NE(net, nullptr);
    sfit_net_destroy(net);
    sfit_plan_destroy(plan);
    sfit_model_destroy(model);
    return filters;
}

TEST_F(Threads, AStepInsideTheCallersParallelRegionGivesTheSameBits) {
    const std::vector<float> inside = filters_after([](const auto &step) {
#pragma omp parallel num_threads(2)
        if (omp_get_thread_num() == omp_get_num_threads() - 1) {
            step();
        }
    });
    EXPECT_EQ(inside, filters_after([](const auto &step) { step(); }));
}

TEST_F(Threads, TheDefaultFollowsOpenMpsVariables) {
    const string unset = "-u OMP_NUM_THREADS ";
    const double cores = memplan(unset)["threads"].number();
    EXPECT_EQ(memplan(unset + "OMP_PROC_BIND=true")["threads"].number(), cores);
    EXPECT_EQ(memplan(unset + "OMP_PLACES=cores")["threads"].number(), cores);
    EXPECT_EQ(memplan("OMP_NUM_THREADS=nonsense")["threads"].number(), cores);
    EXPECT_EQ(memplan("OMP_NUM_THREADS=5,2")["threads"].number(), 5);
    EXPECT_EQ(memplan("OMP_NUM_THREADS=5", "--ranks 2")["threads"].number(), 5);
    EXPECT_EQ(memplan("OMP_NUM_THREADS=5", "--threads 3")["threads"].number(), 3);
    EXPECT_EQ(memplan(unset + "SLURM_CPUS_ON_NODE=1")["threads"].number(), 1);
}

TEST_F(Threads, ThereAreFewerByDefaultIfThatMakesTheStepFit) {
    const auto least =
        static_cast<int64_t>(memplan("", "--threads 6 --budget min")["peak_bytes"].number());
    const string budget = "--budget " + to_string(least) + "B";
    EXPECT_EQ(memplan("OMP_NUM_THREADS=96", budget)["threads"].number(), 6);
    succeed(training("OMP_NUM_THREADS=96", budget));
    EXPECT_EQ(Json(read_file("run/run.json"))["threads"].number(), 6);
    EXPECT_EQ(Process(training("", budget + " --threads 96")).wait().status, 3);
}

TEST_F(Threads, LogicalCpusOfOneCoreCountOnce) {
    cpu_set_t allowed;
    ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed)) {
            write_file("sys/devices/system/cpu/cpu" + to_string(cpu) +
                           "/topology/thread_siblings_list",
                       "0-1023\n");
        }
    }
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_host_describe(".", &info);
    EXPECT_EQ(info.count, 1);
}

TEST_F(Threads, AGroupsSoftMemoryLimitCounts) {
    write_file("proc/self/cgroup", "0::/job\n");
    write_file("sys/fs/cgroup/job/memory.max", "9000\n");
    write_file("sys/fs/cgroup/job/memory.high", "5000\n");
    write_file("sys/fs/cgroup/job/memory.current", "1000\n");
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_host_describe(".", &info);
    EXPECT_EQ(info.available_bytes, 4000U);
}

} // namespace
} // namespace machine
