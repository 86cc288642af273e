#include "train/figures.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/versioned.h"

#include <math.h>

/* The customary costs of a 32-bit addition, and of a multiplication with one, at 45 nm. */
#define SYNOP_JOULES 0.9e-12
#define MAC_JOULES 4.6e-12
#define TOP 5

typedef struct overall_counts {
    uint64_t samples, sample_steps, in_top;
} overall_counts;

typedef struct layer_counts {
    uint64_t fired;
    sfit_traffic traffic;
} layer_counts;

typedef struct class_counts {
    uint64_t labelled, predicted, correct;
} class_counts;

struct sfit_figures {
    sfit_net *net;
    size_t classes;
    bool is_finished;
    double loss_sum, weight; /* these two are every rank's from the start */
    /* The next four lie in one run of words, to be added up over the ranks as such. */
    uint64_t *words;
    size_t word_count;
    overall_counts *overall;
    layer_counts *layers;
    class_counts *by_class;
    uint64_t *confusion; /* may be NULL */
    double *ratios;      /* each class's accuracy, and then each one's IoU */
};

static size_t class_count(const sfit_model *model) {
    return model->loss.targets_input ? 0 : (size_t)sfit_class_count(model);
}

static bool wants_confusion(const sfit_figures_options *options) {
    sfit_figures_options known;
    sfit_versioned_read(&known, sizeof known, options);
    return known.confusion;
}

static uint64_t counted_bytes(const sfit_model *model, bool confusion) {
    const uint64_t classes = class_count(model);
    return sfit_add(sizeof(overall_counts) + model->layer_count * sizeof(layer_counts) +
                        classes * sizeof(class_counts),
                    confusion ? sfit_mul(classes * classes, sizeof(uint64_t)) : 0);
}

uint64_t sfit_figures_bytes(const sfit_model *model, const sfit_figures_options *options) {
    return sfit_add(counted_bytes(model, wants_confusion(options)),
                    sizeof(sfit_figures) + 2 * class_count(model) * sizeof(double));
}

sfit_status sfit_figures_create(sfit_net *net, const sfit_figures_options *options,
                                sfit_figures **figures, sfit_error *error) {
    if (!net || !figures) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_figures_create needs a net and a result");
    }
    const sfit_model *model = net->plan->target.model;
    sfit_figures *made = *figures = sfit_allocate(&model->hooks, 1, sizeof *made);
    if (!made) {
        return SFIT_FAIL_MEMORY(error);
    }
    made->net = net;
    made->classes = class_count(model);
    made->word_count = counted_bytes(model, wants_confusion(options)) / sizeof(uint64_t);
    made->words = sfit_allocate(&model->hooks, made->word_count, sizeof(uint64_t));
    made->ratios = sfit_allocate(&model->hooks, 2 * made->classes + 1, sizeof(double));
    if (!made->words || !made->ratios) {
        sfit_figures_destroy(made);
        *figures = NULL;
        return SFIT_FAIL_MEMORY(error);
    }
    made->overall = (overall_counts *)made->words;
    made->layers = (layer_counts *)(made->overall + 1);
    made->by_class = (class_counts *)(made->layers + model->layer_count);
    made->confusion =
        wants_confusion(options) ? (uint64_t *)(made->by_class + made->classes) : NULL;
    return SFIT_OK;
}

void sfit_figures_destroy(sfit_figures *figures) {
    if (figures) {
        sfit_release(figures->words);
        sfit_release(figures->ratios);
        sfit_release(figures);
    }
}

/* ---- Counting ------------------------------------------------------------------------------ */

sfit_status sfit_figures_check(const sfit_figures *figures, const sfit_net *net,
                               sfit_error *error) {
    if (figures && (figures->net != net || figures->is_finished)) {
        return SFIT_FAIL(error, SFIT_INVALID, "these figures %s; create new ones",
                         figures->net != net ? "are another net's" : "are finished");
    }
    return SFIT_OK;
}

static void add_answer(sfit_figures *figures, size_t label, size_t predicted) {
    figures->by_class[label].labelled++;
    figures->by_class[label].correct += predicted == label;
    figures->by_class[predicted].predicted++;
    if (figures->confusion) {
        figures->confusion[label * figures->classes + predicted]++;
    }
}

void sfit_figures_add(sfit_figures *figures, const sfit_outcome *outcome,
                      const sfit_result *result) {
    const sfit_target *target = &figures->net->plan->target;
    figures->loss_sum += result->loss * result->weight;
    figures->weight += result->weight;
    figures->overall->samples += (uint64_t)outcome->samples;
    figures->overall->sample_steps += (uint64_t)outcome->own_sample_steps;
    const int64_t labels = outcome->labelled ? outcome->samples * sfit_label_count(target) : 0;
    for (int64_t at = 0; at < labels; at++) {
        if (!sfit_is_ignored(target->model, outcome->labels[at])) {
            add_answer(figures, (size_t)outcome->labels[at],
                       (size_t)sfit_predicted_at(outcome, at));
            figures->overall->in_top += !target->masks && outcome->results[at].place < TOP;
        }
    }
    for (size_t at = 0; target->activity && at < target->model->layer_count; at++) {
        figures->layers[at].fired += outcome->observations[at].fired;
        figures->layers[at].traffic.met += outcome->observations[at].traffic.met;
        figures->layers[at].traffic.graded += outcome->observations[at].traffic.graded;
    }
}

