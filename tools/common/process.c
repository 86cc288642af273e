#include "common/process.h"

#include "common/text.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void sfit_tool_error(sfit_error *error, const char *format, ...) {
    sfit_error written;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(written.message, sizeof written.message, format, arguments);
    va_end(arguments);
    *error = written;
}

void sfit_process_note(const char *format, ...) {
    sfit_safe_text line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, sfit_text_safe(line.text).text);
}

int sfit_process_exit_status(sfit_status status) {
    switch (status) {
    case SFIT_OK:
        return SFIT_EXIT_DONE;
    case SFIT_INVALID:
    case SFIT_UNSUPPORTED:
        return SFIT_EXIT_BAD_INPUT;
    case SFIT_DOES_NOT_FIT:
        return SFIT_EXIT_DOES_NOT_FIT;
    default:
        return SFIT_EXIT_FAILED;
    }
}

int sfit_process_finish(sfit_status status, const sfit_error *error) {
    const bool written = fflush(stdout) == 0 && !ferror(stdout);
    if (status != SFIT_OK) {
        sfit_process_note("%s", error->message);
    }
    if (!written) {
        sfit_process_note("cannot write to standard output");
        return SFIT_EXIT_FAILED;
    }
    return sfit_process_exit_status(status);
}

/* UCX, which some MPIs load, takes SIGHUP for itself as it is loaded, and so would undo `nohup`.
 * What the program inherited is noted before any library starts, and put back after them all. */
static struct sigaction inherited_hangup;

static void note_hangup(void) {
    (void)sigaction(SIGHUP, NULL, &inherited_hangup);
}

__attribute__((section(".preinit_array"),
               used)) static void (*const NOTE_HANGUP)(void) = note_hangup;

__attribute__((constructor)) static void restore_hangup(void) {
    (void)sigaction(SIGHUP, &inherited_hangup, NULL);
}

bool sfit_process_heeds_hangup(void) {
    return inherited_hangup.sa_handler != SIG_IGN;
}

static uint64_t read_size(const char *key) {
    FILE *status = fopen("/proc/self/status", "re");
    if (status == NULL) {
        return 0;
    }
    uint64_t kibibytes = 0;
    char line[256];
    while (kibibytes == 0 && fgets(line, sizeof line, status) != NULL) {
        if (strncmp(line, key, strlen(key)) == 0) {
            kibibytes = strtoull(line + strlen(key), NULL, 10);
        }
    }
    fclose(status);
    return kibibytes * 1024;
}

/* Not getrusage: its figure outlives exec, so it may be that of whatever started this program. */
uint64_t sfit_process_peak_bytes(void) {
    return read_size("VmHWM:");
}

uint64_t sfit_process_resident_bytes(void) {
    return read_size("VmRSS:");
}
