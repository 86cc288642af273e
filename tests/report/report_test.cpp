// Runs the real memplan program, through a shell, in a folder of its own.
#include "tests/cli/harness.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace {

namespace fs = std::filesystem;
using cli::Json;
using cli::Outcome;
using std::string;
using std::to_string;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr const char *hostile_name = "</script><!--<img id=injected src=x>";

class Report : public testing::Test {
  protected:
    void SetUp() override {
        string pattern = fs::temp_directory_path() / "memplan-XXXXXX";
        ASSERT_NE(mkdtemp(pattern.data()), nullptr);
        folder = pattern;
        fs::copy(SFIT_SOURCE_DIR "/tests/report/hostile.json", folder);
    }
    void TearDown() override {
        fs::remove_all(folder);
    }

    string read(const fs::path &name) const {
        return cli::read_file(folder / name);
    }

    Outcome shell(const string &commands) const {
        const string script =
            R"(cd "$1"; exec >.out 2>.err; memplan() { "$0" "$@"; }; )" + commands;
        const std::vector<const char *> words = {"bash",  "-c",           script.c_str(),
                                                 MEMPLAN, folder.c_str(), nullptr};
        pid_t child = 0;
        int status = -1;
        if (posix_spawnp(&child, "bash", nullptr, nullptr, const_cast<char *const *>(words.data()),
                         environ) == 0) {
            waitpid(child, &status, 0);
        }
        return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read(".out"), read(".err")};
    }

    // On the CPU, whatever the machine has, unless the flags go on to name a device.
    Outcome memplan(const string &flags) const {
        return shell("memplan --device cpu --threads 2 " + flags);
    }

    Json plan(const string &flags, int status = 0) const {
        const Outcome outcome = memplan("--json " + flags);
        EXPECT_EQ(outcome.status, status) << flags << "\n" << outcome.err;
        return Json(outcome.out);
    }

    // Plans with exactly the words that a printed `train` command gives the shell.
    Json replan(const string &command) const {
        const Outcome outcome =
            shell(R"(spikefit() { memplan --json "$2" "${@:7}"; }; )" + command);
        EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.err;
        return Json(outcome.out);
    }

    void expect_remedies_fit(const Json &report) const {
        for (const Json &remedy : report["remedies"].items()) {
            EXPECT_THAT(remedy["command"].text(), HasSubstr(remedy["flag"].text()));
            EXPECT_EQ(replan(remedy["command"].text())["peak_bytes"].number(),
                      remedy["peak_bytes"].number());
        }
    }

    // A budget that is `share` of the way from one step's least to a larger step's.
    string budget_between(const string &small, const string &large, double share) const {
        const double low = plan(small + " --budget min")["peak_bytes"].number();
        const double high = plan(large + " --budget min")["peak_bytes"].number();
        return " --budget " + to_string(static_cast<int64_t>(low + share * (high - low))) + "B";
    }

    fs::path folder;
};

std::vector<string> column(const Json &list, const char *key) {
    std::vector<string> values;
    for (const Json &item : list.items()) {
        values.push_back(item[key].text());
    }
    return values;
}

TEST_F(Report, RefusesBadArgumentsAndNamesTheFix) {
    const std::vector<std::pair<string, string>> cases = {
        {"", "missing MODEL"},
        {"vgg", "installed are dvs-vgg, fashion, fashion-recipe, ms-resnet18"},
        {"./absent.json", "absent.json"},
        {"fashion vgg16", "unexpected argument 'vgg16'"},
        {"fashion --bugdet 1G", "did you mean --budget?"},
        {"fashion --batch-size=4", "did you mean --batch?"},
        {"fashion --quux", "unknown flag '--quux'\n"},
        {"fashion --batch", "--batch: needs a value"},
        {"fashion --html --json", "--html: needs a value"},
        {"fashion --batch 0", "from 1 to"},
        {"fashion --batch -3", "not '-3'"},
        {"fashion --batch 8x", "not '8x'"},
        {"fashion --timesteps 99999999999999999999", "whole number"},
        {"fashion --json=yes", "takes no value"},
        {"fashion --budget lots", "not a size"},
        {"fashion --budget 0", "'min'"},
        {"fashion --budget min --max-batch", "need a size"},
        {"fashion --precision fp", "fp32|bf16|fp16"},
        {"fashion --card gtx", "v100-32gb"},
        {"fashion --card t4", "--device cpu"},
        {"fashion --ranks 0", "from 1 to"},
        {"fashion --zero 4", "auto|0|1|2|3"},
        {"fashion --ranks 2 --measure", "spikefit train --ranks 2"},
        {"fashion --offload", "on a CPU"},
        {"fashion --set optimizer.lrr=1", "lrr"},
        {"fashion --html absent/plan.html", "cannot create absent/plan.html"},
        {"hostile.json --html ./hostile.json", "is the model file"},
    };
    for (const auto &[flags, message] : cases) {
        const Outcome outcome = memplan(flags);
        EXPECT_EQ(outcome.status, 2) << flags;
        EXPECT_THAT(outcome.err, HasSubstr(message)) << flags;
    }
}

