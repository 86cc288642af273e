#include "tests/ops/trial.h"

extern "C" {
#include "device/cpu/host.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/geometry.h"
}

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

namespace {

using op_cases::Shape;
using op_cases::tensor_of;
using testing::HasSubstr;
using testing::IsEmpty;

const sfit_backend &cpu() {
    return *sfit_backend_for(SFIT_DEVICE_CPU);
}

sfit_device_config with_threads(int32_t threads) {
    sfit_device_config config{};
    config.threads = threads;
    return config;
}

sfit_device_info described() {
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    cpu().describe(&info);
    return info;
}

struct IsaCap {
    explicit IsaCap(const char *isa) {
        setenv("SPIKEFIT_ISA", isa, 1);
    }
    ~IsaCap() {
        unsetenv("SPIKEFIT_ISA");
    }
};

struct Variant {
    const char *isa;
    int32_t threads;
};

class Ops : public testing::TestWithParam<Variant> {};

TEST_P(Ops, MatchTheReferences) {
    const IsaCap cap(GetParam().isa);
    if (std::string(described().details).rfind(GetParam().isa, 0) != 0) {
        GTEST_SKIP() << "this processor lacks " << GetParam().isa;
    }
    for (const std::string &group : op_cases::groups()) {
        EXPECT_THAT(op_cases::run(cpu(), with_threads(GetParam().threads), group).failures,
                    IsEmpty())
            << group;
    }
    for (const sfit_precision precision : {SFIT_PRECISION_FP32, SFIT_PRECISION_BF16}) {
        sfit_device_config config = with_threads(GetParam().threads);
        config.precision = precision;
        EXPECT_THAT(op_cases::run(cpu(), config, "relu").failures, IsEmpty()) << precision;
    }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Ops,
                         testing::Values(Variant{"portable", 1}, Variant{"portable", 5},
                                         Variant{"avx2", 3}, Variant{"avx512", 3}),
                         [](const testing::TestParamInfo<Variant> &variant) {
                             return variant.param.isa +
                                    ("_threads_" + std::to_string(variant.param.threads));
                         });

TEST(Cases, ReachEveryFastCellKernelOfAGpuInEveryWay) {
    for (const sfit_precision precision : {SFIT_PRECISION_FP16, SFIT_PRECISION_BF16}) {
        op_cases::Maker make(precision);
        op_cases::common_cell_cases(make);
        std::set<std::vector<int>> ways;
        for (const op_cases::Trial &trial : make.trials) {
            const sfit_cell_args &cell = trial.op.cell;
            const sfit_cuda_quads quads = sfit_cuda_quads_for(&trial.op);
            EXPECT_NE(quads, SFIT_CUDA_NO_QUADS);
            ways.insert({trial.op.kind, quads, cell.has_norm, cell.per_step, cell.y.storage,
                         cell.neuron.surrogate});
        }
        // For each kind of quad and surrogate: bits and reals forward under three kinds of norm,
        // the sums under two, and the way back under three.
        EXPECT_EQ(ways.size(), 3U * 3 * (2 * 3 + 2 + 3));
    }
}

TEST(Cpu, MultipliesInSeveralSlabs) {
    EXPECT_THAT(op_cases::run(cpu(), with_threads(2), "large").failures, IsEmpty());
}

TEST(Cpu, CopiesToEveryLayoutAndBack) {
    for (const int32_t block : {1, 275}) {
        sfit_tensor t = tensor_of({1, 2, 3, 5, 275});
        const int64_t blocks = sfit_ceil_div(t.channels, block);
        std::vector<float> values(op_cases::count_of(t));
        std::iota(values.begin(), values.end(), 1.0F);
        std::vector<float> wanted(sfit_rows(&t) * blocks * block);
        for (size_t i = 0; i < values.size(); i++) {
            const op_cases::Place at = op_cases::place_of(t, i);
            const int64_t plane = at.step * blocks + at.channel / block;
            wanted[(plane * sfit_pixels(&t) + at.pixel) * block + at.channel % block] = values[i];
        }
        std::vector<float> image(wanted.size(), NAN);
        t.data = values.data();
        sfit_float_copy copy = {t, image.data(), block, false};
        sfit_portable_kernels.to_floats(&copy, {0, 1});
        EXPECT_EQ(image, wanted) << block;

        std::vector<float> back(values.size(), NAN);
        copy.tensor.data = back.data();
        sfit_portable_kernels.from_floats(&copy, {0, 1});
        EXPECT_EQ(back, values) << block;
    }
}

// The CPU with a fault added after each launch.
std::vector<std::string> failures_with(void (*fault)(const sfit_op *op)) {
    static void (*current)(const sfit_op *op);
    current = fault;
    sfit_runtime runtime = *cpu().runtime;
    runtime.launch = [](void *device, const sfit_op *op, const char *label, sfit_error *error) {
        const sfit_status status = cpu().runtime->launch(device, op, label, error);
        if (op->kind == SFIT_OP_LINEAR) {
            current(op);
        }
        return status;
    };
    sfit_backend faulty = cpu();
    faulty.runtime = &runtime;
    return op_cases::run(faulty, with_threads(1), "linear").failures;
}

float *output_of(const sfit_op *op) {
    return static_cast<float *>(op->conv.y.data);
}

TEST(OpCases, CatchWrongValuesAndStrayWrites) {
    using testing::Contains;
    EXPECT_THAT(failures_with([](const sfit_op *op) { *output_of(op) += 0.01F; }),
                Contains(HasSubstr("output 0[0] is")));
    EXPECT_THAT(failures_with([](const sfit_op *op) { *output_of(op) = NAN; }),
                Contains(HasSubstr("nan")));
    EXPECT_THAT(
        failures_with([](const sfit_op *op) { output_of(op)[sfit_elements(&op->conv.y)] = 0; }),
        Contains(HasSubstr("in a guard")));
}

TEST(Cpu, LeavesTheCallersOpenMpSettings) {
    const int threads = omp_get_max_threads();
    omp_set_num_threads(7);
    omp_set_dynamic(1);
    EXPECT_THAT(op_cases::run(cpu(), with_threads(2), "conv").failures, IsEmpty());
    EXPECT_EQ(omp_get_max_threads(), 7);
    EXPECT_TRUE(omp_get_dynamic());
    omp_set_num_threads(threads);
    omp_set_dynamic(0);
}

TEST(Cpu, RefusesWhatItCannotServeAndNamesTheRemedy) {
    sfit_device_config config = with_threads(1);
    void *model = nullptr;
    sfit_error error{};
    config.precision = SFIT_PRECISION_FP16;
    EXPECT_EQ(cpu().costs->open(&config, &model, &error), SFIT_UNSUPPORTED);
    EXPECT_THAT(error.message, HasSubstr("use precision fp32"));

    const IsaCap cap("sse9");
    config.precision = SFIT_PRECISION_FP32;
    EXPECT_EQ(cpu().costs->open(&config, &model, &error), SFIT_INVALID);
    EXPECT_THAT(error.message, HasSubstr("portable, avx2 or avx512"));
    EXPECT_FALSE(described().usable);
}

// A layer of the VGG-16, which passes 2^31 elements at the larger batches.
sfit_op vgg_op(sfit_op_kind kind, int32_t samples) {
    const Shape shape = {samples, 10, 224, 224, 64};
    sfit_op op = op_cases::Trial(kind, 0).op;
    if (kind >= SFIT_OP_CELL) {
        op.cell.z = op.cell.y = tensor_of(shape);
        op.cell.has_neuron = op.cell.has_norm = op.cell.per_step = true;
        op.cell.pool_size[0] = op.cell.pool_size[1] = 1;
    } else {
        op.conv.x = op.conv.y = tensor_of(shape);
        op.conv.weight = tensor_of({64, 1, 3, 3, 64});
        op.conv.window = {{3, 3}, {1, 1}, {1, 1}};
    }
    return op;
}

TEST(Cpu, SmallerTilesNeedNoMoreScratchAndCostNoLessForASample) {
    const sfit_device_config config = with_threads(4);
    void *model = nullptr;
    ASSERT_EQ(cpu().costs->open(&config, &model, nullptr), SFIT_OK);
    for (const sfit_op_kind kind :
         {SFIT_OP_CONV, SFIT_OP_CONV_INPUT_GRADIENT, SFIT_OP_CONV_WEIGHT_GRADIENT, SFIT_OP_CELL,
          SFIT_OP_CELL_SUMS, SFIT_OP_CELL_BACKWARD}) {
        sfit_op_cost smaller{};
        smaller.seconds = INFINITY;
        for (int32_t samples = 1; samples <= 256; samples *= 2) {
            const sfit_op op = vgg_op(kind, samples);
            sfit_op_cost cost{};
            EXPECT_EQ(cpu().costs->cost(model, &op, &cost, nullptr), SFIT_OK);
            EXPECT_GE(cost.scratch_bytes, smaller.scratch_bytes);
            EXPECT_LT(cost.scratch_bytes, 32 << 20);
            EXPECT_LE(cost.seconds, 2 * smaller.seconds);
            smaller = cost;
        }
    }
    cpu().costs->close(model);
}

sfit_device_info host_with(const std::vector<std::pair<std::string, std::string>> &files) {
    std::string root = testing::TempDir() + "spikefit-host-XXXXXX";
    EXPECT_NE(mkdtemp(root.data()), nullptr);
    const auto write = [&](const std::string &name, const std::string &text) {
        const std::filesystem::path path = root + "/" + name;
        std::filesystem::create_directories(path.parent_path());
        std::ofstream(path) << text << "\n";
    };
    write("proc/meminfo", "MemTotal:  8000 kB\nMemFree: 1 kB\nMemAvailable:  6000 kB");
    write("proc/cpuinfo", "model\t: 1\nmodel name\t: Example 9000");
    for (const auto &[name, text] : files) {
        write(name, text);
    }
    sfit_device_info info = SFIT_INIT(sfit_device_info);
    sfit_host_describe(root.c_str(), &info);
    std::filesystem::remove_all(root);
    return info;
}

TEST(Host, WithoutLimitsHasTheMachinesMemory) {
    const sfit_device_info info = host_with({{"proc/self/cgroup", "0::/"}});
    EXPECT_STREQ(info.name, "Example 9000");
    EXPECT_EQ(info.total_bytes, 8000U * 1024);
    EXPECT_EQ(info.available_bytes, 6000U * 1024);
    EXPECT_GE(info.count, 1);
}

TEST(Host, ObeysAnAncestorsVersion2Limits) {
    const sfit_device_info info =
        host_with({{"proc/self/cgroup", "0::/job/step"},
                   {"sys/fs/cgroup/job/step/memory.max", "max"},
                   {"sys/fs/cgroup/job/step/cpu.max", "max 100000"},
                   {"sys/fs/cgroup/job/memory.max", "5000"},
                   {"sys/fs/cgroup/job/memory.current", "3000"},
                   {"sys/fs/cgroup/job/memory.stat", "inactive_file 700\nactive_file 300"},
                   {"sys/fs/cgroup/job/cpu.max", "150000 100000"}});
    EXPECT_EQ(info.total_bytes, 5000U);
    EXPECT_EQ(info.available_bytes, 3000U);
    EXPECT_EQ(info.count, 1);
}

TEST(Host, ObeysAContainersVersion1Limits) {
    const sfit_device_info info =
        host_with({{"proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a"},
                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "4000"},
                   {"sys/fs/cgroup/memory/memory.usage_in_bytes", "1500"},
                   {"sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}});
    EXPECT_EQ(info.total_bytes, 4000U);
    EXPECT_EQ(info.available_bytes, 3000U);
    EXPECT_EQ(info.count, 1);
}

} // namespace
