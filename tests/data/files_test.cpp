// Single files: safetensors against the real library, and images against torchvision. The
// fixtures come from tools/peers/image_fixtures.py.
#include "tests/data/support.h"

#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <cstdio>
#include <random>

#include <jpeglib.h>
#include <png.h>

namespace data_test {
namespace {

class Safetensors : public DataTest {
  public:
    sfit_status begin_weights(const std::string &path) {
        const sfit_stored_tensor tensors[] = {{"a.bias", SFIT_DTYPE_F32, {1, {2}}, 0, 0},
                                              {"a.weight", SFIT_DTYPE_F32, {2, {2, 3}}, 0, 0}};
        const char *metadata[] = {"classes", R"(["cat", "chèvre"])", nullptr};
        sfit_safetensors_writer *made = nullptr;
        const sfit_status status =
            sfit_safetensors_begin(nullptr, path.c_str(), tensors, 2, metadata, &made, &error);
        if (made) {
            writer.reset(made);
        }
        return status;
    }

    sfit_status append(const std::vector<float> &values) {
        return sfit_safetensors_append(writer.get(), values.data(), values.size() * 4, &error);
    }

    Owned<sfit_safetensors_writer> writer{nullptr, sfit_safetensors_end};
};

TEST_F(Safetensors, ConvertsEveryDtypeAsPyTorchDoes) {
    const auto file = open_tensors(fixture("dtypes.safetensors"));
    for (const std::string name :
         {"bool", "float64", "float32", "float16", "bfloat16", "int8", "int16", "int32", "int64",
          "uint8", "uint16", "uint32", "uint64"}) {
        EXPECT_EQ(values_of(file, name), values_of(file, name + " as fp32")) << name;
    }
    float value = 0;
    const auto read_one = [&](const char *name, uint64_t first) {
        return sfit_safetensors_read(file.get(), sfit_safetensors_find(file.get(), name), first, 1,
                                     &value, &error);
    };
    ASSERT_OK(read_one("int16", 1));
    EXPECT_EQ(value, 7);
    EXPECT_FAILS(read_one("int16", 3), SFIT_INVALID, "only 3 elements");
    EXPECT_FAILS(read_one("float8", 0), SFIT_INVALID, "F8_E4M3");
}

TEST_F(Safetensors, WritesTheSameBytesAsTheRealLibrary) {
    const std::string path = put("w", "old");
    put("w.partial", std::string(1000, 'x')); // as a killed run leaves it
    ASSERT_OK(begin_weights(path));
    ASSERT_OK(append({0, 1, 2}));
    ASSERT_OK(append({3, 4, 5, 6, 7}));
    EXPECT_EQ(contents(path), "old");
    ASSERT_OK(sfit_safetensors_commit(writer.get(), &error));
    EXPECT_EQ(contents(path), contents(fixture("weights.safetensors")));
    const auto file = open_tensors(path);
    EXPECT_STREQ(sfit_safetensors_metadata(file.get(), "classes"), R"(["cat", "chèvre"])");
    EXPECT_EQ(sfit_safetensors_metadata(file.get(), "other"), nullptr);
    EXPECT_STREQ(sfit_safetensors_tensor(file.get(), 1)->name, "a.weight");
    EXPECT_EQ(sfit_safetensors_tensor(file.get(), 2), nullptr);
}

TEST_F(Safetensors, AFailedWriteLeavesTheOldFileAndNothingElse) {
    const std::string path = put("w", "old");
    ASSERT_OK(begin_weights(path));
    EXPECT_FAILS(begin_weights(path), SFIT_IO, "another run");

    rlimit usual{};
    ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
    const rlimit full_disk{16, usual.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &full_disk);
    const sfit_status status = append({0, 1, 2, 3, 4, 5, 6, 7});
    setrlimit(RLIMIT_FSIZE, &usual);
    std::signal(SIGXFSZ, handler);
    EXPECT_FAILS(status, SFIT_IO, path);

    EXPECT_FAILS(sfit_safetensors_commit(writer.get(), &error), SFIT_INVALID, "missing");
    writer.reset();
    EXPECT_EQ(contents(path), "old");
    EXPECT_EQ(std::distance(fs::directory_iterator(root), {}), 1);
    EXPECT_FAILS(begin_weights(root), SFIT_INVALID, "not a file");
    EXPECT_FAILS(begin_weights(root + "absent/w"), SFIT_IO, "No such file");
}

TEST_F(Safetensors, SaysWhatIsWrongWithAFile) {
    const auto file = [](const std::string &header, size_t data) {
        return bytes_of<uint64_t>({header.size()}) + header + std::string(data, '\0');
    };
    const auto tensor = [](const std::string &shape, const std::string &offsets) {
        return R"({"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
    };
    const std::string x = R"({"x":)";
    const std::string good = tensor("[2]", "[0,8]");
    const std::pair<std::string, const char *> cases[] = {
        {"", "it is empty"},
        {"PK\3\4 and so on", "torch.save"},
        {"version 1 of a pointer", "git lfs pull"},
        {file(x + good + "}", 8).substr(0, 20), "cut short inside its header"},
        {file(x + good + "}", 7), "cut short"},
        {file(x + good + "}", 9), "too long"},
        {file(x + good, 8), "damaged header"},
        {file(x + good + R"(,"x":)" + good + "}", 8), "duplicate"},
        {file(x + good + R"(,"y":)" + good + "}", 8), "overlaps"},
        {file(x + "3}", 0), "no dtype"},
        {file(x + tensor("[-2]", "[0,8]") + "}", 8), "malformed shape"},
        {file(x + tensor("[2]", "[8]") + "}", 8), "malformed data_offsets"},
        {file(x + tensor("[4611686018427387906]", "[0,8]") + "}", 8), "does not match"},
    };
    sfit_safetensors *opened = nullptr;
    for (const auto &[bytes, text] : cases) {
        EXPECT_FAILS(sfit_safetensors_open(nullptr, put("f", bytes).c_str(), &opened, &error),
                     SFIT_INVALID, text);
    }
    EXPECT_FAILS(sfit_safetensors_open(nullptr, root.c_str(), &opened, &error), SFIT_INVALID,
                 "a folder");
}

TEST_F(Safetensors, OutputsLearnTheirCountAtTheEnd) {
    const std::string path = root + "outputs";
    const sfit_shape shape{1, {2}};
    const std::vector<float> values{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
    sfit_outputs *made = nullptr;
    ASSERT_OK(sfit_outputs_begin(nullptr, path.c_str(), 2, &shape, &made, &error));
    const Owned<sfit_outputs> outputs{made, sfit_outputs_destroy};
    ASSERT_OK(sfit_outputs_append(made, values.data(), 2, &error));
    ASSERT_OK(sfit_outputs_append(made, &values[8], 1, &error));
    EXPECT_FALSE(fs::exists(path));
    ASSERT_OK(sfit_outputs_commit(made, &error));
    const auto file = open_tensors(path);
    EXPECT_EQ(values_of(file, "outputs"), values);
    EXPECT_STREQ(sfit_stored_shape_text(&sfit_safetensors_tensor(file.get(), 0)->shape).text,
                 "[3, 2, 2]");
}

using Images = DataTest;

float grey_levels_apart(const std::vector<float> &ours, const std::vector<float> &levels) {
    EXPECT_EQ(ours.size(), levels.size());
    float most = 0;
    for (size_t i = 0; i < std::min(ours.size(), levels.size()); i++) {
        const float gap = std::abs(ours[i] * 255 - levels[i]);
        most = std::isnan(gap) ? INFINITY : std::max(most, gap);
    }
    return most;
}

// Pillow rounds to a grey level after each of its two passes, and spikefit does not.
TEST_F(Images, AreWithinAGreyLevelOfTorchvision) {
    const auto answers = open_tensors(fixture("torchvision.safetensors"));
    fs::copy(fixture("images"), root);
    fs::copy(fixture("more-images"), root);
    options.threads = 3;
    for (const std::string shape : {"[3, 13, 19]", "[3, 8, 8]", "[1, 16, 16]"}) {
        use_model(shape);
        ASSERT_OK(read(root));
        EXPECT_THAT(skips, ElementsAre());
        EXPECT_EQ(samples.size(), 33U + 38);
        for (const Sample &sample : samples) {
            const std::string key = fs::path(sample.name).filename().string() + " " + shape;
            EXPECT_LE(grey_levels_apart(sample.values, values_of(answers, key)), 1.001F) << key;
        }
    }
}

TEST_F(Images, AreNormalisedByChannel) {
    use_model("[3, 1, 1]");
    ASSERT_OK(read(fixture("images/one-pixel.png")));
    const std::vector<float> plain = samples.at(0).values;
    use_model(R"([3, 1, 1], "mean": [0.5, 0.25, 0], "std": [2, 0.5, 4])");
    ASSERT_OK(read(fixture("images/one-pixel.png")));
    EXPECT_THAT(samples.at(0).values,
                ElementsAre((plain[0] - 0.5F) / 2, (plain[1] - 0.25F) * 2, plain[2] / 4));
}

TEST_F(Images, PixelsThatARunLengthBitmapJumpsOverHaveItsFirstColour) {
    std::string bitmap = contents(fixture("images/rle8.bmp")).substr(0, 54 + 16 * 4);
    bitmap.replace(18, 8, bytes_of<int32_t>({2, 2}));
    bitmap.replace(54, 8, bytes_of<uint32_t>({0x333333, 0xFFFFFF}));
    bitmap += bytes_of<uint8_t>({1, 1, 0, 2, 0, 1, 1, 1, 0, 1}); // a pixel, up a row, a pixel, end
    ASSERT_OK(read(put("image", bitmap)));
    EXPECT_THAT(samples.at(0).values, ElementsAre(0.2F, 1, 1, 0.2F));
}

TEST_F(Images, ThatCannotBeDecodedAreSkippedWithAReason) {
    std::string huge = contents(fixture("images/555.bmp"));
    huge.replace(18, 8, bytes_of<int32_t>({20000, 20000}));
    put("0.jpg", "");
    put("1.db", "\xD0\xCF\x11\xE0\xA1\xB1\x1A\xE1");
    put("2.jpg", "RIFF....WEBPVP8 ");
    put("3.jpg", contents(fixture("images/baseline.jpg")).substr(0, 100));
    put("4.png", contents(fixture("images/rgb.png")).substr(0, 45));
    put("5.gif", contents(fixture("images/inset.gif")).substr(0, 20));
    put("6.bmp", huge);
    ASSERT_OK(read(root));
    EXPECT_THAT(batch_sizes, ElementsAre());
    const char *reasons[] = {"0.jpg: the file is empty", "1.db: not a JPEG, PNG, GIF or BMP",
                             "2.jpg: unreadable WebP",   "3.jpg: unreadable JPEG",
                             "4.png: unreadable PNG",    "5.gif: unreadable GIF",
                             "too large at 20000x20000"};
    ASSERT_EQ(skips.size(), std::size(reasons));
    for (size_t i = 0; i < skips.size(); i++) {
        EXPECT_THAT(skips[i], HasSubstr(reasons[i]));
    }
}

TEST_F(Images, AProgressiveJpegIsReadWhereverItIsCutAfterItsFirstScanBegins) {
    const std::string whole = contents(fixture("images/progressive.jpg"));
    for (size_t size = whole.find("\xFF\xDA") + 16; size < whole.size(); size += 5) {
        put(std::to_string(size), whole.substr(0, size));
    }
    ASSERT_OK(read(root));
    EXPECT_THAT(skips, ElementsAre());
    EXPECT_GT(samples.size(), 100U);
}

TEST_F(Images, RandomDamageIsReadOrSkippedInSilence) {
    std::mt19937 random(1); // NOLINT(cert-msc32-c,cert-msc51-cpp): repeatable on purpose
    size_t files = 0;
    std::vector<fs::path> originals(fs::directory_iterator(fixture("images")), {});
    originals.insert(originals.end(), fs::directory_iterator(fixture("more-images")), {});
    std::sort(originals.begin(), originals.end());
    for (const fs::path &original : originals) {
        const std::string whole = contents(original);
        for (int copy = 0; copy < 20; copy++) {
            std::string bytes =
                whole.substr(0, copy % 4 ? whole.size() : 1 + random() % whole.size());
            bytes[random() % std::min<size_t>(bytes.size(), copy % 2 ? 64 : 4096)] =
                static_cast<char>(random());
            put(std::to_string(files++), bytes);
        }
    }
    options.threads = 2;
    testing::internal::CaptureStderr();
    const sfit_status status = read(root);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    ASSERT_OK(status);
    EXPECT_EQ(samples.size() + skips.size(), files);
    for (const Sample &sample : samples) {
        EXPECT_LE(grey_levels_apart(sample.values, std::vector<float>(4, 127.5F)), 127.6F);
    }
}

std::vector<uint8_t> pattern(unsigned width, unsigned height) {
    std::vector<uint8_t> pixels(size_t{3} * width * height);
    uint8_t *next = pixels.data();
    for (size_t i = 0; i < pixels.size(); i++) {
        next[i] = static_cast<uint8_t>(i % (3 * size_t{width}) / 5 + i / width);
    }
    return pixels;
}

void write_jpeg(const std::string &path, unsigned width, unsigned height, bool progressive) {
    std::vector<uint8_t> pixels = pattern(width, height);
    FILE *file = std::fopen(path.c_str(), "wb");
    ASSERT_NE(file, nullptr);
    jpeg_compress_struct jpeg{};
    jpeg_error_mgr errors{};
    jpeg.err = jpeg_std_error(&errors);
    jpeg_create_compress(&jpeg);
    jpeg_stdio_dest(&jpeg, file);
    jpeg.image_width = width;
    jpeg.image_height = height;
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    if (progressive) {
        jpeg_simple_progression(&jpeg);
    }
    jpeg_start_compress(&jpeg, TRUE);
    for (size_t y = 0; y < height; y++) {
        JSAMPROW row = &pixels[3 * y * width];
        jpeg_write_scanlines(&jpeg, &row, 1);
    }
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    std::fclose(file);
}

// The two codings hold the same coefficients, and only the progressive one has to store them.
TEST_F(Images, AProgressiveJpegTooLargeForMemoryDecodesThroughAScratchFile) {
    use_model("[3, 24, 24]");
    for (const auto &[width, height] : {std::pair{900U, 701U}, std::pair{32768U, 50U}}) {
        write_jpeg(root + "a", width, height, false);
        write_jpeg(root + "b", width, height, true);
        ASSERT_OK(read(root));
        ASSERT_THAT(skips, ElementsAre());
        EXPECT_EQ(samples.at(0).values, samples.at(1).values) << width;
    }
}

TEST_F(Images, TheWidestPngIsReadAndAWiderOneIsSkipped) {
    for (const unsigned width : {32768U, 32769U}) {
        png_image image{};
        image.version = PNG_IMAGE_VERSION;
        image.width = width;
        image.height = 2;
        image.format = PNG_FORMAT_LINEAR_RGB_ALPHA;
        const std::vector<uint16_t> white(size_t{8} * width, 65535);
        ASSERT_TRUE(png_image_write_to_file(&image, (root + std::to_string(width)).c_str(), 0,
                                            white.data(), 0, nullptr));
    }
    ASSERT_OK(read(root));
    EXPECT_THAT(samples.at(0).values, ElementsAre(1, 1, 1, 1));
    EXPECT_THAT(skips, ElementsAre(HasSubstr("too large at 32769x2")));
}

} // namespace
} // namespace data_test
