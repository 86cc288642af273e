#include "tests/parity/parity.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <functional>
#include <numeric>
#include <sstream>
#include <stdexcept>

extern "C" {
#include "data/safetensors.h"
}

namespace parity {
namespace {

constexpr const char *fixtures = SFIT_SOURCE_DIR "/tests/parity/fixtures/";
constexpr int64_t epoch_steps = 2;
// For a firing rate and, relatively, a learning rate: they differ only by being stored as floats.
constexpr double exact = 1e-6;

// Calls a function of the library, whose last argument is an sfit_error, and throws if it fails.
template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
    sfit_error error{};
    if (function(arguments..., &error) != SFIT_OK) {
        throw std::runtime_error(static_cast<const char *>(error.message));
    }
}

class Fixture {
  public:
    explicit Fixture(const std::string &path) {
        sfit_safetensors *file = nullptr;
        call(sfit_safetensors_open, nullptr, path.c_str(), &file);
        file_.reset(file, sfit_safetensors_close);
    }

    [[nodiscard]] bool has(const std::string &name) const {
        return sfit_safetensors_find(file_.get(), name.c_str()) != nullptr;
    }

    [[nodiscard]] Floats floats(const std::string &name) const {
        const sfit_stored_tensor *tensor = sfit_safetensors_find(file_.get(), name.c_str());
        if (tensor == nullptr) {
            throw std::runtime_error("the fixture has no tensor " + name);
        }
        Floats values(tensor->elements);
        call(sfit_safetensors_read, file_.get(), tensor, 0U, values.size(), values.data());
        return values;
    }

    [[nodiscard]] Floats floats_if_any(const std::string &name) const {
        return has(name) ? floats(name) : Floats();
    }

    [[nodiscard]] std::vector<int32_t> integers_if_any(const std::string &name) const {
        const Floats values = floats_if_any(name);
        return {values.begin(), values.end()};
    }

    [[nodiscard]] Batch batch(const std::string &prefix, int64_t sample_elements) const {
        Batch b;
        b.inputs = floats(prefix + "/inputs");
        b.samples = static_cast<int64_t>(b.inputs.size()) / sample_elements;
        b.position = has(prefix + "/position") ? integers_if_any(prefix + "/position").at(0) : 0;
        b.targets = floats_if_any(prefix + "/targets");
        b.labels = integers_if_any(prefix + "/labels");
        b.masks = integers_if_any(prefix + "/masks");
        b.places = integers_if_any(prefix + "/places");
        b.activity = floats_if_any(prefix + "/activity");
        b.lengths = integers_if_any(prefix + "/lengths");
        b.more_follow = has(prefix + "/more_follow");
        b.classes = integers_if_any(prefix + "/classes");
        b.loss = floats(prefix + "/loss").at(0);
        b.firing_rates = floats_if_any(prefix + "/firing_rates");
        b.gradient_norms = floats_if_any(prefix + "/gradient_norms");
        b.learning_rate = floats_if_any(prefix + "/learning_rate");
        return b;
    }

    [[nodiscard]] Weights weights(const std::string &prefix) const {
        Weights found;
        const sfit_stored_tensor *tensor = nullptr;
        for (size_t i = 0; (tensor = sfit_safetensors_tensor(file_.get(), i)) != nullptr; i++) {
            const std::string name = tensor->name;
            if (name.rfind(prefix, 0) == 0) {
                found[name.substr(prefix.size())] = floats(name);
            }
        }
        return found;
    }

