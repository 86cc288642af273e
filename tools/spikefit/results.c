#include "results.h"

#include "common/process.h"
#include "common/text.h"

#include <stdlib.h>
#include <string.h>

json_t *sfit_json_scores(const sfit_scores *scores, const char *prefix) {
    if (scores->samples == 0) {
        return json_object();
    }
    json_t *all = json_pack("{s+f}", prefix, "loss", sfit_scores_loss(scores));
    if (scores->has_accuracy) {
        all = sfit_json_merge(all,
                              json_pack("{s+f}", prefix, "accuracy", sfit_scores_accuracy(scores)));
    }
    return scores->has_iou
               ? sfit_json_merge(all, json_pack("{s+f}", prefix, "mean_iou", scores->mean_iou))
               : all;
}

static bool is_size(const char *key) {
    const char *ending = strrchr(key, '_');
    return ending && strcmp(ending, "_bytes") == 0;
}

/* A list of objects gets a line for each, with its values in a row. */
static void print_value(json_t *value, int indent) {
    const char *key = NULL;
    json_t *member = NULL;
    if (json_is_string(value)) {
        printf(" %s", sfit_text_safe(json_string_value(value)).text);
    } else if (json_is_integer(value)) {
        printf(" %" JSON_INTEGER_FORMAT, json_integer_value(value));
    } else if (json_is_real(value)) {
        printf(" %.6g", json_real_value(value));
    } else if (json_is_boolean(value)) {
        fputs(json_is_true(value) ? " yes" : " no", stdout);
    } else if (json_is_object(value)) {
        printf("\n%*s", indent + 1, "");
        json_object_foreach(value, key, member) {
            print_value(member, indent);
            fputs(json_object_iter_next(value, json_object_key_to_iter(key)) ? ":" : "", stdout);
        }
    } else if (json_array_size(value) == 0) {
        fputs(" none", stdout);
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        member = json_array_get(value, i);
        fputs(i > 0 && !json_is_object(member) ? "," : "", stdout);
        print_value(member, indent);
    }
}

static void print_members(json_t *object, int indent) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(object, key, value) {
        printf("%*s%s:", indent, "", sfit_text_safe(key).text);
        if (json_is_object(value)) {
            putchar('\n');
            print_members(value, indent + 2);
            continue;
        }
        print_value(value, indent);
        if (is_size(key) && json_is_integer(value)) {
            printf(" (%s)", sfit_size_format((uint64_t)json_integer_value(value)).text);
        }
        putchar('\n');
    }
}

sfit_status sfit_results_print(json_t *results, bool as_json, sfit_error *error) {
    if (!results) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    bool printed = true;
    if (as_json) {
        printed = json_dumpf(results, stdout, SFIT_JSON_STYLE) == 0;
        putchar('\n');
    } else {
        print_members(results, 0);
    }
    json_decref(results);
    return printed ? SFIT_OK : SFIT_TOOL_FAIL(error, SFIT_IO, "cannot print the results");
}

sfit_status sfit_results_print_opening(json_t *results, bool as_json, sfit_error *error) {
    if (!as_json) {
        return sfit_results_print(results, false, error);
    }
    char *text = json_dumps(results, SFIT_JSON_STYLE);
    json_decref(results);
    if (!text) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    *strrchr(text, '\n') = '\0';
    fputs(text, stdout);
    free(text);
    return SFIT_OK;
}

sfit_flag_group sfit_results_flags(bool *as_json) {
    static const sfit_flag flags[] = {
        {"--json", NULL, "print the results as JSON", SFIT_FLAG_SWITCH, .offset = 0},
        {0},
    };
    return (sfit_flag_group){"Results", flags, as_json};
}
