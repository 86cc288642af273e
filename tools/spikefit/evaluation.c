#include "evaluation.h"

#include "common/process.h"
#include "common/text.h"
#include "csv.h"
#include "results.h"
#include "run_folder.h"
#include "whole_file.h"

#include <inttypes.h>
#include <libgen.h>
#include <math.h>
#include <string.h>

#define CLASSES_IN_TEXT 30
#define CLASSES_ON_PAGE 50

typedef struct findings {
    const sfit_session *session;
    const sfit_figures_info *figures;
    size_t classes; /* 0 without labels or masks */
    size_t named;   /* the first so many; a model may have outputs that the data has no class for */
} findings;

static findings findings_of(const sfit_session *session, const sfit_forward_pass *pass) {
    const size_t classes = session->has_accuracy ? (size_t)pass->figures.classes : 0;
    return (findings){session, &pass->figures, classes,
                      session->data.has_masks ? classes : session->data.class_count};
}

typedef struct number_text {
    char text[24];
} number_text;

/* A class without a name is given by its index, which `room` then holds. */
static const char *class_name(const findings *found, size_t index, number_text *room) {
    snprintf(room->text, sizeof room->text, "%zu", index);
    return index < found->session->data.class_count ? found->session->data.classes[index]
                                                    : room->text;
}

/* ---- The figures of the whole and of the layers -------------------------------------------- */

static json_t *if_known(const char *key, double value) {
    return isnan(value) ? json_object() : json_pack("{sf}", key, value);
}

static json_t *describe_operations(double synops, double macs, double joules) {
    return json_pack("{sf sf sf}", "synops", synops, "macs", macs, "energy_joules", joules);
}

static json_t *describe_activity(const findings *found) {
    const sfit_figures_info *all = found->figures;
    if (isnan(all->synops)) {
        return json_object();
    }
    json_t *rates = json_object();
    json_t *operations = json_object();
    sfit_layer_info layer = SFIT_INIT(sfit_layer_info);
    sfit_activity_info own = SFIT_INIT(sfit_activity_info);
    for (size_t i = 0; sfit_model_layer(found->session->job.model, i, &layer) &&
                       sfit_figures_layer(found->session->figures, i, &own);
         i++) {
        rates = sfit_json_merge(rates, if_known(layer.name, own.firing_rate));
        if (own.has_weights) {
            json_t *counts = describe_operations(own.synops, own.macs, own.energy_joules);
            operations = sfit_json_merge(operations, json_pack("{so}", layer.name, counts));
        }
    }
    return sfit_json_merge(describe_operations(all->synops, all->macs, all->energy_joules),
                           json_pack("{so so}", "firing_rates", rates, "operations", operations));
}

static json_t *describe(const findings *found, const sfit_scores *scores) {
    json_t *results = sfit_json_merge(json_pack("{sI}", "samples", (json_int_t)scores->samples),
                                      sfit_json_scores(scores, ""));
    results = sfit_json_merge(results, if_known("top5_accuracy", found->figures->top5_accuracy));
    results = sfit_json_merge(
        results, json_pack("{sI}", "skipped_files", (json_int_t)found->session->skipped_files));
    return sfit_json_merge(results, describe_activity(found));
}

/* ---- The figures of each class ------------------------------------------------------------- */

/* These are printed as they are read, since a tree of a million classes would not fit the budget.
 */
static bool print_json_by_class(const findings *found, const char *key, const double *values) {
    bool printed = printf(",\n  \"%s\": {", key) >= 0;
    for (size_t i = 0; printed && i < found->named; i++) {
        number_text room;
        json_t *name = sfit_json_text(class_name(found, i, &room));
        fputs(i > 0 ? ",\n    " : "\n    ", stdout);
        printed = name && json_dumpf(name, stdout, JSON_ENCODE_ANY) == 0;
        json_decref(name);
        printf(isnan(values[i]) ? ": null" : ": %.15g", values[i]);
    }
    return printed && fputs("\n  }", stdout) >= 0;
}

static bool print_by_class(const findings *found, const char *key, const double *values,
                           bool as_json) {
    if (as_json) {
        return print_json_by_class(found, key, values);
    }
    if (found->named > CLASSES_IN_TEXT) {
        return printf("%s: --json lists all %zu classes\n", key, found->named) >= 0;
    }
    printf("%s:\n", key);
    for (size_t i = 0; i < found->named; i++) {
        number_text room;
        printf("  %s: ", sfit_text_safe(class_name(found, i, &room)).text);
        printf(isnan(values[i]) ? "none in the data\n" : "%.6g\n", values[i]);
    }
    return true;
}

sfit_status sfit_evaluation_print(const sfit_session *session, const sfit_forward_pass *pass,
                                  bool as_json, sfit_error *error) {
    const findings found = findings_of(session, pass);
    SFIT_TOOL_TRY(sfit_results_print_opening(describe(&found, &pass->scores), as_json, error));
    bool printed = found.classes == 0 ||
                   print_by_class(&found, "class_accuracy", pass->figures.class_accuracy, as_json);
    if (printed && session->data.has_masks) {
        printed = print_by_class(&found, "class_iou", pass->figures.class_iou, as_json);
    }
    fputs(as_json ? "\n}\n" : "", stdout);
    return printed ? SFIT_OK : SFIT_TOOL_FAIL(error, SFIT_IO, "cannot print the results");
}

