/* The programs' allocator, jemalloc: its settings and its statistics. */
#ifndef SFIT_COMMON_HEAP_H
#define SFIT_COMMON_HEAP_H

#include <stdbool.h>
#include <stdint.h>

typedef struct sfit_heap_usage {
    uint64_t allocated_bytes; /* asked for and not yet freed */
    uint64_t resident_bytes;  /* with the allocator's own records and unused pages */
} sfit_heap_usage;

/* False in a build without jemalloc, or with a jemalloc that keeps no statistics. */
bool sfit_heap_measure(sfit_heap_usage *usage);

/* Freed pages stay with the process from now on, and need not be faulted in again. This is for a
 * process that runs no step, and so is held to no budget. */
void sfit_heap_keep_freed_pages(void);

/* Whether the heap lies on huge pages. Ours does only if MALLOC_CONF says so. */
bool sfit_heap_has_huge_pages(void);

#endif
