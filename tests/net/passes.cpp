#include "tests/net/passes.h"
#include "tests/overrides.h"

#include <cmath>
#include <cstring>
#include <stdexcept>

extern "C" {
#include "train/net.h"
}

namespace passes {
namespace {

constexpr float kEarlierGradient = 0.25F;

void require(sfit_status status, const sfit_error &error) {
    if (status != SFIT_OK) {
        throw std::runtime_error(error.message);
    }
}

parity::Floats normal(size_t count, float deviation, std::mt19937 &random) {
    std::normal_distribution<float> draw(0, deviation);
    parity::Floats values(count);
    std::generate(values.begin(), values.end(), [&] { return draw(random); });
    return values;
}

// Moves each filter's channels last or, with `back`, first again.
parity::Floats reordered(const parity::Floats &values, const sfit_shape &shape, bool back) {
    if (shape.rank != 4) {
        return values;
    }
    const int64_t channels = shape.dims[1];
    const int64_t pixels = shape.dims[2] * shape.dims[3];
    parity::Floats moved(values.size());
    for (int64_t at = 0; at < static_cast<int64_t>(values.size()); at++) {
        const int64_t within = at % (channels * pixels);
        const int64_t last = at - within + within % pixels * channels + within / pixels;
        moved[back ? at : last] = values[back ? last : at];
    }
    return moved;
}

size_t output_size(const sfit_target &target, int32_t entry, int64_t samples) {
    const bool each_step = sfit_export_at(&target, entry).over_time == SFIT_OVER_EACH;
    return samples * (each_step ? target.timesteps : 1) *
           sfit_frame_elements(sfit_export_frame(&target, entry));
}

// The model's tensors and their gradients, as a caller holds them.
class Tensors {
  public:
    Tensors(const sfit_model &model, const Problem &problem, Memory &memory)
        : model_(model), problem_(problem), memory_(memory) {
        for (size_t at = 0; at < model.tensor_count; at++) {
            const sfit_model_tensor_spec &spec = model.tensors[at];
            const parity::Floats &given = problem.weights.at(spec.name);
            const parity::Floats earlier(given.size(), problem.accumulate ? kEarlierGradient : NAN);
            values.push_back(memory.put(in_layout(given, spec, false)));
            gradients.push_back(spec.trained ? memory.put(earlier) : nullptr);
            channels_last.push_back(problem.channels_last ? 1 : 0);
        }
    }

    void add_stepped(parity::Weights &found) const {
        for (size_t at = 0; at < model_.tensor_count; at++) {
            const sfit_model_tensor_spec &spec = model_.tensors[at];
            parity::Floats now = memory_.get(values[at], spec.elements);
            const parity::Floats gradient =
                spec.trained ? memory_.get(gradients[at], now.size()) : parity::Floats();
            for (size_t i = 0; i < gradient.size(); i++) {
                now[i] -= gradient[i] - (problem_.accumulate ? kEarlierGradient : 0);
            }
            found[spec.name] = in_layout(now, spec, true);
        }
    }

    std::vector<float *> values, gradients;
    std::vector<char> channels_last;

  private:
    [[nodiscard]] parity::Floats in_layout(const parity::Floats &given,
                                           const sfit_model_tensor_spec &spec, bool back) const {
        return problem_.channels_last ? reordered(given, spec.shape, back) : given;
    }

    const sfit_model &model_;
    const Problem &problem_;
    Memory &memory_;
};

const float *put_if_any(Memory &memory, const parity::Floats &values) {
    return values.empty() ? nullptr : memory.put(values);
}

// What lies past a sample's length is unspecified.
void blank_padding(parity::Floats &values, const std::vector<int32_t> &lengths, int64_t steps) {
    for (size_t at = 0; !lengths.empty() && at < values.size(); at++) {
        const size_t frame = at / (values.size() / lengths.size() / steps);
        values[at] = static_cast<int32_t>(frame % steps) < lengths[frame / steps] ? values[at] : 0;
    }
}

} // namespace

float *Memory::put(const parity::Floats &values) {
    parity::Floats &array = arrays_.emplace_back(1);
    array.insert(array.end(), values.begin(), values.end());
    return array.data() + 1;
}

parity::Floats Memory::get(const float *array, size_t count) {
    return {array, array + count};
}

Problem::Problem(const sfit_target &target, int64_t count, std::mt19937 &random)
    : samples(target, count, random) {
    for (int32_t entry = 0; entry < sfit_export_count(&target); entry++) {
        const size_t size = output_size(target, entry, count);
        output_gradients.push_back(
            normal(size, 0.1F / std::sqrt(static_cast<float>(size)), random));
        if (sfit_export_at(&target, entry).over_time != SFIT_OVER_EACH) {
            samples.lengths.clear();
        }
    }
    rate_gradients = normal(target.firing_rates ? target.model->layer_count : 0, 0.1F, random);
}

parity::Model with(const parity::Model &model, const std::vector<std::string> &overrides) {
    std::vector<const char *> list(overrides.size() + 1);
    std::transform(overrides.begin(), overrides.end(), list.begin(),
                   [](const std::string &text) { return text.c_str(); });
    sfit_model *made = nullptr;
    sfit_error error{};
    require(sfit_model_parse(model->json, std::strlen(model->json),
                             OverrideOptions(list.data()).get(), &made, &error),
            error);
    return {made, sfit_model_destroy};
}

parity::Model random_model(std::mt19937 &random) {
    const parity::Model drawn = parity::parse(choices::random_model(random, 2));
    const std::vector<std::string> ways = {"each", "each", "each", "mean", "sum", "last"};
    const bool folds = random() % 2 != 0;
    std::vector<std::string> overrides = {R"(optimizer={"type":"sgd","lr":1})"};
    std::string list = std::to_string(drawn->layer_count - 1);
    for (size_t at = 0; at < drawn->layer_count; at++) {
        const sfit_layer &layer = drawn->layers[at];
        for (const bool membrane : {false, true}) {
            if (random() % 3 == 0 && (!membrane || layer.kind == SFIT_LAYER_NEURON)) {
                list += R"(,{"layer":)" + std::to_string(at) + R"(,"on":")" +
                        (membrane ? "membrane" : "output") + R"(","over_time":")" +
                        ways[folds ? random() % ways.size() : 0] + R"("})";
            }
        }
        if (layer.kind == SFIT_LAYER_NORM && random() % 3 == 0) {
            overrides.push_back(std::string("layers.") + layer.name + ".statistics=running");
        }
    }
    overrides.push_back("outputs=[" + list + "]");
    return with(drawn, overrides);
}