/* A piece at a time, since every rank's confusion matrix would not fit the budget. */
static sfit_status sum_over_ranks(sfit_figures *figures, sfit_error *error) {
    const sfit_net *net = figures->net;
    const size_t ranks = (size_t)net->plan->target.ranks;
    const size_t fit = (size_t)SFIT_PIECE_BYTES / sizeof(uint64_t) / ranks;
    const size_t most = fit > 0 ? fit : 1;
    uint64_t *all = fit > 0 ? (uint64_t *)net->scratch : (uint64_t *)net->rank_words;
    SFIT_TRY(sfit_world_agree(net->world, &figures->word_count, sizeof figures->word_count,
                              "whether the figures have a confusion matrix", error));
    for (size_t first = 0; net->world && first < figures->word_count; first += most) {
        const size_t left = figures->word_count - first;
        const size_t count = left < most ? left : most;
        uint64_t *own = figures->words + first;
        SFIT_TRY(sfit_world_gather(net->world, own, count * sizeof *own, all,
                                   "adding up the figures", error));
        for (size_t at = 0; at < count; at++) {
            own[at] = 0;
            for (size_t rank = 0; rank < ranks; rank++) {
                own[at] += all[rank * count + at];
            }
        }
    }
    return SFIT_OK;
}

/* ---- From counts to figures ---------------------------------------------------------------- */

static double ratio(uint64_t part, uint64_t whole) {
    return whole > 0 ? (double)part / (double)whole : NAN;
}

static void describe_classes(const sfit_figures *figures, sfit_figures_info *info) {
    double *accuracy = figures->ratios;
    double *iou = figures->ratios + figures->classes;
    class_counts all = {0};
    double iou_sum = 0;
    size_t seen = 0;
    for (size_t at = 0; at < figures->classes; at++) {
        const class_counts *one = &figures->by_class[at];
        accuracy[at] = ratio(one->correct, one->labelled);
        iou[at] = ratio(one->correct, one->labelled + one->predicted - one->correct);
        iou_sum += isnan(iou[at]) ? 0 : iou[at];
        seen += !isnan(iou[at]);
        all.labelled += one->labelled;
        all.correct += one->correct;
    }
    const bool masks = figures->net->plan->target.masks;
    info->accuracy = ratio(all.correct, all.labelled);
    info->top5_accuracy = masks ? NAN : ratio(figures->overall->in_top, all.labelled);
    info->mean_iou = masks && seen > 0 ? iou_sum / (double)seen : NAN;
    info->class_accuracy = accuracy;
    info->class_iou = iou;
}

static void describe_activity(const sfit_figures *figures, sfit_figures_info *info) {
    info->synops = info->macs = info->energy_joules = figures->net->plan->target.activity ? 0 : NAN;
    sfit_activity_info layer = SFIT_INIT(sfit_activity_info);
    for (size_t at = 0; sfit_figures_layer(figures, at, &layer); at++) {
        info->synops += layer.synops;
        info->macs += layer.macs;
        info->energy_joules += layer.energy_joules;
    }
}

sfit_status sfit_figures_finish(sfit_figures *figures, sfit_figures_info *info, sfit_error *error) {
    if (!figures || !info) {
        return SFIT_FAIL(error, SFIT_INVALID, "sfit_figures_finish needs figures and a result");
    }
    SFIT_TRY(figures->is_finished ? SFIT_OK : sum_over_ranks(figures, error));
    figures->is_finished = true;
    sfit_figures_info ours = {
        .samples = (int64_t)figures->overall->samples,
        .classes = (int64_t)figures->classes,
        .loss = figures->weight > 0 ? figures->loss_sum / figures->weight : NAN,
        .confusion = figures->confusion,
    };
    describe_classes(figures, &ours);
    describe_activity(figures, &ours);
    sfit_versioned_write(info, &ours, sizeof ours);
    return SFIT_OK;
}

static bool is_counted(const sfit_executable *step, size_t layer) {
    for (int32_t at = 0; at < step->calls.count; at++) {
        const sfit_call *call = &step->calls.at[at];
        if (sfit_call_is_op(call, SFIT_OP_ACTIVITY) && (size_t)call->neuron_layer == layer) {
            return true;
        }
    }
    return false;
}

bool sfit_figures_layer(const sfit_figures *figures, size_t index, sfit_activity_info *info) {
    const sfit_plan *plan = figures->net->plan;
    if (!figures->is_finished || !plan->target.activity ||
        index >= plan->target.model->layer_count) {
        return false;
    }
    const sfit_layer *layer = &plan->target.model->layers[index];
    const layer_counts *counts = &figures->layers[index];
    const double operations = ratio(counts->traffic.met, figures->overall->samples);
    const double fired = ratio(counts->fired, figures->overall->sample_steps);
    const bool multiplies = counts->traffic.graded > 0;
    const sfit_activity_info ours = {
        .has_weights = is_counted(&plan->step, index),
        .synops = multiplies ? 0 : operations,
        .macs = multiplies ? operations : 0,
        .energy_joules = operations * (multiplies ? MAC_JOULES : SYNOP_JOULES),
        .firing_rate = layer->spikes ? fired / (double)sfit_frame_elements(layer->output) : NAN,
    };
    sfit_versioned_write(info, &ours, sizeof ours);
    return true;
}
