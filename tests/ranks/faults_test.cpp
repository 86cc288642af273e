/* Launching ranks and losing them. Nothing is timed: a job that should end at once has a time-out
 * far longer than the test waits, and one that should time out has a short one. */
#include "tests/cli/harness.h"

#include <gmock/gmock.h>

#include <optional>
#include <thread>

namespace {

using namespace cli;
using std::string;
using testing::ContainsRegex;

const char *const TRAIN =
    "./spikefit train model.json --data data.safetensors --out run --device cpu";
const char *const MPIRUN = SFIT_MPIRUN " --oversubscribe --bind-to none ";

string train(const string &flags) {
    return string(TRAIN) + " " + flags;
}

string endless(const string &flags) {
    return train("--epochs 100000000 " + flags);
}

/* Every process of a job inherits the scratch folder as its own. */
std::vector<fs::path> processes() {
    std::vector<fs::path> found;
    for (const fs::path &process : fs::directory_iterator("/proc")) {
        std::error_code gone;
        const int id = static_cast<int>(strtol(process.filename().c_str(), nullptr, 10));
        if (id != 0 && id != getpid() &&
            fs::read_symlink(process / "cwd", gone) == fs::current_path()) {
            found.push_back(process);
        }
    }
    return found;
}

pid_t process_with(const char *file, const string &text) {
    for (const fs::path &process : processes()) {
        if (read_file(process / file).find(text) != string::npos) {
            return std::stoi(process.filename());
        }
    }
    throw std::runtime_error("no process has " + text);
}

pid_t process_of_rank(int rank) {
    return process_with("environ", "OMPI_COMM_WORLD_RANK=" + std::to_string(rank) + '\0');
}

bool is_training() {
    return eventually([] { return !read_file("run/metrics.jsonl").empty(); });
}

void expect_failure(Process &job, int status, const string &pattern) {
    const Outcome outcome = job.wait();
    EXPECT_EQ(outcome.status, status) << outcome.err;
    EXPECT_THAT(outcome.err, ContainsRegex(pattern));
}

/* Process runs `env`, so its words are any command, with any variables in front. */
class Job : public testing::Test {
  protected:
    void SetUp() override {
        string pattern = fs::temp_directory_path() / "spikefit-ranks-XXXXXX";
        ASSERT_NE(mkdtemp(pattern.data()), nullptr);
        fs::current_path(pattern);
        fs::create_symlink(SFIT_SPIKEFIT, "spikefit");
        fs::create_symlink(SFIT_ACTOR, "actor");
        fs::create_symlink(SFIT_OWN_MPI, "own_mpi");
        fs::create_symlink(SFIT_SOURCE_DIR "/tests/ranks/two_machines.sh", "two_machines.sh");
        write_file("data.safetensors", labelled_arrays(std::vector<float>(16 * 64, 0.5F)));
        write_file("model.json", R"({"format": 1, "timesteps": 2,
            "input": {"shape": [1, 4, 4], "encoding": "direct"},
            "layers": [{"type": "flatten"}, {"type": "linear", "out_features": 2}],
            "loss": {"type": "cross_entropy", "over_time": "mean"},
            "optimizer": {"type": "sgd", "lr": 0.01}})");
        setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", 1);
        setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", 1);
    }

    void TearDown() override {
        EXPECT_TRUE(eventually([] { return processes().empty(); })) << "a process was left behind";
        for (const fs::path &process : processes()) {
            kill(std::stoi(process.filename()), SIGKILL);
        }
        const fs::path folder = fs::current_path();
        fs::current_path(folder.parent_path());
        fs::remove_all(folder);
    }
};

TEST_F(Job, StartsWithNoEnvironmentAndMoreRanksThanCores) {
    const Outcome outcome = Process("-i " + train("--ranks 5 --steps 2")).wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(fs::exists("run/model.safetensors"));
}

TEST_F(Job, RefusesAWorldOfAnotherSizeWithBothNumbers) {
    const string srun = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=";
    const std::pair<string, const char *> cases[] = {
        {string(MPIRUN) + "-n 1 " + train("--ranks 8"),
         "8 ranks were asked for, but mpirun started 1"},
        {string(MPIRUN) + "-n 2 " + train("--ranks 3"),
         "3 ranks were asked for, but mpirun started 2"},
        {srun + "2 PMIX_RANK=0 " + train("--ranks 8"),
         "8 ranks were asked for, but srun started 2"},
        {"WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x " + train(""), "torchrun started 2 .* --ranks 1"},
        {srun + "1 SLURM_PTY_PORT=1 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x " + train(""),
         "torchrun started 2"},
        {srun + "1 PMI_SIZE=2 PMI_RANK=0 " + train("--ranks 8"), "but mpiexec started 2"},
        {srun + "4 " + train(""), "srun started 4 processes, but MPI finds a world of 1"},
    };
    for (const auto &[command, message] : cases) {
        Process job(command);
        expect_failure(job, 2, message);
        EXPECT_FALSE(fs::exists("run"));
    }
}

