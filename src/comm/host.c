/* What ranks say to each other about host memory. */
#include "base/error.h"
#include "comm/comm.h"
#include "comm/world.h"

#include <string.h>

sfit_status sfit_world_merge(sfit_world *world, void *data, size_t bytes, const char *what,
                             sfit_error *error) {
    const sfit_comm_task task = {SFIT_TASK_OR, .to = data, .bytes = bytes};
    return world ? sfit_world_run(world, task, what, error) : SFIT_OK;
}

sfit_status sfit_world_gather(sfit_world *world, const void *mine, size_t bytes, void *all,
                              const char *what, sfit_error *error) {
    if (bytes > 0) {
        memmove((char *)all + (size_t)sfit_world_rank(world) * bytes, mine, bytes);
    }
    const sfit_comm_task task = {SFIT_TASK_GATHER, .to = all, .bytes = bytes};
    return world ? sfit_world_run(world, task, what, error) : SFIT_OK;
}

/* FNV-1a. It has to catch accidents, not forgeries. */
static uint64_t hash(const unsigned char *data, size_t bytes) {
    uint64_t value = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < bytes; i++) {
        value = (value ^ data[i]) * UINT64_C(0x100000001b3);
    }
    return value;
}

static int32_t count_equal(const uint64_t *words, int32_t size, uint64_t word) {
    int32_t count = 0;
    for (int32_t rank = 0; rank < size; rank++) {
        count += words[rank] == word;
    }
    return count;
}

/* The lowest rank of the largest group that agrees. */
static int32_t spokesman(const uint64_t *words, int32_t size) {
    int32_t best = 0, most = 0;
    for (int32_t rank = 0; rank < size && 2 * most < size; rank++) {
        const int32_t count = count_equal(words, size, words[rank]);
        best = count > most ? rank : best;
        most = count > most ? count : most;
    }
    return best;
}

sfit_status sfit_world_agree(sfit_world *world, const void *data, size_t bytes, const char *what,
                             sfit_error *error) {
    if (!world) {
        return SFIT_OK;
    }
    uint64_t *words = sfit_world_words(world);
    const uint64_t mine = hash(data, bytes);
    SFIT_TRY(sfit_world_gather(world, &mine, sizeof mine, words, what, error));
    const int32_t size = sfit_world_size(world);
    const int32_t usual = spokesman(words, size);
    for (int32_t rank = 0; rank < size; rank++) {
        if (words[rank] != words[usual]) {
            return SFIT_FAIL(error, SFIT_RANKS_DIFFER, "rank %d differs from rank %d in %s", rank,
                             usual, what);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_world_settle(sfit_world *world, sfit_status status, const char *what,
                              sfit_error *error) {
    if (!world) {
        return status;
    }
    uint64_t *words = sfit_world_words(world);
    const uint64_t mine = status;
    SFIT_TRY(sfit_world_gather(world, &mine, sizeof mine, words, what, error));
    const int32_t size = sfit_world_size(world);
    const int32_t fine = count_equal(words, size, SFIT_OK);
    if (fine == size) {
        return SFIT_OK;
    }
    int32_t failed = 0;
    while (words[failed] == SFIT_OK) {
        failed++;
    }
    sfit_error cause = {""};
    if (failed == sfit_world_rank(world)) {
        sfit_error_set(&cause, "%s", error ? error->message : what);
        if (fine > 0) {
            sfit_error_prefix(&cause, "rank %d", failed);
        }
    }
    SFIT_TRY(sfit_world_merge(world, &cause, sizeof cause, what, error));
    return SFIT_FAIL(error, (sfit_status)words[failed], "%s", cause.message);
}
