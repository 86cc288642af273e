#include "run_folder.h"

#include "common/models.h"
#include "common/process.h"
#include "locked_file.h"
#include "results.h"
#include "whole_file.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define ABSENT (-1)
/* The ranks of a job that was just killed may take a moment to go. */
#define LOCK_ATTEMPTS_ON_RESUME 30
#define MICROSECONDS_BETWEEN_ATTEMPTS 100000

static bool join(const char *folder, const char *name, char path[PATH_MAX]) {
    const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
    return snprintf(path, PATH_MAX, "%s%s%s", folder, slash, name) < PATH_MAX;
}

sfit_status sfit_run_folder_name(sfit_run_folder *folder, sfit_error *error) {
    const bool named = join(folder->path, SFIT_RUN_WEIGHTS, folder->weights) &&
                       join(folder->path, SFIT_RUN_BEST, folder->best) &&
                       join(folder->path, "metrics.jsonl", folder->metrics) &&
                       join(folder->path, SFIT_RUN_SETTINGS, folder->settings) &&
                       join(folder->path, ".lock", folder->lock) &&
                       join(folder->path, "report.html", folder->page) &&
                       join(folder->path, "evaluation.json", folder->evaluation) &&
                       join(folder->path, "checkpoint.safetensors", folder->checkpoint) &&
                       join(folder->path, "checkpoint.previous.safetensors", folder->previous);
    return named ? SFIT_OK
                 : SFIT_TOOL_FAIL(error, SFIT_INVALID, "the path of the run's folder is too long");
}

bool sfit_run_folder_has_weights(const sfit_run_folder *folder, const char *file) {
    const char *slash = strrchr(file, '/');
    const char *name = slash ? slash + 1 : file;
    return (strcmp(name, SFIT_RUN_WEIGHTS) == 0 || strcmp(name, SFIT_RUN_BEST) == 0) &&
           access(folder->settings, F_OK) == 0 && access(folder->metrics, F_OK) == 0;
}

/* Finds the size of one of the run's files, or ABSENT. */
static sfit_status look_up(const char *path, off_t *size, sfit_error *error) {
    struct stat existing;
    *size = ABSENT;
    if (lstat(path, &existing) != 0) {
        return errno == ENOENT ? SFIT_OK : sfit_fail_to_write(path, SFIT_INVALID, error);
    }
    if (S_ISDIR(existing.st_mode)) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID, "%s is a folder; choose another --out", path);
    }
    *size = existing.st_size;
    return SFIT_OK;
}

static sfit_status check_content(sfit_run_folder *folder, bool resume, sfit_error *error) {
    off_t weights = ABSENT;
    off_t best = ABSENT;
    off_t metrics = ABSENT;
    off_t settings = ABSENT;
    off_t checkpoint = ABSENT;
    off_t previous = ABSENT;
    SFIT_TOOL_TRY(look_up(folder->weights, &weights, error));
    SFIT_TOOL_TRY(look_up(folder->best, &best, error));
    SFIT_TOOL_TRY(look_up(folder->metrics, &metrics, error));
    SFIT_TOOL_TRY(look_up(folder->settings, &settings, error));
    SFIT_TOOL_TRY(look_up(folder->checkpoint, &checkpoint, error));
    SFIT_TOOL_TRY(look_up(folder->previous, &previous, error));
    folder->has_checkpoint = checkpoint != ABSENT || previous != ABSENT;
    if (resume && weights != ABSENT && !folder->has_checkpoint) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "%s holds weights but no checkpoint to resume from; start a run in "
                              "another --out with --weights %s",
                              folder->path, folder->weights);
    }
    /* Empty metrics are those of a run that failed before its first step: nothing to lose. */
    const bool holds_run = folder->has_checkpoint || weights != ABSENT || best != ABSENT ||
                           metrics > 0 || (metrics == ABSENT && settings != ABSENT);
    if (holds_run && !resume && !folder->overwrite) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "%s already holds a run; choose another --out, or add --resume to go "
                              "on with it or --overwrite to replace it",
                              folder->path);
    }
    return SFIT_OK;
}

/* On NFS and Lustre only a regular file's lock is seen by other machines. Release 0.1.0 locks the
 * folder itself, so that is locked too. Only a lock that another holds is a refusal: some file
 * systems have none, and a folder that cannot be written is refused later. */
