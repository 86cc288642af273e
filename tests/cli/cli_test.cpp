#include "fixture.h"

#include <cmath>

namespace cli {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST_F(Cli, TrainLearnsAndRecordsEveryStepAndEpoch) {
    const Json summary =
        results("train", "--data pets --out a/b --epochs 20 --set loss.over_time=sum");
    const std::vector<Json> steps = metrics("a/b", true);
    const std::vector<Json> epochs = metrics("a/b", false);
    ASSERT_EQ(steps.size(), 60U);
    ASSERT_EQ(epochs.size(), 20U);
    EXPECT_EQ(steps[3]["step"].number(), 4);
    EXPECT_EQ(steps[3]["epoch"].number(), 2);
    EXPECT_GT(steps[3]["seconds"].number(), 0);
    EXPECT_EQ(epochs[0]["samples"].number(), 21);
    const double weighted = 8 * steps[0]["loss"].number() + 8 * steps[1]["loss"].number() +
                            5 * steps[2]["loss"].number();
    EXPECT_NEAR(epochs[0]["train_loss"].number(), weighted / 21, 1e-12);
    EXPECT_EQ(epochs.back()["val_accuracy"].number(), 1);
    EXPECT_GT(summary["measured_peak_bytes"].number(), 0);

    const Json settings(read_file("a/b/run.json"));
    EXPECT_EQ(settings["batch"].number(), 8);
    EXPECT_EQ(settings["classes"].dump(), R"(["cat","dog","fox"])");
    EXPECT_EQ(settings["model_file"]["loss"].dump(), R"({"over_time":"sum"})");
    EXPECT_EQ(settings["peak_bytes"].number(), summary["planned_peak_bytes"].number());

