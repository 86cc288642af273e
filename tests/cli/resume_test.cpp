#include "fixture.h"

#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <zlib.h>

#include <cmath>
#include <future>
#include <random>

namespace cli {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const char *const newest = "run/checkpoint.safetensors";
const char *const previous = "run/checkpoint.previous.safetensors";

/* An epoch has six steps. */
class Resume : public Cli {
  protected:
    void SetUp() override {
        Cli::SetUp();
        write_file("net.json", stateful_model);
    }
    static std::string job(const std::string &flags) {
        return "--data pets --batch 4 --seed 3 --out run --resume " + flags;
    }
    static void expect_as_if_unbroken(const std::string &flags) {
        results("train", "--data pets --batch 4 --seed 3 --out whole --overwrite " + flags);
        expect_same_bits("run", "whole");
    }
    static std::string everything() {
        return read_file(newest) + read_file(previous) + read_file("run/metrics.jsonl") +
               read_file("run/model.safetensors");
    }
};

void flip_bit(const fs::path &path, double where) {
    std::string bytes = read_file(path);
    bytes[static_cast<size_t>(where * static_cast<double>(bytes.size() - 1))] ^= 1;
    write_file(path, bytes);
}

TEST_F(Resume, KilledAtRandomMomentsItEndsWithTheSameBits) {
    std::seed_seq seed{7};
    std::mt19937 random(seed);
    size_t lines = 0;
    for (int kill = 0; kill < 12; kill++) {
        Process endless(on_model(
            "train", job("--epochs 1000000 --save-every " + std::to_string(1 + kill % 4))));
        ASSERT_TRUE(reaches_lines("run", lines));
        usleep(random() % 3000);
        endless.send(SIGKILL);
        ASSERT_EQ(endless.wait().status, -1);
        lines = count_of(read_file("run/metrics.jsonl"), "\n") + 1 + random() % 6;
    }
    const std::string length = "--steps " + std::to_string(lines + 3);
    EXPECT_THAT(run("train", job(length)).err, HasSubstr("resuming after step"));
    expect_as_if_unbroken(length);
}

TEST_F(Resume, EveryOptimizersStateIsKept) {
    for (const std::string flags : {R"(--set optimizer={"type":"sgd","lr":0.1,"momentum":0.9})",
                                    "--set optimizer.amsgrad=true --set optimizer.clip_norm=0.1"}) {
        fs::remove_all("run");
        results("train", job("--steps 4 " + flags));
        results("train", job("--steps 9 " + flags));
        expect_as_if_unbroken("--steps 9 " + flags);
    }
}

TEST_F(Resume, ASignalSavesAWholeStepAndALiveRunIsLocked) {
    size_t steps = 0;
    for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
        Process endless(on_model("train", job("--epochs 1000000 --save-every 1000000")));
        ASSERT_TRUE(reaches_lines("run", count_of(history("run"), "\n") + 2));
        expect_failure(run("train", "--data pets --overwrite --out run"), 2, "another run");
        endless.send(signal);
        const Outcome stopped = endless.wait();
        EXPECT_EQ(stopped.status, 75) << stopped.err;
        steps = metrics("run", true).size();
        EXPECT_THAT(stopped.err, HasSubstr("saved after step " + std::to_string(steps) + ";"));
    }
    const std::string length = "--steps " + std::to_string(steps + 2);
    results("train", job(length));
    expect_as_if_unbroken(length);
}

/* Each process has time for one step or one validation, so it stops at every kind of place. */
TEST_F(Resume, OneJobScriptSurvivesRequeues) {
    int stops = 0;
    while (run("train", job("--epochs 2 --max-time 0.001s")).status == 75 && stops < 20) {
        stops++;
    }
    EXPECT_EQ(stops, 13);
    expect_as_if_unbroken("--epochs 2");

    const std::string before = everything();
    EXPECT_EQ(results("train", job("--epochs 2 --max-time 1-00:00:00"))["val_loss"].number(),
              metrics("run", false).back()["val_loss"].number());
    results("train", job("--epochs 2 --max-time 1hr30min"));
    EXPECT_TRUE(everything() == before);
}

