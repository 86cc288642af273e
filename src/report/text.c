/* A report as text. */
#include "base/error.h"
#include "report/report.h"
#include "report/words.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIZE(bytes) sfit_size_format(bytes).text
#define SAFE(name) sfit_text_safe(name).text
#define TIME(seconds) sfit_text_time(seconds).text

static const char *plural(int64_t count) {
    return count == 1 ? "" : "s";
}

/* A section that has anything to say writes its heading to `out` and its table to `rows`. */

static void write_largest(sfit_sheet *rows, const char *what, int64_t largest, int64_t limit) {
    if (largest == 0) {
        sfit_put(rows, "%s\tnone: not even 1 fits\n", what);
    } else {
        sfit_put(rows, "%s\t%" PRId64 "%s, in at most %d forward passes\n", what, largest,
                 largest == limit ? " (the most that is accepted)" : "", SFIT_SEARCH_MAX_PASSES);
    }
}

static void write_ranks(sfit_sheet *rows, const sfit_report *report) {
    const sfit_plan_info *info = &report->info;
    sfit_put(rows,
             "ranks\t%" PRId32 " at stage %" PRId32 ", up to %" PRId64
             " sample%s each; every size is one rank's\n",
             info->ranks, info->zero_stage, info->rank_batch, plural(info->rank_batch));
    const int64_t idle = sfit_report_idle_ranks(info);
    if (idle > 0) {
        sfit_put(rows, "\t%" PRId64 " would idle, with no sample; %s%" PRId32 " gives each one\n",
                 idle, sfit_report_setting(report, "batch", "").text, info->ranks);
    }
}

static void write_host(sfit_sheet *rows, const sfit_report *report) {
    const sfit_plan_info *info = &report->info;
    sfit_put(rows, "host memory\t%s\n", SIZE(info->host_peak_bytes));
    if (info->offloaded_bytes > 0) {
        sfit_put(rows, "offloaded\tthe optimizer's moments: %s of that host memory, pinned\n",
                 SIZE(info->offloaded_bytes));
    }
    if (sfit_report_offload_is_fallback(report)) {
        sfit_put(rows, "\tnothing else fits, so this plan is kept small; %s would plan for speed\n",
                 sfit_report_setting(report, "offload", "always").text);
    }
}

static void write_training(sfit_sheet *rows, const sfit_report *report) {
    sfit_model_info model = SFIT_INIT(sfit_model_info);
    sfit_model_describe(report->model, &model);
    if (model.accumulate > 1) {
        sfit_put(rows, "accumulation\t%" PRId64 " batches to an update; times are for one batch\n",
                 model.accumulate);
    }
    if (model.truncate > 0 && model.truncate < report->step.timesteps) {
        sfit_put(rows,
                 "truncation\twindows of %" PRId64
                 " timestep%s; no gradient crosses between them\n",
                 model.truncate, plural(model.truncate));
    }
    sfit_put(rows, "parameters\t%" PRId64 " trained", model.parameters);
    if (report->step.step == SFIT_STEP_GRADIENTS) {
        sfit_put(rows, ", which with their gradients and the optimizer are outside the budget");
    }
    if (model.frozen_parameters > 0) {
        sfit_put(rows, "; %" PRId64 " frozen, with no gradients or moments",
                 model.frozen_parameters);
    }
    sfit_put(rows, "\n");
}

static void write_verdict(sfit_sheet *out, const sfit_report *report) {
    const sfit_plan_options *step = &report->step;
    const sfit_plan_info *info = &report->info;
    sfit_put(out, "%s ", SAFE(report->options.name));
    if (step->budget == SFIT_BUDGET_MIN || step->budget == SFIT_BUDGET_NONE) {
        sfit_put(out, "fits in %s with its %s plan.\n",
                 SIZE(step->budget == SFIT_BUDGET_MIN ? info->min_peak_bytes : info->peak_bytes),
                 step->budget == SFIT_BUDGET_MIN ? "smallest" : "fastest");
    } else if (info->fits) {
        sfit_put(out, "fits in %s: a step peaks at %s.\n", SIZE(step->budget),
                 SIZE(info->peak_bytes));
    } else {
        sfit_put(out, "does not fit in %s: its smallest plan takes %s.\n", SIZE(step->budget),
                 SIZE(info->min_peak_bytes));
    }
    if (report->asked_budget > 0) {
        sfit_put(out, "A budget of %s is more than %s has, so this plan is for the card's %s.\n",
                 SIZE(report->asked_budget), report->card.name, SIZE(step->budget));
    } else if (report->options.for_card && info->peak_bytes > report->card.bytes && info->fits) {
        sfit_put(out, "That is more than %s has: %s.\n", report->card.name,
                 SIZE(report->card.bytes));
    }
}

