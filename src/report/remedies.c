/* What to change when no plan fits. Each remedy is one change, and has been planned. */
#include "base/error.h"
#include "base/hooks.h"
#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define MOST_ACCUMULATED 65536 /* that a model file may ask for */

__attribute__((format(printf, 2, 3))) static void note(sfit_planned_remedy *remedy,
                                                       const char *format, ...) {
    char clause[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(clause, sizeof clause, format, arguments);
    va_end(arguments);
    const size_t used = strlen(remedy->note);
    snprintf(remedy->note + used, sizeof remedy->note - used, "%s%s", used > 0 ? "; " : "", clause);
}

/* What the planner chose in order to make the change fit. */
static void note_choices(sfit_planned_remedy *remedy) {
    const sfit_plan_info *plan = &remedy->plan;
    if (plan->ranks > 1) {
        note(remedy, "stage %" PRId32, plan->zero_stage);
    }
    if (sfit_report_idle_ranks(plan) > 0) {
        note(remedy, "%" PRId64 " would get no sample", sfit_report_idle_ranks(plan));
    }
    if (plan->offloaded_bytes > 0) {
        note(remedy, "offloads %s to the host", sfit_size_format(plan->offloaded_bytes).text);
    }
}

/* One that the planner does not support is left without a peak. */
static sfit_status plan(const sfit_report *report, const sfit_model *model,
                        sfit_planned_remedy *remedy, sfit_error *error) {
    const sfit_status status = sfit_search_try(report, model, &remedy->step, &remedy->plan, error);
    remedy->setting = sfit_report_setting(report, remedy->change, remedy->value);
    return status == SFIT_INVALID || status == SFIT_UNSUPPORTED ? SFIT_OK : status;
}

/* A remedy goes after the others that fit, or at the very end if it does not. */
static void file(sfit_report *report, sfit_planned_remedy *remedy) {
    if (remedy->plan.peak_bytes == 0) {
        return;
    }
    note_choices(remedy);
    size_t place = report->remedy_count++;
    for (; remedy->plan.fits && place > 0 && !report->remedies[place - 1].plan.fits; place--) {
        report->remedies[place] = report->remedies[place - 1];
    }
    report->remedies[place] = *remedy;
}

static sfit_status add(sfit_report *report, sfit_planned_remedy *remedy, sfit_error *error) {
    SFIT_TRY(plan(report, report->model, remedy, error));
    file(report, remedy);
    return SFIT_OK;
}

__attribute__((format(printf, 2, 3))) static void name_value(sfit_planned_remedy *remedy,
                                                             const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(remedy->value, sizeof remedy->value, format, arguments);
    va_end(arguments);
}

/* What one rank could have, if CPU ranks all ran on this machine. */
static uint64_t device_bytes(const sfit_report *report) {
    if (report->card.name) {
        return report->card.bytes;
    }
    sfit_device_info cpu = SFIT_INIT(sfit_device_info);
    sfit_device_describe(SFIT_DEVICE_CPU, &cpu);
    return cpu.available_bytes / (uint64_t)report->step.ranks;
}

static sfit_status raise_budget(sfit_report *report, sfit_planned_remedy *remedy,
                                sfit_error *error) {
    const uint64_t least = report->info.min_peak_bytes;
    name_value(remedy, "%s", sfit_size_format(least).text);
    SFIT_TRY(sfit_size_parse(remedy->value, &remedy->step.budget, error));
    if (least > device_bytes(report) && report->card.name) {
        note(remedy, "more than %s has", report->card.name);
    } else if (least > device_bytes(report)) {
        note(remedy, "more than this machine has free%s",
             report->step.ranks > 1 ? " for each rank" : "");
    }
    return add(report, remedy, error);
}

/* The smallest card that is large enough, with all of its memory. */
static sfit_status change_card(sfit_report *report, sfit_planned_remedy *remedy,
                               sfit_error *error) {
    sfit_card_info best = {.bytes = UINT64_MAX};
    sfit_card_info card = SFIT_INIT(sfit_card_info);
    for (size_t i = 0; sfit_card(i, &card); i++) {
        if (card.bytes >= report->info.min_peak_bytes && card.bytes < best.bytes &&
            (card.has_bf16 || report->step.precision != SFIT_PRECISION_BF16)) {
            best = card;
        }
    }
    if (!best.name) {
        return SFIT_OK;
    }
    remedy->step.card = best.name;
    remedy->step.budget = best.bytes;
    name_value(remedy, "%s", best.name);
    note(remedy, "with all of its %s", sfit_size_format(best.bytes).text);
    return add(report, remedy, error);
}

/* If no smaller value fits, the remedy shows what 1 would take. */
static sfit_status lower(sfit_report *report, sfit_planned_remedy *remedy, sfit_search_axis axis,
                         int64_t value, sfit_error *error) {
    if (value == 1) {
        return SFIT_OK;
    }
    if (axis != SFIT_SEARCH_BATCH) { /* these often do not suffice, which one plan shows */
        sfit_search_set(&remedy->step, axis, 1);
        name_value(remedy, "1");
        SFIT_TRY(plan(report, report->model, remedy, error));
        if (!remedy->plan.fits || value == 2) {
            file(report, remedy);
            return SFIT_OK;
        }
    }
    SFIT_TRY(sfit_search_largest(report, report->model, axis, value - 1, &value, error));
    value = value > 0 ? value : 1;
    sfit_search_set(&remedy->step, axis, value);
    name_value(remedy, "%" PRId64, value);
    return add(report, remedy, error);
}

static sfit_status lower_threads(sfit_report *report, sfit_planned_remedy *remedy,
                                 sfit_error *error) {
    return report->step.device == SFIT_DEVICE_CPU
               ? lower(report, remedy, SFIT_SEARCH_THREADS, report->step.threads, error)
               : SFIT_OK;
}

static sfit_status lower_batch(sfit_report *report, sfit_planned_remedy *remedy,
                               sfit_error *error) {
    remedy->changes_results = !report->step.inference && !report->step.streaming;
    return lower(report, remedy, SFIT_SEARCH_BATCH, report->step.batch, error);
}

static bool has_batch_statistics(const sfit_model *model) {
    for (size_t at = 0; at < model->layer_count; at++) {
        if (sfit_takes_batch_statistics(&model->layers[at])) {
            return true;
        }
    }
    return false;
}

/* The largest batch up to `most` that divides `whole`, unless that is under half of it. */
static int64_t even_part(int64_t whole, int64_t most) {
    for (int64_t part = most; 2 * part >= most; part--) {
        if (whole % part == 0) {
            return part;
        }
    }
    return sfit_ceil_div(whole, sfit_ceil_div(whole, most));
}

/* Holding the summed gradient costs memory, but often little enough that the batch which another
 * remedy has found serves here too. */
static sfit_status plan_accumulating(const sfit_report *report, const sfit_model *model,
                                     int64_t whole, sfit_planned_remedy *remedy,
                                     sfit_error *error) {
    for (size_t at = 0; at < report->remedy_count; at++) {
        const sfit_planned_remedy *other = &report->remedies[at];
        if (strcmp(other->change, "batch") == 0) {
            remedy->step.batch = even_part(whole, other->step.batch);
            SFIT_TRY(other->plan.fits ? plan(report, model, remedy, error) : SFIT_OK);
            if (!other->plan.fits || remedy->plan.fits) {
                return SFIT_OK;
            }
        }
    }
    int64_t most = 0;
    SFIT_TRY(sfit_search_largest(report, model, SFIT_SEARCH_BATCH, report->step.batch - 1, &most,
                                 error));
    remedy->step.batch = most > 0 ? even_part(whole, most) : 0;
    return most > 0 ? plan(report, model, remedy, error) : SFIT_OK;
}

/* The same samples to an update, in several batches. It is offered only if it fits. */
static sfit_status accumulate(sfit_report *report, sfit_planned_remedy *remedy, sfit_error *error) {
    const int64_t whole = report->step.batch * report->model->accumulate;
    sfit_model model = *report->model;
    model.accumulate *= 2; /* any number above 1 takes the same memory */
    SFIT_TRY(plan_accumulating(report, &model, whole, remedy, error));
    const int64_t batch = remedy->step.batch;
    if (batch == 0 || !remedy->plan.fits) {
        return SFIT_OK;
    }
    const int64_t batches = sfit_ceil_div(whole, batch);
    name_value(remedy, "%" PRId64, batches);
    remedy->changes_results = has_batch_statistics(&model) || batches * batch != whole;
    note(remedy, "%" PRId64 " samples to an update", batches * batch);
    if (has_batch_statistics(&model)) {
        note(remedy, "batch norm sees only %" PRId64 " at a time", batch);
    }
    const sfit_setting_text own = sfit_report_setting(report, remedy->change, remedy->value);
    snprintf(remedy->setting.text, sizeof remedy->setting.text, "%.20s%" PRId64 "%s%.40s",
             sfit_report_setting(report, "batch", "").text, batch,
             report->options.as_flags ? " " : ", optimizer.", own.text);
    if (batches <= MOST_ACCUMULATED) {
        file(report, remedy);
    }
    return SFIT_OK;
}

/* Whether there is a norm to change, and none on running statistics, which the override would. */
static bool make_norms_per_step(sfit_layer *layers, size_t count) {
    bool changed = false;
    for (sfit_layer *layer = layers; layer < layers + count; layer++) {
        if (layer->kind == SFIT_LAYER_NORM) {
            if (layer->norm.running) {
                return false;
            }
            changed |= !layer->norm.per_step;
            layer->norm.per_step = true;
            layer->norm.once = false;
        }
    }
    return changed;
}

/* A norm over all steps rules out chunks of time. It counts as the cause if the step fits without
 * it, or would take a quarter less. */
static sfit_status take_statistics_per_step(sfit_report *report, sfit_planned_remedy *remedy,
                                            sfit_error *error) {
    sfit_model model = *report->model;
    model.layers = sfit_allocate(&model.hooks, model.layer_count, sizeof *model.layers);
    if (!model.layers) {
        return SFIT_FAIL_MEMORY(error);
    }
    memcpy(model.layers, report->model->layers, model.layer_count * sizeof *model.layers);
    name_value(remedy, "per_step");
    const sfit_status status = make_norms_per_step(model.layers, model.layer_count)
                                   ? plan(report, &model, remedy, error)
                                   : SFIT_OK;
    sfit_release(model.layers);
    snprintf(remedy->setting.text, sizeof remedy->setting.text, "%s",
             report->options.as_flags ? "--set 'layers.*.statistics=per_step'"
                                      : "layers.*.statistics=per_step");
    note(remedy, "each norm takes its statistics step by step, which makes it another model");
    if (status == SFIT_OK &&
        (remedy->plan.fits || remedy->plan.peak_bytes <= report->info.min_peak_bytes / 4 * 3)) {
        file(report, remedy);
    }
    return status;
}

static sfit_status lower_timesteps(sfit_report *report, sfit_planned_remedy *remedy,
                                   sfit_error *error) {
    return lower(report, remedy, SFIT_SEARCH_TIMESTEPS, report->step.timesteps, error);
}

static sfit_status lower_precision(sfit_report *report, sfit_planned_remedy *remedy,
                                   sfit_error *error) {
    if (report->step.precision != SFIT_PRECISION_FP32) {
        return SFIT_OK;
    }
    const bool lacks_bf16 = report->card.name && !report->card.has_bf16;
    remedy->step.precision = lacks_bf16 ? SFIT_PRECISION_FP16 : SFIT_PRECISION_BF16;
    name_value(remedy, "%s", sfit_text_precision(remedy->step.precision));
    return add(report, remedy, error);
}

static sfit_status offload(sfit_report *report, sfit_planned_remedy *remedy, sfit_error *error) {
    if (report->step.device != SFIT_DEVICE_CUDA || report->step.offload != SFIT_OFFLOAD_NEVER) {
        return SFIT_OK;
    }
    remedy->step.offload = SFIT_OFFLOAD_ALWAYS;
    name_value(remedy, "always");
    return add(report, remedy, error);
}

/* If no number of ranks fits, the remedy shows what the most that are tried would take. */
static sfit_status add_ranks(sfit_report *report, sfit_planned_remedy *remedy, sfit_error *error) {
    if (report->step.ranks >= SFIT_SEARCH_MAX_RANKS) {
        return SFIT_OK;
    }
    int32_t fewest = 0;
    SFIT_TRY(sfit_search_fewest_ranks(report, &fewest, error));
    remedy->step.ranks = fewest > 0 ? fewest : SFIT_SEARCH_MAX_RANKS;
    name_value(remedy, "%" PRId32, remedy->step.ranks);
    if (report->step.device == SFIT_DEVICE_CPU) {
        note(remedy, "that much for each rank, and ranks on one machine share its memory");
    }
    return add(report, remedy, error);
}

/* The planner would have tried every stage, had none been named. */
static sfit_status free_stage(sfit_report *report, sfit_planned_remedy *remedy, sfit_error *error) {
    if (report->step.ranks == 1 || report->step.zero == SFIT_ZERO_AUTO) {
        return SFIT_OK;
    }
    remedy->step.zero = SFIT_ZERO_AUTO;
    name_value(remedy, "auto");
    return add(report, remedy, error);
}

static bool is_fixed(const sfit_report *report, const char *change) {
    const char *const *fixed = report->options.fixed;
    while (fixed && *fixed && strcmp(*fixed, change) != 0) {
        fixed++;
    }
    return fixed && *fixed;
}

sfit_status sfit_remedies_find(sfit_report *report, sfit_error *error) {
    /* A larger budget changes nothing about the training, unless it takes another machine. */
    const bool has_room = report->info.min_peak_bytes <= device_bytes(report);
    const bool for_card = report->options.for_card;
    const bool updates = report->step.step != SFIT_STEP_GRADIENTS;
    const bool trains = !report->step.inference && !report->step.streaming;
    const struct {
        const char *change;
        sfit_status (*make)(sfit_report *, sfit_planned_remedy *, sfit_error *);
        bool applies, changes_results;
    } changes[] = {
        {"zero", free_stage, true, false},
        {"budget", raise_budget, has_room, false},
        {"threads", lower_threads, true, false},
        {"offload", offload, updates, false},
        {"batch", lower_batch, true, true},
        {"accumulate", accumulate, trains && report->step.step == SFIT_STEP_WHOLE, true},
        {"timesteps", lower_timesteps, true, true},
        {"precision", lower_precision, true, true},
        {"budget", raise_budget, !has_room && !for_card, false},
        {"card", change_card, !has_room && for_card, false},
        {"ranks", add_ranks, updates, false},
        {"statistics", take_statistics_per_step, trains && updates, true},
    };
    _Static_assert(sizeof changes / sizeof *changes <= SFIT_MOST_REMEDIES, "no room for all");
    for (size_t i = 0; i < sizeof changes / sizeof *changes; i++) {
        if (changes[i].applies && !is_fixed(report, changes[i].change)) {
            sfit_planned_remedy remedy = {.change = changes[i].change,
                                          .step = report->step,
                                          .changes_results = changes[i].changes_results};
            SFIT_TRY(changes[i].make(report, &remedy, error));
        }
    }
    return SFIT_OK;
}