TEST_F(Resume, AWholeRecipeStopsAnywhereAndEndsWithTheSameBits) {
    const std::string recipe = std::string(whole_recipe) + "--epochs 3";
    int stops = 0;
    while (run("train", job(recipe + " --max-time 0.001s")).status == 75 && stops < 20) {
        stops++;
    }
    EXPECT_EQ(stops, 8);
    expect_as_if_unbroken(recipe);
    EXPECT_TRUE(fs::exists("run/best.safetensors"));
    expect_failure(run("train", job(recipe + " --val-split 0.5")), 2, "--val-split 0.3, not 0.5");
    expect_failure(run("train", job(recipe + " --accumulate 2")), 2, "\"optimizer\" has changed");
    expect_failure(run("train", job(recipe + " --truncate 1")), 2, "\"truncate\" has changed");
}

TEST_F(Resume, AWholeRecipeSurvivesSignalsAndKills) {
    for (const int signal : {SIGKILL, SIGTERM, SIGKILL, SIGINT, SIGKILL}) {
        const size_t lines = count_of(read_file("run/metrics.jsonl"), "\n");
        Process endless(on_model("train", job(whole_recipe) + "--epochs 1000000 --save-every 3"));
        ASSERT_TRUE(reaches_lines("run", lines + 4));
        endless.send(signal);
        ASSERT_EQ(endless.wait().status, signal == SIGKILL ? -1 : 75);
    }
    const std::string recipe =
        std::string(whole_recipe) + "--steps " + std::to_string(count_of(history("run"), "\n"));
    results("train", job(recipe));
    expect_as_if_unbroken(recipe);
}

TEST_F(Resume, ADamagedCheckpointGivesWayToTheOneBefore) {
    results("train", job("--steps 8 --save-every 4"));
    fs::rename("run", "sound");
    const std::vector<void (*)()> accidents = {
        [] { flip_bit(newest, 0.01); },
        [] { flip_bit(newest, 0.95); },
        [] { flip_bit(newest, 1); },
        [] { fs::resize_file(newest, fs::file_size(newest) - 9); },
        [] { fs::resize_file(newest, 0); },
        [] { fs::remove(newest); },
    };
    for (const auto accident : accidents) {
        fs::remove_all("run");
        fs::copy("sound", "run");
        accident();
        std::ofstream("run/metrics.jsonl", std::ios::app) << R"({"step": 9, "ep)";
        EXPECT_THAT(run("train", job("--steps 10 --save-every 100")).err,
                    AllOf(HasSubstr("warning"), HasSubstr("resuming after step 4")));
        EXPECT_TRUE(read_file(previous) == read_file("sound/checkpoint.previous.safetensors"));
        expect_as_if_unbroken("--steps 10");
    }
    flip_bit(newest, 0.95);
    flip_bit(previous, 0.95);
    const std::string before = everything();
    expect_failure(run("train", job("--steps 12")), 2, "no checkpoint can be used");
    EXPECT_TRUE(everything() == before);
}

/* As on a disk that fills up when a file reaches this size. */
Outcome train_cramped(const std::string &flags, rlim_t bytes) {
    rlimit usual{};
    EXPECT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
    const rlimit tight{bytes, usual.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &tight), 0);
    Process cramped(on_model("train", flags));
    EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
    return cramped.wait();
}

TEST_F(Resume, AFullDiskCostsNoCheckpoint) {
    results("train", job("--steps 2 --save-every 1"));
    const std::string before = read_file(newest) + read_file(previous);
    const std::pair<rlim_t, const char *> cases[] = {
        {fs::file_size(newest) - 100, "cannot write run/checkpoint.safetensors"},
        {fs::file_size("run/run.json") - 100, "cannot write run/run.json"},
    };
    for (const auto &[bytes, message] : cases) {
        expect_failure(train_cramped(job("--steps 4"), bytes), 1, message);
    }
    EXPECT_TRUE(read_file(newest) + read_file(previous) == before);

    const Outcome later = train_cramped(job("--epochs 999"), 2 * fs::file_size(newest));
    expect_failure(later, 1, "cannot write run/metrics.jsonl");
    EXPECT_THAT(later.err, HasSubstr("has a checkpoint of step"));
    for (const fs::directory_entry &file : fs::directory_iterator("run")) {
        EXPECT_NE(file.path().extension(), ".partial");
    }
    const std::string length = "--steps " + std::to_string(count_of(history("run"), "\n"));
    results("train", job(length));
    expect_as_if_unbroken(length);
}

/* Permissions do not bind root, so the program is started by a thread that has given that up. */
std::unique_ptr<Process> train_bound_by_permissions(const std::string &flags) {
    const auto start = [&]() -> std::unique_ptr<Process> {
        if (geteuid() == 0 && prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0) != 0) {
            return nullptr;
        }
        return std::make_unique<Process>(on_model("train", flags));
    };
    return std::async(std::launch::async, start).get();
}

