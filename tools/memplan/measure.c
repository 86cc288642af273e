#include "measure.h"

#include "base/clock.h"
#include "common/gpu_report.h"
#include "common/json.h"
#include "common/process.h"
#include "common/text.h"
#include "output.h"

#include <stdlib.h>
#include <string.h>

typedef struct generated_batch {
    float *inputs, *targets;
    uint8_t *narrow_inputs;
    int32_t *labels, *masks;
} generated_batch;

typedef struct recorder {
    const sfit_plan *plan;
    sfit_report *report;
    FILE *trace; /* may be NULL */
    const char *separator;
    bool event_lost;
} recorder;

static size_t elements(const sfit_shape *shape) {
    size_t count = 1;
    for (int32_t i = 0; i < shape->rank; i++) {
        count *= (size_t)shape->dims[i];
    }
    return count;
}

static bool ignores_an_index(const sfit_model_info *model) {
    json_t *file = json_loads(model->json, 0, NULL);
    const bool ignores =
        json_is_integer(json_object_get(json_object_get(file, "loss"), "ignore_index"));
    json_decref(file);
    return ignores;
}

static int32_t *classes_in_turn(size_t count, int64_t classes) {
    int32_t *labels = calloc(count, sizeof *labels);
    for (size_t i = 0; labels != NULL && i < count; i++) {
        labels[i] = (int32_t)(i % (size_t)classes);
    }
    return labels;
}

/* Labels for a row of classes. For a map, masks if the loss needs them, or else targets that put
 * every pixel in the first channel. */
static sfit_status generate_answers(const sfit_model_info *model, size_t samples,
                                    generated_batch *batch, sfit_error *error) {
    const size_t count = elements(&model->output), pixels = count / (size_t)model->output.dims[0];
    if (model->output.rank == 1) {
        batch->labels = classes_in_turn(samples, model->classes);
    } else if (ignores_an_index(model)) {
        batch->masks = classes_in_turn(samples * pixels, model->classes);
    } else {
        batch->targets = calloc(samples * count, sizeof *batch->targets);
        for (size_t i = 0; batch->targets != NULL && i < samples * count; i++) {
            batch->targets[i] = i % count < pixels ? 1 : 0;
        }
    }
    return batch->labels != NULL || batch->masks != NULL || batch->targets != NULL
               ? SFIT_OK
               : SFIT_TOOL_FAIL_MEMORY(error);
}

static bool generate_floats(size_t count, generated_batch *batch) {
    unsigned short state[3] = {1, 2, 3};
    batch->inputs = calloc(count, sizeof *batch->inputs);
    for (size_t i = 0; batch->inputs != NULL && i < count; i++) {
        batch->inputs[i] = (float)erand48(state);
    }
    return batch->inputs != NULL;
}

/* Bytes of 0 or 1, which serve as counts and as bits. */
static bool generate_narrow(size_t bytes, generated_batch *batch) {
    unsigned short state[3] = {1, 2, 3};
    batch->narrow_inputs = malloc(bytes);
    for (size_t i = 0; batch->narrow_inputs != NULL && i < bytes; i++) {
        batch->narrow_inputs[i] = erand48(state) < 0.5;
    }
    return batch->narrow_inputs != NULL;
}

/* The products cannot overflow: the plan has room for a batch. */
static sfit_status generate(const sfit_job *job, generated_batch *batch, sfit_error *error) {
    sfit_model_info model = SFIT_INIT(sfit_model_info);
    sfit_model_describe(job->model, &model);
    const size_t samples = (size_t)job->batch;
    const size_t frames =
        samples * (model.encoding == SFIT_ENCODING_SEQUENCE ? (size_t)job->timesteps : 1);
    const size_t count = elements(&model.input);
    const size_t bytes = strcmp(model.input_dtype, "bits") == 0 ? (count + 31) / 32 * 4 : count;
    if (!(strcmp(model.input_dtype, "float32") == 0 ? generate_floats(frames * count, batch)
                                                    : generate_narrow(frames * bytes, batch))) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    return model.targets_input ? SFIT_OK : generate_answers(&model, samples, batch, error);
}