TEST_F(Report, PrintsHelpAndVersionAndNoticesAFullDisk) {
    const Outcome help = memplan("--help");
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr("--budget SIZE"));
    EXPECT_THAT(help.out, HasSubstr("--zero"));
    EXPECT_THAT(memplan("--version").out, testing::MatchesRegex("memplan [0-9.]+\n"));
    EXPECT_EQ(memplan("fashion >/dev/full").status, 1);
    EXPECT_EQ(memplan("fashion --html /dev/full").status, 1);
}

TEST_F(Report, FindsAnInstalledModelUnlessAFileHasItsName) {
    fs::create_directory(folder / "fashion");
    EXPECT_EQ(plan("fashion")["timesteps"].number(), 4);
    fs::copy(folder / "hostile.json", folder / "vgg16");
    EXPECT_EQ(plan("vgg16")["timesteps"].number(), 3);
}

TEST_F(Report, FiguresAgreeWhetherOrNotTheStepFits) {
    for (const auto &[budget, fits] : {std::pair{"'3 gb'", true}, {"min", true}, {"1M", false}}) {
        const Json report = plan(string("fashion --ranks 1 --budget=") + budget, fits ? 0 : 3);
        const double peak = report["peak_bytes"].number();
        EXPECT_EQ(report["fits"].text(), fits ? "true" : "false");
        EXPECT_EQ(report["host_peak_bytes"].number(), peak);
        EXPECT_EQ(report["arena_bytes"].number() + report["reserve_bytes"].number(), peak);
        EXPECT_LE(report["live_bytes"].number(), report["arena_bytes"].number());
        double by_kind = 0;
        for (const Json &bytes : report["kinds"].items()) {
            by_kind += bytes.number();
        }
        EXPECT_EQ(by_kind, report["live_bytes"].number());
        EXPECT_LE(report["min_peak_bytes"].number(), peak);
        EXPECT_GE(report["forward_passes"].number(), 1);
        EXPECT_FALSE(report["curve"].items().empty());
    }
}

TEST_F(Report, TerminalReportAnswersTheQuestion) {
    const Outcome fits = memplan("fashion --budget 1G");
    EXPECT_THAT(fits.out, StartsWith("fashion fits in 1.00GiB"));
    for (const char *part : {"--batch 8", "Memory at the peak", "weights", "conv2", "64x7x7",
                             "keeping everything", "spikefit train fashion"}) {
        EXPECT_THAT(fits.out, HasSubstr(part));
    }
    EXPECT_EQ(fits.err, "");

    const Outcome refused = memplan("fashion --budget 1M");
    EXPECT_EQ(refused.status, 3);
    EXPECT_THAT(refused.out, StartsWith("fashion does not fit in 1.00MiB"));
    EXPECT_THAT(refused.out, ContainsRegex("--batch 1 +not enough"));
    EXPECT_EQ(memplan("fashion --budget " + refused.err.substr(refused.err.rfind(' '))).status, 0);
}

TEST_F(Report, PlansForACardThatIsNotHere) {
    const Json report(shell("memplan fashion --card V100-16GB --json").out);
    EXPECT_EQ(report["device"].text(), "cuda");
    EXPECT_NEAR(report["budget_bytes"].number() / (1 << 30), 15.77, 0.001);
    EXPECT_THAT(column(report["assumed"], "flag"), testing::Contains("--budget 15.77GiB"));
}