    const std::string saved =
        "--weights a/b/model.safetensors --data pets --set loss.over_time=sum";
    const Json scores = results("eval", saved + " --batch 4");
    EXPECT_EQ(scores["samples"].number(), 6);
    EXPECT_NEAR(scores["loss"].number(), epochs.back()["val_loss"].number(), 1e-5);
    EXPECT_EQ(results("eval", saved + " --split train")["samples"].number(), 21);
    EXPECT_THAT(run("eval", saved + " --split all").out, HasSubstr("samples: 27\n"));
}

TEST_F(Cli, TheSeedAndTheOrderDecideTheBits) {
    const auto weights = [](const std::string &flags) {
        results("train", "--data pets --out run --overwrite --steps 4 " + flags);
        return read_file("run/model.safetensors");
    };
    const std::string first = weights("--seed 5");
    EXPECT_EQ(metrics("run", true).size(), 4U);
    EXPECT_EQ(metrics("run", false).size(), 1U);
    EXPECT_TRUE(weights("--seed 5") == first);
    EXPECT_FALSE(weights("--seed 6") == first);
    EXPECT_FALSE(weights("--seed 5 --no-shuffle") == first);
    results("train", "--data pets --out start --steps 0 --seed 5");
    EXPECT_TRUE(weights("--seed 5 --weights start/model.safetensors") == first);
}

TEST_F(Cli, WhatDoesNotFitNamesABudgetThatDoes) {
    const Outcome refused = run("train", "--data pets --out run --budget 1MiB");
    expect_failure(refused, 3, "smallest budget");
    EXPECT_FALSE(fs::exists("run"));
    const std::string smallest = split(split(refused.err, '\n').back(), ' ').back();
    EXPECT_EQ(results("train", "--data pets --out run --budget " + smallest)["steps"].number(), 3);
}

TEST_F(Cli, BadInputIsRefusedBeforeAFolderIsMade) {
    write_class("loose", 0, 2);
    const std::pair<const char *, const char *> cases[] = {
        {"--data nowhere", "nowhere"},
        {"--data loose", "no labels"},
        {"--data pets --set layers.fc.out_features=2", "classes"},
        {"--data pets --set optimiser.lr=1", "optimizer"},
        {"--data pets --weights net.json", "net.json"},
        {"--data pets --weights-partial", "needs --weights"},
        {"--data pets --epochs 0", "--epochs"},
        {"--data pets --max-skipped 5", "5%"},
        {"--data pets --val-split 0.1", "validation part already"},
        {"--data pets/train --val-split 1", "nothing to train on"},
        {"--data pets/train --val-split 10", "0.05"},
        {"--data pets --lr 0.1", "--set optimizer.lr="},
        {"--data pets --accumulate 0", "--accumulate"},
        {"--data pets --truncate -1", "--truncate"},
        {"--data pets --set schedule.type=cosin", "cosine"},
        {"--data pets --resume --overwrite", "give one"},
        {"--data pets --max-time 1h30", "1h30m"},
        {"--data pets --max-time 5ms", "1h30m"},
        {"--data pets --max-time 0", "1h30m"},
        {"--seed 1", "--data"},
    };
    for (const auto &[flags, message] : cases) {
        expect_failure(run("train", std::string("--out run ") + flags), 2, message);
        EXPECT_FALSE(fs::exists("run")) << flags;
    }
    expect_failure(run("train", "--data pets --out net.json/run"), 2, "net.json/run");
    expect_failure(Process("trian").wait(), 2, "did you mean 'train'");
}

TEST_F(Cli, AnEarlierRunIsNotReplacedUnaskedOnceItHasTakenAStep) {
    write_file("broken/cat/empty.jpg", "");
    expect_failure(run("train", "--data broken --out run"), 2, "no readable sample");
    results("train", "--data pets --out run");
    const std::string before = read_file("run/model.safetensors") + read_file("run/metrics.jsonl");
    expect_failure(run("train", "--data pets --out run --seed 1"), 2, "--overwrite");
    EXPECT_TRUE(read_file("run/model.safetensors") + read_file("run/metrics.jsonl") == before);
}

TEST_F(Cli, ALossThatIsNotFiniteLeavesGoodWeightsAlone) {
    write_file("net.json", R"({"timesteps": 1, "input": {"shape": [1, 4, 4]},
        "layers": [{"type": "flatten"}, {"type": "linear", "out_features": 2}],
        "optimizer": {"type": "sgd", "lr": 1}})");
    write_file("good.safetensors", labelled_arrays(std::vector<float>(6 * 16, 1)));
    write_file("huge.safetensors", labelled_arrays(std::vector<float>(6 * 16, 1e30F)));
    results("train", "--data good.safetensors --out run");
    const std::string good = read_file("run/model.safetensors");
    expect_failure(
        run("train", "--data huge.safetensors --out run --overwrite --batch 2 --no-shuffle"), 1,
        "not finite at step 2");
    EXPECT_EQ(metrics("run", true).size(), 1U);
    /* One step, whose loss is finite and whose update is not. */
    expect_failure(
        run("train", "--data huge.safetensors --out run --overwrite --set optimizer.lr=1e20"), 1,
        "not saved at step 1");
    EXPECT_TRUE(read_file("run/model.safetensors") == good);
}

TEST_F(Cli, UnreadableFilesAreNamedAndLimited) {
    write_file("pets/train/cat/\033[2J\xFF.jpg", "no image");
    const Json census = results("check-data", "--data pets");
    EXPECT_EQ(census["samples"].number(), 27);
    EXPECT_EQ(census["class_samples"].dump(), "[9,9,9]");
    EXPECT_THAT(census["skipped"].at(0)["path"].dump(), HasSubstr("pets/train/cat/"));
    EXPECT_THAT(census["layout"].dump(), testing::HasSubstr("(val); 3 classes: cat, dog, fox"));
    EXPECT_THAT(run("check-data", "--data pets").out,
                AllOf(HasSubstr("[2J"), Not(HasSubstr("\033"))));

    const Outcome trained = run("train", "--data pets --out run");
    EXPECT_THAT(trained.err, AllOf(HasSubstr("skipped pets/train/cat/"), Not(HasSubstr("\033")),
                                   Not(HasSubstr("\r")), HasSubstr("samples/s")));
    EXPECT_EQ(metrics("run", false).at(0)["samples"].number(), 21);

    for (int i = 0; i < 10; i++) {
        write_file("pets/train/dog/empty" + std::to_string(i) + ".jpg", "");
    }
    expect_failure(run("train", "--data pets --out run --overwrite"), 2, "--max-skipped");
    const Json tolerant = results("train", "--data pets --out run --overwrite --max-skipped 50%");
    EXPECT_EQ(tolerant["skipped_files"].number(), 11);
}

