#include "base/hooks.h"

#include "base/checked.h"
#include "base/error.h"
#include "base/versioned.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* jemalloc's calloc clears used pages by giving them back, and each is then faulted in again. For
 * the planner's many short-lived arrays, clearing them here is several times cheaper. */
#define LEAST_CALLOC_BYTES (1U << 20U)

/* Stands in front of every block. */
typedef struct header {
    _Alignas(max_align_t) size_t bytes;                         /* with the header */
    void (*release)(void *context, void *memory, size_t bytes); /* NULL for the C library's */
    void *context;
} header;

sfit_status sfit_hooks_read(const sfit_hooks *theirs, sfit_hooks *ours, sfit_error *error) {
    sfit_versioned_read(ours, sizeof *ours, theirs);
    if (!ours->allocate != !ours->release) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "the hooks `allocate` and `release` go together; give both or neither");
    }
    return SFIT_OK;
}

static uint64_t block_bytes(size_t count, size_t size) {
    return sfit_add(sfit_mul(count, size), sizeof(header));
}

void *sfit_allocate(const sfit_hooks *hooks, size_t count, size_t size) {
    const uint64_t bytes = block_bytes(count, size);
    if (bytes > PTRDIFF_MAX) {
        return NULL;
    }
    const bool theirs = hooks && hooks->allocate;
    const bool cleared = !theirs && bytes >= LEAST_CALLOC_BYTES;
    header *block = theirs    ? hooks->allocate(hooks->context, bytes)
                    : cleared ? calloc(1, bytes)
                              : malloc(bytes);
    if (!block) {
        return NULL;
    }
    if (!cleared) {
        memset(block + 1, 0, bytes - sizeof *block);
    }
    *block = (header){bytes, theirs ? hooks->release : NULL, theirs ? hooks->context : NULL};
    return block + 1;
}

void *sfit_resize(const sfit_hooks *hooks, void *memory, size_t count, size_t size) {
    const uint64_t bytes = block_bytes(count, size);
    if (!memory || bytes > PTRDIFF_MAX) {
        return sfit_allocate(hooks, count, size);
    }
    header *block = (header *)memory - 1;
    if (!block->release) {
        block = realloc(block, bytes);
        if (block) {
            block->bytes = bytes;
        }
        return block ? block + 1 : NULL;
    }
    void *moved = sfit_allocate(hooks, count, size);
    if (moved) {
        memcpy(moved, memory, (bytes < block->bytes ? bytes : block->bytes) - sizeof *block);
        sfit_release(memory);
    }
    return moved;
}

char *sfit_text(const sfit_hooks *hooks, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : sfit_allocate(hooks, (size_t)length + 1, 1);
    if (text) {
        va_start(arguments, format);
        (void)vsnprintf(text, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
    return text;
}

void sfit_release(const void *memory) {
    if (!memory) {
        return;
    }
    header *block = (header *)memory - 1;
    if (block->release) {
        block->release(block->context, block, block->bytes);
    } else {
        free(block);
    }
}

void sfit_log(const sfit_hooks *hooks, sfit_log_level level, const char *format, ...) {
    if (!hooks || !hooks->log) {
        return;
    }
    sfit_error line;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line.message, sizeof line.message, format, arguments);
    va_end(arguments);
    hooks->log(hooks->context, level, line.message);
}
