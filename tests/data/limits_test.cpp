// Files past the stated limits, and data that is large but within them.
#include "tests/data/support.h"

#include <malloc.h>
#include <tiffio.h>
#include <webp/encode.h>

namespace data_test {
namespace {

std::string repeated(const std::string &text, size_t times) {
    std::string all;
    all.reserve(text.size() * times);
    for (size_t i = 0; i < times; i++) {
        all += text;
    }
    return all;
}

class Limits : public Dataset {
  public:
    // The data is a hole, which takes no room on the disk.
    std::string put_header(const std::string &header, uint64_t data_bytes = 0) const {
        std::string path = put("a.safetensors", bytes_of<uint64_t>({header.size()}) + header);
        fs::resize_file(path, 8 + header.size() + data_bytes);
        return path;
    }

    // From now on `growth` is measured. False if that cannot be done here.
    bool watch_memory() {
        std::ofstream reset("/proc/self/clear_refs");
        reset << "5" << std::flush;
        before = process_bytes("VmRSS:");
        return reset && process_bytes("VmHWM:") > 0 && !is_sanitized();
    }

    int64_t growth() const {
        return process_bytes("VmHWM:") - before;
    }

    int64_t before = 0;
};

TEST_F(Limits, OfASafetensorsHeaderAreTestedBeforeItIsParsed) {
    for (const std::string &value : {"[" + repeated("0,", 1000000) + "0]",
                                     "[" + repeated("{},", 200000) + "0]", repeated("[", 8)}) {
        const std::string path = put_header(R"({"__metadata__":)" + value + "}");
        const bool is_watched = watch_memory();
        EXPECT_FAILS(open(path), SFIT_INVALID, "has a header past the limits");
        EXPECT_TRUE(!is_watched || growth() < 8 << 20) << growth();
    }
    const std::string path = put("a.safetensors", bytes_of<uint64_t>({33 << 20}) + "{");
    fs::resize_file(path, 40 << 20);
    EXPECT_FAILS(open(path), SFIT_INVALID, "past the limit of 32");

    const std::string text = R"(\"\\)" + repeated("[{,", 100);
    EXPECT_FAILS(open(put_header(R"({"__metadata__":{"a":")" + text + "\"}}")), SFIT_INVALID,
                 "has no tensor \"inputs\"");
}

TEST_F(Limits, OfAHeaderHoldForWritingToo) {
    const std::string text(SFIT_SAFETENSORS_MAX_HEADER_BYTES, 'a');
    const char *metadata[] = {"key", text.c_str(), nullptr};
    sfit_safetensors_writer *writer = nullptr;
    EXPECT_FAILS(sfit_safetensors_begin(nullptr, (root + "a").c_str(), nullptr, 0, metadata,
                                        &writer, &error),
                 SFIT_INVALID, "past the limit of 32");
    EXPECT_TRUE(fs::is_empty(root));
}

TEST_F(Limits, OnSamplesHoldForArraysAndClips) {
    use_model("[1]");
    const uint64_t rows = uint64_t{1} << 32U;
    EXPECT_FAILS(open(put_header(R"({"inputs":{"dtype":"U8","shape":[4294967296,1],)"
                                 R"("data_offsets":[0,4294967296]}})",
                                 rows)),
                 SFIT_INVALID, "past the limit of 4294967295 samples");
    const std::string clip = put("a.npy", npy("(4294967296, 1)", ""));
    fs::resize_file(clip, fs::file_size(clip) + rows);
    EXPECT_FAILS(open(clip), SFIT_INVALID, "past the limit of 4294967295 samples");
}

TEST_F(Limits, OfAnIdxFileAreTestedBeforeItIsUnpacked) {
    const std::pair<std::vector<uint32_t>, const char *> cases[] = {
        {{4000000000, 0, 0}, "the image has no pixels"},
        {{1, 20000, 20000}, "too large at 20000x20000"},
        {{4000000000, 28, 28}, "cut short"},
    };
    for (const auto &[dims, text] : cases) {
        put_gzipped("train-images-idx3-ubyte.gz", idx(dims, ""));
        EXPECT_FAILS(open(root, true), SFIT_INVALID, text);
    }
}

TEST_F(Limits, OnNestedFoldersAreStated) {
    put_images({repeated("a/", 32) + "1"});
    ASSERT_OK(open(root));
    put_images({repeated("a/", 33) + "1"});
    EXPECT_FAILS(open(root), SFIT_INVALID, "at most 32 deep");
}

TEST_F(Limits, ALongClipIsNeverHeldWhole) {
    use_model("[2, 64, 64]", "sequence");
    crop_time = true;
    const std::string clip = put("a.npy", npy("(100000, 2, 64, 64)", ""));
    fs::resize_file(clip, fs::file_size(clip) + 100000 * 8192);
    if (!watch_memory()) {
        GTEST_SKIP() << "the peak resident size cannot be measured here";
    }
    ASSERT_OK(read(clip));
    EXPECT_EQ(samples.size(), 1U);
    const int64_t code_and_test = 1 << 20;
    EXPECT_LT(growth(), sfit_loader_bytes(model.get(), 0, 0, 0) + code_and_test);
}

TEST_F(Limits, MetadataIsPassedOverInDataAndCountedInWeights) {
    use_model("[1]");
    const std::string path =
        put_header(R"({"__metadata__":{"a":")" + repeated("}],\\\"", 1 << 20) +
                       R"("},"inputs":{"dtype":"U8","shape":[3,1],"data_offsets":[0,3]}})",
                   3);
    const bool is_watched = watch_memory();
    ASSERT_OK(open(path));
    EXPECT_EQ(info().train_samples, 3);
    EXPECT_EQ(info().extra_bytes, 0U);
    EXPECT_TRUE(!is_watched || growth() < 1 << 20) << growth();
    const auto weights = open_tensors(path);
    EXPECT_TRUE(!is_watched || growth() < static_cast<int64_t>(sfit_header_bytes(path.c_str())));
    EXPECT_EQ(sfit_header_bytes(fixture("weights.safetensors").c_str()), 0U);
    EXPECT_EQ(sfit_header_bytes(root.c_str()), 0U);
}