TEST_F(Job, AShellOrAOneTaskStepIsNoLaunchAndOneRankIsAlwaysAlone) {
    const string srun = "SLURM_PROCID=0 PMIX_RANK=0 SLURM_STEP_NUM_TASKS=";
    const string in_a_job = " SLURM_JOBID=7 SLURM_NODELIST=node7 SLURM_TASKS_PER_NODE=1 ";
    const std::tuple<string, string, int> cases[] = {
        {srun + "4 SLURM_PTY_PORT=1 ", "", 1},
        {srun + "4 ", "--ranks 1", 1},
        {"WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x ", "--ranks 1", 1},
        {"OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 ", "--ranks 1", 1},
        {srun + "1" + in_a_job, "--ranks 2", 2},
    };
    for (const auto &[variables, flags, ranks] : cases) {
        fs::remove_all("run");
        const Outcome outcome = Process(variables + train("--steps 1 " + flags)).wait();
        ASSERT_EQ(outcome.status, 0) << variables << outcome.err;
        EXPECT_EQ(Json(read_file("run/run.json"))["ranks"].number(), ranks) << variables;
    }
}

TEST_F(Job, OutlivesTheThreadThatStartedIt) {
    for (const char *variables : {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 ",
                                  "OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0 "}) {
        fs::remove_all("run");
        std::optional<Process> job;
        std::thread([&] {
            job.emplace(variables + endless(""));
            EXPECT_TRUE(is_training());
        }).join();
        const size_t before = read_file("run/metrics.jsonl").size();
        EXPECT_TRUE(
            eventually([&] { return read_file("run/metrics.jsonl").size() > before + 999; }));
        job->send(SIGTERM);
        EXPECT_EQ(job->wait().status, 75) << variables;
    }
}

TEST_F(Job, SavesOnAHangUpUnlessThatIsIgnored) {
    for (const char *ranks : {"--ranks 1", "--ranks 2"}) {
        fs::remove_all("run");
        Process job("--default-signal=HUP " + endless(ranks));
        ASSERT_TRUE(is_training());
        job.send(SIGHUP);
        EXPECT_EQ(job.wait().status, 75) << ranks;
        EXPECT_TRUE(fs::exists("run/model.safetensors"));

        fs::remove_all("run");
        Process deaf("--ignore-signal=HUP " + endless(ranks));
        ASSERT_TRUE(is_training());
        deaf.send(SIGHUP);
        const size_t before = read_file("run/metrics.jsonl").size();
        EXPECT_TRUE(
            eventually([&] { return read_file("run/metrics.jsonl").size() > before + 20000; }));
    }
}

TEST_F(Job, RanksKeepAllOfOpenMpsPlaces) {
    const auto cpus_of = [](const fs::path &process) {
        const string status = read_file(process / "status");
        const size_t at = status.find("Cpus_allowed:");
        return status.substr(at, status.find('\n', at) - at);
    };
    const Process job("OMP_PROC_BIND=true " + endless("--ranks 2"));
    ASSERT_TRUE(is_training());
    for (const int rank : {0, 1}) {
        EXPECT_EQ(cpus_of("/proc/" + std::to_string(process_of_rank(rank))), cpus_of("/proc/self"));
    }
}

TEST_F(Job, PassesOnAFailuresStatusAndSaysItOnce) {
    const std::tuple<string, int, const char *> cases[] = {
        {"./actor --ranks 3 --act refuse", 3, "^actor: too big for all\n$"},
        {"./actor --ranks 3 --act fail --by 2", 2, "(^|-\n)actor: rank 2 [^\n]*: a bad file\n$"},
        {"./actor --ranks 3 --act leave --by 1", 1,
         "(^|-\n)actor: rank 1 [^\n]* left [^\n]*second act.\n$"},
        {string(MPIRUN) + "-n 2 ./actor --act fail --by 1", 2, "rank 1 .*: a bad file"},
    };
    for (const auto &[command, status, pattern] : cases) {
        Process job(command + " --timeout 600");
        expect_failure(job, status, pattern);
    }
}

TEST_F(Job, TheLibraryLeavesACallersMpiAloneAndReturnsAFault) {
    Process job(string(MPIRUN) + "-n 2 ./own_mpi");
    expect_failure(job, 1, "rank 1 .* left .*a lonely call");
}

