#include "common/models.h"

#include "common/process.h"

#include <dirent.h>
#include <fnmatch.h>
#include <jansson.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUFFIX ".json"

typedef struct path_text {
    char text[PATH_MAX];
} path_text;

/* The library's warnings, but for those that the programs report in words of their own. */
static void print_log(void *context, sfit_log_level level, const char *line) {
    static const char *const reported[] = {"skipped ", "a gradient overflowed", "nothing fits"};
    bool is_news = level == SFIT_LOG_WARNING;
    for (size_t i = 0; i < sizeof reported / sizeof *reported; i++) {
        is_news &= strncmp(line, reported[i], strlen(reported[i])) != 0;
    }
    if (is_news) {
        sfit_models_print_remark(context, level, line);
    }
}

sfit_model_options sfit_models_options(const char *const *overrides) {
    static const sfit_hooks hooks = {.struct_size = sizeof hooks, .log = print_log};
    return (sfit_model_options){sizeof(sfit_model_options), overrides, &hooks};
}

static bool is_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode);
}

static bool join(path_text *path, const char *folder, const char *name, const char *suffix) {
    const int length = snprintf(path->text, sizeof path->text, "%s/%s%s", folder, name, suffix);
    return length > 0 && (size_t)length < sizeof path->text;
}

/* Looks from the program's own folder: under a prefix first, then in a build tree. */
static bool find_folder(path_text *folder) {
    static const char *const places[] = {SFIT_INSTALLED_MODELS, "../models"};
    path_text program = {""};
    if (readlink("/proc/self/exe", program.text, sizeof program.text - 1) <= 0) {
        return false;
    }
    *strrchr(program.text, '/') = '\0';
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        if (join(folder, places[i][0] == '/' ? "" : program.text, places[i], "") &&
            access(folder->text, R_OK) == 0) {
            return true;
        }
    }
    return false;
}

static int is_model_file(const struct dirent *entry) {
    return fnmatch("*" SUFFIX, entry->d_name, FNM_PERIOD) == 0;
}

/* Without the suffix, so that a name comes before those that extend it. */
static int by_name(const struct dirent **a, const struct dirent **b) {
    const size_t lengths[] = {strlen((*a)->d_name), strlen((*b)->d_name)};
    const size_t shared = (lengths[0] < lengths[1] ? lengths[0] : lengths[1]) - strlen(SUFFIX);
    const int order = strncmp((*a)->d_name, (*b)->d_name, shared);
    return order ? order : (int)lengths[0] - (int)lengths[1];
}

static void append_names(const char *folder, sfit_error *error) {
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_model_file, by_name);
    for (int i = 0; i < count; i++) {
        const char *file = entries[i]->d_name;
        sfit_tool_error(error, "%s%s %.*s", error->message, i == 0 ? "; installed are" : ",",
                        (int)(strlen(file) - strlen(SUFFIX)), file);
        free(entries[i]);
    }
    free(entries);
}

static bool find_installed(const char *name, path_text *path) {
    path_text folder;
    return strchr(name, '/') == NULL && find_folder(&folder) &&
           join(path, folder.text, name, SUFFIX) && is_file(path->text);
}

/* ---- Runs ---------------------------------------------------------------------------------- */

/* By its first bytes: a safetensors header's length, a zip archive's mark or a pickle's. A pipe is
 * not looked into, since that would take them away. */
static bool is_weights_file(const char *path) {
    struct stat status;
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "rbe") : NULL;
    if (file == NULL) {
        return false;
    }
    unsigned char start[9];
    const bool is_read = fread(start, sizeof start, 1, file) == 1;
    fclose(file);
    return is_read && (memcmp(start + 4, "\0\0\0\0{", 5) == 0 || memcmp(start, "PK\3\4", 4) == 0 ||
                       start[0] == 0x80);
}

