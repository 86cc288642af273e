#include "common/share.h"

#include "base/checked.h"
#include "common/process.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct seat {
    char host[72];
    cpu_set_t cores;
    sfit_share share;
} seat;

/* A launcher may bind each rank to cores of its own, or several to one socket, or none at all. */
static int32_t count_sharers(const seat *own, const seat *all, int32_t size) {
    int32_t count = 0;
    for (int32_t rank = 0; rank < size; rank++) {
        cpu_set_t both;
        CPU_AND(&both, &own->cores, &all[rank].cores);
        count += strcmp(own->host, all[rank].host) == 0 && CPU_COUNT(&both) > 0;
    }
    return count > 0 ? count : 1;
}

bool sfit_share_threads_are_named(void) {
    const char *asked = getenv("OMP_NUM_THREADS");
    return asked != NULL && strtol(asked, NULL, 10) > 0;
}

int32_t sfit_share_threads(const sfit_device_info *cpu, int32_t sharers) {
    if (sfit_share_threads_are_named()) {
        return cpu->threads;
    }
    return cpu->threads > sharers ? cpu->threads / sharers : 1;
}

static sfit_status look_at_gpus(const sfit_settings *settings, const sfit_world_info *world,
                                seat *own, sfit_error *error) {
    if (settings->device == SFIT_CHOOSE_CPU) {
        return SFIT_OK;
    }
    sfit_device_info gpu = SFIT_INIT(sfit_device_info);
    sfit_world_describe_device(settings->world, SFIT_DEVICE_CUDA, &gpu);
    own->share.available_bytes[SFIT_DEVICE_CUDA] = gpu.available_bytes;
    if (gpu.count > 0 && gpu.count < world->local_size) {
        return SFIT_TOOL_FAIL(error, SFIT_INVALID,
                              "%d ranks run on %s, which shows them %d GPU%s; each needs its own: "
                              "start fewer, or under Slurm ask for --gpus-per-node",
                              world->local_size, own->host, gpu.count, gpu.count == 1 ? "" : "s");
    }
    return SFIT_OK;
}

static sfit_status find(sfit_settings *settings, const sfit_world_info *world, seat *all,
                        sfit_error *error) {
    static const char what[] = "sharing out the machines";
    seat own = {0};
    (void)gethostname(own.host, sizeof own.host - 1);
    if (sched_getaffinity(0, sizeof own.cores, &own.cores) != 0) {
        memset(&own.cores, 0xff, sizeof own.cores);
    }
    const sfit_status status = look_at_gpus(settings, world, &own, error);
    SFIT_TOOL_TRY(sfit_world_settle(settings->world, status, what, error));
    SFIT_TOOL_TRY(sfit_world_gather(settings->world, &own, sizeof own, all, what, error));

    sfit_device_info cpu = SFIT_INIT(sfit_device_info);
    sfit_device_describe(SFIT_DEVICE_CPU, &cpu);
    own.share.cores = (uint64_t)sfit_share_threads(&cpu, count_sharers(&own, all, world->size));
    own.share.available_bytes[SFIT_DEVICE_CPU] = cpu.available_bytes / (uint64_t)world->local_size;
    SFIT_TOOL_TRY(sfit_world_gather(settings->world, &own, sizeof own, all, what, error));

    sfit_share *share = &settings->share;
    *share = own.share;
    for (int32_t rank = 0; rank < world->size; rank++) {
        share->cores = sfit_min_size(share->cores, all[rank].share.cores);
        for (int device = 0; device <= SFIT_DEVICE_CUDA; device++) {
            share->available_bytes[device] = sfit_min_size(share->available_bytes[device],
                                                           all[rank].share.available_bytes[device]);
        }
    }
    return SFIT_OK;
}

sfit_status sfit_share_find(sfit_settings *settings, sfit_error *error) {
    sfit_world_info world = SFIT_INIT(sfit_world_info);
    sfit_world_describe(settings->world, &world);
    seat *all = calloc((size_t)world.size, sizeof *all);
    if (all == NULL) {
        return SFIT_TOOL_FAIL_MEMORY(error);
    }
    const sfit_status status = find(settings, &world, all, error);
    free(all);
    return status;
}
