/* The programs under chosen variables and limits, in a folder of their own. */
#ifndef SFIT_TESTS_MACHINE_FIXTURE_H
#define SFIT_TESTS_MACHINE_FIXTURE_H

#include "tests/cli/harness.h"

#include <gmock/gmock.h>

#include <random>

namespace machine {

using namespace cli;
using std::string;
using std::to_string;

inline string conv(int channels, int size, int groups = 1, int stride = 1) {
    return R"({"type": "conv2d", "out_channels": )" + to_string(channels) + R"(, "kernel_size": )" +
           to_string(size) + R"(, "padding": )" + to_string(size / 2) + R"(, "groups": )" +
           to_string(groups) + R"(, "stride": )" + to_string(stride) + "},";
}

/* `layers` each end in a comma. */
inline string model_of(const string &layers, int side = 8, int timesteps = 2) {
    return R"({"timesteps": )" + to_string(timesteps) + R"(, "input": {"shape": [3, )" +
           to_string(side) + ", " + to_string(side) + R"(]}, "layers": [)" + layers +
           R"({"type": "flatten"}, {"type": "linear", "out_features": 2}],
           "optimizer": {"type": "adam", "lr": 0.01}})";
}

inline std::vector<float> noise(size_t count) {
    std::minstd_rand random(static_cast<unsigned>(count));
    std::vector<float> values(count);
    std::generate(values.begin(), values.end(),
                  [&] { return std::uniform_real_distribution<float>(-1, 1)(random); });
    return values;
}

inline void write_data(size_t samples, int side = 8) {
    const string shape =
        "[" + to_string(samples) + ",3," + to_string(side) + "," + to_string(side) + "]";
    write_file("data.safetensors",
               safetensors({{"inputs", "F32", shape, bytes_of(noise(samples * 3 * side * side))},
                            alternating_labels(samples)}));
}

/* Process runs `env`, so its words are any command, with any variables in front. */
inline string training(const string &prefix, const string &flags) {
    fs::remove_all("run");
    return prefix + " ./spikefit train net.json --data data.safetensors --out run --device cpu " +
           "--json " + flags;
}

inline Json succeed(const string &command) {
    const Outcome outcome = Process(command).wait();
    if (outcome.status != 0) {
        throw std::runtime_error(command + ": " + to_string(outcome.status) + ": " + outcome.err);
    }
    return Json(outcome.out);
}

inline Json memplan(const string &prefix, const string &flags = "") {
    return succeed(prefix + " ./memplan net.json --device cpu --json " + flags);
}

class Machine : public testing::Test {
  protected:
    void SetUp() override {
        ASSERT_NE(mkdtemp(folder.data()), nullptr);
        fs::current_path(folder);
        fs::create_symlink(SFIT_SPIKEFIT, "spikefit");
        fs::create_symlink(SFIT_MEMPLAN, "memplan");
        write_file("net.json", model_of(conv(32, 1) + conv(32, 3, 32) + conv(8, 3, 1, 2)));
        write_data(23);
    }
    void TearDown() override {
        fs::current_path(home);
        fs::remove_all(folder);
    }

  private:
    fs::path home = fs::current_path();
    string folder = testing::TempDir() + "spikefit-machine-XXXXXX";
};

} // namespace machine

#endif