static json_t *trace_event(const sfit_plan *plan, size_t index, double start, double seconds) {
    sfit_op_info op = SFIT_INIT(sfit_op_info);
    sfit_block_info block = {.struct_size = sizeof block, .name = ""};
    if (!sfit_plan_op(plan, index, &op)) {
        return NULL;
    }
    (void)sfit_plan_block(plan, op.block, &block);
    return json_pack("{ss ss ss si si sf sf s{so sI}}", "name", op.name, "cat",
                     op.backward ? "backward" : "forward", "ph", "X", "pid", 0, "tid", 0, "ts",
                     1e6 * start, "dur", 1e6 * seconds, "args", "block", sfit_json_text(block.name),
                     "live_bytes", (json_int_t)op.live_bytes);
}

static void record(void *context, size_t op, double start, double seconds) {
    recorder *log = context;
    sfit_report_record(log->report, op, start, seconds);
    if (log->trace == NULL) {
        return;
    }
    /* Written as they come, since a long sequence has more events than memory would hold. */
    json_t *event = trace_event(log->plan, op, start, seconds);
    fputs(log->separator, log->trace);
    log->separator = ",\n";
    log->event_lost |= event == NULL;
    json_dumpf(event, log->trace, SFIT_JSON_FORMAT | JSON_COMPACT);
    json_decref(event);
}

/* Takes `lines`, as gpu_report.h gives them in words. */
static sfit_status add_gpu_table(sfit_report *report, const char *heading, json_t *lines,
                                 sfit_error *error) {
    char *rows = NULL;
    size_t length = 0;
    FILE *stream = lines != NULL ? open_memstream(&rows, &length) : NULL;
    for (size_t i = 0; stream != NULL && i < json_array_size(lines); i++) {
        const json_t *line = json_array_get(lines, i);
        fprintf(stream, "%s\t%s\n", json_string_value(json_object_get(line, "what")),
                json_string_value(json_object_get(line, "how")));
    }
    json_decref(lines);
    sfit_status status =
        stream != NULL && fclose(stream) == 0 ? SFIT_OK : SFIT_TOOL_FAIL_MEMORY(error);
    if (status == SFIT_OK && length > 0) {
        status = sfit_report_add_table(report, heading, rows, "ll", error);
    }
    free(rows);
    return status;
}

static sfit_status describe_gpu(const sfit_net *net, sfit_report *report,
                                sfit_measurement *measurement, sfit_error *error) {
    measurement->algorithms = sfit_algorithms_json(net, false);
    measurement->memory_stages = sfit_memory_stages_json(net, false);
    SFIT_TOOL_TRY(add_gpu_table(report, "Card memory, as it was taken",
                                sfit_memory_stages_json(net, true), error));
    return add_gpu_table(report, "cuDNN's algorithms", sfit_algorithms_json(net, true), error);
}

static sfit_status run_steps(sfit_net *net, const sfit_batch *batch, recorder *log,
                             sfit_measurement *measurement, sfit_error *error) {
    sfit_result result = SFIT_INIT(sfit_result);
    SFIT_TOOL_TRY(sfit_net_train(net, batch, &result, error));
    sfit_net_trace(net, record, log);
    const double start = sfit_seconds();
    SFIT_TOOL_TRY(sfit_net_train(net, batch, &result, error));
    measurement->seconds = sfit_seconds() - start;

    sfit_net_info info = SFIT_INIT(sfit_net_info);
    sfit_net_describe(net, &info);
    measurement->device_bytes = info.device_bytes;
    measurement->resident_bytes = sfit_process_peak_bytes();
    measurement->has_heap = sfit_heap_measure(&measurement->heap);
    return log->event_lost ? SFIT_TOOL_FAIL_MEMORY(error) : SFIT_OK;
}

