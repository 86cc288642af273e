// Frame folders, against the files and values from tools/peers/frame_fixtures.py.
#include "tests/data/support.h"

namespace data_test {
namespace {

class Frames : public Dataset {
  public:
    void SetUp() override {
        Dataset::SetUp();
        use_model("[2, 4, 5]", "sequence");
    }

    sfit_status read_copy(const std::string &folder) {
        fs::remove_all(root + folder);
        fs::copy(fixture("frames/" + folder), root + folder, fs::copy_options::recursive);
        return read(root + folder);
    }

    // What NumPy reads, padded or cropped to the model's 3 steps.
    std::vector<float> answer(const std::string &name) const {
        std::vector<float> values = values_of(answers, name);
        values.resize(3 * 40);
        return values;
    }

    void expect_answers() const {
        EXPECT_THAT(skips, ElementsAre());
        for (const Sample &sample : samples) {
            EXPECT_EQ(sample.values, answer(sample.name)) << sample.name;
        }
    }

    Owned<sfit_safetensors> answers = open_tensors(fixture("frames.safetensors"));
};

TEST_F(Frames, AreReadAsSpikingJellyLeavesThem) {
    const std::string folder = "frames_number_3_split_by_number";
    ASSERT_OK(read_copy(folder));
    EXPECT_EQ(summary(), folder + "/train/0/a.npz=0 " + folder + "/train/1/a.npz=1 " + folder +
                             "/test/1/a.npz=1");
    expect_answers();
    EXPECT_STREQ(info().kind, "frames");
    EXPECT_EQ(info().validation_samples, 1);
    EXPECT_EQ(samples.at(0).length, -1);
}

TEST_F(Frames, OfFixedDurationDifferInLength) {
    EXPECT_FAILS(read_copy("duration_25"), SFIT_INVALID,
                 "a_4.npz: the data has 4 timesteps and the model 3");
    crop_time = true;
    ASSERT_OK(read_copy("duration_25"));
    expect_answers();
    ASSERT_EQ(samples.size(), 3U);
    EXPECT_THAT((std::vector{samples[0].length, samples[1].length, samples[2].length}),
                ElementsAre(3, 1, 3));
}

TEST_F(Frames, AreReadInEveryFormThatNumPyWrites) {
    options.threads = 3;
    ASSERT_OK(read_copy("forms"));
    EXPECT_EQ(samples.size(), 20U);
    expect_answers();
    EXPECT_FALSE(info().labelled || info().has_targets);
}

TEST_F(Frames, AreRecognisedWithoutTheirEndings) {
    for (const std::string name : {"forms/uint8.npy", "forms/stored.npz"}) {
        ASSERT_OK(read(put("sample", contents(fixture("frames/" + name)))));
        EXPECT_EQ(samples.at(0).values, answer(name));
    }
}

TEST_F(Frames, HaveTargetsWhereThereAreNoClassFolders) {
    EXPECT_FAILS(read_copy("targets"), SFIT_INVALID, "needs a loss with \"over_time\": \"each\"");
    use_model("[2, 4, 5]", "sequence", {mse_at_each_step});
    ASSERT_OK(read_copy("targets"));
    expect_answers();
    EXPECT_TRUE(info().has_targets);
    EXPECT_EQ(samples.at(0).targets, values_of(answers, "targets"));
    EXPECT_FAILS(open(root), SFIT_INVALID, "has \"targets\" and is in a class folder");
    put("targets/b.npy", contents(fixture("frames/forms/uint8.npy")));
    EXPECT_FAILS(open(root + "targets"), SFIT_INVALID, "b.npy has no \"targets\", but the files");
    ASSERT_OK(read(root + "targets", true));
    EXPECT_THAT(samples.at(0).targets, ElementsAre());
}

TEST_F(Frames, OfAClipAreEachASampleOfAModelThatTakesOne) {
    use_model("[2, 4, 5]", "direct", {same_shape, mse_of_input});
    ASSERT_OK(read_copy("forms"));
    ASSERT_EQ(samples.size(), 60U);
    for (const Sample &sample : samples) {
        const size_t bracket = sample.name.find('[');
        const std::vector<float> clip = answer(sample.name.substr(0, bracket));
        const auto start = clip.begin() + 40 * std::stol(sample.name.substr(bracket + 1));
        EXPECT_EQ(sample.values, std::vector<float>(start, start + 40)) << sample.name;
    }
    use_model("[2, 4, 5]", "direct", {mse_at_the_end});
    ASSERT_OK(read_copy("targets"));
    const std::vector<float> all = values_of(answers, "targets");
    EXPECT_EQ(samples.at(2).targets, std::vector<float>(all.begin() + 8, all.end()));
}

TEST_F(Frames, OfVideoAreScaledAndNeedNoLabels) {
    use_model(R"([1, 1, 2], "scale": 0.25)", "direct", {same_shape, mse_of_input});
    put("day 1/clip.npy", npy("(2, 1, 1, 2)", "\1\2\3\xFF"));
    put("day 1/still.npy", npy("(1, 1, 2)", "\4\5"));
    put("day 2/broken.npy", "");
    put("day 2/clip.npy", npy("(2, 1, 1, 2)", "\6\7\6\4"));
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "day 1/clip.npy[0] day 1/clip.npy[1] day 1/still.npy day 2/clip.npy[0] "
                         "day 2/clip.npy[1]");
    EXPECT_THAT(samples.at(1).values, ElementsAre(0.75, 63.75));
    EXPECT_THAT(samples.at(4).values, ElementsAre(1.5, 1));
    EXPECT_THAT(skips, ElementsAre("broken.npy: the file is empty"));