/* In decimal units, as bandwidths are. */
static sfit_size_text traffic(double bytes) {
    sfit_size_text shown;
    const double gigabytes = bytes / 1e9;
    (void)snprintf(shown.text, sizeof shown.text, gigabytes < 100 ? "%.3g GB" : "%.0f GB",
                   gigabytes);
    return shown;
}

static void summary(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    const sfit_plan_options *step = &report->step;
    const sfit_plan_info *info = &report->info;
    write_verdict(out, report);
    if (report->options.max_batch) {
        write_largest(rows, "largest batch", report->max_batch, SFIT_SEARCH_MAX_BATCH);
    }
    if (report->options.max_timesteps) {
        write_largest(rows, "most timesteps", report->max_timesteps, SFIT_MAX_TIMESTEPS);
    }
    sfit_put(rows, "step\tbatch %" PRId64 ", %" PRId64 " timestep%s, %s, on %s\n", step->batch,
             step->timesteps, plural(step->timesteps), sfit_text_precision(step->precision),
             report->card.name ? report->card.name : "the CPU");
    write_training(rows, report);
    if (info->ranks > 1) {
        write_ranks(rows, report);
    }
    if (info->checkpoints > 0) {
        sfit_put(rows, "in time\tchunks of %" PRId64 " step%s, %" PRId64 " checkpoint%s\n",
                 info->chunk_steps, plural(info->chunk_steps), info->checkpoints,
                 plural(info->checkpoints));
    }
    sfit_put(rows, "cost\t%.2f forward passes and %.2f backward; about %s a step, by estimate\n",
             info->forward_passes, info->backward_passes, TIME(info->seconds));
    sfit_put(rows, "\t(a pass computes every layer once; above 1.00, some are computed again)\n");
    sfit_put(rows, "keeping everything\t%s; about %s a step\n", SIZE(info->keep_peak_bytes),
             TIME(info->keep_seconds));
    if (step->device == SFIT_DEVICE_CUDA) {
        sfit_put(rows,
                 "traffic\t%.0f kernel launches move %s a step, %s of it in extra passes\n"
                 "\t(an extra pass over memory only converts an operand or adds a bias)\n",
                 info->launches, traffic(info->moved_bytes).text, traffic(info->extra_bytes).text);
        write_host(rows, report);
    }
}

static void stages(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    if (report->stage_count == 0) {
        return;
    }
    bool offloads = false;
    for (size_t i = 0; i < report->stage_count; i++) {
        offloads |= report->stages[i].offloaded_bytes > 0;
    }
    const bool may_offload =
        report->step.device == SFIT_DEVICE_CUDA && report->step.offload == SFIT_OFFLOAD_AUTO;
    sfit_put(out, "\nSharding stages, for one rank and one step; times by estimate\n");
    sfit_put(rows, "stage\tsharded\tpeak\tsmallest%s\t%s\tpasses\tstep\texchanged\n",
             may_offload ? " if offloading" : "", offloads ? "offloaded" : "");
    for (size_t i = 0; i < report->stage_count; i++) {
        const sfit_plan_info *plan = &report->stages[i];
        const bool chosen = plan->fits && plan->zero_stage == report->info.zero_stage;
        sfit_put(rows, "%" PRId32 "\t%s\t%s\t%s\t%s\t%.2f\t%s\t%s\t%s%s\n", plan->zero_stage,
                 sfit_report_sharded(plan->zero_stage), SIZE(plan->peak_bytes),
                 SIZE(plan->min_peak_bytes),
                 plan->offloaded_bytes > 0 ? SIZE(plan->offloaded_bytes) : "", plan->forward_passes,
                 TIME(plan->seconds), SIZE(plan->exchanged_bytes),
                 plan->fits ? "fits" : "does not fit", chosen ? ", chosen" : "");
    }
}

