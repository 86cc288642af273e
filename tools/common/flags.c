#include "common/flags.h"

#include "base/suggestion.h"
#include "common/process.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static int64_t upper_limit(const sfit_flag *flag) {
    return flag->max != 0 ? flag->max : INT64_MAX;
}

static sfit_status refuse_number(const sfit_flag *flag, const char *text, sfit_error *error) {
    const char *what = flag->kind == SFIT_FLAG_INTEGER ? "a whole number" : "a number";
    if (flag->max == 0) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "expected %s of at least %" PRId64 ", not '%s'",
                              what, flag->min, text);
    }
    return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                          "expected %s from %" PRId64 " to %" PRId64 ", not '%s'", what, flag->min,
                          flag->max, text);
}

static sfit_status store_integer(const sfit_flag *flag, const char *text, int64_t *field,
                                 sfit_error *error) {
    char *end = NULL;
    errno = 0;
    const int64_t value = strtoll(text, &end, 10);
    if (errno != 0 || *end != '\0' || value < flag->min || value > upper_limit(flag)) {
        return refuse_number(flag, text, error);
    }
    *field = value;
    return SFIT_OK;
}

static sfit_status store_number(const sfit_flag *flag, const char *text, double *field,
                                sfit_error *error) {
    char *end = NULL;
    const double value = strtod(text, &end);
    if (*end != '\0' || !isfinite(value) || value < (double)flag->min ||
        value > (double)upper_limit(flag)) {
        return refuse_number(flag, text, error);
    }
    *field = value;
    return SFIT_OK;
}

static sfit_status store_choice(const sfit_flag *flag, const char *text, int *field,
                                sfit_error *error) {
    const char *word = flag->value;
    for (int index = 0; *word != '\0'; index++) {
        const size_t length = strcspn(word, "|");
        if (strlen(text) == length && strncasecmp(text, word, length) == 0) {
            *field = index;
            return SFIT_OK;
        }
        word += length + (word[length] == '|');
    }
    return SFIT_TOOL_FAIL(error, SFIT_INVALID, "expected one of %s, not '%s'", flag->value, text);
}

static sfit_status store_item(const char *text, sfit_flag_list *list, sfit_error *error) {
    if (list->count == SFIT_FLAG_LIST_CAPACITY) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "given more than %d times",
                              SFIT_FLAG_LIST_CAPACITY);
    }
    list->items[list->count++] = text;
    list->items[list->count] = NULL;
    return SFIT_OK;
}

/* `text` is NULL if no value was given. */
static sfit_status store(const sfit_flag *flag, const char *text, void *field, sfit_error *error) {
    if (flag->kind == SFIT_FLAG_SWITCH) {
        *(bool *)field = true;
        return text == NULL ? SFIT_OK : SFIT_TOOL_FAIL(error, SFIT_INVALID, "takes no value");
    }
    if (text == NULL || *text == '\0') {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "needs a value, as in %s %s", flag->name,
                              flag->value);
    }
    switch (flag->kind) {
    case SFIT_FLAG_INTEGER:
        return store_integer(flag, text, field, error);
    case SFIT_FLAG_NUMBER:
        return store_number(flag, text, field, error);
    case SFIT_FLAG_CHOICE:
        return store_choice(flag, text, field, error);
    case SFIT_FLAG_LIST:
        return store_item(text, field, error);
    case SFIT_FLAG_CUSTOM:
        return flag->parse(text, field, error);
    default:
        *(const char **)field = text;
        return SFIT_OK;
    }
}

/* Walks over every flag of a command. */
typedef struct flag_cursor {
    size_t group;
    const sfit_flag *flag;
    void *field;
} flag_cursor;

static bool next_flag(const sfit_command *command, flag_cursor *at) {
    for (; at->group < SFIT_COMMAND_GROUPS; at->group++, at->flag = NULL) {
        const sfit_flag_group *group = &command->groups[at->group];
        at->flag = at->flag != NULL ? at->flag + 1 : group->flags;
        if (at->flag != NULL && at->flag->name != NULL) {
            at->field = (char *)group->values + at->flag->offset;
            return true;
        }
    }
    return false;
}

/* Flags that training scripts have, for what is the model file's to say here. */
static const char *model_key_of(const char *flag) {
    static const char *const keys[][2] = {
        {"--lr", "optimizer.lr"},
        {"--learning-rate", "optimizer.lr"},
        {"--optimizer", "optimizer.type"},
        {"--momentum", "optimizer.momentum"},
        {"--weight-decay", "optimizer.weight_decay"},
        {"--schedule", "schedule.type"},
        {"--warmup", "schedule.warmup"},
        {"--label-smoothing", "loss.label_smoothing"},
    };
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        if (strcmp(flag, keys[i][0]) == 0) {
            return keys[i][1];
        }
    }
    return NULL;
}

