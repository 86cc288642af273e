#include "data/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <zlib.h>

#include "base/error.h"

static sfit_status concatenate(const char *start, const char *middle, const char *end,
                               sfit_path *path, sfit_error *error) {
    const int length = snprintf(path->text, sizeof path->text, "%s%s%s", start, middle, end);
    if (length < 0 || (size_t)length >= sizeof path->text) {
        return SFIT_FAIL(error, SFIT_IO, "a path is too long: %s%s%s", start, middle, end);
    }
    return SFIT_OK;
}

sfit_status sfit_path_join(const char *folder, const char *name, sfit_path *path,
                           sfit_error *error) {
    const bool needs_slash = folder && !sfit_path_ends_with(folder, "/");
    return concatenate(folder ? folder : "", needs_slash ? "/" : "", name, path, error);
}

sfit_status sfit_path_check(const char *path, bool *is_folder, sfit_error *error) {
    struct stat about;
    if (stat(path, &about) != 0 || faccessat(AT_FDCWD, path, R_OK, AT_EACCESS) != 0) {
        const bool mistake = errno == ENOENT || errno == ENOTDIR || errno == EACCES ||
                             errno == ELOOP || errno == ENAMETOOLONG;
        const sfit_status status = sfit_fail_errno("open", path, error);
        return mistake ? SFIT_INVALID : status;
    }
    *is_folder = S_ISDIR(about.st_mode);
    if (!*is_folder && !S_ISREG(about.st_mode)) {
        return SFIT_FAIL(error, SFIT_INVALID, "%s is a pipe or a device; give a file", path);
    }
    return SFIT_OK;
}

bool sfit_path_ends_with(const char *path, const char *ending) {
    const size_t length = strlen(path);
    const size_t ending_length = strlen(ending);
    return length >= ending_length && strcasecmp(path + length - ending_length, ending) == 0;
}

bool sfit_has_ending(const char *path, const char *endings) {
    const char *dot = strrchr(path, '.');
    char spaced[16];
    return dot && !strchr(dot, ' ') &&
           (size_t)snprintf(spaced, sizeof spaced, " %s ", dot + 1) < sizeof spaced &&
           strcasestr(endings, spaced);
}

sfit_status sfit_fail_changed(const char *path, sfit_error *error) {
    return SFIT_FAIL(error, SFIT_IO, "%s has changed since it was opened", path);
}

sfit_status sfit_fail_errno(const char *action, const char *path, sfit_error *error) {
    char text[128];
    return SFIT_FAIL(error, SFIT_IO, "cannot %s %s: %s", action, path,
                     strerror_r(errno, text, sizeof text));
}

bool sfit_retry(sfit_status status, int *attempts) {
    static const long pause_ms[] = {50, 200, 800};
    if (status != SFIT_IO || (size_t)*attempts >= sizeof pause_ms / sizeof *pause_ms) {
        return false;
    }
    const struct timespec pause = {.tv_nsec = pause_ms[(*attempts)++] * 1000000};
    nanosleep(&pause, NULL);
    return true;
}

static uint64_t stamp_of(const struct stat *about) {
    const int64_t facts[] = {about->st_size, about->st_mtim.tv_sec, about->st_mtim.tv_nsec};
    uint32_t crc = 0;
    sfit_crc_add(&crc, facts, sizeof facts);
    return (uint64_t)crc + 1;
}

sfit_status sfit_file_open(const char *path, sfit_file *file, sfit_error *error) {
    /* O_NONBLOCK, or opening a pipe would wait for a writer. */
    *file = (sfit_file){.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), .path = path};
    struct stat about;
    sfit_status status = SFIT_OK;
    if (file->descriptor < 0 || fstat(file->descriptor, &about) != 0) {
        status = sfit_fail_errno("open", path, error);
    } else if (!S_ISREG(about.st_mode)) {
        status = SFIT_FAIL(error, SFIT_IO, "cannot read %s: it is not a file", path);
    } else {
        file->size = (uint64_t)about.st_size;
        file->stamp = stamp_of(&about);
        return SFIT_OK;
    }
    sfit_file_close(file);
    return status;
}

sfit_status sfit_file_read(const sfit_file *file, uint64_t offset, void *data, size_t bytes,
                           sfit_error *error) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t count =
            pread(file->descriptor, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0) {
            return SFIT_FAIL(error, SFIT_IO, "cannot read %s: it has become shorter", file->path);
        } else if (errno != EINTR) {
            return sfit_fail_errno("read", file->path, error);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_file_write(sfit_file *file, uint64_t offset, const void *data, size_t bytes,
                            sfit_error *error) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t count = pwrite(file->descriptor, (const char *)data + done, bytes - done,
                                     (off_t)(offset + done));
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0 || errno != EINTR) {
            return sfit_fail_errno("write", file->path, error);
        }
    }
    if (offset + bytes > file->size) {
        file->size = offset + bytes;
    }
    return SFIT_OK;
}

sfit_status sfit_file_check_unchanged(const sfit_file *file, sfit_error *error) {
    struct stat about;
    if (file->stamp == 0) {
        return SFIT_OK;
    }
    if (fstat(file->descriptor, &about) != 0) {
        return sfit_fail_errno("read", file->path, error);
    }
    return stamp_of(&about) == file->stamp ? SFIT_OK : sfit_fail_changed(file->path, error);
}

