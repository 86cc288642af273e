/* What eval reports beside the loss, and the recipes as a user runs them. */
#include "fixture.h"

namespace cli {
namespace {

using testing::HasSubstr;

using Figures = Cli;

const char *const counted_model = R"({
  "timesteps": 2, "input": {"shape": [1, 4, 4]},
  "layers": [
    {"type": "conv2d", "name": "<i>\"conv\"", "out_channels": 2, "kernel_size": 3, "padding": 1},
    {"type": "leaky", "name": "always", "beta": 0.5, "threshold": -99, "reset_mechanism": "none"},
    {"type": "flatten"},
    {"type": "linear", "name": "fc", "out_features": 6}
  ]
})";

/* An image's stripe is 4 pixels, which meet 10 taps across. At the image's edge they meet 2 taps
 * down, and otherwise 3. Each tap has 2 weights, and there are 2 steps. */
TEST_F(Figures, OperationsAreCountedByLayerAndKeptForThePage) {
    write_file("net.json", counted_model);
    results("train", "--data pets --out run --steps 0");
    const Json found =
        results("eval", "--weights run --data pets --activity --batch 4 --budget min");
    const double macs = 10 * (2 + 3 + 3) / 3.0 * 2 * 2;
    const double synops = 32 * 6 * 2;
    EXPECT_NEAR(found["macs"].number(), macs, 1e-9);
    EXPECT_EQ(found["synops"].number(), synops);
    EXPECT_NEAR(found["energy_joules"].number() * 1e12, 0.9 * synops + 4.6 * macs, 1e-9);
    EXPECT_EQ(found["firing_rates"].dump(), R"({"always":1.0})");
    EXPECT_EQ(found["operations"]["fc"]["synops"].number(), synops);
    EXPECT_EQ(found["operations"]["<i>\"conv\""]["macs"].number(), found["macs"].number());

    ASSERT_EQ(Process("report run").wait().status, 0);
    EXPECT_THAT(read_file("run/report.html"), HasSubstr("\"confusion\":"));
    EXPECT_THAT(read_file("run/report.html"), testing::Not(HasSubstr("<i>")));
    EXPECT_FALSE(results("eval", "--weights run --data pets").has("synops"));
    results("train", "--data pets --out run --steps 0 --overwrite");
    EXPECT_FALSE(fs::exists("run/evaluation.json"));
}

TEST_F(Figures, ClassesAreScoredByNameAndTheirNamesStayText) {
    fs::rename("pets/train/cat", "pets/train/=cat,\"a\"");
    fs::remove_all("pets/val/cat");
    results("train", "--data pets --out run --epochs 6");
    fs::remove_all("pets/val/fox/1.bmp");
    write_file("pets/val/dog/fox.bmp", striped_image(2, 255));
    const Json found = results("eval", "--weights run --data pets --confusion c.csv --batch 3");
    EXPECT_EQ(read_file("c.csv"), "class,\"'=cat,\"\"a\"\"\",dog,fox\n"
                                  "\"'=cat,\"\"a\"\"\",0,0,0\n"
                                  "dog,0,2,1\n"
                                  "fox,0,0,1\n");
    EXPECT_EQ(found["accuracy"].number(), 0.75);
    EXPECT_EQ(found["top5_accuracy"].number(), 1);
    EXPECT_EQ(found["class_accuracy"]["=cat,\"a\""].dump(), "null");
    EXPECT_NEAR(found["class_accuracy"]["dog"].number(), 2.0 / 3, 1e-12);
    EXPECT_FALSE(found.has("mean_iou"));

    const std::string flags = "--weights run --data pets --confusion ";
    expect_failure(run("eval", flags + "run/model.safetensors"), 2, "ending in .csv");
    expect_failure(run("eval", flags + "nowhere/c.csv"), 2, "cannot write nowhere/c.csv");
    write_file("net.json", sequence_model);
    write_file("clips.safetensors", clips(2, 3));
    results("train", "--data clips.safetensors --out dense --steps 0");
    expect_failure(run("eval", "--weights dense --data clips.safetensors --confusion c.csv"), 2,
                   "needs labels or masks");
}

