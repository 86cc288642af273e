/* A report as JSON. */
#include "base/error.h"
#include "graph/source.h"
#include "report/json_values.h"
#include "report/report.h"
#include "report/words.h"

#include <math.h>
#include <string.h>

/* A NULL value or container turns whatever holds it into NULL, so only the root needs a check. */

typedef struct member {
    const char *key;
    json_t *value;
} member;

static json_t *extend(json_t *object, const member *members) {
    bool failed = false;
    for (; members->key != NULL; members++) {
        failed |= json_object_set_new(object, members->key, members->value) != 0;
    }
    if (failed) {
        json_decref(object);
        return NULL;
    }
    return object;
}

#define EXTEND(object, ...) extend((object), (const member[]){__VA_ARGS__, {0}})
#define OBJECT(...) EXTEND(json_object(), __VA_ARGS__)

static json_t *natural(uint64_t value) {
    return json_integer(value > INT64_MAX ? INT64_MAX : (json_int_t)value);
}

static json_t *count(double value) {
    return natural(value < (double)INT64_MAX ? (uint64_t)llround(value) : INT64_MAX);
}

static json_t *assumed(const sfit_report *report) {
    json_t *list = json_array();
    for (const char *line = report->assumed.text; line && *line; line = strchr(line, '\n') + 1) {
        const char *why = strchr(line, '\t') + 1;
        list = sfit_json_append(list, OBJECT({"flag", json_stringn(line, strcspn(line, "\t"))},
                                             {"why", json_stringn(why, strcspn(why, "\n"))}));
    }
    return list;
}

static json_t *kinds(const sfit_plan *plan) {
    json_t *object = json_object();
    for (sfit_memory_kind kind = 0; kind < SFIT_MEMORY_KINDS; kind++) {
        object = EXTEND(object,
                        {sfit_memory_kind_name(kind), natural(sfit_plan_kind_bytes(plan, kind))});
    }
    return object;
}

static json_t *layers(const sfit_model *model, const sfit_block_info *block) {
    json_t *list = json_array();
    sfit_layer_info layer = SFIT_INIT(sfit_layer_info);
    for (size_t i = 0;
         i < block->layer_count && sfit_model_layer(model, block->first_layer + i, &layer); i++) {
        json_t *output = json_array();
        for (int32_t axis = 0; axis < layer.output.rank; axis++) {
            output = sfit_json_append(output, json_integer(layer.output.dims[axis]));
        }
        list = sfit_json_append(
            list, OBJECT({"name", sfit_json_text(layer.name)}, {"type", sfit_json_text(layer.type)},
                         {"output", output}, {"parameters", json_integer(layer.parameters)},
                         {"frozen_parameters", json_integer(layer.frozen_parameters)}));
    }
    return list;
}

static json_t *blocks(const sfit_report *report) {
    json_t *list = json_array();
    sfit_block_info block = SFIT_INIT(sfit_block_info);
    for (size_t i = 0; sfit_plan_block(report->plan, i, &block); i++) {
        json_t *item = OBJECT(
            {"name", sfit_json_text(block.name)}, {"choice", sfit_json_text(block.choice)},
            {"hoisted", json_boolean(block.hoisted)},
            {"tile_samples", json_integer(block.tile_samples)},
            {"chunk_steps", json_integer(block.chunk_steps)},
            {"update_rows", json_integer(block.update_rows)},
            {"kept_bytes", natural(block.kept_bytes)}, {"peak_bytes", natural(block.peak_bytes)},
            {"forward_passes", json_real(block.forward_passes)},
            {"backward_passes", json_real(block.backward_passes)},
            {"run", block.run_blocks ? natural(block.run_first) : json_null()},
            {"seconds", json_real(block.seconds)}, {"layers", layers(report->model, &block)});
        if (report->was_run) {
            item =
                EXTEND(item, {"measured_seconds", json_real(sfit_report_block_seconds(report, i))});
        }
        list = sfit_json_append(list, item);
    }
    return list;
}