  private:
    std::shared_ptr<sfit_safetensors> file_;
};

sfit_model_info info_of(const Model &model) {
    sfit_model_info info = SFIT_INIT(sfit_model_info);
    sfit_model_describe(model.get(), &info);
    return info;
}

int64_t elements(const sfit_shape &shape) {
    const auto *dims = static_cast<const int64_t *>(shape.dims);
    return std::accumulate(dims, dims + shape.rank, int64_t{1}, std::multiplies<>());
}

// A batch's array from sample `first` on; null if the batch has none.
template <typename T>
const T *from(const std::vector<T> &array, int64_t samples, int64_t first) {
    return array.empty() ? nullptr : array.data() + array.size() / samples * first;
}

// Outputs past a sample's length mean nothing.
Floats without_padding(const Floats &outputs, const Batch &batch, int64_t timesteps) {
    if (batch.lengths.empty()) {
        return outputs;
    }
    const int64_t frame = static_cast<int64_t>(outputs.size()) / batch.samples / timesteps;
    Floats kept;
    for (int64_t sample = 0; sample < batch.samples; sample++) {
        const float *first = from(outputs, batch.samples, sample);
        kept.insert(kept.end(), first, first + frame * batch.lengths[sample]);
    }
    return kept;
}

// The batches of each update.
std::vector<std::vector<const Batch *>> updates_of(const Case &c) {
    std::vector<std::vector<const Batch *>> updates;
    for (const Batch &batch : c.steps) {
        if (updates.empty() || !updates.back().back()->more_follow) {
            updates.emplace_back();
        }
        updates.back().push_back(&batch);
    }
    return updates;
}

// The parity measure.
double score(const Floats &ours, const Floats &peer, const Floats &initial) {
    double error = 0;
    double change = 0;
    for (size_t i = 0; i < peer.size(); i++) {
        error += std::pow(static_cast<double>(ours.at(i)) - peer[i], 2);
        change += std::pow(static_cast<double>(peer[i]) - initial.at(i), 2);
    }
    return std::sqrt(error) / (std::sqrt(change) + 1e-3 * std::sqrt(peer.size()));
}

// Collects scores. The worst is the one that uses the most of its limit.
class Verdict {
  public:
    void note(const std::string &what, double value, double limit) {
        std::ostringstream text;
        text << what << " scores " << value << " (limit " << limit << ")";
        if (std::isnan(value) || value > limit) {
            failures_ += "\n  " + text.str();
        }
        const double used = std::isnan(value) ? HUGE_VAL : value / limit;
        if (used > most_used_) {
            most_used_ = used;
            worst_ = text.str();
        }
    }

    [[nodiscard]] testing::AssertionResult result(const Case &c) const {
        return testing::AssertionResult(failures_.empty())
               << c.name << ": at worst, " << worst_ << failures_;
    }

  private:
    double most_used_ = -1;
    std::string worst_, failures_;
};

// One net of a plan, and the scores of what it has done so far.
class Trial {
  public:
    Trial(const Case &c, const sfit_plan *plan, const Weights &weights, const Tolerance &tolerance,
          sfit_world *world = nullptr)
        : case_(c), tolerance_(tolerance), world_(world) {
        sfit_world_describe(world, &place_);
        sfit_net_options options = SFIT_INIT(sfit_net_options);
        options.seed = c.seed;
        options.world = world;
        sfit_net *net = nullptr;
        call(sfit_net_create, plan, &options, &net);
        net_.reset(net, sfit_net_destroy);
        write(weights);
    }

    void follow_schedule(int64_t step, int64_t total_steps, double peer) {
        const double rate =
            sfit_model_learning_rate(case_.model.get(), step, epoch_steps, total_steps);
        verdict_.note("learning rate " + std::to_string(step + 1), std::abs(rate / peer - 1),
                      exact);
        call(sfit_net_set_learning_rate, net_.get(), rate);
    }

    void train(const std::string &what, const std::vector<const Batch *> &batches, bool observe) {
        // A skipped update lowers the loss scale, but the running statistics have moved.
        const Weights before = read();
        for (int attempt = 0; attempt < 32; attempt++) {
            bool updated = false;
            for (const Batch *peer : batches) {
                updated = run(sfit_net_train, what, *peer, observe, nullptr);
            }
            if (updated) {
                return;
            }
            write(before);
        }
        throw std::runtime_error(what + " overflows at every loss scale");
    }

    void evaluate(const Batch &peer, float *outputs) {
        if (!run(sfit_net_evaluate, "the evaluation", peer, false, outputs)) {
            throw std::runtime_error("the evaluation reports a skipped update");
        }
    }

    void compare_figures(const Batch &peer) {
        sfit_figures_options options = SFIT_INIT(sfit_figures_options);
        options.confusion = !peer.labels.empty() || !peer.masks.empty();
        sfit_figures *made = nullptr;
        call(sfit_figures_create, net_.get(), &options, &made);
        figures_.reset(made, sfit_figures_destroy);
        evaluate(peer, nullptr);
        evaluate(peer, nullptr);
        sfit_figures_info ours = SFIT_INIT(sfit_figures_info);
        call(sfit_figures_finish, made, &ours);
        verdict_.note("the figures' samples", ours.samples == 2 * peer.samples ? 0 : 1, 0);
        verdict_.note("the figures' loss", std::abs(ours.loss - peer.loss), tolerance_.loss);
        if (options.confusion && !peer.classes.empty()) {
            compare_classes(peer, ours, 2);
        }
        if (!peer.places.empty()) {
            const auto in_top = std::count_if(peer.places.begin(), peer.places.end(),
                                              [](int32_t place) { return place < 5; });
            compare_figure("the top five", ours.top5_accuracy,
                           static_cast<double>(in_top) / static_cast<double>(peer.samples));
        }
        if (!peer.activity.empty()) {
            compare_activity(peer, ours);
        }
    }

