/* spikefit predict */
#include "commands.h"
#include "common/launch.h"
#include "common/process.h"
#include "csv.h"
#include "forward.h"
#include "results.h"
#include "stop.h"
#include "whole_file.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct prediction {
    sfit_session session;
    const char *out, *layer;
    bool as_json;

    sfit_forward_pass forward;
    bool is_table;
    sfit_whole_file table;
    sfit_outputs *outputs;
    size_t class_count; /* that the weights have names for */

    /* A rank's results for one batch travel to the first rank as one parcel; see `unpack`. */
    size_t parcel_rows, parcel_bytes;
    char *parcels; /* this rank's and then, if there are several ranks, every rank's */
} prediction;

typedef struct parcel {
    int64_t *samples, *indices;
    float *values; /* scores for a table, and otherwise outputs */
    int32_t *classes;
} parcel;

static parcel unpack(const prediction *self, size_t index) {
    int64_t *start = (int64_t *)(self->parcels + index * self->parcel_bytes);
    int32_t *classes = (int32_t *)(start + 1 + self->parcel_rows);
    return (parcel){start, start + 1, (float *)(classes + self->parcel_rows), classes};
}

static bool is_same_file(const char *a, const char *b) {
    struct stat first;
    struct stat second;
    return b && stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* Whether `file` exists beside an index of shards, or in their folder. */
static bool may_be_shard(const char *file, const char *weights) {
    char folder[PATH_MAX];
    char index[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", file);
    snprintf(index, sizeof index, "%s", weights ? weights : "");
    const char *dot = strrchr(index, '.');
    return access(file, F_OK) == 0 &&
           is_same_file(dirname(folder),
                        dot && strcasecmp(dot, ".json") == 0 ? dirname(index) : index);
}

static sfit_status check_out(prediction *self, sfit_error *error) {
    const char *dot = strrchr(self->out, '.');
    self->is_table = dot && strcasecmp(dot, ".csv") == 0;
    struct stat existing;
    if ((!self->is_table && !(dot && strcasecmp(dot, ".safetensors") == 0)) ||
        (stat(self->out, &existing) == 0 && !S_ISREG(existing.st_mode))) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "--out %s must be a file ending in .csv (classes) or .safetensors "
                              "(outputs)",
                              self->out);
    }
    if (self->is_table && self->layer) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "--layer needs an --out ending in .safetensors");
    }
    if (is_same_file(self->out, self->session.weights_path) ||
        is_same_file(self->out, self->session.settings.model) ||
        (!self->is_table && may_be_shard(self->out, self->session.weights_path)) ||
        is_same_file(self->out, self->session.data_path)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "--out %s is one of the inputs; write to another file", self->out);
    }
    return SFIT_OK;
}

/* Of the last layer if none has the name; planning then says so. */
static sfit_shape output_shape(const sfit_model *model, const char *name) {
    sfit_layer_info layer = SFIT_INIT(sfit_layer_info);
    for (size_t i = 0; sfit_model_layer(model, i, &layer); i++) {
        if (name && strcmp(name, layer.name) == 0) {
            break;
        }
    }
    return layer.output;
}

static size_t parcel_count(const prediction *self) {
    return self->session.ranks.count > 1 ? 1 + (size_t)self->session.ranks.count : 1;
}

/* One batch's results are held here, outside the net, but inside the budget. */
static sfit_status reserve_results(prediction *self, sfit_error *error) {
    sfit_job *job = &self->session.job;
    size_t bytes = sizeof(float);
    bool overflows = false;
    if (!self->is_table) {
        const sfit_shape shape = output_shape(job->model, self->layer);
        overflows = __builtin_mul_overflow(bytes, job->timesteps, &bytes);
        for (int32_t axis = 0; axis < shape.rank; axis++) {
            overflows |= __builtin_mul_overflow(bytes, shape.dims[axis], &bytes);
        }
    }
    self->parcel_rows = (size_t)((job->batch - 1) / self->session.ranks.count + 1);
    overflows |= __builtin_add_overflow(bytes, sizeof(int64_t) + sizeof(int32_t), &bytes) ||
                 __builtin_mul_overflow(bytes, self->parcel_rows, &bytes) ||
                 __builtin_add_overflow(bytes, 2 * sizeof(int64_t), &bytes);
    self->parcel_bytes = bytes - bytes % sizeof(int64_t);
    if (overflows || __builtin_mul_overflow(self->parcel_bytes, parcel_count(self), &bytes) ||
        __builtin_add_overflow(job->extra_bytes, bytes, &job->extra_bytes)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "a batch's outputs are too large; lower --batch or --timesteps");
    }
    return SFIT_OK;
}