static json_t *op_at(const sfit_report *report, size_t index) {
    sfit_op_info op = SFIT_INIT(sfit_op_info);
    if (!sfit_plan_op(report->plan, index, &op)) {
        return json_null();
    }
    json_t *item =
        OBJECT({"index", natural(index)}, {"name", sfit_json_text(op.name)},
               {"block", sfit_json_text(sfit_report_block_name(report->plan, &op))},
               {"backward", json_boolean(op.backward)}, {"calls", json_real(op.calls)},
               {"seconds", json_real(op.seconds)}, {"live_bytes", natural(op.live_bytes)});
    const sfit_op_time *measured = report->times;
    return !report->was_run ? item
                            : EXTEND(item, {"measured_calls", json_integer(measured[index].calls)},
                                     {"measured_seconds", json_real(measured[index].seconds)});
}

static json_t *ops(const sfit_report *report) {
    json_t *list = json_array();
    for (size_t i = 0; i < report->info.ops; i++) {
        list = sfit_json_append(list, op_at(report, i));
    }
    return list;
}

static json_t *buffers(const sfit_plan *plan) {
    json_t *list = json_array();
    sfit_buffer_info buffer = SFIT_INIT(sfit_buffer_info);
    for (size_t i = 0; sfit_plan_buffer(plan, i, &buffer); i++) {
        list = sfit_json_append(
            list,
            OBJECT({"owner", sfit_json_text(buffer.owner)}, {"role", sfit_json_text(buffer.role)},
                   {"kind", natural(buffer.kind)}, {"offset", natural(buffer.offset)},
                   {"bytes", natural(buffer.bytes)}, {"first_op", natural(buffer.first_op)},
                   {"last_op", natural(buffer.last_op)}));
    }
    return list;
}

static json_t *tradeoff(uint64_t peak_bytes, double seconds, double forward_passes) {
    return OBJECT({"peak_bytes", natural(peak_bytes)}, {"seconds", json_real(seconds)},
                  {"forward_passes", json_real(forward_passes)});
}

static json_t *curve(const sfit_report *report) {
    json_t *list = json_array();
    for (size_t i = 0; i < report->curve_points; i++) {
        const sfit_tradeoff *point = &report->curve[i];
        list = sfit_json_append(list,
                                tradeoff(point->peak_bytes, point->seconds, point->forward_passes));
    }
    return list;
}

static json_t *remedies(const sfit_report *report, bool fitting) {
    json_t *list = json_array();
    for (size_t i = 0; i < report->remedy_count; i++) {
        const sfit_planned_remedy *remedy = &report->remedies[i];
        const sfit_plan_info *plan = &remedy->plan;
        if (plan->fits == fitting) {
            list = sfit_json_append(
                list, EXTEND(tradeoff(plan->peak_bytes, plan->seconds, plan->forward_passes),
                             {"change", sfit_json_text(remedy->change)},
                             {"value", sfit_json_text(remedy->value)},
                             {"flag", sfit_json_text(remedy->setting.text)},
                             {"note", sfit_json_text(remedy->note)},
                             {"changes_results", json_boolean(remedy->changes_results)},
                             {"command", json_null()}));
        }
    }
    return list;
}

static json_t *figures(const sfit_plan_info *info) {
    return OBJECT(
        {"fits", json_boolean(info->fits)}, {"peak_bytes", natural(info->peak_bytes)},
        {"host_peak_bytes", natural(info->host_peak_bytes)},
        {"arena_bytes", natural(info->arena_bytes)}, {"live_bytes", natural(info->live_bytes)},
        {"reserve_bytes", natural(info->reserve_bytes)},
        {"min_peak_bytes", natural(info->min_peak_bytes)},
        {"keep_peak_bytes", natural(info->keep_peak_bytes)},
        {"forward_passes", json_real(info->forward_passes)}, {"seconds", json_real(info->seconds)},
        {"backward_passes", json_real(info->backward_passes)},
        {"keep_seconds", json_real(info->keep_seconds)},
        {"chunk_steps", json_integer(info->chunk_steps)},
        {"checkpoints", json_integer(info->checkpoints)}, {"zero", json_integer(info->zero_stage)},
        {"exchanged_bytes", natural(info->exchanged_bytes)},
        {"offloaded_bytes", natural(info->offloaded_bytes)}, {"launches", count(info->launches)},
        {"moved_bytes", count(info->moved_bytes)}, {"extra_bytes", count(info->extra_bytes)});
}