static void assumptions(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    if (report->assumed.length > 0) {
        sfit_put(out, "\nAssumed\n");
        sfit_put(rows, "%s", report->assumed.text);
    }
}

static void write_share(sfit_sheet *rows, const sfit_report *report, const char *what,
                        uint64_t bytes) {
    if (bytes > 0) {
        const double share = (double)bytes / (double)report->info.peak_bytes;
        sfit_put(rows, "%s\t%s\t%.0f%%\t", what, SIZE(bytes), 100 * share);
        sfit_put_bar(rows, report->options.unicode, share);
        sfit_put(rows, "\n");
    }
}

static const char *reserve_name(const sfit_report *report) {
    const bool alone = report->info.ranks == 1;
    if (report->step.device == SFIT_DEVICE_CUDA && !report->step.shared_context) {
        return alone ? "reserve: CUDA context" : "reserve: CUDA context, NCCL";
    }
    if (report->step.device == SFIT_DEVICE_CUDA || !report->options.process_bytes ||
        report->step.step != SFIT_STEP_WHOLE) {
        return "reserve";
    }
    return alone ? "reserve: code, loader" : "reserve: code, loader, MPI";
}

static void kinds(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    const sfit_plan_info *info = &report->info;
    sfit_put(out, "\nMemory at the peak");
    sfit_op_info op = SFIT_INIT(sfit_op_info);
    if (sfit_plan_op(report->plan, info->peak_op, &op)) {
        sfit_put(out, ", in the %s pass of %s (%s)", op.backward ? "backward" : "forward",
                 SAFE(sfit_report_block_name(report->plan, &op)), op.name);
    }
    sfit_put(out, "\n");
    for (sfit_memory_kind kind = 0; kind < SFIT_MEMORY_KINDS; kind++) {
        write_share(rows, report, sfit_memory_kind_name(kind),
                    sfit_plan_kind_bytes(report->plan, kind));
    }
    write_share(rows, report, "gaps in the arena", info->arena_bytes - info->live_bytes);
    write_share(rows, report, reserve_name(report), info->reserve_bytes);
    sfit_put(rows, "total\t%s\n", SIZE(info->peak_bytes));
}

static void arena(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    (void)rows;
    sfit_put(out,
             "  All but the reserve lies in the arena: one allocation of %s, made beforehand.\n",
             SIZE(report->info.arena_bytes));
}

/* Two cells: the layers' types, and the last one's output. */
static void write_layers(sfit_sheet *rows, const sfit_model *model, const sfit_block_info *block) {
    sfit_layer_info layer = SFIT_INIT(sfit_layer_info);
    for (size_t i = 0;
         i < block->layer_count && sfit_model_layer(model, block->first_layer + i, &layer); i++) {
        sfit_put(rows, "%s%s%s", i > 0 ? " " : "", layer.type,
                 layer.frozen_parameters > 0 ? "(frozen)" : "");
    }
    sfit_put(rows, "\t");
    for (int32_t axis = 0; axis < layer.output.rank; axis++) {
        sfit_put(rows, "%s%" PRId64, axis > 0 ? "x" : "", layer.output.dims[axis]);
    }
}

static bool is_tiled(const sfit_plan_info *info, const sfit_block_info *block) {
    return block->tile_samples > 0 && block->tile_samples < info->rank_batch;
}

static bool is_chunked(const sfit_plan_info *info, const sfit_block_info *block) {
    return block->chunk_steps > 0 && block->chunk_steps < info->timesteps && !block->hoisted;
}

static void write_choice(sfit_sheet *rows, const sfit_plan_info *info,
                         const sfit_block_info *block) {
    sfit_put(rows, "%s%s", block->choice, block->hoisted ? ", hoisted" : "");
    if (is_tiled(info, block)) {
        sfit_put(rows, ", %" PRId64 "-sample tiles", block->tile_samples);
    }
    if (is_chunked(info, block)) {
        sfit_put(rows, ", %" PRId64 "-step chunks", block->chunk_steps);
    }
    if (block->update_rows > 0) {
        sfit_put(rows, ", %" PRId64 "-row updates", block->update_rows);
    }
}