TEST_F(Figures, PredictedRowsSayWhichSampleTheyAre) {
    results("train", "--data pets --out run --steps 0");
    write_file("pets/val/cat/0.bmp", "damaged");
    results("predict", "--weights run --data pets --out o.safetensors --batch 2");
    const std::string file = read_file("o.safetensors");
    const std::string names = "pets/val/cat/1.bmp|pets/val/dog/0.bmp|pets/val/dog/1.bmp|"
                              "pets/val/fox/0.bmp|pets/val/fox/1.bmp";
    std::string ending = bytes_of<int64_t>({22, 23, 24, 25, 26}) + names;
    std::replace(ending.begin(), ending.end(), '|', '\0');
    EXPECT_THAT(file, testing::EndsWith(ending));
    EXPECT_THAT(file, HasSubstr(R"("indices":{"dtype":"I64","shape":[5])"));
    EXPECT_THAT(file, HasSubstr(R"("names":{"dtype":"U8","shape":[94])"));
    EXPECT_EQ(read_tensor("o.safetensors", "outputs").shape, "[5,3,3]");
}

TEST_F(Figures, RowsOfTwoPartsInOneFileHaveDifferentNames) {
    fs::copy_file(SFIT_FIXTURES "/../../data/fixtures/sets/keras.npz", "k.npz");
    const std::string data = "--set input.shape=[1,4,5] --data k.npz ";
    results("train", data + "--out run --steps 0");
    results("predict", data + "--weights run --split all --out p.csv");
    const std::vector<std::string> rows = split(read_file("p.csv"), '\n');
    ASSERT_EQ(rows.size(), 9U);
    EXPECT_THAT(rows[1], testing::StartsWith("k.npz:x_train[0],"));
    EXPECT_THAT(rows[7], testing::StartsWith("k.npz:x_test[0],"));
}

TEST_F(Figures, LooseImagesToPredictAreNotSaidToBeForTraining) {
    results("train", "--data pets --out run --steps 0");
    const Outcome outcome = run("predict", "--weights run --data pets/val/cat --out p.csv");
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("loose images: 2 samples\n"));
}

const char *const segmenting_model = R"({
  "timesteps": 2, "input": {"shape": [1, 4, 4]},
  "layers": [
    {"type": "conv2d", "name": "conv", "out_channels": 4, "kernel_size": 1, "bias": false},
    {"type": "batch_norm", "name": "bn"},
    {"type": "leaky", "beta": 0.5},
    {"type": "conv2d", "name": "fc", "out_channels": 2, "kernel_size": 1}
  ],
  "loss": {"ignore_index": 9, "weight": [1, 3], "firing_rate": {"weight": 0.1, "target": 0.2}},
  "optimizer": {"type": "adamw", "lr": 0.05, "eps": 0.001, "no_decay": true, "accumulate": 2,
                "groups": [{"params": "fc", "lr": 0.1}]},
  "schedule": {"type": "cosine", "length": 8}
})";

/* The stripe is class 1, and a few pixels that differ from mask to mask are ignored. */
void write_stripes() {
    for (int i = 0; i < 13; i++) {
        const std::string part = i < 10 ? "/train/" : "/val/";
        std::string mask(16, '\0');
        mask.replace(12 - 4 * (i % 4), 4, 4, '\1').replace(i, i % 3, i % 3, '\11');
        write_file("stripes/images" + part + std::to_string(i) + ".bmp", striped_image(i % 4, 250));
        write_file("stripes/masks" + part + std::to_string(i) + ".pgm", "P5 4 4 255 " + mask);
    }
    write_file("net.json", segmenting_model);
}

