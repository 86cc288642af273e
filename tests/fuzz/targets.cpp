#include "tests/fuzz/targets.h"
#include "tests/overrides.h"

#include "spikefit.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <sstream>

namespace fuzz {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

template <typename Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle *)>;

// ---- What the targets share ---------------------------------------------------------------------

void require(bool holds, const char *what) {
    if (!holds) {
        std::cerr << "Fault: " << what << '\n';
        std::abort();
    }
}

// No content may pass for a failing disk, a shortage of memory or a bug.
template <typename Call>
bool accepts(Call call) {
    sfit_error error{};
    const sfit_status status = call(&error);
    require(status == SFIT_OK || status == SFIT_INVALID || status == SFIT_UNSUPPORTED,
            error.message);
    require(status == SFIT_OK || error.message[0], "a refusal has no message");
    return status == SFIT_OK;
}

// `error` is the call's last argument.
#define ACCEPTS(call) accepts([&](sfit_error *error) { return call; })
#define MUST(call) require(ACCEPTS(call), #call)

struct Scratch {
    Scratch() {
        require(mkdtemp(path.data()) != nullptr, "no scratch folder");
    }
    ~Scratch() {
        std::error_code ignored;
        fs::remove_all(path, ignored);
    }
    std::string path = fs::temp_directory_path() / "spikefit-fuzz-XXXXXX";
};

std::string put(const std::string &name, const std::string &bytes) {
    static const Scratch scratch;
    const fs::path path = fs::path(scratch.path) / name;
    fs::create_directories(path.parent_path());
    fs::remove(path); // some file systems flush a file that is overwritten
    require(std::ofstream(path, std::ios::binary)
                .write(bytes.data(), static_cast<std::streamsize>(bytes.size()))
                .flush()
                .good(),
            "the scratch folder is full");
    return path;
}

std::string contents(const fs::path &path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

Inputs files_in(const std::string &folder, const std::string &ending = "") {
    Inputs found;
    std::error_code absent;
    for (const auto &entry :
         fs::recursive_directory_iterator(SFIT_SOURCE_DIR "/" + folder, absent)) {
        if (entry.is_regular_file() && (ending.empty() || entry.path().extension() == ending)) {
            found.push_back(contents(entry.path()));
        }
    }
    return found;
}

template <typename Number>
std::string bytes_of(Number number) {
    return {reinterpret_cast<const char *>(&number), sizeof number};
}

const char *const small_model = R"({"format": 1, "timesteps": 3,
    "input": {"shape": [2, 4, 5], "encoding": "sequence", "scale": 0.5},
    "layers": [{"type": "conv2d", "name": "conv", "out_channels": 2, "kernel_size": [4, 5]},
               {"type": "batch_norm"}, {"type": "leaky", "beta": 0.5}, {"type": "flatten"},
               {"type": "linear", "out_features": 4, "bias": false}],
    "loss": {"type": "mse", "over_time": "each"},
    "optimizer": {"type": "adam", "lr": 0.1, "accumulate": 2, "clip_norm": 1},
    "schedule": {"type": "cosine", "unit": "step", "warmup": 2},
    "augment": {"crop": {"scale": [0.5, 1]}, "flip": true, "shift": 1}})";

Owned<sfit_model> parse(const std::string &json, std::vector<const char *> overrides = {}) {
    overrides.push_back(nullptr);
    // A copy with no terminator, so that reading past its end is seen.
    const std::vector<char> text(json.begin(), json.end());
    sfit_model *model = nullptr;
    ACCEPTS(sfit_model_parse(text.empty() ? "" : text.data(), text.size(),
                             OverrideOptions(overrides.data()).get(), &model, error));
    return {model, sfit_model_destroy};
}

// ---- Text ---------------------------------------------------------------------------------------

bool run_size(const std::string &input) {
    uint64_t bytes = 0;
    uint64_t again = 0;
    if (!ACCEPTS(sfit_size_parse(input.c_str(), &bytes, error))) {
        return false;
    }
    // The largest sizes round up to one that is too large to read.
    const bool is_read = ACCEPTS(sfit_size_parse(sfit_size_format(bytes).text, &again, error));
    require(is_read ? again >= bytes : bytes == 0 || bytes > uint64_t{1} << 62U,
            "a size's text reads back as less");
    return true;
}