/* ---- The confusion matrix ------------------------------------------------------------------ */

static uint64_t count_at(const findings *found, size_t label, size_t predicted) {
    return found->figures->confusion[label * found->classes + predicted];
}

/* An output without a class is left out, unless it was ever the answer. */
static bool is_shown(const findings *found, size_t index) {
    return index < found->named || !isnan(found->figures->class_iou[index]);
}

static void write_matrix(const findings *found, FILE *stream) {
    number_text room;
    fputs("class", stream);
    for (size_t column = 0; column < found->classes; column++) {
        if (is_shown(found, column)) {
            fputc(',', stream);
            sfit_csv_write_class(stream, class_name(found, column, &room));
        }
    }
    for (size_t row = 0; row < found->classes; row++) {
        if (!is_shown(found, row)) {
            continue;
        }
        fputc('\n', stream);
        sfit_csv_write_class(stream, class_name(found, row, &room));
        for (size_t column = 0; column < found->classes; column++) {
            if (is_shown(found, column)) {
                fprintf(stream, ",%" PRIu64, count_at(found, row, column));
            }
        }
    }
    fputc('\n', stream);
}

sfit_status sfit_evaluation_write_confusion(const sfit_session *session,
                                            const sfit_forward_pass *pass, const char *path,
                                            sfit_error *error) {
    const findings found = findings_of(session, pass);
    sfit_whole_file file = {0};
    sfit_status status = sfit_whole_file_begin(&file, path, error);
    if (status == SFIT_OK) {
        write_matrix(&found, file.stream);
        status = sfit_whole_file_commit(&file, error);
    }
    sfit_whole_file_end(&file);
    return status;
}

/* ---- For the run's page -------------------------------------------------------------------- */

typedef struct candidate {
    size_t index;
    uint64_t samples, mistakes; /* those of either direction */
} candidate;

static candidate candidate_at(const findings *found, size_t index) {
    candidate one = {.index = index};
    for (size_t other = 0; other < found->classes; other++) {
        one.samples += count_at(found, index, other);
        one.mistakes +=
            other == index ? 0 : count_at(found, index, other) + count_at(found, other, index);
    }
    return one;
}

/* Keeps the classes that have the most mistakes, in their own order. Returns how many. */
static size_t choose_for_page(const findings *found, candidate chosen[CLASSES_ON_PAGE + 1]) {
    size_t count = 0;
    for (size_t index = 0; index < found->classes; index++) {
        if (is_shown(found, index)) {
            chosen[count++] = candidate_at(found, index);
        }
        if (count > CLASSES_ON_PAGE) {
            size_t least = 0;
            for (size_t i = 1; i < count; i++) {
                least = chosen[i].mistakes <= chosen[least].mistakes ? i : least;
            }
            memmove(chosen + least, chosen + least + 1, (--count - least) * sizeof *chosen);
        }
    }
    return count;
}

static json_t *describe_confusion(const findings *found) {
    if (found->classes == 0 || !found->figures->confusion) {
        return json_object();
    }
    candidate chosen[CLASSES_ON_PAGE + 1];
    const size_t count = choose_for_page(found, chosen);
    json_t *rows = json_array();
    for (const candidate *row = chosen; row < chosen + count; row++) {
        json_t *counts = json_array();
        for (const candidate *column = chosen; column < chosen + count; column++) {
            const json_int_t cell = (json_int_t)count_at(found, row->index, column->index);
            counts = sfit_json_append(counts, json_integer(cell));
        }
        number_text room;
        json_t *name = sfit_json_text(class_name(found, row->index, &room));
        rows = sfit_json_append(rows, json_pack("{so sI so}", "class", name, "total",
                                                (json_int_t)row->samples, "counts", counts));
    }
    return json_pack("{so}", "confusion", rows);
}

void sfit_evaluation_keep(const sfit_session *session, const sfit_forward_pass *pass) {
    static const char *const parts[] = {
        [SFIT_PART_ALL] = "all", [SFIT_PART_TRAIN] = "train", [SFIT_PART_VALIDATION] = "val"};
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", session->weights_path);
    sfit_run_folder folder = {.path = dirname(path)};
    sfit_error error;
    if (sfit_run_folder_name(&folder, &error) != SFIT_OK ||
        !sfit_run_folder_has_weights(&folder, session->weights_path)) {
        return;
    }
    const findings found = findings_of(session, pass);
    const char *slash = strrchr(session->weights_path, '/');
    json_t *record = json_pack("{so so ss sI sI}", "weights",
                               sfit_json_text(slash ? slash + 1 : session->weights_path), "data",
                               sfit_json_text(session->data_path), "split", parts[pass->part],
                               "timesteps", (json_int_t)session->job.timesteps, "classes",
                               (json_int_t)(found.classes ? found.named : 0));
    record = sfit_json_merge(record, describe(&found, &pass->scores));
    record = sfit_json_merge(record, describe_confusion(&found));
    if (sfit_run_folder_write(folder.evaluation, record, &error) != SFIT_OK) {
        sfit_process_note("note: the run's page will not show these figures: %s", error.message);
    }
    json_decref(record);
}