static sfit_status run(const sfit_job *job, recorder *log, sfit_measurement *measurement,
                       sfit_error *error) {
    sfit_net *net = NULL;
    generated_batch data = {0};
    sfit_status status = sfit_net_create(log->plan, NULL, &net, error);
    if (status == SFIT_OK) {
        status = generate(job, &data, error);
    }
    if (status == SFIT_OK) {
        const sfit_batch batch = {.struct_size = sizeof batch,
                                  .samples = job->batch,
                                  .inputs = data.inputs,
                                  .narrow_inputs = data.narrow_inputs,
                                  .labels = data.labels,
                                  .targets = data.targets,
                                  .masks = data.masks};
        status = run_steps(net, &batch, log, measurement, error);
    }
    if (status == SFIT_OK) {
        status = describe_gpu(net, log->report, measurement, error);
    }
    sfit_net_destroy(net);
    free(data.inputs);
    free(data.narrow_inputs);
    free(data.labels);
    free(data.masks);
    free(data.targets);
    return status;
}

static sfit_status run_traced(const sfit_job *job, recorder *log, const char *path,
                              sfit_measurement *measurement, sfit_error *error) {
    SFIT_TOOL_TRY(sfit_output_open(path, &log->trace, error));
    fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n", log->trace);
    const sfit_status status = run(job, log, measurement, error);
    fputs("\n]}\n", log->trace);
    return sfit_output_close(path, log->trace, status, error);
}

#define SIZE(bytes) sfit_size_format(bytes).text

static sfit_status add_table(const sfit_job *job, const recorder *log, const sfit_measurement *run,
                             sfit_error *error) {
    sfit_plan_info info = SFIT_INIT(sfit_plan_info);
    sfit_plan_describe(log->plan, &info);
    const bool gpu = job->device == SFIT_DEVICE_CUDA;
    char heading[sizeof job->device_info.name + 8], heap[128] = "", rows[512];
    snprintf(heading, sizeof heading, "Run on %s", job->device_info.name);
    if (run->has_heap) {
        snprintf(heap, sizeof heap, "heap\t\t%s\tallocated; %s resident, by jemalloc's count\n",
                 SIZE(run->heap.allocated_bytes), SIZE(run->heap.resident_bytes));
    }
    snprintf(rows, sizeof rows,
             "\tplanned\tmeasured\n%s\t%s\t%s\n"
             "peak resident size\t%s\t%s\twithout the loader, which the plan gives %s\n"
             "%sstep\t%s\t%s\n",
             gpu ? "card memory" : "arena", SIZE(gpu ? info.peak_bytes : info.arena_bytes),
             SIZE(run->device_bytes), SIZE(info.host_peak_bytes), SIZE(run->resident_bytes),
             SIZE(sfit_loader_bytes(job->model, job->batch, job->timesteps, job->threads)), heap,
             sfit_text_time(info.seconds).text, sfit_text_time(run->seconds).text);
    return sfit_report_add_table(log->report, heading, rows, "lrrl", error);
}

sfit_status sfit_measure(const sfit_job *job, sfit_report *report, const char *trace_path,
                         sfit_measurement *measurement, sfit_error *error) {
    sfit_report_info info = SFIT_INIT(sfit_report_info);
    sfit_report_describe(report, &info);
    recorder log = {.plan = info.plan, .report = report, .separator = ""};
    SFIT_TOOL_TRY(trace_path == NULL ? run(job, &log, measurement, error)
                                     : run_traced(job, &log, trace_path, measurement, error));
    return add_table(job, &log, measurement, error);
}

static json_t *heap_figure(const sfit_measurement *run, uint64_t bytes) {
    return run->has_heap ? json_integer((json_int_t)bytes) : json_null();
}

json_t *sfit_measurement_json(const sfit_measurement *run) {
    return json_pack("{sI sI so so sf sO sO}", "resident_bytes", (json_int_t)run->resident_bytes,
                     "device_bytes", (json_int_t)run->device_bytes, "heap_allocated_bytes",
                     heap_figure(run, run->heap.allocated_bytes), "heap_resident_bytes",
                     heap_figure(run, run->heap.resident_bytes), "seconds", run->seconds,
                     "algorithms", run->algorithms, "memory_stages", run->memory_stages);
}