TEST_F(Resume, AReadOnlyFolderCostsNoCheckpoint) {
    results("train", job("--steps 2 --save-every 1"));
    const std::string before = read_file(newest) + read_file(previous);
    const auto endless = train_bound_by_permissions(job("--epochs 1000000 --save-every 1000000"));
    if (!endless) {
        GTEST_SKIP() << "root cannot give up its rights here";
    }
    ASSERT_TRUE(reaches_lines("run", 3));
    fs::permissions("run", fs::perms::owner_write, fs::perm_options::remove);
    endless->send(SIGTERM);
    const Outcome failed = endless->wait();
    expect_failure(failed, 1, "Permission denied");
    EXPECT_THAT(failed.err, HasSubstr("has a checkpoint of step 2)"));
    for (const std::string flag : {"--resume", "--overwrite"}) {
        const std::string flags = "--data pets --batch 4 --seed 3 --out run " + flag;
        expect_failure(train_bound_by_permissions(flags)->wait(), 2, "Permission denied");
    }
    fs::permissions("run", fs::perms::owner_write, fs::perm_options::add);
    EXPECT_TRUE(read_file(newest) + read_file(previous) == before);
    const std::string length = "--steps " + std::to_string(count_of(history("run"), "\n"));
    results("train", job(length));
    expect_as_if_unbroken(length);
}

TEST_F(Resume, ASampleThatIsNotFiniteLeavesTheLastGoodCheckpoint) {
    write_file("net.json", R"({"timesteps": 1, "input": {"shape": [1, 4, 4]},
        "layers": [{"type": "flatten"}, {"type": "linear", "out_features": 2}]})");
    std::vector<float> inputs(16 * 16, 1);
    inputs[9 * 16] = NAN;
    write_file("a.safetensors", labelled_arrays(inputs));
    const std::string flags = "--data a.safetensors --no-shuffle --save-every 1 ";
    const Outcome failed = run("train", job(flags));
    expect_failure(failed, 2, "a.safetensors[9] has a value that is not finite");
    EXPECT_THAT(failed.err, HasSubstr("has a checkpoint of step 2)"));
    fs::remove("run/model.safetensors"); /* so that the weights come from the checkpoint */
    results("train", job(flags + "--steps 2"));
    expect_as_if_unbroken(flags + "--steps 2");
}

TEST_F(Resume, OfRunsThatStartTogetherOneGetsTheFolder) {
    std::vector<std::unique_ptr<Process>> rivals(4);
    for (size_t seed = 0; seed < rivals.size(); seed++) {
        rivals[seed] = std::make_unique<Process>(
            on_model("train", "--data pets --batch 4 --out run --seed " + std::to_string(seed)));
    }
    std::vector<int> statuses;
    statuses.reserve(rivals.size());
    for (const auto &rival : rivals) {
        statuses.push_back(rival->wait().status);
    }
    ASSERT_THAT(statuses, testing::UnorderedElementsAre(0, 2, 2, 2));
    const auto winner = std::find(statuses.begin(), statuses.end(), 0) - statuses.begin();
    expect_as_if_unbroken("--seed " + std::to_string(winner));
}

TEST_F(Resume, TroubleWithTheDataSavesWhatWasDone) {
    Process endless(on_model("train", job("--epochs 1000000 --save-every 1000000")));
    ASSERT_TRUE(reaches_lines("run", 1));
    fs::rename("pets/train/dog/3.bmp", "lost.bmp");
    const Outcome failed = endless.wait();
    const size_t steps = metrics("run", true).size();
    expect_failure(failed, 1, "has a checkpoint of step " + std::to_string(steps) + ")");
    fs::rename("lost.bmp", "pets/train/dog/3.bmp");
    const std::string length = "--steps " + std::to_string(steps + 2);
    results("train", job(length));
    expect_as_if_unbroken(length);
}

