/* Printed directly, not through Jansson, so that a step allocates nothing. */
#include "metrics.h"

#include "whole_file.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

static bool is_within(const char *line, int64_t steps, int64_t epochs) {
    json_t *entry = json_loads(line, 0, NULL);
    const json_t *step = json_object_get(entry, "step");
    const json_t *count = step ? step : json_object_get(entry, "epoch");
    const bool within =
        json_is_integer(count) && json_integer_value(count) <= (step ? steps : epochs);
    json_decref(entry);
    return within;
}

/* Where the last whole line that is within the limits ends. */
static off_t find_end(FILE *stream, int64_t steps, int64_t epochs) {
    char *line = NULL;
    size_t capacity = 0;
    off_t read = 0;
    off_t end = 0;
    for (ssize_t length = 0; (length = getline(&line, &capacity, stream)) > 0;) {
        read += length;
        end = line[length - 1] == '\n' && is_within(line, steps, epochs) ? read : end;
    }
    free(line);
    return end;
}

sfit_status sfit_metrics_open(sfit_metrics *metrics, const char *path, int64_t steps,
                              int64_t epochs, sfit_error *error) {
    FILE *stream = fopen(path, steps > 0 ? "a+e" : "we");
    metrics->stream = stream;
    metrics->path = path;
    if (!stream) {
        return sfit_fail_to_write(path, SFIT_INVALID, error);
    }
    if (steps > 0) {
        const off_t end = find_end(stream, steps, epochs);
        if (!feof(stream) || ftruncate(fileno(stream), end) != 0 ||
            fseeko(stream, 0, SEEK_END) != 0) {
            return sfit_fail_to_write(path, SFIT_IO, error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_metrics_sync(sfit_metrics *metrics, sfit_error *error) {
    sfit_world_await_files(metrics->world, true);
    const bool failed =
        metrics->stream && fdatasync(fileno(metrics->stream)) != 0 && errno != EINVAL;
    const sfit_status status = failed ? sfit_fail_to_write(metrics->path, SFIT_IO, error) : SFIT_OK;
    sfit_world_await_files(metrics->world, false);
    return status;
}

void sfit_metrics_close(sfit_metrics *metrics) {
    if (metrics->stream) {
        (void)fclose(metrics->stream); /* every line has been flushed and checked */
        metrics->stream = NULL;
    }
}

static sfit_status end_line(sfit_metrics *metrics, sfit_error *error) {
    sfit_world_await_files(metrics->world, true);
    fputs("}\n", metrics->stream);
    const bool failed = fflush(metrics->stream) != 0 || ferror(metrics->stream);
    const sfit_status status = failed ? sfit_fail_to_write(metrics->path, SFIT_IO, error) : SFIT_OK;
    sfit_world_await_files(metrics->world, false);
    return status;
}

static void print_scores(FILE *stream, const char *prefix, const sfit_scores *scores) {
    fprintf(stream, ", \"%sloss\": %.15g", prefix, sfit_scores_loss(scores));
    if (scores->has_accuracy) {
        fprintf(stream, ", \"%saccuracy\": %.15g", prefix, sfit_scores_accuracy(scores));
    }
    if (scores->has_iou) {
        fprintf(stream, ", \"%smean_iou\": %.15g", prefix, scores->mean_iou);
    }
}

sfit_status sfit_metrics_step(sfit_metrics *metrics, const sfit_step_record *record,
                              sfit_error *error) {
    FILE *stream = metrics->stream;
    if (!stream) {
        return SFIT_OK;
    }
    fprintf(stream, "{\"step\": %" PRId64 ", \"epoch\": %" PRId64, record->step, record->epoch);
    print_scores(stream, "", &record->scores);
    fprintf(stream, ", \"lr\": %.9g, \"seconds\": %.6g%s", record->learning_rate, record->seconds,
            record->update_skipped ? ", \"update_skipped\": true" : "");
    if (record->observer) {
        sfit_observer_print(record->observer, stream);
    }
    return end_line(metrics, error);
}

sfit_status sfit_metrics_epoch(sfit_metrics *metrics, int64_t epoch, const sfit_scores *training,
                               const sfit_scores *validation, bool is_best, sfit_error *error) {
    if (!metrics->stream) {
        return SFIT_OK;
    }
    fprintf(metrics->stream, "{\"epoch\": %" PRId64 ", \"samples\": %" PRId64, epoch,
            training->samples);
    print_scores(metrics->stream, "train_", training);
    if (validation->samples > 0) {
        print_scores(metrics->stream, "val_", validation);
    }
    fputs(is_best ? ", \"best\": true" : "", metrics->stream);
    return end_line(metrics, error);
}
