#include "device/cpu/host.h"

#include "base/checked.h"
#include "device/cpu/cores.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define UNKNOWN UINT64_MAX
/* Address space that a run maps and mostly leaves untouched: for the heap, and for each thread's
 * stacks and share of the heap, the loader's thread included. */
#define SPARE_ADDRESSES (UINT64_C(128) << 20)
#define SPARE_THREAD_ADDRESSES (UINT64_C(32) << 20)

enum {
    LINE_BYTES = PATH_MAX,
    MOST_THREADS = 4096
};

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    const int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length > 0 && length < (int)sizeof path ? fopen(path, "re") : NULL;
}

static bool next_line(FILE *file, char line[LINE_BYTES]) {
    if (!fgets(line, LINE_BYTES, file)) {
        return false;
    }
    line[strcspn(line, "\n")] = '\0';
    return true;
}

/* What follows `key` on the first line that begins with it; "" if there is none. */
static const char *find_text(const char *folder, const char *name, const char *key,
                             char line[LINE_BYTES]) {
    FILE *file = open_in(folder, name);
    bool found = false;
    while (file && !found && next_line(file, line)) {
        found = strncmp(line, key, strlen(key)) == 0;
    }
    if (file) {
        fclose(file);
    }
    return found ? line + strlen(key) + strspn(line + strlen(key), " \t:") : "";
}

/* "max" and -1, which mean no limit, are UNKNOWN too. */
static uint64_t number_in(const char *text) {
    return isdigit((unsigned char)*text) ? strtoull(text, NULL, 10) : UNKNOWN;
}

static uint64_t find_number(const char *folder, const char *name, const char *key) {
    char line[LINE_BYTES];
    return number_in(find_text(folder, name, key, line));
}

static uint64_t or_zero(uint64_t number) {
    return number == UNKNOWN ? 0 : number;
}

static void grant(sfit_device_info *info, uint64_t limit, uint64_t held) {
    info->total_bytes = sfit_min_size(info->total_bytes, limit);
    info->available_bytes =
        sfit_min_size(info->available_bytes, limit - sfit_min_size(limit, held));
}

static void limit_memory(const char *group, bool v2, sfit_device_info *info) {
    /* Above memory.high a process is not killed, but all but stopped. */
    const uint64_t limit = v2 ? sfit_min_size(find_number(group, "memory.max", ""),
                                              find_number(group, "memory.high", ""))
                              : find_number(group, "memory.limit_in_bytes", "");
    const uint64_t used = find_number(group, v2 ? "memory.current" : "memory.usage_in_bytes", "");
    const uint64_t cache = sfit_add(
        or_zero(find_number(group, "memory.stat", v2 ? "active_file " : "total_active_file ")),
        or_zero(find_number(group, "memory.stat", v2 ? "inactive_file " : "total_inactive_file ")));
    /* The kernel drops cached files before it kills. */
    const uint64_t held = or_zero(used) - sfit_min_size(or_zero(used), cache);
    grant(info, limit, held);
}

static void limit_cores(const char *group, bool v2, sfit_device_info *info) {
    char line[LINE_BYTES];
    const char *text = find_text(group, v2 ? "cpu.max" : "cpu.cfs_quota_us", "", line);
    const uint64_t quota = number_in(text);
    const char *second = strchr(text, ' ');
    const uint64_t period =
        second ? number_in(second + 1) : find_number(group, "cpu.cfs_period_us", "");
    if (quota != UNKNOWN && period != UNKNOWN && period > 0) {
        /* Rounded down: threads that wait for each other suffer most from being throttled. */
        info->count =
            (int32_t)sfit_min_size((uint64_t)info->count, quota < period ? 1 : quota / period);
    }
}

typedef void limiter(const char *group, bool v2, sfit_device_info *info);

/* A group is bound by its ancestors' limits too. In a container only the topmost may exist. */
static void apply_limits(const char *root, const char *controller, const char *path, limiter *limit,
                         sfit_device_info *info) {
    char group[PATH_MAX];
    const int length =
        snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root, controller, path);
    if (length < 0 || length >= (int)sizeof group) {
        return;
    }
    char *below_mount = group + (size_t)length - strlen(path);
    for (char *end = group + length; end; end = strrchr(below_mount, '/')) {
        *end = '\0';
        limit(group, *controller == '\0', info);
    }
}

static bool lists(const char *controllers, const char *name) {
    for (const char *at = controllers; *at; at += *at == ',') {
        const size_t length = strcspn(at, ",");
        if (length == strlen(name) && strncmp(at, name, length) == 0) {
            return true;
        }
        at += length;
    }
    return false;
}