    void compare_tensors() {
        for (const auto &[name, ours] : read()) {
            const double value = score(ours, case_.trained.at(name), case_.initial.at(name));
            verdict_.note(name, value, tolerance_.tensor);
        }
    }

    void compare_outputs(const Floats &outputs) {
        const Floats ours = without_padding(outputs, case_.evaluation, model_.timesteps);
        const Floats peer = without_padding(case_.outputs, case_.evaluation, model_.timesteps);
        verdict_.note("the output", score(ours, peer, Floats(peer.size())), tolerance_.outputs);
    }

    [[nodiscard]] testing::AssertionResult result() const {
        return verdict_.result(case_);
    }

  private:
    void write(const Weights &weights) {
        for (const auto &[name, values] : weights) {
            call(sfit_net_write, net_.get(), name.c_str(), values.data(), values.size());
        }
    }

    Weights read() {
        Weights weights;
        sfit_tensor_info tensor = SFIT_INIT(sfit_tensor_info);
        for (size_t i = 0; sfit_model_tensor(case_.model.get(), i, &tensor); i++) {
            Floats &values = weights[tensor.name];
            values.assign(case_.trained.at(tensor.name).size(), NAN);
            call(sfit_net_read, net_.get(), tensor.name, values.data(), values.size());
        }
        return weights;
    }

    // The first ranks take full shares, so the last of them often have no sample.
    [[nodiscard]] int64_t first_sample(const Batch &peer, int64_t rank) const {
        return std::min(peer.samples, (peer.samples + place_.size - 1) / place_.size * rank);
    }

    [[nodiscard]] sfit_batch share_of(const Batch &peer) const {
        const int64_t first = first_sample(peer, place_.rank);
        sfit_batch batch = SFIT_INIT(sfit_batch);
        batch.samples = first_sample(peer, place_.rank + 1) - first;
        batch.inputs = from(peer.inputs, peer.samples, first);
        batch.labels = from(peer.labels, peer.samples, first);
        batch.masks = from(peer.masks, peer.samples, first);
        batch.targets = from(peer.targets, peer.samples, first);
        batch.targets_per_step =
            static_cast<int64_t>(peer.targets.size()) > peer.samples * elements(model_.output);
        batch.lengths = from(peer.lengths, peer.samples, first);
        batch.position = peer.position;
        batch.more_follow = peer.more_follow;
        return batch;
    }

    static int64_t answers_of_a_sample(const Batch &peer) {
        return peer.masks.empty() ? 1 : static_cast<int64_t>(peer.masks.size()) / peer.samples;
    }

    [[nodiscard]] bool ignores(int32_t label) const {
        const std::string key = R"("ignore_index": )";
        const size_t at = case_.json.find(key);
        return at != std::string::npos && std::stoi(case_.json.substr(at + key.size())) == label;
    }

    // NaN is right where the peers have no figure either.
    void compare_figure(const std::string &what, double ours, double peer) {
        const bool both_lack = std::isnan(ours) && std::isnan(peer);
        verdict_.note(what, both_lack ? 0 : std::abs(ours - peer) / std::max(peer, 1.0), exact);
    }

    // `times` is how often the batch was evaluated.
    void compare_classes(const Batch &peer, const sfit_figures_info &ours, double times) {
        const std::vector<int32_t> &answers = peer.masks.empty() ? peer.labels : peer.masks;
        const auto count = [&](const auto &is_counted) {
            double sum = 0;
            for (size_t i = 0; i < answers.size(); i++) {
                sum += !ignores(answers[i]) && is_counted(answers[i], peer.classes.at(i)) ? 1 : 0;
            }
            return sum;
        };
        double iou_sum = 0;
        double seen = 0;
        for (int64_t c = 0; c < ours.classes; c++) {
            const double both = count([&](int label, int got) { return label == c && got == c; });
            const double either = count([&](int label, int got) { return label == c || got == c; });
            compare_figure("a class's accuracy", ours.class_accuracy[c],
                           both / count([&](int label, int) { return label == c; }));
            iou_sum += either > 0 ? both / either : 0;
            seen += either > 0 ? 1 : 0;
            for (int64_t d = 0; d < ours.classes; d++) {
                compare_figure(
                    "the confusion", static_cast<double>(ours.confusion[c * ours.classes + d]),
                    times * count([&](int label, int got) { return label == c && got == d; }));
            }
        }
        compare_figure("the accuracy", ours.accuracy,
                       count(std::equal_to<>()) / count([](int, int) { return true; }));
        compare_figure("the mean IoU", ours.mean_iou, peer.masks.empty() ? NAN : iou_sum / seen);
    }