static sfit_status name_sample(const prediction *self, int64_t index, sfit_sample_name *name,
                               sfit_error *error) {
    return sfit_dataset_sample(self->session.dataset, index, name)
               ? SFIT_OK
               : SFIT_TOOL_FAIL(error, SFIT_IO, "cannot recall the name of a sample");
}

static sfit_status write_rows(const prediction *self, parcel rows, sfit_error *error) {
    const char *const *names = sfit_net_classes(self->session.net);
    for (int64_t i = 0; i < *rows.samples; i++) {
        sfit_sample_name path;
        SFIT_TOOL_TRY(name_sample(self, rows.indices[i], &path, error));
        char number[16];
        snprintf(number, sizeof number, "%d", rows.classes[i]);
        const size_t predicted = (size_t)rows.classes[i];
        sfit_csv_write_row(self->table.stream, path.text,
                           predicted < self->class_count ? names[predicted] : number,
                           rows.values[i]);
    }
    return ferror(self->table.stream) ? sfit_fail_to_write(self->out, SFIT_IO, error) : SFIT_OK;
}

static sfit_status append_outputs(const prediction *self, parcel rows, sfit_error *error) {
    for (int64_t i = 0; i < *rows.samples; i++) {
        sfit_sample_name name;
        SFIT_TOOL_TRY(name_sample(self, rows.indices[i], &name, error));
        SFIT_TOOL_TRY(sfit_outputs_identify(self->outputs, rows.indices[i], name.text, error));
    }
    return sfit_outputs_append(self->outputs, rows.values, *rows.samples, error);
}

static sfit_status begin_table(prediction *self, sfit_error *error) {
    const char *const *names = sfit_net_classes(self->session.net);
    while (names && names[self->class_count]) {
        self->class_count++;
    }
    SFIT_TOOL_TRY(sfit_whole_file_begin(&self->table, self->out, error));
    fputs(SFIT_CSV_HEADER, self->table.stream);
    return SFIT_OK;
}

static sfit_status begin_outputs(prediction *self, sfit_error *error) {
    const sfit_status status =
        sfit_outputs_create(self->session.plan, self->out, &self->outputs, error);
    return status == SFIT_IO ? SFIT_INVALID : status; /* nothing has run: --out is at fault */
}

static sfit_status write_batch(void *context, const sfit_batch *batch, const sfit_loaded *loaded,
                               sfit_error *error) {
    const prediction *self = context;
    const sfit_ranks *ranks = &self->session.ranks;
    const parcel mine = unpack(self, 0);
    *mine.samples = batch->samples;
    memcpy(mine.indices, loaded->indices, (size_t)*mine.samples * sizeof *mine.indices);
    if (ranks->count > 1) {
        SFIT_TOOL_TRY(sfit_world_gather(ranks->world, self->parcels, self->parcel_bytes,
                                        self->parcels + self->parcel_bytes, "gathering predictions",
                                        error));
    }
    sfit_status status = SFIT_OK;
    sfit_world_await_files(ranks->world, true);
    for (size_t i = ranks->count > 1;
         ranks->is_first && i < parcel_count(self) && status == SFIT_OK; i++) {
        const parcel rows = unpack(self, i);
        status = self->is_table ? write_rows(self, rows, error) : append_outputs(self, rows, error);
    }
    sfit_world_await_files(ranks->world, false);
    return status;
}