TEST_F(Limits, ASplitIsCountedBeforeItIsMade) {
    use_model("[1]");
    ASSERT_OK(open(
        put_header(R"({"inputs":{"dtype":"U8","shape":[3000000,1],"data_offsets":[0,3000000]},)"
                   R"("labels":{"dtype":"U8","shape":[3000000],"data_offsets":[3000000,6000000]}})",
                   6000000)));
    const uint64_t stated = info().extra_bytes;
    const bool is_watched = watch_memory();
    ASSERT_OK(sfit_dataset_split(dataset.get(), {0.1, 0, {}}, &error));
    EXPECT_EQ(info().validation_samples, 300000);
    EXPECT_EQ(info().extra_bytes, stated);
    EXPECT_LT(stated, 512U << 10U);
    EXPECT_TRUE(!is_watched || growth() < static_cast<int64_t>(stated) + (512 << 10)) << growth();
}

void write_tiff(const std::string &path, const std::vector<uint8_t> &rgb, int width, int height) {
    TIFF *tiff = TIFFOpen(path.c_str(), "w");
    for (const auto &[tag, value] : {std::pair{TIFFTAG_IMAGEWIDTH, width},
                                     {TIFFTAG_IMAGELENGTH, height},
                                     {TIFFTAG_ROWSPERSTRIP, height},
                                     {TIFFTAG_BITSPERSAMPLE, 8},
                                     {TIFFTAG_SAMPLESPERPIXEL, 3},
                                     {TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG},
                                     {TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB},
                                     {TIFFTAG_COMPRESSION, COMPRESSION_LZW}}) {
        TIFFSetField(tiff, tag, value);
    }
    TIFFWriteEncodedStrip(tiff, 0, const_cast<uint8_t *>(rgb.data()),
                          static_cast<tmsize_t>(rgb.size()));
    TIFFClose(tiff);
}

// Their libraries allocate for themselves, so the threads must take turns.
TEST_F(Limits, LargeWebpAndTiffFilesStayInTheMemoryThatIsStated) {
    mallopt(M_MMAP_THRESHOLD,
            128 << 10); // or glibc keeps freed blocks, as the programs' heap does not
    const int width = 1500;
    const int height = 1000;
    std::vector<uint8_t> rgb(size_t{3} * width * height);
    for (size_t i = 0; i < rgb.size(); i++) {
        rgb[i] = static_cast<uint8_t>(i % 3 * 100 + i / (30 * width) % 50);
    }
    uint8_t *bytes = nullptr;
    const size_t size = WebPEncodeLosslessRGB(rgb.data(), width, height, 3 * width, &bytes);
    for (const std::string name : {"1", "2", "3"}) {
        put(name + ".webp", {bytes, bytes + size});
        write_tiff(root + name + ".tif", rgb, width, height);
    }
    WebPFree(bytes);
    options.threads = 6;
    const bool is_watched = watch_memory();
    ASSERT_OK(read(root));
    ASSERT_EQ(samples.size(), 6U);
    EXPECT_EQ(samples[0].values, samples[1].values);
    const uint64_t stated = sfit_loader_bytes(model.get(), 0, 0, 6) + info().extra_bytes;
    EXPECT_LT(stated, 40U << 20U);
    EXPECT_TRUE(!is_watched || growth() <= static_cast<int64_t>(stated)) << growth();
}

// In the suite 'slow'. One folder is the worst case: its names are sorted together.
TEST_F(Limits, SlowlyAMillionImagesAreListedInTheMemoryThatIsStated) {
    const int files = 1000000;
    const int links = 50000; // to one file; ext4 allows 65,000
    put_images({"b/1"});
    fs::create_directory(root + "a");
    const auto name_of = [](int file) { return "a/" + std::to_string(10000000 + file) + ".png"; };
    for (int file = 0; file < files - 1; file++) {
        if (file % links == 0) {
            put_images({name_of(file)});
        } else {
            fs::create_hard_link(root + name_of(file / links * links), root + name_of(file));
        }
    }
    const bool is_watched = watch_memory();
    ASSERT_OK(open(root));
    EXPECT_EQ(info().train_samples, files);
    sfit_sample_name name;
    ASSERT_TRUE(sfit_dataset_sample(dataset.get(), 765432, &name));
    EXPECT_EQ(name.text, root + name_of(765432));
    ASSERT_OK(sfit_dataset_split(dataset.get(), {0.1, 0, {}}, &error));
    pass.shuffle = true;
    pass.position = files - 100;
    ASSERT_OK(read());
    EXPECT_EQ(samples.size(), 100U);
    const uint64_t stated = sfit_loader_bytes(model.get(), 0, 0, 0) + info().extra_bytes;
    EXPECT_LT(stated, 36U << 20U);
    EXPECT_TRUE(!is_watched || growth() <= static_cast<int64_t>(stated)) << growth();
    RecordProperty("stated_bytes", std::to_string(stated));
    RecordProperty("taken_bytes", std::to_string(growth()));
}

} // namespace
} // namespace data_test
