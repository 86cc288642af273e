#include "base/suggestion.h"
#include "commands.h"
#include "common/flags.h"
#include "common/process.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    int (*run)(int argc, char *const *argv);
    const char *summary;
} commands[] = {
    {"train", sfit_command_train, "train a model inside a memory budget"},
    {"eval", sfit_command_eval, "measure the accuracy, operations and energy of trained weights"},
    {"predict", sfit_command_predict, "write the classes or outputs for new data"},
    {"report", sfit_command_report, "draw a run's curves and firing rates as one page"},
    {"check-data", sfit_command_check_data, "read a data set once and list what is unreadable"},
    {"doctor", sfit_command_doctor, "show the devices and try a tiny step on each"},
};
#define COMMANDS (sizeof commands / sizeof *commands)

static void print_usage(FILE *stream) {
    fputs("Usage: spikefit COMMAND [MODEL] [flags]\n\n"
          "Trains spiking networks inside a memory budget, with exact gradients.\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < COMMANDS; i++) {
        fprintf(stream, "  %-12s%s\n", commands[i].name, commands[i].summary);
    }
    fputs("\nMODEL is a JSON file, the name of an installed model, or the folder of a run:\n\n"
          "  spikefit train vgg16 --data pets --out run --budget 5GiB\n"
          "  spikefit eval run --data pets\n\n"
          "'spikefit COMMAND --help' lists a command's flags. 'memplan MODEL' shows what a\n"
          "step needs, without data or a device.\n\n"
          "Exit status: 0 done, 1 failed while running, 2 bad arguments or input,\n"
          "3 does not fit the budget, 75 stopped early and saved.\n",
          stream);
}

static int run_command(const char *name, int argc, char *const *argv) {
    sfit_suggestion nearest = {.wanted = name};
    for (size_t i = 0; i < COMMANDS; i++) {
        if (strcmp(name, commands[i].name) == 0) {
            return commands[i].run(argc, argv);
        }
        sfit_suggestion_offer(&nearest, commands[i].name);
    }
    if (nearest.best) {
        sfit_process_note("unknown command '%s'; did you mean '%s'?", name, nearest.best);
    } else {
        sfit_process_note("unknown command '%s'; 'spikefit --help' lists the commands", name);
    }
    return SFIT_EXIT_BAD_INPUT;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return SFIT_EXIT_BAD_INPUT;
    }
    const char *word = argv[1];
    if (strcmp(word, "help") == 0 && argc > 2) {
        char *const help[] = {argv[2], "--help", NULL};
        return run_command(argv[2], 2, help);
    }
    if (strcmp(word, "help") == 0 || strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
        print_usage(stdout);
    } else if (strcmp(word, "--version") == 0) {
        sfit_flags_print_version();
    } else {
        return run_command(word, argc - 1, argv + 1);
    }
    const sfit_error no_error = {""};
    return sfit_process_finish(SFIT_OK, &no_error);
}