static sfit_status begin(prediction *self, sfit_error *error) {
    self->parcels = calloc(parcel_count(self), self->parcel_bytes);
    if (!self->parcels) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    const parcel mine = unpack(self, 0);
    self->forward.on_batch = write_batch;
    self->forward.result = self->is_table
                               ? (sfit_result){.classes = mine.classes, .scores = mine.values}
                               : (sfit_result){.outputs = mine.values};
    if (!self->session.ranks.is_first) {
        return SFIT_OK;
    }
    sfit_world_await_files(self->session.ranks.world, true);
    const sfit_status status =
        self->is_table ? begin_table(self, error) : begin_outputs(self, error);
    sfit_world_await_files(self->session.ranks.world, false);
    return status;
}

static sfit_status predict(prediction *self, sfit_error *error) {
    sfit_session *session = &self->session;
    SFIT_TOOL_TRY(sfit_forward_find_weights(session, error));
    SFIT_TOOL_TRY(check_out(self, error));
    SFIT_TOOL_TRY(sfit_launch_begin(&session->settings, error));
    SFIT_TOOL_TRY(sfit_session_open(session, SFIT_LABELS_IGNORED, error));
    if (self->is_table && (session->model.targets_input || session->model.output.rank > 1)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "the model's outputs are not classes, so a .csv cannot hold them; "
                              "give an --out ending in .safetensors");
    }
    SFIT_TOOL_TRY(reserve_results(self, error));
    const sfit_plan_options use = {.outputs = !self->is_table, .output_layer = self->layer};
    SFIT_TOOL_TRY(sfit_forward_prepare(session, use, &self->forward.part, error));

    SFIT_TOOL_TRY(sfit_stop_listen(error)); /* so that no partial file is left behind */
    SFIT_TOOL_TRY(
        sfit_world_settle(session->ranks.world, begin(self, error), "opening --out", error));
    SFIT_TOOL_TRY(sfit_forward_run(session, &self->forward, error));
    if (self->forward.pause != SFIT_PAUSE_NONE) {
        return SFIT_TOOL_FAIL(error, SFIT_RUN_FAILED, "interrupted; %s was not written", self->out);
    }
    if (!session->ranks.is_first) {
        return SFIT_OK;
    }
    sfit_world_await_files(session->ranks.world, true);
    const sfit_status status = self->is_table ? sfit_whole_file_commit(&self->table, error)
                                              : sfit_outputs_commit(self->outputs, error);
    sfit_world_await_files(session->ranks.world, false);
    SFIT_TOOL_TRY(status);
    return sfit_results_print(json_pack("{sI sI so}", "samples",
                                        (json_int_t)self->forward.scores.samples, "skipped_files",
                                        (json_int_t)session->skipped_files, "out",
                                        sfit_json_text(self->out)),
                              self->as_json, error);
}

int sfit_command_predict(int argc, char *const *argv) {
    static const sfit_flag flags[] = {
        {"--out", "FILE",
         "a .csv gets each sample's path, class and score; a .safetensors gets 'outputs' [samples, "
         "timesteps, ...], the values that the loss reads, and each row's 'indices' and 'names'",
         SFIT_FLAG_TEXT, offsetof(prediction, out), .required = true},
        {"--layer", "NAME", "write this layer's output instead, to a .safetensors", SFIT_FLAG_TEXT,
         .offset = offsetof(prediction, layer)},
        {0},
    };
    prediction self = {.forward = {.label = "prediction", .context = &self}};
    const sfit_command command = {
        .name = "spikefit predict",
        .usage = "MODEL [--weights FILE] --data PATH --out FILE [flags]",
        .summary =
            "Runs trained weights on data, which needs no labels, and writes the results.\n"
            "MODEL may be a run's folder or weights file, which gives the model and the weights.",
        .operand = &self.session.settings.model,
        .groups = {sfit_forward_flags(&self.session),
                   {"Output", flags, &self},
                   sfit_results_flags(&self.as_json),
                   sfit_settings_flags(&self.session.settings)},
    };
    const int exit_status = sfit_flags_parse(&command, argc, argv);
    if (exit_status != SFIT_FLAGS_PARSED) {
        return exit_status;
    }
    sfit_error error = {""};
    const sfit_status status = predict(&self, &error);
    sfit_outputs_destroy(self.outputs);
    sfit_whole_file_end(&self.table);
    free(self.parcels);
    sfit_session_close(&self.session);
    return sfit_launch_finish(&self.session.settings, status, false, &error);
}
