// Arrays as people save them. The sets and PyTorch's answers come from
// tools/peers/frame_fixtures.py.
#include "tests/data/support.h"

#include <array>
#include <cmath>

namespace data_test {
namespace {

using testing::FloatNear;
using testing::Pointwise;

class Stored : public Dataset {
  public:
    // The samples' values, end to end.
    std::vector<float> all_values() const {
        std::vector<float> all;
        for (const Sample &sample : samples) {
            all.insert(all.end(), sample.values.begin(), sample.values.end());
        }
        return all;
    }

    std::string put_floats(const std::string &shape, const std::vector<float> &values,
                           const std::string &column_major = "False") const {
        return put("a.npy", npy_with_header("{'descr': '<f4', 'fortran_order': " + column_major +
                                                ", 'shape': " + shape + "}",
                                            bytes_of(values)));
    }

    // A file system's clock may be too coarse to tell two writes apart.
    void rewrite(const std::string &path) const {
        const auto before = fs::last_write_time(path);
        std::fstream(path, std::ios::in | std::ios::out).seekp(-1, std::ios::end).put('\1');
        fs::last_write_time(path, before + std::chrono::milliseconds(1500));
    }
};

// `order` gives the old axis for each new one.
std::vector<float> permuted(const std::vector<float> &values, const std::array<size_t, 4> &dims,
                            const std::array<size_t, 4> &order) {
    std::vector<float> result(values.size());
    for (size_t i = 0; i < values.size(); i++) {
        const size_t at[] = {i / dims[3] / dims[2] / dims[1], i / dims[3] / dims[2] % dims[1],
                             i / dims[3] % dims[2], i % dims[3]};
        size_t place = 0;
        for (const size_t axis : order) {
            place = place * dims[axis] + at[axis];
        }
        result[place] = values[i];
    }
    return result;
}

TEST_F(Stored, SequencesAreHeldInTheTypeThatTheModelNames) {
    const std::string path = put_floats("(1, 2, 4)", {0, 0.5F, 0, 0.5F, 0.5F, 0.5F, 0, 0});
    const std::pair<std::string, std::string> cases[] = {
        {"uint8", {0, 1, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0}},
        {"bits", {10, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0}}};
    for (const auto &[dtype, bytes] : cases) {
        use_model(R"([4], "scale": 0.5, "dtype": ")" + dtype + '"', "sequence");
        ASSERT_EQ(open(path, true), SFIT_OK) << error.message;
        ASSERT_EQ(start(), SFIT_OK) << error.message;
        auto batch = SFIT_INIT(sfit_batch);
        auto loaded = SFIT_INIT(sfit_loaded);
        ASSERT_EQ(sfit_loader_next(loader.get(), &batch, &loaded, &error), SFIT_OK);
        EXPECT_EQ(batch.inputs, nullptr);
        EXPECT_EQ(std::string(static_cast<const char *>(batch.narrow_inputs), 12), bytes);
        use_model(R"([4], "dtype": ")" + dtype + '"', "sequence");
        EXPECT_EQ(read(path, true), SFIT_INVALID);
        EXPECT_THAT(error.message, testing::ContainsRegex("a.npy.*a value of 0.5.*dtype=float32"));
    }
}

TEST_F(Stored, SetsInNpzFilesAreReadByTheirKeys) {
    const std::tuple<const char *, const char *, int64_t, int64_t> cases[] = {
        {"keras", "[1, 4, 5]", 6, 2},      {"medmnist", "[1, 4, 5]", 6, 3},
        {"plain", "[1, 4, 5]", 6, 0},      {"unnamed", "[1, 4, 5]", 6, 0},
        {"test-named", "[1, 4, 5]", 6, 1}, {"column-major", "[1, 9, 15]", 130, 0},
    };
    options.threads = 2;
    for (const auto &[name, shape, training, validation] : cases) {
        use_model(shape);
        ASSERT_OK(read(fixture(std::string("sets/") + name + ".npz")));
        EXPECT_STREQ(info().kind, "npz");
        EXPECT_EQ(info().train_samples, training) << name;
        EXPECT_EQ(info().validation_samples, validation) << name;
        for (const Sample &sample : samples) {
            const auto row = static_cast<size_t>(sample.index % training);
            std::vector<float> expected(sample.values.size());
            for (size_t i = 0; i < expected.size(); i++) {
                expected[i] = static_cast<float>((row * expected.size() + i) % 251);
            }
            ASSERT_EQ(sample.values, expected) << sample.name;
            ASSERT_EQ(sample.label, row % 3) << sample.name;
        }
    }
}

TEST_F(Stored, SetsInNpzFilesMayHaveTargetsOrBeShards) {
    use_model("[1, 4, 5]");
    ASSERT_OK(read(fixture("sets/one-hot.npz")));
    EXPECT_THAT(samples.at(2).targets, ElementsAre(0, 0, 1, 0));
    EXPECT_FAILS(open(fixture("sets/words.npz")), SFIT_INVALID, "words.npz: \"y\" holds objects");
    EXPECT_FAILS(open(fixture("sets/rivals.npz")), SFIT_INVALID, "could be the same thing");
    for (const std::string name : {"train-1.npz", "train-2.npz", "test.npz"}) {
        put(name, contents(fixture("sets/plain.npz")));
    }
    ASSERT_OK(read(root));
    EXPECT_EQ(info().train_samples, 12);
    EXPECT_EQ(samples.at(17).name, "test.npz[5]");
    ASSERT_OK(read(fixture("sets/lone.npz")));
    EXPECT_EQ(samples.at(0).values.at(19), 19);
}

TEST_F(Stored, AxesOfSizeOneNeverMatter) {
    use_model("[2]", "sequence");
    std::vector<float> values(12);
    std::iota(values.begin(), values.end(), 0.0F);
    for (const sfit_stored_shape &shape :
         {sfit_stored_shape{4, {2, 3, 1, 2}}, {4, {1, 2, 3, 2}}, {5, {2, 1, 3, 2, 1}}}) {
        const Tensor labels{"labels", SFIT_DTYPE_U8, {2, {2, 1}}, "\2\1"};
        ASSERT_OK(read(put_tensors("data", {inputs(shape), labels})));
        EXPECT_EQ(all_values(), values);
        EXPECT_EQ(summary(), "data[0]=2 data[1]=1");
    }
    values.resize(6);
    ASSERT_OK(read(put_floats("(1, 3, 1, 2)", values)));
    EXPECT_EQ(all_values(), values);
    EXPECT_FAILS(open(put_tensors("data", {inputs({3, {4, 2, 3}})})), SFIT_INVALID,
                 "has shape [4, 2, 3], but the model needs [4, 3, 2]; time is last");
}

TEST_F(Stored, ChannelsMayComeLastUnlessThatIsAmbiguous) {
    use_model("[2, 3, 4]");
    std::vector<float> values(5 * 24);
    std::iota(values.begin(), values.end(), 0.0F);
    const std::vector<float> last = permuted(values, {5, 2, 3, 4}, {0, 2, 3, 1});
    ASSERT_OK(
        read(put_tensors("data", {{"inputs", SFIT_DTYPE_F32, {4, {5, 3, 4, 2}}, bytes_of(last)}})));
    EXPECT_EQ(all_values(), values);
    EXPECT_THAT(understood(), HasSubstr("channels last"));
    ASSERT_OK(read(put_floats("(5, 3, 4, 2)", permuted(last, {5, 3, 4, 2}, {3, 2, 1, 0}), "True")));
    EXPECT_EQ(all_values(), values);
    use_model("[2, 3, 4]", "sequence");
    values.resize(2 * 24);
    EXPECT_FAILS(open(put_floats("(2, 3, 4, 2)", values)), SFIT_INVALID, "has shape [2, 3, 4, 2]");
    use_model("[2, 3, 2]");
    EXPECT_FAILS(open(put_tensors("data", {inputs({4, {5, 3, 2, 2}})})), SFIT_INVALID,
                 "more than one axis could be the channels");
}

TEST_F(Stored, FramesAreResizedAsPyTorchInterpolatesThem) {
    const auto answers = open_tensors(fixture("interpolations.safetensors"));
    const std::vector<float> frames = values_of(answers, "frames");
    const Tensor last{"inputs",
                      SFIT_DTYPE_F32,
                      {5, {1, 3, 16, 11, 2}},
                      bytes_of(permuted(frames, {3, 2, 16, 11}, {0, 2, 3, 1}))};
    const Strings files = {put_floats("(3, 2, 16, 11)", frames), put_tensors("data", {last})};
    for (const std::string mode : {"bilinear", "nearest", "area"}) {
        for (const std::string shape : {"[2, 6, 4]", "[2, 21, 11]"}) {
            use_model(shape, "sequence", {("input.resize=" + mode).c_str()});
            const auto answer = values_of(answers, std::string(mode).append(" ").append(shape));
            for (const std::string &path : files) {
                ASSERT_OK(read(path));
                EXPECT_THAT(all_values(), Pointwise(FloatNear(1e-5), answer)) << mode << shape;
            }
        }
    }
    EXPECT_THAT(understood(), HasSubstr("resized from 16x11"));
}

TEST_F(Stored, TheInstalledEventModelTakesFramesAtTheSensorsSize) {
    sfit_model *installed = nullptr;
    ASSERT_OK(
        sfit_model_load(SFIT_SOURCE_DIR "/tools/models/dvs-vgg.json", nullptr, &installed, &error));
    model.reset(installed);
    const std::vector<float> frames(size_t{10} * 2 * 128 * 128, 1);
    ASSERT_OK(read(put_floats("(10, 2, 128, 128)", frames)));
    EXPECT_THAT(understood(), HasSubstr("resized from 128x128"));
    EXPECT_THAT(all_values(), testing::Each(FloatNear(1, 1e-6F)));
}

TEST_F(Stored, AreNormalisedOnlyIfTheModelSaysSo) {
    const std::string input = R"([2, 1, 1], "scale": 0.5, "mean": [1, 2], "std": [2, 4])";
    const std::string path = put("a.npy", npy("(2, 2, 1, 1)", "\2\4\6\14"));
    use_model(input, "sequence");
    ASSERT_OK(read(path));
    EXPECT_THAT(all_values(), ElementsAre(1, 2, 3, 6, 0, 0));
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("--set input.normalize_arrays=true")));
    use_model(input, "sequence", {"input.normalize_arrays=true"});
    ASSERT_OK(read(path));
    EXPECT_THAT(all_values(), ElementsAre(0, 0, 1, 1, 0, 0));
    EXPECT_THAT(warnings(), ElementsAre());
    ASSERT_OK(read(put_floats("(1, 2, 1, 1)", {3, 6})));
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("input.scale multiplies only integers")));
}