static int open_nameless(const char *folder) {
    sfit_path path;
    if (sfit_path_join(folder, "spikefit-XXXXXX", &path, NULL) != SFIT_OK) {
        errno = ENAMETOOLONG;
        return -1;
    }
    const int descriptor = mkostemp(path.text, O_CLOEXEC);
    if (descriptor >= 0) {
        unlink(path.text);
    }
    return descriptor;
}

sfit_status sfit_file_scratch(sfit_file *file, sfit_error *error) {
    *file = (sfit_file){.path = "a temporary file (set TMPDIR to a folder with free space)"};
    const char *chosen = getenv("TMPDIR");
    const bool is_chosen = chosen && *chosen;
    /* /var/tmp comes first because /tmp is often memory. */
    file->descriptor = open_nameless(is_chosen ? chosen : "/var/tmp");
    if (file->descriptor < 0 && !is_chosen) {
        file->descriptor = open_nameless("/tmp");
    }
    return file->descriptor < 0 ? sfit_fail_errno("create", file->path, error) : SFIT_OK;
}

void sfit_file_close(sfit_file *file) {
    if (file->descriptor >= 0) {
        close(file->descriptor);
    }
    file->descriptor = -1;
}

void sfit_crc_add(uint32_t *crc, const void *data, size_t bytes) {
    *crc = (uint32_t)crc32_z(*crc, data, bytes);
}

sfit_status sfit_file_crc(const sfit_file *file, uint64_t offset, uint64_t bytes, uint32_t *crc,
                          sfit_error *error) {
    uint8_t block[65536];
    for (uint64_t done = 0; done < bytes; done += sizeof block) {
        const size_t count = bytes - done < sizeof block ? bytes - done : sizeof block;
        SFIT_TRY(sfit_file_read(file, offset + done, block, count, error));
        sfit_crc_add(crc, block, count);
    }
    return SFIT_OK;
}

sfit_status sfit_file_sampled_crc(const sfit_file *file, uint64_t blocks, uint32_t *crc,
                                  sfit_error *error) {
    const uint64_t block_bytes = 4096;
    sfit_crc_add(crc, &file->size, sizeof file->size);
    if (file->size <= blocks * block_bytes) {
        return sfit_file_crc(file, 0, file->size, crc, error);
    }
    for (uint64_t block = 0; block < blocks; block++) {
        SFIT_TRY(sfit_file_crc(file, file->size / blocks * block, block_bytes, crc, error));
    }
    return SFIT_OK;
}

void sfit_file_peek(const char *path, uint8_t *start, size_t bytes) {
    memset(start, 0, bytes);
    sfit_file file;
    if (sfit_file_open(path, &file, NULL) == SFIT_OK) {
        (void)sfit_file_read(&file, 0, start, bytes < file.size ? bytes : file.size, NULL);
        sfit_file_close(&file);
    }
}

/* The partial file has a fixed name, so that what a killed process left is reused and does not
 * pile up. A lock, where the file system has them, keeps two writers apart. */
static bool is_ours_alone(int descriptor, const char *path) {
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return false;
    }
    struct stat opened;
    struct stat named;
    return fstat(descriptor, &opened) == 0 && stat(path, &named) == 0 &&
           opened.st_ino == named.st_ino;
}

sfit_status sfit_replacement_begin(const char *path, sfit_replacement *replacement,
                                   sfit_error *error) {
    sfit_file *file = &replacement->file;
    *file = SFIT_NO_FILE;
    SFIT_TRY(sfit_path_join(NULL, path, &replacement->path, error));
    SFIT_TRY(concatenate(path, "", SFIT_PARTIAL_ENDING, &replacement->partial_path, error));
    struct stat about;
    if (stat(path, &about) == 0 && !S_ISREG(about.st_mode)) {
        return SFIT_FAIL(error, SFIT_INVALID, "cannot write %s: it is not a file", path);
    }
    file->path = replacement->path.text;
    file->descriptor = open(replacement->partial_path.text,
                            O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666);
    if (file->descriptor < 0) {
        return sfit_fail_errno("write", path, error);
    }
    if (!is_ours_alone(file->descriptor, replacement->partial_path.text)) {
        sfit_file_close(file);
        return SFIT_FAIL(error, SFIT_IO, "cannot write %s: another run is writing it", path);
    }
    return ftruncate(file->descriptor, 0) == 0 ? SFIT_OK : sfit_fail_errno("write", path, error);
}

/* Makes a rename last through a power cut. Not every file system can, and the file is whole
 * either way, so a failure is no error. */
static void sync_folder_of(sfit_path path) {
    const int descriptor = open(dirname(path.text), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        fsync(descriptor);
        close(descriptor);
    }
}

sfit_status sfit_replacement_commit(sfit_replacement *replacement, const char *previous,
                                    sfit_error *error) {
    if (fsync(replacement->file.descriptor) != 0 ||
        (previous && rename(replacement->path.text, previous) != 0 &&
         access(replacement->path.text, F_OK) == 0) ||
        rename(replacement->partial_path.text, replacement->path.text) != 0) {
        return sfit_fail_errno("write", replacement->path.text, error);
    }
    sfit_file_close(&replacement->file);
    sync_folder_of(replacement->path);
    return SFIT_OK;
}

void sfit_replacement_end(sfit_replacement *replacement) {
    if (replacement->file.descriptor >= 0) {
        unlink(replacement->partial_path.text);
        sfit_file_close(&replacement->file);
    }
}
