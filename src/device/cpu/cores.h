/* The logical CPUs that this process may use. This needs nothing else of the library's. */
#ifndef SFIT_DEVICE_CPU_CORES_H
#define SFIT_DEVICE_CPU_CORES_H

#include <sched.h>
#include <stdint.h>

#define SFIT_MOST_CPUS 16384

typedef struct sfit_cpu_set {
    cpu_set_t words[SFIT_MOST_CPUS / CPU_SETSIZE];
} sfit_cpu_set;

/* Returns their number. Under OMP_PROC_BIND or OMP_PLACES they are those of all of OpenMP's places,
 * since it has bound the calling thread to one. */
int32_t sfit_cores_allowed(sfit_cpu_set *set);

#endif