    void compare_activity(const Batch &peer, const sfit_figures_info &all) {
        double joules = 0;
        sfit_activity_info ours = SFIT_INIT(sfit_activity_info);
        for (size_t i = 0; i < model_.layers; i++) {
            const std::string whose = "layer " + std::to_string(i) + "'s ";
            const float *theirs = &peer.activity.at(3 * i);
            verdict_.note(whose + "presence", sfit_figures_layer(figures_.get(), i, &ours) ? 0 : 1,
                          0);
            compare_figure(whose + "rate", std::isnan(ours.firing_rate) ? 0 : ours.firing_rate,
                           theirs[0]);
            compare_figure(whose + "synops", ours.synops, theirs[1]);
            compare_figure(whose + "MACs", ours.macs, theirs[2]);
            joules += 0.9e-12 * theirs[1] + 4.6e-12 * theirs[2];
        }
        compare_figure("the energy", all.energy_joules * 1e12, joules * 1e12);
    }

    void compare_answers(const std::string &what, const Batch &peer, const sfit_batch &batch,
                         const sfit_result &result) {
        const int32_t *classes = from(peer.classes, peer.samples, first_sample(peer, place_.rank));
        double differing = 0;
        int64_t correct = 0;
        const int32_t *ours = peer.masks.empty() ? result.classes : result.masks;
        const int32_t *answers = peer.masks.empty() ? batch.labels : batch.masks;
        for (int64_t i = 0; i < batch.samples * answers_of_a_sample(peer); i++) {
            differing += classes != nullptr && ours[i] != classes[i] ? 1 : 0;
            correct += answers != nullptr && ours[i] == answers[i] && !ignores(answers[i]) ? 1 : 0;
        }
        std::vector<int64_t> each(place_.size);
        call(sfit_world_gather, world_, &correct, sizeof correct, each.data(), "the answers");
        if (result.samples != peer.samples ||
            result.correct != std::accumulate(each.begin(), each.end(), int64_t{0})) {
            throw std::runtime_error(what + " miscounts its samples or its correct answers");
        }
        verdict_.note(what + "'s loss", std::abs(result.loss - peer.loss), tolerance_.loss);
        verdict_.note(what + "'s count of other classes", differing, 0);
    }

    void compare_layers(const std::string &what, const Batch &peer, const sfit_result &result) {
        sfit_layer_info layer = SFIT_INIT(sfit_layer_info);
        for (size_t i = 0; sfit_model_layer(case_.model.get(), i, &layer); i++) {
            const std::string whose = what + ", layer " + layer.name;
            const double rate = peer.firing_rates.at(i);
            verdict_.note(whose + "'s firing rate", std::abs(result.firing_rates[i] - rate), exact);
            if (!peer.more_follow && !result.update_skipped) {
                const double norm = peer.gradient_norms.at(i);
                verdict_.note(whose + "'s gradient norm",
                              std::abs(result.gradient_norms[i] - norm) / (norm + 0.01),
                              tolerance_.tensor);
            }
        }
    }

    // Returns false if the update was skipped.
    bool run(decltype(sfit_net_train) step, const std::string &what, const Batch &peer,
             bool observe, float *outputs) {
        sfit_batch batch = share_of(peer);
        batch.observe = observe && !peer.firing_rates.empty();
        std::vector<int32_t> classes(batch.samples * answers_of_a_sample(peer), -1);
        std::vector<double> rates(model_.layers, NAN);
        std::vector<double> norms(model_.layers, NAN);
        sfit_result result = SFIT_INIT(sfit_result);
        (peer.masks.empty() ? result.classes : result.masks) = classes.data();
        result.figures = figures_.get();
        result.outputs = outputs;
        result.firing_rates = batch.observe ? rates.data() : nullptr;
        result.gradient_norms = batch.observe ? norms.data() : nullptr;
        call(step, net_.get(), &batch, &result);
        compare_answers(what, peer, batch, result);
        if (batch.observe) {
            compare_layers(what, peer, result);
        }
        return !result.update_skipped;
    }

