// Scratch folders, small models, and reading a data set into plain vectors.
#ifndef SFIT_TESTS_DATA_SUPPORT_H
#define SFIT_TESTS_DATA_SUPPORT_H

#include <gmock/gmock.h>
#include <zlib.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

extern "C" {
#include "data/safetensors.h"
#include "tests/overrides.h"
}

namespace data_test {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

inline std::string fixture(const std::string &name) {
    return SFIT_SOURCE_DIR "/tests/data/fixtures/" + name;
}

inline std::string contents(const std::string &path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

template <typename Item>
std::string bytes_of(const std::vector<Item> &items) {
    return {reinterpret_cast<const char *>(items.data()), items.size() * sizeof(Item)};
}

template <typename Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle *)>;

struct Sample {
    int64_t index;
    std::string name;                   // from the scratch folder
    int32_t label;                      // -1 if there is none
    std::vector<float> values, targets; // or a mask
    int32_t length;                     // -1 if its batch has no lengths
};

inline bool operator==(const Sample &a, const Sample &b) {
    return a.index == b.index && a.label == b.label && a.values == b.values &&
           a.targets == b.targets && a.length == b.length;
}

// A test's state: a folder, and the model, data set and loader last made.
class DataTest : public testing::Test {
  public:
    void SetUp() override {
        std::string pattern = testing::TempDir() + "spikefit-data-XXXXXX";
        ASSERT_NE(mkdtemp(pattern.data()), nullptr);
        root = pattern + "/";
        use_model("[1, 2, 2]");
    }

    void TearDown() override {
        loader.reset();
        fs::remove_all(root);
    }

    std::string put(const std::string &name, const std::string &bytes) const {
        fs::create_directories(fs::path(root + name).parent_path());
        std::ofstream(root + name, std::ios::binary) << bytes;
        return root + name;
    }

