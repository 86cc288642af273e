// What a run's folder and weights carry, and what a run says about its model.
#include "fixture.h"

namespace cli {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

Outcome command(const std::string &words) {
    return Process(words + " --device cpu --threads 1").wait();
}

double loss_of(const std::string &words) {
    const Outcome outcome = command("eval " + words + " --json");
    EXPECT_THAT(outcome.err, Not(HasSubstr("another model"))) << words;
    return Json(outcome.out)["loss"].number();
}

TEST_F(Cli, ARunsFolderOrWeightsServeAsTheModel) {
    const std::string changes = "--set layers.spikes.threshold=0.1 --timesteps 5 ";
    const double trained = results("train", changes + "--data pets --out run")["val_loss"].number();
    fs::copy("run/model.safetensors", "alone.bin");
    for (const std::string source : {"run", "run/", "run/best.safetensors", "alone.bin"}) {
        EXPECT_NEAR(loss_of(source + " --data pets"), trained, 1e-6);
    }
    EXPECT_NEAR(loss_of("net.json --weights run --data pets --set optimizer.lr=1 " + changes),
                trained, 1e-6);
    EXPECT_EQ(command("predict run --data pets --out p.csv").status, 0);
    expect_failure(command("predict run --data pets --out run/model.safetensors"), 2,
                   "one of the inputs");
    expect_failure(command("eval net.json --data pets"), 2, "missing --weights");
    expect_failure(command("eval pets --data pets"), 2, "holds no run");
    expect_failure(command("eval " SFIT_SOURCE_DIR "/tests/weights/fixtures/plain.pth --data pets"),
                   2, "not their model");
    EXPECT_THAT(command("train run --data pets --out again").err, HasSubstr("only the model"));
    const std::string onward = "train run --data pets --out run --resume --epochs 2";
    expect_failure(command(onward + " --set layers.spikes.threshold=0.2"), 2, "another model");
    EXPECT_EQ(command(onward).status, 0);
}

TEST_F(Cli, AnotherModelThanTheWeightsIsWarnedOfByKey) {
    results("train", "--set layers.spikes.threshold=0.1 --timesteps 5 --data pets --out run");
    const Outcome outcome = run("eval", "--weights run/model.safetensors --data pets");
    EXPECT_EQ(outcome.status, 0);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("warning: run/model.safetensors was trained with"),
                                   HasSubstr("layers.spikes.threshold was 0.1, and is the default"),
                                   HasSubstr("timesteps was 5, and is 3 now")));
}

TEST_F(Cli, TrainSaysWhatIsIdleOrSpare) {
    const std::string said =
        run("train", "--data pets --out run --set layers.fc.out_features=15 --truncate 3").err;
    EXPECT_THAT(said,
                AllOf(HasSubstr("15 outputs for 3 classes"), HasSubstr("population coding"),
                      HasSubstr("warning: truncate has no effect"), HasSubstr("cat, dog, fox")));
    EXPECT_THAT(run("train", "--data pets --out run --overwrite").err,
                AllOf(Not(HasSubstr("outputs for")), Not(HasSubstr("warning"))));
}

TEST_F(Cli, AWarningPlacesALayerThatHasNoName) {
    write_file("net.json", stateful_model);
    EXPECT_THAT(run("train", "--data pets --out run --set layers.2.threshold=1000").err,
                HasSubstr(R"(the leaky after "bn" (layers.2) is silent)"));
}

TEST_F(Cli, PartialWeightsNameWhatStartsAfresh) {
    results("train", "--data pets --out first --set layers.fc.out_features=10");
    const Outcome tuned =
        run("train", "--data pets --out run --steps 0 --weights first --weights-partial");
    EXPECT_THAT(tuned.err, HasSubstr(R"(afresh: "fc.weight" is [10, 128], not [3, 128])"));
    EXPECT_EQ(weights_of("run", "conv.weight"), weights_of("first", "conv.weight"));
}

// The sum overflows. Behind a neuron that leaves the loss finite, and only the update shows it.
TEST_F(Cli, WhatIsNotFiniteIsTracedToItsSamples) {
    write_file("net.json", R"({"timesteps": 1, "input": {"shape": [1, 4, 4]}, "layers": [
        {"type": "add", "inputs": ["input", "input"]}, {"type": "flatten"},
        {"type": "linear", "out_features": 2}, {"type": "lif"}]})");
    std::vector<float> inputs(16 * 16, 1);
    inputs[5 * 16] = 3e38F;
    write_file("a.safetensors", labelled_arrays(inputs));
    const std::string flags = "--data a.safetensors --batch 2 ";
    const std::string no_neuron = R"(--set layers.3={"type":"flatten"} )";
    const std::string named = "samples were a.safetensors[4], a.safetensors[5]\n";
    const std::string training = flags + "--out run --overwrite --no-shuffle --epochs 300 ";
    expect_failure(run("train", training), 1,
                   "update is not finite and the weights were not saved at step 3");
    expect_failure(run("train", training + "--accumulate 2"), 1,
                   "were a.safetensors[4], a.safetensors[5], a.safetensors[6], a.safetensors[7]\n");
    const Outcome trained = run("train", training + no_neuron + "--save-every 1");
    expect_failure(trained, 1, "loss is not finite at step 3");
    EXPECT_THAT(trained.err, AllOf(HasSubstr(named), HasSubstr("3e+38, in a.safetensors[5]")));
    expect_failure(command("eval run " + flags), 1, named);
}