Inputs size_seeds() {
    return {"3GiB", "3G", "3 gb", "31.74GiB", "500MiB", "1.5 TB"};
}

bool examine(const Owned<sfit_model> &model) {
    if (!model) {
        return false;
    }
    auto info = SFIT_INIT(sfit_model_info);
    auto layer = SFIT_INIT(sfit_layer_info);
    auto tensor = SFIT_INIT(sfit_tensor_info);
    sfit_model_describe(model.get(), &info);
    for (size_t i = 0; i < info.layers; i++) {
        require(sfit_model_layer(model.get(), i, &layer) && *layer.name, "a layer has no name");
    }
    for (size_t i = 0; i < info.tensors; i++) {
        require(sfit_model_tensor(model.get(), i, &tensor) && *tensor.name, "a tensor has no name");
    }
    require(sfit_loader_bytes(model.get(), 0, 0, 0) > 0, "a loader takes no memory");
    require(sfit_model_learning_rate(model.get(), 5, 3, 9) >= 0, "the learning rate is no rate");
    require(parse(info.json) != nullptr, "a model's own JSON is refused");
    return true;
}

bool run_model(const std::string &input) {
    return examine(parse(input));
}

Inputs model_seeds() {
    Inputs seeds = files_in("tools/models", ".json");
    std::string utf16 = "\xFF\xFE";
    for (const char letter : std::string(small_model)) {
        utf16 += {letter, '\0'};
    }
    seeds.insert(seeds.end(), {small_model, utf16});
    return seeds;
}

bool run_override(const std::string &input) {
    return examine(parse(small_model, {input.c_str()}));
}

Inputs override_seeds() {
    return {
        "optimizer.lr=1e-4",
        "layers.conv.stride=[2, 3]",
        "input.encoding=rate",
        R"(layers.1={"type": "upsample", "scale_factor": 2.5, "mode": "bilinear"})",
        R"(layers.1={"type": "conv_transpose2d", "out_channels": 4, "kernel_size": 3, "groups": 2})",
        R"(layers.1={"type": "zero_pad2d", "padding": [1, 2, 3, 4]})",
        R"(layers.2={"type": "concat", "inputs": ["conv", "1"]})",
        R"(layers.2={"type": "synaptic", "alpha": 0.5, "beta": 0.5, "learn_alpha": true})",
        R"(layers.2={"type": "plif", "v_reset": null, "surrogate": {"type": "triangle"}})"};
}

// ---- Data ---------------------------------------------------------------------------------------

// Whether a sample could be read. Each byte of a small file may be a sample, so it stops early.
bool reads(const sfit_model *model, const std::string &path, bool crop_time = false) {
    auto options = SFIT_INIT(sfit_dataset_options);
    options.crop_time = crop_time;
    sfit_dataset *opened = nullptr;
    if (!ACCEPTS(sfit_dataset_open(model, path.c_str(), &options, &opened, error))) {
        return false;
    }
    const Owned<sfit_dataset> dataset{opened, sfit_dataset_destroy};
    auto info = SFIT_INIT(sfit_dataset_info);
    sfit_dataset_describe(opened, &info);
    if (info.extra_bytes > 64U << 20U) { // as a small budget would refuse it
        return false;
    }
    sfit_dataset_text summary;
    sfit_dataset_summary(opened, &summary);
    sfit_fingerprint fingerprint;
    MUST(sfit_dataset_fingerprint(opened, &fingerprint, error));
    ACCEPTS(sfit_dataset_split(opened, {0.5, 0, {}}, error));
    sfit_loader *made = nullptr;
    MUST(sfit_loader_create(opened, nullptr, &made, error));
    const Owned<sfit_loader> loader{made, sfit_loader_destroy};
    auto pass = SFIT_INIT(sfit_pass);
    auto batch = SFIT_INIT(sfit_batch);
    auto loaded = SFIT_INIT(sfit_loaded);
    pass.shuffle = pass.augment = true;
    MUST(sfit_loader_start(made, &pass, error));
    return ACCEPTS(sfit_loader_next(made, &batch, &loaded, error)) && loaded.samples > 0;
}