static bool is_taken(sfit_run_folder *folder) {
    if (flock(dirfd(folder->opened), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return true;
    }
    folder->lock_descriptor = sfit_locked_file_open(folder->lock);
    folder->has_lock = folder->lock_descriptor >= 0;
    return !folder->has_lock && errno == EWOULDBLOCK;
}

static sfit_status take_lock(sfit_run_folder *folder, sfit_error *error) {
    int attempts = folder->resume ? LOCK_ATTEMPTS_ON_RESUME : 1;
    while (is_taken(folder)) {
        if (--attempts == 0) {
            return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                                  "another run is writing to %s now; choose another --out",
                                  folder->path);
        }
        (void)usleep(MICROSECONDS_BETWEEN_ATTEMPTS);
    }
    return SFIT_OK;
}

sfit_status sfit_run_folder_check(sfit_run_folder *folder, sfit_error *error) {
    folder->opened = opendir(folder->path);
    SFIT_TOOL_TRY(folder->opened ? take_lock(folder, error) : SFIT_OK);
    return check_content(folder, folder->resume, error);
}

/* Makes every folder above the file. */
static sfit_status make_folders(const char *file, sfit_error *error) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", file);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct stat existing;
        if (stat(path, &existing) != 0 && mkdir(path, 0777) != 0 && errno != EEXIST) {
            return SFIT_TOOL_FAIL(error, SFIT_INVALID, "cannot make the folder %s: %s", path,
                                  strerror(errno));
        }
        *slash = '/';
    }
    return SFIT_OK;
}

sfit_status sfit_run_folder_write(const char *path, const json_t *content, sfit_error *error) {
    if (!content) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    sfit_whole_file file = {0};
    sfit_status status = sfit_whole_file_begin(&file, path, error);
    if (status == SFIT_OK) {
        const bool written = json_dumpf(content, file.stream, SFIT_JSON_STYLE) == 0 &&
                             fputc('\n', file.stream) != EOF;
        status = written ? sfit_whole_file_commit(&file, error)
                         : sfit_fail_to_write(path, SFIT_IO, error);
    }
    sfit_whole_file_end(&file);
    return status;
}

static sfit_status create(sfit_run_folder *folder, sfit_error *error) {
    SFIT_TOOL_TRY(make_folders(folder->settings, error));
    folder->opened = opendir(folder->path);
    if (!folder->opened) {
        return sfit_fail_to_write(folder->path, SFIT_INVALID, error);
    }
    SFIT_TOOL_TRY(take_lock(folder, error));
    return check_content(folder, false, error); /* a run may have come and gone since the check */
}

static sfit_status remove_file(const char *path, sfit_error *error) {
    return unlink(path) == 0 || errno == ENOENT ? SFIT_OK
                                                : sfit_fail_to_write(path, SFIT_INVALID, error);
}

/* What killed runs were writing. Release 0.1.0 left a file for each, with its process in the name.
 */
static void sweep(const sfit_run_folder *folder) {
    static const char *const patterns[] = {SFIT_RUN_SETTINGS ".[0-9]*.partial",
                                           SFIT_RUN_WEIGHTS ".partial", SFIT_RUN_BEST ".partial",
                                           "checkpoint.safetensors.partial"};
    for (const struct dirent *entry = NULL; (entry = readdir(folder->opened)) != NULL;) {
        for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++) {
            if (fnmatch(patterns[i], entry->d_name, 0) == 0) {
                (void)unlinkat(dirfd(folder->opened), entry->d_name, 0);
            }
        }
    }
}

sfit_status sfit_run_folder_open(sfit_run_folder *folder, const json_t *settings,
                                 sfit_error *error) {
    SFIT_TOOL_TRY(folder->opened ? SFIT_OK : create(folder, error));
    sweep(folder);
    if (folder->overwrite) { /* or the old run could be resumed with the new one's metrics */
        SFIT_TOOL_TRY(remove_file(folder->previous, error));
        SFIT_TOOL_TRY(remove_file(folder->checkpoint, error));
        SFIT_TOOL_TRY(remove_file(folder->page, error));
        SFIT_TOOL_TRY(remove_file(folder->evaluation, error));
    }
    return sfit_run_folder_write(folder->settings, settings, error);
}

sfit_status sfit_run_folder_drop_best(const sfit_run_folder *folder, sfit_error *error) {
    return remove_file(folder->best, error) == SFIT_OK ? SFIT_OK : SFIT_IO;
}

void sfit_run_folder_close(sfit_run_folder *folder) {
    if (folder->has_lock) {
        (void)unlink(folder->lock);
        (void)close(folder->lock_descriptor);
        folder->has_lock = false;
    }
    if (folder->opened) {
        (void)closedir(folder->opened);
        folder->opened = NULL;
    }
}
