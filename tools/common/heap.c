#include "common/heap.h"

#include <stdio.h>
#include <string.h>

static bool system_uses_huge_pages(void) {
    char line[64];
    FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
    const bool always =
        file != NULL && fgets(line, sizeof line, file) != NULL && strstr(line, "[always]") != NULL;
    if (file != NULL) {
        fclose(file);
    }
    return always;
}

#if SFIT_HAVE_JEMALLOC

#include <jemalloc/jemalloc.h>
#include <sys/types.h>

/* A budget is held against the resident size, so freed pages go back to the system at once. By
 * default the planner's would stay for ten seconds, on top of the arena that is made next. Huge
 * pages would round each part of the heap up to 2 MiB; the arena is not in it, and keeps them. */
__attribute__((visibility("default"))) const char *malloc_conf =
    "dirty_decay_ms:0,muzzy_decay_ms:0,thp:never";

static bool read_statistic(const char *name, uint64_t *bytes) {
    size_t value = 0;
    size_t size = sizeof value;
    const bool known = mallctl(name, &value, &size, NULL, 0) == 0;
    *bytes = value;
    return known;
}

bool sfit_heap_measure(sfit_heap_usage *usage) {
    uint64_t epoch = 1; /* writing one refreshes the statistics */
    return mallctl("epoch", NULL, NULL, &epoch, sizeof epoch) == 0 &&
           read_statistic("stats.allocated", &usage->allocated_bytes) &&
           read_statistic("stats.resident", &usage->resident_bytes);
}

/* The first arena exists already. A jemalloc that refuses is only slower. */
void sfit_heap_keep_freed_pages(void) {
    ssize_t never = -1;
    (void)mallctl("arenas.dirty_decay_ms", NULL, NULL, &never, sizeof never);
    (void)mallctl("arena.0.dirty_decay_ms", NULL, NULL, &never, sizeof never);
}

static bool option_is(const char *name, const char *value) {
    const char *text = NULL;
    size_t size = sizeof text;
    return mallctl(name, &text, &size, NULL, 0) == 0 && strcmp(text, value) == 0;
}

bool sfit_heap_has_huge_pages(void) {
    return option_is("opt.thp", "always") || option_is("opt.metadata_thp", "always") ||
           option_is("opt.metadata_thp", "auto") ||
           (option_is("opt.thp", "default") && system_uses_huge_pages());
}

#else

void sfit_heap_keep_freed_pages(void) {}

bool sfit_heap_has_huge_pages(void) {
    return system_uses_huge_pages();
}

bool sfit_heap_measure(sfit_heap_usage *usage) {
    *usage = (sfit_heap_usage){0};
    return false;
}

#endif