TEST_F(Report, ABudgetAboveTheCardsMemoryIsLoweredToIt) {
    const string step = "fashion --device cuda --card rtx-2080ti --budget 24GB --batch ";
    const Json small = plan(step + "8");
    EXPECT_NEAR(small["budget_bytes"].number() / (1 << 30), 10.57, 0.001);
    EXPECT_EQ(small["asked_budget_bytes"].number() / (1 << 30), 24);
    EXPECT_EQ(replan(small["command"].text())["asked_budget_bytes"].text(), "null");

    const Outcome large = memplan(step + "8000000");
    EXPECT_EQ(large.status, 3);
    EXPECT_THAT(large.out, StartsWith("fashion does not fit in 10.57GiB"));
    EXPECT_THAT(large.out, HasSubstr("A budget of 24.00GiB is more than rtx-2080ti has"));
    EXPECT_THAT(large.err, HasSubstr("all that the card has"));
}

TEST_F(Report, EveryStagesPeakIsABudgetThatFits) {
    for (const string threads : {"1", "2"}) {
        const Json report = plan("dvs-vgg --ranks 4 --batch 32 --budget min --threads " + threads);
        for (const Json &stage : report["stages"].items()) {
            EXPECT_EQ(stage["peak_bytes"].number(), stage["min_peak_bytes"].number());
        }
    }
}

TEST_F(Report, FewerThreadsAreARemedy) {
    const string step = "hostile.json --threads ";
    const Json report = plan(step + "96" + budget_between(step + "10", step + "11", 0.5), 3);
    EXPECT_THAT(column(report["remedies"], "flag"), testing::Contains("--threads 10"));
    expect_remedies_fit(report);
}

TEST_F(Report, FlagsReachTheDocumentedLimits) {
    for (const auto &[flag, most] :
         {std::pair{"timesteps", 100000000}, {"threads", 4096}, {"ranks", 1 << 20}}) {
        const string step = string("hostile.json --budget min --") + flag + " ";
        EXPECT_EQ(plan(step + to_string(most))[flag].number(), most);
        EXPECT_EQ(memplan(step + to_string(most + 1)).status, 2);
    }
}

TEST_F(Report, RemediesAreRankedAndReallyFit) {
    const string step = "hostile.json --device cuda --card a100-40gb --timesteps 16 --batch ";
    const string batch = "262144"; // so that half of it frees more than NCCL takes
    const string budget = budget_between(step + "1", step + batch, 0.97);
    const Json report = plan(step + batch + budget, 3);
    const std::vector<Json> remedies = report["remedies"].items();
    ASSERT_THAT(column(report["remedies"], "change"),
                ElementsAre("budget", "batch", "accumulate", "timesteps", "ranks"));
    EXPECT_THAT(column(report["not_enough"], "change"), testing::Contains("precision"));
    // The model has no batch norm, so accumulating gives the same gradients.
    EXPECT_THAT(column(report["remedies"], "changes_results"),
                ElementsAre("false", "true", "false", "true", "false"));
    expect_remedies_fit(report);
    EXPECT_EQ(remedies[4]["flag"].text(), "--ranks 2");
}

TEST_F(Report, AccumulatingKeepsTheSamplesOfAnUpdate) {
    const string step = "fashion --threads 1 --accumulate 2 --batch ";
    const Json report = plan(step + "120" + budget_between(step + "34", step + "35", 0.5), 3);
    EXPECT_THAT(column(report["remedies"], "flag"), testing::Contains("--batch 30 --accumulate 8"));
    expect_remedies_fit(report);
}

TEST_F(Report, NormsOverAllStepsAreNamedWhereTheyAreTheCause) {
    const string step = "dvs-vgg --threads 1 --batch 2 --timesteps 1000 --budget 1GiB";
    const Json report = plan(step, 3);
    EXPECT_EQ(column(report["remedies"], "flag").back(), "--set 'layers.*.statistics=per_step'");
    expect_remedies_fit(report);
    const Json short_one = plan("dvs-vgg --threads 1 --batch 2 --timesteps 1 --budget 50MiB", 3);
    EXPECT_THAT(column(short_one["not_enough"], "change"), Not(testing::Contains("statistics")));
}