static sfit_status find_flag(const sfit_command *command, const char *name, flag_cursor *at,
                             sfit_error *error) {
    sfit_suggestion nearest = {.wanted = name};
    sfit_suggestion_offer(&nearest, "--help");
    sfit_suggestion_offer(&nearest, "--version");
    bool takes_overrides = false;
    while (next_flag(command, at)) {
        takes_overrides |= strcmp(at->flag->name, "--set") == 0;
        if (strcmp(at->flag->name, name) == 0) {
            return SFIT_OK;
        }
        sfit_suggestion_offer(&nearest, at->flag->name);
    }
    if (takes_overrides && model_key_of(name) != NULL) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "unknown flag '%s'; use --set %s=VALUE", name,
                              model_key_of(name));
    }
    if (nearest.best != NULL) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "unknown flag '%s'; did you mean %s?", name,
                              nearest.best);
    }
    return SFIT_TOOL_FAIL(error, SFIT_INVALID, "unknown flag '%s'", name);
}

/* Takes the flag at `**words`, and moves on to the next word if that is its value. */
static sfit_status take_flag(const sfit_command *command, char *const **words, sfit_error *error) {
    const char *word = **words;
    const size_t length = strcspn(word, "=");
    char name[128];
    snprintf(name, sizeof name, "%.*s", (int)length, word);
    for (char *mark = name; (mark = strchr(mark, '_')) != NULL;) {
        *mark = '-'; /* as training scripts spell their flags */
    }
    flag_cursor at = {0};
    SFIT_TOOL_TRY(find_flag(command, name, &at, error));

    const char *text = word[length] == '=' ? word + length + 1 : NULL;
    const char *next = (*words)[1];
    if (text == NULL && at.flag->value != NULL && next != NULL && strncmp(next, "--", 2) != 0) {
        text = *++*words;
    }
    sfit_error cause;
    const sfit_status status = store(at.flag, text, at.field, &cause);
    return status == SFIT_OK ? SFIT_OK
                             : SFIT_TOOL_FAIL(error, status, "%s: %s", name, cause.message);
}

static sfit_status take_operand(const sfit_command *command, const char *word, sfit_error *error) {
    if (command->operand == NULL || *command->operand != NULL) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "unexpected argument '%s'", word);
    }
    if (*word == '\0') {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "an argument is empty");
    }
    *command->operand = word;
    return SFIT_OK;
}

static sfit_status check_required(const sfit_command *command, sfit_error *error) {
    if (command->operand != NULL && *command->operand == NULL) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "missing %s",
                              command->operand_help != NULL
                                  ? command->operand_help
                                  : "MODEL: a model file, or an installed model's name");
    }
    for (flag_cursor at = {0}; next_flag(command, &at);) {
        if (at.flag->required && *(const char **)at.field == NULL) {
            return SFIT_TOOL_FAIL(error, SFIT_INVALID, "missing %s %s", at.flag->name,
                                  at.flag->value);
        }
    }
    return SFIT_OK;
}

static sfit_status take_words(const sfit_command *command, char *const *words, sfit_error *error) {
    bool flags_ended = false;
    for (; *words != NULL; words++) {
        if (flags_ended || **words != '-') {
            SFIT_TOOL_TRY(take_operand(command, *words, error));
        } else if (strcmp(*words, "--") == 0) {
            flags_ended = true;
        } else {
            SFIT_TOOL_TRY(take_flag(command, &words, error));
        }
    }
    return check_required(command, error);
}

int sfit_flags_parse(const sfit_command *command, int argc, char *const *argv) {
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            sfit_flags_print_help(command);
            return sfit_process_finish(SFIT_OK, NULL);
        }
        if (strcmp(argv[i], "--version") == 0) {
            sfit_flags_print_version();
            return sfit_process_finish(SFIT_OK, NULL);
        }
    }
    sfit_error error;
    const sfit_status status = take_words(command, argv + (argc > 0), &error);
    if (status == SFIT_OK) {
        return SFIT_FLAGS_PARSED;
    }
    const int exit_status = sfit_process_finish(status, &error);
    fprintf(stderr, "'%s --help' lists the flags.\n", command->name);
    return exit_status;
}