    sfit_fingerprint before;
    sfit_fingerprint after;
    ASSERT_OK(sfit_dataset_fingerprint(dataset.get(), &before, &error));
    put("day 2/clip.npy", npy("(2, 1, 1, 2)", "\6\7\6\5"));
    ASSERT_OK(sfit_dataset_fingerprint(dataset.get(), &after, &error));
    EXPECT_FALSE(sfit_fingerprints_match(&before, &after));
}

TEST_F(Frames, ThatDoNotSuitTheModelAreRefusedAtTheStart) {
    EXPECT_FAILS(open(fixture("frames/events_np")), SFIT_INVALID, "has no key \"frames\"");
    for (const auto &entry : fs::directory_iterator(fixture("frames/unusable"))) {
        EXPECT_FAILS(open(entry.path()), SFIT_INVALID, "another dtype that cannot be read");
    }
    const std::pair<const char *, const char *> cases[] = {
        {"(2, 3, 4, 5)", "shape [2, 3, 4, 5], but the model needs [3, 2, 4, 5], time first"},
        {"(2, 4, 5, 3)", "time is last: save np.moveaxis(frames, -1, 0)"},
        {"(3, 2, 5, 4)", "add --set input.resize=bilinear"},
        {"(120,)", "shape [120], but"},
    };
    put("a/0.npy", npy("(3, 2, 4, 5)", std::string(120, 1)));
    for (const auto &[shape, text] : cases) {
        put("a/1.npy", npy(shape, std::string(120, 1)));
        EXPECT_FAILS(open(root), SFIT_INVALID, text);
    }
    use_model("[2, 4, 5]");
    EXPECT_FAILS(open(root), SFIT_INVALID, "set its input's \"encoding\" to \"sequence\"");
}

TEST_F(Frames, ThatCannotBeDecodedAreSkippedWithAReason) {
    const std::string stored = contents(fixture("frames/forms/stored.npz"));
    const auto changed = [&](size_t at, const std::string &bytes) {
        return std::string(stored).replace(at, bytes.size(), bytes);
    };
    const size_t entry = stored.rfind("frames.npy") - 46;
    const std::string data(120, 1);
    const std::pair<std::string, const char *> cases[] = {
        {"Some notes", "not a .npy or .npz file"},
        {stored.substr(0, stored.size() - 1), "the archive is cut short"},
        {changed(stored.find("(3, 2") + 200, "\1\2\3"), "checksum is wrong"},
        {changed(entry + 8, "\1"), "encrypted"},
        {changed(entry + 10, "\14"), "compressed as NumPy does not"},
        {changed(entry + 22, "\1"), "the archive is damaged"},
        {changed(stored.size() - 12, "\1\20"), "more than 4096 members"},
        {npy("(3, 2, 4, 5)", data.substr(1)), "shorter than its shape [3, 2, 4, 5]"},
        {npy("(3, 2, 4, 5)", data + data), "longer than its shape"},
        {npy("(0, 2, 4, 5)", ""), "has no frames"},
        {npy("(4611686018427387907, 2, 4, 5)", data), "shorter than its shape"},
        {npy("(99999999999999999999, 2, 4, 5)", data), "header is damaged"},
        {npy("(1, 1, 1, 1, 1, 3, 2, 4, 5)", data), "more than 8 axes"},
        {npy("(3, 2, 4, 5)" + std::string(10000, ' '), data), "longer than 10000 bytes"},
        {npy_with_header("{'descr': '|u1', 'shape': (3, 2, 4, 5)}", data), "header is damaged"},
        {npy("(3, 2, 4, 5)", data).substr(0, 30), "cut short"},
    };
    put("a/good.npy", npy("(3L,2L,4L,5L)", data));
    for (const auto &[bytes, text] : cases) {
        put("a/bad.npz", bytes);
        skips.clear();
        ASSERT_OK(read(root));
        EXPECT_EQ(summary(), "a/good.npy=0");
        EXPECT_THAT(skips, ElementsAre(HasSubstr(text)));
    }
}

TEST_F(Frames, NeverGiveOtherValuesWhenAByteOfAnArchiveIsWrong) {
    const std::string name = "duration_25/2/a_4.npz";
    const std::string whole = contents(fixture("frames/" + name));
    crop_time = true;
    size_t noticed = 0;
    for (size_t at = 0; at < whole.size(); at++) {
        std::string bytes = whole;
        bytes[at] ^= 4;
        const sfit_status status = read(put("a.npz", bytes));
        ASSERT_TRUE(status == SFIT_OK || status == SFIT_INVALID) << error.message;
        if (status == SFIT_INVALID || samples.empty()) {
            noticed++;
        } else {
            EXPECT_EQ(samples[0].values, answer(name)) << at;
        }
    }
    EXPECT_GT(noticed, whole.size() / 2);
}

TEST_F(Frames, ThatChangeDuringARunEndIt) {
    ASSERT_OK(open(put("a.npy", npy("(1, 2, 4, 5)", std::string(40, 1)))));
    put("a.npy", npy("(4, 2, 4, 5)", std::string(160, 1)));
    EXPECT_FAILS(read(), SFIT_IO, "a.npy has changed");
}

} // namespace
} // namespace data_test