TEST_F(Report, CountsTheBackwardWorkAndExplainsItsWords) {
    const string step = "vgg16 --threads 2 --budget 2GiB";
    const Json report = plan(step);
    EXPECT_GT(report["backward_passes"].number(), 1);
    EXPECT_EQ(report["blocks"].items()[1]["run"].number(), 0);
    const string text = memplan(step).out;
    for (const char *word : {"stream", "run", "hoisted", "tiles", "updates"}) {
        EXPECT_THAT(text, ContainsRegex(string("What the choices mean\n.*  ") + word + "  "));
    }
    EXPECT_THAT(text, HasSubstr("the arena: one allocation"));
    EXPECT_THAT(text, Not(HasSubstr("chunks")));
    EXPECT_THAT(shell("memplan vgg16 --card h100 --batch 512").out,
                ContainsRegex("launches move [0-9]{4,} GB"));
}

TEST_F(Report, RanksRemedyIsTheFewestThatFit) {
    const string step = "hostile.json --timesteps 16 --batch 4096 --ranks ";
    const string budget = budget_between(step + "5", step + "4", 0.5);
    const Json ranks = plan(step + "1" + budget, 3)["remedies"].items().back();
    EXPECT_EQ(ranks["flag"].text(), "--ranks 5");
    EXPECT_THAT(ranks["note"].text(), HasSubstr("for each rank"));
    EXPECT_EQ(replan(ranks["command"].text())["peak_bytes"].number(), ranks["peak_bytes"].number());
}

TEST_F(Report, ComparesTheStagesAndChoosesTheFastestThatFits) {
    const string step = "vgg16 --ranks 4 --budget 1.25GiB";
    const Json report = plan(step);
    const Json stages = report["stages"];
    ASSERT_THAT(column(stages, "zero"), ElementsAre("0", "1", "2", "3"));
    EXPECT_EQ(stages.at(0)["fits"].text(), "false");
    EXPECT_EQ(stages.at(3)["fits"].text(), "true");
    for (const Json &stage : stages.items()) {
        const bool chosen = stage["zero"].number() == report["zero"].number();
        EXPECT_EQ(stage["chosen"].text(), chosen ? "true" : "false");
        EXPECT_TRUE(!chosen || stage["peak_bytes"].number() == report["peak_bytes"].number());
        EXPECT_TRUE(stage["fits"].text() == "false" ||
                    stage["seconds"].number() >= report["seconds"].number());
    }
    EXPECT_THAT(report["command"].text(), HasSubstr("--ranks 4 --zero " + report["zero"].text()));
    EXPECT_EQ(replan(report["command"].text())["peak_bytes"].number(),
              report["peak_bytes"].number());

    const Outcome named = memplan(step + " --zero 0");
    EXPECT_EQ(named.status, 3);
    EXPECT_THAT(named.out, ContainsRegex("\n  0 +nothing [^\n]* does not fit\n"));
    EXPECT_THAT(named.out, ContainsRegex("first\n  --zero auto +fits"));
}

TEST_F(Report, RoomyStagesExchangeWhatZeroDoes) {
    const Json report = plan("vgg16 --ranks 4 --budget 1TiB");
    const double psi_bytes = report["parameters"].number() * sizeof(float);
    for (const auto &[stage, multiple] : {std::pair{0, 2}, {1, 2}, {2, 2}, {3, 3}}) {
        EXPECT_NEAR(report["stages"].at(stage)["exchanged_bytes"].number() / psi_bytes, multiple,
                    0.05 * multiple)
            << "stage " << stage;
    }
}

TEST_F(Report, PlansForThousandsOfRanksAndCountsTheIdle) {
    const Json report = plan("vgg16 --device cuda --no-offload --ranks 4096 --batch 8192");
    EXPECT_EQ(report["rank_batch"].number(), 2);
    EXPECT_EQ(report["idle_ranks"].number(), 0);
    const Json stages = report["stages"];
    EXPECT_LT(stages.at(3)["min_peak_bytes"].number(),
              stages.at(0)["min_peak_bytes"].number() -
                  2 * report["parameters"].number() * sizeof(float));
    const Outcome idle = memplan("fashion --budget 1G --ranks 4096");
    EXPECT_EQ(idle.status, 0);
    EXPECT_THAT(idle.out, HasSubstr("4088 would idle"));
}

