/* The CPU's tables. Every call has finished when it returns, so there is nothing to wait for. */
#include "base/checked.h"
#include "base/hooks.h"
#include "device/cpu/conv.h"
#include "device/cpu/host.h"
#include "device/cpu/products.h"
#include "device/cpu/scan.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (UINT64_C(2) << 20)

static void cpu_close(void *device) {
    sfit_cpu *cpu = device;
    if (!cpu) {
        return;
    }
    sfit_release(cpu->team);
    sfit_conv_destroy_all(cpu);
    if (cpu->engine) {
        dnnl_engine_destroy(cpu->engine);
    }
    if (cpu->mapping) {
        munmap(cpu->mapping, cpu->mapping_bytes);
    }
    sfit_release(cpu);
}

static sfit_status cpu_open(const sfit_device_config *config, void **device, sfit_error *error) {
    *device = NULL;
    if (config->precision == SFIT_PRECISION_FP16) {
        return SFIT_FAIL(error, SFIT_UNSUPPORTED,
                         "the CPU has no fp16; use precision fp32 or bf16, or device cuda");
    }
    const sfit_cpu_isa *isa = NULL;
    SFIT_TRY(sfit_cpu_choose_isa(&isa, error));
    sfit_cpu *cpu = sfit_allocate(config->hooks, 1, sizeof *cpu);
    if (!cpu) {
        return SFIT_FAIL_MEMORY(error);
    }
    cpu->hooks = config->hooks;
    cpu->isa = isa;
    cpu->threads = config->threads;
    cpu->bf16_pairs = config->precision == SFIT_PRECISION_BF16 && sfit_cpu_has_bf16(isa);
    const sfit_status status =
        sfit_dnnl_check(dnnl_engine_create(&cpu->engine, dnnl_cpu, 0), "start", error);
    if (status != SFIT_OK) {
        cpu_close(cpu);
        return status;
    }
    *device = cpu;
    return SFIT_OK;
}

static sfit_status cpu_open_with_team(const sfit_device_config *config, void **device,
                                      sfit_error *error) {
    SFIT_TRY(cpu_open(config, device, error));
    sfit_cpu *cpu = *device;
    cpu->team = sfit_team_create(config);
    if (!cpu->team) {
        cpu_close(cpu);
        *device = NULL;
        return SFIT_FAIL_MEMORY(error);
    }
    return SFIT_OK;
}

static sfit_status cpu_prepare(void *device, const sfit_op *op, sfit_error *error) {
    if (sfit_is_scan(op->kind)) {
        SFIT_TRY(sfit_cpu_scan_prepare(device, op, cpu_prepare, error));
    }
    if (sfit_is_conv(op->kind) && !sfit_cpu_is_own_product(op)) {
        SFIT_TRY(sfit_conv_prepare(device, op, error));
    }
    sfit_op_cost cost;
    SFIT_TRY(sfit_cpu_cost(device, op, &cost, error));
    if (cost.scratch_bytes > op->scratch_bytes) {
        return SFIT_FAIL(error, SFIT_INTERNAL, "an op needs %lld bytes of scratch and has %lld",
                         (long long)cost.scratch_bytes, (long long)op->scratch_bytes);
    }
    return SFIT_OK;
}

typedef struct pages {
    char *start;
    int64_t bytes;
} pages;

static void touch_share(void *context, sfit_cpu_part part) {
    const pages *all = context;
    const int64_t page = getpagesize();
    const sfit_range share = sfit_share(all->bytes, page, part);
    for (int64_t offset = share.begin; offset < share.end; offset += page) {
        all->start[offset] = 0;
    }
}

/* A first touch is slow, above all in a virtual machine, and should not fall in a step. */
static void touch_pages(const sfit_cpu *cpu, void *arena) {
    sfit_team_run(cpu->team, cpu->threads, touch_share, &(pages){arena, (int64_t)cpu->arena_bytes});
}

