#include "device/cpu/cores.h"

#include <omp.h>
#include <string.h>
#include <unistd.h>

static void add_places(sfit_cpu_set *set) {
    int cpus[CPU_SETSIZE];
    for (int place = 0; place < omp_get_num_places(); place++) {
        const int count = omp_get_place_num_procs(place);
        if (count <= CPU_SETSIZE) {
            omp_get_place_proc_ids(place, cpus);
            for (int i = 0; i < count; i++) {
                CPU_SET_S((size_t)cpus[i], sizeof *set, set->words);
            }
        }
    }
}

int32_t sfit_cores_allowed(sfit_cpu_set *set) {
    if (sched_getaffinity(0, sizeof *set, set->words) != 0) {
        memset(set, 0, sizeof *set);
        for (long cpu = 0; cpu == 0 || cpu < sysconf(_SC_NPROCESSORS_ONLN); cpu++) {
            CPU_SET_S((size_t)cpu, sizeof *set, set->words);
        }
    }
    if (omp_get_proc_bind() != omp_proc_bind_false) {
        add_places(set);
    }
    return CPU_COUNT_S(sizeof *set, set->words);
}