bool reads_arrays(const std::string &path) {
    static const auto sequences = parse(small_model);
    static const auto stills = parse(small_model, {"input.encoding=direct"});
    const bool as_sequences = reads(sequences.get(), path) || reads(sequences.get(), path, true);
    static const auto resized = parse(small_model, {"input.resize=area"});
    const bool as_resized = reads(resized.get(), path, true);
    return reads(stills.get(), path) || as_sequences || as_resized;
}

const sfit_model *image_model() {
    static const auto model =
        parse(small_model, {"input.encoding=direct", "input.shape=[3, 4, 5]", "augment={}"});
    return model.get();
}

bool run_safetensors(const std::string &input) {
    return reads_arrays(put("data.safetensors", input));
}

Inputs safetensors_seeds() {
    const auto with_inputs = [](const std::string &others, const std::string &data) {
        const std::string header =
            R"({"__metadata__":{"a":"\"["},)"
            R"("inputs":{"dtype":"U8","shape":[2,2,2,4,5],"data_offsets":[0,160]},)" +
            others + "}";
        return bytes_of<uint64_t>(header.size()) + header + std::string(160, 1) + data;
    };
    return {with_inputs(R"("labels":{"dtype":"I16","shape":[2],"data_offsets":[160,164]},)"
                        R"("lengths":{"dtype":"U8","shape":[2],"data_offsets":[164,166]})",
                        "\0\0\3\0\1\2"s),
            with_inputs(R"("targets":{"dtype":"F16","shape":[2,2,4],"data_offsets":[160,192]})",
                        std::string(32, 1))};
}

bool run_numpy(const std::string &input) {
    return reads_arrays(put("frames.npz", input));
}

Inputs numpy_seeds(const std::string &ending) {
    Inputs seeds;
    for (const std::string folder : {"forms", "targets", "duration_25"}) {
        const Inputs files = files_in("tests/data/fixtures/frames/" + folder, ending);
        seeds.insert(seeds.end(), files.begin(), files.end());
    }
    return seeds;
}

bool run_npz_set(const std::string &input) {
    static const auto model = parse(
        small_model, {"input.encoding=direct", "input.shape=[1, 4, 5]", "input.resize=bilinear"});
    return reads(model.get(), put("set.npz", input));
}

Inputs npz_set_seeds() {
    Inputs seeds;
    for (const std::string name : {"keras", "medmnist", "plain", "unnamed", "column-major"}) {
        seeds.push_back(contents(SFIT_SOURCE_DIR "/tests/data/fixtures/sets/" + name + ".npz"));
    }
    return seeds;
}

// The input is a byte that gives the size of the labels' file, that file, and the images' file.
bool run_idx(const std::string &input) {
    if (input.empty()) {
        return false;
    }
    const size_t size = std::min<size_t>(static_cast<uint8_t>(input[0]), input.size() - 1);
    put("idx/train-labels-idx1-ubyte", input.substr(1, size));
    const fs::path images = put("idx/train-images-idx3-ubyte", input.substr(1 + size));
    return reads(image_model(), images.parent_path());
}

Inputs idx_seeds() {
    const std::string labels = "\12\0\0\10\1\0\0\0\2\3\1"s;
    const std::string images = "\0\0\10\3\0\0\0\2\0\0\0\2\0\0\0\3abcdefghijkl"s;
    const std::string path = put("packed", "");
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, images.data(), static_cast<unsigned>(images.size()));
    gzclose(file);
    return {labels + images, labels + contents(path)};
}

// A few bytes of runs can fill an image at the limit, which takes seconds and reaches nothing new.
bool is_slow_bitmap(const std::string &input) {
    int32_t header[3] = {}; // its size, the width and the height
    if (input.size() >= 14 + sizeof header) {
        std::memcpy(header, &input[14], sizeof header);
    }
    const int64_t pixels = std::abs(int64_t{header[1]} * header[2]);
    return header[0] != 12 && pixels > 1 << 20 && pixels <= 1 << 28;
}

