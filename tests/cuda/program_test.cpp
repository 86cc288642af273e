// The real programs, with the emulated card in place of a GPU.
#include "tests/cli/fixture.h"

#include <cstdio>
#include <jpeglib.h>

#include <random>

namespace cli {
namespace {

using testing::HasSubstr;

constexpr int side = 32;

// A noisy picture that is mostly of one of the three colours.
void write_jpeg(const fs::path &path, int colour, std::mt19937 &random) {
    constexpr int width = 48;
    jpeg_compress_struct jpeg{};
    jpeg_error_mgr errors{};
    unsigned char *bytes = nullptr;
    unsigned long size = 0;
    jpeg.err = jpeg_std_error(&errors);
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = jpeg.image_height = width;
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    std::vector<unsigned char> line(size_t{3} * width);
    while (jpeg.next_scanline < jpeg.image_height) {
        for (size_t i = 0; i < line.size(); i++) {
            line[i] = random() % 100 + (static_cast<int>(i % 3) == colour ? 150 : 0);
        }
        unsigned char *start = line.data();
        jpeg_write_scanlines(&jpeg, &start, 1);
    }
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    write_file(path, std::string(bytes, bytes + size));
    free(bytes);
}

// The installed VGG-16 with all its layers, an eighth of its width and small pictures.
std::string narrowed_vgg16() {
    json_t *file = json_load_file(SFIT_VGG16, 0, nullptr);
    json_t *layers = json_object_get(file, "layers");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        for (const char *key : {"out_channels", "out_features"}) {
            json_t *width = json_object_get(json_array_get(layers, i), key);
            if (json_integer_value(width) > 2) {
                json_integer_set(width, std::min<json_int_t>(json_integer_value(width) / 8, 64));
            }
        }
    }
    json_object_set_new(json_object_get(file, "input"), "shape", json_pack("[iii]", 3, side, side));
    const std::unique_ptr<char, void (*)(void *)> text(json_dumps(file, 0), free);
    json_decref(file);
    return text.get();
}

class OnEmulator : public Cli {
  protected:
    OnEmulator() {
        setenv("LD_PRELOAD", SFIT_EMULATED_LIBRARY, 1);
        setenv("ASAN_OPTIONS", "verify_asan_link_order=0", 0);
    }
    ~OnEmulator() override {
        unsetenv("LD_PRELOAD");
    }

    static Outcome train_vgg16(const std::string &flags, size_t lines) {
        std::mt19937 random(side); // NOLINT(cert-msc32-c,cert-msc51-cpp): the same pictures
        for (int i = 0; i < 16; i++) {
            const fs::path folder = i % 2 == 0 ? "photos/red" : "photos/blue";
            write_jpeg(folder / (std::to_string(i) + ".jpg"), i % 2 * 2, random);
        }
        write_file("vgg16.json", narrowed_vgg16());
        Process process("train vgg16.json --data photos --out run --device cuda --precision bf16 "
                        "--json " +
                        flags);
        // The emulator is slow, so each line of metrics has a wait of its own.
        for (size_t seen = 0; seen < lines; seen++) {
            if (!eventually(
                    [&] { return split(read_file("run/metrics.jsonl"), '\n').size() > seen; })) {
                break;
            }
        }
        return process.wait();
    }

    // By the card's own count, and not the program's.
    static double most_bytes(const Outcome &outcome) {
        const std::string words = " launches, at most ";
        return std::stod(outcome.err.substr(outcome.err.find(words)).substr(words.size()));
    }
};

TEST_F(OnEmulator, TheVgg16TakesAStepWithinItsPlan) {
    const Outcome outcome = train_vgg16("--budget min --batch 2 --steps 1", 1);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_GT(metrics("run", true).at(0)["loss"].number(), 0);
    EXPECT_LE(most_bytes(outcome), Json(outcome.out)["planned_peak_bytes"].number());
}

TEST_F(OnEmulator, SlowlyTheVgg16LearnsFromJpegFilesInBf16) {
    const Outcome outcome =
        train_vgg16("--budget 4GiB --timesteps 4 --epochs 10 --set optimizer.lr=0.01", 30);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const std::vector<double> losses = column(metrics("run", false), "train_loss");
    ASSERT_EQ(losses.size(), 10U);
    EXPECT_LT(*std::min_element(losses.end() - 3, losses.end()), 0.6 * losses.front());
    EXPECT_LE(most_bytes(outcome), Json(outcome.out)["planned_peak_bytes"].number());
}

TEST_F(OnEmulator, TrainSaysThatFp32IsSlow) {
    const Outcome outcome =
        Process("train net.json --data pets --out run --device cuda --steps 1").wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("fp32 leaves the tensor cores"));
}

TEST_F(OnEmulator, DoctorShowsTheAlgorithmsAndTheMemory) {
    const Outcome outcome = Process("doctor --json").wait();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const Json cuda = Json(outcome.out)["cuda"];
    EXPECT_EQ(cuda["tiny_step"].text(), "ok");
    EXPECT_EQ(cuda["algorithms"].at(0)["tensor_cores"].text(), "false");
    EXPECT_EQ(cuda["fp16_algorithms"].at(0)["tensor_cores"].text(), "true");
    EXPECT_EQ(cuda["memory_stages"].items().back()["name"].text(), "first steps");
    EXPECT_THAT(Process("doctor").wait().out, HasSubstr("on tensor cores, 2 of 2 frames a call"));
}

} // namespace
} // namespace cli