TEST_F(Stored, AValueThatIsNotFiniteIsNamedByItsSample) {
    use_model("[1]", "sequence", {mse_at_the_end});
    const Tensor spoiled{
        "inputs", SFIT_DTYPE_F32, {3, {3, 2, 1}}, bytes_of<float>({0, 1, 2, NAN, 4, 5})};
    options.batch = 1;
    EXPECT_FAILS(read(put_tensors("data", {spoiled, targets({2, {3, 4}})})), SFIT_INVALID,
                 "data[1] has a value that is not finite: element 1 of its inputs is NaN");
    EXPECT_EQ(summary(), "data[0]");
    ASSERT_OK(read(put_tensors("data", {spoiled, column("lengths", {2, 1, 2})})));
    const Tensor huge{"targets", SFIT_DTYPE_F64, {2, {1, 4}}, bytes_of<double>({0, 0, 1e300, 0})};
    EXPECT_FAILS(read(put_tensors("data", {inputs({3, {1, 2, 1}}), huge})), SFIT_INVALID,
                 "element 2 of its targets is infinite");
}

TEST_F(Stored, AFileThatIsRewrittenInPlaceEndsTheRun) {
    put_images({"images/1"});
    const std::pair<std::string, std::string> cases[] = {
        {root + "data", put_tensors("data", {inputs({4, {1, 1, 2, 2}})})},
        {root + "idx", put("idx/train-images-idx3-ubyte", idx({1, 2, 2}, "abcd"))},
        {root + "images", root + "images/1"},
    };
    for (const auto &[path, file] : cases) {
        ASSERT_OK(read(path, true));
        rewrite(file);
        EXPECT_FAILS(read(), SFIT_IO, file + " has changed");
    }
}

} // namespace
} // namespace data_test