sfit_plan_options options_for(sfit_step step) {
    sfit_plan_options options = SFIT_INIT(sfit_plan_options);
    options.batch = 3;
    options.threads = 1;
    options.step = step;
    options.firing_rates = true;
    return options;
}

parity::Weights weights_of(const parity::Model &model) {
    return choices::initial_weights(
        choices::searched_plan(model, options_for(SFIT_STEP_SPLIT)).get(), 0);
}

parity::Weights run(sfit_net *net, const Problem &problem, Memory &memory) {
    const sfit_target &target = net->plan->target;
    choices::poison_arena(net);
    const choices::Samples &samples = problem.samples;
    const parity::Floats no_rates(target.firing_rates ? target.model->layer_count : 0, NAN);
    const parity::Floats no_gradient(target.input_gradient ? samples.inputs.size() : 0, NAN);
    auto forward = SFIT_INIT(sfit_forward);
    auto backward = SFIT_INIT(sfit_backward);
    forward.samples = static_cast<int64_t>(samples.labels.size());
    forward.inputs = memory.put(samples.inputs);
    forward.lengths = samples.batch().lengths;
    forward.firing_rates = no_rates.empty() ? nullptr : memory.put(no_rates);
    forward.cuda_stream = backward.cuda_stream = memory.stream();
    std::vector<float *> outputs;
    std::vector<const float *> output_gradients;
    for (int32_t entry = 0; entry < sfit_export_count(&target); entry++) {
        outputs.push_back(
            memory.put(parity::Floats(output_size(target, entry, forward.samples), NAN)));
        output_gradients.push_back(put_if_any(memory, problem.output_gradients[entry]));
    }
    forward.outputs = outputs.data();
    backward.output_gradients = output_gradients.data();
    backward.rate_gradients = put_if_any(memory, problem.rate_gradients);
    backward.input_gradient = no_gradient.empty() ? nullptr : memory.put(no_gradient);
    backward.accumulate = problem.accumulate;
    backward.more_follow = problem.more_follow;
    std::unique_ptr<Tensors> tensors;
    if (sfit_tensors_are_callers(&target)) {
        tensors = std::make_unique<Tensors>(*target.model, problem, memory);
        forward.tensors = tensors->values.data();
        forward.channels_last = reinterpret_cast<const bool *>(tensors->channels_last.data());
        backward.gradients = tensors->gradients.data();
    }

    sfit_error error{};
    require(sfit_net_forward(net, &forward, &backward.ticket, &error), error);
    require(sfit_net_backward(net, &backward, &error), error);

    parity::Weights found = tensors ? parity::Weights() : choices::read_weights(net);
    if (tensors) {
        tensors->add_stepped(found);
    }
    for (int32_t entry = 0; entry < sfit_export_count(&target); entry++) {
        parity::Floats &values = found["output " + std::to_string(entry)];
        values = memory.get(outputs[entry], output_size(target, entry, forward.samples));
        blank_padding(values, samples.lengths, target.timesteps);
    }
    if (forward.firing_rates != nullptr) {
        found["rates"] = memory.get(forward.firing_rates, no_rates.size());
    }
    if (backward.input_gradient != nullptr) {
        found["input gradient"] = memory.get(backward.input_gradient, no_gradient.size());
    }
    return found;
}

parity::Weights run(const parity::Plan &plan, const Problem &problem) {
    Memory memory;
    return run(choices::make_net(plan.get(), 0).get(), problem, memory);
}

} // namespace passes