TEST_F(Cli, ClassesAreMatchedByName) {
    results("train", "--data pets --out run --epochs 20");
    const std::string weights = "--weights run/model.safetensors ";
    write_class("foxes/fox", 2, 3);
    EXPECT_EQ(results("eval", weights + "--data foxes")["accuracy"].number(), 1);
    expect_failure(run("eval", weights + "--data foxes --split val"), 2, "no validation part");

    write_class("foxes/wolf", 3, 3);
    expect_failure(run("eval", weights + "--data foxes"), 2, "wolf");
    expect_failure(run("train", weights + "--data foxes --out tuned"), 2, "wolf");
    results("train", weights + "--data foxes --out tuned --weights-partial");
    EXPECT_EQ(Json(read_file("tuned/run.json"))["classes"].dump(), R"(["fox","wolf"])");
}

TEST_F(Cli, PredictWritesQuotedRowsThatAgreeWithItsOutputs) {
    fs::remove_all("pets/val");
    fs::rename("pets/train/cat", "pets/train/=cat");
    results("train", "--data pets --out run --epochs 20");
    write_file("@new/a,\"b\".bmp", striped_image(0, 250));
    write_file("@new/c.bmp", striped_image(2, 250));
    const std::string flags = "--weights run/model.safetensors --data @new --batch 1 --out ";
    results("predict", flags + "p.csv");
    const std::vector<std::string> rows = split(read_file("p.csv"), '\n');
    ASSERT_THAT(rows, ElementsAre("path,class,score",
                                  testing::StartsWith(R"("./@new/a,""b"".bmp",'=cat,)"),
                                  testing::StartsWith("./@new/c.bmp,fox,")));

    results("predict", flags + "p.safetensors");
    const Tensor outputs = read_tensor("p.safetensors", "outputs");
    ASSERT_EQ(outputs.shape, "[2,3,3]");
    const auto odds = [&](size_t label) {
        const float *steps = &outputs.values[9 + label];
        return std::exp((steps[0] + steps[3] + steps[6]) / 3.0);
    };
    EXPECT_NEAR(std::stod(split(rows[2], ',')[2]), odds(2) / (odds(0) + odds(1) + odds(2)), 1e-5);

    results("predict", flags + "p.safetensors --layer spikes");
    const Tensor spikes = read_tensor("p.safetensors", "outputs");
    EXPECT_EQ(spikes.shape, "[2,3,8,4,4]");
    EXPECT_THAT(spikes.values, AllOf(Each(AnyOf(0.0F, 1.0F)), testing::Contains(1.0F)));

    expect_failure(run("predict", flags + "p.safetensors --layer spike"), 2, "\"spikes\"");
    expect_failure(run("predict", flags + "p.txt"), 2, ".csv");
    expect_failure(run("predict", flags + "nowhere/p.csv"), 2, "nowhere/p.csv");
    expect_failure(run("predict", flags + "./run/model.safetensors"), 2, "one of the inputs");
}

TEST_F(Cli, ATerminalGetsABar) {
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK);
    if (terminal < 0 || grantpt(terminal) != 0 || unlockpt(terminal) != 0) {
        GTEST_SKIP() << "no pseudo-terminals here";
    }
    setenv("TERM", "xterm", 1);
    Process training(on_model("train", "--data pets --out run"), ptsname(terminal));
    EXPECT_EQ(training.wait().status, 0);
    std::string screen;
    char byte = 0;
    while (read(terminal, &byte, 1) == 1) {
        screen += byte;
    }
    close(terminal);
    EXPECT_THAT(screen, testing::ContainsRegex("\repoch 1/1 \\[=+ +\\] +38% +loss .* left"));
}

TEST_F(Cli, DoctorTrainsOnTheCpu) {
    const Outcome outcome = Process("doctor --json").wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(Json(outcome.out)["cpu"]["tiny_step"].dump(), "\"ok\"");
}

TEST_F(Cli, EveryCommandHasHelp) {
    const std::string overview = Process("--help").wait().out;
    for (const std::string command :
         {"train", "eval", "predict", "report", "check-data", "doctor"}) {
        EXPECT_THAT(overview, HasSubstr("\n  " + command));
        const Outcome help = Process(command + " --help").wait();
        EXPECT_EQ(help.status, 0);
        EXPECT_THAT(help.out, HasSubstr("Usage: spikefit " + command));
    }
}

} // namespace
} // namespace cli