/* For a run that has not saved yet, and for one of release 0.1.0, whose weights have no model. */
static sfit_status read_settings(const char *folder, const char *const *overrides,
                                 sfit_model **model, sfit_error *error) {
    path_text path;
    json_t *settings =
        join(&path, folder, SFIT_RUN_SETTINGS, "") ? json_load_file(path.text, 0, NULL) : NULL;
    json_t *source = json_object_get(settings, "model_file");
    char *text = json_object_set(source, "timesteps", json_object_get(settings, "timesteps")) == 0
                     ? json_dumps(source, 0)
                     : NULL;
    json_decref(settings);
    const sfit_model_options options = sfit_models_options(overrides);
    const sfit_status status =
        text != NULL ? sfit_model_parse(text, strlen(text), &options, model, error) : SFIT_OK;
    free(text);
    return status == SFIT_OK
               ? SFIT_OK
               : SFIT_TOOL_FAIL(error, status, "the model in %s: %s", path.text, error->message);
}

sfit_status sfit_models_of_run(const char *path, const char *const *overrides, sfit_model **model,
                               sfit_error *error) {
    *model = NULL;
    path_text weights;
    if (is_file(path)) {
        snprintf(weights.text, sizeof weights.text, "%s", path);
    } else if (!join(&weights, path, SFIT_RUN_WEIGHTS, "")) {
        return SFIT_OK;
    }
    const sfit_model_options options = sfit_models_options(overrides);
    SFIT_TOOL_TRY(is_file(weights.text)
                      ? sfit_model_of_weights(weights.text, &options, model, error)
                      : SFIT_OK);
    const char *slash = strrchr(weights.text, '/');
    const char *name = slash != NULL ? slash + 1 : weights.text;
    const bool is_of_a_run =
        strcmp(name, SFIT_RUN_WEIGHTS) == 0 || strcmp(name, SFIT_RUN_BEST) == 0;
    return *model == NULL && is_of_a_run
               ? read_settings(dirname(weights.text), overrides, model, error)
               : SFIT_OK;
}

/* ---- The operand --------------------------------------------------------------------------- */

sfit_model_source sfit_models_source(const char *operand) {
    path_text path;
    if (is_file(operand)) {
        return is_weights_file(operand) ? SFIT_MODEL_RUN : SFIT_MODEL_FILE;
    }
    if (find_installed(operand, &path)) {
        return SFIT_MODEL_INSTALLED;
    }
    if (access(operand, F_OK) == 0) {
        return SFIT_MODEL_RUN;
    }
    return strchr(operand, '/') != NULL ? SFIT_MODEL_FILE : SFIT_MODEL_NOWHERE;
}

static sfit_status fail_unknown(const char *operand, sfit_error *error) {
    if (is_file(operand)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "%s holds weights but not their model; give a model file as MODEL, "
                              "and these as --weights",
                              operand);
    }
    path_text folder;
    sfit_tool_error(error, "'%s' is neither a model file nor an installed model%s", operand,
                    access(operand, F_OK) == 0 ? ", but a folder that holds no run" : "");
    if (find_folder(&folder)) {
        append_names(folder.text, error);
    }
    return SFIT_INVALID;
}

sfit_status sfit_models_open(const char *operand, const char *const *overrides, sfit_model **model,
                             sfit_error *error) {
    const sfit_model_options options = sfit_models_options(overrides);
    const sfit_model_source source = sfit_models_source(operand);
    path_text path;
    *model = NULL;
    if (source == SFIT_MODEL_FILE) {
        return sfit_model_load(operand, &options, model, error);
    }
    if (source == SFIT_MODEL_INSTALLED && find_installed(operand, &path)) {
        return sfit_model_load(path.text, &options, model, error);
    }
    SFIT_TOOL_TRY(source == SFIT_MODEL_RUN ? sfit_models_of_run(operand, overrides, model, error)
                                           : SFIT_OK);
    return *model != NULL ? SFIT_OK : fail_unknown(operand, error);
}

void sfit_models_print_remark(void *subject, sfit_log_level level, const char *line) {
    sfit_process_note("%s%s%s%s", level == SFIT_LOG_WARNING ? "warning: " : "",
                      subject != NULL ? (const char *)subject : "", subject != NULL ? ": " : "",
                      line);
}
