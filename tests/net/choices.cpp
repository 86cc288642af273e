#include "tests/net/choices.h"
#include "tests/overrides.h"

#include <cmath>
#include <numeric>
#include <sstream>
#include <stdexcept>

extern "C" {
#include "train/net.h"
}

namespace choices {
namespace {

void require(sfit_status status, const sfit_error &error) {
    if (status != SFIT_OK) {
        throw std::runtime_error(error.message);
    }
}

using Chooser = std::function<void(const sfit_planner &)>;

parity::Plan plan_by(const sfit_model *model, const sfit_plan_options &options, sfit_room room,
                     Chooser chooser) {
    sfit_plan_tuning tuning{};
    tuning.row_tile_bytes = kRowTileBytes;
    tuning.room = &room;
    tuning.context = &chooser;
    tuning.choose = [](void *context, const sfit_planner *planner, sfit_error *error) {
        (*static_cast<Chooser *>(context))(*planner);
        return sfit_schedule_pack(planner->compiler.space.schedule, error);
    };
    sfit_plan *plan = nullptr;
    sfit_error error{};
    require(sfit_plan_create_tuned(model, &options, &tuning, &plan, &error), error);
    return {plan, sfit_plan_destroy};
}

} // namespace

void poison_arena(sfit_net *net) {
    const sfit_schedule &schedule = net->plan->step.schedule;
    uint64_t lasting = 0;
    for (int32_t at = 0; at < schedule.buffers.count; at++) {
        lasting +=
            schedule.buffers.at[at].tenure == SFIT_PERSISTENT ? schedule.buffers.at[at].bytes : 0;
    }
    const std::vector<uint8_t> nans(net->plan->info.arena_bytes - lasting, UINT8_MAX);
    sfit_error error{};
    require(
        net->runtime->write(net->device, {net->arena + lasting, nans.data(), nans.size()}, &error),
        error);
}

Net make_net(const sfit_plan *plan, uint32_t seed, sfit_world *world) {
    sfit_net_options options = SFIT_INIT(sfit_net_options);
    options.seed = seed;
    options.world = world;
    return make_net(plan, options);
}

Net make_net(const sfit_plan *plan, const sfit_net_options &options) {
    sfit_net *net = nullptr;
    sfit_error error{};
    require(sfit_net_create(plan, &options, &net, &error), error);
    return {net, sfit_net_destroy};
}

parity::Model installed(const std::string &name, std::vector<const char *> overrides) {
    const std::string path = SFIT_SOURCE_DIR "/tools/models/" + name + ".json";
    sfit_model *model = nullptr;
    sfit_error error{};
    overrides.push_back(nullptr);
    require(sfit_model_load(path.c_str(), OverrideOptions(overrides.data()).get(), &model, &error),
            error);
    return {model, sfit_model_destroy};
}

parity::Plan searched_plan(const parity::Model &model, const sfit_plan_options &options) {
    parity::Case c;
    c.model = model;
    return parity::plan(c, options);
}

std::string describe(const Choice &choice) {
    std::ostringstream text;
    text << "room " << choice.room << ", layout " << choice.layout << ", " << choice.checkpoints
         << " checkpoints, options";
    for (const int32_t option : choice.options) {
        text << ' ' << option;
    }
    text << ", runs";
    for (const int32_t length : choice.runs) {
        text << ' ' << length;
    }
    return text.str();
}

const sfit_schedule &build(const sfit_planner &planner, Choice choice) {
    const sfit_space &space = planner.compiler.space;
    const sfit_choice raw = {choice.layout, choice.checkpoints, choice.options.data(),
                             choice.runs.empty() ? nullptr : choice.runs.data(), false};
    sfit_error error{};
    sfit_schedule_clear(space.schedule);
    require(space.build(space.context, &raw, &error), error);
    require(sfit_schedule_analyse(space.schedule, &error), error);
    return *space.schedule;
}

parity::Plan plan_with(const sfit_model *model, const sfit_plan_options &options,
                       const Choice &choice) {
    return plan_by(model, options, choice.room,
                   [&](const sfit_planner &planner) { build(planner, choice); });
}

void with_planner(const sfit_model *model, const sfit_plan_options &options, const Chooser &visit) {
    plan_by(model, options, SFIT_ROOM_NONE, [&](const sfit_planner &planner) {
        visit(planner);
        build(planner, {0, 1, std::vector<int32_t>(planner.compiler.space.blocks)});
    });
}

Space space_of(const sfit_model *model, const sfit_plan_options &options) {
    Space found;
    with_planner(model, options, [&](const sfit_planner &planner) {
        const sfit_space &space = planner.compiler.space;
        found = {space.blocks, space.layouts, space.options};
    });
    return found;
}

Choice random_choice(const Space &space, std::mt19937 &random) {
    Choice choice;
    choice.layout = static_cast<int32_t>(random() % space.layouts);
    choice.checkpoints = static_cast<int32_t>(1 + random() % 4);
    for (int32_t block = 0; block < space.blocks; block++) {
        choice.options.push_back(static_cast<int32_t>(random() % space.options));
    }
    const int32_t sum = std::accumulate(choice.options.begin(), choice.options.end(), 0);
    choice.room = static_cast<sfit_room>(sum % SFIT_ROOMS);
    // A run ends early at a time loop, and swallows those that would begin inside it.
    std::mt19937 more(sum + choice.checkpoints);
    for (int32_t block = 0; block < space.blocks; block++) {
        choice.runs.push_back(more() % 3 ? 0 : static_cast<int32_t>(1 + more() % 6));
    }
    return choice;
}

Choice one_run(const Space &space, int32_t option) {
    return {0, 1, std::vector<int32_t>(space.blocks, option), SFIT_ROOM_NONE,
            std::vector<int32_t>(space.blocks, space.blocks)};
}

std::vector<Choice> covering_choices(const Space &space, int mixtures) {
    std::seed_seq seed{space.blocks, space.layouts};
    std::mt19937 random(seed);
    std::vector<Choice> all;
    for (int32_t option = 0; option < space.options; option++) {
        all.push_back({0, 1, std::vector<int32_t>(space.blocks, option)});
    }
    all.push_back(one_run(space, space.options - 1));
    for (int32_t at = 1; at < space.layouts + mixtures; at++) {
        all.push_back(random_choice(space, random));
        all.back().layout = at < space.layouts ? at : all.back().layout;
    }
    return all;
}

parity::Weights read_weights(sfit_net *net) {
    const sfit_model *model = net->plan->target.model;
    parity::Weights weights;
    sfit_error error{};
    for (size_t at = 0; at < model->tensor_count; at++) {
        parity::Floats &values = weights[model->tensors[at].name];
        values.resize(model->tensors[at].elements);
        require(sfit_net_read(net, model->tensors[at].name, values.data(), values.size(), &error),
                error);
    }
    return weights;
}

parity::Weights initial_weights(const sfit_plan *plan, uint32_t seed) {
    return read_weights(make_net(plan, seed).get());
}

Samples::Samples(const sfit_target &target, int64_t count, std::mt19937 &random) : labels(count) {
    const bool sequence = target.model->input.encoding == SFIT_ENCODING_SEQUENCE;
    std::normal_distribution<float> normal(0.5F, 1.5F);
    inputs.resize(count * (sequence ? target.timesteps : 1) *
                  sfit_frame_elements(target.model->input.frame));
    for (float &value : inputs) {
        value = normal(random);
    }
    for (int32_t &label : labels) {
        label = static_cast<int32_t>(random() % sfit_export_frame(&target, 0).channels);
    }
    lengths.resize(sequence && random() % 2 ? count : 0);
    for (int32_t &length : lengths) {
        length = static_cast<int32_t>(1 + random() % target.timesteps);
    }
}

sfit_batch Samples::batch() const {
    sfit_batch made = SFIT_INIT(sfit_batch);
    made.samples = static_cast<int64_t>(labels.size());
    made.inputs = inputs.data();
    made.labels = labels.data();
    made.lengths = lengths.empty() ? nullptr : lengths.data();
    return made;
}

parity::Weights train(const sfit_plan *plan, uint32_t seed, bool poison) {
    const sfit_target &target = plan->target;
    const Net net = make_net(plan, seed);
    std::mt19937 random(seed);
    parity::Floats losses;
    std::vector<double> rates(target.model->layer_count);
    std::vector<double> norms(rates);
    for (const int64_t count : {target.batch, std::max<int64_t>(2, target.batch - 2)}) {
        const Samples samples(target, count, random);
        if (poison) {
            poison_arena(net.get());
        }
        sfit_batch batch = samples.batch();
        batch.more_follow = losses.empty() && target.model->accumulate > 1;
        batch.observe = !losses.empty();
        sfit_result result = SFIT_INIT(sfit_result);
        result.firing_rates = rates.data();
        result.gradient_norms = norms.data();
        sfit_error error{};
        require(sfit_net_train(net.get(), &batch, &result, &error), error);
        losses.push_back(static_cast<float>(result.loss));
    }
    parity::Weights weights = read_weights(net.get());
    weights["losses"] = losses;
    weights["firing rates"].assign(rates.begin(), rates.end());
    weights["gradient norms"].assign(norms.begin(), norms.end());
    return weights;
}

testing::AssertionResult same_updates(const parity::Weights &start, const parity::Weights &expected,
                                      const parity::Weights &actual) {
    for (const auto &[name, wanted] : expected) {
        const auto before = start.find(name);
        double error = 0;
        double change = 0;
        for (size_t at = 0; at < wanted.size(); at++) {
            error += std::pow(actual.at(name)[at] - wanted[at], 2);
            change += std::pow(wanted[at] - (before == start.end() ? 0 : before->second[at]), 2);
        }
        const double score =
            std::sqrt(error) / (std::sqrt(change) + 1e-3 * std::sqrt(wanted.size()));
        if (!(score <= 2e-4)) {
            return testing::AssertionFailure() << name << " scores " << score;
        }
    }
    return testing::AssertionSuccess();
}

} // namespace choices