    // `input` is the shape and any further keys. The model has 3 timesteps and, unless the
    // `overrides` change its layers, 4 outputs.
    void use_model(const std::string &input, const std::string &encoding = "direct",
                   std::vector<const char *> overrides = {}) {
        const std::string json =
            R"({"format": 1, "timesteps": 3, "input": {"encoding": ")" + encoding +
            R"(", "shape": )" + input +
            R"(}, "layers": [{"type": "flatten"}, {"type": "linear", "out_features": 4}],
                "loss": {"type": "cross_entropy", "over_time": "mean"},
                "optimizer": {"type": "sgd", "lr": 0.1}})";
        overrides.push_back(nullptr);
        loader.reset();
        dataset.reset();
        sfit_model *made = nullptr;
        ASSERT_EQ(sfit_model_parse(json.data(), json.size(),
                                   OverrideOptions(overrides.data()).get(), &made, &error),
                  SFIT_OK)
            << error.message;
        model.reset(made);
    }

    sfit_status open(const std::string &path, bool ignore_labels = false) {
        auto wanted = SFIT_INIT(sfit_dataset_options);
        wanted.ignore_labels = ignore_labels;
        wanted.crop_time = crop_time;
        wanted.rules = rules;
        wanted.need_labels = need_labels;
        sfit_dataset *made = nullptr;
        const sfit_status status =
            sfit_dataset_open(model.get(), path.c_str(), &wanted, &made, &error);
        loader.reset();
        dataset.reset(made);
        return status;
    }

    sfit_dataset_info info() const {
        auto result = SFIT_INIT(sfit_dataset_info);
        sfit_dataset_describe(dataset.get(), &result);
        return result;
    }

    sfit_status start() {
        if (!loader) {
            options.context = &skips;
            options.on_skip = [](void *context, const char *path, const char *reason) {
                static_cast<std::vector<std::string> *>(context)->push_back(
                    fs::path(path).filename().string() + ": " + reason);
            };
            sfit_loader *made = nullptr;
            const sfit_status status = sfit_loader_create(dataset.get(), &options, &made, &error);
            if (status != SFIT_OK) {
                return status;
            }
            loader.reset(made);
        }
        return sfit_loader_start(loader.get(), &pass, &error);
    }

    // Reads what is left of the pass into `samples` and `batch_sizes`.
    sfit_status finish() {
        samples.clear();
        batch_sizes.clear();
        positions.clear();
        for (;;) {
            auto batch = SFIT_INIT(sfit_batch);
            auto loaded = SFIT_INIT(sfit_loaded);
            const sfit_status status = sfit_loader_next(loader.get(), &batch, &loaded, &error);
            if (status != SFIT_OK || batch.samples == 0) {
                return status;
            }
            batch_sizes.push_back(batch.samples);
            positions.push_back(batch.position);
            for (int64_t row = 0; row < batch.samples; row++) {
                samples.push_back(sample_at(batch, loaded, row));
            }
        }
    }

    sfit_status read() {
        const sfit_status status = start();
        return status == SFIT_OK ? finish() : status;
    }

    sfit_status read(const std::string &path, bool ignore_labels = false) {
        const sfit_status status = open(path, ignore_labels);
        return status == SFIT_OK ? read() : status;
    }

    std::string root;
    sfit_error error{};
    bool crop_time = false, need_labels = false;
    int64_t rules = 0;
    sfit_loader_options options = SFIT_INIT(sfit_loader_options);
    sfit_pass pass = SFIT_INIT(sfit_pass);
    std::vector<Sample> samples;
    std::vector<int64_t> batch_sizes, positions;
    std::vector<std::string> skips;
    Owned<sfit_model> model{nullptr, sfit_model_destroy};
    Owned<sfit_dataset> dataset{nullptr, sfit_dataset_destroy};
    Owned<sfit_loader> loader{nullptr, sfit_loader_destroy};

  private:
    Sample sample_at(const sfit_batch &batch, const sfit_loaded &loaded, int64_t row) const {
        auto about = SFIT_INIT(sfit_model_info);
        sfit_model_describe(model.get(), &about);
        const auto row_of = [&](const float *rows, const sfit_shape &shape, bool has_time) {
            const int64_t size =
                std::accumulate(shape.dims, shape.dims + shape.rank, has_time ? about.timesteps : 1,
                                std::multiplies<>());
            return rows ? std::vector<float>(rows + row * size, rows + (row + 1) * size)
                        : std::vector<float>();
        };
        std::vector<float> targets = row_of(batch.targets, about.output, batch.targets_per_step);
        if (batch.masks) {
            const int64_t pixels = about.output.dims[1] * about.output.dims[2];
            targets.assign(batch.masks + row * pixels, batch.masks + (row + 1) * pixels);
        }
        sfit_sample_name name{};
        EXPECT_TRUE(sfit_dataset_sample(dataset.get(), loaded.indices[row], &name));
        return {loaded.indices[row],
                fs::path(name.text).lexically_relative(root),
                batch.labels ? batch.labels[row] : -1,
                row_of(batch.inputs, about.input, about.encoding == SFIT_ENCODING_SEQUENCE),
                targets,
                batch.lengths ? batch.lengths[row] : -1};
    }
};

inline Owned<sfit_safetensors> open_tensors(const std::string &path) {
    sfit_safetensors *file = nullptr;
    sfit_error error{};
    EXPECT_EQ(sfit_safetensors_open(nullptr, path.c_str(), &file, &error), SFIT_OK)
        << error.message;
    return {file, sfit_safetensors_close};
}

inline std::vector<float> values_of(const Owned<sfit_safetensors> &file, const std::string &name) {
    const sfit_stored_tensor *tensor = sfit_safetensors_find(file.get(), name.c_str());
    if (!tensor) {
        ADD_FAILURE() << "no tensor " << name;
        return {};
    }
    std::vector<float> values(tensor->elements);
    EXPECT_EQ(sfit_safetensors_read(file.get(), tensor, 0, values.size(), values.data(), nullptr),
              SFIT_OK);
    return values;
}

using Strings = std::vector<std::string>;

struct Tensor {
    const char *name;
    sfit_dtype dtype;
    sfit_stored_shape shape;
    std::string bytes;
};

inline Tensor inputs(const sfit_stored_shape &shape, float first = 0) {
    std::vector<float> values(
        std::accumulate(shape.dims, shape.dims + shape.rank, int64_t{1}, std::multiplies<>()));
    std::iota(values.begin(), values.end(), first);
    return {"inputs", SFIT_DTYPE_F32, shape, bytes_of(values)};
}

inline Tensor targets(const sfit_stored_shape &shape, float first = 0) {
    Tensor tensor = inputs(shape, first);
    tensor.name = "targets";
    return tensor;
}

inline Tensor column(const char *name, const std::vector<int64_t> &values) {
    return {name, SFIT_DTYPE_I64, {1, {static_cast<int64_t>(values.size())}}, bytes_of(values)};
}