TEST_F(Resume, AnotherRunIsRefusedAndNothingChanges) {
    results("train", job("--steps 2"));
    const std::string before = everything();
    for (const char *copy : {"more", "renamed", "repainted", "moved"}) {
        fs::copy("pets", copy, fs::copy_options::recursive);
    }
    write_file("more/train/cat/new.bmp", striped_image(0, 9));
    fs::rename("renamed/train/cat/0.bmp", "renamed/train/cat/00.bmp");
    for (const std::string name : {"cat", "dog", "fox"}) {
        write_class("repainted/train/" + name, 3, 7);
    }
    const std::pair<const char *, const char *> cases[] = {
        {"--batch 5", "--batch 4, not 5"},
        {"--seed 0", "--seed 3, not 0"},
        {"--timesteps 2", "--timesteps 3, not 2"},
        {"--no-shuffle", "without --no-shuffle"},
        {"--set optimizer.lr=1", "\"optimizer\" has changed"},
        {"--set layers.fc.out_features=4", "\"layers\" has changed"},
        {"--data more", "other data"},
        {"--data renamed", "other data"},
        {"--data repainted", "other data"},
    };
    for (const auto &[flags, message] : cases) {
        expect_failure(run("train", job(flags)), 2, message);
    }
    EXPECT_TRUE(everything() == before);
    results("train", job("--data moved"));
    expect_as_if_unbroken("--epochs 1");

    fs::remove(newest);
    fs::remove(previous);
    expect_failure(run("train", job("--epochs 1")), 2, "no checkpoint to resume from");
}

TEST_F(Resume, OtherArraysOfTheSameShapeAreRefused) {
    std::vector<float> inputs(8 * 16, 1);
    write_file("a.safetensors", labelled_arrays(inputs));
    results("train", job("--data a.safetensors --steps 1"));
    inputs[70] = 2;
    write_file("a.safetensors", labelled_arrays(inputs));
    expect_failure(run("train", job("--data a.safetensors")), 2, "other data");
}

TEST_F(Resume, OverwritingLeavesNoCheckpointOfTheOldRun) {
    results("train", job("--epochs 2"));
    ASSERT_TRUE(fs::exists(previous));
    results("train", "--data pets --out run --overwrite --steps 1");
    EXPECT_FALSE(fs::exists(previous));
}

TEST_F(Resume, ThePlanIsKeptWhileItFits) {
    const auto planned = [](const std::string &flags) {
        return results("train", job("--timesteps 400 " + flags))["planned_peak_bytes"].number();
    };
    const double smallest = planned("--steps 1 --budget min");
    EXPECT_EQ(planned("--steps 2"), smallest);
    EXPECT_EQ(planned("--steps 3 --budget 1GiB"), smallest);
    expect_as_if_unbroken("--timesteps 400 --steps 3 --budget min");
    expect_failure(run("train", job("--timesteps 400 --budget 1MiB")), 3, "smallest budget");

    fs::remove_all("run");
    const double roomy = planned("--steps 1");
    EXPECT_GT(roomy, smallest);
    EXPECT_LT(
        planned("--steps 2 --budget " + std::to_string(static_cast<int64_t>(roomy) - 1) + "B"),
        roomy);
}

TEST_F(Resume, TheInitialWeightsGiveTheClassesAndAreNotNeededAgain) {
    results("train", "--data pets --out first --steps 1");
    fs::remove_all("pets/train/cat");
    fs::remove_all("pets/val/cat");
    const std::string tuning = "--weights first/model.safetensors --epochs 2";
    results("train", "--data pets --batch 4 --seed 3 --out whole " + tuning);
    results("train", job(tuning + " --steps 3"));
    fs::remove_all("first");
    results("train", job(tuning));
    expect_same_bits("run", "whole");
}

/* The fixture is the checkpoint of `job("--steps 4")`. Every release must go on from it, so it is
 * never made again: a new format gets a new file. */
TEST_F(Resume, AFormat1CheckpointIsResumed) {
    write_file(newest, read_file(SFIT_FIXTURES "/checkpoint-format-1.safetensors"));
    results("train", "--data pets --batch 4 --seed 3 --out whole --steps 4");
    fs::copy("whole/metrics.jsonl", "run");
    EXPECT_THAT(run("train", job("--epochs 2")).err,
                AllOf(HasSubstr("resuming after step 4"), Not(HasSubstr("warning"))));
    results("train", "--data pets --batch 4 --seed 3 --out whole --resume --epochs 2");
    expect_same_run("run", "whole");
}

TEST_F(Resume, ANewerFormatIsNotTakenForDamage) {
    results("train", job("--epochs 2"));
    std::string bytes = read_file(newest);
    const std::string format = R"("checkpoint":"1")";
    bytes.replace(bytes.find(format), format.size(), R"("checkpoint":"2")");
    bytes.resize(bytes.size() - sizeof(uint32_t));
    const uLong sum = crc32_z(0, reinterpret_cast<const Bytef *>(bytes.data()), bytes.size());
    write_file(newest, bytes + bytes_of<uint32_t>({static_cast<uint32_t>(sum)}));
    expect_failure(run("train", job("--epochs 3")), 2, "use a newer spikefit");
}

} // namespace
} // namespace cli