TEST_F(Job, SavesWhenTheUserStopsIt) {
    Process job(endless("--ranks 2"));
    ASSERT_TRUE(is_training());
    job.send(SIGTERM);
    EXPECT_EQ(job.wait().status, 75);
    EXPECT_TRUE(fs::exists("run/model.safetensors"));
}

TEST_F(Job, EndsAtOnceWhenARankDies) {
    Process job(endless("--ranks 3 --timeout 600"));
    ASSERT_TRUE(is_training());
    kill(process_of_rank(2), SIGKILL);
    expect_failure(job, 1, "rank 2 .* died .(waiting in|last operation): .+");
}

TEST_F(Job, NamesADeadRankUnderMpirunToo) {
    Process job(string(MPIRUN) + "-n 2 ./actor --act vanish --by 0 --timeout 600");
    expect_failure(job, 128 + SIGKILL, "rank 0 .* died .*act");
}

TEST_F(Job, NamesAStoppedRank) {
    for (const int rank : {0, 2}) {
        fs::remove_all("run");
        Process job(endless("--ranks 3 --timeout 3"));
        ASSERT_TRUE(is_training());
        kill(process_of_rank(rank), SIGSTOP);
        expect_failure(job, 1, "rank " + std::to_string(rank) + " .* is stopped .*waiting in: .+");
    }
}

TEST_F(Job, NamesAHungOrAbsentRankAndSparesSlowOnes) {
    const string actor = "./actor --timeout 4 ";
    Process hung(actor + "--ranks 3 --act hang --by 1");
    Process absent(MPIRUN + ("-n 2 " + actor) + ": -n 1 sleep 600");
    expect_failure(hung, 1, "rank 1 .* hangs.*waiting in: the second act");
    expect_failure(absent, 1,
                   SFIT_HAVE_PMIX ? "rank 2 of 3 has not arrived.*start-up" : "start-up");

    Process slow[] = {Process(actor + "--ranks 2 --for 6.5 --act compute --by 0"),
                      Process(actor + "--ranks 2 --for 6.5 --act delegate --by 1"),
                      Process(actor + "--ranks 2 --for 6.5 --act poll --by 1"),
                      Process(actor + "--ranks 2 --for 6.5 --act write --by 0")};
    for (Process &job : slow) {
        const Outcome outcome = job.wait();
        EXPECT_EQ(outcome.status, 0) << outcome.err;
    }
}

TEST_F(Job, DoesNotOutliveAKilledLauncher) {
    for (const string &command :
         {endless("--ranks 2"), MPIRUN + ("-n 2 " + endless("--ranks 2"))}) {
        fs::remove_all("run");
        const Process job(command + " --timeout 600");
        ASSERT_TRUE(is_training());
        job.send(SIGKILL);
        EXPECT_TRUE(eventually([] { return processes().empty(); })) << command;
    }
}

TEST_F(Job, SaysSoWhenItsMpirunIsKilled) {
    Process job(endless("--ranks 2 --timeout 600"));
    ASSERT_TRUE(is_training());
    kill(process_with("cmdline", "--oversubscribe"), SIGKILL);
    expect_failure(job, 1, "mpirun was ended by signal 9");
}

class TwoMachines : public Job {
  protected:
    void SetUp() override {
        Job::SetUp();
        if (Process("unshare --net ip link add near type veth").wait().status != 0) {
            GTEST_SKIP() << "network namespaces need root and iproute2";
        }
    }

    static string on_both(const string &command) {
        return (fs::current_path() / "two_machines.sh " SFIT_MPIRUN " ").string() + command;
    }
};

TEST_F(TwoMachines, TrainToTheSameBitsAsOne) {
    const string command = train("--epochs 2 --zero 3 --threads 1 --budget 1GiB");
    const Outcome outcome = Process(on_both(command)).wait();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    fs::rename("run", "apart");
    ASSERT_EQ(Process(command + " --ranks 4").wait().status, 0);
    EXPECT_EQ(read_tensor("apart/model.safetensors", "1.weight").values,
              read_tensor("run/model.safetensors", "1.weight").values);
}

TEST_F(TwoMachines, EndWhenTheirLinkIsCut) {
    Process job(on_both(endless("--timeout 8")));
    ASSERT_TRUE(is_training());
    const string far = std::to_string(process_of_rank(2));
    ASSERT_EQ(Process("nsenter --net --target " + far + " ip link set far down").wait().status, 0);
    expect_failure(job, 1, "rank [23] .* on far. is stopped or cut off.*waiting in: .+");
}

} // namespace