TEST_F(Report, OffloadsWhenAskedOrWhenNothingElseFits) {
    const string step = "vgg16 --batch 8 --device cuda";
    const Json asked = plan(step + " --budget 3GiB --offload");
    const double moments = 2 * asked["parameters"].number() * sizeof(float);
    EXPECT_LE(asked["peak_bytes"].number(), 3.0 * (1 << 30));
    EXPECT_NEAR(asked["offloaded_bytes"].number(), moments, 0.01 * moments);
    EXPECT_GT(asked["host_peak_bytes"].number(), moments);
    EXPECT_EQ(asked["offload_is_fallback"].text(), "false");
    EXPECT_EQ(replan(asked["command"].text())["peak_bytes"].number(), asked["peak_bytes"].number());
    EXPECT_EQ(plan(step)["offloaded_bytes"].number(), 0);

    const string tight = step + budget_between(step + " --offload", step + " --no-offload", 0.9);
    const Json fallback = plan(tight);
    EXPECT_EQ(fallback["offload_is_fallback"].text(), "true");
    EXPECT_EQ(replan(fallback["command"].text())["peak_bytes"].number(),
              fallback["peak_bytes"].number());
    EXPECT_LT(plan(tight + " --offload")["seconds"].number(), fallback["seconds"].number());
    EXPECT_THAT(memplan(tight).out, ContainsRegex("pinned\n.*--offload would plan for speed"));
}

TEST_F(Report, ThreeBillionParametersNeedOffloadingOrSeveralCards) {
    const string step = "vgg16-3b --device cuda --card v100-32gb --no-offload";
    const Json one = plan(step, 3);
    EXPECT_GE(one["parameters"].number(), 3e9);
    EXPECT_THAT(column(one["remedies"], "change"), ElementsAre("offload", "card", "ranks"));
    expect_remedies_fit(one);
    const Json eight = plan(step + " --ranks 8");
    EXPECT_EQ(eight["offloaded_bytes"].number(), 0);
    EXPECT_THAT(column(eight["stages"], "fits"), ElementsAre("false", "true", "true", "true"));
    EXPECT_THAT(eight["command"].text(), HasSubstr("--no-offload"));
}

TEST_F(Report, LargestValuesFitAndTheNextDoNot) {
    for (const string axis : {"batch", "timesteps"}) {
        const string flag = " --" + axis + " ";
        const string step = "hostile.json" + budget_between("hostile.json" + flag + "50",
                                                            "hostile.json" + flag + "500", 0.5);
        const Json report = plan(step + " --max-" + axis);
        const auto largest = static_cast<int64_t>(report[("max_" + axis).c_str()].number());
        EXPECT_GT(largest, 50);
        EXPECT_EQ(report[axis.c_str()].number(), largest);
        EXPECT_LE(plan(step + flag + to_string(largest))["forward_passes"].number(), 8);
        const Json next(memplan(step + " --json" + flag + to_string(largest + 1)).out);
        EXPECT_TRUE(next["fits"].text() == "false" || next["forward_passes"].number() > 8);
    }
    EXPECT_EQ(plan("fashion --budget 1M --max-batch", 3)["max_batch"].number(), 0);
}

TEST_F(Report, PrintedCommandGivesTheSamePlanThroughAShell) {
    const string name = "it's $(touch ran) `touch ran` \x1b[2J\n\xff.json";
    fs::copy(folder / "hostile.json", folder / name);
    const Json report = plan("it* --batch 5 --set timesteps=7 --set 'input.shape=[2, 9, 9]'");
    const string command = report["command"].text();
    EXPECT_EQ(command.find_first_of("\x1b\n"), string::npos);
    const Json again = replan(command);
    EXPECT_EQ(again["timesteps"].number(), 7);
    EXPECT_EQ(again["peak_bytes"].number(), report["peak_bytes"].number());
    EXPECT_EQ(again["budget_bytes"].number(), report["budget_bytes"].number());
    EXPECT_TRUE(again["assumed"].items().empty());
    EXPECT_FALSE(fs::exists(folder / "ran"));
}