bool run_bmp(const std::string &input) {
    return input.rfind("BM", 0) == 0 && !is_slow_bitmap(input) &&
           reads(image_model(), put("image", input));
}

// `Starts` are the letters that a file of the format may begin with.
template <char... Starts>
bool run_image(const std::string &input) {
    return !input.empty() && ((input[0] == Starts) || ...) &&
           reads(image_model(), put("image", input));
}

template <char... Starts>
Inputs image_seeds() {
    Inputs seeds;
    for (const std::string &file : files_in("tests/data/fixtures/more-images")) {
        if (((file[0] == Starts) || ...)) {
            seeds.push_back(file);
        }
    }
    return seeds;
}

// ---- Weights ------------------------------------------------------------------------------------

struct Network {
    explicit Network(const std::string &json = small_model) : model(parse(json.c_str())) {
        auto options = SFIT_INIT(sfit_plan_options);
        options.threads = 1;
        sfit_plan *planned = nullptr;
        MUST(sfit_plan_create(model.get(), &options, &planned, error));
        plan.reset(planned);
        sfit_net *made = nullptr;
        MUST(sfit_net_create(planned, nullptr, &made, error));
        net.reset(made);
    }
    Owned<sfit_model> model;
    Owned<sfit_plan> plan{nullptr, sfit_plan_destroy};
    Owned<sfit_net> net{nullptr, sfit_net_destroy};
};

// It is never destroyed: at exit the libraries under it may have gone first.
sfit_net *shared_net() {
    static const Network *const network = new Network;
    return network->net.get();
}

// The input's lines are a step, which must set `s`. Equations that are accepted must also run.
bool run_equations(const std::string &input) {
    sfit_builder *made = nullptr;
    MUST(sfit_builder_create(nullptr, &made, error));
    const Owned<sfit_builder> builder{made, sfit_builder_destroy};
    const double shape[] = {3, 2, 2};
    sfit_builder_number(made, "timesteps", 3);
    sfit_builder_numbers(made, "input.shape", shape, 3);
    sfit_builder_text(made, "loss.type", "mse");
    sfit_builder_layer(made, "neuron", "n");
    for (const auto &[name, per] : {std::pair{"a", "channel"}, {"b", "step"}, {"c", "layer"}}) {
        sfit_builder_number(made, ("parameters."s + name + ".value").c_str(), 0.5);
        sfit_builder_text(made, ("parameters."s + name + ".per").c_str(), per);
        sfit_builder_flag(made, ("parameters."s + name + ".learn").c_str(), true);
    }
    sfit_builder_number(made, "state.v", 0);
    sfit_builder_text(made, "state.w", "a * x");
    Inputs lines;
    std::istringstream text(input);
    for (std::string line; std::getline(text, line);) {
        lines.push_back(line);
    }
    std::vector<const char *> step;
    for (const std::string &line : lines) {
        step.push_back(line.c_str());
    }
    sfit_builder_texts(made, "step", step.data(), step.size());
    sfit_builder_text(made, "output", "s");
    sfit_model *built = nullptr;
    if (!ACCEPTS(sfit_builder_finish(made, &built, error))) {
        return false;
    }
    const Owned<sfit_model> model{built, sfit_model_destroy};
    auto info = SFIT_INIT(sfit_model_info);
    sfit_model_describe(built, &info);
    const float values[12] = {0, 1, -1, 0.5F, 2.5F, -3, 1e-3F, 100, 0.25F, -0.5F, 4, 1e20F};
    auto batch = SFIT_INIT(sfit_batch);
    auto result = SFIT_INIT(sfit_result);
    batch.samples = 1;
    batch.inputs = batch.targets = values;
    batch.observe = true;
    const Network network(info.json);
    require(sfit_net_train(network.net.get(), &batch, &result, nullptr) != SFIT_INTERNAL,
            "accepted equations do not run");
    return true;
}