/* Each line is "id:controllers:path"; version 2 names no controllers. */
static void apply_cgroups(const char *root, sfit_device_info *info) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file) {
        return;
    }
    char line[LINE_BYTES];
    while (next_line(file, line)) {
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path) {
            continue;
        }
        *path++ = '\0';
        const bool v2 = *controllers == '\0';
        if (v2 || lists(controllers, "memory")) {
            apply_limits(root, v2 ? "" : "memory", path, limit_memory, info);
        }
        if (v2 || lists(controllers, "cpu")) {
            apply_limits(root, v2 ? "" : "cpu", path, limit_cores, info);
        }
    }
    fclose(file);
}

/* Each core is counted at the first of its logical CPUs that is allowed. */
static int32_t physical_cores(const char *root) {
    sfit_cpu_set allowed, seen = {0};
    int32_t left = sfit_cores_allowed(&allowed), cores = 0;
    for (size_t cpu = 0; left > 0; cpu++) {
        if (!CPU_ISSET_S(cpu, sizeof allowed, allowed.words)) {
            continue;
        }
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list",
                 cpu);
        const size_t first = sfit_min_size(find_number(root, name, ""), cpu);
        cores += !CPU_ISSET_S(first, sizeof seen, seen.words);
        CPU_SET_S(first, sizeof seen, seen.words);
        left--;
    }
    return cores;
}

/* UNKNOWN unless it is set to a number above 0, or to a list that begins with one. */
static uint64_t variable(const char *name) {
    const char *text = getenv(name);
    const uint64_t number = text ? number_in(text + strspn(text, " \t")) : UNKNOWN;
    return number > 0 ? number : UNKNOWN;
}

/* A site without cgroups polls a job's size, and kills it above the grant, which is in MiB. */
static void apply_slurm(const char *root, sfit_device_info *info) {
    const uint64_t for_node = variable("SLURM_MEM_PER_NODE");
    const uint64_t for_cpus =
        sfit_mul(variable("SLURM_MEM_PER_CPU"), variable("SLURM_CPUS_ON_NODE"));
    const uint64_t resident =
        sfit_mul(or_zero(find_number(root, "proc/self/status", "VmRSS")), 1024);
    grant(info, sfit_mul(sfit_min_size(for_node, for_cpus), 1 << 20), resident);
}

/* `ulimit -v` and `ulimit -d` count what is mapped, whether or not it is used. */
static void apply_address_limit(const char *root, int resource, const char *mapped_key,
                                sfit_device_info *info) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
        const uint64_t mapped = or_zero(find_number(root, "proc/self/status", mapped_key));
        grant(info, limit.rlim_cur,
              sfit_add(sfit_mul(mapped, 1024),
                       SPARE_ADDRESSES + SPARE_THREAD_ADDRESSES * (uint64_t)info->threads));
    }
}

static uint64_t memory_figure(const char *root, const char *key, int pages_name) {
    const uint64_t kibibytes = find_number(root, "proc/meminfo", key);
    if (kibibytes != UNKNOWN) {
        return sfit_mul(kibibytes, 1024);
    }
    const long pages = sysconf(pages_name);
    return pages > 0 ? sfit_mul((uint64_t)pages, (uint64_t)getpagesize()) : 0;
}

void sfit_host_describe(const char *root, sfit_device_info *info) {
    char line[LINE_BYTES];
    const char *name = find_text(root, "proc/cpuinfo", "model name", line);
    snprintf(info->name, sizeof info->name, "%.127s", *name ? name : "CPU");
    info->count = physical_cores(root);
    info->total_bytes = memory_figure(root, "MemTotal", _SC_PHYS_PAGES);
    info->available_bytes = memory_figure(root, "MemAvailable", _SC_AVPHYS_PAGES);
    apply_cgroups(root, info);
    /* Without cgroups or binding, a job sees the cores of the whole node. */
    info->count = (int32_t)sfit_min_size((uint64_t)info->count, variable("SLURM_CPUS_ON_NODE"));
    const uint64_t asked = variable("OMP_NUM_THREADS");
    info->threads =
        (int32_t)sfit_min_size(asked != UNKNOWN ? asked : (uint64_t)info->count, MOST_THREADS);
    apply_slurm(root, info);
    apply_address_limit(root, RLIMIT_AS, "VmSize", info);
    apply_address_limit(root, RLIMIT_DATA, "VmData", info);
}