TEST_F(Cli, ALongListOfTensorsIsPlannedFor) {
    std::vector<Array> tensors(8000);
    for (size_t i = 0; i < tensors.size(); i++) {
        tensors[i] = {std::string(200, 'x') + std::to_string(i) + ".mem", "F32", "[0]", ""};
    }
    write_file("many.safetensors", safetensors(tensors));
    const std::string flags = "--data pets --out run --overwrite --steps 0 --budget min ";
    EXPECT_GT(results("train",
                      flags + "--weights many.safetensors --weights-partial")["planned_peak_bytes"]
                  .number(),
              results("train", flags)["planned_peak_bytes"].number() + (4 << 20));
}

TEST_F(Cli, EitherLockKeepsARunOut) {
    write_file("run/.lock", "");
    for (const char *locked :
         {"run/.lock", "run"}) { // as another machine sees it, and as 0.1.0 does
        const int descriptor = open(locked, O_RDONLY | O_CLOEXEC);
        ASSERT_EQ(flock(descriptor, LOCK_EX), 0);
        expect_failure(run("train", "--data pets --out run"), 2, "another run");
        close(descriptor);
    }
}

TEST_F(Cli, WhatKilledRunsLeftIsClearedAway) {
    for (const std::string name : {".lock", "run.json.partial", "run.json.123.partial",
                                   "best.safetensors.partial", "notes.partial"}) {
        write_file("run/" + name, std::string(10000, 'x'));
    }
    results("train", "--data pets/train --out run");
    std::vector<std::string> names;
    for (const fs::directory_entry &file : fs::directory_iterator("run")) {
        names.push_back(file.path().filename());
    }
    EXPECT_THAT(names,
                testing::UnorderedElementsAre("run.json", "metrics.jsonl", "model.safetensors",
                                              "checkpoint.safetensors", "notes.partial"));
    EXPECT_EQ(Json(read_file("run/run.json"))["batch"].number(), 8);
}

using SlowDisk = Cli;

TEST_F(SlowDisk, FlushesThatOutlastTheTimeOutLoseNothing) {
    if (!fs::exists(SFIT_MPIRUN)) {
        GTEST_SKIP() << "built without MPI";
    }
    // A sanitizer expects its own library to come first, and Open MPI leaks.
    const std::string slowly =
        "LD_PRELOAD=" SFIT_SLOW_DISK
        " ASAN_OPTIONS=verify_asan_link_order=0:detect_leaks=0 " SFIT_PROGRAM " ";
    const Outcome outcome =
        Process(slowly + on_model("train", "--data pets --out run --steps 1 --ranks 2 --timeout 3"),
                "", "/usr/bin/env")
            .wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(count_of(outcome.err, "a slow flush"), 4U); // settings, metrics, checkpoint, weights
    EXPECT_TRUE(fs::exists("run/checkpoint.safetensors"));
}

// The files are release 0.1.0's own: see make_released_runs.py.
class Released : public Cli {
  protected:
    void SetUp() override {
        Cli::SetUp();
        fs::copy(SFIT_FIXTURES "/0.1.0", ".", fs::copy_options::recursive);
    }

    static Outcome resume(const std::string &name, const std::string &flags) {
        return Process(read_file(name + ".arguments") + " --resume --out " + name + " " + flags)
            .wait();
    }

    // In two goes, since the second starts from a checkpoint of today's.
    static void expect_the_same_end(const std::string &name, const std::string &warning) {
        for (const char *length : {"--steps 4", "--steps 6"}) {
            const Outcome outcome = resume(name, length);
            ASSERT_EQ(outcome.status, 0) << outcome.err;
            EXPECT_THAT(outcome.err, testing::ContainsRegex("warning: [^\n]*" + warning));
        }
        EXPECT_THAT(column(metrics(name, true), "loss"),
                    testing::Pointwise(testing::DoubleNear(1e-4),
                                       column(metrics(name + "-whole", true), "loss")));
    }
};

TEST_F(Released, ARunsFolderServesAsTheModel) {
    const std::string data = " --data parts/train.safetensors";
    const std::string weights = "flat.json --weights shards/model.safetensors" + data;
    EXPECT_EQ(loss_of("shards" + data),
              loss_of(weights + " --timesteps 5 --set layers.spikes.v_threshold=0.1"));
    EXPECT_THAT(command("eval " + weights).err, HasSubstr("layers.spikes.v_threshold was 0.1"));
}

TEST_F(Released, ARunKeepsItsReadingOfTheData) {
    expect_the_same_end("shards", "0\\.1\\.0");
}

TEST_F(Released, ARunAndItsWeightsKeepASplitThatCountedAnnotations) {
    const double validated = metrics("annotated", false).back()["val_loss"].number();
    EXPECT_NEAR(loss_of("annotated --data notes"), validated, 1e-5);
    expect_the_same_end("annotated", "left out as annotations: 2");
}

TEST_F(Released, ARunKeepsItsInstalledModel) {
    expect_failure(resume("installed", "--set optimizer.lr=1"), 2, "has changed; undo");
    expect_failure(resume("installed", "--accumulate 2"), 2, "has changed; undo");
    expect_the_same_end("installed", "input.resize");
}

TEST_F(Released, ItsCheckpointAloneResumesWithAModelThatHasGainedResize) {
    fs::remove("installed/run.json");
    EXPECT_THAT(resume("installed", "--steps 3").err, HasSubstr("resuming after step 2"));
}

} // namespace
} // namespace cli