static void write_run(sfit_sheet *rows, const sfit_plan *plan, const sfit_block_info *block) {
    sfit_block_info first = SFIT_INIT(sfit_block_info);
    if (block->run_blocks > 0 && sfit_plan_block(plan, block->run_first, &first)) {
        sfit_put(rows, ", run from %s", SAFE(first.name));
    }
}

static void blocks(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    const bool was_run = report->was_run;
    sfit_put(out, "\nLayers, in the blocks that are planned as one\n");
    sfit_put(rows, "block\tlayers\toutput\tkept\tpeak\t%s\tchoice\n", was_run ? "measured" : "");
    sfit_block_info block = SFIT_INIT(sfit_block_info);
    for (size_t i = 0; sfit_plan_block(report->plan, i, &block); i++) {
        sfit_put(rows, "%s\t", SAFE(block.name));
        write_layers(rows, report->model, &block);
        sfit_put(rows, "\t%s\t%s\t%s\t", SIZE(block.kept_bytes), SIZE(block.peak_bytes),
                 was_run ? TIME(sfit_report_block_seconds(report, i)) : "");
        write_choice(rows, &report->info, &block);
        write_run(rows, report->plan, &block);
        sfit_put(rows, "\n");
    }
}

static bool is_hoisted(const sfit_plan_info *info, const sfit_block_info *block) {
    (void)info;
    return block->hoisted;
}

static bool is_in_run(const sfit_plan_info *info, const sfit_block_info *block) {
    (void)info;
    return block->run_blocks > 0;
}

static bool is_updated_in_rows(const sfit_plan_info *info, const sfit_block_info *block) {
    (void)info;
    return block->update_rows > 0;
}

/* Explains the words that the table of blocks has just used. */
static void legend(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    static const struct {
        const char *word, *meaning;
        /* NULL if the word is a block's choice */
        bool (*applies)(const sfit_plan_info *info, const sfit_block_info *block);
    } words[] = {
        {"keep", "holds its convolution's output until the backward pass", NULL},
        {"recompute", "computes its convolution again, once, for the backward pass", NULL},
        {"stream backward", "computes it again, a few samples at a time, whenever it is needed",
         NULL},
        {"stream", "computes it a few samples at a time in both passes, so it is never whole",
         NULL},
        {"run", "blocks whose choice also covers the floats and gradients between them", is_in_run},
        {"hoisted", "gives the same output at every timestep, so it runs only once", is_hoisted},
        {"tiles", "takes the batch that many samples at a time", is_tiled},
        {"chunks", "takes the sequence that many timesteps at a time", is_chunked},
        {"updates", "updates that many rows of its weight at a time, to keep the gradient small",
         is_updated_in_rows},
    };
    sfit_put(out, "  A block's \"kept\" is what it holds for the backward pass; its \"peak\" is "
                  "the most in use as it runs.\n\nWhat the choices mean\n");
    for (size_t at = 0; at < sizeof words / sizeof *words; at++) {
        sfit_block_info block = SFIT_INIT(sfit_block_info);
        bool used = false;
        for (size_t i = 0; !used && sfit_plan_block(report->plan, i, &block); i++) {
            used = words[at].applies ? words[at].applies(&report->info, &block)
                                     : strcmp(block.choice, words[at].word) == 0;
        }
        if (used) {
            sfit_put(rows, "%s\t%s\n", words[at].word, words[at].meaning);
        }
    }
}

/* The point to print from `point` on: the quickest of those whose memory prints alike. */
static const sfit_tradeoff *printed_from(const sfit_tradeoff *point, const sfit_tradeoff *end) {
    while (end - point > 1 && strcmp(SIZE(point[0].peak_bytes), SIZE(point[1].peak_bytes)) == 0) {
        point++;
    }
    return point;
}

static void curve(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    const sfit_tradeoff *end = report->curve + report->curve_points;
    const sfit_tradeoff *first = printed_from(report->curve, end);
    if (end - first < 2) {
        return;
    }
    sfit_put(out, "\nMemory against time, by estimate\n");
    sfit_put(rows, "peak\tpasses\tstep\n");
    for (const sfit_tradeoff *point = first; point < end; point = printed_from(point + 1, end)) {
        sfit_put(rows, "%s\t%.2f\t%s\t", SIZE(point->peak_bytes), point->forward_passes,
                 TIME(point->seconds));
        sfit_put_bar(rows, report->options.unicode, point->seconds / first->seconds);
        sfit_put(rows, "\n");
    }
}