TEST_F(Report, PrintedCommandTrainsWithThePrintedPeak) {
    cli::write_file(folder / "PATH", cli::labelled_arrays(std::vector<float>(6 * 16, 0.5F)));
    const Json report = plan("fashion --set 'input.shape=[1,4,4]' --batch 3 --budget min");
    const string programs = fs::path(SFIT_PROGRAM).parent_path();
    const Outcome trained = shell("PATH='" + programs + "' " + report["command"].text());
    ASSERT_EQ(trained.status, 0) << trained.err;
    EXPECT_EQ(Json(read("DIR/run.json"))["peak_bytes"].number(), report["peak_bytes"].number());
}

TEST_F(Report, ShowsFrozenLayersAccumulationAndTruncation) {
    const string flags =
        "fashion --budget 1G --set layers.conv1.frozen=true --accumulate 4 --truncate ";
    const Json usual = plan("fashion --budget 1G");
    const Json report = plan(flags + "3");
    const double frozen = usual["blocks"].at(0)["layers"].at(0)["parameters"].number();
    EXPECT_GT(frozen, 0);
    EXPECT_EQ(report["frozen_parameters"].number(), frozen);
    EXPECT_EQ(report["parameters"].number(), usual["parameters"].number() - frozen);
    EXPECT_LT(report["kinds"]["optimizer"].number(), usual["kinds"]["optimizer"].number());
    EXPECT_EQ(plan(flags + "4")["truncate"].text(), "null");
    const Json again = replan(report["command"].text());
    for (const char *key : {"peak_bytes", "frozen_parameters", "accumulate", "truncate"}) {
        EXPECT_EQ(again[key].text(), report[key].text()) << key;
    }
    for (const char *part :
         {"conv2d(frozen)", "4 batches to an update", "windows of 3 timesteps"}) {
        EXPECT_THAT(memplan(flags + "3").out, HasSubstr(part));
    }
}

TEST_F(Report, NamesStayText) {
    const Outcome outcome = memplan("hostile.json --html plan.html");
    EXPECT_THAT(outcome.out, HasSubstr(hostile_name));
    EXPECT_THAT(outcome.out, HasSubstr("caf\u00e9 \\xe2\\x80\\xae\\xc2\\x9b31m"));
    EXPECT_THAT(memplan(R"($'\e]0;x\a\xff')").err, HasSubstr(R"('\x1b]0;x\x07\xff')"));
    EXPECT_EQ(column(plan("hostile.json")["blocks"], "name").at(0), hostile_name);
    EXPECT_THAT(read("plan.html"), HasSubstr("id=injected"));
    EXPECT_THAT(read("plan.html"), Not(ContainsRegex("<img|<!--|https?:")));
}

TEST_F(Report, MeasuresEveryOpAndTracesEveryCall) {
    const Json report = plan("hostile.json --budget min --trace trace.json");
    EXPECT_EQ(report["measured"]["device_bytes"].number(), report["arena_bytes"].number());
    EXPECT_GT(report["measured"]["resident_bytes"].number(), report["arena_bytes"].number());
    double calls = 0;
    for (const Json &op : report["ops"].items()) {
        calls += op["measured_calls"].number();
    }
    const Json events = Json(read("trace.json"))["traceEvents"];
    EXPECT_GT(calls, 0);
    EXPECT_EQ(events.items().size(), calls);
    EXPECT_THAT(column(events, "cat"), testing::IsSupersetOf({"forward", "backward"}));
    EXPECT_THAT(memplan("hostile.json --measure").out, HasSubstr("peak resident size"));
}

class Browser : public Report {
  protected:
    void SetUp() override {
        Report::SetUp();
        if (shell("command -v chromium").status != 0) {
            GTEST_SKIP() << "Chromium is not installed";
        }
    }