TEST_F(Figures, MasksAreLearnedScoredAndResumedWithAWholeRecipe) {
    write_stripes();
    const std::string job = "--data stripes --batch 3 --resume ";
    const Json trained = results("train", job + "--out whole --epochs 8");
    EXPECT_EQ(trained["best_val_mean_iou"].number(), 1);
    results("train", job + "--out run --steps 3");
    results("train", job + "--out run --epochs 8");
    expect_same_bits("run", "whole");

    const Json found = results("eval", "--weights run --data stripes --confusion c.csv --batch 2");
    EXPECT_EQ(found["mean_iou"].number(), 1);
    EXPECT_EQ(found["class_iou"].dump(), R"({"0":1,"1":1})");
    EXPECT_NEAR(found["loss"].number(), trained["val_loss"].number(), 1e-6);
    EXPECT_EQ(read_file("c.csv"), "class,0,1\n0,33,0\n1,0,12\n");
    EXPECT_EQ(results("check-data", "--data stripes")["targets"].text(), "masks");
    EXPECT_THAT(run("check-data", "--data stripes --set loss.mask_values=[0,255]").err,
                HasSubstr("the first 13 masks have only one class"));
}

TEST_F(Figures, AreTheSameOnSeveralRanks) {
    if (!fs::exists(SFIT_MPIRUN)) {
        GTEST_SKIP() << "built without MPI";
    }
    setenv("LSAN_OPTIONS", "detect_leaks=0", 1); /* Open MPI leaks */
    write_stripes();
    results("train", "--data stripes --out run --steps 2 --batch 3");
    const std::string job = "--weights run --data stripes --split all --activity --batch 4 ";
    const Json alone = results("eval", job + "--confusion alone.csv");
    const Json shared = results("eval", job + "--confusion shared.csv --ranks 3");
    unsetenv("LSAN_OPTIONS");
    EXPECT_EQ(read_file("shared.csv"), read_file("alone.csv"));
    EXPECT_NEAR(shared["loss"].number(), alone["loss"].number(), 1e-6);
    for (const char *key :
         {"samples", "mean_iou", "class_accuracy", "firing_rates", "operations"}) {
        EXPECT_EQ(shared[key].dump(), alone[key].dump()) << key;
    }
}

TEST_F(Figures, MistakesInARecipeAreNamed) {
    const std::pair<const char *, const char *> mistakes[] = {
        {R"(optimizer.groups=[{"params":"cnov"}])", R"(matches "cnov"; did you mean "conv"?)"},
        {R"(optimizer.groups=[{"params":"*"},{"params":"fc"}])", "group 1: all that \"fc\""},
        {R"(optimizer={"lr":0,"groups":[{"params":"fc","lr":1}]})", "therefore cannot be 0"},
        {R"(optimizer.groups={"params":"fc"})", "\"groups\" must be a list"},
        {"loss.weight=[1,2]", "a list of 3 numbers"},
        {"loss.weight=[1,-2,1]", "has -2 for class 1"},
        {"loss.ignore_index=255", "is for masks"},
        {R"(loss={"type":"ce_count_loss","num_classes":2})", "a divisor of the last layer's 3"},
        {R"(loss={"type":"mse_count_loss","population_code":true})", "\"num_classes\" is missing"},
        {R"(loss.firing_rate={"weight":1,"layers":"fc"})", "no layer that spikes matches \"fc\""},
    };
    for (const auto &[setting, message] : mistakes) {
        expect_failure(run("train", std::string("--data pets --out run --set ") + setting), 2,
                       message);
    }
    const std::string idle =
        "--data pets --set layers.bn.frozen=true --set optimizer.no_decay=true "
        R"(--set loss={"type":"tet","over_time":"sum"})";
    EXPECT_THAT(run("check-data", idle).err,
                testing::AllOf(HasSubstr("add \"statistics\": \"running\""),
                               HasSubstr("no_decay has no effect"),
                               HasSubstr("over_time has no effect")));
}

TEST_F(Figures, ARunAsItsOwnModelNamesTheKeyThatChanged) {
    results("train", "--data pets --out run --steps 1 --timesteps 5");
    const std::string again = "train run --device cpu --threads 1 --data pets --out run --resume ";
    expect_failure(Process(again + "--set optimizer.lr=1").wait(), 2, "\"optimizer\" has changed");
    expect_failure(Process(again + "--set timesteps=6").wait(), 2, "--timesteps 5, not 6");
    EXPECT_EQ(Process(again + "--steps 2").wait().status, 0);
}

} // namespace
} // namespace cli
