#include "whole_file.h"

#include "common/process.h"
#include "locked_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

sfit_status sfit_fail_to_write(const char *path, sfit_status status, sfit_error *error) {
    return SFIT_TOOL_FAIL(error, status, "cannot write %s: %s", path, strerror(errno));
}

sfit_status sfit_whole_file_begin(sfit_whole_file *file, const char *path, sfit_error *error) {
    char *partial_path = NULL;
    if (asprintf(&partial_path, "%s.partial", path) < 0) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    const int descriptor = sfit_locked_file_open(partial_path);
    const bool is_empty = descriptor >= 0 && ftruncate(descriptor, 0) == 0;
    *file = (sfit_whole_file){is_empty ? fdopen(descriptor, "w") : NULL, path, partial_path, false};
    if (file->stream) {
        return SFIT_OK;
    }
    const sfit_status status =
        errno == EWOULDBLOCK ? SFIT_TOOL_FAIL(error, SFIT_INVALID,
                                              "cannot write %s: another run is writing it", path)
                             : sfit_fail_to_write(path, SFIT_INVALID, error);
    if (descriptor >= 0) {
        (void)close(descriptor);
    }
    return status;
}

sfit_status sfit_whole_file_commit(sfit_whole_file *file, sfit_error *error) {
    if (fflush(file->stream) != 0 || ferror(file->stream) || fsync(fileno(file->stream)) != 0 ||
        rename(file->partial_path, file->path) != 0) {
        return sfit_fail_to_write(file->path, SFIT_IO, error);
    }
    file->is_committed = true;
    return SFIT_OK;
}

void sfit_whole_file_end(sfit_whole_file *file) {
    if (file->stream && !file->is_committed) {
        (void)unlink(file->partial_path);
    }
    if (file->stream) {
        (void)fclose(file->stream);
    }
    free(file->partial_path);
    *file = (sfit_whole_file){0};
}