static sfit_status cpu_allocate(void *device, const sfit_memory_request *request, void **arena,
                                sfit_error *error) {
    sfit_cpu *cpu = device;
    cpu->arena_bytes = request->arena_bytes;
    if (request->callers_arena) {
        *arena = request->callers_arena;
        touch_pages(cpu, *arena);
        return SFIT_OK;
    }
    /* The slack lets the arena start on a huge page. It is never touched, so it takes no memory. */
    const uint64_t bytes = sfit_add(request->arena_bytes, HUGE_PAGE_BYTES);
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) {
        return SFIT_FAIL(error, SFIT_NO_MEMORY,
                         "cannot take %llu bytes of memory (%s); give a smaller budget",
                         (unsigned long long)request->arena_bytes, strerror(errno));
    }
    cpu->mapping = mapping;
    cpu->mapping_bytes = bytes;
    char *start = (char *)mapping + -(uintptr_t)mapping % HUGE_PAGE_BYTES;
    /* Only advice: without huge pages the arena is slower and no less right. Where they are always
     * on, one under the arena's end would make the slack resident. */
    (void)madvise(mapping, bytes, MADV_NOHUGEPAGE);
    (void)madvise(start, cpu->arena_bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    touch_pages(cpu, start);
    *arena = start;
    return SFIT_OK;
}

static uint64_t cpu_used_bytes(void *device) {
    return ((const sfit_cpu *)device)->arena_bytes;
}

static sfit_status run_op(void *device, const sfit_op *op, sfit_error *error) {
    const sfit_cpu *cpu = device;
    sfit_status status = SFIT_OK;
    if (sfit_is_scan(op->kind)) {
        status = sfit_cpu_scan_run(device, op, run_op, error);
    } else if (sfit_cpu_is_own_product(op)) {
        sfit_product_run(cpu, op);
    } else if (sfit_is_conv(op->kind)) {
        status = sfit_conv_run(cpu, op, error);
    } else {
        sfit_cpu_run(cpu, op);
    }
    return status;
}

static sfit_status cpu_launch(void *device, const sfit_op *op, const char *label,
                              sfit_error *error) {
    (void)label;
    return run_op(device, op, error);
}

static void cpu_hold(void *device, void (*pass)(void *context), void *context) {
    sfit_team_hold(((const sfit_cpu *)device)->team, pass, context);
}

static sfit_status cpu_wait(void *device, sfit_error *error) {
    (void)device;
    (void)error;
    return SFIT_OK;
}

static sfit_status cpu_finish(void *device, int32_t slot, sfit_error *error) {
    (void)slot;
    return cpu_wait(device, error);
}

static sfit_status cpu_copy_all(void *device, int32_t slot, const sfit_transfer *transfers,
                                size_t count, sfit_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (transfers[i].bytes > 0) {
            memcpy(transfers[i].to, transfers[i].from, transfers[i].bytes);
        }
    }
    return cpu_finish(device, slot, error);
}

static sfit_status cpu_copy(void *device, sfit_transfer transfer, sfit_error *error) {
    return cpu_copy_all(device, 0, &transfer, 1, error);
}

static void cpu_describe(sfit_device_info *info) {
    const dnnl_version_t *version = dnnl_version();
    const sfit_cpu_isa *isa = NULL;
    sfit_error error;
    sfit_host_describe("", info);
    info->built = true;
    info->present = true;
    info->usable = sfit_cpu_choose_isa(&isa, &error) == SFIT_OK;
    if (!info->usable) {
        snprintf(info->problem, sizeof info->problem, "%.511s", error.message);
    }
    snprintf(info->details, sizeof info->details, "%s kernels%s, oneDNN %d.%d.%d", isa->name,
             sfit_cpu_has_bf16(isa) ? " with bf16" : "", version->major, version->minor,
             version->patch);
}

static const sfit_cost_model COSTS = {.open = cpu_open,
                                      .close = cpu_close,
                                      .cost = sfit_cpu_cost,
                                      .on_host = true,
                                      .cells_rectify = true,
                                      .queue_depth = 1,
                                      .link_host_bytes = UINT64_C(12)
                                                         << 20U, /* Open MPI 4.1, measured */
                                      .link_bytes_per_second = 1e9,
                                      .link_latency_seconds = 50e-6};

static const sfit_runtime RUNTIME = {.open = cpu_open_with_team,
                                     .close = cpu_close,
                                     .prepare = cpu_prepare,
                                     .allocate = cpu_allocate,
                                     .used_bytes = cpu_used_bytes,
                                     .begin = cpu_copy_all,
                                     .launch = cpu_launch,
                                     .end = cpu_copy_all,
                                     .finish = cpu_finish,
                                     .wait = cpu_wait,
                                     .write = cpu_copy,
                                     .read = cpu_copy,
                                     .hold = cpu_hold};

const sfit_backend sfit_cpu_backend = {"cpu", &COSTS, &RUNTIME, cpu_describe, NULL};