inline std::string idx(const std::vector<uint32_t> &dims, const std::string &data) {
    std::vector<uint32_t> header{htobe32(0x800 + static_cast<uint32_t>(dims.size()))};
    for (const uint32_t size : dims) {
        header.push_back(htobe32(size));
    }
    return bytes_of(header) + data;
}

// Overrides for DataTest::use_model.
const char *const mse_at_the_end = R"(loss={"type": "mse", "over_time": "last"})";
const char *const mse_at_each_step = R"(loss={"type": "mse", "over_time": "each"})";
const char *const mse_of_input = R"(loss={"type": "mse", "over_time": "each", "target": "input"})";
const char *const same_shape = R"(layers=[{"type": "batch_norm"}])";

inline std::string npy_with_header(const std::string &header, const std::string &data) {
    return "\x93NUMPY" + bytes_of<uint16_t>({1, static_cast<uint16_t>(header.size())}) + header +
           data;
}

// `shape` is a Python tuple.
inline std::string npy(const std::string &shape, const std::string &bytes) {
    return npy_with_header("{'descr': '|u1', 'fortran_order': False, 'shape': " + shape + ", }\n",
                           bytes);
}

class Dataset : public DataTest {
  public:
    void put_images(const Strings &names) const {
        for (const std::string &name : names) {
            put(name, contents(fixture("images/rgb.png")));
        }
    }

    std::string put_gzipped(const std::string &name, const std::string &bytes) const {
        gzFile file = gzopen(put(name, "").c_str(), "wb");
        gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
        gzclose(file);
        return root + name;
    }

    std::string put_tensors(const std::string &name, const std::vector<Tensor> &tensors) const {
        std::vector<sfit_stored_tensor> list;
        std::string data;
        for (const Tensor &tensor : tensors) {
            list.push_back({tensor.name, tensor.dtype, tensor.shape, 0, 0});
            data += tensor.bytes;
        }
        sfit_safetensors_writer *writer = nullptr;
        EXPECT_EQ(sfit_safetensors_begin(nullptr, put(name, "").c_str(), list.data(), list.size(),
                                         nullptr, &writer, nullptr),
                  SFIT_OK);
        EXPECT_EQ(sfit_safetensors_append(writer, data.data(), data.size(), nullptr), SFIT_OK);
        EXPECT_EQ(sfit_safetensors_commit(writer, nullptr), SFIT_OK);
        sfit_safetensors_end(writer);
        return root + name;
    }

    // "name=label" for each sample read, in one string.
    std::string summary() const {
        std::string text;
        for (const Sample &sample : samples) {
            text += (text.empty() ? "" : " ") + sample.name;
            text += sample.label < 0 ? "" : "=" + std::to_string(sample.label);
        }
        return text;
    }

    std::string understood() const {
        sfit_dataset_text line;
        sfit_dataset_summary(dataset.get(), &line);
        return line.text;
    }

    Strings warnings() const {
        Strings all;
        for (sfit_dataset_text line; sfit_dataset_warning(dataset.get(), all.size(), &line);) {
            all.emplace_back(line.text);
        }
        return all;
    }

    Strings classes() const {
        return {info().classes, info().classes + info().class_count};
    }

    sfit_status map_classes(std::vector<const char *> names) {
        names.push_back(nullptr);
        loader.reset();
        return sfit_dataset_map_classes(dataset.get(), names.data(), &error);
    }
};

// A size in /proc/self/status, such as "RssAnon:"; 0 if the system does not give it.
inline int64_t process_bytes(const std::string &key) {
    const std::string status = contents("/proc/self/status");
    const size_t at = status.find(key);
    return at == std::string::npos ? 0 : 1024 * std::stoll(status.substr(at + key.size()));
}

inline bool is_sanitized() {
    const std::string maps = contents("/proc/self/maps");
    return maps.find("libasan") != std::string::npos || maps.find("libtsan") != std::string::npos;
}

} // namespace data_test

#define ASSERT_OK(call) ASSERT_EQ((call), SFIT_OK) << error.message

#define EXPECT_FAILS(call, status, text)                                                           \
    do {                                                                                           \
        EXPECT_EQ((call), (status));                                                               \
        EXPECT_THAT(std::string(error.message), HasSubstr(text));                                  \
    } while (false)

#endif