    // What a probe finds in the page, which must hold no injected element and no broken number.
    Json look_at(const string &page, const string &probe) const {
        const string probes = SFIT_SOURCE_DIR "/tests/report/";
        std::ofstream(folder / page, std::ios::app)
            << "<script>" << read(probes + "probe.js") << read(probes + probe) << "</script>";
        // Chromium's sandbox cannot start as root or in most containers.
        const Outcome browser = shell("HOME=$PWD timeout 200 chromium --headless --no-sandbox "
                                      "--disable-gpu --disable-background-networking "
                                      "--host-resolver-rules='MAP * ~NOTFOUND' --no-proxy-server "
                                      "--window-size=1280,900 --dump-dom " +
                                      page + " | grep '^{\"'");
        EXPECT_EQ(browser.status, 0) << browser.err;
        Json found(browser.out);
        EXPECT_EQ(found["injected"].number(), 0);
        EXPECT_EQ(found["bad_numbers"].text(), "false");
        return found;
    }

    // Trains the model with the awkward names, on frames, in a folder with such a name.
    Json look_at_run(const string &flags) const {
        const std::vector<float> frames(12 * 3 * 2 * 12 * 12, 2);
        cli::write_file(folder / "frames", cli::safetensors({{"inputs", "F32", "[12,3,2,12,12]",
                                                              cli::bytes_of(frames)},
                                                             cli::alternating_labels(12)}));
        const Outcome trained =
            shell("spikefit='" SFIT_PROGRAM "'; out='<img id=injected>'; "
                  R"("$spikefit" train hostile.json --device cpu --data frames --out "$out" )" +
                  flags + R"( && "$spikefit" report "$out" --out run.html)");
        EXPECT_EQ(trained.status, 0) << trained.err;
        return look_at("run.html", "run_probe.js");
    }
};

TEST_F(Browser, DrawsARun) {
    const Json found =
        look_at_run("--val-split 0.3 --batch 2 --epochs 3 --set layers.1.v_threshold=999");
    EXPECT_EQ(found["charts"].dump(),
              R"(["loss","accuracy","firing_rates","gradient_norms","lr","seconds"])");
    EXPECT_EQ(found["loss_points"].dump(), "[12,12,3]");
    EXPECT_EQ(found["folder"].text(), "<img id=injected>");
    ASSERT_EQ(found["layers"].items().size(), 3U);
    EXPECT_EQ(found["layers"].at(0).text(), hostile_name);
    ASSERT_EQ(found["troubles"].items().size(), 1U);
    EXPECT_THAT(found["troubles"].at(0).text(),
                StartsWith(found["layers"].at(1).text() + " is silent"));
    EXPECT_THAT(found["figures"].dump(), HasSubstr("Best validation accuracy"));
    EXPECT_THAT(found["loss_tooltip"].text(), ContainsRegex("^step 6.*validation"));
    EXPECT_THAT(found["norm_tooltip"].text(), HasSubstr(hostile_name));
    ASSERT_EQ(found["lit"].items().size(), 1U);
    EXPECT_EQ(found["lit"].at(0).text(), hostile_name);
}

TEST_F(Browser, LeavesOutWhatARunLacks) {
    EXPECT_EQ(look_at_run("--steps 0")["charts"].dump(), "[]");
    const Json found = look_at_run("--overwrite --steps 1 --observe-every 0");
    EXPECT_EQ(found["charts"].dump(), R"(["loss","accuracy","lr","seconds"])");
    EXPECT_EQ(found["layers"].dump(), "[]");
}

TEST_F(Browser, DrawsAPlanAndAnswersThePointer) {
    const Json report = plan("hostile.json --batch 128 --ranks 2 --html plan.html");
    const Json found = look_at("plan.html", "plan_probe.js");
    EXPECT_EQ(found["buffers_drawn"].number(), found["buffers_planned"].number());
    EXPECT_GE(found["areas_drawn"].number(), 5);
    EXPECT_EQ(found["points_drawn"].number(), report["curve"].items().size() + 1);
    EXPECT_THAT(found["buffer_tooltip"].text(), StartsWith(found["buffer_owner"].text() + ": "));
    EXPECT_THAT(found["op_tooltip"].text(), HasSubstr(report["peak_op"]["name"].text()));
    EXPECT_THAT(found["point_tooltip"].text(), HasSubstr("forward passes"));
    EXPECT_EQ(found["first_block"].text(), hostile_name);
    EXPECT_GE(found["timeline_names"].items().size(), 2);
    EXPECT_EQ(found["stages_shown"].number(), 4);
    EXPECT_EQ(found["stage_chosen"].text(), report["zero"].text());
}

} // namespace