static json_t *stages(const sfit_report *report) {
    json_t *list = json_array();
    for (size_t i = 0; i < report->stage_count; i++) {
        const sfit_plan_info *plan = &report->stages[i];
        list = sfit_json_append(
            list, EXTEND(figures(plan),
                         {"sharded", sfit_json_text(sfit_report_sharded(plan->zero_stage))},
                         {"chosen", json_boolean(plan->zero_stage == report->info.zero_stage)}));
    }
    return list;
}

static json_t *with_ranks(json_t *root, const sfit_report *report) {
    const sfit_plan_info *info = &report->info;
    return EXTEND(root, {"ranks", json_integer(info->ranks)},
                  {"rank_batch", json_integer(info->rank_batch)},
                  {"idle_ranks", json_integer(sfit_report_idle_ranks(info))},
                  {"offload_is_fallback", json_boolean(sfit_report_offload_is_fallback(report))},
                  {"stages", stages(report)});
}

static json_t *with_settings(json_t *root, const sfit_report *report) {
    static const char *const offloading[] = {[SFIT_OFFLOAD_AUTO] = "auto",
                                             [SFIT_OFFLOAD_ALWAYS] = "always",
                                             [SFIT_OFFLOAD_NEVER] = "never"};
    const sfit_plan_options *step = &report->step;
    sfit_model_info model = SFIT_INIT(sfit_model_info);
    sfit_model_describe(report->model, &model);
    return EXTEND(
        root, {"model", sfit_json_text(report->options.name)},
        {"parameters", json_integer(model.parameters)},
        {"frozen_parameters", json_integer(model.frozen_parameters)},
        {"accumulate", json_integer(model.accumulate)},
        {"truncate", model.truncate > 0 && model.truncate < step->timesteps
                         ? json_integer(model.truncate)
                         : json_null()},
        {"budget_bytes", step->budget <= SFIT_BUDGET_MIN ? json_null() : natural(step->budget)},
        {"asked_budget_bytes",
         report->asked_budget > 0 ? natural(report->asked_budget) : json_null()},
        {"batch", json_integer(step->batch)}, {"timesteps", json_integer(step->timesteps)},
        {"device", sfit_json_text(sfit_text_device(step->device))},
        {"card", sfit_json_text(report->card.name)},
        {"precision", sfit_json_text(sfit_text_precision(step->precision))},
        {"tf32", json_boolean(step->allow_tf32)}, {"threads", json_integer(step->threads)},
        {"offload", sfit_json_text(offloading[step->offload])}, {"assumed", assumed(report)},
        {"command", json_null()});
}

static json_t *document(const sfit_report *report, bool with_schedule) {
    json_t *root = with_ranks(figures(&report->info), report);
    if (report->options.max_batch) {
        root = EXTEND(root, {"max_batch", json_integer(report->max_batch)});
    }
    if (report->options.max_timesteps) {
        root = EXTEND(root, {"max_timesteps", json_integer(report->max_timesteps)});
    }
    root = EXTEND(with_settings(root, report), {"remedies", remedies(report, true)},
                  {"not_enough", remedies(report, false)},
                  {"peak_op", op_at(report, report->info.peak_op)}, {"kinds", kinds(report->plan)},
                  {"curve", curve(report)}, {"blocks", blocks(report)});
    if (report->was_run || with_schedule) {
        root = EXTEND(root, {"ops", ops(report)});
    }
    return with_schedule ? EXTEND(root, {"buffers", buffers(report->plan)}) : root;
}

sfit_status sfit_report_json(sfit_report *report, bool schedule, const char **json,
                             sfit_error *error) {
    SFIT_TRY(sfit_report_complete(report, error));
    json_t *root = document(report, schedule);
    report->shown =
        root ? sfit_json_dump(&report->model->hooks, root, SFIT_JSON_FORMAT | JSON_INDENT(2))
             : NULL;
    json_decref(root);
    *json = report->shown;
    return *json ? SFIT_OK : SFIT_FAIL_MEMORY(error);
}