Inputs equations_seeds() {
    return {"h = sigmoid(a) * v + x - w\ns = spike(h - 1)\nv = h * (1 - detach(s))\nw += b * s",
            "v = v / 2 + x\ns = gradient(round(clamp(v, 0, 4)), v, 0 <= v <= 4) / 4  # counts",
            "s = exp(-t) ** c % 3 // .5 if x > 1e-2 and not v or True else min(w, inf) * pi",
            "s = where(x != a, tanh(x), softplus(b)) + log1p(abs(x)) - rsqrt(max(erf(w), 2))"};
}

bool run_weights(const std::string &input) {
    const std::string path = put("weights", input);
    return ACCEPTS(sfit_net_load(shared_net(), path.c_str(), false, error)) ||
           ACCEPTS(sfit_net_load(shared_net(), path.c_str(), true, error));
}

Inputs weights_seeds() {
    const std::string path = put("seed", "");
    const char *const classes[] = {"cat", "dog", nullptr};
    const Network network;
    sfit_net_set_split(network.net.get(), {0.25, 7, {}});
    MUST(sfit_net_save(network.net.get(), path.c_str(), classes, error));
    return {contents(path)};
}

// Nothing in torch.save's legacy format is under a checksum, so its seed leads furthest.
bool run_torch(const std::string &input) {
    static const Network network(contents(SFIT_SOURCE_DIR "/tests/weights/fixtures/net.json"));
    auto options = SFIT_INIT(sfit_load_options);
    options.partial = true;
    const std::string path = put("weights", input);
    if (ACCEPTS(sfit_net_load_with(network.net.get(), path.c_str(), &options, error))) {
        return true;
    }
    options.key = "ema";
    return ACCEPTS(sfit_net_load_with(network.net.get(), path.c_str(), &options, error));
}

// The input lacks the checksum at the file's end, which would stop nearly every mutation.
bool run_checkpoint(const std::string &input) {
    const uLong crc = crc32_z(0, reinterpret_cast<const Bytef *>(input.data()), input.size());
    const std::string path = put("checkpoint", input + bytes_of(static_cast<uint32_t>(crc)));
    sfit_checkpoint *opened = nullptr;
    if (!ACCEPTS(sfit_checkpoint_open(path.c_str(), nullptr, &opened, error))) {
        return false;
    }
    const Owned<sfit_checkpoint> checkpoint{opened, sfit_checkpoint_destroy};
    auto info = SFIT_INIT(sfit_checkpoint_info);
    sfit_checkpoint_describe(opened, &info);
    require(info.steps >= 0 && info.state, "a checkpoint has no step or no state");
    return ACCEPTS(sfit_net_restore(shared_net(), opened, error));
}

Inputs checkpoint_seeds() {
    const std::string path = put("seed", "");
    MUST(sfit_net_checkpoint(Network().net.get(), path.c_str(), nullptr, "{}", error));
    const std::string bytes = contents(path);
    return {bytes.substr(0, bytes.size() - sizeof(uint32_t))};
}

} // namespace

std::vector<Target> targets() {
    return {
        {"size", run_size, size_seeds},
        {"model", run_model, model_seeds},
        {"override", run_override, override_seeds},
        {"equations", run_equations, equations_seeds},
        {"safetensors", run_safetensors, safetensors_seeds},
        {"npy", run_numpy, [] { return numpy_seeds(".npy"); }},
        {"npz", run_numpy, [] { return numpy_seeds(".npz"); }},
        {"npz_set", run_npz_set, npz_set_seeds},
        {"idx", run_idx, idx_seeds},
        {"bmp", run_bmp, [] { return files_in("tests/data/fixtures/images", ".bmp"); }},
        {"ppm", run_image<'P'>, image_seeds<'P'>},
        {"tiff", run_image<'I', 'M'>, image_seeds<'I', 'M'>},
        {"webp", run_image<'R'>, image_seeds<'R'>},
        {"weights", run_weights, weights_seeds},
        {"torch", run_torch, [] { return files_in("tests/weights/fixtures", ".pth"); }},
        {"checkpoint", run_checkpoint, checkpoint_seeds},
    };
}

Inputs findings(const Target &target) {
    return files_in("tests/fuzz/findings/"s + target.name);
}

} // namespace fuzz