    const Case &case_;
    sfit_model_info model_ = info_of(case_.model);
    Tolerance tolerance_;
    sfit_world *world_;
    sfit_world_info place_ = SFIT_INIT(sfit_world_info);
    std::shared_ptr<sfit_net> net_;
    std::shared_ptr<sfit_figures> figures_;
    Verdict verdict_;
};

} // namespace

sfit_plan_options Case::options() const {
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = steps.at(0).samples;
    options.masks = !evaluation.masks.empty();
    return options;
}

Tolerance tolerance(sfit_precision precision) {
    if (precision == SFIT_PRECISION_FP32) {
        return {};
    }
    const double limit = precision == SFIT_PRECISION_FP16 ? 1e-2 : 8e-2;
    return {limit, limit, limit};
}

std::vector<std::string> names(sfit_precision precision) {
    std::vector<std::string> found;
    for (const auto &entry : std::filesystem::directory_iterator(fixtures)) {
        const std::string name = entry.path().stem();
        const bool holds = precision == SFIT_PRECISION_FP32 || name.rfind("coarse_", 0) == 0;
        if (holds && entry.path().extension() == ".json") {
            found.push_back(name);
        }
    }
    std::sort(found.begin(), found.end());
    return found;
}

Case load(const std::string &name) {
    const Fixture fixture(fixtures + name + ".safetensors");
    std::ostringstream json;
    json << std::ifstream(fixtures + name + ".json").rdbuf();
    Case c;
    c.name = name;
    c.json = json.str();
    c.model = parse(c.json);
    c.seed = static_cast<uint64_t>(fixture.floats("seed").at(0));
    c.initial = fixture.weights("initial/");
    c.trained = fixture.weights("final/");
    const sfit_model_info model = info_of(c.model);
    const int64_t sample =
        elements(model.input) * (model.encoding == SFIT_ENCODING_SEQUENCE ? model.timesteps : 1);
    while (fixture.has("train/" + std::to_string(c.steps.size()) + "/inputs")) {
        c.steps.push_back(fixture.batch("train/" + std::to_string(c.steps.size()), sample));
    }
    c.evaluation = fixture.batch("eval", sample);
    c.outputs = fixture.floats("eval/outputs");
    return c;
}

Model parse(const std::string &json) {
    sfit_model *model = nullptr;
    call(sfit_model_parse, json.data(), json.size(), nullptr, &model);
    return {model, sfit_model_destroy};
}

Plan plan(const Case &c, const sfit_plan_options &options) {
    sfit_plan *made = nullptr;
    call(sfit_plan_create, c.model.get(), &options, &made);
    return {made, [model = c.model](sfit_plan *owned) { sfit_plan_destroy(owned); }};
}

testing::AssertionResult check_training(const Case &c, const sfit_plan *plan,
                                        const Tolerance &tolerance, sfit_world *world) {
    Trial trial(c, plan, c.initial, tolerance, world);
    const auto updates = updates_of(c);
    const auto total = static_cast<int64_t>(updates.size());
    for (int64_t step = 0; step < total; step++) {
        for (const float rate : updates[step].back()->learning_rate) {
            trial.follow_schedule(step, total, rate);
        }
        trial.train("step " + std::to_string(step + 1), updates[step], step % 2 == 0);
    }
    // Evaluating first shows that it leaves the running statistics alone.
    trial.evaluate(c.evaluation, nullptr);
    trial.compare_tensors();
    return trial.result();
}

testing::AssertionResult check_inference(const Case &c, const sfit_plan *plan,
                                         const Tolerance &tolerance) {
    Trial trial(c, plan, c.trained, tolerance);
    Floats outputs(c.outputs.size(), NAN);
    trial.evaluate(c.evaluation, outputs.data());
    trial.compare_outputs(outputs);
    return trial.result();
}

testing::AssertionResult check_figures(const Case &c, const sfit_plan *plan,
                                       const Tolerance &tolerance, sfit_world *world) {
    Trial trial(c, plan, c.trained, tolerance, world);
    trial.compare_figures(c.evaluation);
    return trial.result();
}

} // namespace parity