static void callers_tables(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    (void)rows;
    sfit_put(out, "%s", report->tables.length > 0 ? report->tables.text : "");
}

typedef struct op_total {
    const char *name;
    double planned;
    sfit_op_time measured;
} op_total;

enum {
    OP_NAMES = 128 /* more than the library has */
};

static size_t total_by_name(const sfit_report *report, op_total *totals) {
    size_t count = 0;
    sfit_op_info op = SFIT_INIT(sfit_op_info);
    for (size_t i = 0; count < OP_NAMES && sfit_plan_op(report->plan, i, &op); i++) {
        size_t row = 0;
        while (row < count && strcmp(totals[row].name, op.name) != 0) {
            row++;
        }
        count += row == count;
        totals[row].name = op.name;
        totals[row].planned += op.seconds;
        totals[row].measured.calls += report->times[i].calls;
        totals[row].measured.seconds += report->times[i].seconds;
    }
    return count;
}

static int slowest_first(const void *left, const void *right) {
    const double a = ((const op_total *)left)->measured.seconds;
    const double b = ((const op_total *)right)->measured.seconds;
    return (a < b) - (a > b);
}

static void measured_ops(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    if (!report->was_run) {
        return;
    }
    op_total totals[OP_NAMES] = {0};
    const size_t count = total_by_name(report, totals);
    qsort(totals, count, sizeof *totals, slowest_first);
    sfit_put(out, "\nTime by op\n");
    sfit_put(rows, "op\tcalls\tplanned\tmeasured\n");
    for (const op_total *total = totals; total < totals + count; total++) {
        sfit_put(rows, "%s\t%" PRId64 "\t%s\t%s\t", total->name, total->measured.calls,
                 TIME(total->planned), TIME(total->measured.seconds));
        sfit_put_bar(rows, report->options.unicode,
                     total->measured.seconds / report->measured_seconds);
        sfit_put(rows, "\n");
    }
}

static void remedies(const sfit_report *report, sfit_sheet *out, sfit_sheet *rows) {
    if (report->remedy_count > 0) {
        sfit_put(out, "\nWhat to change, the least disruptive first\n");
    }
    for (size_t i = 0; i < report->remedy_count; i++) {
        const sfit_planned_remedy *remedy = &report->remedies[i];
        sfit_put(rows, "%s\t%s\t%s\t", remedy->setting.text,
                 remedy->plan.fits ? "fits" : "not enough", SIZE(remedy->plan.peak_bytes));
        if (remedy->plan.fits) {
            sfit_put(rows, "%.2f passes\t%s\t%s", remedy->plan.forward_passes,
                     remedy->changes_results ? "changes the results" : "same results",
                     remedy->note);
        }
        sfit_put(rows, "\n");
    }
}

sfit_status sfit_report_text(sfit_report *report, const char **text, sfit_error *error) {
    static const struct {
        void (*write)(const sfit_report *, sfit_sheet *, sfit_sheet *);
        const char *alignment;
    } sections[] = {
        {summary, "ll"},      {stages, "llrrrrrrl"},   {assumptions, "ll"},  {kinds, "lrrl"},
        {arena, ""},          {blocks, "lllrrrl"},     {legend, "ll"},       {curve, "rrrl"},
        {callers_tables, ""}, {measured_ops, "lrrrl"}, {remedies, "llrrll"},
    };
    SFIT_TRY(sfit_report_complete(report, error));
    sfit_sheet out = {.hooks = &report->model->hooks};
    for (size_t i = 0; i < sizeof sections / sizeof *sections; i++) {
        sfit_sheet rows = {.hooks = out.hooks};
        sections[i].write(report, &out, &rows);
        sfit_put_table(&out, rows.length > 0 ? rows.text : "", sections[i].alignment);
        out.failed |= rows.failed;
        sfit_release(rows.text);
    }
    report->shown = out.text;
    *text = out.failed ? NULL : out.text;
    return out.failed ? SFIT_FAIL_MEMORY(error) : SFIT_OK;
}
